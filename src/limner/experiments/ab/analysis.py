"""Computes the result of an experiment from its exposed users and an event log."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import Message, Option, Text, join_list, join_sentences
from limner.common.statistics import SIGNIFICANCE_LEVEL
from limner.common.threads import map_in_threads
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.record import TIMESTAMP_TYPE
from limner.errors import InsufficientDataError
from limner.experiments.ab.exposures import ExposedUsers
from limner.experiments.ab.inference import (
    ArmContrast,
    ArmStatistics,
    compute_arm_statistics,
)
from limner.experiments.ab.metrics import (
    BUILT_IN_METRICS,
    CLICK_RATE,
    ResolvedMetric,
    adapt_metrics_to_log,
    resolve_metrics,
)
from limner.experiments.ab.notes import collect_notes
from limner.experiments.ab.observed_days import count_experiment_days
from limner.experiments.ab.outcomes import OutcomeLog, UserOutcomes
from limner.experiments.ab.result import (
    MIN_USERS_PER_ARM,
    ArmResult,
    ExperimentResult,
    FixedHorizonTest,
    MetricResult,
    Verdict,
    format_conclusion,
)
from limner.experiments.ab.validity import check_validity, select_balance_metrics
from limner.storage.experiments import Experiment, MetricDeclaration, Pause
from limner.storage.label_entries import LabelEntry

HistoricalLabelLoader = Callable[[str, pa.Array, datetime], tuple[pa.Array, LabelEntry | None]]
"""Given a label name, user ids and a time, returns the label's values at that time and its metadata."""


@dataclass(frozen=True)
class AnalysisSpec:
    """The parameters of an analysis.

    Attributes:
        metrics: Metric expressions. By default, the built-in metrics that the log supports; in a live experiment, the
            click rate first.
        declared_metrics: The user's own metrics by name.
        by: A label, an attribute or a column of the exposures to break the first metric down by.
        cuped: Whether to adjust for pre-exposure behavior.
        until: Exposures and events from this time on are ignored.
        experiment: The workspace's own experiment, whose plan names the primary metric. Without it, another system
            assigned the arms, and the first of `metrics` is the primary metric.
    """

    metrics: str | Sequence[str] = ()
    declared_metrics: Mapping[str, MetricDeclaration] = field(default_factory=dict)
    by: str | None = None
    cuped: bool = True
    until: datetime | None = None
    experiment: Experiment | None = None

    @property
    def pauses(self) -> list[Pause]:
        """The periods whose events do not count."""
        return (self.experiment.pauses or []) if self.experiment else []


class _MetricOutcomes(NamedTuple):
    numerator: UserOutcomes
    denominator: UserOutcomes | None


@dataclass(frozen=True)
class _ArmComparer:
    """Compares all arms of one experiment with its control, on a given day."""

    exposed: ExposedUsers
    cuped: bool
    day_count: int
    is_invalid: bool

    def compute_statistics(self, outcomes: _MetricOutcomes) -> tuple[list[ArmStatistics], float]:
        """Return each arm's statistics, and the fraction of the variance that CUPED removed."""
        return compute_arm_statistics(
            self.exposed.arm_indices, len(self.exposed.weights), outcomes.numerator, outcomes.denominator, self.cuped
        )

    def build_rows(
        self, metric: ResolvedMetric, statistics: list[ArmStatistics], group: str | None = None, group_count: int = 1
    ) -> list[ArmResult]:
        """Return one row per arm, Bonferroni-corrected for the treatment arms and for `group_count` groups."""
        control_name, *treatment_names = self.exposed.weights
        control, *treatments = statistics
        level = SIGNIFICANCE_LEVEL / group_count / len(treatments)
        control_value = _get_finite_or_none(control.value)
        rows = [ArmResult(control_name, control.user_count, control_value, group, base=control.denominator_total)]
        for name, treatment in zip(treatment_names, treatments, strict=True):
            contrast = ArmContrast(treatment, control)
            rows.append(compare_arm(name, contrast, metric.sign, self.day_count, level, self.is_invalid, group))
        return rows

    def build_breakdown(
        self, metric: ResolvedMetric, outcomes: _MetricOutcomes, column: pa.Array, entry: LabelEntry | None
    ) -> list[ArmResult]:
        """Return one row per arm for each group of the label values in `column`."""
        groups = UserGroups.from_label(column, entry, np.ones(len(column), bool)).named_masks or []
        rows = []
        for name, members in groups:
            numerator = _mask_outcomes(outcomes.numerator, members)
            denominator = _mask_outcomes(outcomes.denominator, members) if outcomes.denominator else None
            statistics, _ = self.compute_statistics(_MetricOutcomes(numerator, denominator))
            rows += self.build_rows(metric, statistics, name, len(groups))
        return rows


