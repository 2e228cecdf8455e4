"""Fact labels on small logs, and properties that all labels share."""

from datetime import date

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import limner
from limner.labels.registry import BUILTIN_LABELS
from tests.support.label_checks import (
    build_workspace,
    get_explained_labels,
    get_known_labels,
    get_label_by_user,
    make_synthetic_log,
    set_chunk_size,
)

IMPORTED_LABELS = ["gender", "age_band", "region", "income", "education", "occupation"]


def compute_labels(log, **read_options):
    """Return the labels of each user, keyed by user id."""
    return {row.pop("user"): row for row in build_workspace(log, **read_options).labels().to_pylist()}


def select_values(labels, *names):
    return tuple(labels[name] for name in names)


def test_return_reduces_spend_but_not_order_count(write_file):
    log = write_file(
        "user,order,item,quantity,price,date\n"
        "a,1,x,3,0.1,2024-01-01\n"
        "a,1,y,1,5,2024-01-01\n"
        "a,2,y,-1,5,2024-01-09\n"
        "a,3,z,1,0,2024-01-09\n"
        "b,4,x,-1,0.1,2024-01-09\n"
    )
    labels = compute_labels(log)
    assert select_values(labels["a"], "orders", "spend", "days_since_purchase", "days_since_active") == (1, 0.3, 9, 9)
    assert select_values(labels["b"], "orders", "spend", "days_since_purchase", "events") == (0, -0.1, None, 0)


def test_orders_count_local_days_without_order_ids(write_file):
    log = write_file("user,amount,time\na,1,2024-01-01T15:00Z\na,1,2024-01-01T17:00Z\na,1,2024-01-02T01:00Z\n")
    labels = compute_labels(log, timezone="Asia/Shanghai")["a"]
    assert select_values(labels, "orders", "first_active", "days_since_purchase") == (2, date(2024, 1, 1), 1)


def test_label_without_required_column_is_unknown_and_reports_missing_inputs(write_file):
    profile = build_workspace(write_file("user,item\na,x\na,x\n")).profile("a")
    known_labels = {"events": 2, "items": 1, "explicit_share": 0, "implicit_share": 1}
    assert profile["labels"] == dict.fromkeys(BUILTIN_LABELS) | known_labels
    assert profile["unavailable"]["spend"] == "purchases and amounts or prices"


def test_spend_is_zero_without_purchases_and_unknown_without_amounts(write_file):
    log = write_file("user,action,amount,date\na,view,,2024-01-01\nb,buy,,2024-01-01\nc,buy,2,2024-01-01\n")
    values = [select_values(labels, "orders", "spend") for labels in compute_labels(log).values()]
    assert values == [(0, 0), (1, None), (1, 2)]


def test_top_categories_exclude_low_ratings(write_file):
    log = write_file("user,item,rating,genres\na,x,1,Horror\na,y,5,Drama|Crime\na,z,4,Drama\nb,x,2,Horror\n")
    assert [labels["top_categories"] for labels in compute_labels(log).values()] == [["Drama", "Crime"], None]


def test_unpriced_lines_count_for_discount_preference_but_not_price_tier(write_file):
    log = write_file("user,item,action,amount,discount_amount\na,x,buy,9,1\n" + "a,y,buy,,2\n" * 4)
    labels = compute_labels(log)["a"]
    assert select_values(labels, "price_level", "price_tier", "discount_preference") == (1, None, "on discount")


def test_undated_event_makes_only_matching_window_counts_unknown(write_file):
    dated_log = write_file("user,item,rating,date\na,x,5,2024-01-01\n")
    undated_log = write_file("user,item\na,y\n", "old.csv")
    labels = build_workspace(dated_log, undated_log).profile("a")["labels"]
    assert select_values(labels, "events", "events_7d", "ratings_7d") == (2, None, 1)


def test_purchase_preference_evidence_omits_shares_of_non_positive_spend(write_file):
    profile = build_workspace(write_file("user,item,category,amount\na,x,tea,5\na,y,jam,-5\n")).profile("a")
    assert profile["labels"]["purchase_preference"] == ["tea"]
    assert profile["evidence"]["purchase_preference"] == "based on 1 order line"


def test_rfm_scores_are_equal_for_tied_values():
    order_counts = dict(zip("abcdefghij", [1, 1, 1, 1, 1, 1, 2, 2, 2, 3], strict=True))
    rows = []
    for user_id, order_count in order_counts.items():
        rows += [(user_id, 5, date(2024, 1, 1 + day)) for day in range(order_count)]
    labels_by_user = compute_labels(pd.DataFrame(rows, columns=["user", "amount", "date"]))
    # 0%, 60% and 90% of the users rank below those with 1, 2 and 3 orders, which gives the quintiles 1, 4 and 5.
    for name in ("recency_score", "frequency_score", "monetary_score"):
        assert [labels[name] for labels in labels_by_user.values()] == [1, 1, 1, 1, 1, 1, 4, 4, 4, 5]


def test_demographics_come_from_users_file(write_file):
    users_file = write_file(
        "user,性别,birthday,city,income,education,occupation,signup_date\n"
        "a,女,2006-01-11,Paris,high,BSc,cook,2023-12-31\n"
        "b,M,2006-01-12,unknown,,,,2024-01-08\n",
        "users.csv",
    )
    log = write_file("user,item,date\na,x,2024-01-10\nb,x,2024-01-05\nc,x,2024-01-10\n")
    rows = build_workspace(log, other_sources={"users": users_file}).labels().to_pylist()
    assert [select_values(row, *IMPORTED_LABELS, "tenure_days") for row in rows] == [
        ("female", "18-24", "Paris", "high", "BSc", "cook", 11),
        ("male", "under 18", None, None, None, None, 6),
        (None, None, None, None, None, None, 1),
    ]


