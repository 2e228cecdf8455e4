"""Tests for normalizing and masking ids."""

import phonenumbers
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner.data.identity.keys import build_identity_key_list, build_identity_keys
from limner.data.identity.masking import mask_attribute_values, mask_contact_details
from limner.data.identity.phone_numbers import get_calling_code

RAW_ID_STRATEGY = st.one_of(
    st.none(),
    st.uuids().map(str),
    st.from_regex(r"(guest|null|ios|u|_)?[- ]?[01]{0,3}", fullmatch=True).filter(bool),
    st.sampled_from(["00000000-0000-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-ffffffffffff", "a1@b.cn"]),
)


@pytest.mark.parametrize(
    ("role", "raw_ids", "expected_key"),
    [
        (
            "email",
            ["Ann@Example.COM", "mailto:ann@example.com", "Ann <ann@example.com>", "ann＠example.com"],
            "email:ann@example.com",
        ),
        ("user", ["Ann@Example.com"], "email:ann@example.com"),
        ("phone", ["13912345670", "+86 139-1234-5670", "0086 13912345670", "8613912345670"], "phone:+8613912345670"),
        ("phone", ["(415) 555-0132", "+1 415.555.0132"], "phone:+14155550132"),
        ("phone", ["+44 (0)20 7946 0958", "0044 2079460958"], "phone:+442079460958"),
        ("user", ["0"], "user:0"),
        ("user", ["null", "undefined", "0000", "Guest", "-1", "t**1"], None),
        ("device", ["0", "00000000-0000-0000-0000-000000000000", "unknown", "iPhone 12", "(not set)"], None),
        ("email", ["noreply@shop.com", "n/a", "a***@x.com"], None),
        ("phone", ["139****5670", "00000000000", "123", "11111111111", "1234567890"], None),
    ],
)
def test_identity_keys_are_normalized_and_placeholders_are_null(role, raw_ids, expected_key):
    assert build_identity_keys(role, pa.array(raw_ids)).to_pylist() == [expected_key] * len(raw_ids)


def test_calling_code_completes_national_phone_numbers():
    keys = build_identity_keys("phone", pa.array(["020 7946 0958", "+44 20 7946 0958"]), calling_code=44)
    assert keys.to_pylist() == ["phone:+442079460958"] * 2


@given(st.lists(RAW_ID_STRATEGY, min_size=20, max_size=20), st.sampled_from(["user", "device"]))
def test_key_list_fast_path_matches_vectorized_keys(raw_ids, role):
    expected = build_identity_keys(role, pa.array(raw_ids, pa.string())).to_pylist()
    assert [build_identity_key_list(role, [raw_id])[0] for raw_id in raw_ids] == expected


def test_masking_changes_only_email_addresses_and_phone_numbers():
    texts = ["ann@example.com|bo@x.org", "+8613912345670", "13912345670", "phone:02079460958", "48067"]
    expected = ["a***@example.com|b***@x.org", "+86139****5670", "139****5670", "phone:****0958", "48067"]
    assert mask_contact_details(pa.array(texts)).to_pylist() == expected


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Shanghai", "US/Pacific", "Europe/London"])
def test_north_american_and_chinese_numbers_keep_their_country_in_any_time_zone(timezone):
    numbers = pa.array(["1-415-555-0132", "(415) 555-0132", "4155550132", "139 1234 5670"])
    keys = build_identity_keys("phone", numbers, get_calling_code(timezone)).to_pylist()
    assert keys == ["phone:+14155550132"] * 3 + ["phone:+8613912345670"]


@pytest.mark.parametrize(
    ("timezone", "region"),
    [("Europe/London", "GB"), ("Europe/Rome", "IT"), ("Asia/Kolkata", "IN"), ("PRC", "CN"), ("Asia/Hong_Kong", "HK")],
)
def test_phone_keys_match_phonenumbers_in_country_of_time_zone(timezone, region):
    formats = phonenumbers.PhoneNumberFormat
    for number_type in (phonenumbers.PhoneNumberType.MOBILE, phonenumbers.PhoneNumberType.FIXED_LINE):
        number = phonenumbers.example_number_for_type(region, number_type)
        number.national_number += 1010  # Consecutive digits are a placeholder.
        texts = [phonenumbers.format_number(number, style) for style in (formats.NATIONAL, formats.INTERNATIONAL)]
        keys = build_identity_keys("phone", pa.array(texts), get_calling_code(timezone)).to_pylist()
        assert keys == [f"phone:{phonenumbers.format_number(number, formats.E164)}"] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("139-1234-5678", "139-****-5678"),
        ("(415) 555-0132", "(415) ***-0132"),
        ("+44 7911 123456", "+44 7*** **3456"),
        ("after 5, 415.555.0132 or 020 7946 0958.", "after 5, 415.***.0132 or 020 **** 0958."),
        ("请联系139 1234 5678。", "请联系139 **** 5678。"),
        ("Tel: 4155550132", "Tel: 415***0132"),
        ("请联系１３９１２３４５６７８", "请联系１３９****５６７８"),
        ("（415）555－0132", "（415）***－0132"),
        ("+44\u00a07911\u00a0123456", "+44\u00a07***\u00a0**3456"),
        ("415\u2011555\u20110132", "415\u2011***\u20110132"),
    ],
)
def test_formatted_phone_numbers_are_masked(text, expected):
    assert mask_contact_details(pa.array([text])).to_pylist() == [expected]


def test_dates_prices_and_order_ids_are_not_masked():
    texts = ["2024-01-02 10:00:00+08:00", "01-02-2024 10:30", "1 234 567.89", "+1234.50", "ORD-415-555-0132"]
    texts += ["112-1234567-1234567", "2024-0001-2345", "02134-1234", "000123456789", "1700000000", None]
    assert mask_contact_details(pa.array(texts)).to_pylist() == texts


def test_unformatted_number_is_masked_only_in_phone_attribute():
    assert mask_attribute_values("Backup Phone", pa.array(["4155550132"])).to_pylist() == ["****0132"]
    assert mask_attribute_values("hotel", pa.array(["4155550132"])).to_pylist() == ["4155550132"]
