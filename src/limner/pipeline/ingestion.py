"""Ingestion: stores a source as an import, atomically and idempotently; and undoes one."""

from pathlib import Path

from msgspec.structs import replace

from limner.common.i18n import Command, Message
from limner.data.events.audit import ImportAudit
from limner.data.events.read_options import ReadOptions, resolve_timezone
from limner.data.events.record import ImportKind
from limner.errors import ConflictError, InvalidParameterError
from limner.io.importer import create_parser
from limner.io.sources.reshaping import reshape_source
from limner.io.sources.source import BATCH_ROWS
from limner.io.sources.spark import is_spark_input, open_spark_sample, stage_spark_table
from limner.pipeline.compaction import compact_attribute_updates
from limner.pipeline.erasure import complete_pending_erasures
from limner.pipeline.import_staging import open_import_source, plan_import, stage_import, validate_import_request
from limner.pipeline.rejected_rows import REJECTS_FILE_NAME
from limner.pipeline.saved_settings import describe_saved_settings, revert_saved_settings
from limner.storage.catalog import ImportRecord
from limner.storage.config import write_config
from limner.storage.directory import WorkspaceDirectory


def ingest_source(
    directory: WorkspaceDirectory,
    source_input: object,
    explicit_options: ReadOptions,
    kind: ImportKind,
    use_saved_options: bool = True,
) -> ImportAudit:
    """Store the rows of a source as one import, creating the workspace if necessary. It takes the write lock.

    Ingesting the same content again adds nothing. Ingesting it with other options replaces the earlier import.

    Args:
        directory: The workspace.
        source_input: A path, a pattern, a database URL or a table.
        explicit_options: The caller's options, which override those saved for files with the same header.
        kind: What the rows describe.
        use_saved_options: If false, `explicit_options` replace all options that are saved for the header.

    Raises:
        LimnerError: If the source cannot be parsed. The workspace is then unchanged.
    """
    # Validate the request and the layout first, so that invalid input does not leave an empty workspace behind.
    validate_import_request(kind, explicit_options)
    is_spark = is_spark_input(source_input)
    if is_spark:
        # Only the header is needed here, except for a new workspace, whose layout is validated on a full batch.
        sample = open_spark_sample(source_input, row_count=1 if directory.exists else BATCH_ROWS)
        source = reshape_source(sample, explicit_options.columns, kind)
    else:
        source = open_import_source(directory, source_input, explicit_options, kind, use_saved_options)
    header = [kind, *source.columns]
    if not directory.exists:
        create_parser(source, explicit_options, resolve_timezone(explicit_options.timezone), kind)

    with directory.acquire_write_lock():
        complete_pending_erasures(directory)
        config = directory.create_if_missing(explicit_options.timezone)
        options = config.resolve_read_options(header, explicit_options) if use_saved_options else explicit_options
        if is_spark:
            source = reshape_source(stage_spark_table(source_input, directory.scratch_directory), options.columns, kind)
        plan = plan_import(config, source_input, source, header, options, explicit_options, kind)
        compact_attribute_updates(directory, kind)
        staged = stage_import(directory, plan)
        audit = staged.audit
        if record := staged.record:
            if (directory.imports_directory / record.directory_name / REJECTS_FILE_NAME).exists():
                note = _describe_rejects_file(directory, record)
                record = replace(record, audit=record.audit.with_notes(note))
                audit = audit.with_notes(note)
            for replaced_import in staged.replaced_imports:
                config = revert_saved_settings(directory.catalog, config, replaced_import)
            saved_settings = describe_saved_settings(config, staged.config, header, explicit_options)
            record = replace(record, saved_settings=saved_settings)
            directory.catalog.replace_imports(add=record, remove=staged.replaced_imports)
        write_config(directory.path, staged.config)
    return audit


def undo_import(directory: WorkspaceDirectory, import_id: int) -> ImportRecord:
    """Remove an import and the settings that it saved, and return it. The caller must hold the write lock.

    Raises:
        InvalidParameterError: If there is no such import.
        ConflictError: If the import was compacted from the event queue, since it is the only copy of those records.
    """
    record = get_import(directory, import_id)
    if record.last_sequence:
        erase_command = Command("forget", cli="limner forget ID", python="Workspace.forget(user)")
        raise ConflictError(
            Message(
                "Import {number} cannot be undone, because it is the only copy of data that the service received.",
                number=import_id,
            ),
            hint=Message("To erase one user, use {command}.", command=erase_command),
            parameter="number",
            value=import_id,
        )
    config = revert_saved_settings(directory.catalog, directory.config, record)
    directory.catalog.replace_imports(remove=[record])
    write_config(directory.path, config)
    return record


def get_import(directory: WorkspaceDirectory, import_id: int) -> ImportRecord:
    """Return the import with `import_id`.

    Raises:
        InvalidParameterError: If there is no such import.
    """
    record = next((record for record in directory.list_imports() if record.import_id == import_id), None)
    if record is None:
        list_command = Command("imports", cli="limner imports", python="Workspace.imports()")
        raise InvalidParameterError(
            Message("{path} has no import {number}.", path=directory.path, number=import_id),
            hint=Message("List the imports with {command}.", command=list_command),
            parameter="number",
            value=import_id,
        )
    return record


def _describe_rejects_file(directory: WorkspaceDirectory, record: ImportRecord) -> Message:
    path = Path(directory.imports_directory.name, record.directory_name, REJECTS_FILE_NAME).as_posix()
    return Message("The rejected rows and their reasons are in the workspace file {path}", path=path)
