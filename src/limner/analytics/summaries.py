"""Aggregates over all users of a snapshot: sales totals, activity over time, and group counts by label."""

from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message
from limner.common.time_units import DAYS_PER_WEEK
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.timelines.aggregates import (
    ACTIVITY_EVENTS,
    PURCHASE_EVENTS,
    TRANSACTION_EVENTS,
    GroupedAggregate,
    ScalarAggregate,
)
from limner.data.timelines.aggregator import Aggregator
from limner.data.timelines.columns import EventColumns
from limner.errors import InsufficientDataError
from limner.storage.column_encoding import dictionary_decode_table

NOMINAL_DAYS_PER_MONTH = 30

_MAX_PERIODS = 120


@dataclass(frozen=True)
class SalesTotals:
    """The sales of a snapshot, including those without a user. A total is None if the log lacks its inputs.

    Attributes:
        order_count: The orders of users and anonymous orders. An anonymous line without an order id is one order.
        net_amount: Purchases minus returns.
        anonymous_order_count: The part of `order_count` that belongs to no user.
        anonymous_net_amount: The part of `net_amount` that belongs to no user.
    """

    order_count: int | None
    net_amount: float | None
    anonymous_order_count: int
    anonymous_net_amount: float


class _AnonymousSales(NamedTuple):
    order_ids: pa.Array
    orderless_line_count: int
    amount_micros: float


def compute_sales_totals(profiles: ProfileReader) -> SalesTotals:
    """Return the orders and the net amount of all events. Erased users are not counted."""
    entries = profiles.label_entries
    if entries["orders"].missing_inputs and entries["spend"].missing_inputs:
        return SalesTotals(None, None, 0, 0)
    chunk_sales = list(filter(None, profiles.timelines.map_chunks(partial(_sum_anonymous_sales, profiles.as_of))))
    order_ids = pa.chunked_array([sales.order_ids for sales in chunk_sales], pa.string())
    anonymous_order_count = len(order_ids.unique()) + sum(sales.orderless_line_count for sales in chunk_sales)
    anonymous_amount = sum(sales.amount_micros for sales in chunk_sales) / MICROS_PER_CURRENCY_UNIT

    users = profiles.user_table.select(["orders", "spend"]).filter(profiles.visible_mask)
    order_count = pc.sum(users["orders"], min_count=0).as_py() + anonymous_order_count
    net_amount = pc.sum(users["spend"], min_count=0).as_py() + anonymous_amount
    return SalesTotals(
        None if entries["orders"].missing_inputs else order_count,
        None if entries["spend"].missing_inputs else net_amount,
        anonymous_order_count,
        anonymous_amount,
    )


def compute_activity_by_period(profiles: ProfileReader) -> pa.Table:
    """Return the activity per day or, for a longer log, per week or calendar month.

    Partial periods are omitted, because they would look like a drop in activity.

    Returns:
        One row per period, with `first_day`, its nominal length `days`, `events`, active users as `people`, and
        `revenue` if the log has amounts. Anonymous events count toward `events` and `revenue`.

    Raises:
        InsufficientDataError: If the log has no timestamps.
    """
    manifest = profiles.manifest
    if manifest.first_day is None or manifest.last_day is None:
        raise InsufficientDataError(Message("This needs a log with timestamps."))
    period_days, boundaries = _choose_periods(manifest.first_day, manifest.last_day)
    period_count = len(boundaries) - 1
    boundary_epoch_days = boundaries.astype(float)

    def sum_chunk_by_period(columns: EventColumns) -> NDArray[np.float64]:
        epoch_days = np.nan_to_num(columns.epoch_day, nan=-np.inf)
        period_indices = np.searchsorted(boundary_epoch_days, epoch_days, side="right").astype(float) - 1
        timelines = columns.timelines
        has_user = np.repeat(np.asarray(timelines.users.is_valid()), np.diff(timelines.offsets))
        is_activity = columns.get_filter_mask(ACTIVITY_EVENTS)
        is_first_in_period = has_user & (columns.compute_differences(ACTIVITY_EVENTS, period_indices) > 0)
        amounts = np.nan_to_num(columns.amount_micros) * columns.get_filter_mask(TRANSACTION_EVENTS)
        # Events outside all periods go to one extra bin, which is dropped.
        is_in_range = (period_indices >= 0) & (period_indices < period_count)
        bin_indices = np.where(is_in_range, period_indices, period_count).astype(np.intp)
        sums = [
            np.bincount(bin_indices, weights, minlength=period_count + 1)[:period_count]
            for weights in (is_activity, is_first_in_period, amounts)
        ]
        return np.array(sums, float)

    chunk_sums = list(profiles.timelines.map_chunks(sum_chunk_by_period))
    event_counts, user_counts, revenue_micros = np.sum(chunk_sums, axis=0)
    table_columns = {
        "first_day": boundaries[:-1],
        "days": [period_days] * period_count,
        "events": event_counts.astype(np.int64),
        "people": user_counts.astype(np.int64),
    }
    if revenue_micros.any():
        table_columns["revenue"] = revenue_micros / MICROS_PER_CURRENCY_UNIT
    return pa.table(table_columns)


