"""A compressed sparse row (CSR) matrix in the exact array types that kernels accept."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from limner.common.i18n import Message, Option
from limner.common.memory import require_memory
from limner.common.stored_names import StoredAs
from limner.kernels.compilation import (
    Float32Array,
    Float32Output,
    Float64Array,
    Int64Array,
    Int64Output,
    UInt32Array,
    UInt32Output,
    jit_kernel,
)

IntegerArray = NDArray[np.integer]

IMPLICIT_ONES: Float32Array = np.empty(0, np.float32)
"""The `values` of a binary matrix, whose ones are neither stored nor multiplied."""

ENTRIES_PER_BLOCK = 2**22
"""Operations that need temporary arrays process about this many entries at a time."""

_BYTES_PER_ENTRY = 8  # a uint32 column index and a float32 value
_INT32_MAX = 0x7FFFFFFF
_COLUMN_BITS = 32  # the low bits of a key from `encode_pairs`
_COLUMN_MASK = (1 << _COLUMN_BITS) - 1
_ALLOCATION_OPERATION = Message("Storing the requested number of results")
_ALLOCATION_HINT = Message("Reduce the model parameter k or the list length {option}.", option=Option("n"))


@dataclass(frozen=True)
class CsrMatrix:
    """An immutable sparse matrix in CSR format.

    Attributes:
        offsets: Row `r` consists of the entries from `offsets[r]` up to `offsets[r + 1]`.
        column_indices: The column of each entry. A column occurs at most once per row, in no guaranteed order.
        values: The value of each entry, or `IMPLICIT_ONES` for a binary matrix.
        column_count: The number of columns.
    """

    offsets: Annotated[Int64Array, StoredAs("offsets")]
    column_indices: Annotated[UInt32Array, StoredAs("columns")]
    values: Annotated[Float32Array, StoredAs("values")]
    column_count: Annotated[int, StoredAs("width")]

    @classmethod
    def from_pair_counts(
        cls, row_indices: IntegerArray, column_indices: IntegerArray, row_count: int, column_count: int
    ) -> CsrMatrix:
        """Count the occurrences of each (row, column) pair. Column indices ascend within each row."""
        pair_keys = encode_pairs(row_indices, column_indices)
        pair_keys.sort()
        counts = cls.allocate_rows(np.zeros(row_count, np.int64), column_count, len(pair_keys))
        entry_count = _count_key_runs(pair_keys, counts.offsets, counts.column_indices, counts.values)
        return cls(counts.offsets, counts.column_indices[:entry_count], counts.values[:entry_count], column_count)

    @classmethod
    def from_entries(
        cls,
        row_indices: IntegerArray,
        column_indices: IntegerArray,
        values: NDArray[np.floating],
        row_count: int,
        column_count: int,
    ) -> CsrMatrix:
        """Build a matrix from entries in any order. Column indices ascend within each row."""
        order = np.argsort(encode_pairs(row_indices, column_indices), kind="stable")
        offsets = _compute_offsets(np.bincount(row_indices, minlength=row_count))
        return cls(offsets, column_indices[order].astype(np.uint32), values[order].astype(np.float32), column_count)

    @classmethod
    def from_one_hot(cls, column_indices: IntegerArray, column_count: int) -> CsrMatrix:
        """Build a binary matrix whose row `r` has one entry, in `column_indices[r]`, or none if that is -1."""
        has_entry = column_indices >= 0
        offsets = _compute_offsets(has_entry)
        return cls(offsets, column_indices[has_entry].astype(np.uint32), IMPLICIT_ONES, column_count)

    @classmethod
    def stack_rows(cls, matrices: list[CsrMatrix]) -> CsrMatrix:
        """Stack `matrices` vertically. Either all of them have explicit values, or none has."""
        offsets = _compute_offsets(np.concatenate([matrix.get_row_lengths() for matrix in matrices]))
        column_indices = np.concatenate([matrix.column_indices for matrix in matrices])
        values = np.concatenate([matrix.values for matrix in matrices])
        return cls(offsets, column_indices, values, matrices[0].column_count)

    @classmethod
    def stack_columns(cls, left: CsrMatrix, right: CsrMatrix) -> CsrMatrix:
        """Stack two matrices with the same number of rows horizontally."""
        row_indices = np.append(left.get_row_indices(), right.get_row_indices())
        column_indices = np.append(left.column_indices, right.column_indices + left.column_count)
        values = np.append(left.get_explicit_values(), right.get_explicit_values())
        column_count = left.column_count + right.column_count
        return cls.from_entries(row_indices, column_indices, values, left.row_count, column_count)

    @classmethod
    def allocate_rows(cls, row_lengths: Int64Array, column_count: int, capacity: int | None = None) -> CsrMatrix:
        """Allocate an uninitialized matrix for a kernel to fill.

        Args:
            row_lengths: The number of entries to reserve in each row.
            column_count: The number of columns.
            capacity: The length of the entry arrays. The default is the sum of `row_lengths`.

        Raises:
            LimitExceededError: If the entries do not fit in the available memory.
        """
        offsets = _compute_offsets(row_lengths)
        if capacity is None:
            capacity = int(offsets[-1])
        require_memory(_BYTES_PER_ENTRY * capacity, _ALLOCATION_OPERATION, _ALLOCATION_HINT)
        return cls(offsets, np.empty(capacity, np.uint32), np.empty(capacity, np.float32), column_count)

    @classmethod
    def create_empty(cls, row_count: int, column_count: int) -> CsrMatrix:
        """Create a matrix of the given shape without entries."""
        return cls.allocate_rows(np.zeros(row_count, np.int64), column_count)

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def entry_count(self) -> int:
        return len(self.column_indices)

    def get_row_lengths(self) -> Int64Array:
        """Return the number of entries in each row."""
        return np.diff(self.offsets)

    def count_column_entries(self) -> Int64Array:
        """Return the number of entries in each column."""
        counts = np.zeros(self.column_count, np.int64)
        _count_occurrences(self.column_indices, counts)
        return counts

    def get_row_indices(self) -> UInt32Array:
        """Return the row index of each entry."""
        return np.repeat(np.arange(self.row_count, dtype=np.uint32), self.get_row_lengths())

    def get_positions_in_row(self) -> Int64Array:
        """Return the zero-based position of each entry within its row."""
        return np.arange(self.entry_count) - np.repeat(self.offsets[:-1], self.get_row_lengths())

    def get_pair_keys(self) -> Int64Array:
        """Return the `encode_pairs` key of each entry. The keys ascend if the column indices of each row do."""
        return encode_pairs(self.get_row_indices(), self.column_indices)

    def get_explicit_values(self) -> Float32Array:
        """Return `values`, with `IMPLICIT_ONES` expanded to an array of ones."""
        return self.values if len(self.values) else np.ones(self.entry_count, np.float32)

    def with_values(self, values: NDArray[np.floating]) -> CsrMatrix:
        """Return a matrix with the same sparsity pattern and the given `values`."""
        return replace(self, values=values.astype(np.float32, copy=False))

    def take_rows(self, row_indices: IntegerArray) -> CsrMatrix:
        """Return the rows at `row_indices`, in that order. The index -1 gives an empty row."""
        return self._select_entries(*self.locate_entries(row_indices))

    def locate_entries(self, row_indices: IntegerArray) -> tuple[Int64Array, Int64Array | slice]:
        """Locate the entries of the rows at `row_indices`.

        Returns:
            The offsets of a matrix of only these rows, and the indices of their entries in this matrix. Contiguous
            entries are returned as a slice, which avoids a copy.
        """
        row_starts = self.offsets[row_indices]
        row_lengths = np.where(row_indices < 0, 0, self.offsets[row_indices + 1] - row_starts)
        offsets = _compute_offsets(row_lengths)
        shifts = row_starts - offsets[:-1]
        nonempty_shifts = shifts[row_lengths > 0]
        if len(nonempty_shifts) and (nonempty_shifts == nonempty_shifts[0]).all():
            return offsets, slice(nonempty_shifts[0], nonempty_shifts[0] + offsets[-1])
        return offsets, np.arange(offsets[-1]) + np.repeat(shifts, row_lengths)

    def slice_rows(self, start: int, stop: int) -> CsrMatrix:
        """Return the rows from `start` up to `stop`, without copying their entries."""
        offsets = self.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return CsrMatrix(offsets - offsets[0], self.column_indices[entries], self.values[entries], self.column_count)

    def get_block_ranges(self) -> list[tuple[int, int]]:
        """Return (start, stop) row ranges of about `ENTRIES_PER_BLOCK` entries each."""
        return split_by_cost(self.offsets, ENTRIES_PER_BLOCK)

    def sum_rows(self, power: int = 1) -> Float64Array:
        """Return the sum of `values ** power` in each row."""
        if not len(self.values):
            return self.get_row_lengths().astype(np.float64)

        def sum_block(start: int, stop: int) -> NDArray[Any]:
            block = self.slice_rows(start, stop)
            return np.bincount(block.get_row_indices(), block.values.astype(np.float64) ** power, block.row_count)

        block_sums = (sum_block(start, stop) for start, stop in self.get_block_ranges())
        return concatenate_lazily(block_sums, self.row_count, np.float64)

    def sum_columns(self, power: int = 1) -> Float64Array:
        """Return the sum of `values ** power` in each column."""
        if not len(self.values):
            return self.count_column_entries().astype(np.float64)
        sums = np.zeros(self.column_count)
        for start in range(0, self.entry_count, ENTRIES_PER_BLOCK):
            entries = slice(start, start + ENTRIES_PER_BLOCK)
            np.add.at(sums, self.column_indices[entries], self.values[entries].astype(np.float64) ** power)
        return sums

    def scale_values(
        self, row_scales: Float64Array | None = None, column_scales: Float64Array | None = None
    ) -> CsrMatrix:
        """Return a matrix in which entry (r, c) is multiplied by `row_scales[r]` and `column_scales[c]`."""

        def scale_block(start: int, stop: int) -> NDArray[np.floating]:
            block = self.slice_rows(start, stop)
            values: NDArray[np.floating] = block.get_explicit_values()
            if row_scales is not None:
                values = values * np.repeat(row_scales[start:stop], block.get_row_lengths())
            if column_scales is not None:
                values = values * column_scales[block.column_indices]
            return values

        scaled_blocks = (scale_block(start, stop) for start, stop in self.get_block_ranges())
        return self.with_values(concatenate_lazily(scaled_blocks, self.entry_count, np.float32))

    def normalize_rows(self) -> CsrMatrix:
        """Scale each row to an L2 norm of 1, so that dot products of rows are cosine similarities."""
        return self.scale_values(compute_inverse_power(self.sum_rows(power=2), power=0.5))

    def filter_entries(self, mask: NDArray[np.bool_]) -> CsrMatrix:
        """Return a matrix of the same shape with only the entries for which `mask` is True."""
        block_ranges = self.get_block_ranges()
        if len(block_ranges) == 1:
            entry_indices = np.flatnonzero(mask)
            return self._select_entries(np.searchsorted(entry_indices, self.offsets).astype(np.int64), entry_indices)

        def count_selected_entries(start: int, stop: int) -> Int64Array:
            block_offsets = self.offsets[start : stop + 1]
            selected_indices = np.flatnonzero(mask[block_offsets[0] : block_offsets[-1]])
            return np.asarray(np.diff(np.searchsorted(selected_indices, block_offsets - block_offsets[0])))

        block_lengths = (count_selected_entries(start, stop) for start, stop in block_ranges)
        row_lengths = concatenate_lazily(block_lengths, self.row_count, np.int64)
        return self._select_entries(_compute_offsets(row_lengths), mask)

    def argsort_by_value(self) -> Int64Array:
        """Return the entry indices in stable order by row, then by descending value. Values must be positive."""
        # Positive floats have the same order as their bit patterns.
        descending_keys = _INT32_MAX - self.values.view(np.int32)
        return np.argsort(encode_pairs(self.get_row_indices(), descending_keys), kind="stable")

    def sort_by_value(self) -> CsrMatrix:
        """Return the matrix with the entries of each row sorted by descending value. Values must be positive."""
        return self._select_entries(self.offsets, self.argsort_by_value())

    def to_transposed(self) -> CsrMatrix:
        """Return the transpose. Its column indices ascend within each row."""
        offsets = _compute_offsets(self.count_column_entries())
        column_indices = np.empty_like(self.column_indices)
        values = np.empty_like(self.values)
        _transpose_entries(self.offsets, self.column_indices, self.values, offsets[:-1].copy(), column_indices, values)
        return CsrMatrix(offsets, column_indices, values, self.row_count)

    def remap_columns(self, column_mapping: IntegerArray, column_count: int) -> CsrMatrix:
        """Move column `c` to `column_mapping[c]`, or drop it if that is -1. Column indices ascend in the result."""
        filtered = self.filter_entries(column_mapping[self.column_indices] >= 0)
        column_indices = column_mapping[filtered.column_indices].astype(np.uint32)
        remapped = CsrMatrix(filtered.offsets, column_indices, filtered.values, column_count)
        return remapped._select_entries(remapped.offsets, np.argsort(remapped.get_pair_keys(), kind="stable"))

    def replace_rows(self, row_indices: IntegerArray, replacement: CsrMatrix) -> CsrMatrix:
        """Return a matrix in which row `row_indices[i]` is row `i` of `replacement`."""
        source_row_indices = np.arange(self.row_count)
        source_row_indices[row_indices] = self.row_count + np.arange(replacement.row_count)
        return CsrMatrix.stack_rows([self, replacement]).take_rows(source_row_indices)

    def _select_entries(self, offsets: Int64Array, entries: IntegerArray | NDArray[np.bool_] | slice) -> CsrMatrix:
        values = self.values[entries] if len(self.values) else IMPLICIT_ONES
        return CsrMatrix(offsets, self.column_indices[entries], values, self.column_count)


def split_by_cost(cumulative_costs: Int64Array, target_cost: int) -> list[tuple[int, int]]:
    """Split rows into at least one (start, stop) range, each with a cost of about `target_cost`.

    `cumulative_costs[r]` is the total cost of the rows before row `r`; the last element is the cost of all rows.
    """
    row_count = len(cumulative_costs) - 1
    total_cost = cumulative_costs[-1]
    if total_cost <= target_cost:
        return [(0, row_count)]
    boundaries = np.searchsorted(cumulative_costs, np.arange(target_cost, total_cost, target_cost)).tolist()
    return list(pairwise(sorted({0, *boundaries, row_count})))


def concatenate_lazily(chunks: Iterable[NDArray[Any]], total_length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Concatenate `chunks` into an array of `total_length`, holding only one chunk in memory at a time."""
    result = np.empty(total_length, dtype)
    start = 0
    for chunk in chunks:
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def encode_pairs(row_indices: IntegerArray, column_indices: IntegerArray) -> Int64Array:
    """Encode each (row, column) pair as `row << 32 | column`, which preserves their lexicographic order."""
    keys = row_indices.astype(np.int64)
    keys <<= _COLUMN_BITS
    keys |= column_indices
    return keys


