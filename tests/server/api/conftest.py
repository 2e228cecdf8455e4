"""A worker that serves the sample shop on a thread of the test process."""

import shutil

import httpx
import pytest

import limner
from limner.server.app import create_app
from tests.support.sample_shop import build_sample_workspace
from tests.support.servers import serve_app


@pytest.fixture(scope="session")
def template_workspace(tmp_path_factory):
    workspace = build_sample_workspace(tmp_path_factory.mktemp("served") / "shop")
    workspace.save_audience("golden", 'plan = "gold"')
    workspace.build(model="item-cf")
    return workspace


@pytest.fixture(scope="module")
def shop(template_workspace, tmp_path_factory):
    """The tests of a module share this workspace, so each test changes only its own users and items."""
    return limner.Workspace(shutil.copytree(template_workspace.path, tmp_path_factory.mktemp("served") / "shop"))


@pytest.fixture(scope="module")
def address(shop):
    """The base URL of the worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIMNER_API_KEY", "admin-key")
        patch.setenv("LIMNER_LISTS_KEY", "lists-key")
        with serve_app(create_app(shop)) as address:
            yield address


@pytest.fixture(scope="module")
def http(address):
    """A raw HTTP client with the admin key."""
    with httpx.Client(base_url=address, headers={"Authorization": "Bearer admin-key"}, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def client(address):
    """A `limner.Client` with the admin key."""
    with limner.Client(address, "admin-key", timeout=60) as client:
        yield client
