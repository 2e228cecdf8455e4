"""The input of every retention analysis: the log up to its as-of time, reduced to each user's occasions.

An occasion is an order or, if retention is measured by activity, an active day.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import ContextMessage, Message, Option, Text, join_sentences
from limner.data.events.as_of import find_main_date_range
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.partition import to_epoch_microseconds
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.errors import InsufficientDataError
from limner.kernels.compilation import Float64Array, Int64Array
from limner.kernels.event_ranges import NO_TIME
from limner.labels.base import LogMetadata

EPOCH = date(1970, 1, 1)

SHORTER_HORIZON_HINT = Message("Alternatively, build with a shorter {option}.", option=Option("horizon"))
FEWER_DAYS_HINT = Message("Alternatively, reduce {option}.", option=Option("days"))

_ORDER_CODE_BITS = 32
_ORDER_UNIT = ContextMessage("retention unit", "order")
_ACTIVE_DAY_UNIT = ContextMessage("retention unit", "active day")


class InsufficientHistoryError(InsufficientDataError):
    """The log lacks the events or the time span for a retention analysis. The overview skips such an analysis."""


@dataclass(frozen=True)
class Occasions:
    """The occasions of all users as parallel arrays, sorted by user and then by time.

    Attributes:
        user_indices: The user of each occasion.
        ranks: The position among that user's occasions, from 0.
        days: The local date, in days since the epoch.
        seconds: The time, in seconds since the epoch.
    """

    user_indices: Int64Array
    ranks: Int64Array
    days: Int64Array
    seconds: Float64Array

    @cached_property
    def gap_days(self) -> Float64Array:
        """The days until the same user's next occasion; infinity after their last."""
        return np.append(np.where(self.ranks[1:] > 0, np.diff(self.days), np.inf), np.inf)


