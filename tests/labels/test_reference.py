"""Compares every event-based label with the pandas reference, on generated logs."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.label_checks import (
    assert_matches_reference,
    build_workspace,
    get_explained_labels,
    get_known_labels,
    get_next_midnight,
    make_synthetic_log,
    set_chunk_size,
    set_partition_size,
)

TIMEZONE = "America/New_York"
AS_OF = pd.Timestamp("2024-03-20", tz=TIMEZONE)  # Ten days after the start of daylight saving time.

NUMERIC_COLUMNS = ["quantity", "amount", "discount", "rating", "duration"]
COLUMNS = ["user", "action", "item", "time", "category", "tag", "brand", "order", "payment", *NUMERIC_COLUMNS]
OTHER_ACTIONS = ["view", "click", "cart", "favorite", "like", "dislike", "rate", "return", "impression"]
ACTIONS = ["purchase"] * 5 + OTHER_ACTIONS
ITEM_TOPICS = {
    "x": {"category": "tea", "tag": "hot|dry", "brand": "Acme"},
    "y": {"category": "tea", "tag": "dry", "brand": None},
    "z": {"category": "cup", "tag": "tea", "brand": "Bolt"},
}
NO_TOPICS = {"category": None, "tag": None, "brand": None}


@pytest.mark.parametrize(
    ("timezone", "as_of", "is_partitioned"),
    [("UTC", None, False), (TIMEZONE, None, True), (TIMEZONE, "2025-11-05 12:00", True)],
)
def test_synthetic_shop_labels_match_reference(monkeypatch, timezone, as_of, is_partitioned):
    if is_partitioned:
        set_partition_size(monkeypatch, 8000)
        set_chunk_size(monkeypatch, 3000)
    log = make_synthetic_log(20_000, timezone)
    workspace = build_workspace(log, as_of=as_of, timezone=timezone)
    expected_as_of = pd.Timestamp(as_of, tz=timezone) if as_of else get_next_midnight(log.time)
    assert_matches_reference(workspace, log, expected_as_of)


def make_row(user, action, item, age_days, seconds, order, quantity, price, discount, payment, rating, duration):
    if not user and not item:
        item = "w"  # A row needs a user or an item.
    time = AS_OF - pd.DateOffset(days=age_days) + pd.Timedelta(seconds=seconds)
    row = {"user": user, "action": action, "item": item, "time": time, **ITEM_TOPICS.get(item, NO_TOPICS)}
    if action not in ("purchase", "return"):
        return row | {"rating": rating if action == "rate" else None, "duration": duration}
    if order and action == "return" and not (price and item):
        order = f"refund {order}"  # Deduplication would change a refund of a purchase, and the reference does not.
    signed_quantity = -quantity if action == "return" else quantity
    row |= {"order": order and f"{user}-{order}", "quantity": signed_quantity, "payment": payment}
    if price:
        row |= {"amount": signed_quantity * price, "discount": discount}
    return row


def convert_rows_to_log(rows):
    return pd.DataFrame(rows).reindex(columns=COLUMNS).astype(dict.fromkeys(NUMERIC_COLUMNS, float))


def generate_logs(users=("a", "b", "c", None), actions=ACTIONS):
    """Return a strategy for logs with many ties, and with times at the edges of windows, visits and days."""
    rows = st.builds(
        make_row,
        user=st.sampled_from(users),
        action=st.sampled_from(actions),
        item=st.sampled_from(["x", "y", "z", "w", None]),
        age_days=st.sampled_from([1, 2, 7, 8, 10, 11, 30, 31, 90, 91]),
        seconds=st.sampled_from([0, 1, 1801, 3602, 21_600, 64_800, -1]),
        order=st.sampled_from([1, 2, 3, 4, 5, 6, None]),
        quantity=st.sampled_from([1, 2]),
        price=st.sampled_from([0.1, 5, 20, None]),
        discount=st.sampled_from([0.0, 1.0, None]),
        payment=st.sampled_from(["card", "cash", None]),
        rating=st.sampled_from([2.0, 3.0, 5.0]),
        duration=st.sampled_from([2.5, None]),
    )
    row_lists = st.sampled_from([60, 15, 4, 1]).flatmap(lambda size: st.lists(rows, min_size=size, max_size=size))
    required_column = "user" if any(users) else "order"  # A table with neither is not recognized as a log.
    valid_row_lists = row_lists.filter(lambda row_list: any(row.get(required_column) for row in row_list))
    return valid_row_lists.map(convert_rows_to_log)


def generate_logs_without(*column_names):
    return generate_logs().map(lambda log: log.drop(columns=list(column_names)))


LOG_STRATEGIES = {
    "all columns": generate_logs(),
    "one user": generate_logs(users=["a"]),
    "no users": generate_logs(users=[None]),
    "returns only": generate_logs(actions=["return"]),
    "purchases only": generate_logs(actions=["purchase"]),
    "no purchases": generate_logs(actions=OTHER_ACTIONS),
    "no order ids": generate_logs_without("order", "category"),
    "no amounts": generate_logs_without("amount", "discount"),
    "no timestamps": generate_logs_without("time"),
    "dates only": generate_logs().map(lambda log: log.assign(time=log.time.dt.normalize())),
}


def assert_imports_match_reference(*logs, extra_user_ids=()):
    combined_log = pd.concat(logs, ignore_index=True)
    as_of = AS_OF if "time" in combined_log else None
    other_sources = {"users": pd.DataFrame({"user": extra_user_ids, "vip": "yes"})} if extra_user_ids else None
    # Under the name "discount", a column of 0 and 1 would be read as a flag.
    renamed_logs = [log.rename(columns={"discount": "discount_amount"}) for log in logs]
    workspace = build_workspace(*renamed_logs, as_of=as_of, horizon=7, other_sources=other_sources, timezone=TIMEZONE)
    assert_matches_reference(workspace, combined_log, as_of, extra_user_ids, horizon_days=7)
    for user_id in workspace.labels()["user"].to_pylist():
        profile = workspace.profile(user_id)
        assert get_explained_labels(profile) == get_known_labels(profile)


@pytest.mark.parametrize("case", LOG_STRATEGIES)
@settings(max_examples=3)
@given(st.data())
def test_edge_case_log_labels_match_reference(case, data):
    assert_imports_match_reference(data.draw(LOG_STRATEGIES[case]))


@settings(max_examples=3)
@given(generate_logs(), generate_logs_without("time"))
def test_undated_import_adds_to_counts_but_not_to_days(dated_log, undated_log):
    distinct_order_ids = undated_log.order.map("old {}".format, na_action="ignore")
    assert_imports_match_reference(dated_log, undated_log.assign(order=distinct_order_ids))


@settings(max_examples=3)
@given(generate_logs())
def test_user_only_in_users_file_has_no_activity(log):
    assert_imports_match_reference(log, extra_user_ids=["a", "idle"])
