"""Built-in and configured scenes, pagination, explanations and reranking."""

from collections import Counter

import pyarrow as pa
import pytest

import limner
from limner.common.i18n import Renderer
from limner.errors import ConfigurationError, InvalidParameterError
from tests.serving.amounts import IMPORTED_SPEND, PURCHASE_AMOUNT
from tests.support.console_client import open_console
from tests.support.storefront import (
    ITEMS,
    NEW_ITEMS,
    append_configuration,
    build_storefront,
    generate_events,
    get_item_ids,
    get_item_prefixes,
    get_purchased_items,
    make_click,
    make_purchase,
)

TEA_ITEMS = {item for item in ITEMS if item.startswith("t")}
GEAR_ITEMS = {item for item in ITEMS if item.startswith("g")}
BOOK_ITEMS = {item for item in ITEMS if item.startswith("b")}


def recommend_with_custom_scene(workspace, scene_toml, user="p0", n=10, **options):
    append_configuration(workspace, f"[scenes.custom]\n{scene_toml}")
    return workspace.live().recommend(user, n, scene="custom", **options)


def test_default_scenes_return_documented_items(live):
    def recommend_items(scene, user="p0", n=2, **options):
        return set(get_item_ids(live.recommend(user, n, scene=scene, **options)))

    purchased_items = get_purchased_items("p0")
    assert recommend_items("home") < TEA_ITEMS
    assert recommend_items("buy-again", n=10) == purchased_items
    assert recommend_items("buy-again", None) == set()
    assert recommend_items("discover") < TEA_ITEMS - purchased_items
    assert purchased_items < recommend_items("win-back", n=10) <= TEA_ITEMS
    assert recommend_items("welcome", "idle") < TEA_ITEMS
    assert recommend_items("new", n=10) == set(NEW_ITEMS)
    for scene in ("item", "cart"):
        assert recommend_items(scene, items=["g1", "g2"]) < GEAR_ITEMS - {"g1", "g2"}

    user_item_pairs = {(event["user"], event["item"]) for event in generate_events()}
    user_counts = Counter(item for _, item in user_item_pairs)
    ranked_items = get_item_ids(live.recommend(n=len(ITEMS), scene="hot"))
    assert user_counts[ranked_items[0]] == max(user_counts.values())
    assert user_counts[ranked_items[len(ITEMS) - 1]] == min(user_counts.values())


def test_source_with_highest_weight_ranks_first(shop):
    page = recommend_with_custom_scene(shop, "sources = {new = 3, model = 1}", n=3)
    assert set(get_item_ids(page)) == set(NEW_ITEMS)


def test_scene_and_request_filters_apply_to_exploration_slots(shop):
    scene_toml = 'categories = ["Gear", "books"]\nexclude = ["b0"]\nexplore = 0.5'
    page = recommend_with_custom_scene(shop, scene_toml, n=40, categories=["books", "tea"], exclude=["b1", "n0"])
    assert sorted(get_item_ids(page)) == sorted([*BOOK_ITEMS - {"b0", "b1"}, "n1", "n2"])


def test_pinned_items_come_first_then_boosted_items(shop):
    scene_toml = 'sources = ["hot"]\npins = ["n1", "unknown-item"]\nboosts = {"category:gear" = 30, b3 = 1000}'
    results = recommend_with_custom_scene(shop, scene_toml, n=6)["items"]
    assert get_item_ids(results[:2]) == ["n1", "b3"]
    assert get_item_prefixes(results[2:]) == {"g"}
    scores = [result["score"] for result in results]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("rule", "expected_text"),
    [
        ('pins = ["t10x"]', 'pins names "t10x", which is not the id of an item. Did you mean "t10"?'),
        ('exclude = ["G1"]', 'exclude names "G1", which is not the id of an item. Did you mean "g1"?'),
        ('categories = ["Boks"]', 'the category "boks", which no item has. Did you mean "books"?'),
        ('boosts = {"category:gaer" = 2}', 'Did you mean "gear"?'),
        ('boosts = {"brand:Acme" = 2}', 'The key of a boost is an item id or "category:NAME".'),
    ],
)
def test_rule_that_names_nothing_is_reported_and_service_keeps_running(
    shop, live, run_cli, caplog, rule, expected_text
):
    append_configuration(shop, f"[scenes.custom]\n{rule}")
    assert len(live.recommend("p0")["items"]) == 10
    assert expected_text in caplog.text
    for arguments in (["custom"], []):
        result = run_cli("scene", *arguments, "-w", "shop")
        assert result.exit_code == 2
        assert expected_text in " ".join(result.stderr.split())


