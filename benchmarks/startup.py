"""The fixed costs of a command: its imports and, on the first run after installation, kernel compilation."""

import tempfile
from pathlib import Path

from benchmarks.measurement import BenchmarkResult, ResourceUsage, measure_command

MAX_COMPILE_SECONDS = 15
HELP_TARGET_SPEEDUP = 0.2
EVENT_COUNT = 20_000


def measure_help(run_count):
    help_usage = measure_command("-m", "limner", "--help", runs=run_count)
    import_usage = measure_command("-c", "import cyclopts", runs=run_count)
    return BenchmarkResult(
        "--help", "none", "command", help_usage, "import cyclopts", import_usage, HELP_TARGET_SPEEDUP
    )


def measure_compilation(directory):
    """Subtract the time of a run with a warm kernel cache from that of a run with an empty one."""
    log_path = directory / "shop.csv"
    cache_directory = str(directory / "kernels")
    measure_command("-m", "limner", "datasets", "synthetic-shop", "--events", EVENT_COUNT, "-o", log_path)
    cold = measure_command("-m", "limner", "run", log_path, "-w", directory / "cold", NUMBA_CACHE_DIR=cache_directory)
    warm = measure_command("-m", "limner", "run", log_path, "-w", directory / "warm", NUMBA_CACHE_DIR=cache_directory)
    usage = ResourceUsage(cold.seconds - warm.seconds)
    job = "compile kernels on the first run"
    return BenchmarkResult.from_time_limit(MAX_COMPILE_SECONDS, job, f"{EVENT_COUNT:,} events", "command", usage)


def run_benchmarks(options):
    yield measure_help(3 * options.runs)
    with tempfile.TemporaryDirectory() as directory:
        yield measure_compilation(Path(directory))
