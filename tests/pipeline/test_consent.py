"""Tests for the label `marketing_consent`."""

from datetime import datetime

import pyarrow as pa
import pytest

from limner import Workspace, read_events
from limner.io.parsing.consent import find_consent_columns, parse_consent


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("Accepts Email Marketing", ["yes", "no"]),
        ("buyer_accepts_marketing", [True, False]),
        ("email_opt_in", [1, 0]),
        ("newsletter", ["Y", "N"]),
        ("unsubscribed", [False, True]),
        ("emailOptOut", ["subscribed", "Opted out"]),
        ("email_marketing_consent.state", ["SUBSCRIBED", "not_subscribed"]),
        ("是否同意营销", ["是", "否"]),
        ("是否退订", ["否", "是"]),
    ],
)
def test_consent_is_normalized_to_yes_and_no(header, values):
    assert find_consent_columns([header]) == [header]
    assert parse_consent({header: pa.array([*values, None])}).to_pylist() == ["yes", "no", None]


def test_other_columns_state_no_consent():
    headers = ["opted_out", "email", "marketing", "marketing_channel", "subscription_status", "promo", "no", "营销活动"]
    assert find_consent_columns(headers) == []
    assert find_consent_columns(["Accepts SMS Marketing", "newsletter"]) == ["newsletter"]


def test_latest_statement_wins_across_logs_and_user_files(write_file):
    workspace = Workspace("shop")
    orders = (
        "user,item,date,Accepts Marketing\n"
        "a,x,2024-03-01,no\na,x,2024-01-01,yes\nb,x,2024-01-01,yes\nb,y,2024-02-01,\n"
        "c,x,2024-01-01,\nd,x,2024-01-01,yes\ne,x,2024-01-01,no\nf,x,2024-01-01,yes\n"
    )
    workspace.ingest(write_file(orders))
    workspace.ingest(write_file("user,item,date,unsubscribed\nd,z,2024-02-15,true\n", "later.csv"))
    workspace.ingest(write_file("user,newsletter\nb,\ne,subscribed\nf,1\n", "users.csv"), "users")
    workspace.ingest(write_file("user,unsubscribed\nf,yes\n", "more_users.csv"), "users")
    workspace.build(model="popular")

    consent = {user: workspace.profile(user)["labels"]["marketing_consent"] for user in "abcdef"}
    assert consent == {"a": "no", "b": "yes", "c": None, "d": "no", "e": "yes", "f": "no"}
    assert sorted(workspace.audience("marketing_consent = 'yes'").list_user_ids()) == ["b", "e"]


def test_audit_names_consent_column():
    log = pa.table({"user": ["a"], "item": ["x"], "email_opt_in": ["yes"], "newsletter": ["spring issue"]})
    columns = read_events(log).audit.columns
    assert [column.column for column in columns if "marketing_consent" in column.description] == ["email_opt_in"]


def test_http_statement_keeps_its_receipt_time_across_compactions(write_file, monkeypatch):
    workspace = Workspace("shop")
    workspace.ingest(write_file("user,item,date,newsletter\na,x,2024-02-01,no\nb,x,2024-02-01,yes\nc,x,2024-02-01,\n"))

    def update_user(user, date, **attributes):
        receipt_time_us = pa.scalar(datetime.fromisoformat(date)).value
        monkeypatch.setattr("limner.serving.service.get_current_time_us", lambda: receipt_time_us)
        workspace.live().update_users([{"user": user, "attributes": attributes}])

    update_user("a", "2024-01-01", newsletter="yes")
    update_user("b", "2024-03-01", newsletter="no")
    update_user("c", "2024-01-01", unsubscribed="yes")
    workspace.build(model="popular")
    update_user("a", "2024-04-01", plan="gold")
    update_user("c", "2024-04-01", newsletter="yes")
    workspace.build()

    assert workspace.labels()["marketing_consent"].to_pylist() == ["no", "no", "yes"]
    assert sorted(workspace.attributes()) == ["newsletter", "plan", "unsubscribed"]
