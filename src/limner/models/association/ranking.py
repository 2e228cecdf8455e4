"""Sorts the pruned rules, and limits their number."""

import numpy as np

from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.csr import IntegerArray, decode_pairs, encode_pairs
from limner.models.association.candidates import AssociationRules

MAX_RULES = 100_000
RESERVED_RULES_PER_ITEM = 10
"""Above `MAX_RULES`, this many of the rules with each single-item antecedent have priority over all other rules."""
REPEATED_CONSEQUENT_DISCOUNT = 0.25


def rank_rules(rules: AssociationRules, strengths: Float64Array) -> Int64Array:
    """Return the indices of at most `MAX_RULES` rules, sorted by descending score.

    score = strength / (1 + REPEATED_CONSEQUENT_DISCOUNT * the number of stronger rules with the same consequent)

    The discount keeps one consequent from filling the top of the ranking.
    """
    rule_indices = np.argsort(-strengths, kind="stable")
    stronger_rule_counts = _count_previous_occurrences(rules.consequents[rule_indices])
    scores = strengths[rule_indices] / (1 + REPEATED_CONSEQUENT_DISCOUNT * stronger_rule_counts)
    if len(rule_indices) > MAX_RULES:
        # Priority 0 is the strongest rule of each single-item antecedent, 1 is its second strongest, and so on.
        priorities = np.full(len(rule_indices), RESERVED_RULES_PER_ITEM)
        antecedents = rules.antecedents
        single_item_positions = np.flatnonzero(antecedents.get_row_lengths()[rule_indices] == 1)
        antecedent_items = antecedents.column_indices[antecedents.offsets[rule_indices[single_item_positions]]]
        ranks_within_item = _count_previous_occurrences(antecedent_items)
        priorities[single_item_positions] = np.minimum(ranks_within_item, RESERVED_RULES_PER_ITEM)
        selected_positions = np.lexsort((-scores, priorities))[:MAX_RULES]
        rule_indices = rule_indices[selected_positions]
        scores = scores[selected_positions]
    return rule_indices[np.argsort(-scores, kind="stable")]


def _count_previous_occurrences(items: IntegerArray) -> Int64Array:
    """Return, for each element of `items`, how many earlier elements are equal to it."""
    positions = np.arange(len(items))
    _, positions_by_item = decode_pairs(np.sort(encode_pairs(items, positions)))
    item_counts = np.bincount(items)
    group_starts = np.cumsum(item_counts) - item_counts
    previous_counts = np.empty(len(items), np.int64)
    previous_counts[positions_by_item] = positions - np.repeat(group_starts, item_counts)
    return previous_counts
