"""The first lines of a log, grouped by order, as evidence of what its columns mean."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.io.columns import BoolArray, combine_chunks, find_present_values, normalize_text
from limner.io.parsing.numbers import Float64Array, parse_numbers, sum_columns
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.order_keys import OrderCodes, OrderKeyBuilder, encode_keys, subdivide_groups
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowSource

_SAMPLE_LINES = 20_000
_MIN_CONSTANT_ORDER_FRACTION = 0.95


class OrderSample:
    """The first lines of a log. Orders are grouped on first use, so a log that raises no question pays nothing.

    Args:
        source: The log.
        roles: Its roles, of which only those that identify orders, items and times are used.
        decimal_mark: The `decimal` option. A few misread numbers would not change any conclusion.

    Attributes:
        source: The log.
        table: The raw lines.
    """

    def __init__(self, source: RowSource, roles: RoleMapping, decimal_mark: str | None) -> None:
        batch = next(source.iter_batches())
        self.source = source
        self.table = batch.table[:_SAMPLE_LINES]
        self._batch = replace(batch, table=self.table, line_numbers=batch.line_numbers[:_SAMPLE_LINES])
        self._roles = roles
        self._decimal_mark = decimal_mark or "."

    @cached_property
    def order_codes(self) -> OrderCodes:
        """The index of each line's order. A line without an order id is an order of its own."""
        return encode_keys(OrderKeyBuilder(self.source, self._roles).compute_keys(self._batch))

    @cached_property
    def has_several_lines(self) -> BoolArray:
        """For each order, whether it has several lines.

        Rows that repeat one item count only if no order has several items, as when its lines differ by size.
        """
        if "item" not in self._roles:
            return self.has_several_rows
        has_several_items = self.count_distinct_values(self._roles["item"][0]) > 1
        may_have_retries = "event_id" in self._roles or "order" not in self._roles
        return has_several_items if has_several_items.any() or may_have_retries else self.has_several_rows

    @cached_property
    def has_several_rows(self) -> BoolArray:
        """For each order, whether it has several rows that agree in time, unlike the successive states of an order."""
        has_several_rows = np.bincount(self.order_codes) > 1
        if "time" not in self._roles:
            return has_several_rows
        return has_several_rows & (self.count_distinct_values(self._roles["time"][0]) <= 1)

    def has_blank_values(self, column: str) -> bool:
        """Return whether some line has no value in `column`."""
        return not find_present_values(self.table[column]).all()

    def count_present_values(self, column: str) -> NDArray[np.intp]:
        """Return, for each order, the number of lines that have a value in `column`."""
        return np.bincount(self.order_codes, find_present_values(self.table[column])).astype(np.intp)

    def count_distinct_values(self, column: str) -> NDArray[np.intp]:
        """Return, for each order, the number of distinct values in `column`."""
        values = normalize_text(combine_chunks(self.table[column]))
        _, line_indices = np.unique(subdivide_groups(self.order_codes, values), return_index=True)
        is_present = np.asarray(pc.is_valid(values))[line_indices]
        return np.bincount(self.order_codes[line_indices], is_present).astype(np.intp)

    def parse_numbers(self, columns: Iterable[str], default: float = np.nan) -> Float64Array:
        """Return the sum of `columns` for each line. It is `default` where no column has a number."""
        parsed_columns = []
        for column in columns:
            parsed = parse_numbers(combine_chunks(self.table[column]), lambda _example: self._decimal_mark)
            parsed_columns.append(replace(parsed, values=pc.multiply(parsed.values, parse_money_header(column).scale)))
        if not parsed_columns:
            return np.full(len(self.table), default)
        sums: Float64Array = np.asarray(sum_columns(parsed_columns).values)
        return np.nan_to_num(sums, nan=default)

    def compute_list_amounts(self, roles: RoleMapping) -> Float64Array:
        """Return quantity × price for each line, or NaN if it has no price."""
        prices = self.parse_numbers(roles.get("price") or roles.get("list_price", []))
        return self.parse_numbers(roles.get("quantity", []), default=1) * prices

    def compute_ranges(self, values: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the minimum and the maximum of `values` in each order with several lines, two of which have one."""
        lines = pa.table({"order": self.order_codes, "value": pa.array(values, from_pandas=True)})
        lines = lines.filter(self.has_several_lines[self.order_codes])
        orders = lines.group_by("order", use_threads=False).aggregate(
            [("value", "count"), ("value", "min"), ("value", "max")]
        )
        orders = orders.filter(pc.field("value_count") > 1)
        return np.asarray(orders["value_min"]), np.asarray(orders["value_max"])

    def is_constant_within_orders(self, values: Float64Array) -> bool:
        """Return whether there are orders with several lines, and `values` is the same within nearly all of them."""
        minimums, maximums = self.compute_ranges(values)
        return bool(len(minimums) and np.mean(minimums == maximums) > _MIN_CONSTANT_ORDER_FRACTION)

    def sum_by_order(self, values: Float64Array, is_order_level: bool) -> Float64Array:
        """Return the total of each order, or NaN if it has no value. An order-level value counts once."""
        value_counts = np.bincount(self.order_codes, ~np.isnan(values))
        sums = np.bincount(self.order_codes, np.nan_to_num(values))
        return np.where(value_counts > 0, sums / (value_counts.clip(min=1) if is_order_level else 1), np.nan)
