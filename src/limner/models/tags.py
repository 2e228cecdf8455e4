"""Tag-based models, after chapter 4 of Xiang Liang's 推荐系统实践 (Recommender Systems in Practice).

In the formulas, uses(u, t) is how often user u applied tag t, uses(t, i) is how often item i received it, users(t) is
the number of users who applied it, and tags(u) is the number of the user's distinct tags.

In a log without tags, each positive event counts as applying the keywords of its item's title.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.data.interactions.keyword_tags import add_keyword_tags, tag_histories
from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.csr import CsrMatrix
from limner.models.base import DataRequirement, Model
from limner.models.query import ScoringQuery
from limner.models.ranker import RankedRecommendations, RecommendOptions
from limner.models.scores import SparseProductScores
from limner.models.text.fields import select_text_fields


def _get_item_text(interactions: Interactions) -> pa.Table:
    """Return the ids of the items, which may be their names, and their titles if they have any."""
    items = pa.table({"item": interactions.items.ids.cast(pa.string())})
    return items.append_column("title", interactions.item_titles) if len(interactions.item_titles) else items


def _has_tags_or_titles(interactions: Interactions) -> bool:
    return interactions.tag_items.entry_count > 0 or bool(select_text_fields(_get_item_text(interactions)))


@dataclass(frozen=True)
class TagModel(Model[Float64Array]):
    """Base class of the tag models, which differ only in how they weight tags. The state is one weight per tag."""

    requirement = DataRequirement(Message("tags or item titles"), _has_tags_or_titles)
    uses_tag_strengths = True

    @abstractmethod
    def compute_tag_weights(self, users_per_tag: Int64Array) -> Float64Array:
        """Return the global weight of each tag."""

    def compute_user_tag_weights(self, tag_counts: CsrMatrix) -> Float64Array:
        """Return the weight of each entry of the users-by-tags matrix `tag_counts`."""
        return tag_counts.values.astype(np.float64)

    def prepare_interactions(self, interactions: Interactions) -> Interactions:
        if interactions.tag_items.entry_count:
            return interactions
        from limner.models.text.keywords import extract_keywords  # A log with tags needs no text processing.

        return add_keyword_tags(interactions, extract_keywords(_get_item_text(interactions)))

    def rank_items(self, query: ScoringQuery, n: int, options: RecommendOptions) -> RankedRecommendations:
        interactions = self.fit_result.interactions
        if interactions.has_keyword_tags and not query.histories.tag_counts.entry_count:
            query = replace(query, histories=tag_histories(query.histories, interactions.tag_items.to_transposed()))
        return super().rank_items(query, n, options)

    def learn(self, interactions: Interactions) -> Float64Array:
        return self.compute_tag_weights(interactions.histories.tag_counts.count_column_entries().clip(min=1))

    def find_cold_start_users(self, state: Float64Array, histories: UserHistories) -> NDArray[np.bool_]:
        return np.asarray(histories.tag_counts.get_row_lengths() == 0)

    def score(self, interactions: Interactions, state: Float64Array, query: ScoringQuery) -> SparseProductScores:
        tag_counts = query.histories.tag_counts
        weights = self.compute_user_tag_weights(tag_counts) * state[tag_counts.column_indices]
        return SparseProductScores(tag_counts.with_values(weights), interactions.tag_items, "tag")


@dataclass(frozen=True)
class TagSimple(TagModel):
    """Scores items by the tags that they have in common with the user.

    score(u, i) = Σ over t of uses(u, t) * uses(t, i)
    """

    name = "tag-simple"
    display_name = Message("Tag match")
    description = Message("Recommends the items that most often received the tags that a user applies.")

    def compute_tag_weights(self, users_per_tag: Int64Array) -> Float64Array:
        return np.ones(len(users_per_tag))


@dataclass(frozen=True)
class TagNorm(TagModel):
    """Scores items by common tags, normalized by the tag's user count and the user's tag count.

    score(u, i) = Σ over t of uses(u, t) * uses(t, i) / (tags(u) * users(t))
    """

    name = "tag-norm"
    display_name = Message("Normalized tag match")
    description = Message("Matches a user's tags to items, dividing each tag by its number of users.")

    def compute_tag_weights(self, users_per_tag: Int64Array) -> Float64Array:
        return 1 / users_per_tag

    def compute_user_tag_weights(self, tag_counts: CsrMatrix) -> Float64Array:
        tags_per_user = tag_counts.get_row_lengths()
        return super().compute_user_tag_weights(tag_counts) / tags_per_user[tag_counts.get_row_indices()]


@dataclass(frozen=True)
class TagTfidf(TagModel):
    """Scores items by common tags, with a logarithmic discount on widely used tags, as in TF-IDF.

    score(u, i) = Σ over t of uses(u, t) * uses(t, i) / ln(1 + users(t))
    """

    name = "tag-tfidf"
    display_name = Message("TF-IDF tag match")
    description = Message("Matches a user's tags to items, with a logarithmic discount on widely used tags.")

    def compute_tag_weights(self, users_per_tag: Int64Array) -> Float64Array:
        return 1 / np.log1p(users_per_tag)
