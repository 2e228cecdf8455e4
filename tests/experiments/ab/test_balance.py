"""The balance check on pre-exposure behavior."""

import numpy as np
import pytest
from scipy import stats

from limner.experiments.ab.balance import check_balance, compute_rank_sum_p_value

ARM_WEIGHTS = [(1, 1), (1, 9), (19, 1), (1, 1, 1, 1), (10, 1, 1), (1,) * 8]


def simulate_randomized_test(rng):
    """Check the balance of one randomized test with heavy-tailed spend and, often, few buyers or small arms."""
    user_count = rng.choice([60, 200, 1000, 3000])
    weights = np.array(ARM_WEIGHTS[rng.integers(len(ARM_WEIGHTS))])
    arm_indices = rng.choice(len(weights), user_count, p=weights / weights.sum())
    frequencies = rng.gamma(0.5, 2, user_count)
    purchase_counts = rng.poisson(frequencies * rng.choice([0.01, 0.1, 2]))
    measures = {
        "revenue": purchase_counts * rng.lognormal(3, 2, user_count),
        "purchase": purchase_counts.astype(float),
        "all events": purchase_counts + rng.poisson(frequencies).astype(float),
    }
    return check_balance([f"arm{index}" for index in range(len(weights))], arm_indices, measures, 56)


def test_at_most_one_percent_of_randomized_tests_are_invalid():
    rng = np.random.default_rng(0)
    checks = [simulate_randomized_test(rng) for _ in range(1000)]
    assert sum(check is not None for check in checks) > 950
    assert sum(not check.is_balanced for check in checks if check) <= 10


def test_rank_sum_p_value_matches_scipy():
    treatment_counts = np.array([30, 12, 9, 4])
    control_counts = np.array([70, 15, 10, 2])
    samples = [np.repeat(np.arange(4), counts) for counts in (treatment_counts, control_counts)]
    expected = stats.mannwhitneyu(*samples, use_continuity=False, method="asymptotic").pvalue
    assert compute_rank_sum_p_value(treatment_counts, control_counts, 0.001) == pytest.approx(expected)


def test_one_buyer_in_a_small_arm_gets_the_exact_p_value():
    p_value = compute_rank_sum_p_value(np.array([29, 1]), np.array([970, 0]), 0.001)
    assert p_value == pytest.approx(30 / 1000, rel=0.15)  # The chance that the only buyer is among 30 of 1,000 users.


def test_the_arm_and_the_metric_that_differ_are_reported():
    arm_indices = np.repeat([0, 1, 2], 100)
    counts = np.tile(np.arange(100.0), 3)
    measures = {"purchase": counts, "revenue": counts * np.where(arm_indices == 2, 2, 1)}
    check = check_balance(["control", "same", "richer"], arm_indices, measures, 56)
    assert (check.is_balanced, check.arm, check.metric) == (False, "richer", "revenue")
    assert (check.value, check.control_value) == (99, 49.5)
