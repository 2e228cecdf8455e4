"""Collects user-provided demographics, such as gender and age, from the user files and from event columns."""

from collections.abc import Callable, Collection
from datetime import datetime
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.data.events.deduplication import build_role_select_list
from limner.data.events.record import CONTEXT_PREFIX
from limner.data.identity.masking import mask_contact_details
from limner.io.columns import combine_chunks, map_distinct_values
from limner.io.parsing.demographics import find_demographic_columns
from limner.labels.facts.demographics import DemographicColumn
from limner.pipeline.event_log.population import build_as_of_condition
from limner.pipeline.event_log.scan import scan_imports
from limner.storage.import_store import ImportStore

_MAX_VARYING_USER_FRACTION = 0.5
_MERGE_QUERY = """
    SELECT "user", max(latest) AS latest, min(min_value) AS min_value, max(max_value) AS max_value,
        sum(value_count) AS value_count
    FROM slice_results GROUP BY 1
"""


class LatestUserValues(NamedTuple):
    """The latest value per user of one demographic column of the events.

    Attributes:
        header: The name of the column in the newest import that has it.
        table: The columns `user` and `value`.
    """

    header: str
    table: pa.Table


LogDemographics = dict[str, LatestUserValues]
"""Keyed by demographic, such as "gender" or "age". Another inferred column has `CONTEXT_PREFIX` and its folded name."""


def extract_log_demographics(
    connection: sql.Connection,
    store: ImportStore,
    build_attribution_query: Callable[[str], str],
    as_of: datetime | None,
    inferred_names: Collection[str],
) -> LogDemographics:
    """Return each user's latest value, before `as_of`, in the demographic columns of the events.

    A column that varies within most users describes their events, as a delivery region does, and is skipped. Age is
    exempt, because it changes over time.

    Args:
        connection: The driver's connection.
        store: The imports to scan.
        build_attribution_query: Wraps an events query to add `person`, the canonical user id.
        as_of: The as-of time, if the log has timestamps.
        inferred_names: The case-folded names of the attributes that labels infer. They count as demographic columns.
    """
    demographics = {}
    for demographic, headers in _find_demographic_headers(store, inferred_names).items():
        records = [record for record in store.imports if record.directory_name in headers]
        build_query = partial(_build_latest_values_query, headers, build_attribution_query, as_of)
        aggregates = scan_imports(connection, ImportStore(store.directory, records), build_query, _MERGE_QUERY)
        columns = '"user", latest.value AS value, CASE WHEN value_count > 1 THEN min_value != max_value END AS varies'
        table = connection.from_arrow(aggregates).select(columns).to_arrow_table()
        if not len(table):
            continue
        varying_fraction = pc.mean(table["varies"]).as_py() or 0
        if demographic == "age" or varying_fraction <= _MAX_VARYING_USER_FRACTION:
            newest_header = list(headers.values())[-1]
            demographics[demographic] = LatestUserValues(newest_header, table)
    return demographics


def merge_demographics(
    users: pa.Array, attributes: pa.Table, log_demographics: LogDemographics
) -> dict[str, DemographicColumn]:
    """Return each demographic with one value per user. A value from the user files overrides one from the events.

    Args:
        users: The canonical user ids.
        attributes: The attributes from the user files, with one row for each of `users`.
        log_demographics: The result of `extract_log_demographics`.
    """
    columns = {}
    for demographic, (header, table) in log_demographics.items():
        values = combine_chunks(table["value"].take(pc.index_in(users, table["user"])))
        masked_values = map_distinct_values(values, mask_contact_details, is_free_text=True).values
        columns[demographic] = DemographicColumn(header, masked_values)
    for demographic, (header, *_) in find_demographic_columns(attributes.column_names).items():
        values = combine_chunks(attributes[header])
        if demographic in columns:
            values = pc.coalesce(values, columns[demographic].values)
        columns[demographic] = DemographicColumn(header, values)
    return columns


def _find_demographic_headers(store: ImportStore, inferred_names: Collection[str]) -> dict[str, dict[str, str]]:
    """Return, for each demographic, the header of its column in each event import, by import directory name."""
    headers: dict[str, dict[str, str]] = {}
    for record in store.get_imports("events"):
        context_headers = [column.column for column in record.audit.columns if not column.role]
        record_headers = {name: header for name, (header, *_) in find_demographic_columns(context_headers).items()}
        for header in context_headers:
            if header.casefold() in inferred_names and header not in record_headers.values():
                record_headers[CONTEXT_PREFIX + header.casefold()] = header
        for demographic, header in record_headers.items():
            headers.setdefault(demographic, {})[record.directory_name] = header
    return headers


def _build_latest_values_query(
    headers: dict[str, str],
    build_attribution_query: Callable[[str], str],
    as_of: datetime | None,
    store: ImportStore,
) -> str:
    selects = []
    for record, paths in store.list_event_files():
        role_columns = build_role_select_list(set(record.roles))
        stored_column = sql.quote_identifier(CONTEXT_PREFIX + headers[record.directory_name])
        value = f"nullif(trim({stored_column}::VARCHAR), '')"
        selects.append(f"SELECT {role_columns}, {value} AS value FROM {sql.build_parquet_scan(paths)}")
    events_query = f"FROM ({' UNION ALL '.join(selects)}) WHERE value IS NOT NULL AND {build_as_of_condition(as_of)}"
    # Structs compare field by field, so the maximum is the latest value, with ties broken by the value.
    return f"""
        SELECT person AS "user", max({{'at': coalesce(epoch(time), '-inf'::DOUBLE), 'value': value}}) AS latest,
            min(value) AS min_value, max(value) AS max_value, count(*) AS value_count
        FROM ({build_attribution_query(events_query)}) WHERE person IS NOT NULL GROUP BY person
    """
