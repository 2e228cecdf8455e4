"""User-based collaborative filtering."""

from dataclasses import dataclass
from typing import Annotated

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix
from limner.models.base import Model
from limner.models.neighbors import NeighborCount, create_self_indices, find_nearest_neighbors
from limner.models.query import ScoringQuery
from limner.models.scores import SparseProductScores


@dataclass(frozen=True)
class UserNeighborhoods:
    """The nearest neighbors of the training users, and the index for finding those of a new history.

    Attributes:
        user_items: The strength of each training user's items.
        squared_norms: The sum of squares of each row of `user_items`.
        item_users: The transpose of `user_items`.
        neighbors: Each training user's nearest users, with their similarities.
    """

    user_items: Annotated[CsrMatrix, StoredAs("liked")]
    squared_norms: Annotated[Float64Array, StoredAs("sizes")]
    item_users: Annotated[CsrMatrix, StoredAs("fans")]
    neighbors: Annotated[CsrMatrix, StoredAs("neighbours")]


@dataclass(frozen=True)
class UserCF(Model[UserNeighborhoods]):
    """Scores items by the cosine similarity of the nearest users who chose them.

        score(u, i) = Σ w(u, v) over the v in N(i) that are among the k nearest neighbors of u
        w(u, v) = |N(u) ∩ N(v)| / sqrt(|N(u)| * |N(v)|)

    Attributes:
        k: The number of neighbors per user.
        iif: Whether to use inverse item frequency, which counts a common item i as 1 / ln(1 + |N(i)|)
            (Breese, Heckerman and Kadie, 1998).
    """

    name = "user-cf"
    display_name = Message("User-based collaborative filtering")
    description = Message("Recommends the items chosen by the users with the most similar histories.")
    has_named_contributions = False

    k: NeighborCount = 80
    iif: bool = False

    def learn(self, interactions: Interactions) -> UserNeighborhoods:
        user_items = interactions.histories.positive_items
        item_users = user_items.to_transposed()
        squared_norms = user_items.sum_rows(power=2)
        neighbors = find_nearest_neighbors(
            user_items, create_self_indices(user_items), item_users, squared_norms, self.k, self.iif
        )
        return UserNeighborhoods(user_items, squared_norms, item_users, neighbors)

    def score(self, interactions: Interactions, state: UserNeighborhoods, query: ScoringQuery) -> SparseProductScores:
        if query.uses_training_histories:
            neighbors = state.neighbors.take_rows(query.user_indices)
        else:
            query_items = query.histories.positive_items
            neighbors = find_nearest_neighbors(
                query_items, query.user_indices, state.item_users, state.squared_norms, self.k, self.iif
            )
        return SparseProductScores(neighbors, state.user_items, "similar_people")
