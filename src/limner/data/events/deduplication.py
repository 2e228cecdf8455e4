"""Deduplication of events that occur in several overlapping exports, as one SQL query with up to four steps.

1. Rows with the same event id count once.
2. The rows of an order are reduced to its current state; see `limner.data.events.orders`.
3. Other rows are duplicates if they have the same content and the same occurrence number within their exports: of three
   equal rows in one export and two in another, three are kept. Content is weak evidence if a row has no time, or only a
   date and no user. Such rows are compared only within a series; see `limner.data.events.overlap`.
4. A live event is dropped if a file has the same event at about the same time.
"""

from collections.abc import Collection, Iterable, Sequence, Set
from datetime import datetime

from limner.common import sql
from limner.common.time_units import MICROSECONDS_PER_MINUTE
from limner.data.events.export_summary import ExportSummary
from limner.data.events.exports import (
    ORDER_ACTIONS,
    ORDER_LINE_ACTIONS,
    Export,
    assign_series_ids,
    find_day_compared_ids,
)
from limner.data.events.orders.expressions import BUYER_ID, IS_ORDER_ROW
from limner.data.events.orders.resolution import build_order_resolution_tables
from limner.data.events.record import IDENTITY_ROLES, ROLE_TYPES

MAX_LIVE_DELAY_MINUTES = 5
"""The largest difference between the time of a live event and that of the same event in a file."""

_SECONDARY_ID_ROLES = tuple(role for role in IDENTITY_ROLES if role != "user")
_COMPARED_ROLES = (*_SECONDARY_ID_ROLES, "store", "event_id", "tag", "rating", "query", "quantity", "amount", "order")
"""The roles that are compared besides user, item, action and time, if all exports with that action have them."""

_SQL_TYPES = {"string": "VARCHAR", "double": "DOUBLE", "bool": "BOOLEAN"}


def build_role_select_list(available_roles: Set[str]) -> str:
    """Return a SELECT list with a column for every role, using typed NULLs for those not in `available_roles`."""

    def build_select_item(role: str) -> str:
        column = sql.quote_identifier(role)
        if role in available_roles:
            return column
        sql_type = _SQL_TYPES.get(str(ROLE_TYPES[role]), "TIMESTAMPTZ")
        return f"NULL::{sql_type} AS {column}"

    return ", ".join(map(build_select_item, ROLE_TYPES))


def build_status_select_item(status_columns: Iterable[str]) -> str:
    """Return the SELECT item for `status_text`, which is equal for rows with the same raw statuses."""
    values = [f"{sql.quote_identifier(name)}::VARCHAR" for name in status_columns]
    return f"concat_ws('|', {', '.join(values)}) AS status_text" if values else "NULL::VARCHAR AS status_text"


def build_deduplication_query(
    events_query: str,
    exports: Sequence[Export],
    scanned_ids: Collection[int] | None = None,
    cutoff: datetime | None = None,
    extra_columns: Sequence[str] = (),
) -> str:
    """Return SQL for the rows of `events_query` without duplicates. It needs a connection in the local time zone.

    Args:
        events_query: SQL with a column for every role, `export` and `status_text`. With any row, it must
            return those that have the same event id, order id or content. So filters on items and times belong after
            deduplication.
        exports: All exports of the log.
        scanned_ids: The ids of the exports that `events_query` reads. The default is all.
        cutoff: A time from which rows no longer change an earlier order.
        extra_columns: Columns of `events_query` that the result has besides the roles.
    """
    scanned_exports = [export for export in exports if scanned_ids is None or export.export_id in scanned_ids]
    file_exports = [export for export in scanned_exports if not export.is_live]
    tables = [f"source_rows AS NOT MATERIALIZED ({join_export_attributes(events_query, exports, scanned_exports)})"]
    source = "source_rows"
    if any("event_id" in export.roles for export in scanned_exports):
        tables.append(_build_event_id_tables(source))
        source = "rows_without_retries"
    if may_revise_orders(scanned_exports):
        has_returns = any("return" in export.actions for export in scanned_exports)
        tables.append(
            build_order_resolution_tables(source, "rows_with_current_orders", has_returns, cutoff, extra_columns)
        )
        source = "rows_with_current_orders"
    if len(file_exports) > 1:
        tables.append(_build_content_tables(source, [export for export in exports if not export.is_live]))
        source = "rows_without_copies"
    if 0 < len(file_exports) < len(scanned_exports):
        tables.append(_build_live_event_tables(source, exports))
        source = "rows_without_live_copies"
    columns = ", ".join(map(sql.quote_identifier, (*ROLE_TYPES, *extra_columns)))
    return f"WITH {', '.join(tables)} SELECT {columns} FROM {source}"


def may_have_duplicates(exports: Sequence[Export]) -> bool:
    """Return whether deduplication may change any row of `exports`."""
    return len(exports) > 1 or any("event_id" in export.roles for export in exports) or may_revise_orders(exports)


