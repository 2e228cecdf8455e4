"""Measure the latency of each console page, and its effect on the latency of the recommendation API.

A page's first response may lack its slow sections, which the browser polls for. Pages are opened one after another.
Meanwhile, a separate process requests recommendations for random users over one connection.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import httpx
import numpy as np

import limner
from benchmarks.common import print_table
from benchmarks.server_process import API_KEY, ServerProcess
from limner.io.datasets.synthetic import EVENTS_PER_USER, write_synthetic_shop
from limner.server.console.authentication import CONSOLE_PATH_PREFIX, create_sign_in_link

TARGET_LATENCY_MS = 300
REPEAT_VISIT_COUNT = 5
BASELINE_DURATION_SECONDS = 5
SAMPLED_USER_COUNT = 10_000
API_REQUEST_INTERVAL_SECONDS = 0.005
# The polling schedule of console.js.
INITIAL_POLL_DELAY_SECONDS = 0.1
MAX_POLL_DELAY_SECONDS = 1
POLL_BACKOFF_FACTOR = 1.5


class PageTiming(NamedTuple):
    """The time to the first response, to the response with all sections, and of each repeat visit."""

    first_response_ms: float
    complete_ms: float
    repeat_visits_ms: list[float]


def list_page_urls(workspace):
    """Return one URL per page and tab, for the most active user and the most popular item, which are the slowest."""
    users = workspace.labels(names=["user", "events"])
    user = quote(users["user"][int(np.argmax(users["events"].fill_null(0)))].as_py())
    item = quote(workspace.hot(1)["item"][0].as_py())
    rule = quote("events > 20")
    urls = [
        "/",
        "/import",
        "/people",
        f"/people?id={user}",
        "/labels",
        "/labels?name=events",
        f"/items?id={item}",
        "/audiences",
        f"/audiences?label=events&value=7&draft=1&rule={rule}",
    ]
    views_by_url_prefix = {
        f"/audiences?rule={rule}&": ("members", "portrait", "compare", "lookalikes"),
        "/items?": ("hot", "rising", "topics", "rules"),
        "/recommenders?": ("evaluation", "preview"),
        "/retention?": ("overview", "funnel", "win-back", "cards"),
        "/experiments?": ("all", "live", "campaign", "survey"),
    }
    for url_prefix, views in views_by_url_prefix.items():
        urls += [f"{url_prefix}view={view}" for view in views]
    urls.append("/experiments?view=plan&metric=conversion")
    urls += [f"/experiments?name={quote(experiment.name)}" for experiment in workspace.experiments.all()[:1]]
    urls += [f"/experiments/survey?name={quote(survey.name)}" for survey in workspace.surveys.all()[:1]]
    return urls


def time_request(client, url):
    """Return the latency in milliseconds, and whether the response has a section that is still loading."""
    start_seconds = time.perf_counter()
    body = client.get(url).raise_for_status().text
    return 1000 * (time.perf_counter() - start_seconds), "data-loading" in body


def measure_page_load(client, url):
    """Load a page as a browser would, and then visit it again several times. Returns a `PageTiming`."""
    start_seconds = time.perf_counter()
    first_response_ms, is_loading = time_request(client, url)
    delay_seconds = INITIAL_POLL_DELAY_SECONDS
    while is_loading:
        time.sleep(delay_seconds)
        delay_seconds = min(POLL_BACKOFF_FACTOR * delay_seconds, MAX_POLL_DELAY_SECONDS)
        _, is_loading = time_request(client, url)
    complete_ms = 1000 * (time.perf_counter() - start_seconds)
    repeat_visits_ms = [time_request(client, url)[0] for _ in range(REPEAT_VISIT_COUNT)]
    return PageTiming(first_response_ms, complete_ms, repeat_visits_ms)


def generate_api_load(base_url, user_ids, connection):
    """Request recommendations forever. Each message on `connection` is answered with the latencies since the last."""
    with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=None) as client:
        latencies_ms = []
        while True:
            user_id = quote(random.choice(user_ids), safe="")
            latency_ms, _ = time_request(client, f"/v1/users/{user_id}/recommendations")
            latencies_ms.append(latency_ms)
            if connection.poll(API_REQUEST_INTERVAL_SECONDS):
                connection.recv()
                connection.send(latencies_ms)
                latencies_ms = []


def collect_api_latencies(connection):
    connection.send(None)
    return connection.recv()


def measure_console(workspace):
    """Return the API latencies with an idle console, and for each page its timing and the API latencies meanwhile."""
    all_user_ids = workspace.labels(names=["user"])["user"]
    sampled_indices = np.random.default_rng(0).integers(len(all_user_ids), size=SAMPLED_USER_COUNT)
    user_ids = all_user_ids.take(sampled_indices).to_pylist()
    page_urls = list_page_urls(workspace)
    parent_connection, child_connection = multiprocessing.Pipe()
    with (
        ServerProcess("limner", "serve", "-w", workspace.path, "--rebuild-every", 0) as server,
        httpx.Client(base_url=server.address, timeout=None) as client,
    ):
        client.get(create_sign_in_link(workspace.path, server.address))
        load_process = multiprocessing.get_context("spawn").Process(
            target=generate_api_load, args=(server.address, user_ids, child_connection), daemon=True
        )
        load_process.start()
        child_connection.close()
        collect_api_latencies(parent_connection)  # Discards the warm-up.
        time.sleep(BASELINE_DURATION_SECONDS)
        idle_latencies_ms = collect_api_latencies(parent_connection)
        results_by_url = {}
        for url in page_urls:
            timing = measure_page_load(client, CONSOLE_PATH_PREFIX + url)
            results_by_url[url] = (timing, collect_api_latencies(parent_connection))
        load_process.terminate()
    return idle_latencies_ms, results_by_url


def print_page_timings(results_by_url):
    rows = []
    slow_urls = []
    for url, (timing, api_latencies_ms) in results_by_url.items():
        slowest_repeat_ms = max(timing.repeat_visits_ms)
        durations_ms = [
            timing.first_response_ms,
            statistics.median(timing.repeat_visits_ms),
            slowest_repeat_ms,
            timing.complete_ms,
            max(api_latencies_ms),
        ]
        rows.append([url, *(f"{duration_ms:,.0f}" for duration_ms in durations_ms)])
        if max(timing.first_response_ms, slowest_repeat_ms) > TARGET_LATENCY_MS:
            slow_urls.append(url)
    print_table(["page", "first response", "repeat, median", "repeat, max", "fully loaded", "max API latency"], rows)
    print(f"\nOver {TARGET_LATENCY_MS} ms: {', '.join(slow_urls) or 'none'}\n")


def print_api_latencies(idle_latencies_ms, results_by_url):
    busy_latencies_ms = np.concatenate([latencies_ms for _, latencies_ms in results_by_url.values()])
    rows = []
    for condition, latencies_ms in (("console idle", idle_latencies_ms), ("console busy", busy_latencies_ms)):
        percentiles_ms = np.percentile(latencies_ms, [50, 99, 100])
        rows.append([condition, f"{len(latencies_ms):,}", *(f"{value_ms:,.1f}" for value_ms in percentiles_ms)])
    print_table(["API latency", "requests", "median", "99th percentile", "max"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", nargs="?", help="a built workspace; the API requests log impressions in it")
    parser.add_argument("--people", type=int, default=20_000, help="users of the synthetic shop, without a workspace")
    parser.add_argument("--model", default="item-cf", help="the model of the synthetic shop")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = limner.Workspace(options.workspace or Path(directory, "shop"))
        if not options.workspace:
            workspace.ingest(write_synthetic_shop(Path(directory, "events.parquet"), options.people * EVENTS_PER_USER))
            workspace.build(model=options.model)
        idle_latencies_ms, results_by_url = measure_console(workspace)
        manifest = workspace.manifest
    print(f"{manifest.user_count:,} users and {manifest.event_count:,} events. Times are in milliseconds.\n")
    print_page_timings(results_by_url)
    print_api_latencies(idle_latencies_ms, results_by_url)


if __name__ == "__main__":
    main()
