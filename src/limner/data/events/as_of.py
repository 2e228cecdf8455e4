"""The date range of a log, and its as-of time. Labels, training and evaluation see only events before that time."""

from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import Events

_ONE_DAY = timedelta(days=1)
_UNUSUAL_GAP_FACTOR = 3  # a gap is unusual if it exceeds a high quantile of the other gaps by this factor

_MIN_OUTLIER_GAP_DAYS = 30
_OUTLIER_GAP_QUANTILE = 0.95
_MAX_OUTLIER_COUNT = 10
_MIN_EVENTS_PER_OUTLIER_IN_SMALL_LOG = 20
_MIN_EVENTS_PER_OUTLIER_IN_LARGE_LOG = 1000

_MAX_UNCHECKED_TAIL_DAYS = 7  # A shorter quiet end of a log may be a weekend, a holiday or a partial export.
_MIN_TRAFFIC_VISITORS = 10
_DAILY_EVENTS_PER_TRAFFIC_VISITOR = 1000  # A large log needs more visitors, because it has more wrong timestamps.
_MAX_REFERENCE_DAYS = 30
_SHORT_TAIL_VISITOR_FRACTION = 0.1
_LONG_TAIL_VISITOR_FRACTION = 0.25  # For a tail that is longer than the reference period.

_MIN_DATA_GAP_DAYS = 14
_DATA_GAP_QUANTILE = 0.9
_MIN_EXPECTED_EVENTS_IN_DATA_GAP = 30


LastVisitLister = Callable[[date, date, int], list[date]]
"""Given a first day, a last day and a limit, returns each visitor's last active day in that range, latest first."""


def infer_as_of(
    event_counts_by_day: Mapping[date, int], timezone: str, list_last_visits: LastVisitLister | None = None
) -> datetime:
    """Return the end of the log's last local day, or the current time if that is earlier.

    With `list_last_visits`, the last day is that of `find_last_traffic_day`. Without it, outlier events are ignored.
    """
    zone = ZoneInfo(timezone)
    now = datetime.now(zone)
    if list_last_visits:
        latest_day = now.date() + _ONE_DAY  # The log may come from a time zone that is ahead.
        plausible_counts = {day: count for day, count in event_counts_by_day.items() if day <= latest_day}
        last_day = find_last_traffic_day(plausible_counts, list_last_visits) if plausible_counts else latest_day
    else:
        _, last_day = find_main_date_range(event_counts_by_day)
    return min(datetime.combine(last_day + _ONE_DAY, time(), zone), now)


