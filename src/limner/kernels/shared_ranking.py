"""Top-N selection from a single item ranking that all users share."""

import numpy as np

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
from limner.kernels.csr import CsrMatrix
from limner.kernels.sparse_product import compact_rows

_EXCLUDED_FOR_ALL_ROWS = 0xFFFFFFFF


def select_top_from_ranking(
    ranking: UInt32Array,
    scores: Float32Array,
    starts: Int64Array,
    strides: Int64Array,
    n: int,
    excluded: CsrMatrix,
    item_mask: Float64Array,
) -> CsrMatrix:
    """Return, for each row of `excluded`, the first `n` eligible items of a strided traversal of `ranking`.

    At each step, row `r` visits the item `ranking[(starts[r] + step * strides[r]) % len(ranking)]`.

    Args:
        ranking: Item indices.
        scores: The score of the item visited at each step.
        starts: The first position in `ranking` for each row.
        strides: The stride of each row. It must be coprime with `len(ranking)`, so that no item is visited twice.
        n: The maximum number of items per row.
        excluded: For each row, the items to skip.
        item_mask: 0 for each item that all rows skip. It may be empty.
    """
    result = CsrMatrix.allocate_rows(np.full(excluded.row_count, min(n, len(ranking))), excluded.column_count)
    row_lengths = np.zeros(excluded.row_count, np.int64)
    exclusion_stamps = np.zeros(excluded.column_count, np.uint32)
    exclusion_stamps[np.flatnonzero(item_mask == 0)] = _EXCLUDED_FOR_ALL_ROWS
    _traverse_ranking(
        ranking, scores, starts, strides,
        excluded.offsets, excluded.column_indices, exclusion_stamps,
        result.offsets, result.column_indices, result.values, row_lengths,
    )  # fmt: skip
    return compact_rows(result, row_lengths)


@jit_kernel
def _traverse_ranking(
    ranking: UInt32Array,
    scores: Float32Array,
    starts: Int64Array,
    strides: Int64Array,
    excluded_offsets: Int64Array,
    excluded_items: UInt32Array,
    exclusion_stamps: UInt32Output,
    out_offsets: Int64Array,
    out_items: UInt32Output,
    out_scores: Float32Output,
    out_lengths: Int64Output,
) -> None:
    """Fill the output rows. `exclusion_stamps[item]` is 1 + the last row that excluded it, so it needs no reset."""
    for row_index in range(len(out_lengths)):
        for entry in range(excluded_offsets[row_index], excluded_offsets[row_index + 1]):
            excluded_item = excluded_items[entry]
            exclusion_stamps[excluded_item] = max(exclusion_stamps[excluded_item], row_index + 1)
        out_entry = out_offsets[row_index]
        position = starts[row_index]
        for step in range(len(ranking)):
            if out_entry == out_offsets[row_index + 1]:
                break
            if exclusion_stamps[ranking[position]] <= row_index:
                out_items[out_entry] = ranking[position]
                out_scores[out_entry] = scores[step]
                out_entry += 1
            position = (position + strides[row_index]) % len(ranking)
        out_lengths[row_index] = out_entry - out_offsets[row_index]
