"""The event queue: a SQLite database of the records received since a build, the impression log and the API keys.

Every worker reads it on each request, so all workers see the same state. Batches are passed to SQLite as one JSON
array and written by one statement, because each SQLite call releases the GIL to another thread.

The stored tables are:

- `records`: events, attribute updates and identity links, numbered by `seq`. See `QueueRecord`.
- `lists`: one row per served page. See `ServedPage`.
- `feedback`: the first positive event attributed to each item of a served page.
- `arms`: impression and click counts of each item in exploration slots.
- `exposures`: per experiment, user key and arm, the first exposure time and the impression and click counts.
- `trials`: the experiment and arm of each page that was served in an experiment.
- `closed`: the experiments that no longer collect exposures.
- `keys`: the hashes of the API keys.
- `attribute_names`: the distinct attribute names of user and item updates. The first of them creates the table.

All times are microseconds since the Unix epoch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import StrEnum
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any

import apsw
import msgspec

from limner.common.time_units import MICROSECONDS_PER_DAY, MICROSECONDS_PER_MINUTE
from limner.storage.database import WalDatabase, encode_json

EVENT_QUEUE_FILE_NAME = "inbox.sqlite"
REQUEST_IDS_PER_MICROSECOND = 1024
"""A request id is the request's time multiplied by this, plus a smaller offset that tells workers apart."""
EVENT_ID_RETENTION_DAYS = 7
IMPRESSION_RETENTION_DAYS = 30
MAX_LOGGED_REQUESTS = 20_000_000
ATTRIBUTION_WINDOW_US = 30 * MICROSECONDS_PER_MINUTE
"""An event without a request id is attributed to a page that was served at most this long before it."""

_MAX_ATTRIBUTION_PAGES = 20

