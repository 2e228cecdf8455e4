"""Splits dates and times written as text, in English or Chinese, into numeric components."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.time_units import HOURS_PER_DAY, MICROSECONDS_PER_SECOND, MINUTES_PER_HOUR, SECONDS_PER_MINUTE
from limner.io.columns import BoolArray, fold_case_and_width, to_bool_array

DateOrder = Literal["day-first", "month-first", "year-first"]
DATE_ORDERS: tuple[DateOrder, ...] = ("day-first", "month-first", "year-first")

Int64Array = NDArray[np.int64]
DatetimeArray = NDArray[np.datetime64]

NOT_A_TIME = np.datetime64("NaT", "us")

_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST = range(len(DATE_ORDERS))
_UNKNOWN_ORDER = -1
_MISSING_COMPONENT = -1
_MIN_YEAR = 1900
_UNIX_EPOCH_YEAR = 1970
_TWO_DIGIT_YEAR_PIVOT = 69  # As in POSIX strptime, 69 is 1969 and 68 is 2068.
_MICROSECOND_DIGITS = 6
_FULL_YEAR_DIGITS = 4
_YEARS_PER_CENTURY = 100
_MONTHS_PER_YEAR = 12
_HOURS_PER_HALF_DAY = 12
_MONTH_ABBREVIATION_LENGTH = 3

_MONTH_ABBREVIATIONS = pa.array(["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"])

_NEEDS_REWRITING_PATTERN = r"[^\d:/. +-]|^\d{8}"
_WEEKDAY_PATTERN = "(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_REWRITE_RULES = {
    # Weekdays and "at".
    rf"^{_WEEKDAY_PATTERN},?\s+|\({_WEEKDAY_PATTERN}\)|\(?(星期|周)[一二三四五六日天]\)?|\s+at\b": "",
    # The year after the time, as C and Java write it.
    r"^([a-z]{3} +\d\d?) (\d\d:\d\d:\d\d.*) (\d{4})$": r"\1 \3 \2",
    r"(\d)(st|nd|rd|th)\b": r"\1",
    # Chinese dates. In 6月4日 the month is unambiguous, which the prefix "m" records.
    r"^(\d{1,2})\s*月": r"m\1-",
    r"^(\d\d)\s*年": r"20\1-",
    r"\s*[年月]\s*": "-",
    r"[日号]": " ",
    # Chinese times of day.
    r"[时点]\s*$": ":00",
    r"[时点分]\s*(\d)": r":\1",
    r"[分秒]": "",
    r"(上午|凌晨|早上)\s*([\d:.]+)": r" \2 am",
    r"(下午|晚上|中午)\s*([\d:.]+)": r" \2 pm",
    # The ISO 8601 basic format.
    r"^(\d{4})(\d\d)(\d\d)[t ]?(\d\d)(\d\d)(\d\d)": r"\1-\2-\3 \4:\5:\6",
    r"^(\d{4})(\d\d)(\d\d)\b": r"\1-\2-\3",
    # A time zone after a date without a time of day, which is a calendar day in every zone.
    r"^([^:(\[]*\d)\s*[(\[][a-z_/ ]+[)\]]$": r"\1",
}
"""Patterns and replacements, applied in order, that convert lowercase text to a form `_DATETIME_PATTERN` matches."""

_DATETIME_PATTERN = (
    r"^(?P<first>\d{1,4}|m\d\d?|[a-z]{3,9})[-/. ]+(?P<middle>\d\d?|[a-z]{3,9})(?:[-/., ]+(?P<last>\d{1,4})\.?)?"
    r"(?:[t ,_]+(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d{1,6})\d*)?)?)?"
    r"\s*(?:(?P<meridiem>[ap])\.?m\b\.?)?"
    r"\s*(?P<zone>z\b|(?:utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?))?"
    r"\s*(?:[(\[](?P<bracketed_label>[^()\[\]]+)[)\]]|(?P<label>[a-z]{2}[a-z_/ ]*))?\s*$"
)


@dataclass(frozen=True)
class DateComponents:
    """The components of dates in their written order, before it is known which is the day. One element per date.

    Attributes:
        first: The first number of the date. A month name is converted to its number.
        second: The second number.
        third: The third number, or -1 if the date has only two.
        order_indices: The index in `DATE_ORDERS` if the text determines it, as in 2024/1/2 and 2 Jan 2024, else -1.
        time_of_day: The time since midnight minus any UTC offset, or NaT if the text is not a date.
        has_offset: Whether the text has a UTC offset.
        timezone_labels: The lowercase time zone name after a time without an offset, such as "pst", or else "".
    """

    first: Int64Array
    second: Int64Array
    third: Int64Array
    order_indices: NDArray[np.int8]
    time_of_day: NDArray[np.timedelta64]
    has_offset: BoolArray
    timezone_labels: pa.Array

    @classmethod
    def from_text(cls, text: pa.Array) -> DateComponents:
        """Split each string into its components."""
        if pc.match_substring_regex(text, _NEEDS_REWRITING_PATTERN).true_count:
            text = fold_case_and_width(text)
            for pattern, replacement in _REWRITE_RULES.items():
                text = pc.replace_substring_regex(text, pattern, replacement)
        matches = pc.extract_regex(text, _DATETIME_PATTERN)
        groups = {
            field.name: values.fill_null("") for field, values in zip(matches.type, matches.flatten(), strict=True)
        }

        first, first_is_month = _parse_number_or_month(groups["first"])
        second, second_is_month = _parse_number_or_month(groups["middle"])
        first_is_year = (np.asarray(pc.binary_length(groups["first"])) == _FULL_YEAR_DIGITS) & ~first_is_month
        order_indices = np.select(
            [first_is_year, first_is_month, second_is_month], [_YEAR_FIRST, _MONTH_FIRST, _DAY_FIRST], _UNKNOWN_ORDER
        )
        has_offset = pc.not_equal(groups["zone"], "")
        labels = pc.binary_join_element_wise(groups["bracketed_label"], groups["label"], "")
        return cls(
            first=first,
            second=second,
            third=_parse_integers(groups["last"], default=_MISSING_COMPONENT),
            order_indices=order_indices.astype(np.int8),
            time_of_day=_compute_time_of_day(groups, is_match=to_bool_array(matches.is_valid())),
            has_offset=to_bool_array(has_offset),
            timezone_labels=pc.if_else(has_offset, "", labels),
        )

    @property
    def is_ambiguous(self) -> BoolArray:
        """Whether each text is a date that does not determine its own order."""
        return np.asarray((self.order_indices == _UNKNOWN_ORDER) & ~np.isnat(self.time_of_day))

    @property
    def lacks_year(self) -> BoolArray:
        """Whether each text is a date with only a day and a month."""
        has_two_components = (self.third == _MISSING_COMPONENT) & ~np.isnat(self.time_of_day)
        return np.asarray(has_two_components & (self.order_indices != _YEAR_FIRST))

    def to_datetimes(self, default_order: DateOrder, default_year: int) -> DatetimeArray:
        """Return the datetimes: in UTC where `has_offset`, and in local time elsewhere. An invalid date is NaT."""
        is_unknown = self.order_indices == _UNKNOWN_ORDER
        order_indices = np.where(is_unknown, DATE_ORDERS.index(default_order), self.order_indices)
        trailing_years = np.where(self.third == _MISSING_COMPONENT, default_year, self.third)
        # The choices are in the order of `DATE_ORDERS`.
        years = np.choose(order_indices, [trailing_years, trailing_years, self.first])
        months = np.choose(order_indices, [self.second, self.first, self.second])
        days = np.choose(order_indices, [self.first, self.second, self.third])
        centuries = np.where(years < _TWO_DIGIT_YEAR_PIVOT, 2000, 1900)
        years = np.where(years < _YEARS_PER_CENTURY, years + centuries, years)
        return build_dates(years, months, days) + self.time_of_day


def build_dates(years: Int64Array, months: Int64Array, days: Int64Array) -> DatetimeArray:
    """Return midnight of each date in microseconds, or NaT if the date does not exist or is before `_MIN_YEAR`."""
    month_starts = ((years - _UNIX_EPOCH_YEAR) * _MONTHS_PER_YEAR + months - 1).astype("M8[M]")
    dates = month_starts.astype("M8[D]") + (days - 1).astype("m8[D]")
    is_day_in_month = dates.astype("M8[M]") == month_starts
    is_valid = (years >= _MIN_YEAR) & (months >= 1) & (months <= _MONTHS_PER_YEAR) & is_day_in_month
    return np.where(is_valid, dates.astype("M8[us]"), NOT_A_TIME)


def _compute_time_of_day(groups: dict[str, pa.Array], is_match: BoolArray) -> NDArray[np.timedelta64]:
    """Compute `DateComponents.time_of_day` from the groups of `_DATETIME_PATTERN`."""
    hours = _parse_integers(groups["hour"])
    minutes = _parse_integers(groups["minute"])
    seconds = _parse_integers(groups["second"])
    is_valid = is_match & (hours < HOURS_PER_DAY) & (minutes < MINUTES_PER_HOUR)
    is_valid &= seconds <= SECONDS_PER_MINUTE  # 60 is a leap second.

    is_am = to_bool_array(pc.equal(groups["meridiem"], "a"))
    is_pm = to_bool_array(pc.equal(groups["meridiem"], "p"))
    half_day_hours = hours % _HOURS_PER_HALF_DAY  # 12 am is midnight, and 12 pm is noon.
    hours = np.select([is_am, is_pm], [half_day_hours, half_day_hours + _HOURS_PER_HALF_DAY], default=hours)
    offset_minutes = _parse_integers(groups["zone_hour"]) * MINUTES_PER_HOUR + _parse_integers(groups["zone_minute"])
    offset_minutes = np.where(to_bool_array(pc.equal(groups["sign"], "-")), -offset_minutes, offset_minutes)

    total_seconds = (hours * MINUTES_PER_HOUR + minutes - offset_minutes) * SECONDS_PER_MINUTE + seconds
    fraction_us = _parse_integers(pc.utf8_rpad(groups["fraction"], _MICROSECOND_DIGITS, "0"))
    total_us = total_seconds * MICROSECONDS_PER_SECOND + fraction_us
    return np.where(is_valid, total_us.view("m8[us]"), np.timedelta64("NaT", "us"))


def _parse_integers(text: pa.Array, default: int = 0) -> Int64Array:
    return np.asarray(pc.if_else(pc.ascii_is_decimal(text), text, str(default)).cast(pa.int64()))


def _parse_number_or_month(text: pa.Array) -> tuple[Int64Array, BoolArray]:
    """Return the value of each date component, and whether it is certainly a month, like "jan" or "m6"."""
    prefixes = pc.utf8_slice_codeunits(text, start=0, stop=_MONTH_ABBREVIATION_LENGTH)
    month_indices = np.asarray(pc.index_in(prefixes, _MONTH_ABBREVIATIONS).fill_null(-1))
    is_month_name = month_indices >= 0
    values = np.where(is_month_name, month_indices + 1, _parse_integers(pc.utf8_ltrim(text, "m")))
    return values, is_month_name | to_bool_array(pc.starts_with(text, "m"))
