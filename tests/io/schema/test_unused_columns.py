"""An unused column that could change the totals stops the import, and each answer in the hint resolves it."""

import pytest

from limner import read_events
from limner.common.i18n import Option
from limner.errors import InvalidInputError


def find_options(text):
    """Return the options that a hint refers to, in order."""
    if isinstance(text, Option):
        return [text]
    children = text if isinstance(text, list | tuple) else getattr(text, "__dict__", {}).values()
    children = [list(child.values()) if isinstance(child, dict) else child for child in children]
    return [option for child in children for option in find_options(child)]


def write_log(write_file, header, *rows):
    lines = [f"{order},u{order},2024-01-01,x,{row}\n" for order, row in enumerate(rows)]
    return write_file(f"order_id,customer_id,date,sku,{header}\n" + "".join(lines))


@pytest.mark.parametrize(
    ("header", "rows", "spend_if_used", "spend_if_ignored"),
    [
        ("amount,charged", ["100,80", "50,50"], 130, 150),
        ("amount,FinalAmount", ["100,80", "50,50"], 130, 150),
        ("total,Total after discount", ["100,80", "50,50"], 130, 150),
        ("订单金额,应付金额", ["100,80", "50,50"], 130, 150),
        ("订单金额,顾客实际支付", ["100,80", "50,50"], 130, 150),
        ("price,payment_value", ["100,80", "50,50"], 130, 150),
        ("qty,price,sale_price", ["2,50,40", "1,50,50"], 130, 150),
        ("qty,gmv", ["2,80", "1,50"], 130, 0),
        ("amount,amount_returned", ["100,20", "50,0"], 130, 150),
        ("amount,售后退款额", ["100,20", "50,"], 130, 150),
        ("amount,refunded_at", ["100,2024-02-01", "50,"], 50, 150),
        ("amount,Return flag", ["100,Y", "50,N"], 50, 150),
        ("qty,amount,Units returned", ["5,100,1", "1,50,0"], 130, 150),
        ("amount,status,cancelled_at", ["100,paid,2024-02-01", "50,paid,"], 50, 150),
        ("amount,is_test", ["100,true", "50,false"], 50, 150),
        ("amount,payment_date", ["100,", "50,2024-01-02"], 50, 150),
        ("amount,state", ["100,canceled", "50,complete"], 50, 150),
        ("amount,Phase", ["100,Cancelled", "50,Delivered"], 50, 150),
        ("amount,status,Line item status", ["100,paid,returned", "50,paid,shipped"], 50, 150),
        ("amount,Delivery status", ["100,cancelled", "50,delivered"], 50, 150),
        ("net_amount,fee,gross_amount", ["97,3,100", "29,1,30"], 130, 126),
        ("unit_price,No. of items", ["40,2", "50,1"], 130, 90),
        ("total,Handling and delivery charge", ["100,20", "50,0"], 130, 150),
        ("total,Marketplace collected tax", ["100,20", "50,0"], 130, 150),
        ("amount,txn_kind", ["140,sale", "10,refund"], 130, 150),
        ("qty,unit_price,Rabatt", ["2,50,20", "1,50,0"], 130, 150),
        ("subtotal,discount_amount", ["100,20", "50,0"], 130, 150),
        ("qty,price,amount,discount_amount", ["2,50,100,20", "1,50,50,0"], 130, 150),
        ("amount,customer_refund", ["100,20", "50,0"], 130, 150),
        ("amount,返金額", ["100,20", "50,0"], 130, 150),
        ("amount,is_valid", ["100,0", "50,1"], 50, 150),
        ("amount,Storniert", ["100,ja", "50,nein"], 50, 150),
        ("amount,cancel_reason", ["100,out of stock", "50,"], 50, 150),
        ("amount,payment", ["100,unpaid", "50,paid"], 50, 150),
        ("amount,paid_at", ["100,", "50,2024-01-02 10:00"], 50, 150),
        ("amount,is_test,is_deleted", ["60,1,0", "40,0,1", "50,0,0"], 50, 150),
        ("total,tax,city_tax", ["110,10,20", "50,0,0"], 130, 150),
        ("订单金额,优惠金额", ["100,20", "50,0"], 130, 150),
        ("qty,price", ["2,100", "1,50"], 150, 250),
        ("total,CGST,SGST", ["100,10,10", "50,0,0"], 130, 150),
        ("qty,unit_price,discount_amount", ["2,50,20", "1,50,0"], 130, 150),
    ],
)
def test_each_answer_resolves_the_question(write_file, header, rows, spend_if_used, spend_if_ignored):
    log = write_log(write_file, header, *rows)
    with pytest.raises(InvalidInputError, match=header.split(",")[-1]) as error_info:
        read_events(log)
    spends = [
        read_events(log, columns=option.value).audit.used.net_amount for option in find_options(error_info.value.hint)
    ]
    assert spends == [spend_if_used, spend_if_ignored]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("amount,Bestellstatus", ["100,storniert", "50,bezahlt"]),
        ("amount,Situação", ["100,Cancelado", "50,Aprovado"]),
        ("amount,state", ["100,3", "50,4"]),
        ("amount,mode", ["100,test", "50,live"]),
        ("amount,order_state", ["100,3", "50,4"]),
        ("amount,settlement_ccy", ["100,USD", "50,EUR"]),
        ("amount,unit", ["100,USD", "50,JPY"]),
    ],
)
def test_unknown_statuses_and_currencies_raise_a_question(write_file, header, rows):
    with pytest.raises(InvalidInputError, match=header.split(",")[-1]):
        read_events(write_log(write_file, header, *rows))


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("amount,tax,total", ["100,10,110", "50,5,55"]),
        ("amount,discount_amount,gross_total", ["100,20,120", "50,0,50"]),
        ("amount,total_cost,total_orders,customer_total_spent", ["100,60,3,900", "50,20,1,50"]),
        ("实付金额,订单金额,结算金额", ["100,120,95", "50,50,47"]),
        ("amount,marital_status,state,会员状态", ["100,married,CA,正常", "50,single,NY,已失效"]),
        ("amount,return_reason,returning_customer,amount_returned", ["100,,yes,0.00", "50,,no,0.00"]),
        ("amount,Shipping status,payment_id,payment_type", ["100,label printed,7,1", "50,delivered,8,2"]),
        ("amount,status,cancelled_at", ["100,paid,", "50,paid,", "70,cancelled,2024-02-01"]),
        ("amount,txn_kind", ["160,sale", "-10,refund"]),
        ("gross_sales,refund_amount,net_sales", ["120,20,100", "50,0,50"]),
        ("gross_sales,returns,net_sales", ["120,-20,100", "50,0,50"]),
        ("amount,Order #,coupon_value", ["100,7,5", "50,8,0"]),
        ("訂單金額,退款金額,訂單狀態", ["120,20,已完成", "50,0,已完成", "9,0,交易關閉"]),
        ("qty,price,line_value", ["2,50,100", "1,50,50"]),
    ],
)
def test_harmless_columns_raise_no_question(write_file, header, rows):
    assert read_events(write_log(write_file, header, *rows)).audit.used.net_amount == 150


