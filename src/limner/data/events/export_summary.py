"""The facts about an export that the catalog stores."""

from typing import Literal

from msgspec import Struct, field

OrderIdScope = Literal["global", "day", "export"]
"""The range within which an order id is unique. Receipt numbers may restart each day, or in each till's export."""


class ExportSummary(Struct, frozen=True, omit_defaults=True):
    """What deduplication needs to know about one export.

    Attributes:
        start_us: The earliest event time, or None if the export has no times.
        end_us: The latest event time, or None if the export has no times.
        keyless_range_us: The first and last time of the rows that neither an event id nor an order id identifies.
        is_date_only: Whether the export has times, and all are at local midnight.
        has_revisions: Whether a row may change another row of its order in the same export.
        revises_orders: Whether its import was found to have a row that may change another row of its order, in the
            same or an earlier import.
        is_status_history: Whether an order line has a row for each status that it passed through.
        item_columns: The headers of the item columns.
        time_columns: The headers of the time columns.
        status_columns: The context columns that hold raw order statuses.
        placeholder_ids: The user ids that stand for no user, such as "guest". Collected only from date-only rows.
        order_id_scope: What a comparison of its orders showed, or None if none was needed.
        overlapped_export_ids: The exports that evidently describe the same events, or that the user said do.
    """

    start_us: int | None = field(name="start_us", default=None)
    end_us: int | None = field(name="end_us", default=None)
    keyless_range_us: tuple[int, int] | None = field(name="keyless_range_us", default=None)
    is_date_only: bool = field(name="date_only", default=False)
    has_revisions: bool = field(name="revisions", default=False)
    revises_orders: bool = field(name="revises_orders", default=False)
    is_status_history: bool = field(name="status_history", default=False)
    item_columns: tuple[str, ...] = field(name="item_columns", default=())
    time_columns: tuple[str, ...] = field(name="time_columns", default=())
    status_columns: tuple[str, ...] = field(name="status_columns", default=())
    placeholder_ids: tuple[str, ...] = field(name="placeholder_ids", default=())
    order_id_scope: OrderIdScope | None = field(name="order_id_scope", default=None)
    overlapped_export_ids: tuple[int, ...] = field(name="overlapped_exports", default=())
