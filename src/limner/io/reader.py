"""Reads an event log into memory, without a workspace."""

import logging
from collections.abc import Set
from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias, Unpack

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import join_sentences
from limner.data.events.audit import ImportAudit, RemovalOutcome
from limner.data.events.exclusion import find_excluded_items, find_rule_columns
from limner.data.events.exports import BatchFacts, summarize_exports
from limner.data.events.read_options import ReadKeywords, ReadOptions, parse_read_options, resolve_timezone
from limner.data.events.record import IDENTITY_ROLES, Events
from limner.data.events.spelling import normalize_spellings
from limner.data.identity.in_memory import resolve_event_users
from limner.io.importer import count_row_outcomes, import_rows, read_all_records
from limner.io.parsing.event_parser import EventParser
from limner.io.parsing.numbers import REFUND_ROLES
from limner.io.parsing.table_parser import TableParser
from limner.io.schema.event_roles import STATUS_ROLES
from limner.io.sources.factory import open_source
from limner.io.sources.source import RowBatch

LogInput: TypeAlias = Events | str | PathLike[str] | Any
"""`Events`; a file, directory, glob pattern or database URL; or a pandas, Polars or Arrow table."""

logger = logging.getLogger(__name__)


def read_events(log: LogInput, **options: Unpack[ReadKeywords]) -> Events:
    """Read an event log into memory, and resolve its ids to users.

    Args:
        log: A file, directory, glob pattern or database URL, or a pandas, Polars or Arrow table.
        **options: The read options, such as `columns`, `actions`, `time_format` and `timezone`.

    Returns:
        The events. Their `audit` reports how each column was interpreted and what happened to each row.

    Raises:
        LimnerError: If the log is malformed or ambiguous. The hint names the option that resolves it.
    """
    events = read_unresolved_events(log, parse_read_options(options))
    return (
        events if isinstance(log, Events) else replace(events, table=resolve_event_users(events.table, events.timezone))
    )


def read_unresolved_events(log: LogInput, options: ReadOptions, roles: Set[str] | None = None) -> Events:
    """Read an event log without identity resolution.

    Args:
        log: The input.
        options: The read options.
        roles: The only roles that the caller needs. If given, the result has no audit, may lack other columns, and
            may have a dictionary-encoded `action` column.
    """
    if isinstance(log, Events):
        return replace(log, feedback=options.feedback or log.feedback)
    timezone = resolve_timezone(options.timezone)
    parser = EventParser(open_source(log, options), options, timezone)
    has_order_statuses = "order" in parser.roles and not parser.roles.keys().isdisjoint(
        {"action", *STATUS_ROLES, *REFUND_ROLES}
    )
    may_have_duplicates = "event_id" in parser.roles or has_order_statuses or len(parser.source.file_digesters) > 1
    selected_roles = None if options.exclude_items or may_have_duplicates else roles
    parser.keeps_actions_encoded = selected_roles is not None

    def select_columns(_batch_index: int, batch: RowBatch, events: pa.Table) -> tuple[int, pa.Table]:
        if selected_roles is not None:
            events = events.select([name for name in events.column_names if name in selected_roles])
        return batch.export_index, events

    result = import_rows(parser, select_columns, count_outcomes=selected_roles is None)
    result.log_summary()
    audit = result.audit
    table = pa.concat_tables(events for _, events in result.batch_results)
    if may_have_duplicates:
        table, audit = _deduplicate_batches(table, result.batch_results, audit, timezone, options)
    if "time" in table.column_names and table["time"].null_count:  # Such a cancellation only served to supersede.
        table = table.filter(pc.field("time").is_valid() | (pc.field("action") != "cancelled"))
    if options.exclude_items and "item" in table.column_names:
        table, audit = _exclude_items(table, audit, options.exclude_items)
    return Events(normalize_spellings(table), timezone, options.feedback or "signed", audit if roles is None else None)


def read_user_ids(file: LogInput) -> list[str]:
    """Read a list of users. A row with several ids yields the first in the order of `IDENTITY_ROLES`."""
    options = ReadOptions()
    table, _ = read_all_records(TableParser(open_source(file, options, "users"), options, timezone="UTC", kind="users"))
    ids: list[str] = pc.coalesce(*(table[role] for role in IDENTITY_ROLES if role in table.column_names)).to_pylist()
    return ids


def _deduplicate_batches(
    table: pa.Table, batches: list[tuple[int, pa.Table]], audit: ImportAudit, timezone: str, options: ReadOptions
) -> tuple[pa.Table, ImportAudit]:
    """Deduplicate `table`, which is the concatenation of `batches`, each given with its export index."""
    batch_facts = [(export_index, BatchFacts.from_events(events, timezone)) for export_index, events in batches]
    summaries = summarize_exports(batch_facts, audit.columns)
    has_revisions = any(summary.has_revisions for summary in summaries.values())
    if len(summaries) == 1 and not has_revisions and "event_id" not in table.column_names:
        return table, audit
    from limner.data.events.in_memory_deduplication import deduplicate_events  # Imports DuckDB, which is slow.

    export_indices = pa.chunked_array(pa.repeat(export_index, len(events)) for export_index, events in batches)
    table = deduplicate_events(table, export_indices, summaries, timezone, options.overlap, audit.source)
    return table, _reclassify_removed_rows(audit, table, "already_there")


def _exclude_items(table: pa.Table, audit: ImportAudit, rules: list[str]) -> tuple[pa.Table, ImportAudit]:
    # A rule may name a column by its original header. The trailing space keeps that distinct from "item".
    attribute_tables = [
        table.select(["item", column]).rename_columns(["item", f"{header} "])
        for header, column in find_rule_columns(rules, audit).items()
    ]
    excluded_items, notes = find_excluded_items(rules, [table, *attribute_tables])
    table = table.filter(pc.invert(pc.is_in(table["item"], excluded_items)))
    logger.info(join_sentences(*notes))
    return table, _reclassify_removed_rows(audit, table, "excluded").with_notes(*notes)


def _reclassify_removed_rows(audit: ImportAudit, remaining_events: pa.Table, outcome: RemovalOutcome) -> ImportAudit:
    """Count the rows that are no longer in `remaining_events` under `outcome`."""
    totals = count_row_outcomes(remaining_events)
    return audit.reclassify_rows(totals["used"], totals["anonymous"], outcome)
