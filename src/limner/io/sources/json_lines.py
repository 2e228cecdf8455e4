"""Reads JSON records, with one column of text per top-level key. `nested` turns the nested values into columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.common.i18n import Message
from limner.errors import InvalidInputError, LimitExceededError
from limner.io.columns import combine_chunks, to_bool_array
from limner.io.reject_reasons import RejectReason
from limner.io.sources.csv_reader import read_line_batches
from limner.io.sources.json_documents import RecordLocation, locate_records, read_record_batches
from limner.io.sources.json_values import list_keys, split_objects
from limner.io.sources.source import MAX_COLUMN_COUNT, MalformedLine, RowBatch, RowSource
from limner.io.sources.text import TextFile

_NOT_AN_OBJECT = RejectReason(Message("not a JSON object"))


def open_json(file: TextFile) -> RowSource:
    """Open a JSON file. It is read once in full to collect the columns, since a key may first appear on any line."""
    location = locate_records(file.head)

    @cache
    def collect_column_names() -> dict[str, str]:
        """Return the keys by their case-folded form. Keys that differ only in case are one column."""
        names: dict[str, str] = {}
        with sql.connect_duckdb() as connection:
            for batch in _read_objects(connection, file, location):
                for key in list_keys(connection, combine_chunks(batch.table["line"])):
                    names.setdefault(key.casefold(), key)
                if len(names) > MAX_COLUMN_COUNT:
                    raise _create_key_limit_error(file.name, len(names))
        if not names:
            raise InvalidInputError(
                Message("{source} contains no JSON objects, either one per line or in an array.", source=file.name)
            )
        return names

    def read_batches() -> Iterator[RowBatch]:
        names = collect_column_names()
        with sql.connect_duckdb() as connection:
            for batch in _read_objects(connection, file, location):
                columns = dict.fromkeys(names.values(), pa.nulls(len(batch.table), pa.string()))
                values_by_key = split_objects(connection, combine_chunks(batch.table["line"]))
                if values_by_key is None:
                    raise _create_key_limit_error(file.name, MAX_COLUMN_COUNT + 1)
                for key, values in values_by_key.items():
                    name = names[key.casefold()]
                    columns[name] = pc.coalesce(columns[name], values)
                yield replace(batch, table=pa.table(columns))

    layout = Message("JSON array") if location and location.depth else Message("JSON Lines")
    return RowSource(file.name, layout, read_batches, has_typed_numbers=True, is_json=True)


def _read_objects(connection: sql.Connection, file: TextFile, location: RecordLocation | None) -> Iterator[RowBatch]:
    """Read the valid JSON objects as the column `line`, and all other records as malformed lines."""
    for batch in read_record_batches(file, location) if location else read_line_batches(file):
        lines = combine_chunks(batch.table["line"])
        is_object = to_bool_array(
            sql.evaluate_expression(connection, lines, "json_valid(cell) AND ltrim(cell) LIKE '{%'")
        )
        is_malformed = ~is_object & to_bool_array(pc.match_substring_regex(lines, r"\S"))
        malformed_lines = [
            MalformedLine(int(batch.line_numbers[index]), _NOT_AN_OBJECT, lines[index].as_py())
            for index in np.flatnonzero(is_malformed)
        ]
        objects = lines.filter(is_object)
        if location and location.array_key == b"edges":
            objects = sql.evaluate_expression(connection, objects, "coalesce(cell -> '$.node', cell)::VARCHAR")
        yield RowBatch(
            pa.table({"line": objects}), batch.line_numbers[is_object], batch.malformed_lines + malformed_lines
        )


def _create_key_limit_error(source_name: str, key_count: int) -> LimitExceededError:
    return LimitExceededError(
        Message(
            "{source} has {count:,} distinct keys; the limit is {limit:,}.",
            source=source_name,
            count=key_count,
            limit=MAX_COLUMN_COUNT,
        )
    )
