"""Reshapes any source into one row per event and one value per cell. A flat source is returned unchanged."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.io.columns import cast_to_text, combine_chunks, contains_byte
from limner.io.schema.column_names import normalize_name
from limner.io.sources.backticks import strip_backticks
from limner.io.sources.source import RowBatch, RowSource, make_unique_column_names
from limner.io.sources.title_lists import split_title_lists

_JSON_CELL_PATTERN = r'^\s*(\[\s*)?\{\s*"'
_EMPTY_CELL_PATTERN = r"^\s*(\[\s*\]|\{\s*\}|null|NULL|\\N)?\s*$"
_RECBOLE_HEADER_PATTERN = re.compile(r"(?P<name>.+):(?P<type>token|token_seq|float|float_seq)")
_RECBOLE_NAMES = {"class": "category", "movie_title": "title"}
_RECBOLE_LIST_NAMES = ("category", "categories", "genre", "genres", "tags")


def reshape_source(source: RowSource, columns: Mapping[str, str], kind: str) -> RowSource:
    """Expand the nested data and title lists of `source`, and remove the types from a RecBole header.

    Args:
        source: The source as its format's reader returns it.
        columns: The `columns` option. A column that it names is not expanded.
        kind: The kind of input. Only an event log has order lines.
    """
    is_event_log = kind == "events"
    source = strip_backticks(_strip_recbole_types(source))
    if (is_event_log or source.is_json) and (nested_columns := _find_nested_columns(source, columns)):
        from limner.io.sources.nested import expand_nested_data  # Imports DuckDB, which is slow.

        source = expand_nested_data(source, nested_columns, columns, expands_lines=is_event_log)
    if is_event_log and not (source.has_nested_lines or source.order_level_columns):
        return split_title_lists(source)
    return source


def _find_nested_columns(source: RowSource, columns: Mapping[str, str]) -> list[str]:
    """Return the columns that have mostly nested values in the first batch, or may have them in a later one."""
    table = source.first_table
    specified_names = set(map(normalize_name, columns.values()))
    names = [name for name in source.columns if normalize_name(name) not in specified_names]
    nested_names = [name for name in names if _is_nested(table[name])]
    if source.batch_count == 1 or not (nested_names or source.has_typed_numbers):
        return nested_names
    text_names = [name for name in names if table[name].type == pa.string()]
    return nested_names + [name for name in text_names if _count_empty_cells(table[name]) == len(table)]


def _is_nested(column: pa.ChunkedArray) -> bool:
    if pa.types.is_list(column.type):
        return bool(pa.types.is_struct(column.type.value_type))
    if column.type != pa.string():
        return pa.types.is_struct(column.type) or pa.types.is_map(column.type) or isinstance(column.type, pa.JsonType)
    if not len(column) or not contains_byte(combine_chunks(column), "{"):
        return False
    json_count = combine_chunks(pc.match_substring_regex(column, _JSON_CELL_PATTERN)).true_count
    return bool(json_count * 2 > len(column) - _count_empty_cells(column))


def _count_empty_cells(column: pa.ChunkedArray) -> int:
    return int(column.null_count + combine_chunks(pc.match_substring_regex(column, _EMPTY_CELL_PATTERN)).true_count)


def _strip_recbole_types(source: RowSource) -> RowSource:
    """Rename columns such as `user_id:token`, if all have a type. The full header becomes the column's path."""
    matches = [match for name in source.columns if (match := _RECBOLE_HEADER_PATTERN.fullmatch(name))]
    if len(matches) < len(source.columns):
        return source
    names = make_unique_column_names(
        source.name, [_RECBOLE_NAMES.get(match["name"], match["name"]) for match in matches]
    )
    list_names = [
        name
        for name, match in zip(names, matches, strict=True)
        if match["type"] == "token_seq" and name in _RECBOLE_LIST_NAMES
    ]
    renamed_source = source.map_batches(partial(_convert_recbole_batch, names, list_names))
    return replace(renamed_source, column_paths=dict(zip(source.columns, names, strict=True)))


def _convert_recbole_batch(names: list[str], list_names: list[str], batch: RowBatch) -> RowBatch:
    """Rename the columns, and replace the separator of lists, which is a comma and a space or else a space."""
    columns = dict(zip(names, map(combine_chunks, batch.table.columns), strict=True))
    for name in list_names:
        text = cast_to_text(columns[name])
        separator = ", " if contains_byte(text, ",") else " "
        columns[name] = pc.replace_substring(text, separator, MULTI_VALUE_SEPARATOR)
    return replace(batch, table=pa.table(columns))
