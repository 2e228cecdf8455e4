"""Statistics of items and topics: popularity, recent trend and sales."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.threads import map_in_threads
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.timelines.aggregates import (
    ACTIVITY_EVENTS,
    ALL_EVENTS,
    PURCHASE_EVENTS,
    TRANSACTION_EVENTS,
    GroupedAggregate,
)
from limner.data.timelines.aggregator import Aggregator, GroupedChunk
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import EVENTS_PER_CHUNK, PartitionedTimelines
from limner.labels.base import Float64Array, LogMetadata
from limner.labels.binning import (
    MID_RANK,
    TERCILE_EDGES,
    assign_bins,
    compute_percentile_ranks,
    keep_where,
    to_categorical,
)
from limner.labels.facts.consumption import PRICE_TIERS
from limner.labels.requirements import MONEY, PURCHASES

_MIN_USERS_FOR_TREND = 10
_MIN_PREVIOUS_USERS_FOR_RATIO = 5
_MIN_BUYERS_FOR_REPEAT_RATE = 5
_MIN_PRICED_ITEMS_PER_CATEGORY = 6
_STATISTIC_DECIMALS = 4
_TREND_DECIMALS = 3


class _TermSums(NamedTuple):
    """Additive statistics by name, each with one value per term."""

    terms: pa.Array
    sums: dict[str, Float64Array]


def compute_popularity(
    timelines: PartitionedTimelines, metadata: LogMetadata, role: str, recent_window_days: int | None
) -> pa.Table:
    """Return one row of statistics for each term of a column, in ascending order of the terms.

    Args:
        timelines: The events.
        metadata: Determines which statistics the log supports.
        role: The column: "item" or a topic role. Only items get sales statistics.
        recent_window_days: The window of the trend statistics, or None for a log without timestamps.
    """
    has_sales = role == "item" and PURCHASES.is_met(metadata)
    terms, sums = _sum_partitions(timelines, partial(_sum_chunk, role, metadata.as_of, recent_window_days, has_sales))
    user_counts = sums["users"]
    popularity_counts = user_counts if user_counts.any() else sums["events"]  # A log may have only anonymous events.
    columns = {
        role: terms,
        "events": sums["events"].astype(np.int64),
        "people": user_counts.astype(np.int64),
        "popularity": compute_percentile_ranks(popularity_counts).round(_STATISTIC_DECIMALS),
    }
    if recent_window_days:
        columns |= _compute_trend_columns(sums["recent_users"], sums["previous_users"])
    if has_sales:
        buyer_counts = sums["buyers"]
        has_repeat_rate = (buyer_counts >= _MIN_BUYERS_FOR_REPEAT_RATE) & bool(recent_window_days)
        repeat_rates = sums["repeat_buyers"] / np.maximum(buyer_counts, 1)
        columns["buyers"] = buyer_counts.astype(np.int64)
        columns["repeat_rate"] = keep_where(has_repeat_rate, repeat_rates).round(_STATISTIC_DECIMALS)
    if has_sales and MONEY.is_met(metadata):
        unit_counts = keep_where(sums["priced_units"] > 0, sums["priced_units"])
        mean_prices = sums["list_value_micros"] / MICROS_PER_CURRENCY_UNIT / unit_counts
        columns["revenue"] = sums["revenue_micros"] / MICROS_PER_CURRENCY_UNIT
        columns["price"] = mean_prices.round(_STATISTIC_DECIMALS)
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})


def compute_price_tiers(prices: pa.ChunkedArray, categories: pa.ChunkedArray) -> pa.Array:
    """Return each item's price tercile: within its category if that has enough priced items, otherwise overall."""
    price_values = np.asarray(prices)
    category_codes = np.asarray(pc.dictionary_encode(categories, null_encoding="encode").combine_chunks().indices)
    ranks = compute_percentile_ranks(price_values, tie_weight=MID_RANK)
    order = np.argsort(category_codes, kind="stable")
    category_starts = np.flatnonzero(np.diff(category_codes[order])) + 1
    for item_indices in np.split(order, category_starts):
        category_prices = price_values[item_indices]
        if np.isfinite(category_prices).sum() >= _MIN_PRICED_ITEMS_PER_CATEGORY:
            ranks[item_indices] = compute_percentile_ranks(category_prices, tie_weight=MID_RANK)
    return to_categorical(assign_bins(ranks, TERCILE_EDGES), PRICE_TIERS).dictionary_decode()


