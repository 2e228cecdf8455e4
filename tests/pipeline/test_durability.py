"""A workspace survives crashes, a full disk, concurrent writers and version changes."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import limner
from benchmarks.crash_recovery import compute_expected_spend, generate_export, run_crash_test
from limner.storage.config import NewerFormatError


def create_failing_fsync(successful_call_count):
    """Return a replacement for `os.fsync` that reports a full disk after that many calls."""
    real_fsync = os.fsync
    remaining_calls = iter(range(successful_call_count))

    def sync_or_fail(descriptor):
        if next(remaining_calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_fsync(descriptor)

    return sync_or_fail


def test_random_kills_neither_lose_nor_duplicate_rows(tmp_path):
    assert run_crash_test(kill_count=8, seed=1, parent_directory=tmp_path) > 0


def test_full_disk_at_any_step_preserves_acknowledged_imports(workspace, build_label, monkeypatch):
    workspace.ingest(generate_export(0))
    workspace.build()
    failure_count = 0
    while len(workspace.manifest.import_ids) < 2:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", create_failing_fsync(failure_count))
            try:
                workspace.ingest(generate_export(1))
                workspace.build()
            except OSError:
                failure_count += 1
        expected_spend = compute_expected_spend(len(workspace.manifest.import_ids))
        assert sum(workspace.labels()["spend"].to_pylist()) == expected_spend
    assert failure_count > 5
    assert sum(build_label("spend").values()) == compute_expected_spend(2)


def test_concurrent_commands_import_each_file_once(workspace, build_label):
    for index in range(3):
        limner.export(generate_export(index), f"{index}.csv")
    processes = [
        subprocess.Popen([sys.executable, "-m", "limner", "run", f"{index}.csv", "-w", "shop"])
        for index in (0, 1, 1, 2)
    ]
    assert [process.wait() for process in processes] == [0, 0, 0, 0]
    assert len(workspace.imports()) == 3
    assert sum(build_label("spend").values()) == compute_expected_spend(3)


def test_newer_format_is_rejected_and_not_modified(workspace):
    workspace.ingest(generate_export(0))
    config_path = Path("shop/limner.toml")
    config_path.write_text(config_path.read_text().replace("format = 1", "format = 2\nnew_key = 1"))
    unknown_directory = Path("shop/imports/from-a-newer-version")
    unknown_directory.mkdir()
    operations = [
        workspace.build,
        workspace.labels,
        lambda: workspace.ingest(generate_export(1)),
        lambda: workspace.forget("u1"),
    ]
    for operation in operations:
        with pytest.raises(NewerFormatError, match=r"format 2.*Upgrade"):
            operation()
    assert unknown_directory.exists()


def test_format_1_workspace_opens_and_rebuilds(workspace):
    """The fixture has the events of `format-1.csv`, a user file, a merge of cy into bo, and a tombstone for zed."""
    shutil.copytree(Path(__file__).with_name("format-1"), "shop")

    def assert_expected_results():
        profile = workspace.profile("cy")
        assert profile["user"] == "bo"
        assert profile["labels"]["spend"] == 28
        assert profile["attributes"] == {"city": "Leeds"}
        assert workspace.recommend(["ann"])["item"].to_pylist() == ["oats"]

    assert_expected_results()
    assert workspace.ingest(Path(__file__).with_name("format-1.csv")).used.row_count == 0
    workspace.build()
    assert_expected_results()
    assert workspace.labels()["user"].to_pylist() == ["ann", "bo"]