def test_console_preview_shows_rule_that_names_nothing(shop):
    append_configuration(shop, '[scenes.home]\npins = ["t10x"]')
    with open_console(shop) as console:
        assert 'Did you mean "t10"?' in console.open_page("/recommenders", view="preview", scene="home").text


def test_rule_stays_valid_after_its_item_leaves_catalog(shop, live):
    append_configuration(shop, '[scenes.custom]\npins = ["seasonal", "queued"]')
    shop.ingest(pa.table({"item": ["seasonal"], "title": ["Seasonal"]}), "items")
    assert any('pins names "queued"' in note for note in shop.build().notes)
    with pytest.raises(ConfigurationError, match="queued"):
        live.validate_scenes()
    shop.undo(shop.imports()[-1].import_id)
    live.update_items([{"item": "queued"}])
    live.validate_scenes()
    for _ in range(2):
        assert not any("pins" in note for note in shop.build().notes)
    live.validate_scenes()
    assert get_item_ids(live.recommend("p0", 1, scene="custom")) == ["queued"]


def test_rules_are_valid_in_empty_workspace():
    workspace = limner.Workspace("empty")
    workspace.create()
    append_configuration(workspace, '[scenes.home]\npins = ["future"]')
    workspace.live().validate_scenes()
    assert workspace.live().recommend()["items"] == []


def test_overriding_built_in_scene_keeps_its_other_keys(shop):
    append_configuration(shop, '[scenes.home]\npins = ["n1"]\n[scenes.welcome]\nexplore = 0')
    shop.save_audience("all", "everyone")  # Rewrites the file.
    home, welcome = (shop.scenes()[name] for name in ("home", "welcome"))
    assert (home.pins, home.explore, home.fallbacks) == (["n1"], 0.1, ["attributes", "featured", "hot"])
    assert (welcome.explore, welcome.sources) == (0, ["attributes"])
    assert "fallbacks" not in (shop.path / "limner.toml").read_text()


def test_exploration_slot_count_rounds_half_up(shop, live):
    live.update_items([{"item": f"new{index}"} for index in range(20)])
    page = recommend_with_custom_scene(shop, "explore = 0.29", n=50)
    assert sum(result["source"] == "explore" for result in page["items"]) == 15  # 50 * 0.29 = 14.5


def test_event_with_tag_defaults_to_tag_action(live):
    live.record([{"user": "new", "item": "t0", "tag": "green"}])
    assert live.get_timeline("new")["action"].to_pylist() == ["tag"]


def test_category_cap_applies_to_exploration_slots(shop, live):
    append_configuration(shop, "[scenes.custom]\nmost_a_category = 2\nexplore = 0.5")
    for _ in range(30):
        items = get_item_ids(live.recommend("p0", 6, scene="custom"))
        # The new items are books.
        assert Counter(item[0].replace("n", "b") for item in items) == {"t": 2, "g": 2, "b": 2}


def test_fallbacks_fill_remaining_slots_in_order(shop):
    page = recommend_with_custom_scene(shop, 'sources = ["again"]\nfallbacks = ["new", "hot"]', user=None, n=5)
    assert [result["source"] for result in page["items"]] == ["new"] * len(NEW_ITEMS) + ["hot"] * 2


def test_audience_rule_selects_another_scene(shop, live):
    append_configuration(shop, "[scenes.custom]\naudiences = {'gender = male' = 'new'}")
    served_scenes = [live.recommend(user, scene="custom")["scene"] for user in ("p0", "p1", None)]
    assert served_scenes == ["custom", "new", "custom"]


@pytest.mark.parametrize(
    "invalid_toml", ["[scenes.bad", "[scenes.bad]\nexplore = 7", "[scenes.bad]\naudiences = {'x >' = 'hot'}"]
)
def test_invalid_configuration_keeps_last_valid_one(shop, live, invalid_toml):
    expected_page = recommend_with_custom_scene(shop, 'pins = ["n1"]')
    config_path = shop.path / "limner.toml"
    valid_toml = config_path.read_text()

    append_configuration(shop, invalid_toml)
    assert get_item_ids(live.recommend("p0", scene="custom")) == get_item_ids(expected_page)
    live.record([make_purchase("p0")])
    assert live.profile("p0")["labels"]["spend"] == IMPORTED_SPEND + PURCHASE_AMOUNT

    config_path.write_text(valid_toml.replace("n1", "n2"))
    assert get_item_ids(live.recommend("p0", scene="custom"))[0] == "n2"


