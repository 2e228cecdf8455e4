"""Fixtures of the console tests."""

import shutil

import pytest

import limner
from tests.support.console_client import open_console


@pytest.fixture(scope="module")
def workspace(shared_workspace, tmp_path_factory):
    """A copy of the sample shop, which the tests of one module share and may change."""
    return limner.Workspace(shutil.copytree(shared_workspace.path, tmp_path_factory.mktemp("console") / "shop"))


@pytest.fixture(scope="module")
def client(workspace):
    """A client that is signed in to the console of `workspace`."""
    with open_console(workspace) as console_client:
        yield console_client
