"""Chooses the columns of an event log or a users file that identify the user."""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import IDENTITY_ROLES, PERSONAL_ID_ROLES
from limner.data.identity.keys import EMAIL_PATTERN, MASKED_ID_PATTERN, build_identity_keys
from limner.io.columns import sample_values
from limner.io.schema.column_names import normalize_name
from limner.io.schema.identity_checks import check_user_column, create_user_column_error, is_till_column
from limner.io.schema.identity_headers import IdentityHeader, IdKind, names_other_party, parse_identity_header
from limner.io.schema.identity_names import ENTITY_NOUNS
from limner.io.schema.roles import RoleMapping, get_unassigned_columns, select_unique_column
from limner.io.sources.source import RowSource

_Candidates = dict[str, IdentityHeader]
"""The meaning of each column that may identify the user, in source order."""

_NAME_PATTERN = r"^[\p{L}\p{M} .,'’·-]+$"
_UNNAMED_EMAIL_HEADER = IdentityHeader("email", IdKind.UNKNOWN_OWNER, is_qualified=True, group_index=0)


def infer_identity_roles(source: RowSource, roles: RoleMapping, ignored_columns: frozenset[str] = frozenset()) -> None:
    """Add an entry, empty if no column matches, for each identity role that the `roles` of an event log lack.

    A recipient's contact is used only if no column has an id of the customer, and a name only if neither exists.

    Args:
        source: The log.
        roles: The explicit and inferred roles of the other columns. It is modified in place.
        ignored_columns: Columns that must not get an identity role.

    Raises:
        InvalidInputError: If the column of a role is ambiguous, or an unused column may be a better user id.
    """
    open_roles = [role for role in IDENTITY_ROLES if role not in roles]
    columns = [column for column in get_unassigned_columns(source, roles) if column not in ignored_columns]
    candidates = _find_candidates(source, columns, open_roles)
    for column, header in candidates.items():
        if header.role == "phone" and header.kind == IdKind.CUSTOMER_ID and _belongs_to_address(source, column):
            candidates[column] = header._replace(kind=IdKind.RECIPIENT_CONTACT)
    for role in open_roles:
        roles[role] = _select_column(source, candidates, role, IdKind.CUSTOMER_ID)

    if "user" in open_roles and _has_personal_id(source, roles):
        account_columns = [
            column for column, header in candidates.items() if header.role == "user" and header.kind != IdKind.NAME
        ]
        check_user_column(source, roles, account_columns)
    elif "user" in open_roles and not roles["user"]:
        _assign_fallback_role(source, roles, candidates, columns)
    if "device" in open_roles and roles["device"] and is_till_column(source, roles, roles["device"][0]):
        roles["device"] = []


def infer_user_table_roles(source: RowSource, roles: RoleMapping) -> None:
    """Like `infer_identity_roles`, for a users file.

    Without an account column, the key is a column named "id", or else a name. Next to another id, a name is the key
    only if it is unique, so that the file still joins a log that has only names.
    """
    open_roles = [role for role in IDENTITY_ROLES if role not in roles]
    candidates = _find_candidates(source, get_unassigned_columns(source, roles), open_roles)
    for role in open_roles:
        roles[role] = _select_column(source, candidates, role, IdKind.CUSTOMER_ID)
    if "user" not in open_roles or roles["user"]:
        return
    id_columns = [
        column for column in get_unassigned_columns(source, roles) if normalize_name(column) in ("id", "编号")
    ]
    if not id_columns:
        for column in _select_column(source, candidates, "user", IdKind.NAME):
            names = source.first_table[column].drop_null()
            if len(names.unique()) == len(names) or not _has_personal_id(source, roles):
                id_columns = [column]
    roles["user"] = select_unique_column(source, "user", id_columns)


def _get_paths_by_column(source: RowSource) -> dict[str, str]:
    return {column: path for path, column in reversed(source.column_paths.items())}


