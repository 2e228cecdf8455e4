"""The routes for events, recommendations, users, items, audiences and metrics."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from limner.errors import InvalidInputError, InvalidParameterError, NotFoundError
from limner.storage.event_queue import EventQueue
from tests.support.sample_shop import INACTIVE_USER_COUNT, USER_COUNT, generate_users
from tests.support.storefront import get_item_ids, make_click

SPECIAL_IDS = ["a/b", "a b", "../a", "a.b", "100%", "a%2Fb", "张三", "a?b#c", "x/recommendations", "a+b"]
GARDEN_ITEMS = {f"i{index}" for index in range(20, 40)} | {"fresh"}


def test_new_user_is_personalized_after_first_click(client):
    assert not client.recommend("new-user")["personal"]
    client.record([make_click("new-user", "i25")])
    page = client.recommend("new-user", explain=True)
    assert page["personal"]
    assert page["items"][0]["item"] in GARDEN_ITEMS - {"i25"}
    assert "i25" in page["items"][0]["reason"]


def test_history_personalizes_anonymous_request(client):
    assert get_item_ids(client.recommend(history=["i25"]))[0] in GARDEN_ITEMS


def test_retried_events_count_once_across_batches(client):
    events = [{"user": "retrying-user", "item": "i1", "event_id": str(index)} for index in range(1500)]
    assert client.record(events[:700]) == {"accepted": 700, "duplicates": 0, "ignored": 0}
    assert client.record([*events, {"user": "guest"}]) == {"accepted": 800, "duplicates": 700, "ignored": 1}


def test_requests_in_one_commit_get_separate_receipts(client):
    def record_events(event_count):
        events = [
            {"user": f"sender{event_count}", "item": "i1", "event_id": str(index)} for index in range(event_count)
        ]
        duplicates = events if event_count % 2 else []
        return client.record(events + duplicates)["accepted"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(record_events, range(1, 40))) == list(range(1, 40))


def test_invalid_batch_stores_nothing_and_reports_location(http, client):
    valid_event = {"user": "batch-user", "item": "i1", "event_id": "1"}
    invalid_event = valid_event | {"action": "juggle"}
    response = http.post("/v1/events", json={"events": [valid_event, invalid_event]})
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["body", "events", "1", "action"]
    assert http.post("/v1/events", json={"usr": "x"}).json()["detail"][0]["loc"] == ["body", "usr"]
    assert http.post("/v1/events", json={"events": [valid_event, {"item": "i1"}]}).status_code == 400
    assert http.post("/v1/events", json=valid_event).json()["accepted"] == 1
    with pytest.raises(InvalidInputError, match=r"^events, 0, action: .*unknown action"):
        client.record([invalid_event])


def test_failed_write_is_not_acknowledged(http, monkeypatch):
    def raise_disk_full(*_args):
        raise OSError("the disk is full")

    event = {"user": "disk-full-user", "item": "i1", "event_id": "1"}
    with monkeypatch.context() as patch:
        patch.setattr(EventQueue, "append_batches", raise_disk_full)
        response = http.post("/v1/events", json=event)
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert http.post("/v1/events", json=event).json()["accepted"] == 1


def test_query_parameters_are_equivalent_to_post_body(http, client):
    query = "scene=hot&n=7&category=Garden&category=母婴&exclude=i21&exclude=i41&explain=true"
    get_page = http.get(f"/v1/users/u001/recommendations?{query}").json()
    post_page = client.recommend(
        "u001", 7, scene="hot", categories=["Garden", "母婴"], exclude=["i21", "i41"], explain=True
    )
    assert get_page["items"] == post_page["items"]
    assert len(get_page["items"]) == 7
    assert set(get_item_ids(get_page)) <= {f"i{index}" for index in range(20, 60)} - {"i21", "i41"}


def test_cursor_continues_without_repeats(http, client):
    first_page = client.recommend("u002", 5, scene="hot")
    parameters = {"n": 5, "scene": "hot", "cursor": first_page["next"]}
    second_page = http.get("/v1/users/u002/recommendations", params=parameters).json()
    double_page = client.recommend("u002", 10, scene="hot")
    assert get_item_ids(first_page) + get_item_ids(second_page) == get_item_ids(double_page)


def test_click_is_attributed_to_page_with_its_request_id(client, shop):
    page = client.recommend("u004")
    client.record([make_click("u004", get_item_ids(page)[2], request_id=page["request_id"])])
    impressions = [row for row in shop.live().impressions().to_pylist() if row["request_id"] == page["request_id"]]
    assert [row["position"] for row in impressions if row["action"]] == [3]  # Positions start at 1.


def test_unavailable_item_is_excluded_from_next_page(client):
    top_item = get_item_ids(client.recommend(scene="hot"))[0]
    client.update_items([{"item": top_item, "available": False}])
    assert top_item not in get_item_ids(client.recommend(scene="hot"))
    client.update_items([{"item": top_item, "available": True, "title": "Back"}])
    assert client.recommend(scene="hot")["items"][0]["title"] == "Back"


def test_cold_start_user_gets_recommendations_by_attributes(client):
    client.update_users([{"user": "member", "attributes": {"plan": "gold"}}])
    assert client.recommend("member")["items"][0]["source"] == "attributes"


def test_linked_device_gets_recommendations_of_its_user(client):
    assert not client.recommend("device:d7")["personal"]
    client.link(["u007", "device:d7"])
    assert client.recommend("device:d7")["items"][0] == client.recommend("u007")["items"][0]


def test_opt_out_applies_until_revoked(client):
    client.opt_out("u010")
    assert not client.recommend("u010")["personal"]
    client.opt_out("u010", out=False)
    assert client.recommend("u010")["personal"]


def test_erased_user_is_hidden_immediately(client):
    assert client.profile("u013")["user"] == "u013"
    client.forget("u013")
    with pytest.raises(NotFoundError):
        client.profile("u013")
    assert not client.recommend("u013")["personal"]
    assert client.record([{"user": "u013", "item": "i1"}])["ignored"] == 1


def test_rerank_breaks_engine_ties_by_preference(client):
    assert get_item_ids(client.rerank("u016", ["unknown", "i25", "best"], [1, 1, 100])) == ["best", "i25", "unknown"]
    with pytest.raises(InvalidParameterError, match="2 items and 1 scores"):
        client.rerank("u016", ["i1", "i2"], [1])


def test_related_items_match_python_interface(client, shop):
    similar_items = get_item_ids(client.related("i25", 3))
    assert set(similar_items) <= GARDEN_ITEMS - {"i25"}
    assert len(similar_items) == 3
    assert client.related("i25", 3, together=True) == shop.live().related("i25", 3, together=True)
    with pytest.raises(NotFoundError):
        client.related("unknown-item")


def test_audience_contains_users_who_match_its_rule(http, client):
    gold_users = sorted(set(generate_users().query("plan == 'gold'").user) - {"u013"})  # An earlier test erases u013.
    result = client.audience('plan = "gold"', members=2, offset=1, user=gold_users[0])
    assert (result["count"], result["members"], result["member"]) == (len(gold_users), gold_users[1:3], True)
    assert http.get("/v1/audiences").json() == {"golden": 'plan = "gold"'}
    assert http.get("/v1/audiences/golden", params={"members": 2, "offset": 1, "user": gold_users[0]}).json() == result
    assert http.get("/v1/audiences/silver").status_code == 404


@pytest.mark.parametrize("special_id", SPECIAL_IDS)
def test_ids_may_contain_special_characters(http, client, special_id):
    client.update_items([{"item": special_id, "category": "Garden"}])
    client.record([make_click(special_id, "i25")])
    assert client.profile(special_id)["user"] == special_id
    encoded_id = quote(special_id, safe="").replace(".", "%2E")
    assert http.get(f"/v1/users/{encoded_id}/recommendations").json()["personal"]
    assert get_item_ids(client.related(special_id))[0] in GARDEN_ITEMS


def test_body_is_parsed_as_json_regardless_of_content_type(http):
    form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.post("/v1/events", content='{"user": "curl-user"}', headers=form_headers).json()["accepted"] == 1
    assert http.post("/v1/users", content='{"users": [{"user": "curl-user"}]}').json()["accepted"] == 1
    assert "JSON" in http.post("/v1/events", content="user=curl-user", headers=form_headers).text


def test_metrics_count_requests_by_route_without_user_ids(http):
    http.get("/v1/users/u019/recommendations")
    metrics = http.get("/metrics").text
    assert 'limner_request_seconds_count{route="recommendations",status="200"}' in metrics
    assert f"limner_people {USER_COUNT + INACTIVE_USER_COUNT}" in metrics
    assert "u019" not in metrics
