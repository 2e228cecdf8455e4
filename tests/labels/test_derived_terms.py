"""Topics and keywords from item titles, in everything that otherwise uses categories and tags."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import limner
from limner.errors import InsufficientDataError, InvalidInputError, InvalidParameterError
from limner.models import Popular, TagSimple, load
from limner.server.app import create_app
from tests.support.label_checks import build_workspace, get_label_by_user, set_partition_size
from tests.support.servers import serve_app

THEMES = ("Christmas ornament", "garden planter", "咖啡 杯子")
VARIANTS = ("angel", "star", "robin", "owl", "fox", "bell", "tree", "moon")
TITLES = {f"i{t}{v}": f"{theme} {variant}" for t, theme in enumerate(THEMES) for v, variant in enumerate(VARIANTS)}
USER_COUNT = 60


def generate_log():
    """Return purchases in which user n buys four items of theme n % 3, each in one of two orders."""
    generator = np.random.default_rng(0)
    rows = [
        (f"u{user:02}", f"i{user % 3}{variant}", f"o{user}-{position % 2}", f"2024-03-0{1 + position % 2}", 5.0)
        for user in range(USER_COUNT)
        for position, variant in enumerate(generator.permutation(len(VARIANTS))[:4])
    ]
    log = pd.DataFrame(rows, columns=["user", "item", "order", "time", "amount"])
    return log.assign(action="purchase", title=log.item.map(TITLES))


def list_theme_users(theme_index):
    return [f"u{user:02}" for user in range(theme_index, USER_COUNT, 3)]


def list_members(workspace, rule):
    return workspace.audience(rule).members()["user"].to_pylist()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A shop with titles and no categories. Two items of the item file have no events."""
    items = pd.DataFrame({"item": ["cold", "sold-out"], "title": ["Garden planters XL", "Garden planter hedgehog"]})
    items["available"] = ["yes", "no"]
    return build_workspace(
        generate_log(), other_sources={"items": items}, parent_directory=tmp_path_factory.mktemp("titles")
    )


@pytest.fixture
def service(workspace):
    return limner.Workspace(shutil.copytree(workspace.path, "copy")).live()


def get_topic(workspace, item_id):
    return workspace.item(item_id, who=False)["topic"]


