"""The stored backtest results of predicted labels."""

from datetime import date
from typing import Literal

import msgspec

from limner.common.i18n import ContextMessage, Message

CountFeature = Literal["orders", "target_days"]
"""How often a user had the predicted event: their orders, or their days with the event."""

# The stored names of the models and baselines.
BLEND = "blend"
BOOSTED_TREES = "trees"
LOGISTIC = "logistic"
LOGISTIC_RFM = "logistic RFM"
LOG_LINEAR = "log-linear"
BASE_RATE = "base rate"
RECENCY_BASELINE = "recency alone"
FREQUENCY_BASELINE = "own frequency"
LAST_PERIOD_BASELINE = "same as last period"
BG_NBD = "BG/NBD"
BG_NBD_GAMMA_GAMMA = "BG/NBD + Gamma-Gamma"

_MODEL_TITLES = {
    BLEND: ContextMessage("backtest model", "blend"),
    BOOSTED_TREES: ContextMessage("backtest model", "trees"),
    LOGISTIC: ContextMessage("backtest model", "logistic"),
    LOGISTIC_RFM: ContextMessage("backtest model", "logistic RFM"),
    LOG_LINEAR: ContextMessage("backtest model", "log-linear"),
    BASE_RATE: ContextMessage("backtest model", "base rate"),
    RECENCY_BASELINE: ContextMessage("backtest model", "recency alone"),
    FREQUENCY_BASELINE: ContextMessage("backtest model", "own frequency"),
    LAST_PERIOD_BASELINE: ContextMessage("backtest model", "same as last period"),
}


class BacktestResult(msgspec.Struct, frozen=True):
    """The scores of one model at one cutoff. The model was trained only on windows that had ended by the cutoff.

    Attributes:
        predicted: The mean prediction: a rate for a probability, otherwise an amount.
        actual: The mean outcome, in the same unit.
        top_decile_lift: The mean outcome of the 10% of users with the highest predictions, divided by `actual`.
        auc: Area under the ROC curve. Like `brier`, it is set for probabilities only.
        mae: Mean absolute error. Like `rmse`, it is set for amounts only.
    """

    cutoff: date
    model: str
    user_count: int = msgspec.field(name="people")
    predicted: float
    actual: float
    top_decile_lift: float | None
    auc: float | None = None
    brier: float | None = None
    mae: float | None = None
    rmse: float | None = None


class CalibrationGroup(msgspec.Struct, frozen=True):
    """The mean prediction and the mean outcome of the test examples in one range of frequency and of recency.

    Attributes:
        min_count: With `max_count`, the inclusive range of `BacktestReport.count_feature`. None is unbounded.
        min_days: With `max_days`, the inclusive range of the days since the last event.
        example_count: The number of users, each counted once per cutoff.
    """

    min_count: int
    max_count: int | None
    min_days: int
    max_days: int | None
    example_count: int
    predicted: float
    actual: float


class BacktestReport(msgspec.Struct, frozen=True):
    """The backtest of one predicted label, which the manual calls a model card.

    Attributes:
        model: The selected model, or None if no model beat the base rate.
        results: One result per cutoff and model, including the baselines.
        calibration: The calibration of the selected model, by `count_feature` and recency.
    """

    label: str
    horizon_days: int = msgspec.field(name="days")
    model: str | None
    results: list[BacktestResult]
    count_feature: CountFeature = "orders"
    calibration: list[CalibrationGroup] = []

    @property
    def is_amount(self) -> bool:
        """Whether the label is an amount rather than a probability."""
        return self.results[0].mae is not None

    @property
    def model_title(self) -> str:
        """The translatable name of the selected model, or a statement that there is none."""
        return Message("no model beat the base rate") if self.model is None else _get_model_title(self.model)

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and one row of formatted cells per result."""
        metric_titles = ["MAE", "RMSE"] if self.is_amount else ["AUC", "Brier"]
        header = [
            ContextMessage("backtest column", "cutoff"),
            ContextMessage("backtest column", "model"),
            ContextMessage("backtest column", "users"),
            *metric_titles,
            ContextMessage("backtest column", "top-decile lift"),
            ContextMessage("backtest column", "predicted"),
            ContextMessage("backtest column", "actual"),
        ]
        return header, [_format_result(result, self.is_amount) for result in self.results]

    def format_calibration_table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and one row of formatted cells per calibration group."""
        if self.count_feature == "orders":
            count_title = ContextMessage("backtest column", "orders")
            recency_title = ContextMessage("backtest column", "days since purchase")
        else:
            count_title = ContextMessage("backtest column", "days with the event")
            recency_title = ContextMessage("backtest column", "days since the event")
        header: list[str] = [
            count_title,
            recency_title,
            ContextMessage("backtest column", "examples"),
            ContextMessage("backtest column", "predicted"),
            ContextMessage("backtest column", "actual"),
        ]
        rows = [
            [
                _format_range(group.min_count, group.max_count),
                _format_range(group.min_days, group.max_days),
                f"{group.example_count:,}",
                _format_mean(group.predicted, self.is_amount),
                _format_mean(group.actual, self.is_amount),
            ]
            for group in self.calibration
        ]
        return header, rows


def _get_model_title(model: str) -> str:
    return _MODEL_TITLES.get(model, model)


def _format_result(result: BacktestResult, is_amount: bool) -> list[str]:
    metrics = (result.mae, result.rmse) if is_amount else (result.auc, result.brier)
    metric_format = ",.2f" if is_amount else ".3f"
    return [
        result.cutoff.isoformat(),
        _get_model_title(result.model),
        f"{result.user_count:,}",
        *(_format_number(metric, metric_format) for metric in metrics),
        _format_number(result.top_decile_lift, ".2f"),
        _format_mean(result.predicted, is_amount),
        _format_mean(result.actual, is_amount),
    ]


def _format_mean(value: float, is_amount: bool) -> str:
    return format(value, ",.2f" if is_amount else ".1%")


def _format_range(minimum: int, maximum: int | None) -> str:
    if maximum is None:
        return f"{minimum:,}+"
    return f"{minimum:,}" if minimum == maximum else f"{minimum:,}–{maximum:,}"


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
