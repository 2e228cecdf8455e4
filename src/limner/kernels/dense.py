"""Sparse-dense matrix multiplication, and top-N selection from dense score matrices."""

import numpy as np
from numpy.typing import NDArray

from limner.kernels.compilation import (
    Float32Array,
    Float32Output,
    Float64Array,
    Int64Array,
    UInt32Array,
    jit_inline,
    jit_kernel,
)
from limner.kernels.csr import CsrMatrix
from limner.kernels.sparse_product import compact_rows
from limner.kernels.sparse_product_loop import allocate_selection_scratch, select_dense_rows

DenseMatrix = NDArray[np.float32]


def multiply_dense(
    sparse: CsrMatrix, dense: DenseMatrix, out: DenseMatrix | None = None, out_scale: float = 0.0
) -> DenseMatrix:
    """Compute `out = sparse @ dense + out_scale * out`, and return `out`, which is allocated if it is None.

    Each column of the result is bitwise independent of the other columns of `dense`.
    """
    column_count = dense.shape[1]
    if out is None:
        out = np.empty((sparse.row_count, column_count), np.float32)
    _multiply_sparse_by_dense(
        sparse.offsets, sparse.column_indices, sparse.get_explicit_values(),
        dense.ravel(), column_count, out_scale, out.ravel(),
    )  # fmt: skip
    return out


def select_top_dense(
    scores: DenseMatrix, n: int, excluded: CsrMatrix, column_mask: Float64Array, first_column: int = 0
) -> CsrMatrix:
    """Return the `n` largest positive entries of each row, in descending order. Ties go to the lower column index.

    Args:
        scores: The score matrix. It is overwritten.
        n: The maximum number of entries per row.
        excluded: For each row, the columns to leave out.
        column_mask: 1 for each allowed column of `scores` and 0 for the others. If it is empty, all are allowed.
        first_column: The column of `excluded` that corresponds to column 0 of `scores`.
    """
    if len(column_mask):
        scores *= column_mask.astype(np.float32)
    column_count = scores.shape[1]
    result = CsrMatrix.allocate_rows(np.full(excluded.row_count, min(n, column_count)), column_count)
    row_lengths = np.zeros(excluded.row_count, np.int64)
    selection_scratch = allocate_selection_scratch(column_count)
    select_dense_rows(
        scores.ravel(), column_count, first_column,
        excluded.offsets, excluded.column_indices, selection_scratch,
        result.offsets, result.column_indices, result.values, row_lengths,
    )  # fmt: skip
    return compact_rows(result, row_lengths)


@jit_kernel
def add_scaled(total: Float32Output, values: Float32Array, scale: float) -> None:
    """Compute `total += scale * values` in one pass, without a temporary array."""
    for index in range(len(total)):
        total[index] += np.float32(scale) * values[index]


@jit_kernel
def _multiply_sparse_by_dense(
    offsets: Int64Array,
    columns: UInt32Array,
    values: Float32Array,
    dense: Float32Array,
    column_count: int,
    out_scale: float,
    out: Float32Output,
) -> None:
    """Multiply row-major arrays. Four dense rows are added at a time, which quarters the loads and stores of `out`."""
    for row_index in range(len(offsets) - 1):
        entry = offsets[row_index]
        stop = offsets[row_index + 1]
        if column_count == 1:  # the sum can stay in a register
            initial_value = np.float32(out_scale) * out[row_index] if out_scale else np.float32(0)
            out[row_index] = _add_dot_product(columns[entry:stop], values[entry:stop], dense, initial_value)
            continue
        out_row = out[row_index * column_count : (row_index + 1) * column_count]
        for column in range(column_count):
            out_row[column] = np.float32(out_scale) * out_row[column] if out_scale else np.float32(0)
        while entry + 4 <= stop:
            row0 = dense[columns[entry] * column_count :]
            row1 = dense[columns[entry + 1] * column_count :]
            row2 = dense[columns[entry + 2] * column_count :]
            row3 = dense[columns[entry + 3] * column_count :]
            weight0 = values[entry]
            weight1 = values[entry + 1]
            weight2 = values[entry + 2]
            weight3 = values[entry + 3]
            for column in range(column_count):
                # Keep this as one statement. If it is split, LLVM unrolls the loop further, and it runs 25% slower.
                out_row[column] += (weight0 * row0[column] + weight1 * row1[column]) + (
                    weight2 * row2[column] + weight3 * row3[column]
                )
            entry += 4
        for remaining_entry in range(entry, stop):
            dense_row = dense[columns[remaining_entry] * column_count :]
            weight = values[remaining_entry]
            for column in range(column_count):
                out_row[column] += weight * dense_row[column]


@jit_inline
def _add_dot_product(columns: UInt32Array, values: Float32Array, vector: Float32Array, total: np.float32) -> np.float32:
    """Return `total` plus a sparse-dense dot product, summed in the same order as `_multiply_sparse_by_dense`."""
    unrolled_length = len(columns) & -4  # rounds down to a multiple of 4
    for start in range(0, unrolled_length, 4):
        indices = columns[start:]
        weights = values[start:]
        first_pair = weights[0] * vector[indices[0]] + weights[1] * vector[indices[1]]
        second_pair = weights[2] * vector[indices[2]] + weights[3] * vector[indices[3]]
        total += first_pair + second_pair
    for entry in range(unrolled_length, len(columns)):
        total += values[entry] * vector[columns[entry]]
    return total
