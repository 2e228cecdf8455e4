"""Repurchase recommendations: the items that a user buys regularly, when they are due again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions
from limner.data.interactions.event_matrix import EventMatrix
from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.csr import CsrMatrix, decode_pairs, encode_pairs
from limner.models.base import REQUIRES_TIMESTAMPS, HalfLifeDays, Model
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores

MIN_REPEAT_RATE = 0.15
"""At or above this result of `compute_repeat_rate`, repeats are recommended and evaluated by default."""

_PRIOR_OBSERVATION_COUNT = 5  # An item's statistics are shrunk toward the overall mean with this weight.
_MIN_DECAY_EXPONENT = -20  # The oldest interaction days keep a weight above 0.
_DUE_RECOVERY_RATE = 3  # Per repurchase interval.
_DUE_PENALTY_DIVISOR = 3  # An item bought just now loses one third of its score.


@dataclass(frozen=True)
class RepurchaseHistory:
    """When each user interacted with each item. An interaction day is a day with events of one user-item pair.

    Arrays per pair are aligned with the entries of `UserHistories.positive_items`.

    Attributes:
        interaction_day_counts: Per user-item pair, the number of interaction days.
        days_since_last: Per pair, the age of the latest interaction day.
        span_days: Per pair, the time from the first interaction day to the latest.
        interaction_day_ages: Per interaction day, its age in days.
        interaction_day_weights: Per interaction day, the largest weight among its events.
        interaction_day_pair_indices: Per interaction day, the index of its pair.
    """

    interaction_day_counts: Float64Array
    days_since_last: Float64Array
    span_days: Float64Array
    interaction_day_ages: Float64Array
    interaction_day_weights: Float64Array
    interaction_day_pair_indices: Int64Array

    @classmethod
    def from_event_matrix(cls, item_events: EventMatrix) -> RepurchaseHistory:
        """Group events into interaction days. Without timestamps, each pair has one interaction day of age 0."""
        if len(item_events.ages_days):
            event_ages_days = item_events.ages_days.astype(np.int64)
        else:
            event_ages_days = np.zeros(item_events.events.entry_count, np.int64)
        event_pair_indices = item_events.get_first_event_mask().cumsum() - 1
        event_keys = encode_pairs(event_pair_indices, event_ages_days)
        interaction_day_keys, event_interaction_days = np.unique(event_keys, return_inverse=True)
        pair_indices, whole_days = decode_pairs(interaction_day_keys)
        ages_days = whole_days.astype(float)
        weights = np.zeros(len(interaction_day_keys), np.float32)
        np.maximum.at(weights, event_interaction_days, item_events.events.get_explicit_values())

        # The interaction days of a pair are consecutive, from the latest to the oldest.
        interaction_day_counts = np.bincount(pair_indices)
        pair_ends = interaction_day_counts.cumsum()
        latest_ages_days = ages_days[pair_ends - interaction_day_counts]
        oldest_ages_days = ages_days[pair_ends - 1]
        return cls(
            interaction_day_counts=interaction_day_counts.astype(float),
            days_since_last=latest_ages_days,
            span_days=oldest_ages_days - latest_ages_days,
            interaction_day_ages=ages_days,
            interaction_day_weights=weights.astype(float),
            interaction_day_pair_indices=pair_indices,
        )

    def count_decayed_interaction_days(self, half_life_days: float | None, weighted: bool = False) -> Float64Array:
        """Count each pair's interaction days with exponential decay and, if `weighted`, with their weights."""
        decay_exponents = -self.interaction_day_ages / (half_life_days or np.inf)
        counts = np.exp2(np.maximum(decay_exponents, _MIN_DECAY_EXPONENT))
        if weighted:
            counts = counts * self.interaction_day_weights
        return np.bincount(self.interaction_day_pair_indices, counts, len(self.days_since_last)).astype(float)


@dataclass(frozen=True)
class ItemRepurchaseStatistics:
    """How each item is repurchased, over all users.

    Attributes:
        repeat_fractions: The fraction of the item's interaction days that are repeats.
        interval_days: The mean time between a user's consecutive interaction days.
    """

    repeat_fractions: Annotated[Float64Array, StoredAs("loyalty")]
    interval_days: Annotated[Float64Array, StoredAs("gap")]


