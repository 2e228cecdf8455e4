"""Item-based collaborative filtering."""

from dataclasses import dataclass

import numpy as np

from limner.common.i18n import Message
from limner.data.interactions.dataset import Interactions
from limner.kernels.csr import CsrMatrix
from limner.models.base import Model
from limner.models.neighbors import NeighborCount, cap_history_lengths, create_self_indices, find_nearest_neighbors
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores


@dataclass(frozen=True)
class ItemCF(Model[CsrMatrix]):
    """Scores items by their cosine similarity to the items in the user's history.

        score(u, i) = Σ w(j, i) over the j in N(u) that have i among their k nearest neighbors
        w(j, i) = |N(j) ∩ N(i)| / sqrt(|N(j)| * |N(i)|)

    Attributes:
        k: The number of neighbors per item.
        iuf: Whether to use inverse user frequency, which counts a common user v as 1 / ln(1 + |N(v)|)
            (Breese, Heckerman and Kadie, 1998).
        norm: Whether to divide each item's similarities by their maximum (Karypis, 2001).
    """

    name = "item-cf"
    display_name = Message("Item-based collaborative filtering")
    description = Message("Recommends items that are often chosen by the same users as the items in a user's history.")

    k: NeighborCount = 20
    iuf: bool = False
    norm: bool = False

    def learn(self, interactions: Interactions) -> CsrMatrix:
        user_items = cap_history_lengths(interactions.histories.positive_items)
        item_users = user_items.to_transposed()
        similarities = find_nearest_neighbors(
            item_users, create_self_indices(item_users), user_items, item_users.sum_rows(power=2), self.k, self.iuf
        )
        if not self.norm:
            return similarities
        entry_items = similarities.get_row_indices()
        max_similarities = np.zeros(similarities.row_count, np.float32)
        np.maximum.at(max_similarities, entry_items, similarities.values)
        return similarities.with_values(similarities.values / max_similarities[entry_items])

    def score(self, interactions: Interactions, state: CsrMatrix, query: ScoringQuery) -> SparseProductScores:
        return SparseProductScores(query.histories.positive_items, state, "item")
