"""Association rules: speed compared with rusket, and how well the top rules generalize to unseen baskets.

Both libraries go from baskets in memory to a table of rules with one consequent item, with the same thresholds and
thread count. rusket's time is that of its fastest public algorithm, on a sparse or a dense matrix, with integer items
and only three metrics. Limner's time includes ranking the rules and decoding the ids.
"""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from benchmarks.common import get_dataset_path, print_table
from benchmarks.measurement import BenchmarkResult, measure_interleaved
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.models.association.baskets import Baskets
from limner.models.association.mining import mine_rules

_RUSKET_ALGORITHMS = ("eclat", "fpgrowth", "fin", "lcm", "negfin")
_MIN_CONFIDENCE = 0.5
# rusket divides rounded supports, so without this tolerance it drops rules that are exactly at the threshold.
_RUSKET_CONFIDENCE_TOLERANCE = 1e-9
_TARGET_SPEEDUP = 2
_TOP_RULE_COUNT = 100
_RANDOM_SPLIT_COUNT = 10


class RuleGeneralization(NamedTuple):
    """The mean confidence of the top rules on training and test baskets, their median lift, and their diversity."""

    train_confidence: float
    test_confidence: float
    median_test_lift: float
    max_rules_per_consequent: int


def encode_baskets(basket_ids, item_ids):
    """Return `Baskets` from two aligned pandas columns."""
    basket_indices, distinct_baskets = pd.factorize(basket_ids, sort=True)
    item_indices, distinct_items = pd.factorize(item_ids.astype(str), sort=True)
    counts = CsrMatrix.from_pair_counts(basket_indices, item_indices, len(distinct_baskets), len(distinct_items))
    return Baskets(pa.array(list(distinct_items)), counts.with_values(IMPLICIT_ONES))


def read_groceries():
    """Return the baskets of the groceries dataset, which has one comma-separated basket per line."""
    item_ids = pd.Series(get_dataset_path("groceries/groceries.csv").read_text().splitlines()).str.split(",").explode()
    return encode_baskets(item_ids.index, item_ids)


def read_online_retail():
    order_lines = pd.read_csv(get_dataset_path("online-retail/online_retail.csv.gz"), dtype={"InvoiceNo": str})
    purchases = order_lines.query("Quantity > 0")
    return encode_baskets(purchases["InvoiceNo"], purchases["StockCode"])


def convert_to_scipy(matrix):
    ones = np.ones(matrix.entry_count, np.uint8)
    return sparse.csr_matrix((ones, matrix.column_indices, matrix.offsets), (matrix.row_count, matrix.column_count))


def select_fastest_rusket_job(matrix, min_support):
    """Return the name and the job of rusket's fastest combination of algorithm and input format for itemset mining."""
    import rusket

    inputs = {"sparse": matrix, "dense": pd.DataFrame(matrix.toarray().view(bool), copy=False)}
    options = {"use_colnames": False, "column_names": list(range(matrix.shape[1]))}
    jobs = {
        f"{algorithm}, {layout}": partial(rusket.mine, inputs[layout], min_support, method=algorithm, **options)
        for algorithm, layout in product(_RUSKET_ALGORITHMS, inputs)
    }
    usages, _ = measure_interleaved(jobs, runs=2)
    fastest_name = min(usages, key=usages.get)
    return fastest_name, jobs[fastest_name]


