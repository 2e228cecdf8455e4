"""Reconciles a new event import with the exclusion rules and with the events already stored.

An import stores all of its rows, and a build applies exclusion and deduplication. This module runs the build's query
on the rows that the new import can affect, with and without that import, so that the audit reports its net effect.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from limner.common import sql
from limner.common.i18n import Message, Text
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.data.events.audit import ImportAudit, RowTotals
from limner.data.events.deduplication import build_deduplication_query, may_have_duplicates
from limner.data.events.exports import Export
from limner.data.events.overlap import compare_exports, may_share_days
from limner.data.events.read_options import OverlapMode
from limner.data.events.record import IDENTITY_ROLES
from limner.io.importer import count_row_outcomes
from limner.pipeline.event_log.item_attributes import build_item_inclusion_condition
from limner.storage.catalog import ImportHeader, ImportRecord
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import MAX_EXPORTS_PER_IMPORT, ImportStore, list_exports
from limner.storage.key_index import KeyHashes, find_imports_with_keys

_KEY_INDEX_DIRECTORY_NAME = ".key-index"
_KEY_ROLES = ("event_id", "order")
_MAX_INDEXED_PARTS = 40
"""The keys of an import with more parts, or about 20 million rows, are not held in memory. It is scanned instead."""

_ORDER_OVERLAP_NOTE = Message(
    "Each order counts once, at the most advanced status that any row gives it. "
    '"Used" is the net change, including corrected and canceled lines.'
)
_UNDETECTABLE_OVERLAP_NOTE = Message(
    "These rows have no timestamp, order id or event id, so any that are also in an earlier import count twice."
)


class _EventTotals(NamedTuple):
    used: RowTotals = RowTotals()
    anonymous: RowTotals = RowTotals()


def reconcile_import(
    directory: WorkspaceDirectory,
    new_import: ImportRecord,
    other_imports: list[ImportHeader],
    timezone: str,
    exclusion_rules: list[str],
    overlap: OverlapMode | None,
) -> ImportRecord:
    """Return `new_import` with its overlaps recorded, and with rows moved to "excluded" and "already there".

    Args:
        directory: The workspace, whose write lock the caller holds.
        new_import: An event import whose files are written, with the id that the catalog will assign.
        other_imports: The imports that stay in the workspace.
        timezone: The time zone of the workspace.
        exclusion_rules: The item exclusion rules.
        overlap: The user's decision on rows that nothing identifies, or None to decide by evidence.

    Raises:
        InvalidInputError: If it cannot be decided whether rows are duplicates.
    """
    old_imports = [header for header in other_imports if header.kind == "events"]
    new_exports = list_exports([new_import])
    may_overlap_itself = may_have_duplicates(new_exports) or new_exports[0].has_revisions
    if not (old_imports or may_overlap_itself or exclusion_rules):
        return new_import

    old_exports = list_exports(old_imports)
    with sql.connect_duckdb(timezone, directory.scratch_directory) as connection:
        key_sharing_imports = _find_key_sharing_imports(connection, directory, new_import, old_imports)
        related_ids = {header.import_id for header in key_sharing_imports}
        related_ids |= _find_content_sharing_ids(new_import, old_imports, old_exports)
        related_imports = directory.catalog.list_imports(related_ids)
        store = ImportStore(directory.imports_directory, [*related_imports, new_import])

        audit = new_import.audit
        is_included, notes = _evaluate_exclusion_rules(
            connection, directory, new_import, other_imports, exclusion_rules
        )
        if exclusion_rules:
            new_store = ImportStore(directory.imports_directory, [new_import])
            included_query = new_store.build_raw_events_query(is_included, include_duplicates=True)
            included = _compute_totals(connection, included_query, store.roles)
            audit = audit.reclassify_rows(included.used, included.anonymous, "excluded")

        exports = compare_exports(
            connection,
            lambda export_ids: store.select_exports(export_ids).build_raw_events_query(),
            [*old_exports, *new_exports],
            _get_ids(new_exports),
            _get_ids(store.exports),
            _get_ids(list_exports([*key_sharing_imports, new_import])),
            overlap,
            audit.source,
        )
        new_exports = exports[len(old_exports) :]
        if not (related_imports or may_have_duplicates(new_exports)):
            return replace(new_import, audit=audit.with_notes(*notes))
        is_affected = _build_affected_condition(store, new_import) if related_imports else "true"

        def compute_distinct_totals(imports: list[ImportRecord], all_exports: list[Export]) -> _EventTotals:
            if not imports:
                return _EventTotals()
            raw_query = ImportStore(store.directory, imports).build_raw_events_query(is_affected)
            query = build_deduplication_query(raw_query, all_exports, _get_ids(list_exports(imports)))
            return _compute_totals(connection, f"FROM ({query}) WHERE {is_included}", store.roles)

        before = compute_distinct_totals(related_imports, old_exports)
        after = compute_distinct_totals([*related_imports, new_import], exports)

    audit = audit.reclassify_rows(after.used - before.used, after.anonymous - before.anonymous, "already_there")
    notes += _describe_overlap(audit, new_import, bool(related_imports) and overlap is None)
    summaries = {
        export.export_id % MAX_EXPORTS_PER_IMPORT: export.summary
        for export in new_exports
        if export.summary is not None
    }
    return replace(new_import, audit=audit.with_notes(*notes), export_summaries=summaries)


def _get_ids(exports: Sequence[Export]) -> set[int]:
    return {export.export_id for export in exports}


def _describe_overlap(audit: ImportAudit, new_import: ImportRecord, may_hide_duplicates: bool) -> list[Text]:
    if audit.already_there != RowTotals():
        return [_ORDER_OVERLAP_NOTE] if "order" in new_import.roles else []
    is_unidentified = {"time", *_KEY_ROLES}.isdisjoint(new_import.roles)
    return [_UNDETECTABLE_OVERLAP_NOTE] if may_hide_duplicates and is_unidentified else []


def _find_content_sharing_ids(
    new_import: ImportRecord, old_imports: list[ImportHeader], old_exports: list[Export]
) -> set[int]:
    """Return the ids of the `old_imports` whose digests or time ranges allow a row that equals a new one."""
    new_digests = set(new_import.file_digests)
    import_ids = {header.import_id for header in old_imports if not new_digests.isdisjoint(header.file_digests)}

    # If all files have the same kinds of ids, a late row with an id is found by that id and does not widen the range.
    new_exports = keyless_exports = list_exports([new_import])
    key_roles = set(_KEY_ROLES).intersection(new_import.roles)
    if "time" in new_import.roles and all(key_roles <= export.roles for export in old_exports if not export.is_live):
        keyless_exports = [
            dataclasses.replace(export, end_us=range_us[1], summary=replace(export.summary, start_us=range_us[0]))
            for export in new_exports
            if export.summary and (range_us := export.summary.keyless_range_us)
        ]
    return import_ids | {
        other.export_id // MAX_EXPORTS_PER_IMPORT
        for other in old_exports
        if any(may_share_days(export, other) for export in (new_exports if other.is_live else keyless_exports))
    }


def _find_key_sharing_imports(
    connection: sql.Connection, directory: WorkspaceDirectory, new_import: ImportRecord, old_imports: list[ImportHeader]
) -> list[ImportHeader]:
    """Return the `old_imports` that may have an event id or an order id of `new_import`."""
    key_roles = set(_KEY_ROLES).intersection(new_import.roles)
    keyed_imports = {header.directory_name: header for header in old_imports if key_roles.intersection(header.roles)}
    if not keyed_imports:
        return []

    def read_keys(header: ImportHeader) -> KeyHashes | None:
        records = [new_import] if header is new_import else directory.catalog.list_imports([header.import_id])
        store = ImportStore(directory.imports_directory, records)
        part_count = sum(len(paths) for _, paths in store.list_event_files(include_duplicates=True))
        if header.last_sequence or part_count > _MAX_INDEXED_PARTS:  # The import of live events keeps growing.
            return None
        rows_query = store.build_raw_events_query(include_duplicates=True)
        # Unlike DuckDB's `hash`, MD5 is the same in every version.
        selects = [
            f"""SELECT md5_number_lower('{role}:' || "{role}") AS key FROM ({rows_query}) WHERE "{role}" IS NOT NULL"""
            for role in _KEY_ROLES
            if role in header.roles
        ]
        keys = connection.sql(f"SELECT DISTINCT key FROM ({' UNION ALL '.join(selects)})").to_arrow_table()["key"]
        return np.sort(keys.to_numpy())

    new_keys = read_keys(new_import)
    if new_keys is None:
        return list(keyed_imports.values())
    index_directory = directory.path / _KEY_INDEX_DIRECTORY_NAME
    names = find_imports_with_keys(
        index_directory, list(keyed_imports), lambda name: read_keys(keyed_imports[name]), new_keys
    )
    return [header for name, header in keyed_imports.items() if name in names]


def _evaluate_exclusion_rules(
    connection: sql.Connection,
    directory: WorkspaceDirectory,
    new_import: ImportRecord,
    other_imports: list[ImportHeader],
    exclusion_rules: list[str],
) -> tuple[str, list[Text]]:
    """Return the SQL condition for included items, and notes on the rules.

    An earlier import with the same roles is not scanned for item attributes, since the new rows carry their own.
    """
    if not exclusion_rules:
        return "true", []
    import_ids = [
        header.import_id
        for header in other_imports
        if header.kind == "items" or (header.kind == "events" and header.roles != new_import.roles)
    ]
    store = ImportStore(directory.imports_directory, [*directory.catalog.list_imports(import_ids), new_import])
    return build_item_inclusion_condition(connection, store, exclusion_rules)


def _build_affected_condition(store: ImportStore, new_import: ImportRecord) -> str:
    """Return a SQL condition for the rows of `new_import`, and for those that share an id or a day with them."""
    new_rows_query = ImportStore(store.directory, [new_import]).build_raw_events_query(include_duplicates=True)
    conditions = [
        f'"{role}" IN (SELECT "{role}" FROM ({new_rows_query}))' for role in _KEY_ROLES if role in new_import.roles
    ]
    summaries = new_import.export_summaries.values()
    times_us = [
        time_us for summary in summaries for time_us in (summary.start_us, summary.end_us) if time_us is not None
    ]
    if times_us:
        # Two days cover any local day on which a row may have a duplicate with another time resolution.
        start_us, end_us = min(times_us) - 2 * MICROSECONDS_PER_DAY, max(times_us) + 2 * MICROSECONDS_PER_DAY
        conditions.append(f"time BETWEEN make_timestamptz({start_us}::BIGINT) AND make_timestamptz({end_us}::BIGINT)")
    return " OR ".join([*conditions, "time IS NULL"])


def _compute_totals(connection: sql.Connection, events_query: str, available_roles: set[str]) -> _EventTotals:
    """Return the row count and the net amount of the events with and without a user id."""
    roles = [role for role in (*IDENTITY_ROLES, "action", "amount") if role in available_roles]
    columns = ", ".join(map(sql.quote_identifier, roles))
    totals = _EventTotals()
    for batch in connection.sql(f"SELECT {columns} FROM ({events_query})").to_arrow_reader():
        outcomes = count_row_outcomes(pa.Table.from_batches([batch]))
        totals = _EventTotals(totals.used + outcomes["used"], totals.anonymous + outcomes["anonymous"])
    return totals
