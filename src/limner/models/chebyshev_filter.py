"""Applies a polynomial of a graph's matrix to user histories, without ever forming a power of that matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from limner.kernels.compilation import Float64Array, UInt32Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.dense import DenseMatrix, add_scaled, select_top_dense
from limner.models.scores import DenseScores, TermSegments

_RELATIVE_NOISE_FLOOR = 1e-6  # A score below this fraction of the user's highest score is rounding error.


@dataclass(frozen=True)
class ChebyshevFilter:
    """A polynomial p of a symmetric matrix S whose eigenvalues lie in [-1, 1]. The first nodes of S are the items.

        score = history @ diag(input_scales) @ p(S) @ diag(output_scales)
        p(S) = Σ coefficients[k] * T(k), with the Chebyshev recurrence T(k + 1) = 2 S T(k) - T(k - 1)

    Attributes:
        recurrence_step: Takes T(k) and T(k - 1), and overwrites the latter with T(k + 1), which it returns. The
            matrices have one row per node and one column per user.
        coefficients: The coefficient of each Chebyshev polynomial.
        input_scales: One factor per node.
        output_scales: One factor per item.
    """

    recurrence_step: Callable[[DenseMatrix, DenseMatrix], DenseMatrix]
    coefficients: Float64Array
    input_scales: Float64Array
    output_scales: Float64Array

    def score_histories(self, histories: CsrMatrix, term_segments: TermSegments) -> DenseScores:
        """Return the scores for a users-by-nodes matrix, whose columns `term_segments` describes."""
        item_count = len(self.output_scales)
        output_scales = self.output_scales.astype(np.float32)
        signals = histories.scale_values(column_scales=self.input_scales)

        def select_block_top_items(
            block: slice, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array
        ) -> CsrMatrix:
            block_signals = signals.slice_rows(block.start, block.stop)
            scores = np.ascontiguousarray(self._apply_polynomial(block_signals)[:item_count].T) * output_scales
            scores[scores < _RELATIVE_NOISE_FLOOR * scores.max(axis=1, keepdims=True, initial=0)] = 0
            return select_top_dense(scores, n, excluded_items, allowed_mask)

        def compute_terms(history: CsrMatrix, item_indices: UInt32Array) -> DenseMatrix:
            # p(S) is symmetric, so filtering the recommended items gives the weight of every history node on them.
            responses = self._apply_polynomial(CsrMatrix.from_one_hot(item_indices, len(self.input_scales)))
            terms = responses[history.column_indices].T * history.values * output_scales[item_indices, None]
            return np.asarray(terms, np.float32)

        return DenseScores(signals, term_segments, select_block_top_items, compute_terms)

    def _apply_polynomial(self, signals: CsrMatrix) -> DenseMatrix:
        """Return p(S) @ signals.T, with one row per node."""
        current = np.zeros((len(self.input_scales), signals.row_count), np.float32)
        current[signals.column_indices, signals.get_row_indices()] = signals.get_explicit_values()
        previous = np.zeros_like(current)
        total = current * np.float32(self.coefficients[0])
        for degree, coefficient in enumerate(self.coefficients[1:].astype(np.float32), start=1):
            previous, current = current, self.recurrence_step(current, previous)
            if degree == 1:
                current /= 2  # T(1) = S T(0), which is half of what the recurrence gives.
            add_scaled(total.ravel(), current.ravel(), float(coefficient))
        return total
