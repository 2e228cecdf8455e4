"""A calibrated linear classifier on sparse features, with its cross-validation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from limner.common.threads import limit_blas_threads, map_in_threads
from limner.labels.base import Float64Array
from limner.storage.inference_reports import FOLD_COUNT

ClassIndices = NDArray[np.intp]

_L2_PENALTIES = (27, 9, 3, 1, 1 / 3, 1 / 9)
_SOLVER_TOLERANCE = 1e-3
_LOG_SCALE_PRIOR_VARIANCE = 0.25
_MIN_AUC = 0.55
# In nats. Without any signal, twice the gain is about 2 χ²(1), since each pair of users enters cross-validation twice.
# A gain of 10 is then 3.2 standard deviations.
_MIN_LOG_LIKELIHOOD_GAIN = 10


@dataclass(frozen=True)
class Calibrator:
    """P(class) = softmax(biases + scales · (n / typical_feature_count) ^ exponent · scores), for n nonzero features.

    The exponent lets the same score count for less if it rests on a short history. Each class has its own scale,
    shrunk toward a common one, since a middle band is often less predictable than the extremes.
    """

    biases: Float64Array
    scales: Float64Array
    exponent: float
    typical_feature_count: float

    @classmethod
    def fit(cls, scores: Float64Array, feature_counts: NDArray[np.integer], classes: ClassIndices) -> Calibrator:
        """Minimize the log loss of out-of-fold `scores`, which have one row per user and one column per class."""
        user_count, class_count = scores.shape
        # As in Platt scaling, smoothed targets keep the scale finite if the classes are separable.
        priors = np.bincount(classes) / user_count
        targets = (user_count * np.eye(class_count)[classes] + priors) / (user_count + 1)
        typical_feature_count = float(np.median(feature_counts))
        log_ratios = np.log(feature_counts / typical_feature_count)
        score_unit = float(scores.std()) or 1.0

        def compute_loss_and_gradient(parameters: Float64Array) -> tuple[float, Float64Array]:
            scale, exponent = parameters[:2]
            biases, log_factors = parameters[2:].reshape(2, class_count)
            adjusted_scores = np.outer(np.exp(exponent * log_ratios), np.exp(log_factors) / score_unit) * scores
            log_probabilities = log_softmax(biases + scale * adjusted_scores, axis=1)
            loss = log_factors @ log_factors / (2 * _LOG_SCALE_PRIOR_VARIANCE) - (targets * log_probabilities).sum()
            residuals = np.exp(log_probabilities) - targets
            scale_gradients = residuals * adjusted_scores
            gradient = np.r_[
                scale_gradients.sum(),
                scale * (log_ratios @ scale_gradients).sum(),
                residuals.sum(axis=0),
                scale * scale_gradients.sum(axis=0) + log_factors / _LOG_SCALE_PRIOR_VARIANCE,
            ]
            return loss / user_count, gradient / user_count

        bounds = [(0, None), (0, 1), *[(None, None)] * (2 * class_count)]
        initial_parameters = np.r_[0, 0, np.log(priors), np.zeros(class_count)]
        solution = minimize(compute_loss_and_gradient, initial_parameters, jac=True, bounds=bounds).x
        biases, log_factors = solution[2:].reshape(2, class_count)
        return cls(biases, solution[0] * np.exp(log_factors) / score_unit, solution[1], typical_feature_count)

    def compute_probabilities(self, scores: Float64Array, feature_counts: NDArray[np.integer]) -> Float64Array:
        """Return the probability of each class for each row of `scores`."""
        user_factors = (feature_counts / self.typical_feature_count) ** self.exponent
        return np.asarray(softmax(self.biases + np.outer(user_factors, self.scales) * scores, axis=1))


class LinearScorer(NamedTuple):
    """Approximate log-odds relative to the class priors: one Newton step of L2-regularized logistic regression.

    The step is a ridge regression of y / p - 1 with the penalty λ / p, for a class with the indicator y and prior p.

    Attributes:
        weights: One row per feature and one column per class.
    """

    weights: Float64Array
    intercepts: Float64Array

    @classmethod
    def fit(cls, features: csr_array, classes: ClassIndices, l2_penalty: float) -> LinearScorer:
        """Fit one ridge regression per class. Each class index up to the maximum must occur in `classes`."""
        priors = np.bincount(classes) / len(classes)
        targets = np.eye(len(priors))[classes] / priors - 1
        model = Ridge(l2_penalty / priors, solver="lsqr", tol=_SOLVER_TOLERANCE).fit(features, targets)
        return cls(np.ascontiguousarray(model.coef_.T), model.intercept_)

    def compute_scores(self, features: csr_array) -> Float64Array:
        """Return one row per user and one column per class."""
        return np.asarray(features @ self.weights + self.intercepts)


@dataclass(frozen=True)
class CrossValidation:
    """The out-of-fold predictions under one L2 penalty.

    Attributes:
        probabilities: The calibrated probability of each user and class, from the model that did not see the user.
    """

    classes: ClassIndices
    l2_penalty: float
    calibrator: Calibrator
    probabilities: Float64Array

    @property
    def log_loss(self) -> float:
        return float(-np.log(self.probabilities[np.arange(len(self.classes)), self.classes]).mean())

    @property
    def baseline_log_loss(self) -> float:
        """The log loss of predicting the class priors for everyone."""
        return float(-np.log(np.bincount(self.classes)[self.classes] / len(self.classes)).mean())

    def compute_class_aucs(self) -> Float64Array:
        """Return the area under the ROC curve of each class against the rest."""
        columns = enumerate(self.probabilities.T)
        return np.array([roc_auc_score(self.classes == index, column) for index, column in columns])

    def compute_auc(self) -> float:
        """Return the mean of the class AUCs, weighted by class size."""
        return float(np.average(self.compute_class_aucs(), weights=np.bincount(self.classes)))

    def is_better_than_chance(self) -> bool:
        """Return whether the gain over the class priors is both statistically significant and of practical size."""
        gain = len(self.classes) * (self.baseline_log_loss - self.log_loss)
        return gain >= _MIN_LOG_LIKELIHOOD_GAIN and self.compute_auc() >= _MIN_AUC


def cross_validate(features: csr_array, classes: ClassIndices) -> CrossValidation:
    """Lower the L2 penalty while the cross-validated log loss improves, and return the best result.

    Args:
        features: One non-empty row per user.
        classes: The class of each user. Each index up to the maximum must occur at least twice.
    """
    order = np.random.default_rng(0).permutation(len(classes))
    folds = np.empty(len(classes), int)
    folds[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % FOLD_COUNT  # Stratified.
    with limit_blas_threads():
        best = _evaluate_penalty(features, classes, folds, _L2_PENALTIES[0])
        for l2_penalty in _L2_PENALTIES[1:]:
            candidate = _evaluate_penalty(features, classes, folds, l2_penalty)
            if candidate.log_loss >= best.log_loss:
                break
            best = candidate
    return best


def _evaluate_penalty(
    features: csr_array, classes: ClassIndices, folds: NDArray[np.integer], l2_penalty: float
) -> CrossValidation:
    def score_fold(fold: int) -> Float64Array:
        scorer = LinearScorer.fit(features[folds != fold], classes[folds != fold], l2_penalty)
        return scorer.compute_scores(features[folds == fold])

    scores = np.empty((len(classes), classes.max() + 1))
    for fold, fold_scores in enumerate(map_in_threads(score_fold, range(FOLD_COUNT))):
        scores[folds == fold] = fold_scores
    feature_counts = np.diff(features.indptr)
    calibrator = Calibrator.fit(scores, feature_counts, classes)
    probabilities = calibrator.compute_probabilities(scores, feature_counts)
    return CrossValidation(classes, l2_penalty, calibrator, probabilities)
