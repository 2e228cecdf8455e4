"""Builds the attribute columns of a snapshot's user table, with contact details masked."""

from collections.abc import Collection
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.identity.masking import build_canonical_user_ids, mask_attribute_values
from limner.io.columns import combine_chunks, map_distinct_values
from limner.pipeline.event_log.attribute_tables import disambiguate_attribute_name
from limner.pipeline.event_log.population import Population

_MASK_MARKER = "**"  # A masked id contains it, and an imported id never does.


def build_attribute_tables(users: pa.Array, population: Population) -> tuple[pa.Table, pa.Table]:
    """Return the masked and the unmasked attribute table, each with one row for each of `users`.

    The masked table has `user` and all attributes, with email addresses and phone numbers masked. The unmasked table
    has the original values of only the columns that masking changed.
    """
    unmasked_columns = _collect_contact_details(population.identity.ids, users)
    row_indices = pc.index_in(users, population.attributes["user"])
    attributes = population.attributes.drop_columns("user").take(row_indices)
    for name in attributes.column_names:
        is_name_taken = name == "user" or name in unmasked_columns
        unmasked_columns[disambiguate_attribute_name(name) if is_name_taken else name] = attributes[name]

    masked_columns = {
        name: map_distinct_values(
            combine_chunks(column), partial(mask_attribute_values, name), is_free_text=True
        ).values
        for name, column in unmasked_columns.items()
        if name != "user"
    }
    changed_columns = {
        name: column
        for name, column in unmasked_columns.items()
        if name == "user" or not combine_chunks(column).equals(masked_columns[name])
    }
    return pa.table({"user": users} | masked_columns), pa.table(changed_columns)


def resolve_label_name_conflicts(
    attributes: pa.Table, label_names: Collection[str], superseded_names: Collection[str]
) -> pa.Table:
    """Rename the attributes that have the name of a label, ignoring case.

    Args:
        attributes: An attribute table.
        label_names: The names of all labels.
        superseded_names: The lowercase names of attributes to drop, because the label of that name has their values.
    """
    names = [name for name in attributes.column_names if name.casefold() not in superseded_names]
    unique_names = [disambiguate_attribute_name(name) if name.casefold() in label_names else name for name in names]
    return attributes.select(names).rename_columns(unique_names)


def _collect_contact_details(ids: pa.Table, users: pa.Array) -> dict[str, pa.Array]:
    """Return the columns `email` and `phone` if such ids exist, and the unmasked `user` if any user id is masked."""
    columns = {}
    for role in ("email", "phone"):
        key_prefix = f"{role}:"
        role_ids = ids.filter(pc.and_(pc.starts_with(ids["key"], key_prefix), ids["person"].is_valid())).sort_by("key")
        if len(role_ids):
            values = pc.utf8_slice_codeunits(role_ids["key"], len(key_prefix))
            pairs = pa.table({"user": role_ids["person"], "value": values})
            values_by_user = pairs.group_by("user", use_threads=False).aggregate([("value", "list")])
            joined_values = pc.binary_join(values_by_user["value_list"], MULTI_VALUE_SEPARATOR)
            columns[role] = joined_values.take(pc.index_in(users, values_by_user["user"]))

    is_canonical = ids["name"]
    masked_ids = ids.filter(pc.and_(is_canonical, pc.match_substring(ids["person"], _MASK_MARKER)))
    if len(masked_ids):
        unmasked_ids = build_canonical_user_ids(combine_chunks(masked_ids["key"]), secret=None)
        columns["user"] = pc.coalesce(unmasked_ids.take(pc.index_in(users, masked_ids["person"])), users)
    return columns
