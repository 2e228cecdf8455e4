"""Erases a user from a workspace in two steps.

`begin_user_erasure` stores tombstones, which all readers obey at once. `complete_pending_erasures` then rewrites the
stored data. It needs only the tombstones, so it can resume after a crash without knowing the erased ids.
"""

import logging
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from limner.common import sql
from limner.common.filesystem import replace_atomically
from limner.common.i18n import Command, Message, join_lines
from limner.common.progress import track_progress
from limner.common.terminal import quote_shell_argument
from limner.data.events.record import CONTEXT_PREFIX, DEVICE_ID_ROLES, IDENTITY_ROLES
from limner.data.identity.keys import build_candidate_keys, build_identity_keys, find_key_row_index
from limner.data.identity.masking import build_canonical_user_ids, compute_fingerprints
from limner.data.identity.tombstones import (
    Tombstones,
    build_context_markers,
    build_shared_device_markers,
    build_user_markers,
    build_visit_markers,
)
from limner.errors import InvalidParameterError, LimnerError
from limner.io.columns import combine_chunks, normalize_text
from limner.io.export import export
from limner.io.importer import redact_erased_rejects
from limner.pipeline.compaction import compact_event_queue, open_imports_with_queue
from limner.pipeline.event_log.population import Population
from limner.pipeline.rejected_rows import read_rejects_file
from limner.storage.config import write_pinned_definitions
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore, write_part

logger = logging.getLogger(__name__)

_GUESSED_ROLE_COUNT = 3  # An unknown id without a role prefix is erased as a user id, email address and phone number.
_PROGRESS_TITLE = Message("Erasing user data")


def begin_user_erasure(directory: WorkspaceDirectory, raw_id: str) -> list[str]:
    """Store tombstones for the user who has `raw_id`, and delete the report. It needs no lock.

    An unknown id gets tombstones too, because it may occur in rejected rows or in a future import.

    Returns:
        The role of each of the user's ids, such as "user" or "email". It is empty if the id is unknown.

    Raises:
        InvalidParameterError: If `raw_id` is a placeholder, is shared by several users, or occurs only in a column
            that is not an id.
    """
    calling_code = directory.config.default_calling_code
    secret = directory.catalog.get_secret()
    with open_imports_with_queue(directory) as store, sql.connect_duckdb() as connection:
        population = Population.from_imports(connection, directory, store, include_attributes=False)
        ids = population.identity.ids
        row_index = find_key_row_index(ids, raw_id, calling_code)
        if row_index < 0:
            _reject_context_value(store, raw_id)
            keys = _guess_identity_keys(raw_id, calling_code)
            device_markers = pa.array([], keys.type)
            id_roles = []
        else:
            user_id = ids["person"][row_index].as_py()
            if user_id is None:
                raise InvalidParameterError(
                    Message('"{id}" is shared by several users.', id=raw_id),
                    hint=Message("Specify an id that belongs to only one user."),
                    parameter="user",
                    value=raw_id,
                )
            keys = combine_chunks(ids["key"].filter(pc.equal(ids["person"], user_id)))
            device_markers = _build_device_markers(connection, store, population, user_id)
            id_roles = [key.partition(":")[0] for key in keys.to_pylist()]

    # A snapshot may show the user under the canonical id of any key, with or without masking of mobile numbers.
    user_markers = [
        build_user_markers(build_canonical_user_ids(keys, secret, are_mobile_numbers))
        for are_mobile_numbers in (False, True)
    ]
    fingerprints = compute_fingerprints(
        secret, pa.concat_arrays([keys, *user_markers, device_markers, build_context_markers(keys, ids)])
    )
    directory.catalog.begin_erasure(fingerprints.to_pylist(), keys.to_pylist())
    directory.report_path.unlink(missing_ok=True)
    return id_roles


