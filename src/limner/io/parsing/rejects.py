"""Collects the rows that cannot be imported, each with its line number and reason."""

import csv
import io
from collections import Counter
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.data.identity.in_memory import get_string_buffers
from limner.io.columns import BoolArray, cast_to_text, combine_chunks, find_blank_rows, normalize_text, to_bool_array
from limner.io.reject_reasons import RejectCategory, RejectReason
from limner.io.sources.source import RowBatch

REJECTS_SCHEMA = pa.schema({"file": pa.string(), "line": pa.int64(), "reason": pa.string(), "row": pa.string()})
"""The columns of `rejects.csv`."""

MAX_FOOTNOTE_ROWS = 10

_MAX_QUOTED_VALUE_LENGTH = 60
_TOTALS_LABEL_COLUMN_COUNT = 2
_MIN_COLUMNS_FOR_FOOTNOTES = 3
TOTALS_LABEL_PATTERN = r"(?i)^\s*(((grand |sub)?totals?|sum)\s*([:：(].*)?|(合\s*计|总\s*计|小\s*计|汇总|共\s*\d).*)$"
_ASCII_LOWERCASE_BIT = 0x20
_MAX_ASCII_BYTE = 127

_REPEATED_HEADER = Message("repeated header")
_TOTALS_ROW = Message("totals row")
_FOOTNOTE_ROW = Message("footnote with a single value")


class Anomaly(Enum):
    """A kind of unexpected value that is reported in the audit, but does not reject its row."""

    RATE_AMONG_AMOUNTS = auto()
    INVALID_DISCOUNT = auto()
    INVALID_CHARGE = auto()
    UNSTATED_REFUND = auto()
    FAILED_REFUND = auto()


AnomalyCounts = Counter[tuple[Anomaly, str]]
"""The number of values by anomaly and column name."""


class RejectedRow(NamedTuple):
    """A rejected row, with its raw values as one line of text."""

    file_name: str
    line_number: int
    reason: RejectReason
    text: str


class RejectCollector:
    """Collects the rejected rows of one batch. Each row keeps the first reason that it was rejected for.

    Attributes:
        batch: The raw rows.
        is_rejected: For each row of `batch`, whether it was rejected so far.
        is_not_data: Whether it was rejected as a repeated header or a totals row, whose amounts repeat others.
        anomaly_counts: The unexpected values in rows that are not rejected for them.
    """

    def __init__(self, source_name: str, batch: RowBatch) -> None:
        self.batch = batch
        self.is_rejected: BoolArray = np.zeros(len(batch.table), bool)
        self.is_not_data: BoolArray = np.zeros(len(batch.table), bool)
        self.anomaly_counts: AnomalyCounts = Counter()
        self._file_name = batch.file_name or source_name
        self._reasons_by_row_index: dict[int, RejectReason] = {}

    def reject_rows(
        self,
        is_invalid: BoolArray,
        reason: Message,
        raw_values: pa.Array | None = None,
        *,
        column: str | None = None,
        category: RejectCategory = RejectCategory.INVALID,
    ) -> None:
        """Reject the rows where `is_invalid` is true.

        Args:
            is_invalid: One flag per row of the batch.
            reason: A lowercase clause. With `raw_values`, an unfilled template that may use `{value}` and `{column}`.
            raw_values: The value to quote for each row of the batch.
            column: The name of the column at fault.
            category: Whether the rows count toward the limit on rejected rows.
        """
        if not is_invalid.any():
            return
        row_indices = np.flatnonzero(is_invalid & ~self.is_rejected)
        self.is_rejected[row_indices] = True
        self.is_not_data[row_indices] = category is RejectCategory.NOT_DATA
        if raw_values is None:
            self._reasons_by_row_index |= dict.fromkeys(row_indices.tolist(), RejectReason(reason, category=category))
            return
        invalid_values = cast_to_text(raw_values.take(row_indices)).to_pylist()
        for row_index, raw_value in zip(row_indices.tolist(), invalid_values, strict=True):
            value = (raw_value or "").strip()[:_MAX_QUOTED_VALUE_LENGTH]
            self._reasons_by_row_index[row_index] = RejectReason(reason, {"column": column, "value": value}, category)

    def reject_non_data_rows(
        self, is_incomplete: BoolArray, lacks_time: BoolArray, has_only_numbers: BoolArray
    ) -> None:
        """Reject repeated headers, as in concatenated files, and the totals and footnotes that exports append.

        Args:
            is_incomplete: The rows in which some role has no value. Only these can be totals or footnotes.
            lacks_time: The rows without a time in a log with times. Their label may be in any column.
            has_only_numbers: The rows with an amount but no id or time, which are unlabeled totals.
        """
        table = self.batch.table
        text_columns = [name for name in table.column_names if table[name].type == pa.string()]
        if len(text_columns) > 1:
            is_header = _find_repeated_headers(table, text_columns[0], text_columns[-1])
            self.reject_rows(is_header, _REPEATED_HEADER, category=RejectCategory.NOT_DATA)
        if text_columns and is_incomplete.any():
            is_total = _find_labeled_totals(table, text_columns[:_TOTALS_LABEL_COLUMN_COUNT], is_incomplete)
            if lacks_time.any():
                is_total |= _find_labeled_totals(table, text_columns[_TOTALS_LABEL_COLUMN_COUNT:], lacks_time)
            self.reject_rows(is_total, _TOTALS_ROW, category=RejectCategory.NOT_DATA)
            is_footnote = _find_footnotes(table, is_incomplete) & ~has_only_numbers
            self.reject_rows(is_footnote, _FOOTNOTE_ROW, category=RejectCategory.FOOTNOTE)
        self.reject_rows(has_only_numbers, _TOTALS_ROW, category=RejectCategory.NOT_DATA)

    def get_rejected_rows(self) -> list[RejectedRow]:
        """Return the rejected rows and the malformed lines of the batch, in line order."""
        row_indices = np.array(list(self._reasons_by_row_index), np.int64)
        line_numbers = self.batch.line_numbers[row_indices].tolist()
        columns = [
            cast_to_text(combine_chunks(column.take(row_indices))).to_pylist() for column in self.batch.table.columns
        ]
        lines = map(_format_csv_line, zip(*columns, strict=True))
        rejected_rows = [
            RejectedRow(self._file_name, line_number, reason, line)
            for line_number, reason, line in zip(line_numbers, self._reasons_by_row_index.values(), lines, strict=True)
        ]
        rejected_rows += [
            RejectedRow(self._file_name, line.line_number, line.reason, line.text)
            for line in self.batch.malformed_lines
        ]
        return sorted(rejected_rows, key=lambda row: (row.line_number, row.text))


