"""The validation splits of `auto`, which are taken from its training data alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message, PluralMessage, Text
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, is_in_sorted
from limner.models.metrics import RankingHits
from limner.models.query import ScoringQuery

VALIDATION_TOP_N = 20
"""Trials are compared by NDCG at this cutoff, which is less noisy than at 10."""

_PRECISION_TOP_N = 10
_TEMPORAL_HOLDOUT_FRACTION = 0.1  # Of the events, in a split at one global cutoff.
_PAIR_HOLDOUT_FRACTION = 0.15  # Of the user-item pairs, in the other splits.
_MIN_USERS_SPANNING_CUTOFF = 1_000
_PAIR_RANDOM_STREAM = 0
_USER_RANDOM_STREAM = 1


@dataclass(frozen=True)
class ValidationSplit:
    """A training set, and the held-out items of a sample of its users. Its length is the number of those users.

    Attributes:
        train: The training set.
        query: The validation users, in random order, with their training histories.
        excluded_items: For each validation user, the items that must not be recommended.
        relevant_items: For each validation user, the held-out items.
        description: What was held out, as a noun phrase.
    """

    train: Interactions
    query: ScoringQuery
    excluded_items: CsrMatrix
    relevant_items: CsrMatrix
    description: Text

    @classmethod
    def from_interactions(
        cls, interactions: Interactions, repeats: bool, split_index: int, max_users: int, seed: int
    ) -> ValidationSplit:
        """Create one of a sequence of splits.

        Args:
            interactions: The data to split.
            repeats: Whether a held-out event on an item in the user's training history counts as relevant.
            split_index: Split 0 holds out the latest events. Each further split holds out other, earlier events.
            max_users: The maximum number of validation users.
            seed: The random seed.
        """
        holdout = _select_holdout(interactions, repeats, split_index, seed)
        train = interactions.filter_events(holdout.is_training_event, holdout.removed_days)
        excluded_items = train.histories.get_negative_items() if repeats else train.histories.seen_items
        relevant_items = interactions.histories.item_events.filter_entries(holdout.is_held_out_event).sum_events()
        relevant_items = relevant_items.with_values(IMPLICIT_ONES)
        is_excluded = is_in_sorted(relevant_items.get_pair_keys(), excluded_items.get_pair_keys())
        relevant_items = relevant_items.filter_entries(~is_excluded)

        has_history = train.histories.positive_items.get_row_lengths() > 0
        eligible_users = np.flatnonzero((relevant_items.get_row_lengths() > 0) & has_history)
        generator = np.random.default_rng([seed, _USER_RANDOM_STREAM, split_index])
        user_indices = generator.permutation(eligible_users)[:max_users].astype(np.int32)
        return cls(
            train=train,
            query=ScoringQuery.from_user_indices(train, user_indices),
            excluded_items=excluded_items.take_rows(user_indices),
            relevant_items=relevant_items.take_rows(user_indices),
            description=holdout.description,
        )

    def __len__(self) -> int:
        return self.relevant_items.row_count

    def take_first_users(self, user_count: int) -> ValidationSplit:
        """Return the split with only its first `user_count` validation users, which are a random sample."""
        return replace(
            self,
            query=self.query.slice_users(0, user_count),
            excluded_items=self.excluded_items.slice_rows(0, user_count),
            relevant_items=self.relevant_items.slice_rows(0, user_count),
        )

    def find_hits(self, recommendations: CsrMatrix) -> NDArray[np.bool_]:
        """Return whether each entry of `recommendations` is a held-out item of its user."""
        return is_in_sorted(recommendations.get_pair_keys(), self.relevant_items.get_pair_keys())

    def compute_metrics(self, recommendations: CsrMatrix) -> tuple[float, float]:
        """Return the mean NDCG at `VALIDATION_TOP_N` and the mean precision at `_PRECISION_TOP_N`."""
        relevant_counts = self.relevant_items.get_row_lengths()
        hits = RankingHits.from_recommendations(recommendations, self.relevant_items, relevant_counts)
        ndcg = hits.compute_ndcg(VALIDATION_TOP_N)
        precision = hits.count_hits(_PRECISION_TOP_N) / _PRECISION_TOP_N
        return float(ndcg.mean()), float(precision.mean())


class _Holdout(NamedTuple):
    """Masks over the item events, and the number of days by which the training data ends earlier than the log."""

    description: Text
    is_training_event: NDArray[np.bool_]
    is_held_out_event: NDArray[np.bool_]
    removed_days: float = 0


def _select_holdout(interactions: Interactions, repeats: bool, split_index: int, seed: int) -> _Holdout:
    """Split at a global time cutoff if enough users span it, else at each user's latest items, else at random."""
    item_events = interactions.histories.item_events
    user_items = interactions.histories.positive_items
    ages_days = item_events.ages_days
    pair_draws = np.random.default_rng([seed, _PAIR_RANDOM_STREAM]).random(user_items.entry_count)
    if not interactions.has_timestamps or not np.ptp(ages_days):
        return _hold_out_random_pairs(interactions, pair_draws, split_index)

    # One cutoff per split, from the latest to that of `split_index`.
    quantiles = _TEMPORAL_HOLDOUT_FRACTION * np.arange(1, split_index + 2)
    cutoff_ages_days = np.quantile(ages_days, quantiles, method="lower")
    event_users = item_events.events.get_row_indices()
    is_after_cutoff = ages_days <= cutoff_ages_days[0]
    has_later_events = np.bincount(event_users, weights=is_after_cutoff) > 0
    has_earlier_events = np.bincount(event_users, weights=~is_after_cutoff) > 0
    spanning_user_count = np.count_nonzero(has_later_events & has_earlier_events)
    min_spanning_user_count = min(_MIN_USERS_SPANNING_CUTOFF, user_items.row_count / 2)
    if repeats or spanning_user_count >= min_spanning_user_count:
        is_training_event = ages_days > cutoff_ages_days[split_index]
        is_held_out_event = ~is_training_event
        if split_index > 0:  # The previous split holds out the events after its own cutoff.
            is_held_out_event &= ages_days > cutoff_ages_days[split_index - 1]
        day_count = round(max(float(cutoff_ages_days[0]), 1))
        description = PluralMessage("the last {count:,} day", "the last {count:,} days", count=day_count)
        return _Holdout(description, is_training_event, is_held_out_event, float(cutoff_ages_days[split_index]))

    # Moving each user's cutoff further back would leave too little history. Further splits only give the ranker more
    # examples, so they are random.
    if split_index > 0:
        return _hold_out_random_pairs(interactions, pair_draws, split_index)
    return _hold_out_latest_pairs(interactions, pair_draws)


