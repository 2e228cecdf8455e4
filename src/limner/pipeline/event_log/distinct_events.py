"""Splits the stored events into those that need deduplication, and the rest, which a build reads directly."""

from datetime import datetime, timedelta

from limner.common import engines, sql
from limner.data.events.deduplication import build_deduplication_query, build_partition_key, may_revise_orders
from limner.data.events.exports import assign_series_ids, find_day_compared_ids
from limner.data.events.orders.expressions import IS_ORDER_ROW
from limner.pipeline.event_log.time_histogram import TimeHistogram
from limner.storage.import_store import ImportStore

_LIVE_MARGIN = timedelta(days=2)  # A live event may match a row of a file that has only its date.


def build_distinct_queries(
    store: ImportStore, histogram: TimeHistogram | None, condition: str, cutoff: datetime | None = None
) -> list[str]:
    """Return queries, one per task, that together yield each event satisfying `condition` exactly once.

    Args:
        store: The imports.
        histogram: Their event times, if they have any.
        condition: A SQL condition on the roles. It applies after deduplication, which may change a time or an action.
        cutoff: A time from which rows no longer change an earlier order.
    """
    worker_count = engines.get_current_engine().worker_count
    may_be_duplicate = _build_overlap_condition(store, histogram)
    queries = []
    if may_be_duplicate != "true":
        is_unique = f"{condition} AND NOT coalesce({may_be_duplicate}, false)" if may_be_duplicate else condition
        queries += [
            store_slice.build_raw_events_query(is_unique) for store_slice in store.split_into_slices(worker_count)
        ]
    if may_be_duplicate:
        partition_key = build_partition_key(store.exports)
        for worker_index in range(worker_count):
            worker_filter = f" AND {partition_key} % {worker_count} = {worker_index}" if worker_count > 1 else ""
            raw_query = store.build_raw_events_query(f"({may_be_duplicate}){worker_filter}")
            distinct_query = build_deduplication_query(raw_query, store.exports, cutoff=cutoff)
            queries.append(f"FROM ({distinct_query}) WHERE {condition}")
    return queries


def _build_overlap_condition(store: ImportStore, histogram: TimeHistogram | None) -> str | None:
    """Return a SQL condition for the rows that may duplicate or revise another row, or None if none can."""
    if "event_id" in store.roles:
        return "true"
    exports = store.exports
    conditions = [IS_ORDER_ROW] if may_revise_orders(exports) else []
    if len(exports) > 1:
        series_ids = assign_series_ids(exports)
        day_compared_series = {series_ids[export_id] for export_id in find_day_compared_ids(exports)}
        linked_ids = [
            str(export.export_id)
            for export in exports
            if "time" not in export.roles or series_ids[export.export_id] in day_compared_series
        ]
        if linked_ids:
            conditions.append(f"export IN ({', '.join(linked_ids)})")
        if histogram:
            conditions += _build_time_conditions(store, histogram)
    return " OR ".join(conditions) or None


def _build_time_conditions(store: ImportStore, histogram: TimeHistogram) -> list[str]:
    """Return conditions for the times that several exports share, and those that files and live events may share."""
    conditions = [condition] if (condition := histogram.build_overlap_condition()) else []
    files_end_us = max((export.end_us for export in store.exports if not export.is_live), default=0)
    for export in store.exports:
        if export.is_live and (first_time := histogram.find_first_time(export.export_id)):
            start = sql.quote_literal((first_time - _LIVE_MARGIN).isoformat())
            end = f"make_timestamptz({files_end_us}::BIGINT) + INTERVAL {_LIVE_MARGIN.days} DAYS"
            conditions.append(f"(time >= {start} AND time <= {end})")
    return conditions
