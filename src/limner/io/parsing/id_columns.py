"""Parses id columns, and rejects ids that were rounded because a program treated them as numbers."""

import math
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_lines, join_sentences
from limner.data.events.read_options import ReadOptions
from limner.errors import InvalidInputError
from limner.io.columns import ParsedColumn, contains_byte, has_no_fractional_ids, parse_ids, sample_values
from limner.io.sources.source import RowSource

_EXCEL_SIGNIFICANT_DIGITS = 15
_LONG_INTEGER_PATTERN = r"^[1-9]\d{15,39}$"
_FLOAT_NOTATION_PATTERN = (
    r"^(\d[.,]\d{1,8}E\+\d\d|\d([.,]\d+)?[Ee]\+(1[5-9]|[23]\d)|\d\.\d+E(1[5-9]|2\d)|[1-9]\d{16,}\.0)$"
)
_GROUPED_DIGITS_PATTERN = r"^[1-9]\d{0,2}((,\d{3})+|( \d{3}){2,}|(\.\d{3}){2,})$"
"""An id to which a spreadsheet's number format has added thousands separators."""
_SAMPLE_SIZE = 200
_FIRST_BATCH_SIGNIFICANCE = 0.01
_LATER_BATCH_SIGNIFICANCE = 1e-7  # Lower, because a large source is tested many times.

_EXPORT_HINT = Message("Export the file again with this column as text, and do not save it from a spreadsheet.")