def decode_pairs(keys: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the row indices and the column indices of keys from `encode_pairs`."""
    return keys >> _COLUMN_BITS, keys & _COLUMN_MASK


def compute_inverse_power(values: NDArray[np.number], power: float = 1) -> Float64Array:
    """Return `1 / values ** power`, with 0 where a value is not positive."""
    return np.power(values.astype(np.float64), -power, where=values > 0, out=np.zeros(len(values)))


def is_in_sorted(values: Int64Array, sorted_values: Int64Array) -> NDArray[np.bool_]:
    """Return whether each of `values` occurs in the ascending array `sorted_values`."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    is_member: NDArray[np.bool_] = sorted_values.take(np.searchsorted(sorted_values, values), mode="clip") == values
    return is_member


def _compute_offsets(row_lengths: IntegerArray | NDArray[np.bool_]) -> Int64Array:
    offsets = np.zeros(len(row_lengths) + 1, np.int64)
    np.cumsum(row_lengths, out=offsets[1:])
    return offsets


@jit_kernel
def _count_occurrences(indices: UInt32Array, counts: Int64Output) -> None:
    """Add the number of occurrences of each index to `counts`. Unlike `np.bincount`, it needs no int64 copy."""
    for index in indices:
        counts[index] += 1


@jit_kernel
def _count_key_runs(
    pair_keys: Int64Array, offsets: Int64Output, column_indices: UInt32Output, counts: Float32Output
) -> int:
    """Run-length encode sorted `pair_keys` as CSR arrays, and return the entry count. `offsets` must be zeroed."""
    entry_count = 0
    previous_key = -1
    for key in pair_keys:
        if key != previous_key:
            column_indices[entry_count] = key & _COLUMN_MASK
            counts[entry_count] = 0
            offsets[(key >> _COLUMN_BITS) + 1] += 1
            entry_count += 1
            previous_key = key
        counts[entry_count - 1] += 1
    for row_index in range(1, len(offsets)):
        offsets[row_index] += offsets[row_index - 1]
    return entry_count


@jit_kernel
def _transpose_entries(
    offsets: Int64Array,
    column_indices: UInt32Array,
    values: Float32Array,
    cursors: Int64Output,
    out_column_indices: UInt32Output,
    out_values: Float32Output,
) -> None:
    """Transpose by a counting sort on the column index. `cursors` starts as the row offsets of the result."""
    for row_index in range(len(offsets) - 1):
        for entry in range(np.uint64(offsets[row_index]), np.uint64(offsets[row_index + 1])):
            out_entry = np.uint64(cursors[column_indices[entry]])
            cursors[column_indices[entry]] += 1
            out_column_indices[out_entry] = row_index
            if len(values):
                out_values[out_entry] = values[entry]
