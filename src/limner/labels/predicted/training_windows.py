"""Builds training examples: the features of users at earlier cutoffs, and their outcomes in the window after each.

Only windows that the log covers completely are used.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.time_units import DAYS_PER_WEEK
from limner.data.timelines.aggregates import EventFilter, ScalarAggregate
from limner.labels.base import Float64Array, LabelUnavailableError, to_epoch_day
from limner.labels.evaluator import LabelEvaluator
from limner.labels.predicted.features import (
    FeatureTable,
    compute_general_features,
    compute_target_features,
    get_target_aggregates,
)
from limner.labels.predicted.sampling import sample_users
from limner.labels.predicted.scoring import select_feature_rows

BooleanMask = NDArray[np.bool_]

MAX_CUTOFFS = 10
MAX_USERS_PER_STRATUM = 12_000
"""The limit at each cutoff on buyers, and separately on other users."""
MAX_USERS_WITHOUT_SAMPLING = 100_000
"""With more users, features at the cutoffs are computed only for a sample that is drawn in advance."""

_HORIZON_TO_WARMUP_RATIO = 6


@dataclass(frozen=True)
class WindowExamples:
    """Training examples, with one row per user and cutoff.

    Attributes:
        cutoffs: The cutoff of each row, ascending.
        features: The features as of the cutoff.
        outcomes: Each outcome in the window that starts at the cutoff.
        previous_outcomes: Each outcome in the window that ends at the cutoff.
    """

    cutoffs: NDArray[np.datetime64]
    features: dict[str, Float64Array]
    outcomes: dict[str, Float64Array]
    previous_outcomes: dict[str, Float64Array]

    def filter_rows(self, mask: BooleanMask) -> WindowExamples:
        """Return the examples where `mask` is true."""
        return WindowExamples(
            self.cutoffs[mask],
            select_feature_rows(self.features, mask),
            select_feature_rows(self.outcomes, mask),
            select_feature_rows(self.previous_outcomes, mask),
        )


class _CutoffFeatures(NamedTuple):
    """The training users at one cutoff, and their general features."""

    user_indices: NDArray[np.intp]
    features: dict[str, Float64Array]


@dataclass
class TrainingWindows:
    """Builds examples for any target event, and caches the general features per cutoff for all predictions.

    Attributes:
        evaluator: The evaluator at the as-of time.
        sampled_indices: The user indices for each cutoff, if they were sampled in advance.
    """

    evaluator: LabelEvaluator
    sampled_indices: Mapping[date, NDArray[np.intp]] | None = None
    _feature_cache: dict[date, _CutoffFeatures] = field(default_factory=dict)

    def compute_current_features(self, target: EventFilter, horizon_days: int) -> dict[str, Float64Array]:
        """Return the features of all users at the as-of time."""
        metadata = self.evaluator.metadata
        features = compute_general_features(self.evaluator)
        target_values = self._compute_aggregates(get_target_aggregates(target, horizon_days), metadata.as_of)
        return features | compute_target_features(target_values, features, metadata.as_of_day, horizon_days)

    def build_examples(
        self, outcomes: Mapping[str, ScalarAggregate], target: EventFilter, horizon_days: int
    ) -> WindowExamples:
        """Return the examples of all cutoffs.

        Args:
            outcomes: The aggregates to compute as outcomes. Each is limited to a window of `horizon_days` here.
            target: The event whose history becomes features.
            horizon_days: The length of a window.
        """
        if self.sampled_indices is None and len(self.evaluator.timelines.users) > MAX_USERS_WITHOUT_SAMPLING:
            return self._sample_windows(target, horizon_days).build_examples(outcomes, target, horizon_days)
        window_outcomes = {name: limit_to_window(aggregate, horizon_days) for name, aggregate in outcomes.items()}
        batches = [
            self._build_cutoff_examples(cutoff, window_outcomes, target, horizon_days)
            for cutoff in self.select_cutoffs(horizon_days)
        ]
        return WindowExamples(
            np.concatenate([batch.cutoffs for batch in batches]),
            _concatenate_tables([batch.features for batch in batches]),
            _concatenate_tables([batch.outcomes for batch in batches]),
            _concatenate_tables([batch.previous_outcomes for batch in batches]),
        )

    def select_cutoffs(self, horizon_days: int) -> list[date]:
        """Return ascending cutoffs, whole weeks apart, from shortly after the log starts to the last complete window.

        Raises:
            LabelUnavailableError: If the log is too short, ends long before the as-of date, or has too many gaps.
        """
        metadata = self.evaluator.metadata
        assert metadata.as_of is not None
        as_of_date = metadata.as_of.date()
        end_date = min(as_of_date, (metadata.last_day or date.min) + timedelta(days=1))
        span_days = (end_date - (metadata.first_day or end_date)).days
        warmup_days = max(DAYS_PER_WEEK, horizon_days // _HORIZON_TO_WARMUP_RATIO)
        required_days = warmup_days + 2 * horizon_days  # One window for training and one for testing.
        if span_days < required_days:
            raise LabelUnavailableError(
                Message(
                    "{required} days of history, to train on {horizon} days and test on the next {horizon}; "
                    "the log has {span}",
                    required=required_days,
                    horizon=horizon_days,
                    span=span_days,
                )
            )
        max_lag_days = max(DAYS_PER_WEEK, horizon_days // 2)
        if (as_of_date - end_date).days > max_lag_days:
            raise LabelUnavailableError(
                Message("a log that reaches the as-of date; it ends on {date}", date=metadata.last_day)
            )

        last_cutoff = end_date - timedelta(days=horizon_days)
        offsets_days = _select_offsets_days(span_days - warmup_days - horizon_days, horizon_days)
        cutoffs = [last_cutoff - timedelta(days=offset_days) for offset_days in offsets_days]
        complete_cutoffs = [
            cutoff
            for cutoff in cutoffs
            if not metadata.overlaps_data_gap(cutoff, cutoff + timedelta(days=horizon_days - 1))
        ]
        if not complete_cutoffs:
            raise LabelUnavailableError(Message("windows of {days} days without a gap in the log", days=horizon_days))
        return complete_cutoffs

    def _build_cutoff_examples(
        self, cutoff: date, outcomes: Mapping[str, ScalarAggregate], target: EventFilter, horizon_days: int
    ) -> WindowExamples:
        user_indices, features = self._get_general_features(cutoff)
        target_aggregates = get_target_aggregates(target, horizon_days)
        history = self._compute_aggregates({**outcomes, **target_aggregates}, self._to_midnight(cutoff), user_indices)
        target_values = {name: history[name] for name in target_aggregates}
        window_end = self._to_midnight(cutoff + timedelta(days=horizon_days))
        return WindowExamples(
            cutoffs=np.full(len(user_indices), np.datetime64(cutoff)),
            features=features | compute_target_features(target_values, features, to_epoch_day(cutoff), horizon_days),
            outcomes=self._compute_aggregates(outcomes, window_end, user_indices),
            previous_outcomes={name: history[name] for name in outcomes},
        )

    def _sample_windows(self, target: EventFilter, horizon_days: int) -> TrainingWindows:
        """Return training windows over the timelines of a sample of the users."""
        evaluator = self.evaluator
        cutoffs = self.select_cutoffs(horizon_days)
        samples = sample_users(evaluator, target, list(map(to_epoch_day, cutoffs)), MAX_USERS_PER_STRATUM)
        all_indices = np.unique(np.concatenate(samples))
        sampled_indices = {
            cutoff: np.searchsorted(all_indices, sample) for cutoff, sample in zip(cutoffs, samples, strict=True)
        }
        timelines = evaluator.timelines.take_users(all_indices)
        return TrainingWindows(LabelEvaluator(evaluator.labels, timelines, evaluator.metadata), sampled_indices)

    def _get_general_features(self, cutoff: date) -> _CutoffFeatures:
        if cutoff not in self._feature_cache:
            metadata = replace(self.evaluator.metadata, as_of=self._to_midnight(cutoff))
            cutoff_evaluator = LabelEvaluator(self.evaluator.labels, self.evaluator.timelines, metadata)
            features = compute_general_features(cutoff_evaluator)
            user_indices = self.sampled_indices[cutoff] if self.sampled_indices else _select_training_users(features)
            self._feature_cache[cutoff] = _CutoffFeatures(user_indices, select_feature_rows(features, user_indices))
        return self._feature_cache[cutoff]

    def _compute_aggregates(
        self,
        aggregates: Mapping[str, ScalarAggregate],
        as_of: datetime | None,
        user_indices: NDArray[np.intp] | slice = slice(None),
    ) -> dict[str, Float64Array]:
        values = self.evaluator.timelines.compute_aggregates(aggregates.values(), as_of)
        return {name: values[aggregate][user_indices] for name, aggregate in aggregates.items()}

    def _to_midnight(self, day: date) -> datetime:
        as_of = self.evaluator.metadata.as_of
        assert as_of is not None
        return datetime.combine(day, time(), as_of.tzinfo)


def limit_to_window(aggregate: ScalarAggregate, window_days: int) -> ScalarAggregate:
    """Return `aggregate` restricted to the last `window_days` days."""
    return replace(aggregate, event_filter=aggregate.event_filter.with_window(window_days))


def _select_offsets_days(max_offset_days: int, horizon_days: int) -> list[int]:
    """Return how many days each cutoff lies before the last one, descending."""
    weeks_to_cover_log = math.ceil(max_offset_days / (DAYS_PER_WEEK * (MAX_CUTOFFS - 1)))
    step_days = DAYS_PER_WEEK * max(1, min(horizon_days // DAYS_PER_WEEK, weeks_to_cover_log))
    offsets_days = set(range(0, max_offset_days + 1, step_days)[:MAX_CUTOFFS])
    if max(offsets_days) < horizon_days:
        offsets_days.add(horizon_days)  # Testing at the last cutoff requires a training window that has ended by then.
    return sorted(offsets_days, reverse=True)


def _select_training_users(features: FeatureTable) -> NDArray[np.intp]:
    """Sample the users who were active before a cutoff, stratified by whether they had purchased."""
    generator = np.random.default_rng(0)
    is_active = features["active_days"] > 0
    is_buyer = np.asarray(features.get("days_since_purchase", np.nan) > 0)
    buyers = generator.permutation(np.flatnonzero(is_active & is_buyer))
    other_users = generator.permutation(np.flatnonzero(is_active & ~is_buyer))
    return np.sort(np.concatenate([buyers[:MAX_USERS_PER_STRATUM], other_users[:MAX_USERS_PER_STRATUM]]))


def _concatenate_tables(tables: Sequence[FeatureTable]) -> dict[str, Float64Array]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
