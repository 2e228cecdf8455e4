"""Statistical inference for A/B tests: from per-user outcomes to a lift with an interval valid under daily looks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, ndtr, stdtr, stdtrit

from limner.common.statistics import divide_or_nan
from limner.experiments.ab.outcomes import UserOutcomes
from limner.kernels.compilation import Float64Array

_RELATIVE_TOLERANCE = 1e-9
"""Smaller relative differences are attributed to floating-point rounding."""


class ArmStatistics(NamedTuple):
    """Summary statistics of one metric in one arm.

    Attributes:
        user_count: The users whose outcome is known.
        value: The mean per user or, for a ratio metric, the ratio of the totals.
        adjusted_value: `value` after the CUPED adjustment.
        variance: The variance of one user's adjusted outcome.
        shared_variance: The squared error that the adjusted values of all arms have in common. It cancels in a
            difference, but not in a lift.
        zero_denominator_count: The users who add nothing to a ratio's denominator, such as those without an order.
        denominator_total: The total of a ratio's denominator, or None for a mean per user.
    """

    user_count: int
    value: float
    adjusted_value: float
    variance: float
    shared_variance: float = 0.0
    zero_denominator_count: int = 0
    denominator_total: float | None = None

    @property
    def contributing_user_count(self) -> int:
        """The number of users on whom `value` is based."""
        return self.user_count - self.zero_denominator_count

    @property
    def squared_error(self) -> float:
        """The squared standard error of `adjusted_value`, without `shared_variance`."""
        return self.variance / max(self.user_count, 1)


@dataclass(frozen=True)
class ArmContrast:
    """A comparison of a treatment arm with the control. A quantity that is undefined is NaN."""

    treatment: ArmStatistics
    control: ArmStatistics

    @property
    def difference(self) -> float:
        """The treatment's adjusted value minus the control's."""
        return self.treatment.adjusted_value - self.control.adjusted_value

    @property
    def lift(self) -> float:
        """`difference` relative to the control's adjusted value, which must exceed its own standard error.

        Otherwise the ratio has no meaningful size: CUPED can move the value of a control without buyers just above 0.
        """
        control = self.control
        standard_error = math.sqrt(control.squared_error) if control.user_count > 1 else 0
        if control.value > 0 and control.adjusted_value > standard_error * (1 + _RELATIVE_TOLERANCE):
            return self.difference / control.adjusted_value
        return math.nan

    def compute_welch_test(self, significance_level: float) -> tuple[float, float, float]:
        """Return the bounds of Welch's interval for `difference`, and the p-value.

        They are valid only for a single analysis at a time that was fixed in advance.
        """
        standard_error = math.sqrt(self._squared_error)
        margin = float(stdtrit(self._degrees_of_freedom, 1 - significance_level / 2)) * standard_error
        p_value = math.nan
        if standard_error:
            p_value = float(2 * stdtr(self._degrees_of_freedom, -abs(self.difference) / standard_error))
        return self.difference - margin, self.difference + margin, p_value

    def compute_sequential_margin(self, day_count: int, significance_level: float) -> float:
        """Return the half-width of an interval for `difference` that is valid for one look per day.

        A small arm that happens to lack the rare large outcomes has both a low mean and a low variance. So the pooled
        variance, which is correct under the null hypothesis, is a lower bound for the squared error.
        """
        treatment = self.treatment
        control = self.control
        boundary = compute_sequential_boundary(day_count, significance_level)
        pooled_sum = sum(arm.user_count * arm.variance for arm in (treatment, control))
        pooled_squared_error = pooled_sum / max(treatment.user_count * control.user_count, 1)
        standard_error = math.sqrt(max(self._squared_error, pooled_squared_error))
        if standard_error:
            return float(stdtrit(self._degrees_of_freedom, float(ndtr(boundary)))) * standard_error
        if math.isclose(treatment.adjusted_value, control.adjusted_value, rel_tol=_RELATIVE_TOLERANCE):
            return math.nan
        # The outcome is constant within each arm, so the only variance is that between the arms.
        return boundary * abs(self.difference) / math.sqrt(treatment.user_count + control.user_count)

    def compute_lift_interval(self, margin: float) -> tuple[float, float]:
        """Return Fieller's interval for `lift`, given the `margin` of `difference`.

        It excludes 0 exactly when the interval of the difference does. The upper bound is NaN if the control's value
        may be 0.
        """
        treatment = self.treatment.adjusted_value
        control = self.control.adjusted_value
        squared_error = self._squared_error
        if not (self.control.value > 0 and control > 0 and margin > 0 and squared_error > 0):
            return math.nan, math.nan
        # Each variance term is scaled by the squared critical value, margin² / squared_error.
        treatment_term = margin**2 * self.treatment.squared_error / squared_error
        control_term = margin**2 * self.control.squared_error / squared_error
        shared_term = margin**2 * self.treatment.shared_variance / squared_error
        # The interval holds the ratios r = treatment / control with a r² − 2 b r + c ≤ 0.
        a = control**2 - control_term - shared_term
        b = treatment * control - shared_term
        c = treatment**2 - treatment_term - shared_term
        discriminant = (  # b² − a c, expanded to avoid cancellation.
            treatment**2 * control_term
            + treatment_term * (control**2 - control_term)
            + shared_term * (self.difference**2 - margin**2)
        )
        root = math.sqrt(max(discriminant, 0))
        if a > 0:
            return (b - root) / a - 1, (b + root) / a - 1
        low = c / (b + root) - 1 if treatment > 0 and c > 0 else math.nan
        return low, math.nan

    @property
    def _squared_error(self) -> float:
        return self.treatment.squared_error + self.control.squared_error

    @property
    def _degrees_of_freedom(self) -> float:
        """The Welch-Satterthwaite approximation."""
        denominator = sum(arm.squared_error**2 / max(arm.user_count - 1, 1) for arm in (self.treatment, self.control))
        return self._squared_error**2 / denominator if denominator > 0 else math.nan


def compute_sequential_boundary(day_count: int, significance_level: float) -> float:
    """Return the number of standard errors that a difference must exceed on day d: √((1 + 1/d) ln((1 + d) / α²)).

    This is Robbins' normal mixture boundary with one day's data as the unit, so it needs no prior guess of the lift or
    of the traffic. At α = 0.05 it is 3.66 on day 1, 3.04 on day 8 and 3.45 after a year.
    """
    return math.sqrt((1 + 1 / day_count) * math.log((1 + day_count) / significance_level**2))


def compute_arm_statistics(
    arm_indices: NDArray[np.intp],
    arm_count: int,
    numerator: UserOutcomes,
    denominator: UserOutcomes | None,
    cuped: bool,
) -> tuple[list[ArmStatistics], float]:
    """Summarize one metric in each arm. Users whose outcome is NaN are excluded.

    CUPED replaces each outcome y by y − θ (x − mean(x)), where x is the same metric before the exposure and θ is the
    within-arm regression slope of y on x.

    Args:
        arm_indices: Each user's arm.
        arm_count: The number of arms, including empty ones.
        numerator: The metric's outcomes.
        denominator: The outcomes of the denominator, for a ratio metric.
        cuped: Whether to apply the adjustment.

    Returns:
        Each arm's statistics, and the fraction of the variance that CUPED removed.
    """
    is_unknown = np.isnan(numerator.after + denominator.after if denominator else numerator.after)
    if is_unknown.any():
        arm_indices = arm_indices[~is_unknown]
        numerator = _filter_outcomes(numerator, ~is_unknown)
        denominator = _filter_outcomes(denominator, ~is_unknown) if denominator else None
    covariate = numerator.before
    if denominator:  # The residuals from the overall pre-exposure ratio.
        covariate = covariate - denominator.before * (numerator.before.sum() / (denominator.before.sum() or 1))

    moments = _compute_moments(arm_indices, arm_count, numerator, denominator, covariate)
    slope = 0.0
    shared_variance = 0.0
    covariate_offsets = moments.covariate_means
    if cuped and len(arm_indices):  # One slope for all arms, so that the adjustment favors none.
        covariate_offsets = covariate_offsets - covariate.mean()
        covariate_sum_of_squares = np.nansum(moments.covariate_sums_of_squares)
        covariate_rounding_error = len(arm_indices) * (_RELATIVE_TOLERANCE * np.abs(covariate).max()) ** 2
        if covariate_sum_of_squares > covariate_rounding_error:
            slope = np.nansum(moments.cross_products) / covariate_sum_of_squares
            shared_variance = float(slope**2 * covariate_sum_of_squares / len(arm_indices) ** 2)

    user_counts = moments.user_counts
    residual_sums = (
        moments.sums_of_squares - 2 * slope * moments.cross_products + slope**2 * moments.covariate_sums_of_squares
    )
    rounding_errors = (
        _RELATIVE_TOLERANCE * moments.sums_of_squares + user_counts * (_RELATIVE_TOLERANCE * moments.magnitudes) ** 2
    )
    residual_sums[residual_sums <= rounding_errors] = 0
    adjusted_values = moments.values - slope * covariate_offsets
    variances = divide_or_nan(residual_sums, user_counts - 1)
    statistics = [
        ArmStatistics(
            user_count=int(user_counts[index]),
            value=float(moments.values[index]),
            adjusted_value=float(adjusted_values[index]),
            variance=float(variances[index]),
            shared_variance=shared_variance,
            zero_denominator_count=int(moments.zero_denominator_counts[index]),
            denominator_total=float(moments.denominator_totals[index]) if denominator else None,
        )
        for index in range(arm_count)
    ]
    if not slope:
        return statistics, 0.0
    return statistics, float(max(1 - np.nansum(residual_sums) / np.nansum(moments.sums_of_squares), 0))


def compute_sample_ratio_p_value(user_counts: NDArray[np.intp], planned_fractions: Float64Array) -> float:
    """Return the p-value of Pearson's χ² test for a sample ratio mismatch; 1 if there are no users."""
    if not user_counts.any():
        return 1.0
    expected_counts = planned_fractions * user_counts.sum()
    chi_squared = (np.square(user_counts - expected_counts) / expected_counts).sum()
    return float(chdtrc(len(user_counts) - 1, chi_squared))


