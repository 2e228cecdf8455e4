"""Gives each order line the order-level fields of its order, and a portion of the order-level amounts."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import BoolArray, combine_chunks, find_present_values, flatten_to_text, normalize_text
from limner.io.parsing.numbers import ROUNDING_DECIMALS, Float64Array
from limner.io.parsing.rejects import remove_blank_rows
from limner.io.schema.order_keys import OrderCodes, OrderKeyBuilder, compute_positions, encode_keys, subdivide_groups
from limner.io.schema.order_layout import OrderLayout
from limner.io.sources.source import RowBatch, RowSource

WeightFunction = Callable[[pa.Table], Float64Array]
"""Returns the value of each raw line, in proportion to which order-level amounts are allocated."""

_BatchKey = tuple[int, int, int]

_CENT_DECIMALS = 2
_ZERO_WEIGHT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _IndexedOrders:
    """The orders of consecutive batches.

    Attributes:
        line_ranges: The range of each batch's lines in `order_codes` and `intervals`.
        order_codes: The order of each line.
        order_fields: For each filled column, the value of each order.
        intervals: The start and the end of each line's portion of its order, within [0, 1], with shape (2, line count).
    """

    line_ranges: dict[_BatchKey, slice]
    order_codes: OrderCodes
    order_fields: dict[str, pa.Array]
    intervals: Float64Array


class OrderIndex:
    """The orders of a source.

    The lines of an order may be anywhere in a flat source, so the constructor reads all of it. Nested lines are in the
    batch of their record, so they are indexed batch by batch. All methods take batches without blank rows.
    """

    def __init__(self, source: RowSource, layout: OrderLayout, compute_weights: WeightFunction) -> None:
        self._layout = layout
        self._key_builder = OrderKeyBuilder(source, layout.roles)
        self._compute_weights = compute_weights
        self._has_nested_lines = source.has_nested_lines
        self._orders: _IndexedOrders | None = None
        if not source.has_nested_lines:
            self._orders = self._index_orders(map(remove_blank_rows, source.iter_batches()))

    def fill_order_fields(self, batch: RowBatch) -> RowBatch:
        """Return `batch` with each blank order-level field taken from another line of the same order."""
        if self._orders is None:
            return batch
        order_codes = self._orders.order_codes[self._orders.line_ranges[_get_batch_key(batch)]]
        table = batch.table
        for column, order_values in self._orders.order_fields.items():
            filled_values = _fill_blanks(_get_plain_values(table[column]), order_values.take(order_codes))
            table = table.set_column(table.column_names.index(column), column, filled_values)
        return replace(batch, table=table)

    def create_allocator(self, batch: RowBatch) -> Callable[[Float64Array], Float64Array]:
        """Return a function from an amount that is repeated on all lines of each order to each line's portion of it.

        The cumulative amounts are rounded to cents, rather than the portions, so that the portions sum to the total.
        """
        orders = self._orders or self._index_orders([batch])
        intervals = orders.intervals[:, orders.line_ranges[_get_batch_key(batch)]]

        def allocate_to_lines(totals: Float64Array) -> Float64Array:
            start_amounts, end_amounts = np.where(intervals == 1, totals, (intervals * totals).round(_CENT_DECIMALS))
            return np.asarray((end_amounts - start_amounts).round(ROUNDING_DECIMALS))

        return allocate_to_lines

    def _index_orders(self, batches: Iterable[RowBatch]) -> _IndexedOrders:
        layout = self._layout
        line_ranges: dict[_BatchKey, slice] = {}
        key_chunks: list[pa.Array] = []
        weight_chunks = []
        collectors = {column: _FieldCollector() for column in layout.filled_columns}
        text_chunks: dict[str, list[pa.Array]] = {role: [] for role in self._list_distinguishing_roles()}
        line_count = 0
        previous_key = None
        for batch in batches:
            table = batch.table
            line_ranges[_get_batch_key(batch)] = slice(line_count, line_count + len(table))
            line_count += len(table)
            key_chunks.append(self._key_builder.compute_keys(batch, previous_key))
            previous_key = key_chunks[-1][-1].as_py() if len(table) else previous_key
            weight_chunks.append(self._compute_weights(table))
            for column, collector in collectors.items():
                collector.add_values(_get_plain_values(table[column]))
            for role, chunks in text_chunks.items():
                chunks.append(normalize_text(combine_chunks(table[layout.roles[role][0]])))

        order_codes = encode_keys(_concatenate_text(key_chunks))
        text_by_role = {role: _concatenate_text(chunks) for role, chunks in text_chunks.items()}
        if "order_total" in text_by_role and layout.roles["order_total"][0] in collectors:
            totals = _FieldCollector()
            totals.add_values(text_by_role["order_total"])
            text_by_role["order_total"] = _fill_blanks(
                text_by_role["order_total"], totals.get_order_values(order_codes).take(order_codes)
            )
        group_codes = _compute_group_codes(order_codes, text_by_role)
        return _IndexedOrders(
            line_ranges=line_ranges,
            order_codes=order_codes,
            order_fields={column: collector.get_order_values(order_codes) for column, collector in collectors.items()},
            intervals=_compute_intervals(group_codes, np.nan_to_num(np.concatenate(weight_chunks))),
        )

    def _list_distinguishing_roles(self) -> list[str]:
        """Return the roles that `_compute_group_codes` needs."""
        roles = self._layout.roles
        if self._has_nested_lines:
            return []
        names = ("order_total", "event_id", "item") if "event_id" in roles else ("order_total",)
        return [role for role in names if role in roles]


class _FieldCollector:
    """Collects the non-blank values of one column."""

    def __init__(self) -> None:
        self._value_chunks: list[pa.Array] = []
        self._presence_chunks: list[BoolArray] = []

    def add_values(self, values: pa.Array) -> None:
        is_present = find_present_values(values)
        self._presence_chunks.append(is_present)
        self._value_chunks.append(values.filter(is_present))

    def get_order_values(self, order_codes: OrderCodes) -> pa.Array:
        """Return the first value of each order, or null."""
        codes, first_indices = np.unique(order_codes[np.concatenate(self._presence_chunks)], return_index=True)
        value_indices = np.full(order_codes.max(initial=-1) + 1, -1)
        value_indices[codes] = first_indices
        return pa.concat_arrays(self._value_chunks).take(pa.array(value_indices, mask=value_indices < 0))


def _get_batch_key(batch: RowBatch) -> _BatchKey:
    """Identify a batch across reads and processes."""
    return batch.file_index, len(batch.table), zlib.crc32(np.ascontiguousarray(batch.line_numbers).data)


def _get_plain_values(column: pa.ChunkedArray) -> pa.Array:
    """Return the values in a type that supports `if_else`."""
    values = combine_chunks(column)
    return values if pa.types.is_primitive(values.type) else flatten_to_text(values)


def _fill_blanks(values: pa.Array, replacements: pa.Array) -> pa.Array:
    return pc.if_else(find_present_values(values), values, replacements)


def _concatenate_text(chunks: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays([chunk.cast(pa.large_string()) for chunk in chunks])  # The text may exceed 2 GB.


def _compute_group_codes(order_codes: OrderCodes, text_by_role: dict[str, pa.Array]) -> OrderCodes:
    """Return the groups of lines that share one order-level amount.

    Rows of one order with another total are a separate transaction, such as its refund. A retried event is a copy that
    deduplication removes, so it must not take a portion from the original.
    """
    group_codes = order_codes
    if "order_total" in text_by_role:
        group_codes = subdivide_groups(group_codes, text_by_role["order_total"])
    if "event_id" in text_by_role:
        event_codes = encode_keys(text_by_role["event_id"])
        if "item" in text_by_role:
            event_codes = subdivide_groups(event_codes, text_by_role["item"])
        group_codes = subdivide_groups(group_codes, pa.array(compute_positions(event_codes)))
    return group_codes


def _compute_intervals(group_codes: OrderCodes, weights: Float64Array) -> Float64Array:
    """Return `_IndexedOrders.intervals`. A group whose weights sum to zero is split equally."""
    has_zero_weight = np.abs(np.bincount(group_codes, weights))[group_codes] < _ZERO_WEIGHT_TOLERANCE
    weights = np.where(has_zero_weight, 1, weights)
    sort_order = np.argsort(group_codes, kind="stable")
    fractions = (weights / np.bincount(group_codes, weights)[group_codes])[sort_order]
    sorted_codes = group_codes[sort_order]
    is_first_line = np.diff(sorted_codes, prepend=-1) > 0
    is_last_line = np.roll(is_first_line, -1)
    ends = np.where(is_last_line, 1, fractions.cumsum() - sorted_codes)  # Each earlier group added 1 to the sum.
    starts = np.where(is_first_line, 0, np.roll(ends, 1))
    intervals = np.empty((2, len(sort_order)))
    intervals[:, sort_order] = (starts, ends)
    return intervals
