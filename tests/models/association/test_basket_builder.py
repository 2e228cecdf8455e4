"""How events are grouped into baskets."""

from collections import Counter
from functools import partial
from itertools import pairwise, permutations

import pytest

import limner
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.models.association.basket_builder import build_baskets
from tests.support.label_checks import build_workspace, make_synthetic_log

# Each case is a CSV log and its baskets. Item ids are single letters, and a basket is written as their concatenation.
BASKET_CASES = {
    "order without returns, views or duplicates": (
        "user,order,item,action\na,1,x,buy\na,1,y,buy\na,1,y,buy\na,1,z,return\na,2,z,buy\na,,w,view\n",
        ["xy", "z"],
    ),
    "anonymous order": ("user,order,item\n,1,x\n,1,y\n,2,z\n,,w\na,3,x\n", ["x", "xy", "z"]),
    "purchases of one local date if the order id is missing": (
        "user,order,item,amount,time\na,,x,1,2024-01-01T15:00Z\na,,y,1,2024-01-01T17:00Z\n"
        "a,,z,1,2024-01-02T09:00Z\na,7,w,1,2024-01-02T09:00Z\nb,,x,1,2024-01-02T09:00Z\n",
        ["w", "x", "x", "yz"],
    ),
    "visit that spans midnight": (
        "user,item,time\na,x,2024-01-01 23:45\na,y,2024-01-02 00:15\na,z,2024-01-02 00:46\n"
        "b,x,2024-01-02 00:46\n,w,2024-01-02 00:46\n",
        ["x", "xy", "z"],
    ),
    "date if there are no times of day": (
        "user,item,date\na,x,2024-01-01\na,y,2024-01-01\na,z,2024-01-02\nb,z,2024-01-02\n",
        ["xy", "z", "z"],
    ),
    "all positive feedback of a user if there are no timestamps": (
        "user,item,rating\na,x,5\na,y,4\na,z,1\nb,z,5\n",
        ["xy", "z"],
    ),
}


@pytest.mark.parametrize("case", BASKET_CASES)
def test_build_baskets_groups_by_best_available_key(write_file, case):
    csv_text, expected = BASKET_CASES[case]
    events = limner.read_events(write_file(csv_text), timezone="Asia/Shanghai")
    has_purchases = "purchase" in events.table["action"].to_pylist()
    baskets = build_baskets(PartitionedTimelines.from_events(events), has_purchases)
    entry_ids = baskets.item_ids.take(baskets.basket_items.column_indices).to_pylist()
    actual = ["".join(sorted(entry_ids[start:stop])) for start, stop in pairwise(baskets.basket_items.offsets)]
    assert sorted(actual) == expected


def test_rule_counts_match_orders_for_chunked_log_and_workspace(monkeypatch):
    monkeypatch.setattr("limner.pipeline.stages.partitions.MAX_EVENTS_PER_PARTITION", 3000)
    monkeypatch.setattr(PartitionedTimelines.map_chunks, "__defaults__", (1000,))
    log = make_synthetic_log(8000)
    orders = log[log.action == "purchase"].groupby("order").item.agg(set)
    pair_counts = Counter()
    for order_items in orders:
        pair_counts.update(permutations(order_items, 2))
    min_count = 3
    expected = {
        pair: (count, pytest.approx(count / len(orders))) for pair, count in pair_counts.items() if count >= min_count
    }
    assert expected
    for find_rules in (partial(limner.rules, log), build_workspace(log).rules):
        rules = find_rules(
            min_support=(min_count - 0.5) / len(orders), min_confidence=0.001, all_rules=True
        ).to_pylist()
        pair_rules = [rule for rule in rules if len(rule["left"]) == 1]
        assert {(*rule["left"], rule["right"]): (rule["count"], rule["support"]) for rule in pair_rules} == expected
