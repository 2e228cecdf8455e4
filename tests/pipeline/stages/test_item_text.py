"""The text stage of a build: renaming, the as-of time, and logs without text."""

import pandas as pd
import pytest

from limner.errors import ConfigurationError
from tests.support.label_checks import build_workspace

TITLES = ["Travel Mug", "Coffee Mug", "Vanilla Candle", "Pillar Candle", "POSTAGE"]


def create_log(titles, time):
    items = [f"sku{index}" for index in range(len(titles))]
    return pd.DataFrame({"user": "u1", "item": items, "title": titles, "time": time, "action": "purchase"})


def get_topics(workspace):
    return workspace.items()["topic"].to_pylist()


def test_topics_are_renamed_and_unknown_names_are_reported():
    workspace = build_workspace(create_log(TITLES, "2024-01-01"), timezone="UTC")
    assert get_topics(workspace) == ["Mug", "Mug", "Candle", "Candle", None]
    config_path = workspace.path / "limner.toml"
    config_text = config_path.read_text()
    config_path.write_text(f'{config_text}\n[topics]\nmug = "Drinkware"\nLamp = "Lighting"\n')
    notes = workspace.build().notes
    assert get_topics(workspace) == ["Drinkware", "Drinkware", "Candle", "Candle", None]
    assert any("topics that do not exist: Lamp." in note for note in notes)

    config_path.write_text(f'{config_text}\n[topics]\nMug = "Cups|Mugs"\n')
    with pytest.raises(ConfigurationError, match='"Mug" cannot be renamed'):
        workspace.build()


def test_rules_accept_the_original_name_of_a_renamed_topic():
    log = create_log(TITLES[:4], "2024-01-01").assign(user=["u1", "u1", "u2", "u3"])
    workspace = build_workspace(log, timezone="UTC")
    workspace.save_audience("mugs", "did purchase of topic 'Mug'")
    with (workspace.path / "limner.toml").open("a") as config_file:
        config_file.write('\n[topics]\nmug = "Drinkware"\n[labels.has_mug]\nrule = "@mugs"\n')
    workspace.build()
    for rule in ("@mugs", "has_mug", "interests has 'Mug'", "top_topics has 'MUG'", "top_topics has 'Drinkware'"):
        assert len(workspace.audience(rule)) == 1, rule


def test_chinese_topics_are_named_after_the_product_and_not_a_brand_or_quality():
    templates = ["花西子{}口红", "完美日记{}口红", "皇家{}猫粮", "网易{}猫粮", "{}结团猫砂", "除臭{}猫砂"]
    titles = [template.format(quality) for template in templates for quality in ("天然", "清爽")]
    workspace = build_workspace(create_log(titles, "2024-01-01"), timezone="UTC")
    items = workspace.items().to_pylist()
    assert [item["topic"] for item in items] == [item["title"][-2:] for item in items]


def test_interests_omit_colors():
    titles = ["Red Vintage Mug", "Red Vintage Candle", "Red Vintage Lamp", "Mug", "Candle", "Lamp"]
    log = create_log(titles, "2024-01-01").assign(user=["u1"] * 3 + ["u2"] * 3)
    workspace = build_workspace(log, timezone="UTC")
    assert len(workspace.audience("keyword_interests has 'red' and interests has 'vintage'")) == 1
    assert len(workspace.audience("interests has 'red'")) == 0


def test_past_build_sees_no_later_title_and_leaves_the_topics_of_later_builds():
    later_log = create_log([*TITLES, "Desk Lamp", "Floor Lamp"], "2024-01-10")
    workspace = build_workspace(create_log(TITLES, "2024-01-01"), later_log, timezone="UTC")
    expected_topics = ["Mug", "Mug", "Candle", "Candle", None, "Lamp", "Lamp"]
    assert get_topics(workspace) == expected_topics
    workspace.build(as_of="2024-01-05")
    assert get_topics(workspace) == expected_topics[:5]
    workspace.ingest(pd.DataFrame({"item": ["sku5", "sku6"], "title": ["Lamp, Desk", "Floor Light"]}), "items")
    workspace.build()
    assert get_topics(workspace)[5] == "Lamp"


def test_log_without_text_is_not_analyzed(monkeypatch):
    monkeypatch.delattr("limner.pipeline.stages.item_text._collect_item_text")
    workspace = build_workspace(create_log(TITLES, "2024-01-01").drop(columns="title"), timezone="UTC")
    assert "topic" not in workspace.items().column_names
