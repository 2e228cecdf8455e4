"""Parses numbers and amounts of money in common notations: ¥1,234.50, R$ 1.234,50, 1 350 zł, (12.00) and 12-."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message, Option
from limner.errors import InvalidInputError
from limner.io.columns import (
    ParsedColumn,
    combine_chunks,
    fold_case_and_width,
    map_distinct_values,
    normalize_text,
    to_bool_array,
)
from limner.io.parsing.currency_symbols import find_currency_codes
from limner.io.sources.source import RowSource

Float64Array = NDArray[np.float64]

DecimalMarkResolver = Callable[[str], str]
"""Returns "." or ",". It is called, with an example, only for values such as 1.234 that are valid with either mark."""

PAID_ROLES = ("order_total", "amount", "list_amount", "price", "list_price")
"""The roles from which the amount of an order line is computed, in order of precedence."""

CHARGE_ROLES = ("shipping", "tax", "order_shipping", "order_tax")
REFUND_ROLES = ("refund", "order_refund")
MONEY_ROLES = (*PAID_ROLES, *CHARGE_ROLES, *REFUND_ROLES, "discount", "subsidy")
NUMERIC_ROLES = ("rating", "weight", "quantity", "returned_quantity", "duration", *MONEY_ROLES)

MAX_NUMERIC_VALUE = 1e12
"""Larger values are invalid: they are barcodes or ids in the wrong column, not prices, counts or ratings."""

MONEY_TOLERANCE = 0.011
"""Amounts that differ by at most one cent are considered equal."""

ROUNDING_DECIMALS = 9
"""Computed amounts are rounded to this many decimals, to remove floating-point noise."""

_UNIT_OR_SPACE_PATTERN = r"pcs|件|个|[\s'’]"
_NUMBER_CHARACTERS = r"\d\s'’.,+\-−–()"
_CURRENCY_SYMBOL_PATTERN = rf"[\pL/]\.|[^{_NUMBER_CHARACTERS}]"  # The period of "Rs." is not a decimal mark.
_INTERRUPTED_NUMBER_PATTERN = rf"\d.*[^{_NUMBER_CHARACTERS}].*\d"  # "12€50" is not 1250.
_ACCOUNTING_NEGATIVE_PATTERN = r"^(?:\(([^-]*)\)|([^-]+)-)$"  # (12.00) or 12-
_FLOAT_LITERAL_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?$"
_AMBIGUOUS_MARK_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_PATTERNS_BY_DECIMAL_MARK = {
    ".": r"^[-+]?(\d*\.\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?)$",
    ",": r"^[-+]?(\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)$",
}


def assume_decimal_point(_example: str) -> str:
    """Resolve every ambiguous decimal mark to a point."""
    return "."


def parse_numbers(column: pa.Array, resolve_decimal_mark: DecimalMarkResolver) -> ParsedColumn:
    """Parse a column of any type to float64. A magnitude above `MAX_NUMERIC_VALUE` is invalid, and NaN is null."""
    if pa.types.is_integer(column.type) or column.type == pa.float64():
        values = column.cast(pa.float64(), safe=False)
        if not pc.less_equal(pc.abs(values), MAX_NUMERIC_VALUE).false_count:
            return ParsedColumn.from_valid_values(values)
        is_too_large = pc.greater(pc.abs(values), MAX_NUMERIC_VALUE)
        values = pc.if_else(pc.or_(is_too_large, pc.is_nan(values)), None, values)
        return ParsedColumn(values, to_bool_array(is_too_large))
    if column.type != pa.string():
        resolve_decimal_mark = assume_decimal_point
    return map_distinct_values(column, lambda text: _parse_text(text, resolve_decimal_mark))


def _parse_text(text: pa.Array, resolve_decimal_mark: DecimalMarkResolver) -> pa.Array:
    text = _strip_formatting(text)
    uses_decimal_point = pc.match_substring_regex(text, _PATTERNS_BY_DECIMAL_MARK["."])
    uses_decimal_comma = pc.match_substring_regex(text, _PATTERNS_BY_DECIMAL_MARK[","])
    ambiguous_values = text.filter(pc.match_substring_regex(text, _AMBIGUOUS_MARK_PATTERN))
    if len(ambiguous_values) and resolve_decimal_mark(ambiguous_values[0].as_py()) == ".":
        uses_decimal_comma = pc.and_not(uses_decimal_comma, uses_decimal_point)
    if uses_decimal_comma.true_count:
        with_decimal_point = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        text = pc.if_else(uses_decimal_comma, with_decimal_point, text)
    text = pc.if_else(uses_decimal_point, pc.replace_substring(text, ",", ""), text)
    is_number = pc.match_substring_regex(text, _FLOAT_LITERAL_PATTERN)
    values = pc.if_else(is_number, pc.utf8_ltrim(text, "+"), None).cast(pa.float64())
    return pc.if_else(pc.less_equal(pc.abs(values), MAX_NUMERIC_VALUE), values, None)


def _strip_formatting(text: pa.Array) -> pa.Array:
    """Remove currencies, units and grouping spaces, and write negative numbers with a leading ASCII minus."""
    if not pc.match_substring_regex(text, r"[^\d.,]").true_count:
        return text
    text = pc.replace_substring_regex(fold_case_and_width(text), _UNIT_OR_SPACE_PATTERN, "")
    has_symbol = extract_currency_symbols(text).is_valid()
    if has_symbol.true_count:
        text = pc.if_else(has_symbol, pc.replace_substring_regex(text, _CURRENCY_SYMBOL_PATTERN, ""), text)
    text = pc.replace_substring_regex(text, "[−–]", "-")
    return pc.replace_substring_regex(text, _ACCOUNTING_NEGATIVE_PATTERN, r"-\1\2")


def infer_decimal_mark(source: RowSource, numeric_columns: list[str], column: str, example: str) -> str:
    """Infer the decimal mark of `column` from its unambiguous values, or else from those of all `numeric_columns`.

    Args:
        source: The source, which is read up to the first batch with an unambiguous value.
        numeric_columns: All columns with a numeric role.
        column: The column with an ambiguous value.
        example: That value, such as "1.234".

    Raises:
        InvalidInputError: If the values use both marks, or nothing indicates either.
    """
    for batch in source.iter_batches():
        marks_by_column = {name: _find_decimal_marks(combine_chunks(batch.table[name])) for name in numeric_columns}
        marks = marks_by_column[column] or set().union(*marks_by_column.values())
        if len(marks) == 1:
            return marks.pop()
        if marks:
            break
    else:
        if source.has_typed_numbers and "." in example:
            return "."
        if source.separator == "," and "," in example:
            return "."  # Locales with a decimal comma do not use a comma as the field separator.
    raise InvalidInputError(
        Message(
            '{source}: the decimal mark of column "{column}" is ambiguous; '
            "{example} may be an integer or have three decimals.",
            source=source.name,
            column=column,
            example=example,
        ),
        hint=Message("Specify {first} or {second}", first=Option("decimal", "."), second=Option("decimal", ",")),
        parameter="decimal",
    )


def _find_decimal_marks(column: pa.Array) -> set[str]:
    """Return the decimal marks that the unambiguous values of a text column use."""
    if column.type != pa.string():
        return set()
    text = _strip_formatting(normalize_text(column.unique()))
    text = text.filter(pc.invert(pc.match_substring_regex(text, _AMBIGUOUS_MARK_PATTERN)))
    return {
        mark
        for mark, pattern in _PATTERNS_BY_DECIMAL_MARK.items()
        if pc.match_substring_regex(text, pattern).true_count
    }


def extract_currency_symbols(text: pa.Array) -> pa.Array:
    """Return the currency symbol or code that stands before or after each number, or null if there is none."""
    affixes = pc.dictionary_encode(pc.replace_substring_regex(text, f"[{_NUMBER_CHARACTERS}]+", ""))
    symbols = [affix if affix and find_currency_codes(affix) else None for affix in affixes.dictionary.to_pylist()]
    symbol_column = pa.array(symbols, pa.string()).take(affixes.indices)
    return pc.if_else(pc.match_substring_regex(text, _INTERRUPTED_NUMBER_PATTERN), None, symbol_column)


def scale_numbers(values: pa.Array, factors: Float64Array | float) -> pa.Array:
    """Multiply numbers by `factors`, without floating-point noise."""
    return pa.array((np.asarray(values) * factors).round(ROUNDING_DECIMALS), from_pandas=True)


def sum_columns(columns: list[ParsedColumn]) -> ParsedColumn:
    """Sum numeric columns by row, skipping nulls. A row is null if all its values are, and invalid if any is."""
    if len(columns) == 1:
        return columns[0]
    values = np.array([np.asarray(column.values) for column in columns])
    sums = pa.array(np.nansum(values, axis=0).round(ROUNDING_DECIMALS), mask=np.isnan(values).all(axis=0))
    return ParsedColumn(sums, np.any([column.is_invalid for column in columns], axis=0))
