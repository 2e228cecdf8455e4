"""Describes the long-tailed distributions of user activity and item popularity."""

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from limner.evaluation.metrics import compute_gini_coefficient

_MIN_TAIL_SIZE = 50
_MIN_TAIL_DIVISOR = 100  # The tail also covers at least 1% of the observations.
_MIN_DISTINCT_TAIL_VALUES = 3
_MAX_START_CANDIDATES = 40
_EXPONENT_GRID = np.arange(1.01, 8, 0.01)
_EXPONENT_DECIMALS = 2
_QUINTILE_COUNT = 5


class PowerLawFit(Struct, frozen=True):
    """A discrete power law: P(k) is proportional to k ** -exponent for k ≥ start.

    Attributes:
        exponent: The maximum-likelihood exponent.
        start: The lowest value that the fit covers.
        tail_fraction: The fraction of all observations that are at least `start`.
        ks_distance: The Kolmogorov-Smirnov distance between the fitted and the observed distribution of the tail.
        count_at_start: The fitted number of observations that equal `start`.
    """

    exponent: float
    start: int
    tail_fraction: float = field(name="share")
    ks_distance: float = field(name="distance")
    count_at_start: float = field(name="at_start")


class DegreeDistribution(Struct, frozen=True):
    """The distribution of a positive count, such as the number of items per user.

    Attributes:
        mean: The mean degree.
        median: The median degree.
        maximum: The highest degree.
        gini: The Gini coefficient of the degrees.
        top_quintile_fraction: The fraction of the sum of all degrees that the highest 20% account for.
        power_law: The fit of the tail, or None if there are too few observations.
        values: The distinct degrees, in ascending order.
        counts: The number of observations of each of `values`.
    """

    mean: float
    median: float
    maximum: int = field(name="most")
    gini: float
    top_quintile_fraction: float = field(name="top_fifth_share")
    power_law: PowerLawFit | None
    values: list[int]
    counts: list[int]


def compute_degree_distribution(degrees: NDArray[np.int64]) -> DegreeDistribution:
    """Summarize the positive elements of `degrees`, of which there must be at least one."""
    degrees = np.sort(degrees[degrees > 0])
    values, counts = np.unique(degrees, return_counts=True)
    top_quintile_start = len(degrees) * (_QUINTILE_COUNT - 1) // _QUINTILE_COUNT
    return DegreeDistribution(
        mean=float(degrees.mean()),
        median=float(np.median(degrees)),
        maximum=int(degrees[-1]),
        gini=compute_gini_coefficient(degrees),
        top_quintile_fraction=float(degrees[top_quintile_start:].sum() / degrees.sum()),
        power_law=fit_power_law(values, counts),
        values=values.tolist(),
        counts=counts.tolist(),
    )


def fit_power_law(values: NDArray[np.int64], counts: NDArray[np.int64]) -> PowerLawFit | None:
    """Fit a power law by maximum likelihood, from the start that minimizes the Kolmogorov-Smirnov distance.

    This follows Clauset, Shalizi and Newman (2009). A linear regression on a log-log plot would be biased by the many
    counts of 1 in the tail.

    Args:
        values: The distinct observed values, in ascending order.
        counts: The number of observations of each value.

    Returns:
        The fit, or None if there are too few observations.
    """
    from scipy.special import zeta  # SciPy is slow to import.

    tail_sizes = counts[::-1].cumsum()[::-1]
    tail_log_sums = (counts * np.log(values))[::-1].cumsum()[::-1]
    observation_count = tail_sizes[0]
    min_tail_size = max(_MIN_TAIL_SIZE, observation_count // _MIN_TAIL_DIVISOR)
    # A tail that starts at one of the last values would have fewer than `_MIN_DISTINCT_TAIL_VALUES`.
    candidate_tail_sizes = tail_sizes[: -(_MIN_DISTINCT_TAIL_VALUES - 1)]
    valid_start_count = np.count_nonzero(candidate_tail_sizes >= min_tail_size)
    if not valid_start_count:
        return None

    fits = []
    start_indices = np.unique(np.geomspace(1, valid_start_count, _MAX_START_CANDIDATES).round().astype(int) - 1)
    for start_index in start_indices:
        start = int(values[start_index])
        tail_size = int(tail_sizes[start_index])
        log_likelihoods = -tail_size * np.log(zeta(_EXPONENT_GRID, start)) - _EXPONENT_GRID * tail_log_sums[start_index]
        exponent = round(float(_EXPONENT_GRID[log_likelihoods.argmax()]), _EXPONENT_DECIMALS)
        normalizer = float(zeta(exponent, start))
        fitted_survival = zeta(exponent, values[start_index:]) / normalizer
        observed_survival = tail_sizes[start_index:] / tail_size
        fit = PowerLawFit(
            exponent=exponent,
            start=start,
            tail_fraction=float(tail_size / observation_count),
            ks_distance=float(np.abs(fitted_survival - observed_survival).max()),
            count_at_start=tail_size * start**-exponent / normalizer,
        )
        fits.append(fit)
    return min(fits, key=lambda fit: fit.ks_distance)
