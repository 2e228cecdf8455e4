"""Converts the discount and subsidy columns of order lines to non-negative amounts."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, PluralMessage, Text, join_clauses
from limner.io.columns import BoolArray, ParsedColumn, combine_chunks
from limner.io.parsing.discount_values import DiscountUnit, DiscountValues
from limner.io.parsing.numbers import Float64Array, sum_columns
from limner.io.parsing.rejects import Anomaly, AnomalyCounts
from limner.io.schema.discount_columns import DiscountColumns
from limner.io.schema.money_headers import parse_money_header

DISCOUNT_ROLES = ("discount", "subsidy")

_UNIT_DESCRIPTIONS: dict[DiscountUnit, Message] = {
    "money": Message("an amount off the list value"),
    "fraction": Message("a rate (0.2 means 20% off), converted using the line amount"),
    "percent": Message("a rate (20 means 20% off), converted using the line amount"),
    "paid": Message("a rate (0.8 or 8折 means 20% off), converted using the line amount"),
}


class DiscountParser:
    """Parses the columns that `DiscountColumns` selected.

    Args:
        columns: The selected columns and their units.
        resolve_decimal_mark: Returns the decimal mark, given a column name and an ambiguous value.
    """

    def __init__(self, columns: DiscountColumns, resolve_decimal_mark: Callable[[str, str], str]) -> None:
        self._columns = columns
        self._resolve_decimal_mark = resolve_decimal_mark

    def parse_columns(
        self,
        table: pa.Table,
        line_amounts: Float64Array,
        is_list_amount: BoolArray,
        allocate_to_lines: Callable[[str, Float64Array], Float64Array],
        anomaly_counts: AnomalyCounts,
    ) -> dict[str, pa.Array]:
        """Return the amounts for each of `DISCOUNT_ROLES` that has columns.

        An invalid value becomes null without rejecting its row, since the line amount is still valid.

        Args:
            table: The raw rows.
            line_amounts: The amount of each line, to which rates apply, or NaN.
            is_list_amount: Whether that amount is before the discount, rather than the amount paid.
            allocate_to_lines: Given a column name and its amounts, splits order-level amounts among the lines.
            anomaly_counts: Updated with the number of invalid and unexpected values.
        """

        def parse_column(column: str) -> ParsedColumn:
            resolve_decimal_mark = partial(self._resolve_decimal_mark, column)
            discounts = DiscountValues.from_column(combine_chunks(table[column]), resolve_decimal_mark)
            unit = self._columns.units.get(column, "money")
            amounts = discounts.to_amounts(unit, line_amounts, is_list_amount)
            is_monetary = discounts.find_monetary_values(unit)
            # A rate was applied to the amount of its own line, so only monetary values are allocated.
            amounts = np.where(
                is_monetary, allocate_to_lines(column, amounts * parse_money_header(column).scale), amounts
            )
            if unit == "money":
                anomaly_counts[Anomaly.RATE_AMONG_AMOUNTS, column] += int(discounts.has_rate_sign.sum())
            lacks_only_amount = ~np.isnan(discounts.magnitudes) & np.isnan(line_amounts)
            is_invalid = discounts.is_present & np.isnan(amounts) & ~lacks_only_amount
            anomaly_counts[Anomaly.INVALID_DISCOUNT, column] += int(is_invalid.sum())
            return ParsedColumn(pa.array(amounts, mask=np.isnan(amounts)), is_invalid)

        roles = [role for role in DISCOUNT_ROLES if role in self._columns.roles]
        return {role: sum_columns(list(map(parse_column, self._columns.roles[role]))).values for role in roles}

    def describe_role(self, role: str, anomaly_counts: AnomalyCounts) -> Text:
        """Describe how the columns of `role` were interpreted, for the audit."""
        columns = self._columns.roles[role]
        if role == "discount":
            units = dict.fromkeys(self._columns.units[column] for column in columns)
            clauses = [_UNIT_DESCRIPTIONS[unit] for unit in units]
        else:
            clauses = [Message("the part of the line amount that a third party paid")]
        if any(anomaly_counts[Anomaly.RATE_AMONG_AMOUNTS, column] for column in columns):
            clauses.append(Message("rates such as 20% or 8折 are converted to amounts"))
        if len(columns) > 1:
            clauses.append(Message("summed across columns"))
        return join_clauses(clauses)

    def get_notes(self, anomaly_counts: AnomalyCounts) -> list[Text]:
        """Return the audit notes on unused columns and invalid values."""
        invalid_counts = {
            column: count
            for (anomaly, column), count in anomaly_counts.items()
            if anomaly is Anomaly.INVALID_DISCOUNT and count
        }
        notes = self._columns.notes.copy()
        for column, count in sorted(invalid_counts.items()):
            note = PluralMessage(
                'Column "{column}" has {count:,} ignored value: neither an amount nor a rate below 100%.',
                'Column "{column}" has {count:,} ignored values: neither amounts nor rates below 100%.',
                column=column,
                count=count,
            )
            notes.append(note)
        return notes
