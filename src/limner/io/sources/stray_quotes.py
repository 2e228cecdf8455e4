"""Tells a multi-line CSV value from several rows that an unescaped quote has merged into one record."""

import re
from collections.abc import Sequence
from itertools import pairwise

_EXAMINED_LINE_COUNT = 5
_NUMBER_OR_DATE_PATTERN = re.compile(r"[-+$€£¥]?\d[\d.,:/\sTZ+-]*")


def merges_rows(fields: Sequence[str], index: int, separator: str) -> bool:
    """Return whether `fields[index]`, in a record with the expected field count, spans several rows.

    That is so if its first line completes the record's own row, and its second line starts a row of the same shape,
    or if its later lines are rows.
    """
    first_line, *other_lines = fields[index].splitlines()
    next_lines = [line for line in other_lines if line]
    if has_consecutive_rows("\n".join(next_lines[:_EXAMINED_LINE_COUNT]), separator, len(fields)):
        return True
    own_fields = [*fields[:index], *first_line.split(separator)]
    if not next_lines or len(own_fields) != len(fields):
        return False
    next_fields = next_lines[0].split(separator)
    if len(next_lines) == 1 and len(next_fields) < len(fields):
        next_fields += fields[index + 1 :]
    return _are_similar_rows(own_fields, next_fields, len(fields))


def has_consecutive_rows(text: str, separator: str, column_count: int) -> bool:
    """Return whether two consecutive lines at the start of `text` are similar rows if quotes are ignored."""
    rows = [line.split(separator) for line in text.splitlines()[:_EXAMINED_LINE_COUNT] if line]
    return any(_are_similar_rows(first, second, column_count) for first, second in pairwise(rows))


def _are_similar_rows(first: list[str], second: list[str], column_count: int) -> bool:
    if column_count < 2 or min(len(first), len(second)) < column_count:
        return False
    if all(value.startswith(" ") for value in second[1:]):
        return False  # Prose has a space after each comma.
    value_pairs = [pair for pair in zip(first, second, strict=False) if all(pair)]
    if len(value_pairs) < 2:
        return False  # Such as the lines of indented JSON, which end with a comma.
    number_flags = [[bool(_NUMBER_OR_DATE_PATTERN.fullmatch(value.strip())) for value in pair] for pair in value_pairs]
    # A number in only one row is evidence against, but ids and SKUs are numeric in some rows only.
    return sum(map(all, number_flags)) * 2 >= sum(map(any, number_flags))
