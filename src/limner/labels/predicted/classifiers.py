"""Predicts the probability that a user has a target event within the horizon."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from limner.common.i18n import Message
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.labels.base import Float64Array, LabelResult
from limner.labels.binning import keep_where
from limner.labels.predicted.backtest import Forecaster, PredictionTask
from limner.labels.predicted.features import FeatureTable
from limner.labels.predicted.learners import DROPOUT_FEATURE, LinearLearner
from limner.labels.predicted.reasons import UserFilter, compute_reasons, is_custom_target
from limner.labels.predicted.repeat_model import RepeatModel
from limner.labels.predicted.reports import build_backtest_report
from limner.labels.predicted.training_windows import BooleanMask, TrainingWindows
from limner.storage.backtest_reports import (
    BASE_RATE,
    BG_NBD,
    FREQUENCY_BASELINE,
    LOGISTIC_RFM,
    RECENCY_BASELINE,
    CountFeature,
)

PROBABILITY_EVIDENCE = (Message("against an average of {usual:.0%}"), Message("main reasons: {reasons}"))

_PURCHASE_RFM_FEATURES = ("days_since_purchase", "orders", "spend")
_ACTIVITY_RFM_FEATURES = ("days_since_active", "active_days", "events")
_PROBABILITY_DECIMALS = 4
_MIN_PROBABILITY = 1e-4
_EXCLUDED_USER_WEIGHT = 1e-9  # Keeps the base rate defined if the filter excludes all training users.


def has_activity(features: FeatureTable) -> BooleanMask:
    """Return which users have been active."""
    return features["active_days"] > 0


def has_target_history(features: FeatureTable) -> BooleanMask:
    """Return which users have had the target event."""
    return features["target_days"] > 0


def describe_horizon(horizon_days: int) -> str:
    """Return the note that completes the definition of a predicted label."""
    return Message("In this log, H is {days} days.", days=horizon_days)


@dataclass(frozen=True)
class EventClassifier:
    """A fitted classifier for one target event, with the features of all users at the as-of time.

    Attributes:
        backtest_repeat_models: The BG/NBD model as of each test cutoff.
    """

    forecaster: Forecaster
    current_features: FeatureTable
    target: EventFilter
    backtest_repeat_models: Sequence[RepeatModel]

    @classmethod
    def fit(
        cls,
        windows: TrainingWindows,
        target: EventFilter,
        horizon_days: int,
        extra_outcomes: Mapping[str, ScalarAggregate] | None = None,
    ) -> EventClassifier:
        """Fit and backtest a classifier.

        Args:
            windows: The source of training examples.
            target: The event to predict.
            horizon_days: The period within which the event counts.
            extra_outcomes: Further outcomes to compute for the examples, for models that reuse them.
        """
        outcomes = {"event_count": ScalarAggregate("count", target), **(extra_outcomes or {})}
        examples = windows.build_examples(outcomes, target, horizon_days)
        linear_feature_names = [*_list_rfm_features(examples.features, target), DROPOUT_FEATURE]
        targets = np.sign(examples.outcomes["event_count"])  # 1 or 0, and NaN if the count is unknown.
        task = PredictionTask(examples, targets, linear_feature_names, horizon_days)
        test_cutoffs = task.select_test_cutoffs()
        current_features = windows.compute_current_features(target, horizon_days)
        repeat_models = [
            RepeatModel.fit(features, _get_count_feature(target))
            for features in (*map(task.get_features, test_cutoffs), current_features)
        ]
        return cls(Forecaster.fit(task, test_cutoffs, repeat_models), current_features, target, repeat_models[:-1])

    @cached_property
    def probabilities(self) -> Float64Array:
        """Each user's probability of the event. It is unknown for users who were never active."""
        return keep_where(has_activity(self.current_features), self.forecaster.predict_values(self.current_features))

    def build_label_result(
        self, label_name: str, user_filter: UserFilter = has_activity, complement: bool = False
    ) -> LabelResult:
        """Return the probabilities as a label, with reasons and a backtest report.

        Args:
            label_name: The name for the report.
            user_filter: Selects the users for whom the label is defined.
            complement: Whether the label is the probability that the event does not occur.

        Raises:
            LabelUnavailableError: If the backtest fails for the selected users.
        """
        forecaster = self.forecaster
        task = forecaster.task

        def orient_probabilities(probabilities: Float64Array) -> Float64Array:
            return 1 - probabilities if complement else probabilities

        test_examples = task.examples.filter_rows(forecaster.test_mask)
        predictions = {
            forecaster.model_name: forecaster.backtest_predictions[forecaster.model_name],
            **self._baseline_predictions,
            BASE_RATE: self._predict_base_rates(user_filter),
        }
        actual = orient_probabilities(task.targets[forecaster.test_mask])
        report = build_backtest_report(
            label_name,
            task.horizon_days,
            forecaster.model_name,
            test_examples,
            keep_where(user_filter(test_examples.features), actual),
            {name: orient_probabilities(values) for name, values in predictions.items()},
            _get_count_feature(self.target),
        )

        is_selected = user_filter(self.current_features)
        values = keep_where(is_selected, orient_probabilities(self.probabilities))
        values = values.round(_PROBABILITY_DECIMALS).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        reasons = compute_reasons(
            forecaster.scorer.compute_contributions, self.current_features, user_filter, self.target, task.horizon_days
        )
        return LabelResult(
            values,
            describe_horizon(task.horizon_days),
            evidence={"usual": np.full(len(values), values[is_selected].mean()), "reasons": reasons.lists},
            backtest_report=report,
            generated_values=reasons.generated_values,
        )

    @cached_property
    def _baseline_predictions(self) -> dict[str, Float64Array]:
        """The backtest predictions of the logistic baselines and of BG/NBD."""
        task = self.forecaster.task
        baseline_features = {
            LOGISTIC_RFM: _list_rfm_features(task.examples.features, self.target),
            RECENCY_BASELINE: ["days_since_target"],
        }
        if is_custom_target(self.target):
            baseline_features[FREQUENCY_BASELINE] = ["target_days"]
        blocks: dict[str, list[Float64Array]] = {name: [] for name in (*baseline_features, BG_NBD)}
        for cutoff, repeat_model in zip(self.forecaster.test_cutoffs, self.backtest_repeat_models, strict=True):
            features, targets, weights = task.build_training_set(task.get_completed_mask(cutoff))
            test_features = task.get_features(cutoff)
            for name, feature_names in baseline_features.items():
                learner = LinearLearner.fit(features, feature_names, targets, weights, is_amount=False)
                blocks[name].append(task.apply_inverse_link(learner.compute_scores(test_features)))
            blocks[BG_NBD].append(repeat_model.compute_event_probabilities(test_features, task.horizon_days))
        return {name: np.concatenate(prediction_blocks) for name, prediction_blocks in blocks.items()}

    def _predict_base_rates(self, user_filter: UserFilter) -> Float64Array:
        """Return, for each test example, the event rate in the windows that had ended by its cutoff."""
        task = self.forecaster.task
        blocks = []
        for cutoff in self.forecaster.test_cutoffs:
            features, targets, weights = task.build_training_set(task.get_completed_mask(cutoff))
            base_rate = np.average(targets, weights=weights * (user_filter(features) + _EXCLUDED_USER_WEIGHT))
            blocks.append(np.full(np.sum(task.examples.cutoffs == cutoff), base_rate))
        return np.concatenate(blocks)


def _get_count_feature(target: EventFilter) -> CountFeature:
    return "orders" if target == PURCHASE_EVENTS else "target_days"


def _list_rfm_features(features: FeatureTable, target: EventFilter) -> list[str]:
    """Return the available recency, frequency and monetary features, with those of a custom target event."""
    uses_purchases = "orders" in features and target != ACTIVITY_EVENTS
    names = [
        name for name in (_PURCHASE_RFM_FEATURES if uses_purchases else _ACTIVITY_RFM_FEATURES) if name in features
    ]
    return [*names, "days_since_target", "target_days"] if is_custom_target(target) else names
