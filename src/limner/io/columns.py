"""Operations on Arrow columns of raw values: conversion to text, normalization, and parsing of ids and names.

Logs repeat few distinct values, so most functions dictionary-encode a column and process each distinct value once.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.identity.in_memory import find_placeholder_candidates, get_string_buffers

BoolArray = NDArray[np.bool_]
TextConverter = Callable[[pa.Array], pa.Array]

_NULL_STRING = pa.scalar(None, pa.string())
NULL_PLACEHOLDERS = ["", "null", "(null)", "(not set)", "nan", "nat", "n/a", "#n/a", "<na>", "\\n", "undefined"]
_AMBIGUOUS_PLACEHOLDERS = ["na", "none", "nil", "-", "--", "无", "空"]
"""Placeholders for null, except in free text such as tags and titles, where they can be real values."""
_INVISIBLE_CHARACTERS = "\0\ufeff\u200b"

_LIST_LITERAL_PATTERN = r"""^\[(['"].*['"]|[\d, ]*)\]$"""  # A JSON or Python list.
_LIST_PUNCTUATION_PATTERN = r"""^\[['"]?|['"]?\]$|['"]?,\s*['"]?"""
_INTEGRAL_DECIMAL_PATTERN = r"^(-?\d+)\.0+$"
_EXCEL_TEXT_ESCAPE_PATTERN = r"""^="(.+)"$|^['`](\d+)$"""
_EXCEL_ERROR_PATTERN = r"^#[A-Z/0]+[!?]$"

_DEFAULT_SAMPLE_SIZE = 2_000
_DIGIT_PROBE_ROWS = 100
_MAX_FAST_PATH_CANDIDATE_FRACTION = 0.5
_INT64_LIMIT = 2.0**63
_BITS_PER_BYTE = 8


@dataclass(frozen=True)
class ParsedColumn:
    """The result of parsing a column.

    Attributes:
        values: The parsed values, null where the raw value is missing or invalid.
        is_invalid: For each row, whether a raw value is present but could not be parsed.
    """

    values: pa.Array
    is_invalid: BoolArray

    @classmethod
    def from_valid_values(cls, values: pa.Array) -> "ParsedColumn":
        """Create a result in which no row is invalid."""
        return cls(values, np.zeros(len(values), bool))


def to_bool_array(flags: pa.Array) -> BoolArray:
    """Convert an Arrow boolean array to NumPy, with null as False."""
    if isinstance(flags, pa.ChunkedArray) or not len(flags):
        return np.asarray(flags.fill_null(False))
    # Unpacking the bitmaps with NumPy is much faster than Arrow's own conversion.
    validity_bits, value_bits = (buffer and np.frombuffer(buffer, np.uint8) for buffer in flags.buffers())
    bit_count = flags.offset + len(flags)
    if flags.null_count:
        byte_count = math.ceil(bit_count / _BITS_PER_BYTE)
        value_bits = value_bits[:byte_count] & validity_bits[:byte_count]
    return np.unpackbits(value_bits, count=bit_count, bitorder="little")[flags.offset :].view(bool)


def match_values(column: pa.Array, values: Collection[str]) -> BoolArray:
    """Return which rows hold one of `values`. For a dictionary-encoded column, only the codes are compared."""
    if not isinstance(column, pa.DictionaryArray):
        return to_bool_array(pc.is_in(column, pa.array(values, pa.string())))
    codes = np.asarray(column.indices.fill_null(-1))
    is_match = np.zeros(len(column), bool)
    for code in np.flatnonzero(match_values(column.dictionary, values)).tolist():
        is_match |= codes == code
    return is_match


def build_dictionary_array(codes: pa.Array, values: pa.Array) -> pa.Array:
    """Return `values[codes]` as a dictionary array whose dictionary has no duplicates, even if `values` has."""
    encoded_values = pc.dictionary_encode(values)
    if len(encoded_values.dictionary) != len(values):
        codes = encoded_values.indices.take(codes)
    return pa.DictionaryArray.from_arrays(codes, encoded_values.dictionary, safe=False)


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one contiguous array, without copying if it already is one."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def normalize_column_type(column: pa.Array) -> pa.Array:
    """Decode dictionaries and cast all string types to `string`, the only one that every compute function supports."""
    data_type = column.type
    if pa.types.is_run_end_encoded(data_type):
        return normalize_column_type(pc.run_end_decode(column))
    if not pa.types.is_dictionary(data_type):
        return column.cast(_normalize_type(data_type))
    value_type = _normalize_type(data_type.value_type)
    return normalize_column_type(column.cast(pa.dictionary(data_type.index_type, value_type)).cast(value_type))


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    if data_type in (pa.large_string(), pa.string_view(), pa.null()):
        return pa.string()
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.list_(_normalize_type(data_type.value_type))
    return data_type


def map_distinct_values(column: pa.Array, convert: TextConverter, is_free_text: bool = False) -> ParsedColumn:
    """Parse a column by converting each distinct value once.

    Args:
        column: Raw values of any type.
        convert: Maps the distinct values, after `normalize_text`, to parsed values. Null marks a value as invalid.
        is_free_text: Passed to `normalize_text`.
    """
    encoded = _dictionary_encode(column)
    text = normalize_text(encoded.dictionary, is_free_text)
    values = convert(text)
    has_failed = pc.and_(text.is_valid(), values.is_null())
    if has_failed.true_count:
        is_invalid = to_bool_array(has_failed.take(encoded.indices))
    else:
        is_invalid = np.zeros(len(column), bool)
    is_unchanged = values.type == column.type and values.equals(encoded.dictionary)
    return ParsedColumn(column if is_unchanged else values.take(encoded.indices), is_invalid)


def _dictionary_encode(column: pa.Array) -> pa.Array:
    return pc.dictionary_encode(column if pa.types.is_primitive(column.type) else flatten_to_text(column))


def normalize_text(column: pa.Array, is_free_text: bool = False) -> pa.Array:
    """Return the values as trimmed NFC text, with placeholders such as "N/A" replaced by null.

    Args:
        column: Raw values of any type.
        is_free_text: Whether to keep values such as "none" and "-", which can be real tags or titles.
    """
    text = pc.utf8_trim_whitespace(pc.utf8_trim(cast_to_text(column), _INVISIBLE_CHARACTERS))
    if pc.string_is_ascii(text).false_count:
        text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\N{NO-BREAK SPACE}", " ")
    placeholders = NULL_PLACEHOLDERS if is_free_text else NULL_PLACEHOLDERS + _AMBIGUOUS_PLACEHOLDERS
    is_placeholder = pc.is_in(pc.ascii_lower(text), pa.array(placeholders))
    return pc.if_else(is_placeholder, _NULL_STRING, text) if is_placeholder.true_count else text


def fold_case_and_width(text: pa.Array) -> pa.Array:
    """Return `text` in lowercase NFKC, which also turns full-width digits and punctuation into ASCII."""
    return pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))


def cast_to_text(column: pa.Array) -> pa.Array:
    """Cast a column of any type to strings. An integral float is written as an integer, never as 1.785e+10."""
    if pa.types.is_floating(column.type):
        is_integral = pc.and_(pc.equal(pc.trunc(column), column), pc.less(pc.abs(column), _INT64_LIMIT))
        integers = pc.if_else(is_integral, column, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.string()), column.cast(pa.string()))
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    return column.cast(pa.string())


