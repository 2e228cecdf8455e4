"""Mines association rules: baskets that contain the antecedent (`left`) tend to contain the consequent (`right`).

support = baskets with both sides / all baskets
confidence = baskets with both sides / baskets with the antecedent
lift = confidence / the fraction of all baskets with the consequent
"""

from fractions import Fraction

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, join_sentences
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix
from limner.models.association import limits
from limner.models.association.baskets import Baskets
from limner.models.association.candidates import AssociationRules, generate_candidate_rules
from limner.models.association.ranking import rank_rules
from limner.models.association.strength import compute_confidence_lower_bound, compute_rule_strength
from limner.models.association.thresholds import meets_min_ratio, parse_min_confidence, parse_min_support

ALL_RULES_MIN_SUPPORT = 0.001
ALL_RULES_MIN_CONFIDENCE = 0.5
DEFAULT_MIN_SUPPORT_COUNT = 5


def mine_rules(
    baskets: Baskets, min_support: float | None = None, min_confidence: float | None = None, all_rules: bool = False
) -> pa.Table:
    """Return the association rules with one consequent item, with the best first.

    Args:
        baskets: The baskets to mine.
        min_support: A fraction of the baskets or, if it is above 1, a number of baskets.
        min_confidence: A fraction.
        all_rules: Whether to return every rule that reaches both thresholds. By default redundant rules are pruned,
            and the minimum support is raised if the search would be too large.

    Returns:
        A table with the columns left, right, count, support, confidence and lift. Its schema metadata has `baskets`,
        their number, and `method`, which describes the rules and the thresholds that were used.

    Raises:
        InvalidParameterError: If a threshold is out of range.
        LimitExceededError: If `all_rules` would give too many itemsets or rules.
    """
    basket_items = baskets.basket_items
    basket_count = basket_items.row_count
    if min_support is None:
        min_support = ALL_RULES_MIN_SUPPORT if all_rules else DEFAULT_MIN_SUPPORT_COUNT
    if min_confidence is None and all_rules:
        min_confidence = ALL_RULES_MIN_CONFIDENCE
    min_count = parse_min_support(min_support, basket_count)
    confidence_threshold = Fraction(0) if min_confidence is None else parse_min_confidence(min_confidence)
    find_rules = _find_all_rules if all_rules else _find_pruned_rules
    rules, method = find_rules(basket_items, min_count, confidence_threshold)

    confidence, lift = _compute_confidence_and_lift(rules, basket_items)
    item_ids = baskets.item_ids.cast(pa.string())
    antecedent_ids = item_ids.take(rules.antecedents.column_indices)
    columns = {
        "left": pa.ListArray.from_arrays(rules.antecedents.offsets.astype(np.int32), antecedent_ids),
        "right": item_ids.take(rules.consequents),
        "count": rules.counts,
        "support": rules.counts / basket_count,
        "confidence": confidence,
        "lift": lift,
    }
    return pa.table(columns, metadata={"baskets": str(basket_count), "method": str(method)})


def _find_all_rules(basket_items: CsrMatrix, min_count: int, min_confidence: Fraction) -> tuple[AssociationRules, str]:
    """Return every rule that reaches both thresholds, sorted by lift and then by count, with a description."""
    index, levels = limits.find_all_itemsets(basket_items, _clip_min_count(min_count, basket_items))
    rule_sets = []
    rule_count = 0
    for candidates in generate_candidate_rules(levels, index.item_columns):
        is_confident = meets_min_ratio(candidates.counts, candidates.antecedent_counts, min_confidence)
        rule_count += int(np.count_nonzero(is_confident))
        if rule_count > limits.MAX_EXHAUSTIVE_RESULTS:
            raise limits.create_limit_error(Message("association rules"), min_count)
        rule_sets.append(candidates.select_rules(is_confident, basket_items.column_count))
    rules = AssociationRules.concatenate_rules(rule_sets)
    _, lift = _compute_confidence_and_lift(rules, basket_items)
    method = join_sentences(
        Message("All rules that reach the thresholds, sorted by lift."),
        _describe_thresholds(min_count, basket_items.row_count, min_confidence),
    )
    return rules.take_rules(np.lexsort((-rules.counts, -lift))), method


def _find_pruned_rules(
    basket_items: CsrMatrix, min_count: int, min_confidence: Fraction
) -> tuple[AssociationRules, str]:
    """Return the rules that are significantly more confident than all their subrules, ranked, with a description."""
    itemsets = limits.find_bounded_itemsets(basket_items, _clip_min_count(min_count, basket_items))
    single_items, pairs, *_ = itemsets.levels
    rule_sets = []
    # The highest confidence among each rule and its subrules, starting from the rules with an empty antecedent.
    best_confidence = single_items.counts[np.newaxis] / basket_items.row_count
    for candidates in generate_candidate_rules(itemsets.levels, itemsets.basket_index.item_columns):
        subrule_confidence = candidates.compute_subrule_maximum(best_confidence)
        lower_bound = compute_confidence_lower_bound(candidates.counts, candidates.antecedent_counts)
        is_confident = meets_min_ratio(candidates.counts, candidates.antecedent_counts, min_confidence)
        is_selected = (lower_bound > subrule_confidence) & is_confident
        rule_sets.append(candidates.select_rules(is_selected, basket_items.column_count))
        best_confidence = np.maximum(candidates.counts / candidates.antecedent_counts, subrule_confidence)
    rules = AssociationRules.concatenate_rules(rule_sets)
    if itemsets.pair_min_count > min_count and not len(pairs):
        return rules, Message(
            "No rules: the search limit requires a minimum support of {count:,} baskets, which no pair reaches.",
            count=itemsets.pair_min_count,
        )

    confidence, lift = _compute_confidence_and_lift(rules, basket_items)
    ranked_indices = rank_rules(rules, compute_rule_strength(rules.counts, confidence, lift))
    sentences: list[str] = [
        Message("Rules with significantly higher confidence than every simpler rule, ranked by strength."),
        _describe_thresholds(max(min_count, itemsets.pair_min_count), basket_items.row_count, min_confidence),
    ]
    if itemsets.triple_min_count > itemsets.pair_min_count:
        sentences.append(
            Message("Rules with two items on the left need {count:,} baskets.", count=itemsets.triple_min_count)
        )
    if len(ranked_indices) < len(rules):
        sentences.append(
            Message("Only the best {count:,} of {total:,} rules are kept.", count=len(ranked_indices), total=len(rules))
        )
    return rules.take_rules(ranked_indices), join_sentences(*sentences)


def _clip_min_count(min_count: int, basket_items: CsrMatrix) -> int:
    """Replace an unreachable threshold with the lowest unreachable one, which fits the kernels' integers."""
    return min(min_count, basket_items.row_count + 1)


def _compute_confidence_and_lift(rules: AssociationRules, basket_items: CsrMatrix) -> tuple[Float64Array, Float64Array]:
    # Each is a single division of integers, so equal ratios give equal floats.
    consequent_counts = basket_items.count_column_entries()[rules.consequents]
    confidence = rules.counts / rules.antecedent_counts
    lift = rules.counts * basket_items.row_count / (rules.antecedent_counts * consequent_counts)
    return confidence, lift


def _describe_thresholds(min_count: int, basket_count: int, min_confidence: Fraction) -> Message:
    if not min_confidence:
        return Message("Each occurs in at least {count:,} of {total:,} baskets.", count=min_count, total=basket_count)
    return Message(
        "Each occurs in at least {count:,} of {total:,} baskets and has a confidence of at least {confidence}.",
        count=min_count,
        total=basket_count,
        confidence=float(min_confidence),
    )