def test_demographics_come_from_stable_log_columns_unless_users_file_overrides(write_file):
    log = write_file(
        "user,item,date,gender,age,city\n"
        "a,x,2024-01-01,f,24,Rome\n"
        "a,y,2024-01-02,f,25,Oslo\n"
        "b,x,2024-01-01,f,70,Rome\n"
        "b,y,2024-01-02,,,Bern\n"
    )
    workspace = build_workspace(log, other_sources={"users": write_file("user,sex\nb,male\n", "users.csv")})
    assert get_label_by_user(workspace, "gender") == {"a": "female", "b": "male"}
    assert get_label_by_user(workspace, "age_band") == {"a": "25-34", "b": "65+"}
    assert "region" in workspace.manifest.unavailable_labels


def test_every_known_label_has_evidence():
    log = make_synthetic_log(4000)
    ratings = (log.index % 5 + 1).where(log.action == "view")
    log = log.assign(campaign="spring", brand=log.item.str[-1], duration=2.0, rating=ratings)
    log["title"] = log.category + " gift"
    log.loc[::50, "action"] = log.action.replace({"view": "click", "cart": "like"})
    users = pd.DataFrame({"user": log.user.dropna().unique()}).assign(**dict.fromkeys(IMPORTED_LABELS, "other"), age=30)
    users["newsletter"] = "yes"
    contacts = users[["user"]].assign(friend=users.user[0])
    workspace = build_workspace(log, other_sources={"users": users, "contacts": contacts})
    profiles = list(map(workspace.profile, users.user[::2]))
    assert list(map(get_explained_labels, profiles)) == list(map(get_known_labels, profiles))
    expected_names = {name for name, label in BUILTIN_LABELS.items() if label.tier in ("fact", "mined")}
    assert set().union(*map(get_known_labels, profiles)) >= expected_names


def test_labels_are_independent_of_thread_count_and_row_order(monkeypatch):
    set_chunk_size(monkeypatch, 1000)
    log = make_synthetic_log(6000)
    user_id = log.user.dropna().iloc[0]
    results = []
    for thread_count, ordered_log in (("1", log), ("3", log), ("3", log.sample(frac=1, random_state=0))):
        monkeypatch.setenv("LIMNER_THREADS", thread_count)
        workspace = build_workspace(ordered_log)
        results.append((workspace.labels().to_pylist(), workspace.items().to_pylist(), workspace.profile(user_id)))
    assert results[0] == results[1] == results[2]


def test_profile_reports_changes_since_previous_build(write_file):
    workspace = build_workspace(write_file("user,amount,time\na,5,2024-01-01\nb,7,2024-01-02\n"))
    old_profile = workspace.profile("a")
    assert select_values(old_profile["changes"], "since", "was") == (None, {})
    workspace.ingest(write_file("user,amount,time\na,3,2024-01-04\n0,1,2024-01-04\n", "more.csv"))
    workspace.build()
    new_profile = workspace.profile("a")
    old_values = {name: value for name, value in old_profile["labels"].items() if value != new_profile["labels"][name]}
    assert new_profile["changes"] == {"since": old_profile["as_of"], "new": False, "was": old_values}
    assert select_values(old_values, "orders", "spend", "days_since_purchase") == (1, 5, 2)
    assert workspace.profile("0")["changes"] == {"since": old_profile["as_of"], "new": True, "was": {}}


@settings(max_examples=2)
@given(st.integers(0, 99), st.dates(date(2025, 3, 1), date(2025, 11, 1)))
def test_events_after_as_of_time_affect_no_label_or_recommendation(seed, as_of):
    full_log = limner.datasets.synthetic_shop(1500, seed).to_pandas()
    full_workspace = build_workspace(full_log, as_of=as_of)
    truncated_workspace = build_workspace(full_log[full_log.time.dt.date < as_of], as_of=as_of)
    assert full_workspace.labels() == truncated_workspace.labels()
    assert full_workspace.recommend() == truncated_workspace.recommend()


def test_removed_cart_item_or_favorite_is_not_wanted_in_a_build_or_live(write_file):
    events = [
        ("add_to_cart", "removed"),
        ("remove_from_cart", "removed"),
        ("删除购物车", "added again"),
        ("加购", "added again"),
        ("收藏", "still favorite"),
        ("Product Removed", "still favorite"),
        ("favorite", "unfavorited"),
        ("取消收藏", "unfavorited"),
    ]
    rows = [f"a,{item},{action},2024-01-01 10:0{minute}\n" for minute, (action, item) in enumerate(events)]
    workspace = build_workspace(write_file("user,item,action,time\n" + "".join(rows)))
    assert workspace.profile("a")["labels"]["wanted_items"] == ["still favorite", "added again"]

    service = workspace.live()
    for action, item in (("cart", "removed"), ("cart", "kept"), ("remove_from_cart", "removed")):
        service.record([{"user": "b", "item": item, "action": action}])
    assert workspace.profile("b")["labels"]["wanted_items"] == ["kept"]


def test_term_that_nearly_every_user_has_is_no_interest():
    rows = [
        (f"u{index}", brand, "Tea" if index % 2 else "Toys")
        for index in range(30)
        for brand in ["Private"] * (1 + index % 3) + ["National"] * 3
    ]
    log = pd.DataFrame(rows, columns=["user", "brand", "category"]).assign(item=range(len(rows)))
    labels = compute_labels(log)
    assert [labels[f"u{index}"]["interests"] for index in range(30)] == [["Toys"], ["Tea"]] * 15
