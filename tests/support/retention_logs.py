"""Small event logs for retention tests, and reference computations on plain lists."""

from collections import defaultdict
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from limner.analytics.retention.history import RetentionHistory
from limner.analytics.user_groups import UserGroups
from limner.common.time_units import HOURS_PER_DAY
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.labels.base import LogMetadata

TIMEZONE = ZoneInfo("Asia/Shanghai")
START_DATE = date(2024, 1, 20)
TODAY = 30
"""The day of the as-of time, counted from `START_DATE`."""
HORIZON_DAYS = 4


class RetentionEvent(NamedTuple):
    """An event whose `day` counts from `START_DATE`. None stands for an anonymous user or a missing time."""

    user: str | None
    day: int | None
    action: str = "purchase"
    hour: int = 0
    item: str | None = "x"
    order: str | None = None
    amount: float = 1.0
    payment: str | None = None

    @property
    def time_hours(self):
        return HOURS_PER_DAY * self.day + self.hour


def generate_logs(actions=("purchase", "purchase", "view", "return"), days=range(TODAY + 3)):
    """Return a strategy for logs that include anonymous, untimed and future events, and a purchase on day 0."""
    event_strategy = st.builds(
        RetentionEvent,
        user=st.sampled_from(["a", "b", "c", "d", None]),
        day=st.sampled_from([*days, None]),
        action=st.sampled_from(actions),
        hour=st.sampled_from([0, 0, 7, 23]),
        item=st.sampled_from(["x", "y", None]),
        order=st.sampled_from([None, None, "1", "2", "3"]),
        amount=st.just(1.0),
        payment=st.none(),
    )
    return st.lists(event_strategy, min_size=15, max_size=60).map(lambda events: [*events, RetentionEvent("first", 0)])


def make_timestamp(day, hour=0):
    """Return the local time at `hour` on `day`, or None if `day` is None."""
    return None if day is None else datetime.combine(START_DATE + timedelta(day), time(hour), TIMEZONE)


def build_history(events, today=TODAY, horizon_days=HORIZON_DAYS, use_any_activity=False, as_of_hour=0):
    """Return a `RetentionHistory` of `events` in two partitions, and the `UserGroups` of all its users."""
    first_half = [event for event in events if event.user in ("b", "d")]
    second_half = [event for event in events if event.user not in ("b", "d")]
    partitions = [_build_partition(half) for half in (first_half, second_half) if half]
    timelines = PartitionedTimelines.from_partitions(partitions)
    roles = frozenset({"time", "item", "amount", "payment"})
    actions = frozenset({"purchase", *(event.action for event in events)})
    as_of = make_timestamp(today, as_of_hour)
    metadata = LogMetadata(as_of, TIMEZONE.key, roles, actions, None, "signed", horizon_days=horizon_days)
    return RetentionHistory(timelines, metadata, use_any_activity), UserGroups(np.ones(len(timelines.users), bool))


def group_events_by_user(events, as_of_hour=0):
    """Return, for each identified user, their events before the as-of time in time order."""
    events_by_user = defaultdict(list)
    for event in events:
        if event.user and event.day is not None and event.time_hours < HOURS_PER_DAY * TODAY + as_of_hour:
            events_by_user[event.user].append(event)
    return [sorted(user_events, key=lambda event: event.time_hours) for user_events in events_by_user.values()]


def compute_occasion_days(events, use_any_activity=False, as_of_hour=0):
    """Return, for each user with an occasion, the day of each of their orders or active days."""
    days_by_user = []
    for user_events in group_events_by_user(events, as_of_hour):
        days_by_occasion = {}
        for event in user_events:
            if use_any_activity and event.action != "return":
                days_by_occasion.setdefault(event.day, event.day)
            elif event.action == "purchase":
                days_by_occasion.setdefault(event.order or event.day, event.day)
        if days_by_occasion:
            days_by_user.append(list(days_by_occasion.values()))
    return days_by_user


def _build_partition(events):
    rows = [event._asdict() | {"time": make_timestamp(event.day, event.hour)} for event in events]
    text_types = dict.fromkeys(("user", "action", "item", "order", "payment"), pa.string())
    schema = pa.schema(text_types | {"time": pa.timestamp("us", "UTC"), "amount": pa.float64()})
    return Timelines.from_events(pa.Table.from_pylist(rows, schema), TIMEZONE.key, None, "signed")
