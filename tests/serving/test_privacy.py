"""Erasure, opt-outs and masking apply to queued records as well as to snapshots."""

import pyarrow.parquet as pq
import pytest

import limner
from limner.errors import LimnerError
from tests.serving.amounts import IMPORTED_SPEND, PURCHASE_AMOUNT
from tests.support.storefront import build_storefront, generate_events, get_item_ids, make_click, make_purchase


def read_file_content(path):
    """Return a file's bytes, with a Parquet file decompressed."""
    return str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()


def find_files_containing(workspace, text):
    paths = (path for path in workspace.path.rglob("*") if path.is_file())
    return [path.name for path in paths if text.encode() in read_file_content(path).lower()]


def has_profile(workspace, user):
    try:
        return bool(workspace.profile(user))
    except LimnerError:
        return False


@pytest.mark.parametrize(
    ("user", "erased_id", "build_first", "wait"),
    [
        ("annabel", "annabel", False, True),
        ("annabel", "annabel", True, False),
        ("annabel", "annabels-tablet", False, False),
        ("Annabel@Example.com", "annabel@example.COM", False, True),
        ("annabel@example.com", "device:annabels-tablet", True, True),
    ],
)
def test_erased_user_is_in_no_response_and_no_file(shop, live, user, erased_id, build_first, wait):
    live.record([make_purchase(user, event_id="e1")])
    if build_first:
        shop.build()
    live.record([{"device": "annabels-tablet", "item": "t1"}, make_click(user, "t2", device="annabels-tablet")])
    live.update_users([{"user": user, "attributes": {"city": "annabelton"}}])
    live.link([user, "annabel-at-work"])
    linked_ids = [user, "device:annabels-tablet", "annabel-at-work"]
    for linked_id in linked_ids:
        assert live.recommend(linked_id, shown=live.log)["personal"]

    assert len(limner.Workspace("shop").forget(erased_id, wait)) == len(linked_ids)

    assert live.record([make_click(user, "t3"), {"device": "annabels-tablet", "item": "t3"}])["ignored"] == 2
    assert live.update_users([{"user": user}])["ignored"] == 1
    for linked_id in linked_ids:
        assert not has_profile(shop, linked_id)
        assert not live.recommend(linked_id, shown=live.log)["personal"]
    assert set(live.impressions()["user"].to_pylist()) == {None}
    if not wait:
        shop.build()
    assert find_files_containing(shop, "annabel") == []
    assert not any(has_profile(shop, linked_id) for linked_id in linked_ids)


@pytest.mark.parametrize("build_first", [False, True])
def test_erasure_keeps_other_users_of_shared_device(shop, live, build_first, run_cli):
    live.record([make_purchase(None, device="family")])
    live.record([make_purchase("annabel", device="family")])
    if build_first:
        shop.build()
    live.record([make_purchase("p0", device="family")])

    rejected = run_cli("forget", "device:family", "-w", "shop")
    assert rejected.exit_code == 2
    assert "several" in rejected.stderr
    assert run_cli("forget", "annabel", "-w", "shop", "--json").json == {"erased_ids": {"user": 1}}
    assert shop.profile("p0")["labels"]["spend"] == IMPORTED_SPEND + PURCHASE_AMOUNT
    assert find_files_containing(shop, "annabel") == []


@pytest.mark.parametrize(
    ("opt_out_id", "opt_in_id"), [("p0", "device:d1"), ("device:d1", "p0"), ("ann@example.com", "p0")]
)
def test_opt_out_by_any_id_applies_before_and_after_build(shop, live, opt_out_id, opt_in_id):
    linked_ids = ["p0", "device:d1", "ann@example.com"]
    live.link(linked_ids)

    def collect_personalization_flags():
        cold_start_items = shop.recommend(["unknown-user"])["item"]
        is_batch_personalized = shop.recommend(["p0"])["item"] != cold_start_items
        return {is_batch_personalized, *(live.recommend(linked_id)["personal"] for linked_id in linked_ids)}

    for user, is_opted_out in ((opt_out_id, True), (opt_in_id, False)):
        live.opt_out(user, is_opted_out)
        assert collect_personalization_flags() == {not is_opted_out}
        shop.build()
        assert collect_personalization_flags() == {not is_opted_out}


def test_erasure_removes_anonymous_events_of_user_on_shared_device():
    shop = build_storefront("shop", generate_events(days_ago=400))
    live = shop.live()
    for user in ("annabel", "p0"):
        live.record([make_purchase(None, device="family")])
        live.record([make_purchase(user, device="family")])
    shop.forget("annabel")
    assert shop.profile("p0")["labels"]["spend"] == IMPORTED_SPEND + 2 * PURCHASE_AMOUNT
    assert find_files_containing(shop, "annabel") == []


def test_opt_out_extends_to_id_that_is_linked_later(shop, live):
    live.update_users([{"user": "p1", "attributes": {"opted_out": "True"}}])
    assert not live.recommend("p1")["personal"]
    shop.build()
    live.link(["p0", "p1"])
    assert not live.recommend("p0")["personal"]
    assert get_item_ids(live.rerank("p0", ["b0", "g0", "t0"])) == ["b0", "g0", "t0"]


def test_queued_attributes_yield_demographic_labels_with_contact_details_masked(shop, live):
    attributes = {
        "Gender": "女",
        "age": "30",
        "E-mail": "ann@example.com",
        "mobile": "415-555-0132",
        "note": "or jo@x.org",
    }
    live.update_users([{"user": "new", "attributes": attributes}])
    for _ in range(2):
        profile = shop.profile("new")
        assert (profile["labels"]["gender"], profile["labels"]["age_band"]) == ("female", "25-34")
        assert not any(fragment in str(profile) for fragment in ("ann@", "555", "jo@"))
        assert "ann@example.com" in str(shop.profile("new", reveal=True))
        assert shop.profile("ann@example.com")["labels"]["gender"] == "female"
        shop.build()


def test_email_user_id_is_masked_in_profile_and_impressions(shop, live):
    live.record([make_click("ann@example.com", "t0")])
    live.recommend("ann@example.com", shown=live.log)
    assert live.profile("ann@example.com")["user"].startswith("a***@example.com#")
    assert "ann@" not in str([live.profile("ann@example.com"), live.impressions().to_pylist()])