def remove_blank_rows(batch: RowBatch) -> RowBatch:
    """Return `batch` in one chunk, without the rows that have no value."""
    table = batch.table.combine_chunks()
    is_blank = find_blank_rows(table)
    if not is_blank.any():
        return replace(batch, table=table)
    return replace(batch, table=table.filter(~is_blank), line_numbers=batch.line_numbers[~is_blank])


def build_rejects_table(rows: list[RejectedRow]) -> pa.Table:
    """Convert rejected rows to a table with `REJECTS_SCHEMA`."""
    records = [
        {"file": row.file_name, "line": row.line_number, "reason": row.reason.format_english(), "row": row.text}
        for row in rows
    ]
    return pa.Table.from_pylist(records, REJECTS_SCHEMA)


def _find_repeated_headers(table: pa.Table, first_name: str, last_name: str) -> BoolArray:
    """Return the rows that repeat two column names. The first may follow a byte order mark."""
    first_values = combine_chunks(table[first_name])
    offsets, data = get_string_buffers(first_values)
    last_byte_of_name = first_name.encode()[-1]
    if not (data[offsets[0] : offsets[-1]] == last_byte_of_name).any():  # A fast negative for numeric ids.
        return np.zeros(len(table), bool)
    is_header = to_bool_array(pc.ends_with(first_values, first_name))
    if not is_header.any():
        return is_header
    return is_header & to_bool_array(pc.starts_with(combine_chunks(table[last_name]), last_name))


def _find_labeled_totals(table: pa.Table, label_columns: list[str], is_incomplete: BoolArray) -> BoolArray:
    is_total = np.zeros(len(table), bool)
    for name in label_columns:
        values = combine_chunks(table[name])
        row_indices = np.flatnonzero(is_incomplete & _find_possible_totals_labels(values))
        if row_indices.size:
            is_total[row_indices] |= to_bool_array(
                pc.match_substring_regex(values.take(row_indices), TOTALS_LABEL_PATTERN)
            )
    return is_total


def _find_possible_totals_labels(values: pa.Array) -> BoolArray:
    """Filter by the first byte, so that the regular expression runs on few values."""
    offsets, data = get_string_buffers(values)
    if not len(data):
        return np.zeros(len(values), bool)
    first_bytes = data.take(offsets[:-1], mode="clip")
    letters = first_bytes | _ASCII_LOWERCASE_BIT  # Setting this bit converts an ASCII letter to lowercase.
    # The initials of "grand total", "subtotal" or "sum", and "total".
    has_label_initial = (letters == ord("g")) | (letters == ord("s")) | (letters == ord("t"))
    starts_with_whitespace = first_bytes <= ord(" ")
    may_be_chinese = first_bytes > _MAX_ASCII_BYTE
    return np.asarray(starts_with_whitespace | may_be_chinese | has_label_initial)


def _find_footnotes(table: pa.Table, is_incomplete: BoolArray) -> BoolArray:
    """Return the rows with exactly one value among the last `MAX_FOOTNOTE_ROWS` rows."""
    is_footnote = np.zeros(len(table), bool)
    if table.num_columns >= _MIN_COLUMNS_FOR_FOOTNOTES:
        start = max(len(table) - MAX_FOOTNOTE_ROWS, 0)
        row_indices = np.flatnonzero(is_incomplete[start:]) + start
        has_value = [
            to_bool_array(normalize_text(combine_chunks(column.take(row_indices))).is_valid())
            for column in table.columns
        ]
        is_footnote[row_indices] = np.sum(has_value, axis=0) == 1
    return is_footnote


def _format_csv_line(values: tuple[str | None, ...]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(values)
    return buffer.getvalue()
