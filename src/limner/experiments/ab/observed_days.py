"""Counts the days on which an experiment ran, and finds the days for which a log has data."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from itertools import groupby
from statistics import median
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.data.events.as_of import find_main_date_range
from limner.data.timelines.partition import to_epoch_microseconds
from limner.experiments.ab.outcomes import OutcomeLog
from limner.storage.experiments import Pause

_MAX_DAYS_WITHOUT_OUTLIER_CHECK = 30  # An outlier event follows a longer gap, so shorter periods need no daily counts.
_MAX_VOLUME_FRACTION_OF_EMPTY_DAY = 0.02
_MIN_EXPECTED_EVENTS_IN_GAP = 30
_MIN_WEEKS_TO_DETECT_CLOSED_WEEKDAYS = 3


def count_experiment_days(
    log: OutcomeLog, exposure_times_us: NDArray[np.int64], until: datetime | None, pauses: Sequence[Pause]
) -> int:
    """Return the number of 24-hour periods that the experiment has begun, without its pauses.

    It lasts from the first exposure to the latest exposure or event. Times in the future, and outlier events long after
    the rest of the log, do not extend it.
    """
    first_time_us = int(exposure_times_us.min())
    last_time_us = log.last_event_time_us
    if last_time_us - first_time_us > _MAX_DAYS_WITHOUT_OUTLIER_CHECK * MICROSECONDS_PER_DAY:
        _, last_day = find_main_date_range(log.event_counts_by_day)
        end_of_day = datetime.combine(last_day, time.max, ZoneInfo(log.metadata.timezone))
        last_time_us = min(last_time_us, to_epoch_microseconds(end_of_day))
    is_past = exposure_times_us <= to_epoch_microseconds(datetime.now(UTC))
    last_time_us = int(exposure_times_us.max(where=is_past, initial=last_time_us))
    if until:
        last_time_us = min(last_time_us, to_epoch_microseconds(until) - 1)

    duration_us = last_time_us - first_time_us
    for pause in pauses:
        end_us = min(to_epoch_microseconds(pause.ended_at), last_time_us) if pause.ended_at else last_time_us
        duration_us -= max(end_us - max(to_epoch_microseconds(pause.started_at), first_time_us), 0)
    return max(duration_us, 0) // MICROSECONDS_PER_DAY + 1


def list_observed_days(event_counts_by_day: Mapping[date, int]) -> list[date]:
    """Return the days of a log in ascending order, without those whose events are missing from it.

    A run of empty or nearly empty days is missing, unless it can be real: the log is so sparse that few events were
    expected in it, or it consists of weekdays that never have events, on which the business is closed.
    """
    first_day, last_day = find_main_date_range(event_counts_by_day)
    all_days = [first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1)]
    typical_count = median(event_counts_by_day[day] for day in all_days if day in event_counts_by_day)
    max_empty_count = _MAX_VOLUME_FRACTION_OF_EMPTY_DAY * typical_count
    active_days = {day for day in all_days if event_counts_by_day.get(day, 0) > max_empty_count}
    open_weekdays = {day.weekday() for day in active_days}
    has_weekly_pattern = len({day.isocalendar()[:2] for day in active_days}) >= _MIN_WEEKS_TO_DETECT_CLOSED_WEEKDAYS

    observed_days = []
    for is_active, days in groupby(all_days, key=lambda day: day in active_days):
        run = list(days)
        is_closed = has_weekly_pattern and open_weekdays.isdisjoint(day.weekday() for day in run)
        if is_active or is_closed or len(run) * typical_count < _MIN_EXPECTED_EVENTS_IN_GAP:
            observed_days += run
    return observed_days
