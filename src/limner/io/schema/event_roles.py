"""Infers the roles of an event log's columns from the `columns` option, the header and sample values."""

from collections.abc import Set
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, join_list
from limner.common.timezones import split_header_timezone
from limner.data.events.record import IDENTITY_ROLES
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.columns import find_present_values, sample_values
from limner.io.parsing.numbers import MONEY_ROLES, NUMERIC_ROLES, PAID_ROLES, REFUND_ROLES
from limner.io.parsing.time_columns import CLOCK_COMPONENT_ROLES, DATE_COMPONENT_ROLES, TIME_COMPONENT_ROLES
from limner.io.schema.column_names import (
    CONTACT_COLUMN_NAMES,
    DISCOUNT_UNIT_ROLES,
    EVENT_COLUMN_NAMES,
    ITEM_FALLBACK_NAMES,
    ORDER_LEVEL_ROLES,
    PAYMENT_TIME_NAMES,
    TIMESTAMP_NAMES,
    normalize_name,
)
from limner.io.schema.identity_columns import infer_identity_roles
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.order_keys import find_order_key_columns
from limner.io.schema.plausible_values import has_plausible_values
from limner.io.schema.role_titles import get_role_title
from limner.io.schema.roles import (
    MissingRolesError,
    RoleMapping,
    build_missing_roles_error,
    create_column_option,
    create_ingest_command,
    find_candidate_columns,
    get_unassigned_columns,
    select_unique_column,
)
from limner.io.sources.source import RowSource

STATUS_ROLES = ("status", "refund_status", "cancelled", "paid")
"""The roles that decide whether an order line counts. The values of several columns are combined."""

_ALL_DISCOUNT_ROLES = ("discount", "order_discount", "subsidy", *DISCOUNT_UNIT_ROLES)
MULTI_COLUMN_ROLES = (*NUMERIC_ROLES, *_ALL_DISCOUNT_ROLES, *STATUS_ROLES)
_FIRST_MATCH_ROLES = ("store", "campaign", "list_price", "shipping", "tax")
"""Roles that take the first candidate column, instead of reporting several as ambiguous."""
_ORDER_DETAIL_ROLES = (*STATUS_ROLES, "refund", "returned_quantity", "shipping", "tax", "currency")
"""Roles that are inferred only in a log with orders or amounts."""
_ACTIVITY_ROLES = {"item", *PAID_ROLES, "order", "time", "year", "tag", "action"}
_IGNORED = "ignored"
"""Holds the ignored columns during inference, so that no role takes them."""

_TIME_NAME_SUFFIXES = ("time", "date", "timestamp", "edat", "edon", "时间", "日期")
_MOVIELENS_COLUMN_COUNT = 4
_MOVIELENS_SUFFIXES = (".data", ".base", ".test")

# Excel stores a time of day as a timestamp on its epoch date.
_TIME_OF_DAY_PATTERN = r"^(1899-12-3[01] |1900-01-01 )?\d\d?:\d\d(:\d\d(\.\d+)?)?\s*([AaPp][Mm])?$"
_TIMESTAMP_PATTERN = r"\d:\d\d(:\d\d)?|^\d{9}"  # A clock time, or a Unix time.
_MIDNIGHT_PATTERN = r"[ T]00:00:00(\.0+)?$"
_DATE_PATTERN = r"^\d{1,4}[-/年]\d\d?[-/月]\d"
_UNIX_SECONDS_PATTERN = r"^\d{9,10}$"
_STAR_RATING_PATTERN = r"^\d(\.\d)?$"


def infer_event_roles(
    source: RowSource, declared_roles: RoleMapping, ignored_columns: Set[str] = frozenset()
) -> RoleMapping:
    """Assign roles to the columns of an event log.

    Discount roles are included only as they are declared, even if empty. `DiscountColumns` infers the rest, and
    `infer_order_layout` decides which amounts belong to whole orders.

    Args:
        source: The log.
        declared_roles: The roles that the `columns` option or a source profile assigns. They are not inferred.
        ignored_columns: The columns that get no inferred role.

    Raises:
        InvalidInputError: If a required role has no column, or a role is ambiguous.
        InvalidParameterError: If a role has several columns that cannot be combined.
    """
    if not source.has_header and not declared_roles:
        return _infer_movielens_roles(source)
    roles = declared_roles.copy()
    _resolve_multi_column_roles(roles)
    for role, order_level_role in ORDER_LEVEL_ROLES.items():
        if roles.get(order_level_role) and role != "discount":
            roles.setdefault(role, [])
    if roles.get("list_amount") or roles.get("list_price"):
        roles.setdefault("amount" if roles.get("list_amount") else "price", [])
    roles[_IGNORED] = list(ignored_columns)
    _infer_roles_from_header(source, roles)
    del roles[_IGNORED]
    infer_identity_roles(source, roles, frozenset(ignored_columns))

    roles = {role: names for role, names in roles.items() if names or role in _ALL_DISCOUNT_ROLES}
    if not {"order", *PAID_ROLES} & roles.keys() and "status" not in declared_roles:
        roles = {role: names for role, names in roles.items() if role not in _ORDER_DETAIL_ROLES}
    if {"order_total", "item"} <= roles.keys() and not (find_order_key_columns(roles) or source.has_nested_lines):
        raise MissingRolesError(
            Message("{source}: an order total requires an order id column.", source=source.name),
            hint=Message("Specify it with {option}", option=create_column_option("order", "NAME")),
            parameter="columns",
            value=["order"],
        )
    _check_required_roles(source, roles, is_user_optional="user" in declared_roles)
    if "day" in roles and "time" not in roles | declared_roles and contains_dates(source, roles["day"][0]):
        roles["time"] = roles.pop("day")
    _remove_redundant_time_roles(source, roles)
    if "time" not in roles and "year" not in roles and "time" not in declared_roles:
        _check_unassigned_time_columns(source, roles)
    return roles


