"""Queued events count exactly once before, during and after the builds that compact them."""

import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import limner
from limner.labels.registry import FACT_LABELS
from limner.serving.label_overlay import select_live_labels
from limner.storage.catalog import Catalog
from tests.serving.amounts import IMPORTED_SPEND, PURCHASE_AMOUNT
from tests.support.storefront import (
    build_storefront,
    generate_events,
    get_item_prefixes,
    get_purchased_items,
    make_click,
    make_purchase,
)

IMPORTED_EVENT_COUNT = len(generate_events())


def get_spend(workspace, user="p0"):
    return workspace.profile(user)["labels"]["spend"]


def raise_disk_full(*_args, **_kwargs):
    raise OSError("the disk is full")


def test_events_before_during_and_after_builds_count_once(shop, live, monkeypatch):
    other_workspace = limner.Workspace("shop")
    original_fit = limner.models.ItemCF.fit_interactions
    receipts = []

    def record_purchase():
        receipts.append(live.record([make_purchase("p0")]))
        assert get_spend(other_workspace) == IMPORTED_SPEND + PURCHASE_AMOUNT * len(receipts)

    def record_purchase_and_fit(*args):
        record_purchase()
        return original_fit(*args)

    monkeypatch.setattr(limner.models.ItemCF, "fit_interactions", record_purchase_and_fit)
    build_count = 3
    for _ in range(build_count):
        record_purchase()
        # The purchase that arrives during the build is not in its snapshot.
        assert shop.build().event_count == IMPORTED_EVENT_COUNT + len(receipts) - 1
        assert get_spend(other_workspace) == IMPORTED_SPEND + PURCHASE_AMOUNT * len(receipts)
    assert len(receipts) == 2 * build_count  # One purchase before each build, and one during it.


def test_retried_event_counts_once_after_two_builds(shop, live):
    event = make_purchase("p0", event_id="e1")
    assert live.record([event, event]) == {"accepted": 1, "duplicates": 1, "ignored": 0}
    shop.build()
    shop.build()
    assert limner.Workspace("shop").live().record([event])["duplicates"] == 1
    assert get_spend(shop) == IMPORTED_SPEND + PURCHASE_AMOUNT


@pytest.mark.parametrize(
    "failing_function",
    [
        "limner.storage.catalog.Catalog.update_import",
        "limner.pipeline.compaction.sync_to_disk",
        "limner.pipeline.stages.registry.mine_rules",
    ],
)
def test_failed_compaction_or_build_loses_and_duplicates_nothing(shop, live, monkeypatch, failing_function):
    monkeypatch.setattr("limner.pipeline.compaction._MAX_EVENTS_PER_PART", 2)
    live.record([make_purchase("p0")] * 3)
    live.update_users([{"user": "p0", "attributes": {"plan": "gold"}}])
    with monkeypatch.context() as patch:
        patch.setattr(failing_function, raise_disk_full)
        with pytest.raises(OSError, match="full"):
            shop.build()
    live.record([make_purchase("p0")])
    assert get_spend(shop) == IMPORTED_SPEND + 4 * PURCHASE_AMOUNT
    assert shop.build().event_count == IMPORTED_EVENT_COUNT + 4
    assert get_spend(shop) == IMPORTED_SPEND + 4 * PURCHASE_AMOUNT
    assert shop.profile("p0")["attributes"]["plan"] == "gold"


def test_failure_before_first_live_import_is_cataloged_duplicates_nothing(shop, live, monkeypatch):
    live.record([make_purchase("p0")])
    with monkeypatch.context() as patch:
        patch.setattr(Catalog, "replace_imports", raise_disk_full)
        with pytest.raises(OSError, match="full"):
            shop.build()
    assert shop.build().event_count == IMPORTED_EVENT_COUNT + 1


