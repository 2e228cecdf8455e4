"""Infers how a log lays out its orders: which fields belong to the order, and which to its lines."""

import re
from collections.abc import Set
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from limner.common.i18n import Message, join_lines
from limner.errors import InvalidInputError
from limner.io.parsing.numbers import CHARGE_ROLES, MONEY_TOLERANCE, PAID_ROLES, REFUND_ROLES, Float64Array
from limner.io.schema.column_names import ORDER_LEVEL_ROLES, PAID_AMOUNT_NAMES, TOTAL_NAMES
from limner.io.schema.event_roles import find_plausible_columns
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.order_keys import ORDER_FIELD_ROLES, find_order_key_columns
from limner.io.schema.order_sample import OrderSample
from limner.io.schema.questions.column_meanings import AMOUNT_MEANINGS, guess_column_meaning
from limner.io.schema.roles import RoleMapping, create_column_option, find_candidate_columns, get_unassigned_columns

_SPARSE_ORDER_FIELD_ROLES = ("refund_status", "cancelled", "paid", "campaign")
"""Roles that describe either an order or one line, and that are often blank."""

_MIN_ORDER_COUNT = 2
_MIN_MATCHING_ORDER_FRACTION = 0.9
_ORDER_NAME_PATTERN = r"(?i)order|订单"
_INCLUSIVE_NAME_PATTERN = r"(?i)\bincl?(\b|uding)|_incl?_|(?<!不)含(税|运费|邮费)"
_NET_NAME_PATTERN = r"(?i)^net|净"
_EXCLUSIVE_NAME_PATTERN = r"(?i)^net|\bexcl?(\b|uding)|_excl?_|不含"


@dataclass(frozen=True)
class OrderLayout:
    """How the columns of a log describe orders.

    Attributes:
        roles: The roles, with each amount under its line-level or its order-level role.
        order_level_discounts: The discount and subsidy columns that hold an amount for the whole order.
        filled_columns: The order-level columns that are blank on some lines of an order, and take the value of another.
        included_charges: The roles in `CHARGE_ROLES` whose amounts are part of the stated amount or order total.
    """

    roles: RoleMapping
    order_level_discounts: frozenset[str]
    filled_columns: tuple[str, ...]
    included_charges: frozenset[str]

    @property
    def has_order_level_amounts(self) -> bool:
        """Whether any amount must be allocated to lines."""
        return bool(self.order_level_discounts or self.roles.keys() & ORDER_LEVEL_ROLES.values())


def infer_order_layout(
    sample: OrderSample,
    roles: RoleMapping,
    declared_roles: RoleMapping,
    fixed_columns: Set[str],
    amount_includes_charges: bool | None,
) -> OrderLayout:
    """Infer the layout of a log.

    Args:
        sample: The first lines of the log.
        roles: Its roles. An inferred amount has a line-level role so far.
        declared_roles: The roles that the `columns` option or a source profile assigns.
        fixed_columns: The columns whose level a source profile states.
        amount_includes_charges: Whether a source profile says that `amount` includes shipping and tax.

    Raises:
        InvalidInputError: If the amount column may hold either order totals or line amounts.
    """
    levels = _LevelDetector(sample, roles)
    roles = roles.copy()
    if "amount" in roles and "order_total" not in roles:
        column = roles["amount"][0]
        if "amount" in declared_roles:
            is_order_total = column not in fixed_columns and (
                levels.is_stated_per_order(column) or levels.is_sum_of_lines(column)
            )
        else:
            is_order_total = levels.is_order_total(column)
        if is_order_total:
            roles["order_total"] = roles.pop("amount")
            roles |= levels.find_line_amounts(roles)

    def is_order_level(column: str) -> bool:
        return column not in fixed_columns and levels.is_order_level_detail(column, roles)

    for role in ("refund", "shipping", "tax"):
        if role in roles and ORDER_LEVEL_ROLES[role] in roles:
            del roles[role]  # The amount for the order includes those of its lines.
        elif role in roles and all(map(is_order_level, roles[role])):
            roles[ORDER_LEVEL_ROLES[role]] = roles.pop(role)
    discount_columns = [*roles.get("discount", []), *roles.get("subsidy", [])]
    order_level_discounts = frozenset(
        [*declared_roles.get("order_discount", []), *filter(is_order_level, discount_columns)]
    )

    if declared_roles.keys().isdisjoint(REFUND_ROLES):
        for role in roles.keys() & REFUND_ROLES:
            if is_net_of_refunds(sample, roles, order_level_discounts, sum_role_by_order(sample, roles, role)):
                del roles[role]

    charge_roles = frozenset(roles.keys() & CHARGE_ROLES)
    if amount_includes_charges is None:
        included_charges = _infer_included_charges(sample, roles, order_level_discounts)
    else:
        included_charges = charge_roles if amount_includes_charges or "order_total" in roles else frozenset()
    filled_columns = levels.find_filled_columns(roles, order_level_discounts)
    return OrderLayout(roles, order_level_discounts, filled_columns, included_charges)


