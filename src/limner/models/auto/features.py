"""Merges the candidates of several models, and computes the ranker's features.

Ids and row order are never features. A stored ranker refers to features by position, so their order is part of the
model file format.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.kernels.compilation import Float32Array, Float64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, compute_inverse_power, decode_pairs, encode_pairs
from limner.kernels.dense import DenseMatrix
from limner.kernels.product_terms import compute_dot_products
from limner.kernels.sparse_product import multiply_top_n
from limner.models.buy_again import BuyAgain, RepurchaseHistory

FeatureColumn = NDArray[Any]

RETRIEVAL_DEPTH = 150
"""The number of items that each source retrieves per user."""
MAX_RERANKED_CANDIDATES = 100
"""The number of candidates per user that rank fusion passes to the ranker."""

_RANK_FUSION_OFFSET = 10
_EPSILON = 1e-6
_MAX_PROFILE_TERMS = 300
_TREND_HALF_LIVES_DAYS = (7, 45)
_TREND_SMOOTHING = 0.1
_REPURCHASE_HALF_LIVES_DAYS = (10, 40, 160)
_WEIGHTED_REPURCHASE_HALF_LIFE_DAYS = 60
_PRIOR_INTERVAL_DAYS = 30
_ACTIVITY_SMOOTHING = 1e-3
_NOT_IN_HISTORY = -1  # The value of a repurchase feature for an item that the user has never chosen.


@dataclass(frozen=True)
class RerankerCandidates:
    """The candidates of a batch of users. The matrices have one column per entry of `fused_scores`.

    Attributes:
        fused_scores: Users by items, with ascending columns and the rank fusion scores as values.
        ranks: One row per source: the candidate's zero-based position there, or `RETRIEVAL_DEPTH` if it is absent.
        scores: One row per source with its score, or 0. Then one row per source with that score divided by the
            source's highest score for the user.
    """

    fused_scores: CsrMatrix
    ranks: DenseMatrix
    scores: DenseMatrix

    @classmethod
    def from_recommendations(
        cls, recommendations_by_source: list[CsrMatrix], source_weights: list[float]
    ) -> RerankerCandidates:
        """Keep each user's top candidates by reciprocal rank fusion: Σ weight / (position + `_RANK_FUSION_OFFSET`)."""
        source_count = len(recommendations_by_source)
        pair_keys, entry_pairs = np.unique(
            np.concatenate([retrieved.get_pair_keys() for retrieved in recommendations_by_source]), return_inverse=True
        )
        ranks = np.full((source_count, len(pair_keys)), RETRIEVAL_DEPTH, np.float32)
        scores = np.zeros((2 * source_count, len(pair_keys)), np.float32)
        fusion_scores = np.zeros(len(pair_keys), np.float32)
        start = 0
        for source_index, retrieved in enumerate(recommendations_by_source):
            pair_indices = entry_pairs[start : start + retrieved.entry_count]
            positions = retrieved.get_positions_in_row()
            highest_scores = retrieved.values[np.arange(retrieved.entry_count) - positions]
            ranks[source_index, pair_indices] = positions
            scores[source_index, pair_indices] = retrieved.values
            scores[source_count + source_index, pair_indices] = retrieved.values / highest_scores
            fusion_scores[pair_indices] += (source_weights[source_index] + _EPSILON) / (positions + _RANK_FUSION_OFFSET)
            start += retrieved.entry_count

        user_count = recommendations_by_source[0].row_count
        item_count = recommendations_by_source[0].column_count
        row_indices, item_indices = decode_pairs(pair_keys)
        offsets = np.searchsorted(row_indices, np.arange(user_count + 1)).astype(np.int64)
        merged = CsrMatrix(offsets, item_indices.astype(np.uint32), fusion_scores, item_count)
        is_selected = np.zeros(len(pair_keys), bool)
        top_entries = merged.argsort_by_value()[merged.get_positions_in_row() < MAX_RERANKED_CANDIDATES]
        is_selected[top_entries] = True
        return cls(merged.filter_entries(is_selected), ranks[:, is_selected], scores[:, is_selected])


