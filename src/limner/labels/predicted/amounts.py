"""Predicts a user's orders or spend within the horizon, as P(purchase) * E[amount | purchase].

The conditional amount is learned as a multiple of the user's own historical rate, so that it extrapolates to the few
users who buy far more than the rest. It is then blended with the previous period's amount, with the weight that
minimizes the squared error of the backtest.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.timelines.aggregates import PURCHASE_EVENTS, TRANSACTION_EVENTS, ScalarAggregate
from limner.labels.base import Float64Array, LabelResult
from limner.labels.binning import keep_where
from limner.labels.evaluator import LabelEvaluator
from limner.labels.predicted.backtest import Forecaster, PredictionTask
from limner.labels.predicted.bgnbd import GammaGamma
from limner.labels.predicted.classifiers import EventClassifier, describe_horizon, has_activity
from limner.labels.predicted.features import DAYS_PER_MONTH, FeatureTable
from limner.labels.predicted.reasons import compute_reasons
from limner.labels.predicted.reports import build_backtest_report
from limner.labels.predicted.scoring import BlendedScorer
from limner.labels.predicted.training_windows import limit_to_window
from limner.storage.backtest_reports import BASE_RATE, BG_NBD, BG_NBD_GAMMA_GAMMA, LAST_PERIOD_BASELINE, BacktestReport

AMOUNT_DECIMALS = 2

_LINEAR_FEATURES = ("spend_per_month", "orders_per_month", "days_since_purchase", "order_value", "spend_30d")
_BASELINE_OFFSET_QUANTILE = 0.25
_WEIGHT_CAP_QUANTILE = 0.99
_MAX_PREVIOUS_PERIOD_WEIGHT = 0.5
_MIN_DENOMINATOR = 1e-9


class AmountSpec(NamedTuple):
    """An amount that can be predicted.

    Attributes:
        label_name: The predicted label, which also names the outcome in the training examples.
        aggregate: Computes the amount from events.
        divisor: Converts the aggregate to the unit of the label.
        monthly_rate_feature: The feature with the user's historical amount per month.
        minimum_if_purchase: The lower bound of the amount, given a purchase.
    """

    label_name: str
    aggregate: ScalarAggregate
    divisor: int
    monthly_rate_feature: str
    minimum_if_purchase: int


ORDERS_SPEC = AmountSpec(
    label_name="expected_orders",
    aggregate=ScalarAggregate("distinct", PURCHASE_EVENTS, "order_or_date"),
    divisor=1,
    monthly_rate_feature="orders_per_month",
    minimum_if_purchase=1,
)
SPEND_SPEC = AmountSpec(
    label_name="expected_spend",
    aggregate=ScalarAggregate("sum", TRANSACTION_EVENTS, "amount_micros"),
    divisor=MICROS_PER_CURRENCY_UNIT,
    monthly_rate_feature="spend_per_month",
    minimum_if_purchase=0,
)


@dataclass(frozen=True)
class _RateBaseline:
    """A user's amount over one horizon at their historical rate, plus an offset that keeps it positive."""

    feature_name: str
    horizon_days: int
    offset: float

    def compute_amounts(self, features: FeatureTable) -> Float64Array:
        return np.asarray(np.fmax(features[self.feature_name], 0) * self.horizon_days / DAYS_PER_MONTH + self.offset)


class _AmountModel(NamedTuple):
    """A fitted model of the amount given a purchase. `forecaster` predicts it as a multiple of `baseline`."""

    forecaster: Forecaster
    baseline: _RateBaseline
    previous_period_weight: float
    report: BacktestReport


def predict_amount(spec: AmountSpec, classifier: EventClassifier, evaluator: LabelEvaluator) -> LabelResult:
    """Return the expected amount of each user. The evidence field `given` has the amount given a purchase.

    Args:
        spec: The amount to predict.
        classifier: The purchase classifier. Its examples must include the amount as an outcome.
        evaluator: Provides the purchase propensity and the previous period's amount.

    Raises:
        LabelUnavailableError: If the purchase propensity is unavailable, or the backtest fails.
    """
    propensity = evaluator.require_result("purchase_propensity").values
    model = _fit_amount_model(spec, classifier)
    features = classifier.current_features
    horizon_days = classifier.forecaster.task.horizon_days

    previous_amounts = np.fmax(evaluator[limit_to_window(spec.aggregate, horizon_days)] / spec.divisor, 0)
    weight = model.previous_period_weight
    model_term = (1 - weight) * model.forecaster.predict_values(features) * model.baseline.compute_amounts(features)
    conditional_amounts = np.maximum(model_term + weight * previous_amounts / propensity, spec.minimum_if_purchase)

    # d ln(p) / d logit(p) = 1 - p, which puts the classifier's log-odds on the scale of the amount's logarithm.
    log_odds_scale = 1 - np.nanmean(propensity)
    compute_contributions = partial(
        _combine_contributions, model.forecaster.scorer, model.baseline, classifier.forecaster.scorer, log_odds_scale
    )
    reasons = compute_reasons(compute_contributions, features, has_activity, classifier.target, horizon_days)
    return LabelResult(
        (propensity * conditional_amounts).round(AMOUNT_DECIMALS),
        describe_horizon(horizon_days),
        evidence={"given": conditional_amounts, "reasons": reasons.lists},
        backtest_report=model.report,
        generated_values=reasons.generated_values,
    )


