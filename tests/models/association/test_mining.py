"""Association rule mining against a brute-force reference, and its limits."""

import re
from collections import Counter
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm

from benchmarks.rules import evaluate_top_rules, generate_half_splits, read_groceries
from limner.errors import InvalidParameterError, LimitExceededError
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.models.association.baskets import Baskets
from limner.models.association.mining import mine_rules


class RuleMetrics(NamedTuple):
    count: int
    support: float
    confidence: float
    lift: float


@st.composite
def draw_item_lists(draw):
    """Draw up to 12 distinct baskets, each repeated up to 40 times."""
    basket = st.lists(st.sampled_from("abcdefg"), unique=True)
    item_lists = []
    for items, repeat_count in draw(st.lists(st.tuples(basket, st.integers(1, 40)), max_size=12)):
        item_lists += [items] * repeat_count
    return item_lists


def encode_baskets(item_lists):
    """Convert one iterable of items per basket to `Baskets`. A string stands for its letters."""
    entry_ids = [str(item) for items in item_lists for item in items]
    item_ids = sorted(set(entry_ids))
    item_indices = {item: index for index, item in enumerate(item_ids)}
    column_indices = np.array([item_indices[item] for item in entry_ids], np.uint32)
    offsets = np.cumsum([0, *map(len, item_lists)])
    return Baskets(pa.array(item_ids, pa.string()), CsrMatrix(offsets, column_indices, IMPLICIT_ONES, len(item_ids)))


def generate_subsets(items, max_size):
    for size in range(max_size + 1):
        yield from combinations(sorted(items), size)


def compute_reference_rules(item_lists, min_count, min_confidence):
    """Return the metrics by (antecedent, consequent), including the rules with an empty antecedent."""
    basket_count = len(item_lists)
    itemset_counts = Counter()
    for items in item_lists:
        itemset_counts.update(generate_subsets(items, len(items)))
    rules = {}
    for itemset, count in itemset_counts.items():
        for consequent in itemset:
            antecedent = tuple(item for item in itemset if item != consequent)
            confidence = Fraction(count, itemset_counts[antecedent])
            if count >= min_count and confidence >= Fraction(min_confidence):
                lift = confidence * basket_count / itemset_counts[(consequent,)]
                rules[antecedent, consequent] = RuleMetrics(count, count / basket_count, float(confidence), float(lift))
    return rules


def index_rules(table):
    """Return the metrics in a rule table by (antecedent, consequent), in the table's order."""
    rules = {
        (tuple(row["left"]), row["right"]): RuleMetrics(row["count"], row["support"], row["confidence"], row["lift"])
        for row in table.to_pylist()
    }
    assert len(rules) == len(table)
    return rules


def get_method(table):
    return table.schema.metadata[b"method"].decode()


def generate_correlated_baskets():
    """Return 600 baskets, each a random 60% of the items of two out of six fixed bundles."""
    generator = np.random.default_rng(0)
    bundles = [generator.choice(30, 4) for _ in range(6)]
    item_lists = []
    for _ in range(600):
        items = np.concatenate([bundles[index] for index in generator.choice(6, 2)])
        purchased_items = items[generator.random(len(items)) < 0.6]
        item_lists.append(list(dict.fromkeys(purchased_items.tolist())))
    return encode_baskets(item_lists)


@given(draw_item_lists(), st.integers(2, 40), st.sampled_from(["0.01", "0.3", "0.5", "0.6666666666666666", "1"]))
def test_all_rules_match_brute_force(item_lists, min_count, min_confidence):
    reference_rules = compute_reference_rules(item_lists, min_count, min_confidence)
    expected = {(left, right): metrics for (left, right), metrics in reference_rules.items() if left}
    table = mine_rules(encode_baskets(item_lists), min_count, float(min_confidence), all_rules=True)
    assert index_rules(table) == expected


@given(draw_item_lists())
def test_pruned_rules_are_those_significantly_above_every_subrule(item_lists):
    reference_rules = compute_reference_rules(item_lists, min_count=5, min_confidence=0)
    two_sigma_level = 2 * norm.cdf(2) - 1
    margins = {}
    for (antecedent, consequent), metrics in reference_rules.items():
        if len(antecedent) in (1, 2):
            antecedent_count = round(metrics.count / metrics.confidence)
            lower_bound = binomtest(metrics.count, antecedent_count).proportion_ci(two_sigma_level, "wilson").low
            subsets = generate_subsets(antecedent, len(antecedent) - 1)
            best_subrule_confidence = max(reference_rules[subset, consequent].confidence for subset in subsets)
            margins[antecedent, consequent] = lower_bound - best_subrule_confidence
    mined_rules = index_rules(mine_rules(encode_baskets(item_lists)))
    for rule, metrics in mined_rules.items():
        assert metrics == reference_rules[rule]
        assert margins[rule] > -1e-9
    assert {rule for rule, margin in margins.items() if margin > 1e-9} <= set(mined_rules)


def test_pruned_rules_are_sorted_by_discounted_strength():
    shrinkage_basket_count = 300
    repeated_consequent_discount = 0.25
    consequent_counts = Counter()
    scores = []
    for (_, consequent), metrics in index_rules(mine_rules(generate_correlated_baskets())).items():
        antecedent_count = metrics.count / metrics.confidence
        confidence_gain = metrics.confidence - metrics.confidence / metrics.lift
        strength = confidence_gain * antecedent_count / (antecedent_count + shrinkage_basket_count)
        scores.append(strength / (1 + repeated_consequent_discount * consequent_counts[consequent]))
        consequent_counts[consequent] += 1
    assert len(scores) > 50
    assert np.diff(scores).max() < 1e-12