def flatten_to_text(column: pa.Array) -> pa.Array:
    """Cast a column to strings, joining the elements of a flat list with `MULTI_VALUE_SEPARATOR`."""
    if pa.types.is_list(column.type) and not pa.types.is_nested(column.type.value_type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), MULTI_VALUE_SEPARATOR)
    return cast_to_text(column)


def parse_ids(column: pa.Array, strip_zero_fraction: bool = True) -> ParsedColumn:
    """Parse ids as text, keeping leading zeros and case. No row is reported as invalid.

    Excel's text escapes (`="007"` and `'007`) are removed, and its error values (`#REF!`) become null.

    Args:
        column: Raw values of any type.
        strip_zero_fraction: Whether to remove the `.0` that data tools append to integer ids.
    """

    def clean_ids(text: pa.Array) -> pa.Array:
        if pc.ascii_is_alnum(text).false_count:
            text = pc.replace_substring_regex(text, _EXCEL_TEXT_ESCAPE_PATTERN, r"\1\2")
            text = pc.if_else(pc.match_substring_regex(text, _EXCEL_ERROR_PATTERN), _NULL_STRING, text)
            if strip_zero_fraction:
                text = pc.replace_substring_regex(text, _INTEGRAL_DECIMAL_PATTERN, r"\1")
        return text

    is_candidate = find_placeholder_candidates(column)
    if is_candidate is None or is_candidate.mean() > _MAX_FAST_PATH_CANDIDATE_FRACTION:
        return _clean_column(column, clean_ids, is_free_text=False)

    # Fast path: the ids need no cleaning, and only the few candidates can be placeholders for null.
    if is_candidate.any():
        candidate_is_null = map_distinct_values(column.filter(is_candidate), clean_ids).values.is_null()
        if candidate_is_null.true_count:
            is_placeholder = is_candidate.copy()
            is_placeholder[is_candidate] = to_bool_array(candidate_is_null)
            column = pc.if_else(is_placeholder, _NULL_STRING, column)
    return ParsedColumn.from_valid_values(column)


def contains_byte(text: pa.Array, character: str) -> bool:
    """Return whether any value may contain the ASCII `character`, by one scan of the data buffer."""
    offsets, data = get_string_buffers(text)
    return bool((data[offsets[0] : offsets[-1]] == ord(character)).any())


