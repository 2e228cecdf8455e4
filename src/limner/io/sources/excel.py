"""Reads Excel workbooks. Every cell is read as text."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_list, join_sentences
from limner.errors import InvalidInputError
from limner.io.schema.column_names import normalize_name
from limner.io.sources.concatenation import has_most_columns, has_role_column, is_after_sales_name
from limner.io.sources.header import HEADER_SEARCH_ROWS, DetectedHeader, find_header
from limner.io.sources.source import (
    NoRowsError,
    RowSource,
    create_unknown_name_in_source_error,
    make_unique_column_names,
)
from limner.io.sources.tables import create_table_source
from limner.io.sources.workbook_limits import check_workbook_limits

_DEFINING_ROLES = (("user",), ("item", "title"), ("time",), ("action",), ("order",), ("amount", "price"))


def open_sheets(
    file_name: str,
    content: bytes,
    sheet_name: str | None,
    known_names: Set[str],
    has_positional_roles: bool,
    are_order_tables: Callable[[list[RowSource], list[RowSource]], bool],
) -> list[RowSource]:
    """Open the sheets of a workbook that contain the data. A note names the others.

    Args:
        file_name: The name in messages.
        content: The bytes of the file.
        sheet_name: The sheet to read. By default, the visible sheet whose header has the most `known_names`, all sheets
            with its columns, and those that it can be joined with.
        known_names: The normalized column names that identify a header row.
        has_positional_roles: Whether the user specified a column by position, which suggests there is no header.
        are_order_tables: Returns whether two groups of sheets are orders and their lines.
    """
    check_workbook_limits(file_name, content)
    sheets = []
    for worksheet, table in _load_worksheets(file_name, content, sheet_name):
        header = _find_sheet_header(table, known_names, has_positional_roles)
        if header.data_offset < len(table):
            is_hidden = not sheet_name and worksheet.visible != "visible"
            sheets.append(_Sheet(file_name, worksheet.name, table, header, is_hidden))
    if not sheets:
        raise NoRowsError.from_source_name(file_name)

    selected_sheets = _select_sheets(file_name, sheets, are_order_tables)
    notes: list[Text] = []
    if hidden_names := [sheet.name for sheet in selected_sheets if sheet.is_hidden]:
        notes.append(
            Message("{file}: hidden sheets that were read: {sheets}.", file=file_name, sheets=join_list(hidden_names))
        )
    if skipped_names := [sheet.name for sheet in sheets if sheet not in selected_sheets]:
        notes.append(
            join_sentences(
                Message("Sheets not read: {sheets}.", sheets=join_list(skipped_names)),
                Message("Select one with {option}.", option=Option("sheet", "NAME")),
            )
        )
    return [replace(sheet.create_source(), notes=notes) for sheet in sheets if sheet in selected_sheets]


@dataclass(frozen=True, eq=False)
class _Sheet:
    """A sheet that has data rows."""

    file_name: str
    name: str
    table: pa.Table
    header: DetectedHeader
    is_hidden: bool

    @cached_property
    def column_keys(self) -> frozenset[str]:
        return frozenset(map(normalize_name, self.header.names)) - {""}

    def create_source(self) -> RowSource:
        header = self.header
        rows = self.table[header.data_offset :].rename_columns(make_unique_column_names(self.file_name, header.names))
        source = create_table_source(
            Message("{file}, sheet {sheet}", file=self.file_name, sheet=self.name),
            Message("Excel workbook, {header}", header=header.describe_position()),
            rows,
            first_line_number=header.data_offset + 1,
        )
        return replace(
            source,
            has_header=header.is_present,
            has_typed_numbers=True,
            is_workbook=True,
            digest_prefix=f", sheet {self.name}",  # Part of stored digests, so it must not change.
        )


def _load_worksheets(
    file_name: str, content: bytes, sheet: str | None
) -> Iterator[tuple[fastexcel.ExcelSheet, pa.Table]]:
    """Load the named sheet, or all sheets."""
    try:
        workbook = fastexcel.read_excel(content)
        if sheet is not None and sheet not in workbook.sheet_names:
            raise create_unknown_name_in_source_error(
                file_name, Message("sheet"), sheet, workbook.sheet_names, parameter="sheet"
            )
        for sheet_name in [sheet] if sheet else workbook.sheet_names:
            worksheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string")
            yield worksheet, _read_cells(worksheet)
    except fastexcel.FastExcelError as error:
        raise InvalidInputError(
            Message(
                "{source} cannot be opened as a workbook; it may be damaged or password-protected. {cause}",
                source=file_name,
                cause=str(error).splitlines()[0],
            )
        ) from None


def _read_cells(worksheet: fastexcel.ExcelSheet) -> pa.Table:
    """Read a sheet, with "#VALUE!" for formula errors other than #N/A, which fastexcel would return as null."""
    cells, cell_errors = worksheet.to_arrow_with_errors()
    has_error = np.zeros((cells.num_columns, cells.num_rows), bool)
    for error in cell_errors.errors if cell_errors else []:
        row_index, column_index = error.offset_position
        has_error[column_index, row_index] = "Error(NA)" not in error.detail
    columns = [pc.if_else(has_error[index], "#VALUE!", column) for index, column in enumerate(cells.columns)]
    return pa.table(columns, cells.column_names)


