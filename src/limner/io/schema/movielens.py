"""Adds headers to the MovieLens movie and user files, and decodes the user codes that their README defines."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.data.events.record import ImportKind
from limner.io.sources.source import RowBatch, RowSource

_HEADERS = {"items": ["item", "title", "category"], "users": ["user", "gender", "age", "occupation", "zip"]}
_AGE_BANDS = {"1": "under 18", "18": "18-24", "25": "25-34", "35": "35-44", "45": "45-49", "50": "50-55", "56": "56+"}
_OCCUPATIONS = (
    "other, academic/educator, artist, clerical/admin, college/grad student, customer service, doctor/health care, "
    "executive/managerial, farmer, homemaker, K-12 student, lawyer, programmer, retired, sales/marketing, scientist, "
    "self-employed, technician/engineer, tradesman/craftsman, unemployed, writer"
)
_VALUES_BY_CODE = {
    "age": _AGE_BANDS,
    "occupation": {str(code): name for code, name in enumerate(_OCCUPATIONS.split(", "))},
}


def apply_movielens_schema(source: RowSource, kind: ImportKind) -> RowSource:
    """Return `source` with a header and decoded values if it has a MovieLens layout, and unchanged otherwise."""
    header = _HEADERS.get(kind, [])
    if len(source.columns) != len(header) or source.separator != "::" or source.has_header:
        return source
    renamed_source = source.rename_columns(header)
    if kind != "users" or not _has_age_codes(renamed_source):
        return renamed_source

    def read_decoded_batches() -> Iterator[RowBatch]:
        return (replace(batch, table=_decode_values(batch.table)) for batch in renamed_source.read())

    note = Message("Ages and occupations were decoded from MovieLens codes.")
    return replace(renamed_source, read=read_decoded_batches, notes=[*renamed_source.notes, note])


def _has_age_codes(source: RowSource) -> bool:
    """Return whether all ages are MovieLens codes. Other datasets use this layout with ages in years."""
    return set(source.first_table["age"].drop_null().unique().to_pylist()) <= {"", *_AGE_BANDS}


def _decode_values(table: pa.Table) -> pa.Table:
    for column, values_by_code in _VALUES_BY_CODE.items():
        code_indices = pc.index_in(table[column], pa.array(values_by_code.keys()))
        decoded_values = pa.array(values_by_code.values()).take(code_indices)
        table = table.set_column(table.column_names.index(column), column, pc.coalesce(decoded_values, table[column]))
    return table
