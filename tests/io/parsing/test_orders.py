"""Order-level fields apply to all lines of their order, and order-level amounts count once."""

from collections import Counter
from random import Random

import pandas as pd
import pytest

from limner import read_events
from tests.support.reader_messages import capture_read_error


def read_amounts(log, role="amount", **options):
    return read_events(log, **options).table[role].to_pylist()


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("order,user,item,quantity,price,amount\n1,a,x,1,30,90\n1,a,y,2,35,90\n2,b,x,1,30,30\n", [27, 63, 30]),
        ("order,user,item,price,amount\n1,a,x,30,100\n,b,x,30,30\n,b,x,30,30\n1,a,y,70,100\n", [30, 30, 30, 70]),
        ("order,user,item,price,amount\n1,a,x,5,10\n1,a,y,5,10\n1,a,z,5,10\n", [3.33, 3.34, 3.33]),
        ("order,user,item,price,amount\n1,a,x,5,5\n1,a,y,5,5\n2,a,z,7,7\n", [5, 5, 7]),
        ("订单号,会员号,商品,数量,订单金额\n1,a,x,1,80\n1,a,y,3,80\n", [20, 60]),
        ("order,user,item,order_total\n1,a,x,80\n1,a,y,80\n", [40, 40]),
    ],
)
def test_order_totals_are_allocated_and_line_amounts_are_unchanged(write_file, log, expected):
    assert read_amounts(write_file(log)) == expected


def test_refund_and_discount_are_allocated_only_if_order_level(write_file):
    header = "order,user,item,price,amount,discount_amount,refund_amount\n"
    order_level_log = write_file(header + "1,a,x,30,80,20,10\n1,a,y,70,80,20,10\n")
    assert read_amounts(order_level_log) == [0.3 * 70, 0.7 * 70]
    assert read_amounts(order_level_log, "discount") == [6, 14]

    line_level_log = write_file(header + "1,a,x,30,80,20,10\n1,a,y,70,80,0,\n")
    assert read_amounts(line_level_log) == [24 - 10, 56]
    assert read_amounts(line_level_log, "discount") == [20, 0]


def test_order_spanning_batches_or_exports_sums_to_its_total(write_file, monkeypatch):
    monkeypatch.setattr("limner.io.sources.tables.BATCH_ROWS", 3)
    log = pd.DataFrame({"order": [1, 1, 2, 2, 1], "user": "a", "item": list("vwxyz"), "price": [1, 2, 3, 4, 5]})
    log["amount"] = 2 * log.groupby("order").price.transform("sum")
    for name in ("a", "b"):
        write_file(log.to_csv(index=False), f"exports/{name}.csv")
    assert read_amounts(log) == read_amounts("exports") == (2 * log.price).tolist()


def test_ambiguous_amount_column_requires_explicit_role(write_file):
    amounts = [10, 20, 30, 40, 50]
    orders = [f"{order},a,x,{amount}\n{order},a,y,{amount}\n" for order, amount in enumerate(amounts, start=1)]
    log = write_file("order,user,item,amount\n" + "".join(orders))
    assert "--column order_total=amount" in capture_read_error(log)
    assert sum(read_amounts(log, columns={"order_total": "amount"})) == sum(amounts)
    assert sum(read_amounts(log, columns={"amount": "amount"})) == 2 * sum(amounts)


@pytest.mark.parametrize(
    "log",
    [
        "order,user,item,quantity,amount\n1,a,x,1,80\n1,a,y,3,80\n2,b,x,1,20\n",
        "order,user,item,total\n1,a,x,80\n1,a,y,80\n2,b,x,20\n",
        "order,user,date,amount\n1,a,2024-01-01,80\n1,a,2024-01-01,80\n2,b,2024-01-02,9\n2,b,2024-01-02,9\n",
    ],
)
def test_repeated_amount_in_small_log_is_never_summed_silently(write_file, log):
    assert "--column order_total=" in capture_read_error(write_file(log))


