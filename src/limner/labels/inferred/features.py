"""Encodes behavior as sparse features. No attribute or user id is a feature, so none can reveal the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from limner.data.events.record import SUBJECT_ROLES
from limner.data.item_table import get_display_names
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, Aggregate, GroupedAggregate
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.labels.base import Float64Array

TermMatrices = Mapping[Aggregate, UserTermMatrix]

_ITEM_COUNTS = GroupedAggregate("item", ACTIVITY_EVENTS)
_ITEM_RATINGS = GroupedAggregate("item", ACTIVITY_EVENTS, "rating", keep_latest=True)
_SECONDARY_BLOCK_NORM = 0.7
_MIN_USERS_PER_TERM = 2
_MAX_TERMS_PER_BLOCK = 50_000
_RATING_DECIMALS = 9  # Normalization must not amplify the rounding error of a user whose ratings are all equal.

FEATURE_AGGREGATES = (
    _ITEM_COUNTS,
    *(GroupedAggregate(role, ACTIVITY_EVENTS) for role in SUBJECT_ROLES),
    _ITEM_RATINGS,
)


@dataclass(frozen=True)
class FeatureBlock:
    """The features from one aggregate: TF-IDF of event counts, or ratings minus the user's mean rating.

    Attributes:
        terms: The term of each feature, in ascending order.
        idf: The inverse document frequency of each term, with users as documents.
    """

    aggregate: GroupedAggregate
    terms: pa.Array
    idf: Float64Array

    @classmethod
    def fit(cls, aggregate: GroupedAggregate, totals: UserTermMatrix) -> FeatureBlock:
        """Select the terms that the most users have."""
        user_counts = np.bincount(totals.matrix.indices, minlength=len(totals.terms))
        term_indices = np.sort(np.argsort(-user_counts, kind="stable")[:_MAX_TERMS_PER_BLOCK])
        term_indices = term_indices[user_counts[term_indices] >= _MIN_USERS_PER_TERM]
        idf = 1 + np.log((1 + totals.matrix.shape[0]) / (1 + user_counts[term_indices]))
        return cls(aggregate, totals.terms.take(term_indices), idf)

    @property
    def is_rating(self) -> bool:
        return self.aggregate == _ITEM_RATINGS

    def encode_users(self, totals: UserTermMatrix) -> csr_array:
        """Return one row per user. All non-empty rows have the same Euclidean norm, so no block dominates."""
        user_count = totals.matrix.shape[0]
        columns = np.asarray(pc.index_in(totals.terms, self.terms).fill_null(-1))[totals.matrix.indices]
        is_selected = columns >= 0
        rows = np.repeat(np.arange(user_count, dtype=np.int32), np.diff(totals.matrix.indptr))
        # The conversion sorts each row by term, so sums do not depend on how the events are partitioned.
        matrix = csr_array(
            (totals.values[is_selected], (rows[is_selected], columns[is_selected])), (user_count, len(self.terms))
        )
        rows = rows[is_selected]
        if self.is_rating:
            means = np.bincount(rows, matrix.data)[rows] / np.diff(matrix.indptr)[rows]
            values = (matrix.data - means).round(_RATING_DECIMALS)
        else:
            values = np.log1p(matrix.data) * self.idf[matrix.indices]
        norms = np.sqrt(np.bincount(rows, values**2))[rows]
        block_norm = 1 if self.aggregate == _ITEM_COUNTS else _SECONDARY_BLOCK_NORM
        matrix.data = block_norm * values / np.where(norms > 0, norms, 1)
        matrix.eliminate_zeros()
        return matrix


@dataclass(frozen=True)
class FeatureEncoder:
    """Maps the results of `FEATURE_AGGREGATES` to the concatenated features of all blocks."""

    blocks: Sequence[FeatureBlock]

    @classmethod
    def fit(cls, matrices: TermMatrices) -> FeatureEncoder:
        """Select the terms of each block. This does not use the target, so it can precede cross-validation."""
        return cls([FeatureBlock.fit(aggregate, matrices[aggregate]) for aggregate in FEATURE_AGGREGATES])

    def encode_users(self, matrices: TermMatrices) -> csr_array:
        """Return one row per user. It is empty for a user who has none of the selected terms."""
        return csr_array(hstack([block.encode_users(matrices[block.aggregate]) for block in self.blocks], "csr"))

    def get_rating_mask(self) -> NDArray[np.bool_]:
        """Return whether each feature is a rating."""
        return np.concatenate([np.full(len(block.terms), block.is_rating) for block in self.blocks])

    def get_feature_names(self, items: pa.Table) -> pa.Array:
        """Return the term of each feature, with an item's name from the item table `items` in place of its id."""
        names = []
        for block in self.blocks:
            if block.aggregate.group_by == "item":
                titles = get_display_names(items).take(pc.index_in(block.terms, items["item"])).combine_chunks()
                names.append(pc.coalesce(titles, block.terms))
            else:
                names.append(block.terms)
        return pa.concat_arrays(names)