def analyze_experiment(
    log: OutcomeLog, exposed: ExposedUsers, spec: AnalysisSpec, load_label: HistoricalLabelLoader
) -> ExperimentResult:
    """Compare each arm with the control on each metric, and decide the verdict on the primary metric.

    Args:
        log: The events before and after the exposures.
        exposed: The users and their arms.
        spec: The metrics and options.
        load_label: Provides the values of `spec.by`, unless the exposures have that column.
    """
    all_user_count = len(exposed.first_exposures)
    exposed = exposed.filter_before(spec.until)
    exposures = exposed.first_exposures
    metrics, primary_metric = _select_metrics_with_primary(log, spec, exposed.is_live)
    balance_metrics = select_balance_metrics(log, primary_metric)
    all_outcomes = _collect_outcomes(log, exposed, [*metrics, *balance_metrics], spec)
    outcomes = all_outcomes[: len(metrics)]
    balance_outcomes = [outcome.numerator for outcome in all_outcomes[len(metrics) :]]
    validity = check_validity(log, exposed, balance_metrics, balance_outcomes, spec.until)

    started_at = None
    day_count = 1
    is_log_outdated = False
    if len(exposures):
        exposure_times_us = np.asarray(exposures["time"].cast(pa.int64()))
        first_time_us = int(exposure_times_us.min())
        started_at = datetime.fromtimestamp(first_time_us / MICROSECONDS_PER_SECOND, ZoneInfo(log.metadata.timezone))
        day_count = count_experiment_days(log, exposure_times_us, spec.until, spec.pauses)
        (start_time_us,) = log.compute_start_times_us(pa.chunked_array([[first_time_us]], TIMESTAMP_TYPE))
        is_log_outdated = log.last_event_time_us < start_time_us

    comparer = _ArmComparer(exposed, spec.cuped, day_count, is_invalid=validity.reason is not None)
    metric_results = _build_metric_results(comparer, metrics, outcomes, keep_empty=bool(spec.metrics))
    primary_result = next(result for result in metric_results if result.metric == primary_metric.name)
    breakdown = []
    if spec.by and started_at:
        column = exposed.find_context_column(spec.by)
        entry = None
        if column is None:
            column, entry = load_label(spec.by, exposures["user"].combine_chunks(), started_at)
        breakdown = comparer.build_breakdown(metrics[0], outcomes[0], column, entry)

    control_row, *treatment_rows = primary_result.rows
    best_row = _select_best_row(treatment_rows, primary_metric.sign)
    verdict = best_row.verdict or "undecided"
    is_causal = spec.experiment is not None or validity.has_enough_history
    conclusion = format_conclusion(
        verdict, primary_result, best_row, has_ended=spec.until is not None, is_causal=is_causal
    )
    if validity.reason:
        conclusion = validity.reason
    elif is_log_outdated and not _uses_service_counters(primary_metric, exposed):
        conclusion = Message("No result yet: the log ends before the first exposure. Import a newer log.")
    return ExperimentResult(
        verdict=verdict,
        conclusion=conclusion,
        primary_metric=primary_metric.name,
        arm=best_row.arm,
        lift=best_row.lift,
        low=best_row.low,
        high=best_row.high,
        control=control_row.arm,
        started_at=started_at,
        days=day_count,
        arm_sizes=validity.arm_sizes,
        sample_ratio_p=validity.sample_ratio_p,
        balance=validity.balance,
        crossed=exposed.crossover_count,
        metrics=metric_results,
        by=spec.by,
        breakdown=breakdown,
        notes=collect_notes(log, exposed, metric_results, primary_metric.name, all_user_count - len(exposures)),
    )


