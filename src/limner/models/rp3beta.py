"""RP3beta: a three-step random walk with a penalty on popular items."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from limner.common.i18n import Message
from limner.data.interactions.dataset import Interactions
from limner.kernels.csr import CsrMatrix, compute_inverse_power
from limner.kernels.sparse_product import multiply_top_n
from limner.models.base import Model
from limner.models.neighbors import NeighborCount, cap_history_lengths, create_self_indices
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores

Exponent = Annotated[float, Meta(ge=0, le=3)]


@dataclass(frozen=True)
class RP3beta(Model[CsrMatrix]):
    """Scores items by the probability of reaching them on a walk user → item → user → item.

        score(u, i) = Σ w(j, i) over the j in N(u) that have i among their k highest weights
        w(j, i) = (Σ over v in N(j) ∩ N(i) of (1 / (|N(j)| * |N(v)|)) ** alpha) / |N(i)| ** beta

    Paudel, Christoffel, Newell and Bernstein, "Updatable, Accurate, Diverse, and Scalable Recommendations for
    Interactive Applications" (2016).

    Attributes:
        k: The number of neighbors per item.
        alpha: The exponent of the transition probabilities.
        beta: The exponent of the popularity penalty.
    """

    name = "rp3beta"
    display_name = Message("Three-step random walk (RP3beta)")
    description = Message("Recommends items reached by a short random walk, with a penalty on popular items.")

    k: NeighborCount = 100
    alpha: Exponent = 0.8
    beta: Exponent = 0.4

    def learn(self, interactions: Interactions) -> CsrMatrix:
        user_items = cap_history_lengths(interactions.histories.positive_items)
        item_users = user_items.to_transposed()
        item_degrees = item_users.sum_rows()
        user_scales = compute_inverse_power(user_items.sum_rows(), self.alpha)
        self_transitions = CsrMatrix.from_one_hot(create_self_indices(item_users), item_users.row_count)
        return multiply_top_n(
            item_users.scale_values(column_scales=user_scales),
            user_items,
            self.k,
            self_transitions,
            row_scales=compute_inverse_power(item_degrees, self.alpha),
            column_scales=compute_inverse_power(item_degrees, self.beta),
            sort_rows=False,
            title=Message("Fitting {model}", model=self.name),
            distribute=True,
        )

    def score(self, interactions: Interactions, state: CsrMatrix, query: ScoringQuery) -> SparseProductScores:
        return SparseProductScores(query.histories.positive_items, state, "item")
