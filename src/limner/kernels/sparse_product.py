"""Sparse matrix multiplication that keeps the top N entries per row, for both similarities and recommendations."""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features

from limner.common.engines import get_current_engine
from limner.common.i18n import Message
from limner.common.progress import track_progress
from limner.common.threads import get_thread_count, map_in_threads
from limner.kernels.compilation import (
    Float32Output,
    Float64Array,
    Int64Array,
    Int64Output,
    UInt8Array,
    UInt32Array,
    UInt32Output,
    jit_kernel,
)
from limner.kernels.csr import CsrMatrix, split_by_cost
from limner.kernels.sparse_product_loop import (
    TILE_WIDTH,
    allocate_selection_scratch,
    count_additions,
    find_long_rows,
    multiply_rows,
    pack_rows,
)

NO_SCALING: Float64Array = np.empty(0)
"""Row or column scales that leave all values unchanged."""

# Costs are measured in additions.
_FIXED_COST_PER_ROW = 200
_MIN_BLOCK_COST = 500_000  # dispatching a smaller block to a thread costs more than computing it
_MAX_BLOCK_COST = 200_000_000  # keeps the progress bar and Ctrl-C responsive
_BLOCKS_PER_THREAD = 16
_TASKS_PER_WORKER = 2
# A binary row with at least one entry per this many columns is faster to add as a bitmask. AVX-512 has a lower
# break-even density, because it applies bitmasks natively.
_MAX_COLUMNS_PER_PACKED_ENTRY = 24 if get_host_cpu_features().get("avx512f") else 8

_BITS_PER_BYTE = 8
_DEFAULT_PROGRESS_TITLE = Message("Ranking items")


class _Operands(NamedTuple):
    """The arrays that all tasks of a distributed `multiply_top_n` share."""

    left: CsrMatrix
    right: CsrMatrix
    excluded: CsrMatrix
    row_scales: Float64Array
    column_scales: Float64Array


class _PackedRows(NamedTuple):
    """The long rows of a binary right operand as bitmasks. See `find_long_rows` and `pack_rows`."""

    slots: UInt32Array
    row_count: int
    bitmasks: UInt8Array


class _ThreadBuffers(NamedTuple):
    """The scratch arrays of `multiply_rows` for one thread."""

    accumulator: Float32Output
    scores: Float32Output
    touched_columns: UInt32Output
    selection_scratch: UInt32Output
    deferred_slots: UInt32Output
    deferred_weights: Float32Output


