"""Confidence intervals for proportions. Every function works elementwise and returns NaN for a sample of size 0."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

SIGNIFICANCE_LEVEL = 0.05


class Interval(NamedTuple):
    """Point estimates with the bounds of their confidence intervals."""

    estimate: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def compute_normal_quantile(probability: float) -> float:
    """Return the quantile of the standard normal distribution at `probability`."""
    return NormalDist().inv_cdf(probability)


def compute_critical_z(comparison_count: int = 1) -> float:
    """Return the two-sided critical value at `SIGNIFICANCE_LEVEL`, Bonferroni-corrected for `comparison_count`."""
    return compute_normal_quantile(1 - SIGNIFICANCE_LEVEL / 2 / max(comparison_count, 1))


CRITICAL_Z = compute_critical_z()


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> NDArray[np.float64]:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    return np.asarray(numerator / np.where(np.asarray(denominator) > 0, denominator, np.nan), float)


def compute_wilson_interval(successes: ArrayLike, trials: ArrayLike, z: float = CRITICAL_Z) -> Interval:
    """Return the proportion `successes / trials` with its Wilson score interval.

    With p the proportion and c = z² / trials, the bounds are (p + c/2 ± √(c (p (1 − p) + c/4))) / (1 + c).
    """
    proportion = divide_or_nan(successes, trials)
    correction = divide_or_nan(z**2, trials)
    root = np.sqrt(correction * (proportion * (1 - proportion) + correction / 4))
    # Association rule pruning meets exact ties with `low`, so its results depend on this order of operations.
    low = (proportion + correction / 2 - root) / (1 + correction)
    high = (proportion + correction / 2 + root) / (1 + correction)
    return Interval(proportion, low.clip(0, proportion), high.clip(proportion, 1))


def compute_newcombe_interval(first: Interval, second: Interval) -> Interval:
    """Return the difference `first − second` of two independent proportions, given their Wilson intervals."""
    difference = first.estimate - second.estimate
    return Interval(
        difference,
        difference - np.hypot(first.estimate - first.low, second.high - second.estimate),
        difference + np.hypot(first.high - first.estimate, second.estimate - second.low),
    )


def compute_korn_graubard_interval(
    estimate: ArrayLike, standard_error: ArrayLike, effective_sample_size: ArrayLike
) -> Interval:
    """Return the interval of a weighted proportion: Wilson's, at the sample size that has this standard error.

    At an estimate of 0 or 1 the standard error carries no information, so `effective_sample_size` is used instead.
    """
    proportion = np.clip(estimate, 0, 1)
    variance = np.square(standard_error)
    bernoulli_variance = proportion * (1 - proportion)
    sample_size = np.where(
        bernoulli_variance * variance > 0, divide_or_nan(bernoulli_variance, variance), effective_sample_size
    )
    return compute_wilson_interval(proportion * sample_size, sample_size)
