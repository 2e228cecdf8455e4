"""Joins an order table and its line table into one source with one row per line."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text, join_sentences
from limner.io.columns import BoolArray, combine_chunks, flatten_to_text, normalize_text, to_bool_array
from limner.io.schema.column_names import normalize_name
from limner.io.sources.order_tables import OrderTables
from limner.io.sources.source import RENAMED_LINE_PREFIX, RowBatch, RowSource, make_unique_column_names

_LINE_ROLES = ("item", "title", "quantity", "price", "category", "brand")


@dataclass(frozen=True)
class _JoinedColumn:
    """A column of the result, and the column of either table or of both that it is read from."""

    name: str
    order_column: str | None = None
    line_column: str | None = None


def join_order_tables(name: str, tables: OrderTables) -> RowSource:
    """Return the full outer join of orders and lines, in which overlapping exports contribute each row once.

    The result is one export with one digest, because a change to any file can change any row.
    """
    order_source = tables.orders.source
    line_source = tables.lines.source
    is_current_line = tables.find_current_lines()
    is_current_order = tables.find_current_orders()
    lacks_lines = is_current_order.copy()
    lacks_lines[tables.order_indices[tables.order_indices >= 0]] = False
    columns = _plan_columns(tables, is_current_line)
    names = make_unique_column_names(name, [column.name for column in columns])
    order_table = tables.orders.table.combine_chunks()

    def build_batch(batch: RowBatch, is_selected: BoolArray, orders: pa.Table, lines: pa.Table) -> RowBatch:
        table = pa.table([_read_column(column, orders, lines) for column in columns], names)
        return RowBatch(table, batch.line_numbers[is_selected], batch.malformed_lines, file_name=batch.file_name)

    def read_batches() -> Iterator[RowBatch]:
        for batch, row_range in _iter_row_ranges(tables.lines.batches, line_source.name):
            is_selected = is_current_line[row_range]
            indices = tables.order_indices[row_range][is_selected]
            if len(indices) or batch.malformed_lines:
                orders = order_table.take(pa.array(indices, mask=indices < 0))
                yield build_batch(batch, is_selected, orders, batch.table.filter(is_selected))
        for batch, row_range in _iter_row_ranges(tables.orders.batches, order_source.name):
            is_selected = lacks_lines[row_range]
            if is_selected.any() or batch.malformed_lines:
                null_lines = tables.lines.batches[0].table.take(pa.nulls(int(is_selected.sum()), pa.int64()))
                yield build_batch(batch, is_selected, batch.table.filter(is_selected), null_lines)

    def compute_digest() -> str:
        digests = sorted([*order_source.compute_digests(), *line_source.compute_digests()])
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    note = _describe_join(tables, lacks_lines, is_current_order, is_current_line)
    return RowSource(
        name,
        Message("orders: {orders}; order lines: {lines}", orders=order_source.layout, lines=line_source.layout),
        read_batches,
        separator=order_source.separator or line_source.separator,
        batch_count=len(tables.lines.batches) + (len(tables.orders.batches) if lacks_lines.any() else 0),
        file_digesters=[compute_digest],
        has_typed_numbers=order_source.has_typed_numbers and line_source.has_typed_numbers,
        notes=list(dict.fromkeys([*order_source.notes, *line_source.notes, note])),
        casts_context_to_text=True,
        order_level_columns=frozenset(name for name, column in zip(names, columns, strict=True) if column.order_column),
    )


def _iter_row_ranges(batches: list[RowBatch], source_name: str) -> Iterator[tuple[RowBatch, slice]]:
    """Yield each batch, with its file's name, and its rows in the concatenation of all."""
    start = 0
    for batch in batches:
        yield replace(batch, file_name=batch.file_name or source_name), slice(start, start + len(batch.table))
        start += len(batch.table)


def _plan_columns(tables: OrderTables, is_current_line: BoolArray) -> list[_JoinedColumn]:
    """Merge the order id and equal columns of one name, and prefix the names that would otherwise be misread.

    An order's summary of its items, such as all titles or the total quantity, gets the prefix "order". In any other
    conflict the order's column keeps the name, and the line's gets the prefix "line".
    """
    orders = tables.orders
    lines = tables.lines
    columns = [_JoinedColumn(tables.order_key, tables.order_key, tables.line_key)]
    if tables.order_key not in orders.find_columns("order") and tables.line_key not in orders.source.columns:
        # Profiles know the order id by a name such as "id", and inference knows it by the line table's name.
        columns.append(replace(columns[0], name=tables.line_key))
    line_names = {column: column for column in lines.source.columns if column != tables.line_key}
    line_columns_by_key = {normalize_name(column): column for column in line_names}
    summary_columns = orders.find_columns(*_LINE_ROLES)
    for column in orders.source.columns:
        line_column = line_columns_by_key.pop(normalize_name(column), None)
        if column == tables.order_key:
            if line_column:
                line_names[line_column] = RENAMED_LINE_PREFIX + line_column
        elif column in summary_columns:
            columns.append(_JoinedColumn(f"order {column}", column))
        elif line_column and _are_equal_columns(tables, column, line_column, is_current_line):
            columns.append(_JoinedColumn(column, column, line_column))
            del line_names[line_column]
        else:
            columns.append(_JoinedColumn(column, column))
            if line_column:
                line_names[line_column] = RENAMED_LINE_PREFIX + line_column
    for column in lines.find_order_id_columns():
        if column in line_names:
            line_names[column] = RENAMED_LINE_PREFIX + column
    return columns + [_JoinedColumn(name, line_column=column) for column, name in line_names.items()]


def _are_equal_columns(tables: OrderTables, order_column: str, line_column: str, is_current_line: BoolArray) -> bool:
    """Return whether no line has a value other than that of its order."""
    is_matched = is_current_line & (tables.order_indices >= 0)
    order_values = normalize_text(flatten_to_text(combine_chunks(tables.orders.table[order_column])))
    line_values = normalize_text(flatten_to_text(combine_chunks(tables.lines.table[line_column].filter(is_matched))))
    expected_values = order_values.take(tables.order_indices[is_matched]).fill_null("")
    return not to_bool_array(pc.not_equal(expected_values, line_values)).any()


def _read_column(column: _JoinedColumn, orders: pa.Table, lines: pa.Table) -> pa.Array:
    if column.order_column is None:
        return lines[column.line_column]
    if column.line_column is None:
        return orders[column.order_column]
    values = (orders[column.order_column], lines[column.line_column])
    return pc.coalesce(*(flatten_to_text(combine_chunks(side)) for side in values))


def _describe_join(
    tables: OrderTables, lacks_lines: BoolArray, is_current_order: BoolArray, is_current_line: BoolArray
) -> Text:
    summary = Message(
        'The orders in {orders} were joined with their lines in {lines}, on the column "{column}".',
        orders=tables.orders.source.name,
        lines=tables.lines.source.name,
        column=tables.line_key,
    )
    counts = (
        (Message("Orders without lines: {count:,}."), lacks_lines.sum()),
        (Message("Lines without an order: {count:,}."), (is_current_line & (tables.order_indices < 0)).sum()),
        (
            Message("Repeated rows that a later export supersedes: {count:,}."),
            np.sum(~is_current_order) + np.sum(~is_current_line),
        ),
    )
    return join_sentences(summary, *(message.with_arguments(count=int(count)) for message, count in counts if count))
