"""Backs up a workspace to one zip file, even while it is being served."""

import zipfile
from contextlib import closing
from pathlib import Path

import apsw

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message, Option
from limner.errors import InvalidParameterError
from limner.pipeline.erasure import complete_pending_erasures
from limner.storage.config import CONFIG_FILE_NAME
from limner.storage.database import BUSY_TIMEOUT_MS, translate_sqlite_errors
from limner.storage.directory import WorkspaceDirectory

_NON_TEMPORARY_PATTERN = "[!.]*"


def create_backup(workspace_path: Path, archive_path: Path) -> None:
    """Write the configuration, imports, campaigns, current snapshot and databases of a workspace to a zip file.

    It holds the write lock, so builds and imports wait. Live events do not, so SQLite makes a consistent copy of each
    database. Pending erasures are completed first, so that the archive contains no erased user.

    Raises:
        InvalidParameterError: If `archive_path` does not end in ".zip", or `workspace_path` is not a workspace.
    """
    if archive_path.suffix.lower() != ".zip":
        message = Message("{path}: the name of a backup file must end in .zip.", path=archive_path)
        raise InvalidParameterError(message, parameter="archive_path", value=archive_path)
    directory = WorkspaceDirectory(workspace_path)
    if not directory.exists:
        raise InvalidParameterError(
            Message("{path} is not a workspace, so there is nothing to back up.", path=workspace_path),
            hint=Message("Specify a workspace with {option}.", option=Option("workspace_path", "DIR", flag="-w")),
            parameter="workspace_path",
            value=workspace_path,
        )

    with directory.acquire_write_lock():
        complete_pending_erasures(directory)
        with (
            replace_atomically(archive_path, is_private=True) as temporary_path,
            zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive,
        ):
            for path in _list_lock_protected_paths(directory):
                archive.write(path, path.relative_to(workspace_path))
            for database_path in (directory.catalog.path, directory.event_queue.path, directory.surveys.path):
                if database_path.exists():
                    copy_path = directory.scratch_directory / database_path.name
                    _copy_database(database_path, copy_path)
                    archive.write(copy_path, database_path.name)


def _list_lock_protected_paths(directory: WorkspaceDirectory) -> list[Path]:
    """Return the paths that can be archived directly while the write lock is held."""
    paths = [
        directory.path / CONFIG_FILE_NAME,
        *directory.imports_directory.rglob(_NON_TEMPORARY_PATTERN),
        *directory.campaigns_directory.glob(_NON_TEMPORARY_PATTERN),
    ]
    snapshot = directory.snapshots.get_current()
    if snapshot and snapshot.is_intact():  # Otherwise, the restored workspace is built from its imports.
        paths += [directory.snapshots.pointer_path, *snapshot.directory.glob(_NON_TEMPORARY_PATTERN)]
    return paths


def _copy_database(database_path: Path, copy_path: Path) -> None:
    with translate_sqlite_errors(database_path), closing(apsw.Connection(str(database_path))) as connection:
        connection.set_busy_timeout(BUSY_TIMEOUT_MS)
        connection.execute("VACUUM INTO ?", (str(copy_path),))
