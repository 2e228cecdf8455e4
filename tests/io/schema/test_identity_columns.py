"""Tests for choosing the columns that identify the customer, and for rejecting rounded ids."""

import json
import random

import pyarrow as pa
import pytest

from limner import read_events
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import IDENTITY_ROLES
from limner.errors import InvalidInputError
from limner.io.importer import create_parser
from limner.io.sources.factory import open_source

ACCOUNTS = ["c1", "c2", "c1", "c3"]
NAMES = ["Kim Lee", "Kim Lee", "Kim Lee", "Bo Ray"]
EMAILS = ["a@x.com", "b@x.com", "a@x.com", "c@x.com"]
PHONES = ["13912340001", "13912340002", "13912340001", "13912340003"]
MASKED_PHONES = ["1******0001"] * 4
DEVICE_IDS = [f"{index}6d5a1f0-4c1e-4f7b-9a10-0c2b7e51d3aa" for index in (1, 2, 1, 3)]


def build_orders(columns):
    return pa.table({"order_id": ["A", "B", "C", "D"], "sku": ["x"] * 4, "amount": [5] * 4} | columns)


def infer_id_columns(table, kind="events", **columns):
    options = ReadOptions(columns=columns)
    roles = create_parser(open_source(table, options, kind), options, "UTC", kind).roles
    return {role: roles[role][0] for role in IDENTITY_ROLES if role in roles}


@pytest.mark.parametrize(
    ("header", "values", "role"),
    [
        *[
            (name, EMAILS, "email")
            for name in ("billing_email", "buyer-email", "Customer Email (metadata)", "买家邮箱")
        ],
        *[(name, PHONES, "phone") for name in ("买家手机号", "buyer-phone-number", "Phone (Billing)", "收货人手机")],
        *[(name, ACCOUNTS, "user") for name in ("下单帐号", "distinct_id", "customer.id", "CRM Customer UUID")],
    ],
)
@pytest.mark.parametrize("name_header", ["客户姓名", "买家昵称", "Customer"])
def test_account_or_contact_takes_precedence_over_name(name_header, header, values, role):
    assert infer_id_columns(build_orders({name_header: NAMES, header: values})) == {role: header}


@pytest.mark.parametrize(
    ("header", "values"),
    [
        *[(name, EMAILS) for name in ("seller_email", "Email (Cashier)", "storeEmail", "created_by")],
        *[(name, PHONES) for name in ("门店电话", "导购手机号", "Vendor Phone")],
        ("买家手机号", MASKED_PHONES),
        ("买家会员名", ["t***1"] * 4),
    ],
)
def test_masked_ids_and_contacts_of_other_parties_are_not_used(header, values):
    assert infer_id_columns(build_orders({"customer name": NAMES, header: values})) == {"user": "customer name"}


@pytest.mark.parametrize("header", ["Shipping Phone", "收件人电话", "联系电话"])
def test_recipient_phone_is_not_linked_to_account(header):
    orders = build_orders({"customer_id": ACCOUNTS, header: PHONES, "收货地址": ["here"] * 4})
    assert infer_id_columns(orders) == {"user": "customer_id"}


def test_path_of_nested_key_tells_whose_contact_it_is(write_file):
    record = {"order_id": "A", "amount": 5, "customer": {"id": 7, "email": "a@x.com"}, "seller": {"phone": PHONES[0]}}
    log = write_file(json.dumps(record), "orders.jsonl")
    assert infer_id_columns(log) == {"user": "customer.id", "email": "email"}


