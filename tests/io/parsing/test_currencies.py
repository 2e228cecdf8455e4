"""A workspace has one currency. Other amounts are converted by the user's rates, or stop the import."""

import pandas as pd
import pytest

from limner import Workspace, read_events
from limner.errors import InvalidInputError, InvalidParameterError
from tests.support.reader_messages import capture_read_error

MIXED_LOG = "user,item,amount,currency\na,x,20,USD\nb,x,3000,JPY\nc,x,50,eur\na,y,60,USD\n"


@pytest.mark.parametrize(
    ("amounts", "currency"),
    [
        (["R$ 10,50", "R$ 1.200,75"], "BRL"),
        (["10,50 zł", "1 200,75 zł"], "PLN"),
        (["10,50 руб.", "1 200,75 ₽"], "RUB"),
        (["Rs. 10.50", "₹1,200.75"], "INR"),
        (["CHF 10.50", "Fr. 1'200.75"], "CHF"),
        (["$10.50 CAD", "CA$1,200.75"], "CAD"),
        (["$10.50", "US$1,200.75"], "USD"),
        (["RM10.50", "RM 1,200.75"], "MYR"),
        (["10,50 kr", "1.200,75 kr."], "KR"),
        (["￥10.50", "1200.75元"], "¥"),
    ],
)
def test_prices_are_parsed_with_their_currency(amounts, currency):
    events = read_events(pd.DataFrame({"user": "a", "item": "x", "amount": amounts}))
    assert events.table["amount"].to_pylist() == [10.5, 1200.75]
    assert events.audit.currency == currency


@pytest.mark.parametrize("amount", ["5K", "1.2M", "12€50", "about 5"])
def test_other_text_beside_a_number_is_not_dropped(amount):
    assert "not a number" in capture_read_error(pd.DataFrame({"user": ["a"], "item": "x", "amount": amount}))


@pytest.mark.parametrize(
    "log",
    [
        MIXED_LOG,
        "user,item,amount\na,x,US$20\nb,x,HK$156\n",
        "user,item,amount\na,x,$20\nb,x,HK$156\nb,x,HK$10\n",
        "用户,商品,金额,币种\na,x,20,人民币\nb,x,5,美元\n",
    ],
)
def test_mixed_currencies_stop_the_import(write_file, log):
    assert "--exchange-rate" in capture_read_error(write_file(log))


def test_other_currency_in_a_later_batch_stops_the_import(monkeypatch):
    monkeypatch.setattr("limner.io.sources.tables.BATCH_ROWS", 2)
    log = pd.DataFrame({"user": "a", "item": "x", "amount": ["1", "2", "€3", "€4", "£5"]})
    assert "--exchange-rate" in capture_read_error(log)


def test_exchange_rates_convert_amounts(write_file):
    events = read_events(write_file(MIXED_LOG), exchange_rates={"jpy": 0.007, "EUR": "1.1"})
    assert events.table["amount"].to_pylist() == [20, 21, 55, 60]
    assert events.audit.currency == "USD"
    assert "1 JPY = 0.007 USD" in " ".join(events.audit.notes)


def test_currency_in_header_wins_over_currency_column(write_file):
    log = write_file("user,item,amount_usd,currency\na,x,20,USD\nb,x,21,JPY\n")
    assert read_events(log).audit.used.net_amount == 41


@pytest.mark.parametrize(
    "options", [{"exchange_rates": {"EUR": rate}} for rate in (0, -1, "nan", "x")] + [{"currency": "QQ"}]
)
def test_invalid_currency_options_are_refused(write_file, options):
    with pytest.raises(InvalidParameterError):
        read_events(write_file(MIXED_LOG), **options)


def test_workspace_keeps_the_currency_of_its_first_import(write_file):
    workspace = Workspace("shop")
    workspace.ingest(write_file("user,item,date,amount\na,x,2024-01-01,$10\n", "first.csv"))
    euros = write_file("user,item,date,Amount (EUR)\na,x,2024-01-02,10\n", "euros.csv")
    with pytest.raises(InvalidInputError, match="currency of the workspace"):
        workspace.ingest(euros)
    assert workspace.ingest(euros, exchange_rates={"EUR": 1.1}).used.net_amount == 11

    unlabeled = write_file("user,item,date,amount\na,x,2024-01-03,100\n", "unlabeled.csv")
    assert workspace.ingest(unlabeled).used.net_amount == 100
    assert workspace.ingest(unlabeled, currency="CNY", exchange_rates={"CNY": 0.14}).used.net_amount == 14
    assert sum(record.audit.used.net_amount for record in workspace.imports()) == 10 + 11 + 14
