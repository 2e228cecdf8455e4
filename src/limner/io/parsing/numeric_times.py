"""Converts times that are written as numbers: Unix times, Excel serial dates, and digits such as 20240131."""

import numpy as np

from limner.common.time_units import (
    MICROSECONDS_PER_SECOND,
    MINUTES_PER_HOUR,
    NANOSECONDS_PER_MICROSECOND,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    SECONDS_PER_MINUTE,
)
from limner.io.columns import BoolArray
from limner.io.parsing.dates import NOT_A_TIME, DatetimeArray, Int64Array, build_dates

MICROSECONDS_PER_EPOCH_UNIT = {
    "seconds": MICROSECONDS_PER_SECOND,
    "milliseconds": 1_000,
    "microseconds": 1,
    "nanoseconds": 0,
}
"""The units that `time_format` accepts for Unix times. 0 marks nanoseconds, which are divided instead."""

_UNIT_THRESHOLDS = [3 * 10**10, 10**14, 10**17]  # The largest magnitudes read as seconds, milliseconds, microseconds.
_MIN_INFERRED_EPOCH_MAGNITUDE = 10**8  # March 1973, in seconds.
_MAX_EPOCH_US = 10**17
_MAX_EPOCH_NS = 90 * 10**17  # Just within int64.

_EXCEL_EPOCH = np.datetime64("1899-12-30")
_EXCEL_SERIAL_RANGE = range(20_000, 80_000)  # From 1954 to 2119.

_COMPACT_DATE_RANGE = range(1990_00_00, 2100_00_00)
_CLOCK_DIGIT_COUNT = 6  # HHMMSS
_END_OF_DAY_CLOCK = 24_00_00
_MIN_VALID_COMPACT_FRACTION = 0.5


def convert_numeric_times(
    integers: Int64Array, fractions: float | np.ndarray, epoch_unit: str | None
) -> tuple[DatetimeArray, BoolArray]:
    """Convert numbers to datetimes. Without `epoch_unit`, each notation is recognized by its range of values.

    Args:
        integers: The integer part of each number.
        fractions: The fractional part of each number, or one for all.
        epoch_unit: A key of `MICROSECONDS_PER_EPOCH_UNIT`, if all numbers are known to be Unix times.

    Returns:
        The datetimes, NaT where a number is in no range, and whether each is in UTC rather than in local time.
    """
    magnitudes = np.abs(integers)
    if epoch_unit:
        us_per_unit = MICROSECONDS_PER_EPOCH_UNIT[epoch_unit]
        is_epoch = magnitudes < (_MAX_EPOCH_US // us_per_unit if us_per_unit else _MAX_EPOCH_NS)
        return _convert_epoch_times(integers, fractions, np.full(len(integers), us_per_unit), is_epoch), is_epoch

    unit_indices = np.searchsorted(_UNIT_THRESHOLDS, magnitudes)
    multipliers = np.array(list(MICROSECONDS_PER_EPOCH_UNIT.values()))[unit_indices]
    is_epoch = magnitudes >= _MIN_INFERRED_EPOCH_MAGNITUDE
    datetimes = _convert_epoch_times(integers, fractions, multipliers, is_epoch)

    is_excel_serial = (integers >= _EXCEL_SERIAL_RANGE.start) & (integers < _EXCEL_SERIAL_RANGE.stop)
    if is_excel_serial.any():
        seconds = np.rint((integers + fractions) * SECONDS_PER_DAY)[is_excel_serial]
        datetimes[is_excel_serial] = _EXCEL_EPOCH + seconds.astype("m8[s]")

    for clock_digit_count in (0, 2, 4, 6):  # YYYYMMDD, followed by nothing, HH, HHMM or HHMMSS.
        scale = 10**clock_digit_count
        is_in_range = (integers >= _COMPACT_DATE_RANGE.start * scale) & (integers < _COMPACT_DATE_RANGE.stop * scale)
        if is_in_range.any():
            zero_padding_factor = 10 ** (_CLOCK_DIGIT_COUNT - clock_digit_count)
            compact_times = _convert_compact_times(integers[is_in_range] * zero_padding_factor)
            # If most are invalid, they are Unix times that happen to start with 20.
            if (~np.isnat(compact_times)).mean() > _MIN_VALID_COMPACT_FRACTION:
                datetimes[is_in_range] = compact_times
                is_epoch[is_in_range] = False
    return datetimes, is_epoch


def _convert_epoch_times(
    integers: Int64Array, fractions: float | np.ndarray, us_per_unit: Int64Array, is_epoch: BoolArray
) -> DatetimeArray:
    """Convert Unix times where `is_epoch`, and return NaT elsewhere. A `us_per_unit` of 0 means nanoseconds."""
    scaled_us = integers * us_per_unit + np.rint(fractions * us_per_unit).astype(np.int64)
    epoch_us = np.where(us_per_unit, scaled_us, integers // NANOSECONDS_PER_MICROSECOND)
    return np.where(is_epoch, epoch_us.view("M8[us]"), NOT_A_TIME)


def _convert_compact_times(integers: Int64Array) -> DatetimeArray:
    """Convert integers of the form YYYYMMDDHHMMSS. An invalid date or time is NaT."""
    dates, clocks = np.divmod(integers, 10**_CLOCK_DIGIT_COUNT)
    hours, minutes, seconds = _split_digit_pairs(clocks)
    is_valid_clock = (clocks < _END_OF_DAY_CLOCK) & (minutes < MINUTES_PER_HOUR) & (seconds < SECONDS_PER_MINUTE)
    time_of_day = (hours * SECONDS_PER_HOUR + minutes * SECONDS_PER_MINUTE + seconds).astype("m8[s]")
    return np.where(is_valid_clock, build_dates(*_split_digit_pairs(dates)) + time_of_day, NOT_A_TIME)


def _split_digit_pairs(integers: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Split off the last two pairs of digits: 20240131 gives 2024, 1 and 31."""
    return integers // 10_000, integers // 100 % 100, integers % 100
