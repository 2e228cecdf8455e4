"""Merges attribute files into one row per user, item or tag, so that joining them to events duplicates no rows."""

from collections.abc import Container, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import CONTEXT_PREFIX, MULTI_VALUE_SEPARATOR, OPT_OUT_ATTRIBUTE
from limner.io.columns import combine_chunks, parse_text


def merge_attribute_tables(
    tables: Iterable[pa.Table], key_column: str, live_table_indices: Container[int] = ()
) -> pa.Table:
    """Return one row per key, with every attribute as text.

    Across tables, the last non-null value wins, and column names are matched case-insensitively. Within a file, the
    distinct values of a key are joined with `MULTI_VALUE_SEPARATOR`, except that the last `title` wins.

    Args:
        tables: One table per import, oldest first.
        key_column: "user", "item" or "tag".
        live_table_indices: The tables that were compacted from the event queue. Each of their rows is a later write,
            so the last value wins within them too. Only conflicting opt-outs of a user's ids are all kept.
    """
    unique_tables = [
        _merge_duplicate_keys(_convert_to_text(table, key_column), key_column, is_live=index in live_table_indices)
        for index, table in enumerate(tables)
    ]
    if not unique_tables:
        return pa.table({key_column: pa.array([], pa.string())})
    if len(unique_tables) == 1:
        return unique_tables[0]

    first_spellings: dict[str, str] = {}
    renamed_tables = []
    for table in unique_tables:
        column_names = [first_spellings.setdefault(name.casefold(), name) for name in table.column_names]
        renamed_tables.append(table.rename_columns(column_names))
    combined_table = pa.concat_tables(renamed_tables, promote_options="default")
    attribute_names = combined_table.drop_columns(key_column).column_names
    return _aggregate_by_key(combined_table, key_column, dict.fromkeys(attribute_names, "last"))


def disambiguate_attribute_name(name: str) -> str:
    """Return the column name of a user-provided attribute whose own name is already taken."""
    return f"{name} (own)"


def _convert_to_text(table: pa.Table, key_column: str) -> pa.Table:
    """Drop rows without a key, convert the attributes to text, and remove the context prefix from their names."""
    table = table.filter(table[key_column].is_valid())
    columns: dict[str, pa.Array] = {}
    casefolded_names = set()
    # Role columns come first, so they win a name conflict.
    for stored_name, column in zip(table.column_names, table.columns, strict=True):
        name = stored_name.removeprefix(CONTEXT_PREFIX)
        if name.casefold() == OPT_OUT_ATTRIBUTE:
            name = OPT_OUT_ATTRIBUTE
        if name.casefold() in casefolded_names:
            name = disambiguate_attribute_name(name)
        casefolded_names.add(name.casefold())
        columns[name] = column if stored_name == key_column else parse_text(combine_chunks(column)).values
    return pa.table(columns)


def _merge_duplicate_keys(table: pa.Table, key_column: str, is_live: bool) -> pa.Table:
    if pc.count_distinct(table[key_column]).as_py() == len(table):
        return table
    functions = {}
    for name in table.drop_columns(key_column).column_names:
        is_single_valued = name != OPT_OUT_ATTRIBUTE if is_live else name == "title"
        functions[name] = "last" if is_single_valued else "distinct"
    merged_table = _aggregate_by_key(table, key_column, functions)
    return pa.table([_join_list_values(column) for column in merged_table.columns], merged_table.column_names)


def _join_list_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Join each list into one string, or null if it is empty. A column of another type is returned unchanged."""
    if not pa.types.is_list(column.type):
        return column
    is_empty = pc.equal(pc.list_value_length(column), 0)
    return pc.if_else(is_empty, None, pc.binary_join(column, MULTI_VALUE_SEPARATOR))


def _aggregate_by_key(table: pa.Table, key_column: str, functions: dict[str, str]) -> pa.Table:
    """Group by key, and aggregate each column with its Arrow function. One thread keeps the row order stable."""
    groups = table.group_by(key_column, use_threads=False).aggregate(list(functions.items()))
    aggregates = {name: groups[f"{name}_{function}"] for name, function in functions.items()}
    return pa.table({key_column: groups[key_column]} | aggregates)
