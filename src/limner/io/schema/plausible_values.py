"""Checks whether the values of a column fit the role that its name suggests."""

import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import sample_values
from limner.io.parsing.numbers import assume_decimal_point, parse_numbers
from limner.io.schema.column_names import normalize_name
from limner.io.schema.order_statuses import EXCLUDING_STATES, FALSE_WORDS, TRUE_WORDS, StatusResolver
from limner.io.sources.source import RowSource

FREE_SHIPPING_PATTERN = r"(?i)^(free( shipping| delivery)?|包邮|免邮|免运费|免费)$"

_AMBIGUOUS_NUMERIC_ROLES = ("rating", "weight", "duration", "list_price", "shipping", "tax", "returned_quantity")
"""Roles whose names also head non-numeric columns with another meaning, such as a rating of "PG-13"."""

_AMBIGUOUS_REFUND_NAMES = ("refund", "refunds", "refunded", "退款")
_MAX_TAX_RATE_COUNT = 3
_MIN_VALUES_PER_TAX_RATE = 10


def has_plausible_values(source: RowSource, column: str, role: str) -> bool:
    """Return whether `column`, whose name matches `role`, has values that fit it."""
    sample = sample_values(source.first_table[column])
    if not len(sample):
        return source.batch_count != 1  # Later batches may have values.
    if role == "shipping":
        sample = pc.replace_substring_regex(sample, FREE_SHIPPING_PATTERN, "0")
    if role == "tax" and _are_tax_rates(sample):
        return False
    if role in _AMBIGUOUS_NUMERIC_ROLES:
        return are_mostly_numbers(sample)
    if role in ("cancelled", "paid"):
        return are_flags(sample) and (role == "cancelled" or sample.unique().to_pylist() != ["0"])
    if role == "refund" and normalize_name(column) in _AMBIGUOUS_REFUND_NAMES:
        return are_mostly_numbers(sample) and not are_flags(sample)
    if role == "event_id":  # Excludes the id of an event type, or of a concert.
        return source.has_nested_lines or len(sample.unique()) * 2 > len(sample)
    if role == "payment" and normalize_name(column) == "payment":  # Excludes a paid amount and a payment status.
        resolver = StatusResolver({}, {})
        states = (resolver.resolve_status(value, "payment") for value in sample.unique().to_pylist())
        has_words = parse_numbers(sample, assume_decimal_point).is_invalid.any()
        return bool(has_words) and not any(state & EXCLUDING_STATES for state in states)
    return True


def are_mostly_numbers(sample: pa.Array) -> bool:
    """Return whether more than half of the text values in `sample` are numbers."""
    return bool(parse_numbers(sample, assume_decimal_point).is_invalid.sum() * 2 < len(sample))


def are_flags(sample: pa.Array) -> bool:
    """Return whether all text values in `sample` are Booleans, such as "yes", "FALSE" or 0."""
    return not pc.is_in(pc.utf8_lower(sample), pa.array([*TRUE_WORDS, *FALSE_WORDS])).false_count


def _are_tax_rates(sample: pa.Array) -> bool:
    """Amounts of tax vary with the order. Rates have a percent sign, or are a few values that recur."""
    if pc.ends_with(sample, "%").true_count:
        return True
    nonzero_values = sample.filter(pc.match_substring_regex(sample, "[1-9]"))
    distinct_count = len(nonzero_values.unique())
    return (
        0 < distinct_count <= _MAX_TAX_RATE_COUNT and len(nonzero_values) >= _MIN_VALUES_PER_TAX_RATE * distinct_count
    )