def sum_role_by_order(sample: OrderSample, roles: RoleMapping, role: str) -> Float64Array:
    """Return each order's total of the magnitudes in `role`, or 0."""
    magnitudes = np.abs(sample.parse_numbers(roles.get(role, [])))
    return np.nan_to_num(sample.sum_by_order(magnitudes, is_order_level=role in ORDER_LEVEL_ROLES.values()))


def sum_discounts_by_order(sample: OrderSample, roles: RoleMapping, order_level_discounts: Set[str]) -> Float64Array:
    """Return each order's total of the discount columns, or 0."""
    totals = sum_role_by_order(sample, {}, "discount")
    for column in roles.get("discount", []):
        magnitudes = np.abs(sample.parse_numbers([column]))
        totals += np.nan_to_num(sample.sum_by_order(magnitudes, column in order_level_discounts))
    return totals


def is_net_of_refunds(
    sample: OrderSample, roles: RoleMapping, order_level_discounts: Set[str], refunds: Float64Array
) -> bool:
    """Return whether the amount in use is a gross amount of the log minus `refunds`, which has one value per order.

    The gross amount is quantity × price or an unused column, give or take discounts, shipping and tax.
    """
    paid_role = next((role for role in ("order_total", "amount") if role in roles), None)
    is_refunded = refunds > 0
    if not paid_role or not is_refunded.any():
        return False
    amounts = sum_role_by_order(sample, roles, paid_role)
    gross_totals = [sample.sum_by_order(sample.compute_list_amounts(roles), is_order_level=False)]
    gross_totals += [
        sample.sum_by_order(sample.parse_numbers([column]), is_order_level=paid_role == "order_total")
        for column in get_unassigned_columns(sample.source, roles)
        if guess_column_meaning(column) in AMOUNT_MEANINGS
    ]
    charges = np.sum([sum_role_by_order(sample, roles, role) for role in CHARGE_ROLES], axis=0)
    discounts = sum_discounts_by_order(sample, roles, order_level_discounts)
    surpluses = [
        (totals - amounts - discount_factor * discounts + charge_factor * charges)[is_refunded]
        for totals, discount_factor, charge_factor in product(gross_totals, (0, 1), (-1, 0, 1))
    ]

    def has_surplus(expected: Float64Array | float) -> bool:
        matches = np.abs(np.array(surpluses) - expected) <= MONEY_TOLERANCE
        return bool(matches.mean(axis=1).max() >= _MIN_MATCHING_ORDER_FRACTION)

    is_named_net = bool(re.search(_NET_NAME_PATTERN, roles[paid_role][0]))
    return has_surplus(refunds[is_refunded]) and (is_named_net or not has_surplus(0))


def is_paid_amount_name(column: str) -> bool:
    """Return whether the name of a column says that it holds what the buyer paid."""
    return bool(find_candidate_columns([parse_money_header(column).name], (PAID_AMOUNT_NAMES,)))


