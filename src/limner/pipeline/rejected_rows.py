"""Reads the rows that an import rejected."""

import re
from pathlib import Path

import pyarrow as pa

from limner.data.events.audit import ColumnInterpretation
from limner.data.identity.masking import mask_attribute_values, mask_contact_details
from limner.io.importer import redact_erased_rejects
from limner.io.parsing.rejects import REJECTS_SCHEMA
from limner.storage.catalog import ImportRecord
from limner.storage.directory import WorkspaceDirectory

REJECTS_FILE_NAME = "rejects.csv"

_CSV_FIELD_PATTERN = re.compile(r',((?:"[^"]*"|[^,])*)')


def read_rejects_file(path: Path) -> pa.Table:
    """Read a `rejects.csv` as a table with `REJECTS_SCHEMA`."""
    from pyarrow import csv

    return csv.read_csv(
        path,
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=REJECTS_SCHEMA),
    )


def read_rejected_rows(directory: WorkspaceDirectory, record: ImportRecord, reveal: bool) -> pa.Table:
    """Return the rejected rows of an import, with email addresses and phone numbers masked unless `reveal` is set."""
    path = directory.imports_directory / record.directory_name / REJECTS_FILE_NAME
    if not path.exists():
        return REJECTS_SCHEMA.empty_table()
    rejects = read_rejects_file(path)
    if tombstones := directory.load_tombstones():  # An erasure may still be pending.
        rejects = redact_erased_rejects(rejects, tombstones)
    if reveal:
        return rejects
    return (
        rejects.drop_columns(["reason", "row"])
        .append_column("reason", mask_contact_details(rejects["reason"]))
        .append_column("row", _mask_rows(rejects["row"].to_pylist(), record.audit.columns))
    )


def _mask_rows(rows: list[str], columns: list[ColumnInterpretation]) -> pa.Array:
    """Mask CSV lines field by field, since the column decides whether a bare number is a phone number."""
    fields_by_row = [_CSV_FIELD_PATTERN.findall(f",{row}") for row in rows]
    names = ["phone" if column.role == "phone" else column.column for column in columns]
    positions_by_name: dict[str, list[tuple[list[str], int]]] = {}
    for fields in fields_by_row:
        for index in range(len(fields)):
            positions_by_name.setdefault(names[index] if index < len(names) else "", []).append((fields, index))
    for name, positions in positions_by_name.items():
        values = pa.array([fields[index] for fields, index in positions], pa.string())
        for (fields, index), masked_value in zip(
            positions, mask_attribute_values(name, values).to_pylist(), strict=True
        ):
            fields[index] = masked_value
    return pa.array(map(",".join, fields_by_row), pa.string())
