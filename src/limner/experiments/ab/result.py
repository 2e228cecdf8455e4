"""The result of an experiment, and its text for users. The `name` of a field is its name in JSON output."""

from datetime import datetime
from typing import Literal

import msgspec

from limner.common.formatting import format_value
from limner.common.i18n import ContextMessage, Message, Text
from limner.data.events.actions import ACTION_TITLES
from limner.experiments.ab.metrics import format_metric_name

Verdict = Literal["better", "worse", "undecided", "invalid"]

VERDICT_TITLES = {
    "better": ContextMessage("verdict", "better"),
    "worse": ContextMessage("verdict", "worse"),
    "undecided": ContextMessage("verdict", "undecided"),
    "invalid": ContextMessage("verdict", "invalid"),
}

MIN_USERS_PER_ARM = 30
"""A verdict needs this many users in both of the compared arms."""

ACTIVITY_MEASURE = "all events"
"""The `BalanceCheck.metric` that counts events of any action."""


class FixedHorizonTest(msgspec.Struct, frozen=True):
    """Welch's 95% interval and p-value for a difference. They are valid only for one look at a preset time."""

    low: float | None
    high: float | None
    p_value: float | None = msgspec.field(name="p")


class ArmResult(msgspec.Struct, frozen=True):
    """One metric in one arm. The fields from `lift` on compare the arm with the control, and are None for the control.

    Attributes:
        arm: The arm's name.
        user_count: The users whose outcome is known.
        value: The unadjusted value of the metric.
        group: The group, in a breakdown. There, None stands for users whose label was unknown.
        lift: The adjusted difference relative to the control's value.
        low: The lower bound of the sequential 95% interval of `lift`.
        high: Its upper bound.
        difference: The adjusted absolute difference from the control.
        margin: The half-width of the sequential interval of `difference`.
        fixed: The fixed-horizon test of `difference`.
        verdict: The conclusion for this arm and metric.
        base: For a ratio, the total of its denominator, such as the items shown. Other values are per user.
    """

    arm: str
    user_count: int = msgspec.field(name="people")
    value: float | None
    group: str | None = None
    lift: float | None = None
    low: float | None = None
    high: float | None = None
    difference: float | None = None
    margin: float | None = None
    fixed: FixedHorizonTest | None = None
    verdict: Verdict | None = None
    base: float | None = None


class MetricResult(msgspec.Struct, frozen=True):
    """One metric in all arms.

    Attributes:
        metric: The metric's name.
        definition: A phrase that defines it.
        is_proportion: Whether values are displayed as percentages.
        variance_removed: The fraction of the variance that CUPED removed.
        rows: One row per arm, the control first.
    """

    metric: str
    definition: Text
    is_proportion: bool = msgspec.field(name="is_share")
    variance_removed: float
    rows: list[ArmResult]


class ArmSize(msgspec.Struct, frozen=True):
    """The number of users in an arm, and the fraction of all users that was planned for it."""

    arm: str
    user_count: int = msgspec.field(name="people")
    planned_fraction: float = msgspec.field(name="planned")


class BalanceCheck(msgspec.Struct, frozen=True):
    """The most significant difference between an arm and the control before the exposure.

    Attributes:
        is_balanced: Whether random assignment explains the difference.
        p_value: The p-value of a rank-sum test, corrected for the number of arms and metrics that were compared.
        metric: The metric that differs most.
        arm: The arm that differs most.
        value: The arm's mean per user.
        control_value: The control's mean per user.
        days: The length of the period before the exposure.
    """

    is_balanced: bool = msgspec.field(name="balanced")
    p_value: float = msgspec.field(name="p")
    metric: str
    arm: str
    value: float
    control_value: float
    days: int


class ExperimentResult(msgspec.Struct, frozen=True):
    """The analysis of an experiment.

    Attributes:
        verdict: On the primary metric: "better" if any arm beats the control, "worse" if the control beats every arm,
            "invalid" if the arms are not comparable, and otherwise "undecided".
        conclusion: The verdict as a sentence.
        primary_metric: The name of the metric that was planned to decide the verdict. All others are exploratory.
        arm: The best treatment arm.
        lift: Its lift on the primary metric.
        low: The lower bound of the sequential 95% interval of `lift`.
        high: Its upper bound.
        control: The name of the control arm.
        started_at: The time of the first exposure, or None if there is none.
        days: The day of the experiment, from 1, which determines the sequential boundary.
        arm_sizes: The actual and the planned size of each arm.
        sample_ratio_p: The p-value of the test for a sample ratio mismatch.
        balance: The comparison of the arms before the exposure, or None if the log has nothing to compare.
        crossed: The number of users exposed to several arms. Each counts in their first arm.
        metrics: The result of each requested metric, followed by the primary metric if it was not requested.
        by: The label or attribute of the breakdown.
        breakdown: The first of `metrics` by group and arm.
        notes: Caveats for the reader.
    """

    verdict: Verdict
    conclusion: Text
    primary_metric: str
    arm: str
    lift: float | None
    low: float | None
    high: float | None
    control: str
    started_at: datetime | None = msgspec.field(name="started")
    days: int
    arm_sizes: list[ArmSize] = msgspec.field(name="sizes")
    sample_ratio_p: float
    balance: BalanceCheck | None
    crossed: int
    metrics: list[MetricResult]
    by: str | None
    breakdown: list[ArmResult]
    notes: list[str]


