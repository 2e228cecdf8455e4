"""Reads the latest version of a Delta Lake table, with the optional package deltalake."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from limner.common.i18n import Message
from limner.errors import ConfigurationError, InvalidInputError
from limner.io.sources.concatenation import FileSource
from limner.io.sources.source import BATCH_ROWS
from limner.io.sources.tables import create_spilled_source


def open_delta_table(name: str, directory: Path) -> FileSource:
    """Scan a table into a temporary file, because the order of rows differs between scans.

    The scan applies partition values, deletion vectors and column mapping. Each version counts as one export.
    """
    try:
        import deltalake
    except ModuleNotFoundError:
        raise ConfigurationError(
            Message("{source} is a Delta Lake table, which requires the package deltalake.", source=name),
            hint=Message("Install it with: pip install {package}", package='"limner[delta]"'),
        ) from None
    try:
        table = deltalake.DeltaTable(directory)
        reader = pa.RecordBatchReader.from_stream(table.scan())
        layout = Message("Delta Lake table, version {version}", version=table.version())
        source = create_spilled_source(name, layout, reader.schema, _merge_batches(reader))
    except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(Message("{source} cannot be read: {cause}", source=name, cause=cause)) from None
    digest = hashlib.sha256(f"{table.metadata().id} {table.version()}".encode()).hexdigest()
    return FileSource(replace(source, is_table_version=True), lambda: digest, partition_values={}, is_part_file=False)


def _merge_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Merge the small batches of a scan into batches of about `BATCH_ROWS` rows."""
    batches = []
    row_count = 0
    for batch in reader:
        batches.append(batch)
        row_count += len(batch)
        if row_count >= BATCH_ROWS:
            yield pa.concat_batches(batches)
            batches = []
            row_count = 0
    if row_count:
        yield pa.concat_batches(batches)
