"""Resolves the users of a workspace from its events, user files, link files and identity overrides."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.data.events.record import IDENTITY_ROLES
from limner.data.identity.attribution import EventAttribution, build_cooccurrence_query
from limner.data.identity.keys import build_identity_keys
from limner.data.identity.resolution import IdentityGraph, IdentityOverride, resolve_identities
from limner.kernels.compilation import Int64Array
from limner.pipeline.event_log.attribute_tables import merge_attribute_tables
from limner.pipeline.event_log.scan import scan_imports
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore
from limner.storage.queued_rows import RECEIPT_TIME_COLUMN
from limner.storage.snapshot_files import SnapshotTable
from limner.storage.snapshots import DamagedSnapshotError

EVENTS_SOURCE_NAME = "the log"
"""The `source` of an identity link that was found in the events. It is stored, and appears in JSON output."""


@dataclass(frozen=True)
class Population:
    """The resolved users of a workspace.

    Attributes:
        identity: All ids, the user that each belongs to, and the links between them.
        attribution: The user for each combination of ids that occurs in the events.
        event_counts: The number of events for each row of `attribution.table`.
        attributes: One row per user in the user files: `user` and the attributes.
        contacts: The columns `user` and `contact`, as canonical user ids.
        source_names: The name for each source index in `identity.links`.
    """

    identity: IdentityGraph
    attribution: EventAttribution
    event_counts: Int64Array
    attributes: pa.Table
    contacts: pa.Table
    source_names: list[str]

    @classmethod
    def from_imports(
        cls,
        connection: sql.Connection,
        directory: WorkspaceDirectory,
        store: ImportStore,
        as_of: datetime | None = None,
        link_cutoff: datetime | None = None,
        include_attributes: bool = True,
    ) -> Population:
        """Resolve identities. A user of the current snapshot keeps the same canonical id.

        Args:
            connection: The driver's connection.
            directory: The workspace, which provides the overrides, the secret and the current snapshot.
            store: The imports to read.
            as_of: Events at or after this time are ignored, except as evidence of a login.
            link_cutoff: Logins and links at or after this time are ignored.
            include_attributes: If False, only the id columns of the user files are read.
        """
        cooccurrences = _scan_id_cooccurrences(connection, store, as_of, link_cutoff)
        user_tables = store.read_tables("users", None if include_attributes else IDENTITY_ROLES)
        link_tables = [_filter_links(table, link_cutoff) for table in store.read_tables("links")]
        calling_code = directory.config.default_calling_code
        identity = resolve_identities(
            [cooccurrences, *user_tables, *link_tables],
            [IdentityOverride(*override) for override in directory.catalog.list_identity_overrides()],
            previous_canonical_keys=_load_previous_canonical_keys(directory),
            secret=directory.catalog.get_secret(),
            calling_code=calling_code,
        )
        live_indices = {index for index, record in enumerate(store.get_imports("users")) if record.last_sequence}
        file_imports = store.get_imports("users") + store.get_imports("links")
        return cls(
            identity=identity,
            attribution=EventAttribution.from_identity(identity, cooccurrences),
            event_counts=np.asarray(cooccurrences["events"]),
            attributes=merge_attribute_tables(_replace_ids_with_users(identity, user_tables), "user", live_indices),
            contacts=_resolve_contacts(identity.ids, store, calling_code),
            source_names=[EVENTS_SOURCE_NAME, *(str(record.audit.source) for record in file_imports)],
        )

    def build_link_table(self) -> pa.Table:
        """Return the identity links as a snapshot stores them, with the name of each link's source."""
        links = self.identity.links
        sources = pa.DictionaryArray.from_arrays(links["source"].combine_chunks(), pa.array(self.source_names))
        return links.drop_columns("source").append_column("source", sources)


def build_as_of_condition(as_of: datetime | None) -> str:
    """Return a SQL condition for the events before `as_of`. An event without a timestamp always satisfies it."""
    return f"(time IS NULL OR time < {sql.quote_literal(as_of.isoformat())})" if as_of else "true"


def _scan_id_cooccurrences(
    connection: sql.Connection, store: ImportStore, as_of: datetime | None, link_cutoff: datetime | None
) -> pa.Table:
    """Return each distinct combination of ids in the events, with its first time and its number of events."""
    if not store.get_imports("events"):
        return pa.table({"user": pa.array([], pa.string()), "events": pa.array([], pa.int64())})
    id_roles = [role for role in IDENTITY_ROLES if role in store.roles] or ["user"]
    is_login = f'"user" IS NOT NULL AND device IS NOT NULL AND {build_as_of_condition(link_cutoff)}'
    condition = f"({build_as_of_condition(as_of)} OR {is_login})"
    return scan_imports(
        connection,
        store,
        lambda store_slice: build_cooccurrence_query(store_slice.build_raw_events_query(condition), id_roles),
        "SELECT * REPLACE (min(time) AS time, sum(events)::BIGINT AS events) FROM slice_results GROUP BY ALL",
    )


def _filter_links(links: pa.Table, cutoff: datetime | None) -> pa.Table:
    if cutoff is None or "time" not in links.column_names:
        return links
    return links.filter(pc.field("time").is_null() | (pc.field("time") < cutoff))


def _load_previous_canonical_keys(directory: WorkspaceDirectory) -> pa.ChunkedArray | None:
    snapshot = directory.snapshots.get_current()
    if snapshot is None:
        return None
    try:
        ids = snapshot.read_table(SnapshotTable.IDS)
    except DamagedSnapshotError:
        return None
    is_canonical = ids["name"]
    return ids["key"].filter(is_canonical)


def _replace_ids_with_users(identity: IdentityGraph, user_tables: list[pa.Table]) -> Iterator[pa.Table]:
    """Yield each table as `user`, the canonical user id, followed by the attributes."""
    for source_index, table in enumerate(user_tables, start=1):  # Source 0 is the events.
        users = EventAttribution.from_identity(identity, table, source_index).table["person"]
        dropped_columns = [name for name in table.column_names if name in (*IDENTITY_ROLES, RECEIPT_TIME_COLUMN)]
        yield table.drop_columns(dropped_columns).add_column(0, "user", users)


def _resolve_contacts(ids: pa.Table, store: ImportStore, calling_code: int | None) -> pa.Table:
    """Return the rows of all contact files as pairs of canonical user ids. An unknown id becomes null."""
    tables = store.read_tables("contacts")

    def resolve_column(name: str) -> pa.ChunkedArray:
        raw_ids = pa.chunked_array([chunk for table in tables for chunk in table[name].chunks], pa.string())
        if not len(raw_ids):
            return raw_ids
        keys = build_identity_keys("user", raw_ids.combine_chunks(), calling_code)
        return ids["person"].take(pc.index_in(keys, ids["key"]))

    return pa.table({name: resolve_column(name) for name in ("user", "contact")})