class _ArmMoments:
    """Per-arm moments of an outcome y and a covariate x. The floats are NaN for an arm without a positive denominator.

    Attributes:
        values: mean(y), or the ratio of the totals.
        magnitudes: The largest |y|, on the scale of `values`. It bounds the rounding error.
        sums_of_squares: Σ (y − mean(y))².
        cross_products: Σ (y − mean(y)) (x − mean(x)).
        covariate_sums_of_squares: Σ (x − mean(x))².
    """

    def __init__(self, arm_count: int) -> None:
        self.user_counts = np.zeros(arm_count, np.int64)
        self.zero_denominator_counts = np.zeros(arm_count, np.int64)
        self.denominator_totals = np.zeros(arm_count)
        self.values = np.full(arm_count, np.nan)
        self.magnitudes = np.full(arm_count, np.nan)
        self.covariate_means = np.full(arm_count, np.nan)
        self.sums_of_squares = np.full(arm_count, np.nan)
        self.cross_products = np.full(arm_count, np.nan)
        self.covariate_sums_of_squares = np.full(arm_count, np.nan)


def _compute_moments(
    arm_indices: NDArray[np.intp],
    arm_count: int,
    numerator: UserOutcomes,
    denominator: UserOutcomes | None,
    covariate: Float64Array,
) -> _ArmMoments:
    moments = _ArmMoments(arm_count)
    for index in range(arm_count):
        user_indices = np.flatnonzero(arm_indices == index)
        moments.user_counts[index] = len(user_indices)
        denominators = denominator.after.take(user_indices) if denominator else None
        denominator_total = len(user_indices) if denominators is None else denominators.sum()
        moments.denominator_totals[index] = denominator_total
        if not denominator_total > 0:
            continue
        outcomes = numerator.after.take(user_indices)
        value = outcomes.sum() / denominator_total
        moments.values[index] = value
        moments.magnitudes[index] = np.abs(outcomes).max() * len(user_indices) / denominator_total
        if denominators is None:
            outcomes -= value
        else:  # The delta method replaces each outcome by that user's influence on the arm's ratio.
            outcomes = (outcomes - value * denominators) * (len(user_indices) / denominator_total)
            moments.zero_denominator_counts[index] = len(user_indices) - np.count_nonzero(denominators)
        covariates = covariate.take(user_indices)
        moments.covariate_means[index] = covariates.mean()
        covariates -= moments.covariate_means[index]
        moments.sums_of_squares[index] = np.einsum("i,i", outcomes, outcomes)
        moments.cross_products[index] = np.einsum("i,i", outcomes, covariates)
        moments.covariate_sums_of_squares[index] = np.einsum("i,i", covariates, covariates)
    return moments


def _filter_outcomes(outcomes: UserOutcomes, mask: NDArray[np.bool_]) -> UserOutcomes:
    return UserOutcomes(outcomes.after[mask], outcomes.before[mask])
