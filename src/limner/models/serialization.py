"""Stores a fitted model as one Arrow file: one column per array, and a JSON header with all other values.

The file is memory-mapped, so the time to open it does not depend on its size. It contains no code and no pickle.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common import engines
from limner.common.array_files import read_array_file, write_array_file
from limner.common.i18n import Message
from limner.common.stored_names import get_stored_fields
from limner.errors import InvalidInputError

T = TypeVar("T")

MODEL_FORMAT_VERSION = 1

_HEADER_METADATA_KEY = "limner"
_VERSION_KEY = "format"
_VALUES_KEY = "values"
_ALIASES_KEY = "same"
_SOURCE_FILE_ATTRIBUTE = "_source_file"


@dataclass(frozen=True)
class ModelFile:
    """An open model file.

    Attributes:
        header: The JSON header, including the entries that the writer passed.
        arrays: The memory-mapped arrays, by stored path.
    """

    header: dict[str, Any]
    arrays: dict[str, pa.Array]

    def _has_value(self, stored_path: str) -> bool:
        return any(stored_path in paths for paths in (self.header[_VALUES_KEY], self.header[_ALIASES_KEY], self.arrays))

    def read_value(self, stored_path: str, value_type: Any) -> Any:
        """Rebuild the value of type `value_type` that is stored under the dotted `stored_path`."""
        if is_dataclass(value_type) and isinstance(value_type, type):
            field_values = {
                field.attribute_name: self.read_value(f"{stored_path}.{field.stored_name}", field.annotation)
                for field in get_stored_fields(value_type)
                if not field.is_optional or self._has_value(f"{stored_path}.{field.stored_name}")
            }
            return value_type(**field_values)
        if stored_path in self.header[_VALUES_KEY]:
            return self.header[_VALUES_KEY][stored_path]
        array_path = self.header[_ALIASES_KEY].get(stored_path, stored_path)
        array = self.arrays[array_path]
        return array if value_type is pa.Array else array.to_numpy()


def write_model_file(path: Path, header: dict[str, Any], root: object) -> None:
    """Atomically write the arrays and plain values of `root`, a tree of dataclasses and dicts.

    Each leaf is stored under the dotted path of stored field names that leads to it, such as `.data.users.ids`. An
    array that occurs under several paths is stored once.
    """
    arrays: dict[str, pa.Array | NDArray[Any]] = {}
    values: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    paths_by_array_id: dict[int, str] = {}

    def collect_leaves(stored_path: str, value: Any) -> None:
        if is_dataclass(value):
            record_class: type = type(value)
            for field in get_stored_fields(record_class):
                field_value = getattr(value, field.attribute_name)
                if not field.is_optional or field_value:
                    collect_leaves(f"{stored_path}.{field.stored_name}", field_value)
        elif isinstance(value, dict):
            values[stored_path] = list(value)
            for key, element in value.items():
                collect_leaves(f"{stored_path}.{key}", element)
        elif not isinstance(value, np.ndarray | pa.Array):
            values[stored_path] = value
        elif id(value) in paths_by_array_id:
            aliases[stored_path] = paths_by_array_id[id(value)]
        else:
            paths_by_array_id[id(value)] = stored_path
            arrays[stored_path] = value

    collect_leaves("", root)
    full_header = {_VERSION_KEY: MODEL_FORMAT_VERSION, **header, _VALUES_KEY: values, _ALIASES_KEY: aliases}
    write_array_file(path, arrays, {_HEADER_METADATA_KEY: json.dumps(full_header)})


def read_model_file(path: Path) -> ModelFile:
    """Open a file that `write_model_file` wrote.

    Raises:
        InvalidInputError: If the file is missing, is not a model file, or has a newer format.
    """
    try:
        array_file = read_array_file(path)
        header = json.loads(array_file.metadata[_HEADER_METADATA_KEY.encode()])
    except FileNotFoundError:
        message = Message("{path}: there is no such file.", path=str(path))
        raise InvalidInputError(message, parameter="path", value=path) from None
    except (OSError, ValueError, KeyError):
        message = Message("{path} is not a saved Limner model, or it is truncated.", path=str(path))
        raise InvalidInputError(message, parameter="path", value=path) from None
    if header[_VERSION_KEY] > MODEL_FORMAT_VERSION:
        message = Message(
            "{path} has model format {version}, but this version of Limner reads only formats up to {max_version}.",
            path=str(path),
            version=header[_VERSION_KEY],
            max_version=MODEL_FORMAT_VERSION,
        )
        raise InvalidInputError(message, hint=Message("Upgrade Limner."), parameter="path", value=path)
    return ModelFile(header, array_file.arrays)


class _FileFingerprint(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


class _SourceFile(NamedTuple):
    path: Path
    fingerprint: _FileFingerprint
    load_value: Callable[[Path], Any]


def record_source_file(value: T, path: Path, load_value: Callable[[Path], T]) -> None:
    """Record on `value` that `load_value(path)` loads it again, for `broadcast_value`."""
    vars(value)[_SOURCE_FILE_ATTRIBUTE] = _SourceFile(path.resolve(), _get_file_fingerprint(path), load_value)


def has_source_file(value: object) -> bool:
    """Return whether `record_source_file` was called on `value`."""
    return hasattr(value, _SOURCE_FILE_ATTRIBUTE)


def broadcast_value(value: T) -> Callable[[], T]:
    """Return a function that the tasks of the current engine call to get `value`.

    A value that was loaded from a file is sent to other processes as its path, unless the file has changed since.
    """
    engine = engines.get_current_engine()
    source_file: _SourceFile | None = getattr(value, _SOURCE_FILE_ATTRIBUTE, None)
    if engine.worker_count > 1 and source_file:
        with suppress(OSError):
            if _get_file_fingerprint(source_file.path) == source_file.fingerprint:
                return partial(source_file.load_value, source_file.path)
    return engine.broadcast_value(value)


def _get_file_fingerprint(path: Path) -> _FileFingerprint:
    status = path.stat()
    return _FileFingerprint(status.st_ino, status.st_size, status.st_mtime_ns)