@pytest.mark.parametrize(
    ("content", "expected_spend"),
    [
        ("customer_id,date,Betrag\na,2024-01-01,30\nb,2024-01-02,20\n", 50),
        ("id,customer_id,created,amount\nch_1,a,1704100000,3000\nch_2,b,1704200000,2000\n", 50),
        ("user,date,event,price,value\na,2024-01-01,view,9,\na,2024-01-02,purchase,,50\n", 50),
        ("order_id,sku,amount,Kundennummer\n1,x,30,a\n2,y,20,b\n", 50),
    ],
)
def test_first_answer_gives_the_spend_of_users(write_file, content, expected_spend):
    log = write_file(content)
    with pytest.raises(InvalidInputError) as error_info:
        read_events(log)
    option = find_options(error_info.value.hint)[0]
    assert read_events(log, **{option.keyword: option.value}).audit.used.net_amount == expected_spend


def test_amount_that_repeats_the_order_total_counts_once(write_file):
    log = write_file("order_id,user,sku,price,Order Total\n1,a,x,30,45\n1,a,y,20,45\n2,b,x,30,30\n")
    assert read_events(log, columns={"amount": "Order Total"}).audit.used.net_amount == 75


def test_guests_with_different_emails_and_one_phone_stay_apart(write_file):
    log = write_file("email,phone,sku\nann@a.net,13912345670,x\nbo@b.net,13912345670,y\n")
    assert len(set(read_events(log).table["user"].to_pylist())) == 2


def test_repeated_order_total_that_may_precede_the_discount_raises_a_question(write_file):
    log = write_file("订单号,用户,商品,订单金额,优惠金额\n1,a,x,100,20\n1,a,y,100,20\n2,b,x,50,0\n")
    with pytest.raises(InvalidInputError, match="优惠金额"):
        read_events(log)
    assert read_events(log, columns={"order_total": "订单金额"}).audit.used.net_amount == 100 + 50


def test_column_that_states_cents_raises_a_question_until_the_header_does(write_file):
    rows = ["10000,cents", "5000,cents"]
    with pytest.raises(InvalidInputError, match=r"amount \(cents\)"):
        read_events(write_log(write_file, "amount,unit", *rows))
    assert read_events(write_log(write_file, "amount (cents),unit", *rows)).audit.used.net_amount == 150
