"""Extends the recommendations of one model with those of fallback models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix, encode_pairs, is_in_sorted
from limner.models.query import ScoringQuery
from limner.models.scores import ItemScores, ScoreContributions


@dataclass(frozen=True)
class FallbackStage:
    """One source of recommendations in a chain.

    Attributes:
        score_items: Scores the users of a query.
        user_mask: The users that this stage can score.
        only_repeats: Whether it recommends only users' own items, and is skipped when those are excluded.
    """

    score_items: Callable[[ScoringQuery], ItemScores]
    user_mask: NDArray[np.bool_]
    only_repeats: bool = False


class _StageOutput(NamedTuple):
    """What one stage added. `added_items` has one row per element of `row_indices`, with the original scores."""

    scores: ItemScores
    row_indices: CodeArray
    added_items: CsrMatrix


@dataclass(frozen=True)
class FallbackChainScores:
    """Scores from a sequence of stages. A stage is run only for the users who still have too few items.

    `explain_scores` uses the stage outputs that `select_top_items` recorded.
    """

    query: ScoringQuery
    stages: list[FallbackStage]
    _stage_outputs: list[_StageOutput] = field(default_factory=list)

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        recommendations = CsrMatrix.create_empty(excluded_items.row_count, excluded_items.column_count)
        excludes_repeats = excluded_items is self.query.histories.seen_items
        for stage in self.stages:
            row_indices = np.flatnonzero(stage.user_mask & (recommendations.get_row_lengths() < n)).astype(np.int32)
            if not len(row_indices) or (stage.only_repeats and excludes_repeats):
                continue
            scores = stage.score_items(self.query.take_users(row_indices))
            current_items = recommendations.take_rows(row_indices)
            candidate_count = n + int(current_items.get_row_lengths().max())  # Some may duplicate current items.
            candidates = scores.select_top_items(candidate_count, excluded_items.take_rows(row_indices), allowed_mask)
            extended_items, added_items = append_new_items(current_items, candidates)
            self._stage_outputs.append(_StageOutput(scores, row_indices, added_items))
            top_items = extended_items.filter_entries(extended_items.get_positions_in_row() < n)
            recommendations = recommendations.replace_rows(row_indices, top_items)
        return recommendations

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        """Return the contributions from the stage that added each item, scaled to sum to its final score."""
        contributions = ScoreContributions.from_single_kind(recommendations, "popular")
        pair_keys = recommendations.get_pair_keys()
        key_order = np.argsort(pair_keys)
        sorted_keys = pair_keys[key_order]
        for scores, row_indices, added_items in self._stage_outputs:
            added_keys = encode_pairs(row_indices[added_items.get_row_indices()], added_items.column_indices)
            is_recommended = is_in_sorted(added_keys, sorted_keys)
            entries = key_order[np.searchsorted(sorted_keys, added_keys[is_recommended])]
            stage_contributions = scores.explain_scores(added_items.filter_entries(is_recommended))
            score_ratios = recommendations.values[entries] / added_items.values[is_recommended]
            contributions.assign_entries(entries, stage_contributions.scale_values(score_ratios))
        return contributions


def append_new_items(recommendations: CsrMatrix, candidates: CsrMatrix) -> tuple[CsrMatrix, CsrMatrix]:
    """Append to each row of `recommendations` the items in that row of `candidates` that it does not have yet.

    Returns:
        The extended rows, in which appended items get descending scores below the row's last score, and the appended
        items alone, with their original scores.
    """
    if not recommendations.entry_count:
        return candidates, candidates
    is_duplicate = is_in_sorted(candidates.get_pair_keys(), np.sort(recommendations.get_pair_keys()))
    new_items = candidates.filter_entries(~is_duplicate)
    row_indices = new_items.get_row_indices()
    current_counts = recommendations.get_row_lengths()[row_indices]
    last_entries = recommendations.offsets[1:][row_indices] - 1
    last_scores = np.append(recommendations.values, 0)[last_entries]  # The 0 is at the index -1 of leading empty rows.
    decayed_scores = last_scores * current_counts / (current_counts + 1 + new_items.get_positions_in_row())
    rescored_items = new_items.with_values(np.where(current_counts > 0, decayed_scores, new_items.values))

    # Interleaving the rows of both matrices and dropping every second offset concatenates each user's two rows.
    stacked = CsrMatrix.stack_rows([recommendations, rescored_items])
    interleaved = stacked.take_rows(np.arange(stacked.row_count).reshape(2, -1).T.ravel())
    offsets = interleaved.offsets[::2].copy()
    return CsrMatrix(offsets, interleaved.column_indices, interleaved.values, interleaved.column_count), new_items
