"""The descriptive statistics of a log, and the power-law fit."""

import numpy as np
import pytest
from scipy.stats import spearmanr

import limner
from limner.evaluation.long_tail import compute_degree_distribution
from tests.support.reference_models import build_table, generate_tagged_rows, group_items_by_user, group_users_by_item


@pytest.mark.parametrize("exponent", [1.8, 2.5, 3.0])
def test_power_law_fit_recovers_zipf_exponent(exponent):
    fit = compute_degree_distribution(np.random.default_rng(0).zipf(exponent, 100_000)).power_law
    assert fit.exponent == pytest.approx(exponent, abs=0.05)


def test_power_law_is_none_for_small_sample():
    assert compute_degree_distribution(np.array([1, 2, 3, 9])).power_law is None


def test_counts_and_correlation_match_reference():
    rows = generate_tagged_rows(0)
    user_items = group_items_by_user(rows)
    item_popularity = {item: len(users) for item, users in group_users_by_item(rows).items()}
    activity = [len(items) for items in user_items.values()]
    mean_popularity = [np.mean(list(map(item_popularity.get, items))) for items in user_items.values()]

    result = limner.stats(build_table(rows))
    assert result.events == len(rows)
    assert result.users == len(user_items)
    assert result.items == len(item_popularity)
    assert result.pairs == sum(activity)
    assert result.sparsity == pytest.approx(1 - sum(activity) / len(user_items) / len(item_popularity))
    assert result.popularity.maximum == max(item_popularity.values())
    assert result.correlation == pytest.approx(spearmanr(activity, mean_popularity).statistic)
    assert sum(activity_bin.users for activity_bin in result.activity_against_popularity) == len(user_items)


@pytest.mark.parametrize(
    ("actions", "expected_type", "expected_negative_count"),
    [(["view", "buy"], "implicit", 0), (["like", "dislike"], "explicit", 1), (["view", "like"], "mixed", 0)],
)
def test_feedback_type_follows_from_actions(actions, expected_type, expected_negative_count):
    log = build_table([("a", "x", action) for action in actions], ("user", "item", "action"))
    feedback = limner.stats(log).feedback
    assert feedback.type == expected_type
    assert feedback.negative == expected_negative_count
