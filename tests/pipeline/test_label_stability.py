"""A rebuild keeps the meaning of labels: the horizon is pinned, and only real traffic moves the as-of time."""

import json
import shutil
from datetime import date

import numpy as np
import pandas as pd
import pytest

from limner.storage.config import PinnedDefinitions, read_config
from tests.support.label_checks import build_workspace, get_label_by_user

START = pd.Timestamp("2023-01-01")


def create_log(days, user_count=20, action="purchase", user_prefix="u"):
    """Return one event per user on each of `days`, which count from `START`."""
    day_offsets, user_indices = np.array([(day, index) for day in days for index in range(user_count)]).T
    users = [f"{user_prefix}{index}" for index in user_indices]
    return pd.DataFrame({"user": users, "time": START + pd.to_timedelta(day_offsets, "D"), "action": action})


def rebuild_with(workspace, log):
    workspace.ingest(log)
    return workspace.build()


@pytest.fixture
def workspace():
    """Users buy every 20 days. A quarter of the log's 81 days limits the horizon to 14 days, instead of 28."""
    workspace = build_workspace(create_log(range(0, 81, 20)), timezone="UTC")
    assert workspace.manifest.horizon == 14
    return workspace


def test_horizon_stays_pinned_until_the_user_changes_it(workspace, run_cli):
    workspace.ingest(create_log([100, 120]))
    shutil.rmtree(workspace.path / "snapshots")
    output = run_cli("build", "-w", workspace.path).stdout
    assert "The horizon is 14 days, and stays so until you change it. This log suggests 28 days." in output
    assert read_config(workspace.path).pinned == PinnedDefinitions(14, "purchases")
    assert workspace.build(horizon=40).horizon == 40
    assert workspace.build(horizon=0).horizon == 28
    assert read_config(workspace.path).pinned == PinnedDefinitions(28, "purchases")


def test_horizon_of_snapshot_from_before_pinning_is_kept(workspace):
    config_path = workspace.path / "limner.toml"
    config_path.write_text(config_path.read_text().partition("[pinned]")[0])
    snapshot_directory = workspace._directory.snapshots.get_current().directory
    manifest = json.loads((snapshot_directory / "manifest.json").read_text())
    for field_name in ("retention_basis", "horizon_source", "suggested_horizon"):
        del manifest[field_name]
    (snapshot_directory / "manifest.json").write_text(json.dumps(manifest))
    (snapshot_directory / "build.crc").unlink()
    manifest = rebuild_with(workspace, create_log([100, 120]))
    assert (manifest.horizon, manifest.horizon_source, manifest.suggested_horizon) == (14, "pinned", 28)


def test_emptied_workspace_derives_the_horizon_again(workspace):
    workspace.undo(1)
    assert rebuild_with(workspace, create_log(range(0, 121, 20))).horizon == 28


@pytest.mark.parametrize("trial_log", [create_log([0, 1, 2]), create_log([0, 20, 40], user_count=3)])
def test_short_or_tiny_first_log_does_not_pin_the_horizon(trial_log):
    workspace = build_workspace(trial_log, timezone="UTC")
    assert (workspace.manifest.horizon, workspace.manifest.horizon_source) == (7, "provisional")
    assert rebuild_with(workspace, create_log(range(0, 121, 20))).horizon == 28


def test_one_purchase_does_not_change_the_basis_of_the_lifecycle_but_many_buyers_do():
    workspace = build_workspace(create_log(range(0, 31, 5), action="view"), timezone="UTC")
    rebuild_with(workspace, create_log([30], user_count=1))
    assert set(get_label_by_user(workspace, "lifecycle").values()) == {"active"}
    assert workspace.retention().overview().unit == "active day"
    rebuild_with(workspace, create_log([30], user_prefix="buyer"))
    assert len(workspace.audience("lifecycle = 'prospect'")) == 19


def test_test_clicks_change_no_label_until_real_traffic_resumes(workspace, run_cli):
    expected_stages = get_label_by_user(workspace, "lifecycle")
    clicks = create_log([445] * 7, user_count=3, action="click", user_prefix="tester")
    workspace.ingest(clicks.assign(time=clicks.time + pd.to_timedelta(range(21), "s")))
    output = run_cli("build", "-w", workspace.path).stdout
    assert "Later events left out: 21, from 2023-03-23 00:00 on. " in output
    assert "too few users" in output
    assert get_label_by_user(workspace, "lifecycle").items() >= expected_stages.items()

    manifest = rebuild_with(workspace, create_log([446], user_count=8))
    assert (manifest.last_day, manifest.later_event_count) == (date(2024, 3, 22), 0)


def test_user_with_only_returns_is_not_a_prospect(write_file):
    log = write_file("user,action,amount,date\na,purchase,5,2024-01-01\nb,return,-5,2024-01-02\nc,view,,2024-01-02\n")
    workspace = build_workspace(log)
    assert get_label_by_user(workspace, "lifecycle") == {"a": "new", "b": None, "c": "prospect"}
