"""The three representations of a model's scores. Each selects its top items and explains their scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.progress import track_progress
from limner.common.threads import limit_blas_threads, map_in_threads
from limner.kernels.compilation import Float32Array, Float64Array, Int64Array, UInt32Array
from limner.kernels.csr import CsrMatrix
from limner.kernels.dense import DenseMatrix
from limner.kernels.product_terms import find_largest_terms
from limner.kernels.shared_ranking import select_top_from_ranking
from limner.kernels.sparse_product import multiply_top_n

ContributionKind = Literal["item", "tag", "label", "topic", "similar_people", "popular", "trending", "random"]
CONTRIBUTION_KINDS: tuple[ContributionKind, ...] = get_args(ContributionKind)

TermSegments = list[tuple[ContributionKind, int]]
"""What the summation index of a score ranges over. `[("item", 3), ("tag", 2)]` means 3 items, then 2 tags."""

MAX_NAMED_CONTRIBUTIONS = 5
"""An explanation names this many contributions, and sums all others into one remainder."""
DENSE_BLOCK_SIZE = 64
"""The number of users that are scored, or of items that are explained, in one dense matrix."""

_REMAINDER_COLUMN = MAX_NAMED_CONTRIBUTIONS

RANKING_PROGRESS_TITLE = Message("Ranking items")
_EXPLAINING_PROGRESS_TITLE = Message("Explaining recommendations")


class ScoreContributions(NamedTuple):
    """The decomposition of scores into contributions.

    Each array has one row per recommendation. Its columns are the largest contributions, then the remainder.

    Attributes:
        kind_codes: Indices into `CONTRIBUTION_KINDS`.
        source_indices: The index of the contributing item, tag, attribute or topic in its vocabulary.
        values: The contributions. A row sums to the score.
        term_counts: The number of terms in each contribution, or 0 for an unused column.
    """

    kind_codes: NDArray[np.int8]
    source_indices: NDArray[np.uint32]
    values: Float32Array
    term_counts: Int64Array

    @classmethod
    def from_largest_terms(
        cls,
        recommendations: CsrMatrix,
        term_segments: TermSegments,
        term_indices: NDArray[np.uint32],
        term_values: Float32Array,
        total_term_counts: Int64Array,
    ) -> ScoreContributions:
        """Create contributions from the largest terms of each score.

        Args:
            recommendations: The scores to explain.
            term_segments: What `term_indices` refer to.
            term_indices: For each recommendation, the summation indices of up to `MAX_NAMED_CONTRIBUTIONS` terms.
            term_values: The values of those terms, or 0.
            total_term_counts: For each recommendation, the number of all its terms.
        """
        padding = (0, 0), (0, MAX_NAMED_CONTRIBUTIONS + 1 - term_indices.shape[1])
        term_indices = np.pad(term_indices, padding)
        values = np.pad(term_values, padding)
        term_counts = (values > 0).astype(np.int64)
        term_counts[:, _REMAINDER_COLUMN] = total_term_counts - term_counts.sum(axis=1)
        values[:, _REMAINDER_COLUMN] = recommendations.values - values.sum(axis=1)
        term_indices[:, _REMAINDER_COLUMN] = term_indices[:, 0]  # The remainder takes the kind of the largest term.

        segment_ends = np.cumsum([size for _, size in term_segments])
        segment_starts = np.append(0, segment_ends)
        segment_kind_codes = np.array([CONTRIBUTION_KINDS.index(kind) for kind, _ in term_segments], np.int8)
        segments = np.searchsorted(segment_ends, term_indices, side="right").clip(max=len(segment_ends) - 1)
        source_indices = (term_indices - segment_starts[segments]).astype(np.uint32)
        return cls(segment_kind_codes[segments], source_indices, values, term_counts)

    @classmethod
    def from_single_kind(
        cls, recommendations: CsrMatrix, kind: ContributionKind, term_counts: Int64Array | None = None
    ) -> ScoreContributions:
        """Attribute each whole score to one unnamed contribution of `term_counts` terms, by default 1."""
        if term_counts is None:
            term_counts = np.ones(recommendations.entry_count, np.int64)
        no_terms = np.zeros((recommendations.entry_count, 0), np.float32)
        return cls.from_largest_terms(recommendations, [(kind, 1)], no_terms.view(np.uint32), no_terms, term_counts)

    def scale_values(self, factors: NDArray[np.floating]) -> ScoreContributions:
        """Return the contributions with each recommendation's values multiplied by its element of `factors`."""
        return self._replace(values=(self.values * factors[:, None]).astype(np.float32))

    def assign_entries(self, entries: NDArray[np.integer] | NDArray[np.bool_], source: ScoreContributions) -> None:
        """Overwrite the rows of the recommendations that `entries` selects, in place, with the rows of `source`."""
        self.kind_codes[entries] = source.kind_codes
        self.source_indices[entries] = source.source_indices
        self.values[entries] = source.values
        self.term_counts[entries] = source.term_counts


class ItemScores(Protocol):
    """The scores of all items for a batch of users. They are computed on demand and never held as a whole."""

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        """Return each user's top `n` items, sorted by descending score.

        Args:
            n: The maximum number of items per user.
            excluded_items: The items to skip for each user.
            allowed_mask: 1 for each allowed item and 0 for the others. An empty array allows all items.
        """

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        """Return the contributions to each entry of `recommendations`, which `select_top_items` produced."""


