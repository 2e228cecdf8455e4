"""Declarative per-user aggregates over the columns of `EventColumns`.

Every aggregate is mergeable: its value over two consecutive ranges of events follows from its states over each range.
"""

from dataclasses import dataclass, replace
from typing import Literal

from limner.data.events.actions import ACTIONS, TRANSACTION_ACTIONS, select_actions


@dataclass(frozen=True)
class EventFilter:
    """A condition on events.

    Attributes:
        actions: The actions to include.
        window_days: If set, include only events at most this many calendar days before the as-of date.
        column: If set, include only events that have one of `terms` in this text column.
        terms: The terms to match in `column`.
    """

    actions: tuple[str, ...]
    window_days: int | None = None
    column: str | None = None
    terms: tuple[str, ...] = ()

    @property
    def action_bits(self) -> int:
        """`actions` as a bitset, in which the bit of an action is its index in `ACTIONS`."""
        return sum(1 << index for index, action in enumerate(ACTIONS) if action in self.actions)

    def with_window(self, window_days: int | None) -> "EventFilter":
        """Return a copy with the given `window_days`."""
        return replace(self, window_days=window_days)


ALL_EVENTS = EventFilter(tuple(ACTIONS))
ACTIVITY_EVENTS = EventFilter(select_actions(lambda semantics: semantics.is_active))
PURCHASE_EVENTS = EventFilter(("purchase",))
RETURN_EVENTS = EventFilter(("return",))
TRANSACTION_EVENTS = EventFilter(TRANSACTION_ACTIONS)


@dataclass(frozen=True)
class ScalarAggregate:
    """An aggregate with one number per user, or NaN if it is unknown.

    Without matching events, `count` and `distinct` are 0 and the other functions are unknown. A windowed aggregate is
    unknown for a user who has a matching event without a timestamp.

    Attributes:
        function: The aggregate function. `count` counts events, or the non-NaN values of `column` if that is set.
        event_filter: The events to aggregate.
        column: A text column for `distinct`, and otherwise a numeric column.
    """

    function: Literal["count", "distinct", "sum", "min", "max", "last"]
    event_filter: EventFilter
    column: str | None = None


@dataclass(frozen=True)
class GroupedAggregate:
    """An aggregate with one number per user and term, such as the spend in each category.

    Attributes:
        group_by: The text column whose terms are the groups.
        event_filter: The events to aggregate.
        column: The numeric column to sum. If it is None, events are counted.
        keep_latest: Whether to take the last value of `column` instead of its sum.
    """

    group_by: str
    event_filter: EventFilter
    column: str | None = None
    keep_latest: bool = False


Aggregate = ScalarAggregate | GroupedAggregate
