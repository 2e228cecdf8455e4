"""Finds frequent itemsets, which are stored as a prefix tree with one level per itemset size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from limner.kernels.compilation import Int64Array, UInt32Output
from limner.kernels.csr import decode_pairs
from limner.kernels.itemsets import count_pairs, extend_pairs
from limner.models.association.basket_index import BasketIndex, map_item_blocks

TRIPLE_SIZE = 3

_BITS_PER_WORD = 64


@dataclass(frozen=True)
class ItemsetLevel:
    """The frequent itemsets of one size, sorted by parent and then by last item.

    Each itemset is its parent in the previous level plus one item that is more frequent than the parent's items.

    Attributes:
        parent_indices: The index of each itemset's parent.
        last_items: The added item, as an index of the `BasketIndex`.
        counts: The number of baskets that contain each itemset.
    """

    parent_indices: Int64Array
    last_items: Int64Array
    counts: Int64Array

    def __len__(self) -> int:
        return len(self.last_items)


def build_single_item_level(index: BasketIndex) -> ItemsetLevel:
    """Return the level of the frequent items themselves, whose parent is the empty set."""
    parent_indices = np.zeros(index.item_count, np.int64)
    return ItemsetLevel(parent_indices, np.arange(index.item_count), index.item_baskets.get_row_lengths())


def find_frequent_pairs(
    index: BasketIndex, min_count: int, max_pairs: int, *, stop_at_limit: bool = False
) -> tuple[ItemsetLevel, int]:
    """Find the pairs in at least `min_count` baskets, raising that threshold until at most `max_pairs` remain.

    Args:
        index: The baskets.
        min_count: The initial threshold.
        max_pairs: The maximum number of pairs.
        stop_at_limit: Whether to stop when the threshold is first raised, in which case the pairs are incomplete.

    Returns:
        The pairs, and the final threshold.
    """
    threshold = min_count

    def search_block(block: slice) -> tuple[Int64Array, UInt32Output]:
        # A thread may read `threshold` before or after it is raised. That only changes how much is filtered later.
        capacity = int(np.minimum(index.scan_costs[block] // min_count, index.item_count).sum())
        partner_counts = np.zeros(index.item_count, np.uint32)
        touched_items = np.empty(index.item_count + 1, np.uint32)
        output_keys = np.empty(capacity, np.int64)
        output_counts = np.empty(capacity, np.uint32)
        pair_count = count_pairs(
            block.start,
            block.stop,
            threshold,
            *index.get_kernel_arrays(),
            partner_counts,
            touched_items,
            output_keys,
            output_counts,
        )
        return output_keys[:pair_count], output_counts[:pair_count]

    pair_keys = np.empty(0, np.int64)
    counts = np.empty(0, np.uint32)
    for block_keys, block_counts in map_item_blocks(search_block, index.scan_costs):
        pair_keys = np.append(pair_keys, block_keys)
        counts = np.append(counts, block_counts)
        if len(counts) > max_pairs:
            highest_excess_count = int(np.partition(counts, -max_pairs - 1)[-max_pairs - 1])
            threshold = max(threshold, highest_excess_count + 1)
            is_frequent = counts >= threshold
            pair_keys = pair_keys[is_frequent]
            counts = counts[is_frequent]
            if stop_at_limit:
                break
    frequent_indices = np.flatnonzero(counts >= threshold)
    frequent_indices = frequent_indices[np.argsort(pair_keys[frequent_indices])]
    first_items, second_items = decode_pairs(pair_keys[frequent_indices])
    return ItemsetLevel(first_items, second_items, counts[frequent_indices].astype(np.int64)), threshold


def estimate_triple_search(index: BasketIndex, pairs: ItemsetLevel, min_count: int) -> tuple[Int64Array, Int64Array]:
    """Return, per item, the number of candidate triples that start with it, and the 64-bit words to test one."""
    partner_counts = np.bincount(pairs.parent_indices[pairs.counts >= min_count], minlength=index.item_count)
    triple_counts = partner_counts * (partner_counts - 1) // 2
    bitset_word_counts = (index.item_baskets.get_row_lengths() + _BITS_PER_WORD - 1) // _BITS_PER_WORD
    return triple_counts, bitset_word_counts


def find_larger_itemsets(
    index: BasketIndex, pairs: ItemsetLevel, min_count: int, max_size: int, max_itemsets: int
) -> list[ItemsetLevel] | None:
    """Extend `pairs` to the itemsets of 3 to `max_size` items that are in at least `min_count` baskets.

    Returns:
        The non-empty levels by ascending size, or None if they would hold more than `max_itemsets` itemsets.
    """
    frequent_pairs = np.flatnonzero(pairs.counts >= min_count)
    partner_offsets = np.searchsorted(pairs.parent_indices[frequent_pairs], np.arange(index.item_count + 1))
    partners = pairs.last_items[frequent_pairs].astype(np.uint32)
    triple_counts, bitset_word_counts = estimate_triple_search(index, pairs, min_count)
    # Each size takes at most one slot per partner. Slot 0 is reserved, and one more holds the current intersection.
    stack_sizes = np.diff(partner_offsets) * max_size + 2

    def search_block(block: slice) -> tuple[list[UInt32Output], Int64Array] | None:
        """Return, per itemset size, an array with the rows (parent, last item, count), and the number of itemsets."""
        partner_slots = np.zeros(index.item_count, np.uint32)
        bitsets = np.empty((stack_sizes[block] * bitset_word_counts[block]).max(initial=0), np.uint64)
        stack_items, stack_itemset_indices = np.empty((2, stack_sizes[block].max(initial=0)), np.uint32)
        stack_cursors, stack_ends, counts_by_size = np.zeros((3, max_size + 1), np.int64)
        output = np.empty((4, max_itemsets), np.uint32)
        sizes, parent_indices, last_items, counts = output
        itemset_count = extend_pairs(
            block.start, block.stop, min_count, max_size,
            *index.get_kernel_arrays(), partner_offsets, partners,
            partner_slots, bitsets, stack_items, stack_itemset_indices, stack_cursors, stack_ends, counts_by_size,
            sizes, parent_indices, last_items, counts,
        )  # fmt: skip
        if itemset_count < 0:  # The output overflowed.
            return None
        size_order = np.argsort(sizes[:itemset_count].astype(np.uint8), kind="stable")
        sorted_output = output[1:, :itemset_count].take(size_order, axis=1)
        return np.split(sorted_output, np.cumsum(counts_by_size[:-1]), axis=1), counts_by_size

    blocks_by_size: list[list[Int64Array]] = [[] for _ in range(max_size + 1)]
    total_counts_by_size = np.zeros(max_size + 1, np.int64)
    item_costs = np.where(triple_counts > 0, index.scan_costs + triple_counts * bitset_word_counts, 0)
    for block_result in map_item_blocks(search_block, item_costs):
        if block_result is None:
            return None
        itemsets_by_size, counts_by_size = block_result
        if total_counts_by_size.sum() + counts_by_size.sum() > max_itemsets:
            return None
        for size in np.flatnonzero(counts_by_size):
            # The parent indices are relative to `frequent_pairs` for triples, and to the block for larger itemsets.
            itemsets = itemsets_by_size[size].astype(np.int64)
            parent_indices, _, _ = itemsets
            if size == TRIPLE_SIZE:
                parent_indices[:] = frequent_pairs[parent_indices]
            else:
                parent_indices += total_counts_by_size[size - 1]
            blocks_by_size[size].append(itemsets)
        total_counts_by_size += counts_by_size
    return [ItemsetLevel(*np.concatenate(blocks, axis=1)) for blocks in blocks_by_size if blocks]
