"""Selects and calibrates a model by backtesting it at earlier cutoffs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from limner.common.i18n import Message
from limner.common.threads import limit_blas_threads, map_in_threads
from limner.labels.base import Float64Array, LabelUnavailableError
from limner.labels.predicted.features import FeatureTable
from limner.labels.predicted.learners import LinearLearner, TreeLearner
from limner.labels.predicted.repeat_model import RepeatModel
from limner.labels.predicted.scoring import (
    BlendedScorer,
    add_dropout_feature,
    compute_tree_offsets,
    map_user_blocks,
    select_feature_rows,
)
from limner.labels.predicted.training_windows import BooleanMask, WindowExamples
from limner.storage.backtest_reports import BLEND, BOOSTED_TREES, LOG_LINEAR, LOGISTIC

MIN_EXAMPLES = 25
"""The minimum number of positive and of negative examples, in the training data and again in the test data."""

_MAX_TEST_CUTOFFS = 3
_TEST_CUTOFFS_PER_HORIZON = 3
_MIN_WEIGHT_HALF_LIFE_DAYS = 90
_HORIZONS_PER_WEIGHT_HALF_LIFE = 2
_BLEND_TREE_WEIGHT = 2 / 3
_BLEND_LOSS_DISCOUNT = 0.01  # Another model must have a loss this much lower to replace the blend.
_CALIBRATION_SHRINKAGE = 0.5  # The fraction of a backtest's bias that is assumed to persist. The rest is seasonal.


class TrainingSet(NamedTuple):
    """The arguments of a learner's `fit`."""

    features: FeatureTable
    targets: Float64Array
    weights: Float64Array


class _Calibration(NamedTuple):
    slope: float
    intercept: float

    def adjust_scores(self, scores: Float64Array) -> Float64Array:
        return self.slope * scores + self.intercept