def test_topics_and_keywords_stand_in_for_categories(workspace):
    interests = get_label_by_user(workspace, "interests")
    for theme_index in range(3):
        topic = get_topic(workspace, f"i{theme_index}0")
        assert [user for user, terms in interests.items() if topic in terms] == list_theme_users(theme_index)
    labels = workspace.profile("u00")["labels"]
    christmas = get_topic(workspace, "i00")
    assert labels["top_topics"] == labels["purchase_preference"] == [christmas]
    assert set(labels["keyword_interests"][:2]) == {"christmas", "ornament"}
    assert f"likes {christmas}" in labels["cluster_name"]
    hot_topics = workspace.hot(100, topics=True).to_pylist()
    assert [row["people"] for row in hot_topics if row["kind"] == "topic"] == [USER_COUNT // 3] * 3


def test_results_are_independent_of_partition_count(workspace, monkeypatch):
    set_partition_size(monkeypatch, 100)
    partitioned = build_workspace(generate_log())
    rule = "did purchase of title contains owl and did purchase of keyword garden"
    assert list_members(partitioned, rule) == list_members(workspace, rule) != []
    assert get_label_by_user(partitioned, "top_keywords") == get_label_by_user(workspace, "top_keywords")


def test_supplied_categories_take_precedence():
    log = generate_log().assign(category=lambda log: np.where(log.item.str[1] == "0", "Seasonal", "Home"))
    titled = build_workspace(log)
    untitled = build_workspace(log.drop(columns="title"))
    for name in ("interests", "cluster_name", "purchase_preference"):
        assert get_label_by_user(titled, name) == get_label_by_user(untitled, name)
    assert titled.hot(topics=True).equals(untitled.hot(topics=True))
    rule = "interests has 'Seasonal'"
    assert titled.audience(rule).portrait().equals(untitled.audience(rule).portrait())
    assert list_members(titled, "did purchase of keyword christmas") == list_theme_users(0)
    with pytest.raises(InsufficientDataError, match="no keyword"):
        untitled.audience("did purchase of keyword christmas")


def test_rules_filter_events_by_topic_keyword_and_title(workspace):
    log = generate_log()
    for rule, theme_index in {
        f"did purchase of topic '{get_topic(workspace, 'i10')}' 4 times": 1,
        "did purchase of keyword 'Christmas'": 0,
        "did purchase of title contains 'CHRISTMAS ORN'": 0,
        "did 购买 标题包含 '咖啡'": 2,
        "did 购买 关键词 咖啡": 2,
    }.items():
        assert list_members(workspace, rule) == list_theme_users(theme_index), rule
    owl_buyers = set(log.user[log.title.str.contains("owl") & (log.time == "2024-03-02")])
    assert list_members(workspace, "did not purchase of title contains owl in 1 day") == sorted(
        set(log.user) - owl_buyers
    )
    assert list_members(workspace, "did purchase of title 'garden planter fox'") == sorted(log.user[log.item == "i14"])
    with pytest.raises(InvalidParameterError, match="christmas"):
        workspace.audience("did purchase of keyword 'chrismas'")


def test_audience_of_new_item_follows_its_text(workspace):
    assert sorted(workspace.audience_for("cold")["user"].to_pylist()) == list_theme_users(1)
    assert sorted(workspace.audience_for(keyword="christmas")["user"].to_pylist()) == list_theme_users(0)


def test_new_items_have_eligible_text_neighbors_at_once(workspace, service):
    garden_items = {f"i1{variant}" for variant in range(len(VARIANTS))}
    assert set(workspace.similar_items(["cold"], 20)["similar"].to_pylist()) == garden_items
    assert {entry["item"] for entry in service.related("cold", 20)} == garden_items

    service.update_items([{"item": "new", "title": "Owl planter"}, {"item": "newer", "title": "Owl planters"}])
    assert [entry["item"] for entry in service.related("new", 2)] == ["newer", "i13"]
    service.update_items([{"item": "newer", "available": False}])
    (best,) = service.recommend(n=1, scene="item", items=["new"], explain=True)["items"]
    assert (best["item"], best["reason"]) == ("i13", "related to Owl planter")


def test_live_profile_and_search_include_posted_items(workspace, service):
    service.update_items([{"item": "new", "title": "Christmas ornament sleigh"}, {"item": "i13", "title": "Trowel"}])
    service.record([{"user": "visitor", "item": item, "action": "view"} for item in ("new", "i00")])
    labels = service.profile("visitor")["labels"]
    assert labels["topic_interests"] == [get_topic(workspace, "i00")]
    assert "sleigh" in labels["top_keywords"]
    assert [entry["item"] for entry in service.search("sleighs christmas")] == ["new"]
    assert service.search("owl planter") == service.search("hedgehog") == []


def test_search_is_served_over_http(workspace, monkeypatch):
    monkeypatch.setenv("LIMNER_API_KEY", "admin-key")
    app = create_app(limner.Workspace(shutil.copytree(workspace.path, "copy")))
    with serve_app(app) as address:
        client = limner.Client(address, "admin-key")
        assert [entry["title"] for entry in client.search("杯子咖啡 & foxes")] == ["咖啡 杯子 fox"]
        with pytest.raises(InvalidInputError, match="200"):
            client.search("a" * 201)


def test_scene_caps_items_per_topic(workspace):
    copy = limner.Workspace(shutil.copytree(workspace.path, "copy"))
    with (copy.path / "limner.toml").open("a") as file:
        file.write('\n[scenes.varied]\nsources = ["new", "hot"]\nmost_a_category = 2\n')
    service = copy.live()
    service.update_items([{"item": f"i0-{index}", "title": "Christmas ornament"} for index in range(3)])
    themes = Counter(entry["item"][:2] for entry in service.recommend(scene="varied")["items"])
    assert themes == {"i0": 2, "co": 1, "i1": 1, "i2": 2}


def test_item_without_title_shows_its_most_specific_attribute():
    items = pd.DataFrame({"item": list(TITLES), "kind": list(TITLES.values()), "brand": ["National", "Private"] * 12})
    items["aisle"] = [f"Aisle {'ABC'[int(item_id[1])]}" for item_id in TITLES]
    workspace = build_workspace(generate_log().drop(columns="title"), other_sources={"items": items})
    assert workspace.titles()("i14") == "garden planter fox"
    assert workspace.item("i14", who=False)["title"] is None
    assert all(entry["title"] == TITLES[entry["item"]] for entry in workspace.live().recommend()["items"])
    assert workspace.hot(containing="foxes garden")["item"].to_pylist() == ["i14"]
    interests = get_label_by_user(workspace, "interests").values()
    assert all(terms and {"National", "Private"}.isdisjoint(terms) for terms in interests)
    assert not any("National" in name or "Private" in name for name in workspace.labels()["cluster_name"].to_pylist())
    assert {row["topic"] for row in workspace.hot(3, topics=True).to_pylist()}.isdisjoint({"National", "Private"})
    assert set(workspace.recommend(["u01"], 4, model="tag-tfidf")["item"].to_pandas().str[:2]) == {"i1"}


def test_tag_models_treat_keywords_as_tags():
    log = generate_log()
    model = TagSimple().fit(log)
    tagged_model = TagSimple().fit(log.assign(tag=log.title.str.lower().str.replace(" ", "|")))
    model.save("model.limner")
    expected = tagged_model.recommend()
    assert model.recommend().equals(expected)
    assert load("model.limner").recommend(history=log).equals(expected)
    assert model.recommend(history=["i00"]).equals(tagged_model.recommend(history=["i00"]))
    assert not len(Popular().fit_interactions(model.fit_result.interactions).fit_result.interactions.tags)


def test_evaluation_ignores_titles_of_test_period():
    log = generate_log()
    train, test = log[log.time < "2024-03-02"], log[log.time >= "2024-03-02"]
    retitled_test = pd.concat([test] * 3).assign(title="unrelated words")
    recalls = [
        limner.evaluate(train, ["tag-tfidf"], test=events, n=6)["recall"][0].as_py() for events in (test, retitled_test)
    ]
    assert recalls[0] == recalls[1] > 0.7  # Six random items of the 22 unseen ones have a recall of 0.27.
