"""Chooses the workspace of a command that was given no `-w`."""

import os
import re
from itertools import count
from pathlib import Path

from limner.errors import InvalidParameterError
from limner.io.sources.database_url import is_connection_string, redact_connection_string
from limner.storage.catalog import CATALOG_FILE_NAME
from limner.storage.directory import WorkspaceDirectory

_MAX_STEM_LENGTH = 60


def find_default_workspace() -> Path | None:
    """Return `LIMNER_WORKSPACE`, or the current directory, or else its most recently modified `limner-*` workspace."""
    if explicit_path := _find_explicit_workspace():
        return explicit_path
    candidates = map(WorkspaceDirectory, Path().glob("limner-*"))
    directories = [directory for directory in candidates if directory.exists]
    return max(directories, key=_get_modified_time_ns).path if directories else None


def require_default_workspace() -> Path:
    """Return the default workspace, or raise if there is none."""
    if path := find_default_workspace():
        return path
    raise InvalidParameterError(
        "There is no workspace in this directory.", hint="Specify one with -w DIR, or create one with: limner run LOG"
    )


def choose_workspace_for_log(log: str) -> Path:
    """Return the workspace `limner-NAME` of `log`, with a numeric suffix if an unrelated log has that name."""
    if explicit_path := _find_explicit_workspace():
        return explicit_path
    log_path = Path(log).expanduser().resolve()
    is_url = is_connection_string(log)
    name = redact_connection_string(log).rpartition("/")[2] if is_url else log_path.name
    name_without_suffixes, _, _ = name.partition(".")
    slug = re.sub(r"[^\w-]+", "-", name_without_suffixes).strip("-")
    stem = slug[:_MAX_STEM_LENGTH] or "workspace"
    source_path = None if is_url or log.startswith("spark:") else str(log_path)
    candidates = (Path(f"limner-{stem}" if suffix == 1 else f"limner-{stem}-{suffix}") for suffix in count(1))
    return next(path for path in candidates if _accepts_source(WorkspaceDirectory(path), source_path))


def _find_explicit_workspace() -> Path | None:
    if configured_path := os.environ.get("LIMNER_WORKSPACE"):
        return Path(configured_path)
    return Path() if WorkspaceDirectory(Path()).exists else None


def _get_modified_time_ns(directory: WorkspaceDirectory) -> int:
    paths = (directory.snapshots.pointer_path, directory.path / CATALOG_FILE_NAME)
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)


def _accepts_source(directory: WorkspaceDirectory, source_path: str | None) -> bool:
    """Return whether `directory` is unused, holds no imported log, or holds the log at `source_path`."""
    if not directory.exists:
        return not directory.path.exists()
    # An import with a `last_sequence` holds live events, not a log.
    imported_paths = [
        record.source_path
        for record in directory.catalog.list_imports()
        if record.kind == "events" and not record.last_sequence
    ]
    return not imported_paths or source_path in imported_paths
