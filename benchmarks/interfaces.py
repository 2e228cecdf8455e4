"""Features without a peer, through Python, the command line, HTTP and the console, on two sizes of synthetic shop.

A query about one user, item or rule has a fixed time limit. An analysis of the whole log is limited to the import time
of that log, or `MIN_ANALYSIS_LIMIT_SECONDS`. Queries are about a typical user, and pages are timed on their first load.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

import limner
from benchmarks import large_shop
from benchmarks.console import list_page_urls, measure_page_load
from benchmarks.measurement import BenchmarkResult, ResourceMeter, ResourceUsage, measure_best_time, measure_command
from benchmarks.server_process import API_KEY, ServerProcess
from limner.server.console.authentication import CONSOLE_PATH_PREFIX, create_sign_in_link

QUERY_LIMIT_SECONDS = {"command": 0.5, "Python": 0.05, "HTTP": 0.05, "page": 0.3}
MIN_ANALYSIS_LIMIT_SECONDS = 3
BUILD_LIMIT_SECONDS_PER_EVENT = 18e-6  # 100 million events in half an hour
MIN_BUILD_LIMIT_SECONDS = 30
SMALL_LOG_DIVISOR = 200
USER = "u7"
ITEM = "p42"
LABEL_RULE = "spend > 100 and days_since_purchase > 60"
EVENT_RULE = "did view 3 times in 30 days"
CORE_COMMANDS = ("profile", "recommend", "audience")


class Query(NamedTuple):
    """One query in each interface that offers it."""

    arguments: list[str] | None
    python_call: Callable
    http_call: Callable | None = None


def create_queries(workspace, client):
    live = workspace.live()
    clicks = [{"user": "u8", "item": ITEM, "action": "click"}]
    search_results = [f"p{index}" for index in range(50)]

    def create_audience_query(rule):
        return Query(["audience", rule], lambda: len(workspace.audience(rule)), partial(client.audience, rule))

    return {
        "profile": Query(["profile", USER], partial(workspace.profile, USER), partial(client.profile, USER)),
        "identity": Query(["identity", USER], partial(workspace.identity, USER)),
        "recommend": Query(["recommend", USER], partial(workspace.recommend, [USER])),
        "scene": Query(["scene", "home", USER], partial(live.recommend, USER), partial(client.recommend, USER)),
        "rerank": Query(None, partial(live.rerank, USER, search_results), partial(client.rerank, USER, search_results)),
        "record": Query(None, partial(live.record, clicks), partial(client.record, clicks)),
        "audience by labels": create_audience_query(LABEL_RULE),
        "audience by events": create_audience_query(EVENT_RULE),
        "label distribution": Query(["labels", "spend"], partial(workspace.distribution, "spend")),
        "popular items": Query(["items"], workspace.hot),
        "similar items": Query(
            ["similar", ITEM], partial(workspace.similar_items, [ITEM]), partial(client.related, ITEM)
        ),
        "bought together": Query(
            None, partial(workspace.bought_together, [ITEM]), partial(client.related, ITEM, together=True)
        ),
        "backtest reports": Query(["predict"], workspace.cards),
    }


def list_analysis_commands(directory):
    return {
        "item profile": ["items", ITEM],
        "similar users": ["similar", "--people", USER],
        "portrait": ["audience", LABEL_RULE, "--portrait"],
        "lookalikes": ["audience", LABEL_RULE, "--lookalikes", "-n", 100],
        "retention": ["retention"],
        "win-back": ["retention", "win-back", "-o", directory / "win-back.xlsx"],
        "rules": ["rules"],
        "report": ["report"],
        "export labels": ["labels", "-o", directory / "labels.parquet"],
        "split a campaign": ["experiment", "split", "spring", "--audience", LABEL_RULE, "-o", directory / "send.csv"],
        "campaign result": ["experiment", "results", "spring"],
        "draw a survey": ["survey", "draw", "taste", "-o", directory / "links.csv"],
    }


def measure_call(call, run_count):
    first_usage, _ = ResourceMeter().measure_job(call)
    return ResourceUsage(measure_best_time(first_usage, call, run_count).seconds)


def measure_shop(directory, event_count, run_count):
    workspace_path = directory / "shop"
    log_size = f"{event_count:,} events"

    def measure_cli(*arguments, runs=1):
        return measure_command("-m", "limner", *arguments, "-w", workspace_path, runs=runs)

    def create_query_result(job, name, interface, usage):
        limit_seconds = QUERY_LIMIT_SECONDS[interface]
        return BenchmarkResult.from_time_limit(limit_seconds, job, f"{name}, {log_size}", interface, usage)

    large_shop.write_large_shop(directory, event_count)
    import_seconds = measure_cli("ingest", directory / "log", "--timezone", "UTC").seconds
    build_limit_seconds = max(event_count * BUILD_LIMIT_SECONDS_PER_EVENT, MIN_BUILD_LIMIT_SECONDS)
    yield BenchmarkResult.from_time_limit(build_limit_seconds, "build", log_size, "command", measure_cli("build"))

    workspace = limner.Workspace(workspace_path)
    with (
        ServerProcess("limner", "serve", "-w", workspace_path, "--rebuild-every", 0) as server,
        limner.Client(server.address, API_KEY) as client,
        httpx.Client(base_url=server.address, timeout=None) as browser,
    ):
        for name, query in create_queries(workspace, client).items():
            if query.arguments:
                job = ", ".join(CORE_COMMANDS) if query.arguments[0] in CORE_COMMANDS else "other queries"
                yield create_query_result(job, name, "command", measure_cli(*query.arguments, runs=run_count))
            yield create_query_result("queries", name, "Python", measure_call(query.python_call, run_count))
            if query.http_call:
                yield create_query_result("queries", name, "HTTP", measure_call(query.http_call, run_count))
        browser.get(create_sign_in_link(workspace_path, server.address))
        for page in list_page_urls(workspace):
            load_ms = measure_page_load(browser, CONSOLE_PATH_PREFIX + page).first_response_ms
            yield create_query_result("pages", f"`{page}`", "page", ResourceUsage(load_ms / 1000))

    analysis_limit_seconds = max(import_seconds, MIN_ANALYSIS_LIMIT_SECONDS)
    for name, arguments in list_analysis_commands(directory).items():
        usage = measure_cli(*arguments)
        yield BenchmarkResult.from_time_limit(
            analysis_limit_seconds, "analyses", f"{name}, {log_size}", "command", usage
        )


def run_benchmarks(options):
    for event_count in (options.events // SMALL_LOG_DIVISOR, options.events):
        with tempfile.TemporaryDirectory() as directory:
            yield from measure_shop(Path(directory), event_count, options.runs)
