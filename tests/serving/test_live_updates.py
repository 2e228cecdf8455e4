"""Queued events, links and updates take effect on the next request."""

import cProfile

import pytest

import limner
from limner.errors import InvalidInputError
from tests.serving.amounts import IMPORTED_SPEND, PURCHASE_AMOUNT
from tests.support.storefront import (
    NEW_ITEMS,
    generate_events,
    get_item_ids,
    get_item_prefixes,
    get_purchased_items,
    make_click,
    make_purchase,
)


def test_event_affects_next_page_and_profile_of_another_worker(shop, live, run_cli):
    other_worker = limner.Workspace("shop").live()
    purchased_item, disliked_item, *_ = get_item_ids(other_worker.recommend("p0", 4))
    live.record([make_purchase("p0", purchased_item), {"user": "p0", "item": disliked_item, "action": "dislike"}])
    live.record([make_click("p0", "g1", campaign="spring")] * 3)

    assert not {purchased_item, disliked_item} & set(get_item_ids(other_worker.recommend("p0", 20)))
    assert "g" in get_item_prefixes(other_worker.recommend("p0", 4))
    labels = run_cli("profile", "p0", "-w", "shop", "--json").json["labels"]
    imported_orders = {event["order"] for event in generate_events() if event["user"] == "p0"}
    assert labels["orders"] == len(imported_orders) + 1
    assert labels["spend"] == IMPORTED_SPEND + PURCHASE_AMOUNT
    assert labels["campaigns"] == ["spring"]
    assert set(labels["top_categories"]) == {"tea", "gear"}
    assert "spring" in run_cli("profile", "p0", "-w", "shop").stdout


def test_workspace_profile_matches_service_profile_with_and_without_queued_records(shop, live):
    live.record([make_click("p0", "g1"), {"device": "d9", "item": "g1", "action": "click"}])
    live.link(["p1", "device:d9"])
    live.update_users([{"user": "p2", "attributes": {"city": "Hull"}}])
    for user in ("p0", "p1", "p2"):
        workspace_profile = limner.Workspace("shop").profile(user)
        service_profile = live.profile(user)
        for field in ("ids", "attributes", "live_events"):
            assert workspace_profile[field] == service_profile[field]
    assert limner.Workspace("shop").profile("p3") == live.profile("p3")


@pytest.mark.parametrize("user", ["new", "a/b c", "用户甲", "tenant:7", "007"])
def test_new_user_is_personalized_after_first_click(live, user):
    assert not live.recommend(user)["personal"]
    live.record([make_click(user, "b1")])
    assert get_item_prefixes(live.recommend(user, 4)) == {"b"}
    assert live.profile(user)["user"] == user


def test_history_personalizes_anonymous_request(live):
    assert get_item_prefixes(live.recommend(None, 4, history=["g3"])) == {"g"}


def test_impression_is_not_positive_feedback(shop, live):
    live.record([{"user": "new", "item": "b1", "action": "impression"}])
    assert not live.recommend("new")["personal"]
    shop.build()
    assert not live.recommend("new")["personal"]


@pytest.mark.parametrize("build_before_login", [False, True])
def test_login_attributes_device_events_to_user(shop, live, build_before_login):
    live.record([make_purchase(None, "g1", device="d1"), make_purchase(None, "b1", device="d2")])
    if build_before_login:
        shop.build()
    live.record([{"user": "p0", "device": "d1", "action": "other"}, {"user": "new", "device": "d2", "action": "other"}])

    assert "g" in get_item_prefixes(live.recommend("p0", 4))
    assert get_item_prefixes(live.recommend("new", 4)) == {"b"}
    profiles = [live.profile(user) for user in ("p0", "device:d1", "new", "device:d2")]
    spends = [(profile["user"], profile["labels"]["spend"]) for profile in profiles]
    assert spends == [("p0", IMPORTED_SPEND + PURCHASE_AMOUNT)] * 2 + [("new", PURCHASE_AMOUNT)] * 2


