"""Power analysis: the users and days that an experiment needs to detect a lift with 80% power."""

import math
from dataclasses import dataclass
from datetime import datetime, time
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa

from limner.common import sql
from limner.common.i18n import Command, Message, Option, PluralMessage, Text, join_sentences
from limner.common.statistics import SIGNIFICANCE_LEVEL, compute_critical_z, compute_normal_quantile
from limner.data.timelines.aggregates import ACTIVITY_EVENTS
from limner.errors import InsufficientDataError, InvalidParameterError
from limner.experiments.ab.inference import compute_arm_statistics, compute_sequential_boundary
from limner.experiments.ab.metrics import ResolvedMetric
from limner.experiments.ab.observed_days import list_observed_days
from limner.experiments.ab.outcomes import OutcomeLog
from limner.experiments.ab.result import MIN_USERS_PER_ARM
from limner.storage.experiments import MAX_ARMS

_POWER = 0.8
_POWER_Z = compute_normal_quantile(_POWER)
_REPLAY_DURATIONS_DAYS = (7, 14, 21, 28, 42, 56, 84)
_DEFAULT_DURATION_DAYS = 14
_MAX_DURATION_DAYS = 3650
_MIN_ABSOLUTE_LIFT = 1e-6
_MAX_LIFT = 100
# The range of the baseline, the standard deviation and the daily traffic within which the arithmetic stays finite.
_MIN_INPUT_VALUE = 1e-9
_MAX_INPUT_VALUE = 1e12

_BASELINE_HINT = Message(
    "To plan from a known baseline, use {command}.",
    command=Command("plan_from_baseline", cli="limner experiment plan --baseline", python="limner.plan()"),
)


class DurationEstimate(msgspec.Struct, frozen=True):
    """The power analysis of an experiment of one duration. User counts are totals over all arms.

    Attributes:
        days: The duration.
        baseline: The metric's value in the control group.
        required_user_count: The users needed with one look per day.
        fixed_horizon_user_count: The users needed with a single look at the end.
        expected_user_count: The users who would be enrolled, if the traffic is known.
        minimum_detectable_lift: The smallest lift that those users would detect.
    """

    days: int
    baseline: float
    required_user_count: int = msgspec.field(name="needed")
    fixed_horizon_user_count: int = msgspec.field(name="needed_for_one_look")
    expected_user_count: int | None = msgspec.field(name="people")
    minimum_detectable_lift: float | None = msgspec.field(name="smallest_lift")

    @property
    def has_enough_users(self) -> bool:
        """Whether the expected traffic reaches the required sample size."""
        return self.expected_user_count is not None and self.expected_user_count >= self.required_user_count


class ExperimentPlan(msgspec.Struct, frozen=True):
    """The result of a power analysis.

    Attributes:
        required_user_count: The users needed in all arms together.
        days: The duration needed, or None if the traffic is unknown or too low.
        conclusion: The result as a sentence.
        windows: The durations that were considered. The last one is the basis of the other fields.
    """

    required_user_count: int = msgspec.field(name="people")
    days: int | None
    conclusion: Text
    windows: list[DurationEstimate]


