"""Per-user top-N ranking metrics with binary relevance. Offline evaluation and `auto` both use them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from limner.kernels.compilation import Float64Array, Int64Array, UInt32Array
from limner.kernels.csr import CsrMatrix, is_in_sorted


@dataclass(frozen=True)
class RankingHits:
    """The recommendations that are relevant, sorted by user and then by position.

    Attributes:
        row_indices: For each hit, the row of its user in the recommendations.
        positions: The zero-based position of each hit in the user's recommendations.
        relevant_counts: For each user, the number of relevant items, which must be at least 1.
    """

    row_indices: UInt32Array
    positions: Int64Array
    relevant_counts: Int64Array

    @classmethod
    def from_recommendations(
        cls, recommendations: CsrMatrix, relevant_items: CsrMatrix, relevant_counts: Int64Array
    ) -> RankingHits:
        """Match recommendations against the ground truth.

        Args:
            recommendations: Each user's items in rank order.
            relevant_items: Each user's relevant items, in ascending order.
            relevant_counts: Each user's number of relevant items. It may include items that no model can recommend.
        """
        hit_entries = np.flatnonzero(is_in_sorted(recommendations.get_pair_keys(), relevant_items.get_pair_keys()))
        row_indices = recommendations.get_row_indices()[hit_entries]
        return cls(row_indices, recommendations.get_positions_in_row()[hit_entries], relevant_counts)

    def count_hits(self, n: int) -> Float64Array:
        """Return each user's number of hits in the top `n`."""
        return self._sum_by_user(np.ones(len(self.positions)), n)

    def compute_ndcg(self, n: int) -> Float64Array:
        """Return each user's normalized discounted cumulative gain (NDCG) at `n`.

        It is Σ 1 / log2(1 + rank) over the hits, divided by that sum for a perfect ranking.
        """
        max_hit_counts = np.minimum(self.relevant_counts, n)
        ideal_gains = np.cumsum(_compute_discounts(np.arange(max_hit_counts.max(initial=0))))
        gains = self._sum_by_user(_compute_discounts(self.positions), n)
        return np.asarray(gains / ideal_gains[max_hit_counts - 1])

    def compute_average_precision(self, n: int) -> Float64Array:
        """Return each user's average precision at `n`: Σ precision at each hit / min(n, relevant items)."""
        first_hit_indices = np.searchsorted(self.row_indices, self.row_indices)
        cumulative_hits = np.arange(len(self.row_indices)) - first_hit_indices + 1
        return self._sum_by_user(cumulative_hits / (self.positions + 1), n) / np.minimum(self.relevant_counts, n)

    def _sum_by_user(self, hit_values: Float64Array, n: int) -> Float64Array:
        """Sum `hit_values` over each user's hits in the top `n`."""
        top_values = np.where(self.positions < n, hit_values, 0.0)
        return np.bincount(self.row_indices, weights=top_values, minlength=len(self.relevant_counts)).astype(float)


def _compute_discounts(positions: Int64Array) -> Float64Array:
    """Return 1 / log2(1 + rank) for zero-based `positions`."""
    return 1 / np.log2(positions + 2)