def complete_pending_erasures(directory: WorkspaceDirectory) -> None:
    """Remove all tombstoned users from the stored data. The caller must hold the write lock.

    If an erasure is pending and the workspace has a snapshot, this runs a full build to replace that snapshot. Imports,
    builds, reports and backups call it first. It does nothing if no erasure is pending.
    """
    if not directory.exists:
        return
    started_count, finished_count = directory.catalog.count_erasures()
    if started_count == finished_count:
        return

    logger.info(_PROGRESS_TITLE)
    tombstones = directory.load_tombstones()
    directory.remove_orphaned_files()
    directory.report_path.unlink(missing_ok=True)
    directory.build_failures.clear_failure()  # The error may quote a row.
    compact_event_queue(directory)
    for database in (directory.event_queue, directory.surveys):
        database.erase_users(lambda keys: tombstones.match_markers(pa.array(keys, pa.string())))

    paths: list[Path] = []
    for record in directory.catalog.list_imports():
        paths += (directory.imports_directory / record.directory_name).iterdir()
    paths += directory.campaigns_directory.glob("*")
    for path in track_progress(paths, _PROGRESS_TITLE, len(paths)):
        erase_from_file(path, tombstones)

    if directory.snapshots.get_current():
        _replace_snapshot(directory, started_count)
    _delete_old_snapshots(directory)
    directory.catalog.mark_erasures_finished(started_count)


def erase_from_file(path: Path, tombstones: Tombstones) -> None:
    """Atomically remove the rows and mentions of erased users from a Parquet file or a CSV file of rejected rows."""
    if path.name.startswith("."):  # The temporary file of an interrupted rewrite.
        path.unlink()
    elif path.suffix == ".csv":
        _erase_from_rejects(path, tombstones)
    else:
        _erase_from_parquet(path, tombstones)


def _guess_identity_keys(raw_id: str, calling_code: int | None) -> pa.Array:
    """Return the identity keys that an unknown id could have in a future import."""
    explicit_key, *guessed_keys = build_candidate_keys(pa.array([raw_id]), calling_code)
    has_role_prefix = explicit_key[0].is_valid
    candidates = explicit_key if has_role_prefix else pa.concat_arrays(guessed_keys[:_GUESSED_ROLE_COUNT])
    keys = candidates.drop_null().unique()
    if not len(keys):
        message = Message('"{id}" is a placeholder, not a user id.', id=raw_id)
        raise InvalidParameterError(message, parameter="user", value=raw_id)
    return keys


def _reject_context_value(store: ImportStore, raw_id: str) -> None:
    """Raise if `raw_id` occurs in a context column, as a name or a recipient's number may.

    Such a value is not an id, so erasing it would keep the row and only appear to succeed.
    """
    for record in store.imports:
        for path in (store.directory / record.directory_name).glob("*.parquet"):
            table = pq.ParquetFile(path).read()
            context_columns = [name for name in table.column_names if name.startswith(CONTEXT_PREFIX)]
            if not _contains_text(table.select(context_columns), raw_id):
                continue
            for name in context_columns:
                row_index = pc.index(normalize_text(combine_chunks(table[name])), raw_id).as_py()
                if row_index < 0:
                    continue
                message = Message(
                    '"{id}" is not a user id, so nothing was erased. It occurs in the column "{column}" of {source}.',
                    id=raw_id,
                    column=name.removeprefix(CONTEXT_PREFIX),
                    source=record.audit.source,
                )
                hint = _suggest_row_owner(table, row_index)
                raise InvalidParameterError(message, hint=hint, parameter="user", value=raw_id)


def _contains_text(table: pa.Table, text: str) -> bool:
    """Return whether any normalized value equals `text`. All columns of one type are searched together."""
    chunks_by_type: defaultdict[pa.DataType, list[pa.Array]] = defaultdict(list)
    for column in table.columns:
        chunks_by_type[column.type] += column.chunks
    distinct_values = (pa.chunked_array(chunks, data_type).unique() for data_type, chunks in chunks_by_type.items())
    return any(pc.index(normalize_text(values), text).as_py() >= 0 for values in distinct_values)


