"""An index from event ids and order ids to the imports that contain them, so that an import opens only those.

It is a cache of immutable segments: memory-mapped Arrow files of sorted key hashes. Segments of similar size are
merged, so their number is logarithmic in the number of keys. An import is indexed when the next one needs it. Entries
of undone imports and erased rows remain, and only cause a needless scan.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.filesystem import replace_atomically

KeyHashes = NDArray[np.uint64]

_MAX_MERGED_KEYS = 4_000_000  # Bounds the memory of a merge.
_NAMES_KEY = b"imports"


@dataclass(frozen=True)
class _Segment:
    """`keys[i]` occurs in the import whose directory is `import_names[import_indices[i]]`."""

    keys: KeyHashes
    import_indices: NDArray[np.int32]
    import_names: list[str]


def find_imports_with_keys(
    index_directory: Path, import_names: Sequence[str], read_keys: Callable[[str], KeyHashes | None], keys: KeyHashes
) -> set[str]:
    """Return those of `import_names` that have any of `keys`. The caller must hold the write lock.

    Args:
        index_directory: The directory of the segments.
        import_names: The directory names of the imports to search. Those that are not indexed yet are added.
        read_keys: Returns the sorted keys of an import, given its directory name, or None if it cannot be indexed.
            Such an import always matches.
        keys: The keys to look up.
    """
    segments = _load_segments(index_directory)
    indexed_names = {name for segment in segments.values() for name in segment.import_names}
    matched_names = set()
    for name in import_names:
        if name in indexed_names:
            continue
        if (import_keys := read_keys(name)) is None:
            matched_names.add(name)
        else:
            _add_segment(index_directory, segments, _Segment(import_keys, np.zeros(len(import_keys), np.int32), [name]))

    for segment in segments.values():
        starts = np.searchsorted(segment.keys, keys, side="left")
        match_counts = np.searchsorted(segment.keys, keys, side="right") - starts
        positions = np.repeat(starts - (match_counts.cumsum() - match_counts), match_counts)
        positions += np.arange(len(positions))
        matched_names |= {segment.import_names[index] for index in np.unique(segment.import_indices[positions])}
    return matched_names.intersection(import_names)


def _load_segments(index_directory: Path) -> dict[Path, _Segment]:
    segments = {}
    for path in index_directory.glob("*.arrow"):
        try:
            segments[path] = _read_segment(path)
        except pa.ArrowInvalid:  # A damaged segment is rebuilt from its imports.
            path.unlink()
    return segments


def _read_segment(path: Path) -> _Segment:
    batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
    import_names = msgspec.json.decode(batch.schema.metadata[_NAMES_KEY], type=list[str])
    return _Segment(batch["key"].to_numpy(), batch["import_index"].to_numpy(), import_names)


def _add_segment(index_directory: Path, segments: dict[Path, _Segment], segment: _Segment) -> None:
    """Merge `segment` with the `segments` that are less than twice its size, and replace them with the result."""
    merged_paths = []
    for path in sorted(segments, key=lambda path: len(segments[path].keys)):
        key_count = len(segments[path].keys)
        if key_count < 2 * len(segment.keys) + 1 and key_count + len(segment.keys) <= _MAX_MERGED_KEYS:
            segment = _merge_segments(segments.pop(path), segment)
            merged_paths.append(path)

    metadata = {_NAMES_KEY: msgspec.json.encode(segment.import_names)}
    batch = pa.record_batch({"key": segment.keys, "import_index": segment.import_indices}, metadata=metadata)
    new_path = index_directory / f"{uuid.uuid4().hex}.arrow"
    with replace_atomically(new_path) as temporary_path, pa.ipc.new_file(str(temporary_path), batch.schema) as writer:
        writer.write_batch(batch)
    segments[new_path] = _read_segment(new_path)
    for path in merged_paths:
        path.unlink()


def _merge_segments(first: _Segment, second: _Segment) -> _Segment:
    keys = np.concatenate([first.keys, second.keys])
    import_indices = np.concatenate([first.import_indices, second.import_indices + np.int32(len(first.import_names))])
    sort_order = np.argsort(keys, kind="stable")
    return _Segment(keys[sort_order], import_indices[sort_order], first.import_names + second.import_names)
