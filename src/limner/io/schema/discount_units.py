"""Infers whether a discount column holds amounts or rates: from its header, then list prices, then its values.

Chinese shops state the fraction that is paid rather than the fraction off: 8折 ("8 zhe") is 20% off. So a header with
折 changes how bare numbers are interpreted.
"""

import re
import unicodedata

import numpy as np

from limner.io.parsing.discount_values import FULL_PRICE_PERCENT, FULL_PRICE_TENTHS, DiscountUnit, DiscountValues
from limner.io.parsing.numbers import MONEY_TOLERANCE, Float64Array

_RATE_HEADER_PATTERN = re.compile(r"%|rate|ratio|percent|pct|率|比例|百分比")
_MONEY_HEADER_PATTERN = re.compile(
    r"amount|amt|value|total|subsidy|_disc$|[$€£¥元额券减补]|\b(usd|eur|gbp|rmb|cny)\b|优惠|合计|红包"
)
_RATE_UNITS: tuple[DiscountUnit, ...] = ("fraction", "percent", "paid")

_LOW_PRICE_THRESHOLD = 5
"""If most lines cost less, discounts that are all below 1 may be amounts."""
_MIN_LINES_FOR_STEP_PATTERN = 30
_PERCENTAGE_STEP = 5
_MIN_DISTINCT_STEP_COUNT = 3
_LIST_PRICE_RELATIVE_TOLERANCE = 0.02
_MIN_LIST_PRICE_MATCH_FRACTION = 0.9
_MAX_TYPICAL_FRACTION_OFF = 0.75
_MAX_UNAMBIGUOUS_FRACTION_OFF = 0.25
_HALF_PRICE_FRACTION = 0.5
_HALF_PRICE_TENTHS = 5
_HALF_PRICE_PERCENT = 50


def is_rate_header(header: str) -> bool:
    """Return whether a column name says that its values are rates."""
    return bool(_RATE_HEADER_PATTERN.search(_fold_header(header)))


def is_money_header(header: str) -> bool:
    """Return whether a column name says that its values are amounts of money."""
    return bool(_MONEY_HEADER_PATTERN.search(_fold_header(header))) and not is_rate_header(header)


def infer_discount_unit(
    header: str, discounts: DiscountValues, amounts: Float64Array, list_amounts: Float64Array
) -> DiscountUnit | None:
    """Infer the unit of the bare numbers in a discount column, or return None if it is ambiguous.

    Args:
        header: The column name.
        discounts: The column's values in a sample of lines.
        amounts: The amount paid on each line.
        list_amounts: Quantity × price on each line. NaN unless the log has both a price and an amount column.
    """
    has_rate_sign = discounts.has_rate_sign
    bare_numbers = discounts.magnitudes[~has_rate_sign & ~discounts.has_currency_sign & (discounts.magnitudes > 0)]
    if is_money_header(header) or not (len(bare_numbers) or has_rate_sign.any()):
        return "money"

    is_rate = is_rate_header(header) or bool(has_rate_sign.any())
    candidate_units: tuple[DiscountUnit, ...] = _RATE_UNITS if is_rate else ("money", *_RATE_UNITS)
    consistent_units = [
        unit
        for unit in candidate_units
        if _matches_list_amounts(discounts.to_amounts(unit, amounts), amounts, list_amounts)
    ]
    if len(consistent_units) == 1:
        return consistent_units[0]

    if is_rate:
        return _infer_rate_unit(header, discounts, has_bare_numbers=len(bare_numbers) > 0)
    if discounts.has_currency_sign.any():
        return "money"
    return _infer_bare_number_unit(_drop_nan(discounts.magnitudes), bare_numbers, amounts, "折" in header)


def infer_rate_scale(header: str, discounts: DiscountValues) -> DiscountUnit:
    """Return "percent" or "fraction" for a column known to hold the rate off. Spreadsheets store 20% as 0.2."""
    maximum = np.nanmax(discounts.magnitudes, initial=0)
    has_fractions = (discounts.magnitudes % 1 > 0).any()
    means_one_percent = maximum == 1 and "%" in _fold_header(header) and not has_fractions
    return "percent" if maximum > 1 or means_one_percent else "fraction"


def _infer_rate_unit(header: str, discounts: DiscountValues, has_bare_numbers: bool) -> DiscountUnit | None:
    """Infer the unit of a column whose header or signs show that it holds rates."""
    if discounts.has_zhe_sign.any():
        return "paid"
    has_zhe_header = "折" in header
    values = _drop_nan(discounts.magnitudes)
    if discounts.has_percent_sign.any():
        if has_bare_numbers:
            return None
        return _infer_rate_direction(values / FULL_PRICE_PERCENT, has_zhe_header, "percent")
    scale = infer_rate_scale(header, discounts)
    if has_zhe_header and scale == "percent" and _are_tenths_paid(values):
        return "paid"
    if values.max() > FULL_PRICE_PERCENT:
        return None
    fractions = values / FULL_PRICE_PERCENT if scale == "percent" else values
    return _infer_rate_direction(fractions, has_zhe_header, scale)


