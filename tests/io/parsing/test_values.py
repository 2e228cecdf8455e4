"""Times, numbers and actions are parsed in every common notation."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner import LimnerError, read_events
from tests.support.reader_messages import capture_read_error

SHANGHAI = ZoneInfo("Asia/Shanghai")


def build_log(**columns):
    """Return `columns` as a log of one user and item."""
    row_count = len(next(iter(columns.values())))
    return pa.table({"user": ["a"] * row_count, "item": ["x"] * row_count, **columns})


def read_role(role, options=None, **columns):
    """Read `columns` as a log in the Shanghai time zone, and return the values of `role`."""
    return read_events(build_log(**columns), timezone="Asia/Shanghai", **options or {}).table[role].to_pylist()


@pytest.mark.parametrize(
    "raw_value",
    [
        "2024-01-31 20:05:00",
        "2024-01-31T20:05",
        "2024-01-31T12:05:00Z",
        "2024-01-31 07:05:00.000 -0500",
        "2024-01-31 17:35:00+05:30",
        "2024-01-31 12:05:00 UTC",
        "2024/1/31 20:05",
        "2024.1.31 20:05",
        "2024年1月31日 20时05分",
        "2024年01月31日 下午8:05",
        "２０２４－０１－３１ ２０：０５",
        "31/01/2024 20:05",
        "1/31/2024 8:05 PM",
        "31 Jan 2024 20:05",
        "31-Jan-24 20:05",
        "Wed, January 31st, 2024 at 8:05 pm",
        "20240131200500",
        "202401312005",
        "20240131 200500",
        "1706702700",
        "1706702700.0",
        "1706702700000",
        "1706702700000000",
        "45322.8368055556",
        1706702700000,
        1706702700.0,
        datetime(2024, 1, 31, 20, 5),
        datetime(2024, 1, 31, 7, 5, tzinfo=ZoneInfo("America/New_York")),
    ],
)
def test_each_time_notation_is_parsed(raw_value):
    assert read_role("time", time=[raw_value]) == [datetime(2024, 1, 31, 20, 5, tzinfo=SHANGHAI)]


@pytest.mark.parametrize(
    "columns",
    [
        {"date": ["20240131"]},
        {"date": [20240131]},
        {"date": [date(2024, 1, 31)]},
        {"date": ["45322"]},
        {"day": [31], "month": [1], "year": [2024]},
        {"date_day": ["31"], "date_month": ["Jan"], "date_year": ["2024"]},
    ],
)
def test_each_date_notation_is_parsed(columns):
    assert read_role("time", **columns) == [datetime(2024, 1, 31, tzinfo=SHANGHAI)]


@pytest.mark.parametrize(
    "columns",
    [
        {"date": ["2024-01-31"], "time": ["20:05:09"]},
        {"day": [31], "month": [1], "year": [2024], "hour": [20], "minute": [5], "second": [9]},
        {"timestamp": ["2024-01-31 20:05:09"], "day": [3], "month": [1], "year": [2024], "hour": [20]},
    ],
)
def test_time_is_combined_from_several_columns(columns):
    assert read_role("time", **columns) == [datetime(2024, 1, 31, 20, 5, 9, tzinfo=SHANGHAI)]


@given(
    st.lists(st.datetimes(datetime(1992, 1, 1), datetime(2024, 12, 31)), max_size=9),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%b %d %Y %H:%M:%S"]),
)
def test_one_unambiguous_date_determines_order_of_column(times, pattern):
    times = [time.replace(microsecond=0, tzinfo=SHANGHAI, fold=0) for time in [*times, datetime(2024, 1, 31)]]
    assert read_role("time", time=[time.strftime(pattern) for time in times]) == times


def test_date_order_is_inferred_from_later_batch(monkeypatch):
    monkeypatch.setattr("limner.io.sources.tables.BATCH_ROWS", 2)
    assert read_role("time", time=["01/02/2024"] * 5 + ["13/02/2024"])[0] == datetime(2024, 2, 1, tzinfo=SHANGHAI)


@pytest.mark.parametrize(
    ("times", "expected_message", "options", "month_and_day"),
    [
        (["01/02/2024"], "--time-format day-first or --time-format month-first", {"time_format": "day-first"}, (2, 1)),
        (["01/02/2024"], "is ambiguous", {"time_format": "%m/%d/%Y"}, (1, 2)),
        (["24/01/05"], "year-first", {"time_format": "year-first"}, (1, 5)),
        (["2-29", "6-4"], "--year", {"year": 2024}, (2, 29)),
        (["6月4日"], "--year", {"year": 2024}, (6, 4)),
    ],
)
def test_ambiguous_date_requires_option(times, expected_message, options, month_and_day):
    assert expected_message in capture_read_error(build_log(time=times))
    assert read_role("time", options, time=times)[0] == datetime(2024, *month_and_day, tzinfo=SHANGHAI)


@pytest.mark.parametrize(
    "times", [["13/01/2024", "01/13/2024"], ["2024-02-30"], ["2024-01-31 25:00"], ["12"], ["0"], ["0001-01-01"]]
)
def test_invalid_times_fail_import(times):
    with pytest.raises(LimnerError):
        read_role("time", time=times)


@pytest.mark.parametrize(
    ("raw_values", "expected"),
    [
        (["¥1,234.50", "￥ 2", "3元", "1,23,456.5"], [1234.5, 2, 3, 123456.5]),
        (["1.234,50 €", "1 234,5", "1.234"], [1234.5, 1234.5, 1234]),
        (["(12.00)", "12-", "−12", "-$12", "+1.2e1"], [-12, -12, -12, -12, 12]),
        (["0.001", "1.234"], [0.001, 1.234]),
        (["0,001", "1,234"], [0.001, 1.234]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1"] * 5000 + ["9.6"], [1] * 5000 + [9.6]),
    ],
)
def test_each_money_notation_is_parsed(raw_values, expected):
    assert read_role("amount", amount=raw_values) == expected


def test_ambiguous_decimal_mark_is_resolved_by_other_column_or_option():
    assert "--decimal" in capture_read_error(build_log(amount=["1.234"]))
    assert read_role("amount", amount=["1.234"], price=["2,5"]) == [1234]
    assert read_role("amount", {"decimal": ","}, amount=["1.234"]) == [1234]


def test_several_columns_of_one_role_are_summed():
    options = {"columns": {"discount": "shop + coupon"}}
    assert read_role("discount", options, shop=["0.1", "", ""], coupon=["0.2", "3", ""]) == [0.3, 3, None]


def test_english_and_chinese_action_names_are_mapped():
    raw_actions = ["PV", "buy", "fav", "Add to cart", "点击", "购买", "收藏", "加购", "-1"]
    expected = ["view", "purchase", "favorite", "cart", "click", "purchase", "favorite", "cart", "dislike"]
    assert read_role("action", {"actions": {-1: "dislike"}}, 行为类型=raw_actions) == expected


def test_signs_classify_line_as_purchase_return_or_adjustment():
    lines = {"quantity": [2, -2, -2, 2, 0, 2], "price": [3, 3, -3, -3, 3, 0]}
    assert read_role("action", **lines) == ["purchase", "return", "return", "return", "adjustment", "adjustment"]
    assert read_role("amount", **lines) == [6, -6, -6, -6, 0, 0]
    assert read_role("amount", action=["refund", "view"], price=[5, 5]) == [-5, None]


def test_canceled_or_unpaid_order_is_not_purchase():
    statuses = ["交易成功", "交易关闭", "Cancelled", "shipped", "等待买家付款"]
    expected = ["purchase", "cancelled", "cancelled", "purchase", "cancelled"]
    assert read_role("action", 订单状态=statuses, amount=[1] * 5) == expected


def test_unknown_order_status_requires_mapping():
    statuses = ["WAIT_BUYER_PAY", "已退货", "未发货，退款成功", "退款关闭", "partially refunded", "4"]
    columns = {"status": statuses, "amount": [1] * 6}
    assert "--action 4=cancelled" in capture_read_error(build_log(**columns))
    assert read_role("action", {"actions": {4: "purchase"}}, **columns) == ["cancelled"] * 3 + ["purchase"] * 3


def test_refund_reduces_or_cancels_its_line():
    lines = {"实付金额": ["100", "100", "100"], "退款金额": ["", "30", "100"]}
    assert read_role("amount", **lines) == [100, 70, 100]
    assert read_role("action", **lines) == ["purchase", "purchase", "cancelled"]


def test_order_placement_is_cart_if_payment_is_logged():
    assert read_role("action", action=["下单", "支付"]) == ["cart", "purchase"]
    assert read_role("action", action=["下单", "浏览"]) == ["purchase", "view"]


def test_known_header_with_implausible_values_is_context():
    audit = read_events(build_log(rating=["PG-13"], device=["mobile"], email=["yes"])).audit
    assert [column.role for column in audit.columns] == ["user", "item", None, None, None]


@pytest.mark.parametrize("separator", [",", " ", "."])
def test_thousands_separators_in_numeric_ids_are_removed(separator):
    order_ids = ["290,000,101".replace(",", separator), "7"]
    assert read_role("order", order=order_ids) == ["290000101", "7"]