def _fit_amount_model(spec: AmountSpec, classifier: EventClassifier) -> _AmountModel:
    purchase_forecaster = classifier.forecaster
    purchase_task = purchase_forecaster.task
    examples = purchase_task.examples
    horizon_days = purchase_task.horizon_days
    amounts = np.nan_to_num(examples.outcomes[spec.label_name]) / spec.divisor
    previous_amounts = np.nan_to_num(examples.previous_outcomes[spec.label_name]) / spec.divisor
    buyer_amounts = keep_where((purchase_task.targets == 1) & (amounts > 0), amounts)

    offset = float(np.nanquantile(buyer_amounts, _BASELINE_OFFSET_QUANTILE)) if np.isfinite(buyer_amounts).any() else 1
    baseline = _RateBaseline(spec.monthly_rate_feature, horizon_days, offset)
    baseline_amounts = baseline.compute_amounts(examples.features)
    # The cap keeps one user with very large amounts from dominating the predictions for all others.
    capped_amounts = np.minimum(baseline_amounts, np.quantile(baseline_amounts, _WEIGHT_CAP_QUANTILE))
    feature_names = [name for name in _LINEAR_FEATURES if name in examples.features]
    multiples = buyer_amounts / baseline_amounts
    task = PredictionTask(examples, multiples, feature_names, horizon_days, amount_weights=np.sqrt(capped_amounts))
    forecaster = Forecaster.fit(task, purchase_forecaster.test_cutoffs)

    test_mask = purchase_forecaster.test_mask
    actual = keep_where(np.isfinite(purchase_task.targets), amounts)[test_mask]
    predicted = (
        purchase_forecaster.backtest_predictions[purchase_forecaster.model_name]
        * forecaster.backtest_predictions[forecaster.model_name]
        * baseline_amounts[test_mask]
    )
    corrections = np.maximum(previous_amounts[test_mask], 0) - predicted
    example_weights = (capped_amounts / baseline_amounts)[test_mask] ** 2
    previous_period_weight = _fit_correction_weight(corrections, actual - predicted, example_weights)
    predictions = {
        forecaster.model_name: predicted + previous_period_weight * corrections,
        LAST_PERIOD_BASELINE: previous_amounts[test_mask],
        BG_NBD_GAMMA_GAMMA if spec == SPEND_SPEC else BG_NBD: _predict_with_bg_nbd(spec, classifier),
        BASE_RATE: _predict_mean_amounts(forecaster, amounts),
    }
    test_examples = examples.filter_rows(test_mask)
    report = build_backtest_report(
        spec.label_name,
        horizon_days,
        forecaster.model_name,
        test_examples,
        actual,
        predictions,
        "orders",
        is_amount=True,
    )
    return _AmountModel(forecaster, baseline, previous_period_weight, report)


def _fit_correction_weight(corrections: Float64Array, residuals: Float64Array, example_weights: Float64Array) -> float:
    """Return the weighted least-squares coefficient of `residuals` on `corrections`, within its bounds."""
    weighted_corrections = corrections * example_weights
    denominator = max(float(weighted_corrections @ corrections), _MIN_DENOMINATOR)
    return float(np.clip(np.nansum(weighted_corrections * residuals) / denominator, 0, _MAX_PREVIOUS_PERIOD_WEIGHT))


def _predict_with_bg_nbd(spec: AmountSpec, classifier: EventClassifier) -> Float64Array:
    """Return each test example's expected orders by BG/NBD. For spend, Gamma-Gamma gives their value."""
    task = classifier.forecaster.task
    blocks = []
    for cutoff, repeat_model in zip(classifier.forecaster.test_cutoffs, classifier.backtest_repeat_models, strict=True):
        features = task.get_features(cutoff)
        amounts = repeat_model.compute_expected_counts(features, task.horizon_days)
        if spec == SPEND_SPEC:
            history = (np.nan_to_num(features["orders"]), features["order_value"])
            amounts *= GammaGamma.fit(*history).compute_expected_values(*history)
        blocks.append(amounts)
    return np.concatenate(blocks)


def _predict_mean_amounts(forecaster: Forecaster, amounts: Float64Array) -> Float64Array:
    """Return, for each test example, the mean amount of the windows that had ended by its cutoff."""
    task = forecaster.task
    blocks = []
    for cutoff in forecaster.test_cutoffs:
        example_count = np.sum(task.examples.cutoffs == cutoff)
        blocks.append(np.full(example_count, amounts[task.get_completed_mask(cutoff)].mean()))
    return np.concatenate(blocks)


def _combine_contributions(
    amount_scorer: BlendedScorer,
    baseline: _RateBaseline,
    purchase_scorer: BlendedScorer,
    log_odds_scale: float,
    features: FeatureTable,
) -> dict[str, Float64Array]:
    """Return each feature's contribution to the logarithm of the expected amount."""
    contributions = amount_scorer.compute_contributions(features)
    rate_name = baseline.feature_name
    contributions[rate_name] = contributions[rate_name] + np.log(baseline.compute_amounts(features))
    for name, log_odds in purchase_scorer.compute_contributions(features).items():
        contributions[name] = contributions.get(name, 0) + log_odds_scale * log_odds
    return contributions