class IdColumnParser:
    """Parses the id columns of one source.

    Raises:
        InvalidInputError: If ids were rounded, so that distinct ids may be equal.
    """

    def __init__(self, source: RowSource, columns_by_role: Mapping[str, str], options: ReadOptions) -> None:
        self._source = source
        self._columns_by_role = columns_by_role
        self._explicit_roles = {role.lower() for role in options.columns}
        self._strips_zero_fraction = {}
        self._grouped_roles: set[str] = set()
        self._notes: list[Text] = []
        for role, column in columns_by_role.items():
            sample = sample_values(source.first_table[column])
            self._strips_zero_fraction[role] = has_no_fractional_ids(sample)
            if role != "phone" and _have_thousands_separators(sample):
                self._grouped_roles.add(role)
            self._check_float_range(role, source.first_table[column])
            self._check_float_notation(role, sample)
            if self._check_significant_digits(role, parse_ids(sample).values, _FIRST_BATCH_SIGNIFICANCE):
                warning = Message(
                    'The ids in column "{column}" have 16 or more digits and Excel has rounded them, '
                    "so distinct ids may now be equal.",
                    column=column,
                )
                self._notes.append(join_sentences(warning, Message("Export them again as text.")))

    def parse_column(self, role: str, column: pa.Array) -> ParsedColumn:
        """Parse one batch of the raw values of `role`."""
        self._check_float_range(role, column)
        ids = parse_ids(column, self._strips_zero_fraction[role])
        if role in self._grouped_roles:
            is_grouped = pc.match_substring_regex(ids.values, _GROUPED_DIGITS_PATTERN)
            digits = pc.replace_substring_regex(ids.values, r"\D", "")
            ids = ParsedColumn.from_valid_values(pc.if_else(is_grouped, digits, ids.values))
        if contains_byte(ids.values, "+"):
            self._check_float_notation(role, ids.values)
        sample = ids.values.take(np.arange(0, len(column), max(1, len(column) // _SAMPLE_SIZE)))
        self._check_significant_digits(role, sample, _LATER_BATCH_SIGNIFICANCE)
        return ids

    def get_notes(self) -> list[Text]:
        """Return a warning for each column that looks rounded, but was accepted."""
        return self._notes

    def _check_float_range(self, role: str, column: pa.Array | pa.ChunkedArray) -> None:
        """Raise if a floating-point column has an id above the range in which it holds every integer."""
        if pa.types.is_floating(column.type):
            largest_id = pc.max(pc.abs(column.cast(pa.float64()))).as_py() or 0
            significand_bits = np.finfo(f"float{column.type.bit_width}").nmant + 1
            if largest_id >= 2**significand_bits:
                raise self._create_rounded_ids_error(role, f"{largest_id:.0f}", _EXPORT_HINT)

    def _check_float_notation(self, role: str, ids: pa.Array) -> None:
        """Raise if an id is written as a floating-point number, such as 1.23457E+17."""
        float_ids = ids.filter(pc.match_substring_regex(ids, _FLOAT_NOTATION_PATTERN))
        if len(float_ids):
            raise self._create_rounded_ids_error(role, float_ids[0].as_py(), _EXPORT_HINT)

    def _check_significant_digits(self, role: str, sample: pa.Array, significance: float) -> bool:
        """Return whether the ids look rounded, and raise if so unless the user has assigned the column."""
        example = _find_rounded_id(sample, significance, self._source.is_workbook)
        # An event id is often a time in nanoseconds, which ends in zeros.
        if example is None or role in self._explicit_roles or role == "event_id":
            return example is not None
        confirmation = Message(
            "If the ids are correct as they are, specify {option}",
            option=Option("columns", {role: self._columns_by_role[role]}),
        )
        raise self._create_rounded_ids_error(role, example, join_lines(_EXPORT_HINT, confirmation), "columns")

    def _create_rounded_ids_error(
        self, role: str, example: str, hint: str, parameter: str | None = None
    ) -> InvalidInputError:
        message = Message(
            '{source}: column "{column}" contains ids such as {example}. '
            "A spreadsheet or a floating-point type has truncated them, so distinct ids may now be equal.",
            source=self._source.name,
            column=self._columns_by_role[role],
            example=example,
        )
        return InvalidInputError(message, hint=hint, parameter=parameter, value=example)


def _have_thousands_separators(sample: pa.Array) -> bool:
    """Return whether most ids that are long enough to have a thousands separator are numbers with one."""
    long_id_count = pc.greater(pc.binary_length(sample), len("999")).true_count
    return bool(pc.match_substring_regex(sample, _GROUPED_DIGITS_PATTERN).true_count * 2 > long_id_count)


def _find_rounded_id(sample: pa.Array, significance: float, may_be_floats: bool) -> str | None:
    """Return a rounded id if most long ids look rounded, with a false-alarm probability up to `significance`.

    Args:
        sample: Ids as text.
        significance: The accepted probability of a false alarm for ids with random digits.
        may_be_floats: Whether the text may be the exact value of a float, as that of a numeric cell is.
    """
    if (pc.max(pc.binary_length(sample)).as_py() or 0) <= _EXCEL_SIGNIFICANT_DIGITS:
        return None
    long_ids = (
        sample.filter(pc.match_substring_regex(sample, _LONG_INTEGER_PATTERN)).unique()[:_SAMPLE_SIZE].to_pylist()
    )
    lost_digit_counts = {digits: count for digits in long_ids if (count := _count_lost_digits(digits, may_be_floats))}
    if not long_ids or 2 * len(lost_digit_counts) < len(long_ids):
        return None
    log_probability = math.log10(math.comb(len(long_ids), len(lost_digit_counts))) - sum(lost_digit_counts.values())
    return str(next(iter(lost_digit_counts))) if log_probability <= math.log10(significance) else None


def _count_lost_digits(digits: str, may_be_float: bool) -> float:
    """Return the number of trailing digits of an id that rounding would explain, which is 0 for most intact ids."""
    if len(digits.rstrip("0")) <= _EXCEL_SIGNIFICANT_DIGITS:
        return len(digits) - _EXCEL_SIGNIFICANT_DIGITS
    nearest_float = float(digits)
    if int(digits) not in (int(nearest_float), int(Decimal(repr(nearest_float)))):
        return 0
    has_excel_precision = float(f"{nearest_float:.{_EXCEL_SIGNIFICANT_DIGITS}g}") == nearest_float
    return max(0, math.log10(math.ulp(nearest_float))) if may_be_float or has_excel_precision else 0
