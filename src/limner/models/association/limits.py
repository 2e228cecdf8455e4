"""Bounds the itemset search: by raising the minimum support or, for `all_rules`, by raising an error."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from limner.common.i18n import Message, Option, PluralMessage
from limner.errors import LimitExceededError
from limner.kernels.csr import CsrMatrix
from limner.models.association.basket_index import BasketIndex
from limner.models.association.itemsets import (
    TRIPLE_SIZE,
    ItemsetLevel,
    build_single_item_level,
    estimate_triple_search,
    find_frequent_pairs,
    find_larger_itemsets,
)

MAX_EXHAUSTIVE_RESULTS = 2_000_000
"""For `all_rules`, the maximum number of itemsets of two or more items, and likewise of rules."""
MAX_PAIRS = 300_000
MAX_CANDIDATE_TRIPLES = 200_000
"""The maximum number of triples that are tested, whether or not they are frequent."""
MAX_OPERATIONS = 500_000_000
"""The maximum number of increments when counting pairs, and likewise of 64-bit words when testing triples."""
OPERATIONS_PER_ENTRY = 50
"""Pair counting may always take this many increments per basket item, so many ordinary baskets never hit the limit."""


class BoundedItemsets(NamedTuple):
    """The frequent itemsets of up to three items, with the minimum counts that pairs and triples had to reach."""

    basket_index: BasketIndex
    levels: list[ItemsetLevel]
    pair_min_count: int
    triple_min_count: int


def find_all_itemsets(baskets: CsrMatrix, min_count: int) -> tuple[BasketIndex, list[ItemsetLevel]]:
    """Find every itemset that is in at least `min_count` baskets.

    Raises:
        LimitExceededError: If there are more than `MAX_EXHAUSTIVE_RESULTS`.
    """
    index = BasketIndex.from_baskets(baskets, min_count)
    pairs, pair_min_count = find_frequent_pairs(index, min_count, MAX_EXHAUSTIVE_RESULTS, stop_at_limit=True)
    larger_levels = None
    if pair_min_count == min_count:
        # An itemset of this size has more subsets than the limit, so no larger one is ever needed.
        max_size = MAX_EXHAUSTIVE_RESULTS.bit_length() + 1
        larger_levels = find_larger_itemsets(index, pairs, min_count, max_size, MAX_EXHAUSTIVE_RESULTS - len(pairs))
    if larger_levels is None:
        raise create_limit_error(Message("itemsets"), min_count)
    return index, [build_single_item_level(index), pairs, *larger_levels]


def find_bounded_itemsets(baskets: CsrMatrix, min_count: int) -> BoundedItemsets:
    """Find the itemsets of up to three items, raising `min_count` as far as the limits require."""
    index = BasketIndex.from_baskets(baskets, min_count)
    item_min_count = _find_item_min_count(index, min_count)
    if item_min_count > min_count:
        index = BasketIndex.from_baskets(baskets, item_min_count)
    pairs, pair_min_count = find_frequent_pairs(index, item_min_count, MAX_PAIRS)

    def is_within_limits(threshold: int) -> bool:
        triple_counts, bitset_word_counts = estimate_triple_search(index, pairs, threshold)
        operation_count = triple_counts @ bitset_word_counts
        return bool(triple_counts.sum() <= MAX_CANDIDATE_TRIPLES and operation_count <= MAX_OPERATIONS)

    thresholds = range(pairs.counts.max(initial=0) + 1)
    triple_min_count = bisect_left(thresholds, True, lo=pair_min_count, key=is_within_limits)
    triple_levels = find_larger_itemsets(index, pairs, triple_min_count, TRIPLE_SIZE, MAX_CANDIDATE_TRIPLES) or []
    levels = [build_single_item_level(index), pairs, *triple_levels]
    return BoundedItemsets(index, levels, pair_min_count, triple_min_count)


def create_limit_error(result_kind: str, min_count: int) -> LimitExceededError:
    """Return the error for too many results of `all_rules`. `result_kind` is a plural noun, such as "rules"."""
    message = PluralMessage(
        "More than {limit:,} {results} reach the minimum support of {count:,} basket, which exceeds the limit.",
        "More than {limit:,} {results} reach the minimum support of {count:,} baskets, which exceeds the limit.",
        limit=MAX_EXHAUSTIVE_RESULTS,
        results=result_kind,
        count=min_count,
    )
    hint = Message(
        "Raise {support_option}, or omit {all_rules_option} to get only the strongest rules.",
        support_option=Option("min_support"),
        all_rules_option=Option("all_rules"),
    )
    return LimitExceededError(message, hint=hint, parameter="min_support", value=min_count)


def _find_item_min_count(index: BasketIndex, min_count: int) -> int:
    """Return the lowest item threshold, from `min_count` up, at which counting pairs is within the limit.

    A basket of L frequent items takes L² / 2 increments, so very large baskets must drop their rarer items.
    """
    max_operations = max(MAX_OPERATIONS, OPERATIONS_PER_ENTRY * index.item_baskets.entry_count)
    if index.scan_costs.sum() // 2 <= max_operations:
        return min_count
    item_counts = index.item_baskets.get_row_lengths()

    def is_within_limit(threshold: int) -> bool:
        first_frequent_item = int(np.searchsorted(item_counts, threshold))
        basket_sizes = index.item_baskets.slice_rows(first_frequent_item, index.item_count).count_column_entries()
        return bool(basket_sizes @ basket_sizes // 2 <= max_operations)

    highest_item_count = item_counts[-1]  # The items are indexed by ascending frequency.
    return bisect_left(range(highest_item_count + 1), True, lo=min_count, key=is_within_limit)
