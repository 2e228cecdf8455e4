"""The catalog: a SQLite file that lists a workspace's imports, identity overrides, experiments and tombstones.

Committing a row here is the atomic step that makes an import, an override, an experiment or an erasure take effect.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import msgspec
from msgspec.structs import replace

from limner.common.i18n.serialization import decode_document, encode_document
from limner.data.events.audit import ImportAudit
from limner.data.events.export_summary import ExportSummary
from limner.data.events.record import ImportKind
from limner.storage.database import translate_sqlite_errors
from limner.storage.experiments import Experiment

CATALOG_FILE_NAME = "limner.sqlite"

_SECRET_BYTES = 32
_BUSY_TIMEOUT_MS = 60_000
_PRAGMAS = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"

# Table and column names are part of the workspace format. The table `rulings` holds the identity overrides.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS imports (number INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS rulings (number INTEGER PRIMARY KEY AUTOINCREMENT, merge, first NOT NULL, second);
    CREATE TABLE IF NOT EXISTS erasures (number INTEGER PRIMARY KEY AUTOINCREMENT, finished NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS tombstones (hash TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS secret (key BLOB NOT NULL);
    INSERT INTO secret SELECT ? WHERE NOT EXISTS (SELECT * FROM secret);
"""


class ImportHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The catalog entry of one import without its audit, which is slow to decode.

    Each `name=` is the field's name in the catalog and in JSON output.

    Attributes:
        kind: What the rows describe, such as "events" or "users".
        directory_name: The subdirectory of `imports/` with the Parquet parts and, if rows were rejected, `rejects.csv`.
        source_path: The absolute path of the source, or None if it was not a local path.
        file_digests: The content digest of each source file.
        options_digest: A digest of the options that affect how the rows were parsed.
        imported_at: When the import was stored or last extended.
        roles: The column roles that have at least one value.
        actions: The distinct actions of the events.
        export_end_times_us: For each export in the source, by index, its latest event time, or 0 if it has no times.
        export_summaries: For each export of an event file, by index, what deduplication needs to know about it.
        import_id: The id that the catalog assigned, or 0 before the record is stored.
        last_sequence: For an import compacted from the event queue, the last record that it contains; otherwise 0.
    """

    kind: ImportKind = msgspec.field(name="kind")
    directory_name: str = msgspec.field(name="folder")
    source_path: str | None = msgspec.field(name="origin")
    file_digests: list[str] = msgspec.field(name="digests")
    options_digest: str = msgspec.field(name="reading")
    imported_at: datetime = msgspec.field(name="at")
    roles: list[str] = msgspec.field(name="roles")
    actions: list[str] = msgspec.field(name="actions")
    export_end_times_us: dict[int, int] = msgspec.field(name="reaches")
    export_summaries: dict[int, ExportSummary] = msgspec.field(name="exports", default_factory=dict)
    import_id: int = msgspec.field(name="number", default=0)
    last_sequence: int = msgspec.field(name="through", default=0)


class SettingChange(msgspec.Struct, frozen=True):
    """The value that an import saved for one setting, and the value before it. None means that it is unset."""

    previous_value: Any
    value: Any


class SavedSettings(msgspec.Struct, frozen=True):
    """What an import specified or changed in `limner.toml`.

    Attributes:
        header: The header of the layout that the import saved.
        changes: The changes by key, such as "exclude_items", "year" or "actions.1".
    """

    header: list[str]
    changes: dict[str, SettingChange]


class ImportRecord(ImportHeader, frozen=True, kw_only=True):
    """The complete catalog entry of one import.

    Attributes:
        audit: How each column was interpreted, and the outcome of the rows.
        saved_settings: The settings that undoing the import reverts.
    """

    audit: ImportAudit = msgspec.field(name="audit")
    saved_settings: SavedSettings | None = msgspec.field(name="settings", default=None)


class ErasureCounts(NamedTuple):
    """The number of erasures that have started, and the number of those that have finished."""

    started: int
    finished: int


class Catalog:
    """Reads and writes the catalog of one workspace. Each method opens its own connection."""

    def __init__(self, workspace_path: Path) -> None:
        self.path = workspace_path / CATALOG_FILE_NAME

    def create_schema(self) -> None:
        """Create the tables and the workspace secret if they are missing."""
        with self._open_connection() as connection, connection:
            connection.execute(_SCHEMA, (secrets.token_bytes(_SECRET_BYTES),))

    def list_imports(self, import_ids: Iterable[int] | None = None) -> list[ImportRecord]:
        """Return all imports, or those with `import_ids`, oldest first."""
        condition = "true" if import_ids is None else f"number IN ({', '.join(map(str, import_ids))})"
        rows = self._fetch_all(f"SELECT number, record FROM imports WHERE {condition} ORDER BY number")
        return [replace(decode_document(document, ImportRecord), import_id=import_id) for import_id, document in rows]

    def list_import_headers(self) -> list[ImportHeader]:
        """Return the headers of all imports, oldest first."""
        rows = self._fetch_all("SELECT number, CAST(record AS BLOB) FROM imports ORDER BY number")
        return [
            replace(msgspec.json.decode(document, type=ImportHeader), import_id=import_id)
            for import_id, document in rows
        ]

    def get_next_import_id(self) -> int:
        """Return the id that the next import will get. Ids are never reused."""
        [(last_id,)] = self._fetch_all("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'imports'")
        return int(last_id) + 1

    def replace_imports(self, add: ImportRecord | None = None, remove: Iterable[ImportHeader] = ()) -> None:
        """Delete the imports in `remove` and insert `add` under a new id, in one transaction."""
        with self._open_connection() as connection, connection:
            connection.executemany("DELETE FROM imports WHERE number = ?", [(record.import_id,) for record in remove])
            if add:
                connection.execute("INSERT INTO imports (record) VALUES (?)", (_encode_record(add),))

    def update_import(self, record: ImportRecord) -> None:
        """Overwrite the stored import that has the id of `record`."""
        with self._open_connection() as connection:
            parameters = (_encode_record(record), record.import_id)
            connection.execute("UPDATE imports SET record = ? WHERE number = ?", parameters)

    def list_identity_overrides(self) -> list[tuple[bool, str, str | None]]:
        """Return `(is_merge, first_key, second_key)` for each manual merge or split, oldest first."""
        rows = self._fetch_all("SELECT merge, first, second FROM rulings ORDER BY number")
        return [(bool(is_merge), first_key, second_key) for is_merge, first_key, second_key in rows]

    def add_identity_override(self, is_merge: bool, first_key: str, second_key: str | None) -> None:
        """Store a manual merge or split, replacing any earlier override of the same two identity keys."""
        is_same_pair = "(first = ?1 AND second IS ?2) OR (first IS ?2 AND second = ?1)"
        with self._open_connection() as connection, connection:
            connection.execute(f"DELETE FROM rulings WHERE {is_same_pair}", (first_key, second_key))
            connection.execute(
                "INSERT INTO rulings (merge, first, second) VALUES (?, ?, ?)", (is_merge, first_key, second_key)
            )

    def load_experiments(self) -> dict[str, Experiment]:
        """Return all experiments and campaigns by name."""
        with self._open_connection() as connection:
            return _read_experiments(connection)

    def update_experiments(self, modify: Callable[[dict[str, Experiment]], object]) -> None:
        """Call `modify` to edit the experiments in place, and store the result, in one write transaction."""
        with self._open_connection() as connection:
            connection.transaction_mode = "IMMEDIATE"
            with connection:
                experiments = _read_experiments(connection)
                modify(experiments)
                connection.execute(
                    "CREATE TABLE IF NOT EXISTS experiments (record TEXT NOT NULL); DELETE FROM experiments"
                )
                rows = [(_encode_record(experiment),) for experiment in experiments.values()]
                connection.executemany("INSERT INTO experiments VALUES (?)", rows)

    def get_secret(self) -> bytes:
        """Return the key of the hashes in tombstones and masked ids."""
        (secret,) = self._fetch_all("SELECT key FROM secret")[0]
        return bytes(secret)

    def list_tombstones(self) -> list[str]:
        """Return the fingerprints (keyed hashes) of all erased ids."""
        return [fingerprint for (fingerprint,) in self._fetch_all("SELECT hash FROM tombstones")]

    def count_erasures(self) -> ErasureCounts:
        """Return how many erasures have started and finished."""
        query = "SELECT count(*), coalesce(sum(finished), 0) FROM erasures"
        [(started_count, finished_count)] = self._fetch_all(query)
        return ErasureCounts(started_count, finished_count)

    def begin_erasure(self, fingerprints: Iterable[str], identity_keys: Iterable[str]) -> None:
        """Record a pending erasure: store its tombstones, and delete the overrides that mention `identity_keys`."""
        with self._open_connection() as connection, connection:
            connection.executemany(
                "INSERT OR IGNORE INTO tombstones VALUES (?)", [(fingerprint,) for fingerprint in fingerprints]
            )
            connection.executemany(
                "DELETE FROM rulings WHERE first = ?1 OR second = ?1", [(key,) for key in identity_keys]
            )
            connection.execute("INSERT INTO erasures DEFAULT VALUES")

    def mark_erasures_finished(self, erasure_count: int) -> None:
        """Mark the first `erasure_count` erasures as finished."""
        with self._open_connection() as connection:
            connection.execute("UPDATE erasures SET finished = 1 WHERE number <= ?", (erasure_count,))

    def _fetch_all(self, query: str) -> list[Any]:
        with self._open_connection() as connection:
            return connection.execute(query).fetchall()

    @contextmanager
    def _open_connection(self) -> Iterator[apsw.Connection]:
        """Open a connection with a rollback journal. Unlike with a WAL, reads then work on a full or read-only disk."""
        with translate_sqlite_errors(self.path), closing(apsw.Connection(str(self.path))) as connection:
            connection.set_busy_timeout(_BUSY_TIMEOUT_MS)
            connection.execute(_PRAGMAS).fetchall()
            yield connection


def _encode_record(record: ImportRecord | Experiment) -> str:
    return encode_document(record).decode()


def _read_experiments(connection: apsw.Connection) -> dict[str, Experiment]:
    if not connection.table_exists(dbname=None, table_name="experiments"):  # The first experiment creates the table.
        return {}
    rows = connection.execute("SELECT record FROM experiments").fetchall()
    experiments = [decode_document(str(document), Experiment) for (document,) in rows]
    return {experiment.name: experiment for experiment in experiments}
