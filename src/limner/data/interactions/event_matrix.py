"""Individual positive events in CSR layout, from which weights, time decay and sequences are derived."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import Float32Array
from limner.kernels.csr import CsrMatrix, IntegerArray, encode_pairs

NO_AGES: Float32Array = np.empty(0, np.float32)
NO_ITEMS: CodeArray = np.empty(0, np.int32)

_MIN_DECAY_EXPONENT = -20  # the oldest events keep a small positive weight


@dataclass(frozen=True)
class EventMatrix:
    """A user-by-item or user-by-tag matrix with one entry per event. Column indices ascend in a row, and may repeat.

    Attributes:
        events: The entries. Their values are the event weights.
        ages_days: For each entry, the time from the event to the end of the log. Empty if the log has no timestamps.
        tagged_items: For each entry of a user-by-tag matrix, the item that was tagged, or -1. Otherwise empty.
    """

    events: Annotated[CsrMatrix, StoredAs("events")]
    ages_days: Annotated[Float32Array, StoredAs("ages")] = field(default_factory=lambda: NO_AGES)
    tagged_items: Annotated[CodeArray, StoredAs("items")] = field(default_factory=lambda: NO_ITEMS)

    @classmethod
    def from_events(
        cls,
        user_codes: CodeArray,
        column_indices: IntegerArray,
        shape: tuple[int, int],
        weights: Float32Array,
        ages_days: Float32Array,
        tagged_items: CodeArray = NO_ITEMS,
    ) -> EventMatrix:
        """Build a matrix from per-event arrays in any order. The last three arrays may be empty."""
        user_count, column_count = shape
        order = np.argsort(encode_pairs(user_codes, column_indices))
        offsets = np.concatenate(([0], np.bincount(user_codes, minlength=user_count).cumsum()))
        unsorted_events = CsrMatrix(offsets, column_indices.astype(np.uint32), weights, column_count)
        return cls(unsorted_events, ages_days, tagged_items)._select_entries(offsets, order)

    def take_rows(self, user_codes: CodeArray) -> EventMatrix:
        """Return the rows of `user_codes`, in that order. The code -1 gives an empty row."""
        return self._select_entries(*self.events.locate_entries(user_codes))

    def slice_rows(self, start: int, stop: int) -> EventMatrix:
        """Return the rows from `start` up to `stop`, without copying their entries."""
        offsets = self.events.offsets[start : stop + 1]
        return self._select_entries(offsets - offsets[0], slice(offsets[0], offsets[-1]))

    def iter_blocks(self) -> Iterator[EventMatrix]:
        """Yield consecutive row slices that are small enough for temporary arrays."""
        return (self.slice_rows(start, stop) for start, stop in self.events.get_block_ranges())

    def filter_entries(self, mask: NDArray[np.bool_]) -> EventMatrix:
        """Return a matrix of the same shape with only the events for which `mask` is True."""
        entry_indices = np.flatnonzero(mask)
        offsets = np.searchsorted(entry_indices, self.events.offsets).astype(np.int64)
        return self._select_entries(offsets, entry_indices)

    def remap_columns(self, column_mapping: CodeArray, column_count: int) -> EventMatrix:
        """Move column `c` to `column_mapping[c]`, or drop it if that is -1. The result has no `tagged_items`."""
        filtered = self.filter_entries(column_mapping[self.events.column_indices] >= 0)
        return EventMatrix.from_events(
            filtered.events.get_row_indices().view(np.int32),
            column_mapping[filtered.events.column_indices],
            (filtered.events.row_count, column_count),
            filtered.events.values,
            filtered.ages_days,
        )

    def get_first_event_mask(self) -> NDArray[np.bool_]:
        """Return whether each entry is the first of its (user, column) pair."""
        is_first = np.ones(self.events.entry_count + 1, bool)  # the extra element absorbs the last offset
        is_first[1:-1] = self.events.column_indices[1:] != self.events.column_indices[:-1]
        is_first[self.events.offsets] = True
        return is_first[:-1]

    def sum_events(self, weighted: bool = False, half_life_days: float | None = None) -> CsrMatrix:
        """Aggregate the events of each (user, column) pair into one entry.

        Args:
            weighted: Whether to sum the event weights instead of counting events.
            half_life_days: The half-life of exponential time decay, or None for no decay.
        """
        return CsrMatrix.stack_rows([block._sum_block(weighted, half_life_days) for block in self.iter_blocks()])

    def _sum_block(self, weighted: bool, half_life_days: float | None) -> CsrMatrix:
        values = self.events.get_explicit_values().astype(np.float64) if weighted else np.ones(self.events.entry_count)
        if half_life_days and len(self.ages_days):
            values *= compute_time_decay(self.ages_days.astype(np.float64), half_life_days)
        is_first = self.get_first_event_mask()
        return self.events.filter_entries(is_first).with_values(np.add.reduceat(values, np.flatnonzero(is_first)))

    def _select_entries(self, offsets: NDArray[np.int64], entries: IntegerArray | slice) -> EventMatrix:
        column_indices = self.events.column_indices[entries]
        weights = take_unless_empty(self.events.values, entries)
        return EventMatrix(
            CsrMatrix(offsets, column_indices, weights, self.events.column_count),
            take_unless_empty(self.ages_days, entries),
            take_unless_empty(self.tagged_items, entries),
        )


def compute_time_decay(ages_days: NDArray[np.floating], half_life_days: float) -> NDArray[np.floating]:
    """Return `2 ** (-ages_days / half_life_days)`, with a small positive lower bound."""
    return np.asarray(np.exp2(np.maximum(-ages_days / half_life_days, _MIN_DECAY_EXPONENT)))


def take_unless_empty(values: NDArray[Any], indices: IntegerArray | slice) -> NDArray[Any]:
    """Index an optional per-event array. An empty array, which represents absent values, stays empty."""
    return values[indices] if len(values) else values
