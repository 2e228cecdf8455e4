"""Clusters items by an embedding of their text and of the text of the items that are bought with them.

The embedding is latent semantic analysis (Deerwester et al., 1990). Spherical k-means splits the items into many small
clusters, which are then merged by Ward's criterion until a merge would lose too much cohesion. So the data determines
the number of clusters. BLAS must be limited to one thread for reproducible results.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Embedding = NDArray[np.float32]
Labels = NDArray[np.int64]

NO_TOPIC = -1

MAX_SMALL_CATALOG_SIZE = 300
"""Up to this many distinct texts are too few to learn which words are related, so their vectors are not reduced."""

_DIMENSION_COUNT = 64
_OVERSAMPLING = 16
_POWER_ITERATION_COUNT = 3
_MAX_TRAINING_ROWS = 20_000
_SMALL_CATALOG_CO_PURCHASE_WEIGHT = 0.15  # More would make the few co-purchased texts interchangeable.
_INITIAL_CLUSTER_COUNT = MAX_SMALL_CATALOG_SIZE
_ITERATION_COUNT = 8
_MAX_COHESION_LOSS_PER_ROW = 0.0018
_MIN_SIMILARITY_TO_MERGE = 0.05
_RELATED_SIMILARITY = 0.3
_MAX_RELATED_COHESION_PER_ROW = 0.08  # Related clusters are merged up to about a tenth of the catalog.
_MIN_RELATED_COHESION_LIMIT = 15
_ALWAYS_MERGED_SIMILARITY = 0.6
_ROWS_PER_BLOCK = 20_000
_EPSILON = 1e-6


def embed_items(vectors: sparse.csr_array, co_purchases: sparse.csr_array) -> Embedding:
    """Return a unit vector for each row of `vectors`, or zeros if it has neither terms nor co-purchases.

    Args:
        vectors: The TF-IDF vectors, in pseudorandom order, so that the first rows are a sample.
        co_purchases: The weights of each row's co-purchased rows, which sum to at most 1.
    """
    embedding = normalize_rows(vectors @ _find_principal_directions(vectors[:_MAX_TRAINING_ROWS]))
    is_small_catalog = len(embedding) <= MAX_SMALL_CATALOG_SIZE
    if not is_small_catalog:
        np.subtract(embedding, embedding.mean(axis=0), out=embedding, where=embedding.any(axis=1, keepdims=True))
    embedding += (_SMALL_CATALOG_CO_PURCHASE_WEIGHT if is_small_catalog else 1) * (co_purchases @ embedding)
    if not is_small_catalog:
        # Passing the embedding through the terms lets an item benefit from the purchases of items with its words.
        term_embedding = vectors.T @ normalize_rows(embedding) / (vectors.sum(axis=0)[:, None] + 1)
        embedding += normalize_rows(vectors @ term_embedding)
    return normalize_rows(embedding)


def cluster_rows(embedding: Embedding) -> Labels:
    """Return a cluster index for each row of `embedding`, or `NO_TOPIC` for a row of zeros."""
    is_embedded = embedding.any(axis=1)
    labels = np.full(len(embedding), NO_TOPIC)
    sample = embedding[np.flatnonzero(is_embedded)[:_MAX_TRAINING_ROWS]]
    if len(sample):
        cluster_sums = _run_kmeans(sample, sample[:_INITIAL_CLUSTER_COUNT])
        cluster_sums = _run_kmeans(sample, _merge_clusters(cluster_sums, len(sample)))
        labels[is_embedded] = find_nearest_centroids(embedding, cluster_sums)[is_embedded]
    return labels


def find_nearest_centroids(embedding: Embedding, centroids: Embedding) -> Labels:
    """Return the index of the centroid with the highest cosine similarity for each row."""
    directions = normalize_rows(centroids.copy()).T
    starts = range(0, len(embedding), _ROWS_PER_BLOCK)
    return np.concatenate(
        [(embedding[start : start + _ROWS_PER_BLOCK] @ directions).argmax(axis=1) for start in starts]
    )


def build_membership_matrix(labels: Labels, label_count: int) -> sparse.csr_array:
    """Return a binary matrix of labels by rows. A row with `NO_TOPIC` has no entry."""
    rows = np.flatnonzero(labels != NO_TOPIC)
    return sparse.csr_array((np.ones(len(rows), np.float32), (labels[rows], rows)), shape=(label_count, len(labels)))


def normalize_rows(matrix: Embedding) -> Embedding:
    """Scale each row of `matrix` to unit length in place. A row of rounding errors becomes zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    matrix *= np.divide(1, norms, out=np.zeros_like(norms), where=norms > _EPSILON)[:, None]
    return matrix