# An existing database keeps its tables and triggers unchanged, so a schema change needs a new table or trigger.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS records (seq INTEGER PRIMARY KEY AUTOINCREMENT, kind, key, id, received, time, body);
    CREATE INDEX IF NOT EXISTS records_by_key ON records (key, kind);
    CREATE UNIQUE INDEX IF NOT EXISTS records_by_id ON records (id) WHERE id IS NOT NULL;
    CREATE TABLE IF NOT EXISTS lists (id INTEGER PRIMARY KEY, key, scene, start, items, propensities, explored);
    CREATE INDEX IF NOT EXISTS lists_by_key ON lists (key);
    CREATE TABLE IF NOT EXISTS feedback (list, item, action, PRIMARY KEY (list, item)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS arms (item PRIMARY KEY, shown NOT NULL, clicks NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS keys (hash PRIMARY KEY, scope) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS exposures (
        experiment, key, arm, time, shown, clicks, PRIMARY KEY (experiment, key, arm)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS trials (list INTEGER PRIMARY KEY, experiment, arm);
    CREATE TABLE IF NOT EXISTS closed (experiment PRIMARY KEY) WITHOUT ROWID;
    CREATE TRIGGER IF NOT EXISTS rewarded AFTER INSERT ON feedback BEGIN
        UPDATE arms SET clicks = clicks + 1 WHERE item = new.item
            AND EXISTS (SELECT * FROM lists WHERE id = new.list AND instr(explored, json_quote(new.item)));
    END;
    CREATE TRIGGER IF NOT EXISTS answered AFTER INSERT ON feedback BEGIN
        UPDATE exposures SET clicks = clicks + 1
            WHERE (experiment, key, arm) = (
                SELECT experiment, key, arm FROM trials JOIN lists ON id = list WHERE list = new.list
            ) AND experiment NOT IN closed
            AND time <= new.list / {REQUEST_IDS_PER_MICROSECOND};  -- excludes an earlier experiment of the same name
    END;
"""

# With a bare `LIMIT ?4`, SQLite would recompile the statement on each call.
_SELECT_USER_RECORDS = """
    SELECT kind, body FROM records WHERE key = ?1 AND kind = 'links' AND seq > ?2
    UNION ALL SELECT kind, body FROM records WHERE key = ?1 AND kind = 'logins' AND seq > ?2
    UNION ALL SELECT kind, body FROM records WHERE key = ?1 AND kind = 'users' AND seq > ?2
    UNION ALL SELECT * FROM (
        SELECT kind, body FROM records WHERE key = ?1 AND kind = 'events' AND (seq > ?2 OR time >= ?3)
        ORDER BY seq DESC LIMIT ?4 + 0
    )
"""

# `value ->> N` is field N of a `QueueRecord`. A duplicate leaves a gap in `seq`, so each batch has a known range.
_INSERT_RECORDS = """
    INSERT OR IGNORE INTO records (seq, kind, key, id, received, time, body)
    SELECT ?1 + key + 1, value ->> 0, value ->> 1, value ->> 2, ?2, value ->> 3, value -> 4 FROM jsonb_each(?3)
"""
_COUNT_RECORDS_IN_RANGES = """
    SELECT json_group_array((SELECT count(*) FROM records WHERE seq > value ->> 0 AND seq <= value ->> 1))
    FROM json_each(?)
"""

# In the next three statements, `value ->> N` is field N of a `ServedPage`.
_INSERT_PAGES = """
    INSERT OR IGNORE INTO lists (id, key, scene, start, items, propensities, explored)
    SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5, value ->> 6 FROM jsonb_each(?)
"""
_INSERT_PAGE_ARMS = "INSERT OR IGNORE INTO trials SELECT value ->> 0, value ->> 7, value ->> 8 FROM jsonb_each(?)"
_UPSERT_EXPOSURES = f"""
    INSERT INTO exposures
    SELECT value ->> 7, value ->> 1, value ->> 8, (value ->> 0) / {REQUEST_IDS_PER_MICROSECOND},
        json_array_length(value, '$[4]'), 0
    FROM jsonb_each(?) WHERE value ->> 7 NOT IN closed
    ON CONFLICT DO UPDATE SET shown = shown + excluded.shown, time = min(time, excluded.time)
"""
_UPSERT_EXPLORATION_COUNTS = """
    INSERT INTO arms SELECT value, count(*), 0 FROM json_each(?) GROUP BY value
    ON CONFLICT DO UPDATE SET shown = shown + excluded.shown
"""

# Attributes each new positive event to the page that it names, or else to the user's latest page with its item.
_INSERT_FEEDBACK = f"""
    INSERT OR IGNORE INTO feedback SELECT list, item, action FROM (
        SELECT r.body ->> 'item' AS item, r.body ->> 'action' AS action, CASE
            WHEN r.body ->> 'list' IS NOT NULL THEN (
                SELECT id FROM lists WHERE id = r.body ->> 'list' AND instr(items, r.body -> 'item')
            ) ELSE (
                SELECT id FROM (
                    SELECT id, items FROM lists WHERE key = r.key
                    AND id BETWEEN (r.time - {ATTRIBUTION_WINDOW_US}) * {REQUEST_IDS_PER_MICROSECOND}
                        AND r.time * {REQUEST_IDS_PER_MICROSECOND}
                    ORDER BY id DESC LIMIT {_MAX_ATTRIBUTION_PAGES}
                ) WHERE instr(items, r.body -> 'item') ORDER BY id DESC LIMIT 1
            ) END AS list
        FROM records r NOT INDEXED WHERE seq > ? AND kind = 'events' AND r.body ->> 'sign' > 0
    ) WHERE list IS NOT NULL
"""


class RecordKind(StrEnum):
    """The type of a queued record. The values are stored in the `kind` column."""

    EVENTS = "events"
    USERS = "users"
    ITEMS = "items"
    LINKS = "links"
    LOGINS = "logins"
    """A link that is used for serving only, because the next build derives it from other records."""


class QueueRecord(msgspec.Struct, array_like=True):
    """One event, attribute update or identity link. It reaches SQLite as a JSON array in field order.

    Attributes:
        kind: The type of the record.
        key: The identity key of the user, such as `user:7`. It is empty for an item update.
        deduplication_id: If set, the record is dropped when one with the same value is already stored.
        time_us: The time of an event, or 0 for other kinds.
        body: The content, which is stored as JSON.
    """

    kind: RecordKind
    key: str
    deduplication_id: str | None
    time_us: int
    body: Mapping[str, Any]


class ServedPage(msgspec.Struct, array_like=True):
    """The impressions of one request. It reaches SQLite as a JSON array in field order.

    Attributes:
        request_id: See `REQUEST_IDS_PER_MICROSECOND`.
        key: The identity key of the user, or None for an anonymous, opted-out or erased user.
        scene: The name of the scene that was served.
        position_offset: The number of items on earlier pages.
        items: The item ids, in display order.
        propensities: For each item, the probability that it was chosen for its slot.
        explored_items: The ids of the items in exploration slots.
        experiment: The experiment that the user is in, if any.
        arm: The user's arm in `experiment`.
    """

    request_id: int
    key: str | None
    scene: str
    position_offset: int
    items: list[str]
    propensities: list[float]
    explored_items: list[str]
    experiment: str | None = None
    arm: str | None = None


class EventQueue(WalDatabase):
    """The event queue of one workspace. Any number of threads and processes may use it."""

    def __init__(self, workspace_path: Path) -> None:
        super().__init__(workspace_path / EVENT_QUEUE_FILE_NAME, _SCHEMA)
        self._attribute_names: dict[RecordKind, set[str]] = {}  # A cache of the stored names, which only grow.

    def append_batches(
        self, batches: Sequence[Sequence[QueueRecord]], served_pages: Sequence[ServedPage], now_us: int
    ) -> list[int]:
        """Store `batches` and `served_pages` in one durable transaction.

        Returns:
            For each batch, the number of its records that were not duplicates.
        """
        stored_counts = list(map(len, batches))
        with self._begin_transaction() as connection:
            if served_pages:
                _insert_served_pages(connection, served_pages)
            records = [record for batch in batches for record in batch]
            if not records:
                return stored_counts
            previous_sequence = self.get_last_sequence()
            connection.execute(_INSERT_RECORDS, (previous_sequence, now_us, encode_json(records)))
            if connection.changes() < len(records):
                sequence_ranges = list(pairwise(accumulate(stored_counts, initial=previous_sequence)))
                [(counts_json,)] = self._fetch_all(_COUNT_RECORDS_IN_RANGES, encode_json(sequence_ranges))
                stored_counts = msgspec.json.decode(counts_json, type=list[int])
            connection.execute(_INSERT_FEEDBACK, (previous_sequence,))
        return stored_counts

    def get_last_sequence(self) -> int:
        """Return the highest sequence number that was ever assigned, or 0 if there is none."""
        if not self.exists:
            return 0
        [(last_sequence,)] = self._fetch_all("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
        return int(last_sequence)

    def has_events(self) -> bool:
        """Return whether any event is queued."""
        return bool(self._fetch_all("SELECT 1 FROM records WHERE kind = 'events' LIMIT 1"))

    def read_user_records(self, key: str, after_sequence: int, as_of_us: int, max_events: int) -> list[tuple[str, str]]:
        """Return the kind and JSON body of the records of `key` that a snapshot does not contain.

        Links and attribute updates come first, oldest first within a kind. Events follow, newest first.

        Args:
            key: The identity key of the user.
            after_sequence: The last sequence number that was compacted for the snapshot.
            as_of_us: The as-of time of the snapshot, which omits compacted events from that time on.
            max_events: The maximum number of events. It does not limit other kinds.
        """
        return self._fetch_all(_SELECT_USER_RECORDS, key, after_sequence, as_of_us, max_events)

    def read_user_updates(self, keys: Sequence[str], after_sequence: int) -> list[str]:
        """Return the JSON bodies of the attribute updates of all `keys` after `after_sequence`, oldest first."""
        query = "SELECT seq, body FROM records WHERE key = ? AND kind = 'users' AND seq > ?"
        return [body for _, body in sorted(row for key in keys for row in self._fetch_all(query, key, after_sequence))]

    def read_item_updates(self, after_sequence: int) -> list[tuple[int, str]]:
        """Return the sequence number and JSON body of each item update after `after_sequence`."""
        query = "SELECT seq, body FROM records WHERE key = '' AND kind = 'items' AND seq > ?"
        return self._fetch_all(query, after_sequence)

    def read_records(
        self, kind: str, after_sequence: int, last_sequence: int, limit: int = -1
    ) -> list[tuple[int, str]]:
        """Return the sequence number and JSON body of the records of `kind` in (`after_sequence`, `last_sequence`].

        At most `limit` records are returned, or all of them if it is negative.
        """
        query = "SELECT seq, body FROM records NOT INDEXED WHERE seq > ? AND seq <= ? AND kind = ? LIMIT ?"
        return self._fetch_all(query, after_sequence, last_sequence, kind, limit)

    def read_receipt_times_us(self, kind: str, after_sequence: int) -> dict[int, int]:
        """Return the time at which each record of `kind` after `after_sequence` was stored, by sequence number."""
        query = "SELECT seq, received FROM records NOT INDEXED WHERE seq > ? AND kind = ?"
        return dict(self._fetch_all(query, after_sequence, kind))

    def read_exploration_counts(self) -> list[tuple[str, int, int]]:
        """Return the id, impression count and click count of each item that was served in an exploration slot."""
        rows = self._fetch_all("SELECT json_group_array(json_array(item, shown, clicks)) FROM arms")
        if not rows:
            return []
        [(counts_json,)] = rows
        return msgspec.json.decode(counts_json, type=list[tuple[str, int, int]])

    def read_impressions(self) -> list[tuple[Any, ...]]:
        """Return (request id, key, scene, item, position, propensity, explored, action) per impression, by time."""
        return self._fetch_all("""
            SELECT l.id, l.key, scene, e.value, start + e.key + 1, propensities ->> e.key,
                instr(explored, json_quote(e.value)) > 0, action
            FROM lists l, json_each(items) e LEFT JOIN feedback ON list = l.id AND item = e.value ORDER BY l.id, e.key
        """)

    def find_first_arm(self, experiment: str, keys: Sequence[str]) -> str | None:
        """Return the arm of the earliest exposure to `experiment` under any of `keys`, or None if there is none."""
        query = "SELECT time, arm FROM exposures WHERE experiment = ? AND key = ?"
        exposures = [row for key in keys for row in self._fetch_all(query, experiment, key)]
        if not exposures:
            return None
        _time_us, first_arm = min(exposures)
        return str(first_arm)

    def read_exposures(self, experiment: str) -> list[tuple[str, str, int, int, int]]:
        """Return (key, arm, first exposure time, impression count, click count) per key and arm of `experiment`."""
        return self._fetch_all("SELECT key, arm, time, shown, clicks FROM exposures WHERE experiment = ?", experiment)

    def open_experiment(self, name: str) -> None:
        """Collect exposures under `name`, even if an earlier experiment of that name was closed."""
        with self._begin_transaction() as connection:
            connection.execute("DELETE FROM closed WHERE experiment = ?", (name,))

    def close_experiment(self, name: str, drop: bool = False) -> None:
        """Stop counting the impressions and clicks of an experiment, including those that a worker has buffered.

        Args:
            name: The name of the experiment.
            drop: Whether to delete its exposures too.
        """
        with self._begin_transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO closed VALUES (?)", (name,))
            if drop:
                connection.execute("DELETE FROM exposures WHERE experiment = ?", (name,))

    def prune_records(self, last_sequence: int, as_of_us: int, now_us: int) -> None:
        """Delete the records that a snapshot contains, and the impressions that are past their retention limits.

        Deduplication ids are kept for `EVENT_ID_RETENTION_DAYS`, so that a retried event still counts once.

        Args:
            last_sequence: The last sequence number that was compacted for the snapshot.
            as_of_us: The as-of time of the snapshot.
            now_us: The time from which the retention periods are counted back.
        """
        is_in_snapshot = "seq <= ?1 AND time < ?2"
        event_id_cutoff_us = now_us - EVENT_ID_RETENTION_DAYS * MICROSECONDS_PER_DAY
        impression_cutoff_us = now_us - IMPRESSION_RETENTION_DAYS * MICROSECONDS_PER_DAY
        with self._begin_transaction() as connection:
            connection.execute(
                f"DELETE FROM records WHERE {is_in_snapshot} AND (id IS NULL OR received < ?3)",
                (last_sequence, as_of_us, event_id_cutoff_us),
            )
            connection.execute(
                f"UPDATE records SET kind = NULL, key = NULL, body = NULL WHERE {is_in_snapshot} AND kind NOT NULL",
                (last_sequence, as_of_us),
            )
            last_expired_id = impression_cutoff_us * REQUEST_IDS_PER_MICROSECOND
            excess_rows = self._fetch_all("SELECT id FROM lists ORDER BY id DESC LIMIT 1 OFFSET ?", MAX_LOGGED_REQUESTS)
            if excess_rows:
                [(newest_excess_id,)] = excess_rows
                last_expired_id = max(last_expired_id, newest_excess_id)
            for table, column in (("lists", "id"), ("feedback", "list"), ("trials", "list")):
                connection.execute(f"DELETE FROM {table} WHERE {column} <= ?", (last_expired_id,))

    def delete_events(self, keys: Sequence[str] | None, start_us: int, end_us: int, last_sequence: int) -> None:
        """Delete the events up to `last_sequence` in [`start_us`, `end_us`) that have one of `keys`, or any key."""
        statement = """
            DELETE FROM records WHERE kind = 'events' AND time >= ?2 AND time < ?3 AND seq <= ?4
            AND (?1 IS NULL OR key IN (SELECT value FROM json_each(?1)))
        """
        with self._begin_transaction() as connection:
            connection.execute(
                statement, (None if keys is None else encode_json(keys), start_us, end_us, last_sequence)
            )

    def register_attribute_names(self, kind: RecordKind, names: Set[str], max_count: int) -> bool:
        """Add to the attribute names of users or items. Return False, and add none, if that exceeds `max_count`."""
        known_names = self._attribute_names.setdefault(kind, set())
        if names <= known_names:
            return True
        with self._begin_transaction() as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS attribute_names (kind, name, PRIMARY KEY (kind, name))")
            stored_rows = self._fetch_all("SELECT name FROM attribute_names WHERE kind = ?", kind.value)
            all_names = {name for (name,) in stored_rows} | names
            if len(all_names) > max_count:
                return False
            rows = [(kind.value, name) for name in names]
            connection.executemany("INSERT OR IGNORE INTO attribute_names VALUES (?, ?)", rows)
        known_names |= all_names
        return True

    def erase_users(self, match_erased_keys: Callable[[list[str]], Iterable[bool]]) -> None:
        """Delete every row that has or links to an erased key, from the database file and its write-ahead log.

        Args:
            match_erased_keys: Returns, for each identity key in a list, whether it is erased.
        """
        if not self.exists:
            return
        linked_key = "iif(kind IN ('links', 'logins'), body ->> 'other', NULL)"
        key_rows = self._fetch_all(
            f"SELECT key FROM records UNION SELECT {linked_key} FROM records "
            "UNION SELECT key FROM lists UNION SELECT key FROM exposures"
        )
        keys = [key for (key,) in key_rows if key]
        erased_keys_json = encode_json(list(compress(keys, match_erased_keys(keys))))
        is_erased = "IN (SELECT value FROM json_each(?1))"
        statements = (
            f"DELETE FROM records WHERE key {is_erased} OR {linked_key} {is_erased}",
            f"DELETE FROM feedback WHERE list IN (SELECT id FROM lists WHERE key {is_erased})",
            f"DELETE FROM trials WHERE list IN (SELECT id FROM lists WHERE key {is_erased})",
            f"DELETE FROM lists WHERE key {is_erased}",
            f"DELETE FROM exposures WHERE key {is_erased}",
        )
        with self._begin_transaction() as connection:
            for statement in statements:
                connection.execute(statement, (erased_keys_json,))
        self._truncate_wal()

    def read_api_keys(self) -> dict[str, str]:
        """Return the scope of each stored API key, keyed by the key's hash."""
        return dict(self._fetch_all("SELECT hash, scope FROM keys"))

    def replace_api_keys(self, scopes_by_hash: Mapping[str, str]) -> None:
        """Replace all stored API keys."""
        with self._begin_transaction() as connection:
            connection.execute("DELETE FROM keys")
            connection.executemany("INSERT INTO keys VALUES (?, ?)", list(scopes_by_hash.items()))


def _insert_served_pages(connection: apsw.Connection, served_pages: Sequence[ServedPage]) -> None:
    """Log the pages, and add their impressions to the exploration counts and the experiment exposures."""
    connection.execute(_INSERT_PAGES, (encode_json(served_pages),))
    explored_items = [item_id for page in served_pages for item_id in page.explored_items]
    connection.execute(_UPSERT_EXPLORATION_COUNTS, (encode_json(explored_items),))
    if experiment_pages := [page for page in served_pages if page.experiment]:
        pages_json = encode_json(experiment_pages)
        connection.execute(_INSERT_PAGE_ARMS, (pages_json,))
        connection.execute(_UPSERT_EXPOSURES, (pages_json,))
