"""A Python label in a real command-line process, where pandas is not yet imported at start-up."""

import os
import subprocess
import sys

import limner

LABEL_MODULE = """
import pandas as pd

def compute_position(users, events):
    return pd.Series([1, None, 3], index=[2, 0, 1], dtype="Int64")
"""


def test_build_command_reads_integer_indexed_series_by_position(write_file):
    workspace = limner.Workspace("shop")
    workspace.ingest(write_file("user,item\na,x\nb,x\nc,y\n"))
    write_file(LABEL_MODULE, "custom_labels.py")
    with (workspace.path / "limner.toml").open("a") as config_file:
        config_file.write('\n[labels.position]\npython = "custom_labels:compute_position"\n')
    python_path = os.pathsep.join(filter(None, [".", os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "limner", "build", "-w", "shop", "--model", "popular"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path}, check=True)
    assert workspace.labels()["position"].to_pylist() == [1, None, 3]
