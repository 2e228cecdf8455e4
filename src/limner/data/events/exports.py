"""What deduplication knows about each export, which is one dump of a source system."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.audit import ColumnInterpretation
from limner.data.events.export_summary import ExportSummary
from limner.data.events.record import CONTEXT_PREFIX
from limner.data.identity.keys import build_identity_keys

ORDER_LINE_ACTIONS = ("purchase", "adjustment", "cancelled")
"""The actions that one order line may have in different exports."""
ORDER_ACTIONS = (*ORDER_LINE_ACTIONS, "return")

_DATE_SAMPLE_ROWS = 100
_STATUS_TEXT_ROLES = ("status", "refund_status")


@dataclass(frozen=True)
class Export:
    """One export, as deduplication sees it.

    Attributes:
        export_id: The value of the column `export` in its rows. A later import has higher ids.
        roles: The roles that have a value in its import.
        actions: The actions that occur in its import.
        end_us: Its latest event time, or 0 if it has no times.
        summary: None for live events, and for an import that was stored without one.
        is_live: Whether the service received the events.
    """

    export_id: int
    roles: Set[str]
    actions: Set[str]
    end_us: int
    summary: ExportSummary | None
    is_live: bool = False

    @property
    def has_revisions(self) -> bool:
        """Whether a row may change another row of its order in this export."""
        return self.summary.has_revisions if self.summary else self.is_live and "order" in self.roles

    @property
    def is_date_only(self) -> bool:
        """Whether its times are known to be dates."""
        return bool(self.summary and self.summary.is_date_only)


@dataclass(frozen=True)
class BatchFacts:
    """The part of an `ExportSummary` that one batch of parsed events determines."""

    start_us: int | None
    end_us: int | None
    keyless_times_us: list[int]
    has_clock_times: bool
    has_revisions: bool
    context_columns: list[str]
    placeholder_ids: list[str]

    @classmethod
    def from_events(cls, events: pa.Table, timezone: str) -> "BatchFacts":
        """Inspect a batch whose local days are in `timezone`."""
        times = events["time"] if "time" in events.column_names else pa.nulls(0, pa.timestamp("us", "UTC"))
        extremes = pc.min_max(times)
        is_keyed = _find_keyed_rows(events) if len(times) else None
        keyless_extremes = extremes if is_keyed is None else pc.min_max(times.filter(pc.invert(is_keyed)))
        # The sample spares most logs a pass over all times.
        has_clock_times = _has_clock_times(times[:_DATE_SAMPLE_ROWS], timezone) or _has_clock_times(times, timezone)
        placeholder_ids = []
        if len(times) and not has_clock_times and "user" in events.column_names:
            user_ids = events["user"].unique().drop_null()
            placeholder_ids = user_ids.filter(build_identity_keys("user", user_ids).is_null()).to_pylist()
        return cls(
            start_us=extremes["min"].value,
            end_us=extremes["max"].value,
            keyless_times_us=[time.value for time in keyless_extremes.values() if time.is_valid],
            has_clock_times=has_clock_times,
            has_revisions={"order", "action"} <= set(events.column_names) and _has_revising_rows(events),
            context_columns=[name for name in events.column_names if name.startswith(CONTEXT_PREFIX)],
            placeholder_ids=placeholder_ids,
        )


def summarize_exports(
    batches: Iterable[tuple[int, BatchFacts]], columns: Sequence[ColumnInterpretation]
) -> dict[int, ExportSummary]:
    """Return the summary of each export by ascending index, given the export index and the facts of each batch."""
    facts_by_export = defaultdict(list)
    for export_index, facts in batches:
        facts_by_export[export_index].append(facts)
    status_names = [CONTEXT_PREFIX + column.column for column in columns if column.role in _STATUS_TEXT_ROLES]
    has_orders = any(column.role == "order" for column in columns)

    summaries = {}
    for export_index, batch_facts in sorted(facts_by_export.items()):
        start_us = min((facts.start_us for facts in batch_facts if facts.start_us is not None), default=None)
        status_columns = tuple(name for name in status_names if name in batch_facts[0].context_columns)
        keyless_times_us = [time_us for facts in batch_facts for time_us in facts.keyless_times_us]
        summaries[export_index] = ExportSummary(
            start_us=start_us,
            end_us=max((facts.end_us for facts in batch_facts if facts.end_us is not None), default=None),
            keyless_range_us=(min(keyless_times_us), max(keyless_times_us)) if keyless_times_us else None,
            is_date_only=start_us is not None and not any(facts.has_clock_times for facts in batch_facts),
            has_revisions=(has_orders and bool(status_columns)) or any(facts.has_revisions for facts in batch_facts),
            item_columns=tuple(column.column for column in columns if column.role == "item"),
            time_columns=tuple(column.column for column in columns if column.role == "time"),
            status_columns=status_columns,
            placeholder_ids=tuple(sorted({raw_id for facts in batch_facts for raw_id in facts.placeholder_ids})),
        )
    return summaries


def assign_series_ids(exports: Sequence[Export]) -> dict[int, int]:
    """Return the series of each export by id. A series is a connected component of exports that overlap.

    Timestamped exports without a summary were never compared, and form series 0.
    """
    parents = {0: 0} | {export.export_id: export.export_id for export in exports}

    def find_root(export_id: int) -> int:
        while parents[export_id] != export_id:
            parents[export_id] = parents[parents[export_id]]
            export_id = parents[export_id]
        return export_id

    for export in exports:
        if export.summary:
            linked_ids = parents.keys() & export.summary.overlapped_export_ids  # An undone import is absent.
        else:
            linked_ids = {0} if "time" in export.roles else set()
        for linked_id in linked_ids:
            first_root, second_root = sorted((find_root(export.export_id), find_root(linked_id)))
            parents[second_root] = first_root
    return {export.export_id: find_root(export.export_id) for export in exports}


def find_day_compared_ids(exports: Sequence[Export]) -> set[int]:
    """Return the ids of the exports whose series has both dates and clock times, so that only days are comparable."""
    series_ids = assign_series_ids(exports)
    timed_exports = [export for export in exports if export.summary and "time" in export.roles]
    date_series = {series_ids[export.export_id] for export in timed_exports if export.is_date_only}
    return {
        export.export_id
        for export in timed_exports
        if not export.is_date_only and series_ids[export.export_id] in date_series
    }


def _find_keyed_rows(events: pa.Table) -> pa.ChunkedArray | None:
    """Return which rows have an event id or belong to an order, or None if the table has neither column."""
    is_keyed = events["event_id"].is_valid() if "event_id" in events.column_names else None
    if {"order", "action"} <= set(events.column_names):
        is_order_row = pc.and_(events["order"].is_valid(), pc.is_in(events["action"], pa.array(ORDER_ACTIONS)))
        return is_order_row if is_keyed is None else pc.or_(is_keyed, is_order_row)
    return is_keyed


def _has_clock_times(times: pa.Array | pa.ChunkedArray, timezone: str) -> bool:
    local_times = pc.local_timestamp(times.unique().cast(pa.timestamp("us", timezone)))
    return bool(pc.not_equal(local_times, pc.floor_temporal(local_times, unit="day")).true_count)


def _has_revising_rows(events: pa.Table) -> bool:
    """Return whether there is a cancellation, or a return that may refer to the other rows of its order."""
    actions = events["action"].unique().to_pylist()
    if "cancelled" in actions or "return" not in actions:
        return "cancelled" in actions
    if "amount" not in events.column_names or not {"event_id", "refunded"}.isdisjoint(events.column_names):
        return True
    is_return = pc.equal(events["action"], "return")
    return any(events[role].filter(is_return).null_count for role in ("amount", "item") if role in events.column_names)
