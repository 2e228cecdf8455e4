"""Statuses are known as whole phrases, and those of several columns combine."""

import pytest

from limner import read_events
from limner.io.schema.order_statuses import OrderState, StatusResolver
from tests.support.reader_messages import capture_read_error

PHRASES_BY_STATE = {
    OrderState.PURCHASED: "paid|Completed|wc-processing|Payment successful|Shipped - Delivered to Buyer|unshipped"
    "|partially_fulfilled|TRADE_FINISHED|WAIT_SELLER_SEND_GOODS|交易成功|已完成|支付成功|已发货，待收货|等待出库"
    "|买家已付款，等待卖家发货|卖家已发货，等待买家确认|待评价|已出貨|订单已完成",
    OrderState.UNPAID: "unpaid|not paid|Payment unsuccessful|payment_failed|Pending payment|wc-pending|wc-on-hold"
    "|awaiting payment|not authorized|未付款|待支付|等待买家付款|支付未成功|付款失败",
    OrderState.CANCELED: "cancelled|wc-cancelled|Canceled by customer|voided|TRADE_CLOSED|交易关闭|已取消"
    "|(删除)等待出库|超时取消|Paid (cancelled)",
    OrderState.REFUNDED: "refunded|Fully refunded|wc-refunded|退款成功|已退货|全额退款|已发货，退款成功",
    OrderState.PARTLY_REFUNDED: "partially_refunded|部分退款",
    OrderState.REFUND_NOT_PAID: "refund rejected|退款关闭|退款中",
    OrderState.UNKNOWN: "incomplete|not completed|unconfirmed|undelivered|delivery failed|pending|closed|on hold"
    "|not cancelled|unsettled|未完成|未确认|配送失败|取消失败|3",
}


@pytest.mark.parametrize("expected", PHRASES_BY_STATE)
def test_status_is_matched_as_whole_phrase(expected):
    resolver = StatusResolver({}, {})
    states = {phrase: resolver.resolve_status(phrase, "order") for phrase in PHRASES_BY_STATE[expected].split("|")}
    assert states == dict.fromkeys(states, expected)


def read_lines(write_file, header, *rows, **options):
    """Return the amount of each line that is a purchase, and None for the others."""
    lines = [f"{order},a,x,100,{row}\n" for order, row in enumerate(rows)]
    table = read_events(write_file(f"order,user,item,amount,{header}\n" + "".join(lines)), **options).table
    return [event["amount"] if event["action"] == "purchase" else None for event in table.to_pylist()]


def test_order_payment_and_after_sale_statuses_combine(write_file):
    rows = [
        "completed,paid,",
        "completed,pending,",
        "cancelled,paid,",
        "shipped,paid,completed",
        "shipped,paid,cancelled",
    ]
    assert read_lines(write_file, "order_status,payment_status,refund_status", *rows) == [100, None, None, None, 100]


def test_refund_amount_decides_how_much_of_a_refunded_line_remains(write_file):
    rows = ["没有申请退款,无退款申请", "退款成功,30", "退款成功,", "退款关闭,30", ",全额退款", "退款成功,100"]
    assert read_lines(write_file, "退款状态,退款金额", *rows) == [100, 70, None, 100, None, None]


def test_failed_refund_is_not_deducted(write_file):
    log = "order,user,type,amount,status\n1,a,payment,50,succeeded\n1,a,refund,50,failed\n1,a,refund,20,succeeded\n"
    assert read_events(write_file(log)).audit.used.net_amount == 50 - 20


def test_flags_cancel_lines(write_file):
    assert read_lines(write_file, "is_paid,is_cancelled,refunded", "1,no,0", "0,no,0", "1,yes,0", "1,no,1") == [
        100,
        None,
        None,
        None,
    ]


@pytest.mark.parametrize("action", ["return", "other", "cancelled", "cart"])
def test_status_mapped_to_another_action_is_no_purchase(write_file, action):
    assert read_lines(write_file, "status", "paid", "held", actions={"held": action}) == [100, None]


def test_unknown_status_of_a_canceled_line_needs_no_mapping(write_file):
    assert read_lines(write_file, "order_status,payment_status", "cancelled,mystery", "completed,paid") == [None, 100]


@pytest.mark.parametrize("column", ["status", "type"])
def test_hint_never_maps_an_unknown_status_to_purchase(write_file, column):
    message = capture_read_error(write_file(f"order,user,amount,{column}\n1,a,5,on hold\n2,a,5,pending\n"))
    assert "on hold" in message
    assert "=purchase" not in message


def test_canceled_order_needs_no_time(write_file):
    audit = read_events(write_file("order,user,time,amount,status\n1,a,2024-01-01,5,paid\n2,b,,7,已取消\n")).audit
    assert (audit.excluded.net_amount, audit.rejected.row_count) == (7, 0)


def test_time_of_order_is_preferred_to_time_of_payment(write_file):
    events = read_events(write_file("用户,付款时间,下单时间,金额\na,2024-01-02,2024-01-01,5\n"), timezone="UTC")
    assert events.table["time"][0].as_py().day == 1
