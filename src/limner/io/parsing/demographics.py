"""Normalizes self-reported user attributes, such as gender and age. Nothing here is inferred from behavior."""

from collections.abc import Iterable
from datetime import date
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import CONTEXT_PREFIX
from limner.errors import LimnerError
from limner.io.columns import combine_chunks, fold_case_and_width, map_distinct_values, to_bool_array
from limner.io.parsing.dates import DateComponents
from limner.io.parsing.timestamps import TimestampParser
from limner.io.schema.column_names import DEMOGRAPHIC_COLUMN_NAMES, normalize_name

_NAME_PREFIXES = ("", "user", "customer", "member", "buyer", "household", "用户", "客户", "会员", "买家", "顾客")
_UNDISCLOSED_VALUES = (
    "unknown|unk|unspecified|not specified|not stated|not set|(not set)|not available|undisclosed|prefer not to say|"
    "none/unknown|missing|n.a.|n/a|null|?|/|-|--|---|—|未知|保密|不详|未填|未填写|未设置|未提供|暂无"
)
_GENDERS_BY_SPELLING = {
    **dict.fromkeys(("m", "male", "man", "men", "男", "男性", "男士", "男生", "先生"), "male"),
    **dict.fromkeys(("f", "female", "woman", "women", "女", "女性", "女士", "女生"), "female"),
    **dict.fromkeys(("u", "未知性别", "未知的性别", "未说明的性别"), None),
}
_MIN_AGE_BY_BAND = {"under 18": 0, "18-24": 18, "25-34": 25, "35-44": 35, "45-54": 45, "55-64": 55, "65+": 65}
_MAX_AGE = 120
_MIN_DATE = np.datetime64("1900")
_MAX_DATE = np.datetime64("2100")

_AGE_PATTERN = r"^(?P<number>[-+]?\d+(?:\.\d*)?)\s*(?:周?岁|y|yo|yrs?|years?(?: old)?)?$"
_BIRTH_YEAR_PATTERN = r"^(?P<number>(?:19|20)\d\d)(?:\.0+|\s*年|[-/.年]\d\d?月?)?$"
_BIRTH_DECADE_PATTERN = r"^\d\d后$"  # 90后 means born in the 1990s.
_COMPACT_DATE_PATTERN = r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:\.0+)?$"
_UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?)\s*(?:utc|gmt)?[-+]\d\d?(?::?\d\d)?$"


def find_demographic_columns(headers: Iterable[str]) -> dict[str, list[str]]:
    """Return the matching headers, best first, for each key of `DEMOGRAPHIC_COLUMN_NAMES` that has any."""
    normalized_names = {header: normalize_name(header.removeprefix(CONTEXT_PREFIX)) for header in headers}
    headers_by_attribute = {}
    for attribute, ranked_names in DEMOGRAPHIC_COLUMN_NAMES.items():
        matches = []
        for group in ranked_names:
            accepted_names = {prefix + name for prefix, name in product(_NAME_PREFIXES, group.split())}
            matches += [header for header, name in normalized_names.items() if name in accepted_names]
        if matches:
            headers_by_attribute[attribute] = matches
    return headers_by_attribute


def remove_placeholders(raw_values: pa.Array) -> pa.Array:
    """Return the values as text, with placeholders such as "unknown" and "保密" replaced by null."""
    return map_distinct_values(combine_chunks(raw_values), _nullify_undisclosed).values


def parse_genders(raw_values: pa.Array) -> pa.Array:
    """Normalize known spellings to "male" and "female". Codes such as 0, 1 and 2 stay, since systems differ on them."""

    def convert_genders(text: pa.Array) -> pa.Array:
        indices = pc.index_in(fold_case_and_width(text), pa.array(_GENDERS_BY_SPELLING.keys()))
        genders = pa.array(_GENDERS_BY_SPELLING.values()).take(indices)
        return pc.if_else(indices.is_valid(), genders, _nullify_undisclosed(text))

    return map_distinct_values(combine_chunks(raw_values), convert_genders).values


