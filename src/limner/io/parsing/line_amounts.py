"""Computes what the buyer paid for the goods on each order line.

The amount is the line's portion of the order total, or else its own amount, or else its list amount. Shipping and tax
that the log states separately are not part of it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from limner.data.events.actions import TRANSACTION_ACTIONS
from limner.io.columns import match_values
from limner.io.parsing.discounts import DISCOUNT_ROLES, DiscountParser
from limner.io.parsing.numbers import CHARGE_ROLES, ROUNDING_DECIMALS, Float64Array
from limner.io.parsing.rejects import RejectCollector
from limner.io.schema.order_layout import OrderLayout

CHARGES_COLUMN = "charges"
"""The column of a parsed batch with each line's shipping and tax. The audit sums it, and it is not stored."""

Allocator = Callable[[Float64Array], Float64Array]
"""Maps an amount that is repeated on all lines of each order to each line's portion of it."""

WEIGHT_ROLES = ("amount", "list_amount", "price", "list_price", "quantity", "shipping", "tax")
"""The roles that `compute_line_weights` uses."""

_CONSUMED_ROLES = ("order_total", "list_amount", "list_price", "order_refund", "returned_quantity", *CHARGE_ROLES)


def compute_line_weights(numbers: dict[str, Float64Array], layout: OrderLayout, line_count: int) -> Float64Array:
    """Return the value of each line, in proportion to which order-level amounts are allocated.

    Args:
        numbers: The values of those `WEIGHT_ROLES` that the log has.
        layout: The layout of the log.
        line_count: The number of lines.
    """
    weights = _coalesce_values(numbers.get("amount"), _compute_list_amounts(numbers))
    if weights is None:
        return np.nan_to_num(numbers.get("quantity", np.ones(line_count)), nan=1)
    if "order_total" in layout.roles:
        # A line's own shipping and tax are deducted from its portion, so the portion must cover them.
        for role in layout.included_charges & numbers.keys():
            weights = weights + np.copysign(np.nan_to_num(numbers[role]), weights)
    return weights


def compute_line_amounts(
    columns: dict[str, pa.Array],
    layout: OrderLayout,
    allocate_to_lines: Allocator,
    discount_parser: DiscountParser,
    rejects: RejectCollector,
) -> None:
    """Replace the money roles in `columns` by each line's `amount`, `refund`, discounts and `CHARGES_COLUMN`.

    The refund is not deducted yet. If the log has only a quantity and a price, `normalize_transactions` multiplies
    them.
    """
    needs_amounts = columns.keys() & _CONSUMED_ROLES or layout.roles.keys() & DISCOUNT_ROLES
    if not needs_amounts:
        return
    numbers = {role: np.asarray(columns[role]) for role in columns.keys() & {*WEIGHT_ROLES, *_CONSUMED_ROLES}}
    line_count = len(columns["action"])
    order_amounts = None
    if "order_total" in numbers:
        order_amounts = _deduct_charges(numbers["order_total"], numbers, layout.included_charges - {"shipping", "tax"})
    line_charges = {
        role: np.abs(np.nan_to_num(allocate_to_lines(numbers[role]) if role.startswith("order_") else numbers[role]))
        for role in CHARGE_ROLES
        if role in numbers
    }

    if order_amounts is not None:
        portions = _deduct_charges(
            allocate_to_lines(order_amounts), line_charges, layout.included_charges & {"shipping", "tax"}
        )
        paid_amounts = _coalesce_values(portions, numbers.get("amount"))
    elif "amount" in numbers:
        paid_amounts = _deduct_charges(numbers["amount"], line_charges, layout.included_charges)
    else:
        paid_amounts = None

    # An empty amount in a column of line amounts stays empty: the line may not have been paid.
    uses_list_amounts = paid_amounts is None or order_amounts is not None or "list_amount" in numbers
    list_amounts = _compute_list_amounts(numbers) if uses_list_amounts else None
    if list_amounts is not None:
        list_amounts = np.where(
            match_values(columns["action"], [*TRANSACTION_ACTIONS, "cancelled"]), list_amounts, np.nan
        )
    amounts = _coalesce_values(paid_amounts, list_amounts)
    is_before_discount = np.full(line_count, bool(numbers.keys() & {"list_amount", "list_price"}))
    if paid_amounts is not None:
        is_before_discount &= np.isnan(paid_amounts)

    def allocate_discounts(column: str, discounts: Float64Array) -> Float64Array:
        return allocate_to_lines(discounts) if column in layout.order_level_discounts else discounts

    base_amounts = np.full(line_count, np.nan) if amounts is None else amounts
    columns |= discount_parser.parse_columns(
        rejects.batch.table, base_amounts, is_before_discount, allocate_discounts, rejects.anomaly_counts
    )
    if amounts is not None:
        if "discount" in columns and is_before_discount.any():
            discounts = np.where(is_before_discount, np.nan_to_num(np.asarray(columns["discount"])), 0)
            amounts = _reduce_magnitudes(amounts, discounts)
        columns["amount"] = _to_column(amounts)
    _set_refunds(columns, numbers, order_amounts, allocate_to_lines)
    if line_charges:
        columns[CHARGES_COLUMN] = _to_column(np.sum(list(line_charges.values()), axis=0))
    if "list_price" in columns:
        columns.setdefault("price", columns["list_price"])
    for role in _CONSUMED_ROLES:
        columns.pop(role, None)


