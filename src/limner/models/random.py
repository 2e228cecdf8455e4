"""Random recommendations, as the lower baseline of an evaluation."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from limner.common.i18n import ContextMessage, Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float32Array, Int64Array, UInt32Array
from limner.models.base import Model, Seed
from limner.models.query import ScoringQuery
from limner.models.scores import SharedOrderScores


@dataclass(frozen=True)
class ItemPermutation:
    """One permutation of the items, which each user traverses cyclically with a different start and stride.

    Attributes:
        item_indices: The permutation.
        scores: The score at each step of a traversal, in descending order.
        starts: The first position of each training user. One more element, at index -1, serves unknown users.
        strides: The step size, aligned with `starts`. It is coprime to the item count, so no item repeats.
    """

    item_indices: Annotated[UInt32Array, StoredAs("items")]
    scores: Annotated[Float32Array, StoredAs("scores")]
    starts: Annotated[Int64Array, StoredAs("starts")]
    strides: Annotated[Int64Array, StoredAs("strides")]


@dataclass(frozen=True)
class Random(Model[ItemPermutation]):
    """Recommends items at random. The score is 1 / (position in the draw), and only preserves its order.

    Attributes:
        seed: The random seed.
    """

    name = "random"
    display_name = ContextMessage("model", "Random")
    description = Message("Recommends items at random, as a lower baseline.")
    has_named_contributions = False

    seed: Seed = 0

    def learn(self, interactions: Interactions) -> ItemPermutation:
        generator = np.random.default_rng(self.seed)
        traversal_count = len(interactions.users) + 1
        item_indices = np.flatnonzero(interactions.histories.seen_items.count_column_entries())
        item_count = len(item_indices)
        ranks = np.arange(1, max(item_count, 1) + 1)
        coprime_strides = ranks[np.gcd(ranks, item_count) == 1]
        return ItemPermutation(
            item_indices=generator.permutation(item_indices).astype(np.uint32),
            scores=(1 / ranks).astype(np.float32),
            starts=generator.choice(ranks - 1, traversal_count),
            strides=generator.choice(coprime_strides, traversal_count),
        )

    def score(self, interactions: Interactions, state: ItemPermutation, query: ScoringQuery) -> SharedOrderScores:
        starts = state.starts[query.user_indices]
        strides = state.strides[query.user_indices]
        return SharedOrderScores(state.item_indices, state.scores, starts, strides, "random")
