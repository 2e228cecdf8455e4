"""Confidence intervals for proportions."""

import pytest
from scipy import stats

from limner.common.statistics import compute_newcombe_interval, compute_wilson_interval


@pytest.mark.parametrize(("successes", "trials"), [(0, 5), (3, 7), (9, 9), (400, 1000)])
def test_wilson_interval_matches_scipy(successes, trials):
    interval = compute_wilson_interval(successes, trials)
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_newcombe_interval_matches_the_published_example():
    interval = compute_newcombe_interval(compute_wilson_interval(56, 70), compute_wilson_interval(48, 80))
    assert list(interval) == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)  # Newcombe (1998), table II.