def test_shared_device_links_no_users(live):
    live.record([make_purchase("p0", device="family"), make_purchase("p1", device="family")])
    for user in ("p0", "p1"):
        assert live.profile(user)["labels"]["spend"] == IMPORTED_SPEND + PURCHASE_AMOUNT
    assert not live.recommend("device:family")["personal"]


def test_shared_address_links_no_users_and_queued_consent_applies(shop, live):
    attributes = {"email": "owner@example.com", "unsubscribed": True}
    live.update_users([{"user": user, "attributes": attributes} for user in ("p0", "p1", "p2")])
    for is_built in (False, True):
        if is_built:
            shop.build()
        live.record([make_purchase("p1")])
        labels = live.profile("p0")["labels"]
        assert (labels["spend"], labels["marketing_consent"]) == (IMPORTED_SPEND, "no")


def test_link_without_events_survives_build(shop, live):
    live.link(["new", "device:d1"])
    shop.build()
    live.record([{"device": "d1", "item": "b1"}])
    assert get_item_prefixes(live.recommend("new", 4)) == {"b"}


def test_unavailable_items_are_excluded_from_every_scene(shop, live):
    unavailable_items = {"t0", "t1", "n0", *get_purchased_items("p0")}
    live.update_items([{"item": item, "available": False, "featured": True} for item in unavailable_items])
    for _ in range(2):
        pages = [live.related("t5"), live.related("t5", together=True), live.rerank("p0", ["t0", "g0"])]
        for scene in shop.scenes():
            pages += [live.recommend(user, 50, scene=scene, items=["t5"]) for user in ("p0", None)]
        returned_items = set().union(*map(get_item_ids, pages))
        assert "g0" in returned_items
        assert not unavailable_items & returned_items
        shop.build()
    live.update_items([{"item": "t0", "available": True}])
    assert "t0" in get_item_ids(live.recommend(None, 50, scene="hot"))


def test_added_items_are_served_before_and_after_build(shop, live):
    live.update_items([{"item": "fresh", "title": "Fresh", "category": "gear", "featured": True}, {"item": "bare"}])
    for _ in range(2):
        assert live.recommend()["items"][0] == {"item": "fresh", "score": 1, "source": "featured", "title": "Fresh"}
        first_item, *other_items = get_item_ids(live.recommend(scene="new"))
        assert first_item == "fresh"
        assert set(other_items) == {"bare", *NEW_ITEMS}
        assert get_item_prefixes(live.related("fresh")) == {"g"}
        shop.build()


def test_category_update_moves_item_to_new_category(live):
    live.update_items([{"item": "t0", "category": "gifts"}])
    assert get_item_ids(live.recommend(scene="hot", categories=["Gifts"])) == ["t0"]
    assert "t0" not in get_item_ids(live.recommend(n=50, scene="hot", categories=["tea"]))


@pytest.mark.parametrize("gender", ["M", "male", "男"])
def test_cold_start_user_gets_recommendations_by_attributes(live, gender):
    live.update_users([{"user": "new", "attributes": {"Gender": gender}}])
    assert get_item_prefixes(live.recommend("new", 4)) == {"g"}
    assert get_item_prefixes(live.recommend("idle", 4)) == {"t"}


@pytest.mark.parametrize(
    "invalid_event", [{"item": "t0"}, make_click("p0", "t0", time="2999-01-01"), {"user": "p0", "action": "levitate"}]
)
def test_invalid_event_rejects_whole_batch(live, invalid_event):
    with pytest.raises(InvalidInputError, match=r"(?i)(event|record) 1"):
        live.record([make_purchase("p0"), invalid_event])
    assert live.profile("p0")["live_events"] == 0


def test_profile_makes_no_call_per_live_event(live):
    def count_profile_calls(event_count):
        live.record([make_click("p0", "g1")] * event_count)
        live.profile("p0")  # Loads the modules and fills the caches.
        with cProfile.Profile() as profiler:
            live_event_count = live.profile("p0")["live_events"]
        return live_event_count, sum(entry.callcount for entry in profiler.getstats())

    first_event_count, first_call_count = count_profile_calls(10)
    second_event_count, second_call_count = count_profile_calls(1000)
    assert (first_event_count, second_event_count) == (10, 1010)
    assert second_call_count - first_call_count < 100