def test_new_snapshots_are_loaded_despite_invalid_scene(shop, live):
    append_configuration(shop, "[scenes.bad]\naudiences = {everyone = 'missing'}")
    live.record([make_purchase("p0")])
    shop.build()
    shop.build()
    assert live.profile("p0")["labels"]["spend"] == IMPORTED_SPEND + PURCHASE_AMOUNT


def test_pagination_has_no_repeats_or_gaps_across_workers_events_and_builds(shop, live):
    workers = [live, limner.Workspace("shop").live()]
    returned_items = []
    cursor = None
    while not returned_items or cursor:
        page = workers[len(returned_items) % 2].recommend("p0", 5, scene="discover", cursor=cursor)
        returned_items += get_item_ids(page)
        cursor = page["next"]
        if len(returned_items) == 10:
            live.record([make_click("p0", returned_items[-1]), make_click("p1", "t3")])
            shop.build()
    assert len(returned_items) == len(set(returned_items))
    assert set(returned_items) - set(NEW_ITEMS) == set(ITEMS) - get_purchased_items("p0")


def test_two_pages_equal_one_page_of_double_size(live):
    first_page = live.recommend("p0", 7, scene="win-back")
    second_page = live.recommend("p0", 7, scene="win-back", cursor=first_page["next"])
    double_page = live.recommend("p0", 14, scene="win-back")
    assert get_item_ids(first_page) + get_item_ids(second_page) == get_item_ids(double_page)


@pytest.mark.parametrize(
    ("parameter", "value", "expected_text"), [("cursor", "é", "cursor"), ("n", 0, "200"), ("scene", "hom", "home")]
)
def test_invalid_request_names_parameter_and_fix(live, parameter, value, expected_text):
    with pytest.raises(InvalidParameterError, match=expected_text) as raised:
        live.recommend("p0", **{parameter: value})
    assert (raised.value.parameter, raised.value.value) == (parameter, value)


def test_reason_names_source_item_in_both_languages(live):
    live.record([make_click("new", "b1")])
    reasons = [live.recommend(user, 1, explain=True)["items"][0]["reason"] for user in ("new", "idle", None)]
    assert reasons == ["related to B1", "liked by similar users", "popular"]
    assert list(map(Renderer("zh").render, reasons)) == ["与“B1”相关", "相似用户喜欢", "热门"]


def test_rerank_blends_personal_and_engine_scores(live):
    purchased_item = min(get_purchased_items("p0"))
    results = ["g0", "unknown-item", purchased_item]
    assert get_item_ids(live.rerank(None, results)) == results
    assert get_item_ids(live.rerank("p0", results, [1, 0.99, 0.98])) == [purchased_item, "g0", "unknown-item"]
    assert get_item_ids(live.rerank("p0", results, [100, 1, 2]))[0] == "g0"
    assert live.rerank("p0", []) == []


@pytest.mark.parametrize("columns", [["user", "time", "amount"], ["order", "item"], ["user", "item"]], ids=" ".join)
def test_log_without_items_users_or_times_can_be_served(columns):
    shop = limner.Workspace("shop")
    shop.ingest(pa.Table.from_pylist(generate_events()).select(columns))
    shop.build(model="popular")
    live = shop.live()
    live.record([make_purchase("new")])

    pages = {scene: live.recommend("p0", scene=scene, items=["t1"], explain=True) for scene in shop.scenes()}
    assert len(pages["home"]["items"]) == (10 if "item" in columns else 0)
    assert get_item_ids(live.rerank("new", ["x", "y"])) == ["x", "y"]
    assert live.profile("new")["labels"]["spend"] == PURCHASE_AMOUNT
    shop.build()
    assert live.profile("new")["labels"]["spend"] == PURCHASE_AMOUNT


def test_click_personalizes_popularity_model():
    live = build_storefront("shop", model="popular").live()
    live.record([make_click("new", "b1")])
    assert get_item_prefixes(live.recommend("new", 4)) == {"b"}


def test_scene_command_matches_python_interface(live, run_cli):
    def run_scene_command(*arguments):
        return run_cli("scene", *arguments, "-w", "shop")

    assert "win-back" in run_scene_command().stdout
    expected_page = live.recommend("p0", scene="cart", items=["g1", "g2"])
    page = run_scene_command("cart", "p0", "--item", "g1,g2", "--json").json
    assert get_item_ids(page) == get_item_ids(expected_page)
    assert "in the user's history" in run_scene_command("buy-again", "p0").stdout
    assert "no items to recommend" in run_scene_command("buy-again").stdout
    assert run_scene_command("hom").exit_code == 2
