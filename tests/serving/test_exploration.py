"""Exploration policies, the impression log and click attribution."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.exploration import build_simulation_workspace, simulate_visits
from limner.common.time_units import MICROSECONDS_PER_HOUR
from limner.serving.service import RecommendationService, get_current_time_us
from tests.support.storefront import append_configuration, get_item_ids, make_click

POOL_TTL = "limner.serving.state.EXPLORATION_POOL_TTL_SECONDS"


def get_attributed_impressions(service):
    return [(row["request_id"], row["item"]) for row in service.impressions().to_pylist() if row["action"]]


@pytest.mark.parametrize("policy", ["thompson", "ucb", "epsilon"])
def test_logged_propensities_match_draw_frequencies(shop, policy, monkeypatch):
    append_configuration(shop, f'[scenes.custom]\nexplore = 0.2\npolicy = "{policy}"\nepsilon = 0.3')
    monkeypatch.setattr(POOL_TTL, 0)
    service = RecommendationService(shop._directory, shop._get_profiles, seed=0)
    for visit_index in range(20):
        page = service.recommend("p0", 5, scene="custom", shown=service.log)
        if visit_index % 4 == 0:
            service.record([make_click("other", get_item_ids(page)[-1], request_id=page["request_id"])])

    monkeypatch.setattr(POOL_TTL, float("inf"))
    request_count = 3000
    served_pages = []
    for _ in range(request_count):
        service.recommend("p0", 5, scene="custom", shown=served_pages.append)

    draw_counts = Counter((page.items[-1], page.propensities[-1]) for page in served_pages)
    # Each item has the same propensity in every request.
    assert len(draw_counts) == len({item for item, _ in draw_counts})
    assert sum(propensity for _, propensity in draw_counts) == pytest.approx(1, abs=0.01)
    for (_, propensity), draw_count in draw_counts.items():
        standard_deviation = (request_count * propensity * (1 - propensity)) ** 0.5
        assert abs(draw_count - request_count * propensity) < 4 * standard_deviation + 2


def test_impressions_record_position_and_propensity(live, run_cli):
    assert "No recommendations" in run_cli("impressions", "-w", "shop").stdout
    first_page = live.recommend("p0", shown=live.log)
    second_page = live.recommend("p0", cursor=first_page["next"], shown=live.log)

    impressions = live.impressions().to_pydict()
    assert impressions["item"] == get_item_ids(first_page) + get_item_ids(second_page)
    assert impressions["position"] == list(range(1, 21))
    # The last of the 10 slots on each page is an exploration slot.
    assert impressions["explored"] == ([False] * 9 + [True]) * 2
    assert [propensity < 1 for propensity in impressions["propensity"]] == impressions["explored"]
    assert live.profile("p0")["live_events"] == 0

    live.record([make_click("p0", get_item_ids(first_page)[-1])])
    assert run_cli("impressions", "-w", "shop", "--json").json == [
        {"scene": "home", "explored": False, "shown": 18, "answered": 0},
        {"scene": "home", "explored": True, "shown": 2, "answered": 1},
    ]
    assert run_cli("impressions", "-w", "shop", "-o", "impressions.csv").exit_code == 0


def test_click_is_attributed_once_to_page_with_its_request_id(shop, live):
    page = live.recommend("p0", shown=live.log)
    live.recommend("p0", shown=live.log)
    request_id = page["request_id"]
    top_item, *_, explored_item = get_item_ids(page)
    clicked_items = (top_item, explored_item, explored_item, "not-on-page")
    live.record([make_click("p0", item, request_id=request_id) for item in clicked_items])

    assert get_attributed_impressions(live) == [(request_id, top_item), (request_id, explored_item)]
    exploration_counts = shop._directory.event_queue.read_exploration_counts()
    assert [(item, clicks) for item, _, clicks in exploration_counts if clicks] == [(explored_item, 1)]


def test_click_without_request_id_is_attributed_within_30_minutes(live, monkeypatch):
    served_at = datetime.now(UTC) - timedelta(hours=1)
    with monkeypatch.context() as patch:
        patch.setattr(
            "limner.serving.service.get_current_time_us", lambda: get_current_time_us() - MICROSECONDS_PER_HOUR
        )
        page = live.recommend("p0", shown=live.log)
    items = get_item_ids(page)
    too_early, in_window, too_late = (served_at + timedelta(minutes=minutes) for minutes in (-1, 29, 32))

    live.record(
        [
            make_click("p0", items[0], time=too_early),
            make_click("p0", items[1], time=in_window),
            make_click("p0", items[2], time=too_late),
        ]
    )
    live.record([make_click("p1", items[3], time=in_window)])
    live.record([make_click("p0", items[4], time=in_window, action=action) for action in ("impression", "dislike")])
    assert get_attributed_impressions(live) == [(page["request_id"], items[1])]


def test_thompson_sampling_finds_best_new_item_and_earns_most_clicks(tmp_path):
    build_simulation_workspace(tmp_path / "shop", new_item_count=10)
    exploit, uniform, thompson = (
        simulate_visits(tmp_path / "shop", policy, seed=0, visit_count=800, new_item_count=10)
        for policy in ("exploit", "random", "thompson")
    )
    assert exploit.best_item_impression_count == 0
    assert thompson.best_item_impression_count > 3 * uniform.best_item_impression_count
    assert thompson.click_count > max(exploit.click_count, uniform.click_count)
