"""A hash index from user ids to their positions."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.data.identity.in_memory import get_string_buffers
from limner.kernels.hash_table import find_string_indices

_MIN_SLOTS_PER_ID = 4


class UserIdIndex:
    """Maps each user id to the position of its first occurrence.

    Arrow's `index_in` rebuilds its hash table on every call. This one is built once for all batches, and threads can
    share it.
    """

    def __init__(self, user_ids: pa.ChunkedArray) -> None:
        self._id_buffers = get_string_buffers(user_ids.combine_chunks().cast(pa.string()))
        slot_count = _MIN_SLOTS_PER_ID << len(user_ids).bit_length()  # The hash table's size must be a power of 2.
        self._slots = np.zeros(slot_count, np.int64)
        self._first_indices = np.empty(len(user_ids), np.int64)
        insert_missing = True
        find_string_indices(*self._id_buffers, self._slots, *self._id_buffers, insert_missing, self._first_indices)

    @property
    def has_duplicates(self) -> bool:
        """Whether any indexed id occurs more than once."""
        return bool((self._first_indices != np.arange(len(self._first_indices))).any())

    def find_indices(self, user_ids: pa.Array) -> NDArray[np.int64]:
        """Return the position of each of `user_ids`, or -1 for an id that is null or not indexed."""
        indices = np.empty(len(user_ids), np.int64)
        query_buffers = get_string_buffers(user_ids.cast(pa.string()))
        insert_missing = False
        find_string_indices(*self._id_buffers, self._slots, *query_buffers, insert_missing, indices)
        if user_ids.null_count:
            indices[np.asarray(user_ids.is_null())] = -1
        return indices
