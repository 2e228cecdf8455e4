"""Time and memory of `limner.analyze` on a synthetic log, compared with a pandas and SciPy script."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import limner
from benchmarks.measurement import BenchmarkResult, measure_interleaved
from limner.common.time_units import SECONDS_PER_DAY
from tests.support.reference_experiments import METRICS, compute_reference_statistics, extract_statistics

_EVENTS_PER_USER = 10
_ITEM_COUNT = 50_000
_LOG_DAYS = 56
_FIRST_EXPOSURE_DAY = 28
_LAST_EXPOSURE_DAY = 50
_ACTION_PROBABILITIES = {"impression": 0.8, "click": 0.12, "purchase": 0.08}
_SMALL_LOG_DIVISOR = 100
_REQUIRED_COLUMNS = ["user", "action", "time", "amount"]


def write_inputs(directory, event_count):
    """Write the events and the exposures of a synthetic experiment, each as Parquet and as CSV."""
    rng = np.random.default_rng(0)
    start = np.datetime64("2026-01-01", "s")
    users = pa.array([f"u{index}" for index in range(event_count // _EVENTS_PER_USER)])
    items = pa.array([f"i{index}" for index in range(_ITEM_COUNT)])
    actions = list(_ACTION_PROBABILITIES)
    action_indices = rng.choice(len(actions), event_count, p=list(_ACTION_PROBABILITIES.values()))
    has_no_amount = action_indices != actions.index("purchase")
    events = {
        "user": users.take(rng.integers(len(users), size=event_count)),
        "item": items.take(rng.integers(len(items), size=event_count)),
        "action": pa.array(actions).take(action_indices),
        "time": start + np.sort(rng.integers(_LOG_DAYS * SECONDS_PER_DAY, size=event_count)),
        "amount": pa.array(np.ceil(100 * rng.lognormal(3, 1, event_count)) / 100, mask=has_no_amount),
    }
    exposure_range_seconds = (_FIRST_EXPOSURE_DAY * SECONDS_PER_DAY, _LAST_EXPOSURE_DAY * SECONDS_PER_DAY)
    exposures = {
        "user": users.take(rng.permutation(len(users))),
        "arm": pa.array(["control", "new"]).take(rng.integers(2, size=len(users))),
        "time": start + np.sort(rng.integers(*exposure_range_seconds, len(users))),
    }
    for name, columns in {"events": events, "exposures": exposures}.items():
        pq.write_table(pa.table(columns), directory / f"{name}.parquet")
        csv.write_csv(pa.table(columns), directory / f"{name}.csv", csv.WriteOptions(quoting_style="none"))


def analyze_with_limner(events, exposures):
    """Return Limner's statistics for two files or data frames."""
    return extract_statistics(limner.analyze(events, exposures, METRICS, timezone="UTC"))


def analyze_with_pandas(events, exposures):
    """Return the reference statistics. Only the required columns are read, with Arrow's reader and no validation."""
    if isinstance(events, Path) and events.suffix == ".csv":
        events = pd.read_csv(events, engine="pyarrow", usecols=_REQUIRED_COLUMNS)
        exposures = pd.read_csv(exposures, engine="pyarrow")
    elif isinstance(events, Path):
        events = pd.read_parquet(events, columns=_REQUIRED_COLUMNS)
        exposures = pd.read_parquet(exposures)
    return compute_reference_statistics(events, exposures)


def prepare_inputs(directory, input_format):
    """Return the events and the exposures: as paths for "CSV" and "Parquet", and as data frames for "memory"."""
    suffix = "csv" if input_format == "CSV" else "parquet"
    paths = [directory / f"events.{suffix}", directory / f"exposures.{suffix}"]
    return list(map(pd.read_parquet, paths)) if input_format == "memory" else paths


def run_benchmarks(options):
    """Yield one result per log size and input format, after checking that both analyses agree."""
    for event_count in (options.events // _SMALL_LOG_DIVISOR, options.events):
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory), event_count)
            for input_format in ("CSV", "Parquet", "memory"):
                inputs = prepare_inputs(Path(directory), input_format)
                jobs = {
                    "limner": partial(analyze_with_limner, *inputs),
                    "pandas": partial(analyze_with_pandas, *inputs),
                }
                usages, results = measure_interleaved(jobs, options.runs)
                np.testing.assert_allclose(*results.values(), rtol=1e-6)
                description = f"{event_count:,} events from {input_format}"
                yield BenchmarkResult.from_usages("analyze an experiment", description, "Python", usages)
