"""The metrics, splits and parameter grid of `evaluate`."""

import math
import statistics
from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import limner
from limner import LimnerError
from limner.common.i18n import Renderer
from limner.evaluation import splitters
from limner.evaluation.cross_validation import get_repeats_description, get_split_description
from limner.models import MODELS, ItemCF, create_model
from tests.support.reference_models import (
    build_table,
    generate_tagged_rows,
    group_items_by_user,
    group_recommendations,
    group_users_by_item,
    group_values,
)

TIMESTAMPED_LOG = """user,item,time
a,x,2024-01-01 10:00
b,x,2024-01-01 11:00
b,y,2024-01-09 23:59
b,z,2024-01-09 23:59
a,y,2024-01-10 00:00
a,x,2024-01-11 00:00
a,z,2024-01-12 00:00
"""


def compute_dcg(ranks):
    return sum(1 / math.log2(rank + 1) for rank in ranks)


def compute_reference_metrics(train_rows, test_rows, recommendations, n):
    """Compute each metric from its definition in the manual."""
    user_items = group_items_by_user(train_rows)
    item_users = group_users_by_item(train_rows)
    ground_truth = group_values(
        (user, item) for user, item, _ in test_rows if user in user_items and item not in user_items[user]
    )
    impression_counts = Counter()
    user_metrics = []
    hit_count = 0
    for user, relevant_items in ground_truth.items():
        top_items = [item for item, _ in recommendations.get(user, [])[:n]]
        hit_ranks = [rank for rank, item in enumerate(top_items, 1) if item in relevant_items]
        max_hit_count = min(n, len(relevant_items))
        impression_counts.update(top_items)
        hit_count += len(hit_ranks)
        user_metrics.append(
            {
                "ndcg": compute_dcg(hit_ranks) / compute_dcg(range(1, max_hit_count + 1)),
                "map": sum(hit_number / rank for hit_number, rank in enumerate(hit_ranks, 1)) / max_hit_count,
                "hit_rate": 1 if hit_ranks else 0,
                "mean_recall": len(hit_ranks) / len(relevant_items),
            }
        )
    item_pairs = product(item_users, repeat=2)
    total_difference = sum(abs(impression_counts[first] - impression_counts[second]) for first, second in item_pairs)
    metrics = {
        "hits": hit_count,
        "users": len(ground_truth),
        "precision": hit_count / (n * len(ground_truth)),
        "recall": hit_count / sum(map(len, ground_truth.values())),
        "coverage": len(impression_counts) / len(item_users),
        "popularity": statistics.mean(math.log1p(len(item_users[item])) for item in impression_counts.elements()),
        "gini": total_difference / (2 * (len(item_users) - 1) * impression_counts.total()),
    }
    for name in user_metrics[0]:
        metrics[name] = statistics.mean(values[name] for values in user_metrics)
    return metrics


def read_rated_events(rows, max_rating):
    """Add ratings and timestamps, both of whose ranges depend on `max_rating`, to (user, item, tag) rows."""
    start_seconds = 1.7e9
    interval_seconds = 999 * max_rating
    rated_rows = [
        (*row, 1 + index % max_rating, start_seconds + index * interval_seconds) for index, row in enumerate(rows)
    ]
    return limner.read_events(build_table(rated_rows, ("user", "item", "tag", "rating", "time")))


@given(st.integers(0, 999))
def test_metrics_match_reference_for_each_n(seed):
    train_rows = generate_tagged_rows(seed)
    test_rows = generate_tagged_rows(seed + 1, user_count=35, item_count=30, row_count=120)
    recommendations = group_recommendations(ItemCF(k=3).fit(build_table(train_rows)).recommend(n=20))
    results = limner.evaluate(build_table(train_rows), [ItemCF(k=3)], test=build_table(test_rows), n=[20, 1, 4])
    assert results["n"].to_pylist() == [1, 4, 20]
    for row in results.to_pylist():
        expected = compute_reference_metrics(train_rows, test_rows, recommendations, row["n"])
        assert {name: row[name] for name in expected} == pytest.approx(expected)


@given(st.integers(0, 999), st.integers(2, 9))
def test_kfold_assigns_each_pair_to_one_of_equal_folds(seed, fold_count):
    rows = generate_tagged_rows(seed)
    split = splitters.split_kfold(limner.read_events(build_table(rows)), fold_count, seed)
    pairs = [(user, item) for user, item, _ in rows]
    folds_by_pair = group_values(zip(pairs, split.fold_indices, strict=True))
    assert all(len(folds) == 1 for folds in folds_by_pair.values())
    fold_sizes = Counter(fold for (fold,) in folds_by_pair.values())
    assert sorted(fold_sizes) == list(range(fold_count))
    assert max(fold_sizes.values()) - min(fold_sizes.values()) <= 1


