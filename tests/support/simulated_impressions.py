"""Synthetic impression logs with a known click rate for the target policy.

A log has 20 items, 3 positions and 2 user segments. The true rate is summed exactly from the click probabilities that
the log is drawn from.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

_ITEM_COUNT = 20
_POSITION_FACTORS = np.array([1.3, 1.0, 0.7])
_SEGMENT_PREFERENCE_SHIFT = 5
# An item's click rate is the scenario's times a factor that rises linearly with its quality. The mean factor is 1.
_MIN_QUALITY_FACTOR = 0.25
_QUALITY_FACTOR_RANGE = 1.5
# A user's factor is a scaled Beta(a, b) variable, whose mean is also 1.
_USER_FACTOR_SHAPE = {"a": 0.5, "b": 1.5}
_USER_FACTOR_SCALE = 4


class ImpressionScenario(NamedTuple):
    """The parameters of a synthetic log.

    Attributes:
        row_count: The number of impressions.
        click_rate: The mean click rate over all items.
        skew: How strongly the logging policy favors good items; if negative, poor items.
        by_segment: Whether the target policy favors, in each segment, the items that the log shows least. Otherwise it
            is uniform.
        user_count: If set, the rows belong to this many users, whose click rates differ widely.
    """

    row_count: int = 5000
    click_rate: float = 0.05
    skew: float = 2
    by_segment: bool = False
    user_count: int | None = None


class SimulatedImpressions(NamedTuple):
    """A log, a target policy as `limner.estimate` takes it, and that policy's true click rate."""

    log: pa.Table
    policy: pa.Table | str
    true_rate: float


SCENARIOS = {
    "uniform target": ImpressionScenario(),
    "target by segment": ImpressionScenario(by_segment=True),
    "200 heterogeneous users": ImpressionScenario(user_count=200, click_rate=0.1),
    "rare clicks": ImpressionScenario(click_rate=0.004),
    "rare clicks, heavy weights": ImpressionScenario(row_count=10_000, click_rate=0.004, skew=6),
    "rare clicks, best items rarely shown": ImpressionScenario(row_count=10_000, click_rate=0.004, skew=-6),
    "500 rows": ImpressionScenario(row_count=500),
}


def simulate_impressions(scenario, seed=0):
    """Draw the `SimulatedImpressions` of a scenario."""
    rng = np.random.default_rng(seed)
    row_count = scenario.row_count
    base_quality = np.linspace(0, 1, _ITEM_COUNT)
    quality = np.array([base_quality, np.roll(base_quality, _SEGMENT_PREFERENCE_SHIFT)])  # Segments by items.
    click_rates = scenario.click_rate * (_MIN_QUALITY_FACTOR + _QUALITY_FACTOR_RANGE * quality)
    logging_policy = _apply_softmax(scenario.skew * quality)
    target_scores = -quality if scenario.by_segment else np.zeros_like(quality)
    target_policy = _apply_softmax(target_scores)

    segments = rng.integers(len(quality), size=row_count)
    positions = rng.integers(len(_POSITION_FACTORS), size=row_count)
    items = _draw_items(logging_policy[segments], rng)
    click_probabilities = click_rates[segments, items] * _POSITION_FACTORS[positions]
    log = {"segment": segments, "position": positions + 1, "item": items, "propensity": logging_policy[segments, items]}
    if scenario.user_count:
        log["user"] = rng.integers(scenario.user_count, size=row_count)
        user_factors = _USER_FACTOR_SCALE * rng.beta(**_USER_FACTOR_SHAPE, size=scenario.user_count)
        click_probabilities *= user_factors[log["user"]]
    log["click"] = rng.random(row_count) < click_probabilities

    policy = "uniform"
    if scenario.by_segment:
        entry_segments, entry_items = np.indices(target_policy.shape).reshape(2, -1)
        policy = pa.table({"segment": entry_segments, "item": entry_items, "probability": target_policy.ravel()})
    true_rates_by_segment = (target_policy * click_rates).sum(axis=1)
    return SimulatedImpressions(pa.table(log), policy, true_rate=true_rates_by_segment.mean())


def get_estimates(result):
    """Return the three estimates of an `OffPolicyResult`, keyed by their JSON names."""
    return {"ipw": result.ipw, "self_normalised": result.self_normalized, "doubly_robust": result.doubly_robust}


def _draw_items(probabilities, rng):
    """Draw one item per row of the rows-by-items matrix `probabilities`, by inverse transform sampling."""
    uniform_draws = rng.random((len(probabilities), 1))
    inner_boundaries = probabilities.cumsum(axis=1)[:, :-1]
    return (uniform_draws > inner_boundaries).sum(axis=1)


def _apply_softmax(scores):
    weights = np.exp(scores)
    return weights / weights.sum(axis=1, keepdims=True)
