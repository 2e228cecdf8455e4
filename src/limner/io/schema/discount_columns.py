"""Selects the columns that make up the discount and the subsidy of an order line, and infers their units."""

from collections.abc import Set
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, Text, join_list, join_sentences
from limner.io.columns import combine_chunks
from limner.io.parsing.discount_values import DiscountUnit, DiscountValues
from limner.io.parsing.numbers import MONEY_TOLERANCE, PAID_ROLES, Float64Array, parse_numbers, sum_columns
from limner.io.schema.column_names import (
    DISCOUNT_COMPONENT_NAMES,
    DISCOUNT_UNIT_ROLES,
    EVENT_COLUMN_NAMES,
    SUBSIDY_COMPONENT_NAMES,
    normalize_name,
)
from limner.io.schema.discount_units import infer_discount_unit, infer_rate_scale, is_money_header, is_rate_header
from limner.io.schema.ranked_names import RankedNames
from limner.io.schema.roles import (
    MissingRolesError,
    RoleMapping,
    create_column_option,
    find_candidate_columns,
    get_unassigned_columns,
)
from limner.io.sources.source import RowSource

_UnitsByColumn = dict[str, DiscountUnit]

_TARGET_SAMPLE_LINES = 5_000
_MAX_SAMPLE_LINES = 4 * _TARGET_SAMPLE_LINES
_LINES_PER_TOLERATED_EXCESS = 20
"""A column is the total of the components if they exceed it on at most 1 in this many discounted lines."""

_UNIT_ROLES = (*DISCOUNT_UNIT_ROLES, "order_discount")
_EXPLICIT_TOTAL_NAMES = EVENT_COLUMN_NAMES["discount"][:1]


