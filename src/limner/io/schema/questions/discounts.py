"""Asks whether a discount has yet to be deducted from the price or the amount in use."""

import numpy as np

from limner.common.i18n import Message
from limner.io.parsing.numbers import MONEY_TOLERANCE
from limner.io.schema.column_names import DISCOUNT_UNIT_ROLES, EVENT_COLUMN_NAMES, SUBTOTAL_NAMES
from limner.io.schema.order_layout import is_paid_amount_name
from limner.io.schema.plausible_values import are_flags, are_mostly_numbers
from limner.io.schema.questions.context import QuestionContext, create_answer, create_question
from limner.io.schema.roles import find_candidate_columns

_LIST_ROLES = {"price": "list_price", "amount": "list_amount"}
"""For each role from which no discount is deducted, the role from which it is."""

_GROSS_TOTAL_NAMES = "订单金额 订单总额 订单总金额 总价"
"""Chinese platforms give these names to the amount before discounts."""

_NET_PRICE_NAMES = EVENT_COLUMN_NAMES["price"][:1]


def check_discounted_amount(context: QuestionContext) -> None:
    """Raise a question if nothing shows whether the price or amount in use is before or after the discount."""
    for discount_column in context.roles.get("discount", []):
        _check_deduction(context, discount_column, {})


def check_discount_column(context: QuestionContext, column: str) -> None:
    """Raise a question if the unused `column` may be a discount that has not been deducted."""
    if "discount" in context.roles or context.is_declared("discount", "order_discount", *DISCOUNT_UNIT_ROLES):
        return
    values = context.get_nonzero_values(column)
    if not are_flags(values) and are_mostly_numbers(values):
        _check_deduction(context, column, {"discount": column})


def _check_deduction(context: QuestionContext, discount_column: str, discount_roles: dict[str, str]) -> None:
    """Raise the question. `discount_roles` are the assignments that deducting `discount_column` requires."""
    role = context.paid_role
    if role is None or context.is_declared(role) or not len(context.get_nonzero_values(discount_column)):
        return
    column = context.roles[role][0]
    if role == "order_total":
        _check_gross_order_total(context, column, discount_column)
    if role not in _LIST_ROLES:
        return
    if role == "price":
        if find_candidate_columns([column], _NET_PRICE_NAMES):
            return
        template = Message('{source}: column "{column}" may be the price before or after the discount in "{discount}".')
        answer = Message("If it is the unit price that was paid, specify {option}", option=create_answer(price=column))
    else:
        if not _may_be_list_amount(context, column, discount_column):
            return
        template = Message(
            '{source}: column "{column}" may be the amount before or after the discount in "{discount}".'
        )
        answer = Message("If it is what was paid for the line, specify {option}", option=create_answer(amount=column))
    raise create_question(
        template.with_arguments(source=context.source.name, column=column, discount=discount_column),
        Message(
            "If the discount must be deducted from it, specify {option}",
            option=create_answer(**{_LIST_ROLES[role]: column}, **discount_roles),
        ),
        answer,
    )


def _check_gross_order_total(context: QuestionContext, column: str, discount_column: str) -> None:
    """Raise a question if an order total is named like one before discounts, and no line values can confirm it."""
    has_line_values = not context.roles.keys().isdisjoint(("amount", "price", "list_price"))
    if has_line_values or context.is_declared("amount") or not find_candidate_columns([column], (_GROSS_TOTAL_NAMES,)):
        return
    raise create_question(
        Message(
            '{source}: column "{column}" may be the amount before or after the discount in "{discount}".',
            source=context.source.name,
            column=column,
            discount=discount_column,
        ),
        Message("If it is what was paid for the order, specify {option}", option=create_answer(order_total=column)),
        Message("Otherwise, export the orders again with the amount paid."),
    )


def _may_be_list_amount(context: QuestionContext, column: str, discount_column: str) -> bool:
    """Return whether the amount is quantity × price on the discounted lines or, without prices, is a subtotal."""
    price_columns = context.roles.get("price", [])
    if is_paid_amount_name(column) or "net" in column.casefold():
        return False
    if find_candidate_columns(price_columns, _NET_PRICE_NAMES):
        return False
    sample = context.schema.sample
    list_amounts = sample.compute_list_amounts(context.roles)
    if np.isnan(list_amounts).all():
        return bool(find_candidate_columns([column], (SUBTOTAL_NAMES, _GROSS_TOTAL_NAMES)))
    discounts = np.abs(sample.parse_numbers([discount_column], default=0))
    differences = np.abs(sample.parse_numbers([column]) - list_amounts)[discounts > 0]
    is_full_price_rate = (
        bool(np.isin(discounts, (0, 1, 10)).all())
        and context.schema.discount_columns.units.get(discount_column) == "paid"
    )
    return bool(len(differences) and (differences <= MONEY_TOLERANCE).all()) and not is_full_price_rate
