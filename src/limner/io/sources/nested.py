"""Turns nested values into columns, and an array of order lines into one row per line.

The values may be JSON text in any source, or Arrow structs, maps and lists.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.common.i18n import Message, Option, join_list
from limner.io.columns import cast_to_text, combine_chunks
from limner.io.schema.column_names import EVENT_COLUMN_NAMES, normalize_name
from limner.io.sources.json_values import (
    ArrayElements,
    KeyPath,
    flatten_cells,
    has_object_arrays,
    list_keys,
    split_arrays,
)
from limner.io.sources.repetition import repeat_rows
from limner.io.sources.source import AmbiguousLinesError, RowBatch, RowSource, make_unique_column_names

_SLICE_ROWS = 50_000  # Bounds the JSON text and the intermediate columns that exist at one time.
_EMPTY_VALUES = pa.array(["", "[]", "{}"])
_WRAPPER_KEYS = ("edges", "nodes", "data")
_ITEM_ARRAY_NAMES = {"products", "items", "goods", "商品"}
_LINE_ARRAY_NAMES = {*_ITEM_ARRAY_NAMES, "lineitems", "lines", "orderlines", "orderitems", "商品明细", "明细"}


def _get_role_names(*roles: str) -> set[str]:
    return {name for role in roles for name in " ".join(EVENT_COLUMN_NAMES[role]).split()}


_ITEM_ID_KEYS = _get_role_names("item") | {"variantid"}
_TITLE_KEYS = _get_role_names("title")
_ITEM_KEYS = _ITEM_ID_KEYS | _TITLE_KEYS | _get_role_names("price", "quantity", "category", "brand") | {"name"}
"""Keys that describe an item, whether they are on a line, or on an event that has only one item."""


@dataclass
class _LineArray:
    """What a scan found in one array of lines.

    Attributes:
        has_values: For each path within a line, whether any line has a value there.
        record_paths: The paths that have a value in some record with lines.
    """

    has_values: dict[KeyPath, bool] = field(default_factory=dict)
    record_paths: set[KeyPath] = field(default_factory=set)


@dataclass(frozen=True)
class _OutputColumn:
    """The paths that fill one column. The value of a line takes precedence over that of its record."""

    record_paths: list[KeyPath]
    line_paths: list[KeyPath]


def expand_nested_data(
    source: RowSource, nested_columns: list[str], columns: Mapping[str, str], expands_lines: bool
) -> RowSource:
    """Return `source` with `nested_columns` expanded. It is read once in full, since a key may first appear anywhere.

    Args:
        source: The source.
        nested_columns: The columns that may have nested values.
        columns: The `columns` option, which selects among several arrays of lines.
        expands_lines: Whether an array of lines becomes rows.

    Raises:
        AmbiguousLinesError: If several arrays could be the lines.
    """
    has_values, line_arrays = _scan_source(source, nested_columns, expands_lines)
    array_path = _select_line_array(source.name, line_arrays, columns)
    record_paths = [path for path in _drop_empty_parents(has_values) if path != array_path]
    column_positions = {name: position for position, name in enumerate(source.columns)}
    record_paths.sort(key=lambda path: column_positions[path[0]])
    if array_path is None and all(len(path) == 1 for path in record_paths):
        return source
    lines = line_arrays[array_path] if array_path else _LineArray()
    line_prefix = _strip_wrapper_key(array_path or ())
    output_columns = _plan_columns(record_paths, lines, line_prefix)
    output_columns = dict(
        zip(make_unique_column_names(source.name, list(output_columns)), output_columns.values(), strict=True)
    )
    column_paths = {
        ".".join(path): name
        for name, column in output_columns.items()
        for path in (*column.record_paths, *((*line_prefix, *path) for path in column.line_paths))
    }
    expander = _BatchExpander(source.name, nested_columns, array_path, output_columns)
    record_columns = frozenset(name for name, column in output_columns.items() if not column.line_paths)
    return replace(
        source.map_batches(expander.expand_batch),
        has_typed_numbers=source.has_typed_numbers or source.separator in (None, ","),
        column_paths=column_paths,
        has_nested_lines=array_path is not None,
        order_level_columns=record_columns if array_path else frozenset(),
    )


def _scan_source(
    source: RowSource, nested_columns: list[str], finds_lines: bool
) -> tuple[dict[KeyPath, bool], dict[KeyPath, _LineArray]]:
    """Return whether each path has any value, and the arrays that could be order lines."""
    has_values: dict[KeyPath, bool] = {(name,): name not in nested_columns for name in source.columns}
    line_arrays: dict[KeyPath, _LineArray] = {}
    with sql.connect_duckdb() as connection:
        for batch in source.iter_batches():
            for table in _slice_table(batch.table):
                values = _flatten_table(connection, table, nested_columns)
                _record_paths(has_values, values)
                for path, cells in values.items():
                    if not (finds_lines and path[0] in nested_columns and has_object_arrays(cells)):
                        continue
                    elements = split_arrays(connection, cells)
                    if _describes_items(path, list_keys(connection, elements.values)):
                        lines = line_arrays.setdefault(path, _LineArray())
                        _record_paths(lines.has_values, flatten_cells(connection, elements.values, ()))
                        lines.record_paths |= _find_item_paths(values, elements)
    return has_values, line_arrays


def _slice_table(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(start, _SLICE_ROWS) for start in range(0, max(len(table), 1), _SLICE_ROWS))


def _flatten_table(connection: sql.Connection, table: pa.Table, nested_columns: list[str]) -> dict[KeyPath, pa.Array]:
    values: dict[KeyPath, pa.Array] = {}
    for name in table.column_names:
        cells = combine_chunks(table[name])
        if name not in nested_columns:
            values[name,] = cells
            continue
        if cells.type != pa.string():
            cells = sql.evaluate_expression(connection, cells, "to_json(cell)::VARCHAR")
        values |= flatten_cells(connection, cells, (name,))
    return values


def _has_value(cells: pa.Array) -> bool:
    empty_count = pc.is_in(cells, _EMPTY_VALUES).true_count if cells.type == pa.string() else 0
    return bool(cells.null_count + empty_count < len(cells))


def _record_paths(has_values: dict[KeyPath, bool], values: dict[KeyPath, pa.Array]) -> None:
    for path, cells in values.items():
        has_values[path] = has_values.get(path, False) or _has_value(cells)


def _find_item_paths(values: dict[KeyPath, pa.Array], elements: ArrayElements) -> set[KeyPath]:
    """Return the paths of item keys that have a value in a record with lines."""
    row_indices = np.unique(elements.row_indices)
    item_paths = [path for path in values if normalize_name(path[-1]) in _ITEM_KEYS]
    return {path for path in item_paths if _has_value(values[path].take(row_indices))}


def _drop_empty_parents(has_values: dict[KeyPath, bool]) -> list[KeyPath]:
    """Return the paths, without those whose values were all flattened."""
    parent_paths = {path[:-1] for path in has_values}
    return [path for path, has_value in has_values.items() if path and (has_value or path not in parent_paths)]


def _strip_wrapper_key(array_path: KeyPath) -> KeyPath:
    """Name `lineItems.edges` as `lineItems`, so that a line has the same paths in every form of an API response."""
    return array_path[:-1] if len(array_path) > 1 and array_path[-1] in _WRAPPER_KEYS else array_path


def _describes_items(array_path: KeyPath, element_keys: list[str]) -> bool:
    keys = set(map(normalize_name, element_keys))
    if normalize_name(_strip_wrapper_key(array_path)[-1]) in _LINE_ARRAY_NAMES:
        return bool(keys & {*_ITEM_KEYS, "id"})
    return bool(keys & _ITEM_ID_KEYS or (keys & _get_role_names("quantity") and keys & _get_role_names("price")))


def _select_line_array(
    source_name: str, line_arrays: dict[KeyPath, _LineArray], columns: Mapping[str, str]
) -> KeyPath | None:
    """Return the only array of lines, or the one that `columns` names a path in."""
    prefixes = {path: ".".join(_strip_wrapper_key(path)) + "." for path in line_arrays}
    named_paths = [path for path in line_arrays if any(name.startswith(prefixes[path]) for name in columns.values())]
    candidates = named_paths or list(line_arrays)
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    item_columns = []
    for path in candidates:
        line_paths = _drop_empty_parents(line_arrays[path].has_values)
        item_path = max(line_paths, key=lambda line_path: normalize_name(line_path[-1]) in _ITEM_ID_KEYS)
        item_columns.append(prefixes[path] + ".".join(item_path))
    options = [Option("columns", {"item": column}) for column in item_columns]
    raise AmbiguousLinesError(
        Message(
            "{source}: the order lines are ambiguous; they could be the array {arrays}.",
            source=source_name,
            arrays=join_list([prefixes[path].removesuffix(".") for path in candidates], "or", quoted=True),
        ),
        hint=Message("Specify it with {option}", option=join_list(options, "or")),
        parameter="columns",
        value=item_columns,
    )


def _plan_columns(record_paths: list[KeyPath], lines: _LineArray, line_prefix: KeyPath) -> dict[str, _OutputColumn]:
    """Name each column by its last key, or by its dotted path if that key is ambiguous or just "id".

    An item key of a line shares a column with the same key next to the array, which events with one item use. If a
    record has both, they differ in meaning, and the short name goes to the line. The `id` of a record with lines is
    its order id, unless it has another.
    """
    line_paths = _drop_empty_parents(lines.has_values)
    item_names = _name_item_columns(line_paths, line_prefix)
    sibling_names = {(*line_prefix[:-1], *path): name for path, name in item_names.items()}
    other_paths = [path for path in record_paths if path not in sibling_names]
    other_paths += [(*line_prefix, *path) for path in line_paths if path not in item_names]
    key_counts = Counter(path[-1].casefold() for path in other_paths)
    key_counts.update(name.casefold() for name in item_names.values())
    item_column_names = {name.casefold() for name in item_names.values()}

    def get_name(path: KeyPath) -> str:
        if key_counts[path[-1].casefold()] == 1 and path[-1] != "id":
            return path[-1]
        name = ".".join(path)
        return f"order.{name}" if name.casefold() in item_column_names else name

    columns_by_key: dict[str, tuple[str, _OutputColumn]] = {}

    def get_column(name: str) -> _OutputColumn:
        return columns_by_key.setdefault(name.casefold(), (name, _OutputColumn([], [])))[1]

    order_id_keys = _get_role_names("order")
    has_order_id = any(
        normalize_name(key) in order_id_keys for path in record_paths for key in (path[-1], "".join(path))
    )
    for path in record_paths:
        if path == ("id",) and line_paths:
            name = "id" if has_order_id else "order.id"
        elif path not in sibling_names:
            name = get_name(path)
        elif path in lines.record_paths or path[-1] == "id":
            name = ".".join(path if len(path) > 1 else ("order", *path))
        else:
            name = sibling_names[path]
        get_column(name).record_paths.append(path)
    for path in line_paths:
        get_column(item_names.get(path) or get_name((*line_prefix, *path))).line_paths.append(path)
    return dict(columns_by_key.values())


def _name_item_columns(line_paths: list[KeyPath], line_prefix: KeyPath) -> dict[KeyPath, str]:
    """Return the column name of each path that describes the item of a line."""
    keys = {path: normalize_name("".join(path)) for path in line_paths}
    names = {path: ".".join(path) for path, key in keys.items() if key in _ITEM_KEYS}
    if ("name",) in names and not _TITLE_KEYS.intersection(keys.values()):
        names["name",] = "item_name"
    is_item_array = bool(line_prefix) and normalize_name(line_prefix[-1]) in _ITEM_ARRAY_NAMES
    if ("id",) in keys and is_item_array and not _ITEM_ID_KEYS.intersection(keys.values()):
        names["id",] = "item_id"
    return names


@dataclass(frozen=True)
class _BatchExpander:
    source_name: str
    nested_columns: list[str]
    array_path: KeyPath | None
    columns: dict[str, _OutputColumn]

    def expand_batch(self, batch: RowBatch) -> RowBatch:
        with sql.connect_duckdb() as connection:
            slices = [self._expand_table(connection, table) for table in _slice_table(batch.table)]
        line_numbers = np.repeat(batch.line_numbers, np.concatenate([row_counts for _, row_counts in slices]))
        return replace(batch, table=pa.concat_tables(table for table, _ in slices), line_numbers=line_numbers)

    def _expand_table(self, connection: sql.Connection, table: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """Return the output rows, and their number for each record."""
        record_values = _flatten_table(connection, table, self.nested_columns)
        line_values: dict[KeyPath, pa.Array] = {}
        row_counts = np.ones(len(table), np.int64)
        if self.array_path in record_values:
            elements = split_arrays(connection, record_values.pop(self.array_path))
            line_counts = np.bincount(elements.row_indices, minlength=len(table))
            row_counts = np.maximum(line_counts, 1)
            is_line = np.repeat(line_counts > 0, row_counts)
            lines = elements.values.take(pa.array(np.cumsum(is_line) - 1, mask=~is_line))
            line_values = flatten_cells(connection, lines, ())
            record_values = repeat_rows(self.source_name, record_values, row_counts)

        nulls = pa.nulls(int(row_counts.sum()), pa.string())
        columns = {}
        for name, column in self.columns.items():
            arrays = [line_values.get(path, nulls) for path in column.line_paths]
            arrays += [record_values.get(path, nulls) for path in column.record_paths]
            columns[name] = arrays[0] if len(arrays) == 1 else pc.coalesce(*map(cast_to_text, arrays))
        return pa.table(columns), row_counts
