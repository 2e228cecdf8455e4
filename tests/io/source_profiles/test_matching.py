"""Detection, overrides and value rules of source profiles, and profiles that users declare."""

import json
import re
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from limner import Workspace, read_events
from limner.data.events.read_options import ReadOptions
from limner.data.events.source_profile import SourceProfile
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.source_profiles.matching import match_source_profile
from limner.io.source_profiles.registry import load_builtin_profiles
from limner.io.sources.factory import open_source

MANUAL = (Path(__file__).parents[3] / "docs" / "platforms.md").read_text("utf-8")
TILL_DECLARATION = re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1]
TILL_LOG = """Bon;Kundenkarte;Datum;Artikel;Bezeichnung;Betrag;Zahlbetrag;Stand
1;k1;2024-01-31 10:00;A1;Tee;12,00;10,00;gebucht
2;k2;2024-01-31 11:00;;Tasse;7,00;5,00;gebucht
3;k2;2024-01-31 12:00;A1;Tee;12,00;12,00;storniert
"""
JD_LOG = """订单号,商品ID,订购数量,下单时间,京东价,订单金额,应付金额,下单帐号,客户姓名
1,p1,1,2024-06-01 10:00:00,100,100,80,a,x
2,p2,1,2024-06-02 10:00:00,60,60,50,b,x
"""


def compute_spend(events):
    return round(pc.sum(events.table.filter(pc.field("action") == "purchase")["amount"]).as_py(), 2)


def create_track_call(event, message_id, **properties):
    ids = {"userId": "u1", "anonymousId": "a1", "messageId": message_id}
    return json.dumps(ids | {"event": event, "timestamp": "2024-01-31T10:00:00Z", "properties": properties})


@pytest.mark.parametrize(
    "header",
    [
        "order_id,customer_id,order_date,sku,quantity,amount,order_status",
        "id,created,amount,currency,customer,status,amount_refunded",
        "name,email,total,billing_name,created_at",
        "订单号,用户ID,下单时间,商品名称,应付金额,订购数量,订单状态",
        "订单编号,买家会员名,商品标题,购买数量,实付金额,订单创建时间",
        "date,transaction_id,gross_sales,net_sales,customer_id",
        "user_id,anonymous_id,event,timestamp",
        "distinct_id,event,timestamp",
    ],
)
def test_generic_header_matches_no_profile(header):
    source = open_source(pa.table({name: ["1"] for name in header.split(",")}), ReadOptions())
    assert match_source_profile(source, ReadOptions()) is None


def test_manual_lists_every_profile_and_key():
    terms = set(re.findall(r"`(\w+)`", MANUAL))
    assert {*load_builtin_profiles(), *SourceProfile.__struct_fields__} - terms == set()


def test_options_override_the_profile(write_file):
    log = write_file(JD_LOG)
    assert compute_spend(read_events(log)) == 80 + 50
    assert compute_spend(read_events(log, columns={"amount": "订单金额"})) == 100 + 60
    assert read_events(log, columns={"user": "客户姓名"}).table["user"].to_pylist() == ["x", "x"]
    assert match_source_profile(open_source(log, ReadOptions()), ReadOptions(source_profile="none")) is None
    with pytest.raises(InvalidParameterError, match='no source profile "jdd"'):
        read_events(log, source_profile="jdd")


def test_unknown_money_column_is_questioned_under_a_profile(write_file):
    log = write_file(JD_LOG.replace("客户姓名", "实退金额").replace(",x", ",5"))
    with pytest.raises(InvalidInputError, match="实退金额"):
        read_events(log)


def test_order_that_is_tracked_under_two_names_counts_once(write_file):
    products = [{"product_id": "p1", "price": 10, "quantity": 1}, {"product_id": "p2", "price": 20, "quantity": 1}]
    calls = [
        create_track_call("purchase", "m1", order_id="1", revenue=30),
        create_track_call("Order Completed", "m2", order_id="1", revenue=30, shipping=5, products=products),
        create_track_call("purchase", "m3", order_id="2", revenue=7),
    ]
    events = read_events(write_file("\n".join(calls), "log.jsonl"))
    purchases = events.table.filter(pc.field("action") == "purchase")
    assert list(zip(*purchases.select(["item", "amount"]).to_pydict().values(), strict=True)) == [
        ("p1", 10),
        ("p2", 20),
        (None, 7),
    ]


