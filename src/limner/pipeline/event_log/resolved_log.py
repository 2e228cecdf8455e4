"""The resolved log: the events of all imports before an as-of time, deduplicated and attributed to users."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.common.i18n import Command, Message, Option, Text, join_sentences
from limner.data.events.feedback import compute_rating_midpoint
from limner.data.events.record import IDENTITY_ROLES, ROLE_TYPES, TOPIC_ROLES, Events
from limner.data.events.spelling import (
    NORMALIZED_ROLES,
    SpellingMap,
    compute_spelling_replacements,
    normalize_spellings,
)
from limner.data.identity.attribution import EventAttribution
from limner.errors import ConflictError, InsufficientDataError, InvalidParameterError
from limner.labels.base import LogMetadata
from limner.pipeline.event_log.attribute_tables import merge_attribute_tables
from limner.pipeline.event_log.consent import resolve_consent
from limner.pipeline.event_log.demographics import LogDemographics, extract_log_demographics
from limner.pipeline.event_log.display_names import compute_display_names
from limner.pipeline.event_log.distinct_events import build_distinct_queries
from limner.pipeline.event_log.item_attributes import (
    build_item_inclusion_condition,
    list_excluded_items,
    load_item_attributes,
)
from limner.pipeline.event_log.population import Population, build_as_of_condition
from limner.pipeline.event_log.scan import QueryBuilder, run_queries, scan_imports
from limner.pipeline.event_log.time_histogram import TimeHistogram, describe_time_coverage
from limner.storage.config import WorkspaceConfig
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore
from limner.storage.snapshots import Manifest, create_build_hint

_DROPPED_ROLES = {*IDENTITY_ROLES, "event_id", "store", "unpaid", "refunded"} - {"user"}
RESOLVED_EVENT_ROLES = [role for role in ROLE_TYPES if role not in _DROPPED_ROLES]
"""The columns of a resolved event. The first, `user`, is the canonical user id and replaces all other ids."""


class NothingToBuildError(InsufficientDataError):
    """The workspace has no events, or none remain after the as-of time and the exclusion rules are applied."""


@dataclass(frozen=True)
class ResolvedLog:
    """SQL queries for the resolved events, with the facts about them that a build needs.

    The queries refer to tables that `from_imports` registers, so they run only on the connection passed to it.

    Attributes:
        slice_queries: Queries for disjoint subsets of the events, which can run as separate tasks.
        metadata: The as-of time, roles, actions and date range of the events.
        population: The resolved users.
        log_demographics: The demographics found in columns of the events, and the marketing consent.
        item_attributes: One row per item in the item files, without excluded items.
        excluded_items: The ids of the items that the exclusion rules match.
        spelling_maps: The replacements that unify spelling variants. The caller applies them to the query results.
        max_event_count: An upper bound on the number of events, which counts duplicates across exports.
        later_event_count: The number of events at or after the as-of time.
        notes: Warnings about exclusion rules, identities and data gaps.
    """

    slice_queries: list[str]
    metadata: LogMetadata
    population: Population
    log_demographics: LogDemographics
    item_attributes: pa.Table
    excluded_items: list[str]
    spelling_maps: SpellingMap
    max_event_count: int
    later_event_count: int
    notes: list[Text]

    @classmethod
    def from_imports(
        cls,
        connection: sql.Connection,
        directory: WorkspaceDirectory,
        store: ImportStore,
        config: WorkspaceConfig,
        explicit_as_of: datetime | None,
    ) -> ResolvedLog:
        """Scan the imports and resolve identities.

        Args:
            connection: A connection in the time zone of the workspace.
            directory: The workspace.
            store: The imports to read.
            config: The configuration of the build.
            explicit_as_of: The as-of time, or None to infer it from the log.

        Raises:
            NothingToBuildError: If there are no events.
            InvalidParameterError: If `explicit_as_of` is given and the log has no timestamps.
        """
        _require_event_imports(directory, store)
        histogram = TimeHistogram.from_imports(connection, store) if "time" in store.roles else None
        as_of = _resolve_as_of(histogram, explicit_as_of, config.timezone)

        is_included_item, exclusion_notes = build_item_inclusion_condition(connection, store, config.exclude_items)
        connection.register("item_attributes", load_item_attributes(store))
        item_attributes = connection.sql(f"FROM item_attributes WHERE {is_included_item}").to_arrow_table()

        # The metadata scans also stop at the as-of time, so that no later event can change a label.
        is_included_event = f"{build_as_of_condition(as_of)} AND {is_included_item}"

        def build_events_query(store_slice: ImportStore) -> str:
            return _build_enriched_query(store_slice.build_raw_events_query(is_included_event), item_attributes)

        metadata, max_event_count = _scan_metadata(connection, store, build_events_query, config, as_of)
        if histogram:
            metadata = histogram.add_time_metadata(metadata)
        spelling_maps = _scan_spelling_maps(connection, store, build_events_query, metadata)

        later_event_count = 0
        if histogram and as_of and histogram.may_have_events_since(as_of):
            is_later_event = f"NOT {build_as_of_condition(as_of)} AND {is_included_item}"
            later_event_count = _count_rows(connection, build_distinct_queries(store, histogram, is_later_event))

        # Only an explicit as-of time cuts off links: a link that is newer than the log still identifies its users.
        population = Population.from_imports(connection, directory, store, as_of, link_cutoff=explicit_as_of)
        if population.attribution.has_ambiguous_events:
            _register_logins(connection, store, build_events_query, population.attribution)

        def build_attribution_query(events_query: str) -> str:
            return population.attribution.build_attribution_query(connection, events_query, "FROM logins")

        slice_queries = []
        for distinct_query in build_distinct_queries(store, histogram, is_included_event, cutoff=explicit_as_of):
            attributed_query = build_attribution_query(_build_enriched_query(distinct_query, item_attributes))
            slice_queries.append(f"SELECT {_build_select_list(metadata)} FROM ({attributed_query})")

        inferred_names = {declaration.infer.casefold() for declaration in config.labels.values() if declaration.infer}
        return cls(
            slice_queries=slice_queries,
            metadata=metadata,
            population=population,
            log_demographics=extract_log_demographics(connection, store, build_attribution_query, as_of, inferred_names)
            | resolve_consent(connection, store, population.identity, build_attribution_query, as_of),
            item_attributes=normalize_spellings(item_attributes, spelling_maps),
            excluded_items=list_excluded_items(connection) if config.exclude_items else [],
            spelling_maps=spelling_maps,
            max_event_count=max_event_count,
            later_event_count=later_event_count,
            notes=[*exclusion_notes, *population.identity.get_notes(), *describe_time_coverage(metadata)],
        )

    @property
    def query(self) -> str:
        """One query for all resolved events."""
        return " UNION ALL ".join(f"({slice_query})" for slice_query in self.slice_queries)

    def create_events(self, table: pa.Table) -> Events:
        """Wrap resolved events with the user and item attributes, which models use for cold starts."""
        items = self.item_attributes.select(["item", "category", "tag"])
        has_titles = "title" in self.metadata.roles
        titles = self.item_attributes["title"] if has_titles else compute_display_names(self.item_attributes)
        return Events(
            table,
            self.metadata.timezone,
            self.metadata.feedback,
            users=self.population.attributes,
            items=items.append_column("title", titles),
        )


def load_built_events(directory: WorkspaceDirectory, manifest: Manifest) -> Events:
    """Resolve the imports of a build again, and return its events in memory.

    Raises:
        ConflictError: If one of those imports no longer exists.
    """
    records = [record for record in directory.catalog.list_imports() if record.import_id in manifest.import_ids]
    if len(records) < len(manifest.import_ids):
        message = Message("An import was undone or replaced after the latest build.")
        raise ConflictError(message, hint=create_build_hint(directory.path))

    store = ImportStore(directory.imports_directory, records)
    explicit_as_of = manifest.as_of if manifest.is_as_of_explicit else None
    with sql.connect_duckdb(manifest.timezone) as connection:
        log = ResolvedLog.from_imports(connection, directory, store, directory.config, explicit_as_of)
        roles = [role for role in RESOLVED_EVENT_ROLES if role in log.metadata.roles]
        columns = ", ".join(map(sql.quote_identifier, roles))
        table = connection.sql(f"SELECT {columns} FROM ({log.query})").to_arrow_table()
    table = table.cast(pa.schema({role: ROLE_TYPES[role] for role in roles}))
    return log.create_events(normalize_spellings(table, log.spelling_maps))


def _require_event_imports(directory: WorkspaceDirectory, store: ImportStore) -> None:
    if not store.get_imports("events"):
        command = Command("ingest", cli="limner ingest LOG", python="Workspace.ingest(log)")
        raise NothingToBuildError(
            Message("{path} has no events.", path=directory.path),
            hint=Message("Import a log with {command}.", command=command),
        )


def _resolve_as_of(histogram: TimeHistogram | None, explicit_as_of: datetime | None, timezone: str) -> datetime | None:
    if histogram:
        return (explicit_as_of or histogram.infer_as_of(timezone)).astimezone(ZoneInfo(timezone))
    if explicit_as_of is not None:
        raise InvalidParameterError(
            Message("The log has no timestamps, so an as-of time cannot be applied."),
            hint=Message("Omit {option}.", option=Option("as_of")),
            parameter="as_of",
            value=explicit_as_of,
        )
    return None


def _build_enriched_query(events_query: str, item_attributes: pa.Table) -> str:
    """Wrap an events query to drop canceled rows, and to fill missing topics from the table `item_attributes`."""
    available_roles = [role for role in TOPIC_ROLES if item_attributes[role].null_count < len(item_attributes)]
    if not available_roles:
        return f"FROM ({events_query}) WHERE action != 'cancelled'"
    replacements = ", ".join(f"coalesce(e.{role}, a.{role}) AS {role}" for role in available_roles)
    return f"""
        SELECT e.* REPLACE ({replacements})
        FROM ({events_query}) e LEFT JOIN item_attributes a USING (item) WHERE action != 'cancelled'
    """


def _build_select_list(metadata: LogMetadata) -> str:
    other_roles = [role for role in RESOLVED_EVENT_ROLES if role != "user" and role in metadata.roles]
    return ", ".join(['person AS "user"', *map(sql.quote_identifier, other_roles)])


def _register_logins(
    connection: sql.Connection, store: ImportStore, build_events_query: QueryBuilder, attribution: EventAttribution
) -> None:
    """Register the table `logins`, by which anonymous events on a shared device are attributed to a user."""
    logins = scan_imports(
        connection,
        store,
        lambda store_slice: attribution.build_login_query(connection, build_events_query(store_slice)),
        "SELECT shared, time, min(person) AS person FROM slice_results GROUP BY ALL",
    )
    connection.register("logins", logins)


def _count_rows(connection: sql.Connection, queries: list[str]) -> int:
    counts = run_queries(connection, [f"SELECT count(*) AS event_count FROM ({query})" for query in queries])
    event_count: int = pc.sum(counts["event_count"]).as_py()
    return event_count


def _scan_metadata(
    connection: sql.Connection,
    store: ImportStore,
    build_events_query: QueryBuilder,
    config: WorkspaceConfig,
    as_of: datetime | None,
) -> tuple[LogMetadata, int]:
    """Return the roles, actions and rating scale of the events, and their number before deduplication."""
    count_columns = ", ".join(f"count({sql.quote_identifier(role)}) AS {role}_count" for role in ROLE_TYPES)

    def build_query(store_slice: ImportStore) -> str:
        return f"""
            SELECT action, min(rating) AS min_rating, max(rating) AS max_rating, {count_columns}
            FROM ({build_events_query(store_slice)}) GROUP BY 1
        """

    totals = scan_imports(connection, store, build_query, "FROM slice_results")
    if not len(totals):
        raise _create_no_events_error(as_of)

    value_counts = {role: pc.sum(totals[f"{role}_count"]).as_py() for role in ROLE_TYPES}
    roles = frozenset("user" if role in IDENTITY_ROLES else role for role, count in value_counts.items() if count)
    actions = frozenset(totals["action"].to_pylist())
    min_rating = pc.min(totals["min_rating"]).as_py()
    max_rating = pc.max(totals["max_rating"]).as_py()
    rating_midpoint = None if min_rating is None else compute_rating_midpoint(min_rating, max_rating)
    metadata = LogMetadata(as_of, config.timezone, roles, actions, horizon_days=config.horizon)
    event_count = value_counts["action"]  # Every event has an action.
    return replace(metadata, rating_midpoint=rating_midpoint, feedback=config.feedback), event_count


def _create_no_events_error(as_of: datetime | None) -> NothingToBuildError:
    if as_of is None:
        hint = Message("Import a log, or exclude fewer items.")
        return NothingToBuildError(Message("There are no events to build from."), hint=hint)
    return NothingToBuildError(
        Message("There are no events to build from before {as_of:%Y-%m-%d %H:%M}.", as_of=as_of),
        hint=join_sentences(
            Message("Check that the exclusion rules do not match every item."),
            Message("To include later events, specify a later {option}.", option=Option("as_of")),
        ),
        parameter="as_of",
        value=as_of,
    )


def _scan_spelling_maps(
    connection: sql.Connection, store: ImportStore, build_events_query: QueryBuilder, metadata: LogMetadata
) -> SpellingMap:
    """Return, per role, the replacements that unify spelling variants and turn tag ids into tag names."""
    tags = merge_attribute_tables(store.read_tables("tags"), "tag").to_pydict()
    tag_names = {tag: name for tag, name in zip(tags["tag"], tags.get("title", []), strict=True) if name}
    spelling_maps = {}
    for role in metadata.roles.intersection(NORMALIZED_ROLES):
        value_counts = _count_values(connection, store, build_events_query, role)
        spelling_maps[role] = compute_spelling_replacements(value_counts, tag_names if role == "tag" else {})
    return spelling_maps


def _count_values(
    connection: sql.Connection, store: ImportStore, build_events_query: QueryBuilder, role: str
) -> dict[str, int]:
    def build_query(store_slice: ImportStore) -> str:
        return f"""
            SELECT {role} AS value, count(*) AS event_count
            FROM ({build_events_query(store_slice)}) WHERE {role} IS NOT NULL GROUP BY 1
        """

    merge_query = "SELECT value, sum(event_count)::BIGINT AS event_count FROM slice_results GROUP BY 1"
    counts = scan_imports(connection, store, build_query, merge_query)
    return dict(zip(counts["value"].to_pylist(), counts["event_count"].to_pylist(), strict=True))
