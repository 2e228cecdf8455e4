"""The service with one worker, under load from wrk on the loopback interface.

The main benchmark requests the default scene for random users, a tenth of whom have queued events, and compares it
with FastAPI around implicit's ALS. These scenarios run only from this module's command line:

writes: durable event batches of 100, with event ids and random users, while recommendations are served.
kills: `kill -9` under write load, with retries and builds. A final build must have each acknowledged event once.
switches: counts the failed requests while new snapshots replace old ones.
memory: the worker's resident memory under an endless stream of unknown ids.
"""

import argparse
import itertools
import random
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pyarrow as pa

import limner
from benchmarks.common import get_dataset_path, print_table
from benchmarks.measurement import BenchmarkResult, ResourceUsage
from benchmarks.server_process import API_KEY, ServerProcess, WrkRunner

CONNECTION_COUNT = 32
WRITER_COUNT = 4
BATCH_SIZE = 100
ROUND_COUNT = 3
ROUND_SECONDS = 6
WARM_UP_SECONDS = 1
SWITCH_COUNT = 5
SWITCH_TIMEOUT_SECONDS = 590
MEMORY_SAMPLE_COUNT = 8
CONTINUOUS_REBUILD_MINUTES = 0.001
MAX_SEND_ATTEMPTS = 3000
RETRY_DELAY_SECONDS = 0.05
SMALL_USER_COUNT = 500
SMALL_ITEM_COUNT = 200
SMALL_EVENT_COUNT = 5000

# Arguments: the path prefix and the number of users.
RECOMMENDATION_SCRIPT = """
    function request()
        return wrk.format("GET", "/%s/users/" .. math.random(0, %d - 1) .. "/recommendations?n=10")
    end
"""
UNKNOWN_USER_SCRIPT = """
    request_count = 0
    function request()
        request_count = request_count + 1
        local id = "unknown-" .. run_id .. "-" .. request_count
        if request_count % 10 == 0 then
            return wrk.format("POST", "/v1/events", nil, '{"user":"' .. id .. '","item":"' .. id .. '"}')
        end
        return wrk.format("GET", "/v1/users/" .. id .. "/recommendations?exclude=" .. id)
    end
"""
# Arguments: the batch size, the number of users and the number of items.
EVENT_SCRIPT = """
    event_count = 0
    function request()
        local events = {}
        for index = 1, %d do
            event_count = event_count + 1
            events[index] = '{"user":"' .. math.random(0, %d - 1) .. '","item":"' .. math.random(0, %d - 1)
                .. '","action":"click","event_id":"' .. run_id .. "-" .. event_count .. '"}'
        end
        return wrk.format("POST", "/v1/events", nil, '{"events":[' .. table.concat(events, ",") .. "]}")
    end
"""


def create_server(workspace, rebuild_minutes=0):
    """Return a `ServerProcess` for `workspace`, which starts when its context is entered."""
    return ServerProcess("limner", "serve", "-w", workspace.path, "--rebuild-every", rebuild_minutes)


