"""Atomic and durable file operations: a reader, or a restart after a crash, sees the old content or the new."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from limner.common.permissions import create_private_file

if sys.platform != "win32":
    import fcntl
    import resource

_RETRY_DELAYS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0)
_RESERVED_FILE_DESCRIPTORS = 256


@contextmanager
def replace_atomically(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path`.

    With `is_private`, other accounts cannot read the file at any time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".draft-{uuid.uuid4().hex}{path.suffix}")
    try:
        if is_private:
            create_private_file(temporary_path)
        yield temporary_path
        sync_to_disk(temporary_path)
        _replace_with_retries(temporary_path, path)
        sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_with_retries(source: Path, destination: Path) -> None:
    """Windows cannot replace an open file. A reader or a virus scanner closes it soon, but Excel does not."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            source.replace(destination)
        except PermissionError:
            time.sleep(delay_seconds)
        else:
            return
    raise PermissionError(f"{destination} is open in a program, or is write-protected. Close it, or use another name.")


def sync_to_disk(*paths: Path) -> None:
    """Flush the contents of files, or the entries of directories, to the storage device."""
    for path in paths:
        if sys.platform == "win32" and path.is_dir():
            continue  # Windows cannot open a directory, and journals its entries anyway.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":
                # On macOS, fsync stops at the drive's cache. Some file systems do not support F_FULLFSYNC.
                with suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)


def clear_directory(directory: Path, keep: Set[Path] = frozenset()) -> None:
    """Delete the entries of `directory` except `keep`. On Windows, open or mapped files remain until the next call."""
    for path in set(directory.glob("*")) - keep:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()


def raise_open_file_limit(file_count: int) -> None:
    """Allow `file_count` open files besides the usual ones, up to the hard limit. The default on macOS is 256."""
    if sys.platform != "win32":
        required_limit = file_count + _RESERVED_FILE_DESCRIPTORS
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        # A negative limit means unlimited.
        if 0 <= soft_limit < required_limit:
            new_limit = required_limit if hard_limit < 0 else min(required_limit, hard_limit)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
