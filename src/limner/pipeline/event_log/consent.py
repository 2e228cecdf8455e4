"""Determines each user's marketing consent from the latest statement in the events or in the user files."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

import pyarrow as pa

from limner.common import sql
from limner.data.events.deduplication import build_role_select_list
from limner.data.events.record import CONTEXT_PREFIX, TIMESTAMP_TYPE
from limner.data.identity.attribution import EventAttribution
from limner.data.identity.resolution import IdentityGraph
from limner.io.parsing.consent import (
    CONSENT_LABEL,
    VALUE_SEPARATOR_PATTERN,
    find_consent_columns,
    get_consent_by_value,
    parse_consent,
)
from limner.pipeline.event_log.demographics import LatestUserValues, LogDemographics
from limner.pipeline.event_log.population import build_as_of_condition
from limner.pipeline.event_log.scan import scan_imports
from limner.storage.catalog import ImportRecord
from limner.storage.import_store import ImportStore
from limner.storage.queued_rows import RECEIPT_TIME_COLUMN

# Structs compare field by field: the later time wins, then the later import, and then a refusal.
_LATEST_STATEMENT = "max({'time': stated_at, 'import': import_id, 'is_refusal': consent = 'no'}) AS latest"
_MERGE_QUERY = 'SELECT "user", max(latest) AS latest FROM slice_results GROUP BY 1'


def resolve_consent(
    connection: sql.Connection,
    store: ImportStore,
    identity: IdentityGraph,
    build_attribution_query: Callable[[str], str],
    as_of: datetime | None,
) -> LogDemographics:
    """Return the consent of the users who stated one, under `CONSENT_LABEL`, or nothing if no user did.

    An update over HTTP is a statement at the time of its receipt. A row without a timestamp, such as that of a user
    file, is one at the time of its import.

    Args:
        connection: The driver's connection.
        store: The imports to scan.
        identity: The ids of the events and, as its following sources, those of the user files.
        build_attribution_query: Wraps an events query to add `person`, the canonical user id.
        as_of: The as-of time, if the log has timestamps.
    """
    latest_statements = []
    for source_index, record in enumerate(store.get_imports("users"), start=1):
        table = store.read_table(record)
        if headers := find_consent_columns(table.column_names):
            users = EventAttribution.from_identity(identity, table, source_index).table["person"]
            consent = parse_consent({name: table[name] for name in headers})
            rows = pa.table({"user": users, "consent": consent, "time": _get_statement_times(record, table)})
            import_columns = f"epoch(time) AS stated_at, {record.import_id}::BIGINT AS import_id"
            statements = connection.from_arrow(rows.drop_null()).select(f"*, {import_columns}")
            latest_statements.append(statements.aggregate(f'"user", {_LATEST_STATEMENT}', '"user"').to_arrow_table())
    if records := [record for record in store.get_imports("events") if _find_headers(record)]:
        build_query = partial(_build_latest_statements_query, build_attribution_query, as_of)
        latest_statements.append(
            scan_imports(connection, ImportStore(store.directory, records), build_query, _MERGE_QUERY)
        )
    if not any(map(len, latest_statements)):
        return {}
    columns = "\"user\", CASE WHEN max(latest).is_refusal THEN 'no' ELSE 'yes' END AS value"
    table = connection.from_arrow(pa.concat_tables(latest_statements)).aggregate(columns, '"user"').to_arrow_table()
    return {CONSENT_LABEL: LatestUserValues(CONSENT_LABEL, table)}


def _get_statement_times(record: ImportRecord, user_table: pa.Table) -> pa.Array | pa.ChunkedArray:
    import_time = pa.scalar(record.imported_at, TIMESTAMP_TYPE)
    if RECEIPT_TIME_COLUMN in user_table.column_names:
        return user_table[RECEIPT_TIME_COLUMN].fill_null(import_time)
    return pa.repeat(import_time, len(user_table))


def _find_headers(record: ImportRecord) -> list[str]:
    return find_consent_columns(column.column for column in record.audit.columns if not column.role)


def _build_consent_expression(header: str) -> str:
    """Return SQL for what `parse_consent` returns for one column."""
    stored_column = sql.quote_identifier(CONTEXT_PREFIX + header)
    value = f"regexp_replace(lower({stored_column}::VARCHAR), {sql.quote_literal(VALUE_SEPARATOR_PATTERN)}, '', 'g')"
    entries = ", ".join(f"'{spelling}': '{consent}'" for spelling, consent in get_consent_by_value(header).items())
    return f"(MAP {{{entries}}})[{value}]"


def _build_latest_statements_query(
    build_attribution_query: Callable[[str], str], as_of: datetime | None, store: ImportStore
) -> str:
    selects = []
    for record, paths in store.list_event_files():
        consent = ", ".join(map(_build_consent_expression, _find_headers(record)))
        selects.append(f"""
            SELECT {build_role_select_list(set(record.roles))}, least({consent}) AS consent,
                {record.imported_at.timestamp()}::DOUBLE AS imported_at, {record.import_id}::BIGINT AS import_id
            FROM {sql.build_parquet_scan(paths)}
        """)
    events_query = f"""
        SELECT *, coalesce(epoch(time), imported_at) AS stated_at FROM ({" UNION ALL ".join(selects)})
        WHERE consent IS NOT NULL AND {build_as_of_condition(as_of)}
    """
    return f"""
        SELECT person AS "user", {_LATEST_STATEMENT}
        FROM ({build_attribution_query(events_query)}) WHERE person IS NOT NULL GROUP BY person
    """