def aggregate_users_by_labels(profiles: ProfileReader, group_labels: list[str], mean_labels: list[str]) -> pa.Table:
    """Group users by the values of `group_labels`, omitting those for whom one of them is unknown.

    Returns:
        One row per group in ascending order, with the number of users as `people`, and a column `LABEL_mean` for each
        of `mean_labels`.
    """
    users = profiles.user_table.select(list(dict.fromkeys([*group_labels, *mean_labels])))
    if profiles.erased_mask.true_count:
        users = users.filter(profiles.visible_mask)
    aggregations = [([], "count_all"), *((name, "mean") for name in mean_labels)]
    groups = users.group_by(group_labels, use_threads=False).aggregate(aggregations)
    groups = dictionary_decode_table(groups.rename_columns({"count_all": "people"}))
    for name in group_labels:
        groups = groups.filter(pc.is_valid(groups[name]))
    return groups.sort_by([(name, "ascending") for name in group_labels])


def _sum_anonymous_sales(as_of: datetime | None, columns: EventColumns) -> _AnonymousSales | None:
    """Return the sales of the anonymous row of a chunk, or None if it has no such row."""
    row_index = pc.index(columns.timelines.users.is_null(), True).as_py()
    if row_index < 0:
        return None
    aggregator = Aggregator(EventColumns(columns.timelines.slice_users(row_index, row_index + 1)), as_of)
    orders = aggregator.compute_grouped(GroupedAggregate("order", PURCHASE_EVENTS))
    (line_count,) = aggregator.compute_scalar(ScalarAggregate("count", PURCHASE_EVENTS))
    amounts_micros = aggregator.compute_scalar(ScalarAggregate("sum", TRANSACTION_EVENTS, "amount_micros"))
    return _AnonymousSales(
        orders.terms.take(orders.term_indices), int(line_count - orders.totals.sum()), float(np.nansum(amounts_micros))
    )


def _choose_periods(first_day: date, last_day: date) -> tuple[int, NDArray[np.datetime64]]:
    """Return the nominal days per period, and the boundaries of the periods. Weeks are aligned to the log's end."""
    start = np.datetime64(first_day)
    end = np.datetime64(last_day) + 1
    day_count = (last_day - first_day).days + 1
    for period_days in (1, DAYS_PER_WEEK):
        period_count = day_count // period_days
        if period_count <= _MAX_PERIODS:
            return period_days, end - np.arange(period_count + 1)[::-1] * period_days
    first_full_month = (start - 1).astype("datetime64[M]") + 1
    month_boundaries = np.arange(first_full_month, end.astype("datetime64[M]") + 1)
    return NOMINAL_DAYS_PER_MONTH, month_boundaries.astype("datetime64[D]")
