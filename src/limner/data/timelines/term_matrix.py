"""Sparse user-by-term matrices, such as each user's interest in each category."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array

from limner.common.engines.spill_buffer import SpillBuffer
from limner.common.i18n import Message
from limner.data.interactions.vocabulary import Vocabulary
from limner.data.timelines.aggregator import GroupedChunk
from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.kernels.sparse_product import multiply_top_n

USERS_PER_BLOCK = 65_536

_PROGRESS_TITLE = Message("Computing labels")


@dataclass(frozen=True)
class UserTermMatrix:
    """The result of a `GroupedAggregate` for all users.

    Attributes:
        terms: The term of each column, in ascending order. A column may have no entries.
        matrix: One row per user.
    """

    terms: pa.Array
    matrix: csr_array

    @classmethod
    def from_csr(cls, terms: pa.Array, matrix: CsrMatrix) -> UserTermMatrix:
        """Convert a `CsrMatrix` that has explicit values and one column for each of `terms`."""
        arrays = (matrix.values.astype(float), matrix.column_indices, matrix.offsets)
        return cls(terms, csr_array(arrays, shape=(matrix.row_count, len(terms))))

    @property
    def values(self) -> Float64Array:
        """The value of each entry."""
        return self.matrix.data

    def with_values(self, values: Float64Array) -> UserTermMatrix:
        """Return a matrix with the same sparsity pattern and the given `values`."""
        return replace(self, matrix=csr_array((values, self.matrix.indices, self.matrix.indptr), self.matrix.shape))

    def repeat_per_entry(self, user_values: NDArray[np.floating]) -> NDArray[np.floating]:
        """Expand an array with one value per user to one value per entry."""
        return np.repeat(user_values, np.diff(self.matrix.indptr))

    def sum_by_user(self) -> Float64Array:
        """Return the sum of each row."""
        return np.asarray(self.matrix @ np.ones(len(self.terms)))

    def sum_by_term(self) -> Float64Array:
        """Return the sum of each column."""
        return np.asarray(np.ones(self.matrix.shape[0]) @ self.matrix)

    def normalize_rows(self) -> UserTermMatrix:
        """Divide each value by the sum of its row."""
        return self.with_values(self.values / self.repeat_per_entry(self.sum_by_user()))

    def to_csr(self) -> CsrMatrix:
        """Convert to a `CsrMatrix`, which rounds the values to float32."""
        offsets = self.matrix.indptr.astype(np.int64)
        column_indices = self.matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        return CsrMatrix(offsets, column_indices, self.values.astype(np.float32), len(self.terms))

    def select_top_terms(self, n: int) -> CsrMatrix:
        """Return each user's `n` largest positive entries in descending order. Ties go to the earlier term."""
        matrix = self.to_csr()
        identity = CsrMatrix.from_one_hot(np.arange(len(self.terms)), len(self.terms))
        no_exclusions = CsrMatrix.create_empty(matrix.row_count, matrix.column_count)
        return multiply_top_n(matrix, identity, n, no_exclusions, title=_PROGRESS_TITLE)

    def get_values_at(self, selection: CsrMatrix) -> Float64Array:
        """Return this matrix's value at the position of each entry of `selection`."""
        if not selection.entry_count:
            return np.empty(0)
        return np.asarray(self.matrix[selection.get_row_indices(), selection.column_indices])

    def decode_terms(self, selection: CsrMatrix) -> pa.Array:
        """Return the terms in each row of `selection` as a list array, with null for an empty row."""
        entry_terms = pa.DictionaryArray.from_arrays(selection.column_indices.view(np.int32), self.terms)
        return to_list_array(selection, entry_terms)

    def align_terms(self, terms: pa.Array) -> UserTermMatrix:
        """Return the matrix with one column for each of `terms`, which must include all of its own terms."""
        column_indices = np.asarray(pc.index_in(self.terms, terms))[self.matrix.indices]
        shape = (self.matrix.shape[0], len(terms))
        return UserTermMatrix(terms, csr_array((self.values, column_indices, self.matrix.indptr), shape))


class UserTermMatrixBuilder:
    """Stacks chunks, whose terms differ between partitions, into a `UserTermMatrix`. Large results spill to disk."""

    def __init__(self) -> None:
        self._partition_terms: list[pa.Array] = []
        self._term_offset = 0  # the index of the current partition's first term in the concatenated terms
        self._row_lengths = SpillBuffer(np.int32)
        self._term_indices = SpillBuffer(np.uint32)
        self._totals = SpillBuffer(float)

    def append_chunk(self, chunk: GroupedChunk) -> None:
        """Append the rows of `chunk`."""
        # The chunks of one partition share one array of terms.
        if not self._partition_terms or chunk.terms is not self._partition_terms[-1]:
            self._term_offset = sum(map(len, self._partition_terms))
            self._partition_terms.append(chunk.terms)
        self._row_lengths.append_block(np.diff(chunk.offsets))
        self._term_indices.append_block(chunk.term_indices + np.uint32(self._term_offset))
        self._totals.append_block(chunk.totals)

    def build_matrix(self, row_indices: Int64Array) -> UserTermMatrix:
        """Return the appended rows at `row_indices`, in that order. The builder cannot be used afterward."""
        terms, term_codes = Vocabulary.encode_column(pa.chunked_array(self._partition_terms, pa.string()))
        row_lengths = self._row_lengths.to_array()
        totals = self._totals.to_array()
        stacked_offsets = np.append(0, row_lengths.cumsum())
        stacked = CsrMatrix(stacked_offsets, self._term_indices.to_array(), IMPLICIT_ONES, len(term_codes))

        column_indices = SpillBuffer(np.int32)
        values = SpillBuffer(float)
        for start in range(0, len(row_indices), USERS_PER_BLOCK):
            _, entry_indices = stacked.locate_entries(row_indices[start : start + USERS_PER_BLOCK])
            column_indices.append_block(term_codes[stacked.column_indices[entry_indices]])
            values.append_block(totals[entry_indices])

        # SciPy copies the column indices unless they have the same type as the offsets.
        offset_type = np.int32 if values.size <= np.iinfo(np.int32).max else np.int64
        offsets = np.append(0, row_lengths[row_indices].cumsum()).astype(offset_type)
        shape = (len(row_indices), len(terms))
        return UserTermMatrix(terms.ids, csr_array((values.to_array(), column_indices.to_array(), offsets), shape))


def to_list_array(matrix: CsrMatrix, entry_values: pa.Array | NDArray[np.floating]) -> pa.Array:
    """Group `entry_values`, which has one value per entry of `matrix`, into one list per row. Empty rows are null."""
    is_empty = pa.array(matrix.get_row_lengths() == 0)
    return pa.ListArray.from_arrays(matrix.offsets.astype(np.int32), entry_values, mask=is_empty)
