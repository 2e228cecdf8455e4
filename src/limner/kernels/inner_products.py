"""Exact maximum inner product search over item factors, pruned by their norms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from limner.common.stored_names import StoredAs
from limner.kernels.compilation import Float32Array, Float64Array, UInt32Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.dense import DenseMatrix, select_top_dense

_MIN_ITEMS_PER_BLOCK = 2_048
_MAX_ITEMS_PER_BLOCK = 8_192
_MIN_SCORE = 1e-7  # lower scores are rounding noise, on a scale where a positive item scores about 1

# BLAS rounding depends on the batch shape, so pruning is conservative and the final scores are recomputed.
_EXTRA_CANDIDATE_COUNT = 4
_UPPER_BOUND_FACTOR = 1.001
_THRESHOLD_FACTOR = 0.999


@dataclass(frozen=True)
class NormSortedFactors:
    """Item factors sorted by descending L2 norm.

    Attributes:
        factors: The sorted factor matrix, flattened in row-major order.
        norms: The norm of each row of `factors`.
        item_indices: The item of each row of `factors`.
        item_ranks: The row in `factors` of each item.
    """

    factors: Annotated[Float32Array, StoredAs("factors")]
    norms: Annotated[Float32Array, StoredAs("lengths")]
    item_indices: Annotated[UInt32Array, StoredAs("items")]
    item_ranks: Annotated[UInt32Array, StoredAs("places")]

    @classmethod
    def from_factors(cls, factors: DenseMatrix) -> NormSortedFactors:
        """Sort a factor matrix that has one row per item."""
        norms = np.linalg.norm(factors, axis=1)
        order = np.argsort(-norms, kind="stable")
        return cls(factors[order].ravel(), norms[order], order.astype(np.uint32), order.argsort().astype(np.uint32))


def select_top_inner_products(
    user_factors: DenseMatrix, items: NormSortedFactors, n: int, excluded: CsrMatrix, item_mask: Float64Array
) -> CsrMatrix:
    """Return the `n` items with the highest positive inner product for each user, sorted by descending score.

    An inner product is at most the product of the two norms. Items are scanned by descending norm, and a user is
    dropped as soon as no remaining item can exceed that user's n-th best score.

    Args:
        user_factors: One row per user.
        items: The item factors.
        n: The maximum number of items per user.
        excluded: For each user, the items to leave out.
        item_mask: 1 for each allowed item and 0 for the others. If it is empty, all items are allowed.
    """
    user_count, factor_count = user_factors.shape
    item_count = len(items.item_indices)
    item_factors = items.factors.reshape(-1, factor_count)
    excluded_ranks = replace(excluded, column_indices=items.item_ranks[excluded.column_indices])
    mask_by_rank = item_mask[items.item_indices] if len(item_mask) else item_mask
    user_norms = np.linalg.norm(user_factors, axis=1) * _UPPER_BOUND_FACTOR
    thresholds = np.zeros(user_count, np.float32)  # a lower bound on each user's n-th best score
    active_users = np.arange(user_count)
    user_chunks = []
    rank_chunks = []
    start = 0
    while len(active_users) and start < item_count:
        # Blocks grow with `start`, because fewer users remain active.
        block_size = min(max(_MIN_ITEMS_PER_BLOCK, start), _MAX_ITEMS_PER_BLOCK)
        stop = min(start + block_size, item_count)
        block_top = select_top_dense(
            user_factors[active_users] @ item_factors[start:stop].T,
            n + _EXTRA_CANDIDATE_COUNT,
            excluded_ranks if len(active_users) == user_count else excluded_ranks.take_rows(active_users),
            mask_by_rank[start:stop],
            first_column=start,
        )
        is_full = block_top.get_row_lengths() >= n
        full_users = active_users[is_full]
        nth_scores = block_top.values[block_top.offsets[:-1][is_full] + n - 1]
        thresholds[full_users] = np.maximum(thresholds[full_users], nth_scores)

        entry_users = active_users[block_top.get_row_indices()]
        is_candidate = block_top.values >= thresholds[entry_users] * _THRESHOLD_FACTOR
        user_chunks.append(entry_users[is_candidate])
        rank_chunks.append(block_top.column_indices[is_candidate] + np.uint32(start))

        upper_bounds = user_norms[active_users] * items.norms[min(stop, item_count - 1)]
        active_users = active_users[upper_bounds > thresholds[active_users]]
        start = stop
    if not user_chunks:
        return CsrMatrix.create_empty(user_count, item_count)

    user_indices = np.concatenate(user_chunks)
    item_ranks = np.concatenate(rank_chunks)
    scores = np.einsum("ij,ij->i", user_factors[user_indices], item_factors[item_ranks])
    candidates = CsrMatrix.from_entries(user_indices, items.item_indices[item_ranks], scores, user_count, item_count)
    ranked = candidates.filter_entries(candidates.values > _MIN_SCORE).sort_by_value()
    return ranked.filter_entries(ranked.get_positions_in_row() < n)
