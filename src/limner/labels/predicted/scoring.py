"""Scores all users in blocks, locally or on a cluster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from limner.common import engines
from limner.labels.base import Float64Array
from limner.labels.predicted.features import FeatureTable
from limner.labels.predicted.learners import DROPOUT_FEATURE, LinearLearner, TreeLearner
from limner.labels.predicted.repeat_model import RepeatModel

T = TypeVar("T")

USERS_PER_BLOCK = 25_000


@dataclass(frozen=True)
class BlendedScorer:
    """A weighted mean of the two learners. It holds no training data, so it is cheap to send to workers.

    Trees cannot extrapolate, and lapsed regulars are rare in training windows, which end a horizon before the log
    does. So for a probability, the trees are boosted from the linear model's intercept and dropout term.

    Attributes:
        repeat_model: For a probability, the source of `DROPOUT_FEATURE`. None for an amount.
    """

    linear: LinearLearner
    trees: TreeLearner
    repeat_model: RepeatModel | None
    tree_weight: float = 1.0

    def compute_learner_scores(self, features: FeatureTable) -> tuple[Float64Array, Float64Array]:
        """Return each row's score from the linear model, and from the trees."""
        linear_features = add_dropout_feature(features, self.repeat_model)
        tree_scores = self.trees.compute_scores(features)
        if self.repeat_model:
            tree_scores += compute_tree_offsets(self.linear, linear_features)
        return self.linear.compute_scores(linear_features), tree_scores

    def compute_scores(self, features: FeatureTable) -> Float64Array:
        """Return each row's blended score."""
        linear_scores, tree_scores = self.compute_learner_scores(features)
        return (1 - self.tree_weight) * linear_scores + self.tree_weight * tree_scores

    def compute_contributions(self, features: FeatureTable) -> dict[str, Float64Array]:
        """Return how much each feature raises each row's score above the baseline. Dropout counts as recency."""
        contributions = {}
        if self.tree_weight:
            for name, values in self.trees.compute_contributions(features).items():
                contributions[name] = self.tree_weight * values
        for name, values in self.linear.compute_contributions(add_dropout_feature(features, self.repeat_model)).items():
            if name == DROPOUT_FEATURE:
                contributions["days_since_target"] = contributions.get("days_since_target", 0) + values
            else:
                contributions[name] = contributions.get(name, 0) + (1 - self.tree_weight) * values
        return contributions


def add_dropout_feature(features: FeatureTable, repeat_model: RepeatModel | None) -> FeatureTable:
    """Return `features` with `DROPOUT_FEATURE`, or unchanged if `repeat_model` is None."""
    if repeat_model is None:
        return features
    return {**features, DROPOUT_FEATURE: repeat_model.compute_dropout_probabilities(features)}


def compute_tree_offsets(linear: LinearLearner, linear_features: FeatureTable) -> Float64Array:
    """Return the scores from which the trees of a probability are boosted."""
    no_dropout_term = np.zeros(len(linear_features[DROPOUT_FEATURE]))
    return linear.intercept + linear.compute_contributions(linear_features).get(DROPOUT_FEATURE, no_dropout_term)


def select_feature_rows(features: FeatureTable, selection: np.ndarray | slice) -> dict[str, Float64Array]:
    """Return the same rows of every feature. `selection` is a slice, a boolean mask or an array of indices."""
    return {name: values[selection] for name, values in features.items()}


def map_user_blocks(function: Callable[[FeatureTable], T], features: FeatureTable, title: str) -> Iterator[T]:
    """Apply `function` to consecutive blocks of users, and yield the results in order. `title` labels the progress."""
    user_count = len(next(iter(features.values())))
    block_starts = range(0, user_count, USERS_PER_BLOCK)
    blocks = [select_feature_rows(features, slice(start, start + USERS_PER_BLOCK)) for start in block_starts]
    engine = engines.get_current_engine() if len(blocks) > 1 else engines.Engine()
    return engine.map_tasks(function, blocks, title, single_threaded=True)