@dataclass(frozen=True)
class RerankerItemFeatures:
    """The features that depend only on the item.

    Attributes:
        dense_values: Features by items, flattened by rows. The first feature is the log of relative popularity. They
            are ratios, so they mean the same in a validation split as in the whole log.
        tag_vectors: Each item's tag counts, normalized to unit length.
        term_vectors: Each item's topics and tags, weighted by IDF and normalized to unit length.
    """

    dense_values: Annotated[Float32Array, StoredAs("figures")]
    tag_vectors: Annotated[CsrMatrix, StoredAs("tags")]
    term_vectors: Annotated[CsrMatrix, StoredAs("words")]

    @classmethod
    def create_empty(cls) -> RerankerItemFeatures:
        """Return the placeholder that a model without a ranker stores."""
        return cls(IMPLICIT_ONES, CsrMatrix.create_empty(0, 0), CsrMatrix.create_empty(0, 0))


def compute_item_features(interactions: Interactions, repeats: bool) -> RerankerItemFeatures:
    """Compute each item's popularity, trend and content features and, with `repeats`, its repurchase statistics."""
    histories = interactions.histories
    user_items = histories.positive_items
    popularity = user_items.sum_columns()
    mean_popularity = popularity.sum() / max(len(popularity), 1)
    log_popularity = np.log((popularity + 1) / (mean_popularity + 1))
    log_user_activity = user_items.with_values(IMPLICIT_ONES).scale_values(np.log1p(user_items.get_row_lengths()))
    mean_user_activity = log_user_activity.sum_columns() * compute_inverse_power(popularity)
    has_negative_feedback = histories.seen_items.entry_count > user_items.entry_count
    if has_negative_feedback:
        positive_rate = (popularity + 1) / (histories.seen_items.sum_columns() + 2)  # With Laplace smoothing.
    else:
        positive_rate = np.ones(len(popularity))
    features = [log_popularity, mean_user_activity, positive_rate]

    if interactions.has_timestamps:
        for half_life_days in _TREND_HALF_LIVES_DAYS:
            decayed_histories = histories.apply_weights(weighted=False, half_life_days=half_life_days)
            recent = decayed_histories.positive_items.sum_columns()
            log_recent_popularity = np.log((recent + _TREND_SMOOTHING) / (recent.mean() + _TREND_SMOOTHING))
            features += [log_recent_popularity, log_recent_popularity - log_popularity]
        if repeats:
            repurchase_statistics = BuyAgain().learn(interactions)
            features += [repurchase_statistics.repeat_fractions, repurchase_statistics.interval_days]

    item_tags = interactions.tag_items.to_transposed()
    item_terms = CsrMatrix.stack_columns(interactions.item_topics, item_tags.with_values(np.sqrt(item_tags.values)))
    term_idf = np.log1p(item_terms.row_count * compute_inverse_power(item_terms.count_column_entries()))
    return RerankerItemFeatures(
        dense_values=np.array(features, np.float32).ravel(),
        tag_vectors=item_tags.normalize_rows(),
        term_vectors=item_terms.scale_values(column_scales=term_idf).normalize_rows(),
    )


def compute_candidate_features(
    candidates: RerankerCandidates,
    histories: UserHistories,
    item_features: RerankerItemFeatures,
    uses_repurchase_features: bool,
) -> DenseMatrix:
    """Return the ranker's input: one row per candidate and one column per feature."""
    pairs = candidates.fused_scores
    row_indices = pairs.get_row_indices()
    user_items = histories.positive_items
    dense_features = item_features.dense_values.reshape(-1, user_items.column_count)
    log_popularity = dense_features[0]
    history_popularity = _compute_row_means(user_items, log_popularity[user_items.column_indices])[row_indices]
    columns: list[FeatureColumn] = [
        *candidates.ranks,
        *candidates.scores,
        pairs.values,
        *dense_features[:, pairs.column_indices],
        log_popularity[pairs.column_indices] - history_popularity,
        history_popularity,
        user_items.get_row_lengths()[row_indices],
    ]
    if item_features.term_vectors.column_count:
        columns += _compute_content_features(pairs, histories, item_features)
    if uses_repurchase_features:
        columns += _compute_repurchase_features(pairs, histories)
    return np.array(columns, np.float32).T


