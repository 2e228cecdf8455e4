"""Derives rules from itemsets: each member in turn is the consequent, and the other members are the antecedent."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, encode_pairs
from limner.models.association.itemsets import ItemsetLevel


@dataclass(frozen=True)
class AssociationRules:
    """Rules of the form antecedent → consequent. Items are columns of the basket matrix.

    Attributes:
        antecedents: One row of items per rule: its left side.
        consequents: One item per rule: its right side.
        counts: The number of baskets that contain both sides.
        antecedent_counts: The number of baskets that contain the antecedent.
    """

    antecedents: CsrMatrix
    consequents: Int64Array
    counts: Int64Array
    antecedent_counts: Int64Array

    def __len__(self) -> int:
        return len(self.consequents)

    @classmethod
    def concatenate_rules(cls, rule_sets: list[AssociationRules]) -> AssociationRules:
        """Concatenate a non-empty list of rule sets."""
        return cls(
            antecedents=CsrMatrix.stack_rows([rules.antecedents for rules in rule_sets]),
            consequents=np.concatenate([rules.consequents for rules in rule_sets]),
            counts=np.concatenate([rules.counts for rules in rule_sets]),
            antecedent_counts=np.concatenate([rules.antecedent_counts for rules in rule_sets]),
        )

    def take_rules(self, indices: Int64Array) -> AssociationRules:
        """Return the rules at `indices`, in that order."""
        return AssociationRules(
            antecedents=self.antecedents.take_rows(indices),
            consequents=self.consequents[indices],
            counts=self.counts[indices],
            antecedent_counts=self.antecedent_counts[indices],
        )


@dataclass(frozen=True)
class CandidateRules:
    """All rules from the itemsets of one size.

    In each matrix, element [j, s] belongs to the rule from itemset s that has member j as its consequent.

    Attributes:
        members: The matrix of consequents. Column s holds the items of itemset s.
        antecedent_indices: The matrix of each antecedent's index in the previous level.
        antecedent_counts: The matrix of the number of baskets that contain each antecedent.
        counts: Per itemset, the number of baskets that contain it.
    """

    members: NDArray[np.uint32]
    antecedent_indices: Int64Array
    antecedent_counts: Int64Array
    counts: Int64Array

    def select_rules(self, is_selected: NDArray[np.bool_], item_count: int) -> AssociationRules:
        """Return the rules that the matrix `is_selected` marks. `item_count` is the width of the basket matrix."""
        consequent_positions, itemset_indices = np.nonzero(is_selected)
        antecedent_size = len(self.members) - 1
        antecedent_columns = []
        for position in range(antecedent_size):
            # The antecedent skips the member that is the consequent.
            member_positions = np.where(position >= consequent_positions, position + 1, position)
            antecedent_columns.append(self.members[member_positions, itemset_indices])
        antecedent_items = np.stack(antecedent_columns, axis=1)
        antecedent_items.sort(axis=1)
        offsets = np.arange(len(itemset_indices) + 1) * antecedent_size
        return AssociationRules(
            antecedents=CsrMatrix(offsets, antecedent_items.ravel(), IMPLICIT_ONES, item_count),
            consequents=self.members[consequent_positions, itemset_indices].astype(np.int64),
            counts=self.counts[itemset_indices],
            antecedent_counts=self.antecedent_counts[is_selected],
        )

    def compute_subrule_maximum(self, previous_level_values: Float64Array) -> Float64Array:
        """Return, for each rule, the maximum over the rules that omit one item of its antecedent.

        Args:
            previous_level_values: A matrix with one value for each rule of the previous level.
        """
        maxima = np.zeros(self.members.shape)
        for omitted_position, subset_indices in enumerate(self.antecedent_indices):
            is_other_member = np.arange(len(maxima)) != omitted_position
            subrule_values = previous_level_values.take(subset_indices, axis=1)
            maxima[is_other_member] = np.maximum(maxima[is_other_member], subrule_values)
        return maxima


def generate_candidate_rules(levels: list[ItemsetLevel], item_columns: Int64Array) -> Iterator[CandidateRules]:
    """Yield the rules from the itemsets of two items, then of three, and so on.

    Args:
        levels: The frequent itemsets, starting with the single items.
        item_columns: Each frequent item's column in the basket matrix.
    """
    columns = item_columns.astype(np.uint32)
    previous_level = levels[0]
    members = columns[np.newaxis]
    antecedent_indices = previous_level.parent_indices[np.newaxis]
    for level in levels[1:]:
        members = np.vstack([members.take(level.parent_indices, axis=1), columns[level.last_items]])
        # An itemset without member j is its parent without member j, plus its own last item.
        subset_keys = encode_pairs(antecedent_indices.take(level.parent_indices, axis=1), level.last_items)
        previous_keys = encode_pairs(previous_level.parent_indices, previous_level.last_items)
        antecedent_indices = np.vstack([np.searchsorted(previous_keys, subset_keys), level.parent_indices])
        yield CandidateRules(members, antecedent_indices, previous_level.counts[antecedent_indices], level.counts)
        previous_level = level