@dataclass(frozen=True)
class SparseProductScores:
    """Scores that are a sparse matrix product: score(u, i) = Σ over j of left[u, j] * right[j, i].

    Attributes:
        left: Users by j.
        right: j by items.
        term_segments: What j ranges over: one kind, or consecutive segments of several kinds.
    """

    left: CsrMatrix
    right: CsrMatrix
    term_segments: ContributionKind | TermSegments

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        return multiply_top_n(self.left, self.right, n, excluded_items, column_scales=allowed_mask)

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        if self.term_segments == "similar_people":  # For privacy, other users are counted but never named.
            user_counts = find_largest_terms(self.left, self.right, recommendations, max_term_count=0).counts
            return ScoreContributions.from_single_kind(recommendations, self.term_segments, user_counts)
        term_segments: TermSegments = (
            [(self.term_segments, self.right.row_count)] if isinstance(self.term_segments, str) else self.term_segments
        )
        largest_terms = find_largest_terms(self.left, self.right, recommendations, MAX_NAMED_CONTRIBUTIONS)
        return ScoreContributions.from_largest_terms(recommendations, term_segments, *largest_terms)


@dataclass(frozen=True)
class DenseScores:
    """Scores that exist for every item, each of which is still a sum over the entries of the user's row of `left`.

    Attributes:
        left: The users' histories.
        term_segments: What the columns of `left` are.
        select_block_top_items: Like `select_top_items`, for the users in a slice.
        compute_terms: Takes one row of `left` and at most `DENSE_BLOCK_SIZE` item indices. Returns the terms of the
            scores, with one row per item and one column per entry of the history.
        block_size: The number of users per call of `select_block_top_items`.
    """

    left: CsrMatrix
    term_segments: TermSegments
    select_block_top_items: Callable[[slice, int, CsrMatrix, Float64Array], CsrMatrix]
    compute_terms: Callable[[CsrMatrix, UInt32Array], DenseMatrix]
    block_size: int = DENSE_BLOCK_SIZE

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        def select_block(start: int) -> CsrMatrix:
            stop = start + self.block_size
            block_exclusions = excluded_items.slice_rows(start, stop)
            return self.select_block_top_items(slice(start, stop), n, block_exclusions, allowed_mask)

        block_starts = range(0, self.left.row_count, self.block_size)
        no_rows = CsrMatrix.create_empty(0, excluded_items.column_count)
        with limit_blas_threads():
            blocks = map_in_threads(select_block, block_starts)
            return CsrMatrix.stack_rows([no_rows, *track_progress(blocks, RANKING_PROGRESS_TITLE, len(block_starts))])

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        shape = recommendations.entry_count, MAX_NAMED_CONTRIBUTIONS
        term_indices = np.zeros(shape, np.uint32)
        term_values = np.zeros(shape, np.float32)

        def explain_user(row_index: int) -> None:
            history = self.left.slice_rows(row_index, row_index + 1)
            row_end = recommendations.offsets[row_index + 1]
            for start in range(recommendations.offsets[row_index], row_end, DENSE_BLOCK_SIZE):
                entries = slice(start, min(start + DENSE_BLOCK_SIZE, row_end))
                terms = self.compute_terms(history, recommendations.column_indices[entries])
                largest = np.argsort(-terms, axis=1, kind="stable")[:, :MAX_NAMED_CONTRIBUTIONS]
                term_indices[entries, : history.entry_count] = history.column_indices[largest]
                term_values[entries, : history.entry_count] = np.take_along_axis(terms, largest, axis=1).clip(min=0)

        row_indices = np.flatnonzero(recommendations.get_row_lengths()).tolist()
        with limit_blas_threads():
            list(
                track_progress(map_in_threads(explain_user, row_indices), _EXPLAINING_PROGRESS_TITLE, len(row_indices))
            )
        term_counts = self.left.get_row_lengths()[recommendations.get_row_indices()]
        return ScoreContributions.from_largest_terms(
            recommendations, self.term_segments, term_indices, term_values, term_counts
        )


@dataclass(frozen=True)
class SharedOrderScores:
    """One ordering of the items that all users share. Each user traverses it cyclically.

    Attributes:
        item_indices: The ordering.
        scores: The score at each step of a traversal, in descending order.
        starts: Each user's first position in `item_indices`.
        strides: Each user's step size.
        kind: The kind of contribution that explains the scores.
    """

    item_indices: UInt32Array
    scores: Float32Array
    starts: Int64Array
    strides: Int64Array
    kind: ContributionKind

    @classmethod
    def from_ranking(cls, ranking: CsrMatrix, user_count: int, kind: ContributionKind = "popular") -> SharedOrderScores:
        """Give each of `user_count` users the same `ranking`, which comes from `sort_items_by_score`."""
        starts = np.zeros(user_count, np.int64)
        strides = np.ones(user_count, np.int64)
        return cls(ranking.column_indices, ranking.values, starts, strides, kind)

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        return select_top_from_ranking(
            self.item_indices, self.scores, self.starts, self.strides, n, excluded_items, allowed_mask
        )

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        return ScoreContributions.from_single_kind(recommendations, self.kind)