def compare_arm(
    arm_name: str,
    contrast: ArmContrast,
    sign: int,
    day_count: int,
    significance_level: float,
    is_invalid: bool = False,
    group: str | None = None,
) -> ArmResult:
    """Run the sequential test of one treatment arm against the control.

    Args:
        arm_name: The treatment arm.
        contrast: The statistics of both arms.
        sign: 1 if a higher value is better, and -1 if a lower one is.
        day_count: The day of the experiment, from 1.
        significance_level: The level of this test, after any correction for multiple comparisons.
        is_invalid: Whether the arms are not comparable.
        group: The group, in a breakdown.
    """
    margin = math.nan
    if min(contrast.treatment.contributing_user_count, contrast.control.contributing_user_count) >= MIN_USERS_PER_ARM:
        margin = contrast.compute_sequential_margin(day_count, significance_level)
    improvement = sign * contrast.difference
    verdict: Verdict = "undecided"
    if is_invalid:
        verdict = "invalid"
    elif abs(improvement) > margin:
        verdict = "better" if improvement > 0 else "worse"
    low, high = contrast.compute_lift_interval(margin)
    return ArmResult(
        arm=arm_name,
        user_count=contrast.treatment.user_count,
        value=_get_finite_or_none(contrast.treatment.value),
        group=group,
        lift=_get_finite_or_none(contrast.lift),
        low=_get_finite_or_none(low),
        high=_get_finite_or_none(high),
        difference=_get_finite_or_none(contrast.difference),
        margin=_get_finite_or_none(margin),
        fixed=FixedHorizonTest(*map(_get_finite_or_none, contrast.compute_welch_test(SIGNIFICANCE_LEVEL))),
        verdict=verdict,
        base=contrast.treatment.denominator_total,
    )


def _select_metrics_with_primary(
    log: OutcomeLog, spec: AnalysisSpec, is_live: bool
) -> tuple[list[ResolvedMetric], ResolvedMetric]:
    """Return the metrics to report, and the one among them that decides the verdict, whichever are requested."""
    metrics = _select_metrics(log, spec, is_live)
    if spec.experiment is None:
        return metrics, metrics[0]
    primary_metric, *_ = _select_metrics(log, replace(spec, metrics=spec.experiment.metrics[:1]), is_live)
    return (metrics if primary_metric in metrics else [*metrics, primary_metric]), primary_metric


def _select_metrics(log: OutcomeLog, spec: AnalysisSpec, is_live: bool) -> list[ResolvedMetric]:
    """Return the requested metrics, or by default the built-in ones that the log supports."""
    metrics = resolve_metrics(spec.metrics or list(BUILT_IN_METRICS), spec.declared_metrics)
    supported_metrics = []
    for metric in adapt_metrics_to_log(metrics, log.metadata):
        missing_input = None if is_live and metric.name == CLICK_RATE else metric.find_missing_input(log.metadata)
        # In a live experiment, the events of a requested metric may simply not have arrived yet.
        if missing_input is None or (spec.metrics and is_live and missing_input.is_specific_action):
            supported_metrics.append(metric)
        elif spec.metrics:
            raise InsufficientDataError(
                Message("The metric {name} needs {input}.", name=metric.name, input=missing_input.description),
                hint=join_sentences(
                    Message("The log has the actions {actions}.", actions=join_list(sorted(log.metadata.actions))),
                    Message("Choose one of them with {option}.", option=Option("metric")),
                ),
                parameter="metrics",
                value=metric.name,
            )
    if is_live and not spec.metrics:
        supported_metrics.sort(key=lambda metric: metric.name != CLICK_RATE)
    return supported_metrics or resolve_metrics("retention", {})


