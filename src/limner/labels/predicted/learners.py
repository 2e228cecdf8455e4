"""The two learners: a linear model on a few features, and gradient-boosted trees on all of them.

Both return scores that are sums of per-feature contributions: log-odds for a probability, and logarithms for an amount.
scikit-learn and LightGBM are imported on first use, because they are slow to import and only training needs them.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from limner.common.threads import limit_blas_threads
from limner.kernels.trees import TreeEnsemble
from limner.labels.base import Float64Array
from limner.labels.predicted.features import FEATURES, FeatureTable

DROPOUT_FEATURE = "dropout_probability"
"""A feature of the linear model only. It enters without a logarithm, and can only lower the score."""

_DROPOUT_SCALE = 3  # Gives the probability the range of a logarithmic term, and thus a similar L2 penalty.
_GAMMA_L2_PENALTY = 0.02
_BOOSTING_ROUNDS = 150
_EXAMPLES_PER_LEAF = 5000
_MIN_LEAVES = 4
_MAX_LEAVES = 12
_LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.05,
    "min_data_in_leaf": 50,
    "lambda_l2": 10,
    "feature_fraction": 0.3,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    # LightGBM's threads busy-wait, which takes minutes on a loaded machine. Models are trained in parallel instead.
    "num_threads": 1,
    "verbosity": -1,
}


@dataclass(frozen=True)
class LinearLearner:
    """Logistic or gamma regression with two terms per feature: ln(1 + x), and an indicator for unknown."""

    feature_names: Sequence[str]
    term_means: Float64Array
    coefficients: Float64Array
    intercept: float

    @classmethod
    def fit(
        cls,
        features: FeatureTable,
        feature_names: Sequence[str],
        targets: Float64Array,
        weights: Float64Array,
        is_amount: bool,
    ) -> LinearLearner:
        """Fit a gamma regression if `is_amount`, otherwise a logistic regression, on the features named."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import GammaRegressor, LogisticRegression

        terms = _build_design_matrix(features, feature_names)
        term_means = terms.mean(axis=0)
        if is_amount:
            model = GammaRegressor(alpha=_GAMMA_L2_PENALTY, solver="newton-cholesky")
        else:
            model = LogisticRegression(solver="newton-cholesky")
        with limit_blas_threads(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(terms - term_means, targets, sample_weight=weights)
        coefficients = np.ravel(model.coef_)
        if dict(zip(feature_names, coefficients[::2], strict=True)).get(DROPOUT_FEATURE, 0) > 0:
            other_names = [name for name in feature_names if name != DROPOUT_FEATURE]
            return cls.fit(features, other_names, targets, weights, is_amount)
        return cls(feature_names, term_means, coefficients, float(np.ravel(model.intercept_)[0]))

    def compute_contributions(self, features: FeatureTable) -> dict[str, Float64Array]:
        """Return each feature's contribution to each row's score."""
        terms = (_build_design_matrix(features, self.feature_names) - self.term_means) * self.coefficients
        # Each feature has two adjacent columns: its logarithm, and its indicator for unknown.
        return {name: terms[:, 2 * index] + terms[:, 2 * index + 1] for index, name in enumerate(self.feature_names)}

    def compute_scores(self, features: FeatureTable) -> Float64Array:
        """Return each row's score."""
        return np.asarray(sum(self.compute_contributions(features).values()) + self.intercept)


@dataclass(frozen=True)
class TreeLearner:
    """Small gradient-boosted trees, trained by LightGBM and evaluated by a kernel that also yields contributions."""

    feature_names: Sequence[str]
    ensemble: TreeEnsemble

    @classmethod
    def fit(
        cls,
        features: FeatureTable,
        targets: Float64Array,
        weights: Float64Array,
        is_amount: bool,
        offsets: Float64Array | None = None,
    ) -> TreeLearner:
        """Fit with the gamma objective if `is_amount`, otherwise with log loss and monotone constraints.

        Boosting starts from the scores `offsets`, if given. The caller must add them to the learner's scores.
        """
        import lightgbm

        feature_names = list(features)
        parameters = _LIGHTGBM_PARAMETERS | {
            "objective": "gamma" if is_amount else "binary",
            "monotone_constraints": [0 if is_amount else FEATURES[name].monotone_constraint for name in feature_names],
            "num_leaves": int(np.clip(len(targets) // _EXAMPLES_PER_LEAF, _MIN_LEAVES, _MAX_LEAVES)),
        }
        matrix = stack_features(features, feature_names).T
        dataset = lightgbm.Dataset(
            matrix, targets, weight=weights, init_score=offsets, params={"feature_pre_filter": False}
        )
        booster = lightgbm.train(parameters, dataset, _BOOSTING_ROUNDS)
        return cls(feature_names, TreeEnsemble.from_lightgbm_text(booster.model_to_string()))

    def compute_contributions(self, features: FeatureTable) -> dict[str, Float64Array]:
        """Return each feature's contribution to each row's score."""
        matrix = stack_features(features, self.feature_names)
        contributions = np.zeros(matrix.shape)
        self.ensemble.predict_scores(matrix, contributions)
        return dict(zip(self.feature_names, contributions, strict=True))

    def compute_scores(self, features: FeatureTable) -> Float64Array:
        """Return each row's score."""
        return self.ensemble.predict_scores(stack_features(features, self.feature_names))


def stack_features(features: FeatureTable, feature_names: Sequence[str]) -> Float64Array:
    """Return a matrix with one row per feature."""
    return np.array([features[name] for name in feature_names], float)


def _build_design_matrix(features: FeatureTable, feature_names: Sequence[str]) -> Float64Array:
    terms = []
    for name in feature_names:
        values = features[name]
        terms.append(_DROPOUT_SCALE * values if name == DROPOUT_FEATURE else np.log1p(np.fmax(values, 0)))
        terms.append(np.isnan(values))
    return np.column_stack(terms)
