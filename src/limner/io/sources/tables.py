"""Reads inputs with typed columns: Parquet files and data frames."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from limner.common.i18n import Message, Text
from limner.common.progress import track_progress
from limner.errors import InvalidInputError
from limner.io.columns import normalize_column_type
from limner.io.sources.source import BATCH_ROWS, RowBatch, RowSource, SourceShard, make_unique_column_names

FileOpener = Callable[[], pa.NativeFile]

DATA_FRAME_NAME = Message("the table")
"""The source name of an input that has no name of its own."""


class _RowGroup(NamedTuple):
    open_stream: FileOpener
    index_in_file: int


def open_parquet(name: str, open_stream: FileOpener, is_shardable: bool = False) -> RowSource:
    """Open a Parquet file. Parquet needs random access, so a gzipped file is decompressed into memory."""
    with open_stream() as stream:
        if not stream.seekable():
            open_stream = partial(pa.BufferReader, stream.read_buffer())
    return create_parquet_source(name, Message("Parquet"), [open_stream], is_shardable)


def create_parquet_source(name: str, layout: Text, file_openers: list[FileOpener], is_shardable: bool) -> RowSource:
    """Combine Parquet files with one schema into a source whose batches have `BATCH_ROWS` rows.

    Args:
        name: The name in messages.
        layout: The format description for users.
        file_openers: For each file, a function that opens it.
        is_shardable: Whether other processes can open the files.
    """
    row_groups = []
    row_offsets = [0]  # The first row of each row group, then the total.
    schema = None
    for open_stream in file_openers:
        with open_stream() as stream:
            file = _open_parquet_file(stream)
            schema = _get_arrow_schema(file)
            for index in range(file.num_row_groups):
                if group_row_count := file.metadata.row_group(index).num_rows:
                    row_groups.append(_RowGroup(open_stream, index))
                    row_offsets.append(row_offsets[-1] + group_row_count)
    row_count = row_offsets[-1]

    def create_range_source(start_row: int, stop_row: int) -> RowSource:
        start_group = bisect_right(row_offsets, start_row) - 1
        stop_group = bisect_left(row_offsets, stop_row)
        skip_row_count = start_row - row_offsets[start_group]
        read_tables = partial(_read_row_range, row_groups[start_group:stop_group], skip_row_count, stop_row - start_row)
        return create_batch_source(name, layout, read_tables, stop_row - start_row, first_line_number=start_row + 1)

    shards = []
    if is_shardable:
        # A row group can be read only from its start, so the batches that start in one group form one shard.
        for _, group in groupby(range(0, row_count, BATCH_ROWS), key=partial(bisect_right, row_offsets)):
            batch_starts = list(group)
            shard_source = create_range_source(batch_starts[0], min(batch_starts[-1] + BATCH_ROWS, row_count))
            shards.append(SourceShard(shard_source.read, len(batch_starts)))
    normalized_schema = _normalize_table(name, schema.empty_table()).schema if schema and row_count else None
    return replace(create_range_source(0, row_count), schema=normalized_schema, shards=shards)


def _open_parquet_file(stream: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")  # Nanoseconds overflow after the year 2262.


def _get_arrow_schema(file: pq.ParquetFile) -> pa.Schema:
    """Return the schema with INT96 timestamps in UTC, as Spark and Hive write them. Arrow gives them no time zone."""
    int96_names = {column.path for column in file.schema if column.physical_type == "INT96"}
    utc_timestamp = pa.timestamp("us", "UTC")
    return pa.schema(
        field.with_type(utc_timestamp) if field.name in int96_names else field for field in file.schema_arrow
    )


def _read_row_range(row_groups: list[_RowGroup], skip_row_count: int, row_count: int) -> Iterator[pa.Table]:
    """Skip `skip_row_count` rows, then yield `row_count` rows in full batches, across files and row groups."""
    buffered_tables: list[pa.Table] = []
    remaining_row_count = row_count
    for open_stream, file_groups in groupby(row_groups, key=lambda row_group: row_group.open_stream):
        group_indices = [row_group.index_in_file for row_group in file_groups]
        with open_stream() as stream:
            file = _open_parquet_file(stream)
            schema = _get_arrow_schema(file)
            for record_batch in file.iter_batches(BATCH_ROWS, group_indices):
                if skip_row_count < len(record_batch):
                    table = pa.table(record_batch.slice(skip_row_count))
                    buffered_tables.append(table if table.schema == schema else table.cast(schema))
                skip_row_count = max(skip_row_count - len(record_batch), 0)
                while sum(map(len, buffered_tables)) >= (batch_size := min(BATCH_ROWS, remaining_row_count)):
                    table = pa.concat_tables(buffered_tables)
                    yield table.slice(0, batch_size)
                    buffered_tables = [table.slice(batch_size)] if len(table) > batch_size else []
                    remaining_row_count -= batch_size
                    if not remaining_row_count:
                        return


def open_frame(frame: Any) -> RowSource:
    """Open a pandas, Polars or Arrow table, or anything else that `pyarrow.table` accepts."""
    library = type(frame).__module__.partition(".")[0]
    table = _convert_pandas_frame(frame) if library == "pandas" else _convert_other_frame(frame)
    return create_table_source(DATA_FRAME_NAME, Message("{library} table", library=library), table)


def _convert_pandas_frame(frame: Any) -> pa.Table:
    """Convert a DataFrame. A named index becomes columns, and object columns, which may mix types, become text."""
    from pandas.api.types import infer_dtype  # type: ignore[import-untyped]  # pandas is optional.

    frame = frame.reset_index(drop=not any(frame.index.names))
    object_columns = [name for name, dtype in frame.dtypes.items() if str(dtype) == "object"]
    for name in object_columns:
        if infer_dtype(frame[name]).startswith("mixed"):
            frame[name] = frame[name].map(lambda value: encode_nested_value(value) if is_nested_value(value) else value)
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(object_columns, "string")), preserve_index=False)


def is_nested_value(value: object) -> bool:
    """Return whether a Python value is a dictionary, or a sequence of dictionaries."""
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and isinstance(value[0], dict)
    return isinstance(value, dict)


def encode_nested_value(value: object) -> str:
    """Return a nested Python value as JSON text, with NaN as null."""

    def convert_unsupported(item: object) -> object:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    return msgspec.json.encode(value, enc_hook=convert_unsupported).decode()


def _convert_other_frame(frame: Any) -> pa.Table:
    is_lazy_frame = hasattr(frame, "collect_schema") and hasattr(frame, "collect")
    try:
        return pa.table(frame.collect() if is_lazy_frame else frame)
    except (TypeError, ValueError, pa.ArrowException):
        raise InvalidInputError(
            Message(
                "A log must be a file name or a pandas, Polars or Arrow table. This {type_name} is neither.",
                type_name=type(frame).__name__,
            )
        ) from None


def create_table_source(name: str, layout: Text, table: pa.Table, first_line_number: int = 1) -> RowSource:
    """Create a source from an in-memory table, whose rows are numbered from `first_line_number`."""

    def slice_table() -> Iterator[pa.Table]:
        return (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))

    return create_batch_source(name, layout, slice_table, len(table), first_line_number)


def create_spilled_source(name: str, layout: Text, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> RowSource:
    """Write `batches` to a temporary file, so that every pass over the source sees the same rows."""
    spill_file = TemporaryFile()  # noqa: SIM115 - It must stay open as long as the source exists.
    row_count = 0
    with pa.ipc.new_file(spill_file, schema) as writer:
        for batch in track_progress(batches, Message("Fetching {source}", source=name)):
            writer.write_batch(batch)
            row_count += len(batch)
    reader = pa.ipc.open_file(spill_file)

    def read_record_batches() -> Iterator[pa.RecordBatch]:
        return (reader.get_batch(index) for index in range(reader.num_record_batches))

    source = create_batch_source(name, layout, read_record_batches, row_count)
    return replace(source, batch_count=reader.num_record_batches)


def create_batch_source(
    name: str, layout: Text, read_tables: Callable[[], Iterable[Any]], row_count: int, first_line_number: int = 1
) -> RowSource:
    """Create a source from a function that yields Arrow tables or record batches with `row_count` rows in total."""

    def read_batches() -> Iterator[RowBatch]:
        line_number = first_line_number
        for raw_table in read_tables():
            table = _normalize_table(name, raw_table)
            yield RowBatch(table, np.arange(line_number, line_number + len(table)))
            line_number += len(table)

    return RowSource(name, layout, read_batches, batch_count=max(math.ceil(row_count / BATCH_ROWS), 1))


def _normalize_table(source_name: str, table: Any) -> pa.Table:
    columns = [normalize_column_type(column) for column in table.columns]
    return pa.table(columns, make_unique_column_names(source_name, table.column_names))
