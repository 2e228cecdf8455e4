"""Backups are consistent, complete, and free of erased users."""

import shutil
import threading
from pathlib import Path

import limner


def count_visitor_events(workspace):
    return workspace.live().profile("visitor")["labels"]["events"]


def test_backup_during_live_writes_restores_all_acknowledged_events(workspace_copy, run_cli):
    workspace_copy.experiments.split("mail", holdout=0.5)
    workspace_copy.surveys.draw("spring", 20)
    service = workspace_copy.live()
    acknowledgments = []
    stop_event = threading.Event()

    def record_click():
        acknowledgments.append(service.record([{"user": "visitor", "item": "i1", "action": "click"}]))

    def record_clicks_until_stopped():
        while not stop_event.is_set():
            record_click()

    record_click()
    writer_thread = threading.Thread(target=record_clicks_until_stopped)
    writer_thread.start()
    count_before_backup = len(acknowledgments)
    try:
        result = run_cli("backup", "backups/shop.zip", "-w", "shop")
    finally:
        stop_event.set()
        writer_thread.join()
    assert result.exit_code == 0, result.stderr

    shutil.unpack_archive("backups/shop.zip", "restored")
    restored = limner.Workspace("restored")
    assert count_before_backup <= count_visitor_events(restored) <= len(acknowledgments)
    assert count_visitor_events(workspace_copy) == len(acknowledgments)
    assert restored.labels() == workspace_copy.labels()
    assert restored.experiments.members("mail") == workspace_copy.experiments.members("mail")
    assert restored.surveys.all() == workspace_copy.surveys.all()

    shutil.rmtree("shop")
    assert restored.build(as_of="2100-01-01").user_count == len(restored.labels())
    assert restored.profile("visitor")["labels"]["events"] >= count_before_backup


def test_backup_completes_pending_erasure(workspace_copy, run_cli):
    workspace_copy.forget("u017", wait=False)
    run_cli("backup", "shop.zip", "-w", "shop")
    shutil.unpack_archive("shop.zip", "restored")
    assert not limner.Workspace("restored").is_erasing
    archive_bytes = Path("shop.zip").read_bytes()
    assert b"u017" not in archive_bytes
    assert b"u018" in archive_bytes


def test_backup_requires_workspace_and_zip_suffix(workspace_copy, run_cli):
    assert ".zip" in run_cli("backup", "shop/limner.toml", "-w", "shop").stderr
    assert run_cli("backup", "shop.zip", "-w", "elsewhere").exit_code == 2
    assert [path.name for path in Path().iterdir()] == ["shop"]
