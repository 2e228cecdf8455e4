"""Writes the files of an import: one Parquet part per batch, and the rejected rows."""

import logging
import uuid
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from limner.common.engines import get_current_engine
from limner.common.filesystem import sync_to_disk
from limner.common.i18n import Message, join_sentences
from limner.data.events.exports import BatchFacts, summarize_exports
from limner.data.events.record import CONTEXT_PREFIX, ImportKind
from limner.io.export import export
from limner.io.importer import import_rows
from limner.io.parsing.parser import BatchParser
from limner.io.parsing.reject_summary import RejectSummary
from limner.io.sources.source import RowBatch
from limner.pipeline.rejected_rows import REJECTS_FILE_NAME
from limner.storage.catalog import ImportRecord
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import append_export_column, format_part_name, write_part
from limner.storage.snapshots import generate_directory_name

logger = logging.getLogger(__name__)


class _PartSummary(NamedTuple):
    """What the catalog needs to know about one written batch."""

    roles: set[str]
    actions: set[str]
    export_index: int
    facts: BatchFacts


def write_import(
    directory: WorkspaceDirectory,
    parser: BatchParser,
    kind: ImportKind,
    file_digests: list[str],
    options_digest: str,
    source_path: str | None,
    timezone: str,
) -> tuple[ImportRecord, RejectSummary]:
    """Durably write the files of an import, which has no effect until the returned record is added to the catalog."""
    import_directory = directory.imports_directory.absolute() / generate_directory_name()
    import_directory.mkdir(parents=True)
    result = import_rows(parser, partial(_write_batch, import_directory, kind, timezone), directory.load_tombstones())
    for temporary_path in import_directory.glob("*.draft"):  # Left by tasks that failed and were retried.
        temporary_path.unlink(missing_ok=True)

    audit = result.audit
    if get_current_engine().worker_count > 1 and not parser.source.is_distributed:
        logger.info(
            join_sentences(
                Message("{source} was read on the Spark driver.", source=audit.source),
                Message("Only plain Parquet files and Spark tables are read by the executors."),
            )
        )
    if len(result.rejects):
        export(result.rejects, import_directory / REJECTS_FILE_NAME)
    sync_to_disk(*import_directory.iterdir(), import_directory, directory.imports_directory, directory.path)

    summaries = result.batch_results
    export_summaries = summarize_exports(
        ((summary.export_index, summary.facts) for summary in summaries), audit.columns
    )
    record = ImportRecord(
        kind=kind,
        directory_name=import_directory.name,
        source_path=source_path,
        file_digests=file_digests,
        options_digest=options_digest,
        imported_at=datetime.now(UTC),
        roles=sorted({role for summary in summaries for role in summary.roles}),
        actions=sorted({action for summary in summaries for action in summary.actions}),
        export_end_times_us={index: summary.end_us or 0 for index, summary in export_summaries.items()},
        export_summaries=export_summaries if kind == "events" else {},
        audit=audit,
    )
    return record, result.reject_summary


def _write_batch(
    import_directory: Path, kind: ImportKind, timezone: str, batch_index: int, batch: RowBatch, table: pa.Table
) -> _PartSummary:
    """Write one parsed batch as a Parquet part. It appears atomically, because a task may fail or run twice."""
    role_columns = [name for name in table.column_names if not name.startswith(CONTEXT_PREFIX)]
    roles = {name for name in role_columns if table[name].null_count < len(table)}
    actions = set()
    if kind == "events":
        actions = set(table["action"].unique().to_pylist())
        table = append_export_column(table, batch.export_index)

    temporary_path = import_directory / f"{uuid.uuid4().hex}.draft"
    write_part(table, temporary_path)
    sync_to_disk(temporary_path)
    temporary_path.replace(import_directory / format_part_name(batch.file_index, batch_index))
    return _PartSummary(roles, actions, batch.export_index, BatchFacts.from_events(table, timezone))