def _set_refunds(
    columns: dict[str, pa.Array],
    numbers: dict[str, Float64Array],
    order_amounts: Float64Array | None,
    allocate_to_lines: Allocator,
) -> None:
    """Set `refund` from the order's refund, or from the returned quantity."""
    if "order_refund" in numbers:
        refunds = np.abs(numbers["order_refund"])
        if order_amounts is not None:
            # A refund of the shipping too equals the amount after this, so rounding leaves no cent on any line.
            refunds = np.where(refunds > np.abs(order_amounts), np.abs(order_amounts), refunds)
        columns["refund"] = _to_column(allocate_to_lines(refunds))
    elif "returned_quantity" in numbers and "amount" in columns and "refund" not in columns:
        quantities = numbers.get("quantity", np.ones(len(columns["amount"])))
        returned_fractions = np.abs(numbers["returned_quantity"]) / np.where(quantities > 0, quantities, np.nan)
        columns["refund"] = _to_column(np.asarray(columns["amount"]) * returned_fractions)


def _compute_list_amounts(numbers: dict[str, Float64Array]) -> Float64Array | None:
    """Return the stated list amount, or else quantity × price, or None if the log has neither."""
    prices = _coalesce_values(numbers.get("list_price"), numbers.get("price"))
    if prices is not None and "quantity" in numbers:
        prices = (prices * np.nan_to_num(numbers["quantity"], nan=1)).round(ROUNDING_DECIMALS)
    return _coalesce_values(numbers.get("list_amount"), prices)


def _deduct_charges(amounts: Float64Array, charges: dict[str, Float64Array], roles: frozenset[str]) -> Float64Array:
    for role in sorted(roles):
        amounts = _reduce_magnitudes(amounts, np.abs(np.nan_to_num(charges[role])))
    return amounts


def _reduce_magnitudes(amounts: Float64Array, deductions: Float64Array) -> Float64Array:
    """Move each amount toward zero, but not beyond it. A return has a negative amount."""
    return np.asarray(np.copysign((np.abs(amounts) - deductions).clip(min=0), amounts).round(ROUNDING_DECIMALS))


def _coalesce_values(preferred: Float64Array | None, fallback: Float64Array | None) -> Float64Array | None:
    if preferred is None or fallback is None:
        return fallback if preferred is None else preferred
    return np.where(np.isnan(preferred), fallback, preferred)


_to_column = partial(pa.array, from_pandas=True)