class _LevelDetector:
    """Decides, from a sample, whether a column describes orders or their lines."""

    def __init__(self, sample: OrderSample, roles: RoleMapping) -> None:
        self._sample = sample
        self._roles = roles
        self._has_orders = bool(find_order_key_columns(roles)) or sample.source.has_nested_lines
        field_columns = [column for role in (*ORDER_FIELD_ROLES, "order_total") for column in roles.get(role, [])]
        # One order with an amount on only one line may just lack a value.
        self._states_fields_once = any(map(self._is_stated_once, field_columns)) or any(
            self._is_stated_once(column, min_order_count=1 if is_total_name(column) else _MIN_ORDER_COUNT)
            for column in roles.get("amount", [])
        )

    def is_stated_per_order(self, column: str) -> bool:
        """Return whether the structure of the log proves that `column` has one value per order."""
        return column in self._sample.source.order_level_columns or (
            self._states_fields_once and self._is_stated_once(column)
        )

    def is_order_total(self, column: str) -> bool:
        """Return whether an amount column holds order totals rather than line amounts.

        Equal amounts within an order are not sufficient evidence: the lines may be seats at one price.
        """
        if self.is_stated_per_order(column):
            return True
        # Without order ids, a plain amount that recurs is more likely a repeated purchase.
        if not self._has_orders or not ("order" in self._roles or is_total_name(column)):
            return False
        sample = self._sample
        amounts = np.abs(sample.parse_numbers([column]))
        if not sample.is_constant_within_orders(amounts):
            return False
        _, order_amounts = sample.compute_ranges(amounts)
        list_amounts = np.abs(sample.compute_list_amounts(self._roles))
        if line_amount_columns := self.find_line_amounts(self._roles).get("amount"):
            list_amounts = np.abs(sample.parse_numbers(line_amount_columns))
        has_prices = not np.isnan(list_amounts).all()
        if has_prices:
            list_amounts = np.where(np.isnan(amounts), np.nan, np.nan_to_num(list_amounts))  # Selects the same orders.
            _, max_list_amounts = sample.compute_ranges(list_amounts)
            if (order_amounts > max_list_amounts + MONEY_TOLERANCE).sum() * 2 > len(order_amounts):
                return True  # In most orders, the amount exceeds the list amount of every single line.
            if sample.is_constant_within_orders(list_amounts):
                return False
        if re.search(_ORDER_NAME_PATTERN, column) and {"order", "item"} <= self._roles.keys():
            return True
        if np.nanmin(amounts) == np.nanmax(amounts) and not has_prices:
            return False  # Everything has one price.
        has_equal_quantities = sample.is_constant_within_orders(
            sample.parse_numbers(self._roles.get("quantity", []), 1)
        )
        may_be_coincidence = len(order_amounts) < _MIN_ORDER_COUNT and has_equal_quantities and not has_prices
        if may_be_coincidence and not is_total_name(column):
            return False
        raise _create_ambiguous_level_error(sample.source.name, column)

    def is_sum_of_lines(self, column: str) -> bool:
        """Return whether the name and the values of `column` prove that it repeats the order total on each line."""
        if not (self._has_orders and is_total_name(column)):
            return False
        sample = self._sample
        amounts = np.abs(sample.parse_numbers([column]))
        if not sample.is_constant_within_orders(amounts):
            return False
        line_columns = self.find_line_amounts(self._roles).get("amount")
        line_amounts = sample.parse_numbers(line_columns) if line_columns else sample.compute_list_amounts(self._roles)
        minimums, maximums = sample.compute_ranges(line_amounts)
        return bool((minimums != maximums).any()) and bool(re.search(_ORDER_NAME_PATTERN, column))

    def find_line_amounts(self, roles: RoleMapping) -> RoleMapping:
        """Return the role of an unassigned column with line amounts, by which order totals can be allocated."""
        source = self._sample.source
        columns = get_unassigned_columns(source, roles)
        while candidates := find_plausible_columns(source, columns, "amount", uses_last_key=source.has_nested_lines):
            column = candidates[0]
            minimums, maximums = self._sample.compute_ranges(self._sample.parse_numbers([column]))
            if (minimums != maximums).any() and not self.is_stated_per_order(column):
                return {"amount": [column]}
            columns.remove(column)
        return {}

    def is_order_level_detail(self, column: str, roles: RoleMapping) -> bool:
        """Return whether a refund, shipping, tax or discount column holds amounts for whole orders."""
        sample = self._sample
        if not ("order" in self._roles or "order_total" in roles or sample.source.has_nested_lines):
            return False
        if sample.source.order_level_columns:
            return column in sample.source.order_level_columns
        if self._states_fields_once and self._is_never_repeated(column):
            return True
        magnitudes = np.abs(sample.parse_numbers([column], default=0))
        has_amount = sample.sum_by_order(magnitudes, is_order_level=False) > 0
        magnitudes = np.where(has_amount[sample.order_codes], magnitudes, np.nan)
        if not (has_amount & sample.has_several_lines).any():
            return "order_total" in roles or bool(re.search(_ORDER_NAME_PATTERN, column))
        if not sample.is_constant_within_orders(magnitudes):
            return False
        if "order_total" in roles:
            return True
        # Equal lines have equal details. Only lines that differ show that the value belongs to their order.
        line_amounts = (
            sample.parse_numbers(roles["amount"]) if "amount" in roles else sample.compute_list_amounts(roles)
        )
        return not sample.is_constant_within_orders(np.where(np.isnan(magnitudes), np.nan, line_amounts))

    def find_filled_columns(self, roles: RoleMapping, order_level_discounts: Set[str]) -> tuple[str, ...]:
        """Return the order-level columns that have to be copied to the other lines of their order."""
        if not self._states_fields_once:
            return ()
        columns = [
            column for role in (*ORDER_FIELD_ROLES, *ORDER_LEVEL_ROLES.values()) for column in roles.get(role, [])
        ]
        sparse_columns = [column for role in _SPARSE_ORDER_FIELD_ROLES for column in roles.get(role, [])]
        columns += [*sorted(order_level_discounts), *filter(self._is_never_repeated, sparse_columns)]
        return tuple(filter(self._sample.has_blank_values, dict.fromkeys(columns)))

    def _is_stated_once(self, column: str, min_order_count: int = 1) -> bool:
        """Return whether most orders with several lines have a value on exactly one of them."""
        sample = self._sample
        if sample.source.has_nested_lines or "order" not in self._roles or not sample.has_blank_values(column):
            return False
        # Receipt numbers that restart every day must not look like orders with a buyer on only one line.
        value_counts = sample.count_present_values(column)[sample.has_several_rows]
        order_count = int((value_counts == 1).sum())
        return order_count >= min_order_count and order_count * 2 > len(value_counts)

    def _is_never_repeated(self, column: str) -> bool:
        return bool(self._sample.count_present_values(column).max(initial=0) <= 1)


