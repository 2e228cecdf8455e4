"""Reads the columns of a snapshot's item table that only some snapshots have: display names and derived terms."""

import pyarrow as pa

DISPLAY_NAME_COLUMN = "display_name"
"""The column of the item table that has the names. It exists only if some item is named by an attribute."""

MAX_NAME_CHARACTERS = 80
"""The length to which an attribute is truncated when it names an item."""


def get_display_names(items: pa.Table) -> pa.ChunkedArray:
    """Return the name of each row of a snapshot's item table, or null for an item without any text."""
    return items[DISPLAY_NAME_COLUMN if DISPLAY_NAME_COLUMN in items.column_names else "title"]


def get_unique_name(items: pa.Table, row_index: int) -> str:
    """Return the name of a row of the item table for places that show no id. Many items may share an attribute."""
    item_id = items["item"][row_index].as_py()
    name = get_display_names(items)[row_index].as_py()
    return str(items["title"][row_index].as_py() or (f"{name} ({item_id})" if name else item_id))


def get_categories_or_topics(items: pa.Table) -> pa.ChunkedArray:
    """Return the column of a snapshot's item table that scenes group items by. Topics stand in for categories."""
    return items["topic" if are_topics_categories(items) else "category"]


def are_topics_categories(items: pa.Table) -> bool:
    """Return whether the items have derived topics, and none of them has a category."""
    return has_derived_terms(items) and items["category"].null_count == len(items)


def has_derived_terms(items: pa.Table) -> bool:
    """Return whether the columns `topic` and `keywords` are derived ones. An imported attribute is never a list."""
    return "keywords" in items.column_names and pa.types.is_list(items["keywords"].type)