@dataclass(frozen=True)
class PredictionTask:
    """A probability or an amount to learn from examples.

    Attributes:
        targets: For each example, 1 or 0 for a probability, or the amount. NaN excludes the example.
        linear_feature_names: The features of the linear model.
        amount_weights: For an amount, the weight of each example. None for a probability.
    """

    examples: WindowExamples
    targets: Float64Array
    linear_feature_names: Sequence[str]
    horizon_days: int
    amount_weights: Float64Array | None = None

    @property
    def is_amount(self) -> bool:
        """Whether the target is an amount rather than a probability."""
        return self.amount_weights is not None

    @property
    def tree_weights(self) -> dict[str, float]:
        """The candidate models by name, each as the weight of the trees against the linear model."""
        linear_model_name = LOG_LINEAR if self.is_amount else LOGISTIC
        return {BLEND: _BLEND_TREE_WEIGHT, BOOSTED_TREES: 1.0, linear_model_name: 0.0}

    def has_enough_examples(self, mask: BooleanMask) -> bool:
        """Return whether the examples in `mask` satisfy `MIN_EXAMPLES`."""
        targets = self.targets[mask & ~np.isnan(self.targets)]
        if self.is_amount:
            return len(targets) >= MIN_EXAMPLES
        return count_minority_class(targets) >= MIN_EXAMPLES

    def describe_missing_examples(self) -> str:
        """Return the missing inputs of a task with too few examples."""
        if self.is_amount:
            return Message("{count} past amounts for training, and as many for testing", count=MIN_EXAMPLES)
        cutoffs = self.examples.cutoffs
        latest_targets = self.targets[cutoffs == cutoffs.max()] if len(cutoffs) else self.targets
        return Message(
            "{count} past examples of each outcome for training, and as many for testing; in the last {days} days, "
            "{positive_count:,} existing users had the event and {negative_count:,} did not",
            count=MIN_EXAMPLES,
            days=self.horizon_days,
            positive_count=int(np.sum(latest_targets == 1)),
            negative_count=int(np.sum(latest_targets == 0)),
        )

    def get_completed_mask(self, cutoff: np.datetime64) -> BooleanMask:
        """Return which examples have an outcome window that has ended by `cutoff`."""
        return np.asarray(self.examples.cutoffs + self.horizon_days <= cutoff)

    def select_test_cutoffs(self) -> list[np.datetime64]:
        """Return the latest cutoffs with enough earlier training data, ascending and at least H / 3 days apart."""
        min_spacing_days = self.horizon_days // _TEST_CUTOFFS_PER_HORIZON
        test_cutoffs: list[np.datetime64] = []
        for cutoff in np.unique(self.examples.cutoffs)[::-1]:
            is_spaced = not test_cutoffs or cutoff + min_spacing_days <= test_cutoffs[-1]
            if is_spaced and self.has_enough_examples(self.get_completed_mask(cutoff)):
                test_cutoffs.append(cutoff)
        return sorted(test_cutoffs[:_MAX_TEST_CUTOFFS])

    def build_training_set(self, mask: BooleanMask) -> TrainingSet:
        """Return the examples in `mask` that have a target, with weights that decay with the age of the cutoff."""
        mask = mask & ~np.isnan(self.targets)
        examples = self.examples.filter_rows(mask)
        age_days = (examples.cutoffs.max() - examples.cutoffs).astype(float)
        half_life_days = max(_MIN_WEIGHT_HALF_LIFE_DAYS, _HORIZONS_PER_WEIGHT_HALF_LIFE * self.horizon_days)
        weights = 0.5 ** (age_days / half_life_days)
        if self.amount_weights is not None:
            weights *= self.amount_weights[mask]
        return TrainingSet(examples.features, self.targets[mask], weights / weights.mean())

    def get_features(self, cutoff: np.datetime64) -> FeatureTable:
        """Return the features of the examples at `cutoff`."""
        return select_feature_rows(self.examples.features, self.examples.cutoffs == cutoff)

    def fit_scorers(
        self, masks: Sequence[BooleanMask], repeat_models: Sequence[RepeatModel | None]
    ) -> list[BlendedScorer]:
        """Fit both learners on the examples of each mask, with the repeat model at the same index."""
        linear_learners = []
        tree_arguments = []
        for mask, repeat_model in zip(masks, repeat_models, strict=True):
            features, targets, weights = self.build_training_set(mask)
            linear_features = add_dropout_feature(features, repeat_model)
            linear = LinearLearner.fit(linear_features, self.linear_feature_names, targets, weights, self.is_amount)
            offsets = compute_tree_offsets(linear, linear_features) if repeat_model else None
            linear_learners.append(linear)
            tree_arguments.append((features, targets, weights, self.is_amount, offsets))
        tree_learners = map_in_threads(lambda arguments: TreeLearner.fit(*arguments), tree_arguments)
        return list(map(BlendedScorer, linear_learners, tree_learners, repeat_models))

    def apply_inverse_link(self, scores: Float64Array) -> Float64Array:
        """Convert scores to probabilities, or to amounts capped at the largest target."""
        if self.is_amount:
            return np.asarray(np.exp(scores.clip(max=np.log(np.nanmax(self.targets)))))
        return np.asarray(expit(scores))