def is_total_name(column: str) -> bool:
    """Return whether the name of a column says that it was paid or is a total, so that it includes any charges."""
    return is_paid_amount_name(column) or bool(
        find_candidate_columns([parse_money_header(column).name], (TOTAL_NAMES,))
    )


def _infer_included_charges(sample: OrderSample, roles: RoleMapping, order_level_discounts: Set[str]) -> frozenset[str]:
    """Return the charges that the stated amount includes: by its name if that is explicit, else by list amounts."""
    charge_roles = [role for role in CHARGE_ROLES if role in roles]
    paid_role = next((role for role in PAID_ROLES if role in roles), None)
    if not charge_roles or paid_role not in ("order_total", "amount"):
        return frozenset()
    column = roles[paid_role][0]
    if re.search(_EXCLUSIVE_NAME_PATTERN, column):
        return frozenset()
    if is_paid_amount_name(column) or re.search(_INCLUSIVE_NAME_PATTERN, column):
        return frozenset(charge_roles)

    has_line_amounts = paid_role == "order_total" and "amount" in roles
    line_amounts = sample.parse_numbers(roles["amount"]) if has_line_amounts else sample.compute_list_amounts(roles)
    list_totals = np.abs(sample.sum_by_order(line_amounts, is_order_level=False))
    charges = {role: sum_role_by_order(sample, roles, role) for role in charge_roles}
    is_informative = ~np.isnan(list_totals) & (sum(charges.values()) > 0)
    surpluses = (sum_role_by_order(sample, roles, paid_role) - list_totals)[is_informative]
    discounts = sum_discounts_by_order(sample, roles, order_level_discounts)[is_informative]
    for charge_count in range(len(charge_roles), -1, -1):
        for subset in combinations(charge_roles, charge_count):
            differences = surpluses - sum(charges[role][is_informative] for role in subset)
            is_match = np.minimum(np.abs(differences), np.abs(differences + discounts)) <= MONEY_TOLERANCE
            if len(is_match) and is_match.mean() >= _MIN_MATCHING_ORDER_FRACTION:
                return frozenset(subset)
    return frozenset(charge_roles if paid_role == "order_total" or is_total_name(column) else ())


def _create_ambiguous_level_error(source_name: str, column: str) -> InvalidInputError:
    return InvalidInputError(
        Message(
            '{source}: column "{column}" is equal on all lines of each order, so it may be the order total.',
            source=source_name,
            column=column,
        ),
        hint=join_lines(
            Message("If it is the order total, specify {option}", option=create_column_option("order_total", column)),
            Message(
                "If it is the amount of each line, specify {option}", option=create_column_option("amount", column)
            ),
        ),
        parameter="columns",
    )