def multiply_top_n(
    left: CsrMatrix,
    right: CsrMatrix,
    n: int,
    excluded: CsrMatrix,
    *,
    row_scales: Float64Array = NO_SCALING,
    column_scales: Float64Array = NO_SCALING,
    sort_rows: bool = True,
    title: str = _DEFAULT_PROGRESS_TITLE,
    distribute: bool = False,
) -> CsrMatrix:
    """Return the `n` largest positive entries in each row of `left @ right`. Ties go to the lower column index.

    The full product is never materialized: memory use is the result plus a few dense rows per thread. Each row is
    summed by one thread in a fixed order, so the result does not depend on the thread count.

    Args:
        left: The left operand.
        right: The right operand.
        n: The maximum number of entries per row.
        excluded: For each row, the columns to leave out of the result.
        row_scales: Factors for the rows of the product. They are applied only together with `column_scales`.
        column_scales: Factors for the columns of the product, applied before the selection.
        sort_rows: Whether to sort the entries of each row by descending value.
        title: The title of the progress bar.
        distribute: Whether to distribute blocks of rows over the workers of the current engine, if it has several.
    """
    addition_counts = np.empty(left.row_count, np.int64)
    count_additions(left.offsets, left.column_indices, right.offsets, addition_counts)
    if distribute and (engine := get_current_engine()).worker_count > 1:
        row_ranges = _split_rows(addition_counts, _TASKS_PER_WORKER * engine.worker_count)
        if len(row_ranges) > 1:
            get_operands = engine.broadcast_value(_Operands(left, right, excluded, row_scales, column_scales))
            run_task = partial(_multiply_row_range, get_operands, n, sort_rows)
            return CsrMatrix.stack_rows(list(engine.map_tasks(run_task, row_ranges, title)))

    result = CsrMatrix.allocate_rows(np.minimum(addition_counts, min(n, right.column_count)), right.column_count)
    row_lengths = np.zeros(left.row_count, np.int64)
    packed_rows = _pack_long_rows(left, right)
    thread_state = threading.local()

    def multiply_block(row_range: tuple[int, int]) -> None:
        if not hasattr(thread_state, "buffers"):
            thread_state.buffers = _allocate_buffers(right.column_count, packed_rows.row_count)
        buffers: _ThreadBuffers = thread_state.buffers
        start_row, stop_row = row_range
        multiply_rows(
            start_row, stop_row,
            left.offsets, left.column_indices, left.values,
            right.offsets, right.column_indices, right.values, packed_rows.slots, packed_rows.bitmasks,
            row_scales, column_scales,
            excluded.offsets, excluded.column_indices,
            addition_counts, sort_rows,
            buffers.accumulator, buffers.scores, buffers.touched_columns, buffers.selection_scratch,
            buffers.deferred_slots, buffers.deferred_weights,
            result.offsets, result.column_indices, result.values, row_lengths,
        )  # fmt: skip

    block_count = max(_BLOCKS_PER_THREAD * get_thread_count(), int(addition_counts.sum()) // _MAX_BLOCK_COST)
    row_ranges = _split_rows(addition_counts, block_count)
    if len(row_ranges) == 1:
        multiply_block(row_ranges[0])
    else:
        list(track_progress(map_in_threads(multiply_block, row_ranges), title, len(row_ranges)))
    return compact_rows(result, row_lengths)


def compact_rows(matrix: CsrMatrix, row_lengths: Int64Array) -> CsrMatrix:
    """Truncate the rows of a preallocated `matrix` to `row_lengths`, overwriting its arrays."""
    entry_count = _compact_entries(matrix.offsets, row_lengths, matrix.column_indices, matrix.values)
    column_indices = matrix.column_indices[:entry_count]
    return CsrMatrix(matrix.offsets, column_indices, matrix.values[:entry_count], matrix.column_count)


def _multiply_row_range(
    get_operands: Callable[[], _Operands],
    n: int,
    sort_rows: bool,
    row_range: tuple[int, int],
) -> CsrMatrix:
    """Compute one task of a distributed `multiply_top_n`."""
    left, right, excluded, row_scales, column_scales = get_operands()
    start, stop = row_range
    return multiply_top_n(
        left.slice_rows(start, stop),
        right,
        n,
        excluded.slice_rows(start, stop),
        row_scales=row_scales[start:stop],
        column_scales=column_scales,
        sort_rows=sort_rows,
    )


def _split_rows(addition_counts: Int64Array, max_block_count: int) -> list[tuple[int, int]]:
    """Split the rows into at most `max_block_count` ranges of about equal cost."""
    cumulative_costs = np.concatenate(([0], np.cumsum(addition_counts + _FIXED_COST_PER_ROW)))
    target_cost = max(int(cumulative_costs[-1]) // max_block_count + 1, _MIN_BLOCK_COST)
    return split_by_cost(cumulative_costs, target_cost)


def _pack_long_rows(left: CsrMatrix, right: CsrMatrix) -> _PackedRows:
    """Pack the long rows of `right` that `left` may reference. Nothing is packed if `right` has explicit values."""
    tile_count = -(-right.column_count // TILE_WIDTH)  # ceiling division
    padded_width = tile_count * TILE_WIDTH
    packable_row_count = 0 if len(right.values) else right.row_count
    slots, long_row_indices = np.zeros((2, packable_row_count), np.uint32)
    if left.entry_count < right.row_count:
        candidate_row_indices = left.column_indices
    else:
        candidate_row_indices = np.arange(right.row_count, dtype=np.uint32)
    min_length = padded_width // _MAX_COLUMNS_PER_PACKED_ENTRY
    long_row_count = find_long_rows(candidate_row_indices, right.offsets, min_length, slots, long_row_indices)
    bitmasks = np.zeros(long_row_count * padded_width // _BITS_PER_BYTE, np.uint8)
    pack_rows(long_row_indices[:long_row_count], right.offsets, right.column_indices, bitmasks)
    return _PackedRows(slots, long_row_count, bitmasks)


def _allocate_buffers(column_count: int, packed_row_count: int) -> _ThreadBuffers:
    return _ThreadBuffers(
        accumulator=np.zeros(column_count + TILE_WIDTH, np.float32)[:column_count],  # padded to a whole tile
        scores=np.empty(column_count, np.float32),
        touched_columns=np.empty(column_count + 1, np.uint32),
        selection_scratch=allocate_selection_scratch(column_count),
        deferred_slots=np.empty(packed_row_count, np.uint32),
        deferred_weights=np.empty(packed_row_count, np.float32),
    )


@jit_kernel
def _compact_entries(
    offsets: Int64Output, row_lengths: Int64Array, column_indices: UInt32Output, values: Float32Output
) -> int:
    """Move the first `row_lengths[r]` entries of each row together, update `offsets`, and return the entry count."""
    entry_count = 0
    for row_index in range(len(row_lengths)):
        old_start = offsets[row_index]
        offsets[row_index] = entry_count
        if old_start != entry_count:
            for position in range(row_lengths[row_index]):
                column_indices[np.uint64(entry_count + position)] = column_indices[np.uint64(old_start + position)]
                values[np.uint64(entry_count + position)] = values[np.uint64(old_start + position)]
        entry_count += row_lengths[row_index]
    offsets[len(row_lengths)] = entry_count
    return entry_count
