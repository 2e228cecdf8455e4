"""No interface returns an unavailable item, a fee or an excluded item, and lists stay full without them."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pytest

import limner
from limner.analytics.report.contents import collect_report_contents
from limner.server.app import create_app
from tests.support.console_client import open_console
from tests.support.servers import serve_app
from tests.support.storefront import append_configuration, get_item_ids

# A size keeps a title distinct from the name of its topic, which describes past interest and is not an offer.
INELIGIBLE_TITLES = {"x-file": "Retired 2L", "x-http": "Exhausted 2L", "x-fee": "POSTAGE", "x-rule": "Petrol"}
INELIGIBLE_PATTERN = "|".join([*INELIGIBLE_TITLES, *INELIGIBLE_TITLES.values()])


def generate_orders():
    """Return orders of items from one of 3 groups of 6. Most orders in group 0 also have every ineligible item."""
    generator = np.random.default_rng(0)
    start_time = datetime.now(UTC) - timedelta(days=200)
    rows = []
    for user_index in range(90):
        group = user_index % 3
        for order_index in range(2):
            items = [f"ok-{group}{index}" for index in generator.choice(6, 2, replace=False)]
            if group == 0 and user_index > 6:
                items += INELIGIBLE_TITLES
            time = start_time + timedelta(days=int(generator.integers(199)))
            order = {"user": f"u{user_index}", "order": f"{user_index}-{order_index}", "time": time, "amount": 5.0}
            rows += [order | {"item": item, "title": INELIGIBLE_TITLES.get(item, item)} for item in items]
    return pa.Table.from_pylist(rows)


def test_no_interface_returns_ineligible_items(run_cli, monkeypatch):
    workspace = limner.Workspace("shop")
    items = pa.table({"item": ["x-file", "x-rule"], "Available": ["FALSE", None], "kind": [None, "fuel"]})
    workspace.ingest_all(generate_orders(), {"items": items}, exclude_items="kind=fuel")
    workspace.build(model="item-cf")
    live = workspace.live()
    assert "x-http" in workspace.recommend(["u0"], 3)["item"].to_pylist()
    live.update_items([{"item": "x-http", "available": False}])  # No build follows.
    search_results = [*INELIGIBLE_TITLES, "ok-00"]

    full_lists = [
        workspace.recommend(["u0"], 2),
        workspace.recommend(["unknown"], 2),
        workspace.recommend(history=["ok-00"], n=2),
        workspace.recommend(["u0"], 2, model="popular"),
        workspace.similar_items(["ok-00"], 2),
        workspace.hot(2),
    ]
    assert [len(table) for table in full_lists] == [2] * len(full_lists)
    tables = [*full_lists, workspace.recommend(), workspace.similar_items(), workspace.rules()]
    tables += [workspace.rules(min_confidence=0.3, all_rules=True), workspace.bought_together(["ok-00"])]
    outputs = [table.to_pylist() for table in tables]
    outputs += [
        workspace.item("ok-00", who=False)["together"],
        live.related("ok-00"),
        live.rerank("u0", search_results),
    ]
    outputs += [live.recommend("u0", 50, scene=scene, items=["ok-00"]) for scene in workspace.scenes()]

    for command in ("recommend u0", "similar ok-00", "rules", "items", "scene home u0"):
        result = run_cli(*command.split(), "-w", "shop")
        assert result.exit_code == 0, result.stderr
        outputs.append(result.stdout)
    for command in ("recommend --all", "similar", "rules"):
        assert run_cli(*command.split(), "-w", "shop", "-o", "export.csv").exit_code == 0
        outputs.append(Path("export.csv").read_text())

    monkeypatch.setenv("LIMNER_API_KEY", "key")
    headers = {"Authorization": "Bearer key"}
    with serve_app(create_app(workspace)) as url, httpx.Client(base_url=url, headers=headers) as client:
        paths = ["users/u0/recommendations", "items/ok-00/similar", "items/ok-00/bought-together"]
        outputs += [client.get(f"/v1/{path}").raise_for_status().text for path in paths]
        outputs.append(client.post("/v1/recommendations", json={"history": ["ok-00"]}).raise_for_status().text)
        outputs.append(client.post("/v1/rerank", json={"items": search_results}).raise_for_status().text)
    with open_console(workspace) as console:
        paths = ["/", "/items", "/items?view=rules", "/recommenders?view=preview&scene=home&id=u0"]
        outputs += [console.open_page(path).response.text for path in paths]
    for output in outputs:
        assert not re.findall(INELIGIBLE_PATTERN, str(output)), output

    # The build notes and the sample users' own purchases name ineligible items, but the lists do not.
    contents = collect_report_contents(workspace, live.state.profiles)
    for table in (contents.popular_items, contents.association_rules, contents.sample_recommendations.select(["item"])):
        assert len(table)
        assert not re.findall(INELIGIBLE_PATTERN, str(table.to_pylist()))
    # An ineligible item can still be looked up, be exported with the catalog, and have alternatives.
    assert workspace.hot(containing="Exhausted")["item"].to_pylist() == ["x-http"]
    assert run_cli("items", "-w", "shop", "-o", "items.csv").exit_code == 0
    assert "x-http" in Path("items.csv").read_text()
    assert len(workspace.similar_items(["x-http"], 3)) == 3

    live.update_items([{"item": "x-file", "available": True}, {"item": "x-fee", "available": True}])
    assert {"x-file", "x-fee"} <= set(workspace.similar_items(["ok-00"])["similar"].to_pylist())
    assert {"x-file", "x-fee"} <= set(get_item_ids(live.related("ok-00")))


def test_log_without_workspace_has_no_fees_in_rules_or_recommendations(run_cli):
    orders = generate_orders()
    limner.export(orders, "orders.parquet")
    assert "x-file" in str(limner.rules(orders).to_pylist())
    assert "x-fee" not in str(limner.rules(orders).to_pylist())
    recommendations = run_cli("recommend", "u0", "--from", "orders.parquet", "--model", "popular").stdout
    assert "x-file" in recommendations
    assert "x-fee" not in recommendations


def test_items_added_since_build_can_be_fees_or_excluded(shop, live):
    config_path = shop.path / "limner.toml"
    config_path.write_text(config_path.read_text().replace('"postage"', '"postage", "kind=fuel", "gift*"'))
    updates = [{"item": "a", "title": "运费"}, {"item": "b", "attributes": {"Kind": "fuel"}}, {"item": "c"}]
    live.update_items([*updates, {"item": "d", "attributes": {"Available": False}}])
    assert set(get_item_ids(live.recommend(scene="new"))) == {"c", "n0", "n1", "n2"}
    assert get_item_ids(live.rerank(None, ["a", "b", "c", "d", "gift-card", "unknown"])) == ["c", "unknown"]


def test_candidate_lists_stay_full_if_most_items_are_unavailable():
    """User 0 has only `seed`. Item k has 151 - k of the 151 other users, who all have `seed`, so it ranks k-th."""
    rows = [{"user": f"u{user}", "item": f"i{k:03}"} for k in range(150) for user in range(1, 152 - k)]
    rows += [{"user": f"u{user}", "item": "seed"} for user in range(152)]
    items = pa.table({"item": [f"i{k:03}" for k in range(140)], "available": [False] * 140})
    workspace = limner.Workspace("shop")
    workspace.ingest_all(pa.Table.from_pylist(rows), {"items": items})
    workspace.build(model="popular")
    append_configuration(workspace, "[scenes.plain]\nfallbacks = []")
    live = workspace.live()
    expected_items = [f"i{k}" for k in range(140, 150)]
    assert get_item_ids(live.recommend("u0", scene="plain")) == get_item_ids(live.related("seed")) == expected_items
    live.update_items([{"item": "i003", "available": True}])
    assert get_item_ids(live.recommend("u0", 2, scene="plain")) == ["i003", "i140"]


@pytest.mark.parametrize(
    ("scene_toml", "expected_items"),
    [
        ('exclude = ["g0", "unknown"]\npins = ["t1", "n0", "b0"]', ["t1", "b0", "t0"]),
        ('categories = ["Tea"]', ["t0", "t1"]),
    ],
)
def test_rerank_applies_scene_rules(shop, live, scene_toml, expected_items):
    append_configuration(shop, f"[scenes.search]\n{scene_toml}")
    assert get_item_ids(live.rerank(None, ["t0", "g0", "unknown", "b0", "t1"])) == expected_items
