"""Asks whether another column, or another unit of the amount, gives what the buyer paid."""

import re
from itertools import product

import numpy as np
import pyarrow.compute as pc

from limner.common.i18n import Message, Option
from limner.errors import InvalidInputError
from limner.io.columns import combine_chunks, normalize_text, sample_values
from limner.io.parsing.numbers import CHARGE_ROLES, PAID_ROLES, REFUND_ROLES, Float64Array
from limner.io.schema.event_roles import contains_dates
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.order_keys import encode_keys
from limner.io.schema.order_layout import is_paid_amount_name, sum_discounts_by_order, sum_role_by_order
from limner.io.schema.plausible_values import are_flags, are_mostly_numbers
from limner.io.schema.questions.column_meanings import ColumnMeaning
from limner.io.schema.questions.context import QuestionContext, create_answer, create_question

_AMOUNT_ROLES = ("order_total", "amount")
_UNIT_PRICE_NAME_PATTERN = r"(?i)^(?!.*(total|总)).*(price|价)"
_PAYOUT_NAME_PATTERN = r"(?i)^(net.?amount|grand.?total)"
"""Some platforms give these names to what the seller receives after fees."""
_UNIT_NAME_PATTERN = r"(?i)unit|denomination|单位"
_MINOR_UNIT_PATTERN = r"(?i)^(cents?|pence|fen|分|minor([ _]units?)?)$"
_STRIPE_ID_PATTERN = r"^(ch|pi|py)_"
_PRICE_RELATIVE_TOLERANCE = 0.02
_MIN_EXPLAINED_ORDER_FRACTION = 0.995
_ROUNDING_TOLERANCE = 0.051
"""Rounding each line of an order to cents may move its total by a few."""


def check_amount_column(context: QuestionContext, column: str, meaning: ColumnMeaning) -> None:
    """Raise a question if the unused `column` holds amounts that the amount in use does not explain."""
    paid_role = context.paid_role
    used_columns = context.roles[paid_role] if paid_role else []
    has_amount = paid_role in _AMOUNT_ROLES
    if context.is_declared(*_AMOUNT_ROLES, "list_amount"):
        return
    if has_amount and not re.search(_PAYOUT_NAME_PATTERN, used_columns[0]):
        is_weaker_candidate = meaning is ColumnMeaning.AMOUNT or is_paid_amount_name(used_columns[0])
        if is_weaker_candidate:
            return
    sample = context.schema.sample
    values = sample_values(sample.table[column])
    if are_flags(values) or not are_mostly_numbers(values) or contains_dates(context.source, column):
        return
    numbers = sample.parse_numbers([column])
    if paid_role and _restates_used_amount(context, paid_role, numbers):
        return

    answers = _list_answers(context, column, numbers)
    source = context.source.name
    if not paid_role:
        raise _create_missing_amount_question(source, column, answers)
    current_option = create_answer(**{paid_role: "+".join(used_columns)}) if has_amount else create_answer(amount="")
    raise create_question(
        Message(
            '{source}: column "{column}" may be the amount paid, and it disagrees with "{used}".',
            source=source,
            column=column,
            used=used_columns[0],
        ),
        *answers,
        Message('To keep using "{used}", specify {option}', used=used_columns[0], option=current_option),
    )


def check_purchase_amounts(context: QuestionContext, columns: list[str]) -> None:
    """Raise a question if only other events have the amount in use, and purchases have one of the unused `columns`."""
    if "action" not in context.roles or context.is_declared("amount"):
        return
    used_columns = [column for role in PAID_ROLES for column in context.roles.get(role, [])]
    if not used_columns or any(map(context.has_values_in_purchases, used_columns)):
        return
    for column in filter(context.has_values_in_purchases, columns):
        if are_mostly_numbers(sample_values(context.source.first_table[column])):
            answers = _list_answers(context, column, context.schema.sample.parse_numbers([column]))
            raise _create_missing_amount_question(context.source.name, column, answers)


def _create_missing_amount_question(source_name: str, column: str, answers: list[Message]) -> InvalidInputError:
    return create_question(
        Message(
            '{source}: no amount column was recognized, but "{column}" may be the amount paid.',
            source=source_name,
            column=column,
        ),
        *answers,
        Message("To import without amounts, specify {option}", option=create_answer(amount="")),
    )


def check_unit_price(context: QuestionContext) -> None:
    """Raise a question if an item's price grows with its quantity, as a line amount does."""
    roles = context.roles
    if context.paid_role != "price" or not {"item", "quantity"} <= roles.keys() or context.is_declared("price"):
        return
    sample = context.schema.sample
    prices = sample.parse_numbers(roles["price"])
    quantities = sample.parse_numbers(roles["quantity"])
    is_compared = (prices > 0) & (quantities > 0)
    item_codes = encode_keys(normalize_text(combine_chunks(sample.table[roles["item"][0]])))[is_compared]
    # Each line is compared with the first line of its item.
    _, first_indices, item_indices = np.unique(item_codes, return_index=True, return_inverse=True)
    prices = prices[is_compared]
    quantities = quantities[is_compared]
    quantity_ratios = quantities / quantities[first_indices][item_indices]
    price_ratios = prices / prices[first_indices][item_indices]
    is_proportional = np.isclose(price_ratios, quantity_ratios, rtol=_PRICE_RELATIVE_TOLERANCE)
    is_informative = ~np.isclose(quantity_ratios, 1, rtol=2 * _PRICE_RELATIVE_TOLERANCE)
    if (is_proportional & is_informative).sum() * 2 > is_informative.sum():
        column = roles["price"][0]
        raise create_question(
            Message(
                '{source}: column "{column}" grows with the quantity, so it may be the line amount.',
                source=context.source.name,
                column=column,
            ),
            Message("If it is what was paid for the line, specify {option}", option=create_answer(amount=column)),
            Message("If it is the unit price that was paid, specify {option}", option=create_answer(price=column)),
        )


