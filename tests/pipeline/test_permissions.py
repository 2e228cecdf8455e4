"""Workspaces and backups are private to their owner, and a backup cannot sign in to the console."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import limner
from limner.server.console.authentication import SessionStore, create_sign_in_link, rotate_link_secret

EVENTS_CSV = "user,item,date,amount\nann,tea,2024-01-01,1\nbo,jam,2024-01-02,2\n"


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o002)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def list_exposed_paths(directory, bits=0o077):
    return sorted(str(path) for path in (Path(directory), *Path(directory).rglob("*")) if get_mode(path) & bits)


def create_link_token(path):
    return create_sign_in_link(Path(path), "http://localhost").partition("token=")[2]


def test_new_workspace_and_backup_are_private(workspace, write_file, run_cli):
    workspace.run(write_file(EVENTS_CSV), model="popular")
    workspace.live().record([{"user": "cy", "item": "tea"}])
    create_link_token("shop")
    assert list_exposed_paths("shop") == []
    run_cli("backup", "shop.zip", "-w", "shop")
    assert get_mode("shop.zip") == 0o600


def test_restored_workspace_becomes_private_when_read(workspace_copy, run_cli):
    run_cli("backup", "shop.zip", "-w", "shop")
    shutil.unpack_archive("shop.zip", "restored")
    assert list_exposed_paths("restored")
    assert run_cli("profile", "u001", "-w", "restored").exit_code == 0
    assert list_exposed_paths("restored") == []


def test_read_only_workspace_stays_readable(workspace_copy, monkeypatch):
    def reject_change(*_arguments):
        raise OSError("Read-only file system")

    Path("shop/limner.sqlite").chmod(0o444)
    monkeypatch.setattr(os, "chmod", reject_change)
    assert workspace_copy.profile("u001")["user"] == "u001"


def test_workspace_in_user_directory_changes_only_its_own_files(write_file):
    Path("project").mkdir()
    limner.Workspace("project").ingest(write_file(EVENTS_CSV, "project/log.csv"))
    assert list_exposed_paths("project") == ["project", "project/log.csv"]


def test_directory_shared_with_a_group_keeps_group_access(workspace, write_file):
    Path("shop").mkdir()
    Path("shop").chmod(0o2770)
    workspace.ingest(write_file(EVENTS_CSV))
    assert list_exposed_paths("shop", bits=0o007) == []
    assert get_mode("shop/imports") & 0o070 == 0o070


def test_sign_in_links_end_with_the_keys_and_backups_cannot_sign_them(workspace_copy, run_cli):
    path = workspace_copy.path
    sessions = SessionStore(path)
    rotate_link_secret(path, ["first-key-hash"], force=False)
    token = create_link_token(path)
    rotate_link_secret(path, ["first-key-hash"], force=False)
    assert sessions.is_valid_link_token(token)

    run_cli("backup", "shop.zip", "-w", "shop")
    shutil.unpack_archive("shop.zip", "restored")
    assert not sessions.is_valid_link_token(create_link_token("restored"))

    for force in (False, True):  # A key changes in the environment, and then new keys are requested.
        rotate_link_secret(path, ["second-key-hash"], force)
        assert not sessions.is_valid_link_token(token)
        token = create_link_token(path)
        assert sessions.is_valid_link_token(token)
