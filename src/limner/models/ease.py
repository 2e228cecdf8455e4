"""EASE: a closed-form ridge regression of each item on all other items."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from limner.common.i18n import Message
from limner.common.memory import require_memory
from limner.common.progress import track_progress
from limner.common.stored_names import StoredAs
from limner.common.threads import limit_blas_threads, map_in_threads
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float32Array, Float64Array, Int64Array, UInt32Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.dense import DenseMatrix, multiply_dense, select_top_dense
from limner.kernels.sparse_product import multiply_top_n
from limner.models.base import Model, PositiveFloat
from limner.models.neighbors import cap_history_lengths, create_self_indices, find_nearest_neighbors
from limner.models.query import ScoringQuery
from limner.models.scores import DenseScores, SparseProductScores

_NEIGHBORHOOD_SIZE = 400
_MAX_WEIGHTS_PER_ITEM = 200
_PEAK_BYTES_PER_DENSE_WEIGHT = 16
_RELATIVE_JITTER = 1e-4  # Of the Gram matrix's diagonal. It keeps the float32 Cholesky decomposition stable.


@dataclass(frozen=True)
class EASEWeights:
    """The items-by-items weight matrix B. One of the two representations is empty.

    Attributes:
        dense: The whole matrix, flattened by rows.
        sparse: The largest weights of each target item.
    """

    dense: Annotated[Float32Array, StoredAs("dense")]
    sparse: Annotated[CsrMatrix, StoredAs("sparse")]


class _Neighborhood(NamedTuple):
    """A group of similar items whose Gram matrix is inverted on its own.

    Attributes:
        item_indices: The items of the group, starting with its center.
        target_positions: The positions in `item_indices` of the items whose columns of B come from this inversion.
    """

    item_indices: Int64Array
    target_positions: Int64Array


@dataclass(frozen=True)
class EASE(Model[EASEWeights]):
    """Scores items with the linear weights that best reconstruct each item's column from the other columns.

        score(u, i) = Σ over j in N(u) of B[j, i]
        B[j, i] = -P[j, i] / P[i, i] for j ≠ i, and B[i, i] = 0
        P = (XᵀX + regularization * I)⁻¹, for the users-by-items matrix X

    Steck, "Embarrassingly Shallow Autoencoders for Sparse Data" (2019). The sparse approximation follows Steck,
    "Markov Random Fields for Collaborative Filtering" (2019).

    Attributes:
        regularization: The L2 penalty.
        dense_items: With more items than this, P is computed only within neighborhoods of similar items, and each
            item keeps only its largest weights.
    """

    name = "ease"
    display_name = Message("Linear item model (EASE)")
    description = Message("Predicts each item from a user's other items by ridge regression.")

    regularization: PositiveFloat = 200.0
    dense_items: Annotated[int, Meta(ge=0)] = 8_000

    def learn(self, interactions: Interactions) -> EASEWeights:
        # SciPy is slow to import, and its BLAS must be loaded before `limit_blas_threads` for the limit to apply.
        from scipy.linalg import lapack  # noqa: F401

        user_items = cap_history_lengths(interactions.histories.positive_items)
        item_users = user_items.to_transposed()
        item_count = user_items.column_count
        with limit_blas_threads():
            if item_count > self.dense_items:
                return EASEWeights(np.empty(0, np.float32), self._compute_sparse_weights(user_items, item_users))
            require_memory(
                _PEAK_BYTES_PER_DENSE_WEIGHT * item_count**2,
                Message("A dense ease model of {count:,} items", count=item_count),
                Message("Lower the model parameter dense_items to use the sparse approximation."),
            )
            return EASEWeights(self._compute_dense_weights(item_users).ravel(), CsrMatrix.create_empty(0, item_count))

    def score(
        self, interactions: Interactions, state: EASEWeights, query: ScoringQuery
    ) -> SparseProductScores | DenseScores:
        user_items = query.histories.positive_items
        if not len(state.dense):
            return SparseProductScores(user_items, state.sparse, "item")
        item_count = user_items.column_count
        weights = state.dense.reshape(item_count, item_count)

        def select_block_top_items(
            block: slice, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array
        ) -> CsrMatrix:
            block_scores = multiply_dense(user_items.slice_rows(block.start, block.stop), weights)
            return select_top_dense(block_scores, n, excluded_items, allowed_mask)

        def compute_terms(history: CsrMatrix, item_indices: UInt32Array) -> DenseMatrix:
            return weights[np.ix_(history.column_indices, item_indices)].T * history.get_explicit_values()

        return DenseScores(user_items, [("item", item_count)], select_block_top_items, compute_terms)

    def _compute_dense_weights(self, item_users: CsrMatrix) -> DenseMatrix:
        """Return B for the items that are the rows of `item_users`."""
        from scipy.linalg import lapack

        item_count = item_users.row_count
        no_exclusions = CsrMatrix.create_empty(item_count, item_count)
        sparse_gram = multiply_top_n(item_users, item_users.to_transposed(), item_count, no_exclusions, sort_rows=False)
        gram = np.zeros((item_count, item_count), np.float32)
        gram[sparse_gram.get_row_indices(), sparse_gram.column_indices] = sparse_gram.values
        del sparse_gram
        ridge = self.regularization + _RELATIVE_JITTER * gram.diagonal()
        np.fill_diagonal(gram, gram.diagonal() + ridge)

        # LAPACK inverts in place, and fills only the upper triangle of P.
        cholesky_factor, _status = lapack.spotrf(gram.T, overwrite_a=True)
        upper_triangle, _status = lapack.spotri(cholesky_factor, overwrite_c=True)
        diagonal = upper_triangle.diagonal().copy()
        np.fill_diagonal(upper_triangle, 0)
        weights: DenseMatrix = np.add(upper_triangle, upper_triangle.T, order="C")
        weights /= -diagonal
        return weights

    def _compute_sparse_weights(self, user_items: CsrMatrix, item_users: CsrMatrix) -> CsrMatrix:
        """Approximate B with one small inversion per neighborhood."""
        item_count = item_users.row_count
        neighborhoods = _find_neighborhoods(user_items, item_users)
        if not neighborhoods:
            return CsrMatrix.create_empty(item_count, item_count)

        def solve_neighborhood(neighborhood: _Neighborhood) -> tuple[Int64Array, Int64Array, Float32Array]:
            """Return the largest entries of B for the targets, as row indices, column indices and values."""
            item_indices, target_positions = neighborhood
            weights = self._compute_dense_weights(item_users.take_rows(item_indices))[:, target_positions]
            source_positions = np.argsort(-np.abs(weights), axis=0, kind="stable")[:_MAX_WEIGHTS_PER_ITEM]
            largest_weights = np.take_along_axis(weights, source_positions, axis=0)
            source_items = item_indices[source_positions]
            target_items = np.broadcast_to(item_indices[target_positions], largest_weights.shape)
            is_nonzero = largest_weights != 0
            return source_items[is_nonzero], target_items[is_nonzero], largest_weights[is_nonzero]

        title = Message("Fitting {model}", model=self.name)
        solutions = list(track_progress(map_in_threads(solve_neighborhood, neighborhoods), title, len(neighborhoods)))
        sources, targets, values = (np.concatenate(arrays) for arrays in zip(*solutions, strict=True))
        return CsrMatrix.from_entries(sources, targets, values, item_count, item_count)


def _find_neighborhoods(user_items: CsrMatrix, item_users: CsrMatrix) -> list[_Neighborhood]:
    """Cover the items with neighborhoods, starting from the most popular item.

    The targets of a neighborhood are its center and the nearer half of the center's neighbors, unless an earlier
    neighborhood covers them.
    """
    neighbors = find_nearest_neighbors(
        item_users,
        create_self_indices(item_users),
        user_items,
        item_users.sum_rows(power=2),
        _NEIGHBORHOOD_SIZE,
        ordered=True,
    )
    is_uncovered = neighbors.get_row_lengths() > 0
    neighborhoods = []
    for center in np.argsort(-item_users.get_row_lengths(), kind="stable"):
        if not is_uncovered[center]:
            continue
        center_neighbors = neighbors.column_indices[neighbors.offsets[center] : neighbors.offsets[center + 1]]
        item_indices = np.append(center, center_neighbors)
        nearer_half = item_indices[: len(item_indices) // 2 + 1]
        target_positions = np.flatnonzero(is_uncovered[nearer_half])
        is_uncovered[item_indices[target_positions]] = False
        neighborhoods.append(_Neighborhood(item_indices, target_positions))
    return neighborhoods
