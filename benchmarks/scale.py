"""Measures the time and peak memory of each stage on a large synthetic shop, through the command line."""

import argparse
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
import psutil

from benchmarks.common import print_table
from benchmarks.large_shop import write_large_shop
from limner.pipeline.stages import registry

BYTES_PER_GB = 2**30
MEMORY_POLL_INTERVAL_SECONDS = 0.05
SERVICE_POLL_INTERVAL_SECONDS = 0.1
WARMUP_REQUEST_COUNT = 2000
WARMUP_USER_STRIDE = 97

FIRST_BUILD_STAGE = "identity resolution and metadata"
STAGES_BY_LOG_PREFIX = {
    registry.PARTITION_EVENTS.title: "timelines",
    registry.LABEL_USERS.title: "fact and mined labels",
    "Training prediction models": "predictions",
    registry.PROFILE_ITEMS.title: "items and rules",
    registry.BUILD_TRAINING_SET.title: "training set",
    "Fitting": "auto",
    registry.FIND_SIMILAR_USERS.title: "similar users, publishing",
}
"""The build runs in another process, so the start of a stage is detected from its line on standard error."""


class StageUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float


@dataclass
class RunningStage:
    start_time: float = field(default_factory=time.perf_counter)
    peak_bytes: int = 0


def measure_stages(first_stage, *arguments, stages_by_log_prefix=None):
    """Run a Limner command, and return the usage of each stage. Memory is resident memory, including mapped files."""
    command = [sys.executable, "-m", "limner", *map(str, arguments)]
    stages = {first_stage: RunningStage()}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:

        def detect_stage_starts():
            for line in process.stderr:
                print(f"{time.strftime('%X')} {line}", end="", file=sys.stderr)
                for prefix, name in (stages_by_log_prefix or {}).items():
                    if line.startswith(prefix):
                        stages.setdefault(name, RunningStage())

        reader_thread = threading.Thread(target=detect_stage_starts)
        reader_thread.start()
        while process.poll() is None:
            with suppress(psutil.Error):
                current_stage = list(stages.values())[-1]
                current_stage.peak_bytes = max(current_stage.peak_bytes, psutil.Process(process.pid).memory_info().rss)
            time.sleep(MEMORY_POLL_INTERVAL_SECONDS)
        reader_thread.join()
    if process.returncode:
        sys.exit(f"limner {arguments[0]} failed with exit code {process.returncode}.")

    start_times = [stage.start_time for stage in stages.values()]
    end_times = [*start_times[1:], time.perf_counter()]
    usages = {}
    for (name, stage), end_time in zip(stages.items(), end_times, strict=True):
        usage = StageUsage(end_time - stage.start_time, stage.peak_bytes / BYTES_PER_GB)
        print(f"  {name}: {usage.seconds:.1f} s, {usage.peak_gigabytes:.2f} GB", file=sys.stderr)
        usages[name] = usage
    return usages


def measure_service_startup(workspace_path):
    """Return the time until a service with two workers responds, and the largest private memory of a worker."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [sys.executable, "-m", "limner", "serve", "-w", workspace_path, "--port", str(port)]
    command += ["--workers", "2", "--no-console"]
    environment = os.environ | {"LIMNER_API_KEY": "key"}
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        try:
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", headers={"Authorization": "Bearer key"})
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/users/u1/recommendations", timeout=None).raise_for_status()
                    break
                time.sleep(SERVICE_POLL_INTERVAL_SECONDS)
            startup_seconds = time.perf_counter() - start_time

            for request_index in range(WARMUP_REQUEST_COUNT):
                client.get(f"/users/u{WARMUP_USER_STRIDE * request_index}/recommendations")
            memory_infos = [worker.memory_info() for worker in psutil.Process(process.pid).children()]
            private_bytes = max(memory_info.rss - memory_info.shared for memory_info in memory_infos)
            return StageUsage(startup_seconds, private_bytes / BYTES_PER_GB)
        finally:
            process.terminate()


def measure_pipeline(directory, event_count, memory_limit, extra_steps):
    """Ingest, build and recommend for a shop of `event_count` events, then run `extra_steps`. Return usage by stage."""
    data_directory = directory / f"data-{event_count}"
    workspace_path = directory / f"workspace-{event_count}"
    if not data_directory.exists():
        write_large_shop(data_directory, event_count)

    usages = measure_stages("import", "ingest", data_directory / "log", "-w", workspace_path, "--timezone", "UTC")
    build_arguments = ["build", "-w", workspace_path, "--memory", memory_limit]
    usages |= measure_stages(FIRST_BUILD_STAGE, *build_arguments, stages_by_log_prefix=STAGES_BY_LOG_PREFIX)
    recommend_arguments = ["recommend", "--all", "-o", directory / "recommendations.parquet", "-w", workspace_path]
    usages |= measure_stages("recommendations for all users", *recommend_arguments)
    usages["**total**"] = StageUsage(
        sum(usage.seconds for usage in usages.values()), max(usage.peak_gigabytes for usage in usages.values())
    )

    if "day" in extra_steps:
        day_path = data_directory / "day.parquet"
        usages |= measure_stages("import of one more day", "ingest", day_path, "-w", workspace_path)
    if "rebuild" in extra_steps:
        usages |= measure_stages("rebuild", "build", "-w", workspace_path)
    if "serve" in extra_steps:
        usages |= measure_stages("candidate precomputation", "scene", "hot", "-w", workspace_path)
        usages["service startup (private memory per worker)"] = measure_service_startup(workspace_path)
    return usages


def print_results(event_counts, runs):
    header = ["stage"]
    for event_count in event_counts:
        header += [f"{event_count / 1e6:g} million, s", "GB"]
    rows = []
    for stage in runs[0]:
        row = [stage]
        for usages in runs:
            row += [f"{usages[stage].seconds:.1f}", f"{usages[stage].peak_gigabytes:.1f}"]
        time_ratio = runs[-1][stage].seconds / runs[0][stage].seconds
        rows.append([*row, f"{time_ratio:.1f}×"])
    print_table([*header, "growth"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=int, nargs="*", default=[10_000_000, 100_000_000])
    parser.add_argument("--memory", default="8GB")
    parser.add_argument(
        "--directory", type=Path, help="where to keep the data and the workspaces; 100 million events need 50 GB"
    )
    parser.add_argument("--extra-steps", nargs="*", default=["day", "rebuild", "serve"])
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        runs = [measure_pipeline(directory, count, options.memory, options.extra_steps) for count in options.events]
    print_results(options.events, runs)


if __name__ == "__main__":
    main()