def check_unit_column(context: QuestionContext, column: str) -> None:
    """Raise a question if the unused `column` says that amounts are in a minor unit, such as cents."""
    paid_role = context.paid_role
    if paid_role is None or context.is_declared(paid_role) or not re.search(_UNIT_NAME_PATTERN, column):
        return
    used_column = context.roles[paid_role][0]
    has_minor_units = pc.match_substring_regex(context.get_counted_values(column), _MINOR_UNIT_PATTERN).true_count
    if has_minor_units and parse_money_header(used_column).scale == 1:
        raise create_question(
            Message(
                '{source}: column "{column}" says that "{used}" may be in cents.',
                source=context.source.name,
                column=column,
                used=used_column,
            ),
            Message('If all its amounts are, rename it to "{name}".', name=used_column + " (cents)"),
            Message(
                'To keep using "{used}", specify {option}',
                used=used_column,
                option=create_answer(**{paid_role: used_column}),
            ),
        )


def check_minor_units(context: QuestionContext) -> None:
    """Raise a question if Stripe's ids stand beside whole amounts in a layout that no source profile knows."""
    if context.paid_role != "amount" or context.schema.profile.title or context.is_declared("amount"):
        return
    table = context.source.first_table
    column = context.roles["amount"][0]
    if "id" not in table.column_names or parse_money_header(column).scale != 1:
        return
    has_stripe_ids = pc.all(pc.match_substring_regex(sample_values(table["id"]), _STRIPE_ID_PATTERN)).as_py()
    if has_stripe_ids and pc.all(pc.utf8_is_decimal(sample_values(table[column]))).as_py():
        raise create_question(
            Message(
                '{source}: column "{column}" may be in cents, as in the API of Stripe.',
                source=context.source.name,
                column=column,
            ),
            Message("If it is in cents, specify {option}", option=Option("source_profile", "stripe_api")),
            Message('To keep using "{used}", specify {option}', used=column, option=create_answer(amount=column)),
        )


def _list_answers(context: QuestionContext, column: str, numbers: Float64Array) -> list[Message]:
    """Return an answer for each way in which `column` could be what was paid."""
    order_answer = Message(
        "If it is what was paid for the order, specify {option}", option=create_answer(order_total=column)
    )
    line_answer = Message("If it is what was paid for the line, specify {option}", option=create_answer(amount=column))
    if column in context.source.order_level_columns:
        return [order_answer]
    if re.search(_UNIT_PRICE_NAME_PATTERN, column) and context.paid_role not in _AMOUNT_ROLES:
        option = create_answer(price=column, amount="")
        return [Message("If it is the unit price that was paid, specify {option}", option=option)]
    return [order_answer, line_answer] if context.schema.sample.is_constant_within_orders(numbers) else [line_answer]


def _restates_used_amount(context: QuestionContext, paid_role: str, numbers: Float64Array) -> bool:
    """Return whether `numbers` are all zero, or equal the amount in use, give or take its known components.

    They are tried as line amounts, as order totals and as unit prices.
    """
    sample = context.schema.sample
    roles = context.roles
    if paid_role in _AMOUNT_ROLES:
        used_totals = sum_role_by_order(sample, roles, paid_role)
    else:
        used_totals = np.abs(sample.sum_by_order(sample.compute_list_amounts(roles), is_order_level=False))
    is_counted_order = np.bincount(sample.order_codes, ~context.is_counted[: len(numbers)]) == 0
    quantities = sample.parse_numbers(roles.get("quantity", []), default=1)
    components = _compute_components(context)
    for line_values, is_order_level in ((numbers, False), (numbers, True), (numbers * quantities, False)):
        totals = np.abs(sample.sum_by_order(line_values, is_order_level))
        is_compared = is_counted_order & ~np.isnan(totals) & ~np.isnan(used_totals)
        if not totals[is_compared].any():
            return True
        for selection in product((0, 1), repeat=len(components)):
            residuals = (totals - used_totals - np.array(selection) @ components)[is_compared]
            if np.mean(np.abs(residuals) <= _ROUNDING_TOLERANCE) >= _MIN_EXPLAINED_ORDER_FRACTION:
                return True
    return False


def _compute_components(context: QuestionContext) -> Float64Array:
    """Return what may harmlessly separate another amount from the one in use, with shape (components, orders)."""
    sample = context.schema.sample
    layout = context.schema.layout
    roles = layout.roles
    discounts = sum_discounts_by_order(sample, roles, layout.order_level_discounts)
    components = [-discounts if context.paid_role == "list_price" else discounts]
    for role in roles.keys() & {*CHARGE_ROLES, *REFUND_ROLES}:
        is_deducted = role in REFUND_ROLES or role in layout.included_charges
        totals = sum_role_by_order(sample, roles, role)
        components.append(-totals if is_deducted else totals)
    return np.array(components)
