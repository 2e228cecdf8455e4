"""Building blocks for assigning roles to columns, shared by all kinds of input."""

from collections.abc import Iterable, Mapping, Sequence

from limner.common.i18n import Command, Message, Option, join_lines, join_list, join_sentences
from limner.errors import InvalidInputError, create_unknown_name_error
from limner.io.columns import sample_values
from limner.io.schema.column_names import normalize_name
from limner.io.schema.ranked_names import RankedNames
from limner.io.schema.role_titles import get_role_title
from limner.io.sources.source import RowSource, create_unknown_name_in_source_error

RoleMapping = dict[str, list[str]]
"""The column names of each role. Several columns of one role are summed."""

_MAX_LISTED_COLUMNS = 30


class MissingRolesError(InvalidInputError):
    """No column has a required role. `value` is the list of missing roles."""


def resolve_explicit_roles(source: RowSource, columns: Mapping[str, str], valid_roles: Iterable[str]) -> RoleMapping:
    """Resolve the `columns` option against a source. A role that is set to "" maps to an empty list.

    Raises:
        InvalidParameterError: If `columns` names an unknown role or column.
    """
    valid_roles = list(valid_roles)
    for role in columns:
        if role.lower() not in valid_roles:
            raise create_unknown_name_error(Message("role"), role, valid_roles, parameter="columns")
    return {role.lower(): _resolve_specification(source, specification) for role, specification in columns.items()}


def _resolve_specification(source: RowSource, specification: str) -> list[str]:
    """Resolve a column name or position, or several joined by "+"."""
    if not specification:
        return []
    if column := find_column(source, specification):
        return [column]
    columns = []
    for name in dict.fromkeys(specification.split("+")):
        column = find_column(source, name)
        if column is None:
            raise create_unknown_name_in_source_error(
                source.name, Message("column"), name.strip(), source.columns, parameter="columns"
            )
        columns.append(column)
    return columns


def find_column(source: RowSource, name: str) -> str | None:
    """Find a column by its exact name or path, then by its normalized name, then by its 1-based position."""
    name = name.strip()
    if name in source.columns:
        return name
    if name in source.column_paths:
        return source.column_paths[name]
    matches = [column for column in source.columns if normalize_name(column) == normalize_name(name)]
    if len(matches) == 1:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= len(source.columns):
        return source.columns[int(name) - 1]
    return None


def find_candidate_columns(columns: Iterable[str], ranked_names: RankedNames) -> list[str]:
    """Return the columns that match the best group of `ranked_names` that any column matches."""
    normalized_names = {column: normalize_name(column) for column in columns}
    for group in ranked_names:
        group_names = group.split()
        if matches := [column for column, name in normalized_names.items() if name in group_names]:
            return matches
    return []


def select_unique_column(source: RowSource, role: str, candidates: list[str], role_prefix: str = "") -> list[str]:
    """Return the only candidate for `role` as a list, or an empty list. Candidates with equal values count as one.

    Args:
        source: The source of the columns.
        role: The role to fill.
        candidates: The columns that could have the role.
        role_prefix: The prefix of this source's roles in the `columns` option, for the hint.

    Raises:
        InvalidInputError: If several candidates have different values.
    """
    table = source.first_table
    if len(candidates) > 1 and not all(table[column].equals(table[candidates[0]]) for column in candidates):
        options = [create_column_option(role_prefix + role, column) for column in candidates]
        raise InvalidInputError(
            Message(
                "{source}: the {role} column is ambiguous; it could be {columns}.",
                source=source.name,
                role=get_role_title(role),
                columns=join_list(candidates, "or", quoted=True),
            ),
            hint=Message("Specify it with {option}", option=join_list(options, "or")),
            parameter="columns",
        )
    return candidates[:1]


def build_missing_roles_error(
    source: RowSource, roles: Sequence[str], role_prefix: str = "", extra_hint: str | None = None
) -> MissingRolesError:
    """Return the error for required `roles` that no column has.

    Args:
        source: The source that lacks the roles.
        roles: The missing roles.
        role_prefix: The prefix of this source's roles in the `columns` option.
        extra_hint: A line to add after the `columns` hint.
    """
    message = Message(
        "{source}: no column was recognized as the {roles}.",
        source=source.name,
        roles=join_list(map(get_role_title, roles), "or"),
    )
    if source.has_header:
        column_summary = describe_columns(source)
        example = {role_prefix + role: "NAME" for role in roles}
    else:
        column_summary = Message("The file has no header, so columns are identified by position, starting at 1.")
        example = {role_prefix + role: str(position) for position, role in enumerate(roles, start=1)}
    hint = Message("Specify the columns, for example: {option}", option=Option("columns", example, is_example=True))
    return MissingRolesError(
        join_sentences(message, column_summary),
        hint=join_lines(hint, extra_hint),
        parameter="columns",
        value=list(roles),
    )


def describe_columns(source: RowSource) -> Message:
    """Return a sentence that lists the first columns of a source."""
    columns = join_list(source.columns[:_MAX_LISTED_COLUMNS], "and", quoted=True)
    return Message("Its columns are {columns}.", columns=columns)


def get_unassigned_columns(source: RowSource, roles: RoleMapping) -> list[str]:
    """Return the columns that have no role, in source order."""
    assigned_columns = set().union(*roles.values())
    return [column for column in source.columns if column not in assigned_columns]


def get_roles_by_column(roles: RoleMapping) -> dict[str, str]:
    """Invert a role mapping. A column with several roles gets the last one."""
    roles_by_column: dict[str, str] = {}
    for role, columns in roles.items():
        roles_by_column |= dict.fromkeys(columns, role)
    return roles_by_column


def create_column_option(role: str, column: str) -> Option:
    """Return a reference to the `columns` option that assigns `role` to `column`."""
    return Option("columns", {role: column})


def create_ingest_command(kind: str) -> Command:
    """Return a reference to the operation that imports a file of the given `kind`."""
    return Command("ingest_kind", cli=f"limner ingest FILE --kind {kind}", python=f'Workspace.ingest(FILE, "{kind}")')


def sample_distinct_values(source: RowSource, columns: Iterable[str]) -> list[str]:
    """Return a sample of the distinct values of `columns` in the first batch, as normalized text."""
    values: list[str] = []
    for column in columns:
        values += sample_values(source.first_table[column].unique()).to_pylist()
    return values
