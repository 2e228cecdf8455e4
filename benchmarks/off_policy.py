"""Bias and interval coverage of the off-policy estimators, on synthetic logs and on the Open Bandit Dataset."""

import argparse
import logging

import numpy as np

from benchmarks.common import get_dataset_path, print_table
from limner.common.statistics import CRITICAL_Z, compute_korn_graubard_interval
from limner.experiments.off_policy.evaluation import estimate, format_click_rate
from tests.support.simulated_impressions import SCENARIOS, get_estimates, simulate_impressions

SIMULATION_HEADER = (
    *("scenario", "estimator", "true rate", "bias", "RMSE", "coverage", "coverage without the ESS cap"),
    *("coverage of ± 1.96 SE", "ESS", "diagnostics failed"),
)
OPEN_BANDIT_HEADER = ("open-bandit", "click rate", "95% interval", "effective sample size")


def iter_simulation_rows(name, scenario, log_count):
    """Yield one table row per estimator, summarizing `log_count` simulated logs."""
    results = []
    for seed in range(log_count):
        log, policy, true_rate = simulate_impressions(scenario, seed)
        results.append(estimate(log, policy))
    effective_sizes = np.array([result.effective_sample_size for result in results])

    def format_coverage(low, high):
        return f"{np.mean((low <= true_rate) & (true_rate <= high)):.1%}"

    for estimator in get_estimates(results[0]):
        estimates = [get_estimates(result)[estimator] for result in results]
        values = np.array([(value.rate, value.standard_error, value.low, value.high) for value in estimates])
        rates, standard_errors, lows, highs = values.T
        uncapped = compute_korn_graubard_interval(rates, standard_errors, effective_sizes)
        yield [
            name,
            estimator,
            format_click_rate(true_rate),
            f"{rates.mean() / true_rate - 1:+.1%} ± {rates.std() / true_rate / log_count**0.5:.1%}",
            f"{np.sqrt(np.mean((rates - true_rate) ** 2)) / true_rate:.1%}",
            format_coverage(lows, highs),
            format_coverage(uncapped.low, uncapped.high),
            format_coverage(rates - CRITICAL_Z * standard_errors, rates + CRITICAL_Z * standard_errors),
            f"{np.median(effective_sizes):,.0f}",
            f"{np.mean([not result.can_tell for result in results]):.1%}",
        ]


def iter_open_bandit_rows():
    """Yield the random policy's observed click rate, its estimates from the Thompson log, and that log's own rate."""
    thompson_result = estimate(get_dataset_path("open-bandit/bts.csv.gz"))
    random_result = estimate(get_dataset_path("open-bandit/random.csv.gz"))
    yield format_rate_row("random policy, observed", random_result.logged, random_result.row_count)
    for estimator, click_rate in get_estimates(thompson_result).items():
        yield format_rate_row(f"random policy, by {estimator}", click_rate, thompson_result.effective_sample_size)
    yield format_rate_row("Thompson sampling, observed", thompson_result.logged, thompson_result.row_count)


def format_rate_row(name, click_rate, sample_size):
    """Return a row of the Open Bandit table."""
    interval = f"{format_click_rate(click_rate.low)} to {format_click_rate(click_rate.high)}"
    return [name, format_click_rate(click_rate.rate), interval, f"{sample_size:,.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=1000, help="simulated logs per scenario")
    log_count = parser.parse_args().logs
    logging.disable()
    rows = []
    for name, scenario in SCENARIOS.items():
        rows += iter_simulation_rows(name, scenario, log_count)
    print_table(SIMULATION_HEADER, rows)
    print_table(OPEN_BANDIT_HEADER, iter_open_bandit_rows())


if __name__ == "__main__":
    main()