def has_no_fractional_ids(sample: pa.Array) -> bool:
    """Return whether no id has a nonzero fraction. Among versions such as 1.0, 1.1 and 1.10, `.0` is significant."""
    return not pc.match_substring_regex(sample, r"^-?\d+\.\d*[1-9]\d*$").true_count


def parse_text(column: pa.Array) -> ParsedColumn:
    """Parse free text, such as titles."""
    return map_distinct_values(column, lambda text: text, is_free_text=True)


def parse_categorical(column: pa.Array) -> ParsedColumn:
    """Parse free text with few distinct values into a dictionary array, which is faster to compare repeatedly."""
    encoded = _dictionary_encode(column)
    categories = normalize_text(encoded.dictionary, is_free_text=True)
    return ParsedColumn.from_valid_values(build_dictionary_array(encoded.indices, categories))


def parse_multi_valued(column: pa.Array) -> ParsedColumn:
    """Parse tags, categories or brands into values joined by `MULTI_VALUE_SEPARATOR`. List literals are accepted."""

    def normalize_separators(text: pa.Array) -> pa.Array:
        text = pc.replace_substring_regex(text, _INTEGRAL_DECIMAL_PATTERN, r"\1")
        list_elements = pc.replace_substring_regex(text, _LIST_PUNCTUATION_PATTERN, MULTI_VALUE_SEPARATOR)
        text = pc.if_else(pc.match_substring_regex(text, _LIST_LITERAL_PATTERN), list_elements, text)
        text = pc.replace_substring_regex(text, r"\s*\|[\s|]*", MULTI_VALUE_SEPARATOR)
        text = pc.utf8_trim(text, MULTI_VALUE_SEPARATOR)
        return pc.if_else(pc.equal(text, ""), _NULL_STRING, text)

    return _clean_column(column, normalize_separators, is_free_text=True)


def _clean_column(column: pa.Array, convert: TextConverter, is_free_text: bool) -> ParsedColumn:
    """Apply `convert`, unless the column has only digits, as in most large logs. No row is reported as invalid."""
    if not _has_only_digits(column):
        column = map_distinct_values(column, convert, is_free_text).values
    return ParsedColumn.from_valid_values(column)


def _has_only_digits(column: pa.Array) -> bool:
    if column.type != pa.string() or pc.ascii_is_decimal(column[:_DIGIT_PROBE_ROWS]).false_count:
        return False
    return not pc.ascii_is_decimal(column).false_count


def find_present_values(column: pa.Array | pa.ChunkedArray) -> BoolArray:
    """Return which raw values are neither missing nor a placeholder such as "N/A"."""
    values = combine_chunks(column)
    if pa.types.is_primitive(values.type):
        return ~to_bool_array(values.is_null(nan_is_null=True))
    encoded = _dictionary_encode(values)
    return to_bool_array(normalize_text(encoded.dictionary).is_valid().take(encoded.indices))


def find_blank_rows(table: pa.Table) -> BoolArray:
    """Return which rows have no value in any column. Each column is checked only in the rows that are still blank."""
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        checks_all_rows = is_blank.all()
        values = combine_chunks(column if checks_all_rows else column.filter(is_blank))
        if values.type != pa.string():
            is_empty = values.is_null(nan_is_null=True)
        elif _all_start_with_printable_ascii(values):
            return np.zeros(len(table), bool)
        else:
            is_empty = pc.or_(pc.equal(pc.binary_length(values), 0), pc.utf8_is_space(values)).fill_null(True)
        checked_rows = slice(None) if checks_all_rows else is_blank.copy()
        is_blank[checked_rows] = to_bool_array(is_empty)
        if not is_blank.any():
            break
    return is_blank


def _all_start_with_printable_ascii(text: pa.Array) -> bool:
    offsets, data = get_string_buffers(text)
    if not len(text) or text.null_count or not (offsets[1:] > offsets[:-1]).all():
        return False
    first_bytes = data.take(offsets[:-1]).view(np.int8)  # Signed, so non-ASCII bytes are negative.
    return bool(first_bytes.min() > ord(" "))


def sample_values(column: pa.Array | pa.ChunkedArray, sample_size: int = _DEFAULT_SAMPLE_SIZE) -> pa.Array:
    """Return about `sample_size` non-null values as normalized text, evenly spaced over the column.

    If all evenly spaced values are null, the distinct values of the whole column are used instead.
    """
    stride = max(1, len(column) // sample_size)
    raw_sample = combine_chunks(column.take(np.arange(0, len(column), stride)))
    sample = normalize_text(flatten_to_text(raw_sample)).drop_null()
    if len(sample) or len(raw_sample) == len(column):
        return sample
    return normalize_text(flatten_to_text(combine_chunks(column)).unique()).drop_null()[:sample_size]
