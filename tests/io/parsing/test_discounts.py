"""Discounts and subsidies are converted to amounts, in every notation."""

import pyarrow as pa
import pytest

from limner import read_events
from tests.support.reader_messages import render_for_cli

LIST_PRICES = [100, 50, 200]
RATES = [0.2, 0, 0.15]
PAID_AMOUNTS = [price * (1 - rate) for price, rate in zip(LIST_PRICES, RATES, strict=True)]
DISCOUNT_AMOUNTS = [price * rate for price, rate in zip(LIST_PRICES, RATES, strict=True)]


def read_order_lines(columns, **roles):
    """Read `columns` as the order lines of one user and item."""
    row_count = len(next(iter(columns.values())))
    return read_events(pa.table({"user": ["a"] * row_count, "item": ["x"] * row_count, **columns}), columns=roles)


def get_values(events, role="discount"):
    return events.table[role].to_pylist()


@pytest.mark.parametrize(
    ("header", "raw_values", "is_rate"),
    [
        ("discount", [20, 0, 30], False),
        ("discount", ["-20.00", "0", "(30)"], False),
        ("折扣", ["¥20", "0", "30元"], False),
        ("优惠金额", [-20.0, 0.0, -30.0], False),
        ("coupon_disc", [20, 0, 30], False),
        ("Discount", [0.2, 0, 0.15], True),
        ("Discount", [-0.2, 0, -0.15], True),
        ("Discount", ["20%", "0", "15% off"], True),
        ("Discount", ["20%", "0", "$30"], True),
        ("Discount %", [20, 0, 15], True),
        ("Discount (%)", [0.2, 0, 0.15], True),
        ("discount_rate", ["0,2", "0", "0,15"], True),
        ("discount_rate", [0.8, 1, 0.85], True),
        ("折扣", [0.8, 1, 0.85], True),
        ("折扣", [0.8, 0, 0.85], True),
        ("折扣", [8, 10, 8.5], True),
        ("折扣", [80, 100, 85], True),
        ("折扣", ["8折", "10", "8.5折"], True),
        ("折扣", ["0.8", "1", "85折"], True),
        ("折扣", ["八折", "原价", "八五折"], True),
        ("折扣", [0.2, 0, 0.15], True),
        ("折扣率", ["80%", "100%", "85％"], True),
        ("折扣率", [0.2, 0, 0.15], True),
        ("折扣率", [8, 10, 8.5], True),
    ],
)
def test_each_discount_notation_gives_same_amounts(header, raw_values, is_rate):
    events = read_order_lines({"amount": PAID_AMOUNTS, header: raw_values})
    assert get_values(events) == pytest.approx(DISCOUNT_AMOUNTS)
    assert get_values(events, "amount") == PAID_AMOUNTS
    assert events.audit.columns[-1].description.startswith("a rate") == is_rate


@pytest.mark.parametrize(
    ("raw_values", "expected"), [([20, 10], [10, 3]), ([0.2, 0.1], [0.2, 0.1]), ([0.4, 0.3], [30, 21])]
)
def test_list_price_determines_discount_unit(raw_values, expected):
    amounts = [50 - expected[0], 30 - expected[1]]
    assert get_values(read_order_lines({"price": [50, 30], "amount": amounts, "discount": raw_values})) == expected


def test_rate_among_amounts_is_converted_and_reported():
    events = read_order_lines({"amount": [80, 45], "优惠": ["8折", "5"]})
    assert get_values(events) == [100 - 80, 5]
    assert "converted to amounts" in events.audit.columns[-1].description


def test_return_has_positive_discount():
    assert get_values(read_order_lines({"amount": [-80, 80], "discount": [0.2, 0.2]})) == [20, 20]


@pytest.mark.parametrize(
    "columns",
    [
        {"amount": [80, 50], "discount": [1, 0]},
        {"amount": [2, 3], "discount": [0.2, 0.5]},
        {"amount": [80, 50, 20], "折扣": [5, 0, 10]},
        {"amount": [80] * 30, "discount": [5, 10, 20] * 10},
    ],
)
def test_ambiguous_discount_column_is_context_with_hint(columns):
    events = read_order_lines(columns)
    header = list(columns)[-1]
    assert not events.has_role("discount")
    assert get_values(events, f"context.{header}") == columns[header]
    assert any(f"--column discount_amount={header}" in render_for_cli(note) for note in events.audit.notes)


@pytest.mark.parametrize(("role", "expected"), [("discount_amount", 0.2), ("discount_rate", 0.5), ("paid_rate", 8)])
def test_explicit_role_determines_discount_unit(role, expected):
    assert get_values(read_order_lines({"amount": [2], "discount": [0.2]}, **{role: "discount"})) == [expected]


def test_role_set_to_empty_is_not_inferred():
    events = read_order_lines({"amount": [80], "优惠金额": [20], "平台补贴": [5]}, discount="", subsidy="")
    assert not events.has_role("discount")
    assert not events.has_role("subsidy")


def test_rate_without_amount_column_is_context():
    events = read_order_lines({"discount": ["20%"]})
    assert not events.has_role("discount")
    assert any("--column amount=" in render_for_cli(note) for note in events.audit.notes)


def test_invalid_discount_is_null_and_keeps_its_row():
    events = read_order_lines({"amount": [80, 50, 30, 0], "discount": ["20%", "ask", None, "100%"]})
    assert get_values(events) == [20, None, None, None]
    assert get_values(events, "amount") == [80, 50, 30, 0]
    assert any(note.startswith('Column "discount" has 2 ignored values') for note in events.audit.notes)


@pytest.mark.parametrize(
    "extra_columns",
    [
        {},
        {"优惠金额": [5 + 3, 2]},
        {"优惠合计": [5 + 3 + 4, 2]},
        {"商家优惠": [5, 0]},
        {"折扣率": [0.9, 0.96]},
    ],
)
def test_discount_components_are_summed_without_double_counting(extra_columns):
    columns = {"amount": [72, 48], "店铺优惠": [5, 0], "优惠券金额": [-3, 2], "平台补贴": [-4, 0]}
    events = read_order_lines(columns | extra_columns)
    assert get_values(events) == [5 + 3, 2]
    assert get_values(events, "subsidy") == [4, 0]


def test_discount_smaller_than_component_is_not_its_total():
    assert get_values(read_order_lines({"amount": [72, 48], "折扣金额": [5, 0], "优惠券金额": [3, 2]})) == [5 + 3, 2]


@pytest.mark.parametrize("rate_header", ["Discount %", "折扣"])
def test_amount_column_is_preferred_to_rate_column(rate_header):
    assert get_values(read_order_lines({"amount": [80], rate_header: [0.5], "Discount": [20]})) == [20]


def test_discount_unit_is_inferred_from_first_file_with_discounts(write_file):
    write_file("user,item,amount,discount\na,x,50,0\n", "logs/1.csv")
    write_file("user,item,amount,discount\nb,x,80,0.2\n", "logs/2.csv")
    assert get_values(read_events("logs")) == [0, 20]


def test_complete_journey_matches_reference_discount_depth(data_directory):
    lines = read_events(data_directory / "complete-journey/transactions.parquet").table.to_pandas()
    purchases = lines[(lines.user == "1") & (lines.action == "purchase")]
    assert purchases.amount.sum() == pytest.approx(2415.56)
    discount_depth = (purchases.discount + purchases.subsidy).sum() / (purchases.amount + purchases.discount).sum()
    assert round(discount_depth, 4) == 0.1549
