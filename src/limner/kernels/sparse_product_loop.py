"""The kernels of `multiply_top_n`: Gustavson's row-by-row sparse product, fused with top-N selection.

Each row is summed into a dense accumulator that stays in cache and is all zeros between rows. Positive floats have the
same order as their bit patterns, so the top entries are selected among integers, by counting with SIMD instructions.
A heap would cause frequent branch mispredictions.

The long rows of a binary right operand are packed into bitmasks, and added one SIMD register at a time after the
other rows.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from limner.kernels.compilation import (
    Float32Array,
    Float32Output,
    Float64Array,
    Int64Array,
    Int64Output,
    UInt8Array,
    UInt8Output,
    UInt32Array,
    UInt32Output,
    jit_inline,
    jit_kernel,
)
from limner.kernels.intrinsics import prefetch

TILE_WIDTH = 256
"""The number of accumulator columns that fit in the SIMD registers."""

_Int32Array = NDArray[np.int32]
_unsigned: Any = np.uint64  # Numba omits the negative-index check for an unsigned index

# A row with more than column_count / _DENSE_ROW_DIVISOR additions scans the whole accumulator instead of tracking the
# columns that it touches.
_DENSE_ROW_DIVISOR = 3
_ENTRIES_PER_CACHE_LINE = 16
_MAX_PREFETCHED_ENTRIES = 7 * _ENTRIES_PER_CACHE_LINE
_PREFETCH_DISTANCE = 4  # in rows of the right operand
_FLOATS_PER_VECTOR = 16
_INT32_MAX = 0x7FFFFFFF

_SCRATCH_SECTION_COUNT = 3  # candidate scores, candidate columns and temporary values
_LANE_ALIGNMENT = 32  # a power of 2, so that the lanes fill whole SIMD registers
_THRESHOLD_TOLERANCE_DIVISOR = 8  # the first threshold may admit n / 8 extra lanes, which ends the bisection earlier


def allocate_selection_scratch(column_count: int) -> UInt32Output:
    """Allocate the `selection_scratch` of `multiply_rows` and `select_dense_rows`."""
    section_length = column_count + 1  # a branchless append writes one element past the last one
    return np.empty(_SCRATCH_SECTION_COUNT * section_length, np.uint32)


@jit_kernel
def count_additions(
    left_offsets: Int64Array, left_columns: UInt32Array, right_offsets: Int64Array, addition_counts: Int64Output
) -> None:
    """Count the additions that each row of the product needs, which is also an upper bound on its entry count."""
    for row_index in range(len(addition_counts)):
        addition_count = 0
        for right_row_index in left_columns[left_offsets[row_index] : left_offsets[row_index + 1]]:
            addition_count += right_offsets[right_row_index + _unsigned(1)] - right_offsets[right_row_index]
        addition_counts[row_index] = addition_count


@jit_kernel
def find_long_rows(
    candidate_row_indices: UInt32Array,
    offsets: Int64Array,
    min_length: int,
    slots: UInt32Output,
    long_row_indices: UInt32Output,
) -> int:
    """Write the distinct candidates with at least `min_length` entries to `long_row_indices`; return their count.

    `slots` must be zeroed; it receives the one-based position of each long row. If it is empty, no row is selected.
    """
    long_row_count = 0
    for row_index in candidate_row_indices[: len(candidate_row_indices) if len(slots) else 0]:
        if (offsets[row_index + _unsigned(1)] - offsets[row_index] >= min_length) & (slots[row_index] == 0):
            long_row_indices[long_row_count] = row_index
            slots[row_index] = long_row_count + 1
            long_row_count += 1
    return long_row_count


@jit_kernel
def pack_rows(long_row_indices: UInt32Array, offsets: Int64Array, columns: UInt32Array, bitmasks: UInt8Output) -> None:
    """Set a bit in `bitmasks` for each entry of the long rows. Bits are laid out by tile, then slot, then column."""
    for slot, row_index in enumerate(long_row_indices):
        for column in columns[offsets[row_index] : offsets[row_index + 1]]:
            bit_index = (column // TILE_WIDTH * len(long_row_indices) + slot) * TILE_WIDTH + column % TILE_WIDTH
            bitmasks[_unsigned(bit_index >> 3)] |= 1 << (bit_index & 7)  # the quotient and remainder by 8 bits


@jit_kernel
def multiply_rows(
    start_row: int,
    stop_row: int,
    left_offsets: Int64Array,
    left_columns: UInt32Array,
    left_values: Float32Array,
    right_offsets: Int64Array,
    right_columns: UInt32Array,
    right_values: Float32Array,
    slots: UInt32Array,
    bitmasks: UInt8Array,
    row_scales: Float64Array,
    column_scales: Float64Array,
    excluded_offsets: Int64Array,
    excluded_columns: UInt32Array,
    addition_counts: Int64Array,
    sort_rows: bool,
    accumulator: Float32Output,
    scores: Float32Output,
    touched_columns: UInt32Output,
    selection_scratch: UInt32Output,
    deferred_slots: UInt32Output,
    deferred_weights: Float32Output,
    out_offsets: Int64Array,
    out_columns: UInt32Output,
    out_scores: Float32Output,
    out_lengths: Int64Output,
) -> None:
    """Compute the product rows from `start_row` up to `stop_row`, and write the top entries of each.

    Row `r` receives at most `out_offsets[r + 1] - out_offsets[r]` entries; `out_lengths` receives the actual number.
    `slots` and `bitmasks` come from `find_long_rows` and `pack_rows`. The arrays from `accumulator` to
    `deferred_weights` are scratch space. `accumulator` must be zeroed, and its buffer padded to a whole tile.
    """
    column_count = len(accumulator)
    tile_count = -(-column_count // TILE_WIDTH)  # ceiling division
    for row_index in range(start_row, stop_row):
        is_dense = addition_counts[row_index] * _DENSE_ROW_DIVISOR > column_count
        score_count = 0
        deferred_count = 0
        mean_right_length = addition_counts[row_index] // max(left_offsets[row_index + 1] - left_offsets[row_index], 1)
        prefetch_length = min(mean_right_length, _MAX_PREFETCHED_ENTRIES)
        for entry in range(left_offsets[row_index], left_offsets[row_index + 1]):
            right_row_index = left_columns[_unsigned(entry)]
            weight = left_values[_unsigned(entry)] if len(left_values) else np.float32(1)
            if is_dense and deferred_count < len(deferred_slots) and slots[right_row_index]:
                deferred_slots[_unsigned(deferred_count)] = slots[right_row_index] - 1
                deferred_weights[_unsigned(deferred_count)] = weight
                deferred_count += 1
                continue
            if entry + _PREFETCH_DISTANCE < len(left_columns):
                prefetch_start = right_offsets[left_columns[_unsigned(entry + _PREFETCH_DISTANCE)]]
                for index in range(prefetch_start, prefetch_start + prefetch_length + 1, _ENTRIES_PER_CACHE_LINE):
                    prefetch(right_columns, index)
                    if len(right_values):
                        prefetch(right_values, index)
            start = _unsigned(right_offsets[right_row_index])
            stop = _unsigned(right_offsets[right_row_index + _unsigned(1)])
            if is_dense:
                _accumulate_row(accumulator, right_columns, right_values, start, stop, weight)
            else:
                score_count = _accumulate_row_and_track_columns(
                    accumulator, right_columns, right_values, start, stop, weight, touched_columns, score_count
                )
        for tile in range(tile_count if deferred_count else 0):
            _add_masked_weights(
                accumulator[tile * TILE_WIDTH :],
                bitmasks[len(bitmasks) // tile_count * tile :],
                deferred_slots[:deferred_count],
                deferred_weights,
            )
        for column in excluded_columns[excluded_offsets[row_index] : excluded_offsets[row_index + 1]]:
            accumulator[column] = 0
        row_scale = row_scales[row_index] if len(row_scales) else 1.0
        if is_dense:
            score_count = column_count
            _flush_all_columns(accumulator, row_scale, column_scales, scores)
        else:
            _flush_touched_columns(accumulator, touched_columns[:score_count], row_scale, column_scales, scores)
        top_columns = out_columns[out_offsets[row_index] : out_offsets[row_index + 1]]
        top_bits = out_scores[out_offsets[row_index] : out_offsets[row_index + 1]].view(np.int32)
        score_bits = scores[:score_count].view(np.int32)
        score_columns = touched_columns[: 0 if is_dense else score_count]
        length = _select_top_scores(score_bits, score_columns, selection_scratch.view(np.int32), top_columns, top_bits)
        if sort_rows:
            _sort_by_score(top_columns[:length], top_bits[:length])
        out_lengths[row_index] = length


@jit_kernel
def select_dense_rows(
    scores: Float32Output,
    column_count: int,
    first_column: int,
    excluded_offsets: Int64Array,
    excluded_columns: UInt32Array,
    selection_scratch: UInt32Output,
    out_offsets: Int64Array,
    out_columns: UInt32Output,
    out_scores: Float32Output,
    out_lengths: Int64Output,
) -> None:
    """Write the sorted top entries of each row of the row-major matrix `scores`, as `multiply_rows` does.

    Column 0 of `scores` corresponds to `first_column` in `excluded_columns`. Excluded scores are overwritten with 0.
    """
    for row_index in range(len(out_lengths)):
        row_scores = scores[row_index * column_count : (row_index + 1) * column_count]
        for column in excluded_columns[excluded_offsets[row_index] : excluded_offsets[row_index + 1]]:
            if _unsigned(column - first_column) < column_count:  # a negative difference wraps, and also fails
                row_scores[_unsigned(column - first_column)] = 0
        top_columns = out_columns[out_offsets[row_index] : out_offsets[row_index + 1]]
        top_bits = out_scores[out_offsets[row_index] : out_offsets[row_index + 1]].view(np.int32)
        no_columns = selection_scratch[:0]
        length = _select_top_scores(
            row_scores.view(np.int32), no_columns, selection_scratch.view(np.int32), top_columns, top_bits
        )
        _sort_by_score(top_columns[:length], top_bits[:length])
        out_lengths[row_index] = length


# The two accumulation loops are unrolled by hand, because their body is so short that loop overhead matters. The
# columns of a row are distinct, so four loads may precede four stores, which the compiler cannot prove.
@jit_inline
def _accumulate_row(
    accumulator: Float32Array, columns: UInt32Array, values: Float32Array, start: int, stop: int, weight: np.float32
) -> None:
    """Add `weight` times the entries from `start` up to `stop` to `accumulator`."""
    while start + _unsigned(4) <= stop:
        column0, column1, column2, column3 = _load_four(columns, start)
        term0, term1, term2, term3 = _compute_four_terms(values, start, weight)
        sum0 = accumulator[column0] + term0
        sum1 = accumulator[column1] + term1
        sum2 = accumulator[column2] + term2
        sum3 = accumulator[column3] + term3
        accumulator[column0] = sum0
        accumulator[column1] = sum1
        accumulator[column2] = sum2
        accumulator[column3] = sum3
        start += _unsigned(4)
    for entry in range(start, stop):
        accumulator[columns[entry]] += weight * values[entry] if len(values) else weight


@jit_inline
def _accumulate_row_and_track_columns(
    accumulator: Float32Array,
    columns: UInt32Array,
    values: Float32Array,
    start: int,
    stop: int,
    weight: np.float32,
    touched_columns: UInt32Array,
    touched_count: int,
) -> int:
    """Like `_accumulate_row`, but append new columns to `touched_columns`, and return the new `touched_count`."""
    while start + _unsigned(4) <= stop:
        column0, column1, column2, column3 = _load_four(columns, start)
        term0, term1, term2, term3 = _compute_four_terms(values, start, weight)
        previous0 = accumulator[column0]
        previous1 = accumulator[column1]
        previous2 = accumulator[column2]
        previous3 = accumulator[column3]
        accumulator[column0] = previous0 + term0
        accumulator[column1] = previous1 + term1
        accumulator[column2] = previous2 + term2
        accumulator[column3] = previous3 + term3
        touched_count = _append_if_new(touched_columns, touched_count, column0, previous0)
        touched_count = _append_if_new(touched_columns, touched_count, column1, previous1)
        touched_count = _append_if_new(touched_columns, touched_count, column2, previous2)
        touched_count = _append_if_new(touched_columns, touched_count, column3, previous3)
        start += _unsigned(4)
    for entry in range(start, stop):
        column = columns[entry]
        touched_count = _append_if_new(touched_columns, touched_count, column, accumulator[column])
        accumulator[column] += weight * values[entry] if len(values) else weight
    return touched_count


@jit_inline
def _load_four(array: NDArray[Any], start: int) -> tuple[Any, Any, Any, Any]:
    return array[start], array[start + _unsigned(1)], array[start + _unsigned(2)], array[start + _unsigned(3)]


@jit_inline
def _compute_four_terms(values: Float32Array, start: int, weight: np.float32) -> tuple[Any, Any, Any, Any]:
    if not len(values):
        return weight, weight, weight, weight
    value0, value1, value2, value3 = _load_four(values, start)
    return weight * value0, weight * value1, weight * value2, weight * value3


@jit_inline
def _append_if_new(touched_columns: UInt32Array, touched_count: int, column: int, previous_sum: np.float32) -> int:
    """Append without a branch: always write `column`, but advance the count only if `previous_sum` is 0."""
    touched_columns[_unsigned(touched_count)] = column
    return touched_count + int(np.float32(previous_sum).view(np.int32) == 0)


# Scaling in float64 and rounding once keeps mathematically equal scores equal, so that they tie.
@jit_inline
def _flush_all_columns(
    accumulator: Float32Array, row_scale: float, column_scales: Float64Array, scores: Float32Array
) -> None:
    """Write the scaled `accumulator` to `scores`, and reset it to zeros."""
    for column in range(len(accumulator)):
        total = accumulator[column]
        scores[column] = total * (row_scale * column_scales[column]) if len(column_scales) else total
        accumulator[column] = 0


@jit_inline
def _flush_touched_columns(
    accumulator: Float32Array,
    touched_columns: UInt32Array,
    row_scale: float,
    column_scales: Float64Array,
    scores: Float32Array,
) -> None:
    """Like `_flush_all_columns`, but `scores[i]` receives the score of column `touched_columns[i]`."""
    for index in range(len(touched_columns)):
        column = touched_columns[index]
        total = accumulator[column]
        scores[index] = total * (row_scale * column_scales[column]) if len(column_scales) else total
        accumulator[column] = 0


@jit_inline
def _select_top_scores(
    score_bits: _Int32Array,
    score_columns: UInt32Array,
    scratch: _Int32Array,
    top_columns: UInt32Array,
    top_bits: _Int32Array,
) -> int:
    """Fill `top_columns` and `top_bits` with the highest positive scores, unsorted, and return their count.

    `score_bits` holds float32 bit patterns. `score_columns` gives the column of each score; if it is empty, the column
    is the score's index. Ties go to the lower column.
    """
    n = len(top_columns)
    score_count = len(score_bits)
    if n == 0:
        return 0
    section_length = len(scratch) // _SCRATCH_SECTION_COUNT
    candidate_bits = scratch[:section_length]
    candidate_columns = scratch[section_length : 2 * section_length]
    temporary = scratch[2 * section_length :]

    # Reduce the scores to the maxima of interleaved lanes. The n-th highest maximum is a lower bound on the top n
    # scores, so only the lanes that reach it need a second pass.
    balanced_lane_count = int((2.0 * n * score_count) ** 0.5)  # balances the costs of the bisection and the second pass
    aligned_lane_count = (balanced_lane_count + _LANE_ALIGNMENT - 1) & -_LANE_ALIGNMENT
    lane_count = min(score_count, aligned_lane_count)
    lane_maxima = temporary[:lane_count]
    for lane in range(lane_count):
        lane_maxima[lane] = score_bits[lane]
    for start in range(lane_count, score_count, lane_count):
        chunk = score_bits[start : start + lane_count]
        for lane in range(len(chunk)):
            lane_maxima[lane] = max(lane_maxima[lane], chunk[lane])
    threshold = _find_threshold(lane_maxima, n, n // _THRESHOLD_TOLERANCE_DIVISOR)
    selected_lanes = lane_maxima  # overwritten in place
    selected_lane_count = 0
    for lane in range(lane_count):
        is_selected = lane_maxima[lane] >= threshold
        selected_lanes[_unsigned(selected_lane_count)] = lane
        selected_lane_count += is_selected
    candidate_count = 0
    for start in range(0, score_count, lane_count):
        for lane in selected_lanes[:selected_lane_count]:
            score_index = _unsigned(start + lane)
            if score_index >= score_count:
                break
            candidate_bits[_unsigned(candidate_count)] = score_bits[score_index]
            candidate_columns[_unsigned(candidate_count)] = (
                score_columns[score_index] if len(score_columns) else np.uint32(score_index)
            )
            candidate_count += score_bits[score_index] >= threshold

    # Find the exact threshold, and the highest column that may tie with it.
    max_tied_column = _INT32_MAX
    if candidate_count > n:
        threshold = _find_threshold(candidate_bits[:candidate_count], n, 0)
        tied_count = 0
        remaining_count = n
        for index in range(candidate_count):
            # Subtracting reverses the order, so `_find_threshold` selects the lowest columns.
            temporary[_unsigned(tied_count)] = _INT32_MAX - candidate_columns[index]
            tied_count += candidate_bits[index] == threshold
            remaining_count -= candidate_bits[index] > threshold
        if tied_count > remaining_count:
            max_tied_column -= _find_threshold(temporary[:tied_count], remaining_count, 0)
    length = 0
    for index in range(candidate_count):
        if length == n:
            break
        score = candidate_bits[index]
        column = candidate_columns[index]
        top_bits[_unsigned(length)] = score
        top_columns[_unsigned(length)] = column
        length += (score > threshold) | ((score == threshold) & (column <= max_tied_column))
    return length


@jit_inline
def _find_threshold(values: _Int32Array, target_count: int, tolerance: int) -> int:
    """Bisect for a positive threshold that `target_count` to `target_count + tolerance` of `values` reach.

    More values reach it only if they equal it, and fewer only if fewer are positive.
    """
    minimum = np.int32(_INT32_MAX)
    maximum = np.int32(0)
    for index in range(len(values)):
        minimum = min(minimum, values[index])
        maximum = max(maximum, values[index])
    lower_bound = max(1, int(minimum))
    upper_bound = int(maximum)
    while lower_bound < upper_bound:
        midpoint = np.int32((lower_bound + upper_bound + 1) >> 1)
        count = np.int32(0)
        for index in range(len(values)):
            count = np.int32(count + np.int32(values[index] >= midpoint))
        if target_count <= count <= target_count + tolerance:
            return int(midpoint)
        if count > target_count:
            lower_bound = int(midpoint)
        else:
            upper_bound = int(midpoint) - 1
    return lower_bound


@jit_inline
def _sort_by_score(columns: UInt32Array, score_bits: _Int32Array) -> None:
    """Shell sort by descending score, then ascending column. On short input it reduces to insertion sort."""
    gap = 1
    while gap * 9 < len(score_bits):  # Knuth's gap sequence: 1, 4, 13, 40 and so on
        gap = gap * 3 + 1
    while gap:
        for start in range(gap, len(score_bits)):
            column = columns[start]
            score = score_bits[start]
            index = start
            while index >= gap:
                previous = _unsigned(index - gap)
                if (score_bits[previous] > score) | ((score_bits[previous] == score) & (columns[previous] < column)):
                    break
                columns[_unsigned(index)] = columns[previous]
                score_bits[_unsigned(index)] = score_bits[previous]
                index -= gap
            columns[_unsigned(index)] = column
            score_bits[_unsigned(index)] = score
        gap //= 3


@intrinsic  # type: ignore[untyped-decorator]
def _add_masked_weights(_typing_context: Any, accumulator: Any, bitmasks: Any, slots: Any, weights: Any) -> Any:
    """For each `i`, add `weights[i]` to the elements of `accumulator` whose bit is set in mask `slots[i]`.

    Each mask in `bitmasks` has `TILE_WIDTH` bits. The tile of `accumulator` stays in SIMD registers during the loop.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        accumulator_array, bitmask_array, slot_array, weight_array = (
            context.make_array(array_type)(context, builder, argument)
            for array_type, argument in zip(signature.args, arguments, strict=True)
        )
        vector_count = TILE_WIDTH // _FLOATS_PER_VECTOR
        int32 = ir.IntType(32)
        float_vector = ir.VectorType(ir.FloatType(), _FLOATS_PER_VECTOR)
        bit_vector = ir.VectorType(ir.IntType(1), _FLOATS_PER_VECTOR)
        tile_mask_type = ir.ArrayType(ir.IntType(_FLOATS_PER_VECTOR), vector_count)
        tile = builder.bitcast(accumulator_array.data, float_vector.as_pointer())
        masks = builder.bitcast(bitmask_array.data, tile_mask_type.as_pointer())
        addresses = [builder.gep(tile, [int32(index)]) for index in range(vector_count)]
        registers = [cgutils.alloca_once_value(builder, builder.load(address, align=4)) for address in addresses]
        with cgutils.for_range(builder, slot_array.nitems) as loop:
            slot = builder.load(builder.gep(slot_array.data, [loop.index]))
            weight = builder.load(builder.gep(weight_array.data, [loop.index]))
            first_lane = builder.insert_element(float_vector(None), weight, int32(0))
            zero_indices = ir.VectorType(int32, _FLOATS_PER_VECTOR)(None)
            broadcast_weight = builder.shuffle_vector(first_lane, first_lane, zero_indices)
            for index, register in enumerate(registers):
                mask = builder.bitcast(builder.load(builder.gep(masks, [slot, int32(index)])), bit_vector)
                sums = builder.load(register)
                builder.store(builder.select(mask, builder.fadd(sums, broadcast_weight), sums), register)
        for address, register in zip(addresses, registers, strict=True):
            builder.store(builder.load(register), address, align=4)

    return numba.void(accumulator, bitmasks, slots, weights), generate_code
