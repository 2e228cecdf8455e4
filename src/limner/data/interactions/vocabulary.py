"""The mapping between external ids and internal integer codes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.data.events.ids import find_sorted_index, normalize_ids

CodeArray = NDArray[np.int32]
"""Indices into a `Vocabulary`. The code -1 represents a missing or unknown id."""

_HASHED_IDS_PER_BINARY_SEARCH = 500  # one binary search costs about as much as hashing this many ids
_MAX_INT64_DIGITS = 18  # every decimal number of this length fits in an int64


@dataclass(frozen=True)
class Vocabulary:
    """Distinct ids in ascending order. The code of an id is its index, so codes sort as their ids do.

    Attributes:
        ids: Strings, or integers for the rows and columns of a matrix that has no ids.
    """

    ids: Annotated[pa.Array, StoredAs("ids")]

    @classmethod
    def encode_column(cls, column: pa.ChunkedArray) -> tuple[Vocabulary, CodeArray]:
        """Return the vocabulary of a string column, and the code of each of its values."""
        encoded = pc.dictionary_encode(column).combine_chunks()
        sort_order = np.asarray(pc.sort_indices(encoded.dictionary))
        sorted_codes = np.full(len(sort_order) + 1, -1, np.int32)  # the extra element maps -1 to -1
        sorted_codes[sort_order] = np.arange(len(sort_order))
        return cls(encoded.dictionary.take(sort_order)), sorted_codes[np.asarray(encoded.indices.fill_null(-1))]

    @classmethod
    def from_range(cls, size: int) -> Vocabulary:
        """Return the vocabulary of the integers from 0 up to `size`."""
        return cls(pa.array(np.arange(size)))

    def __len__(self) -> int:
        return len(self.ids)

    def coerce_ids(self, raw_ids: Iterable[object]) -> pa.Array:
        """Convert any input of `normalize_ids` to an array of this vocabulary's type. Invalid ids become null."""
        if isinstance(raw_ids, pa.Array | pa.ChunkedArray) and raw_ids.type == self.ids.type:
            return raw_ids.combine_chunks() if isinstance(raw_ids, pa.ChunkedArray) else raw_ids
        text_ids = normalize_ids(raw_ids)
        if self.ids.type == pa.string():
            return pa.array(text_ids, pa.string())
        return pa.array([_parse_integer_id(text_id) for text_id in text_ids], pa.int64())

    def encode_ids(self, ids: pa.Array) -> CodeArray:
        """Return the code of each of `ids`, or -1 for an unknown id."""
        if len(ids) * _HASHED_IDS_PER_BINARY_SEARCH < len(self):
            return np.array([find_sorted_index(self.ids, value) for value in ids.to_pylist()], np.int32)
        return np.asarray(pc.index_in(ids, self.ids).fill_null(-1))

    def restrict_to_codes(self, codes: CodeArray) -> tuple[Vocabulary, CodeArray]:
        """Return a vocabulary of only the ids that occur in `codes`, and `codes` translated to it."""
        is_used = np.zeros(len(self) + 1, bool)  # the extra element absorbs the code -1
        is_used[codes] = True
        is_used = is_used[:-1]
        if is_used.all():
            return self, codes
        code_mapping = np.append(np.cumsum(is_used) - 1, -1).astype(np.int32)
        return Vocabulary(self.ids.filter(is_used)), code_mapping[codes]


def _parse_integer_id(text_id: str | None) -> int | None:
    if text_id and text_id.isdecimal() and len(text_id) <= _MAX_INT64_DIGITS:
        return int(text_id)
    return None
