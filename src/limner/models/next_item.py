"""Sequential recommendations from item-to-item transitions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from limner.common.i18n import Message
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.data.interactions.event_matrix import EventMatrix
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import Int64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, compute_inverse_power, decode_pairs, encode_pairs
from limner.kernels.sparse_product import multiply_top_n
from limner.models.base import REQUIRES_TIMESTAMPS, Model
from limner.models.neighbors import NeighborCount, cap_history_lengths, create_self_indices
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores

_DECAY_PER_STEP = 0.7


@dataclass(frozen=True)
class SequenceSteps:
    """The steps of all users, sorted by user and then from the latest to the oldest.

    A step is the unordered set of a user's events that have the same timestamp, such as one basket.

    Attributes:
        items: Steps by items, with the user's strength of each item.
        user_indices: The user of each step.
        steps_from_end: For each step, the number of that user's later steps.
    """

    items: CsrMatrix
    user_indices: CodeArray
    steps_from_end: Int64Array

    @classmethod
    def from_histories(cls, histories: UserHistories) -> SequenceSteps:
        """Group events into steps. Without timestamps, each user has one step."""
        events = histories.item_events.events
        ages_days = histories.item_events.ages_days
        if not len(ages_days):
            ages_days = np.zeros(events.entry_count, np.float32)
        # The bit patterns of non-negative floats sort in the same order as their values.
        step_keys, event_steps = np.unique(
            encode_pairs(events.get_row_indices(), ages_days.view(np.int32)), return_inverse=True
        )
        step_count = len(step_keys)
        step_users, _ = decode_pairs(step_keys)
        user_indices = step_users.astype(np.int32)
        step_items = CsrMatrix.from_pair_counts(event_steps, events.column_indices, step_count, events.column_count)
        step_items = step_items.with_values(IMPLICIT_ONES)
        user_items = histories.positive_items
        if len(user_items.values):
            pair_keys = encode_pairs(user_indices[step_items.get_row_indices()], step_items.column_indices)
            pair_indices = np.searchsorted(user_items.get_pair_keys(), pair_keys)
            step_items = step_items.with_values(user_items.values[pair_indices])
        latest_step_indices = np.searchsorted(user_indices, user_indices)
        return cls(step_items, user_indices, steps_from_end=np.arange(step_count) - latest_step_indices)


@dataclass(frozen=True)
class NextItem(Model[CsrMatrix]):
    """Scores items by how often they followed the user's most recent items.

        score(u, i) = Σ 0.7 ** (steps from the end) * w(j, i) over the items j in the last `window` steps of u
        w(j, i) = (Σ 1 / d over each occurrence of i at d ≤ window steps after j) / sqrt(steps(j) * steps(i))

    steps(i) is the number of steps that contain i. In a step of m items, such as a basket, each counts 1 / sqrt(m).

    Attributes:
        window: The maximum distance of a transition, in steps.
        k: The number of successors stored per item.
    """

    name = "next-item"
    display_name = Message("Next item")
    description = Message("Recommends the items that usually follow a user's most recent items.")
    requirement = REQUIRES_TIMESTAMPS

    window: Annotated[int, Meta(ge=1, le=100)] = 5
    k: NeighborCount = 100

    def learn(self, interactions: Interactions) -> CsrMatrix:
        steps = SequenceSteps.from_histories(interactions.histories)
        step_items = cap_history_lengths(steps.items)
        step_items = step_items.scale_values(compute_inverse_power(step_items.get_row_lengths(), power=0.5))
        item_steps = step_items.to_transposed()
        item_scales = compute_inverse_power(item_steps.get_row_lengths(), power=0.5)
        self_transitions = CsrMatrix.from_one_hot(create_self_indices(item_steps), item_steps.row_count)
        return multiply_top_n(
            self._find_following_steps(item_steps, steps.steps_from_end),
            step_items,
            self.k,
            self_transitions,
            row_scales=item_scales,
            column_scales=item_scales,
            sort_rows=False,
            title=Message("Counting item transitions"),
        )

    def score(self, interactions: Interactions, state: CsrMatrix, query: ScoringQuery) -> SparseProductScores:
        steps = SequenceSteps.from_histories(query.histories)
        step_weights = _DECAY_PER_STEP**steps.steps_from_end * compute_inverse_power(
            steps.items.get_row_lengths(), power=0.5
        )
        step_items = steps.items.scale_values(step_weights)
        step_items = step_items.filter_entries(steps.steps_from_end[step_items.get_row_indices()] < self.window)
        recent_events = CsrMatrix.from_entries(
            steps.user_indices[step_items.get_row_indices()],
            step_items.column_indices,
            step_items.values,
            query.histories.positive_items.row_count,
            query.histories.positive_items.column_count,
        )
        return SparseProductScores(EventMatrix(recent_events).sum_events(weighted=True), state, "item")

    def _find_following_steps(self, item_steps: CsrMatrix, steps_from_end: Int64Array) -> CsrMatrix:
        """Return items by steps: the steps up to `window` after each step with the item, weighted by 1 / distance.

        A row may contain a step more than once.
        """
        distances = np.arange(1, self.window + 1, dtype=np.uint32)
        step_indices = item_steps.column_indices[:, None]
        is_same_user = (steps_from_end[step_indices] >= distances).ravel()
        following_steps = (step_indices - distances).ravel()  # Later steps have lower indices.
        weights = (item_steps.values[:, None] / distances).astype(np.float32).ravel()
        offsets = item_steps.offsets * self.window
        return CsrMatrix(offsets, following_steps, weights, item_steps.column_count).filter_entries(is_same_user)