def _resolve_multi_column_roles(roles: RoleMapping) -> None:
    """Split two time columns into a date and a time of day. Otherwise only numbers and statuses can be combined."""
    if len(roles.get("time", [])) == 2:
        date_column, clock_column = roles["time"]
        roles["time"] = [date_column]
        roles["clock"] = [clock_column]
    for role, columns in roles.items():
        if len(columns) > 1 and role not in MULTI_COLUMN_ROLES:
            raise InvalidParameterError(
                Message("The {role} must come from a single column.", role=get_role_title(role)),
                hint=Message(
                    "Only numeric columns, status columns, or a date and a time of day can be combined with +."
                ),
                parameter="columns",
                value="+".join(columns),
            )


def _infer_roles_from_header(source: RowSource, roles: RoleMapping) -> None:
    """Add an entry, empty if no column matches, for each role that `roles` lacks."""
    may_infer_item = "item" not in roles
    # A column named "time" is a time of day if its values have no date.
    clock_names = (" ".join([TIMESTAMP_NAMES, *EVENT_COLUMN_NAMES["clock"]]),)
    clock_candidates = find_candidate_columns(get_unassigned_columns(source, roles), clock_names)
    clock_columns = [column for column in clock_candidates if _mostly_matches(source, column, _TIME_OF_DAY_PATTERN)]
    roles.setdefault("clock", clock_columns[:1])

    for role in EVENT_COLUMN_NAMES:
        if role in roles or role in _ALL_DISCOUNT_ROLES or role in IDENTITY_ROLES or role == "brand":
            continue
        if role == "time" and all(map(roles.get, DATE_COMPONENT_ROLES)):
            continue
        if role == "list_price" and (roles["price"] or roles.get("order_total")):
            continue
        candidates = find_plausible_columns(source, get_unassigned_columns(source, roles), role)
        if role == "time":
            candidates = _replace_incomplete_payment_time(source, get_unassigned_columns(source, roles), candidates)
        if role in _FIRST_MATCH_ROLES:
            candidates = candidates[:1]
        roles[role] = candidates if role in STATUS_ROLES else select_unique_column(source, role, candidates)

    if not roles["item"] and may_infer_item:
        roles["item"] = roles.pop("title")
        if not roles["item"]:
            candidates = find_candidate_columns(get_unassigned_columns(source, roles), ITEM_FALLBACK_NAMES)
            roles["item"] = select_unique_column(source, "item", candidates)
    if "brand" not in roles:  # Last, because a brand column may have become the item.
        roles["brand"] = find_plausible_columns(source, get_unassigned_columns(source, roles), "brand")[:1]


def find_plausible_columns(source: RowSource, columns: list[str], role: str, uses_last_key: bool = False) -> list[str]:
    """Return the best-named of `columns` whose values are plausible for `role`.

    A name may end in a time zone or a currency, as in "created_utc" and "amount_usd". With `uses_last_key`, a dotted
    path such as "lines.amount" matches by its last key.
    """
    names_by_column = {
        column: _remove_name_suffix(column.rpartition(".")[2] if uses_last_key else column, role) for column in columns
    }
    for group in EVENT_COLUMN_NAMES[role]:
        matching_names = find_candidate_columns(names_by_column.values(), (group,))
        matches = [
            column
            for column, name in names_by_column.items()
            if name in matching_names and has_plausible_values(source, column, role)
        ]
        if matches:
            return _select_event_times(matches) if role == "time" else matches
    return []


def _remove_name_suffix(column: str, role: str) -> str:
    if role == "time":
        return split_header_timezone(column)[0]
    return parse_money_header(column).name if role in MONEY_ROLES else column


def _select_event_times(columns: list[str]) -> list[str]:
    """Prefer the time of the order to that of its payment, which unpaid orders lack, and a stated time zone."""
    columns = [column for column in columns if not find_candidate_columns([column], (PAYMENT_TIME_NAMES,))] or columns
    names = {normalize_name(split_header_timezone(column)[0]) for column in columns}
    zoned_columns = [column for column in columns if split_header_timezone(column)[1]]
    return zoned_columns[:1] if zoned_columns and len(names) == 1 else columns