def may_revise_orders(exports: Sequence[Export]) -> bool:
    """Return whether a row of `exports` may supersede another row with the same order id."""
    order_exports = [export for export in exports if "order" in export.roles]
    if any(export.summary.revises_orders if export.summary else export.is_live for export in order_exports):
        return True
    return sum(export.summary is None for export in order_exports) > 1  # These were never compared.


def build_partition_key(exports: Sequence[Export]) -> str:
    """Return a SQL expression that is equal for any rows that deduplication must see together."""
    is_transaction = f"action IN {sql.quote_literal_list(ORDER_ACTIONS)}"
    has_order_ids = {"order" in export.roles for export in exports if not export.actions.isdisjoint(ORDER_ACTIONS)}
    if len(has_order_ids) > 1:  # A line of an order may then duplicate a row that has no order id.
        return f"hash(if({is_transaction}, NULL, item))"
    return f"""hash(if({IS_ORDER_ROW}, "order", item))"""


def join_export_attributes(events_query: str, exports: Sequence[Export], scanned_exports: Sequence[Export]) -> str:
    """Return SQL for the rows of `events_query`, which reads `scanned_exports`, with the attributes of their export."""
    series_ids = assign_series_ids(exports)
    day_compared_ids = find_day_compared_ids(exports)
    rows = []
    for export in scanned_exports:
        summary = export.summary or ExportSummary()
        has_statuses = bool(summary.status_columns) or "cancelled" in export.actions
        attributes = {
            "export": f"{export.export_id}::BIGINT",
            "export_end_us": f"{export.end_us}::BIGINT",
            "series_id": f"{series_ids[export.export_id]}::BIGINT",
            "order_id_scope": f"nullif('{summary.order_id_scope or ''}', '')",
            "time_column": sql.quote_literal("+".join(summary.time_columns)),
            "is_live": export.is_live,
            "is_date_only": export.is_date_only,
            "is_compared_by_day": export.export_id in day_compared_ids,
            "is_unpaid_ambiguous": export.summary is None and not export.is_live,
            "has_revisions": export.has_revisions,
            "is_status_history": summary.is_status_history,
            "item_column": sql.quote_literal("+".join(summary.item_columns)),
            "has_statuses": has_statuses,
            "has_items": "item" in export.roles,
            "has_buyers": not export.roles.isdisjoint(IDENTITY_ROLES),
        }
        rows.append(f"({', '.join(map(str, attributes.values()))})")
    return f"FROM ({events_query}) JOIN (VALUES {', '.join(rows)}) AS exports({', '.join(attributes)}) USING (export)"


def build_anonymous_condition(exports: Sequence[Export]) -> str:
    """Return a SQL condition for the rows that have no id other than a placeholder."""
    placeholder_ids = {raw_id for export in exports if export.summary for raw_id in export.summary.placeholder_ids}
    return f"coalesce({BUYER_ID}, '') IN {sql.quote_literal_list(sorted({'', *placeholder_ids}))}"


def build_content_hash(exports: Sequence[Export]) -> str:
    """Return a SQL expression that hashes the identifying content of a row, apart from its time.

    An export that has gained a column still overlaps the previous one, so only shared columns are hashed.
    """
    when_clauses = []
    for actions, shared_roles in _find_shared_roles(exports).items():
        user_id = '"user"' if "user" in shared_roles else BUYER_ID
        compared_columns = [sql.quote_identifier(role) for role in _COMPARED_ROLES if role in shared_roles]
        # The first action identifies the group, so an order line keeps its hash if its status changes.
        key = ", ".join([sql.quote_literal(actions[0]), user_id, "item", *compared_columns])
        when_clauses.append(f"WHEN action IN {sql.quote_literal_list(actions)} THEN hash({key})")
    return f"CASE {' '.join(when_clauses)} END" if when_clauses else "0::UBIGINT"


def _find_shared_roles(exports: Sequence[Export]) -> dict[tuple[str, ...], set[str]]:
    """Return, for each group of actions that a row may switch between, the roles of all exports with such an action."""
    shared_roles: dict[tuple[str, ...], set[str]] = {}
    for export in exports:
        for action in export.actions:
            actions = ORDER_LINE_ACTIONS if action in ORDER_LINE_ACTIONS else (action,)
            shared_roles.setdefault(actions, set(export.roles)).intersection_update(export.roles)
    return dict(sorted(shared_roles.items()))


def _build_event_id_tables(source: str) -> str:
    return f"""
        repeated_ids AS MATERIALIZED (
            SELECT event_id AS repeated_id FROM {source} WHERE event_id IS NOT NULL GROUP BY 1 HAVING count(*) > 1
        ),
        first_attempts AS MATERIALIZED (
            FROM {source} SEMI JOIN repeated_ids ON repeated_id = event_id
            QUALIFY row_number() OVER (
                PARTITION BY event_id, "user", item, replace(action, 'cancelled', 'purchase')
                ORDER BY CASE WHEN action = 'cancelled' AND unpaid THEN 2
                        WHEN action = 'cancelled' AND NOT unpaid THEN 0 ELSE 1 END,
                    coalesce(refunded, 0) DESC, export_end_us DESC, export DESC, time, amount, quantity, rating, tag
            ) = 1
        ),
        rows_without_retries AS NOT MATERIALIZED (
            FROM {source} ANTI JOIN repeated_ids ON repeated_id = event_id UNION ALL FROM first_attempts
        )
    """


