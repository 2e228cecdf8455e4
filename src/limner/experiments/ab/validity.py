"""Decides whether a difference between arms can be attributed to the treatment."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_sentences
from limner.experiments.ab.balance import check_balance
from limner.experiments.ab.exposures import ExposedUsers
from limner.experiments.ab.inference import compute_sample_ratio_p_value
from limner.experiments.ab.metrics import BUILT_IN_METRICS, ResolvedMetric
from limner.experiments.ab.outcomes import PRE_EXPOSURE_DAYS, RECORDED_TIME_COLUMN, OutcomeLog, UserOutcomes
from limner.experiments.ab.result import ACTIVITY_MEASURE, ArmSize, BalanceCheck, describe_imbalance
from limner.kernels.compilation import Float64Array
from limner.storage.experiments import MetricDeclaration

SAMPLE_RATIO_SIGNIFICANCE_LEVEL = 0.001

GENERAL_BALANCE_METRICS = (
    ResolvedMetric("revenue", BUILT_IN_METRICS["revenue"]),
    ResolvedMetric("purchase", MetricDeclaration("purchase")),
    ResolvedMetric(ACTIVITY_MEASURE, MetricDeclaration()),
)
"""The metrics on which the arms of every experiment are compared before the exposure, if the log supports them."""

# If fewer users than this have an event in the usual period, as in a win-back campaign, a longer one is checked too.
_MIN_ACTIVE_FRACTION = 0.1
_EXTENDED_PRE_EXPOSURE_DAYS = 730


@dataclass(frozen=True)
class ValidityReport:
    """The checks of an experiment's design.

    Attributes:
        arm_sizes: The actual and the planned size of each arm.
        sample_ratio_p: The p-value of the test for a sample ratio mismatch.
        balance: The balance check, or None if there is no pre-exposure behavior to compare.
        has_enough_history: Whether enough users have pre-exposure behavior for `balance` to detect targeting.
        reason: Why the result is invalid, or None if it is valid.
    """

    arm_sizes: list[ArmSize]
    sample_ratio_p: float
    balance: BalanceCheck | None
    has_enough_history: bool
    reason: Text | None


def select_balance_metrics(log: OutcomeLog, primary_metric: ResolvedMetric) -> list[ResolvedMetric]:
    """Return the distinct totals that the balance check compares: the general ones, and those of `primary_metric`."""
    metrics = list(GENERAL_BALANCE_METRICS)
    if primary_metric.denominator is None:
        metrics.append(primary_metric)
    elif primary_metric.numerator.per is None:
        metrics.append(ResolvedMetric(primary_metric.name.partition("/")[0], primary_metric.numerator))
    elif primary_metric.numerator == BUILT_IN_METRICS["click_rate"]:
        metrics.append(ResolvedMetric("click", MetricDeclaration("click")))
    return list({metric.name: metric for metric in metrics if not metric.find_missing_input(log.metadata)}.values())


def check_validity(
    log: OutcomeLog,
    exposed: ExposedUsers,
    balance_metrics: list[ResolvedMetric],
    balance_outcomes: list[UserOutcomes],
    until: datetime | None,
) -> ValidityReport:
    """Check the arm sizes, the balance before the exposure, and that the exposures precede `until`."""
    user_counts = np.bincount(exposed.arm_indices, minlength=len(exposed.weights))
    arm_sizes = list(map(ArmSize, exposed.weights, user_counts.tolist(), exposed.weights.values()))
    sample_ratio_p = compute_sample_ratio_p_value(user_counts, np.array([*exposed.weights.values()]))
    balance, active_fraction = _check_pre_exposure_balance(log, exposed, balance_metrics, balance_outcomes)

    reasons = []
    if sample_ratio_p < SAMPLE_RATIO_SIGNIFICANCE_LEVEL:
        reasons.append(_describe_sample_ratio_mismatch(arm_sizes))
    if balance and not balance.is_balanced:
        reasons.append(describe_imbalance(balance, arm_sizes[0].arm))
    if late_exposures := _describe_late_exposures(exposed, until, log.metadata.timezone):
        reasons.append(late_exposures)
    has_enough_history = balance is not None and active_fraction >= _MIN_ACTIVE_FRACTION
    reason = join_sentences(*reasons) if reasons else None
    return ValidityReport(arm_sizes, sample_ratio_p, balance, has_enough_history, reason)


def _check_pre_exposure_balance(
    log: OutcomeLog, exposed: ExposedUsers, metrics: list[ResolvedMetric], outcomes: list[UserOutcomes]
) -> tuple[BalanceCheck | None, float]:
    """Return the balance check, and the fraction of the users who were active in its period."""
    if not (metrics and len(exposed.first_exposures)):
        return None, 0
    window_days = PRE_EXPOSURE_DAYS
    active_fraction = _compute_active_fraction(outcomes)
    balance = check_balance(list(exposed.weights), exposed.arm_indices, _get_measures(metrics, outcomes), window_days)
    if active_fraction >= _MIN_ACTIVE_FRACTION or (balance and not balance.is_balanced):
        return balance, active_fraction
    window_days = _EXTENDED_PRE_EXPOSURE_DAYS
    declarations = [metric.numerator for metric in metrics]
    outcomes = log.compute_outcomes(
        exposed.first_exposures, declarations, until=None, user_index=exposed.user_index, pre_exposure_days=window_days
    )
    balance = check_balance(list(exposed.weights), exposed.arm_indices, _get_measures(metrics, outcomes), window_days)
    return balance, _compute_active_fraction(outcomes)


def _compute_active_fraction(outcomes: list[UserOutcomes]) -> float:
    return float(max(np.count_nonzero(outcome.before) / len(outcome.before) for outcome in outcomes))


def _get_measures(metrics: list[ResolvedMetric], outcomes: list[UserOutcomes]) -> dict[str, Float64Array]:
    return {metric.name: outcome.before for metric, outcome in zip(metrics, outcomes, strict=True)}


def _describe_sample_ratio_mismatch(arm_sizes: list[ArmSize]) -> Text:
    total_count = sum(size.user_count for size in arm_sizes)
    most_oversized = max(arm_sizes, key=lambda size: size.user_count / total_count - size.planned_fraction)
    return Message(
        "Sample ratio mismatch: {arm} has {actual:.1%} of the users instead of the planned {planned:.1%}, so "
        "assignment or logging is faulty and the result is invalid.",
        arm=most_oversized.arm,
        actual=most_oversized.user_count / total_count,
        planned=most_oversized.planned_fraction,
    )


def _describe_late_exposures(exposed: ExposedUsers, until: datetime | None, timezone: str) -> Text | None:
    """Return a reason if the file dates all exposures of an arm at or after `until`, which `since` has overridden."""
    if until is None or RECORDED_TIME_COLUMN not in exposed.first_exposures.column_names:
        return None
    for index, arm in enumerate(exposed.weights):
        first_time = pc.min(exposed.first_exposures[RECORDED_TIME_COLUMN].filter(exposed.arm_indices == index)).as_py()
        if first_time is not None and first_time >= until:
            return Message(
                "The exposures of {arm} begin on {day}, after the analyzed period, so they cannot have caused a "
                "difference in it. Correct {since} and {until}, or the times in the file.",
                arm=arm,
                day=first_time.astimezone(ZoneInfo(timezone)).date(),
                since=Option("since"),
                until=Option("until"),
            )
    return None
