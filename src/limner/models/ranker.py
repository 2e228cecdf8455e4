"""Turns the scores of any model into recommendations, applying the rules that all models share.

Recommendations never include an excluded or blocked item, or one without a positive score, so a user may get fewer
than `n`. They are sorted by descending score, with ties broken by ascending item id. A cold-start user gets the most
popular items.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message, Option
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.errors import InvalidParameterError
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.diversity import rerank_for_diversity
from limner.kernels.sparse_product import NO_SCALING
from limner.models.scores import ItemScores, ScoreContributions, SharedOrderScores
from limner.models.similarity import get_diversity_features

_DIVERSITY_CANDIDATES_PER_RESULT = 5


class RecommendOptions(TypedDict, total=False):
    """The keyword arguments that the `recommend` method of every model accepts.

    Attributes:
        allow: Recommend only these item ids. Unknown ids are ignored.
        block: Never recommend these item ids.
        repeats: Whether items with positive feedback from the user may be recommended. By default the model decides.
        diversity: From 0 to 1: how much score to trade for items that differ from those ranked above them.
    """

    allow: Iterable[object] | None
    block: Iterable[object] | None
    repeats: bool | None
    diversity: float


@dataclass(frozen=True)
class RankedRecommendations:
    """The recommendations for a batch of users.

    Attributes:
        item_scores: Each user's items and scores, in rank order.
        is_fallback: The cold-start users, who got popular items instead of the model's own.
        scorer: The scores that the items were selected from.
    """

    item_scores: CsrMatrix
    is_fallback: NDArray[np.bool_]
    scorer: ItemScores

    def explain_scores(self) -> ScoreContributions:
        """Return the contributions to each entry of `item_scores`."""
        is_personalized = ~self.is_fallback[self.item_scores.get_row_indices()]
        contributions = ScoreContributions.from_single_kind(self.item_scores, "popular")
        model_contributions = self.scorer.explain_scores(self.item_scores.filter_entries(is_personalized))
        contributions.assign_entries(is_personalized, model_contributions)
        return contributions


def rank_top_items(
    interactions: Interactions,
    scores: ItemScores,
    histories: UserHistories,
    is_cold_start: NDArray[np.bool_],
    n: int,
    options: RecommendOptions,
) -> RankedRecommendations:
    """Select the top `n` items for each of `histories`, with exclusions, the popularity fallback and diversity.

    Raises:
        TypeError: If `options` has an unknown key.
        InvalidParameterError: If `diversity` is not from 0 to 1.
    """
    for name in options.keys() - RecommendOptions.__annotations__.keys():
        raise TypeError(f"recommend() got an unexpected keyword argument {name!r}")
    diversity = float(options.get("diversity", 0))
    if not 0 <= diversity <= 1:
        message = Message("{option} must be from 0 to 1, not {value:g}.", option=Option("diversity"), value=diversity)
        raise InvalidParameterError(message, parameter="diversity", value=diversity)

    excluded_items = histories.get_negative_items() if options.get("repeats") else histories.seen_items
    allowed_mask = _build_allowed_mask(interactions, options)
    candidate_count = min(n, len(interactions.items))
    if diversity:
        candidate_count *= _DIVERSITY_CANDIDATES_PER_RESULT
    item_scores = scores.select_top_items(candidate_count, excluded_items, allowed_mask)

    # A popularity model keeps its own ranking for cold-start users.
    is_popularity_model = isinstance(scores, SharedOrderScores) and scores.kind != "random"
    cold_start_indices = np.flatnonzero(is_cold_start)
    if len(cold_start_indices) and not is_popularity_model:
        popularity = SharedOrderScores.from_ranking(
            sort_items_by_score(interactions.popularity), len(cold_start_indices)
        )
        fallback = popularity.select_top_items(
            candidate_count, excluded_items.take_rows(cold_start_indices), allowed_mask
        )
        item_scores = item_scores.replace_rows(cold_start_indices, fallback)
    if diversity:
        item_scores = rerank_for_diversity(item_scores, get_diversity_features(interactions), n, diversity)
    return RankedRecommendations(item_scores, is_cold_start, scores)


def sort_items_by_score(scores: Float64Array) -> CsrMatrix:
    """Return one row with the items whose element of `scores` is positive, sorted by descending score."""
    rounded_scores = scores.astype(np.float32)
    ranked_items = np.argsort(-rounded_scores, kind="stable")[: np.count_nonzero(rounded_scores > 0)]
    offsets = np.array([0, len(ranked_items)])
    return CsrMatrix(offsets, ranked_items.astype(np.uint32), rounded_scores[ranked_items], len(scores))


def validate_top_n(n: object) -> int:
    """Return `n` as an int, or raise `InvalidParameterError` if it is not a positive integer."""
    if not isinstance(n, Integral) or int(n) < 1:
        message = Message("{option} must be an integer of 1 or more, not {value}.", option=Option("n"), value=str(n))
        raise InvalidParameterError(message, parameter="n", value=n)
    return int(n)


def _build_allowed_mask(interactions: Interactions, options: RecommendOptions) -> Float64Array:
    """Return 1 for each item that `allow` and `block` permit and 0 for the others, or an empty array without either."""
    allowed_ids = options.get("allow")
    blocked_ids = options.get("block")
    if allowed_ids is None and blocked_ids is None:
        return NO_SCALING
    items = interactions.items
    mask = np.full(len(items) + 1, float(allowed_ids is None))  # The last element absorbs the index -1 of unknown ids.
    if allowed_ids is not None:
        mask[items.encode_ids(items.coerce_ids(allowed_ids))] = 1
    if blocked_ids is not None:
        mask[items.encode_ids(items.coerce_ids(blocked_ids))] = 0
    return mask[:-1]
