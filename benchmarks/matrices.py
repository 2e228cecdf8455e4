"""Users-by-items matrices of various shapes. Those that are not named after a dataset are synthetic."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import get_dataset_path

DATASET_PATHS = {"ml-1m": "ml-1m/ratings.tsv.gz", "gowalla": "gowalla/train.tsv.gz"}

_CLUSTER_COUNT = 10
_UNCLUSTERED_EVENT_FRACTION = 0.5
_WEIGHT_GEOMETRIC_PROBABILITY = 0.3


def read_interaction_matrix(log_path):
    """Return the binary matrix of a dataset file whose first two columns are user and item."""
    pairs = pd.read_csv(get_dataset_path(log_path), sep="," if log_path.endswith(".csv") else "\t")
    user_indices, _ = pd.factorize(pairs.iloc[:, 0], sort=True)
    item_indices, _ = pd.factorize(pairs.iloc[:, 1], sort=True)
    return sparse.csr_matrix((np.ones(len(pairs), np.float32), (user_indices, item_indices)))


def generate_interaction_matrix(user_count, item_count, event_count, weighted=False):
    """Return a matrix with long-tailed activity and popularity. Half of a user's events fall in one item cluster."""
    generator = np.random.default_rng(0)

    def draw_skewed_indices(size):
        return (generator.random(event_count) ** 2 * size).astype(int)

    def shuffle_and_compact(indices, size):
        return np.unique(generator.permutation(size)[indices], return_inverse=True)[1]

    users = draw_skewed_indices(user_count)
    items = draw_skewed_indices(item_count)
    cluster_items = items // _CLUSTER_COUNT * _CLUSTER_COUNT + users % _CLUSTER_COUNT
    items = np.where(generator.random(event_count) < _UNCLUSTERED_EVENT_FRACTION, items, cluster_items)
    rows = shuffle_and_compact(users, user_count)
    columns = shuffle_and_compact(items, item_count)
    weights = generator.geometric(_WEIGHT_GEOMETRIC_PROBABILITY, event_count).astype(np.float32)
    matrix = sparse.csr_matrix((weights, (rows, columns)))
    return matrix if weighted else matrix.sign()


def generate_warmup_matrix():
    """Return a small matrix, for loading a library's code before it is measured."""
    return generate_interaction_matrix(300, 300, 10_000)


def compute_strengths(matrix):
    """Apply Limner's transformation of weights, log2(1 + weight), so that the peers get equivalent input."""
    return matrix if matrix.data.max() == 1 else sparse.csr_matrix(matrix.log1p() / np.float32(np.log(2)))


MATRIX_FACTORIES = {
    "ml-latest-small": partial(read_interaction_matrix, "ml-latest-small/ratings.csv"),
    "ml-1m": partial(read_interaction_matrix, DATASET_PATHS["ml-1m"]),
    "gowalla": partial(read_interaction_matrix, DATASET_PATHS["gowalla"]),
    "wide": partial(generate_interaction_matrix, 3_000, 200_000, 500_000),
    "tall": partial(generate_interaction_matrix, 100_000, 1_000, 500_000),
    "dense": partial(generate_interaction_matrix, 2_000, 1_500, 1_500_000),
    "weighted": partial(generate_interaction_matrix, 20_000, 10_000, 1_000_000, weighted=True),
}