class DiscountColumns:
    """The discount and subsidy columns of an event log.

    Args:
        source: The log.
        roles: The result of `infer_event_roles`.
        ignored_columns: The columns that are not candidates.
        decimal_mark: The `decimal` option.

    Attributes:
        roles: The input roles, with "discount" and "subsidy" resolved.
        units: The unit of each discount column.
        notes: Audit notes on candidate columns that are not used.
    """

    def __init__(
        self, source: RowSource, roles: RoleMapping, ignored_columns: Set[str], decimal_mark: str | None
    ) -> None:
        self._source = source
        self._input_roles = roles
        self._decimal_mark = decimal_mark or "."
        self.notes: list[Text] = []

        total_columns, component_columns, subsidy_columns = _find_candidates(source, roles, ignored_columns)
        explicit_roles = {role: roles[role] for role in ("discount", *_UNIT_ROLES) if role in roles}
        if explicit_roles:
            self._candidate_columns = list(chain.from_iterable(explicit_roles.values()))
        else:
            self._candidate_columns = total_columns + component_columns

        subsidy_columns = [name for name in subsidy_columns if not is_rate_header(name) and self._is_numeric(name)]
        subsidy_columns = roles.get("subsidy", subsidy_columns)
        if explicit_roles:
            self.units = self._resolve_explicit_units(explicit_roles)
        else:
            self.units = self._select_columns(total_columns, component_columns, subsidy_columns)
        resolved_roles = roles | {"discount": list(self.units), "subsidy": subsidy_columns}
        self.roles = {role: names for role, names in resolved_roles.items() if names and role not in _UNIT_ROLES}

    def _resolve_explicit_units(self, explicit_roles: RoleMapping) -> _UnitsByColumn:
        units: _UnitsByColumn = {}
        for role, columns in explicit_roles.items():
            for column in columns:
                is_summand = role == "discount" and len(columns) > 1 and not is_rate_header(column)
                if role in ("discount_amount", "order_discount") or is_summand:
                    units[column] = "money"
                elif role == "discount":
                    units |= self._infer_units([column])
                elif not self._has_amounts:
                    message, hint = _describe_missing_amount(column)
                    raise MissingRolesError(message, hint=hint, parameter="columns", value=["amount"])
                elif role == "paid_rate":
                    units[column] = "paid"
                else:
                    units[column] = infer_rate_scale(column, self._parse_discounts(self._sample, column))
        return units

    def _select_columns(
        self, total_columns: list[str], component_columns: list[str], subsidy_columns: list[str]
    ) -> _UnitsByColumn:
        """Select the columns to sum. Amounts are preferred to a rate, which may restate them."""
        total_columns = list(filter(self._is_numeric, total_columns))
        component_columns = list(filter(self._is_numeric, component_columns))
        total_units: _UnitsByColumn = {}
        for column in total_columns:
            if total_units := self._infer_units([column]):
                break
        units = total_units | self._infer_units(component_columns)

        selected_columns = [column for column, unit in units.items() if unit == "money"] or list(units)[:1]
        if len(selected_columns) > 1 and selected_columns[0] in total_units:
            total_column, *selected_components = selected_columns
            selected_columns = self._exclude_double_counting(total_column, selected_components, subsidy_columns)
        if unused_columns := [column for column in units if column not in selected_columns]:
            explanation = Message(
                "The discount is read from {used} and excludes {unused}, which may repeat the same amounts.",
                used=join_list(selected_columns, "and", quoted=True),
                unused=join_list(unused_columns, "and", quoted=True),
            )
            hint = Message("To sum them, specify {option}", option=create_column_option("discount", "+".join(units)))
            self.notes.append(join_sentences(explanation, hint))
        return {column: units[column] for column in selected_columns}

    def _exclude_double_counting(
        self, total_column: str, component_columns: list[str], subsidy_columns: list[str]
    ) -> list[str]:
        """Return the components, the total, or both if the supposed total turns out to be another component."""
        totals = self._sum_discounts(self._sample, [total_column])
        component_sums = self._sum_discounts(self._sample, component_columns)
        if subsidy_columns:
            subsidies = self._sum_discounts(self._sample, subsidy_columns)
            if np.allclose(totals, component_sums + subsidies, atol=MONEY_TOLERANCE):
                return component_columns  # The total includes the subsidy.
        excess_line_count = (component_sums > totals + MONEY_TOLERANCE).sum()
        covers_components = excess_line_count * _LINES_PER_TOLERATED_EXCESS <= (component_sums > 0).sum()
        if covers_components or find_candidate_columns([total_column], _EXPLICIT_TOTAL_NAMES):
            return [total_column]
        return [total_column, *component_columns]

    def _infer_units(self, columns: list[str]) -> _UnitsByColumn:
        """Return the units of the usable `columns`, and add a note on each of the others."""
        units: _UnitsByColumn = {}
        for column in columns:
            unit = self._infer_unit(column)
            if unit is None:
                self.notes.append(_describe_ambiguous_unit(column))
            elif unit != "money" and not self._has_amounts:
                message, hint = _describe_missing_amount(column)
                self.notes.append(join_sentences(message, Message("It is kept as context."), hint))
            else:
                units[column] = unit
        return units

    def _infer_unit(self, column: str) -> DiscountUnit | None:
        if is_money_header(column):
            return "money"  # Without reading a sample.
        amounts, list_amounts = self._sample_amounts
        return infer_discount_unit(column, self._parse_discounts(self._sample, column), amounts, list_amounts)

    @property
    def _has_amounts(self) -> bool:
        return any(map(self._input_roles.get, PAID_ROLES))

    @cached_property
    def _sample(self) -> pa.Table:
        """Evenly spaced lines of the first batch that has a discount, with a limit on the undiscounted ones."""
        for batch in self._source.iter_batches():
            is_discounted = self._sum_discounts(batch.table, self._candidate_columns) > 0
            if is_discounted.any():
                stride = max(1, int(is_discounted.sum()) // _TARGET_SAMPLE_LINES)
                discounted_indices = np.flatnonzero(is_discounted)[::stride][:_MAX_SAMPLE_LINES]
                undiscounted_indices = np.flatnonzero(~is_discounted)[::stride][:_MAX_SAMPLE_LINES]
                return batch.table.take(np.concatenate([discounted_indices, undiscounted_indices]))
        return self._source.first_table[:_TARGET_SAMPLE_LINES]

    @cached_property
    def _sample_amounts(self) -> tuple[Float64Array, Float64Array]:
        """The `amounts` and `list_amounts` of the sample, as `infer_discount_unit` takes them."""
        amount_role = "amount" if self._input_roles.get("amount") else "order_total"
        price_role = "price" if self._input_roles.get("price") else "list_price"
        amounts = self._parse_sample_numbers(amount_role, default=np.nan)
        quantities = self._parse_sample_numbers("quantity", default=1)
        list_amounts = quantities * self._parse_sample_numbers(price_role, default=np.nan)
        if self._input_roles.get(amount_role):
            return amounts, list_amounts
        return list_amounts, np.full(len(self._sample), np.nan)

    def _parse_sample_numbers(self, role: str, default: float) -> Float64Array:
        columns = [
            parse_numbers(combine_chunks(self._sample[column]), self._get_decimal_mark)
            for column in self._input_roles.get(role, [])
        ]
        return np.asarray(sum_columns(columns).values) if columns else np.full(len(self._sample), default)

    def _get_decimal_mark(self, _example: str) -> str:
        """Skip decimal mark inference, since a few misread values do not change the inferred unit."""
        return self._decimal_mark

    def _parse_discounts(self, table: pa.Table, column: str) -> DiscountValues:
        return DiscountValues.from_column(combine_chunks(table[column]), self._get_decimal_mark)

    def _sum_discounts(self, table: pa.Table, columns: list[str]) -> Float64Array:
        magnitudes = [self._parse_discounts(table, column).magnitudes for column in columns]
        return np.asarray(np.nansum(magnitudes, axis=0))

    def _is_numeric(self, column: str) -> bool:
        discounts = self._parse_discounts(self._source.first_table, column)
        if not discounts.is_present.any():
            return self._source.batch_count != 1  # Later batches may have values.
        return discounts.is_mostly_numeric


def _find_candidates(
    source: RowSource, roles: RoleMapping, ignored_columns: Set[str]
) -> tuple[list[str], list[str], list[str]]:
    """Return the unassigned columns that are named like a discount total, a discount component, and a subsidy."""
    columns = [column for column in get_unassigned_columns(source, roles) if column not in ignored_columns]
    # In the Complete Journey layout, the manufacturer reimburses coupon_disc. Elsewhere the shop funds its coupons.
    is_complete_journey = bool(find_candidate_columns(source.columns, ("retaildisc couponmatchdisc",)))
    manufacturer_coupons = find_candidate_columns(columns, ("coupondisc",)) if is_complete_journey else []

    subsidy_columns = _match_name_groups(columns, EVENT_COLUMN_NAMES["subsidy"][:1], limit_per_group=1)
    if not subsidy_columns:
        subsidy_columns = _match_name_groups(columns, SUBSIDY_COMPONENT_NAMES, limit_per_group=1) + manufacturer_coupons
    columns = [column for column in columns if column not in subsidy_columns + manufacturer_coupons]
    total_columns = _match_name_groups(columns, EVENT_COLUMN_NAMES["discount"], limit_per_group=None)
    component_columns = _match_name_groups(columns, DISCOUNT_COMPONENT_NAMES, limit_per_group=1)
    return sorted(total_columns, key=is_rate_header), component_columns, subsidy_columns


def _match_name_groups(columns: list[str], name_groups: RankedNames, limit_per_group: int | None) -> list[str]:
    """Return the columns that match each group in turn. A limit of 1 avoids summing two synonyms of one amount."""
    matches = []
    for group in name_groups:
        matches += [column for column in columns if normalize_name(column) in group.split()][:limit_per_group]
    return matches


def _describe_missing_amount(column: str) -> tuple[Message, Message]:
    """Return the cause and the hint for a rate that cannot be converted to an amount."""
    return (
        Message('Column "{column}" is a discount rate, but there is no amount column to apply it to.', column=column),
        Message("Specify the amount column with {option}", option=create_column_option("amount", "NAME")),
    )


def _describe_ambiguous_unit(column: str) -> Text:
    return join_sentences(
        Message('Column "{column}" is kept as context, because its discount unit is ambiguous.', column=column),
        Message(
            "Specify {amount} for amounts, {rate} if 0.2 or 20 means 20% off, or {paid} if 0.8 or 8 means 20% off.",
            amount=create_column_option("discount_amount", column),
            rate=create_column_option("discount_rate", column),
            paid=create_column_option("paid_rate", column),
        ),
    )
