"""The memory limit, memory-mapped files, and the rejection of work that would not fit."""

import ctypes
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO
from weakref import WeakSet

import pyarrow as pa

from limner.common.i18n import Message
from limner.errors import InvalidParameterError, LimitExceededError

MIN_MAPPED_FILE_BYTES = 2**26 if sys.platform == "win32" else 2**22
"""Smaller files are read instead of mapped, so that later damage to the file cannot affect the process. The threshold
is higher on Windows, which cannot delete a mapped file, as an erasure must."""

_BYTES_PER_UNIT = {"M": 2**20, "G": 2**30, "T": 2**40}
_BYTES_PER_GB = _BYTES_PER_UNIT["G"]
_MIN_LIMIT_BYTES = _BYTES_PER_GB
_MIN_CHECKED_BYTES = 2**27
_POLL_INTERVAL_SECONDS = 0.05
_RELEASE_COOLDOWN_SECONDS = 0.2
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

_active_limits: list[int] = []
_memory_maps: WeakSet[mmap.mmap] = WeakSet()
_memory_maps_lock = threading.Lock()


def parse_memory_limit(text: str | None) -> int:
    """Parse a size such as "8GB" into bytes. If `text` is empty, return the current limit."""
    if not text:
        return get_memory_limit()
    match = re.fullmatch(r"(?i)\s*(?P<number>\d{1,9}(?:\.\d+)?)\s*(?P<unit>[MGT])i?B?\s*", text)
    limit_bytes = int(float(match["number"]) * _BYTES_PER_UNIT[match["unit"].upper()]) if match else 0
    if limit_bytes < _MIN_LIMIT_BYTES:
        raise InvalidParameterError(
            Message('The memory limit must be a size of 1GB or more, such as 8GB, but is "{value}".', value=text),
            parameter="memory",
            value=text,
        )
    return limit_bytes


def get_memory_limit() -> int:
    """Return the limit in bytes: that of the innermost `limit_memory`, or `LIMNER_MEMORY`, or that of the system."""
    if _active_limits:
        return _active_limits[-1]
    if configured_limit := os.environ.get("LIMNER_MEMORY"):
        return parse_memory_limit(configured_limit)
    import psutil

    return min([int(psutil.virtual_memory().total), *_read_cgroup_limits()])


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits in bytes of this process's control group and its ancestors, as a container sets them."""
    limits = []
    for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines() if _CGROUP_MEMBERSHIP_PATH.exists() else ():
        _hierarchy_id, controllers, group_name = line.split(":", maxsplit=2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 2 lists no controllers.
        group = PurePosixPath(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            # A container may see its own group as the root, and a group without a limit has the value "max".
            with suppress(OSError, ValueError):
                limits.append(int((_CGROUP_ROOT / controllers / ancestor / file_name).read_text()))
    return limits


@contextmanager
def limit_memory(limit_bytes: int) -> Iterator[None]:
    """Set the limit by which work is partitioned within the block.

    Mapped pages count toward the resident set size, so a thread releases them whenever it exceeds half of the limit.
    """
    import psutil

    stop_event = threading.Event()

    def monitor_memory() -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            if psutil.Process().memory_info().rss > limit_bytes / 2:
                release_memory()
                stop_event.wait(_RELEASE_COOLDOWN_SECONDS)

    monitor = threading.Thread(target=monitor_memory, daemon=True)
    _active_limits.append(limit_bytes)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()
        _active_limits.remove(limit_bytes)


def release_memory() -> None:
    """Return unused heap and mapped pages to the operating system. The pages stay in its file cache."""
    if sys.platform != "win32":
        with _memory_maps_lock:
            memory_maps = list(_memory_maps)
        for memory_map in memory_maps:
            memory_map.madvise(mmap.MADV_DONTNEED)
    pa.default_memory_pool().release_unused()
    # Only glibc has malloc_trim.
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Map `file` read-only, and register the map with `release_memory`."""
    with _memory_maps_lock:
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _memory_maps.add(memory_map)
    return memory_map


def open_arrow_file(path: Path) -> pa.ipc.RecordBatchFileReader:
    """Open an Arrow IPC file through a memory map, so that reading one row does not depend on the file size."""
    with path.open("rb") as file:
        should_map = os.fstat(file.fileno()).st_size >= MIN_MAPPED_FILE_BYTES
        return pa.ipc.open_file(pa.py_buffer(map_file(file) if should_map else file.read()))


def require_memory(required_bytes: float, operation: str, hint: str) -> None:
    """Raise `LimitExceededError` if `required_bytes` exceeds the free memory or the limit.

    Args:
        required_bytes: The estimated peak memory.
        operation: The subject of the error message, such as `Message("Fitting ease")`.
        hint: How the user can reduce the requirement.
    """
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    import psutil

    available_bytes = min(psutil.virtual_memory().available, get_memory_limit())
    if required_bytes > available_bytes:
        raise LimitExceededError(
            Message(
                "{operation} needs {required_gb:,.1f} GB of memory, but {available_gb:,.1f} GB are available.",
                operation=operation,
                required_gb=required_bytes / _BYTES_PER_GB,
                available_gb=available_bytes / _BYTES_PER_GB,
            ),
            hint=hint,
        )
