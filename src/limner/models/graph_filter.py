"""A spectral filter on the item co-occurrence graph."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.polynomial import chebyshev

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix, compute_inverse_power
from limner.kernels.dense import DenseMatrix, add_scaled, multiply_dense
from limner.models.base import Model
from limner.models.chebyshev_filter import ChebyshevFilter
from limner.models.query import ScoringQuery
from limner.models.scores import DenseScores


@dataclass(frozen=True)
class NormalizedBipartiteGraph:
    """The user-item graph.

    Attributes:
        user_items: 2 * strength(u, i) / sqrt(degree(u) * degree(i)). Its Gram matrix is 4 G.
        item_users: The transpose of `user_items`.
        item_degrees: Each item's sum of strengths.
    """

    user_items: Annotated[CsrMatrix, StoredAs("by_user")]
    item_users: Annotated[CsrMatrix, StoredAs("by_item")]
    item_degrees: Annotated[Float64Array, StoredAs("degrees")]


@dataclass(frozen=True)
class GraphFilter(Model[NormalizedBipartiteGraph]):
    """Scores items by smoothing the user's history over the graph of items that have users in common.

        score(u) = history(u) @ D ** -beta @ h(G) @ D ** beta
        h(λ) = (1 + sign(x) * |x| ** flatness) / 2, with x = 2 λ - 1

    D is the diagonal matrix of item degrees, and G is the normalized Gram matrix of the items. The transfer function
    h rises from 0 to 1 over the eigenvalues λ of G, with a plateau in the middle.

    After GF-CF (Shen et al., 2021) and ChebyCF (Kim et al., 2025).

    Attributes:
        flatness: A higher value widens the plateau of h.
        beta: The exponent of the degree normalization.
        order: The degree of the Chebyshev polynomial that interpolates h.
    """

    name = "graph-filter"
    display_name = Message("Spectral graph filter")
    description = Message("Propagates a user's history over the graph of items that have users in common.")

    flatness: Annotated[float, Meta(ge=1, le=100)] = 4.0
    beta: Annotated[float, Meta(ge=-1, le=1)] = 0.3
    order: Annotated[int, Meta(ge=1, le=64)] = 7

    def learn(self, interactions: Interactions) -> NormalizedBipartiteGraph:
        user_items = interactions.histories.positive_items
        item_degrees = user_items.sum_columns()
        user_scales = 2 * compute_inverse_power(user_items.sum_rows(), power=0.5)
        normalized = user_items.scale_values(user_scales, compute_inverse_power(item_degrees, power=0.5))
        return NormalizedBipartiteGraph(normalized, normalized.to_transposed(), item_degrees)

    def score(self, interactions: Interactions, state: NormalizedBipartiteGraph, query: ScoringQuery) -> DenseScores:
        def apply_recurrence(current: DenseMatrix, previous: DenseMatrix) -> DenseMatrix:
            # With S = 2 G - I, the next term 2 S current - previous equals 4 G current - previous - 2 current.
            multiply_dense(state.item_users, multiply_dense(state.user_items, current), previous, out_scale=-1.0)
            add_scaled(previous.ravel(), current.ravel(), scale=-2.0)
            return previous

        def evaluate_transfer_function(x: Any) -> Any:
            return (1 + np.sign(x) * np.abs(x) ** self.flatness) / 2

        graph_filter = ChebyshevFilter(
            recurrence_step=apply_recurrence,
            coefficients=chebyshev.chebinterpolate(evaluate_transfer_function, self.order),
            input_scales=compute_inverse_power(state.item_degrees, self.beta),
            output_scales=compute_inverse_power(state.item_degrees, -self.beta),
        )
        return graph_filter.score_histories(query.histories.positive_items, [("item", len(interactions.items))])
