"""Similar items and similar users. Both use cosine similarity on the training data, whatever the model."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from limner.data.interactions.dataset import Interactions
from limner.data.interactions.vocabulary import CodeArray, Vocabulary
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.models.neighbors import cap_history_lengths, find_nearest_neighbors

_NO_INDICES = np.empty(0, np.int32)


def find_similar_items(
    interactions: Interactions, items: Iterable[object] | None, n: int, blocked_ids: Iterable[object] = ()
) -> pa.Table:
    """Return the `n` nearest unblocked items to each of `items`, or to every item, as item, similar, rank and score."""
    blocked_indices = interactions.items.encode_ids(interactions.items.coerce_ids(blocked_ids))

    def find_neighbors(item_indices: CodeArray) -> CsrMatrix:
        return find_item_neighbors(interactions, item_indices, n, blocked_indices[blocked_indices >= 0])

    return _build_similarity_table("item", interactions.items, items, find_neighbors)


def find_item_neighbors(
    interactions: Interactions, item_indices: CodeArray, n: int, blocked_indices: CodeArray = _NO_INDICES
) -> CsrMatrix:
    """Return each item's `n` nearest items by common users or, if there are none, by common categories and tags."""
    user_items = cap_history_lengths(interactions.histories.positive_items)
    item_users = user_items.to_transposed()
    return _find_neighbors_with_fallback(
        item_indices, n, item_users, user_items, interactions.item_topics, blocked_indices
    )


def find_similar_users(interactions: Interactions, users: Iterable[object] | None, n: int) -> pa.Table:
    """Return the `n` nearest users to each of `users`, or to every user, as user, similar, rank and score.

    Similarity is by common items or, for a user who has no item in common with anyone, by common attributes.
    """
    user_items = interactions.histories.positive_items
    attributes = interactions.histories.attributes

    def find_neighbors(user_indices: CodeArray) -> CsrMatrix:
        return _find_neighbors_with_fallback(user_indices, n, user_items, user_items.to_transposed(), attributes)

    return _build_similarity_table("user", interactions.users, users, find_neighbors)


def get_diversity_features(interactions: Interactions) -> CsrMatrix:
    """Return the item vectors that diversity reranking compares: of topics, else of tags, else of users."""
    if interactions.item_topics.entry_count:
        return interactions.item_topics
    has_tags = interactions.tag_items.entry_count > 0
    feature_items = interactions.tag_items if has_tags else interactions.histories.positive_items
    return feature_items.to_transposed().with_values(IMPLICIT_ONES)


def _find_neighbors_with_fallback(
    row_indices: CodeArray,
    n: int,
    behavior_vectors: CsrMatrix,
    inverted_index: CsrMatrix,
    content_vectors: CsrMatrix,
    blocked_indices: CodeArray = _NO_INDICES,
) -> CsrMatrix:
    """Search `behavior_vectors`, whose transpose is `inverted_index`, and `content_vectors` where that finds none."""
    query_vectors = behavior_vectors.take_rows(row_indices)
    neighbors = find_nearest_neighbors(
        query_vectors,
        row_indices,
        inverted_index,
        _compute_squared_norms(behavior_vectors, blocked_indices),
        n,
        ordered=True,
    )
    empty_row_indices = np.flatnonzero(neighbors.get_row_lengths() == 0)
    if not len(empty_row_indices):
        return neighbors
    return neighbors.replace_rows(
        empty_row_indices, _find_content_neighbors(row_indices[empty_row_indices], n, content_vectors, blocked_indices)
    )


def _compute_squared_norms(vectors: CsrMatrix, blocked_indices: CodeArray) -> Float64Array:
    """Return the squared norm of each row. A blocked row gets 0, and is then similar to no query."""
    squared_norms = np.array(vectors.sum_rows(power=2))
    squared_norms[blocked_indices] = 0
    return squared_norms


def _find_content_neighbors(
    row_indices: CodeArray, n: int, content_vectors: CsrMatrix, blocked_indices: CodeArray = _NO_INDICES
) -> CsrMatrix:
    """Return the `n` nearest other rows of `content_vectors` for each of `row_indices`.

    Identical vectors share one search. Otherwise the cost would be quadratic in the size of a large category.
    """
    query_vectors = content_vectors.take_rows(row_indices)
    # A row's hash is the sum, modulo 2 ** 64, of a random number per column times an odd multiplier per value.
    column_hashes = np.random.default_rng(seed=0).integers(2**64, size=content_vectors.column_count, dtype=np.uint64)
    odd_counts = 2 * query_vectors.get_explicit_values().astype(np.uint64) + 1  # The values are whole counts.
    entry_hashes = column_hashes[query_vectors.column_indices] * odd_counts
    row_hashes = np.diff(np.append(np.uint64(0), entry_hashes.cumsum())[query_vectors.offsets])
    _, distinct_row_indices, row_groups = np.unique(row_hashes, return_index=True, return_inverse=True)

    # A shared search cannot exclude the query itself, so it finds one extra neighbor.
    no_self_indices = np.full(len(distinct_row_indices), -1, np.int32)
    group_neighbors = find_nearest_neighbors(
        query_vectors.take_rows(distinct_row_indices),
        no_self_indices,
        content_vectors.to_transposed(),
        _compute_squared_norms(content_vectors, blocked_indices),
        n + 1,
        ordered=True,
    )
    neighbors = group_neighbors.take_rows(row_groups)
    neighbors = neighbors.filter_entries(neighbors.column_indices != row_indices[neighbors.get_row_indices()])
    return neighbors.filter_entries(neighbors.get_positions_in_row() < n)


def _build_similarity_table(
    id_column: str,
    vocabulary: Vocabulary,
    requested_ids: Iterable[object] | None,
    find_neighbors: Callable[[CodeArray], CsrMatrix],
) -> pa.Table:
    ids = vocabulary.ids if requested_ids is None else vocabulary.coerce_ids(requested_ids).unique()
    neighbors = find_neighbors(vocabulary.encode_ids(ids))
    return pa.table(
        {
            id_column: ids.take(neighbors.get_row_indices()),
            "similar": vocabulary.ids.take(neighbors.column_indices),
            "rank": neighbors.get_positions_in_row() + 1,
            "score": neighbors.values,
        }
    )
