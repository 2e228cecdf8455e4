"""One half-iteration of implicit alternating least squares (ALS), solved by the conjugate gradient method."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from limner.common.engines import get_current_engine
from limner.common.i18n import Message
from limner.common.threads import get_thread_count, map_in_threads
from limner.kernels.compilation import (
    Float32Array,
    Float32Output,
    Int64Array,
    UInt32Array,
    allow_fastmath,
    jit_inline,
    jit_kernel,
)
from limner.kernels.csr import CsrMatrix, split_by_cost
from limner.kernels.dense import DenseMatrix

_MIN_ENTRIES_PER_BLOCK = 10_000
_BLOCKS_PER_THREAD = 8
_CONVERGED_SQUARED_RESIDUAL = 1e-16
_SCRATCH_ROW_COUNT = 3  # the residual, the search direction and a matrix-vector product


def solve_rows(
    extra_confidence: CsrMatrix, fixed_factors: DenseMatrix, factors: DenseMatrix, iteration_count: int
) -> None:
    """Update each row x of `factors` in place toward the solution of (I + Σ e y yᵀ) x = Σ (1 + e) y.

    Args:
        extra_confidence: The sums for row x run over the same row of this matrix. Its values e are confidences minus 1,
            and its column indices select the rows y of `fixed_factors`.
        fixed_factors: Whitened factors, whose Gram matrix is the identity. That removes a matrix product from every
            iteration, and preconditions the system.
        factors: The initial guess, overwritten with the result.
        iteration_count: The maximum number of conjugate gradient iterations.
    """
    factor_count = factors.shape[1]

    def solve_block(row_range: tuple[int, int]) -> None:
        start_row, stop_row = row_range
        scratch = np.empty(_SCRATCH_ROW_COUNT * factor_count, np.float32)
        _run_conjugate_gradient(
            start_row, stop_row,
            extra_confidence.offsets, extra_confidence.column_indices, extra_confidence.values,
            fixed_factors.ravel(), iteration_count, scratch, factors.ravel(),
        )  # fmt: skip

    entry_count = extra_confidence.entry_count
    block_count = min(_BLOCKS_PER_THREAD * get_thread_count(), entry_count // _MIN_ENTRIES_PER_BLOCK + 1)
    boundaries = np.searchsorted(extra_confidence.offsets, np.arange(1, block_count) * entry_count // block_count)
    row_ranges = list(pairwise([0, *boundaries.tolist(), extra_confidence.row_count]))
    if block_count == 1:
        solve_block(row_ranges[0])
    else:
        list(map_in_threads(solve_block, row_ranges))


def create_row_solver(extra_confidence: CsrMatrix) -> Callable[[DenseMatrix, DenseMatrix, int], None]:
    """Return `solve_rows` bound to `extra_confidence`, for repeated calls on the current engine.

    If the engine has several workers, `extra_confidence` is broadcast once, and each worker solves one block of rows.
    """
    engine = get_current_engine()
    if engine.worker_count == 1 or extra_confidence.entry_count < _MIN_ENTRIES_PER_BLOCK:
        return partial(solve_rows, extra_confidence)
    get_extra_confidence = engine.broadcast_value(extra_confidence)
    row_ranges = split_by_cost(extra_confidence.offsets, extra_confidence.entry_count // engine.worker_count + 1)

    def solve_distributed(fixed_factors: DenseMatrix, factors: DenseMatrix, iteration_count: int) -> None:
        tasks = [(start, factors[start:stop]) for start, stop in row_ranges]
        solve_task = partial(_solve_task, get_extra_confidence, engine.broadcast_value(fixed_factors), iteration_count)
        solutions = engine.map_tasks(solve_task, tasks, Message("Updating factors"))
        for (_, factor_block), solution in zip(tasks, solutions, strict=True):
            factor_block[:] = solution

    return solve_distributed


def _solve_task(
    get_extra_confidence: Callable[[], CsrMatrix],
    get_fixed_factors: Callable[[], DenseMatrix],
    iteration_count: int,
    task: tuple[int, DenseMatrix],
) -> DenseMatrix:
    start_row, initial_factors = task
    factors = initial_factors.copy()  # a task may be retried, so it must not modify its input
    extra_confidence = get_extra_confidence().slice_rows(start_row, start_row + len(factors))
    solve_rows(extra_confidence, get_fixed_factors(), factors, iteration_count)
    return factors


@jit_kernel
@allow_fastmath
def _run_conjugate_gradient(
    start_row: int,
    stop_row: int,
    offsets: Int64Array,
    column_indices: UInt32Array,
    extra_confidence: Float32Array,
    fixed_factors: Float32Array,
    iteration_count: int,
    scratch: Float32Output,
    factors: Float32Output,
) -> None:
    """Run `solve_rows` on a range of rows. The factor matrices and `scratch` are flattened in row-major order."""
    factor_count = len(scratch) // _SCRATCH_ROW_COUNT
    residual = scratch[:factor_count]
    direction = scratch[factor_count : 2 * factor_count]
    product = scratch[2 * factor_count :]
    for row_index in range(start_row, stop_row):
        solution = factors[row_index * factor_count : (row_index + 1) * factor_count]
        row_columns = column_indices[offsets[row_index] : offsets[row_index + 1]]
        row_confidence = extra_confidence[offsets[row_index] : offsets[row_index + 1]]
        _apply_system_matrix(solution, row_columns, row_confidence, fixed_factors, np.float32(1), product)
        squared_residual = np.float32(0)
        for factor in range(factor_count):
            residual[factor] = direction[factor] = -product[factor]
            squared_residual += product[factor] * product[factor]
        for _ in range(iteration_count):
            if squared_residual < _CONVERGED_SQUARED_RESIDUAL:
                break
            _apply_system_matrix(direction, row_columns, row_confidence, fixed_factors, np.float32(0), product)
            curvature = np.float32(0)
            for factor in range(factor_count):
                curvature += direction[factor] * product[factor]
            step_size = squared_residual / curvature
            previous_squared_residual = squared_residual
            squared_residual = np.float32(0)
            for factor in range(factor_count):
                solution[factor] += step_size * direction[factor]
                residual[factor] -= step_size * product[factor]
                squared_residual += residual[factor] * residual[factor]
            for factor in range(factor_count):
                direction[factor] = residual[factor] + squared_residual / previous_squared_residual * direction[factor]


@jit_inline
@allow_fastmath
def _apply_system_matrix(
    vector: Float32Array,
    columns: UInt32Array,
    extra_confidence: Float32Array,
    fixed_factors: Float32Array,
    target: np.float32,
    out: Float32Array,
) -> None:
    """Compute out = v + Σ (e (y·v) - target (1 + e)) y, where v is `vector`.

    With `target` 0 this is A v, and with `target` 1 it is A v - b. Four rows y are processed at a time, which shares
    the loads of `vector` and the stores to `out`. An incomplete last group repeats its last row with weight 0.
    """
    factor_count = len(vector)
    last_entry = len(columns) - 1
    zero = np.float32(0)
    for factor in range(factor_count):
        out[factor] = vector[factor]
    for entry0 in range(0, len(columns), 4):
        entry1 = min(entry0 + 1, last_entry)
        entry2 = min(entry0 + 2, last_entry)
        entry3 = min(entry0 + 3, last_entry)
        row0 = fixed_factors[columns[entry0] * factor_count :]
        row1 = fixed_factors[columns[entry1] * factor_count :]
        row2 = fixed_factors[columns[entry2] * factor_count :]
        row3 = fixed_factors[columns[entry3] * factor_count :]
        dot0 = dot1 = dot2 = dot3 = zero
        for factor in range(factor_count):
            dot0 = dot0 + row0[factor] * vector[factor]
            dot1 = dot1 + row1[factor] * vector[factor]
            dot2 = dot2 + row2[factor] * vector[factor]
            dot3 = dot3 + row3[factor] * vector[factor]
        weight0 = extra_confidence[entry0] * (dot0 - target) - target
        weight1 = extra_confidence[entry1] * (dot1 - target) - target if entry1 > entry0 else zero
        weight2 = extra_confidence[entry2] * (dot2 - target) - target if entry2 > entry1 else zero
        weight3 = extra_confidence[entry3] * (dot3 - target) - target if entry3 > entry2 else zero
        for factor in range(factor_count):
            out[factor] += (
                weight0 * row0[factor] + weight1 * row1[factor] + weight2 * row2[factor] + weight3 * row3[factor]
            )
