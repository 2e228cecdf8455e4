"""Batched string lookup in an open-addressing hash table, with prefetching to hide memory latency."""

import numpy as np

from limner.kernels.compilation import Int64Output, UInt8Array, UInt32Array, jit_inline, jit_kernel
from limner.kernels.intrinsics import prefetch

_STRINGS_PER_BLOCK = 128
_MAX_INLINE_BYTES = 7
_FNV_PRIME = 1099511628211
_FIBONACCI_MULTIPLIER = np.int64(-7046029254386353131)  # 2^64 divided by the golden ratio


@jit_inline
def _compute_key(offsets: UInt32Array, data: UInt8Array, string_index: int) -> np.int64:
    """Return a nonzero key: a short string packed into a positive integer, or a negative hash of a longer one."""
    key = np.int64(1)  # the leading 1 distinguishes strings that differ only in leading zero bytes
    start = np.uint64(offsets[np.uint64(string_index)])
    stop = np.uint64(offsets[np.uint64(string_index + 1)])
    if stop - start <= _MAX_INLINE_BYTES:
        for index in range(start, stop):
            key = key << 8 | np.int64(data[index])
        return key
    for index in range(start, stop):
        key = (key ^ np.int64(data[index])) * _FNV_PRIME
    return key | -(1 << 63)  # sets the sign bit


@jit_inline
def _compute_slot(key: np.int64, table_length: int) -> np.int64:
    """Return the even index in the table at which probing for `key` starts."""
    # Fibonacci hashing. `table_length` is a power of 2, so the mask takes the remainder and clears the lowest bit.
    mixed_key = key * _FIBONACCI_MULTIPLIER
    return ((mixed_key ^ (mixed_key >> 32)) * _FIBONACCI_MULTIPLIER >> 32) & (table_length - 2)


@jit_kernel
def find_string_indices(
    known_offsets: UInt32Array,
    known_data: UInt8Array,
    table: Int64Output,
    query_offsets: UInt32Array,
    query_data: UInt8Array,
    insert_missing: bool,
    out_indices: Int64Output,
) -> None:
    """Write, for each query string, the index of its first occurrence among the known strings, or -1.

    Strings are passed as Arrow offset and data buffers. The slots of a block of queries are prefetched while their keys
    are computed, so the lookups rarely wait for memory.

    `table` holds (key, index) pairs, and its length is a power of 2. To build it, pass a zeroed `table`, the known
    strings as the queries, and `insert_missing=True`.
    """
    for block_start in range(0, len(out_indices), _STRINGS_PER_BLOCK):
        block_stop = min(block_start + _STRINGS_PER_BLOCK, len(out_indices))
        for string_index in range(block_start, block_stop):
            out_indices[string_index] = _compute_key(
                query_offsets, query_data, string_index
            )  # temporarily holds the key
            prefetch(table, _compute_slot(out_indices[string_index], len(table)))
        for string_index in range(block_start, block_stop):
            key = out_indices[string_index]
            match_index = np.int64(-1)
            slot = _compute_slot(key, len(table))
            while table[slot] != 0 and match_index < 0:
                if table[slot] == key:
                    match_index = table[slot + 1]
                    if key < 0:  # hashes can collide, so compare the bytes
                        query_start = np.int64(query_offsets[string_index])
                        known_start = np.int64(known_offsets[match_index])
                        length = np.int64(query_offsets[string_index + 1]) - query_start
                        differs = np.int64(known_offsets[match_index + 1]) - known_start != length
                        for index in range(0 if differs else length):
                            differs |= query_data[query_start + index] != known_data[known_start + index]
                        match_index = np.int64(-1) if differs else match_index
                slot = (slot + 2) & (len(table) - 1)  # the next pair, wrapping around at the end
            if insert_missing and match_index < 0:
                table[slot] = key
                table[slot + 1] = string_index
                match_index = np.int64(string_index)
            out_indices[string_index] = match_index