FIRST_LINE_LOG = (
    "order,customer,date,status,total,shipping,refund_amount,sku,qty,price\n"
    "1,a,2024-01-01,paid,95,5,,x,1,30\n"
    "{order},,,,,,,y,2,35\n"
    "2,b,2024-01-02,cancelled,55,5,,x,1,30\n"
    "{next_order},,,,,,,y,1,20\n"
    "3,c,2024-01-03,partially refunded,50,0,10,x,1,30\n"
    "{last_order},,,,,,,y,1,20\n"
)


@pytest.mark.parametrize("order_ids", [("1", "2", "3"), ("", "", "")])
def test_fields_on_first_line_apply_to_whole_order(write_file, order_ids):
    log = FIRST_LINE_LOG.format(order=order_ids[0], next_order=order_ids[1], last_order=order_ids[2])
    events = read_events(write_file(log + ",,,,200,10,10,合计,7,\n"))
    columns = events.table.to_pydict()
    assert columns["user"] == list("aabbcc")
    assert columns["order"] == list("112233")
    assert columns["action"] == ["purchase"] * 2 + ["cancelled"] * 2 + ["purchase"] * 2
    assert columns["amount"] == [27, 63, 30, 20, 24, 16]
    assert (events.audit.used.net_amount, events.audit.excluded.net_amount) == (90 + 40, 50)
    assert events.audit.shipping_and_tax.net_amount == 5


@pytest.mark.parametrize("label", ["", "小计", "Subtotal"])
def test_summary_row_of_an_order_is_its_total(write_file, label):
    log = f"order,user,item,amount\n1,a,x,30\n1,a,y,70\n1,a,{label},90\n2,b,{label},20\n2,b,x,20\n"
    assert read_amounts(write_file(log)) == [27, 63, 0, 0, 20]


def test_fee_row_without_an_item_is_a_line(write_file):
    assert read_amounts(write_file("order,user,item,amount\n1,a,x,30\n1,a,,5\n")) == [30, 5]


def test_order_total_counts_once_without_order_ids(write_file):
    log = "user,time,item,price,grand_total\na,2024-01-01 10:00,x,30,90\na,2024-01-01 10:00,y,70,90\n"
    assert read_amounts(write_file(log + "a,2024-01-02 10:00,x,30,30\n")) == [27, 63, 30]


def test_order_total_counts_once_for_variants_of_one_item(write_file):
    assert read_amounts(write_file("order,user,item,size,order_total\n1,a,x,M,80\n1,a,x,L,80\n")) == [40, 40]


def test_nested_line_amounts_allocate_the_total_of_their_record(write_file):
    record = '{"user_id":5,"amount":27,"lines":[{"sku":"a","amount":10},{"sku":"b","amount":20}]}\n'
    assert read_amounts(write_file(record, "orders.jsonl")) == [9, 18]


def test_daily_receipt_numbers_do_not_give_walk_in_sales_a_buyer(write_file):
    log = "receipt_no,member_id,date,sku,amount\n1,a,2024-01-01,x,5\n2,b,2024-01-01,y,6\n"
    log += "1,,2024-01-02,y,7\n2,,2024-01-02,x,8\n"
    assert read_amounts(write_file(log), "user") == ["a", "b", None, None]


def test_refund_on_one_line_does_not_spread_to_its_order(write_file):
    log = "order,user,item,amount,refund_status\n1,a,x,30,退款成功\n1,a,y,70,\n"
    assert read_amounts(write_file(log), "action") == ["cancelled", "purchase"]


def test_order_refund_beside_line_amounts_counts_once(write_file):
    log = "order,user,item,amount,refund_amount\n1,a,x,30,10\n1,a,y,70,10\n"
    assert read_amounts(write_file(log)) == [27, 63]


def test_paid_total_wins_over_line_amounts(write_file):
    log = "order,user,item,line_total,total_paid\n1,a,x,30,90\n1,a,y,70,90\n2,b,x,30,30\n"
    assert read_amounts(write_file(log)) == [27, 63, 30]


