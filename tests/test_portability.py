"""Tests that simulate Windows and macOS behavior on Linux."""

import errno
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest

import limner
from limner.common import filesystem, memory
from limner.common.terminal import quote_shell_argument

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulation needs /proc")

WINDOWS_MIN_MAPPED_FILE_BYTES = 2**26

SHUFFLE_SCRIPT = """
import pathlib, resource
import pyarrow as pa
from limner.common.engines import Engine

_, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))
fragments = [(index, pa.table({"value": [index]})) for index in range(500)]
engine = Engine(pathlib.Path("scratch"))
print(sum(engine.shuffle_tables(lambda _: fragments, [0], lambda _, table: len(table), 500)))
"""


def list_open_paths():
    """Return the paths that this process has open or memory-mapped."""
    mapping_lines = Path("/proc/self/maps").read_text("utf-8").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in mapping_lines}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths.add(str(descriptor.readlink()))
    return paths


def contains_bytes(workspace, content):
    return any(content in path.read_bytes() for path in workspace.path.rglob("*") if path.is_file())


@pytest.fixture
def windows_file_locking(monkeypatch):
    """Make deleting, renaming or replacing an open or memory-mapped file fail, as it does on Windows."""

    def add_lock_check(function):
        def call_unless_locked(*paths, **options):
            base_directory = "." if options.get("dir_fd") is None else f"/proc/self/fd/{options['dir_fd']}"
            real_paths = {os.path.realpath(Path(base_directory, path)) for path in paths}
            if locked_paths := list_open_paths() & real_paths:
                raise PermissionError(errno.EACCES, "The file is in use", locked_paths.pop())
            return function(*paths, **options)

        return call_unless_locked

    monkeypatch.setattr(memory, "MIN_MAPPED_FILE_BYTES", WINDOWS_MIN_MAPPED_FILE_BYTES)
    for function_name in ("unlink", "remove", "replace", "rename"):
        monkeypatch.setattr(os, function_name, add_lock_check(getattr(os, function_name)))


def test_build_merge_and_erasure_work_with_file_locking(windows_file_locking, run_cli):
    for command in (
        "demo --events 3000 --model item-cf",
        "scene home u7",
        "experiment results synthetic-mailing",
        "build",
        "identity merge u8 u9",
        "forget u7",
    ):
        result = run_cli(*command.split())
        assert result.exit_code == 0, result.stderr
    snapshot_directories = [path for path in Path("limner-demo/snapshots").iterdir() if path.is_dir()]
    assert len(snapshot_directories) == 1
    assert run_cli("profile", "u7").exit_code == 2


def test_live_events_are_built_and_erased_with_file_locking(windows_file_locking, workspace_copy):
    service = workspace_copy.live()
    service.record([{"user": "new_user", "item": "i1", "action": "click", "time": "2024-04-30T12:00:00"}])
    workspace_copy.build()
    assert service.recommend("new_user")["personal"]
    assert workspace_copy.profile("new_user")["user"] == "new_user"
    workspace_copy.forget("new_user")
    assert not contains_bytes(workspace_copy, b"new_user")
    assert not service.recommend("new_user")["personal"]


def test_erasure_warns_about_mapped_snapshot_and_next_build_deletes_it(windows_file_locking, workspace_copy, caplog):
    id_table_path = next(workspace_copy.path.glob("snapshots/*/ids.arrow"))
    with id_table_path.open("rb") as file, memory.map_file(file):
        workspace_copy.forget("u017")
    assert "an older snapshot open" in caplog.text
    workspace_copy.build()
    assert not contains_bytes(workspace_copy, b"u017")


def test_export_retries_until_reader_closes_file(windows_file_locking, write_file):
    with Path(write_file("original", "out.csv")).open("rb") as reader:
        threading.Timer(0.05, reader.close).start()
        limner.export(pa.table({"n": [1]}), "out.csv")
    assert Path("out.csv").read_bytes() == b"n\n1\n"


def test_export_to_open_file_raises_and_preserves_contents(windows_file_locking, write_file, monkeypatch):
    monkeypatch.setattr(filesystem, "_RETRY_DELAYS_SECONDS", (0,))
    with Path(write_file("original", "out.xlsx")).open("rb"), pytest.raises(OSError, match=r"out\.xlsx is open"):
        limner.export(pa.table({"n": [1]}), "out.xlsx")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"original"]


def test_shuffle_raises_macos_default_open_file_limit():
    assert subprocess.check_output([sys.executable, "-c", SHUFFLE_SCRIPT]) == b"500\n"


@pytest.mark.parametrize(
    ("argument", "expected_on_unix", "expected_on_windows"),
    [
        ("limner-订单", "limner-订单", "limner-订单"),
        ("my shop", "'my shop'", '"my shop"'),
        (r"C:\shop", r"'C:\shop'", r'"C:\shop"'),
    ],
)
def test_shell_argument_quoting_follows_platform(argument, expected_on_unix, expected_on_windows, monkeypatch):
    assert quote_shell_argument(argument) == expected_on_unix
    monkeypatch.setattr(sys, "platform", "win32")
    assert quote_shell_argument(argument) == expected_on_windows
