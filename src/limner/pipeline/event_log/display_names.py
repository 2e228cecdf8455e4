"""Chooses the name under which an item is shown: its title, or else its most specific text attribute."""

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.item_table import MAX_NAME_CHARACTERS
from limner.models.text.fields import FieldRole, select_text_fields


def compute_display_names(attributes: pa.Table) -> pa.ChunkedArray:
    """Return each item's `title` or, if that is null, its value of the text column with the most distinct values.

    Args:
        attributes: The columns `item`, `title` and `category`, and any other attributes.
    """
    names = attributes["title"]
    if not names.null_count:
        return names
    roles_by_name = {"category": FieldRole.CATEGORY} | dict(select_text_fields(attributes))
    if "item" in roles_by_name:  # The ids are names.
        return names

    def get_sort_key(column_name: str) -> tuple[bool, int]:
        return roles_by_name[column_name] == FieldRole.DESCRIPTION, -pc.count_distinct(attributes[column_name]).as_py()

    for column_name in sorted(roles_by_name.keys() - {"title", "tag"}, key=lambda name: (get_sort_key(name), name)):
        if roles_by_name[column_name] != FieldRole.BRAND:
            values = pc.replace_substring(attributes[column_name], MULTI_VALUE_SEPARATOR, ", ")
            values = pc.utf8_slice_codeunits(values, 0, MAX_NAME_CHARACTERS)
            has_letter = pc.match_substring_regex(values, r"\pL")  # A category may be a numeric code.
            names = pc.coalesce(names, pc.if_else(has_letter, values, None))
    return names
