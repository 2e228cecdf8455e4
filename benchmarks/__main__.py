"""Time every feature through each interface, and print the jobs sorted by their gap to the target."""

import argparse
import compileall
import os
import sys
import warnings
from collections import defaultdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from benchmarks.common import print_table
from benchmarks.measurement import THREAD_COUNT, run_in_subprocess

SUITES = (
    "neighborhood_models",
    "frames",
    "als",
    "rectools",
    "ingestion",
    "labels",
    "rules",
    "experiment_analysis",
    "startup",
    "interfaces",
    "service",
)
MATRIX_SHAPES = ("ml-latest-small", "ml-1m", "gowalla", "wide", "tall", "dense", "weighted")
HEADER = ("job", "interface", "inputs", "speedup", "target", "worst input", "Limner", "baseline")
# Three significant digits would round anything longer to 1e+03 ms.
MAX_SECONDS_SHOWN_AS_MS = 0.9995


def format_usage(usage):
    is_short = usage.seconds < MAX_SECONDS_SHOWN_AS_MS
    duration = f"{1000 * usage.seconds:.3g} ms" if is_short else f"{usage.seconds:.3g} s"
    return duration if usage.megabytes is None else f"{duration}, {usage.megabytes:,.0f} MB"


def format_speedup(result):
    """Round down, so that a miss never looks like its target, and show a miss in bold."""
    if result.speedup >= 10:
        scale = 1
    elif result.speedup >= 1:
        scale = 10
    else:
        scale = 100
    text = f"{int(result.speedup * scale) / scale:g}×"
    return text if result.speedup >= result.target_speedup else f"**{text}**"


def format_job_row(results):
    """Summarize the results of one job, which are sorted worst first, in the columns of `HEADER`."""
    worst = results[0]
    speedup_range = " to ".join(dict.fromkeys(map(format_speedup, (worst, results[-1]))))
    return (
        worst.job,
        worst.interface,
        len(results),
        speedup_range,
        f"{worst.target_speedup:g}×",
        worst.dataset,
        format_usage(worst.limner_usage),
        f"{worst.baseline_name}: {format_usage(worst.baseline_usage)}",
    )


def run_suite(suite, options):
    """Run one suite, printing each result to standard error as it arrives."""
    results = []
    for result in import_module(f"benchmarks.{suite}").run_benchmarks(options):
        job, interface, _, *details = format_job_row([result])
        print(job, interface, *details, result.note, sep=" | ", file=sys.stderr, flush=True)
        results.append(result)
    return results


def print_summary(results):
    results_by_job = defaultdict(list)
    for result in sorted(results, key=lambda result: result.speedup / result.target_speedup):
        results_by_job[result.job, result.interface].append(result)
    print_table(HEADER, map(format_job_row, results_by_job.values()))


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--shapes", nargs="+", choices=MATRIX_SHAPES, default=MATRIX_SHAPES, help="the input matrices")
    parser.add_argument("--events", type=int, default=10_000_000, help="the size of the large synthetic logs")
    parser.add_argument("--runs", type=int, default=3, help="the repetitions after the first; slow jobs get fewer")
    parser.add_argument("--rectools", default=".venv-rectools/bin/python", help="a Python with RecTools installed")
    options = parser.parse_args()
    if not set(options.suites) <= set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    return options


def main():
    options = parse_arguments()
    for variable in ("LIMNER_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ[variable] = str(THREAD_COUNT)
    # An installed package has bytecode, so start-up times must not include compiling it.
    compileall.compile_dir(find_spec("limner").submodule_search_locations[0], quiet=1)
    warnings.simplefilter("ignore")
    results = []
    for suite in options.suites or SUITES:
        results += run_in_subprocess(partial(run_suite, suite, options))
    print_summary(results)


if __name__ == "__main__":
    main()