def _find_candidates(source: RowSource, columns: list[str], roles: Collection[str]) -> _Candidates:
    paths_by_column = _get_paths_by_column(source)
    candidates = {}
    for column in columns:
        header = parse_identity_header(column, paths_by_column.get(column))
        if header is None or header.role not in roles:
            continue
        sample = sample_values(source.first_table[column])
        if not _has_plausible_values(source, sample, header):
            continue
        is_customer_noun = (
            header.role == "user" and header.group_index and normalize_name(column) in ENTITY_NOUNS.split()
        )
        holds_names = is_customer_noun and _mostly_matches(sample, _NAME_PATTERN)
        candidates[column] = header._replace(kind=IdKind.NAME) if holds_names else header
    return candidates


def _has_plausible_values(source: RowSource, sample: pa.Array, header: IdentityHeader) -> bool:
    """Reject masked ids, and columns such as device types and yes/no flags."""
    if not len(sample):
        return source.batch_count != 1  # Later batches may have values.
    if _mostly_matches(sample, f"^({MASKED_ID_PATTERN})$"):
        return False
    if header.role == "user" and not header.is_qualified:  # All rows of one export may be those of guests.
        return True
    return bool(build_identity_keys(header.role, sample).null_count < len(sample))


def _mostly_matches(sample: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(sample, pattern).true_count * 2 > len(sample))


def _belongs_to_address(source: RowSource, phone_column: str) -> bool:
    """Return whether a Chinese header that names no owner is part of the delivery address, as in marketplace orders."""
    if not re.fullmatch("(联系)?(手机|电话|方式)(号码?)?", normalize_name(phone_column)):
        return False
    address_pattern = "收货|收件|地址" if phone_column.startswith("联系") else "收货人|收件人"
    return any(re.search(address_pattern, column) for column in source.columns)


def _select_column(source: RowSource, candidates: _Candidates, role: str, kind: IdKind) -> list[str]:
    """Return the best-named column of `role` and `kind` as a list, or an empty list."""
    ranks = {
        column: (header.is_qualified, header.group_index)
        for column, header in candidates.items()
        if header.role == role and header.kind == kind
    }
    best_rank = min(ranks.values(), default=(False, 0))
    best_columns = [column for column, rank in ranks.items() if rank == best_rank]
    is_qualified, _ = best_rank
    if is_qualified and role != "user":  # billing_email and contact_email identify the same customer.
        return [max(best_columns, key=lambda column: _has_values(source, column))]
    return select_unique_column(source, role, best_columns)


def _has_values(source: RowSource, column: str) -> bool:
    return len(sample_values(source.first_table[column])) > 0


def _has_personal_id(source: RowSource, roles: RoleMapping) -> bool:
    return any(_has_values(source, column) for role in PERSONAL_ID_ROLES for column in roles[role])


def _assign_fallback_role(source: RowSource, roles: RoleMapping, candidates: _Candidates, columns: list[str]) -> None:
    """Identify the user by a recipient's contact or by a name, unless a column of unknown meaning may be better."""
    uncertain_columns = {column: header for column, header in candidates.items() if header.kind == IdKind.UNKNOWN_OWNER}
    paths_by_column = _get_paths_by_column(source)
    for column in columns:
        is_text = source.first_table[column].type in (pa.string(), pa.large_string())
        is_unclassified = column not in candidates and not names_other_party(paths_by_column.get(column, column))
        if is_text and is_unclassified and _mostly_matches(sample_values(source.first_table[column]), EMAIL_PATTERN):
            uncertain_columns[column] = _UNNAMED_EMAIL_HEADER

    fallback: dict[str, str] = {}
    for role, kind in (("email", IdKind.RECIPIENT_CONTACT), ("phone", IdKind.RECIPIENT_CONTACT), ("user", IdKind.NAME)):
        selected_columns = _select_column(source, candidates, role, kind)
        if selected_columns and (role == "user" or _has_values(source, selected_columns[0])):
            fallback = {role: selected_columns[0]}
            break
    answers = [{header.role: column} for column, header in uncertain_columns.items() if _has_values(source, column)]
    if answers:
        raise create_user_column_error(source, answers, {"user": ""} | fallback)
    roles |= {role: [column] for role, column in fallback.items()}
