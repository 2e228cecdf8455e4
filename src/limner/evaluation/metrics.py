"""The ground truth of a test set, and the top-N metrics of an evaluation table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from limner.data.interactions.dataset import Interactions
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import Int64Array
from limner.kernels.csr import CsrMatrix, is_in_sorted
from limner.models.metrics import RankingHits

RANKING_METRIC_COLUMNS = (
    "precision",
    "recall",
    "coverage",
    "popularity",
    "ndcg",
    "map",
    "hit_rate",
    "mean_recall",
    "gini",
)
COUNT_COLUMNS = ("hits", "users", "test_pairs")


@dataclass(frozen=True)
class GroundTruth:
    """The relevant test items of the users who have both a training history and such items.

    Attributes:
        user_indices: Each test user's index in the training data.
        relevant_items: Each test user's relevant items that occur in the training data.
        relevant_counts: Each test user's number of relevant items, including those that the training data lacks.
    """

    user_indices: CodeArray
    relevant_items: CsrMatrix
    relevant_counts: Int64Array

    @classmethod
    def from_split(cls, train: Interactions, test: Interactions, repeats: bool) -> GroundTruth:
        """Take the items with positive feedback in `test` as relevant, unless every model would exclude them.

        Excluded are a user's training items with negative feedback and, without `repeats`, those with positive.
        """
        user_indices = train.users.encode_ids(test.users.ids)
        test_items = test.histories.positive_items
        known_items = test_items.remap_columns(train.encode_items(test), len(train.items))
        histories = train.histories
        excluded_items = histories.get_negative_items() if repeats else histories.seen_items
        is_excluded = is_in_sorted(known_items.get_pair_keys(), excluded_items.take_rows(user_indices).get_pair_keys())
        relevant_items = known_items.filter_entries(~is_excluded)
        excluded_counts = known_items.get_row_lengths() - relevant_items.get_row_lengths()
        relevant_counts = test_items.get_row_lengths() - excluded_counts

        history_sizes = histories.seen_items.get_row_lengths() + histories.tag_counts.get_row_lengths()
        has_history = np.append(history_sizes > 0, False)  # The last element is for the index -1 of unknown users.
        row_indices = np.flatnonzero(has_history[user_indices] & (relevant_counts > 0))
        return cls(user_indices[row_indices], relevant_items.take_rows(row_indices), relevant_counts[row_indices])


def compute_ranking_metrics(
    recommendations: CsrMatrix,
    ground_truth: GroundTruth,
    item_popularity: Int64Array,
    is_training_item: NDArray[np.bool_],
    top_n_values: list[int],
) -> list[dict[str, float]]:
    """Return `RANKING_METRIC_COLUMNS` and `COUNT_COLUMNS` for each of `top_n_values`.

    Args:
        recommendations: The items of each test user in rank order, up to the largest N.
        ground_truth: The relevant items.
        item_popularity: Each item's number of training users with positive feedback.
        is_training_item: Whether each item has any feedback in the training data.
        top_n_values: The values of N.
    """
    relevant_counts = ground_truth.relevant_counts
    user_count = len(ground_truth.user_indices)
    positions = recommendations.get_positions_in_row()
    hits = RankingHits.from_recommendations(recommendations, ground_truth.relevant_items, relevant_counts)

    def compute_metrics_at(n: int) -> dict[str, float]:
        hit_counts = hits.count_hits(n)
        top_items = recommendations.column_indices[positions < n]
        impression_counts = np.bincount(top_items, minlength=recommendations.column_count)
        metrics = {
            "precision": hit_counts.sum() / (n * user_count),
            "recall": hit_counts.sum() / relevant_counts.sum(),
            "coverage": np.count_nonzero(impression_counts[is_training_item]) / is_training_item.sum(),
            "popularity": (impression_counts * np.log1p(item_popularity)).sum() / max(impression_counts.sum(), 1),
            "ndcg": np.mean(hits.compute_ndcg(n)),
            "map": np.mean(hits.compute_average_precision(n)),
            "hit_rate": np.mean(hit_counts > 0),
            "mean_recall": np.mean(hit_counts / relevant_counts),
            "gini": compute_gini_coefficient(impression_counts[is_training_item]),
            "hits": hit_counts.sum(),
            "users": user_count,
            "test_pairs": relevant_counts.sum(),
        }
        return {name: float(value) for name, value in metrics.items()}

    return [compute_metrics_at(n) for n in top_n_values]


def compute_gini_coefficient(counts: NDArray[np.integer]) -> float:
    """Return the inequality of `counts`: 0 if all are equal, and 1 if only one is nonzero."""
    size = len(counts)
    if size < 2 or not counts.any():
        return 0.0
    rank_weights = 2 * np.arange(1, size + 1) - size - 1
    return float((rank_weights * np.sort(counts)).sum() / ((size - 1) * counts.sum()))
