"""Previews an import by running it without its commit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from limner.common.i18n import Text, Verbatim
from limner.data.events.audit import ColumnInterpretation, ImportAudit
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import ImportKind
from limner.errors import LimnerError
from limner.io.columns import combine_chunks, flatten_to_text
from limner.io.parsing.actions import ActionParser
from limner.io.parsing.statuses import StatusParser
from limner.io.schema.column_names import EVENT_ROLES, TABLE_COLUMN_NAMES
from limner.io.schema.event_schema import EventRoles, resolve_event_roles
from limner.io.schema.order_statuses import StatusResolver
from limner.io.schema.roles import RoleMapping, get_roles_by_column, sample_distinct_values
from limner.io.sources.source import RowBatch, RowSource
from limner.pipeline.import_staging import (
    ImportPlan,
    open_import_source,
    plan_import,
    stage_import,
    validate_import_request,
)
from limner.storage.config import WorkspaceConfig
from limner.storage.directory import WorkspaceDirectory

_SAMPLE_ROW_COUNT = 8


@dataclass
class ImportPreview:
    """How an input would be imported.

    Attributes:
        options: The read options that would apply, including the saved ones.
        config: The configuration of the workspace before the import.
        roles: The roles that a column of this kind of input can have.
        layout: A description of the file format.
        cells: The first raw values of each column, as text.
        columns: The role and the interpretation of each column, as far as they could be inferred.
        codes: The raw action and status values in the first rows that have no built-in mapping.
        error: The error that the import would raise, if any.
        audit: The audit that the import would return, unless there is an `error`.
        is_partial: Whether `audit` covers only the first rows.
        rejects: The most frequent reasons for which rows would be rejected, if any would be.
    """

    options: ReadOptions
    config: WorkspaceConfig
    roles: list[str]
    layout: Text
    cells: dict[str, list[str | None]] = field(default_factory=dict)
    columns: list[ColumnInterpretation] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    error: LimnerError | None = None
    audit: ImportAudit | None = None
    is_partial: bool = False
    rejects: Text | None = None

    @property
    def problem(self) -> Text | None:
        """The message and the hint of `error`."""
        return self.error.description if self.error else None

    @property
    def notes(self) -> list[Text]:
        """The notes of `audit`."""
        return self.audit.notes if self.audit else []


@dataclass
class _RowLimiter:
    """Ends a source at the first batch boundary from `max_rows`, and records whether that left rows out."""

    max_rows: int
    has_omitted_rows: bool = False

    def limit_source(self, source: RowSource) -> RowSource:
        def read_first_batches() -> Iterator[RowBatch]:
            row_count = 0
            for batch in source.iter_batches():
                if row_count >= self.max_rows:
                    self.has_omitted_rows = True
                    return
                row_count += len(batch.table)
                yield batch

        return replace(source, read=read_first_batches, shards=[])


def preview_import(
    directory: WorkspaceDirectory,
    source_input: object,
    explicit_options: ReadOptions,
    kind: ImportKind,
    use_saved_options: bool,
    max_rows: int | None,
) -> ImportPreview:
    """Return what `ingest_source` would do with the same arguments. Like it, this takes the write lock.

    Raises:
        LimnerError: If the source cannot be opened. Any later error is returned in the preview.
    """
    validate_import_request(kind, explicit_options)
    source = open_import_source(directory, source_input, explicit_options, kind, use_saved_options)
    header = [kind, *source.columns]
    with TemporaryDirectory(prefix="limner-preview-") as temporary_path:
        if not directory.exists:
            directory = WorkspaceDirectory(Path(temporary_path))
        with directory.acquire_write_lock():
            config = directory.create_if_missing(explicit_options.timezone)
            options = config.resolve_read_options(header, explicit_options) if use_saved_options else explicit_options
            roles = list(EVENT_ROLES if kind == "events" else TABLE_COLUMN_NAMES[kind])
            preview = ImportPreview(options, config, roles, source.layout)
            try:
                plan = plan_import(config, source_input, source, header, options, explicit_options, kind)
                _describe_source(preview, plan)
                _run_import(preview, directory, plan, max_rows)
            except LimnerError as error:
                preview.error = error.with_traceback(None)  # The frames hold whole batches.
    return preview


def _describe_source(preview: ImportPreview, plan: ImportPlan) -> None:
    """Fill in what helps the user to answer a question, and can be inferred without parsing."""
    source = plan.source
    roles: RoleMapping = {}
    if plan.kind == "events":
        with suppress(LimnerError):
            resolved = resolve_event_roles(source, plan.options)
            source = resolved.profile.source
            roles = resolved.roles
            preview.codes = _find_unmapped_values(resolved)
    first_rows = source.first_table[:_SAMPLE_ROW_COUNT]
    preview.layout = source.layout
    preview.cells = {name: flatten_to_text(combine_chunks(first_rows[name])).to_pylist() for name in source.columns}
    preview.columns = _list_column_roles(source, roles)


def _run_import(preview: ImportPreview, directory: WorkspaceDirectory, plan: ImportPlan, max_rows: int | None) -> None:
    limiter = _RowLimiter(max_rows) if max_rows else None
    staged = stage_import(directory, plan, limiter.limit_source if limiter else None)
    preview.audit = staged.audit
    preview.layout = staged.audit.layout
    preview.columns = staged.audit.columns
    preview.is_partial = limiter is not None and limiter.has_omitted_rows
    if staged.reject_summary and staged.audit.rejected.row_count:
        preview.rejects = staged.reject_summary.describe_rejects(plan.source.name)


def _list_column_roles(source: RowSource, roles: RoleMapping) -> list[ColumnInterpretation]:
    roles_by_column = get_roles_by_column(roles)
    return [ColumnInterpretation(column, roles_by_column.get(column), Verbatim("")) for column in source.columns]


def _find_unmapped_values(resolved: EventRoles) -> list[str]:
    """Return the raw actions, then the raw statuses, that neither Limner nor the source profile maps."""
    profile = resolved.profile
    source = profile.source
    action_parser = ActionParser(source, resolved.roles, profile.actions, profile.unknown_action)
    actions = sample_distinct_values(source, resolved.roles.get("action", []))
    status_parser = StatusParser(source, resolved.roles, StatusResolver({}, profile.statuses))
    unmapped_actions = sorted(value for value in actions if not action_parser.map_value(value))
    return unmapped_actions + status_parser.list_unknown_values(source.first_table)
