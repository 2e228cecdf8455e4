"""Compares the statistics of items and topics with pandas."""

import numpy as np
import pandas as pd
import pytest

from tests.support.label_checks import (
    build_workspace,
    get_next_midnight,
    make_synthetic_log,
    set_chunk_size,
    set_partition_size,
)

RECENT_WINDOW_DAYS = 28
MIN_USERS_FOR_TREND = 10
MIN_BUYERS_FOR_REPEAT_RATE = 5


@pytest.fixture(scope="module")
def log():
    log = make_synthetic_log(20_000)
    return log.assign(age_days=(get_next_midnight(log.time) - log.time.dt.normalize()).dt.days)


@pytest.fixture(scope="module")
def workspace(log, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_partition_size(monkeypatch, 8000)
        set_chunk_size(monkeypatch, 3000)
        return build_workspace(
            log.drop(columns="age_days"),
            horizon=RECENT_WINDOW_DAYS,
            timezone="UTC",
            parent_directory=tmp_path_factory.mktemp("items"),
        )


def compute_reference_popularity(log, column):
    event_counts = log.groupby(column).size()
    activity = log[log.action != "return"]

    def count_users(events):
        return events.groupby(column).user.nunique().reindex(event_counts.index, fill_value=0)

    user_counts = count_users(activity)
    recent_counts = count_users(activity[activity.age_days <= RECENT_WINDOW_DAYS])
    previous_counts = count_users(activity[activity.age_days.between(RECENT_WINDOW_DAYS + 1, 2 * RECENT_WINDOW_DAYS)])
    expected_counts = previous_counts * recent_counts.sum() / previous_counts.sum()
    expected_counts = expected_counts.where(recent_counts + previous_counts >= MIN_USERS_FOR_TREND)
    return pd.DataFrame(
        {
            "events": event_counts,
            "people": user_counts,
            "popularity": (user_counts.rank(method="min") - 1) / len(user_counts),
            "recent_people": recent_counts,
            "trend": ((recent_counts + 1) / (expected_counts + 1)).where(previous_counts >= 5),
            "rise": (recent_counts - expected_counts) / np.sqrt(recent_counts + expected_counts + 1),
        }
    )


def assert_columns_match(actual, expected):
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, check_names=False, atol=6e-4)


def test_item_statistics_match_reference(workspace, log):
    purchases = log[log.action == "purchase"]
    purchase_day_counts = purchases.groupby(["item", "user"]).age_days.nunique()
    expected = compute_reference_popularity(log, "item")
    expected["buyers"] = purchase_day_counts.groupby("item").size().reindex(expected.index, fill_value=0)
    repeat_rates = (purchase_day_counts > 1).groupby("item").mean()
    expected["repeat_rate"] = repeat_rates.where(expected.buyers >= MIN_BUYERS_FOR_REPEAT_RATE)
    expected["revenue"] = log.groupby("item").amount.sum()
    expected["price"] = purchases.groupby("item").unit_price.first()
    expected["category"] = log.groupby("item").category.first()
    category_prices = expected.groupby("category").price
    terciles = 3 * (category_prices.rank() - 0.5) // category_prices.transform("count")
    expected["price_tier"] = terciles.map({0: "low", 1: "middle", 2: "high"})
    assert_columns_match(workspace.items().to_pandas().set_index("item"), expected)


def test_topic_statistics_match_reference(workspace, log):
    topics = workspace.hot(10_000, topics=True).to_pandas().set_index(["kind", "topic"]).sort_index()
    one_row_per_tag = log.assign(tag=log.tag.str.split("|")).explode("tag")
    assert_columns_match(topics.loc["category"], compute_reference_popularity(log, "category"))
    assert_columns_match(topics.loc["tag"], compute_reference_popularity(one_row_per_tag, "tag"))


def test_hot_ranks_by_recent_users_or_by_rise(workspace, log):
    items = compute_reference_popularity(log, "item").round(3)
    sort_keys = ["recent_people", "people", "events"]
    assert workspace.hot(8)["item"].to_pylist() == items.nlargest(8, sort_keys).index.tolist()
    assert workspace.hot(8, rising=True)["item"].to_pylist() == items.nlargest(8, ["rise", *sort_keys]).index.tolist()


def test_item_profile_lists_buyer_traits_and_associated_items():
    users = pd.DataFrame({"user": [f"u{index}" for index in range(200)], "gender": ["female", "male"] * 100})
    items_by_gender = pd.DataFrame({"gender": ["female", "female", "male"], "item": ["tea", "cup", "pen"]})
    log = users.merge(items_by_gender).drop(columns="gender").assign(amount=2, time="2024-01-01")
    profile = build_workspace(log, other_sources={"users": users}).item("tea")
    assert (profile["buyers"], profile["revenue"], profile["price"]) == (100, 200, 2)
    assert ("gender", "female") in [(trait["label"], trait["value"]) for trait in profile["who"]]
    assert [association["item"] for association in profile["together"]] == ["cup"]


def test_item_only_in_items_file_has_profile_but_is_not_hot(write_file):
    items_file = write_file("item,title\nz,Zip\n", "items.csv")
    workspace = build_workspace(write_file("user,item\na,x\nb,x\n,y\n"), other_sources={"items": items_file})
    rows = workspace.items().select(["item", "title", "events", "people"]).to_pylist()
    assert [list(row.values()) for row in rows] == [["x", None, 2, 2], ["y", None, 1, 0], ["z", "Zip", 0, 0]]
    assert workspace.hot()["item"].to_pylist() == ["x", "y"]


def test_price_is_the_average_per_unit_and_a_new_item_has_no_trend_ratio():
    days = pd.date_range("2024-01-01", periods=200).repeat(3)
    steady = pd.DataFrame(
        {"user": np.arange(len(days)) % 150, "item": "steady", "quantity": 1, "price": 5, "time": days}
    )
    new = pd.DataFrame(
        {"user": range(20), "item": "new", "quantity": [1, 9] * 10, "price": [10, 5] * 10, "time": days[-1]}
    )
    workspace = build_workspace(pd.concat([steady, new]))
    profile = workspace.item("new", who=False)
    assert (profile["price"], profile["trend"]) == ((1 * 10 + 9 * 5) / 10, None)
    assert workspace.hot(1, rising=True)["item"].to_pylist() == ["new"]
