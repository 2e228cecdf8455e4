"""An append-only array that spills to a temporary file when it grows large."""

from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from limner.common.engines.local import get_current_engine
from limner.common.memory import map_file

_MAX_IN_MEMORY_BYTES = 2**25


class SpillBuffer:
    """Builds a one-dimensional array from blocks. It spills only if the current engine has a scratch directory.

    Attributes:
        size: The number of elements appended so far.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.size = 0
        self._dtype = np.dtype(dtype)
        self._scratch_directory = get_current_engine().scratch_directory
        self._blocks: list[NDArray[Any]] = []
        self._file: IO[bytes] | None = None
        self._exit_stack = ExitStack()

    def append_block(self, block: NDArray[Any]) -> None:
        """Append the elements of `block`, converted to the buffer's dtype."""
        self._blocks.append(np.ascontiguousarray(block, self._dtype))
        self.size += len(block)
        if self._scratch_directory and self.size * self._dtype.itemsize > _MAX_IN_MEMORY_BYTES:
            self._scratch_directory.mkdir(exist_ok=True)
            if self._file is None:
                self._file = self._exit_stack.enter_context(TemporaryFile(dir=self._scratch_directory))  # noqa: SIM115
            self._file.writelines(pending_block.data for pending_block in self._blocks)
            self._blocks.clear()

    def to_array(self) -> NDArray[Any]:
        """Close the buffer and return its elements. If it has spilled, the array is a read-only memory map."""
        with self._exit_stack:
            if self._file is None:
                return np.concatenate([np.empty(0, self._dtype), *self._blocks])
            self._file.flush()
            return np.frombuffer(map_file(self._file), self._dtype)
