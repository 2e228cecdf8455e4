"""The statistics of A/B tests, compared with SciPy, with numerical references and with simulations."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from limner.experiments.ab.analysis import compare_arm
from limner.experiments.ab.inference import (
    ArmContrast,
    ArmStatistics,
    compute_arm_statistics,
    compute_sample_ratio_p_value,
    compute_sequential_boundary,
)
from limner.experiments.ab.outcomes import UserOutcomes
from tests.support.simulated_experiments import (
    SimulationScenario,
    has_significant_result,
    is_lift_covered,
    simulate_experiment,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_contrast(arm_indices, outcomes, covariates=None, denominators=None):
    zeros = np.zeros(len(arm_indices))
    numerator = UserOutcomes(outcomes, zeros if covariates is None else covariates)
    denominator = None if denominators is None else UserOutcomes(denominators, zeros)
    (control, treatment), _ = compute_arm_statistics(arm_indices, 2, numerator, denominator, cuped=True)
    return ArmContrast(treatment, control)


def get_verdict(contrast):
    return compare_arm("new", contrast, sign=1, day_count=7, significance_level=0.05).verdict


@pytest.mark.parametrize("seed", range(5))
def test_welch_test_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    arm_indices = (rng.random(80) < 0.3).astype(int)
    spend = rng.lognormal(arm_indices * 0.5, 1 + arm_indices) + 1e4 * seed
    expected = stats.ttest_ind(spend[arm_indices == 1], spend[arm_indices == 0], equal_var=False)
    actual = build_contrast(arm_indices, spend).compute_welch_test(significance_level=0.05)
    assert actual == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_sample_ratio_p_value_matches_scipy():
    expected = stats.chisquare([480, 270, 250], [500, 250, 250]).pvalue
    actual = compute_sample_ratio_p_value(np.array([480, 270, 250]), np.array([0.5, 0.25, 0.25]))
    assert actual == pytest.approx(expected)


def test_cuped_difference_equals_the_regression_coefficient_of_the_arm():
    rng = np.random.default_rng(0)
    arm_indices = rng.integers(2, size=500)
    covariates = rng.gamma(2, size=500)
    outcomes = covariates + arm_indices + rng.normal(size=500)
    coefficients = np.linalg.lstsq(np.column_stack([np.ones(500), arm_indices, covariates]), outcomes)[0]
    assert build_contrast(arm_indices, outcomes, covariates).difference == pytest.approx(coefficients[1])


def test_variance_of_a_ratio_matches_the_jackknife():
    rng = np.random.default_rng(0)
    user_count = 2000
    impressions = rng.poisson(rng.gamma(1, 10, user_count))
    clicks = rng.binomial(impressions, rng.beta(1, 5, user_count))
    leave_one_out_rates = (clicks.sum() - clicks) / (impressions.sum() - impressions)
    numerator = UserOutcomes(clicks.astype(float), np.zeros(user_count))
    denominator = UserOutcomes(impressions.astype(float), np.zeros(user_count))
    (statistics,), _ = compute_arm_statistics(np.zeros(user_count, int), 1, numerator, denominator, cuped=False)
    assert statistics.variance / user_count == pytest.approx((user_count - 1) * leave_one_out_rates.var(), rel=0.01)


@pytest.mark.parametrize("day_count", [1, 8, 365])
def test_mixture_likelihood_ratio_at_the_boundary_is_one_over_alpha(day_count):
    significance_level = 0.05
    cumulative_sum = compute_sequential_boundary(day_count, significance_level) * math.sqrt(day_count)
    drifts = np.linspace(-12, 12, 20_001)
    likelihood_ratios = np.exp(drifts * cumulative_sum - day_count * drifts**2 / 2)
    assert np.trapezoid(likelihood_ratios * stats.norm.pdf(drifts), drifts) == pytest.approx(1 / significance_level)


@pytest.mark.parametrize("seed", range(20))
def test_lift_bounds_are_the_roots_of_fiellers_equation(seed):
    rng = np.random.default_rng(seed)
    treatment_mean = rng.uniform(3, 9)
    control_mean = rng.uniform(0.2, 5)
    shared_variance = 0.05 if seed % 2 else 0
    treatment_squared_error, control_squared_error = rng.uniform(0.05, 0.3, 2)
    treatment = ArmStatistics(100, treatment_mean, treatment_mean, 100 * treatment_squared_error, shared_variance)
    control = ArmStatistics(100, control_mean, control_mean, 100 * control_squared_error, shared_variance)
    critical_value = 3
    margin = critical_value * math.sqrt(treatment_squared_error + control_squared_error)

    def evaluate_equation(lift):
        variance = treatment_squared_error + (1 + lift) ** 2 * control_squared_error + lift**2 * shared_variance
        return (treatment_mean - (1 + lift) * control_mean) ** 2 - critical_value**2 * variance

    low, high = ArmContrast(treatment, control).compute_lift_interval(margin)
    observed_lift = treatment_mean / control_mean - 1
    assert low == pytest.approx(optimize.brentq(evaluate_equation, -1, observed_lift))
    expected_high = optimize.brentq(evaluate_equation, observed_lift, 1e9) if evaluate_equation(1e9) > 0 else math.nan
    assert high == pytest.approx(expected_high, nan_ok=True)
    assert (low > 0 or high < 0) == (abs(treatment_mean - control_mean) > margin)


def test_lift_interval_keeps_its_coverage_when_cuped_removes_most_variance():
    rng = np.random.default_rng(0)
    arm_indices = np.arange(400) % 2
    true_lift = 0.5
    is_covered = []
    for _ in range(400):
        covariates = rng.gamma(4, size=400)
        contrast = build_contrast(arm_indices, covariates + 2 * arm_indices + rng.normal(0, 0.3, 400), covariates)
        _, upper_bound, _ = contrast.compute_welch_test(significance_level=0.05)
        low, high = contrast.compute_lift_interval(upper_bound - contrast.difference)
        is_covered.append(low < true_lift < high)
    assert 0.92 < np.mean(is_covered) < 0.98


@pytest.mark.parametrize("price", [0.1, 9.99, 1 / 3])
def test_rounding_error_is_not_significant(price):
    arm_indices = (np.arange(50_000) % 7 == 0).astype(int)
    quantities = np.random.default_rng(0).gamma(2, size=len(arm_indices))
    assert get_verdict(build_contrast(arm_indices, np.full(len(arm_indices), price))) == "undecided"
    assert get_verdict(build_contrast(arm_indices, quantities * price, quantities)) == "undecided"


def test_difference_without_within_arm_variance_is_significant():
    arm_indices = np.arange(100) % 2
    assert get_verdict(build_contrast(arm_indices, arm_indices.astype(float))) == "better"


def test_ratio_with_few_users_in_its_denominator_is_undecided():
    arm_indices = np.arange(1000) % 2
    order_counts = (np.arange(1000) < 6).astype(float)
    revenue = order_counts * (10 + 50 * arm_indices + np.arange(1000))
    assert get_verdict(build_contrast(arm_indices, revenue, denominators=order_counts)) == "undecided"


@pytest.mark.parametrize("overrides", [{}, {"arm_weights": (0.9, 0.1)}, {"is_ratio": True}])
def test_daily_looks_keep_the_false_positive_rate_at_five_percent(overrides):
    rng = np.random.default_rng(0)
    scenario = SimulationScenario(user_count=1500, days=14, has_repeat_purchases=True, **overrides)
    assert sum(has_significant_result(simulate_experiment(scenario, rng)) for _ in range(100)) <= 5


def test_true_lift_is_covered_at_every_look_and_usually_detected():
    rng = np.random.default_rng(0)
    scenario = SimulationScenario(user_count=4000, days=14, sigma=1, lift=0.7)
    runs = [simulate_experiment(scenario, rng) for _ in range(100)]
    assert sum(is_lift_covered(rows, scenario.lift) for rows in runs) >= 95
    assert sum(map(has_significant_result, runs)) >= 80