@dataclass(frozen=True)
class PowerAnalysisSpec:
    """The experiment to plan.

    Attributes:
        lift: The relative change to detect.
        arm_count: The number of equally sized arms, including the control.
        traffic_fraction: The fraction of users who are enrolled.
    """

    lift: float
    arm_count: int = 2
    traffic_fraction: float = 1

    def __post_init__(self) -> None:
        if not (abs(self.lift) >= _MIN_ABSOLUTE_LIFT and -1 < self.lift <= _MAX_LIFT):
            message = Message(
                "The lift must be nonzero, above -100% and at most {limit:,.0%}, not {value:g}%.",
                limit=_MAX_LIFT,
                value=100 * self.lift,
            )
            raise InvalidParameterError(message, parameter="lift", value=self.lift)
        if not 2 <= self.arm_count <= MAX_ARMS:
            message = Message("A plan needs 2 to {limit} arms, not {count}.", limit=MAX_ARMS, count=self.arm_count)
            raise InvalidParameterError(message, parameter="arms", value=self.arm_count)
        if not 0 < self.traffic_fraction <= 1:
            message = Message(
                "A plan needs a traffic share above 0 and at most 100%, not {value:g}%.",
                value=100 * self.traffic_fraction,
            )
            raise InvalidParameterError(message, parameter="share", value=self.traffic_fraction)

    def estimate_duration(
        self, days: int, mean: float, variance: float, is_rate: bool, traffic: float | None
    ) -> DurationEstimate:
        """Compute the sample size per arm, n = (σ²_control + σ²_treatment) ((z + z_power) / (mean × lift))².

        Args:
            days: The duration, which determines the sequential boundary z.
            mean: The metric's value in the control group.
            variance: Its variance per user.
            is_rate: Whether the metric is a proportion, whose variance changes with the lift. Other variances are
                assumed to stay the same.
            traffic: The number of users who arrive within `days`, if known.
        """
        variance_ratio = 1.0
        if is_rate:
            lifted_mean = mean * (1 + self.lift)
            variance_ratio = max(lifted_mean * (1 - lifted_mean), 0) / (mean * (1 - mean))
        variance_sum = variance * (1 + variance_ratio)

        def compute_sample_size(critical_z: float) -> int:
            users_per_arm = math.ceil(variance_sum * ((critical_z + _POWER_Z) / (mean * self.lift)) ** 2)
            return self.arm_count * max(users_per_arm, MIN_USERS_PER_ARM)

        comparison_count = self.arm_count - 1
        sequential_z = compute_sequential_boundary(days, SIGNIFICANCE_LEVEL / comparison_count)
        expected_user_count = None if traffic is None else int(traffic * self.traffic_fraction)
        minimum_detectable_lift = None
        if expected_user_count:
            standard_error = math.sqrt(variance_sum * self.arm_count / expected_user_count)
            minimum_detectable_lift = (sequential_z + _POWER_Z) * standard_error / mean
        return DurationEstimate(
            days=days,
            baseline=mean,
            required_user_count=compute_sample_size(sequential_z),
            fixed_horizon_user_count=compute_sample_size(compute_critical_z(comparison_count)),
            expected_user_count=expected_user_count,
            minimum_detectable_lift=minimum_detectable_lift,
        )


def plan(
    baseline: float,
    lift: float,
    *,
    deviation: float | None = None,
    daily: float | None = None,
    arms: int = 2,
    share: float = 1,
) -> ExperimentPlan:
    """Compute the users and days needed to detect a lift with 80% power, from known values.

    Args:
        baseline: The metric's current value. Without `deviation` it is a rate between 0 and 1.
        lift: The relative change to detect, such as 0.05.
        deviation: The standard deviation across users, for a metric that is not a rate.
        daily: The number of new users per day. Without it, the plan assumes 14 days and gives no duration.
        arms: The number of equally sized arms, including the control.
        share: The fraction of users who are enrolled.

    Raises:
        InvalidParameterError: If a value is out of range, or if the lifted rate would exceed 100%.
    """
    spec = PowerAnalysisSpec(lift, arms, share)
    _validate_plan_inputs(baseline, lift, deviation, daily)
    is_rate = deviation is None
    variance = baseline * (1 - baseline) if deviation is None else deviation**2
    if daily is None:
        estimate = spec.estimate_duration(_DEFAULT_DURATION_DAYS, baseline, variance, is_rate, traffic=None)
        return _create_plan(spec, [estimate])
    for days in range(1, _MAX_DURATION_DAYS + 1):
        estimate = spec.estimate_duration(days, baseline, variance, is_rate, daily * days)
        if estimate.has_enough_users:
            break
    return _create_plan(spec, [estimate])


