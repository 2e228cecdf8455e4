"""Off-policy estimators of a click rate, on plain arrays: IPW, self-normalized IPW and doubly robust.

Importance weights are never clipped.
"""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from limner.common.statistics import compute_wilson_interval
from limner.kernels.compilation import Float64Array

Codes = NDArray[np.int64]
"""Integer codes, counted from 0, of the values of a column."""

_FOLD_COUNT = 5
_FOLD_SEED = 0
_PRIOR_CLICKS = 10
"""Shrinks each factor of the click model toward 1. With this many expected clicks, a factor moves halfway."""


class ClickRateEstimate(msgspec.Struct, frozen=True):
    """A click rate with its cluster-robust standard error and its 95% interval."""

    rate: float
    standard_error: float = msgspec.field(name="error")
    low: float
    high: float


@dataclass(frozen=True)
class PolicyDistribution:
    """A target policy as a list of entries (key, item, probability), joined to the logged impressions.

    A key is a combination of the values that the policy depends on, such as a user and a position.

    Attributes:
        keys: The key of each entry.
        items: The item of each entry.
        probabilities: The probability of each entry's item, given its key.
        row_keys: The key of each impression.
        row_items: The item of each impression.
        row_entries: The entry of each impression, or -1 if the policy would not have shown its item.
    """

    keys: Codes
    items: Codes
    probabilities: Float64Array
    row_keys: Codes
    row_items: Codes
    row_entries: Codes

    def compute_unsupported_fraction(self) -> float:
        """Return the policy's probability mass, averaged over impressions, on items that the log never showed."""
        impression_counts = np.bincount(self.row_keys, minlength=self.keys.max() + 1)[self.keys]
        is_unsupported = ~np.isin(self.items, self.row_items)
        return float((impression_counts * self.probabilities)[is_unsupported].sum() / len(self.row_keys))


def compute_effective_sample_size(weights: Float64Array) -> float:
    """Return Kish's effective sample size, (Σ w)² / Σ w², or 0 if all weights are 0."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def compute_clustered_standard_error(values: Float64Array, clusters: Codes) -> float:
    """Return the standard error of the mean of `values`, where only whole clusters are independent."""
    cluster_residuals = np.bincount(clusters, values - values.mean())
    cluster_count = len(cluster_residuals)
    return float(np.sqrt(np.square(cluster_residuals).sum() * cluster_count / max(cluster_count - 1, 1)) / len(values))


@dataclass(frozen=True)
class WeightedClicks:
    """Logged impressions with their importance weights.

    Attributes:
        clicks: 1 for an impression that was clicked, and otherwise 0.
        weights: The target policy's probability of the logged item, divided by its propensity.
        clusters: The independent unit, such as the user, of each impression.
    """

    clicks: Float64Array
    weights: Float64Array
    clusters: Codes

    def estimate_ipw(self) -> ClickRateEstimate:
        """Return the inverse propensity weighting estimate, mean(w × click)."""
        terms = self.weights * self.clicks
        return self._create_estimate(terms.mean(), terms)

    def estimate_self_normalized(self) -> ClickRateEstimate:
        """Return the self-normalized estimate, Σ (w × click) / Σ w."""
        rate = self._weighted_click_rate
        influences = self.weights * (self.clicks - rate) / (self.weights.mean() or 1)
        return self._create_estimate(rate, influences)

    def estimate_doubly_robust(self, policy: PolicyDistribution, positions: Codes) -> ClickRateEstimate:
        """Return mean(predicted rate of the policy + w × (click − predicted rate of the logged item))."""
        logged_item_rates, policy_rates = predict_click_rates(self.clicks, policy, positions, self.clusters)
        terms = policy_rates + self.weights * (self.clicks - logged_item_rates)
        return self._create_estimate(terms.mean(), terms)

    @property
    def _weighted_click_rate(self) -> float:
        return float((self.weights * self.clicks).sum() / (self.weights.sum() or 1))

    def _create_estimate(self, rate: float, terms: Float64Array) -> ClickRateEstimate:
        """Add Wilson's interval, at the sample size that matches the standard error of the mean of `terms`.

        That size is capped at the effective sample size. If the few heavily weighted rows happen to have no click, both
        the estimate and its standard error are too low, and only the weights reveal the uncertainty.
        """
        standard_error = compute_clustered_standard_error(terms, self.clusters)
        sample_size = compute_effective_sample_size(self.weights)
        if not sample_size:
            return ClickRateEstimate(float(rate), standard_error, low=0.0, high=1.0)
        weighted_rate = self._weighted_click_rate
        bernoulli_variance = weighted_rate * (1 - weighted_rate)
        if standard_error and bernoulli_variance > 0:
            sample_size = min(sample_size, bernoulli_variance / standard_error**2)
        interval = compute_wilson_interval(np.clip(rate, 0, 1) * sample_size, sample_size)
        return ClickRateEstimate(float(rate), standard_error, float(interval.low), float(interval.high))


def predict_click_rates(
    clicks: Float64Array, policy: PolicyDistribution, positions: Codes, clusters: Codes
) -> tuple[Float64Array, Float64Array]:
    """Predict, for each impression, the click rate of its logged item and the expected click rate under `policy`.

    The model is rate = mean × f(position) × f(key) × f(item) × f(key, item). It is cross-fitted, so no prediction uses
    the clicks of its own cluster. Because it is a product, the expectation over the policy's items is computed once per
    key instead of once per impression.
    """
    shuffled_clusters = np.random.default_rng(_FOLD_SEED).permutation(clusters.max() + 1)
    folds = shuffled_clusters[clusters] % _FOLD_COUNT
    entry_count = len(policy.keys)
    # For each factor: each impression's level, and the minimum number of levels. The entry -1 becomes the last level.
    factor_levels = (
        (positions, 0),
        (policy.row_keys, 0),
        (policy.row_items, policy.items.max() + 1),
        (policy.row_entries % (entry_count + 1), entry_count + 1),
    )
    logged_item_rates = np.zeros(len(clicks))
    policy_rates = np.zeros(len(clicks))
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        is_training = ~is_held_out
        mean_rate = clicks[is_training].sum() / max(np.count_nonzero(is_training), 1)
        predictions = np.full(len(clicks), mean_rate)
        factors = []
        for levels, level_count in factor_levels:
            observed_clicks = np.bincount(levels, clicks * is_training, minlength=level_count) + _PRIOR_CLICKS
            expected_clicks = np.bincount(levels, predictions * is_training, minlength=level_count) + _PRIOR_CLICKS
            factor = observed_clicks / expected_clicks
            factors.append(factor)
            predictions *= factor[levels]
        logged_item_rates[is_held_out] = predictions[is_held_out]

        position_factors, key_factors, item_factors, entry_factors = factors
        entry_terms = policy.probabilities * item_factors[policy.items] * entry_factors[:entry_count]
        key_expectations = np.bincount(policy.keys, entry_terms)
        keys = policy.row_keys[is_held_out]
        policy_rates[is_held_out] = (
            mean_rate * position_factors[positions[is_held_out]] * key_factors[keys] * key_expectations[keys]
        )
    return logged_item_rates, policy_rates
