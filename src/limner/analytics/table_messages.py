"""Keeps the text cells of an Arrow table translatable.

Arrow stores a `Text` as plain English. Its message id and arguments travel in the metadata of the column instead, keyed
by that English, so they survive filtering, sorting and slicing.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from limner.common.i18n import Text
from limner.common.i18n.serialization import deserialize_text, serialize_text

_METADATA_KEY = b"messages"


def attach_column_messages(table: pa.Table, column_name: str, values: Iterable[object]) -> pa.Table:
    """Return `table` with the `Text` among `values` recorded as the messages of the column `column_name`."""
    messages = {str(value): serialize_text(value) for value in values if isinstance(value, Text)}
    if not messages:
        return table
    index = table.schema.get_field_index(column_name)
    field = table.field(index).with_metadata({_METADATA_KEY: json.dumps(messages)})
    return table.set_column(index, field, table[index])


def read_column_messages(table: pa.Table, column_name: str) -> dict[str, Text]:
    """Return the messages recorded for the column `column_name`, keyed by their English."""
    metadata = table.field(column_name).metadata or {}
    stored_messages = json.loads(metadata.get(_METADATA_KEY, "{}"))
    return {english: deserialize_text(stored) for english, stored in stored_messages.items()}


def read_translatable_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Return `table.to_pylist()`, with `Text` in place of each string that has a recorded message."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for column_name in table.column_names:
        if messages := read_column_messages(table, column_name):
            for row in rows:
                row[column_name] = _restore_messages(row[column_name], messages)
    return rows


def _restore_messages(value: Any, messages: dict[str, Text]) -> Any:
    if isinstance(value, list):
        return [messages.get(element, element) for element in value]
    return messages.get(value, value)
