"""Parses the values of a discount column, which may be amounts or rates: 5.00, -5, 0.2, 20%, 8折 or 八五折."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import BoolArray, flatten_to_text, fold_case_and_width, normalize_text, to_bool_array
from limner.io.parsing.numbers import (
    ROUNDING_DECIMALS,
    DecimalMarkResolver,
    Float64Array,
    extract_currency_symbols,
    parse_numbers,
)

DiscountUnit = Literal["money", "fraction", "percent", "paid"]
"""The unit of a bare number. 20% off is 0.2 as `fraction`, 20 as `percent`, and 0.8, 8 or 80 as `paid`."""

FULL_PRICE_TENTHS = 10
FULL_PRICE_PERCENT = 100

_TEXT_REPLACEMENTS = {
    r"^(原价|全价|正价|无折扣|无优惠|不打折|no discount|full price)$": "0",
    "^半价$": "5折",
    **{numeral: str(digit) for digit, numeral in enumerate("一二三四五六七八九", start=1)},
    "点": ".",
    r"^打|\s*off$": "",
}


@dataclass(frozen=True)
class DiscountValues:
    """A discount column, parsed without knowing its unit. Each array has one element per row.

    Attributes:
        magnitudes: The absolute value, or NaN if the raw value is not a number.
        is_present: Whether there is a raw value.
        has_percent_sign: Whether the raw value is like 20%.
        has_zhe_sign: Whether it is like 8折, the Chinese notation for paying 8 tenths of the price.
        has_currency_sign: Whether it is like ¥5.
    """

    magnitudes: Float64Array
    is_present: BoolArray
    has_percent_sign: BoolArray
    has_zhe_sign: BoolArray
    has_currency_sign: BoolArray

    @classmethod
    def from_column(cls, column: pa.Array, resolve_decimal_mark: DecimalMarkResolver) -> DiscountValues:
        """Parse a numeric or text column."""
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            magnitudes = np.abs(np.asarray(parse_numbers(column, resolve_decimal_mark).values))
            all_false = np.zeros(len(column), bool)
            return cls(
                magnitudes=magnitudes,
                is_present=~np.isnan(magnitudes),
                has_percent_sign=all_false,
                has_zhe_sign=all_false,
                has_currency_sign=all_false,
            )

        encoded = pc.dictionary_encode(flatten_to_text(column), null_encoding="encode")
        text = normalize_text(encoded.dictionary)
        if pc.match_substring_regex(text, r"[^\d.,-]").true_count:
            text = fold_case_and_width(text)
            for pattern, replacement in _TEXT_REPLACEMENTS.items():
                text = pc.replace_substring_regex(text, pattern, replacement)
        magnitudes = np.abs(np.asarray(parse_numbers(pc.utf8_rtrim(text, "%折"), resolve_decimal_mark).values))
        codes = np.asarray(encoded.indices)
        return cls(
            magnitudes=magnitudes[codes],
            is_present=to_bool_array(text.is_valid())[codes],
            has_percent_sign=to_bool_array(pc.match_substring_regex(text, "%$"))[codes],
            has_zhe_sign=to_bool_array(pc.match_substring_regex(text, "折$"))[codes],
            has_currency_sign=to_bool_array(extract_currency_symbols(text).is_valid())[codes],
        )

    @property
    def has_rate_sign(self) -> BoolArray:
        """Whether each raw value is explicitly a rate."""
        return self.has_percent_sign | self.has_zhe_sign

    @property
    def is_mostly_numeric(self) -> bool:
        """Whether at least half of the raw values are numbers, rather than coupon codes or yes/no flags."""
        return bool(np.isfinite(self.magnitudes).sum() * 2 >= self.is_present.sum())

    def find_monetary_values(self, unit: DiscountUnit) -> BoolArray:
        """Return which values are amounts rather than rates, if bare numbers have the given `unit`."""
        return self.has_currency_sign | (~self.has_rate_sign & (unit == "money"))

    def to_amounts(
        self, unit: DiscountUnit, line_amounts: Float64Array, is_list_amount: BoolArray | bool = False
    ) -> Float64Array:
        """Return each discount as an amount. A rate off of r gives |line amount| × r / (1 − r).

        The result is NaN for a rate of 100% or more, where the paid amount does not determine the list price. Where
        `is_list_amount` is true, the line amount is before the discount, so the result is |line amount| × r.
        """
        magnitudes = self.magnitudes
        if unit == "money" and not self.has_rate_sign.any():
            return magnitudes
        # 8折 is in tenths, and 85折 in hundredths.
        paid_scales = np.where(magnitudes <= FULL_PRICE_TENTHS, FULL_PRICE_TENTHS, FULL_PRICE_PERCENT)
        scales = np.select(
            [self.has_percent_sign, self.has_zhe_sign, (magnitudes > 1) & (unit == "paid")],
            [FULL_PRICE_PERCENT, paid_scales, paid_scales],
            default=FULL_PRICE_PERCENT if unit == "percent" else 1,
        )
        is_paid_fraction = (self.has_zhe_sign | (unit == "paid")) & (magnitudes > 0)  # 0 always means no discount.
        rates = np.where(is_paid_fraction, 1 - magnitudes / scales, magnitudes / scales)
        is_free_line = (rates == 1) & is_list_amount
        rates = np.where((rates >= 0) & (rates < 1) | is_free_line, rates, np.nan)
        amounts = np.where(rates == 0, 0, np.abs(line_amounts) * rates / np.where(is_list_amount, 1, 1 - rates))
        return np.where(self.find_monetary_values(unit), magnitudes, amounts.round(ROUNDING_DECIMALS))