def plan_from_log(spec: PowerAnalysisSpec, log: OutcomeLog, metric: ResolvedMetric) -> ExperimentPlan:
    """Plan an experiment by replaying ever longer periods at the end of the log, until one has enough users.

    Days that are missing from the log do not count toward a period.

    Raises:
        InsufficientDataError: If the log has no timestamps, or too little data on `metric`.
    """
    if log.metadata.as_of is None:
        raise InsufficientDataError(Message("The log has no timestamps to plan from."), hint=_BASELINE_HINT)
    if missing_input := metric.find_missing_input(log.metadata):
        raise InsufficientDataError(
            Message("The metric {name} needs {input}.", name=metric.name, input=missing_input.description),
            hint=join_sentences(Message("Choose another metric."), _BASELINE_HINT),
            parameter="metric",
            value=metric.name,
        )
    observed_days = list_observed_days(log.event_counts_by_day) if log.event_counts_by_day else []
    durations_days = [days for days in _REPLAY_DURATIONS_DAYS if days <= len(observed_days)]
    if observed_days and not durations_days:
        durations_days = [len(observed_days)]
    is_rate = metric.is_proportion and not metric.denominator
    estimates = []
    for days in durations_days:
        start = datetime.combine(observed_days[-days], time(), ZoneInfo(log.metadata.timezone))
        exposures = _simulate_exposures(log, start)
        if len(exposures) < MIN_USERS_PER_ARM:
            continue
        outcomes = log.compute_outcomes(exposures, metric.components, until=None)
        numerator = outcomes[0]
        denominator = outcomes[1] if metric.denominator else None
        arm_indices = np.zeros(len(exposures), np.intp)
        (statistics,), _ = compute_arm_statistics(
            arm_indices, arm_count=1, numerator=numerator, denominator=denominator, cuped=True
        )
        if statistics.value > 0 and statistics.variance > 0:
            estimate = spec.estimate_duration(
                days, statistics.value, statistics.variance, is_rate, statistics.user_count
            )
            estimates.append(estimate)
            if estimate.has_enough_users:
                break
    if not estimates:
        raise InsufficientDataError(
            Message("The last weeks of the log have too little data on {name} to plan from.", name=metric.name),
            hint=_BASELINE_HINT,
            parameter="metric",
            value=metric.name,
        )
    return _create_plan(spec, estimates)


def _simulate_exposures(log: OutcomeLog, start: datetime) -> pa.Table:
    """Return the `user` and `time` of exposures that come just after each user's first activity since `start`."""
    time_resolution = "INTERVAL 1 MICROSECOND" if "clock" in log.metadata.roles else "INTERVAL 1 DAY"
    return log.connection.sql(f"""
        SELECT "user", min(time) + {time_resolution} AS time FROM ({log.query})
        WHERE time >= {sql.quote_literal(start.isoformat())} AND "user" IS NOT NULL
            AND action IN {sql.quote_literal_list(ACTIVITY_EVENTS.actions)}
        GROUP BY "user" ORDER BY "user"
    """).to_arrow_table()


def _validate_plan_inputs(baseline: float, lift: float, deviation: float | None, daily: float | None) -> None:
    if deviation is None and not _MIN_INPUT_VALUE < baseline < 1:
        raise InvalidParameterError(
            Message("The baseline must be a rate between 0 and 100%, not {value:g}%.", value=100 * baseline),
            hint=Message("For a mean, also specify its standard deviation with {option}.", option=Option("deviation")),
            parameter="baseline",
            value=baseline,
        )
    for parameter, value in {"baseline": baseline, "deviation": deviation, "daily": daily}.items():
        if value is not None and not _MIN_INPUT_VALUE < value < _MAX_INPUT_VALUE:
            message = Message(
                "{option} must be above 0 and below {limit:g}, not {value:g}.",
                option=Option(parameter),
                limit=_MAX_INPUT_VALUE,
                value=value,
            )
            raise InvalidParameterError(message, parameter=parameter, value=value)
    if deviation is None and baseline * (1 + lift) > 1:
        message = Message("A lift of {lift:.1%} would raise a rate of {rate:.1%} above 100%.", lift=lift, rate=baseline)
        raise InvalidParameterError(message, parameter="lift", value=lift)


def _create_plan(spec: PowerAnalysisSpec, estimates: list[DurationEstimate]) -> ExperimentPlan:
    estimate = estimates[-1]
    requirement = Message(
        "Detecting a lift of {lift:+g}% needs {count:,} users in {arm_count} arms.",
        lift=100 * spec.lift,
        count=estimate.required_user_count,
        arm_count=spec.arm_count,
    )
    feasibility: Text | None = None
    if estimate.has_enough_users:
        feasibility = PluralMessage(
            "That takes {count:,} day of traffic.", "That takes {count:,} days of traffic.", count=estimate.days
        )
    elif estimate.minimum_detectable_lift:
        feasibility = Message(
            "{days:,} days bring only {count:,} users, for a minimum detectable lift of {lift:.1%}.",
            days=estimate.days,
            count=estimate.expected_user_count,
            lift=estimate.minimum_detectable_lift,
        )
    days = estimate.days if estimate.has_enough_users else None
    return ExperimentPlan(estimate.required_user_count, days, join_sentences(requirement, feasibility), estimates)
