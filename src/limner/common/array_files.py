"""Memory-mapped Arrow IPC files: snapshot tables, and the named arrays of models and candidate indexes.

An array file has one row, with one list column per array, so the arrays may differ in length and type.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from limner.common.filesystem import replace_atomically
from limner.common.memory import open_arrow_file


class ArrayFile(NamedTuple):
    """The contents of an array file.

    Attributes:
        arrays: The memory-mapped arrays by name. `to_numpy()` returns a read-only view of a numeric array.
        metadata: The schema metadata.
    """

    arrays: dict[str, pa.Array]
    metadata: dict[bytes, bytes]


def write_array_file(
    path: Path, arrays: Mapping[str, pa.Array | NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> None:
    """Write one-dimensional `arrays` and optional `metadata` to `path`, replacing it atomically and durably."""
    columns = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    with replace_atomically(path) as temporary_path:
        write_table_file(temporary_path, pa.table(columns, metadata=metadata))


def read_array_file(path: Path) -> ArrayFile:
    """Memory-map a file from `write_array_file`.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If it is truncated or is not an array file.
    """
    batch = open_arrow_file(path).get_batch(0)
    arrays = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not isinstance(column, pa.LargeListArray):
            raise ValueError(f'{path} is not an array file: column "{name}" has type {column.type}.')
        arrays[name] = column.values
    return ArrayFile(arrays, batch.schema.metadata or {})


def write_table_file(path: Path, table: pa.Table) -> None:
    """Write `table` uncompressed and with contiguous columns. The caller is responsible for atomicity and syncing."""
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_table_file(path: Path) -> pa.Table:
    """Memory-map a file from `write_table_file`."""
    return open_arrow_file(path).read_all()