@pytest.mark.parametrize(
    ("header", "row", "expected_amount", "expected_charges"),
    [
        ("total,shipping,tax", "115,10,5", 100, 15),
        ("实付金额,运费", "110,10", 100, 10),
        ("实付金额,运费", "100,包邮", 100, 0),
        ("amount,shipping,tax", "100,10,5", 100, 15),
        ("net_amount,tax", "100,5", 100, 5),
        ("qty,price,amount,tax", "2,50,105,5", 100, 5),
        ("qty,price,total,shipping", "2,50,100,10", 100, 10),
        ("qty,price,discount_amount,total,shipping,tax", "2,60,20,115,10,5", 100, 15),
        ("Amount (incl. tax),tax", "105,5", 100, 5),
        ("total,tax", "100,20%", 100, 0),
        ("total,shipping", "100,Express", 100, 0),
    ],
)
def test_stated_shipping_and_tax_are_not_spend(write_file, header, row, expected_amount, expected_charges):
    audit = read_events(write_file(f"order,user,item,{header}\n1,a,x,{row}\n")).audit
    assert audit.used.net_amount == expected_amount
    assert audit.shipping_and_tax.net_amount == expected_charges


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("qty,list_price,discount_amount", "2,60,20", 100),
        ("qty,list_price,discount_rate", "2,62.5,0.2", 100),
        ("qty,amount,returned_qty", "3,150,1", 100),
        ("amount_cents", "10000", 100),
        ("实付金额(分)", "10000", 100),
        ("销售额(万元)", "0.01", 100),
    ],
)
def test_line_amount_follows_discounts_returns_and_units(write_file, header, row, expected):
    assert read_amounts(write_file(f"user,item,{header}\na,x,{row}\n")) == [expected]


@pytest.mark.parametrize("totals_row", ["合计,,,,30", ",,总计,,30", ",,,,30", ",,,Total,30"])
def test_totals_row_adds_no_money_to_audit(write_file, totals_row):
    log = f"order,user,item,date,amount\n1,a,x,2024-01-01,10\n2,b,y,2024-01-02,20\n{totals_row}\n"
    audit = read_events(write_file(log)).audit
    assert (audit.read.net_amount, audit.used.net_amount, audit.rejected.net_amount) == (30, 30, 0)


def test_retried_event_does_not_halve_its_order_total(write_file):
    row = "m1,1,a,x,80\n"
    log = write_file("messageId,order,user,item,total\n" + row * 2 + "m2,2,a,x,20\nm3,3,a,x,20\n")
    assert read_amounts(log, columns={"order_total": "total"}) == [80, 20, 20]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("states_fields_once", [False, True])
def test_random_orders_keep_their_spend_in_any_line_order(monkeypatch, seed, states_fields_once):
    monkeypatch.setattr("limner.io.sources.tables.BATCH_ROWS", 100)
    random = Random(seed)
    rows = []
    expected_cents = Counter()
    for order in range(60):
        prices = [random.randrange(100, 9000) for _ in range(random.randint(1, 4))]
        goods_cents = sum(prices) - random.randrange(100)
        shipping_cents = random.choice([0, 500])
        refund_cents = random.choice([0, 0, random.randrange(1, goods_cents), goods_cents + shipping_cents])
        status = random.choice(["paid", "paid", "shipped", "unpaid", "cancelled"])
        user = f"u{random.randrange(12)}"
        if status in ("paid", "shipped") and refund_cents < goods_cents:
            expected_cents[user] += goods_cents - refund_cents
        fields = {"user": user, "date": f"2024-01-{order % 28 + 1:02}", "status": status}
        fields |= {"order_total": (goods_cents + shipping_cents) / 100, "shipping": shipping_cents / 100}
        fields |= {"refund_amount": refund_cents / 100}
        for index, price in enumerate(prices):
            line_fields = {} if states_fields_once and index else fields
            rows.append({**line_fields, "order": order, "item": f"i{index}", "price": price / 100})
    random.shuffle(rows)
    table = read_events(pd.DataFrame(rows)).table.to_pandas()
    spend = table[table.action == "purchase"].groupby("user").amount.sum()
    assert (spend * 100).round().to_dict() == expected_cents
