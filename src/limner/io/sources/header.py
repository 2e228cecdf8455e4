"""Finds the header among the first rows of a text file or a sheet, which may start with title rows."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from limner.common.i18n import Message, Text
from limner.io.schema.column_names import normalize_name

HEADER_SEARCH_ROWS = 200

_MIN_KNOWN_NAME_COUNT = 2  # A single known name may be a title or a data value.
_NUMBER_OR_DATE_PATTERN = re.compile(r"[-+]?\d[\d.,:/\sT+-]*")


@dataclass(frozen=True)
class DetectedHeader:
    """The result of header detection.

    Attributes:
        data_offset: The number of rows before the first data row.
        names: One name per column, all empty if there is no header. An empty list if there are no rows.
        known_name_count: The number of distinct names that Limner recognizes.
        consistent_row_fraction: The fraction of rows, from the header on, that have the most common field count.
    """

    data_offset: int
    names: list[str]
    known_name_count: int
    consistent_row_fraction: float

    @property
    def is_present(self) -> bool:
        """Whether there is a header row."""
        return any(self.names)

    def describe_position(self) -> Text:
        """Return the header's part of the layout description."""
        return Message("header on line {line}", line=self.data_offset) if self.is_present else Message("no header")


def find_header(rows: list[list[str]], known_names: Set[str], has_positional_roles: bool) -> DetectedHeader:
    """Find the first row with the most `known_names`, or else the first full-width row, unless that row is data.

    Args:
        rows: The first rows of the file, split into fields.
        known_names: The normalized column names that identify a header row.
        has_positional_roles: Whether the user specified a column by position, which suggests there is no header.
    """
    nonblank_rows = {index: row for index, row in enumerate(rows) if not _is_blank(row)}
    if not nonblank_rows:
        return DetectedHeader(data_offset=len(rows), names=[], known_name_count=0, consistent_row_fraction=0)

    known_counts = {index: len(set(map(normalize_name, row)) & known_names) for index, row in nonblank_rows.items()}
    header_index = max(known_counts, key=known_counts.__getitem__)
    if known_counts[header_index] < _MIN_KNOWN_NAME_COUNT:
        header_index = _find_first_full_row(nonblank_rows)
    names = rows[header_index]
    known_count = known_counts[header_index]
    data_rows = [row for index, row in nonblank_rows.items() if index > header_index]
    row_counts_by_width = Counter(map(len, [names, *data_rows]))
    consistent_row_fraction = max(row_counts_by_width.values()) / row_counts_by_width.total()

    if known_count < _MIN_KNOWN_NAME_COUNT:
        has_data_values = any(_NUMBER_OR_DATE_PATTERN.fullmatch(name.strip()) for name in names)
        if has_data_values or (has_positional_roles and not known_count):
            return DetectedHeader(
                data_offset=header_index,
                names=[""] * len(names),
                known_name_count=0,
                consistent_row_fraction=consistent_row_fraction,
            )
    return DetectedHeader(header_index + 1, _match_data_width(names, data_rows), known_count, consistent_row_fraction)


def _is_blank(fields: list[str]) -> bool:
    return not any(field.strip() for field in fields)


def _get_most_common_width(rows: list[list[str]]) -> int:
    [(width, _row_count)] = Counter(map(len, rows)).most_common(1)
    return width


def _find_first_full_row(rows_by_index: dict[int, list[str]]) -> int:
    """Return the index of the first row of at least the usual width, preferring one with several values."""
    usual_width = _get_most_common_width(list(rows_by_index.values()))
    full_indices = [index for index, row in rows_by_index.items() if len(row) >= usual_width]
    for index in full_indices:
        value_count = sum(map(bool, rows_by_index[index]))
        if value_count > 1:
            return index
    return full_indices[0]


def _match_data_width(names: list[str], data_rows: list[list[str]]) -> list[str]:
    """Pad or truncate `names` if only the header, or only the data rows, end with extra separators."""
    if not data_rows:
        return names
    data_width = _get_most_common_width(data_rows)
    shared_width = min(data_width, len(names))
    regular_rows = (row for row in (names, *data_rows) if len(row) in (data_width, len(names)))
    if all(_is_blank(row[shared_width:]) for row in regular_rows):
        return names[:data_width] + [""] * (data_width - shared_width)
    return names