def _compute_trend_columns(recent_counts: Float64Array, previous_counts: Float64Array) -> dict[str, np.ndarray]:
    # Scaling by the overall change keeps a busy season from appearing as a trend of every item.
    expected_counts = previous_counts * recent_counts.sum() / max(previous_counts.sum(), 1)
    has_trend = (recent_counts + previous_counts >= _MIN_USERS_FOR_TREND) & previous_counts.any()
    ratios = (recent_counts + 1) / (expected_counts + 1)
    z_scores = (recent_counts - expected_counts) / np.sqrt(recent_counts + expected_counts + 1)
    return {
        "recent_people": recent_counts.astype(np.int64),
        "trend": keep_where(has_trend & (previous_counts >= _MIN_PREVIOUS_USERS_FOR_RATIO), ratios).round(
            _TREND_DECIMALS
        ),
        "rise": keep_where(has_trend, z_scores).round(_TREND_DECIMALS),
    }


def _sum_partitions(timelines: PartitionedTimelines, sum_chunk: Callable[[EventColumns], _TermSums]) -> _TermSums:
    """Merge the sums of all partitions, holding those of one partition at a time. The terms are returned ascending."""

    def sum_partition(partition: Timelines) -> _TermSums:
        chunks = partition.iter_chunks(2 * EVENTS_PER_CHUNK)
        chunk_results = iter(map_in_threads(lambda chunk: sum_chunk(EventColumns(chunk)), chunks))
        terms, sums = next(chunk_results)  # The chunks of a partition have the same terms.
        for chunk_result in chunk_results:
            sums = {name: values + chunk_result.sums[name] for name, values in sums.items()}
        return _TermSums(terms, sums)

    all_terms = pa.array([], pa.string())
    totals: dict[str, Float64Array] = {}
    for terms, sums in timelines.map_partitions(sum_partition):
        term_indices = np.array(pc.index_in(terms, all_terms).fill_null(-1))
        new_term_indices = np.flatnonzero(term_indices < 0)
        term_indices[new_term_indices] = len(all_terms) + np.arange(len(new_term_indices))
        all_terms = pa.concat_arrays([all_terms, terms.take(new_term_indices)])
        for name, values in sums.items():
            totals[name] = np.append(totals.get(name, []), np.zeros(len(new_term_indices)))
            totals[name][term_indices] += values
    order = np.asarray(pc.sort_indices(all_terms))
    return _TermSums(all_terms.take(order), {name: values[order] for name, values in totals.items()})


def _sum_chunk(
    role: str, as_of: datetime | None, recent_window_days: int | None, has_sales: bool, columns: EventColumns
) -> _TermSums:
    """Compute the sums of one chunk of users. Anonymous events count toward events and revenue, but not as users."""
    _, dictionary = columns.get_text_column(role)
    terms, _ = dictionary.split_terms()
    is_identified = np.asarray(columns.timelines.users.is_valid())
    aggregator = Aggregator(columns, as_of)

    def sum_by_term(aggregate: GroupedAggregate) -> Float64Array:
        pairs = aggregator.compute_grouped(aggregate)
        return np.bincount(pairs.term_indices, pairs.totals, len(terms)).astype(float)

    def count_users(pairs: GroupedChunk, pair_mask: NDArray[np.bool_] | bool = True) -> Float64Array:
        is_counted = np.repeat(is_identified, np.diff(pairs.offsets)) & pair_mask
        return np.bincount(pairs.term_indices, is_counted, len(terms)).astype(float)

    sums = {
        "events": sum_by_term(GroupedAggregate(role, ALL_EVENTS)),
        "users": count_users(aggregator.compute_grouped(GroupedAggregate(role, ACTIVITY_EVENTS))),
    }
    if recent_window_days and as_of:
        window_activity = GroupedAggregate(role, ACTIVITY_EVENTS.with_window(recent_window_days))
        previous_aggregator = Aggregator(columns, as_of - timedelta(days=recent_window_days))
        sums["recent_users"] = count_users(aggregator.compute_grouped(window_activity))
        sums["previous_users"] = count_users(previous_aggregator.compute_grouped(window_activity))
    if has_sales:
        line_counts = aggregator.compute_grouped(GroupedAggregate(role, PURCHASE_EVENTS))
        day_sums = aggregator.compute_grouped(GroupedAggregate(role, PURCHASE_EVENTS, "filled_epoch_day"))
        last_days = aggregator.compute_grouped(
            GroupedAggregate(role, PURCHASE_EVENTS, "filled_epoch_day", keep_latest=True)
        )
        # All purchases of an item were on one day exactly if sum(day) = last day * line count.
        is_repeat = day_sums.totals != last_days.totals * line_counts.totals
        sums["buyers"] = count_users(line_counts)
        sums["repeat_buyers"] = count_users(line_counts, is_repeat)
        sums["revenue_micros"] = sum_by_term(GroupedAggregate(role, TRANSACTION_EVENTS, "amount_micros"))
        sums["priced_units"] = sum_by_term(GroupedAggregate(role, PURCHASE_EVENTS, "priced_quantity"))
        sums["list_value_micros"] = sum_by_term(GroupedAggregate(role, PURCHASE_EVENTS, "priced_list_value_micros"))
    return _TermSums(terms, sums)