def compare_with_rusket(dataset, baskets, min_support, runs):
    """Measure both libraries, and check that they find the same rules."""
    import rusket

    basket_count = baskets.basket_items.row_count
    algorithm_name, mine_itemsets = select_fastest_rusket_job(convert_to_scipy(baskets.basket_items), min_support)

    def mine_with_rusket():
        rules = rusket.association_rules(
            mine_itemsets(),
            basket_count,
            min_threshold=_MIN_CONFIDENCE - _RUSKET_CONFIDENCE_TOLERANCE,
            return_metrics=["support", "confidence", "lift"],
        )
        return rules[rules["consequents"].map(len) == 1]

    jobs = {
        "limner": partial(mine_rules, baskets, min_support, _MIN_CONFIDENCE, all_rules=True),
        "rusket": mine_with_rusket,
    }
    usages, results = measure_interleaved(jobs, runs)

    item_ids = baskets.item_ids.to_pylist()
    limner_rules = {(frozenset(rule["left"]), rule["right"], rule["count"]) for rule in results["limner"].to_pylist()}
    rusket_rules = set()
    for rule in results["rusket"].itertuples():
        antecedent = frozenset(item_ids[index] for index in rule.antecedents)
        rusket_rules.add((antecedent, item_ids[rule.consequents[0]], round(rule.support * basket_count)))
    assert limner_rules == rusket_rules, (
        f"{len(limner_rules - rusket_rules)} rules are only Limner's, and {len(rusket_rules - limner_rules)} rusket's"
    )
    note = f"{len(limner_rules):,} rules; {algorithm_name}"
    return BenchmarkResult.from_usages("association rules", dataset, "Python", usages, _TARGET_SPEEDUP, note)


def run_benchmarks(options):
    yield compare_with_rusket("groceries", read_groceries(), min_support=0.001, runs=options.runs)
    yield compare_with_rusket("online-retail", read_online_retail(), min_support=0.01, runs=options.runs)


def evaluate_top_rules(baskets, is_training_basket):
    """Mine the training baskets, and measure the top rules on the others. An unseen antecedent has confidence 0."""
    training_baskets = Baskets(baskets.item_ids, baskets.basket_items.take_rows(np.flatnonzero(is_training_basket)))
    rules = mine_rules(training_baskets)[:_TOP_RULE_COUNT].to_pandas()
    test_matrix = convert_to_scipy(baskets.basket_items)[~is_training_basket].tocsc()
    item_columns = {item: column for column, item in enumerate(baskets.item_ids.to_pylist())}

    def count_test_baskets(items):
        return test_matrix[:, [item_columns[item] for item in items]].toarray().all(axis=1).sum()

    rule_counts = np.array([count_test_baskets([*rule.left, rule.right]) for rule in rules.itertuples()])
    antecedent_counts = np.array([count_test_baskets(antecedent) for antecedent in rules["left"]])
    consequent_counts = np.array([count_test_baskets([consequent]) for consequent in rules["right"]])
    test_confidence = rule_counts / antecedent_counts.clip(min=1)
    test_lift = test_confidence * test_matrix.shape[0] / consequent_counts.clip(min=1)
    return RuleGeneralization(
        train_confidence=rules["confidence"].mean(),
        test_confidence=test_confidence.mean(),
        median_test_lift=np.median(test_lift),
        max_rules_per_consequent=rules["right"].value_counts().max(),
    )


def generate_half_splits(basket_count):
    """Return named masks that each select half of the baskets."""
    half_count = basket_count // 2
    indices = np.arange(basket_count)
    masks = {
        f"seed {seed}": np.random.default_rng(seed).permutation(basket_count) < half_count
        for seed in range(_RANDOM_SPLIT_COUNT)
    }
    return masks | {
        "first": indices < half_count,
        "second": indices >= half_count,
        "odd": indices % 2 == 0,  # The first, third, fifth basket and so on.
        "even": indices % 2 == 1,
    }


def main():
    baskets = read_groceries()
    header = ["training half", "train confidence", "test confidence", "ratio", "median lift", "max per consequent"]
    rows = []
    for split_name, is_training_basket in generate_half_splits(baskets.basket_items.row_count).items():
        result = evaluate_top_rules(baskets, is_training_basket)
        rows.append(
            [
                split_name,
                f"{result.train_confidence:.3f}",
                f"{result.test_confidence:.3f}",
                f"{result.test_confidence / result.train_confidence:.1%}",
                f"{result.median_test_lift:.2f}",
                result.max_rules_per_consequent,
            ]
        )
    print_table(header, rows)


if __name__ == "__main__":
    main()