def _suggest_row_owner(table: pa.Table, row_index: int) -> Message | None:
    for role in IDENTITY_ROLES:
        if role in table.column_names and (owner_id := table[role][row_index].as_py()):
            command = Command(
                "forget",
                cli=f"limner forget {quote_shell_argument(owner_id)}",
                python=f"Workspace.forget({owner_id!r})",
            )
            return Message(
                'That row belongs to "{id}". To erase that user, use {command}.', id=owner_id, command=command
            )
    return None


def _build_device_markers(
    connection: sql.Connection, store: ImportStore, population: Population, user_id: str
) -> pa.Array:
    """Return tombstone markers for the user's events on shared devices, which may have no other id."""
    markers = [pa.array([], pa.string())]
    device_roles = [role for role in DEVICE_ID_ROLES if role in store.roles]
    if device_roles:
        events_query = store.build_raw_events_query("time IS NOT NULL")
        attributed_query = population.attribution.build_attribution_query(connection, events_query)
        user_events = connection.sql(f"""
            SELECT {", ".join(device_roles)}, time FROM ({attributed_query}) WHERE person = {sql.quote_literal(user_id)}
        """).to_arrow_table()
        for role in device_roles:
            keys = build_identity_keys(role, combine_chunks(user_events[role]))
            markers.append(build_visit_markers(keys, combine_chunks(user_events["time"])))
            markers.append(build_shared_device_markers(keys))
    return pa.concat_arrays(markers).drop_null().unique()


def _replace_snapshot(directory: WorkspaceDirectory, erasure_count: int) -> None:
    """Build a snapshot without the erased users, or unpublish the current one if no events remain."""
    # Ingestion imports this module, and must not pay for loading the labels and models.
    from limner.pipeline.build import rebuild_snapshot
    from limner.pipeline.event_log.resolved_log import NothingToBuildError

    # The previous snapshot contains the erased users, so its labels are not copied as a baseline.
    try:
        rebuild_snapshot(directory, directory.config, compare_with_previous=False, erasure_count=erasure_count)
    except NothingToBuildError:
        directory.snapshots.delete_snapshots()
        write_pinned_definitions(directory.path, None)
    except LimnerError as error:  # An invalid label declaration must not block an erasure.
        fallback_notice = Message("Building without the declared labels to complete the erasure.")
        logger.warning(join_lines(error.description, fallback_notice))
        config = replace(directory.config, labels={})
        rebuild_snapshot(directory, config, compare_with_previous=False, erasure_count=erasure_count)


def _delete_old_snapshots(directory: WorkspaceDirectory) -> None:
    snapshots = directory.snapshots
    snapshots.prune_snapshots()
    expected_count = 1 if snapshots.get_current() else 0
    if len(list(snapshots.directory.glob("*/"))) > expected_count:  # Windows cannot delete an open file.
        logger.warning(
            Message(
                "Another process has an older snapshot open, which may contain the erased user. "
                "The next build deletes it."
            )
        )


def _erase_from_rejects(path: Path, tombstones: Tombstones) -> None:
    rejects = read_rejects_file(path)
    redacted_rejects = redact_erased_rejects(rejects, tombstones)
    if redacted_rejects != rejects:
        export(redacted_rejects, path)


def _erase_from_parquet(path: Path, tombstones: Tombstones) -> None:
    with pq.ParquetFile(path) as file:
        table = file.read()
    scrubbed_table, is_erased = tombstones.scrub_table(table)
    # Scrubbing only sets values to null. Table equality cannot detect that, since a NaN differs from itself.
    if is_erased.any() or _count_nulls(scrubbed_table) > _count_nulls(table):
        with replace_atomically(path) as temporary_path:
            write_part(scrubbed_table.filter(~is_erased), temporary_path)


def _count_nulls(table: pa.Table) -> int:
    return sum(column.null_count for column in table.columns)