def _uses_service_counters(metric: ResolvedMetric, exposed: ExposedUsers) -> bool:
    """Return whether the metric is the live click rate, which the service counts itself."""
    return exposed.is_live and metric.numerator == BUILT_IN_METRICS[CLICK_RATE]


def _collect_outcomes(
    log: OutcomeLog, exposed: ExposedUsers, metrics: list[ResolvedMetric], spec: AnalysisSpec
) -> list[_MetricOutcomes]:
    """Return the outcomes of each metric. They are 0 for a metric whose events are not in the log yet."""
    exposures = exposed.first_exposures
    zeros = UserOutcomes(np.zeros(len(exposures)), np.zeros(len(exposures)))
    logged_metrics = []
    components: list[MetricDeclaration] = []
    for metric in metrics:
        if not (_uses_service_counters(metric, exposed) or metric.find_missing_input(log.metadata)):
            logged_metrics.append(metric)
            components += [component for component in metric.components if component not in components]
    component_outcomes = [zeros] * len(components)
    if components and len(exposures):
        component_outcomes = log.compute_outcomes(
            exposures, components, spec.until, exposed.user_index, pauses=spec.pauses
        )

    outcomes = []
    for metric in metrics:
        numerator = zeros
        denominator = None
        if _uses_service_counters(metric, exposed):
            numerator = zeros._replace(after=np.asarray(exposures["clicks"], float))
            denominator = zeros._replace(after=np.asarray(exposures["shown"], float))
        elif metric in logged_metrics:
            numerator = component_outcomes[components.index(metric.numerator)]
            denominator = component_outcomes[components.index(metric.denominator)] if metric.denominator else None
        outcomes.append(_MetricOutcomes(numerator, denominator))
    return outcomes


def _build_metric_results(
    comparer: _ArmComparer, metrics: list[ResolvedMetric], outcomes: list[_MetricOutcomes], *, keep_empty: bool
) -> list[MetricResult]:
    """Return each metric's result. Unless `keep_empty`, a secondary metric that is unknown for all users is omitted."""
    results: list[MetricResult] = []
    summaries = map_in_threads(comparer.compute_statistics, outcomes)
    for metric, (statistics, variance_removed) in zip(metrics, summaries, strict=True):
        is_secondary = bool(results)
        is_empty = not any(arm.user_count for arm in statistics)
        if is_secondary and is_empty and not keep_empty:
            continue
        if _uses_service_counters(metric, comparer.exposed):
            definition: Text = Message("items with a positive response divided by items shown")
        else:
            definition = metric.format_definition()
        rows = comparer.build_rows(metric, statistics)
        results.append(MetricResult(metric.name, definition, metric.is_proportion, variance_removed, rows))
    return results


def _select_best_row(treatment_rows: list[ArmResult], sign: int) -> ArmResult:
    """Return the row with the best verdict. Among equals, prefer one with an interval, then the largest improvement."""

    def get_sort_key(row: ArmResult) -> tuple[bool, bool, bool, float]:
        return row.verdict == "better", row.verdict != "worse", row.margin is not None, sign * (row.difference or 0)

    return max(treatment_rows, key=get_sort_key)


def _mask_outcomes(outcomes: UserOutcomes, members: UserMask) -> UserOutcomes:
    """Mark the outcomes of all users but `members` as unknown."""
    return UserOutcomes(np.where(members, outcomes.after, np.nan), outcomes.before)


def _get_finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
