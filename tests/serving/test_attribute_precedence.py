"""The latest write of an item or user attribute wins, whether it came from a file or from the service."""

import random

import pyarrow as pa

import limner
from limner.pipeline.compaction import compact_event_queue
from limner.storage.directory import WorkspaceDirectory
from tests.support.storefront import get_item_ids

IDS = {"items": ["i0", "i1"], "users": ["u0", "u1"]}
VALUES = {
    "items": {"category": ["red", "green", "blue"], "available": ["yes", "no"]},
    "users": {"plan": ["gold", "silver", "free"], "opted_out": ["yes", "no"]},
}
LOG_VALUES = {(item_id, "category"): "logged" for item_id in IDS["items"]}


def build_workspace():
    workspace = limner.Workspace("shop")
    users = ["u0", "u1", "u2", "u2", "u2", "u2"]
    workspace.ingest(pa.table({"user": users, "item": ["a", "a", "a", "b", "i0", "i1"], "category": ["logged"] * 6}))
    workspace.build(model="popular")
    return workspace


def assert_attributes(workspace, expected):
    """Check the service and the batch queries against `expected`, a dictionary by id and attribute name."""
    live = workspace.live()
    batch_items = workspace.recommend(["unknown"])["item"].to_pylist()
    for item_id in IDS["items"]:
        is_available = expected.get((item_id, "available")) != "no"
        page = live.recommend(scene="hot", categories=[expected[item_id, "category"]])
        assert (item_id in get_item_ids(page)) == (item_id in batch_items) == is_available
    for user_id in IDS["users"]:
        attributes = {name.lower(): value for name, value in workspace.profile(user_id)["attributes"].items()}
        assert attributes.get("plan") == expected.get((user_id, "plan"))
        is_personalized = expected.get((user_id, "opted_out")) != "yes"
        assert live.recommend(user_id)["personal"] == is_personalized
        assert ("a" not in workspace.recommend([user_id])["item"].to_pylist()) == is_personalized


def test_random_writes_match_dictionary():
    generator = random.Random(0)
    workspace = build_workspace()
    live = workspace.live()
    live.link(["u0", "u0@example.com"])
    directory = WorkspaceDirectory(workspace.path)
    writes = []  # The import number of a file, or None, and the values by id and attribute name.
    expected = dict(LOG_VALUES)  # A file, or its undo, takes effect at the next build.

    for step in range(1, 49):
        operation = "build" if step % 12 == 0 else generator.choice(["file", "http", "http", "compact", "undo", "file"])
        kind = generator.choice(list(IDS))
        entity_id = generator.choice(IDS[kind])
        attributes = {name: generator.choice([*values, ""]) for name, values in VALUES[kind].items()}
        values = {(entity_id, name): value for name, value in attributes.items() if value}
        attributes = {generator.choice([name, name.title()]): value for name, value in attributes.items()}
        file_writes = [write for write in writes if write[0]]
        if operation == "file":
            row = {kind[:-1]: entity_id, **attributes, "step": f"step {step}"}
            workspace.ingest(pa.Table.from_pylist([row]), kind)
            writes.append((workspace.imports()[-1].import_id, values))
        elif operation == "http":
            if kind == "items":
                live.update_items([{"item": entity_id, "attributes": attributes}])
            else:
                alias = generator.choice(["u0", "u0@example.com"]) if entity_id == "u0" else entity_id
                live.update_users([{"user": alias, "attributes": attributes}])
            writes.append((None, values))
            expected |= values
        elif operation == "compact":
            with directory.acquire_write_lock():
                compact_event_queue(directory)
        elif operation == "undo" and file_writes:
            write = generator.choice(file_writes)
            workspace.undo(write[0])
            writes.remove(write)
        elif operation == "build":
            workspace.build()
            expected = LOG_VALUES | {key: value for _, values in writes for key, value in values.items()}
        if operation in ("http", "build"):
            assert_attributes(workspace, expected)


def test_repeated_file_overrides_update_until_it_is_undone():
    workspace = build_workspace()
    catalog = pa.table({"item": ["i0"], "available": [True]})
    workspace.ingest(catalog, "items")
    workspace.live().update_items([{"item": "i0", "available": False, "category": "gifts", "brand": "Acme"}])
    workspace.ingest(catalog, "items")
    file_number = workspace.imports()[-1].import_id
    workspace.build()
    item = workspace.item("i0", who=False)
    assert (item["available"], item["category"], item["brand"]) == ("true", "gifts", "Acme")
    workspace.undo(file_number)
    workspace.build()
    assert workspace.item("i0", who=False)["available"] == "no"


def test_empty_opt_out_changes_nothing_online_or_in_batch(shop, live):
    live.opt_out("p0")
    live.update_users([{"user": "p0", "attributes": {"opted_out": ""}}])
    assert not live.recommend("p0")["personal"]
    assert shop.recommend(["p0"])["item"] == shop.recommend(["unknown"])["item"]