def _hold_out_random_pairs(interactions: Interactions, pair_draws: Float64Array, split_index: int) -> _Holdout:
    """Hold out the pairs whose uniform draw falls into the interval of `split_index`, so splits are disjoint."""
    is_held_out_pair = pair_draws // _PAIR_HOLDOUT_FRACTION == split_index
    is_held_out_event = _expand_to_events(interactions, is_held_out_pair)
    description = Message("a random {fraction:.0%} of user-item pairs", fraction=_PAIR_HOLDOUT_FRACTION)
    return _Holdout(description, ~is_held_out_event, is_held_out_event)


def _hold_out_latest_pairs(interactions: Interactions, pair_draws: Float64Array) -> _Holdout:
    """Hold out the items that each user first chose most recently, with ties broken by `pair_draws`."""
    item_events = interactions.histories.item_events
    user_items = interactions.histories.positive_items
    pair_users = user_items.get_row_indices()
    first_ages_days = np.maximum.reduceat(item_events.ages_days, np.flatnonzero(item_events.get_first_event_mask()))
    recency_ranks = np.empty(user_items.entry_count)
    recency_ranks[np.lexsort((pair_draws, first_ages_days, pair_users))] = user_items.get_positions_in_row()
    recency_quantiles = (recency_ranks + 0.5) / user_items.get_row_lengths()[pair_users]
    is_held_out_event = _expand_to_events(interactions, recency_quantiles < _PAIR_HOLDOUT_FRACTION)
    description = Message("the latest {fraction:.0%} of each user's items", fraction=_PAIR_HOLDOUT_FRACTION)
    return _Holdout(description, ~is_held_out_event, is_held_out_event)


def _expand_to_events(interactions: Interactions, pair_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Convert a mask over the positive user-item pairs to a mask over their events."""
    event_pairs = interactions.histories.item_events.get_first_event_mask().cumsum() - 1
    return np.asarray(pair_mask[event_pairs])