def find_last_traffic_day(event_counts_by_day: Mapping[date, int], list_last_visits: LastVisitLister) -> date:
    """Return the last day of the log before any tail of test traffic.

    A tail is test traffic if it is unusually long, and has few visitors, both in absolute terms and compared with the
    period before it. The number of its events does not matter.
    """
    days = sorted(event_counts_by_day)
    median_daily_events = int(np.median(list(event_counts_by_day.values())))
    visitor_limit = max(_MIN_TRAFFIC_VISITORS, median_daily_events // _DAILY_EVENTS_PER_TRAFFIC_VISITOR)
    while (day_count := _find_test_traffic_start(days, visitor_limit, list_last_visits)) is not None:
        days = days[:day_count]
    return days[-1]


def find_main_date_range(event_counts_by_day: Mapping[date, int]) -> tuple[date, date]:
    """Return the first and last day of the log, ignoring outlier events at both ends."""
    days = sorted(event_counts_by_day)
    first_day = _find_last_day_before_outliers(days[::-1], event_counts_by_day)
    last_day = _find_last_day_before_outliers(days, event_counts_by_day)
    return first_day, last_day


def find_data_gaps(event_counts_by_day: Mapping[date, int], first_day: date, last_day: date) -> list[tuple[date, date]]:
    """Return the first and last day of each period from `first_day` to `last_day` whose events are probably missing.

    Such a period has no events, lasts at least `_MIN_DATA_GAP_DAYS`, is unusually long for this log, and would
    contain at least `_MIN_EXPECTED_EVENTS_IN_DATA_GAP` events at the log's mean rate.
    """
    days = sorted(day for day in event_counts_by_day if first_day <= day <= last_day)
    gap_days = np.diff([day.toordinal() for day in days])
    if not len(gap_days):
        return []
    events_per_day = sum(event_counts_by_day.values()) / ((last_day - first_day).days + 1)
    max_normal_gap_days = max(
        _MIN_DATA_GAP_DAYS,
        _MIN_EXPECTED_EVENTS_IN_DATA_GAP / events_per_day,
        _UNUSUAL_GAP_FACTOR * np.quantile(gap_days, _DATA_GAP_QUANTILE, method="lower"),
    )
    gap_indices = np.flatnonzero(gap_days > max_normal_gap_days)
    return [(days[index] + _ONE_DAY, days[index + 1] - _ONE_DAY) for index in gap_indices]


def to_local_dates(times: pa.ChunkedArray, timezone: str) -> pa.ChunkedArray:
    """Convert timestamps to calendar dates in `timezone`."""
    return pc.local_timestamp(times.cast(pa.timestamp("us", timezone))).cast(pa.date32(), safe=False)


def count_events_by_day(events: Events) -> dict[date, int]:
    """Return the number of events on each local date that has any."""
    local_dates = to_local_dates(events.table["time"], events.timezone).drop_null()
    days, counts = pc.value_counts(local_dates).flatten()
    return dict(zip(days.to_pylist(), counts.to_pylist(), strict=True))


def _find_test_traffic_start(days: list[date], visitor_limit: int, list_last_visits: LastVisitLister) -> int | None:
    """Return the index in the ascending `days` at which the shortest tail of test traffic starts, if there is one."""
    last_day = days[-1]
    shortest_tail_start = last_day - timedelta(days=_MAX_UNCHECKED_TAIL_DAYS)
    if shortest_tail_start <= days[0]:
        return None
    if len(list_last_visits(shortest_tail_start, last_day, visitor_limit)) == visitor_limit:
        return None  # This is the usual case, and reads only the end of the log.

    last_visit_days = list_last_visits(days[0], last_day, visitor_limit)
    gap_days = np.diff([day.toordinal() for day in days])
    for index in reversed(range(1, len(days))):
        previous_day = days[index - 1]
        visitor_count = sum(day > previous_day for day in last_visit_days)
        if visitor_count == visitor_limit:
            return None
        # A tail starts after a gap, or after some visitor's last day.
        if gap_days[index - 1] <= _MAX_UNCHECKED_TAIL_DAYS and previous_day not in last_visit_days:
            continue
        tail_days = (last_day - previous_day).days
        usual_gap_days = np.quantile(gap_days[: index - 1], _OUTLIER_GAP_QUANTILE) if index > 1 else 0
        if tail_days <= max(_MAX_UNCHECKED_TAIL_DAYS, _UNUSUAL_GAP_FACTOR * usual_gap_days):
            continue
        fraction = _LONG_TAIL_VISITOR_FRACTION if tail_days > _MAX_REFERENCE_DAYS else _SHORT_TAIL_VISITOR_FRACTION
        required_count = int(visitor_count / fraction) + 1
        reference_start = max(previous_day - timedelta(days=min(tail_days, _MAX_REFERENCE_DAYS) - 1), days[0])
        if len(list_last_visits(reference_start, previous_day, required_count)) == required_count:
            return index
    return None


def _find_last_day_before_outliers(days: list[date], event_counts_by_day: Mapping[date, int]) -> date:
    """Return the last of `days`, which ascend or descend, that precedes any trailing outlier events.

    Trailing events are outliers if they follow an unusual gap of over `_MIN_OUTLIER_GAP_DAYS` and are a small fraction
    of the log. The fraction may be larger for up to `_MAX_OUTLIER_COUNT` events.
    """
    event_counts = np.array([event_counts_by_day[day] for day in days])
    gap_days = np.abs(np.diff([day.toordinal() for day in days]))
    total_count = event_counts.sum()
    max_outlier_count = max(
        min(_MAX_OUTLIER_COUNT, total_count // _MIN_EVENTS_PER_OUTLIER_IN_SMALL_LOG),
        total_count // _MIN_EVENTS_PER_OUTLIER_IN_LARGE_LOG,
    )
    trailing_counts = total_count - event_counts.cumsum()[:-1]
    for index in np.flatnonzero(trailing_counts <= max_outlier_count):
        usual_gap_days = np.quantile(gap_days[:index], _OUTLIER_GAP_QUANTILE) if index else 0
        if gap_days[index] > max(_MIN_OUTLIER_GAP_DAYS, _UNUSUAL_GAP_FACTOR * usual_gap_days):
            return days[int(index)]
    return days[-1]
