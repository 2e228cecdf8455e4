"""The BG/NBD model of repeat purchases, and the Gamma-Gamma model of order values. Time is measured in days.

Fader, Hardie and Lee (2005), "Counting Your Customers the Easy Way", Marketing Science 24(2).
Fader, Hardie and Lee (2005), "RFM and CLV: Using Iso-Value Curves for Customer Base Analysis", JMR 42(4).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, digamma, expit, gammaln, hyp2f1

from limner.common.threads import limit_blas_threads
from limner.labels.base import Float64Array

MAX_FITTED_USERS = 5_000
"""The parameters are estimated from an evenly spaced sample of at most this many users."""

# The likelihood has no maximum in a population without dropout, or without differences between users.
_LOG_SHAPE_BOUNDS = (-6.0, 6.0)
_LOG_SCALE_BOUNDS = (-6.0, 12.0)


class RepeatHistories(NamedTuple):
    """The sufficient statistics of BG/NBD, with one value per user. They are NaN for a user without a purchase.

    Attributes:
        repeat_counts: x, the number of purchases after the first.
        span_days: t_x, the time from the first purchase to the last.
        age_days: T, the time from the first purchase to the end of the observation.
    """

    repeat_counts: Float64Array
    span_days: Float64Array
    age_days: Float64Array


@dataclass(frozen=True)
class BgNbd:
    """A user buys at a Poisson rate ~ Gamma(r, alpha), and drops out after a repeat with probability ~ Beta(a, b)."""

    r: float
    alpha: float
    a: float
    b: float

    @classmethod
    def fit(cls, histories: RepeatHistories) -> BgNbd:
        """Return the maximum likelihood estimate."""
        user_indices = _sample_indices(np.isfinite(np.sum(histories, axis=0)))
        sample = RepeatHistories(*(values[user_indices] for values in histories))
        counts, count_frequencies = np.unique(sample.repeat_counts, return_counts=True)

        def compute_log_likelihood(parameters: Float64Array) -> tuple[float, Float64Array]:
            r, alpha, a, b = parameters
            x = sample.repeat_counts
            dropout_log_odds = cls(r, alpha, a, b)._compute_dropout_log_odds(sample)
            dropout = expit(dropout_log_odds)
            log_age = np.log(alpha + sample.age_days)
            count_terms = gammaln(r + counts) - gammaln(r) + r * np.log(alpha) + betaln(a, b + counts) - betaln(a, b)
            user_terms = np.logaddexp(0, dropout_log_odds) - (r + x) * log_age

            # Each user's gradient is that of the two cases, active and dropped out, weighted by their posteriors.
            log_exposure = log_age + dropout * (np.log(alpha + sample.span_days) - log_age)
            inverse_exposure = dropout / (alpha + sample.span_days) + (1 - dropout) / (alpha + sample.age_days)
            beta_terms = digamma(a + b) - digamma(a + b + counts)
            gradient = [
                np.sum(count_frequencies * (digamma(r + counts) - digamma(r) + np.log(alpha))) - log_exposure.sum(),
                np.sum(r / alpha - (r + x) * inverse_exposure),
                np.sum(count_frequencies * beta_terms) + dropout.sum() / a,
                np.sum(count_frequencies * (beta_terms + digamma(b + counts) - digamma(b)))
                - np.sum(dropout / (b + np.maximum(x - 1, 0))),
            ]
            return np.sum(count_frequencies * count_terms) + user_terms.sum(), np.array(gradient)

        bounds = [_LOG_SHAPE_BOUNDS, _LOG_SCALE_BOUNDS, _LOG_SHAPE_BOUNDS, _LOG_SHAPE_BOUNDS]
        return cls(*_maximize_likelihood(compute_log_likelihood, [1, 20, 0.9, 3], bounds, len(user_indices)))

    def compute_dropout_probabilities(self, histories: RepeatHistories) -> Float64Array:
        """Return 1 − P(alive). It is 0 for a user without a repeat purchase."""
        return np.asarray(expit(self._compute_dropout_log_odds(histories)))

    def compute_purchase_probabilities(self, histories: RepeatHistories, horizon_days: float) -> Float64Array:
        """Return the probability of at least one purchase in the next `horizon_days`."""
        exposure_days = self.alpha + histories.age_days
        no_purchase = (exposure_days / (exposure_days + horizon_days)) ** (self.r + histories.repeat_counts)
        return np.asarray((1 - self.compute_dropout_probabilities(histories)) * (1 - no_purchase))

    def compute_expected_purchases(self, histories: RepeatHistories, horizon_days: float) -> Float64Array:
        """Return the expected number of purchases in the next `horizon_days`.

        This is the paper's equation 10 after Euler's transformation, which keeps ₂F₁ from overflowing for a large x.
        """
        z = horizon_days / (self.alpha + histories.age_days + horizon_days)
        c = self.a + self.b + histories.repeat_counts - 1
        series = (1 - z) ** (self.a - 1) * hyp2f1(self.a + self.b - 1 - self.r, self.a - 1, c, z)
        return np.asarray((1 - self.compute_dropout_probabilities(histories)) * c / (self.a - 1) * (1 - series))

    def _compute_dropout_log_odds(self, histories: RepeatHistories) -> Float64Array:
        x = histories.repeat_counts
        log_exposure_ratio = np.log((self.alpha + histories.age_days) / (self.alpha + histories.span_days))
        log_odds = np.log(self.a / (self.b + np.maximum(x - 1, 0))) + (self.r + x) * log_exposure_ratio
        return np.where(x > 0, log_odds, -np.inf)


@dataclass(frozen=True)
class GammaGamma:
    """A user's order values are ~ Gamma(p, ν), with a rate ν ~ Gamma(q, gamma). q exceeds 1, so the mean is finite."""

    p: float
    q: float
    gamma: float

    @classmethod
    def fit(cls, order_counts: Float64Array, mean_values: Float64Array) -> GammaGamma:
        """Return the maximum likelihood estimate from the users with orders of a positive mean value."""
        user_indices = _sample_indices((order_counts > 0) & (mean_values > 0))
        x = order_counts[user_indices]
        unit = float(np.median(mean_values[user_indices])) if len(user_indices) else 1.0  # Makes `gamma` about 1.
        totals = x * mean_values[user_indices] / unit
        counts, count_frequencies = np.unique(x, return_counts=True)

        def compute_log_likelihood(parameters: Float64Array) -> tuple[float, Float64Array]:
            p, excess_q, gamma = parameters
            q = 1 + excess_q
            total_log_fractions = -np.log1p(gamma / totals)
            gamma_log_fractions = -np.log1p(totals / gamma)
            user_terms = p * x * total_log_fractions + q * gamma_log_fractions
            joint_digamma = digamma(p * counts + q)
            gradient = [
                np.sum(count_frequencies * counts * (joint_digamma - digamma(p * counts)))
                + np.sum(x * total_log_fractions),
                np.sum(count_frequencies * (joint_digamma - digamma(q))) + gamma_log_fractions.sum(),
                np.sum(q / gamma - (p * x + q) / (gamma + totals)),
            ]
            return user_terms.sum() - np.sum(count_frequencies * betaln(p * counts, q)), np.array(gradient)

        p, excess_q, gamma = _maximize_likelihood(compute_log_likelihood, [2, 2, 1], [_LOG_SHAPE_BOUNDS] * 3, len(x))
        return cls(p, 1 + excess_q, gamma * unit)

    def compute_expected_values(self, order_counts: Float64Array, mean_values: Float64Array) -> Float64Array:
        """Return the expected value of a future order: the user's own mean, shrunk toward that of the population."""
        totals = order_counts * np.fmax(mean_values, 0)
        return np.asarray(self.p * (self.gamma + totals) / (self.p * order_counts + self.q - 1))


def _sample_indices(mask: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(mask)
    return indices[:: 1 + len(indices) // MAX_FITTED_USERS]


def _maximize_likelihood(
    compute_log_likelihood: Callable[[Float64Array], tuple[float, Float64Array]],
    initial_parameters: Sequence[float],
    log_bounds: Sequence[tuple[float, float]],
    user_count: int,
) -> list[float]:
    """Maximize a function that also returns its gradient, over the logarithms of its positive parameters."""
    from scipy.optimize import minimize  # Slow to import, and only training needs it.

    def compute_loss(log_parameters: Float64Array) -> tuple[float, Float64Array]:
        parameters = np.exp(log_parameters)
        log_likelihood, gradient = compute_log_likelihood(parameters)
        scale = -1 / max(user_count, 1)
        return scale * log_likelihood, scale * gradient * parameters

    with limit_blas_threads():
        solution = minimize(compute_loss, np.log(initial_parameters), jac=True, method="L-BFGS-B", bounds=log_bounds)
    return [float(value) for value in np.exp(solution.x)]
