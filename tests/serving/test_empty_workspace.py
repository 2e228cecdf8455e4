"""A workspace without a build accepts records, and is built from them."""

import cProfile

import pyarrow as pa
import pytest

import limner
from limner.errors import LimitExceededError, NotBuiltError, NotFoundError
from limner.io.columns import normalize_text
from limner.server.build_scheduler import BuildScheduler
from limner.serving.queue_records import WriteBatch, build_user_record
from limner.storage.queued_rows import MAX_ATTRIBUTE_NAMES

EVENTS_CSV = "user,item,date,amount\nann,tea,2024-01-01,1\nbo,jam,2024-01-02,2\n"


@pytest.fixture
def empty_workspace():
    workspace = limner.Workspace("empty")
    workspace.create()
    return workspace


def test_empty_workspace_serves_and_builds_from_queued_records(empty_workspace):
    service = empty_workspace.live()
    for scene in empty_workspace.scenes():
        assert service.recommend("ann", scene=scene)["items"] == []
    assert service.update_items([{"item": "tea", "title": "Tea", "category": "drinks"}])["accepted"] == 1
    assert service.update_users([{"user": "ann", "attributes": {"plan": "gold"}}])["accepted"] == 1
    scheduler = BuildScheduler(empty_workspace.path, interval_seconds=3600)
    assert not scheduler.is_build_due(elapsed_seconds=3600)
    assert service.record([{"user": "ann", "item": "tea", "amount": 5}])["accepted"] == 1
    assert service.profile("ann")["labels"]["spend"] == 5
    assert [result["item"] for result in service.rerank("ann", ["tea", "jam"])] == ["tea", "jam"]
    assert scheduler.is_build_due(elapsed_seconds=0)

    assert empty_workspace.build().event_count == 1
    assert empty_workspace.labels().select(["user", "spend", "plan"]).to_pylist() == [
        {"user": "ann", "spend": 5, "plan": "gold"}
    ]
    assert [result["item"] for result in service.recommend("bo")["items"]] == ["tea"]


def test_undoing_the_last_import_empties_the_workspace(empty_workspace, write_file):
    empty_workspace.run(write_file(EVENTS_CSV), model="popular")
    service = empty_workspace.live()
    empty_workspace.undo(1)
    assert service.recommend("ann")["items"] == []
    with pytest.raises(NotFoundError):
        service.profile("ann")
    with pytest.raises(NotBuiltError):
        empty_workspace.labels()
    assert not list(empty_workspace.path.glob("snapshots/*")) + list(empty_workspace.path.glob("*.html"))

    empty_workspace.ingest(write_file(EVENTS_CSV.replace("ann", "cy")))
    empty_workspace.build()
    assert empty_workspace.labels()["user"].to_pylist() == ["bo", "cy"]


@pytest.mark.parametrize(("method_name", "id_field"), [("update_users", "user"), ("update_items", "item")])
def test_distinct_attribute_names_are_limited_across_processes(empty_workspace, method_name, id_field):
    def update_attributes(name_indices):
        payloads = [{id_field: "x1", "attributes": {f"name{index}": "1"}} for index in name_indices]
        return getattr(limner.Workspace("empty").live(), method_name)(payloads)["accepted"]

    assert update_attributes(range(MAX_ATTRIBUTE_NAMES)) == MAX_ATTRIBUTE_NAMES
    with pytest.raises(LimitExceededError, match="distinct attribute names"):
        update_attributes([0, MAX_ATTRIBUTE_NAMES])
    assert update_attributes([0]) == 1


def test_build_folds_excess_attributes_that_are_already_queued(empty_workspace):
    service = empty_workspace.live()
    service.record([{"user": "u0", "item": "tea"}])
    records = [build_user_record(f"user:u{index}", {f"name{index}": "x", "plan": "gold"}) for index in range(600)]
    service.write_batch(WriteBatch(len(records), records))
    empty_workspace.build(model="popular")
    assert len(empty_workspace.attributes()) == MAX_ATTRIBUTE_NAMES + 1
    attributes = empty_workspace.profile("u599")["attributes"]
    assert {name: value for name, value in attributes.items() if value} == {
        "plan": "gold",
        "other_attributes": "name599=x",
    }


@pytest.mark.parametrize("user_id", ["ann", "cy"])
def test_erasure_request_does_not_parse_each_attribute(empty_workspace, user_id):
    attributes = {f"name{index}": ["x"] for index in range(50)}
    empty_workspace.ingest(pa.table({"user": ["ann"]} | attributes), "users")
    with cProfile.Profile() as profiler:
        empty_workspace.forget(user_id, wait=False)
    assert sum(entry.callcount for entry in profiler.getstats() if entry.code is normalize_text.__code__) < 10