def test_results_have_mean_and_standard_deviation_over_folds():
    log = build_table(generate_tagged_rows(0))
    fold_count = 3
    fold_indices = splitters.split_kfold(limner.read_events(log), fold_count, seed=0).fold_indices
    recalls = []
    for fold_index in range(fold_count):
        is_test = fold_indices == fold_index
        fold_results = limner.evaluate(log.filter(~is_test), "item-cf", test=log.filter(is_test))
        recalls.append(fold_results["recall"][0].as_py())
    (row,) = limner.evaluate(log, "item-cf", folds=fold_count).to_pylist()
    assert row["recall"] == pytest.approx(statistics.mean(recalls))
    assert row["recall_std"] == pytest.approx(statistics.stdev(recalls))


@pytest.mark.parametrize("name", MODELS)
def test_test_set_does_not_leak_into_fitted_model(name):
    train = read_rated_events(generate_tagged_rows(0), max_rating=5)
    similar_test = read_rated_events(generate_tagged_rows(1), max_rating=5)
    dissimilar_rows = generate_tagged_rows(2, user_count=90, item_count=90, tag_count=40)
    dissimilar_test = read_rated_events(dissimilar_rows, max_rating=100)
    expected = create_model(name).fit(train).recommend(n=50)
    for test in (similar_test, dissimilar_test):
        ((train_events, _),) = splitters.split_with_test_set(train, test).iter_folds()
        assert create_model(name).fit_interactions(train_events.to_interactions()).recommend(n=50) == expected


@pytest.mark.parametrize(
    ("options", "expected_pair_count", "expected_hit_count"),
    [({"cutoff": "2024-01-10"}, 2, 2), ({"cutoff": "2024/1/10", "horizon": 2}, 1, 1), ({"horizon": 1}, 1, 1)],
)
def test_temporal_split_tests_new_items_within_horizon(write_file, options, expected_pair_count, expected_hit_count):
    events = limner.read_events(write_file(TIMESTAMPED_LOG), timezone="Asia/Shanghai")
    (row,) = limner.evaluate(events, "popular", repeats=False, **options).to_pylist()
    assert row["test_pairs"] == expected_pair_count
    assert row["hits"] == expected_hit_count


def test_high_repeat_rate_makes_repeats_count_for_all_models(write_file):
    lines = [f"{user},tea-{user},2024-01-{day:02},1\n" for user, day in product("ab", range(1, 20))]
    log = write_file("user,item,date,amount\n" + "".join(lines))
    results = limner.evaluate(log, ["popular", "buy-again"], cutoff="2024-01-15", n=1)
    assert results["precision"].to_pylist() == [0.5, 1]
    assert b"repeats count as hits" in results.schema.metadata[b"repeats"]


@pytest.mark.parametrize(
    "options", [{"folds": 2}, {"test_share": 0.5}, {"cutoff": "2024-01-10"}, {"cutoff": "2024-01-10", "horizon": 2}]
)
def test_protocol_descriptions_are_translatable(write_file, options):
    results = limner.evaluate(write_file(TIMESTAMPED_LOG), "popular", **options)
    descriptions = {b"split": get_split_description(results), b"repeats": get_repeats_description(results)}
    for key, description in descriptions.items():
        assert description == results.schema.metadata[key].decode()
        assert Renderer("zh").render(description) != description


def test_grid_applies_parameters_per_model_and_fits_once_for_all_n(monkeypatch):
    fitted_k_values = []
    learn = ItemCF.learn

    def record_fit(model, interactions):
        fitted_k_values.append(model.k)
        return learn(model, interactions)

    monkeypatch.setattr(ItemCF, "learn", record_fit)
    template_model = ItemCF(norm=True)
    log = build_table(generate_tagged_rows(0))
    results = limner.evaluate(log, ["popular", template_model], params={"K": [2, "3"]}, n=[5, 10], split="holdout")
    assert results["params"].to_pylist()[::2] == ["", "k=2 norm=true", "k=3 norm=true"]
    assert fitted_k_values == [2, 3]
    assert np.all(np.asarray(results["fit_seconds"]) > 0)
    with pytest.raises(LimnerError, match="not fitted"):
        template_model.recommend()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2"),
        ({"split": "time"}, "needs timestamps"),
        ({"split": "holdout", "folds": 3}, "different splits"),
        ({"test_share": 20}, "between 0 and 1"),
        ({"params": {"depth": 1}}, 'parameter "depth"'),
        ({"test": build_table([("new", "x")])}, "nothing to evaluate"),
    ],
)
def test_invalid_options_raise_error_with_cause(options, message):
    with pytest.raises(LimnerError, match=message):
        limner.evaluate(build_table(generate_tagged_rows(0)), **options)


def test_default_models_include_auto():
    results = limner.evaluate(build_table(generate_tagged_rows(0)), split="holdout")
    assert {"auto", "popular"} <= set(results["model"].to_pylist())
