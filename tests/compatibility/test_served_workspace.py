"""A workspace that commit f878413 built and served must open with the same values."""

import json
import shutil
from pathlib import Path

import pytest

import limner
from tests.compatibility import served_workspace_queries as queries
from tests.support.console_client import open_console

FIXTURE_DIRECTORY = Path(__file__).parent / "workspace-format-1-served"
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text("utf-8"))


@pytest.fixture
def workspace():
    shutil.copy(FIXTURE_DIRECTORY / "events.csv", "events.csv")
    return limner.Workspace(shutil.copytree(FIXTURE_DIRECTORY / "workspace", "workspace"))


@pytest.fixture
def run_query(workspace, run_cli):
    return lambda query: queries.run_query(query, "workspace", lambda *arguments: run_cli(*arguments).json)


def approximate_floats(value):
    """Return `value` with every float in it replaced by an approximate one."""
    if isinstance(value, dict):
        return {key: approximate_floats(element) for key, element in value.items()}
    if isinstance(value, list):
        return [approximate_floats(element) for element in value]
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value


@pytest.mark.parametrize("name", queries.QUERIES)
def test_query_returns_the_released_result(run_query, name):
    assert run_query(queries.QUERIES[name]) == approximate_floats(EXPECTED_RESULTS[name])


def test_stopped_experiment_stays_stopped(workspace, run_query):
    service = workspace.live()
    page = service.recommend("u070", scene="discover", shown=service.log)
    assert "experiment" not in page
    results = run_query(queries.query_experiment_results)
    assert results["stopped sizes"] == EXPECTED_RESULTS["experiment_results"]["stopped sizes"]
    with pytest.raises(limner.LimnerError):
        workspace.experiments.remove("running")
    workspace.experiments.remove("stopped")


def test_ingesting_the_same_file_with_the_saved_layout_adds_nothing(workspace, run_cli):
    imports_before = run_cli("imports", "--json", "-w", "workspace").json
    audit = run_cli("ingest", "events.csv", "--json", "-w", "workspace").json["import"]
    assert audit["used"]["rows"] == 0
    assert audit["already_there"]["rows"] > 0
    assert run_cli("imports", "--json", "-w", "workspace").json == imports_before


def test_retried_live_event_is_a_duplicate(workspace):
    for prefix, item in [("compacted", "p05"), ("pending", "p15")]:
        event = {"user": f"{prefix}-user", "item": item, "action": "click", "event_id": f"{prefix}-click"}
        assert workspace.live().record([event]) == {"accepted": 0, "duplicates": 1, "ignored": 0}


def test_erased_user_stays_erased(workspace):
    assert workspace.live().record([{"user": queries.ERASED_USER, "item": "p01"}])["ignored"] == 1
    rows = f"user,item,time\n{queries.ERASED_USER},p01,2025-06-30\nanother-user,p01,2025-06-30\n"
    Path("later.csv").write_text(rows, "utf-8")
    workspace.ingest("later.csv")
    workspace.build(model="popular")
    users = workspace.labels()["user"].to_pylist()
    assert "another-user" in users
    assert queries.ERASED_USER not in users
    with pytest.raises(limner.LimnerError):
        workspace.profile(queries.ERASED_USER)


def test_rebuild_compacts_pending_events_and_keeps_clusters_and_experiments(workspace, run_query):
    workspace.build()
    rebuilt = run_query(queries.query_rebuilt_workspace)
    assert queries.PENDING_USER in rebuilt["labels"]["user"]
    assert rebuilt == approximate_floats(EXPECTED_RESULTS["rebuilt"])
    assert run_query(queries.query_experiments) == EXPECTED_RESULTS["experiments"]
    assert run_query(queries.query_campaign_members) == EXPECTED_RESULTS["campaign_members"]


@pytest.mark.parametrize("locale", ["en", "zh"])
def test_console_shows_every_page(workspace, locale):
    with open_console(workspace) as client:
        pages = client.crawl_pages(lang=locale)
    assert [str(page.response.url) for page in pages if page.status_code != 200] == []
