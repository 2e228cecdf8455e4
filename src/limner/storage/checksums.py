"""Checksums, which detect damage to the immutable files of a snapshot."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from limner.common.filesystem import replace_atomically

_BLOCK_BYTES = 2**18
_CRC_BYTES = 4
_MIN_TRUSTED_FILE_BYTES = 2**22


class FileVersion(NamedTuple):
    """The metadata of a file that any write changes. A program can reset the modification time, but not the other."""

    size_bytes: int
    modified_at_ns: int
    changed_at_ns: int

    @classmethod
    def from_path(cls, path: Path) -> "FileVersion":
        """Read the version of a file, or raise `OSError`."""
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileChecksum(NamedTuple):
    """The CRC-32 of a file, and the version that it was computed from. It is stored as an array in field order."""

    crc: int
    version: FileVersion

    def matches_file(self, path: Path, force_read: bool) -> bool:
        """Return whether `path` exists and has this checksum.

        Unless `force_read` is set, a large file whose version is unchanged is not read, so that the time of a short
        command does not depend on the size of the snapshot.
        """
        try:
            version = FileVersion.from_path(path)
            if force_read or version.size_bytes < _MIN_TRUSTED_FILE_BYTES:
                return _compute_crc(path) == self.crc
            return version == self.version or _compute_crc_once(path, version) == self.crc
        except FileNotFoundError:
            return False


def write_checksums(checksum_path: Path, paths: Iterable[Path]) -> None:
    """Atomically store the checksum of each of `paths` by file name, preceded by a CRC-32 of the list itself."""
    checksums = {path.name: FileChecksum(_compute_crc(path), FileVersion.from_path(path)) for path in paths}
    content = msgspec.msgpack.encode(checksums)
    with replace_atomically(checksum_path, is_private=True) as temporary_path:
        temporary_path.write_bytes(zlib.crc32(content).to_bytes(_CRC_BYTES) + content)


def read_checksums(checksum_path: Path) -> dict[str, FileChecksum]:
    """Return what `write_checksums` stored, or nothing if the file is missing. Raise `ValueError` if it is damaged."""
    try:
        stored_bytes = checksum_path.read_bytes()
    except FileNotFoundError:
        return {}
    content = stored_bytes[_CRC_BYTES:]
    if not content or zlib.crc32(content).to_bytes(_CRC_BYTES) != stored_bytes[:_CRC_BYTES]:
        raise ValueError(f"{checksum_path} does not match its own checksum.")
    return msgspec.msgpack.decode(content, type=dict[str, FileChecksum])


@lru_cache(maxsize=4096)
def _compute_crc_once(path: Path, _version: FileVersion) -> int:
    """Cache the CRC-32 by version, because every file of a copied workspace differs from its stored version."""
    return _compute_crc(path)


def _compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
