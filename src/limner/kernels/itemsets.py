"""Frequent itemset counting: pairs by direct counting, larger itemsets by Eclat (Zaki, 2000).

Item indices ascend with item frequency, and each itemset is enumerated from its rarest item. The baskets are passed as
two CSR structures: `item_baskets` lists the baskets of each item, and `basket_items` the items of each basket in
ascending order. The items that are more frequent than a given item are therefore a suffix of the basket.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from limner.kernels.compilation import Int64Array, Int64Output, UInt32Array, UInt32Output, jit_inline, jit_kernel
from limner.kernels.intrinsics import count_set_bits, prefetch

UInt64Output = Annotated[NDArray[np.uint64], "uint64", "out"]

# In baskets. An offset is prefetched earlier than the items that it points to.
_OFFSET_PREFETCH_DISTANCE = 16
_ITEM_PREFETCH_DISTANCE = 8

# A bit's index in a bitset consists of its word's index and its position in that 64-bit word.
_WORD_INDEX_SHIFT = 6
_BIT_POSITION_MASK = 63


@jit_kernel
def count_pairs(
    start_item: int, stop_item: int, min_count: int,
    item_offsets: Int64Array, item_baskets: UInt32Array, basket_offsets: Int64Array, basket_items: UInt32Array,
    pair_counts: UInt32Output, touched_items: UInt32Output,
    out_pairs: Int64Output, out_counts: UInt32Output,
) -> int:  # fmt: skip
    """Write the pairs that occur in at least `min_count` baskets as `first << 32 | second`, and return their count.

    The first item ranges from `start_item` up to `stop_item`. `pair_counts` is scratch space that is all zeros before
    and after the call. `touched_items` needs one element more than there are items, for its branchless append.
    """
    out_count = 0
    for first_item in range(start_item, stop_item):
        touched_count = 0
        for occurrence in range(item_offsets[first_item], item_offsets[first_item + 1]):
            entry = _find_last_basket_entry(occurrence, item_baskets, basket_offsets, basket_items)
            while basket_items[np.uint64(entry)] != first_item:
                second_item = basket_items[np.uint64(entry)]
                touched_items[np.uint64(touched_count)] = second_item
                touched_count += pair_counts[second_item] == 0
                pair_counts[second_item] += 1
                entry -= 1
        for index in range(touched_count):
            second_item = touched_items[index]
            if pair_counts[second_item] >= min_count:
                out_pairs[out_count] = first_item << 32 | second_item
                out_counts[out_count] = pair_counts[second_item]
                out_count += 1
            pair_counts[second_item] = 0
    return out_count


@jit_kernel
def extend_pairs(
    start_item: int, stop_item: int, min_count: int, max_size: int,
    item_offsets: Int64Array, item_baskets: UInt32Array, basket_offsets: Int64Array, basket_items: UInt32Array,
    pair_offsets: Int64Array, pair_items: UInt32Array,
    item_slots: UInt32Output, stack_bitsets: UInt64Output, stack_items: UInt32Output, stack_indices: UInt32Output,
    level_cursors: Int64Output, level_ends: Int64Output, counts_by_size: Int64Output,
    out_sizes: UInt32Output, out_parents: UInt32Output, out_items: UInt32Output, out_counts: UInt32Output,
) -> int:  # fmt: skip
    """Write the itemsets of 3 to `max_size` items that occur in at least `min_count` baskets.

    `pair_offsets` and `pair_items` hold the frequent pairs as CSR. An itemset is written as a parent itemset plus one
    item. Itemsets of one size are written in (parent, item) order, and a parent is an index into that order; the parent
    of a triple is an index into `pair_items`. `counts_by_size` counts the itemsets of each size.

    The depth-first search keeps a stack of itemsets, each with its last item, its index, and a bitset. The bitset
    covers only the baskets of the first item, which keeps it short. The unvisited itemsets of size `s` are in the slots
    from `level_cursors[s]` up to `level_ends[s]`. `item_slots` maps the second item of a pair to its stack slot and is
    otherwise 0, so slot 0 absorbs the bits of all other items.

    Returns:
        The number of itemsets written, or -1 if the output arrays are too small.
    """
    out_count = 0
    for first_item in range(start_item, stop_item):
        first_pair = pair_offsets[first_item]
        stack_top = pair_offsets[first_item + 1] - first_pair + 1
        if stack_top < 3:  # slot 0 and fewer than two pairs
            continue
        basket_count = item_offsets[first_item + 1] - item_offsets[first_item]
        word_count = (basket_count + _BIT_POSITION_MASK) >> _WORD_INDEX_SHIFT  # rounds up
        for word in range(stack_top * word_count):
            stack_bitsets[np.uint64(word)] = 0
        for slot in range(1, stack_top):
            stack_items[slot] = pair_items[first_pair + slot - 1]
            stack_indices[slot] = first_pair + slot - 1
            item_slots[stack_items[slot]] = slot
        for basket in range(basket_count):
            occurrence = item_offsets[first_item] + basket
            entry = _find_last_basket_entry(occurrence, item_baskets, basket_offsets, basket_items)
            while basket_items[np.uint64(entry)] != first_item:
                second_item = basket_items[np.uint64(entry)]
                word_index = np.uint64(item_slots[second_item] * word_count + (basket >> _WORD_INDEX_SHIFT))
                stack_bitsets[word_index] |= np.uint64(1) << np.uint64(basket & _BIT_POSITION_MASK)
                entry -= 1
        for slot in range(1, stack_top):
            item_slots[stack_items[slot]] = 0

        size = 2
        level_cursors[size] = 1
        level_ends[size] = stack_top
        while size >= 2:
            parent = level_cursors[size]
            stack_top = level_ends[size]
            if parent + 1 >= stack_top:
                size -= 1
                continue
            level_cursors[size] += 1
            for sibling in range(parent + 1, level_ends[size]):
                support_count = _intersect_bitsets(
                    stack_bitsets, parent * word_count, sibling * word_count, stack_top * word_count, word_count
                )
                if support_count >= min_count:
                    if out_count == len(out_items):
                        return -1
                    out_sizes[out_count] = size + 1
                    out_parents[out_count] = stack_indices[parent]
                    out_items[out_count] = stack_items[sibling]
                    out_counts[out_count] = support_count
                    stack_items[stack_top] = stack_items[sibling]
                    stack_indices[stack_top] = counts_by_size[size + 1]
                    counts_by_size[size + 1] += 1
                    out_count += 1
                    stack_top += 1
            if size + 1 < max_size:
                level_cursors[size + 1] = level_ends[size]
                level_ends[size + 1] = stack_top
                size += 1
    return out_count


@jit_inline
def _find_last_basket_entry(
    occurrence: int, item_baskets: UInt32Array, basket_offsets: Int64Array, basket_items: UInt32Array
) -> int:
    """Return the index in `basket_items` of the last item of the basket `item_baskets[occurrence]`.

    Baskets are scattered in memory, so the upcoming ones are prefetched.
    """
    if occurrence + _OFFSET_PREFETCH_DISTANCE < len(item_baskets):
        prefetch(basket_offsets, item_baskets[np.uint64(occurrence + _OFFSET_PREFETCH_DISTANCE)] + 1)
        upcoming_basket = item_baskets[np.uint64(occurrence + _ITEM_PREFETCH_DISTANCE)]
        prefetch(basket_items, basket_offsets[np.uint64(upcoming_basket + 1)] - 1)
    return basket_offsets[np.uint64(item_baskets[np.uint64(occurrence)] + 1)] - 1  # type: ignore[no-any-return]


@jit_inline
def _intersect_bitsets(
    bitsets: UInt64Output, left_start: int, right_start: int, out_start: int, word_count: int
) -> int:
    """Write the intersection of two bitsets of `word_count` words at `out_start`, and return its cardinality."""
    cardinality = 0
    for word in range(word_count):
        intersection = bitsets[np.uint64(left_start + word)] & bitsets[np.uint64(right_start + word)]
        bitsets[np.uint64(out_start + word)] = intersection
        cardinality += np.int64(count_set_bits(intersection))  # type: ignore[assignment]
    return cardinality
