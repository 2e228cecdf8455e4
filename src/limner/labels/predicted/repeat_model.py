"""Applies BG/NBD to a feature table, as a source of the dropout feature and as a baseline."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from limner.labels.base import Float64Array
from limner.labels.predicted.bgnbd import BgNbd, RepeatHistories
from limner.labels.predicted.features import FeatureTable


@dataclass(frozen=True)
class RepeatModel:
    """A BG/NBD model of the target event, fitted to the users' histories at one time.

    Attributes:
        count_feature: The feature that counts the occurrences of the target event.
    """

    model: BgNbd
    count_feature: str

    @classmethod
    def fit(cls, features: FeatureTable, count_feature: str) -> RepeatModel:
        """Fit the model to the users who have had the target event."""
        return cls(BgNbd.fit(_extract_histories(features, count_feature)), count_feature)

    def compute_dropout_probabilities(self, features: FeatureTable) -> Float64Array:
        """Return the probability that each user has stopped for good. It is 0 without a history of the event."""
        return np.nan_to_num(self.model.compute_dropout_probabilities(_extract_histories(features, self.count_feature)))

    def compute_event_probabilities(self, features: FeatureTable, horizon_days: int) -> Float64Array:
        """Return the probability of the event within `horizon_days`. It is 0 without a history of the event."""
        histories = _extract_histories(features, self.count_feature)
        return np.nan_to_num(self.model.compute_purchase_probabilities(histories, horizon_days))

    def compute_expected_counts(self, features: FeatureTable, horizon_days: int) -> Float64Array:
        """Return the expected number of events within `horizon_days`. It is 0 without a history of the event."""
        histories = _extract_histories(features, self.count_feature)
        return np.nan_to_num(self.model.compute_expected_purchases(histories, horizon_days))


def _extract_histories(features: FeatureTable, count_feature: str) -> RepeatHistories:
    age_days = features["days_since_first_target"]
    repeat_counts = np.maximum(features[count_feature] - 1, 0)
    return RepeatHistories(repeat_counts, age_days - features["days_since_target"], age_days)
