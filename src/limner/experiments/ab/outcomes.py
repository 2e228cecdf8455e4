"""Computes each user's metric totals after and before their first exposure, in one pass over the log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common import sql
from limner.common.i18n import Message
from limner.common.threads import map_in_threads
from limner.common.time_units import MICROSECONDS_PER_DAY, MICROSECONDS_PER_MINUTE
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.events.filters import get_filter_terms, requires_exact_match
from limner.data.events.record import ROLE_TITLES, TIMESTAMP_TYPE, TOPIC_ROLES
from limner.data.events.spelling import SpellingMap, normalize_spellings
from limner.data.timelines.partition import TextDictionary, to_epoch_microseconds
from limner.errors import InsufficientDataError
from limner.experiments.ab.metrics import get_metric_actions
from limner.experiments.ab.user_index import UserIdIndex
from limner.io.columns import match_values, to_bool_array
from limner.kernels.compilation import Float64Array
from limner.labels.base import LogMetadata
from limner.storage.experiments import MetricDeclaration, Pause

PRE_EXPOSURE_DAYS = 56
"""The length of the period that provides the CUPED covariate, and on which the balance is checked."""

RECORDED_TIME_COLUMN = "recorded_time"
"""The column of exposures that keeps the times of the file if `since` replaces them."""

_BATCH_ROW_COUNT = 1 << 17
_BUCKET_WIDTH_US = 15 * MICROSECONDS_PER_MINUTE  # Every time zone offset is a multiple of it.
_NO_END_TIME_US = 2**62
_BASE_ROLES = ("user", "time", "action")

SlotIndices = NDArray[np.int64]
"""Indices into an array of totals: user i has slot i after their exposure, and slot `user_count + i` before it."""

_Contributions: TypeAlias = Float64Array | pa.Array | None
"""What events add to a metric: amounts in millionths, order keys to deduplicate, or None if each event counts as 1."""


class UserOutcomes(NamedTuple):
    """Each user's total of one metric.

    Attributes:
        after: From their first exposure on; NaN if the metric's delay has not yet passed for this user.
        before: In the `PRE_EXPOSURE_DAYS` before it.
    """

    after: Float64Array
    before: Float64Array


@dataclass(frozen=True)
class OutcomeLog:
    """An event log whose column `user` holds canonical user ids.

    Attributes:
        connection: The DuckDB connection on which `query` runs.
        query: SQL that selects the events.
        metadata: The log's time zone, roles and actions.
        spelling_maps: The canonical spelling of categories, tags and brands.
        table: The same events, if they are in memory. Scanning it is faster than running `query`.
    """

    connection: sql.Connection
    query: str
    metadata: LogMetadata
    spelling_maps: SpellingMap = field(default_factory=dict)
    table: pa.Table | None = None

    @cached_property
    def last_event_time_us(self) -> int:
        """The time of the latest event that is not in the future, or 0 if there is none."""
        now_us = to_epoch_microseconds(datetime.now(UTC))
        if self.table is not None and (time_us := pc.max(self.table["time"]).value or 0) <= now_us:
            return int(time_us)
        query = f"SELECT epoch_us(max(time)) FROM ({self.query}) WHERE epoch_us(time) <= {now_us}"
        ((time_us,),) = self.connection.sql(query).fetchall()
        return int(time_us or 0)

    @cached_property
    def event_counts_by_day(self) -> dict[date, int]:
        """The number of events on each local date that has any, up to `last_event_time_us`."""
        buckets = self.connection.sql(f"""
            SELECT min(time) AS time, count(*) AS event_count FROM ({self.query})
            WHERE epoch_us(time) <= {self.last_event_time_us} GROUP BY epoch_us(time) // {_BUCKET_WIDTH_US}
        """).to_arrow_table()
        buckets = buckets.append_column("day", self.convert_to_local_dates(buckets["time"]))
        totals = buckets.group_by("day").aggregate([("event_count", "sum")])
        return dict(zip(totals["day"].to_pylist(), totals["event_count_sum"].to_pylist(), strict=True))

    def compute_start_times_us(self, exposure_times: pa.ChunkedArray, delay_days: int = 0) -> NDArray[np.int64]:
        """Return, for each exposure time, the time from which events count.

        That is the exposure itself. With a delay, or in a log that has only dates, it is the local midnight that starts
        the day `delay_days` after the exposure.
        """
        start_times = exposure_times
        if delay_days or "clock" not in self.metadata.roles:
            start_times = self._compute_midnights(exposure_times, delay_days)
        return np.asarray(start_times.cast(pa.int64()))

    def iter_batches(self, roles: Sequence[str], condition: str = "true") -> Iterator[pa.RecordBatch]:
        """Yield the columns `roles` of at least the events that meet the SQL `condition`; in memory, of all events."""
        if self.table is not None:
            yield from self.table.select(roles).to_batches(_BATCH_ROW_COUNT)
        else:
            query = f"SELECT {', '.join(map(sql.quote_identifier, roles))} FROM ({self.query}) WHERE {condition}"
            yield from self.connection.sql(query).to_arrow_reader(_BATCH_ROW_COUNT)

    def compute_outcomes(
        self,
        exposures: pa.Table,
        metrics: Sequence[MetricDeclaration],
        until: datetime | None,
        user_index: UserIdIndex | None = None,
        *,
        pauses: Sequence[Pause] = (),
        pre_exposure_days: int = PRE_EXPOSURE_DAYS,
    ) -> list[UserOutcomes]:
        """Return the outcomes of each of `metrics`.

        Args:
            exposures: One row per `user`, with the `time` of their first exposure. If `RECORDED_TIME_COLUMN` has an
                earlier time, the pre-exposure period ends there, because later events may depend on the arm.
            metrics: The totals to compute.
            until: Events from this time on are ignored.
            user_index: An index of `exposures["user"]`, if the caller has one.
            pauses: Periods whose events do not count as after the exposure.
            pre_exposure_days: The length of the period of `UserOutcomes.before`.
        """
        baseline_end_times = exposures["time"]
        if RECORDED_TIME_COLUMN in exposures.column_names:
            is_earlier = pc.less(exposures[RECORDED_TIME_COLUMN], baseline_end_times).fill_null(False)
            baseline_end_times = pc.if_else(is_earlier, exposures[RECORDED_TIME_COLUMN], baseline_end_times)
        delays_days = {0, *(metric.after for metric in metrics)}
        scan = _OutcomeScan(
            log=self,
            metrics=metrics,
            accepted_values=[self._resolve_filters(metric) for metric in metrics],
            actions=set().union(*map(get_metric_actions, metrics)),
            user_index=user_index or UserIdIndex(exposures["user"]),
            start_times_us={delay: self.compute_start_times_us(exposures["time"], delay) for delay in delays_days},
            end_time_us=_to_end_time_us(until),
            baseline_end_times_us=self.compute_start_times_us(baseline_end_times),
            baseline_duration_us=pre_exposure_days * MICROSECONDS_PER_DAY,
            pauses_us=[(to_epoch_microseconds(pause.started_at), _to_end_time_us(pause.ended_at)) for pause in pauses],
        )
        raw_totals = scan.accumulate_totals()
        return [scan.finalize_totals(metric, totals) for metric, totals in zip(metrics, raw_totals, strict=True)]

    def convert_to_local_dates(self, times: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return the date of each time in the log's time zone."""
        return pc.local_timestamp(times.cast(pa.timestamp("us", self.metadata.timezone))).cast(pa.date32())

    def _resolve_filters(self, metric: MetricDeclaration) -> dict[str, pa.Array]:
        """Return, for each role that `metric` filters by, the raw values in the log that match the filter."""
        accepted_values = {}
        for role, terms in get_filter_terms(metric).items():
            query = f"SELECT DISTINCT {role} FROM ({self.query}) WHERE {role} IS NOT NULL"
            raw_values = self.connection.sql(query).to_arrow_table()
            normalized_values = normalize_spellings(raw_values, self.spelling_maps).column(0).combine_chunks()
            dictionary = TextDictionary(normalized_values, role in TOPIC_ROLES)
            matches = raw_values.column(0).filter(dictionary.match_values(terms, requires_exact_match(role)))
            if not len(matches):
                raise InsufficientDataError(
                    Message(
                        'A metric filters by the {role} "{value}", which no event has.',
                        role=ROLE_TITLES[role],
                        value=terms[0],
                    ),
                    parameter="metrics",
                    value=terms[0],
                )
            accepted_values[role] = matches.combine_chunks()
        return accepted_values

    def _compute_midnights(self, times: pa.ChunkedArray, delay_days: int) -> pa.ChunkedArray:
        dates = pc.dictionary_encode(self.convert_to_local_dates(times.combine_chunks()))
        local_midnights = pc.add(dates.dictionary.cast(pa.timestamp("us")), timedelta(delay_days))
        timezone = self.metadata.timezone
        midnights = pc.assume_timezone(local_midnights, timezone, ambiguous="earliest", nonexistent="latest")
        return pa.chunked_array([midnights.cast(TIMESTAMP_TYPE).take(dates.indices)])


