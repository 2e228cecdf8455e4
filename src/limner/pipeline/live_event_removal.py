"""Removes live events by user or time range, from the event queue and from the import that it was compacted into."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from limner.common import sql
from limner.common.i18n import Message, Option
from limner.data.events.ids import normalize_id
from limner.data.identity.keys import build_identity_keys, find_key_row_index
from limner.data.timelines.partition import to_epoch_microseconds
from limner.errors import InvalidParameterError, NotFoundError
from limner.io.columns import combine_chunks
from limner.io.parsing.timestamps import parse_timestamp
from limner.pipeline.build import rebuild_snapshot
from limner.pipeline.compaction import compact_event_queue, find_compacted_import, replace_compacted_events
from limner.pipeline.event_log.population import Population
from limner.pipeline.event_log.resolved_log import NothingToBuildError
from limner.storage.config import write_pinned_definitions
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore

_MAX_TIME_US = 2**62


def remove_live_events(
    directory: WorkspaceDirectory, user: object, since: str | date | None, until: str | date | None
) -> int:
    """Implement `Workspace.remove_live_events`. The caller must hold the write lock."""
    if user is None and since is None and until is None:
        raise InvalidParameterError(
            Message("Specify a user or a time range whose live events to remove."), parameter="user"
        )
    start_us, end_us = _parse_time_range(since, until, directory.config.timezone)
    last_sequence = compact_event_queue(directory)
    keys = None if user is None else _find_user_keys(directory, normalize_id(user) or "")
    live_import = find_compacted_import(directory.catalog.list_imports(), "events")
    if live_import is None:
        return 0

    paths = sorted((directory.imports_directory / live_import.directory_name).glob("[!.]*.parquet"))
    masks = [
        _match_events(pq.read_table(path, columns=["user", "device", "time"]), keys, start_us, end_us) for path in paths
    ]
    removed_count = sum(int(mask.sum()) for mask in masks)
    if not removed_count:
        return 0
    # The queue goes first: after a crash, the import still has the events, and the call can be repeated.
    directory.event_queue.delete_events(None if keys is None else keys.to_pylist(), start_us, end_us, last_sequence)
    retained_parts = (pq.ParquetFile(path).read().filter(~mask) for path, mask in zip(paths, masks, strict=True))
    replace_compacted_events(directory, live_import, retained_parts)
    if directory.snapshots.get_current():
        try:
            rebuild_snapshot(directory, directory.config, compare_with_previous=False)
        except NothingToBuildError:
            directory.snapshots.delete_snapshots()
            write_pinned_definitions(directory.path, None)
    return removed_count


def _parse_time_range(since: str | date | None, until: str | date | None, timezone: str) -> tuple[int, int]:
    start_us = 0 if since is None else to_epoch_microseconds(parse_timestamp(since, Option("since"), timezone))
    end_us = _MAX_TIME_US if until is None else to_epoch_microseconds(parse_timestamp(until, Option("until"), timezone))
    if start_us >= end_us:
        raise InvalidParameterError(
            Message("{end} must be later than {start}.", end=Option("until"), start=Option("since")),
            hint=Message("A date means midnight at its start, so end the range on the following day."),
            parameter="until",
            value=until,
        )
    return start_us, end_us


def _find_user_keys(directory: WorkspaceDirectory, raw_id: str) -> pa.Array:
    """Return all identity keys of the user with `raw_id`, or only its own key if several users share it."""
    store = ImportStore(directory.imports_directory, directory.catalog.list_imports())
    with sql.connect_duckdb() as connection:
        ids = Population.from_imports(connection, directory, store, include_attributes=False).identity.ids
    row_index = find_key_row_index(ids, raw_id, directory.config.default_calling_code)
    if row_index < 0:
        raise NotFoundError(Message("No user has this id."), parameter="user", value=raw_id)
    user_id = ids["person"][row_index]
    user_ids = ids.filter(pc.equal(ids["person"], user_id)) if user_id.is_valid else ids.slice(row_index, 1)
    return combine_chunks(user_ids["key"])


def _match_events(events: pa.Table, keys: pa.Array | None, start_us: int, end_us: int) -> NDArray[np.bool_]:
    """Return the rows that `EventQueue.delete_events` matches: an event's key is its user, or else its device."""
    times_us = np.asarray(events["time"].cast(pa.int64()))
    is_match: NDArray[np.bool_] = (start_us <= times_us) & (times_us < end_us)
    if keys is not None:
        event_keys = pc.coalesce(
            *(build_identity_keys(role, combine_chunks(events[role])) for role in ("user", "device"))
        )
        is_match &= np.asarray(pc.is_in(event_keys, keys))
    return is_match