def _build_content_tables(source: str, file_exports: Sequence[Export]) -> str:
    """The rows of orders are distinct already. They act as one export, -1, for exports that have no order ids."""
    order_actions = [
        action
        for actions, shared_roles in _find_shared_roles(file_exports).items()
        if "order" in shared_roles
        for action in actions
    ]
    is_resolved = f"{IS_ORDER_ROW} AND action IN {sql.quote_literal_list(['', *order_actions])}"
    is_weak = f"time IS NULL OR ((is_date_only OR is_compared_by_day) AND {build_anonymous_condition(file_exports)})"
    return f"""
        hashed_rows AS NOT MATERIALIZED (
            SELECT *, if({IS_ORDER_ROW}, -1, export) AS origin,
                CASE WHEN NOT is_live AND NOT ({is_resolved}) THEN hash(
                    {build_content_hash(file_exports)},
                    if(is_compared_by_day, date_trunc('day', time), time),
                    if({is_weak}, series_id, 0)
                ) END AS content_hash
            FROM {source}
        ),
        occurrences AS (
            SELECT content_hash, origin, count(*) AS copy_count, bool_or(is_date_only) AS lacks_clock,
                count(*) FILTER (action = 'cancelled' AND NOT unpaid) AS canceled_count,
                count(*) FILTER (action = 'cancelled' AND unpaid) AS unpaid_count, max(export_end_us) AS end_us
            FROM hashed_rows WHERE content_hash IS NOT NULL GROUP BY content_hash, origin
        ),
        conflicts AS MATERIALIZED (
            SELECT content_hash, arg_max(
                origin, (copy_count, canceled_count, -unpaid_count, origin = -1, NOT lacks_clock, end_us, origin)
            ) AS selected_origin
            FROM occurrences GROUP BY content_hash HAVING count(*) > 1
        ),
        rows_without_copies AS NOT MATERIALIZED (
            SELECT * EXCLUDE (content_hash, origin, selected_origin)
            FROM hashed_rows LEFT JOIN conflicts USING (content_hash)
            WHERE selected_origin IS NULL OR selected_origin = origin
        )
    """


def _build_live_event_tables(source: str, exports: Sequence[Export]) -> str:
    """The service stamps an event that has no time on arrival, so equal events are clustered by time.

    Each file row of a cluster accounts for one live row. A cluster spans a day if a file has only dates.
    """
    file_exports = [export for export in exports if not export.is_live]
    # A live row with an id of a kind that the files have was matched by that id.
    id_conditions = [
        f"(action IN {sql.quote_literal_list(actions)} AND {condition})"
        for actions, shared_roles in _find_shared_roles(file_exports).items()
        for role, condition in (("order", IS_ORDER_ROW), ("event_id", "event_id IS NOT NULL"))
        if role in shared_roles
    ]
    return f"""
        live_keyed_rows AS NOT MATERIALIZED (
            SELECT *, CASE WHEN time IS NOT NULL AND NOT (is_live AND ({" OR ".join(id_conditions) or "false"}))
                THEN hash({BUYER_ID}, item, action, query, if(item IS NULL, amount, NULL)) END AS event_key
            FROM {source}
        ),
        live_keys AS MATERIALIZED (
            SELECT event_key AS live_key FROM live_keyed_rows WHERE event_key IS NOT NULL
            GROUP BY 1 HAVING bool_or(is_live) AND NOT bool_and(is_live)
        ),
        cluster_starts AS (
            SELECT *, coalesce(if(
                bool_or(is_date_only) OVER (PARTITION BY event_key),
                time::DATE != (lag(time) OVER w)::DATE,
                epoch_us(time) - epoch_us(lag(time) OVER w) > {MAX_LIVE_DELAY_MINUTES * MICROSECONDS_PER_MINUTE}
            ), true) AS is_cluster_start
            FROM live_keyed_rows SEMI JOIN live_keys ON live_key = event_key
            WINDOW w AS (PARTITION BY event_key ORDER BY time)
        ),
        clusters AS (
            SELECT *, count(*) FILTER (is_cluster_start) OVER (PARTITION BY event_key ORDER BY time) AS cluster_index
            FROM cluster_starts
        ),
        rows_without_live_copies AS (
            FROM live_keyed_rows ANTI JOIN live_keys ON live_key = event_key
            UNION ALL BY NAME
            FROM clusters QUALIFY NOT is_live
                OR row_number() OVER (PARTITION BY event_key, cluster_index, is_live ORDER BY time, amount)
                    > count(*) FILTER (NOT is_live) OVER (PARTITION BY event_key, cluster_index)
        )
    """