@dataclass(frozen=True)
class RetentionHistory:
    """The timed events before the as-of time. Days are local dates, counted from the epoch.

    Attributes:
        timelines: The events of all users.
        metadata: The log's as-of time, horizon, roles and actions.
        use_any_activity: Whether to measure retention by active days even though the log has purchases.

    Raises:
        InsufficientHistoryError: If the log has no timestamps or no users.
    """

    timelines: PartitionedTimelines
    metadata: LogMetadata
    use_any_activity: bool = False

    def __post_init__(self) -> None:
        if self.metadata.as_of is None:
            raise _create_missing_role_error(Message("Retention needs timestamps, and this log has none."), "time")
        if not len(self.timelines.users):
            raise _create_missing_role_error(Message("Retention needs user ids, and this log has none."), "user")

    @property
    def as_of_day(self) -> int:
        """The day of the as-of time. All earlier days are complete."""
        return self.metadata.as_of_day

    @property
    def last_complete_day(self) -> int:
        """The day before that of the as-of time."""
        return self.as_of_day - 1

    @property
    def horizon_days(self) -> int:
        """The longest gap between occasions that does not count as churn."""
        assert self.metadata.horizon_days
        return self.metadata.horizon_days

    @property
    def is_order_based(self) -> bool:
        """Whether an occasion is an order rather than an active day."""
        return self.metadata.is_purchase_based and not self.use_any_activity

    @property
    def event_filter(self) -> EventFilter:
        """The events that form occasions."""
        return PURCHASE_EVENTS if self.is_order_based else ACTIVITY_EVENTS

    @property
    def unit(self) -> Text:
        """The name of an occasion in text for users."""
        return _ORDER_UNIT if self.is_order_based else _ACTIVE_DAY_UNIT

    @cached_property
    def occasions(self) -> Occasions:
        """All occasions, with users in the order of `timelines.users`."""
        chunks = self.timelines.map_chunks(self._extract_occasions)
        counts_by_row, days, seconds = map(np.concatenate, zip(*chunks, strict=True))
        row_indices = self.timelines.row_indices
        source_offsets = (counts_by_row.cumsum() - counts_by_row)[row_indices]
        counts = counts_by_row[row_indices]
        if not counts.any():
            if self.is_order_based:
                hint = Message("To measure retention by any activity, use {option}.", option=Option("activity", True))
            else:
                hint = Message("Import a log of user activity.")
            raise InsufficientHistoryError(
                Message("No identified user has an {unit} with a timestamp.", unit=self.unit), hint=hint
            )
        user_indices = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(user_indices)) - (counts.cumsum() - counts)[user_indices]
        source_indices = source_offsets[user_indices] + ranks
        return Occasions(user_indices, ranks, days[source_indices].astype(np.int64), seconds[source_indices])

    @cached_property
    def first_days(self) -> Float64Array:
        """The day of each user's first occasion; NaN for a user without one."""
        return self.get_nth_values(rank=0, values=self.occasions.days)

    @cached_property
    def start_day(self) -> int:
        """The day of the earliest occasion, ignoring outliers long before the rest."""
        days, counts = np.unique(self.occasions.days, return_counts=True)
        counts_by_date = dict(zip(map(convert_day_to_date, days.tolist()), counts.tolist(), strict=True))
        first_date, _ = find_main_date_range(counts_by_date)
        return (first_date - EPOCH).days

    def get_nth_values(self, rank: int, values: Float64Array | Int64Array) -> Float64Array:
        """Given one value per occasion, return each user's value at `rank`; NaN for a user with fewer occasions."""
        has_rank = self.occasions.ranks == rank
        user_values = np.full(len(self.timelines.users), np.nan)
        user_values[self.occasions.user_indices[has_rank]] = values[has_rank]
        return user_values

    def select_observed_events(self, columns: EventColumns) -> NDArray[np.bool_]:
        """Return a mask of the events that have a timestamp before the as-of time."""
        assert self.metadata.as_of
        times_us = columns.timelines.columns.get("time", np.full(columns.timelines.event_count, NO_TIME))
        return (times_us > NO_TIME) & (times_us < to_epoch_microseconds(self.metadata.as_of))

    def require_days(self, days: int, analysis_name: str, hint: str = SHORTER_HORIZON_HINT) -> None:
        """Check that at least the earliest occasion is followed by `days` complete days.

        Raises:
            InsufficientHistoryError: If it is not. The error names `analysis_name` and ends with `hint`.
        """
        if self.start_day + days >= self.as_of_day:
            raise InsufficientHistoryError(
                Message(
                    "The log is too short for {analysis}: that needs {required:,} complete days from the first {unit}, "
                    "and the log has {available:,}.",
                    analysis=analysis_name,
                    required=days + 1,
                    unit=self.unit,
                    available=self.as_of_day - self.start_day,
                ),
                hint=join_sentences(Message("Import a longer log."), hint),
            )

    def _extract_occasions(self, columns: EventColumns) -> tuple[Int64Array, Float64Array, Float64Array]:
        """Return a chunk's occasion count per user, and each occasion's day and time."""
        user_indices = columns.timelines.get_event_user_indices().astype(np.int64)
        is_observed = self.select_observed_events(columns)
        if self.is_order_based and is_observed.any():
            # An order has the time of its first line. The user and the order code are packed into one 64-bit integer.
            line_indices = np.flatnonzero(is_observed & columns.get_filter_mask(PURCHASE_EVENTS).view(bool))
            order_codes, _ = columns.order_or_date
            order_keys = (user_indices[line_indices] << _ORDER_CODE_BITS) | order_codes[line_indices]
            _, first_lines = np.unique(order_keys, return_index=True)
            event_indices = line_indices[np.sort(first_lines)]
        else:
            event_indices = np.flatnonzero(is_observed & (columns.days_since_previous_activity > 0))
        counts = np.bincount(user_indices[event_indices], minlength=len(columns.timelines.users))
        return counts, columns.epoch_day[event_indices], columns.epoch_seconds[event_indices]


def convert_day_to_date(day: int) -> date:
    """Convert days since the epoch to a date."""
    return EPOCH + timedelta(days=day)


def _create_missing_role_error(message: Message, role: str) -> InsufficientHistoryError:
    hint = Message("If a column holds them, specify it with {option}.", option=Option("columns", {role: "NAME"}))
    return InsufficientHistoryError(message, hint=hint)
