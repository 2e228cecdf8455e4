"""The layout of a workspace directory, and its write lock."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from limner.common.filesystem import clear_directory
from limner.common.i18n import Command, Message
from limner.common.permissions import (
    create_private_directory,
    create_private_file,
    get_forbidden_bits,
    remove_permission_bits,
)
from limner.common.terminal import quote_shell_argument
from limner.data.events.read_options import resolve_timezone
from limner.data.identity.tombstones import Tombstones
from limner.errors import ConflictError, InvalidParameterError
from limner.storage.build_failures import BuildFailureFile
from limner.storage.catalog import Catalog, ImportRecord
from limner.storage.config import (
    CONFIG_FILE_NAME,
    FORMAT_VERSION,
    WorkspaceConfig,
    read_config,
    write_config,
    write_pinned_definitions,
)
from limner.storage.event_queue import EventQueue
from limner.storage.snapshots import SnapshotStore
from limner.storage.surveys import SurveyStore

logger = logging.getLogger(__name__)

_LOCK_FILE_NAME = ".lock"
_LOCK_WARNING_DELAY_SECONDS = 1
_SQLITE_FILE_SUFFIXES = ("", "-journal", "-wal", "-shm")


class WorkspaceDirectory:
    """The paths and stores of one workspace. Creating an instance does not access the disk.

    Attributes:
        path: The root directory.
        imports_directory: Has one subdirectory of Parquet files per import.
        campaigns_directory: Has the member tables of experiments and campaigns.
        scratch_directory: Temporary files. It is emptied when the write lock is released.
        report_path: The default location of the HTML report.
        console_secret_path: The secret that signs console links. Backups leave it out.
        watched_paths: The files that a build, an import, a configuration change, an experiment or an erasure modifies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.imports_directory = path / "imports"
        self.campaigns_directory = path / "campaigns"
        self.scratch_directory = path / "scratch"
        self.report_path = path / "report.html"
        self.console_secret_path = path / "console.secret"
        self.build_failures = BuildFailureFile(path)
        self.catalog = Catalog(path)
        self.snapshots = SnapshotStore(path)
        self.event_queue = EventQueue(path)
        self.surveys = SurveyStore(path)
        self.watched_paths = [self.snapshots.pointer_path, path / CONFIG_FILE_NAME, self.catalog.path]

    @property
    def exists(self) -> bool:
        """Whether the directory is a workspace, which means that it has a `limner.toml`."""
        return (self.path / CONFIG_FILE_NAME).is_file()

    @property
    def config(self) -> WorkspaceConfig:
        """The configuration, read from disk on every access.

        Raises:
            LimnerError: If the directory is not a workspace, or `limner.toml` is invalid.
        """
        config = read_config(self.path)
        if config is None:
            command_line = f"limner run LOG -w {quote_shell_argument(str(self.path))}"
            command = Command("run", cli=command_line, python="Workspace.run(log)")
            raise InvalidParameterError(
                Message("{path} is not a workspace.", path=self.path),
                hint=Message("Create one with {command}.", command=command),
                parameter="path",
                value=self.path,
            )
        return config

    def require_workspace(self) -> None:
        """Raise a `LimnerError` unless the directory is a workspace with a valid configuration.

        It also makes the workspace private if it is not, as after a restore from a backup.
        """
        _ = self.config
        if self.catalog.path.exists() and self.catalog.path.stat().st_mode & get_forbidden_bits(self.path):
            self.restrict_permissions()

    def restrict_permissions(self) -> None:
        """Make the workspace's own files private. So is its directory, unless the user also works in it."""
        forbidden_bits = get_forbidden_bits(self.path)
        own_names = {path.name for path in (*self._list_reserved_paths(), self.build_failures.path)}
        own_names |= {CONFIG_FILE_NAME, _LOCK_FILE_NAME, self.console_secret_path.name}
        for database in (self.catalog, self.event_queue, self.surveys):
            own_names |= {database.path.name + suffix for suffix in _SQLITE_FILE_SUFFIXES}
        entry_names = {path.name for path in self.path.iterdir()}
        for name in entry_names & own_names:
            remove_permission_bits(self.path / name, forbidden_bits)
        if entry_names <= own_names and not self.path.samefile(os.curdir):
            remove_permission_bits(self.path.resolve(), forbidden_bits, is_recursive=False)

    def list_imports(self) -> list[ImportRecord]:
        """Return all imports, oldest first. Unlike `Catalog.list_imports`, it first checks that this is a workspace."""
        self.require_workspace()
        return self.catalog.list_imports()

    def have_imports_changed(self) -> bool:
        """Return whether there is a snapshot, and an import was added or removed after it was built."""
        manifest = self.snapshots.read_current_manifest()
        return manifest is not None and manifest.import_ids != [record.import_id for record in self.list_imports()]

    def has_unbuilt_changes(self) -> bool:
        """Return whether a build would include new imports or queued records. Without a snapshot, it needs events."""
        manifest = self.snapshots.read_current_manifest()
        if manifest is None:
            return self.event_queue.has_events() or any(record.kind == "events" for record in self.list_imports())
        return self.event_queue.get_last_sequence() > manifest.last_sequence or self.have_imports_changed()

    def get_modification_times(self) -> tuple[int, ...]:
        """Return the modification time, in nanoseconds, of each of `watched_paths` that exists."""
        return tuple(path.stat().st_mtime_ns for path in self.watched_paths if path.exists())

    def create_if_missing(self, timezone: str | None) -> WorkspaceConfig:
        """Create the workspace unless it exists, and return its configuration. The caller must hold the write lock.

        Args:
            timezone: The time zone of a new workspace, or None for that of this machine.
        """
        if not self.exists:
            create_private_file(self.catalog.path)
            self.catalog.create_schema()
            # The configuration file marks the workspace as existing, so it is written last.
            write_config(self.path, WorkspaceConfig(FORMAT_VERSION, resolve_timezone(timezone)))
            self._create_data_directories()
        return self.config

    def load_tombstones(self) -> Tombstones:
        """Return the tombstones of all erasures, including pending ones."""
        fingerprints = pa.array(self.catalog.list_tombstones(), pa.string())
        return Tombstones(self.catalog.get_secret(), fingerprints, self.config.default_calling_code)

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold the exclusive write lock within the block, waiting for it if necessary. Readers need no lock.

        Before the lock is released, files that this or an interrupted writer left behind are deleted, and all others
        are made private.

        Raises:
            NewerFormatError: If a newer version of Limner wrote the workspace.
            ConflictError: If the directory is not a workspace yet, and has an entry with a reserved name.
        """
        import duckdb
        from filelock import FileLock, Timeout

        read_config(self.path)  # Raises for a newer format before anything is modified.
        self._reject_reserved_names()
        create_private_directory(self.path)
        lock = FileLock(self.path / _LOCK_FILE_NAME)
        try:
            lock.acquire(timeout=_LOCK_WARNING_DELAY_SECONDS)
        except Timeout:
            logger.warning(Message("Waiting for another command that is writing to {path}.", path=self.path))
            lock.acquire()
        try:
            if self.exists:
                self._create_data_directories()
            yield
        except duckdb.IOException as error:
            raise OSError(str(error)) from error
        finally:
            try:
                self.remove_orphaned_files()
                if self.exists:
                    self.restrict_permissions()
            finally:
                lock.release()

    def remove_orphaned_files(self) -> None:
        """Delete temporary files, imports that the catalog does not list, and the build of a workspace without events.

        The caller must hold the write lock.
        """
        if not self.exists:
            return
        imports = self.catalog.list_import_headers()
        if not any(record.kind == "events" for record in imports):
            self.report_path.unlink(missing_ok=True)
            self.snapshots.delete_snapshots()
            write_pinned_definitions(self.path, None)
        listed_directories = {self.imports_directory / record.directory_name for record in imports}
        clear_directory(self.imports_directory, listed_directories)
        clear_directory(self.scratch_directory)
        for temporary_path in self.path.glob(".draft-*"):
            temporary_path.unlink()

    def _create_data_directories(self) -> None:
        """Create the directories in advance, so that their files are private while they are being written."""
        for path in (self.imports_directory, self.campaigns_directory, self.scratch_directory):
            create_private_directory(path)

    def _list_reserved_paths(self) -> tuple[Path, ...]:
        return (
            self.imports_directory,
            self.campaigns_directory,
            self.scratch_directory,
            self.report_path,
            self.snapshots.directory,
        )

    def _reject_reserved_names(self) -> None:
        """Prevent a new workspace from adopting, and later deleting, the user's own files."""
        for reserved_path in self._list_reserved_paths():
            # In this order, a workspace that another process creates meanwhile is not reported as a conflict.
            if reserved_path.exists() and not self.exists:
                raise ConflictError(
                    Message(
                        '{path} already contains "{name}", a name that a workspace reserves.',
                        path=self.path,
                        name=reserved_path.name,
                    ),
                    hint=Message("Choose another directory."),
                    parameter="path",
                    value=self.path,
                )
