"""Keeps the files of a workspace from other accounts. On Windows, they inherit the access list of their parent."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

_SHARED_DIRECTORY_BITS = stat.S_ISGID | stat.S_IWGRP
_FILE_MODE = 0o666
_DIRECTORY_MODE = 0o777


def get_forbidden_bits(directory: Path) -> int:
    """Return the permission bits that the private entries of `directory` must not have.

    A directory that is group-writable and has the set-group-ID bit is shared on purpose, so its group keeps access.
    """
    if sys.platform == "win32":
        return 0
    is_shared = directory.stat().st_mode & _SHARED_DIRECTORY_BITS == _SHARED_DIRECTORY_BITS
    return stat.S_IRWXO if is_shared else stat.S_IRWXG | stat.S_IRWXO


def create_private_file(path: Path) -> None:
    """Create an empty private file unless `path` exists. It stays private when a writer opens it."""
    with suppress(FileExistsError):
        path.touch(_FILE_MODE & ~get_forbidden_bits(path.parent), exist_ok=False)


def create_private_directory(path: Path) -> None:
    """Create a private directory unless `path` exists. Missing ancestors get the default permissions."""
    if not path.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(_DIRECTORY_MODE & ~get_forbidden_bits(path.parent), exist_ok=True)


def remove_permission_bits(path: str | Path, forbidden_bits: int, is_recursive: bool = True) -> None:
    """Clear `forbidden_bits` on a file or a directory tree, without following symbolic links.

    An entry that has vanished, is on a read-only file system or belongs to another account is left as it is.
    """
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if mode & forbidden_bits and not stat.S_ISLNK(mode):
            os.chmod(path, stat.S_IMODE(mode) & ~forbidden_bits)  # noqa: PTH101 - pathlib is slow for many files
        if is_recursive and stat.S_ISDIR(mode):
            for entry in list(os.scandir(path)):
                remove_permission_bits(entry.path, forbidden_bits)
