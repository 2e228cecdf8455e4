"""Nearest neighbors by cosine similarity: of items through their users, or of users through their items."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from limner.common.i18n import Message, PluralMessage
from limner.common.progress import warn_once
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix, compute_inverse_power
from limner.kernels.sparse_product import multiply_top_n

NeighborCount = Annotated[int, Meta(ge=1)]

MAX_HISTORY_ITEMS = 10_000
"""Item similarities use at most this many items per user, because a user's cost is quadratic in their item count."""


def find_nearest_neighbors(
    query_vectors: CsrMatrix,
    self_indices: CodeArray,
    inverted_index: CsrMatrix,
    squared_norms: Float64Array,
    k: int,
    discount_frequent_features: bool = False,
    ordered: bool = False,
) -> CsrMatrix:
    """Return the `k` candidates with the highest cosine similarity to each row of `query_vectors`.

    Args:
        query_vectors: Queries by features, such as items by users.
        self_indices: For each query, the candidate that is the query itself and is excluded, or -1.
        inverted_index: Features by candidates.
        squared_norms: The sum of squares of each candidate's vector.
        k: The maximum number of neighbors per query.
        discount_frequent_features: Whether a common feature counts as 1 / ln(1 + the candidates that have it).
        ordered: Whether to sort each row by descending similarity.

    Returns:
        The similarities, as queries by candidates.
    """
    inverse_query_norms = compute_inverse_power(query_vectors.sum_rows(power=2), power=0.5)
    inverse_candidate_norms = compute_inverse_power(squared_norms, power=0.5)
    if discount_frequent_features:
        feature_weights = compute_inverse_power(np.log1p(inverted_index.get_row_lengths()))
        query_vectors = query_vectors.scale_values(column_scales=feature_weights)
    return multiply_top_n(
        query_vectors,
        inverted_index,
        k,
        CsrMatrix.from_one_hot(self_indices, inverted_index.column_count),
        row_scales=inverse_query_norms,
        column_scales=inverse_candidate_norms,
        sort_rows=ordered,
        title=Message("Finding nearest neighbors"),
        distribute=True,
    )


def create_self_indices(matrix: CsrMatrix) -> CodeArray:
    """Return the indices of all rows of `matrix`, as `self_indices` for a search among those same rows."""
    return np.arange(matrix.row_count, dtype=np.int32)


def cap_history_lengths(user_items: CsrMatrix) -> CsrMatrix:
    """Subsample each row with more than `MAX_HISTORY_ITEMS` entries to that many, evenly spaced."""
    long_row_indices = np.flatnonzero(user_items.get_row_lengths() > MAX_HISTORY_ITEMS)
    if not len(long_row_indices):
        return user_items
    warn_once(
        PluralMessage(
            "{count:,} user has more than {limit:,} items. Item similarities use a sample of {limit:,} of them.",
            "{count:,} users have more than {limit:,} items. Item similarities use a sample of {limit:,} per user.",
            count=len(long_row_indices),
            limit=MAX_HISTORY_ITEMS,
        )
    )
    is_sampled = np.ones(user_items.entry_count, bool)
    for start, stop in zip(user_items.offsets[long_row_indices], user_items.offsets[long_row_indices + 1], strict=True):
        row_length = stop - start
        # The remainder wraps around exactly `MAX_HISTORY_ITEMS` times, at even intervals. Each wrap selects an entry.
        is_sampled[start:stop] = np.arange(row_length) * MAX_HISTORY_ITEMS % row_length < MAX_HISTORY_ITEMS
    return user_items.filter_entries(is_sampled)
