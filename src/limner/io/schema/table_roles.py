"""Infers the roles of the columns of an auxiliary table: users, items, tags, contacts or id links."""

from collections.abc import Mapping

from limner.data.events.record import IDENTITY_ROLES, ImportKind
from limner.io.columns import sample_values
from limner.io.schema.column_names import TABLE_COLUMN_NAMES, normalize_name
from limner.io.schema.identity_columns import infer_user_table_roles
from limner.io.schema.roles import (
    RoleMapping,
    build_missing_roles_error,
    find_candidate_columns,
    get_unassigned_columns,
    resolve_explicit_roles,
    select_unique_column,
)
from limner.io.sources.source import RowSource

KEY_ROLES = {
    "users": IDENTITY_ROLES,
    "items": ("item",),
    "tags": ("tag",),
    "contacts": ("user",),
    "links": IDENTITY_ROLES,
}
"""For each kind of table, the roles of which a row needs at least one. The first is the default."""

_VALUE_ROLES = {"tags": "title", "contacts": "contact", "links": "alias"}
"""For each kind of table that consists of pairs, the role of the second column."""

_ROW_NUMBER_NAMES = ("序号", "行号", "index", "row", "no", "unnamed0", "1", "")


def infer_table_roles(source: RowSource, columns: Mapping[str, str], kind: ImportKind) -> RoleMapping:
    """Assign roles by the `columns` option, then by header, then by position: the key first, and its value second.

    Raises:
        InvalidInputError: If the key or its value has no column, or a role is ambiguous.
    """
    first_column = _find_first_data_column(source)
    roles = _infer_roles_from_header(source, columns, kind, first_column)
    key_roles = KEY_ROLES[kind]
    if not roles.keys() & key_roles and first_column and first_column in get_unassigned_columns(source, roles):
        roles[key_roles[0]] = [first_column]

    required_roles = [key_roles[0]]
    lacks_value = False
    if value_role := _VALUE_ROLES.get(kind):
        required_roles.append(value_role)
        lacks_value = not _has_value_role(roles, kind)
        if lacks_value and len(remaining_columns := _get_nonempty_unassigned_columns(source, roles)) == 1:
            roles[value_role] = remaining_columns
            lacks_value = False
    if lacks_value or not roles.keys() & key_roles:
        raise build_missing_roles_error(source, required_roles)
    if "alias" not in roles:
        roles.pop("alias_kind", None)
    return roles


def _find_first_data_column(source: RowSource) -> str | None:
    """Return the first column that is not a row number."""
    for column in source.columns:
        if not source.has_header or normalize_name(column) not in _ROW_NUMBER_NAMES:
            return column
    return None


def _infer_roles_from_header(
    source: RowSource, columns: Mapping[str, str], kind: ImportKind, first_column: str | None
) -> RoleMapping:
    names_by_role = TABLE_COLUMN_NAMES[kind]
    roles = resolve_explicit_roles(source, columns, names_by_role)
    if kind == "users":
        infer_user_table_roles(source, roles)
    for role, ranked_names in names_by_role.items():
        if role in roles:
            continue
        candidates = find_candidate_columns(get_unassigned_columns(source, roles), ranked_names)
        links_two_user_ids = kind == "links" and role == "user" and len(candidates) == 2
        if links_two_user_ids and "alias" not in columns:
            roles["alias"] = [candidates.pop()]
        if role == "brand":
            # Without an item id, a brand in the first column is the item, so it must stay unassigned.
            candidates = [column for column in candidates if roles["item"] or column != first_column][:1]
        roles[role] = select_unique_column(source, role, candidates)
    return {role: names for role, names in roles.items() if names}


def _has_value_role(roles: RoleMapping, kind: ImportKind) -> bool:
    if kind == "links":  # Any two ids make a link.
        return len(roles.keys() & {*IDENTITY_ROLES, "alias"}) > 1
    return _VALUE_ROLES[kind] in roles


def _get_nonempty_unassigned_columns(source: RowSource, roles: RoleMapping) -> list[str]:
    table = source.first_table
    return [column for column in get_unassigned_columns(source, roles) if len(sample_values(table[column]))]
