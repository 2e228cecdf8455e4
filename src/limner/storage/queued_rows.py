"""Converts the record bodies of the event queue to Arrow tables with the columns of an import."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import (
    CONTEXT_PREFIX,
    IDENTITY_ROLES,
    OPT_OUT_ATTRIBUTE,
    ROLE_TYPES,
    TIMESTAMP_TYPE,
    TOPIC_ROLES,
    ImportKind,
)
from limner.io.columns import NULL_PLACEHOLDERS

Row = dict[str, Any]
_RowIds = frozenset[tuple[str, Any]]

MAX_ATTRIBUTE_NAMES = 500
"""The number of distinct attribute names that the service accepts for users, and again for items."""
MAX_COMPACTED_COLUMNS = MAX_ATTRIBUTE_NAMES + 50  # With room for the role columns and those below.
RECEIPT_TIME_COLUMN = "received_at"
"""The column of compacted user updates that holds when the service received each. It is not an attribute."""

_MAX_JSON_BLOCK_BYTES = 2**26
_OVERFLOW_COLUMN = f"{CONTEXT_PREFIX}other_attributes"
_PROTECTED_COLUMNS = {_OVERFLOW_COLUMN} | {
    CONTEXT_PREFIX + name for name in (OPT_OUT_ATTRIBUTE, "available", "featured")
}
_ITEM_ROLES = ("item", "title", *TOPIC_ROLES)
_KEY_COLUMNS = (*IDENTITY_ROLES, "alias", "item")
_TIME_COLUMNS = ("time", RECEIPT_TIME_COLUMN)


def apply_attribute_update(attributes: dict[str, str], update: Mapping[str, str]) -> None:
    """Overwrite `attributes` with the values of a later `update`.

    As in a file, a name matches in any letter case and keeps its first spelling, and an empty value changes nothing.
    """
    spellings = {name.casefold(): name for name in attributes}
    for name, raw_value in update.items():
        value = raw_value.strip()
        if value.lower() not in NULL_PLACEHOLDERS:
            attributes[spellings.setdefault(name.casefold(), name)] = value


def parse_event_bodies(encoded_bodies: Iterable[str]) -> pa.Table:
    """Return a table with one row per JSON event body and one column per role."""
    from pyarrow import json  # Most commands do not need it.

    schema = pa.schema(ROLE_TYPES)
    content = "\n".join(encoded_bodies).encode()
    if not content:
        return schema.empty_table()
    stored_schema = pa.schema({**ROLE_TYPES, "time": pa.int64()})
    parse_options = json.ParseOptions(explicit_schema=stored_schema, unexpected_field_behavior="ignore")
    read_options = json.ReadOptions(use_threads=False, block_size=min(len(content) + 1, _MAX_JSON_BLOCK_BYTES))
    return json.read_json(pa.BufferReader(content), read_options, parse_options).cast(schema)


def read_sparse_rows(path: Path) -> list[Row]:
    """Return the rows of a Parquet file without their null values, in time proportional to the other values."""
    import pyarrow.parquet as pq  # A live profile does not need it.

    with pq.ParquetFile(path) as file:
        rows: list[Row] = [{} for _ in range(file.metadata.num_rows)]
        column_count = file.metadata.num_columns
        for start in range(0, column_count, MAX_ATTRIBUTE_NAMES):
            table = file.reader.read_all(column_indices=range(start, min(start + MAX_ATTRIBUTE_NAMES, column_count)))
            for name, column in zip(table.column_names, table.columns, strict=True):
                row_indices = pc.indices_nonzero(column.is_valid()).to_pylist()
                for row_index, value in zip(row_indices, column.drop_null().to_pylist(), strict=True):
                    rows[row_index][name] = value
    return rows


def parse_keyed_body(kind: ImportKind, encoded_body: str) -> Row:
    """Convert the JSON body of a user, item or link record to a row with role columns and context columns."""
    body = msgspec.json.decode(encoded_body)
    attributes: dict[str, str] = {}
    if kind == "items":
        item_id = body.pop("item")
        apply_attribute_update(attributes, body)
        columns = {name if name in _ITEM_ROLES else CONTEXT_PREFIX + name: value for name, value in attributes.items()}
        return {"item": item_id} | columns
    role, _, raw_id = body["key"].partition(":")
    if kind == "links":
        return {role: raw_id, "alias": body["other"], "time": body["time"]}
    apply_attribute_update(attributes, body["attributes"])
    return {role: raw_id} | {CONTEXT_PREFIX + name: value for name, value in attributes.items()}


def merge_queued_rows(kind: ImportKind, stored_rows: Iterable[Row], queued_rows: Iterable[Row]) -> pa.Table:
    """Merge queued user, item or link records into a table with one value per attribute and distinct set of ids.

    The latest value of an attribute wins, but a link keeps its earliest time. Column names are matched
    case-insensitively and keep their first spelling.

    Args:
        kind: "users", "items" or "links".
        stored_rows: The result of the previous merge.
        queued_rows: The newer records, in queue order.
    """
    first_spellings: dict[str, str] = {}
    rows = [
        {first_spellings.setdefault(name.casefold(), name): value for name, value in row.items() if value is not None}
        for row in [*stored_rows, *queued_rows]
    ]
    rows = _drop_overwritten_values(rows) if kind == "users" else _merge_rows_by_ids(kind, rows)

    all_names = _fold_rare_attributes(rows, list(first_spellings.values()))
    column_names = sorted(all_names, key=lambda name: name.startswith(CONTEXT_PREFIX))  # Roles first.
    schema = pa.schema({name: TIMESTAMP_TYPE if name in _TIME_COLUMNS else pa.string() for name in column_names})
    return pa.Table.from_pylist(rows, schema)


def _get_row_ids(row: Row) -> _RowIds:
    return frozenset((name, value) for name, value in row.items() if name in _KEY_COLUMNS)


def _merge_rows_by_ids(kind: ImportKind, rows: list[Row]) -> list[Row]:
    rows_by_ids: dict[_RowIds, Row] = {}
    for row in rows:
        ids = _get_row_ids(row)
        previous_values = rows_by_ids.get(ids, {})
        if kind == "links":
            rows_by_ids[ids] = row | previous_values  # The earliest value wins.
        else:
            rows_by_ids[ids] = previous_values | row  # The latest value wins.
    return list(rows_by_ids.values())


def _drop_overwritten_values(rows: list[Row]) -> list[Row]:
    """Drop the values that a later row with the same ids overwrites, and the rows that are left without any.

    The rows stay in write order, because a build may find that different ids belong to the same user.
    """
    later_names_by_ids: dict[_RowIds, set[str]] = {}
    remaining_rows = []
    for row in reversed(rows):
        later_names = later_names_by_ids.setdefault(_get_row_ids(row), set())
        if not later_names.issuperset(row):
            kept_names = [name for name in row if not name.startswith(CONTEXT_PREFIX) or name not in later_names]
            remaining_rows.append({name: row[name] for name in kept_names})
            later_names.update(row)
    return remaining_rows[::-1]


def _fold_rare_attributes(rows: Collection[Row], column_names: list[str]) -> list[str]:
    """Move all but the `MAX_ATTRIBUTE_NAMES` most frequent attributes into one text value per row.

    Returns:
        The remaining column names.
    """
    if len(column_names) <= MAX_COMPACTED_COLUMNS:
        return column_names
    row_counts = Counter(
        name
        for row in rows
        for name in row
        if name.startswith(CONTEXT_PREFIX) and name.casefold() not in _PROTECTED_COLUMNS
    )
    rare_names = {name for name, _count in row_counts.most_common()[MAX_ATTRIBUTE_NAMES:]}
    for row in rows:
        if pairs := [
            f"{name.removeprefix(CONTEXT_PREFIX)}={row.pop(name)}" for name in list(row) if name in rare_names
        ]:
            row[_OVERFLOW_COLUMN] = "; ".join(filter(None, [row.get(_OVERFLOW_COLUMN), *pairs]))
    return [name for name in dict.fromkeys([*column_names, _OVERFLOW_COLUMN]) if name not in rare_names]
