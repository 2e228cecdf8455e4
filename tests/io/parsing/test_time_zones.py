"""A time zone that a value, a header or a column states is applied."""

import time
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from limner import LimnerError, read_events
from limner.data.events.read_options import resolve_timezone


def read_utc_hours(columns, timezone="Asia/Shanghai", **options):
    """Read the first of `columns` as the time, and return each row's hours since 2024-07-01 00:00 UTC."""
    time_column, raw_times = next(iter(columns.items()))
    log = pa.table({"user": ["a"] * len(raw_times), "item": ["x"] * len(raw_times), **columns})
    times = read_events(log, timezone=timezone, columns={"time": time_column}, **options).table["time"]
    return [(value - datetime(2024, 7, 1, tzinfo=UTC)).total_seconds() / 3600 for value in times.to_pylist()]


def test_label_after_value_is_applied():
    expected_hours = {
        "2024-07-01 12:00:00 (PST)": 20,
        "2024-07-01 12:00:00 PDT": 19,
        "Jul 1, 2024 12:00:00 PM PDT": 19,
        "2024-07-01T12:00:00[America/New_York]": 16,
        "2024-07-01 12:00 America/New_York": 16,
        "2024-07-01T12:00:00-04:00[America/New_York]": 16,
        "2024-07-01 12:00:00 (UTC)": 12,
        "2024-07-01 12:00:00 (GMT+5:30)": 6.5,
        "2024-07-01 12:00:00 +0000 UTC": 12,
        "2024-07-01 12:00:00 -0600 CST": 18,
        "Mon Jul 01 2024 12:00:00 GMT+0900 (中国标准时间)": 3,
        "Mon Jul 01 12:00:00 EDT 2024": 16,
        "2024年7月1日 12:00（北京时间）": 4,
        "2024-07-01 12:00 (Mon)": 4,
        "2024-07-01 12:00 CST": 4,
    }
    assert read_utc_hours({"time": list(expected_hours)}) == list(expected_hours.values())


def test_unknown_label_after_value_is_not_dropped():
    with pytest.raises(LimnerError, match="not a time"):
        read_utc_hours({"time": ["2024-07-01 12:00 (XYZ)"]})


def test_ambiguous_abbreviation_requires_matching_or_explicit_zone():
    columns = {"time": ["2024-07-01 12:00 CST"]}
    assert read_utc_hours(columns, "America/Chicago") == [18]
    assert read_utc_hours(columns, "UTC", source_timezone="Asia/Shanghai") == [4]
    with pytest.raises(LimnerError, match='"CST", which is ambiguous') as error:
        read_utc_hours(columns, "UTC")
    assert error.value.parameter == "source_timezone"


@pytest.mark.parametrize(
    ("header", "expected_hour"),
    [
        ("Time (UTC)", 12),
        ("date_created_gmt", 12),
        ("createdUtc", 12),
        ("utc_time", 12),
        ("时间（北京时间）", 4),
        ("Time (GMT+8)", 4),
        ("Date/Time (Pacific Time)", 19),
        ("Time (India Standard Time)", 6.5),
        ("Time (US/Eastern)", 16),
        ("time_pdt", 19),
        ("gmt_create", 3),
        ("Time (local)", 3),
    ],
)
def test_zone_in_header_is_applied(header, expected_hour):
    assert read_utc_hours({header: ["2024-07-01 12:00:00"]}, "Asia/Tokyo") == [expected_hour]


def test_unknown_zone_in_header_is_not_dropped():
    with pytest.raises(LimnerError, match='"NPT", which is ambiguous or unknown'):
        read_utc_hours({"Time (NPT)": ["2024-07-01 12:00"]})


def test_date_without_time_of_day_keeps_its_calendar_day():
    assert read_utc_hours({"Date (UTC)": ["2024-07-01"]}, "America/New_York") == [4]
    assert read_utc_hours({"date": ["2024-07-01 (UTC)"]}, "America/New_York") == [4]


def test_time_zone_column_is_applied_per_row():
    labels = ["Eastern Time (US & Canada)", "Tokyo", "Europe/Paris", "", "Pacific Standard Time", "Tokyo", "Mars"]
    raw_times = ["2024-07-01 12:00"] * 6 + ["2024-07-01 12:00Z"]
    assert read_utc_hours({"time": raw_times, "Time Zone": labels}) == [16, 3, 10, 4, 19, 3, 12]
    with pytest.raises(LimnerError, match='"Mars", which is ambiguous or unknown'):
        read_utc_hours({"time": ["2024-07-01 12:00"], "Time Zone": ["Mars"]})


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="Windows does not evaluate POSIX rules")
@pytest.mark.parametrize(("rule", "expected"), [("CST-8", "Asia/Shanghai"), ("UTC-8", "Etc/GMT-8"), ("UTC0", "UTC")])
def test_posix_tz_variable_is_resolved(rule, expected):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", rule)
            time.tzset()
            assert resolve_timezone(None) == expected
    finally:
        time.tzset()
