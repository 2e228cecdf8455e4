"""The days that count for an experiment, and for the planner's traffic."""

from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from limner.data.timelines.partition import to_epoch_microseconds
from limner.experiments.ab.observed_days import count_experiment_days, list_observed_days
from limner.storage.experiments import Pause

MONDAY = date(2025, 3, 3)


def test_pauses_do_not_count_as_days():
    times = [datetime(2025, 3, 3, tzinfo=UTC) + timedelta(days) for days in range(11)]
    log = SimpleNamespace(last_event_time_us=to_epoch_microseconds(times[10]))
    exposure_times_us = np.array([to_epoch_microseconds(times[1])])
    pauses = [Pause(times[0], times[2]), Pause(times[4], times[7])]
    assert count_experiment_days(log, exposure_times_us, None, []) == 10
    assert count_experiment_days(log, exposure_times_us, None, pauses) == 10 - 1 - 3


@pytest.mark.parametrize(
    ("counts", "expected_missing_offsets"),
    [
        ([100] * 10 + [0] * 4 + [100] * 10, range(10, 14)),
        ([100] * 10 + [0, 1, 0] + [100] * 10, range(10, 13)),
        ([100] * 3 + [0] * 2 + [100] * 2, range(3, 5)),
        (([100] * 5 + [0, 100]) * 4, ()),  # Closed on Saturdays.
        ([2, 0, 0, 1, 0, 3, 0, 0, 0, 1], ()),  # Sparse traffic.
    ],
)
def test_only_implausibly_empty_days_are_missing(counts, expected_missing_offsets):
    days = [MONDAY + timedelta(offset) for offset in range(len(counts))]
    counts_by_day = {day: count for day, count in zip(days, counts, strict=True) if count}
    expected_days = [day for offset, day in enumerate(days) if offset not in expected_missing_offsets]
    assert list_observed_days(counts_by_day) == expected_days