@pytest.mark.parametrize("all_rules", [False, True])
def test_thread_count_and_block_size_do_not_affect_rules(monkeypatch, all_rules):
    monkeypatch.setattr("limner.models.association.limits.MAX_PAIRS", 60)
    baskets = generate_correlated_baskets()
    expected = mine_rules(baskets, all_rules=all_rules)
    monkeypatch.setattr("limner.models.association.basket_index._MAX_OPERATIONS_PER_BLOCK", 100)
    for thread_count in ("1", "3"):
        monkeypatch.setenv("LIMNER_THREADS", thread_count)
        assert mine_rules(baskets, all_rules=all_rules).equals(expected, check_metadata=True)


def test_thresholds_are_compared_as_exact_decimals():
    baskets = encode_baskets(["ab"] * 7 + ["a"] * 14 + ["c"] * 79)  # In floating point, 0.07 * 100 is above 7.
    assert len(mine_rules(baskets, 0.07, 0.3333333333333333, all_rules=True)) == 2
    assert len(mine_rules(baskets, 0.07, 0.33333333333333337, all_rules=True)) == 1
    assert len(mine_rules(baskets, 0.07000000000000002, 0.1, all_rules=True)) == 0


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), 2.5])
@pytest.mark.parametrize("threshold", ["support", "confidence"])
def test_invalid_threshold_error_names_parameter_and_value(threshold, value):
    with pytest.raises(InvalidParameterError, match=f"minimum {threshold} is {value}") as error_info:
        mine_rules(encode_baskets(["ab"]), **{f"min_{threshold}": value})
    assert error_info.value.parameter == f"min_{threshold}"


def test_percentage_as_confidence_gets_fraction_hint():
    with pytest.raises(InvalidParameterError, match=r"specify 0\.5"):
        mine_rules(encode_baskets(["ab"]), min_confidence=50)


@pytest.mark.parametrize("all_rules", [False, True])
@pytest.mark.parametrize(
    ("item_lists", "min_support"), [([], None), (["", ""], None), (["a", "b"] * 9, None), (["ab"], 1e30)]
)
def test_empty_result_has_usual_schema(item_lists, min_support, all_rules):
    table = mine_rules(encode_baskets(item_lists), min_support, all_rules=all_rules)
    assert len(table) == 0
    assert table.schema == mine_rules(generate_correlated_baskets()).schema
    assert table.schema.metadata[b"baskets"] == str(len(item_lists)).encode()


@pytest.mark.parametrize(
    ("item_count", "result_kind"), [(3000, "itemsets"), (1000, "itemsets"), (18, "association rules")]
)
def test_all_rules_raises_above_result_limit(item_count, result_kind):
    with pytest.raises(LimitExceededError, match=f"More than 2,000,000 {result_kind} .* Raise `min_support`"):
        mine_rules(encode_baskets([range(item_count)] * 20), all_rules=True)


def test_pair_limit_raises_min_support_and_reports_it():
    table = mine_rules(encode_baskets([range(1000)] * 20 + [["beer", "diapers"]] * 30))
    assert set(index_rules(table)) == {(("beer",), "diapers"), (("diapers",), "beer")}
    assert "at least 21 of 50 baskets" in get_method(table)


def test_operation_limit_drops_rare_items_of_large_baskets():
    table = mine_rules(encode_baskets([range(20_000)] * 6 + [["beer", "diapers"]] * 30))
    assert len(table) == 2
    assert "at least 7 of 36 baskets" in get_method(table)


def test_only_large_baskets_give_no_rules_and_report_cause():
    table = mine_rules(encode_baskets([range(1000)] * 20))
    assert len(table) == 0
    assert "requires a minimum support of 21 baskets" in get_method(table)


def test_triple_limit_raises_min_support_only_for_two_item_antecedents(monkeypatch):
    baskets = generate_correlated_baskets()
    unlimited_rules = index_rules(mine_rules(baskets))
    monkeypatch.setattr("limner.models.association.limits.MAX_CANDIDATE_TRIPLES", 100)
    table = mine_rules(baskets)
    triple_min_count = int(re.search(r"two items on the left need (\d+) baskets", get_method(table))[1])
    expected = {
        (antecedent, consequent): metrics
        for (antecedent, consequent), metrics in unlimited_rules.items()
        if len(antecedent) == 1 or metrics.count >= triple_min_count
    }
    assert index_rules(table) == expected != unlimited_rules


def test_rule_limit_keeps_one_rule_per_single_item_antecedent(monkeypatch):
    baskets = generate_correlated_baskets()
    single_item_antecedents = {antecedent for antecedent, _ in index_rules(mine_rules(baskets)) if len(antecedent) == 1}
    monkeypatch.setattr("limner.models.association.ranking.MAX_RULES", len(single_item_antecedents))
    assert sorted(antecedent for antecedent, _ in index_rules(mine_rules(baskets))) == sorted(single_item_antecedents)


@pytest.mark.usefixtures("data_directory")
def test_groceries_rule_count_matches_published_result():
    confidences = mine_rules(read_groceries(), all_rules=True)["confidence"].to_pylist()
    assert len(confidences) == 5668
    assert confidences.count(0.5) == 452


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize("split_name", ["seed 0", "first", "odd"])
def test_top_groceries_rules_generalize_to_test_baskets(split_name):
    baskets = read_groceries()
    result = evaluate_top_rules(baskets, generate_half_splits(baskets.basket_items.row_count)[split_name])
    assert result.test_confidence >= 0.8 * result.train_confidence
    assert result.median_test_lift >= 2
    assert result.max_rules_per_consequent <= 15
