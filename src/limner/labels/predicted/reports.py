"""Computes the metrics of a backtest, and rejects a model that does not beat the base rate."""

from collections.abc import Mapping
from datetime import date
from itertools import product
from typing import SupportsFloat

import numpy as np

from limner.common.i18n import Message
from limner.labels.base import Float64Array, LabelUnavailableError
from limner.labels.predicted.backtest import MIN_EXAMPLES, count_minority_class
from limner.labels.predicted.training_windows import WindowExamples
from limner.storage.backtest_reports import BASE_RATE, BacktestReport, BacktestResult, CalibrationGroup, CountFeature

_CHANCE_AUC = 0.5
_MIN_AUC_STANDARD_ERRORS = 3
_TOP_DECILE_QUANTILE = 0.9
_METRIC_DECIMALS = 4
_CALIBRATION_COUNT_RANGES = ((1, 1), (2, 3), (4, None))


def build_backtest_report(
    label_name: str,
    horizon_days: int,
    model_name: str,
    examples: WindowExamples,
    actual: Float64Array,
    predictions: Mapping[str, Float64Array],
    count_feature: CountFeature,
    is_amount: bool = False,
) -> BacktestReport:
    """Score the selected model and the baselines at each cutoff.

    Args:
        label_name: The predicted label.
        horizon_days: The length of the outcome window.
        model_name: The selected model.
        examples: The test examples.
        actual: The outcome of each test example. Examples with NaN are ignored.
        predictions: The predictions of `model_name`, `BASE_RATE` and any other baselines.
        count_feature: The feature by which, with recency, the examples are grouped to report calibration.
        is_amount: Whether the outcome is an amount rather than 0 or 1.

    Raises:
        LabelUnavailableError: If there are too few test examples, or the model does not beat the base rate.
    """
    has_outcome = ~np.isnan(actual)
    cutoffs = examples.cutoffs[has_outcome]
    actual = actual[has_outcome]
    predictions = {name: values[has_outcome] for name, values in predictions.items()}
    results = []
    for cutoff in np.unique(cutoffs):
        at_cutoff = cutoffs == cutoff
        for name, values in predictions.items():
            results.append(_score_predictions(cutoff.item(), name, actual[at_cutoff], values[at_cutoff], is_amount))

    example_count = len(actual) if is_amount else count_minority_class(actual)
    if example_count < MIN_EXAMPLES:
        raise LabelUnavailableError(
            Message(
                "{required} past examples of each outcome for testing; there are {count}",
                required=MIN_EXAMPLES,
                count=example_count,
            )
        )
    calibration = _compute_calibration(
        examples.features[count_feature][has_outcome],
        examples.features["days_since_target"][has_outcome],
        horizon_days,
        actual,
        predictions[model_name],
    )
    report = BacktestReport(label_name, horizon_days, model_name, results, count_feature, calibration)
    model_error = np.mean((predictions[model_name] - actual) ** 2)
    base_rate_error = np.mean((predictions[BASE_RATE] - actual) ** 2)
    is_rejected = model_error >= base_rate_error or (not is_amount and not _has_significant_auc(report, actual))
    if is_rejected:
        raise LabelUnavailableError(
            Message("a predictable pattern in the log: no model beat the base rate in the backtest"),
            BacktestReport(label_name, horizon_days, None, results),
        )
    return report


def _compute_calibration(
    counts: Float64Array, recency_days: Float64Array, horizon_days: int, actual: Float64Array, predicted: Float64Array
) -> list[CalibrationGroup]:
    """Compare the mean prediction with the mean outcome by event count and recency, pooled over the cutoffs."""
    recency_ranges = ((0, horizon_days), (horizon_days + 1, 2 * horizon_days), (2 * horizon_days + 1, None))
    groups = []
    for (min_count, max_count), (min_days, max_days) in product(_CALIBRATION_COUNT_RANGES, recency_ranges):
        is_member = (min_count <= counts) & (counts <= (max_count or np.inf))
        is_member &= (min_days <= recency_days) & (recency_days <= (max_days or np.inf))
        if is_member.any():
            means = (_round_metric(predicted[is_member].mean()), _round_metric(actual[is_member].mean()))
            groups.append(CalibrationGroup(min_count, max_count, min_days, max_days, int(is_member.sum()), *means))
    return groups


def _has_significant_auc(report: BacktestReport, actual: Float64Array) -> bool:
    """Test the mean AUC against chance. The cutoffs share their users, so they count as one sample of mean size."""
    aucs = [result.auc for result in report.results if result.model == report.model and result.auc is not None]
    if not aucs:
        return False
    positive_count = actual.sum() / len(aucs)
    negative_count = (1 - actual).sum() / len(aucs)
    # The standard error of the Mann-Whitney statistic under the null hypothesis.
    standard_error = ((positive_count + negative_count + 1) / (12 * positive_count * negative_count)) ** 0.5
    return bool(np.mean(aucs) - _CHANCE_AUC > _MIN_AUC_STANDARD_ERRORS * standard_error)


def _score_predictions(
    cutoff: date, model_name: str, actual: Float64Array, predicted: Float64Array, is_amount: bool
) -> BacktestResult:
    from sklearn.metrics import roc_auc_score  # scikit-learn is slow to import.

    errors = predicted - actual
    mean_squared_error = np.mean(errors**2)
    is_top_decile = predicted >= np.quantile(predicted, _TOP_DECILE_QUANTILE, method="higher")
    has_auc = not is_amount and actual.min() < actual.max()
    return BacktestResult(
        cutoff=cutoff,
        model=model_name,
        user_count=len(actual),
        predicted=_round_metric(predicted.mean()),
        actual=_round_metric(actual.mean()),
        top_decile_lift=_round_metric(actual[is_top_decile].mean() / actual.mean()) if actual.mean() > 0 else None,
        auc=_round_metric(roc_auc_score(actual, predicted)) if has_auc else None,
        brier=None if is_amount else _round_metric(mean_squared_error),
        mae=_round_metric(np.abs(errors).mean()) if is_amount else None,
        rmse=_round_metric(np.sqrt(mean_squared_error)) if is_amount else None,
    )


def _round_metric(value: SupportsFloat) -> float:
    return round(float(value), _METRIC_DECIMALS)
