"""A cold-start model for users known only by their attributes, and items known only by their categories and tags."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, compute_inverse_power
from limner.kernels.sparse_product import multiply_top_n
from limner.models.base import DataRequirement, Model
from limner.models.neighbors import NeighborCount
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores, TermSegments

MAX_INTEREST_TERMS = 50
"""The number of categories and tags that represent one user's interests."""

_MIN_USERS_PER_ATTRIBUTE = 3  # The top items of a smaller group would reveal its members' histories.
_GROUP_SIZE_PRIOR = 10.0  # Added to the size of a group, which shrinks the estimates of small groups.
_NEW_ITEM_RANK_DIVISOR = 10  # A new item is assumed to rank at the top decile of each of its terms.


@dataclass(frozen=True)
class LabelAffinities:
    """The items that go with each user attribute and each term. A term is a topic (such as a category) or a tag.

    Attributes:
        top_items: The top items with their scores: one row per attribute, then per topic, then per tag.
        item_terms: Items by terms: the topics, then the tags.
        term_idf: The inverse document frequency of each term among the items.
    """

    top_items: Annotated[CsrMatrix, StoredAs("items")]
    item_terms: Annotated[CsrMatrix, StoredAs("words")]
    term_idf: Annotated[Float64Array, StoredAs("rarity")]


def _has_side_information(interactions: Interactions) -> bool:
    return len(interactions.attributes) + len(interactions.topics) + interactions.tag_items.entry_count > 0


@dataclass(frozen=True)
class ByLabels(Model[LabelAffinities]):
    """Scores items by the user's attributes, and by the categories and tags of the items in the user's history.

        score(u, i) = mean over u's attributes a of P(i | a) * sqrt(P(i | a) / P(i))
                    + Σ over the terms t of item i of interest(u, t) * sqrt(P(i))

    P(i) is the fraction of users in N(i), and P(i | a) is that fraction among the users with attribute a.
    interest(u, t) is the IDF-weighted fraction of the user's history that has the category or tag t. An item without
    users is given the popularity of the top decile of its term.

    Attributes:
        k: The number of items stored per attribute and per term.
    """

    name = "by-labels"
    display_name = Message("Attributes and content")
    description = Message("Recommends by user attributes and by item categories and tags, which handles cold starts.")
    requirement = DataRequirement(Message("user attributes, categories or tags"), _has_side_information)

    k: NeighborCount = 300

    def learn(self, interactions: Interactions) -> LabelAffinities:
        user_items = interactions.histories.positive_items
        popularity = user_items.sum_columns()
        is_active = user_items.get_row_lengths() > 0
        attribute_items = self._score_items_by_attribute(interactions.histories, popularity, is_active)

        item_tags = interactions.tag_items.to_transposed().with_values(IMPLICIT_ONES)
        item_terms = CsrMatrix.stack_columns(interactions.item_topics, item_tags)
        term_items = item_terms.to_transposed()
        top_term_items = self._score_items_by_term(term_items, popularity, is_active)
        term_idf = np.log1p(len(interactions.items) * compute_inverse_power(term_items.get_row_lengths()))
        return LabelAffinities(CsrMatrix.stack_rows([attribute_items, top_term_items]), item_terms, term_idf)

    def score(self, interactions: Interactions, state: LabelAffinities, query: ScoringQuery) -> SparseProductScores:
        user_items = query.histories.positive_items
        attributes = query.histories.attributes
        no_exclusions = CsrMatrix.create_empty(user_items.row_count, state.item_terms.column_count)
        interests = multiply_top_n(
            user_items, state.item_terms, MAX_INTEREST_TERMS, no_exclusions, column_scales=state.term_idf
        )
        user_profiles = CsrMatrix.stack_columns(
            attributes.scale_values(compute_inverse_power(attributes.get_row_lengths())),
            interests.scale_values(compute_inverse_power(interests.sum_rows())),
        )
        term_segments: TermSegments = [
            ("label", len(interactions.attributes)),
            ("topic", len(interactions.topics)),
            ("tag", len(interactions.tags)),
        ]
        return SparseProductScores(user_profiles, state.top_items, term_segments)

    def find_cold_start_users(self, state: LabelAffinities, histories: UserHistories) -> NDArray[np.bool_]:
        items_per_attribute = state.top_items.get_row_lengths()[: histories.attributes.column_count].astype(float)
        attribute_signal = histories.attributes.scale_values(column_scales=items_per_attribute).sum_rows()
        term_signal = histories.positive_items.scale_values(column_scales=state.item_terms.sum_rows()).sum_rows()
        return np.asarray(attribute_signal + term_signal == 0)

    def _score_items_by_attribute(
        self, histories: UserHistories, popularity: Float64Array, is_active: NDArray[np.bool_]
    ) -> CsrMatrix:
        """Return the top `k` items of each attribute, scored P(i | a) ** 1.5 / sqrt(P(i))."""
        user_items = histories.positive_items
        active_attributes = histories.attributes.filter_entries(is_active[histories.attributes.get_row_indices()])
        attribute_users = active_attributes.to_transposed()
        group_sizes = attribute_users.get_row_lengths()
        no_exclusions = CsrMatrix.create_empty(attribute_users.row_count, user_items.column_count)
        item_counts = multiply_top_n(attribute_users, user_items, self.k, no_exclusions, sort_rows=False)
        inverse_sizes = compute_inverse_power(group_sizes + _GROUP_SIZE_PRIOR)
        fractions = item_counts.scale_values(np.where(group_sizes >= _MIN_USERS_PER_ATTRIBUTE, inverse_sizes, 0.0))
        inverse_root_popularity = compute_inverse_power(popularity / max(is_active.sum(), 1), power=0.5)
        scores = fractions.with_values(fractions.values**1.5).scale_values(column_scales=inverse_root_popularity)
        return scores.filter_entries(scores.values > 0)

    def _score_items_by_term(
        self, term_items: CsrMatrix, popularity: Float64Array, is_active: NDArray[np.bool_]
    ) -> CsrMatrix:
        """Return the top `k` items of each term, scored sqrt(P(i))."""
        observed = term_items.with_values(popularity[term_items.column_indices])
        ranked = observed.sort_by_value()
        top_decile_entries = ranked.offsets[:-1] + ranked.get_row_lengths() // _NEW_ITEM_RANK_DIVISOR
        # The appended 0 is the entry of a trailing term without items.
        new_item_popularity = np.append(ranked.values, 0)[top_decile_entries].clip(min=1)
        imputed = np.where(observed.values > 0, observed.values, new_item_popularity[observed.get_row_indices()])
        scores = term_items.with_values(np.sqrt(imputed / max(is_active.sum(), 1)))
        identity = CsrMatrix.from_one_hot(np.arange(term_items.row_count), term_items.row_count)
        no_exclusions = CsrMatrix.create_empty(term_items.row_count, len(popularity))
        return multiply_top_n(identity, scores, self.k, no_exclusions, sort_rows=False)
