"""False positive rate, interval coverage and power of the experiment analysis, with one look per day."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import limner
from benchmarks.common import get_dataset_path, print_table
from limner.common.statistics import SIGNIFICANCE_LEVEL
from limner.experiments.ab.inference import ArmContrast, compute_arm_statistics
from limner.experiments.ab.outcomes import PRE_EXPOSURE_DAYS, UserOutcomes
from tests.support.simulated_experiments import (
    ORDER_SIGMA_FRACTION,
    SINGLE_VISIT_ORDER_RATE,
    CumulativeOutcomes,
    ExperimentData,
    SimulationScenario,
    collect_rows,
    has_significant_result,
    is_lift_covered,
    iter_daily_analyses,
    simulate_experiment,
)

SCENARIOS = {
    "daily cohorts": SimulationScenario(),
    "revenue keeps accumulating": SimulationScenario(has_repeat_purchases=True),
    "a one-day campaign, for 90 days": SimulationScenario(1000, 90, daily_growth=0, has_repeat_purchases=True),
    "90/10 split": SimulationScenario(arm_weights=(0.9, 0.1), has_repeat_purchases=True),
    "10/90 split": SimulationScenario(arm_weights=(0.1, 0.9)),
    "200 users": SimulationScenario(200, has_repeat_purchases=True),
    "traffic grows 30% a day": SimulationScenario(daily_growth=1.3),
    "revenue per order (a ratio)": SimulationScenario(has_repeat_purchases=True, is_ratio=True),
    "a ratio, split 90/10": SimulationScenario(arm_weights=(0.9, 0.1), has_repeat_purchases=True, is_ratio=True),
    "three arms": SimulationScenario(arm_weights=(1 / 3,) * 3),
}
COVERAGE_SCENARIOS = ("daily cohorts", "revenue keeps accumulating", "90/10 split", "revenue per order (a ratio)")
COVERAGE_LIFT = 0.2
POWER_DURATIONS_DAYS = (14, 28, 56)
# For each real dataset: its file, and the start date of the A/A test.
DATASETS = {
    "online-retail": ("online-retail/online_retail.csv.gz", "2011-09-05"),
    "complete-journey": ("complete-journey/transactions.parquet", "2017-09-04"),
}

_Z_FOR_80_PERCENT_POWER = 2.8016  # z(0.975) + z(0.8)
_FREQUENCY_SECOND_MOMENT = 3  # Of the simulation's Gamma(0.5, 2) purchase frequency.
_FIXED_POINT_ITERATIONS = 100


def average_trials(run_trial, run_count, seed):
    """Return the mean of each result of `run_trial`. Each trial has its own seed, so the core count has no effect."""
    return np.mean([run_trial(np.random.default_rng([*seed, run])) for run in range(run_count)], axis=0)


def measure_false_positives(data):
    """Return whether an A/A test is significant with CUPED, without it, and by a daily t-test; and CUPED's effect."""
    adjusted_analyses = list(iter_daily_analyses(data, cuped=True))
    unadjusted_rows = collect_rows(iter_daily_analyses(data, cuped=False))
    p_values = [row.fixed.p_value for row in unadjusted_rows if row.margin is not None]
    return [
        has_significant_result(collect_rows(adjusted_analyses)),
        has_significant_result(unadjusted_rows),
        any(p_value is not None and p_value < SIGNIFICANCE_LEVEL for p_value in p_values),
        adjusted_analyses[-1].variance_removed,
    ]


def run_simulated_aa_trial(scenario, rng):
    """Return the false positives of one simulated experiment without an effect."""
    *false_positives, _ = measure_false_positives(scenario.generate_data(rng))
    return false_positives


def run_real_aa_trial(revenue, rng):
    """Split real customers into two arms at random, and return the result of `measure_false_positives`."""
    user_count = len(revenue.before)
    arm_indices = rng.integers(2, size=user_count)
    return measure_false_positives(ExperimentData(2, arm_indices, np.zeros(user_count, int), revenue))


def run_coverage_trial(scenario, rng):
    """Return whether the intervals contain the true lift on every day, and on the last day."""
    rows = simulate_experiment(scenario, rng)
    return [is_lift_covered(rows, scenario.lift), is_lift_covered(rows[-1:], scenario.lift)]


