"""Recognizes two tables as orders and their lines, and finds the order of each line."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import IDENTITY_ROLES
from limner.errors import InvalidInputError
from limner.io.columns import BoolArray, combine_chunks, parse_ids
from limner.io.parsing.timestamps import TimestampParser
from limner.io.schema.column_names import EVENT_COLUMN_NAMES, normalize_name
from limner.io.schema.roles import find_candidate_columns, find_column
from limner.io.sources.concatenation import is_after_sales_name
from limner.io.sources.source import RowBatch, RowSource

IndexArray = NDArray[np.int64]

_ORDER_ID_PATTERN = r".*(order(id|no|number|sn)|订单(编号|号|id))"
_MIN_MATCHED_FRACTION = 0.5


@dataclass(frozen=True)
class LoadedTable:
    """The rows of all files with one header, in memory.

    Attributes:
        source: The files as one source.
        specified_columns: The `columns` option.
    """

    source: RowSource
    specified_columns: Mapping[str, str]

    @cached_property
    def batches(self) -> list[RowBatch]:
        """The batches, from the export with the earliest last time to that with the latest."""
        batches = list(self.source.iter_batches())
        end_times_us = dict.fromkeys((batch.export_index for batch in batches), 0)
        if len(end_times_us) > 1 and (time_columns := self.find_columns("time")):
            chunks = [combine_chunks(batch.table[time_columns[0]]) for batch in batches]
            parser = TimestampParser(self.source.name, "UTC", read_chunks=lambda: chunks)
            with suppress(InvalidInputError):  # The event parser reports an ambiguous format.
                for batch, chunk in zip(batches, chunks, strict=True):
                    end_time_us = pc.max(parser.parse_column(chunk).values).value or 0
                    end_times_us[batch.export_index] = max(end_times_us[batch.export_index], end_time_us)
        return sorted(batches, key=lambda batch: end_times_us[batch.export_index])

    @cached_property
    def table(self) -> pa.Table:
        """The rows of `batches`."""
        return pa.concat_tables(batch.table for batch in self.batches)

    @cached_property
    def export_indices(self) -> IndexArray:
        """The export of each row of `table`."""
        return np.repeat([batch.export_index for batch in self.batches], [len(batch.table) for batch in self.batches])

    def find_columns(self, *roles: str) -> list[str]:
        """Return the columns that the `columns` option, or else their names, give one of `roles`."""
        columns = []
        for role in roles:
            specified_name = self.specified_columns.get(role)
            specified_column = specified_name and find_column(self.source, specified_name)
            if specified_column:
                columns.append(specified_column)
            else:
                columns += find_candidate_columns(self.source.columns, EVENT_COLUMN_NAMES[role])
        return columns

    def find_order_id_columns(self) -> list[str]:
        """Return the columns that may hold order ids, such as a main and a sub-order id."""
        columns = [name for name in self.source.columns if re.fullmatch(_ORDER_ID_PATTERN, normalize_name(name))]
        return list(dict.fromkeys([*self.find_columns("order"), *columns]))

    def read_ids(self, column: str) -> pa.Array:
        """Return the values of `column` without padding or spreadsheet escapes."""
        return parse_ids(combine_chunks(self.table[column])).values


@dataclass(frozen=True)
class OrderTables:
    """An order table and its line table. Row indices refer to their `table`.

    Attributes:
        order_key: The order id column of `orders`.
        line_key: The order id column of `lines`.
        order_indices: For each line, the last row of its order, or -1.
    """

    orders: LoadedTable
    lines: LoadedTable
    order_key: str
    line_key: str
    order_indices: IndexArray

    def find_current_orders(self) -> BoolArray:
        """Return the order rows that no later row with the same id supersedes."""
        ids = self.orders.read_ids(self.order_key)
        last_indices = _find_last_indices(ids, ids)
        return np.asarray((last_indices == np.arange(len(ids))) | (last_indices < 0))

    def find_current_lines(self) -> BoolArray:
        """Return the lines whose order and item occur in no later export. Equal lines of one export are all kept."""
        item_column = self.lines.find_columns("item", "title")[0]
        item_ids = self.lines.read_ids(item_column).fill_null("")
        keys = pc.binary_join_element_wise(self.lines.read_ids(self.line_key), item_ids, "\x1f")
        last_indices = _find_last_indices(keys, keys)
        export_indices = self.lines.export_indices
        return np.asarray((export_indices[last_indices] == export_indices) | (last_indices < 0))


def match_order_tables(sources: Sequence[RowSource], specified_columns: Mapping[str, str]) -> OrderTables | None:
    """Return two sources as an order table and a line table, or None if neither is the other's line table."""
    first, second = (LoadedTable(source, specified_columns) for source in sources)
    assignments = sorted([(first, second), (second, first)], key=lambda pair: _rank_as_order_table(pair[0]))
    for orders, lines in reversed(assignments):
        if _may_be_line_table(lines, orders) and (tables := _match_keys(orders, lines)):
            return tables
    return None


