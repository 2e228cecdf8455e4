"""Deduplicates the events of one source in memory, with the queries that a build runs on stored imports."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from limner.common import sql
from limner.data.events.deduplication import (
    build_deduplication_query,
    build_role_select_list,
    build_status_select_item,
    may_have_duplicates,
)
from limner.data.events.export_summary import ExportSummary
from limner.data.events.exports import Export
from limner.data.events.overlap import compare_exports
from limner.data.events.read_options import OverlapMode
from limner.data.events.record import ROLE_TYPES


def deduplicate_events(
    events: pa.Table,
    export_indices: pa.ChunkedArray,
    summaries: Mapping[int, ExportSummary],
    timezone: str,
    overlap: OverlapMode | None,
    source_name: str,
) -> pa.Table:
    """Return `events` without duplicates and with their orders resolved, in their original order.

    Args:
        events: The parsed rows.
        export_indices: The export of each row.
        summaries: The summary of each export by index.
        timezone: The time zone that defines local days.
        overlap: See `compare_exports`.
        source_name: The name of the source in an error message.
    """
    roles = {role for role in ROLE_TYPES.keys() & events.column_names if events[role].null_count < len(events)}
    actions = set(events["action"].unique().to_pylist())
    exports = [Export(index, roles, actions, summary.end_us or 0, summary) for index, summary in summaries.items()]
    export_ids = summaries.keys()
    status_columns = next(iter(summaries.values())).status_columns
    indexed_events = (
        events.select([*roles, *status_columns])
        .append_column("export", export_indices)
        .append_column("row_index", [np.arange(len(events))])
    )
    events_query = f"""
        SELECT {build_role_select_list(roles)}, {build_status_select_item(status_columns)}, export, row_index
        FROM indexed_events
    """
    with sql.connect_duckdb(timezone) as connection:
        connection.register("indexed_events", indexed_events)
        exports = compare_exports(
            connection, lambda _: events_query, exports, export_ids, export_ids, export_ids, overlap, source_name
        )
        if not may_have_duplicates(exports):
            return events
        columns = ", ".join(map(sql.quote_identifier, ["row_index", *roles]))
        query = build_deduplication_query(events_query, exports, extra_columns=["row_index"])
        resolved_rows = connection.sql(f"SELECT {columns} FROM ({query}) ORDER BY row_index").to_arrow_table()
    return pa.table(
        {
            name: resolved_rows[name].cast(events[name].type)
            if name in roles
            else events[name].take(resolved_rows["row_index"])
            for name in events.column_names
        }
    )
