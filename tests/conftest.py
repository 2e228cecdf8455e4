"""Fixtures that all tests share."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from playwright.sync_api import sync_playwright

import limner
from limner.cli.app import main
from tests.support.sample_shop import build_sample_workspace

# Shrinking is disabled, because it would build hundreds of workspaces before it reported a failure.
settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")

DATA_DIRECTORY = Path(os.environ.get("LIMNER_DATA", Path(__file__).parents[2] / "shared" / "data")).resolve()
DISABLED_BROWSER_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIMNER_WORKSPACE", raising=False)
    monkeypatch.setattr("tzlocal.get_localzone_name", lambda: "UTC")


@pytest.fixture
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the real datasets are absent: set LIMNER_DATA to their directory")
    return DATA_DIRECTORY


@pytest.fixture
def write_file():
    """A function that writes text to a file in the working directory, and returns the file name."""

    def write_text(text, name="log.csv", encoding="utf-8"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))
        return name

    return write_text


@pytest.fixture
def run_cli(capsys):
    """A function that runs the `limner` command in this process, and returns a `CliResult`."""

    def run_command(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        return CliResult(exit_code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def shared_workspace(tmp_path_factory):
    """The built workspace of `tests.support.sample_shop`. Tests must not modify it."""
    return build_sample_workspace(tmp_path_factory.mktemp("shared") / "shop")


@pytest.fixture
def workspace_copy(shared_workspace):
    """A modifiable copy of `shared_workspace`, in the directory "shop"."""
    return limner.Workspace(shutil.copytree(shared_workspace.path, "shop"))


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. Its scope is one module, because Playwright's event loop occupies the main thread."""
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("chromium is not on the PATH, so pages are not tested in a browser")
    arguments = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_BROWSER_FEATURES)]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=arguments) as chromium,
    ):
        yield chromium