def compute_age_bands(ages: pa.Array | None, births: pa.Array | None, today: date | None) -> pa.Array:
    """Return each user's age band, such as "25-34". A birth date takes precedence over an age, which may be stale.

    Args:
        ages: Ages in years, or bands, which are returned unchanged.
        births: Birth dates, birth years, or decades such as "90后". At least one of `ages` and `births` is required.
        today: The date at which ages are computed. Without it, birth dates and years are ignored.
    """

    def convert_ages(text: pa.Array) -> pa.Array:
        years = _extract_numbers(text, _AGE_PATTERN)
        bands = _assign_age_bands(np.where(years > 0, years, np.nan))
        return pc.if_else(np.isnan(years), _nullify_undisclosed(text), bands)

    def convert_births(text: pa.Array) -> pa.Array:
        decades = pc.if_else(pc.match_substring_regex(text, _BIRTH_DECADE_PATTERN), text, None)
        return pc.coalesce(_assign_age_bands(_compute_ages(text, today)), decades) if today else decades

    candidates = []
    if births is not None:
        candidates.append(map_distinct_values(combine_chunks(births), convert_births).values)
    if ages is not None:
        candidates.append(map_distinct_values(combine_chunks(ages), convert_ages).values)
    return pc.coalesce(*candidates)


def parse_dates(raw_values: pa.Array) -> pa.Array:
    """Parse birth or sign-up dates. An invalid date is null, and all are null if day and month are ambiguous."""
    return map_distinct_values(combine_chunks(raw_values), _convert_dates).values


def _convert_dates(text: pa.Array) -> pa.Array:
    # The event time parser would not read 19850312 as a date, because it is before 1990.
    text = pc.replace_substring_regex(fold_case_and_width(text), _COMPACT_DATE_PATTERN, r"\1-\2-\3")
    text = pc.replace_substring_regex(text, _UTC_OFFSET_PATTERN, r"\1")  # Keeps the date as it is written.
    text = pc.if_else(DateComponents.from_text(text).lacks_year, None, text)

    def parse_timestamps(values: pa.Array) -> pa.Array:
        return TimestampParser(subject="", timezone="UTC", read_chunks=lambda: [values]).parse_column(values).values

    try:
        dates = np.asarray(map_distinct_values(text, parse_timestamps).values).astype("M8[D]")
    except LimnerError:
        return pa.nulls(len(text), pa.date32())

    # These dates are in the past, so 15/03/65 is in 1965 rather than 2065.
    has_two_digit_year = ~to_bool_array(pc.match_substring_regex(text, r"\d{4}"))
    month_starts = dates.astype("M8[M]")
    century_earlier = (month_starts - np.timedelta64(100, "Y")).astype("M8[D]") + (dates - month_starts)
    dates = np.where(has_two_digit_year & (dates > np.datetime64(date.today())), century_earlier, dates)
    return pa.array(dates, pa.date32(), mask=~((dates >= _MIN_DATE) & (dates < _MAX_DATE)))


def _compute_ages(births: pa.Array, today: date) -> np.ndarray:
    """Return ages in completed years. For a birth year alone, it is the age reached in the year of `today`."""
    birth_dates = _convert_dates(births)
    years = np.asarray(pc.year(birth_dates).cast(pa.float64()))
    months = np.asarray(pc.month(birth_dates).cast(pa.float64()))
    days = np.asarray(pc.day(birth_dates).cast(pa.float64()))
    is_before_birthday = (months > today.month) | ((months == today.month) & (days > today.day))
    exact_ages = today.year - np.where(is_before_birthday, years + 1, years)
    approximate_ages = today.year - _extract_numbers(births, _BIRTH_YEAR_PATTERN)
    return np.asarray(np.where(np.isnan(exact_ages), approximate_ages, exact_ages))


def _assign_age_bands(ages: np.ndarray) -> pa.Array:
    band_indices = np.searchsorted(list(_MIN_AGE_BY_BAND.values()), ages, side="right") - 1
    is_plausible = (ages >= 0) & (ages <= _MAX_AGE)
    return pa.array(_MIN_AGE_BY_BAND.keys()).take(pa.array(band_indices, mask=~is_plausible))


def _extract_numbers(text: pa.Array, pattern: str) -> np.ndarray:
    """Return the number that the only group of `pattern` captures, or NaN where the text does not match."""
    (number_text,) = pc.extract_regex(fold_case_and_width(text), pattern).flatten()
    return np.asarray(number_text.cast(pa.float64()))


def _nullify_undisclosed(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(fold_case_and_width(text), pa.array(_UNDISCLOSED_VALUES.split("|"))), None, text)
