"""Scores the distinct texts of a catalog as neighbors of a query vector.

With `s` the cosine similarities to the query, kernel ridge regression on the nearest texts gives the weights
`r = (K + λI)⁻¹ s`, which count a group of near-duplicates once. One step along the co-purchase matrix `P` gives
`q = r + β Pᵀr`, which estimates who would buy the query's item. The score combines `s` and `q`, and is 0 where `s` is.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.models.text.vectors import Weights

_REGRESSION_TEXT_COUNT = 100
_RIDGE_PENALTY = 1.5
_CO_PURCHASE_WEIGHT = 12.0
_MAX_CO_PURCHASE_SHARE = 0.05  # A text's only co-purchase must not outrank the text itself.
_COSINE_SHARE = 0.02
_COSINE_EXPONENT = 0.15


@dataclass(frozen=True)
class SparseRows:
    """A sparse matrix for requests, which must not import Numba or SciPy. Row `r` starts at `offsets[r]`."""

    offsets: Annotated[NDArray[np.int64], StoredAs("offsets")]
    indices: Annotated[NDArray[np.int32], StoredAs("indices")]
    weights: Annotated[NDArray[np.float32], StoredAs("weights")]

    def get_row(self, row_index: int) -> tuple[NDArray[np.int32], Weights]:
        """Return the column indices and the weights of one row."""
        entries = slice(self.offsets[row_index], self.offsets[row_index + 1])
        return self.indices[entries], self.weights[entries]

    def take_rows(self, row_indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int32], Weights]:
        """Return the position in `row_indices`, the column index and the weight of each entry of these rows."""
        starts = self.offsets[row_indices]
        lengths = self.offsets[row_indices + 1] - starts
        positions = np.repeat(np.arange(len(row_indices)), lengths)
        entries = np.arange(len(positions)) + (starts - lengths.cumsum() + lengths)[positions]
        return positions, self.indices[entries], self.weights[entries]

    def sum_rows(self, row_indices: NDArray[np.int64], row_weights: Weights, column_count: int) -> Weights:
        """Return the weighted sum of some rows as a dense array."""
        sums = np.zeros(column_count, np.float32)
        for row_index, row_weight in zip(row_indices, row_weights, strict=True):
            indices, weights = self.get_row(row_index)
            sums[indices] += row_weight * weights
        return sums


@dataclass(frozen=True)
class NeighborIndex:
    """The unit vectors and the co-purchases of the distinct texts.

    Attributes:
        text_terms: The matrix of texts by terms.
        term_texts: Its transpose.
        co_purchases: For each text, the texts that are bought with it, with weights that sum to 1.
    """

    text_terms: Annotated[SparseRows, StoredAs("text_terms")]
    term_texts: Annotated[SparseRows, StoredAs("term_texts")]
    co_purchases: Annotated[SparseRows, StoredAs("co_purchases")]

    def score_texts(self, term_indices: NDArray[np.int64], term_weights: Weights) -> Weights:
        """Return a score from 0 to 1 for each text, given the entries of a unit vector."""
        text_count = len(self.text_terms.offsets) - 1
        cosines = self.term_texts.sum_rows(term_indices, term_weights, text_count)
        nearest = find_top_indices(cosines, _REGRESSION_TEXT_COUNT)
        if not len(nearest):
            return cosines
        coefficients = np.maximum(np.linalg.solve(self._build_kernel_matrix(nearest), cosines[nearest]), 0)

        positions, bought_texts, shares = self.co_purchases.take_rows(nearest)
        contributions = _CO_PURCHASE_WEIGHT * np.minimum(shares, _MAX_CO_PURCHASE_SHARE) * coefficients[positions]
        texts, text_positions = np.unique(np.concatenate([nearest, bought_texts], dtype=np.int64), return_inverse=True)
        affinities = np.bincount(text_positions, np.append(coefficients, contributions))
        scores = _COSINE_SHARE * cosines  # Orders the other texts. At this size, tanh would change nothing.
        scores[texts] = _combine_scores(cosines[texts], affinities)
        return scores

    def _build_kernel_matrix(self, text_indices: NDArray[np.int64]) -> Weights:
        """Return the cosine similarities of some texts, with `_RIDGE_PENALTY` added to the diagonal."""
        rows, terms, weights = self.text_terms.take_rows(text_indices)
        _, columns, frequencies = np.unique(terms, return_inverse=True, return_counts=True)
        is_shared = frequencies > 1  # Other terms affect only the diagonal.
        is_used = is_shared[columns]
        vectors = np.zeros((len(text_indices), int(is_shared.sum())), np.float32)
        vectors[rows[is_used], (is_shared.cumsum() - 1)[columns[is_used]]] = weights[is_used]
        kernel = vectors @ vectors.T
        np.fill_diagonal(kernel, 1 + _RIDGE_PENALTY)
        return kernel


def score_pair(cosine: float) -> float:
    """Return the score of a text that is not in the index, as if no other text were similar to the query."""
    return float(_combine_scores(np.array(cosine), np.array(cosine / (1 + _RIDGE_PENALTY))))


def _combine_scores(cosines: NDArray[np.floating], affinities: NDArray[np.number]) -> NDArray[np.floating]:
    return np.asarray(np.tanh(_COSINE_SHARE * cosines + cosines**_COSINE_EXPONENT * affinities))


def find_top_indices(scores: Weights, n: int) -> NDArray[np.int64]:
    """Return the indices of the `n` highest positive `scores`, best first. Ties go to the lower index."""
    candidates = np.flatnonzero(scores)
    if len(candidates) > n:
        candidates = candidates[scores[candidates] >= np.partition(scores[candidates], -n)[-n]]
    return candidates[np.argsort(-scores[candidates], kind="stable")[:n]]