def _infer_bare_number_unit(
    values: Float64Array, nonzero_values: Float64Array, amounts: Float64Array, has_zhe_header: bool
) -> DiscountUnit | None:
    """Infer the unit of a column that has no unit in its header or its values."""
    maximum = values.max()
    if maximum <= 1:
        is_boolean_flag = (nonzero_values == 1).all() and not (has_zhe_header and values.all())
        has_low_prices = (np.abs(amounts) >= _LOW_PRICE_THRESHOLD).sum() * 2 < np.isfinite(amounts).sum()
        if is_boolean_flag or (has_low_prices and not has_zhe_header):
            return None
        return _infer_rate_direction(values, has_zhe_header, "fraction")
    if has_zhe_header and maximum <= FULL_PRICE_TENTHS:  # Tenths paid, such as 8.5.
        return "paid" if _are_tenths_paid(values) else None
    # Percent paid, such as 85.
    if has_zhe_header and maximum <= FULL_PRICE_PERCENT and np.median(nonzero_values) >= _HALF_PRICE_PERCENT:
        return "paid" if values.all() and maximum == FULL_PRICE_PERCENT else None
    return None if _may_be_percentage_steps(nonzero_values) else "money"


def _may_be_percentage_steps(values: Float64Array) -> bool:
    """Return whether there are many values, all like 5, 10, 15 and 20, which fit percentages as well as coupons."""
    if len(values) < _MIN_LINES_FOR_STEP_PATTERN:
        return False
    are_step_multiples = not (values % _PERCENTAGE_STEP).any()
    has_varied_values = len(np.unique(values)) >= _MIN_DISTINCT_STEP_COUNT
    return bool(values.max() < FULL_PRICE_PERCENT and are_step_multiples and has_varied_values)


def _matches_list_amounts(discounts: Float64Array, amounts: Float64Array, list_amounts: Float64Array) -> bool:
    """Return whether amount + discount ≈ list amount on nearly all lines that cost less than their list amount."""
    reductions = np.abs(list_amounts) - np.abs(amounts)
    is_reduced = reductions > MONEY_TOLERANCE
    if not is_reduced.any():
        return False
    is_match = np.isclose(
        discounts[is_reduced], reductions[is_reduced], rtol=_LIST_PRICE_RELATIVE_TOLERANCE, atol=MONEY_TOLERANCE
    )
    return bool(is_match.mean() >= _MIN_LIST_PRICE_MATCH_FRACTION)


def _infer_rate_direction(fractions: Float64Array, has_zhe_header: bool, off_unit: DiscountUnit) -> DiscountUnit | None:
    """Return "paid" if `fractions` are of the price paid, `off_unit` if they are of the price off, or None.

    Full-price lines are 1 in the first case and 0 in the second, and most discounts are less than half the price.
    """
    zero_count = (fractions == 0).sum()
    full_price_is_one = (fractions == 1).sum() > zero_count
    partial_fractions = fractions[(fractions > 0) & (fractions < 1)]
    median = np.median(partial_fractions) if len(partial_fractions) else float(full_price_is_one)
    if has_zhe_header:
        if full_price_is_one or median > _HALF_PRICE_FRACTION:
            return "paid"
        has_evidence_of_rate_off = zero_count > 0 or median <= _MAX_UNAMBIGUOUS_FRACTION_OFF
        return off_unit if median < _HALF_PRICE_FRACTION and has_evidence_of_rate_off else None
    if median < _MAX_TYPICAL_FRACTION_OFF or (off_unit == "percent" and not full_price_is_one):
        return off_unit
    return "paid" if full_price_is_one and len(partial_fractions) else None


def _are_tenths_paid(values: Float64Array) -> bool:
    """Return whether values look like 8, 8.5 and 10 zhe, rather than coupons of 5 and 10 yuan among zeros."""
    is_typical_discount = (values > _HALF_PRICE_TENTHS) & (values < FULL_PRICE_TENTHS)
    has_typical_values = is_typical_discount.any() or (values == FULL_PRICE_TENTHS).all()
    full_price_is_ten = (values == 0).sum() <= (values == FULL_PRICE_TENTHS).sum()
    is_in_range = values.max() <= FULL_PRICE_TENTHS and np.median(values) >= _HALF_PRICE_TENTHS
    return bool(is_in_range and has_typical_values and full_price_is_ten)


def _drop_nan(values: Float64Array) -> Float64Array:
    return values[~np.isnan(values)]


def _fold_header(header: str) -> str:
    return unicodedata.normalize("NFKC", header).casefold()
