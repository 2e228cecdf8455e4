"""The dataset directory, and the Markdown table that benchmarks print."""

import os
import platform
import sys
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("LIMNER_DATA", Path(__file__).parents[2] / "shared" / "data"))


def get_dataset_path(name):
    """Return the path of a dataset file, or exit if it is missing."""
    path = DATA_DIRECTORY / name
    if not path.exists():
        sys.exit(f"{path} is missing. Set LIMNER_DATA to the directory that holds the datasets.")
    return path


def print_table(header, rows):
    """Print a Markdown table, followed by a description of this machine."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(f"\n{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