@pytest.mark.parametrize(
    ("columns", "better_answer"),
    [
        ({"customer_id": ["k1", "k2", "k3", "k4"], "customer_unique_id": ACCOUNTS}, {"user": "customer_unique_id"}),
        ({"customer_id": ["k1", "k2", "k3", "k4"], "loyalty_id": ACCOUNTS}, {"user": "loyalty_id"}),
        ({"user_id": ["s1"] * 4, "customer_id": ACCOUNTS}, {"user": "customer_id"}),
        ({"customer_id": ["k1", "k2", "k3", "k4"], "email": EMAILS[:2] * 2}, {"user": "", "email": "email"}),
        ({"customer_name": NAMES, "Reach me at": EMAILS}, {"email": "Reach me at"}),
    ],
)
def test_import_asks_when_unused_column_may_be_better_user_id(columns, better_answer):
    orders = build_orders(columns)
    with pytest.raises(InvalidInputError, match="identifies the customer") as error:
        infer_id_columns(orders)
    assert error.value.parameter == "columns"
    assert all(column in error.value.hint for column in columns)
    assert infer_id_columns(orders, **better_answer) == {role: name for role, name in better_answer.items() if name}
    inferred_column = next(iter(columns))
    assert infer_id_columns(orders, user=inferred_column)["user"] == inferred_column


@pytest.mark.parametrize(
    ("columns", "expected_user"),
    [
        ({"Device ID": ["T1"] * 4}, None),
        ({"Device ID": DEVICE_IDS, "Cashier": ["Sam"] * 4}, None),
        ({"Device ID": DEVICE_IDS[:1] * 4, "Customer ID": [None, None, "c1", None]}, None),
        ({"Device ID": DEVICE_IDS}, "c1"),
    ],
)
def test_anonymous_sale_goes_to_owner_of_personal_device_but_not_of_till(columns, expected_user):
    orders = build_orders({"Customer ID": [None, "c2", "c1", "c3"]} | columns)
    assert read_events(orders).table["user"][0].as_py() == expected_user


def test_users_file_is_not_keyed_by_repeated_name():
    users = pa.table({"客户姓名": NAMES, "billing_email": EMAILS})
    assert infer_id_columns(users, "users") == {"email": "billing_email"}
    assert infer_id_columns(users[2:], "users") == {"user": "客户姓名", "email": "billing_email"}


@pytest.mark.parametrize("column", ["customer_id", "order_id", "sku"])
@pytest.mark.parametrize(
    "ids",
    [
        ["620044718293104000", "620044718293105000"] * 2,
        ["6.20045E+17"] * 4,
        ["6.200447182931041e+17"] * 4,
        [2.0**53 + 2] * 4,
        pa.array([2**24 + 2] * 4).cast(pa.float32(), safe=False),
    ],
)
def test_rounded_ids_stop_import(column, ids):
    with pytest.raises(InvalidInputError, match=f'column "{column}".*truncated them'):
        read_events(build_orders({"customer_id": ACCOUNTS, column: ids}))


def test_ids_that_end_in_zeros_are_accepted_if_column_is_assigned():
    ids = ["620044718293104000", "620044718293105000"] * 2
    events = read_events(build_orders({"customer_id": ids}), columns={"user": "customer_id"})
    assert events.table["user"].to_pylist() == ids


@pytest.mark.parametrize(("digit_count", "step"), [(16, 1), (18, 1), (19, 1), (19, 4096)])
def test_intact_long_ids_are_accepted(digit_count, step):
    generator = random.Random(digit_count)
    ids = [str(generator.randrange(10 ** (digit_count - 1), 2 * 10 ** (digit_count - 1), step)) for _ in range(50)]
    assert read_events(pa.table({"user": ids, "item": ["x"] * 50})).table["user"].to_pylist() == ids


def test_not_set_is_no_order_or_item_id():
    ids = ["x", "(not set)"]
    events = read_events(pa.table({"user": ["a", "a"], "item": ids, "order_id": ids, "amount": [5, 6]}))
    assert events.table["item"].to_pylist() == ["x", None]
    assert "(not set)" not in events.table["order"].to_pylist()


def test_id_with_single_asterisk_is_not_masked():
    assert infer_id_columns(build_orders({"用户ID": ["a*1", "a*2", "a*1", "a*3"]})) == {"user": "用户ID"}