def run_power_trial(scenario, rng):
    """Return whether daily looks at all users detect the lift, and whether one t-test on half of them does.

    Neither uses CUPED.
    """
    data = scenario.generate_data(rng)
    is_detected_daily = any(analysis.rows[0].verdict == "better" for analysis in iter_daily_analyses(data, cuped=False))
    half_outcomes = UserOutcomes(data.numerator.after[-1, ::2], data.numerator.before[::2])
    (control, treatment), _ = compute_arm_statistics(data.arm_indices[::2], 2, half_outcomes, None, False)
    lower_bound, _, _ = ArmContrast(treatment, control).compute_welch_test(SIGNIFICANCE_LEVEL)
    return [is_detected_daily, lower_bound > 0]


def create_power_scenario(days, fixed_horizon_user_count=3000, sigma=1):
    """Return a scenario with the lift that a fixed-horizon test detects with 80% power, and twice that test's users."""
    # The squared coefficient of variation of a user's revenue, from the exact moments of the simulation.
    order_rate = SINGLE_VISIT_ORDER_RATE
    cross_order_term = order_rate**2 * _FREQUENCY_SECOND_MOMENT * math.exp(-((ORDER_SIGMA_FRACTION * sigma) ** 2))
    squared_variation = (order_rate + cross_order_term) * math.exp(sigma**2) / order_rate**2 - 1
    users_per_arm = fixed_horizon_user_count / 2
    lift = 0.0
    for _ in range(_FIXED_POINT_ITERATIONS):  # The treatment's variance depends on the lift.
        lift = _Z_FOR_80_PERCENT_POWER * math.sqrt(squared_variation * (1 + (1 + lift) ** 2) / users_per_arm)
    return SimulationScenario(2 * fixed_horizon_user_count, days, sigma=sigma, lift=lift)


def load_customer_revenue(dataset_name, days=28):
    """Return the `CumulativeOutcomes` of the customers who bought in the weeks before the dataset's start date."""
    file_name, start_date = DATASETS[dataset_name]
    events = limner.read_events(get_dataset_path(file_name), timezone="UTC").table.select(
        ["user", "time", "action", "amount"]
    )
    lines = events.to_pandas().dropna().query("action in ('purchase', 'return')")
    lines["day"] = (lines.time - pd.Timestamp(start_date, tz="UTC")).dt.days
    before = lines[lines.day.between(-PRE_EXPOSURE_DAYS, -1)].groupby("user").amount.sum()
    daily_revenue = lines[lines.day.between(0, days - 1)].pivot_table("amount", "day", "user", "sum")
    after = daily_revenue.reindex(index=range(days), columns=before.index).fillna(0).cumsum()
    return CumulativeOutcomes(before.to_numpy(), after.to_numpy())


def define_tables():
    """Return, for each table header, its rows as pairs of leading cells and a trial function."""
    revenue_by_dataset = {name: load_customer_revenue(name) for name in DATASETS}
    false_positive_titles = ("false positives with CUPED", "without CUPED", "with a daily t-test")
    return {
        ("A/A tests", "users", *false_positive_titles): [
            ([name, f"{scenario.user_count:,}"], partial(run_simulated_aa_trial, scenario))
            for name, scenario in SCENARIOS.items()
        ],
        ("A/A splits", "users", *false_positive_titles, "variance removed"): [
            ([f"`{name}`", f"{len(revenue.before):,}"], partial(run_real_aa_trial, revenue))
            for name, revenue in revenue_by_dataset.items()
        ],
        (f"a lift of {COVERAGE_LIFT:.0%}", "coverage at every look", "at the last look"): [
            ([name], partial(run_coverage_trial, replace(SCENARIOS[name], lift=COVERAGE_LIFT)))
            for name in COVERAGE_SCENARIOS
        ],
        ("days", "lift", "users", "power", "power of one t-test on half the users"): [
            ([scenario.days, f"{scenario.lift:.0%}", f"{scenario.user_count:,}"], partial(run_power_trial, scenario))
            for scenario in map(create_power_scenario, POWER_DURATIONS_DAYS)
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="simulated experiments per row")
    run_count = parser.parse_args().runs
    tables = define_tables()
    with ProcessPoolExecutor() as pool:
        pending_tables = {}
        for table_index, (header, rows) in enumerate(tables.items()):
            pending_tables[header] = [
                (cells, pool.submit(average_trials, run_trial, run_count, (table_index, row_index)))
                for row_index, (cells, run_trial) in enumerate(rows)
            ]
        for header, pending_rows in pending_tables.items():
            print_table(header, [[*cells, *map("{:.1%}".format, future.result())] for cells, future in pending_rows])
            print()


if __name__ == "__main__":
    main()
