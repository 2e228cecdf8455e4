"""Tests for inferring the as-of time of a log."""

import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from operator import itemgetter
from zoneinfo import ZoneInfo

import pytest

from limner.data.events.as_of import infer_as_of

FIRST_DAY = date(2023, 1, 1)
JANUARY_EVENT_COUNTS = {date(2024, 1, day): 100 for day in range(1, 32)}


def test_as_of_is_end_of_last_local_day():
    expected = datetime(2024, 2, 1, tzinfo=ZoneInfo("Asia/Shanghai"))
    assert infer_as_of(JANUARY_EVENT_COUNTS, "Asia/Shanghai") == expected


def test_as_of_is_not_later_than_current_time():
    start_time = datetime.now(UTC)
    tomorrow = start_time.date() + timedelta(days=1)
    assert start_time <= infer_as_of({tomorrow: 5}, "UTC") <= datetime.now(UTC)


def test_as_of_ignores_outlier_events_after_long_gap():
    event_counts = JANUARY_EVENT_COUNTS | {date(2024, 9, 1): 2, date(2025, 3, 1): 1}
    assert infer_as_of(event_counts, "UTC").date() == date(2024, 2, 1)


def test_as_of_includes_substantial_activity_after_long_gap():
    event_counts = JANUARY_EVENT_COUNTS | {date(2024, 9, 1): 80}
    assert infer_as_of(event_counts, "UTC").date() == date(2024, 9, 2)


def test_as_of_treats_gaps_of_monthly_log_as_normal():
    event_counts = {date(2024, month, 1): 100 for month in range(1, 8)} | {date(2024, 8, 1): 1}
    assert infer_as_of(event_counts, "UTC").date() == date(2024, 8, 2)


def infer_last_day_offset(visits):
    """Return the last day before the as-of time for (day, visitor) pairs. Days count from `FIRST_DAY`."""
    visits = [(FIRST_DAY + timedelta(day), visitor) for day, visitor in sorted(visits, key=itemgetter(0))]

    def list_last_visits(first_day, last_day, limit):
        last_days = {visitor: day for day, visitor in visits if first_day <= day <= last_day}
        return sorted(last_days.values(), reverse=True)[:limit]

    as_of = infer_as_of(Counter(day for day, _ in visits), "UTC", list_last_visits)
    return (as_of.date() - FIRST_DAY).days - 1


def create_visits(days, visitor_count, event_count=1):
    return [(day, f"visitor {index}") for day in days for index in range(visitor_count)] * event_count


@pytest.mark.parametrize(
    ("later_visits", "expected_last_day"),
    [
        pytest.param(create_visits([465], 1, event_count=21), 99, id="one tester"),
        pytest.param(create_visits([465], 1, event_count=5000), 99, id="one tester with most events"),
        pytest.param(create_visits([465, 466, 480], 3), 99, id="three testers on several days"),
        pytest.param(create_visits([112, 465], 2), 99, id="testers soon after and long after"),
        pytest.param(create_visits(range(100, 160), 3), 99, id="testers every day without a gap"),
        pytest.param(create_visits([300_000], 50), 99, id="dates in the future"),
        pytest.param(create_visits([102], 1), 102, id="partial last day"),
        pytest.param(create_visits([465], 10), 465, id="shop resumes"),
        pytest.param([(465 + 3 * index, index) for index in range(10)], 492, id="shop resumes slowly"),
        pytest.param(create_visits([200], 12) + create_visits([465], 1), 200, id="tester after shop resumed"),
    ],
)
def test_as_of_follows_real_traffic_but_not_testers(later_visits, expected_last_day):
    shop_visits = [(day, (20 * day + index) % 300) for day in range(100) for index in range(20)]
    assert infer_last_day_offset(shop_visits + later_visits) == expected_last_day


def test_as_of_follows_very_small_shop_after_a_pause():
    shop_visits = create_visits(range(0, 100, 2), 4)
    assert infer_last_day_offset([*shop_visits, (200, "visitor 0")]) == 200


@pytest.mark.parametrize("visits_per_day", [0.1, 0.3, 1, 5])
def test_as_of_includes_all_of_steady_random_traffic(visits_per_day):
    for seed in range(25):
        generator = random.Random(seed)
        visits = [(generator.randrange(365), generator.randrange(200)) for _ in range(int(365 * visits_per_day))]
        assert infer_last_day_offset(visits) == max(day for day, _ in visits)
