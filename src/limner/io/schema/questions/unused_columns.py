"""Examines each unused column of a log with purchases, and asks about one that could change the totals.

Assigning the role in the `columns` option answers a question, even if the role is assigned to no column.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, join_list, join_sentences
from limner.data.events.record import IDENTITY_ROLES
from limner.errors import InvalidInputError
from limner.io.columns import (
    combine_chunks,
    find_present_values,
    match_values,
    normalize_text,
    sample_values,
    to_bool_array,
)
from limner.io.parsing.currency_symbols import find_currency_codes
from limner.io.parsing.numbers import REFUND_ROLES, assume_decimal_point, parse_numbers
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.schema.column_names import ORDER_LEVEL_ROLES, normalize_name
from limner.io.schema.event_roles import STATUS_ROLES, contains_dates
from limner.io.schema.order_layout import is_net_of_refunds, is_total_name
from limner.io.schema.order_statuses import EXCLUDING_STATES, FALSE_WORDS, OrderState
from limner.io.schema.plausible_values import are_flags, are_mostly_numbers, has_plausible_values
from limner.io.schema.questions.amounts import (
    check_amount_column,
    check_minor_units,
    check_purchase_amounts,
    check_unit_column,
    check_unit_price,
)
from limner.io.schema.questions.column_meanings import (
    AMOUNT_MEANINGS,
    ColumnMeaning,
    guess_column_meaning,
    may_name_customer,
)
from limner.io.schema.questions.context import QuestionContext, create_answer, create_question
from limner.io.schema.questions.discounts import check_discount_column, check_discounted_amount
from limner.io.schema.roles import get_unassigned_columns

_MAX_CATEGORY_COUNT = 50
"""A column with more distinct values holds neither statuses nor currencies."""

_MAX_EXAMPLE_COUNT = 4

_GENERIC_NUMBER_PATTERN = r"(?i)value|sum|^total$"
"""Outside a log of purchases, such names usually hold scores and counts."""

_LIKELY_PAID_MEANINGS = (ColumnMeaning.PAYMENT, ColumnMeaning.PAID_AMOUNT)

_COMBINED_ROLES = (*STATUS_ROLES, "tax")
"""Roles for which several columns in question complement each other, such as is_test and is_deleted."""

_STATUS_VALUE_PATTERNS = {
    "state": r"^-?\d$",
    **dict.fromkeys(("mode", "env", "environment"), r"(?i)^(test|sandbox|staging|dev|live|prod|production)$"),
}

_NUMERIC_ROLES_BY_MEANING = {
    ColumnMeaning.QUANTITY: "quantity",
    ColumnMeaning.SHIPPING: "shipping",
    ColumnMeaning.TAX: "tax",
}

_TEMPLATES_BY_ROLE = {
    **dict.fromkeys(
        ("refund", "refund_status", "returned_quantity"),
        Message('{source}: column "{column}" may record refunds: {values}.'),
    ),
    "cancelled": Message('{source}: column "{column}" may mark canceled orders: {values}.'),
    "paid": Message('{source}: orders without a value in column "{column}" may be unpaid.'),
    "action": Message('{source}: column "{column}" may mark returns: {values}.'),
    "quantity": Message('{source}: column "{column}" may be the quantity, by which the price must be multiplied.'),
    **dict.fromkeys(
        ("shipping", "tax"),
        Message('{source}: column "{column}" may be shipping or tax that the amount includes, which is not spend.'),
    ),
    "currency": Message('{source}: column "{column}" may be the currency of the amounts: {values}.'),
    "user": Message('{source}: column "{column}" may identify the customer.'),
    "status": Message('{source}: column "{column}" may be an order status: {values}.'),
}


def check_unused_columns(context: QuestionContext) -> None:
    """Raise the first open question as an `InvalidInputError`, whose hint has one option per answer.

    The message also names the other columns in question, because one answer may settle them all.
    """
    meanings = {
        column: guess_column_meaning(column) for column in get_unassigned_columns(context.source, context.roles)
    }
    check_purchase_amounts(context, [column for column, meaning in meanings.items() if meaning in AMOUNT_MEANINGS])
    questions: dict[str, InvalidInputError] = {}
    columns_by_role: dict[str, list[str]] = {}
    # The likeliest amount paid is asked about first.
    for column in sorted(meanings, key=lambda name: meanings[name] not in _LIKELY_PAID_MEANINGS):
        meaning = meanings[column]
        if column in context.schema.profile.ignored_columns:
            continue
        try:
            role = _examine_column(context, column, meaning)
        except InvalidInputError as question:
            questions[column] = question
            continue
        if role and not context.is_declared(role):
            columns_by_role.setdefault(role, []).append(column)
    for role, columns in columns_by_role.items():
        questions |= dict.fromkeys(columns, _create_role_question(context, columns, role))
    if questions:
        first_column, *other_columns = questions
        first_question = questions[first_column]
        if not other_columns:
            raise first_question
        note = Message("Also check {columns}.", columns=join_list(other_columns, "and", quoted=True))
        raise InvalidInputError(
            join_sentences(first_question.message, note), hint=first_question.hint, parameter="columns"
        )
    check_discounted_amount(context)
    check_unit_price(context)
    check_minor_units(context)


def _examine_column(context: QuestionContext, column: str, meaning: ColumnMeaning | None) -> str | None:
    """Raise a question about an amount or a discount, or else return the role that `column` may have."""
    if may_name_customer(column) and not (context.roles.keys() & IDENTITY_ROLES or context.schema.profile.title):
        return "user" if len(context.get_counted_values(column)) > 1 else None
    if meaning is ColumnMeaning.UNRELATED:
        return None
    check_unit_column(context, column)
    if meaning in AMOUNT_MEANINGS:
        check_amount_column(context, column, meaning)
    elif meaning is ColumnMeaning.DISCOUNT:
        check_discount_column(context, column)
    return _guess_role(context, column, meaning)


def check_unrecognized_amounts(context: QuestionContext) -> None:
    """Raise a question if a log of generic interactions has a column that may be an amount, which implies purchases."""
    if context.paid_role or context.roles.keys() & {"action", "rating", "tag", "query"}:
        return
    for column in get_unassigned_columns(context.source, context.roles):
        meaning = guess_column_meaning(column)
        if meaning in AMOUNT_MEANINGS and not re.search(_GENERIC_NUMBER_PATTERN, column):
            check_amount_column(context, column, meaning)


def _guess_role(context: QuestionContext, column: str, meaning: ColumnMeaning | None) -> str | None:
    """Return the role, other than an amount, in which `column` would change the totals."""
    values = sample_values(context.source.first_table[column])
    if not len(values):
        return None
    if meaning in (ColumnMeaning.REFUND, ColumnMeaning.RETURNED_QUANTITY):
        return _guess_refund_role(context, column, meaning)
    if meaning is ColumnMeaning.VALIDITY and are_flags(values):
        return "paid" if _has_unpaid_orders(context, column) else None
    if meaning is ColumnMeaning.CANCELLATION_REASON:
        return "cancelled" if "status" not in context.roles and len(context.get_nonzero_values(column)) else None
    if meaning in (ColumnMeaning.PAYMENT, ColumnMeaning.CANCELLATION) and (
        are_flags(values) or contains_dates(context.source, column)
    ):
        if meaning is ColumnMeaning.CANCELLATION:
            return "cancelled" if len(context.get_nonzero_values(column)) else None
        return "paid" if "status" not in context.roles and _has_unpaid_orders(context, column) else None

    if meaning in _NUMERIC_ROLES_BY_MEANING and are_mostly_numbers(values):
        role = _NUMERIC_ROLES_BY_MEANING[meaning]
        return role if _is_missing_component(context, column, role) else None

    if _has_status_values(column, values):
        return "status"
    is_named = meaning in (ColumnMeaning.STATUS, ColumnMeaning.CURRENCY)
    values = values.unique()
    if len(values) > _MAX_CATEGORY_COUNT or (not is_named and are_mostly_numbers(values)):
        return None
    if meaning is ColumnMeaning.CURRENCY or _are_currency_codes(values):
        return "currency" if context.paid_role and "currency" not in context.roles else None
    if "action" not in context.roles and _marks_positive_returns(context, column):
        return "action"
    return "status" if _may_exclude_orders(context, column, meaning) else None


def _has_status_values(column: str, values: pa.Array) -> bool:
    """Return whether a column whose name has several meanings, such as "state", has the values of a status."""
    pattern = _STATUS_VALUE_PATTERNS.get(normalize_name(column))
    if pattern is None or len(values.unique()) == 1:
        return False
    return bool(pc.all(pc.match_substring_regex(values, pattern)).as_py())


def _guess_refund_role(context: QuestionContext, column: str, meaning: ColumnMeaning) -> str | None:
    amount_roles = (*REFUND_ROLES, "returned_quantity")
    if context.is_declared(*amount_roles) or not context.roles.keys().isdisjoint(amount_roles):
        return None
    values = context.get_nonzero_values(column)
    if not len(values):
        return None
    if contains_dates(context.source, column):
        return "cancelled"
    if meaning is ColumnMeaning.RETURNED_QUANTITY:
        return "returned_quantity"
    if not are_flags(values) and not parse_numbers(values, assume_decimal_point).is_invalid.all():
        sample = context.schema.sample
        refunds = np.abs(sample.parse_numbers([column], default=0))
        order_refunds = sample.sum_by_order(refunds, is_order_level=sample.is_constant_within_orders(refunds))
        discount_columns = context.schema.layout.order_level_discounts
        return None if is_net_of_refunds(sample, context.roles, discount_columns, order_refunds) else "refund"
    states = (context.resolver.resolve_status(value, "refund") for value in values[:_MAX_CATEGORY_COUNT].to_pylist())
    return "refund_status" if any(state & (OrderState.REFUNDED | OrderState.UNKNOWN) for state in states) else None


def _is_missing_component(context: QuestionContext, column: str, role: str) -> bool:
    """Return whether the amounts would change if `column` had the role "quantity", "shipping" or "tax"."""
    paid_role = context.paid_role
    # A second tax adds to the first, unless that is their total.
    adds_to_used_tax = role == "tax" and not re.search(
        r"(?i)total|taxes", " ".join([column, *context.roles.get(role, [])])
    )
    if (
        not paid_role
        or (role in context.roles and not adds_to_used_tax)
        or not has_plausible_values(context.source, column, role)
    ):
        return False
    values = context.get_nonzero_values(column)
    if role == "quantity":
        return paid_role in ("price", "list_price") and values.to_pylist() not in ([], ["1"])
    order_level_role = ORDER_LEVEL_ROLES[role]
    if any(
        context.source.first_table[name].equals(context.source.first_table[column])
        for name in context.roles.get(role, [])
    ):
        return False
    if order_level_role in context.roles or context.is_declared(order_level_role) or not len(values):
        return False
    return paid_role == "order_total" or is_total_name(context.roles[paid_role][0])


def _marks_positive_returns(context: QuestionContext, column: str) -> bool:
    """Return whether `column` has a value such as "refund" in rows that no negative number makes returns."""
    actions = build_action_mapping({})
    values = context.get_counted_values(column).to_pylist()
    return_values = [value for value in values if actions.get(normalize_action_value(value)) == "return"]
    is_status = any(context.resolver.resolve_status(value, "order") is OrderState.REFUNDED for value in return_values)
    if not return_values or is_status:
        return False
    sample = context.schema.sample
    is_marked = match_values(normalize_text(combine_chunks(sample.table[column])), return_values)
    signed_roles = ("quantity", context.paid_role or "")
    is_negative = np.any([sample.parse_numbers(context.roles.get(role, [])) < 0 for role in signed_roles], axis=0)
    return not (is_marked.any() and is_negative[is_marked].all())


def _has_unpaid_orders(context: QuestionContext, column: str) -> bool:
    """Return whether some order with an amount has no payment time or flag on any of its lines."""
    sample = context.schema.sample
    values = normalize_text(combine_chunks(sample.table[column]))
    is_paid = to_bool_array(values.is_valid()) & ~to_bool_array(pc.is_in(pc.utf8_lower(values), pa.array(FALSE_WORDS)))
    is_order_line = context.is_counted[: len(values)]
    for role in context.roles.keys() & {context.paid_role, "order", "time"}:  # Skips blank rows and totals.
        is_order_line = is_order_line & find_present_values(sample.table[context.roles[role][0]])
    if context.paid_role:
        is_order_line = is_order_line & (sample.parse_numbers(context.roles[context.paid_role]) != 0)
    return bool(np.setdiff1d(sample.order_codes[is_order_line], sample.order_codes[is_paid]).size)


def _are_currency_codes(values: pa.Array) -> bool:
    has_code_format = not pc.match_substring_regex(values, "^[A-Z]{3}$").false_count
    return has_code_format and all(map(find_currency_codes, values.to_pylist()))


def _may_exclude_orders(context: QuestionContext, column: str, meaning: ColumnMeaning | None) -> bool:
    """Return whether `column`, read as a status, could exclude an order that counts so far."""
    values = context.get_counted_values(column)[:_MAX_CATEGORY_COUNT].to_pylist()
    states = [context.resolver.resolve_status(value, "order") for value in values]
    has_exclusions = any(state & EXCLUDING_STATES for state in states)
    unknown_count = states.count(OrderState.UNKNOWN)
    if meaning is ColumnMeaning.STATUS:
        return has_exclusions or (unknown_count > 0 and len(states) > 1)
    return has_exclusions and (meaning is ColumnMeaning.FULFILLMENT_STATUS or unknown_count * 2 <= len(states))


def _create_role_question(context: QuestionContext, columns: list[str], role: str) -> InvalidInputError:
    column = columns[0]
    new_columns = columns if role in _COMBINED_ROLES else [column]
    used_columns = context.roles.get(role, [])
    examples = join_list(context.get_counted_values(column)[:_MAX_EXAMPLE_COUNT].to_pylist())
    return create_question(
        _TEMPLATES_BY_ROLE[role].with_arguments(source=context.source.name, column=column, values=examples),
        Message("To use it, specify {option}", option=create_answer(**{role: "+".join([*used_columns, *new_columns])})),
        Message("To ignore it, specify {option}", option=create_answer(**{role: "+".join(used_columns)})),
    )
