"""Erasure removes a user from every stored file, and from later imports."""

import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import limner
from limner import LimnerError
from limner.errors import NotFoundError
from limner.pipeline import erasure
from limner.pipeline.stages import registry
from tests.support.stored_data import read_stored_bytes

PERSONAL_DATA = [b"zed77", b"zed-phone", b"zed.quill", b"quillton", b"12345670", b"1234 5670"]


def find_stored_personal_data():
    stored_bytes = read_stored_bytes()
    return [value for value in PERSONAL_DATA if value in stored_bytes]


def test_forget_removes_all_personal_data_and_reimport_does_not_restore_it(linked_workspace, write_file, build_label):
    workspace = linked_workspace
    valid_rows = "cy,,,tea,2024-01-07,0\n" * 60
    invalid_rows = "zed77,,,tea,soon,1\n,zed-phone\n"
    workspace.ingest(write_file(Path("log.csv").read_text() + valid_rows + invalid_rows, "with_rejects.csv"))
    workspace.ingest(write_file("user,friend\nbo,zed77\nbo,cy\n", "friends.csv"), "contacts")
    workspace.split("zed77", "cy")
    workspace.report()
    assert find_stored_personal_data() == PERSONAL_DATA

    assert sorted(workspace.forget("zed.quill@example.com")) == ["device", "email", "phone", "user"]
    assert find_stored_personal_data() == []

    for record in workspace.imports():
        workspace.undo(record.import_id)
    assert workspace.ingest("with_rejects.csv").excluded.net_amount == 1 + 2 + 4 + 8
    workspace.ingest("users.csv", "users")
    assert build_label("spend") == {"bo": 16 + 32, "cy": 64 + 128}
    assert find_stored_personal_data() == []


def test_forget_clears_mentions_in_other_rows_but_not_number_equal_to_short_id(linked_workspace):
    workspace = linked_workspace
    events = pa.table(
        {
            "user": ["bo"] * 6 + ["7"],
            "item": ["tea"] * 7,
            "note": [
                "zed77",
                "a gift for Zed.Quill@example.com.",
                "收件人13912345670",
                "139-1234-5670",
                "zed778",
                "7",
                None,
            ],
            "recipient": [13912345670.0, 13912345671.0] + [None] * 5,
        }
    )
    expected_values = [["zed778", "7"], [13912345671]]

    def read_context_values():
        (part_path,) = Path("shop/imports", workspace.imports()[-1].directory_name).glob("*.parquet")
        table = pq.read_table(part_path)
        return [table[name].drop_null().to_pylist() for name in ("context.note", "context.recipient")]

    workspace.ingest(events)
    workspace.forget("zed77")
    workspace.forget("7")
    assert read_context_values() == expected_values

    workspace.undo(workspace.imports()[-1].import_id)
    workspace.ingest(events)
    assert read_context_values() == expected_values


def test_interrupted_erasure_hides_user_and_next_build_completes_it(linked_workspace, monkeypatch):
    workspace = linked_workspace

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(erasure, "erase_from_file", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            workspace.forget("zed77")

    for look_up_user in (workspace.profile, workspace.identity):
        with pytest.raises(NotFoundError, match="zed-phone"):
            look_up_user("zed-phone")
    for table in (workspace.labels(reveal=True), workspace.recommend(), workspace.events().table):
        assert "zed77" not in repr(table["user"].to_pylist())
    assert "zed77" not in repr(workspace.identity("family"))
    assert all(workspace.recommend(["zed77"])["fallback"].to_pylist())
    assert b"zed77" in read_stored_bytes()

    workspace.build()
    assert b"zed77" not in read_stored_bytes()


def test_write_lock_does_not_complete_pending_erasure(linked_workspace):
    linked_workspace.forget("zed77", wait=False)
    directory = linked_workspace._directory
    snapshot = directory.snapshots.get_current()
    with directory.acquire_write_lock():
        assert linked_workspace.is_erasing
        assert directory.snapshots.get_current() == snapshot
        erasure.complete_pending_erasures(directory)
    assert not linked_workspace.is_erasing
    assert linked_workspace.manifest.erasure_count == 1


def test_forget_during_build_hides_user_from_new_snapshot(linked_workspace, monkeypatch):
    erasure_thread = threading.Thread(target=limner.Workspace("shop").forget, args=["zed77"])
    build_item_table = registry.build_item_table

    def start_erasure_and_build_item_table(*arguments):
        monkeypatch.setattr(registry, "build_item_table", build_item_table)
        erasure_thread.start()
        while "zed77" in linked_workspace.labels()["user"].to_pylist():  # Wait until the tombstone is stored.
            assert erasure_thread.is_alive()
        return build_item_table(*arguments)

    monkeypatch.setattr(registry, "build_item_table", start_erasure_and_build_item_table)
    linked_workspace.build()
    assert "zed77" not in linked_workspace.labels()["user"].to_pylist()
    erasure_thread.join()
    assert b"zed77" not in read_stored_bytes()


def test_forget_finds_json_escaped_id_and_rejects_context_value(workspace, write_file):
    valid_line = '{"user": "bo", "item": "tea", "recipient": "13912345670"}\n'
    truncated_line = '{"user": "\\u5f20\\u4e09", "item": "lychees"\n'
    workspace.ingest(write_file(valid_line * 30 + truncated_line, "log.jsonl"))
    workspace.forget("张三")
    assert b"lychees" not in read_stored_bytes()
    with pytest.raises(LimnerError, match=r"Workspace\.forget\('bo'\)"):
        workspace.forget("13912345670")


def test_forget_of_only_user_removes_snapshot(workspace, write_file):
    workspace.run(write_file("user,item\nzed77,tea\n"))
    workspace.forget("zed77")
    assert b"zed77" not in read_stored_bytes()
    assert not workspace.is_built
