"""PersonalRank: a random walk with restart on the graph of users, items and tags."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import CsrMatrix, compute_inverse_power
from limner.kernels.dense import DenseMatrix, multiply_dense
from limner.models.base import Model
from limner.models.chebyshev_filter import ChebyshevFilter
from limner.models.query import ScoringQuery
from limner.models.scores import DenseScores

_SERIES_TOLERANCE = 1e-4
_MIN_SERIES_TERMS = 6


@dataclass(frozen=True)
class RandomWalkGraph:
    """An undirected graph whose nodes are the items, then the tags, then the users.

    Attributes:
        doubled_adjacency: 2 S, for the normalized adjacency S[a, b] = weight(a, b) / sqrt(degree(a) * degree(b)).
        degrees: Each node's sum of edge weights.
    """

    doubled_adjacency: Annotated[CsrMatrix, StoredAs("doubled")]
    degrees: Annotated[Float64Array, StoredAs("degrees")]


@dataclass(frozen=True)
class PersonalRank(Model[RandomWalkGraph]):
    """Scores items by their stationary probability in a random walk that restarts at the user.

        score(u) = (1 - alpha) * e_u @ (I - alpha * P)⁻¹, for the transition matrix P

    Edges connect users to their items, and both users and items to their tags.

    Haveliwala, "Topic-Sensitive PageRank" (2002).

    Attributes:
        alpha: The probability of following an edge instead of restarting.
        tag_weight: An edge to a tag has the weight tag_weight * ln(1 + the number of uses).
    """

    name = "personal-rank"
    display_name = Message("Random walk with restart (PersonalRank)")
    description = Message("Ranks items by personalized PageRank on the graph of users, items and tags.")
    uses_tag_strengths = True

    alpha: Annotated[float, Meta(gt=0, le=0.99)] = 0.6
    tag_weight: Annotated[float, Meta(ge=0, le=1e3)] = 0.3

    def learn(self, interactions: Interactions) -> RandomWalkGraph:
        user_edges = self._build_user_edges(interactions.histories)
        tag_edges = self._build_tag_edges(interactions.tag_items)
        first_tag_node = len(interactions.items)
        first_user_node = user_edges.column_count
        node_count = first_user_node + user_edges.row_count
        sources = np.append(
            user_edges.get_row_indices() + first_user_node, tag_edges.get_row_indices() + first_tag_node
        )
        targets = np.append(user_edges.column_indices, tag_edges.column_indices)
        weights = np.append(user_edges.values, tag_edges.values)
        adjacency = CsrMatrix.from_entries(
            np.append(sources, targets), np.append(targets, sources), np.tile(weights, 2), node_count, node_count
        )
        degrees = adjacency.sum_rows()
        node_scales = compute_inverse_power(degrees, power=0.5)
        return RandomWalkGraph(adjacency.scale_values(2 * node_scales, node_scales), degrees)

    def score(self, interactions: Interactions, state: RandomWalkGraph, query: ScoringQuery) -> DenseScores:
        def apply_recurrence(current: DenseMatrix, previous: DenseMatrix) -> DenseMatrix:
            return multiply_dense(state.doubled_adjacency, current, previous, out_scale=-1.0)

        # The first step, from the user to the history, is explicit, so a new user needs no node in the graph.
        # All later steps sum to (I - alpha S)⁻¹.
        item_count = len(interactions.items)
        random_walk = ChebyshevFilter(
            recurrence_step=apply_recurrence,
            coefficients=self.alpha * (1 - self.alpha) * self._compute_series_coefficients(),
            input_scales=compute_inverse_power(state.degrees, power=0.5),
            output_scales=np.sqrt(state.degrees[:item_count]),
        )
        user_edges = self._build_user_edges(query.histories)
        first_step = user_edges.scale_values(compute_inverse_power(user_edges.sum_rows()))
        return random_walk.score_histories(first_step, [("item", item_count), ("tag", len(interactions.tags))])

    def _compute_series_coefficients(self) -> Float64Array:
        """Return the Chebyshev series of 1 / (1 - alpha x), which decays geometrically."""
        root = math.sqrt(1 - self.alpha**2)
        ratio = self.alpha / (1 + root)
        term_count = max(_MIN_SERIES_TERMS, math.ceil(math.log(_SERIES_TOLERANCE, ratio)) + 1)
        coefficients: Float64Array = 2 * ratio ** np.arange(term_count) / root
        coefficients[0] /= 2
        return coefficients

    def _build_user_edges(self, histories: UserHistories) -> CsrMatrix:
        """Return the edge weights from each user to the item nodes and the tag nodes."""
        return CsrMatrix.stack_columns(histories.positive_items, self._build_tag_edges(histories.tag_counts))

    def _build_tag_edges(self, tag_counts: CsrMatrix) -> CsrMatrix:
        """Convert counts of tag uses to edge weights. There are no edges if `tag_weight` is 0."""
        edges = tag_counts.with_values(self.tag_weight * np.log1p(tag_counts.values))
        return edges.filter_entries(np.full(tag_counts.entry_count, self.tag_weight > 0))
