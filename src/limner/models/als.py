"""Matrix factorization for implicit feedback, fitted by alternating least squares (ALS)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from limner.common.i18n import Message
from limner.common.memory import require_memory
from limner.common.progress import track_progress
from limner.common.stored_names import StoredAs
from limner.common.threads import limit_blas_threads
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float32Array, Float64Array, UInt32Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.dense import DenseMatrix
from limner.kernels.inner_products import NormSortedFactors, select_top_inner_products
from limner.kernels.least_squares import create_row_solver, solve_rows
from limner.models.base import Model, PositiveFloat, Seed
from limner.models.query import ScoringQuery
from limner.models.scores import DenseScores

# Conjugate gradient steps. Few are needed per iteration, because each starts from the previous solution.
_STEPS_PER_ITERATION = 2
_FINAL_STEPS = 4
_FOLD_IN_STEPS = 12

_USERS_PER_BLOCK = 768
_PEAK_BYTES_PER_FACTOR = 12  # Three float32 copies.
_INITIAL_FACTOR_DIVISOR = 100
_RELATIVE_JITTER = 1e-6  # Of the Gram matrix's trace. It keeps the Cholesky decomposition stable.


@dataclass(frozen=True)
class LatentFactors:
    """The factors, in the basis in which the regularized Gram matrix of the item factors is the identity.

    Attributes:
        user_factors: The users-by-factors matrix, flattened by rows.
        item_factors: The item factors, sorted by norm for top-N search.
    """

    user_factors: Annotated[Float32Array, StoredAs("people")]
    item_factors: Annotated[NormSortedFactors, StoredAs("items")]


@dataclass(frozen=True)
class ALS(Model[LatentFactors]):
    """The latent factor model (LFM): scores items by the inner product of user and item factors.

        score(u, i) = x_u · y_i
        loss = Σ over all (u, i) of c(u, i) * (p(u, i) - x_u · y_i)² + regularization * (Σ |x_u|² + Σ |y_i|²)

    For i in N(u), p = 1 and the confidence c = 1 + alpha * strength(u, i). Otherwise p = 0 and c = 1. A new history
    is folded in: its factors are solved with the item factors fixed.

    Hu, Koren and Volinsky, "Collaborative Filtering for Implicit Feedback Datasets" (2008).

    Attributes:
        factors: The number of latent dimensions.
        iterations: The number of alternations between user and item factors.
        regularization: The L2 penalty.
        alpha: The additional confidence per unit of positive feedback.
        seed: The seed of the initial item factors.
    """

    name = "als"
    display_name = Message("Matrix factorization (ALS)")
    description = Message("Learns latent factors of users and items by alternating least squares.")

    factors: Annotated[int, Meta(ge=1, le=4096)] = 64
    iterations: Annotated[int, Meta(ge=1, le=10_000)] = 15
    regularization: PositiveFloat = 10.0
    alpha: Annotated[float, Meta(ge=0, le=1e4)] = 4.0
    seed: Seed = 0

    def learn(self, interactions: Interactions) -> LatentFactors:
        user_confidences = self._compute_extra_confidence(interactions.histories.positive_items)
        item_confidences = user_confidences.to_transposed()
        user_count = user_confidences.row_count
        item_count = item_confidences.row_count
        title = Message("Fitting {model}", model=self.name)
        peak_bytes = _PEAK_BYTES_PER_FACTOR * self.factors * (user_count + item_count)
        require_memory(peak_bytes, title, Message("Lower the model parameter factors."))

        user_factors = np.zeros((user_count, self.factors), np.float32)
        item_factors = np.random.default_rng(self.seed).standard_normal((item_count, self.factors), np.float32)
        item_factors /= _INITIAL_FACTOR_DIVISOR
        item_factors[item_confidences.get_row_lengths() == 0] = 0
        solve_users = create_row_solver(user_confidences)
        solve_items = create_row_solver(item_confidences)
        with limit_blas_threads():
            for _ in track_progress(range(self.iterations), title, self.iterations):
                user_factors = self._update_factors(user_factors, solve_users, item_factors)
                item_factors = self._update_factors(item_factors, solve_items, user_factors)
            whitening, cholesky_factor = self._compute_whitening(item_factors)
            user_factors = user_factors @ cholesky_factor
            item_factors = item_factors @ whitening
            solve_users(item_factors, user_factors, _FINAL_STEPS)
        return LatentFactors(user_factors.ravel(), NormSortedFactors.from_factors(item_factors))

    def score(self, interactions: Interactions, state: LatentFactors, query: ScoringQuery) -> DenseScores:
        sorted_factors = state.item_factors.factors.reshape(-1, self.factors)
        item_ranks = state.item_factors.item_ranks  # Each item's row in `sorted_factors`.
        user_items = query.histories.positive_items
        if query.uses_training_histories:
            user_factors = state.user_factors.reshape(-1, self.factors)[query.user_indices]
            user_factors[query.user_indices < 0] = 0
        else:
            user_factors = np.zeros((user_items.row_count, self.factors), np.float32)
            confidences = self._compute_extra_confidence(user_items)
            confidences = replace(confidences, column_indices=item_ranks[user_items.column_indices])
            solve_rows(confidences, sorted_factors, user_factors, _FOLD_IN_STEPS)

        def select_block_top_items(
            block: slice, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array
        ) -> CsrMatrix:
            return select_top_inner_products(user_factors[block], state.item_factors, n, excluded_items, allowed_mask)

        def compute_terms(history: CsrMatrix, item_indices: UInt32Array) -> DenseMatrix:
            # The user's factors are linear in the history, so a score is a sum with one term per history item.
            history_factors = sorted_factors[item_ranks[history.column_indices]]
            extra_confidence = self._compute_extra_confidence(history).values
            identity = np.eye(self.factors, dtype=np.float32)
            normal_matrix = identity + (history_factors.T * extra_confidence) @ history_factors
            factor_terms = np.linalg.solve(normal_matrix, history_factors.T * (1 + extra_confidence))
            return np.asarray(sorted_factors[item_ranks[item_indices]] @ factor_terms, np.float32)

        return DenseScores(
            user_items, [("item", len(sorted_factors))], select_block_top_items, compute_terms, _USERS_PER_BLOCK
        )

    def _compute_extra_confidence(self, user_items: CsrMatrix) -> CsrMatrix:
        """Return c(u, i) - 1 for each entry."""
        return user_items.with_values(self.alpha * user_items.get_explicit_values())

    def _compute_whitening(self, factor_matrix: DenseMatrix) -> tuple[DenseMatrix, DenseMatrix]:
        """Return the change of basis that makes the regularized Gram matrix the identity, and its Cholesky factor."""
        gram = (factor_matrix.T @ factor_matrix).astype(np.float64)
        ridge = self.regularization + _RELATIVE_JITTER * gram.trace()
        cholesky_factor = np.linalg.cholesky(gram + ridge * np.eye(self.factors))
        return np.linalg.inv(cholesky_factor).T.astype(np.float32), cholesky_factor.astype(np.float32)

    def _update_factors(
        self,
        current_factors: DenseMatrix,
        solve_in_place: Callable[[DenseMatrix, DenseMatrix, int], None],
        fixed_factors: DenseMatrix,
    ) -> DenseMatrix:
        """Return `current_factors` improved by conjugate gradient steps in the whitened basis of `fixed_factors`."""
        whitening, cholesky_factor = self._compute_whitening(fixed_factors)
        solution = current_factors @ cholesky_factor
        solve_in_place(fixed_factors @ whitening, solution, _STEPS_PER_ITERATION)
        return solution @ whitening.T
