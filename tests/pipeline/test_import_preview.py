"""The preview of an import, the settings that an import saves, and its rejected rows."""

import pytest

import limner
from limner.data.events.audit import RowTotals
from limner.storage.config import read_config

HEADER = "user,item,type,date,amount\n"
OPTIONS = {"year": 2014, "actions": {"1": "purchase"}, "exclude_items": "POST"}


@pytest.fixture
def workspace():
    workspace = limner.Workspace("shop")
    workspace.create("UTC")
    return workspace


@pytest.fixture
def write_log(write_file):
    return lambda day: write_file(f"{HEADER}a,x,1,4月{day}日,5\na,POST,1,4月{day}日,2\n")


def test_preview_has_the_audit_of_the_import_and_changes_nothing(workspace, write_file):
    header = "user,item,time,amount\n"
    workspace.ingest(write_file(f"{header}a,x,2024-01-01 10:00,1\n"), exclude_items="POST")
    log_path = write_file(f"{header}a,x,2024-01-01 10:00,1\na,POST,2024-01-02 10:00,2\nb,x,2024-01-02 10:00,4\n")
    version = workspace.version
    audit = workspace.preview(log_path).audit
    assert (audit.already_there, audit.excluded, audit.used) == (RowTotals(1, 1), RowTotals(1, 2), RowTotals(1, 4))
    assert workspace.version == version
    assert len(list((workspace.path / "imports").iterdir())) == 1
    assert workspace.ingest(log_path) == audit


def test_undo_removes_the_settings_that_the_import_saved(workspace, write_log):
    initial_config = read_config(workspace.path)
    workspace.ingest(write_log(1), **OPTIONS)
    workspace.ingest(write_log(2), actions={"2": "view"})
    workspace.undo(1)
    config = read_config(workspace.path)
    (layout,) = config.layouts
    assert (config.exclude_items, layout.read.year, layout.read.actions) == ([], None, {"2": "view"})
    workspace.undo(2)
    assert read_config(workspace.path) == initial_config


def test_undo_restores_the_settings_of_the_earlier_import(workspace, write_log):
    workspace.ingest(write_log(1), **OPTIONS)
    expected_config = read_config(workspace.path)
    workspace.ingest(write_log(2), use_saved_options=False, year=2015, actions={"1": "view"}, exclude_items=[])
    workspace.undo(2)
    assert read_config(workspace.path) == expected_config


def test_setting_that_two_imports_specified_lasts_until_both_are_undone(workspace, write_log):
    initial_config = read_config(workspace.path)
    workspace.ingest(write_log(1), **OPTIONS)
    workspace.ingest(write_log(2), **OPTIONS)
    expected_config = read_config(workspace.path)
    workspace.undo(1)
    assert read_config(workspace.path) == expected_config
    workspace.undo(2)
    assert read_config(workspace.path) == initial_config


def test_replacing_import_takes_over_the_saved_settings(workspace, write_log):
    initial_config = read_config(workspace.path)
    log_path = write_log(1)
    workspace.ingest(log_path, **OPTIONS)
    workspace.ingest(log_path, year=2015)
    workspace.undo(2)
    assert read_config(workspace.path) == initial_config


def test_rejected_rows_are_masked_field_by_field(workspace, write_file):
    valid_rows = "a,x,,,2024-01-01\n" * 40
    workspace.ingest(write_file(f'user,item,email,phone,time\n{valid_rows}b,"x,y",ann@example.com,4155550132,soon\n'))
    assert workspace.read_rejected_rows(1)["row"].to_pylist() == ['b,"x,y",a***@example.com,****0132,soon']
    (row,) = workspace.read_rejected_rows(1, reveal=True).to_pylist()
    assert (row["line"], row["row"]) == (42, 'b,"x,y",ann@example.com,4155550132,soon')