def _find_principal_directions(vectors: sparse.csr_array) -> Embedding:
    """Return the leading right singular vectors as columns, by randomized SVD (Halko et al., 2011)."""
    row_count, term_count = vectors.shape
    dimension_count = row_count if row_count <= MAX_SMALL_CATALOG_SIZE else _DIMENSION_COUNT
    rank = min(dimension_count + _OVERSAMPLING, row_count, term_count)
    basis = vectors @ np.random.default_rng(0).standard_normal((term_count, rank), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        basis = vectors @ (vectors.T @ np.linalg.qr(basis).Q)
    directions, singular_values, _ = np.linalg.svd(vectors.T @ np.linalg.qr(basis).Q, full_matrices=False)
    return np.asarray(directions[:, singular_values > np.sqrt(_EPSILON)][:, :dimension_count], np.float32)


def _run_kmeans(embedding: Embedding, centroids: Embedding) -> Embedding:
    """Run spherical k-means from `centroids`, and return the sum of the rows of each nonempty cluster."""
    for _ in range(_ITERATION_COUNT):
        labels = find_nearest_centroids(embedding, centroids)
        cluster_sums = build_membership_matrix(labels, len(centroids)) @ embedding
        centroids = cluster_sums[np.unique(labels)]
    return centroids


def _merge_clusters(cluster_sums: Embedding, row_count: int) -> Embedding:
    """Repeatedly merge the eligible pair of clusters that loses the least cohesion, and return the remaining sums.

    The cohesion of a cluster, the summed cosine of its rows with their centroid, is the length of its sum.
    """
    sums = cluster_sums.astype(np.float64)
    products = sums @ sums.T
    norms = np.sqrt(products.diagonal())
    is_active = np.ones(len(sums), bool)
    max_related_cohesion = max(_MAX_RELATED_COHESION_PER_ROW * row_count, _MIN_RELATED_COHESION_LIMIT)

    def compute_losses(index: int) -> NDArray[np.float64]:
        losses = norms + norms[index] - np.sqrt(np.maximum(norms**2 + norms[index] ** 2 + 2 * products[index], 0))
        similarities = products[index] / (norms * norms[index])
        is_cheap = (losses <= _MAX_COHESION_LOSS_PER_ROW * row_count) & (similarities >= _MIN_SIMILARITY_TO_MERGE)
        is_related = (similarities >= _RELATED_SIMILARITY) & (norms + norms[index] <= max_related_cohesion)
        is_eligible = is_active & (is_cheap | is_related | (similarities >= _ALWAYS_MERGED_SIMILARITY))
        is_eligible[index] = False
        return np.where(is_eligible, losses, np.inf)

    pair_losses = np.array([compute_losses(index) for index in range(len(sums))])
    while True:
        kept, merged = divmod(int(pair_losses.argmin()), len(sums))
        if np.isinf(pair_losses[kept, merged]):
            return sums[is_active].astype(np.float32)
        sums[kept] += sums[merged]
        is_active[merged] = False
        products[kept] = products[:, kept] = sums @ sums[kept]
        norms[kept] = np.sqrt(products[kept, kept])
        pair_losses[kept] = pair_losses[:, kept] = compute_losses(kept)
        pair_losses[merged] = pair_losses[:, merged] = np.inf
