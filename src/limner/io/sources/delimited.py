"""Reads CSV and other delimited text, detecting the separator and the header from the first lines."""

import csv
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.io.sources.baskets import detect_basket_separator, is_basket_file, open_baskets
from limner.io.sources.csv_reader import BLOCK_BYTES, build_field_count_reject, read_csv_batches, read_line_batches
from limner.io.sources.header import HEADER_SEARCH_ROWS, DetectedHeader, find_header
from limner.io.sources.source import NoRowsError, RowBatch, RowSource, make_unique_column_names
from limner.io.sources.text import TextFile

_SEPARATOR_TITLES = {
    ",": Message("comma-separated"),
    "\t": Message("tab-separated"),
    ";": Message("semicolon-separated"),
    "|": Message("pipe-separated"),
    "::": Message("double-colon-separated"),
    " ": Message("space-separated"),
}
"""The candidate separators. Of two with equal scores, the earlier is selected."""

_SPLIT_PATTERNS = {"::": "::", " ": r"\s+"}
"""Separators that CSV parsers do not support. Their files are read as lines and split by these patterns."""

_MAX_SNIFFED_LINE_LENGTH = 50_000
_MIN_CONSISTENT_ROW_FRACTION = 0.5


def open_delimited(
    file: TextFile, known_names: Set[str], has_positional_roles: bool, size_bytes: int | None
) -> RowSource:
    """Open delimited text. A file without a known header whose lines vary in length is opened as a basket file.

    Args:
        file: The text file.
        known_names: The normalized column names that identify a header row.
        has_positional_roles: Whether the user specified a column by position, which suggests there is no header.
        size_bytes: The uncompressed size, if known, to estimate the number of batches.
    """
    lines = file.get_head_lines(HEADER_SEARCH_ROWS)
    candidates = [
        _Dialect.from_lines(lines, separator, known_names, has_positional_roles) for separator in _SEPARATOR_TITLES
    ]
    dialect = max(candidates, key=_Dialect.compute_score)
    header = dialect.header
    if not header.names:
        raise NoRowsError(Message("{source} is empty.", source=file.name))
    if not header.known_name_count and not has_positional_roles and is_basket_file(lines):
        return open_baskets(file, detect_basket_separator(lines))
    column_names = make_unique_column_names(file.name, header.names)
    layout = Message(
        "CSV, {encoding}, {separator}, {header}",
        encoding=file.encoding_title,
        separator=_SEPARATOR_TITLES[dialect.separator],
        header=header.describe_position(),
    )
    return RowSource(
        file.name,
        layout,
        lambda: _read_batches(file, dialect, column_names),
        dialect.separator,
        has_header=header.is_present,
        batch_count=size_bytes and size_bytes // BLOCK_BYTES + 1,
    )


@dataclass(frozen=True)
class _Dialect:
    """A candidate separator and the header that results from it, with `data_offset` counted in lines."""

    separator: str
    header: DetectedHeader

    @classmethod
    def from_lines(
        cls, lines: list[str], separator: str, known_names: Set[str], has_positional_roles: bool
    ) -> "_Dialect":
        rows, line_offsets = _split_head_lines(lines, separator)
        header = find_header(rows, known_names, has_positional_roles)
        return cls(separator, replace(header, data_offset=line_offsets[header.data_offset]))

    def compute_score(self) -> tuple[bool, int, bool, float, int]:
        """Return a sort key. Spaces also occur in titles and timestamps, so they rank below other separators."""
        header = self.header
        splits_rows = len(header.names) > 1 and header.consistent_row_fraction > _MIN_CONSISTENT_ROW_FRACTION
        is_reliable = splits_rows and self.separator != " "
        return (
            is_reliable and header.known_name_count > 0,
            header.known_name_count,
            is_reliable,
            header.consistent_row_fraction if splits_rows else 0.0,
            header.is_present - header.data_offset,  # The fewest skipped lines: decimal commas do not split a header.
        )


def _split_head_lines(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the line offset of each row and of the end. A quoted field may span several lines."""
    if separator in _SPLIT_PATTERNS:
        rows = [line.strip().split(None if separator == " " else separator) for line in lines]
        return rows, list(range(len(lines) + 1))
    rows = []
    line_offsets = [0]
    reader = csv.reader((line[:_MAX_SNIFFED_LINE_LENGTH] for line in lines), delimiter=separator)
    try:
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
    except csv.Error:
        pass  # A field exceeds the size limit of the csv module. The rows before it are enough.
    return rows, line_offsets


def _read_batches(file: TextFile, dialect: _Dialect, column_names: list[str]) -> Iterator[RowBatch]:
    if dialect.separator in _SPLIT_PATTERNS:
        for line_batch in read_line_batches(file, dialect.header.data_offset):
            yield _split_line_batch(line_batch, _SPLIT_PATTERNS[dialect.separator], column_names)
    else:
        yield from read_csv_batches(file, dialect.separator, dialect.header.data_offset, column_names)


def _split_line_batch(line_batch: RowBatch, pattern: str, column_names: list[str]) -> RowBatch:
    column_count = len(column_names)
    lines = pc.utf8_trim_whitespace(line_batch.table["line"]).combine_chunks()
    rows = pc.split_pattern_regex(lines, pattern)
    field_counts = np.asarray(pc.list_value_length(rows))
    is_well_formed = field_counts == column_count
    is_malformed = ~is_well_formed & (np.asarray(pc.binary_length(lines)) > 0)
    malformed_lines = [
        build_field_count_reject(
            int(line_batch.line_numbers[index]), lines[index].as_py(), int(field_counts[index]), column_count
        )
        for index in np.flatnonzero(is_malformed)
    ]
    rows = rows.filter(is_well_formed)
    table = pa.table([pc.list_element(rows, index) for index in range(column_count)], column_names)
    return RowBatch(table, line_batch.line_numbers[is_well_formed], malformed_lines)