def test_unknown_event_with_an_amount_is_questioned(write_file):
    calls = [create_track_call("Video Paused", "m1"), create_track_call("Plan Bought", "m2", revenue=30)]
    log = write_file("\n".join(calls), "log.jsonl")
    with pytest.raises(InvalidInputError, match="no action: Plan Bought"):
        read_events(log)
    assert compute_spend(read_events(log, actions={"Plan Bought": "purchase"})) == 30


@pytest.mark.parametrize(("buyer_currency", "expected_refund"), [("USD", 15), ("JPY", 20)])
def test_shopify_refund_is_in_the_currency_of_the_shop(buyer_currency, expected_refund, write_file):
    order = {
        "id": 1,
        "customer": {"id": 7},
        "created_at": "2024-01-31T10:00:00Z",
        "financial_status": "partially_refunded",
        "currency": "USD",
        "presentment_currency": buyer_currency,
        "total_price": "100.00",
        "line_items": [{"sku": "A", "quantity": 5, "price": "20.00"}],
        "refunds": [{"transactions": [{"amount": "15"}], "refund_line_items": [{"subtotal": 20}]}],
    }
    assert compute_spend(read_events(write_file(json.dumps({"orders": [order]}), "log.json"))) == 100 - expected_refund


def test_shopify_graphql_response_is_read(write_file):
    def create_money(amount):
        return {"shopMoney": {"amount": amount, "currencyCode": "USD"}}

    lines = [{"node": {"sku": sku, "quantity": 1, "originalUnitPriceSet": create_money("20.0")}} for sku in "AB"]
    order = {
        "name": "#1",
        "createdAt": "2024-01-31T10:00:00Z",
        "displayFinancialStatus": "PAID",
        "customer": {"id": "gid://shopify/Customer/7"},
        "totalPriceSet": create_money("35.0"),
        "totalShippingPriceSet": create_money("5.0"),
        "lineItems": {"edges": lines},
    }
    events = read_events(write_file(json.dumps({"data": {"orders": {"edges": [{"node": order}]}}}), "log.json"))
    assert events.table.select(["item", "amount"]).to_pydict() == {"item": ["A", "B"], "amount": [15, 15]}


def test_profile_file_is_applied_and_validated(write_file):
    log = write_file(TILL_LOG)
    declaration = TILL_DECLARATION.replace("[source_profiles.till]", "").replace("source_profiles.till.", "")
    assert tomllib.loads(declaration)["signature"]
    events = read_events(log, source_profile=write_file(declaration, "till.toml"), timezone="UTC")
    assert (compute_spend(events), events.table["item"].to_pylist()[:2]) == (15, ["A1", "Tasse"])
    assert events.table["time"][0].as_py().hour == 9  # Berlin is one hour ahead in January.
    with pytest.raises(InvalidParameterError, match="unknown field `colums`"):
        read_events(log, source_profile=write_file("[colums]", "till.toml"))


def test_changed_declaration_applies_to_the_same_file(write_file):
    workspace = Workspace("shop")
    workspace.ingest(pa.table({"item": ["A1"], "title": ["Tee"]}), "items")
    config_path = Path("shop/limner.toml")
    config_path.write_text(config_path.read_text("utf-8") + TILL_DECLARATION, "utf-8")
    log = write_file(TILL_LOG)
    assert workspace.ingest(log).used.net_amount == 10 + 5
    assert workspace.ingest(log).used.row_count == 0
    config_path.write_text(config_path.read_text("utf-8").replace('"Zahlbetrag", "Betrag"', '"Betrag"'), "utf-8")
    assert workspace.ingest(log).used.net_amount == 12 + 7


def test_profile_file_is_remembered_for_its_header(write_file):
    declaration = TILL_DECLARATION.replace("[source_profiles.till]", "").replace("source_profiles.till.", "")
    workspace = Workspace("shop")
    workspace.ingest(write_file(TILL_LOG), source_profile=write_file(declaration, "till.toml"))
    audit = workspace.ingest(write_file(TILL_LOG.replace("\n1;", "\n4;").replace("10:00", "14:00"), "later.csv"))
    assert (audit.source_profile, audit.used.net_amount) == ("till", 10)
