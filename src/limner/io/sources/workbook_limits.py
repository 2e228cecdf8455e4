"""Refuses workbooks that would exhaust memory, before the native reader allocates it and aborts the process."""

import io
import re
import zipfile
from collections.abc import Iterator

from limner.common.i18n import Message
from limner.errors import LimitExceededError
from limner.io.sources.input_files import check_zip_entries

_BYTES_PER_GIB = 2**30
MAX_UNCOMPRESSED_BYTES = 4 * _BYTES_PER_GIB

MAX_SPARSE_CELL_COUNT = 30_000_000
"""The size of a sheet's used range, which is allocated densely, unless at least `MIN_FILLED_FRACTION` has values."""
MIN_FILLED_FRACTION = 0.05

_CHUNK_BYTES = 4 * 2**20
_LETTER_COUNT = 26
# Columns A to Z of rows 1 to 1,099,999 are within the limit, so most sheets need only this faster search.
_DISTANT_REFERENCE_PATTERN = re.compile(rb"""r=["'](?:[A-Za-z]{2,}\d|[A-Za-z](?:\d{8}|(?!10)\d{7}))""")
# A cell that has only a style is an empty element, and is not allocated.
_FILLED_CELL_PATTERN = re.compile(rb"""[<:]c\s(?:[^<>]*\s)?r=["']([A-Za-z]{1,9})(\d{1,18})["'][^<>]*(?<!/)>(?!</)""")


def check_workbook_limits(file_name: str, content: bytes) -> None:
    """Raise `LimitExceededError` if a zipped workbook is too large, or has a value far from its other cells."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = archive.infolist()
        check_zip_entries(file_name, entries)
        if sum(entry.file_size for entry in entries) > MAX_UNCOMPRESSED_BYTES:
            raise LimitExceededError(
                Message(
                    "{source} is larger than {limit} GB when uncompressed.",
                    source=file_name,
                    limit=MAX_UNCOMPRESSED_BYTES // _BYTES_PER_GIB,
                ),
                hint=Message("Save the sheet as CSV."),
            )
        for entry in entries:
            is_sheet = entry.filename.lower().endswith(".xml") and "sheet" in entry.filename.lower()
            if is_sheet and any(map(_DISTANT_REFERENCE_PATTERN.search, _read_xml_chunks(archive, entry))):
                _check_used_range(file_name, _read_xml_chunks(archive, entry))


def _read_xml_chunks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the content of `entry` in chunks that do not split a tag."""
    with archive.open(entry) as file:
        partial_tag = b""
        while chunk := file.read(_CHUNK_BYTES):
            complete_tags, bracket, remainder = chunk.rpartition(b"<")
            yield partial_tag + complete_tags
            partial_tag = bracket + remainder


def _check_used_range(file_name: str, chunks: Iterator[bytes]) -> None:
    column_letters = {b"A"}
    row_count = 0
    filled_count = 0
    for chunk in chunks:
        if references := _FILLED_CELL_PATTERN.findall(chunk):
            column_letters.update(letters for letters, _ in references)
            row_count = max(row_count, *(int(digits) for digits in {digits for _, digits in references}))
            filled_count += len(references)
    last_column = max(column_letters, key=_parse_column_number)
    cell_count = _parse_column_number(last_column) * row_count
    if cell_count > MAX_SPARSE_CELL_COUNT and filled_count < MIN_FILLED_FRACTION * cell_count:
        raise LimitExceededError(
            Message(
                "{source} has a mostly empty sheet whose values extend to {cell}; the limit is {limit:,} cells.",
                source=file_name,
                cell=last_column.decode() + str(row_count),
                limit=MAX_SPARSE_CELL_COUNT,
            ),
            hint=Message("Delete the values outside the table, or save the sheet as CSV."),
        )


def _parse_column_number(letters: bytes) -> int:
    """Convert A to 1, Z to 26 and AA to 27."""
    number = 0
    for letter in letters.upper():
        number = number * _LETTER_COUNT + letter - ord("A") + 1
    return number