@pytest.mark.parametrize("model", ["item-cf", "auto"])
def test_log_without_times_accepts_timestamped_live_events(model):
    untimed_events = [{"user": event["user"], "item": event["item"]} for event in generate_events()]
    shop = build_storefront("shop", untimed_events, model)
    live = shop.live()
    live.record([make_click("p0", "g1"), make_click("new", "b1"), make_click("new", "b2")])
    assert live.profile("new")["live_events"] == 2
    assert shop.build().event_count == IMPORTED_EVENT_COUNT + 3
    live.record([make_click("p0", "g2")])
    assert live.profile("p0")["live_events"] == 1
    assert get_item_prefixes(live.recommend("p3", 4)) == {"t"}
    assert get_item_prefixes(live.recommend("new", 4)) == {"b"}


def test_outlier_live_events_stay_queued_and_do_not_move_as_of_time():
    shop = build_storefront("shop", generate_events(days_ago=400))
    original_as_of = shop.manifest.as_of
    shop.live().record(
        [make_purchase(None, device="d1"), make_purchase("p0", device="d1"), make_purchase("new", device="d2")]
    )
    for _ in range(2):
        assert shop.build().as_of == original_as_of
        assert get_spend(shop, "p0") == get_spend(shop, "device:d1") == IMPORTED_SPEND + 2 * PURCHASE_AMOUNT
        assert get_spend(shop, "new") == get_spend(shop, "device:d2") == PURCHASE_AMOUNT


def test_export_that_repeats_live_events_duplicates_nothing(shop, live):
    event_time = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=5)
    live_events = [
        make_purchase("p0", order="x1", action="purchase", time=event_time),
        make_click("p0", "g1", time=event_time),
    ]
    live.record(live_events)
    shop.build()
    export = [*generate_events(), *live_events, make_purchase("p0", order="x2", action="purchase", time=event_time)]
    shop.ingest(pa.Table.from_pylist(export), columns={"amount": "amount"})
    assert shop.build().event_count == IMPORTED_EVENT_COUNT + 3
    assert get_spend(shop) == IMPORTED_SPEND + 2 * PURCHASE_AMOUNT


def test_undo_removes_file_import_but_rejects_live_import(shop, live, run_cli):
    live.record([make_purchase("p0")])
    shop.build()
    event_imports = [record for record in shop.imports() if record.kind == "events"]
    live_import = next(record for record in event_imports if record.last_sequence)
    file_import = next(record for record in event_imports if not record.last_sequence)

    rejected = run_cli("imports", "--undo", live_import.import_id, "-w", "shop")
    assert rejected.exit_code == 2
    assert "only copy" in rejected.stderr
    assert run_cli("imports", "--undo", file_import.import_id, "-w", "shop").exit_code == 0
    assert shop.build().event_count == 1
    assert get_spend(shop) == PURCHASE_AMOUNT


def test_live_labels_equal_labels_of_full_rebuild(shop, live):
    random_generator = random.Random(1)
    now = datetime.now(UTC)
    users = ["p0", "p1", "p2", "idle", "new", "用户/甲"]
    items = ["t0", "g1", "b2", "n0", "unknown-item", *sorted(get_purchased_items("p0"))]
    event_templates = [
        {"action": "click", "campaign": "spring"},
        {"action": "view", "category": "TEA"},
        {"action": "impression"},
        {"action": "dislike"},
        {"action": "cancelled", "amount": 9},
        {"action": "favorite"},
        {"quantity": 2, "price": 3.5, "order": "x"},
        {"quantity": -1, "price": 3.5},
        {"amount": 4, "discount": 1, "payment": "card"},
    ]
    for user in users:
        live.record([make_click(user, "t1"), make_click(user, "t2"), make_purchase(user, "postage")])
        for template in event_templates + random_generator.choices(event_templates, k=6):
            item = random_generator.choice(items)
            event_time = now - timedelta(hours=random_generator.randrange(200))
            live.record([{"user": user, "item": item, "time": event_time, **template}])
    live_labels = {user: live.profile(user)["labels"] for user in users}

    shop.build()

    for user in users:
        rebuilt_profile = shop.profile(user)
        assert rebuilt_profile["live_events"] == 0
        for name in select_live_labels(FACT_LABELS):
            expected = rebuilt_profile["labels"][name]
            if isinstance(expected, float):
                expected = pytest.approx(expected, rel=1e-3)
            assert live_labels[user][name] == expected, name
