"""Compares the fact labels of the synthetic shop with a pandas implementation, from memory and from Parquet.

The results must be equal. From Parquet, Limner also validates every value, while pandas is given each column's role.
"""

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq

import limner
from benchmarks.measurement import BenchmarkResult, measure_interleaved
from limner.data.events.as_of import count_events_by_day, find_main_date_range, infer_as_of
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.labels.base import LogMetadata
from limner.labels.evaluator import LabelEvaluator
from limner.labels.registry import FACT_LABELS
from tests.support import reference_labels
from tests.support.label_checks import EVENT_LABELS, SHOP_ROLES, find_differences, get_next_midnight

TIMEZONE = "Asia/Shanghai"
UNUSED_COLUMNS = ["unit_price", "payment_method"]
TARGET_SPEEDUP = 5


def infer_metadata(events):
    daily_counts = count_events_by_day(events)
    actions = frozenset(pc.unique(events.table["action"]).to_pylist())
    roles = frozenset([*events.table.column_names, "clock"])
    first_day, last_day = find_main_date_range(daily_counts)
    return LogMetadata(infer_as_of(daily_counts, TIMEZONE), TIMEZONE, roles, actions, first_day, last_day)


def compute_labels_with_limner(events, metadata):
    timelines = PartitionedTimelines.from_events(events)
    return LabelEvaluator(FACT_LABELS, timelines, metadata, demographics={}).build_label_table()


def read_frame(log_path):
    columns = [name for name in pq.read_schema(log_path).names if name not in UNUSED_COLUMNS]
    frame = pd.read_parquet(log_path, columns=columns).rename(columns=SHOP_ROLES)
    return frame.assign(time=frame.time.dt.tz_localize(TIMEZONE))


def compare_jobs(input_name, event_count, jobs, run_count):
    """Time the Limner job and the pandas job, and assert that their labels are equal."""
    usages, results = measure_interleaved(jobs, run_count)
    differences = find_differences(results["limner"], results["pandas"], EVENT_LABELS)
    assert not differences, differences
    job_name = f"fact labels, from {input_name}"
    return BenchmarkResult.from_usages(job_name, f"{event_count:,} events", "Python", usages, TARGET_SPEEDUP)


def benchmark_log(log_path, event_count, run_count):
    """Yield the results from memory and from Parquet. Both sides are given the as-of time, and start from text ids."""
    events = limner.read_events(log_path, timezone=TIMEZONE)
    frame = read_frame(log_path)
    metadata = infer_metadata(events)
    as_of = get_next_midnight(frame.time)
    memory_jobs = {
        "limner": partial(compute_labels_with_limner, events, metadata),
        "pandas": partial(reference_labels.compute_facts, frame, as_of),
    }
    yield compare_jobs("memory", event_count, memory_jobs, run_count)

    del events, frame, memory_jobs
    parquet_jobs = {
        "limner": lambda: compute_labels_with_limner(limner.read_events(log_path, timezone=TIMEZONE), metadata),
        "pandas": lambda: reference_labels.compute_facts(read_frame(log_path), as_of),
    }
    yield compare_jobs("Parquet", event_count, parquet_jobs, run_count)


def run_benchmarks(options):
    for event_count, run_count in ((options.events // 100, options.runs), (options.events, 1)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            log_path = Path(temporary_directory, "shop.parquet")
            pq.write_table(limner.datasets.synthetic_shop(event_count).drop_columns(["device_id", "title"]), log_path)
            yield from benchmark_log(log_path, event_count, run_count)
