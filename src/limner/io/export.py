"""Writes tables as CSV, TSV, Parquet or Excel files, in which no value is ever evaluated as a formula.

The writer of each format is imported on demand, to keep the start-up of short commands fast.
"""

import codecs
import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message
from limner.common.progress import track_progress
from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.errors import InvalidParameterError, LimitExceededError
from limner.io.columns import normalize_column_type

MAX_EXCEL_ROWS = 1_048_576
MAX_EXCEL_CELL_LENGTH = 32_767
NUMBER_FORMAT_KEY = b"number_format"
"""The key, in the metadata of an Arrow field, of its Excel number format."""

_SUPPORTED_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_FORMULA_PATTERN = r"^[\s\x{FEFF}]*[=+\-@＝＋－＠]|^[\t\r]"
_NUMBER_PATTERN = r"^[-+]?\d+(\.\d+)?$"

_EXCEL_BATCH_ROWS = 10_000
_WIDTH_SAMPLE_ROWS = 200
# Column widths are in characters.
_MIN_CONTENT_WIDTH = 12
_MAX_COLUMN_WIDTH = 60
_FILTER_BUTTON_WIDTH = 2
_COLUMN_PADDING = 2


def validate_export_path(path: str | PathLike[str]) -> Path:
    """Expand `path` and check its extension, so that a caller can fail before it computes the table.

    Raises:
        InvalidParameterError: If the extension is not that of a supported format.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in _SUPPORTED_SUFFIXES:
        raise InvalidParameterError(
            Message("{path} does not have the extension of a supported format.", path=str(path)),
            hint=Message("Use .csv, .tsv, .parquet or .xlsx."),
            parameter="path",
            value=str(path),
        )
    return path


def export(table: pa.Table, path: str | PathLike[str]) -> None:
    """Write a table to a file, replacing an existing file atomically.

    Args:
        table: The table, such as the result of `Workspace.labels()`.
        path: The output file. Its extension selects the format: .csv, .tsv, .parquet or .xlsx.

    Raises:
        InvalidParameterError: If the extension is not supported.
        LimitExceededError: If the table does not fit in an Excel sheet.
    """
    path = validate_export_path(path)
    suffix = path.suffix.lower()
    with replace_atomically(path) as temporary_path:
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            pq.write_table(table, temporary_path, compression="zstd")
        elif suffix == ".xlsx":
            _write_xlsx(_flatten_table(table), temporary_path)
        else:
            with temporary_path.open("wb") as file:
                write_csv(table, file, "\t" if suffix == ".tsv" else ",", for_excel=True)


def write_csv(table: pa.Table, file: BinaryIO, separator: str = ",", for_excel: bool = False) -> None:
    """Write a table as UTF-8 CSV, with quotes only if some value needs them.

    Args:
        table: The table.
        file: The output stream.
        separator: The field separator.
        for_excel: Whether to start non-ASCII output with a byte order mark, which Excel needs to detect UTF-8.
    """
    from pyarrow import csv

    table = _flatten_table(table)
    header = _escape_formulas(pa.array(table.column_names))
    table = pa.table([_escape_formulas(column) for column in table.columns], header.to_pylist())
    texts = [header, *(column for column in table.columns if column.type == pa.string())]
    if for_excel and not all(pc.all(pc.string_is_ascii(text), min_count=0).as_py() for text in texts):
        file.write(codecs.BOM_UTF8)
    special_characters = f'["\r\n{separator}]'
    needs_quotes = any(pc.any(pc.match_substring_regex(text.unique(), special_characters)).as_py() for text in texts)
    quoting = "needed" if needs_quotes else "none"
    csv.write_csv(table, file, csv.WriteOptions(delimiter=separator, quoting_style=quoting, quoting_header=quoting))


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Signed numbers are safe."""
    if column.type != pa.string():
        return column
    values = column.unique()
    is_formula = pc.and_not(
        pc.match_substring_regex(values, _FORMULA_PATTERN), pc.match_substring_regex(values, _NUMBER_PATTERN)
    )
    formulas = values.filter(is_formula)
    if not len(formulas):
        return column
    return pc.if_else(pc.is_in(column, formulas), pc.binary_join_element_wise("'", column, ""), column)


