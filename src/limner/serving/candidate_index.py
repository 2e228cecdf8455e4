"""The candidate index: everything that serving needs from a snapshot, precomputed and memory-mapped by each worker."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.array_files import read_array_file, write_array_file
from limner.common.stored_names import StoredAs, get_stored_fields

CANDIDATES_PER_USER = 100
NO_USER_INDEX = -1

_KEY_HASH_BYTES = 8


@dataclass(frozen=True)
class RankedLists:
    """One list of indices per row, in CSR layout. A row index that is out of range, such as -1, has an empty list.

    Attributes:
        indptr: Row `r` has the entries from `indptr[r]` to `indptr[r + 1]`.
        indices: The entries of all rows, highest score first within a row.
        scores: The score of each entry, scaled so that a row's first is 1. It is empty for unranked lists.
    """

    indptr: Annotated[NDArray[np.int64], StoredAs("offsets")]
    indices: Annotated[NDArray[np.uint32], StoredAs("numbers")]
    scores: Annotated[NDArray[np.float32], StoredAs("scores")]

    def get_indices(self, row_index: int) -> list[int]:
        """Return the entries of row `row_index`."""
        indptr, indices, _ = self._memory_views
        if 0 <= row_index < len(indptr) - 1:
            return indices[indptr[row_index] : indptr[row_index + 1]].tolist()
        return []

    def get_scores(self, row_index: int) -> dict[int, float]:
        """Return a new dictionary from the entries of row `row_index` to their scores, highest first."""
        return dict(self.iter_entries(row_index))

    def iter_entries(self, row_index: int) -> Iterator[tuple[int, float]]:
        """Iterate over the (index, score) pairs of row `row_index`, highest score first."""
        indptr, indices, scores = self._memory_views
        entries = slice(indptr[row_index], indptr[row_index + 1]) if 0 <= row_index < len(indptr) - 1 else slice(0)
        return zip(indices[entries], scores[entries], strict=True)

    @cached_property
    def _memory_views(self) -> tuple[memoryview, memoryview, memoryview]:
        """Short slices of a memory view are much faster to read than those of a NumPy array."""
        return self.indptr.data, self.indices.data, self.scores.data


@dataclass(frozen=True)
class CandidateIndex:
    """The precomputed candidates of one model. Users and items are indexed by their rows in the snapshot's tables.

    Attributes:
        model_candidates: Per user, the model's top items.
        discovery_candidates: Per user, the model's top items without repeats. Empty unless `allows_repeats`.
        repurchase_candidates: Per user, their own items, ranked by the `buy-again` model.
        positive_items: Per user, the items with positive feedback.
        negative_items: Per user, the items with negative feedback.
        user_key_row_indices: Per user, their row indices in the snapshot's identity table.
        similar_items: Per item, its nearest neighbors.
        associated_items: Per item, the items that association rules link to it, ranked by confidence.
        attribute_candidates: Per attribute term, the top items of the users who have it.
        attribute_terms: The term of each row of `attribute_candidates`, such as `gender=F`.
        key_hashes: The `hash_key` of every identity key, in ascending order.
        key_user_indices: The user of each hash, or `NO_USER_INDEX` for a shared key. Users who have identity links
            but no profile are indexed after all users with a profile.
        repeats_flag: One element, which stores `allows_repeats`.
    """

    model_candidates: Annotated[RankedLists, StoredAs("model")]
    discovery_candidates: Annotated[RankedLists, StoredAs("discover")]
    repurchase_candidates: Annotated[RankedLists, StoredAs("again")]
    positive_items: Annotated[RankedLists, StoredAs("liked")]
    negative_items: Annotated[RankedLists, StoredAs("disliked")]
    user_key_row_indices: Annotated[RankedLists, StoredAs("keys")]
    similar_items: Annotated[RankedLists, StoredAs("similar")]
    associated_items: Annotated[RankedLists, StoredAs("together")]
    attribute_candidates: Annotated[RankedLists, StoredAs("by_attribute")]
    attribute_terms: Annotated[pa.Array, StoredAs("attributes")]
    key_hashes: Annotated[NDArray[np.int64], StoredAs("key_hashes")]
    key_user_indices: Annotated[NDArray[np.int64], StoredAs("key_people")]
    repeats_flag: Annotated[NDArray[np.int64], StoredAs("repeats")]

    @cached_property
    def allows_repeats(self) -> bool:
        """Whether `model_candidates` may contain a user's own items."""
        return bool(self.repeats_flag[0])

    def find_user_index(self, key: str) -> int | None:
        """Return the user of an identity key: `NO_USER_INDEX` if the key is shared, and None if it is unknown."""
        key_hash = hash_key(key)
        hashes = self.key_hashes.data
        position = bisect_left(hashes, key_hash)
        if position < len(hashes) and hashes[position] == key_hash:
            return self.key_user_indices.data[position]
        return None

    def save(self, path: Path) -> None:
        """Write the index to `path` atomically."""
        arrays: dict[str, Any] = {}
        for field in get_stored_fields(CandidateIndex):
            value = getattr(self, field.attribute_name)
            if isinstance(value, RankedLists):
                for component in get_stored_fields(RankedLists):
                    arrays[f"{field.stored_name}.{component.stored_name}"] = getattr(value, component.attribute_name)
            else:
                arrays[field.stored_name] = value
        write_array_file(path, arrays)

    @classmethod
    def create_empty(cls) -> CandidateIndex:
        """Return an index without users or items."""
        empty_lists = RankedLists(np.zeros(1, np.int64), np.empty(0, np.uint32), np.empty(0, np.float32))
        list_names = [
            field.attribute_name for field in get_stored_fields(CandidateIndex) if field.annotation is RankedLists
        ]
        return cls(
            **dict.fromkeys(list_names, empty_lists),
            attribute_terms=pa.array([], pa.string()),
            key_hashes=np.empty(0, np.int64),
            key_user_indices=np.empty(0, np.int64),
            repeats_flag=np.zeros(1, np.int64),
        )

    @classmethod
    def load(cls, path: Path) -> CandidateIndex:
        """Memory-map an index that `save` wrote."""
        arrays = read_array_file(path).arrays

        def get_array(stored_name: str) -> Any:
            values = arrays[stored_name]
            return values if values.type == pa.string() else np.asarray(values)

        fields: dict[str, Any] = {}
        for field in get_stored_fields(CandidateIndex):
            if field.annotation is RankedLists:
                components = {
                    component.attribute_name: get_array(f"{field.stored_name}.{component.stored_name}")
                    for component in get_stored_fields(RankedLists)
                }
                fields[field.attribute_name] = RankedLists(**components)
            else:
                fields[field.attribute_name] = get_array(field.stored_name)
        return cls(**fields)


def hash_key(key: str) -> int:
    """Return a signed 64-bit hash of an identity key, which is the same in every process."""
    digest = blake2b(key.encode(errors="replace"), digest_size=_KEY_HASH_BYTES).digest()
    return int.from_bytes(digest, "little", signed=True)
