"""The routes for experiments and campaigns."""

import random
from collections import Counter

import pytest

from limner.errors import LimnerError, NotFoundError
from limner.serving.assignment import assign_arm_index
from tests.support.sample_shop import USER_COUNT
from tests.support.storefront import append_configuration, get_item_ids, make_click


def is_in_preferred_category(item_id, user_index):
    """The sample shop has three categories of 20 items each, and users prefer them in turn."""
    return item_id[1:].isdigit() and int(item_id[1:]) // 20 == user_index % 3


def test_simulated_traffic_identifies_better_arm(shop, client, http):
    """Users buy only from their preferred category, whatever their arm. The control arm shows one category to all."""
    append_configuration(shop, '[scenes.garden]\nsources = ["hot"]\ncategories = ["Garden"]\nrepeats = true')
    append_configuration(shop, "[scenes.personal]\nrepeats = true")
    plan = http.get("/v1/experiment-plan?lift=0.2").json()
    assert plan["people"] == shop.experiments.plan(lift=0.2).required_user_count
    client.start_experiment("front", {"personal": "personal"}, scene="garden", metrics=["revenue", "click_rate"])

    random_generator = random.Random(0)
    user_counts = Counter()
    revenues = Counter()
    for user_index in range(USER_COUNT):
        user = f"u{user_index:03}"
        page = client.recommend(user, 5, scene="garden")
        purchases = [
            {"user": user, "item": item, "amount": random_generator.randint(5, 30), "request_id": page["request_id"]}
            for item in get_item_ids(page)
            if is_in_preferred_category(item, user_index) and random_generator.random() < 0.5
        ]
        client.record(purchases)
        user_counts[page["arm"]] += 1
        revenues[page["arm"]] += sum(purchase["amount"] for purchase in purchases)
    client.record([{"user": "last", "item": "i0", "action": "view"}])  # This commit flushes the buffered impressions.

    result = client.experiment_result("front", by="plan")
    assert (result["verdict"], result["arm"]) == ("better", "personal")
    assert result["conclusion"].startswith("Choose personal")
    assert [metric["rows"][1]["verdict"] for metric in result["metrics"]] == ["better", "better"]
    reported = {row["arm"]: (row["people"], row["value"]) for row in result["metrics"][0]["rows"]}
    assert reported == {arm: (count, pytest.approx(revenues[arm] / count)) for arm, count in user_counts.items()}
    assert {row["group"] for row in result["breakdown"]} == {"gold", "free"}


def test_experiment_can_be_started_ramped_up_stopped_and_removed(client):
    def count_enrolled_users():
        return sum("arm" in client.recommend(f"visitor{index}", scene="new") for index in range(5))

    client.start_experiment("short", {"b": "hot"}, scene="new", share=0)
    assert count_enrolled_users() == 0
    assert client.change_experiment("short", share=1)["share"] == 1
    assert count_enrolled_users() == 5
    with pytest.raises(LimnerError, match="Stop it first"):
        client.remove_experiment("short")
    assert client.change_experiment("short", stopped=True) in client.experiments()
    assert count_enrolled_users() == 0
    client.remove_experiment("short")
    with pytest.raises(NotFoundError):
        client.experiment_result("short")


def test_rerank_request_counts_as_exposure(client):
    client.start_experiment("order", {"b": "discover"}, scene="win-back")
    client.rerank("u001", ["i1", "i21"], scene="win-back")
    client.record([make_click("u001", "i21")])
    rows = client.experiment_result("order", ["click_rate"])["metrics"][0]["rows"]
    assert [row["value"] for row in rows if row["people"]] == [1 / 2]  # One click on two impressions.


def test_campaign_members_exclude_holdout(client, http):
    users = [f"u{index:03}" for index in range(40)]
    client.split_audience("mail", among=users, holdout=0.25, at="2024-04-01")
    treated_users = [user for user in users if assign_arm_index("mail", f"user:{user}", weights=[0.25, 0.75])]
    assert treated_users != users
    assert client.experiment_members("mail") == [{"user": user, "arm": "treated"} for user in treated_users]
    assert [member["user"] for member in client.experiment_members("mail", control=True)] == users

    page = http.get("/v1/experiments/mail/members?n=2&offset=3").json()
    assert page["count"] == len(treated_users)
    assert [member["user"] for member in page["members"]] == treated_users[3:5]


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "experiments"), ("POST", "experiments"), ("POST", "campaigns"), ("GET", "experiments/a/members")],
)
def test_lists_key_cannot_access_experiments(http, method, path):
    assert http.request(method, f"/v1/{path}", headers={"Authorization": "Bearer lists-key"}).status_code == 403