def _compute_content_features(
    pairs: CsrMatrix, histories: UserHistories, item_features: RerankerItemFeatures
) -> list[FeatureColumn]:
    """Return the similarities of each candidate to the user's own tags, and to the terms of the user's items."""
    row_indices = pairs.get_row_indices()
    user_tags = histories.tag_counts
    tag_vectors = item_features.tag_vectors
    term_vectors = item_features.term_vectors
    no_exclusions = CsrMatrix.create_empty(histories.positive_items.row_count, term_vectors.column_count)
    user_terms = multiply_top_n(
        histories.positive_items, term_vectors, _MAX_PROFILE_TERMS, no_exclusions, sort_rows=False
    )
    cosines = [
        compute_dot_products(user_tags.normalize_rows(), tag_vectors, pairs),
        compute_dot_products(user_tags.with_values(np.sqrt(user_tags.values)).normalize_rows(), tag_vectors, pairs),
        compute_dot_products(user_terms.normalize_rows(), term_vectors, pairs),
    ]
    relative_cosines = [cosine / (_compute_row_means(pairs, cosine)[row_indices] + _EPSILON) for cosine in cosines]
    weighted_fusion_scores = [pairs.values * relative_cosine for relative_cosine in relative_cosines]
    # The fraction of the squared norm of the item's tag vector that falls on tags the user has applied.
    tag_coverage = compute_dot_products(
        user_tags.with_values(IMPLICIT_ONES), tag_vectors.with_values(tag_vectors.values**2), pairs
    )
    return [
        *cosines,
        *relative_cosines,
        *weighted_fusion_scores,
        tag_coverage,
        user_tags.get_row_lengths()[row_indices],
    ]


def _compute_repurchase_features(pairs: CsrMatrix, histories: UserHistories) -> list[FeatureColumn]:
    """Return how often and how recently the user chose each candidate, and how active the user is overall."""
    user_items = histories.positive_items
    history = RepurchaseHistory.from_event_matrix(histories.item_events)
    history_users = user_items.get_row_indices()

    # An active day is a distinct (user, age in days). Those of one user are sorted from the latest to the oldest.
    active_day_keys = np.unique(
        encode_pairs(history_users[history.interaction_day_pair_indices], history.interaction_day_ages.astype(np.int64))
    )
    active_day_users, active_day_ages = decode_pairs(active_day_keys)
    last_day_keys = encode_pairs(history_users, history.days_since_last.astype(np.int64))
    last_day_indices = np.searchsorted(active_day_keys, last_day_keys)
    active_days_since_last = last_day_indices - np.searchsorted(active_day_users, history_users)

    interval_days = (history.span_days + _PRIOR_INTERVAL_DAYS) / history.interaction_day_counts
    pair_features: list[FeatureColumn] = [
        history.interaction_day_counts,
        history.days_since_last,
        interval_days,
        history.days_since_last / interval_days,
        active_days_since_last,
        history.count_decayed_interaction_days(_WEIGHTED_REPURCHASE_HALF_LIFE_DAYS, weighted=True),
    ]
    user_features: list[FeatureColumn] = []
    for half_life_days in _REPURCHASE_HALF_LIVES_DAYS:
        day_weights = np.exp2(-active_day_ages.astype(float) / half_life_days)
        decayed_active_days = np.bincount(active_day_users, day_weights, user_items.row_count) + _ACTIVITY_SMOOTHING
        decayed_day_counts = history.count_decayed_interaction_days(half_life_days)
        pair_features += [decayed_day_counts, decayed_day_counts / decayed_active_days[history_users]]
        user_features.append(decayed_active_days)
    user_features.append(_compute_row_means(user_items, history.interaction_day_counts))

    history_entries = _find_entries(user_items, pairs)
    row_indices = pairs.get_row_indices()
    # The index -1 of a candidate that is not in the history selects the appended value.
    columns = [np.append(feature, _NOT_IN_HISTORY)[history_entries] for feature in pair_features]
    return columns + [feature[row_indices] for feature in user_features]


def _find_entries(matrix: CsrMatrix, pairs: CsrMatrix) -> NDArray[np.int64]:
    """Return the index of each entry of `pairs` among the entries of `matrix`, whose columns ascend, or -1."""
    matrix_keys = np.append(matrix.get_pair_keys(), -1)  # The sentinel is for keys beyond the last entry.
    pair_keys = pairs.get_pair_keys()
    entries = np.searchsorted(matrix_keys[:-1], pair_keys)
    entries[matrix_keys[entries] != pair_keys] = -1
    return entries


def _compute_row_means(matrix: CsrMatrix, entry_values: NDArray[np.floating]) -> Float64Array:
    """Return the mean of `entry_values` within each row of `matrix`, or 0 for an empty row."""
    return matrix.with_values(entry_values).sum_rows() * compute_inverse_power(matrix.get_row_lengths())
