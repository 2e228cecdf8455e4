"""Evaluation of aggregates over one chunk of timelines, as of a given time."""

from __future__ import annotations

from datetime import datetime, time, timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from limner.data.timelines.aggregates import Aggregate, EventFilter, GroupedAggregate, ScalarAggregate
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.partition import to_epoch_microseconds
from limner.kernels import event_ranges
from limner.kernels.compilation import Float64Array, Int64Array, UInt32Array
from limner.kernels.event_ranges import NO_TIME, SUMMARY_STATISTICS

MAX_WINDOW_DAYS = 36_500


class GroupedChunk(NamedTuple):
    """The result of a `GroupedAggregate` for one chunk, as a user-by-term CSR matrix.

    Attributes:
        terms: The term of each column.
        offsets: The range of entries of each user.
        term_indices: The column of each entry.
        totals: The value of each entry.
    """

    terms: pa.Array
    offsets: Int64Array
    term_indices: UInt32Array
    totals: Float64Array


def compute_window_start_us(as_of: datetime, window_days: int) -> int:
    """Return the local midnight `window_days` calendar days before the date of `as_of`, in epoch microseconds."""
    first_day = as_of.date() - timedelta(days=min(window_days, MAX_WINDOW_DAYS))
    return to_epoch_microseconds(datetime.combine(first_day, time(), as_of.tzinfo))


class Aggregator:
    """Computes aggregates for the users of one chunk. Calling it with an aggregate of either type evaluates that.

    Args:
        columns: The events of the chunk.
        as_of: Only events before this time are included. It must be in the log's time zone. None includes all events,
            and allows no windows.
    """

    def __init__(self, columns: EventColumns, as_of: datetime | None) -> None:
        self._columns = columns
        self._timelines = columns.timelines
        self._as_of = as_of
        self._starts_by_window: dict[int | None, Int64Array] = {None: self._timelines.offsets[:-1]}
        if as_of:
            self._stops = self._find_first_events_since(to_epoch_microseconds(as_of))
        else:
            self._stops = self._timelines.offsets[1:]
        self._summary_cache: dict[tuple[EventFilter, str], Float64Array] = {}

    def __call__(self, aggregate: Aggregate) -> Float64Array | GroupedChunk:
        if isinstance(aggregate, ScalarAggregate):
            return self.compute_scalar(aggregate)
        return self.compute_grouped(aggregate)

    def compute_scalar(self, aggregate: ScalarAggregate) -> Float64Array:
        """Return the value of `aggregate` for each user, or NaN where it is unknown."""
        event_filter = aggregate.event_filter
        if aggregate.column is None:
            values = self._count_events(event_filter, self.get_window_starts(event_filter.window_days), self._stops)
        elif aggregate.function == "distinct":
            groups = self.compute_grouped(GroupedAggregate(aggregate.column, event_filter))
            values = np.diff(groups.offsets).astype(float)
        else:
            summary = self._summarize_column(event_filter, aggregate.column)
            values = summary[SUMMARY_STATISTICS.index(aggregate.function)]
        if event_filter.window_days is None or self._first_timed_indices is None:
            return values

        # An event without a timestamp may or may not be in the window.
        required_column = aggregate.column if aggregate.function == "count" else None
        user_starts = self.get_window_starts(None)
        untimed_counts = self._count_events(event_filter, user_starts, self._first_timed_indices, required_column)
        return np.where(untimed_counts > 0, np.nan, values)

    def compute_grouped(self, aggregate: GroupedAggregate) -> GroupedChunk:
        """Return the value of `aggregate` for each user and each term that occurs in the user's matching events."""
        event_filter = aggregate.event_filter
        value_codes, dictionary = self._columns.get_text_column(aggregate.group_by)
        terms, value_terms = dictionary.split_terms()
        if dictionary.is_multi_valued:
            max_entry_count = int(value_terms.get_row_lengths()[value_codes].sum())
        else:
            max_entry_count = len(value_codes)
        values = self._columns.get_numeric_column(aggregate.column) if aggregate.column else np.empty(0)
        offsets = np.empty(len(self._stops) + 1, np.int64)
        term_indices = np.empty(max_entry_count, np.uint32)
        totals = np.empty(max_entry_count)
        starts = self.get_window_starts(event_filter.window_days)
        mask = self._columns.get_filter_mask(event_filter)
        scratch_entry_by_term = np.zeros(len(terms), np.int64)
        event_ranges.sum_by_term(
            starts, self._stops, mask,
            value_codes, value_terms.offsets, value_terms.column_indices,
            values, aggregate.keep_latest,
            scratch_entry_by_term, offsets, term_indices, totals,
        )  # fmt: skip
        entry_count = offsets[-1]
        # Copying releases the unused capacity.
        return GroupedChunk(terms, offsets, term_indices[:entry_count].copy(), totals[:entry_count].copy())

    def get_window_starts(self, window_days: int | None) -> Int64Array:
        """Return the index of each user's first event in the window. None is the unbounded window."""
        if window_days not in self._starts_by_window:
            assert window_days is not None
            assert self._as_of is not None
            start_us = compute_window_start_us(self._as_of, window_days)
            self._starts_by_window[window_days] = self._find_first_events_since(start_us)
        return self._starts_by_window[window_days]

    @cached_property
    def _first_timed_indices(self) -> Int64Array | None:
        """The index of each user's first event with a timestamp, or None if all events have one."""
        times_us = self._timelines.columns.get("time")
        if times_us is not None:
            first_times_us = times_us.take(self._timelines.offsets[:-1], mode="clip")
            if not (first_times_us == NO_TIME).any():
                return None
        return self._find_first_events_since(NO_TIME + 1)  # events without a timestamp sort first

    def _find_first_events_since(self, since_us: int) -> Int64Array:
        timelines = self._timelines
        if "time" not in timelines.columns:
            return timelines.offsets[1:]
        event_indices = np.empty(len(timelines.users), np.int64)
        event_ranges.find_first_events_since(timelines.offsets, timelines.columns["time"], since_us, event_indices)
        return event_indices

    def _count_events(
        self, event_filter: EventFilter, starts: Int64Array, stops: Int64Array, required_column: str | None = None
    ) -> Float64Array:
        """Count the matching events in each range, except those for which `required_column` is NaN."""
        mask = self._columns.get_filter_mask(event_filter)
        if required_column:
            mask = mask & ~np.isnan(self._columns.get_numeric_column(required_column))
        counts = np.empty(len(starts))
        event_ranges.count_events(starts, stops, mask, counts)
        return counts

    def _summarize_column(self, event_filter: EventFilter, column: str) -> Float64Array:
        """Return a matrix with one row for each of `SUMMARY_STATISTICS` and one column per user."""
        cache_key = (event_filter, column)
        if cache_key not in self._summary_cache:
            summary = np.empty((len(SUMMARY_STATISTICS), len(self._stops)))
            event_ranges.summarize_values(
                self.get_window_starts(event_filter.window_days),
                self._stops,
                self._columns.get_filter_mask(event_filter),
                self._columns.get_numeric_column(column),
                summary.reshape(-1),
            )
            self._summary_cache[cache_key] = summary
        return self._summary_cache[cache_key]