@dataclass(frozen=True, kw_only=True)
class BuyAgain(Model[ItemRepurchaseStatistics]):
    """Scores the items in a user's history by frequency, recency and repurchase interval.

        score(u, i) = decayed interaction days(u, i) * sqrt(repeat fraction(i)) * due(u, i)
        due(u, i) = 1 - exp(-3 * days since the last interaction day / interval(u, i)) / 3

    interval(u, i) is the user's mean repurchase interval for the item, shrunk toward that of all users. An item that
    was just bought therefore ranks slightly lower until it is due.
    """

    name = "buy-again"
    display_name = Message("Buy again")
    description = Message("Recommends the items that a user buys regularly, when they are due for repurchase.")
    requirement = REQUIRES_TIMESTAMPS

    half_life: HalfLifeDays | None = 90
    repeats: bool = True

    # This model reads individual events and applies the weights itself, so it skips the weighting of histories.
    def learn_weighted_state(self, interactions: Interactions) -> ItemRepurchaseStatistics:
        return self.learn(interactions)

    def score_with_weighted_histories(
        self, interactions: Interactions, state: ItemRepurchaseStatistics, query: ScoringQuery
    ) -> SparseProductScores:
        return self.score(interactions, state, query)

    def learn(self, interactions: Interactions) -> ItemRepurchaseStatistics:
        item_count = len(interactions.items)
        # The sums are of whole numbers, so they are exact for any block size.
        interaction_day_counts = np.zeros(item_count)
        repeat_counts = np.zeros(item_count)
        span_days = np.zeros(item_count)
        for block in interactions.histories.item_events.iter_blocks():
            history = RepurchaseHistory.from_event_matrix(block)
            pair_items = block.events.column_indices[block.get_first_event_mask()]
            interaction_day_counts += np.bincount(pair_items, history.interaction_day_counts, item_count)
            repeat_counts += np.bincount(pair_items, history.interaction_day_counts - 1, item_count)
            span_days += np.bincount(pair_items, history.span_days, item_count)
        return ItemRepurchaseStatistics(
            repeat_fractions=_compute_shrunken_means(repeat_counts, interaction_day_counts),
            interval_days=_compute_shrunken_means(span_days, repeat_counts),
        )

    def score(
        self, interactions: Interactions, state: ItemRepurchaseStatistics, query: ScoringQuery
    ) -> SparseProductScores:
        history = RepurchaseHistory.from_event_matrix(query.histories.item_events)
        user_items = query.histories.positive_items
        pair_items = user_items.column_indices
        interval_days = (history.span_days + state.interval_days[pair_items]) / history.interaction_day_counts
        due_factors = 1 - np.exp(-_DUE_RECOVERY_RATE * history.days_since_last / interval_days) / _DUE_PENALTY_DIVISOR
        frequencies = history.count_decayed_interaction_days(self.half_life, self.is_weighted(interactions))
        scores = frequencies * np.sqrt(state.repeat_fractions[pair_items]) * due_factors
        identity = CsrMatrix.from_one_hot(np.arange(user_items.column_count), user_items.column_count)
        return SparseProductScores(user_items.with_values(scores), identity, "item")


def compute_repeat_rate(interactions: Interactions) -> float:
    """Return the fraction of the later half of all interaction days on which the user had chosen the item before.

    It is 0 for a log without timestamps, or with only actions that are never repeated, such as ratings.
    """
    if not (interactions.has_timestamps and interactions.scale.has_repeatable_actions):
        return 0.0
    history = RepurchaseHistory.from_event_matrix(interactions.histories.item_events)
    days_since_first = history.days_since_last + history.span_days
    is_repeat = history.interaction_day_ages < days_since_first[history.interaction_day_pair_indices]
    is_in_later_half = history.interaction_day_ages <= np.median(history.interaction_day_ages)
    return float(is_repeat[is_in_later_half].mean())


def _compute_shrunken_means(totals: Float64Array, counts: Float64Array) -> Float64Array:
    """Return `totals / counts` per item, shrunk toward the mean over all items."""
    overall_mean = (totals.sum() + 1) / (counts.sum() + 1)
    return np.asarray((totals + _PRIOR_OBSERVATION_COUNT * overall_mean) / (counts + _PRIOR_OBSERVATION_COUNT))