def _rank_as_order_table(table: LoadedTable) -> tuple[bool, ...]:
    return bool(table.find_columns(*IDENTITY_ROLES)), not table.find_columns("item"), not table.find_columns("title")


def _may_be_line_table(lines: LoadedTable, orders: LoadedTable) -> bool:
    """Decide from the names alone. A table of refunds or shipments also has order ids, and often items."""
    names = (table.source.digest_prefix or table.source.name for table in (lines, orders))  # The sheet, or the files.
    if sum(map(is_after_sales_name, names)) == 1:
        return False
    has_order_fields = bool(orders.find_columns(*IDENTITY_ROLES, "time"))
    # Two complete logs, such as those of two shops, are not each other's lines.
    are_both_logs = all(table.find_columns("item") and table.find_columns(*IDENTITY_ROLES) for table in (lines, orders))
    return has_order_fields and not are_both_logs and bool(lines.find_columns("item", "title"))


def _match_keys(orders: LoadedTable, lines: LoadedTable) -> OrderTables | None:
    """Join on the pair of id columns that matches the most lines, if it matches enough and identifies one order."""
    order_keys = orders.find_order_id_columns() + find_candidate_columns(orders.source.columns, ("id",))
    candidates = []
    for order_key, line_key in product(order_keys, lines.find_order_id_columns()):
        order_ids = orders.read_ids(order_key)
        line_ids = lines.read_ids(line_key)
        order_indices = _find_last_indices(line_ids, order_ids)
        matched_count = len(np.unique(order_indices[order_indices >= 0]))
        order_count = pc.count_distinct(order_ids).as_py()
        if not orders.find_columns("item"):  # Otherwise the orders are a log, which a partial table would spoil.
            order_count = min(order_count, pc.count_distinct(line_ids).as_py())
        has_enough_matches = matched_count >= max(_MIN_MATCHED_FRACTION * order_count, 1)
        if has_enough_matches and _has_one_row_per_id(orders, order_ids):
            candidates.append(OrderTables(orders, lines, order_key, line_key, order_indices))
    return max(candidates, key=lambda tables: int((tables.order_indices >= 0).sum()), default=None)


def _has_one_row_per_id(orders: LoadedTable, ids: pa.Array) -> bool:
    """Return whether the rows that share an id within one export are equal."""
    keys = pc.binary_join_element_wise(pa.array(orders.export_indices).cast(pa.string()), ids, "\x1f")
    last_indices = _find_last_indices(keys, keys)
    repeated_indices = np.flatnonzero((last_indices >= 0) & (last_indices != np.arange(len(ids))))
    return bool(orders.table.take(repeated_indices).equals(orders.table.take(last_indices[repeated_indices])))


def _find_last_indices(values: pa.Array, keys: pa.Array) -> IndexArray:
    """Return the index of the last occurrence in `keys` of each value, or -1 if it is null or absent."""
    reversed_indices = pc.index_in(values, keys[::-1], skip_nulls=True).cast(pa.int64())
    return np.asarray(len(keys) - 1 - np.asarray(reversed_indices.fill_null(len(keys))))
