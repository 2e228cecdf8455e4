"""All steps of an import that precede its commit. A preview runs the same steps, and discards the result."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from limner.common.i18n import ContextMessage, Message, Option
from limner.data.events.audit import ImportAudit, RowTotals
from limner.data.events.exclusion import find_excluded_items
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import ImportKind
from limner.errors import ConflictError, create_unknown_name_error
from limner.io.importer import create_parser
from limner.io.parsing.reject_summary import RejectSummary
from limner.io.source_profiles.matching import select_declared_profile
from limner.io.sources.factory import open_source
from limner.io.sources.source import AmbiguousLinesError, RowSource
from limner.io.sources.spark import is_spark_input
from limner.io.sources.table_formats import is_delta_table
from limner.pipeline.import_writer import write_import
from limner.pipeline.reconciliation import reconcile_import
from limner.storage.catalog import ImportHeader, ImportRecord
from limner.storage.config import WorkspaceConfig
from limner.storage.directory import WorkspaceDirectory


@dataclass(frozen=True)
class ImportPlan:
    """A source with everything that determines how it is read.

    Attributes:
        source: The source, opened with `options`.
        source_path: Its absolute path, if it is a local one.
        kind: What its rows describe.
        options: The explicit and the saved read options.
        config: The configuration of the workspace, with `options` saved.
    """

    source: RowSource
    source_path: str | None
    kind: ImportKind
    options: ReadOptions
    config: WorkspaceConfig


@dataclass(frozen=True)
class StagedImport:
    """An import whose files are written. Releasing the write lock deletes them, unless the catalog has `record`.

    Attributes:
        record: The new catalog entry, or None if an earlier import is identical.
        replaced_imports: The imports that `record` replaces.
        audit: The audit to report.
        config: The configuration to write.
        reject_summary: The rejected rows by reason, if the source was parsed.
    """

    record: ImportRecord | None
    replaced_imports: list[ImportRecord]
    audit: ImportAudit
    config: WorkspaceConfig
    reject_summary: RejectSummary | None = None


def validate_import_request(kind: ImportKind, explicit_options: ReadOptions) -> None:
    """Raise an `InvalidParameterError` if `kind` is unknown or an exclusion rule is invalid."""
    if kind not in get_args(ImportKind):
        raise create_unknown_name_error(ContextMessage("import", "kind"), kind, get_args(ImportKind), parameter="kind")
    find_excluded_items(explicit_options.exclude_items or [], [])


def open_import_source(
    directory: WorkspaceDirectory,
    source_input: object,
    explicit_options: ReadOptions,
    kind: ImportKind,
    use_saved_options: bool,
) -> RowSource:
    """Open a source. Of several arrays of lines, select the one that is saved for the header that it results in."""
    try:
        return open_source(source_input, explicit_options, kind)
    except AmbiguousLinesError as error:
        for item_column in cast("list[str]", error.value) if use_saved_options and directory.exists else []:
            options = replace(explicit_options, columns=explicit_options.columns | {"item": item_column})
            source = open_source(source_input, options, kind)
            saved_columns = directory.config.get_saved_options([kind, *source.columns]).columns
            array_prefix = item_column.rpartition(".")[0] + "."
            if any(column.startswith(array_prefix) for column in saved_columns.values()):
                return source
        raise


def plan_import(
    config: WorkspaceConfig,
    source_input: object,
    source: RowSource,
    header: list[str],
    options: ReadOptions,
    explicit_options: ReadOptions,
    kind: ImportKind,
) -> ImportPlan:
    """Return the plan for a `source` that was opened with `explicit_options`, before the saved ones were known."""
    source_path = _resolve_source_path(source_input)
    if source_path and replace(options, actions={}) != replace(explicit_options, actions={}):
        source = open_source(source_input, options, kind)  # A saved option, such as the encoding, may matter.
    config = config.with_read_options(header, options)
    return ImportPlan(source, source_path, kind, _apply_declared_profile(source, options, config, kind), config)


def stage_import(
    directory: WorkspaceDirectory, plan: ImportPlan, limit_source: Callable[[RowSource], RowSource] | None = None
) -> StagedImport:
    """Parse, write and reconcile the rows of `plan`. The caller must hold the write lock.

    Args:
        directory: The workspace.
        plan: The source and its options.
        limit_source: Selects the rows to parse. Formats and order totals are still inferred from all rows.

    Raises:
        LimnerError: If the source is invalid or ambiguous.
    """
    source = plan.source
    kind = plan.kind
    options = plan.options
    config = plan.config
    file_digests = source.compute_digests()
    imports = directory.catalog.list_import_headers()
    identical_ids = {
        stored.import_id
        for stored in imports
        if stored.kind == kind and sorted(stored.file_digests) == sorted(file_digests)
    }
    identical_imports = directory.catalog.list_imports(identical_ids)
    old_version_ids = _find_table_version_ids(plan, imports) - identical_ids
    old_versions = directory.catalog.list_imports(old_version_ids)
    replaced_ids = identical_ids | old_version_ids
    other_imports = [stored for stored in imports if stored.import_id not in replaced_ids]
    _reject_timezone_change(directory, directory.config.timezone, config.timezone, other_imports)

    options_digest = compute_options_digest(options, config, kind)
    if identical_imports and not options.overlap and _is_redundant(identical_imports[0], options_digest, other_imports):
        return StagedImport(None, [], replace(_create_repeat_audit(identical_imports[0]), source=source.name), config)

    currency = _get_currency(config, other_imports)
    parser = create_parser(source, options, config.timezone, kind, currency)
    if limit_source:
        parser.source = limit_source(parser.source)
    record, reject_summary = write_import(
        directory, parser, kind, file_digests, options_digest, plan.source_path, config.timezone
    )
    if kind == "events":
        config = replace(config, currency=record.audit.currency or currency)
        record = replace(record, import_id=directory.catalog.get_next_import_id())
        overlap = options.overlap or ("merge" if source.is_table_version else None)
        record = reconcile_import(directory, record, other_imports, config.timezone, config.exclude_items, overlap)
    audit = record.audit.with_notes(
        *map(_describe_replacement, identical_imports), *map(_describe_new_version, old_versions)
    )
    return StagedImport(record, [*identical_imports, *old_versions], audit, config, reject_summary)


def _find_table_version_ids(plan: ImportPlan, imports: list[ImportHeader]) -> set[int]:
    """Return the imports of any version of a Delta Lake table, which may have rows that it has since deleted."""
    if plan.source_path is None or not is_delta_table(Path(plan.source_path)):
        return set()
    return {
        stored.import_id for stored in imports if (stored.kind, stored.source_path) == (plan.kind, plan.source_path)
    }


def compute_options_digest(options: ReadOptions, config: WorkspaceConfig, kind: ImportKind) -> str:
    """Return a digest of everything besides the rows that determines the result of an import.

    The digest is stored in the catalog, so its input must never change. The only names in that input are the keys of
    `[layouts.read]` in `limner.toml`.
    """
    exclusion_rules = config.exclude_items if kind == "events" else []
    digest_input = [options.get_layout_options(), config.timezone, exclusion_rules]
    if options.currency:
        digest_input.append(options.currency)
    return hashlib.sha256(msgspec.json.encode(digest_input, order="sorted")).hexdigest()


def _get_currency(config: WorkspaceConfig, retained_imports: list[ImportHeader]) -> str | None:
    """Return the currency of the workspace, which binds a new import only while other imports have amounts."""
    has_amounts = any(stored.kind == "events" and "amount" in stored.roles for stored in retained_imports)
    return config.currency if has_amounts else None


def _apply_declared_profile(
    source: RowSource, options: ReadOptions, config: WorkspaceConfig, kind: ImportKind
) -> ReadOptions:
    """Put the whole profile that `config` declares for `source` into `options`, so that the digest covers it."""
    if kind != "events":
        return options
    profile = select_declared_profile(source, options.source_profile, config.source_profiles)
    return replace(options, source_profile=profile)


def _resolve_source_path(source_input: object) -> str | None:
    return str(Path(str(source_input)).expanduser().resolve()) if _is_local_path(source_input) else None


def _is_local_path(source_input: object) -> bool:
    is_path_like = isinstance(source_input, str | os.PathLike)
    return is_path_like and "://" not in str(source_input) and not is_spark_input(source_input)


def _reject_timezone_change(
    directory: WorkspaceDirectory, old_timezone: str, new_timezone: str, retained_imports: list[ImportHeader]
) -> None:
    """Raise if the time zone would change while imports that were parsed in the old one remain."""
    if new_timezone != old_timezone and any("time" in record.roles for record in retained_imports):
        raise ConflictError(
            Message(
                "{path} uses the time zone {old}, not {new}, and a workspace has only one time zone.",
                path=directory.path,
                old=old_timezone,
                new=new_timezone,
            ),
            hint=Message("Omit {option}, or import into a new workspace.", option=Option("timezone")),
            parameter="timezone",
            value=new_timezone,
        )


def _is_redundant(identical_import: ImportRecord, options_digest: str, other_imports: list[ImportHeader]) -> bool:
    """Return whether importing the content of `identical_import` again would change nothing."""
    if identical_import.options_digest != options_digest:
        return False
    if identical_import.kind == "events":
        return True
    # The newest attribute file takes precedence, so repeating an older one does have an effect.
    return not any(
        record.kind == identical_import.kind and record.import_id > identical_import.import_id
        for record in other_imports
    )


def _create_repeat_audit(identical_import: ImportRecord) -> ImportAudit:
    audit = identical_import.audit.reclassify_rows(RowTotals(), RowTotals(), "already_there")
    note = Message(
        "The source is identical to import {number}, so nothing was added.", number=identical_import.import_id
    )
    return replace(audit, shipping_and_tax=RowTotals()).with_notes(note)


def _describe_replacement(replaced_import: ImportRecord) -> Message:
    return Message("This import replaces import {number}, which had the same rows.", number=replaced_import.import_id)


def _describe_new_version(old_version: ImportHeader) -> Message:
    return Message("This import replaces import {number}, another version of the table.", number=old_version.import_id)