def format_conclusion(
    verdict: Verdict, primary_metric: MetricResult, best_row: ArmResult, *, has_ended: bool, is_causal: bool
) -> Text:
    """Return the sentence that states a valid `verdict` on `best_row`, the best treatment arm of the primary metric.

    Unless `is_causal`, it reports a significant difference as an association, and recommends no arm.
    """
    control_row = primary_metric.rows[0]
    if min(best_row.user_count, control_row.user_count) < MIN_USERS_PER_ARM:
        return Message("Too few users so far: a verdict needs {count} in each arm.", count=MIN_USERS_PER_ARM)
    metric_title = format_metric_name(primary_metric.metric)
    if best_row.margin is None or best_row.difference is None:
        return Message("No conclusion on {metric}: it is the same for all users, or unknown.", metric=metric_title)

    if best_row.lift is not None and best_row.low is not None and best_row.high is not None:
        effect = _format_effect(best_row.lift, best_row.low, best_row.high, "+.1%")
    else:
        low = best_row.difference - best_row.margin
        high = best_row.difference + best_row.margin
        effect = _format_effect(best_row.difference, low, high, "+.2%" if primary_metric.is_proportion else "+,.3g")
    if verdict != "undecided" and not is_causal:
        template = Message(
            "Not shown to be causal: {metric} differs by {effect} in {arm} compared with {control}. That is an effect "
            "only if the arms were assigned at random, which could not be checked: the log has too little earlier "
            "behavior."
        )
    elif verdict == "better":
        template = Message("Choose {arm}: it changes {metric} by {effect} compared with {control}.")
    elif verdict == "worse":
        template = Message("Keep {control}: {arm} changes {metric} by {effect} compared with it.")
    elif has_ended:
        template = Message("No significant difference: {arm} changes {metric} by {effect} compared with {control}.")
    else:
        template = Message("No significant difference yet: {arm} changes {metric} by {effect} compared with {control}.")
    return template.with_arguments(arm=best_row.arm, control=control_row.arm, metric=metric_title, effect=effect)


def format_arm_result(row: ArmResult, is_proportion: bool) -> dict[str, str]:
    """Format a row for display, as the cells `arm`, `people`, `value`, `lift`, `interval` and `verdict`."""
    interval = ""
    if row.low is not None:
        interval = Message("{low} to {high}", low=_format_lift(row.low), high=_format_lift(row.high))
    value = _format_metric_value(row.value, is_proportion)
    if is_proportion and row.base:
        value = Message("{percentage} of {base:,.0f}", percentage=value, base=row.base)
    return {
        "arm": row.arm,
        "people": f"{row.user_count:,}",
        "value": value,
        "lift": "" if row.margin is None else _format_lift(row.lift),
        "interval": interval,
        "verdict": VERDICT_TITLES[row.verdict] if row.verdict else "",
    }


def describe_imbalance(balance: BalanceCheck, control_name: str) -> Text:
    """Return the reason for an invalid verdict that names the metric, and its values before the exposure."""
    metric_title = format_metric_name(balance.metric)
    if balance.metric == ACTIVITY_MEASURE:
        metric_title = Message("the number of events")
    elif balance.metric in ACTION_TITLES:
        metric_title = Message("the number of {action} events", action=metric_title)
    return Message(
        "The arms already differed in the {days} days before the exposure: {metric} averaged {value} per user in "
        "{arm} and {control_value} in {control}. Random assignment does not explain that, so the result is invalid.",
        days=balance.days,
        metric=metric_title,
        value=_format_metric_value(balance.value, is_proportion=False),
        arm=balance.arm,
        control_value=_format_metric_value(balance.control_value, is_proportion=False),
        control=control_name,
    )


def _format_effect(estimate: float, low: float, high: float, format_spec: str) -> Text:
    return Message(
        "{estimate} ({low} to {high})",
        estimate=format(estimate, format_spec),
        low=format(low, format_spec),
        high=format(high, format_spec),
    )


def _format_metric_value(value: float | None, is_proportion: bool) -> str:
    if value is None:
        return format_value(None)
    if is_proportion:
        return f"{value:.2%}"
    return f"{value:,.2f}" if abs(value) >= 1 else f"{value:.4f}"


def _format_lift(lift: float | None) -> str:
    return "?" if lift is None else f"{lift:+.1%}"
