"""The query cache, and the progress of background jobs."""

import time
from contextlib import closing

import pytest

from limner.common.progress import observe_progress, report_stage, track_progress
from limner.server.console.background_tasks import BackgroundJob, BackgroundTaskManager, JobKind

TTL_SECONDS = 60


@pytest.fixture
def tasks():
    with closing(BackgroundTaskManager()) as manager:
        yield manager


def test_result_is_cached_until_the_workspace_version_changes(tasks):
    assert tasks.submit_cached("version 1", "key", lambda: 0, TTL_SECONDS).result() == 0
    assert tasks.submit_cached("version 1", "key", lambda: 1, TTL_SECONDS).result() == 0
    assert tasks.submit_cached("version 2", "key", lambda: 2, TTL_SECONDS).result() == 2


def test_failure_expires_before_the_requested_ttl(tasks, monkeypatch):
    monkeypatch.setattr("limner.server.console.background_tasks._FAILURE_TTL_SECONDS", 0)
    assert tasks.submit_cached("version", "key", lambda: 1 / 0, TTL_SECONDS).exception()
    time.sleep(0.05)  # The finish time is recorded in a callback, after `exception` returns.
    assert tasks.submit_cached("version", "key", lambda: 1, TTL_SECONDS).result() == 1


@pytest.mark.parametrize(
    ("kind", "expected_step", "expected_fraction"),
    [(JobKind.BUILD, "Any stage", 0.25), (JobKind.IMPORT, "Any loop", 1)],
)
def test_build_progress_follows_stages_and_import_progress_follows_loops(kind, expected_step, expected_fraction):
    job = BackgroundJob(kind)
    with observe_progress(job):
        report_stage("Any stage", 0.25)
        list(track_progress(range(4), "Any loop", total=4))
        report_stage("Any stage", 0.25)
    assert job.current_step == expected_step
    assert job.completed_fraction == expected_fraction
