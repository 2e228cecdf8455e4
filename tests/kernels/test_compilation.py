"""Tests for the on-disk cache of compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import limner
from limner.errors import ConfigurationError
from limner.kernels import compilation

# Both scripts print the path of the package and the number of recommendations. They call different kernels.
SCRIPT_TEMPLATE = """
import limner, scipy.sparse
model = limner.models.{model}().fit(scipy.sparse.eye(3))
print(limner.__file__, len(model.recommend(explain={explain})))
"""
ITEM_CF_SCRIPT = SCRIPT_TEMPLATE.format(model="ItemCF", explain=False)
POPULAR_SCRIPT = SCRIPT_TEMPLATE.format(model="Popular", explain=True)


def test_only_first_run_compiles_even_from_read_only_installation(tmp_path):
    package_directory = tmp_path / "site" / "limner"
    shutil.copytree(Path(limner.__file__).parent, package_directory, ignore=shutil.ignore_patterns("__pycache__"))
    for init_path in package_directory.rglob("__init__.py"):
        (init_path.parent / "__pycache__").touch()  # unlike file permissions, this also blocks root
    environment = os.environ | {
        "PYTHONPATH": str(package_directory.parent),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "NUMBA_CACHE_DIR": "",
    }

    def run_script(script):
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    first_run = run_script(ITEM_CF_SCRIPT)
    assert first_run.stdout == f"{package_directory / '__init__.py'} 0\n"
    assert first_run.stderr.count("only this first run") == 1

    second_run = run_script(POPULAR_SCRIPT)
    *_, recommendation_count = second_run.stdout.split()
    assert int(recommendation_count) == 3 * 2  # each of the three users gets the items of the other two
    assert second_run.stderr == ""


def test_disabled_jit_raises_a_clear_error(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(ConfigurationError, match="NUMBA_DISABLE_JIT"):
        compilation._load_kernel(lambda: None)
