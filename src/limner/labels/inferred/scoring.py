"""Scores all users chunk by chunk, locally or on a cluster, and finds the reasons for each value."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from limner.data.timelines.aggregator import Aggregator, GroupedChunk
from limner.data.timelines.columns import EventColumns, keep_where
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.labels.base import Float64Array
from limner.labels.inferred.classifier import Calibrator, LinearScorer
from limner.labels.inferred.features import FEATURE_AGGREGATES, FeatureEncoder

_MAX_REASONS = 3
_NO_REASON = -1


class UserScores(NamedTuple):
    """The result for a group of users, with one row per user.

    Attributes:
        class_indices: The most probable class, or NaN for a user without features.
        probabilities: The probability of that class.
        term_reasons: The name codes of the items and terms that contribute most to it, padded with `_NO_REASON`.
        rating_reasons: The same for the items whose ratings contribute most.
    """

    class_indices: Float64Array
    probabilities: Float64Array
    term_reasons: NDArray[np.int32]
    rating_reasons: NDArray[np.int32]


@dataclass(frozen=True)
class AttributeScorer:
    """A fitted model. It holds no training data, so it is cheap to send to workers.

    Attributes:
        value_count: The number of classes that can be predicted. A further class pools the rare values.
        name_codes: For each feature, the code of its name. Features of the same name make one reason.
    """

    encoder: FeatureEncoder
    linear: LinearScorer
    calibrator: Calibrator
    value_count: int
    name_codes: NDArray[np.int32]
    as_of: datetime | None

    def score_chunk(self, columns: EventColumns) -> UserScores:
        """Score the users of one chunk on their events before `as_of`."""
        aggregator = Aggregator(columns, self.as_of)
        features = self.encoder.encode_users(
            {aggregate: _to_term_matrix(aggregator.compute_grouped(aggregate)) for aggregate in FEATURE_AGGREGATES}
        )
        feature_counts = np.diff(features.indptr)
        has_features = feature_counts > 0  # A chunk may have any number of users without events.
        scores = self.linear.compute_scores(features[has_features])
        class_probabilities = self.calibrator.compute_probabilities(scores, feature_counts[has_features])
        class_indices = np.zeros(len(has_features), np.intp)
        class_indices[has_features] = class_probabilities[:, : self.value_count].argmax(axis=1)
        probabilities = np.full(len(has_features), np.nan)
        probabilities[has_features] = class_probabilities[:, : self.value_count].max(axis=1)

        rows = np.repeat(np.arange(len(feature_counts)), feature_counts)
        weights = self.linear.weights
        relative_weights = weights[features.indices, class_indices[rows]] - weights.mean(axis=1)[features.indices]
        contributions = features.data * relative_weights
        is_rating = self.encoder.get_rating_mask()[features.indices]

        def select_reasons(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
            positions = (rows[mask], self.name_codes[features.indices[mask]])
            return _select_top_columns(csr_array((contributions[mask], positions), features.shape))

        return UserScores(
            keep_where(has_features, class_indices),
            probabilities,
            select_reasons(~is_rating & (contributions > 0)),
            select_reasons(is_rating & (contributions > 0)),
        )


def decode_reasons(reason_codes: NDArray[np.int32], names: pa.Array, has_value: NDArray[np.bool_]) -> pa.Array:
    """Return a list of `names` for each row of `reason_codes`. It is null without reasons, or unless `has_value`."""
    is_reason = (reason_codes != _NO_REASON) & has_value[:, None]
    reason_counts = is_reason.sum(axis=1)
    offsets = np.append(0, reason_counts.cumsum()).astype(np.int32)
    reasons = pa.DictionaryArray.from_arrays(reason_codes[is_reason], names)
    return pa.ListArray.from_arrays(offsets, reasons, mask=pa.array(reason_counts == 0))


def _to_term_matrix(chunk: GroupedChunk) -> UserTermMatrix:
    shape = (len(chunk.offsets) - 1, len(chunk.terms))
    return UserTermMatrix(chunk.terms, csr_array((chunk.totals, chunk.term_indices, chunk.offsets), shape))


def _select_top_columns(matrix: csr_array) -> NDArray[np.int32]:
    """Return the columns of the `_MAX_REASONS` largest entries of each row, in descending order."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    order = np.lexsort((-matrix.data, rows))
    ranks = np.arange(len(rows)) - matrix.indptr[rows]
    is_top = ranks < _MAX_REASONS
    top_columns = np.full((matrix.shape[0], _MAX_REASONS), _NO_REASON, np.int32)
    top_columns[rows[is_top], ranks[is_top]] = matrix.indices[order[is_top]]
    return top_columns