@dataclass(frozen=True)
class Forecaster:
    """The model with the lowest backtest loss on a task, retrained on all examples and calibrated.

    Attributes:
        test_cutoffs: The cutoffs of the backtest.
        test_mask: Which examples belong to those cutoffs.
        backtest_predictions: For each candidate model, its uncalibrated predictions for those examples.
    """

    task: PredictionTask
    model_name: str
    scorer: BlendedScorer
    calibration: _Calibration
    test_cutoffs: Sequence[np.datetime64]
    test_mask: BooleanMask
    backtest_predictions: dict[str, Float64Array]

    @classmethod
    def fit(
        cls, task: PredictionTask, test_cutoffs: Sequence[np.datetime64], repeat_models: Sequence[RepeatModel] = ()
    ) -> Forecaster:
        """Backtest the candidate models, and keep the one with the lowest calibrated loss.

        Args:
            task: What to learn.
            test_cutoffs: The cutoffs of the backtest.
            repeat_models: For a probability, the model as of each of `test_cutoffs`, and then as of the as-of time.

        Raises:
            LabelUnavailableError: If there are too few examples for training or testing.
        """
        cutoffs = task.examples.cutoffs
        test_mask = np.isin(cutoffs, np.array(test_cutoffs, "M8[D]"))
        training_masks = list(map(task.get_completed_mask, test_cutoffs))
        if not all(map(task.has_enough_examples, [test_mask, *training_masks])):
            raise LabelUnavailableError(task.describe_missing_examples())
        # The largest training set comes first, so that the threads finish at about the same time.
        masks = [np.ones(len(cutoffs), bool), *training_masks[::-1]]
        final_scorer, *backtest_scorers = task.fit_scorers(masks, repeat_models[::-1] or [None] * len(masks))
        scores = _score_candidates(task, test_cutoffs, backtest_scorers[::-1])

        has_target = np.isfinite(task.targets[test_mask])
        targets = task.targets[test_mask][has_target]
        weights = None if task.amount_weights is None else task.amount_weights[test_mask][has_target]
        calibrations = {}
        losses = {}
        for name, model_scores in scores.items():
            calibrations[name] = _fit_calibration(model_scores[has_target], targets, weights)
            losses[name] = _compute_loss(calibrations[name].adjust_scores(model_scores[has_target]), targets, weights)
        losses[BLEND] *= 1 - _BLEND_LOSS_DISCOUNT
        best_name = min(losses, key=lambda name: losses[name])

        return cls(
            task=task,
            model_name=best_name,
            scorer=replace(final_scorer, tree_weight=task.tree_weights[best_name]),
            calibration=calibrations[best_name],
            test_cutoffs=test_cutoffs,
            test_mask=test_mask,
            backtest_predictions={name: task.apply_inverse_link(model_scores) for name, model_scores in scores.items()},
        )

    def predict_values(self, features: FeatureTable) -> Float64Array:
        """Return the calibrated probability or amount of each user."""
        score_blocks = map_user_blocks(self.scorer.compute_scores, features, Message("Predicting"))
        return self.task.apply_inverse_link(self.calibration.adjust_scores(np.concatenate(list(score_blocks))))


def count_minority_class(targets: Float64Array) -> int:
    """Return the size of the smaller class among binary `targets`."""
    positive_count = int(targets.sum())
    return min(positive_count, len(targets) - positive_count)


def _score_candidates(
    task: PredictionTask, test_cutoffs: Sequence[np.datetime64], scorers: Sequence[BlendedScorer]
) -> dict[str, Float64Array]:
    """Return each candidate model's scores for the test examples, using the scorer trained for each cutoff."""
    blocks = [
        scorer.compute_learner_scores(task.get_features(cutoff))
        for cutoff, scorer in zip(test_cutoffs, scorers, strict=True)
    ]
    linear_scores, tree_scores = np.concatenate(blocks, axis=1)
    return {name: (1 - weight) * linear_scores + weight * tree_scores for name, weight in task.tree_weights.items()}


def _fit_calibration(scores: Float64Array, targets: Float64Array, amount_weights: Float64Array | None) -> _Calibration:
    """Fit Platt scaling for a probability, or match the weighted total for an amount, and shrink the correction."""
    from sklearn.linear_model import LogisticRegression  # scikit-learn is slow to import.

    if amount_weights is not None:
        slope = 1.0
        intercept = float(np.log(targets @ amount_weights / (np.exp(scores) @ amount_weights)))
    else:
        with limit_blas_threads():
            platt_model = LogisticRegression(solver="newton-cholesky").fit(scores[:, None], targets)
        slope = max(float(platt_model.coef_[0, 0]), 0)
        intercept = float(platt_model.intercept_[0])
    return _Calibration(1 + _CALIBRATION_SHRINKAGE * (slope - 1), _CALIBRATION_SHRINKAGE * intercept)


def _compute_loss(scores: Float64Array, targets: Float64Array, amount_weights: Float64Array | None) -> float:
    """Return the log loss for a probability, or the mean gamma deviance for an amount."""
    from sklearn.metrics import log_loss, mean_gamma_deviance

    if amount_weights is None:
        return float(log_loss(targets, expit(scores)))
    return float(mean_gamma_deviance(targets, np.exp(scores), sample_weight=amount_weights))
