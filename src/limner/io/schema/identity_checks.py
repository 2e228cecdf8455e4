"""Checks the chosen id columns of a log against its rows, for ids that belong to an order, a cashier or a till."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, join_list
from limner.data.events.record import PERSONAL_ID_ROLES
from limner.data.identity.keys import build_identity_keys
from limner.errors import InvalidInputError
from limner.io.columns import combine_chunks, map_distinct_values, sample_values
from limner.io.schema.column_names import separate_words
from limner.io.schema.identity_headers import claims_uniqueness
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowSource

_MAX_COMPARED_ROWS = 50_000
_MIN_ORDER_COUNT = 3
_MIN_CUSTOMERS_PER_CASHIER = 2
_MAX_TILL_COUNT = 10
_MIN_SALES_PER_TILL = 2
_SALES_ROLES = ("order", "order_total", "amount", "list_amount", "price", "list_price")
_SALES_ACTION_PATTERN = r"(?i)purchase|sale|payment|order|refund|return|void|购买|消费|销售|支付|收款|退"
_POINT_OF_SALE_WORDS = re.compile(
    r"\b(cashier|till|terminal|tender|register (id|name|number|no)|staff|employee)\b|收银|机号"
)
_APP_USER_WORDS = re.compile(r"\b(user|uid|distinct)|用户")
_TILL_ID_PATTERN = r"(?i)^(pos|till|register|terminal|kiosk|counter|checkout|收银)"
_PERSONAL_DEVICE_PATTERN = r"^[0-9A-Fa-f-]{15,}$"  # A UUID, an Android id or an IMEI.


def check_user_column(source: RowSource, roles: RoleMapping, account_columns: Sequence[str]) -> None:
    """Raise if another column identifies the customer better than the inferred user column.

    Args:
        source: The log.
        roles: The inferred roles.
        account_columns: The columns whose names suggest a user id.
    """
    for user_column in roles["user"]:
        answers = [
            {"user": column}
            for column in account_columns
            if column != user_column and _is_better_account(source, roles, column)
        ]
        answers += [
            {"user": "", role: column}
            for role in ("email", "phone")
            for column in roles[role]
            if _is_better_contact(source, roles, role)
        ]
        if answers:
            raise create_user_column_error(source, answers, {"user": user_column})


def create_user_column_error(
    source: RowSource, answers: Sequence[Mapping[str, str]], default_answer: Mapping[str, str]
) -> InvalidInputError:
    """Return the error that asks which column identifies the customer.

    Args:
        source: The log.
        answers: The `columns` option for each column that may be better than the inferred one.
        default_answer: The `columns` option that confirms the inferred column, or the absence of one.
    """
    all_answers = [*answers, default_answer]
    columns = [column for answer in all_answers for column in answer.values() if column]
    return InvalidInputError(
        Message(
            "{source}: it is unclear whether {columns} identifies the customer.",
            source=source.name,
            columns=join_list(columns, "or", quoted=True),
        ),
        hint=Message(
            "Choose the id that stays the same across all orders of a customer: {option}",
            option=join_list([Option("columns", dict(answer)) for answer in all_answers], "or"),
        ),
        parameter="columns",
    )


def is_till_column(source: RowSource, roles: RoleMapping, column: str) -> bool:
    """Return whether a device column holds the store's tills, whose anonymous sales belong to no known customer."""
    if not any(map(roles.get, _SALES_ROLES)):
        return False
    if any(_POINT_OF_SALE_WORDS.search(separate_words(name)) for name in source.columns):
        return True
    if not _is_sales_log(source, roles):
        return False
    if roles.get("store"):
        return True
    personal_roles = [role for role in PERSONAL_ID_ROLES if roles[role]]
    if not personal_roles:
        return False
    sample = sample_values(source.first_table[column])
    role = personal_roles[0]
    # An app has users, each with a device of their own, whereas a store has customers or members.
    is_app_log = bool(_APP_USER_WORDS.search(separate_words(roles[role][0])))
    if pc.match_substring_regex(sample, _TILL_ID_PATTERN).true_count:
        return True
    has_few_devices = _count_distinct(sample) <= min(_MAX_TILL_COUNT, len(sample) // _MIN_SALES_PER_TILL)
    if not is_app_log and (has_few_devices or pc.match_substring_regex(sample, _PERSONAL_DEVICE_PATTERN).false_count):
        return True
    pairs = _find_distinct_pairs(source, ("device", column), (role, roles[role][0]))
    return len(pairs) >= _MIN_CUSTOMERS_PER_CASHIER * max(_count_distinct(pairs["first"]), 1)


def _is_sales_log(source: RowSource, roles: RoleMapping) -> bool:
    """Return whether the rows are only sales and returns, rather than behavior that includes some."""
    if not any(map(roles.get, _SALES_ROLES)):
        return False
    samples = [sample_values(source.first_table[column]) for column in roles.get("action", [])]
    return not any(pc.match_substring_regex(sample, _SALES_ACTION_PATTERN).false_count for sample in samples)


def _is_better_account(source: RowSource, roles: RoleMapping, column: str) -> bool:
    (user_column,) = roles["user"]
    pairs = _find_distinct_pairs(source, ("user", user_column), ("user", column))
    user_count = _count_distinct(pairs["first"])
    other_count = _count_distinct(pairs["second"])
    if claims_uniqueness(column) and not claims_uniqueness(user_column):
        return bool(pc.any(pc.not_equal(pairs["first"], pairs["second"])).as_py())
    if not _is_sales_log(source, roles):
        return False
    if 1 < other_count < user_count:
        return _is_unique_per_order(source, roles)
    # In the sales of a store, the "user" may be the cashier, who serves several customers.
    return 0 < _MIN_CUSTOMERS_PER_CASHIER * user_count <= other_count


def _is_better_contact(source: RowSource, roles: RoleMapping, role: str) -> bool:
    """Return whether each order has its own user id, while several contacts repeat. A store's address is only one."""
    if not _is_sales_log(source, roles) or not _is_unique_per_order(source, roles):
        return False
    pairs = _find_distinct_pairs(source, ("user", roles["user"][0]), (role, roles[role][0]))
    user_counts = pairs["second"].value_counts().field("counts")
    return bool(pc.greater(user_counts, 1).true_count > 1)


def _is_unique_per_order(source: RowSource, roles: RoleMapping) -> bool:
    """Return whether no user id has two orders. Without an order column, each row is an order."""
    user = ("user", roles["user"][0])
    if roles.get("order"):
        users = _find_distinct_pairs(source, user, ("user", roles["order"][0]))["first"]
    else:
        users = _read_keys(source, *user).drop_null()
    return _MIN_ORDER_COUNT <= len(users) == _count_distinct(users)


def _find_distinct_pairs(source: RowSource, first: tuple[str, str], second: tuple[str, str]) -> pa.Table:
    """Return the distinct pairs of keys, as `first` and `second`, of two columns that are given as (role, name)."""
    pairs = pa.table({"first": _read_keys(source, *first), "second": _read_keys(source, *second)}).drop_null()
    return pairs.group_by(["first", "second"]).aggregate([])


def _read_keys(source: RowSource, role: str, column: str) -> pa.Array:
    values = combine_chunks(source.first_table[column][:_MAX_COMPARED_ROWS])
    return map_distinct_values(values, lambda ids: build_identity_keys(role, ids)).values


def _count_distinct(values: pa.Array | pa.ChunkedArray) -> int:
    return len(values.unique())
