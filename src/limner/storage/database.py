"""Base class and helpers for SQLite files that several processes read and write concurrently."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import apsw
import msgspec

from limner.common.i18n import Message
from limner.common.permissions import create_private_file

BUSY_TIMEOUT_MS = 30_000

_PRAGMAS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- On macOS, fsync does not flush the drive's cache.
    PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 10000;  -- In pages.
    PRAGMA cache_size = -8000;  -- In KiB. The dirty pages of most commits fit, so each is written once.
    PRAGMA temp_store = MEMORY;  -- Otherwise each batch writes a statement journal to disk.
    PRAGMA journal_mode = WAL;
"""


class WalDatabase:
    """A SQLite file in write-ahead log (WAL) mode, with one connection per thread.

    The file is created by `create_schema` or by the first write. Until then, queries return no rows.

    Args:
        path: The database file.
        schema: Idempotent SQL statements that run when a connection opens.
    """

    def __init__(self, path: Path, schema: str) -> None:
        self.path = path
        self._schema = schema
        self._thread_state = threading.local()

    @property
    def exists(self) -> bool:
        """Whether the file has been created."""
        return hasattr(self._thread_state, "connection") or self.path.exists()

    def create_schema(self) -> None:
        """Create the file and its tables if they are missing."""
        self._get_connection()

    def _truncate_wal(self) -> None:
        """Checkpoint and empty the WAL file, so that it holds no copy of deleted rows."""
        [(was_blocked, *_page_counts)] = self._fetch_all("PRAGMA wal_checkpoint(TRUNCATE)")
        if was_blocked:
            raise OSError(
                Message("{path}: an open reader prevented truncating the write-ahead log. Try again.", path=self.path)
            )

    def _fetch_all(self, query: str, *parameters: Any) -> list[Any]:
        try:  # This runs on every request, so it avoids the overhead of `translate_sqlite_errors`.
            return self._get_connection().execute(query, parameters).fetchall() if self.exists else []
        except apsw.Error as error:
            raise OSError(f"{self.path}: {error}") from error

    @contextmanager
    def _begin_transaction(self) -> Iterator[apsw.Connection]:
        with translate_sqlite_errors(self.path), self._get_connection() as connection:
            yield connection

    def _get_connection(self) -> apsw.Connection:
        if not hasattr(self._thread_state, "connection"):
            create_private_file(self.path)  # SQLite gives its journal files the same permissions.
            new_connection = apsw.Connection(str(self.path))
            new_connection.set_busy_timeout(BUSY_TIMEOUT_MS)
            new_connection.transaction_mode = "IMMEDIATE"
            new_connection.execute(_PRAGMAS + self._schema).fetchall()
            self._thread_state.connection = new_connection
        connection: apsw.Connection = self._thread_state.connection
        return connection


@contextmanager
def translate_sqlite_errors(path: Path) -> Iterator[None]:
    """Re-raise a SQLite error as an `OSError` that names `path`, since it means a full, locked or damaged file."""
    try:
        yield
    except apsw.Error as error:
        raise OSError(f"{path}: {error}") from error


def encode_json(value: object) -> str:
    """Return `value` as JSON text, for use as a SQL parameter."""
    return msgspec.json.encode(value).decode()
