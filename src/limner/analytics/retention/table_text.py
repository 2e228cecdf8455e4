"""Keeps the note and the text cells of a retention table translatable, in the table's Arrow metadata."""

import json
from collections.abc import Iterable, Mapping

import pyarrow as pa

from limner.analytics.table_messages import attach_column_messages, read_column_messages
from limner.analytics.user_groups import UserGroups
from limner.common.i18n import Text
from limner.common.i18n.serialization import deserialize_text, serialize_text


def attach_note(
    table: pa.Table, note: Text, groups: UserGroups, cell_texts: Mapping[str, Iterable[str]] | None = None
) -> pa.Table:
    """Return `table` with a note on how to read it: English under the key `note`, translatable under `note_message`.

    Args:
        table: A result of `groups.build_table`.
        note: The definitions that a reader needs.
        groups: The groups whose names fill the column `group`.
        cell_texts: For each other column that holds messages, the messages that may occur in it.
    """
    if groups.named_masks is not None:
        table = attach_column_messages(table, "group", (name for name, _ in groups.named_masks))
    for column_name, texts in (cell_texts or {}).items():
        table = attach_column_messages(table, column_name, texts)
    return table.replace_schema_metadata({"note": str(note), "note_message": json.dumps(serialize_text(note))})


def get_table_note(table: pa.Table) -> Text:
    """Return the note that `attach_note` stored."""
    note: Text = deserialize_text(json.loads(table.schema.metadata[b"note_message"]))
    return note


def get_cell_text(table: pa.Table, column_name: str, value: str) -> str:
    """Return the translatable form of a cell's `value`, or `value` itself if it is the user's own text."""
    return read_column_messages(table, column_name).get(value, value)
