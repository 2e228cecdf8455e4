"""Compares CSV ingestion with a plain DuckDB copy to Parquet, and identity resolution with NetworkX.

DuckDB's copy validates nothing, so the target for ingestion is half of its speed. A daily import should take
about as long after a year as in the first week.
"""

import shutil
import statistics
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measurement import BenchmarkResult, ResourceUsage, measure_command, measure_interleaved

INGESTION_TARGET_SPEEDUP = 0.5
DAILY_IMPORT_COUNT = 300
DAILY_ROW_COUNT = 200
MAX_DAILY_IMPORT_SLOWDOWN = 1.5
SHARED_EMAIL_PROBABILITY = 0.05
NARROW_COLUMN_COUNT = 5
WIDE_COLUMN_COUNT = 14
NARROW_LOG_QUERY = (
    "SELECT n // 100 AS user_id, hash(n) % 400000 AS item_id, hash(n) % 5000 AS category_id, "
    "['pv', 'pv', 'pv', 'cart', 'buy'][n % 5 + 1] AS behavior, 1511544070 + hash(n + 1) % 700000 AS timestamp "
    "FROM range({event_count}) AS numbers(n)"
)


def run_duckdb_copy(query, output_path):
    """Write the result of `query` to a file in a new process, and return its resource usage."""
    return measure_command("-c", f"import duckdb; duckdb.sql(\"COPY ({query}) TO '{output_path}'\")")


def benchmark_csv_ingestion(event_count, run_count, *, is_narrow):
    with tempfile.TemporaryDirectory() as temporary_directory:
        log_path = Path(temporary_directory, "log.csv")
        workspace_path = Path(temporary_directory, "shop")
        if is_narrow:
            run_duckdb_copy(NARROW_LOG_QUERY.format(event_count=event_count), log_path)
        else:
            measure_command("-m", "limner", "datasets", "synthetic-shop", "--events", event_count, "-o", log_path)

        limner_usages = []
        duckdb_usages = []
        for _ in range(run_count):
            shutil.rmtree(workspace_path, ignore_errors=True)
            limner_usages.append(
                measure_command("-m", "limner", "ingest", log_path, "-w", workspace_path, "--timezone", "Asia/Shanghai")
            )
            duckdb_usages.append(run_duckdb_copy(f"FROM '{log_path}'", Path(temporary_directory, "copy.parquet")))
    return BenchmarkResult(
        job="import CSV",
        dataset=f"{event_count:,} rows of {NARROW_COLUMN_COUNT if is_narrow else WIDE_COLUMN_COUNT} columns",
        interface="command",
        limner_usage=min(limner_usages),
        baseline_name="DuckDB's copy",
        baseline_usage=min(duckdb_usages),
        target_speedup=INGESTION_TARGET_SPEEDUP,
    )


def write_daily_export(path, day, id_column):
    """Write one day of purchases. The last row repeats the first of a much earlier day, as a late retry does."""
    rows = [(day, index) for index in range(DAILY_ROW_COUNT - 1)] + [(day // 2, 0)]
    lines = [
        f"{row_day:03}-{index:03}-x,u{index},i{index % 40},{datetime(2024, 1, 1) + timedelta(row_day, 400 * index)},9.5"
        for row_day, index in rows
    ]
    path.write_text("\n".join([f"{id_column},user,item,time,amount", *lines]))


def benchmark_daily_imports(id_column, clock=time.perf_counter):
    """Compare the median time of the last five daily imports with that of the 3rd to 7th, in one process."""
    import limner

    durations_seconds = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = limner.Workspace(Path(temporary_directory, "shop"))
        log_path = Path(temporary_directory, "day.csv")
        for day in range(1, DAILY_IMPORT_COUNT + 1):
            write_daily_export(log_path, day, id_column)
            start_seconds = clock()
            audit = workspace.ingest(log_path, timezone="UTC")
            durations_seconds.append(clock() - start_seconds)
            assert audit.already_there.row_count == (day > 1)
        start_seconds = clock()
        event_count = workspace.build(model="popular").event_count
        build_seconds = clock() - start_seconds
    assert event_count == DAILY_IMPORT_COUNT * (DAILY_ROW_COUNT - 1) + 1
    return BenchmarkResult(
        job=f"daily import {DAILY_IMPORT_COUNT}",
        dataset=f"{DAILY_ROW_COUNT} rows with {id_column}",
        interface="Python",
        limner_usage=ResourceUsage(statistics.median(durations_seconds[-5:])),
        baseline_name="daily import 3",
        baseline_usage=ResourceUsage(statistics.median(durations_seconds[2:7])),
        target_speedup=round(1 / MAX_DAILY_IMPORT_SLOWDOWN, 2),
        note=f"the build of all imports takes {build_seconds:.1f} s",
    )


def generate_link_tables(link_count):
    """Return user-device and user-email links in random order. Some users share an email address, but none a device."""
    generator = np.random.default_rng(0)
    user_count = link_count * 2 // 5
    email_link_count = link_count // 4
    device_owners = generator.integers(user_count, size=link_count - email_link_count)
    email_owners = generator.permutation(user_count)[:email_link_count]
    is_shared = generator.random(len(email_owners)) < SHARED_EMAIL_PROBABILITY
    email_indices = np.where(is_shared, np.roll(email_owners, 1), email_owners)
    device_indices = generator.permutation(len(device_owners))
    device_links = {
        "user": [f"u{index}" for index in device_owners],
        "device": [f"d{index}" for index in device_indices],
    }
    email_links = {
        "user": [f"u{index}" for index in email_owners],
        "email": [f"person{index}@example.com" for index in email_indices],
    }
    return [pa.table(device_links), pa.table(email_links)]


def benchmark_identity_resolution(link_count, run_count):
    """Time mapping text ids to users. Limner also normalizes the ids and filters out implausible ones."""
    import networkx

    from limner.data.identity.resolution import resolve_identities

    link_tables = generate_link_tables(link_count)
    edges = []
    for table in link_tables:
        edges += zip(*table.to_pydict().values(), strict=True)

    def mark_canonical_ids_with_limner():
        return resolve_identities(link_tables).ids["name"]

    def count_users_with_networkx():
        graph = networkx.Graph()
        graph.add_edges_from(edges)
        components = enumerate(networkx.connected_components(graph))
        user_by_id = {raw_id: user_index for user_index, raw_ids in components for raw_id in raw_ids}
        return len(set(user_by_id.values()))

    jobs = {"limner": mark_canonical_ids_with_limner, "networkx": count_users_with_networkx}
    usages, results = measure_interleaved(jobs, run_count)
    assert np.sum(results["limner"]) == results["networkx"]
    return BenchmarkResult.from_usages("resolve identities", f"{link_count:,} links", "Python", usages)


def run_benchmarks(options):
    for is_narrow in (False, True):
        yield benchmark_csv_ingestion(options.events, options.runs, is_narrow=is_narrow)
    for id_column in ("event_id", "order_id"):
        yield benchmark_daily_imports(id_column)
    for link_count in (options.events // 500, options.events // 5):
        yield benchmark_identity_resolution(link_count, run_count=1)
