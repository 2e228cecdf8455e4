"""Normalization of self-reported user attributes."""

from datetime import date, timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner.io.parsing.demographics import (
    compute_age_bands,
    find_demographic_columns,
    parse_dates,
    parse_genders,
    remove_placeholders,
)

TODAY = date(2024, 6, 15)


def build_column(*values):
    return pa.array(values, pa.string())


def test_demographic_columns_are_ordered_best_first():
    headers = ["Country", "城市", "State", "Region", "用户性别", "Year_Birth", "DOB", "注册时间", "Annual Income (k$)"]
    assert find_demographic_columns(headers) == {
        "gender": ["用户性别"],
        "birth": ["DOB", "Year_Birth"],
        "region": ["Region", "State", "城市", "Country"],
        "income": ["Annual Income (k$)"],
        "joined": ["注册时间"],
    }


def test_columns_of_other_entities_are_not_demographic():
    headers = ["store_city", "order_state", "product_gender", "created_at", "location", "page"]
    assert find_demographic_columns(headers) == {}


def test_gender_spellings_are_normalized_and_codes_are_unchanged():
    column = build_column("M", " male", "男性", "Ｆ", "女", "unknown", "保密", "U", "N/A", None, "0", "2", "Non-binary")
    assert parse_genders(column).to_pylist() == ["male"] * 3 + ["female"] * 2 + [None] * 5 + ["0", "2", "Non-binary"]


def test_placeholders_become_null():
    column = build_column("Unknown", "未知", "N/A", "-", "NULL", "", " 上海 ", "0")
    assert remove_placeholders(column).to_pylist() == [None] * 6 + ["上海", "0"]


@pytest.mark.parametrize("age_format", ["{}", "{}.0", "{}岁"])
def test_each_age_maps_to_its_band(age_format):
    ages = build_column(*map(age_format.format, range(1, 67)))
    expected = ["under 18"] * 17 + ["18-24"] * 7
    for band in ("25-34", "35-44", "45-54", "55-64"):
        expected += [band] * 10
    assert compute_age_bands(ages, births=None, today=None).to_pylist() == [*expected, "65+", "65+"]


def test_age_bands_are_unchanged_and_impossible_ages_become_null():
    ages = build_column("45-54", "65+", "90后", "0", "-1", "999", "未知", None)
    assert compute_age_bands(ages, births=None, today=TODAY).to_pylist() == ["45-54", "65+", "90后"] + [None] * 5


def test_age_band_changes_on_birthday():
    births = build_column("2006-06-15", "2006-06-16", "1990", "1990.0", "1980年3月", "2030-01-01", "1900-01-01", "90后")
    expected = ["18-24", "under 18", "25-34", "25-34", "35-44", None, None, "90后"]
    assert compute_age_bands(ages=None, births=births, today=TODAY).to_pylist() == expected


def test_birth_date_overrides_age_if_today_is_known():
    ages = build_column("20", "20")
    births = build_column("1980-01-01", "?")
    assert compute_age_bands(ages, births, TODAY).to_pylist() == ["35-44", "18-24"]
    assert compute_age_bands(ages, births, today=None).to_pylist() == ["18-24", "18-24"]
    assert compute_age_bands(ages=None, births=births, today=None).to_pylist() == [None, None]


@pytest.mark.parametrize(
    "raw_value",
    [
        "1965-03-21",
        "19650321",
        "1965年3月21日",
        "21/03/1965",
        "3/21/65",
        "21 Mar 1965",
        "1965-03-21T00:00:00+08:00",
        str((date(1965, 3, 21) - date(1899, 12, 30)).days),
        str((date(1965, 3, 21) - date(1970, 1, 1)) // timedelta(milliseconds=1)),
    ],
)
def test_each_date_notation_is_parsed(raw_value):
    expected = date(1965, 3, 21)
    assert parse_dates(build_column(raw_value)).to_pylist() == [expected]
    invalid_values = ["soon", "6-4", "0000-00-00", None]
    dates = parse_dates(build_column(raw_value, *invalid_values))
    assert dates.to_pylist() == [expected] + [None] * len(invalid_values)


def test_ambiguous_date_order_makes_all_dates_null():
    assert parse_dates(build_column("01/02/1990", "13/02/1990")).to_pylist() == [date(1990, 2, 1), date(1990, 2, 13)]
    assert parse_dates(build_column("01/02/1990", "1990-02-13")).to_pylist() == [None, None]


@given(st.lists(st.none() | st.text("0123456789-/.: +年月岁mT", max_size=22) | st.integers().map(str), max_size=5))
def test_parsers_accept_arbitrary_text(raw_values):
    column = build_column(*raw_values)
    dates = parse_dates(column)
    assert dates.type == pa.date32()
    assert len(dates.to_pylist()) == len(raw_values)
    for result in (parse_genders(column), remove_placeholders(column), compute_age_bands(column, column, TODAY)):
        assert result.type == pa.string()
        assert len(result) == len(raw_values)