def _find_sheet_header(table: pa.Table, known_names: Set[str], has_positional_roles: bool) -> DetectedHeader:
    columns = [column.fill_null("").to_pylist() for column in table[:HEADER_SEARCH_ROWS].columns]
    rows = [list(row) for row in zip(*columns, strict=True)]
    return find_header(rows, known_names, has_positional_roles)


def _select_sheets(
    file_name: str, sheets: list[_Sheet], are_order_tables: Callable[[list[RowSource], list[RowSource]], bool]
) -> list[_Sheet]:
    """Return the sheets like the one with the most known column names, or the longest sheet if none has any."""
    visible_sheets = [sheet for sheet in sheets if not sheet.is_hidden] or sheets
    max_known_count = max(sheet.header.known_name_count for sheet in visible_sheets)
    if not max_known_count:
        longest_sheet = max(visible_sheets, key=lambda sheet: len(sheet.table))
        keys = longest_sheet.column_keys
        return [sheet for sheet in sheets if sheet is longest_sheet or (keys and sheet.column_keys == keys)]

    groups: list[list[_Sheet]] = []
    for sheet in sorted(sheets, key=lambda sheet: (sheet.is_hidden, -len(sheet.column_keys))):
        if group := next((group for group in groups if _has_columns_of(sheet, group[0])), None):
            group.append(sheet)
        elif sheet in visible_sheets and sheet.header.known_name_count:
            groups.append([sheet])
    best_groups = [group for group in groups if group[0].header.known_name_count == max_known_count]
    selected_groups = best_groups[:1]
    for group in groups:
        pair = [best_groups[0], group]
        if group is not pair[0] and are_order_tables(*([sheet.create_source() for sheet in side] for side in pair)):
            selected_groups = pair
            break
    if any(group not in selected_groups for group in best_groups):
        raise InvalidInputError(
            Message(
                "{source}: the sheets {sheets} have different columns, and each could contain the data.",
                source=file_name,
                sheets=join_list([group[0].name for group in best_groups], "and", quoted=True),
            ),
            hint=Message(
                "Select one with {option}.",
                option=join_list([Option("sheet", group[0].name) for group in best_groups], "or"),
            ),
            parameter="sheet",
        )
    return [sheet for group in selected_groups for sheet in group]


def _has_columns_of(sheet: _Sheet, widest_sheet: _Sheet) -> bool:
    """Return whether `sheet` continues `widest_sheet`. It may lack a few columns that do not define its events."""
    missing_keys = widest_sheet.column_keys - sheet.column_keys
    if missing_keys and is_after_sales_name(sheet.name):
        return False
    for roles in _DEFINING_ROLES:
        if has_role_column(missing_keys, *roles) and not has_role_column(sheet.column_keys, *roles):
            return False
    return has_most_columns(sheet.column_keys, widest_sheet.column_keys)
