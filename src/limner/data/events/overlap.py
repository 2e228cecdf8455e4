"""Compares new exports with others as a whole, to decide what single rows cannot.

Two tills sell the same coffee on the same day, and both print receipt 17. Whether such rows are duplicates depends on
whether the rest of their exports agrees. The decisions are stored, so a build does not repeat the comparison.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from limner.common import sql
from limner.common.i18n import Message, Option, PluralMessage, join_lines
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.data.events.deduplication import build_anonymous_condition, build_content_hash, join_export_attributes
from limner.data.events.export_summary import OrderIdScope
from limner.data.events.exports import Export
from limner.data.events.orders.expressions import BUYER_ID, IS_COUNTER_ORDER_ID, IS_SHORT_ORDER_ID
from limner.data.events.orders.identification import build_revised_orders_query
from limner.data.events.read_options import OverlapMode
from limner.errors import InvalidInputError

_MIN_EVIDENT_ROWS = 3
"""The number of distinct rows that two exports must share for containment to be more than a coincidence."""
_MIN_ROWS_FOR_TOLERANCE = 20
_MIN_AGREEING_FRACTION = 0.95
"""Rows may be corrected between exports, so this fraction suffices if `_MIN_ROWS_FOR_TOLERANCE` distinct rows agree."""
_MIN_REUSED_ID_FRACTION = 0.2
_MIN_HISTORY_LINE_FRACTION = 0.2
_MAX_DAY_US = MICROSECONDS_PER_DAY * 25 // 24  # The day on which daylight saving time ends.


class _Comparison(NamedTuple):
    """The result of comparing the rows of two exports."""

    export_id: int
    other_export_id: int
    is_evident: bool
    ambiguous_row_count: int


def compare_exports(
    connection: sql.Connection,
    build_events_query: Callable[[Collection[int]], str],
    exports: Sequence[Export],
    new_ids: Collection[int],
    related_ids: Collection[int],
    order_sharing_ids: Collection[int],
    overlap: OverlapMode | None,
    source_name: str,
) -> list[Export]:
    """Return `exports`, with the results of the comparison in the summaries of the new ones.

    Args:
        connection: A connection in the local time zone.
        build_events_query: Returns the `events_query` of `build_deduplication_query` for at least the given exports.
        exports: All exports of the log.
        new_ids: The ids of the exports to compare, which are higher than all others.
        related_ids: The ids of the exports, old or new, that may have a row of a new export.
        order_sharing_ids: The ids of the exports, old or new, that may have an order id of a new export.
        overlap: The user's decision on rows that nothing identifies, or None to decide by evidence.
        source_name: The name of the new exports in an error message.

    Raises:
        InvalidInputError: If rows with amounts but no times occur in two exports that do not evidently overlap.
    """

    def build_rows_query(export_ids: Collection[int]) -> str:
        scanned_exports = [export for export in exports if export.export_id in export_ids]
        return join_export_attributes(build_events_query(export_ids), exports, scanned_exports)

    file_exports = [export for export in exports if not export.is_live]
    pairs = [
        (export.export_id, other.export_id)
        for export in file_exports
        if export.export_id in new_ids
        for other in file_exports
        if other.export_id < export.export_id and other.export_id in related_ids and _needs_comparison(export, other)
    ]
    if overlap == "keep":
        pairs = []
    elif pairs and overlap is None:
        rows_query = build_rows_query({export_id for pair in pairs for export_id in pair})
        comparisons = _compare_rows(connection, rows_query, file_exports, min(new_ids))
        _reject_ambiguous_overlap(comparisons, source_name)
        evident_pairs = {comparison[:2] for comparison in comparisons if comparison.is_evident}
        pairs = [pair for pair in pairs if pair in evident_pairs]
    overlapped_ids = defaultdict(list)
    for export_id, other_export_id in pairs:
        overlapped_ids[export_id].append(other_export_id)

    revises_orders = False
    scope = None
    history_ids = set()
    order_exports = [export for export in exports if export.export_id in order_sharing_ids and "order" in export.roles]
    if len(order_exports) > 1 or any(export.has_revisions for export in order_exports):
        rows_query = build_rows_query({export.export_id for export in order_exports})
        revised_orders_query = build_revised_orders_query(f"({rows_query})")
        revises_orders = bool(
            connection.sql(f"FROM ({revised_orders_query}) WHERE last_export >= {min(new_ids)} LIMIT 1").fetchall()
        )
        if revises_orders:
            scope = _infer_order_id_scope(connection, rows_query, min(new_ids))
        if revises_orders and any(export.summary and export.summary.status_columns for export in order_exports):
            history_ids = _find_status_histories(connection, rows_query, min(new_ids))

    def update_summary(export: Export) -> Export:
        if export.export_id not in new_ids or not export.summary:
            return export
        export_ids = tuple(overlapped_ids[export.export_id])
        summary = msgspec.structs.replace(
            export.summary,
            revises_orders=revises_orders,
            is_status_history=export.export_id in history_ids,
            order_id_scope=scope,
            overlapped_export_ids=export_ids,
        )
        return replace(export, summary=summary)

    return list(map(update_summary, exports))


def may_share_days(export: Export, other: Export) -> bool:
    """Return whether both exports have no times, or their time ranges allow one event to be in both."""
    if "time" not in export.roles or "time" not in other.roles:
        return "time" not in export.roles and "time" not in other.roles
    # A date matches all times of its day, and so may a live event, which has no summary.
    has_same_resolution = export.summary and other.summary and export.is_date_only == other.is_date_only
    latest_start_us = min(export.end_us, other.end_us) + (0 if has_same_resolution else _MAX_DAY_US)
    return all(side.summary is None or (side.summary.start_us or 0) <= latest_start_us for side in (export, other))


def _needs_comparison(export: Export, other: Export) -> bool:
    """Return whether the exports may share rows that neither an event id nor a clock time identifies."""
    if "event_id" in export.roles and "event_id" in other.roles:
        return False
    lacks_clock_times = "time" not in export.roles or export.is_date_only or other.is_date_only
    return lacks_clock_times and may_share_days(export, other)


def _compare_rows(
    connection: sql.Connection, rows_query: str, exports: Sequence[Export], first_new_id: int
) -> list[_Comparison]:
    """Compare each new export with each earlier one that has an equal row, day by day.

    A day agrees if both exports have the same rows. An export may be cut within its first or last day, so that day also
    agrees if the other export contains it. Exports overlap if most rows of their common date range are on such days.
    Rows without times form one day, on which containment is evidence only if they have users.
    """
    query = f"""
        WITH contents AS MATERIALIZED (
            SELECT export, coalesce(time::DATE, DATE '1970-01-01') AS day, time IS NULL AS is_timeless,
                {build_content_hash(exports)} AS content_hash, count(*) AS row_count,
                bool_and({build_anonymous_condition(exports)}) AS is_anonymous,
                bool_or(time IS NULL AND amount != 0 AND "order" IS NULL AND event_id IS NULL) AS is_unidentified_sale
            FROM ({rows_query}) WHERE time IS NOT NULL OR export_end_us = 0 GROUP BY 1, 2, 3, 4
        ),
        days AS MATERIALIZED (
            SELECT export, day, sum(row_count) AS row_count,
                min(day) OVER (PARTITION BY export) AS first_day, max(day) OVER (PARTITION BY export) AS last_day
            FROM contents GROUP BY export, day
        ),
        matches AS MATERIALIZED (
            SELECT a.export, b.export AS other_export, day, is_timeless,
                sum(least(a.row_count, b.row_count)) AS match_count,
                count(*) FILTER (NOT (is_timeless AND a.is_anonymous)) AS distinct_count,
                sum(least(a.row_count, b.row_count)) FILTER (a.is_unidentified_sale) AS ambiguous_count
            FROM contents AS a JOIN contents AS b USING (day, is_timeless, content_hash)
            WHERE a.export >= {first_new_id} AND b.export < a.export GROUP BY 1, 2, 3, 4
        ),
        matched_days AS (
            SELECT m.*, if(distinct_count >= {_MIN_ROWS_FOR_TOLERANCE} AND NOT is_timeless, {_MIN_AGREEING_FRACTION}, 1)
                    AS min_fraction,
                match_count >= min_fraction * greatest(a.row_count, b.row_count) AS is_equal,
                (match_count >= min_fraction * a.row_count AND m.day IN (a.first_day, a.last_day))
                    OR (match_count >= min_fraction * b.row_count AND m.day IN (b.first_day, b.last_day)) AS is_cut,
                a.first_day != b.first_day AND a.last_day != b.last_day
                    AND (a.first_day < b.first_day) = (a.last_day < b.last_day) AS is_staggered,
                a.row_count + b.row_count AS row_count,
                greatest(a.first_day, b.first_day) AS start_day, least(a.last_day, b.last_day) AS end_day
            FROM matches AS m JOIN days AS a ON (a.export, a.day) = (m.export, m.day)
                JOIN days AS b ON (b.export, b.day) = (m.other_export, m.day)
        ),
        pairs AS (
            SELECT export, other_export, start_day, end_day, coalesce(sum(ambiguous_count), 0) AS ambiguous_count,
                sum(row_count) FILTER (is_equal OR is_cut) AS agreeing_count,
                bool_or(is_equal OR is_staggered) OR sum(distinct_count) >= {_MIN_EVIDENT_ROWS} AS is_significant
            FROM matched_days GROUP BY 1, 2, 3, 4
        )
        SELECT p.export, other_export, coalesce(is_significant AND agreeing_count * 2 > sum(d.row_count), false),
            ambiguous_count
        FROM pairs AS p
        JOIN days AS d ON d.day BETWEEN start_day AND end_day AND d.export IN (p.export, other_export)
        GROUP BY p.export, other_export, is_significant, agreeing_count, ambiguous_count
    """
    return [_Comparison(*row) for row in connection.sql(query).fetchall()]


def _reject_ambiguous_overlap(comparisons: Sequence[_Comparison], source_name: str) -> None:
    row_count = max(
        (comparison.ambiguous_row_count for comparison in comparisons if not comparison.is_evident), default=0
    )
    if row_count:
        raise InvalidInputError(
            PluralMessage(
                "{source}: {count:,} row also occurs in another file. Without a time or an id, "
                "it may be a duplicate or a repeated purchase.",
                "{source}: {count:,} rows also occur in another file. Without a time or an id, "
                "they may be duplicates or repeated purchases.",
                count=row_count,
                source=source_name,
            ),
            hint=join_lines(
                Message("If the files overlap, count equal rows once with {option}", option=Option("overlap", "merge")),
                Message("If they are separate sales, count all rows with {option}", option=Option("overlap", "keep")),
            ),
            parameter="overlap",
        )


def _find_status_histories(connection: sql.Connection, rows_query: str, first_new_id: int) -> set[int]:
    """Return the new exports in which many order lines are repeated with another status.

    A canceled row beside a paid one with the same time is no evidence, since it may be a second unit of the item.
    """
    query = f"""
        SELECT export FROM (
            SELECT export, min(status_text) < max(status_text)
                AND (min(time) < max(time) OR NOT bool_or(action = 'cancelled' AND unpaid IS NOT true)) AS has_history
            FROM ({rows_query}) WHERE export >= {first_new_id} AND action IN ('purchase', 'cancelled')
            GROUP BY export, "order", store, {BUYER_ID}, item, amount
        )
        GROUP BY export HAVING avg(coalesce(has_history, false)::INT) >= {_MIN_HISTORY_LINE_FRACTION}
    """
    return {export_id for (export_id,) in connection.sql(query).fetchall()}


def _infer_order_id_scope(connection: sql.Connection, rows_query: str, first_new_id: int) -> OrderIdScope:
    """Infer whether order ids restart, from the consecutive uses of each short id that involve a new export.

    Two uses are different orders if they have different buyers. Those of a receipt counter or without a buyer are also
    different if they share no item, or if the same time column gives the same status two times.
    """
    query = f"""
        WITH uses AS (
            SELECT "order", store, export, time::DATE AS day, "user" AS user_id, {{
                'export': export, 'day': time::DATE, 'user_id': "user", 'time': min(time),
                'is_anonymous': bool_and({BUYER_ID} IS NULL), 'items': list(DISTINCT item) FILTER (item IS NOT NULL),
                'state': hash(min(time_column), min(status_text), min(action), max(refunded)),
                'is_date_only': bool_or(is_date_only)
            }} AS this
            FROM ({rows_query}) WHERE action IN ('purchase', 'cancelled') AND {IS_SHORT_ORDER_ID} GROUP BY 1, 2, 3, 4, 5
        ),
        consecutive_uses AS (
            SELECT "order", this, lag(this) OVER (PARTITION BY "order", store ORDER BY day, export, user_id) AS previous
            FROM uses
        ),
        verdicts AS (
            SELECT this.day != previous.day AS is_other_day, {IS_COUNTER_ORDER_ID} AS is_counter,
                this.is_anonymous AND previous.is_anonymous AS is_anonymous,
                this.user_id != previous.user_id OR ((is_counter OR is_anonymous) AND (
                    NOT list_has_any(this.items, previous.items)
                    OR (this.state = previous.state AND (is_other_day OR (
                        NOT (this.is_date_only OR previous.is_date_only)
                        AND abs(epoch(this.time) - epoch(previous.time)) >= 60
                    )))
                )) AS is_other_order
            FROM consecutive_uses
            WHERE previous IS NOT NULL AND greatest(this.export, previous.export) >= {first_new_id}
        )
        SELECT avg(coalesce(is_other_order AND is_other_day, false)::INT),
            avg(coalesce(is_other_order AND is_other_day IS NOT true AND is_counter AND is_anonymous, false)::INT)
        FROM verdicts
    """
    [(daily_fraction, same_day_fraction)] = connection.sql(query).fetchall()
    if (same_day_fraction or 0) >= _MIN_REUSED_ID_FRACTION:
        return "export"
    return "day" if (daily_fraction or 0) >= _MIN_REUSED_ID_FRACTION else "global"
