"""Selected entries of a sparse matrix product: their values, and the largest terms of their sums."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from limner.kernels.compilation import (
    Float32Array,
    Float32Output,
    Int64Array,
    Int64Output,
    UInt32Array,
    UInt32Output,
    jit_kernel,
)
from limner.kernels.csr import CsrMatrix


class ProductTerms(NamedTuple):
    """The largest terms `left[r, j] * right[j, c]` of selected product entries (r, c), with one row per entry.

    Attributes:
        inner_indices: The index `j` of each term, largest term first.
        values: The terms, padded with 0.
        counts: The total number of terms of each entry.
    """

    inner_indices: NDArray[np.uint32]
    values: Float32Array
    counts: Int64Array


def find_largest_terms(left: CsrMatrix, right: CsrMatrix, entries: CsrMatrix, max_term_count: int) -> ProductTerms:
    """Return the `max_term_count` largest terms of `left @ right` at each position where `entries` has an entry."""
    inner_indices = np.zeros((entries.entry_count, max_term_count), np.uint32)
    values = np.zeros((entries.entry_count, max_term_count), np.float32)
    counts = np.zeros(entries.entry_count, np.int64)
    entry_by_column = np.full(right.column_count, -1)
    _collect_largest_terms(
        left.offsets, left.column_indices, left.values,
        right.offsets, right.column_indices, right.values,
        entries.offsets, entries.column_indices, entry_by_column,
        max_term_count, inner_indices.ravel(), values.ravel(), counts,
    )  # fmt: skip
    return ProductTerms(inner_indices, values, counts)


def compute_dot_products(left: CsrMatrix, right: CsrMatrix, entries: CsrMatrix) -> Float32Array:
    """Return, for each entry (r, c) of `entries`, the dot product of row r of `left` and row c of `right`."""
    dot_products = np.empty(entries.entry_count, np.float32)
    dense_row = np.zeros(left.column_count, np.float32)
    _fill_dot_products(
        left.offsets, left.column_indices, left.get_explicit_values(),
        right.offsets, right.column_indices, right.get_explicit_values(),
        entries.offsets, entries.column_indices, dense_row, dot_products,
    )  # fmt: skip
    return dot_products


@jit_kernel
def _fill_dot_products(
    left_offsets: Int64Array,
    left_columns: UInt32Array,
    left_values: Float32Array,
    right_offsets: Int64Array,
    right_columns: UInt32Array,
    right_values: Float32Array,
    entry_offsets: Int64Array,
    entry_columns: UInt32Array,
    dense_row: Float32Output,
    out_values: Float32Output,
) -> None:
    """Compute the dot products by scattering each left row into `dense_row`, which is all zeros between rows."""
    for row_index in range(len(entry_offsets) - 1):
        for left_entry in range(left_offsets[row_index], left_offsets[row_index + 1]):
            dense_row[left_columns[left_entry]] = left_values[left_entry]
        for entry in range(entry_offsets[row_index], entry_offsets[row_index + 1]):
            right_row_index = entry_columns[entry]
            total = np.float32(0)
            for right_entry in range(
                np.uint64(right_offsets[right_row_index]), np.uint64(right_offsets[right_row_index + 1])
            ):
                total += dense_row[right_columns[right_entry]] * right_values[right_entry]
            out_values[entry] = total
        for left_entry in range(left_offsets[row_index], left_offsets[row_index + 1]):
            dense_row[left_columns[left_entry]] = 0


@jit_kernel
def _collect_largest_terms(
    left_offsets: Int64Array,
    left_columns: UInt32Array,
    left_values: Float32Array,
    right_offsets: Int64Array,
    right_columns: UInt32Array,
    right_values: Float32Array,
    entry_offsets: Int64Array,
    entry_columns: UInt32Array,
    entry_by_column: Int64Output,
    max_term_count: int,
    out_inner_indices: UInt32Output,
    out_values: Float32Output,
    out_counts: Int64Output,
) -> None:
    """Insert each term into the sorted slots of its entry.

    `entry_by_column` holds the latest selected entry in each column. An index below the current row's offset is stale,
    so the array needs no reset between rows.
    """
    for row_index in range(len(entry_offsets) - 1):
        for entry in range(entry_offsets[row_index], entry_offsets[row_index + 1]):
            entry_by_column[entry_columns[entry]] = entry
        for left_entry in range(left_offsets[row_index], left_offsets[row_index + 1]):
            right_row_index = left_columns[left_entry]
            weight = left_values[left_entry] if len(left_values) else np.float32(1)
            for right_entry in range(
                np.uint64(right_offsets[right_row_index]), np.uint64(right_offsets[right_row_index + 1])
            ):
                entry = entry_by_column[right_columns[right_entry]]
                if entry < entry_offsets[row_index]:
                    continue
                out_counts[entry] += 1
                inner_index = right_row_index
                term = weight * right_values[right_entry] if len(right_values) else weight
                is_shifting = False
                for slot in range(entry * max_term_count, (entry + 1) * max_term_count):
                    is_shifting = is_shifting or term > out_values[slot]
                    if is_shifting:
                        out_inner_indices[slot], inner_index = inner_index, out_inner_indices[slot]
                        out_values[slot], term = term, out_values[slot]
