"""The balance check: whether the arms already differed before the exposure, as randomized arms do only by chance."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from limner.experiments.ab.result import BalanceCheck
from limner.kernels.compilation import Float64Array

BALANCE_SIGNIFICANCE_LEVEL = 0.002

_MAX_BIN_COUNT = 32
_MAX_QUANTILE_SAMPLE_SIZE = 20_000
_PERMUTATION_COUNT = 20_000
_RELATIVE_TOLERANCE = 1e-9


def check_balance(
    arm_names: Sequence[str], arm_indices: NDArray[np.intp], measures: Mapping[str, Float64Array], window_days: int
) -> BalanceCheck | None:
    """Compare each arm with the control on each measure, and return the comparison with the smallest p-value.

    Args:
        arm_names: The arms, the control first.
        arm_indices: Each user's arm.
        measures: Each user's pre-exposure total, by metric name.
        window_days: The length of the period that `measures` cover.

    Returns:
        None if no arm can be compared with the control, or if every measure is the same for all users.
    """
    arm_count = len(arm_names)
    user_counts = np.bincount(arm_indices, minlength=arm_count)
    treatment_indices = np.flatnonzero(user_counts[1:]) + 1
    if not (user_counts[0] and len(treatment_indices)):
        return None
    varying_measures = {name: values for name, values in measures.items() if values.min() < values.max()}
    test_count = len(varying_measures) * len(treatment_indices)
    checks = []
    for name, values in varying_measures.items():
        bin_counts = _count_users_by_bin(values, arm_indices, arm_count)
        means = np.bincount(arm_indices, values, arm_count) / np.maximum(user_counts, 1)
        for index in treatment_indices.tolist():
            p_value = compute_rank_sum_p_value(
                bin_counts[index], bin_counts[0], BALANCE_SIGNIFICANCE_LEVEL / test_count
            )
            corrected_p_value = min(p_value * test_count, 1.0)
            checks.append(
                BalanceCheck(
                    is_balanced=corrected_p_value >= BALANCE_SIGNIFICANCE_LEVEL,
                    p_value=corrected_p_value,
                    metric=name,
                    arm=arm_names[index],
                    value=float(means[index]),
                    control_value=float(means[0]),
                    days=window_days,
                )
            )
    return min(checks, key=lambda check: check.p_value, default=None)


def compute_rank_sum_p_value(
    treatment_counts: NDArray[np.intp], control_counts: NDArray[np.intp], significance_level: float
) -> float:
    """Return the two-sided p-value of Wilcoxon's rank-sum test, given each arm's user count per ordered bin.

    Ranks make the test robust to heavy tails. Its normal approximation is too small if few users have a nonzero value
    or an arm is small, so a p-value below `significance_level` is confirmed by random reassignments of the users.
    """
    counts = treatment_counts + control_counts
    user_count = int(counts.sum())
    treatment_count = int(treatment_counts.sum())
    centered_ranks = counts.cumsum() - counts / 2 - user_count / 2
    deviation = abs(treatment_counts @ centered_ranks)
    rank_variance = counts @ centered_ranks**2 / (user_count - 1)
    variance = rank_variance * treatment_count * (user_count - treatment_count) / user_count
    if not variance:
        return 1.0
    p_value = float(2 * ndtr(-deviation / math.sqrt(variance)))
    if p_value >= significance_level:
        return p_value
    rng = np.random.default_rng(seed=0)
    reassigned_counts = rng.multivariate_hypergeometric(counts, treatment_count, _PERMUTATION_COUNT)
    is_as_extreme = np.abs(reassigned_counts @ centered_ranks) >= deviation * (1 - _RELATIVE_TOLERANCE)
    return max(p_value, float(is_as_extreme.mean()))


def _count_users_by_bin(values: Float64Array, arm_indices: NDArray[np.intp], arm_count: int) -> NDArray[np.intp]:
    """Return an arms-by-bins matrix of user counts. The bins are 0 and the quantiles of the other values."""
    nonzero_values = values[values != 0]
    sample = nonzero_values[:: len(nonzero_values) // _MAX_QUANTILE_SAMPLE_SIZE + 1]
    quantiles = np.quantile(sample, np.linspace(0, 1, _MAX_BIN_COUNT), method="lower")
    upper_edges = np.unique([*quantiles, np.nextafter(0, -1), 0])
    bin_count = len(upper_edges) + 1
    cell_indices = arm_indices * bin_count + np.searchsorted(upper_edges, values)
    return np.bincount(cell_indices, minlength=arm_count * bin_count).reshape(arm_count, bin_count)