def copy_gowalla_workspace(options, scratch_directory):
    """Return a Gowalla workspace in which a tenth of the users have three queued events. Its ids count from 0."""
    if options.workspace is None:
        template = limner.Workspace(Path(options.scratch, "gowalla"))
        template.ingest(get_dataset_path("gowalla/train.tsv.gz"))
        template.build()
        template.live()
        options.workspace = template.path
    workspace = limner.Workspace(shutil.copytree(options.workspace, scratch_directory / "shop"))
    random_generator = random.Random(0)
    manifest = workspace.manifest
    active_users = random_generator.sample(range(manifest.user_count), manifest.user_count // 10)
    workspace.live().record(
        {"user": str(user), "item": str(random_generator.randrange(manifest.item_count)), "action": "click"}
        for user in active_users * 3
    )
    return workspace


def build_small_workspace(scratch_directory):
    """Return a workspace of random events that builds quickly."""
    random_generator = random.Random(0)
    events = [
        {"user": str(index % SMALL_USER_COUNT), "item": str(random_generator.randrange(SMALL_ITEM_COUNT))}
        for index in range(SMALL_EVENT_COUNT)
    ]
    workspace = limner.Workspace(scratch_directory / "shop")
    workspace.ingest(pa.Table.from_pylist(events))
    workspace.build(model="item-cf")
    return workspace


def measure_recommendations(options, scratch_directory):
    """Compare the time per request, which is 1 / throughput, as the median of interleaved rounds after a warm-up."""
    workspace = copy_gowalla_workspace(options, scratch_directory)
    single_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")
    uvicorn_flags = ("--no-access-log", "--no-server-header", "--no-proxy-headers", "--log-level", "warning")
    peer = ServerProcess("uvicorn", "--factory", "benchmarks.service_peer:create_app", *uvicorn_flags, **single_thread)
    with create_server(workspace) as limner_server, peer:
        targets = {
            "limner": (limner_server, "v1"),
            "implicit, def": (peer, "def"),
            "implicit, async def": (peer, "async"),
        }
        samples = {name: [] for name in targets}
        for duration_seconds in (WARM_UP_SECONDS, *[options.seconds] * ROUND_COUNT):
            for name, (server, path_prefix) in targets.items():
                script = RECOMMENDATION_SCRIPT % (path_prefix, workspace.manifest.user_count)
                load = WrkRunner(
                    server, script, scratch_directory, duration_seconds, CONNECTION_COUNT
                ).wait_for_result()
                assert not load.failure_count, f"{name} failed {load.failure_count} requests"
                samples[name].append(
                    (1 / load.requests_per_second, server.get_resident_mebibytes(), load.p99_milliseconds)
                )

    usages = {}
    p99_milliseconds = {}
    for name, (_warm_up, *rounds) in samples.items():
        seconds, mebibytes, p99_milliseconds[name] = map(statistics.median, zip(*rounds, strict=True))
        usages[name] = ResourceUsage(seconds, mebibytes)
    result = BenchmarkResult.from_usages("serve a list, under load", "gowalla", "HTTP", usages)
    note = f"p99 {p99_milliseconds['limner']:.0f} and {p99_milliseconds[result.baseline_name]:.0f} ms"
    return result._replace(note=note)


def run_benchmarks(_options):
    """Yield this suite's results for `python -m benchmarks`."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        options = argparse.Namespace(workspace=None, scratch=scratch_directory, seconds=ROUND_SECONDS)
        yield measure_recommendations(options, Path(scratch_directory))


def measure_writes(options, scratch_directory):
    """Print the throughput and latency of concurrent event batches and recommendation requests."""
    workspace = copy_gowalla_workspace(options, scratch_directory)
    manifest = workspace.manifest
    duration_seconds = options.seconds * ROUND_COUNT
    read_script = RECOMMENDATION_SCRIPT % ("v1", manifest.user_count)
    write_script = EVENT_SCRIPT % (BATCH_SIZE, manifest.user_count, manifest.item_count)
    with create_server(workspace) as server:
        initial_cpu_seconds = server.get_cpu_seconds()
        initial_queued_count = _read_metric(server, "limner_records_since_build")
        reader = WrkRunner(server, read_script, scratch_directory, duration_seconds, CONNECTION_COUNT)
        writes = WrkRunner(server, write_script, scratch_directory, duration_seconds, options.writers).wait_for_result()
        reads = reader.wait_for_result()
        busy_cores = (server.get_cpu_seconds() - initial_cpu_seconds) / writes.duration_seconds
        stored_count = _read_metric(server, "limner_records_since_build") - initial_queued_count
    assert writes.failure_count == reads.failure_count == 0, "requests failed"
    assert stored_count >= writes.request_count * BATCH_SIZE, "fewer events were stored than acknowledged"
    row = [
        f"{writes.requests_per_second * BATCH_SIZE:,.0f}",
        f"{writes.p99_milliseconds:.0f}",
        f"{reads.requests_per_second:,.0f}",
        f"{reads.p99_milliseconds:.0f}",
        f"{busy_cores:.2f}",
    ]
    print_table(["events per second", "p99, ms", "pages per second", "p99, ms", "busy cores"], [row])


def check_durability(options, scratch_directory):
    """Kill the service repeatedly under write load, and check that each acknowledged event is stored exactly once.

    Event n is an order with the amount n, and each batch belongs to its own user. Writers retry a batch until it is
    acknowledged, and send every tenth batch twice. A kill also ends the scheduled build, so one build is run to
    completion after every tenth kill.
    """
    workspace = build_small_workspace(scratch_directory)
    random_generator = random.Random(0)
    batch_indices = itertools.count()
    stop_requested = threading.Event()

    def write_batches():
        totals_by_user = {}
        retry_count = 0
        with limner.Client(server.address, API_KEY) as client:
            while not stop_requested.is_set():
                batch_index = next(batch_indices)
                user = f"b{batch_index}"
                orders = range(batch_index * BATCH_SIZE + 1, (batch_index + 1) * BATCH_SIZE + 1)
                events = [{"user": user, "item": "0", "order": n, "amount": n, "event_id": n} for n in orders]
                for _ in range(2 if batch_index % 10 == 0 else 1):
                    if _send_until_acknowledged(client, events) > 1:
                        retry_count += 1
                totals_by_user[user] = (BATCH_SIZE, sum(orders))
        return totals_by_user, retry_count

    with create_server(workspace, CONTINUOUS_REBUILD_MINUTES) as server, ThreadPoolExecutor(WRITER_COUNT) as pool:
        writers = [pool.submit(write_batches) for _ in range(WRITER_COUNT)]
        try:
            for kill_count in range(1, options.kills + 1):
                time.sleep(random_generator.uniform(0.05, 0.4))
                server.kill()
                server.start()
                if kill_count % 10 == 0:
                    workspace.build()
        finally:
            stop_requested.set()
        results = [writer.result() for writer in writers]

    workspace.build()
    expected_totals = {}
    for totals_by_user, _ in results:
        expected_totals |= totals_by_user
    rows = workspace.labels().select(["user", "events", "spend"]).to_pylist()
    actual_totals = {row["user"]: (row["events"], row["spend"]) for row in rows if row["user"].startswith("b")}
    assert actual_totals == expected_totals, "acknowledged events were lost or duplicated"
    event_count = len(expected_totals) * BATCH_SIZE
    retry_count = sum(count for _, count in results)
    print(f"{options.kills} kills, {event_count:,} events, {retry_count} batches retried: none lost or duplicated")


def check_snapshot_switches(options, scratch_directory):
    """Check that no request fails while scheduled builds replace the served snapshot."""
    connection_counts = {
        RECOMMENDATION_SCRIPT % ("v1", SMALL_USER_COUNT): CONNECTION_COUNT,
        EVENT_SCRIPT % (1, SMALL_USER_COUNT, SMALL_ITEM_COUNT): WRITER_COUNT,
    }
    build_times = set()
    with create_server(build_small_workspace(scratch_directory), CONTINUOUS_REBUILD_MINUTES) as server:
        runners = [
            WrkRunner(server, script, scratch_directory, SWITCH_TIMEOUT_SECONDS + 10, connection_count)
            for script, connection_count in connection_counts.items()
        ]
        deadline = time.monotonic() + SWITCH_TIMEOUT_SECONDS
        try:
            while len(build_times) <= options.switches and time.monotonic() < deadline:
                build_times.add(_read_metric(server, "limner_built_timestamp_seconds"))
                time.sleep(0.5)
        finally:
            loads = [runner.stop_load() for runner in runners]
    request_count = sum(load.request_count for load in loads)
    failure_count = sum(load.failure_count for load in loads)
    print(f"{len(build_times) - 1} switches during {request_count:,} requests: {failure_count} failed")
    assert not failure_count
    assert len(build_times) > options.switches


def measure_memory(options, scratch_directory):
    """Print the worker's memory over time. Every request has a new id, and every tenth request is an event."""
    rows = []
    request_count = 0
    with create_server(copy_gowalla_workspace(options, scratch_directory)) as server:
        for _ in range(MEMORY_SAMPLE_COUNT):
            runner = WrkRunner(server, UNKNOWN_USER_SCRIPT, scratch_directory, options.seconds, CONNECTION_COUNT)
            load = runner.wait_for_result()
            assert not load.failure_count
            request_count += load.request_count
            rows.append([f"{request_count:,}", f"{server.get_resident_mebibytes():.1f}"])
    print_table(["unknown ids", "resident MiB"], rows)


def _send_until_acknowledged(client, events):
    """Return the number of attempts that it took."""
    for attempt_count in range(1, MAX_SEND_ATTEMPTS + 1):
        try:
            client.record(events)
            return attempt_count
        except httpx.TransportError:
            time.sleep(RETRY_DELAY_SECONDS)
    raise TimeoutError("The service did not restart.")


def _read_metric(server, name):
    lines = server.fetch_text("/metrics").splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(name))


SCENARIOS = {
    "writes": measure_writes,
    "kills": check_durability,
    "switches": check_snapshot_switches,
    "memory": measure_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", help="the scenarios to run; all by default")
    parser.add_argument("--workspace", help="a built workspace of gowalla's train.tsv.gz, which is copied")
    parser.add_argument("--seconds", type=int, default=ROUND_SECONDS, help="the duration of one round")
    parser.add_argument("--writers", type=int, default=CONNECTION_COUNT, help="the connections that send batches")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--switches", type=int, default=SWITCH_COUNT)
    options = parser.parse_args()
    if not set(options.scenarios) <= set(SCENARIOS):
        parser.error(f"the scenarios are {', '.join(SCENARIOS)}")
    with tempfile.TemporaryDirectory() as options.scratch:
        for name in options.scenarios or SCENARIOS:
            SCENARIOS[name](options, Path(tempfile.mkdtemp(dir=options.scratch)))


if __name__ == "__main__":
    main()