def _flatten_table(table: pa.Table) -> pa.Table:
    """Convert the columns to types that spreadsheets support, keeping the field metadata."""
    columns = [_flatten_column(column) for column in table.columns]
    fields = (field.with_type(column.type) for field, column in zip(table.schema, columns, strict=True))
    return pa.table(columns, pa.schema(fields))


def _flatten_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column to numbers, booleans, naive local times or `string`, the one text type that writers escape.

    Lists of strings are joined, and other nested values are encoded as JSON.
    """
    column = normalize_column_type(column)
    data_type = column.type
    if pa.types.is_timestamp(data_type):
        return pc.local_timestamp(column)
    if data_type == pa.string() or pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
        return column
    if data_type == pa.list_(pa.string()):
        return pc.binary_join(column, MULTI_VALUE_SEPARATOR)
    return pa.array(list(map(_format_value, column.to_pylist())), pa.string())


def _format_value(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def _write_xlsx(table: pa.Table, path: Path) -> None:
    import xlsxwriter

    _check_excel_limits(table)
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 1)  # The header row and the first column.
        sheet.autofilter(0, 0, len(table), table.num_columns - 1)  # First row and column, then last row and column.
        header_format = workbook.add_format({"bold": True})
        column_writers = []
        for column_index, field in enumerate(table.schema):
            number_format = _get_number_format(field)
            cell_format = workbook.add_format({"num_format": number_format}) if number_format else None
            sheet.set_column(column_index, column_index, _compute_column_width(field.name, table.column(column_index)))
            sheet.write_string(0, column_index, field.name, header_format)
            # Unlike `write`, `write_string` never turns text into a formula or a link.
            write_cell = sheet.write_string if field.type == pa.string() else sheet.write
            column_writers.append((write_cell, cell_format))
        for row_index, row in enumerate(_iter_rows(table), start=1):  # Row 0 is the header.
            for column_index, value in enumerate(row):
                if value is not None:
                    write_cell, cell_format = column_writers[column_index]
                    write_cell(row_index, column_index, value, cell_format)


def _check_excel_limits(table: pa.Table) -> None:
    max_data_rows = MAX_EXCEL_ROWS - 1  # The header takes one row.
    if len(table) > max_data_rows:
        raise LimitExceededError(
            Message(
                "The table has {count:,} rows, but an Excel sheet holds at most {limit:,} rows.",
                count=len(table),
                limit=max_data_rows,
            ),
            hint=Message("Export to .csv or .parquet instead."),
        )
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type != pa.string():
            continue
        max_length = pc.max(pc.utf8_length(column)).as_py() or 0
        if max_length > MAX_EXCEL_CELL_LENGTH:
            raise LimitExceededError(
                Message(
                    'Column "{column}" has text longer than the {limit:,} characters that an Excel cell holds.',
                    column=name,
                    limit=MAX_EXCEL_CELL_LENGTH,
                ),
                hint=Message("Export to .csv or .parquet instead."),
            )


def _get_number_format(field: pa.Field) -> str:
    if pa.types.is_temporal(field.type):
        return "yyyy-mm-dd" if pa.types.is_date(field.type) else "yyyy-mm-dd hh:mm:ss"
    return str((field.metadata or {}).get(NUMBER_FORMAT_KEY, b"").decode())


def _compute_column_width(name: str, column: pa.ChunkedArray) -> int:
    """Return a width that fits the header and the first values. Floats are not measured, since Excel rounds them."""
    from rich.cells import cell_len

    values = [] if pa.types.is_floating(column.type) else column[:_WIDTH_SAMPLE_ROWS].to_pylist()
    value_widths = [cell_len(str(value)) for value in values]
    content_width = max(_MIN_CONTENT_WIDTH, cell_len(name) + _FILTER_BUTTON_WIDTH, *value_widths)
    return min(content_width + _COLUMN_PADDING, _MAX_COLUMN_WIDTH)


def _iter_rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    batch_count = len(table) // _EXCEL_BATCH_ROWS + 1
    for batch in track_progress(table.to_batches(_EXCEL_BATCH_ROWS), Message("Writing the sheet"), batch_count):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