def _replace_incomplete_payment_time(source: RowSource, columns: list[str], candidates: list[str]) -> list[str]:
    """Prefer any other time in `columns` to a payment time with blanks, unless a status can explain the blanks."""
    payment_times = find_candidate_columns(candidates, (PAYMENT_TIME_NAMES,))
    if not payment_times or find_present_values(source.first_table[payment_times[0]]).all():
        return candidates
    if find_plausible_columns(source, columns, "status"):
        return candidates
    other_columns = [column for column in columns if column not in payment_times]
    return find_plausible_columns(source, other_columns, "time") or candidates


def _mostly_matches(source: RowSource, column: str, pattern: str) -> bool:
    sample = sample_values(source.first_table[column])
    return bool(pc.match_substring_regex(sample, pattern).true_count * 2 > len(sample))


def _remove_redundant_time_roles(source: RowSource, roles: RoleMapping) -> None:
    """Keep either a time column or year, month and day, plus a time of day only if the date has none."""
    redundant_roles: list[str] = []
    if "time" in roles:
        redundant_roles += DATE_COMPONENT_ROLES
        if _has_time_of_day(source, roles["time"][0]):
            redundant_roles += [*CLOCK_COMPONENT_ROLES, "clock"]
    elif not all(role in roles for role in DATE_COMPONENT_ROLES):
        redundant_roles += TIME_COMPONENT_ROLES
    if "clock" in roles or "hour" not in roles:
        redundant_roles += CLOCK_COMPONENT_ROLES
    for role in redundant_roles:
        roles.pop(role, None)


def _has_time_of_day(source: RowSource, column: str) -> bool:
    has_clock = _mostly_matches(source, column, _TIMESTAMP_PATTERN)
    return has_clock and not _mostly_matches(source, column, _MIDNIGHT_PATTERN)


def _check_unassigned_time_columns(source: RowSource, roles: RoleMapping) -> None:
    """Raise if a log without a time role has a column that looks like one, rather than silently ignoring it."""
    candidates = [
        column
        for column in get_unassigned_columns(source, roles)
        if contains_dates(source, column)
        and (normalize_name(split_header_timezone(column)[0]).endswith(_TIME_NAME_SUFFIXES) or not source.has_header)
    ]
    if candidates:
        raise InvalidInputError(
            Message(
                "{source}: no time column was recognized, but {columns} may contain the event time.",
                source=source.name,
                columns=join_list(candidates, "or", quoted=True),
            ),
            hint=Message(
                "If it does, specify {with_time}; to import without times, specify {without_time}",
                with_time=create_column_option("time", candidates[0]),
                without_time=create_column_option("time", ""),
            ),
            parameter="columns",
        )


def contains_dates(source: RowSource, column: str) -> bool:
    """Return whether most values of `column` in the first batch are dates."""
    return pa.types.is_temporal(source.first_table[column].type) or _mostly_matches(source, column, _DATE_PATTERN)


def _check_required_roles(source: RowSource, roles: RoleMapping, is_user_optional: bool = False) -> None:
    """Require users with some activity, or items in orders. With `is_user_optional`, items alone are enough."""
    has_users = bool(roles.keys() & IDENTITY_ROLES)
    has_items = "item" in roles
    if has_users and not has_items and find_candidate_columns(source.columns, CONTACT_COLUMN_NAMES):
        raise InvalidInputError(
            Message("{source} is a contact list, not an event log.", source=source.name),
            hint=Message("Import it with {command}.", command=create_ingest_command("contacts")),
            parameter="kind",
        )
    if has_users and _ACTIVITY_ROLES & roles.keys():
        return
    if has_items and (is_user_optional or "order" in roles):
        return
    if "order" in roles and roles.keys() & {*STATUS_ROLES, *REFUND_ROLES} and not roles.keys() & PAID_ROLES:
        return  # A list of refunded or canceled orders, which updates earlier imports.
    missing_roles = [role for role, is_present in (("user", has_users), ("item", has_items)) if not is_present]
    kind_hint = Message(
        "If the file is not an event log, use {command}, where KIND is users, items, tags, contacts or links.",
        command=create_ingest_command("KIND"),
    )
    raise build_missing_roles_error(source, missing_roles, extra_hint=kind_hint)


def _infer_movielens_roles(source: RowSource) -> RoleMapping:
    """Recognize the older, headerless MovieLens files: user, movie, rating or tag, and Unix time."""
    roles: RoleMapping = {}
    has_movielens_format = source.separator == "::" or PurePath(source.name).suffix in _MOVIELENS_SUFFIXES
    has_movielens_width = len(source.columns) == _MOVIELENS_COLUMN_COUNT
    # The columns of a file without a header are named by their 1-based positions.
    if has_movielens_format and has_movielens_width and _mostly_matches(source, "4", _UNIX_SECONDS_PATTERN):
        third_role = "rating" if _mostly_matches(source, "3", _STAR_RATING_PATTERN) else "tag"
        roles = {"user": ["1"], "item": ["2"], third_role: ["3"], "time": ["4"]}
    _check_required_roles(source, roles)
    return roles
