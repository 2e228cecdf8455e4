"""The notes of an experiment's result: which users and periods it leaves out, and how to read its metrics."""

from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.formatting import format_value
from limner.common.i18n import Message, Option
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.experiments.ab.exposures import ExposedUsers
from limner.experiments.ab.metrics import format_metric_name
from limner.experiments.ab.outcomes import RECORDED_TIME_COLUMN, OutcomeLog
from limner.experiments.ab.result import MetricResult
from limner.storage.experiments import Experiment

_MAX_LISTED_PAUSES = 3


def collect_notes(
    log: OutcomeLog, exposed: ExposedUsers, metric_results: list[MetricResult], primary_metric: str, late_count: int
) -> list[str]:
    """Return the notes on an analysis. `late_count` users were first exposed after the analyzed period."""
    notes: list[str] = []
    exposures = exposed.first_exposures
    if count := exposed.crossover_count:
        notes.append(Message("Users exposed to several arms, who count in their first arm: {count:,}.", count=count))
    if count := exposed.unattributed_count:
        notes.append(Message("Exposures excluded for a placeholder id or a shared device: {count:,}.", count=count))
    for result in metric_results:
        if count := len(exposures) - sum(row.user_count for row in result.rows):
            title = format_metric_name(result.metric)
            notes.append(
                Message("Users exposed too recently to count in {metric}: {count:,}.", metric=title, count=count)
            )
    if len(exposures) and "clock" not in log.metadata.roles:
        notes.append(Message("The log has dates without times, so the whole day of an exposure counts as after it."))
    if late_count:
        notes.append(
            Message("Users first exposed after the analyzed period, and excluded: {count:,}.", count=late_count)
        )
    is_after_log = np.asarray(exposures["time"].cast(pa.int64())) > log.last_event_time_us + MICROSECONDS_PER_DAY
    if not exposed.is_live and 0 < (count := int(is_after_log.sum())) < len(exposures):
        notes.append(
            Message("Users exposed after the log ends, who count as having no events: {count:,}.", count=count)
        )
    if count := _count_backdated_exposures(exposures):
        notes.append(
            Message(
                "Users whose events count from {option}, although the file dates their exposure later: {count:,}.",
                option=Option("since"),
                count=count,
            )
        )
    if metric_results[0].metric != primary_metric:
        notes.append(
            Message(
                "The verdict is on {planned}, the planned metric. The result for {requested} is exploratory.",
                planned=format_metric_name(primary_metric),
                requested=format_metric_name(metric_results[0].metric),
            )
        )
    return notes


def describe_counted_period(experiment: Experiment, timezone: str) -> list[str]:
    """Return notes on the latest pauses of `experiment`, and on a stopped campaign."""
    zone = ZoneInfo(timezone)
    notes: list[str] = []
    for pause in (experiment.pauses or [])[-_MAX_LISTED_PAUSES:]:
        start = format_value(pause.started_at.astimezone(zone))
        if pause.ended_at:
            end = format_value(pause.ended_at.astimezone(zone))
            notes.append(Message("Events in the pause from {start} to {end} do not count.", start=start, end=end))
        else:
            notes.append(Message("No arm has been served since {start}, so later events do not count.", start=start))
    if experiment.stopped_at and not experiment.scene:
        notes.append(Message("The campaign is stopped, but its effect can continue, so later events still count."))
    return notes


def _count_backdated_exposures(exposures: pa.Table) -> int:
    if RECORDED_TIME_COLUMN not in exposures.column_names:
        return 0
    return int(pc.sum(pc.greater(exposures[RECORDED_TIME_COLUMN], exposures["time"])).as_py() or 0)
