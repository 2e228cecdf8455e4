"""Estimates how well a rule generalizes to unseen baskets."""

import numpy as np
from numpy.typing import NDArray

from limner.common.statistics import compute_wilson_interval

PRUNING_Z_SCORE = 2.0
"""The number of standard errors by which a rule's confidence must exceed that of its subrules."""
SHRINKAGE_BASKET_COUNT = 300
"""It is large to offset selection bias: the best of many rules are also the most overestimated."""


def compute_confidence_lower_bound(
    counts: NDArray[np.int64], antecedent_counts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the lower bound of the Wilson interval of the confidence `counts / antecedent_counts`."""
    return compute_wilson_interval(counts, antecedent_counts, PRUNING_Z_SCORE).low


def compute_rule_strength(
    counts: NDArray[np.int64], confidence: NDArray[np.float64], lift: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return each rule's gain in confidence over the base rate of its consequent, shrunk toward 0.

    strength = (confidence - base rate) * L / (L + SHRINKAGE_BASKET_COUNT), for L baskets with the antecedent
    """
    antecedent_counts = counts / confidence
    base_rates = confidence / lift
    return (confidence - base_rates) * antecedent_counts / (antecedent_counts + SHRINKAGE_BASKET_COUNT)
