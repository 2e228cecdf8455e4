"""Offline evaluation of recommenders, and descriptive statistics of a log."""

from limner.evaluation.cross_validation import evaluate
from limner.evaluation.statistics import stats

__all__ = ["evaluate", "stats"]
