"""Vectorized operations on columns of JSON text. Every extracted value is text, so long ids stay exact."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common import sql
from limner.io.columns import to_bool_array
from limner.io.sources.source import MAX_COLUMN_COUNT

MAX_NESTING_DEPTH = 3
"""Objects that are nested deeper are not flattened, and stay JSON text."""

KeyPath = tuple[str, ...]
"""The keys that lead from a record to a value."""

_OBJECT_PATTERN = r"^\s*\{"
_OBJECT_ARRAY_PATTERN = r"^\s*\[\s*\{"
_PAIR_KEYS = {"key", "name", "value", "id", "display_key", "display_value", "set_timestamp_micros"}
_PAIR_KEY_SQL = "coalesce(cell ->> '$.key', cell ->> '$.name')"
_TYPED_VALUE_SQL = ", ".join(f"cell ->> '$.value.{kind}_value'" for kind in ("string", "int", "double", "float"))
_PAIR_VALUE_SQL = f"coalesce({_TYPED_VALUE_SQL}, cell ->> '$.value')"  # GA4 has one field per type of value.


@dataclass(frozen=True)
class ArrayElements:
    """The elements of a column of JSON arrays, in order, and the row that each belongs to."""

    row_indices: NDArray[np.int64]
    values: pa.Array


def list_keys(connection: sql.Connection, objects: pa.Array) -> list[str]:
    """Return the distinct keys of valid JSON `objects`, in order of appearance."""
    keys: list[str] = sql.evaluate_expression(connection, objects, "json_keys(cell)").flatten().unique().to_pylist()
    return keys


def split_objects(connection: sql.Connection, objects: pa.Array) -> dict[str, pa.Array] | None:
    """Return one column per key of valid JSON `objects`, or None if there are more than `MAX_COLUMN_COUNT` keys."""
    entries = sql.evaluate_expression(connection, objects, "{'keys': json_keys(cell), 'values': cell ->> '$.*'}")
    keys = entries.field("keys")
    row_indices = np.asarray(pc.list_parent_indices(keys))
    return _pivot_entries(row_indices, keys.flatten(), entries.field("values").flatten(), len(objects))


def split_arrays(connection: sql.Connection, cells: pa.Array) -> ArrayElements:
    """Return the objects in those `cells` that are arrays of objects. A GraphQL edge is replaced by its node."""
    arrays = _keep_valid_json(connection, cells, _OBJECT_ARRAY_PATTERN)
    lists = sql.evaluate_expression(connection, arrays, "cell ->> '$[*]'")
    objects = _keep_valid_json(connection, lists.flatten(), _OBJECT_PATTERN)
    row_indices = np.asarray(pc.list_parent_indices(lists))[to_bool_array(objects.is_valid())]
    objects = objects.drop_null()
    if pc.match_substring(objects, '"node":').true_count:
        node_sql = "if(json_type(cell, '$.node') = 'OBJECT', cell ->> '$.node', cell)"
        objects = sql.evaluate_expression(connection, objects, node_sql)
    return ArrayElements(row_indices, objects)


def flatten_cells(connection: sql.Connection, cells: pa.Array, path: KeyPath) -> dict[KeyPath, pa.Array]:
    """Return a column for each value inside the cells that are objects, or arrays of key-value pairs.

    All other cells are returned under `path`.
    """
    if len(path) >= MAX_NESTING_DEPTH:
        return {path: cells}
    objects = _keep_valid_json(connection, cells, _OBJECT_PATTERN)
    if objects.null_count < len(objects):
        children = split_objects(connection, objects)
        is_flattened = to_bool_array(objects.is_valid())
    elif has_object_arrays(cells):
        pairs = split_arrays(connection, cells)
        children = _pivot_pairs(connection, pairs, len(cells))
        is_flattened = np.isin(np.arange(len(cells)), pairs.row_indices)
    else:
        return {path: cells}
    if children is None:
        return {path: cells}
    columns = {path: pc.if_else(is_flattened, None, cells)}
    for key, values in children.items():
        columns |= flatten_cells(connection, values, (*path, key))
    return columns


def has_object_arrays(cells: pa.Array) -> bool:
    """Return whether any cell starts like an array of objects."""
    return bool(pc.match_substring_regex(cells, _OBJECT_ARRAY_PATTERN).true_count)


def _keep_valid_json(connection: sql.Connection, cells: pa.Array, pattern: str) -> pa.Array:
    """Replace the cells that do not match `pattern`, or are not valid JSON, by null."""
    is_match = pc.match_substring_regex(cells, pattern)
    if not is_match.true_count:
        return pa.nulls(len(cells), pa.string())
    is_valid = sql.evaluate_expression(connection, cells, "json_valid(cell)")
    return pc.if_else(pc.and_(is_match, is_valid), cells, None)


def _pivot_pairs(connection: sql.Connection, pairs: ArrayElements, row_count: int) -> dict[str, pa.Array] | None:
    """Return one column per key of objects such as {"key": "currency", "value": "USD"}, or None for other objects."""
    pair_keys = set(list_keys(connection, pairs.values))
    if not (pair_keys <= _PAIR_KEYS and "value" in pair_keys and pair_keys & {"key", "name"}):
        return None
    keys = sql.evaluate_expression(connection, pairs.values, _PAIR_KEY_SQL).fill_null("")
    values = sql.evaluate_expression(connection, pairs.values, _PAIR_VALUE_SQL)
    is_empty_typed_value = pc.match_substring_regex(values, r'^\{("\w+_value":null,?)*\}$')
    return _pivot_entries(pairs.row_indices, keys, pc.if_else(is_empty_typed_value, None, values), row_count)


def _pivot_entries(
    row_indices: NDArray[np.int64], keys: pa.Array, values: pa.Array, row_count: int
) -> dict[str, pa.Array] | None:
    encoded_keys = keys.dictionary_encode()
    if len(encoded_keys.dictionary) > MAX_COLUMN_COUNT:
        return None  # A map keyed by ids, rather than a record.
    key_codes = np.asarray(encoded_keys.indices)
    entry_groups = np.split(np.argsort(key_codes, kind="stable"), np.cumsum(np.bincount(key_codes)))
    columns = {}
    for key, entry_indices in zip(encoded_keys.dictionary.to_pylist(), entry_groups, strict=False):
        entries_by_row = np.full(row_count, -1)
        entries_by_row[row_indices[entry_indices]] = entry_indices
        columns[key] = values.take(pa.array(entries_by_row, mask=entries_by_row < 0))
    return columns
