"""Measures the time and peak memory of Limner and its baselines, on Linux.

It uses only the standard library, because a peer library's separate Python environment imports it too.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

THREAD_COUNT = 2

_MAX_TOTAL_SECONDS = 4  # A job is not repeated once its runs have taken this long in total.
_THREAD_IDLE_SECONDS = 0.1  # Lets the busy-waiting threads of the previous job go to sleep.
_KILOBYTES_PER_MEGABYTE = 1024
_RESET_PEAK_MEMORY = "5"  # A command of /proc/self/clear_refs.

# The peak memory of a child process starts at the size of its parent, so this small process launches the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_seconds = time.perf_counter()
process = subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
if process.returncode:
    sys.exit(process.stderr.decode())
print(time.perf_counter() - start_seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class ResourceUsage(NamedTuple):
    """The wall-clock time and, if it was measured, the peak resident memory of a job."""

    seconds: float
    megabytes: float | None = None


class BenchmarkResult(NamedTuple):
    """Limner's usage on one job, compared with a baseline: the fastest peer, a reference implementation or a limit."""

    job: str
    dataset: str
    interface: str
    limner_usage: ResourceUsage
    baseline_name: str
    baseline_usage: ResourceUsage
    target_speedup: float = 3
    note: str = ""

    @classmethod
    def from_usages(cls, job, dataset, interface, usages, target_speedup=3, note=""):
        """Compare the first entry of the mapping `usages`, which is Limner's, with the fastest of the others."""
        limner_name, *peer_names = usages
        fastest_name = min(peer_names, key=lambda name: usages[name].seconds)
        return cls(
            job, dataset, interface, usages[limner_name], fastest_name, usages[fastest_name], target_speedup, note
        )

    @classmethod
    def from_time_limit(cls, limit_seconds, job, dataset, interface, limner_usage):
        """Compare Limner's usage with a time limit."""
        return cls(job, dataset, interface, limner_usage, "limit", ResourceUsage(limit_seconds), target_speedup=1)

    @property
    def speedup(self):
        return self.baseline_usage.seconds / self.limner_usage.seconds


class RecommenderMeasurement(NamedTuple):
    """The result of `measure_fit_and_recommend`. The peak memory of recommending includes that of fitting."""

    fit_usage: ResourceUsage
    recommend_usage: ResourceUsage
    recommendations: Any


class ResourceMeter:
    """Measures jobs, counting the resident memory above what the process held when the meter was created."""

    def __init__(self):
        gc.collect()
        if pyarrow := sys.modules.get("pyarrow"):
            pyarrow.default_memory_pool().release_unused()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)
        self._initial_megabytes = _read_peak_megabytes()

    def measure_job(self, job):
        """Call `job`, and return its usage and its result."""
        start_seconds = time.perf_counter()
        result = job()
        elapsed_seconds = time.perf_counter() - start_seconds
        return ResourceUsage(elapsed_seconds, _read_peak_megabytes() - self._initial_megabytes), result


def measure_best_time(first_usage, job, runs):
    """Repeat `job` up to `runs` times, and return `first_usage` with the shortest time."""
    durations_seconds = [first_usage.seconds]
    while len(durations_seconds) <= runs and sum(durations_seconds) < _MAX_TOTAL_SECONDS:
        start_seconds = time.perf_counter()
        job()
        durations_seconds.append(time.perf_counter() - start_seconds)
    return first_usage._replace(seconds=min(durations_seconds))


def measure_interleaved(jobs, runs):
    """Run the named `jobs` in turn, `1 + runs` times, so that a slow period of the machine affects all of them.

    Returns:
        The best usage and the last result of each job, both by name.
    """
    usages = {}
    results = {}
    for _ in range(1 + runs):
        for name, job in jobs.items():
            time.sleep(_THREAD_IDLE_SECONDS)
            results[name] = None  # Frees the previous result before memory is measured.
            usage, results[name] = ResourceMeter().measure_job(job)
            usages[name] = min(usage, usages.get(name, usage))
    return usages, results


def measure_fit_and_recommend(adapter, warmup_data, data, runs):
    """Measure a library on `data`, after a run on the small `warmup_data` has loaded all of its code.

    `adapter` is a generator function that takes the data. It yields the fit job and is sent the model, yields the
    recommend job and is sent its output, and finally yields the recommendations as (users, items). Its code between
    the jobs counts toward memory but not toward time.
    """
    for current_data in (warmup_data, data):
        meter = ResourceMeter()
        steps = adapter(current_data)
        fit_job = next(steps)
        fit_usage, model = meter.measure_job(fit_job)
        recommend_job = steps.send(model)
        recommend_usage, output = meter.measure_job(recommend_job)
    return RecommenderMeasurement(
        fit_usage=measure_best_time(fit_usage, fit_job, runs),
        recommend_usage=measure_best_time(recommend_usage, recommend_job, runs),
        recommendations=steps.send(output),
    )


def run_in_subprocess(job):
    """Return the result of `job` from a forked process, so that its memory and threads affect no other job."""
    context = multiprocessing.get_context("fork")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=lambda: child_connection.send(job()))
    process.start()
    child_connection.close()
    try:
        return parent_connection.recv()
    finally:
        process.join()


def measure_command(*arguments, python=sys.executable, runs=1, **environment):
    """Return the best usage of `runs` runs of `python *arguments`, including start-up and imports."""
    command = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, python, *map(str, arguments)]
    outputs = (subprocess.check_output(command, env=os.environ | environment, text=True) for _ in range(runs))
    return min(ResourceUsage(*map(float, output.split())) for output in outputs)


def _read_peak_megabytes():
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return peak_kilobytes / _KILOBYTES_PER_MEGABYTE
