"""Reads tables that one analysis uses and no workspace stores, such as exposures, impressions and policies."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import IDENTITY_ROLES
from limner.io.columns import to_bool_array
from limner.io.importer import read_all_records
from limner.io.parsing.parser import BatchParser, ColumnsByRole
from limner.io.parsing.rejects import RejectCollector
from limner.io.schema.column_names import TABLE_COLUMN_NAMES
from limner.io.schema.role_titles import get_role_title
from limner.io.schema.roles import (
    build_missing_roles_error,
    find_candidate_columns,
    get_unassigned_columns,
    resolve_explicit_roles,
    select_unique_column,
)
from limner.io.sources.factory import open_source
from limner.io.sources.source import RowSource


class RecordParser(BatchParser):
    """Parses a table whose roles are `TABLE_COLUMN_NAMES[kind]`. See `read_records` for the arguments."""

    def __init__(
        self,
        source: RowSource,
        options: ReadOptions,
        timezone: str,
        kind: str,
        required_roles: Sequence[str],
        numeric_roles: Sequence[str],
        *,
        role_prefix: str = "",
    ) -> None:
        self.numeric_roles = tuple(numeric_roles)
        names_by_role = TABLE_COLUMN_NAMES[kind]
        roles = resolve_explicit_roles(source, options.columns, names_by_role)
        for role, ranked_names in names_by_role.items():
            if role not in roles:
                candidates = find_candidate_columns(get_unassigned_columns(source, roles), ranked_names)
                roles[role] = select_unique_column(source, role, candidates, role_prefix)
        roles = {role: columns for role, columns in roles.items() if columns}

        # For each required role, the roles of this table that satisfy it.
        self._satisfying_roles = {
            role: list(roles.keys() & (IDENTITY_ROLES if role == "user" else [role])) for role in required_roles
        }
        if missing_roles := [role for role in required_roles if not self._satisfying_roles[role]]:
            raise build_missing_roles_error(source, missing_roles, role_prefix)
        super().__init__(source, roles, options, timezone)

    def finalize_columns(self, columns: ColumnsByRole, rejects: RejectCollector) -> None:
        """Reject the rows that lack a value for a required role."""
        for required_role, roles in self._satisfying_roles.items():
            is_missing = np.all([to_bool_array(columns[role].is_null()) for role in roles], axis=0)
            rejects.reject_rows(is_missing, Message("missing {role}", role=get_role_title(required_role)))


def read_records(
    file: object,
    kind: str,
    options: ReadOptions,
    timezone: str,
    required_roles: Sequence[str],
    numeric_roles: Sequence[str] = (),
    *,
    role_prefix: str = "",
) -> pa.Table:
    """Read a table into one column per role, followed by its context columns.

    Args:
        file: Any input that `open_source` accepts.
        kind: A key of `TABLE_COLUMN_NAMES`.
        options: The read options, whose `columns` have no prefix.
        timezone: The time zone of times without a UTC offset.
        required_roles: The roles that every row must have. Any identity role satisfies "user".
        numeric_roles: The roles to parse as numbers.
        role_prefix: The prefix that users write before this table's roles in the `columns` option, for hints.

    Raises:
        MissingRolesError: If a required role has no column.
    """
    source = open_source(file, options, kind)
    parser = RecordParser(source, options, timezone, kind, required_roles, numeric_roles, role_prefix=role_prefix)
    records, _ = parse_records(parser)
    return records


def parse_records(parser: RecordParser) -> tuple[pa.Table, int]:
    """Parse a whole source and log a summary. Return the records and the number of rejected rows."""
    records, result = read_all_records(parser)
    result.log_summary()
    return records, len(result.rejects)
