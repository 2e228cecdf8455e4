"""Compaction: copies the records of the event queue into ordinary imports before a build.

Deduplication, identity resolution and erasure then need no special case for live data. There is at most one compacted
import of events. Attribute updates get a new one after each file of their kind, so that the order of the imports is
the order of the writes.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from limner.common.filesystem import sync_to_disk
from limner.common.i18n import Message
from limner.data.events.audit import ImportAudit, RowTotals
from limner.data.events.record import ROLE_TYPES, ImportKind
from limner.io.parsing.transactions import compute_amount_micros, compute_row_totals
from limner.storage.catalog import ImportRecord
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore, append_export_column, format_part_name, write_part
from limner.storage.queued_rows import (
    MAX_COMPACTED_COLUMNS,
    RECEIPT_TIME_COLUMN,
    Row,
    merge_queued_rows,
    parse_event_bodies,
    parse_keyed_body,
    read_sparse_rows,
)
from limner.storage.snapshots import generate_directory_name

_SOURCE_NAME = Message("the service")
_MAX_EVENTS_PER_PART = 200_000
_EXPORT_INDEX = 0  # A compacted import consists of a single export.
_ATTRIBUTE_KINDS = ("users", "items")
_LAYOUT_DESCRIPTIONS = {
    "events": Message("live events"),
    "users": Message("live users"),
    "items": Message("live items"),
    "links": Message("live links"),
}

_QueuedRecords = list[tuple[int, str]]
"""The sequence number and the JSON body of each record."""


def compact_event_queue(directory: WorkspaceDirectory) -> int:
    """Copy all queued records into the imports. The caller must hold the write lock.

    Returns:
        The sequence number of the last record that the imports now contain, or 0 if nothing was ever queued.
    """
    last_sequence = directory.event_queue.get_last_sequence()
    if last_sequence:
        _compact_events(directory, last_sequence)
        for kind in ("users", "items", "links"):
            _compact_keyed_records(directory, kind, last_sequence)
    return last_sequence


def compact_attribute_updates(directory: WorkspaceDirectory, kind: ImportKind) -> None:
    """Compact the queued updates that a new file of `kind` must override. The caller must hold the write lock."""
    if kind in _ATTRIBUTE_KINDS and (last_sequence := directory.event_queue.get_last_sequence()):
        _compact_keyed_records(directory, kind, last_sequence)


@contextmanager
def open_imports_with_queue(directory: WorkspaceDirectory) -> Iterator[ImportStore]:
    """Yield the imports plus temporary imports of the events, users and links that are not compacted yet.

    It does not modify the workspace, so it needs no lock.
    """
    imports = directory.catalog.list_imports()
    last_sequence = directory.event_queue.get_last_sequence()
    with TemporaryDirectory() as temporary_directory:
        for kind in ("events", "users", "links"):
            records = _read_pending_records(directory, kind, find_compacted_import(imports, kind), last_sequence)
            if not records:
                continue
            if kind == "events":
                table = _build_event_part(directory, records)
            else:
                table = _build_keyed_part(directory, kind, stored_rows=[], records=records)
            import_directory = Path(temporary_directory, kind)
            import_directory.mkdir()
            write_part(table, import_directory / format_part_name(file_index=0, batch_index=0))
            # An absolute `directory_name` overrides the imports directory when the two are joined.
            record = replace(
                _create_empty_import(kind),
                directory_name=str(import_directory),
                roles=_list_roles(table),
                actions=table["action"].unique().to_pylist() if kind == "events" else [],
                last_sequence=last_sequence,
            )
            imports.append(record)
        yield ImportStore(directory.imports_directory, imports)


def replace_compacted_events(directory: WorkspaceDirectory, previous: ImportRecord, parts: Iterable[pa.Table]) -> None:
    """Atomically replace the compacted events with `parts`. If they have no rows, the import is only removed.

    The replacement has a new import id, which makes the current snapshot stale. The caller must hold the write lock.
    """
    replacement = replace(_create_empty_import("events"), last_sequence=previous.last_sequence)
    # There are at most as many parts as sequence numbers, so these indices are below that of any later part.
    for part_index, table in enumerate(filter(len, parts)):
        replacement = _append_event_part(directory, replacement, table, part_index)
    directory.catalog.replace_imports(add=replacement if replacement.audit.read.row_count else None, remove=[previous])


def find_compacted_import(imports: list[ImportRecord], kind: ImportKind) -> ImportRecord | None:
    """Return the latest import that holds compacted records of `kind`, if there is one."""
    return next((record for record in reversed(imports) if record.kind == kind and record.last_sequence), None)


def _read_pending_records(
    directory: WorkspaceDirectory, kind: ImportKind, compacted_import: ImportRecord | None, last_sequence: int
) -> _QueuedRecords:
    compacted_sequence = compacted_import.last_sequence if compacted_import else 0
    return directory.event_queue.read_records(kind, compacted_sequence, last_sequence)


def _create_empty_import(kind: ImportKind) -> ImportRecord:
    directory_name = generate_directory_name()
    audit = ImportAudit(
        source=_SOURCE_NAME,
        layout=_LAYOUT_DESCRIPTIONS[kind],
        columns=[],
        read=RowTotals(),
        used=RowTotals(),
        anonymous=RowTotals(),
        excluded=RowTotals(),
        already_there=RowTotals(),
        rejected=RowTotals(),
        notes=[],
    )
    return ImportRecord(
        kind=kind,
        directory_name=directory_name,
        source_path=None,
        file_digests=[directory_name],  # Unique, so that the import never counts as a copy of another.
        options_digest="",
        imported_at=datetime.now(UTC),
        roles=[],
        actions=[],
        export_end_times_us={_EXPORT_INDEX: 0},
        audit=audit,
    )


def _compact_events(directory: WorkspaceDirectory, last_sequence: int) -> None:
    """Append the queued events to the compacted import, one part and one catalog commit at a time.

    A part is named after the sequence number that precedes it. If a crash leaves a part uncommitted, the next
    compaction overwrites it, so no event is duplicated.
    """
    while True:
        current = find_compacted_import(directory.catalog.list_imports(), "events") or _create_empty_import("events")
        records = directory.event_queue.read_records(
            "events", current.last_sequence, last_sequence, _MAX_EVENTS_PER_PART
        )
        if not records:
            return
        updated = _append_event_part(directory, current, _build_event_part(directory, records), current.last_sequence)
        part_last_sequence, _body = records[-1]
        updated = replace(updated, last_sequence=part_last_sequence)
        if current.import_id:
            directory.catalog.update_import(updated)
        else:
            directory.catalog.replace_imports(add=updated)


def _append_event_part(
    directory: WorkspaceDirectory, record: ImportRecord, table: pa.Table, part_index: int
) -> ImportRecord:
    """Write one part of the compacted events, and return `record` with its rows added. The caller commits it."""
    _write_part_durably(directory, table, record, part_index)
    totals = record.audit.read + compute_row_totals(compute_amount_micros(table), np.ones(len(table), bool))
    end_time_us = max(record.export_end_times_us[_EXPORT_INDEX], pc.max(table["time"]).value or 0)
    return replace(
        record,
        imported_at=datetime.now(UTC),
        roles=sorted({"action", *record.roles, *_list_roles(table)}),
        actions=sorted({*record.actions, *table["action"].unique().to_pylist()}),
        export_end_times_us={_EXPORT_INDEX: end_time_us},
        audit=replace(record.audit, read=totals, used=totals),
    )


def _compact_keyed_records(directory: WorkspaceDirectory, kind: ImportKind, last_sequence: int) -> None:
    """Store the queued users, items or links as the latest import, which takes precedence over all earlier ones.

    It absorbs the previous compacted import, unless a file of attributes was imported after that one.
    """
    imports = [record for record in directory.catalog.list_imports() if record.kind == kind]
    previous = find_compacted_import(imports, kind)
    records = _read_pending_records(directory, kind, previous, last_sequence)
    if kind in _ATTRIBUTE_KINDS and previous and previous is not imports[-1]:
        previous = None
    paths = list((directory.imports_directory / previous.directory_name).glob("[!.]*.parquet")) if previous else []
    if not records and all(pq.read_metadata(path).num_columns <= MAX_COMPACTED_COLUMNS for path in paths):
        return
    stored_rows = [row for path in paths for row in read_sparse_rows(path)]
    if previous and kind == "users":  # A row without a receipt time keeps the time of its first import.
        stored_rows = [{RECEIPT_TIME_COLUMN: previous.imported_at} | row for row in stored_rows]
    table = _build_keyed_part(directory, kind, stored_rows, records)
    replacement = _create_empty_import(kind)
    _write_part_durably(directory, table, replacement, part_index=0)

    totals = RowTotals(len(table))
    audit = replace(replacement.audit, read=totals, used=totals)
    replacement = replace(replacement, last_sequence=last_sequence, roles=_list_roles(table), audit=audit)
    directory.catalog.replace_imports(add=replacement, remove=[previous] if previous else [])


def _build_event_part(directory: WorkspaceDirectory, records: _QueuedRecords) -> pa.Table:
    table = parse_event_bodies(body for _, body in records)
    return append_export_column(_drop_erased_rows(directory, table), _EXPORT_INDEX)


def _build_keyed_part(
    directory: WorkspaceDirectory, kind: ImportKind, stored_rows: list[Row], records: _QueuedRecords
) -> pa.Table:
    queued_rows = [parse_keyed_body(kind, body) for _, body in records]
    if kind == "users" and records:
        sequences = [sequence for sequence, _ in records]
        receipt_times_us = directory.event_queue.read_receipt_times_us(kind, after_sequence=sequences[0] - 1)
        for row, sequence in zip(queued_rows, sequences, strict=True):
            row[RECEIPT_TIME_COLUMN] = receipt_times_us.get(sequence)
    return _drop_erased_rows(directory, merge_queued_rows(kind, stored_rows, queued_rows))


def _list_roles(table: pa.Table) -> list[str]:
    """Return the role columns of `table` that have at least one value."""
    role_columns = [name for name in table.column_names if name in (*ROLE_TYPES, "alias")]
    return [name for name in role_columns if table[name].null_count < len(table)]


def _drop_erased_rows(directory: WorkspaceDirectory, table: pa.Table) -> pa.Table:
    scrubbed_table, is_erased = directory.load_tombstones().scrub_table(table)
    return scrubbed_table.filter(~is_erased)


def _write_part_durably(directory: WorkspaceDirectory, table: pa.Table, record: ImportRecord, part_index: int) -> None:
    import_directory = directory.imports_directory / record.directory_name
    import_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory.scratch_directory / uuid.uuid4().hex
    write_part(table, temporary_path)
    sync_to_disk(temporary_path)
    temporary_path.replace(import_directory / format_part_name(file_index=0, batch_index=part_index))
    sync_to_disk(import_directory, directory.imports_directory)
