"""An index of the frequent items in baskets, for counting itemsets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from limner.common.threads import get_thread_count, map_in_threads
from limner.kernels.compilation import Int64Array, UInt32Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.kernels.sparse_product_loop import count_additions

ResultT = TypeVar("ResultT")

_MIN_OPERATIONS_PER_BLOCK = 500_000  # A smaller block costs more to hand to a thread than to process.
_MAX_OPERATIONS_PER_BLOCK = 4_000_000  # This bounds the number of pairs that one block can find.
_BLOCKS_PER_THREAD = 8


@dataclass(frozen=True)
class BasketIndex:
    """The baskets restricted to frequent items, which are indexed by ascending frequency.

    Attributes:
        item_columns: Each frequent item's column in the original basket matrix.
        item_baskets: Frequent items by baskets.
        basket_items: Baskets by frequent items, with ascending columns.
        scan_costs: For each frequent item, the total length of its baskets.
    """

    item_columns: Int64Array
    item_baskets: CsrMatrix
    basket_items: CsrMatrix
    scan_costs: Int64Array

    @classmethod
    def from_baskets(cls, baskets: CsrMatrix, min_count: int) -> BasketIndex:
        """Index the items that occur in at least `min_count` baskets."""
        item_counts = baskets.count_column_entries()
        columns_by_frequency = np.argsort(item_counts, kind="stable")
        frequency_ranks = np.empty(baskets.column_count, np.uint32)
        frequency_ranks[columns_by_frequency] = np.arange(baskets.column_count)
        infrequent_count = int(np.count_nonzero(item_counts < min_count))
        reindexed_baskets = CsrMatrix(
            baskets.offsets, frequency_ranks.take(baskets.column_indices), IMPLICIT_ONES, baskets.column_count
        )
        item_baskets = reindexed_baskets.to_transposed().slice_rows(infrequent_count, baskets.column_count)
        basket_items = item_baskets.to_transposed()
        scan_costs = np.empty(item_baskets.row_count, np.int64)
        count_additions(item_baskets.offsets, item_baskets.column_indices, basket_items.offsets, scan_costs)
        return cls(columns_by_frequency[infrequent_count:], item_baskets, basket_items, scan_costs)

    @property
    def item_count(self) -> int:
        """The number of frequent items."""
        return len(self.item_columns)

    def get_kernel_arrays(self) -> tuple[Int64Array, UInt32Array, Int64Array, UInt32Array]:
        """Return the offsets and column indices of both matrices, in the order that the itemset kernels take."""
        return (
            self.item_baskets.offsets,
            self.item_baskets.column_indices,
            self.basket_items.offsets,
            self.basket_items.column_indices,
        )


def map_item_blocks(search_block: Callable[[slice], ResultT], item_costs: Int64Array) -> Iterator[ResultT]:
    """Call `search_block` in threads on ranges of items with similar total `item_costs`. Results come in order."""
    item_count = len(item_costs)
    cumulative_costs = np.concatenate(([0], np.cumsum(item_costs)))
    block_cost = int(cumulative_costs[-1]) // (_BLOCKS_PER_THREAD * get_thread_count())
    block_cost = min(max(block_cost, _MIN_OPERATIONS_PER_BLOCK), _MAX_OPERATIONS_PER_BLOCK)
    block_ends = np.flatnonzero(np.diff(cumulative_costs // block_cost)) + 1
    boundaries = [0, *block_ends[block_ends < item_count].tolist(), item_count]
    blocks = [slice(start, stop) for start, stop in pairwise(boundaries)]
    return map_in_threads(search_block, blocks) if len(blocks) > 1 else map(search_block, blocks)
