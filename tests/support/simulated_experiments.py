"""Simulated experiments that are analyzed every day with Limner's own inference."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from limner.common.statistics import SIGNIFICANCE_LEVEL
from limner.experiments.ab.analysis import compare_arm
from limner.experiments.ab.inference import ArmContrast, compute_arm_statistics
from limner.experiments.ab.outcomes import UserOutcomes

# Mean order counts per user: before the experiment, in a single visit, and per day with repeat purchases.
_PRE_EXPOSURE_ORDER_RATE = 2
SINGLE_VISIT_ORDER_RATE = 0.3
_DAILY_ORDER_RATE = 0.05
# The parts of `sigma` that lie between users and between one user's orders. Their squares sum to 1.
_USER_SIGMA_FRACTION = 0.8
ORDER_SIGMA_FRACTION = 0.6


class CumulativeOutcomes(NamedTuple):
    """One metric: each user's pre-exposure total, and a days-by-users matrix of their running totals."""

    before: np.ndarray
    after: np.ndarray


class ExperimentData(NamedTuple):
    """Each user's arm and enrollment day, sorted by that day, with the numerator and denominator of the metric."""

    arm_count: int
    arm_indices: np.ndarray
    entry_days: np.ndarray
    numerator: CumulativeOutcomes
    denominator: CumulativeOutcomes | None = None


class DailyAnalysis(NamedTuple):
    """The results of the treatment arms on one day, and the fraction of the variance that CUPED removed."""

    rows: list
    variance_removed: float


@dataclass(frozen=True)
class SimulationScenario:
    """An experiment on users who differ in purchase frequency and in spend. Order values are lognormal.

    Attributes:
        daily_growth: The ratio of new users from one day to the next. At 0, all users enroll on the first day.
        has_repeat_purchases: Whether users keep buying after their first day.
        is_ratio: Whether the metric is revenue per order instead of revenue per user.
        sigma: The standard deviation of the logarithm of an order's value.
        lift: The true effect on order values in the treatment arms.
    """

    user_count: int = 2800
    days: int = 28
    arm_weights: tuple[float, ...] = (0.5, 0.5)
    daily_growth: float = 1
    has_repeat_purchases: bool = False
    is_ratio: bool = False
    sigma: float = 1.5
    lift: float = 0

    def generate_data(self, rng):
        """Draw the `ExperimentData` of one experiment."""
        user_count = self.user_count
        daily_arrivals = float(self.daily_growth) ** np.arange(self.days)
        entry_days = np.sort(rng.choice(self.days, user_count, p=daily_arrivals / daily_arrivals.sum()))
        arm_indices = rng.choice(len(self.arm_weights), user_count, p=self.arm_weights)
        frequencies = rng.gamma(shape=0.5, scale=2, size=user_count)  # Their mean is 1.
        spend_levels = rng.lognormal(mean=3, sigma=self.sigma * _USER_SIGMA_FRACTION, size=user_count)

        def draw_orders(order_rates):
            buyers = np.repeat(np.arange(user_count), rng.poisson(order_rates))
            order_factors = rng.lognormal(sigma=self.sigma * ORDER_SIGMA_FRACTION, size=len(buyers))
            return buyers, spend_levels[buyers] * order_factors

        earlier_buyers, earlier_values = draw_orders(_PRE_EXPOSURE_ORDER_RATE * frequencies)
        if self.has_repeat_purchases:
            active_days = self.days - entry_days
            order_rate = _DAILY_ORDER_RATE
        else:
            active_days = np.ones(user_count, int)
            order_rate = SINGLE_VISIT_ORDER_RATE
        buyers, order_values = draw_orders(frequencies * active_days * order_rate)
        order_days = entry_days[buyers] + rng.integers(active_days[buyers])
        order_values *= np.where(arm_indices[buyers] > 0, 1 + self.lift, 1)

        def accumulate_orders(earlier_weights, weights):
            before = np.bincount(earlier_buyers, earlier_weights, minlength=user_count).astype(float)
            flat_indices = order_days * user_count + buyers  # Into the days-by-users matrix.
            daily_totals = np.bincount(flat_indices, weights, minlength=self.days * user_count)
            return CumulativeOutcomes(before, daily_totals.reshape(self.days, -1).cumsum(axis=0, dtype=float))

        revenue = accumulate_orders(earlier_values, order_values)
        order_counts = accumulate_orders(earlier_weights=None, weights=None) if self.is_ratio else None
        return ExperimentData(len(self.arm_weights), arm_indices, entry_days, revenue, order_counts)


def iter_daily_analyses(data, cuped=True):
    """Yield a `DailyAnalysis` for each day, on the users who have enrolled by then."""
    significance_level = SIGNIFICANCE_LEVEL / (data.arm_count - 1)
    for day in range(len(data.numerator.after)):
        user_count = np.searchsorted(data.entry_days, day, side="right")
        numerator = _slice_outcomes(data.numerator, day, user_count)
        denominator = _slice_outcomes(data.denominator, day, user_count) if data.denominator else None
        (control, *treatments), variance_removed = compute_arm_statistics(
            data.arm_indices[:user_count], data.arm_count, numerator, denominator, cuped
        )
        contrasts = [ArmContrast(treatment, control) for treatment in treatments]
        rows = [
            compare_arm("", contrast, sign=1, day_count=day + 1, significance_level=significance_level)
            for contrast in contrasts
        ]
        yield DailyAnalysis(rows, variance_removed)


def collect_rows(analyses):
    """Return the rows of all daily analyses, in order."""
    rows = []
    for analysis in analyses:
        rows += analysis.rows
    return rows


def simulate_experiment(scenario, rng):
    """Draw one experiment, and return the rows of all its daily analyses."""
    return collect_rows(iter_daily_analyses(scenario.generate_data(rng)))


def has_significant_result(rows):
    """Return whether any row has a verdict."""
    return any(row.verdict != "undecided" for row in rows)


def is_lift_covered(rows, lift):
    """Return whether every row's interval contains `lift`. An unknown bound counts as infinite."""
    return all((row.low is None or row.low <= lift) and (row.high is None or lift <= row.high) for row in rows)


def _slice_outcomes(outcomes, day, user_count):
    return UserOutcomes(outcomes.after[day, :user_count], outcomes.before[:user_count])