@dataclass(frozen=True)
class _OutcomeScan:
    """One pass over a log that accumulates several metrics.

    Attributes:
        accepted_values: For each metric, the result of `OutcomeLog._resolve_filters`.
        actions: The actions that any of the metrics counts.
        start_times_us: For each delay in days, including 0, the time from which each user's events count.
        baseline_end_times_us: The end of each user's pre-exposure period.
        pauses_us: The start and the end of each pause.
    """

    log: OutcomeLog
    metrics: Sequence[MetricDeclaration]
    accepted_values: list[dict[str, pa.Array]]
    actions: set[str]
    user_index: UserIdIndex
    start_times_us: dict[int, NDArray[np.int64]]
    end_time_us: int
    baseline_end_times_us: NDArray[np.int64]
    baseline_duration_us: int
    pauses_us: list[tuple[int, int]]

    @property
    def exposure_times_us(self) -> NDArray[np.int64]:
        """The time from which each user's events count for a metric without a delay."""
        return self.start_times_us[0]

    def accumulate_totals(self) -> list[Float64Array]:
        """Return each metric's raw totals, indexed by `SlotIndices`."""
        roles = sorted(get_required_roles(self.metrics) & {*_BASE_ROLES, *self.log.metadata.roles})
        earliest_time_us = self.baseline_end_times_us.min() - self.baseline_duration_us
        condition = f"action IN {sql.quote_literal_list(self.actions)} AND epoch_us(time) >= {earliest_time_us}"
        slot_count = 2 * len(self.exposure_times_us)
        totals = [np.zeros(slot_count) for _ in self.metrics]
        order_lines: dict[int, list[pa.Table]] = {}
        for batch_result in map_in_threads(self._scan_batch, self.log.iter_batches(roles, condition)):
            for metric_index, (slots, contributions) in enumerate(batch_result):
                if isinstance(contributions, pa.Array):  # An order may span batches, so orders are counted last.
                    order_lines.setdefault(metric_index, []).append(pa.table({"slot": slots, "order": contributions}))
                else:
                    np.add.at(totals[metric_index], slots, 1.0 if contributions is None else contributions)
        for metric_index, tables in order_lines.items():
            distinct_orders = pa.concat_tables(tables).group_by(["slot", "order"]).aggregate([])
            np.add.at(totals[metric_index], np.asarray(distinct_orders["slot"]), 1.0)
        return totals

    def finalize_totals(self, metric: MetricDeclaration, totals: Float64Array) -> UserOutcomes:
        """Apply the metric's unit, cap and delay to its raw `totals`, in place."""
        if metric.aggregate == "sum":
            totals /= MICROS_PER_CURRENCY_UNIT
        cap = min(1 if metric.aggregate == "any" else np.inf, metric.cap or np.inf)
        if cap < np.inf:
            np.minimum(totals, cap, out=totals)
        after, before = totals.reshape(2, -1)
        outcomes = UserOutcomes(after, before)
        if metric.after:
            observed_until_us = min(self.end_time_us - 1, self.log.last_event_time_us)
            outcomes.after[self.start_times_us[metric.after] > observed_until_us] = np.nan
        return outcomes

    def _scan_batch(self, events: pa.RecordBatch) -> list[tuple[SlotIndices, _Contributions]]:
        """Return, for each metric, the slots of the events that count and what each of them adds."""
        actions = pc.dictionary_encode(events["action"])
        is_relevant = match_values(actions, self.actions)
        if 2 * np.count_nonzero(is_relevant) < len(events):  # Filtering copies, so it must drop most rows.
            events = events.filter(is_relevant)
            actions = actions.filter(is_relevant)
        user_indices = self.user_index.find_indices(events["user"])
        times_us = np.asarray(events["time"].cast(pa.int64()).fill_null(self.end_time_us))
        is_after = times_us >= self.exposure_times_us.take(user_indices, mode="clip")
        for start_us, end_us in self.pauses_us:
            is_after &= (times_us < start_us) | (times_us >= end_us)
        until_baseline_end_us = self.baseline_end_times_us.take(user_indices, mode="clip") - times_us
        is_before = (until_baseline_end_us > 0) & (until_baseline_end_us <= self.baseline_duration_us)
        is_eligible = (user_indices >= 0) & (is_before | is_after) & (times_us < self.end_time_us)
        slots = user_indices + len(self.exposure_times_us) * is_before  # See `SlotIndices`.

        results = []
        for metric, values_by_role in zip(self.metrics, self.accepted_values, strict=True):
            is_counted = match_values(actions, get_metric_actions(metric)) & is_eligible
            for role, values in values_by_role.items():
                is_counted &= to_bool_array(pc.is_in(events[role], values))
            if metric.after:
                delayed_start_times_us = self.start_times_us[metric.after].take(user_indices, mode="clip")
                is_counted &= is_before | (times_us >= delayed_start_times_us)
            row_indices = np.flatnonzero(is_counted)
            results.append((slots.take(row_indices), self._extract_contributions(metric, events, row_indices)))
        return results

    def _extract_contributions(
        self, metric: MetricDeclaration, events: pa.RecordBatch, row_indices: NDArray[np.intp]
    ) -> _Contributions:
        if metric.aggregate == "sum":  # Sums of whole numbers are exact, and so independent of row order.
            return np.rint(np.asarray(events[metric.of].take(row_indices).fill_null(0)) * MICROS_PER_CURRENCY_UNIT)
        if metric.aggregate == "orders":  # Purchases without an order id form one order per day.
            dates = self.log.convert_to_local_dates(events["time"].take(row_indices)).cast(pa.string())
            if "order" not in self.log.metadata.roles:
                return dates
            return pc.coalesce(events["order"].take(row_indices), dates)
        return None


def _to_end_time_us(end_time: datetime | None) -> int:
    return to_epoch_microseconds(end_time) if end_time else _NO_END_TIME_US


def get_required_roles(metrics: Sequence[MetricDeclaration]) -> set[str]:
    """Return the roles of the columns that `metrics` read."""
    roles = set(_BASE_ROLES)
    for metric in metrics:
        roles.update(get_filter_terms(metric))
        if metric.aggregate == "sum":
            roles.add(metric.of)
        elif metric.aggregate == "orders":
            roles.add("order")
    return roles
