"""`limner serve` as a real subprocess with two workers. The tests share one server and run in order."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

import limner
from benchmarks.server_process import ServerProcess
from tests.support.servers import stop_server, wait_until
from tests.support.storefront import make_click

TIME_WITHIN_LOG = "2024-04-30T12:00:00"  # A build would drop a few events years after all others as outliers.


def has_file_containing(directory, text):
    return any(text.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "serve.log"


@pytest.fixture(scope="module")
def server(shop, log_path):
    arguments = ("limner", "serve", "-w", shop.path, "--workers", 2, "--rebuild-every", 0.001)
    with log_path.open("w") as log_file, ServerProcess(*arguments, key="", log=log_file) as server:
        yield server


@pytest.fixture(scope="module")
def api_keys(server, log_path):
    return dict(re.findall(r"The (\w+) key.*: (\S+)", log_path.read_text()))


@pytest.fixture(scope="module")
def client(server, api_keys):
    with limner.Client(server.address, api_keys["admin"], timeout=60) as client:
        yield client


def test_api_keys_are_stored_only_as_hashes(shop, api_keys):
    assert api_keys.keys() == {"admin", "lists"}
    assert not any(has_file_containing(shop.path, key) for key in api_keys.values())


def test_server_listens_on_loopback_by_default(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}


def test_event_sent_to_one_worker_is_visible_to_the_other(server, api_keys):
    clients_by_pid = {}

    def connect_to_another_worker():
        """Keep a new client if it reached a new worker, and return whether both workers now have one."""
        client = limner.Client(server.address, api_keys["lists"])
        client.recommend()
        for child in psutil.Process(server.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # The child was a build that has just ended.
                if child.pid not in clients_by_pid and any(connection.raddr for connection in child.net_connections()):
                    clients_by_pid[child.pid] = client
                    return len(clients_by_pid) == 2
        client.close()
        return False

    wait_until(connect_to_another_worker)
    first_client, second_client = clients_by_pid.values()
    with first_client, second_client:
        for user, writer, reader in (("one", first_client, second_client), ("other", second_client, first_client)):
            assert not reader.recommend(user)["personal"]
            writer.record([make_click(user, "i25")])
            assert reader.recommend(user)["personal"]


def test_scheduled_build_replaces_served_snapshot(client):
    client.record([{"user": "top-spender", "item": "i1", "amount": 77777, "time": TIME_WITHIN_LOG}])
    assert wait_until(lambda: client.audience("spend > 77000", members=5)["members"]) == ["top-spender"]


def test_cli_works_while_server_is_running(client, shop, run_cli):
    client.record([make_click("cli-user", "i25", time=TIME_WITHIN_LOG)])
    assert run_cli("scene", "home", "cli-user", "-w", shop.path, "--json").json["personal"]
    assert run_cli("build", "-w", shop.path).exit_code == 0
    assert client.audience('user = "cli-user"')["count"] == 1


def test_erased_user_is_in_no_file_after_triggered_build(client, shop):
    client.record([{"user": "u123", "item": "i1", "query": "a-private-query"}])
    client.recommend("u123")
    assert has_file_containing(shop.path, "a-private-query")
    client.forget("u123")
    wait_until(lambda: not shop.is_erasing and not shop.has_unbuilt_changes)
    assert not any(has_file_containing(shop.path, text) for text in ("u123", "person123@", "a-private-query"))


def test_failed_build_keeps_previous_snapshot_and_its_error(server, client, shop, api_keys, log_path, run_cli):
    shop.save_audience("all", "everyone")  # Takes the write lock, and so waits for any running build.
    built_at = shop.manifest.built_at
    config_path = shop.path / "limner.toml"
    config_path.write_text(config_path.read_text().replace('"item-cf"', '"no-such-model"'))
    client.record([make_click("queued-user", "i25")])
    wait_until(lambda: "A build failed" in log_path.read_text())
    assert shop.manifest.built_at == built_at
    assert client.recommend("queued-user")["personal"]
    assert re.search(r"^\d{4}-\d\d-\d\dT[\d:+-]+ ERROR A build failed.*no-such-model", log_path.read_text(), re.M)
    assert "no-such-model" in wait_until(lambda: shop.build_failure).error
    assert "no-such-model" in run_cli("imports", "-w", shop.path).stderr
    metrics = httpx.get(f"{server.address}/metrics", headers={"Authorization": f"Bearer {api_keys['lists']}"})
    assert re.search(r"^limner_build_failures [1-9]", metrics.text, re.M)

    config_path.write_text(config_path.read_text().replace('"no-such-model"', '"item-cf"'))
    shop.build()
    assert shop.build_failure is None


def test_log_contains_no_key_user_id_or_rule(server, client, api_keys, log_path):
    client.audience('plan = "gold"', user="secret-user")
    client.recommend("secret-user")
    with pytest.raises(limner.LimnerError):
        client.audience("secret_label > 1")
    httpx.get(f"{server.address}/v1/users/secret-user", headers={"Authorization": "Bearer secret-key"})
    log_text = log_path.read_text()
    assert not re.search("secret|gold|u123|top-spender", log_text)
    assert [log_text.count(key) for key in api_keys.values()] == [1, 1]  # Each is printed once, at the first start.


def test_port_in_use_is_reported(server, shop, run_cli):
    result = run_cli("serve", "-w", shop.path, "--port", server.port)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Choose another port with --port" in result.stderr


def test_serve_reports_imports_that_changed_since_the_build(workspace_copy, write_file, run_cli, monkeypatch):
    monkeypatch.setattr("limner.server.runner.run_server", lambda *_arguments, **_options: None)
    assert "imports have changed" not in run_cli("serve", "-w", "shop").stderr
    workspace_copy.ingest(write_file("user,plan\nu001,gold\n"), "users")
    assert "imports have changed" in run_cli("serve", "-w", "shop").stderr


def test_ctrl_c_stops_all_workers_cleanly(server, log_path):
    assert stop_server(server, os.killpg, signal.SIGINT) in (0, 128 + signal.SIGINT)
    assert "Traceback" not in log_path.read_text()


def test_restart_keeps_keys_and_sigterm_flushes_impressions(shop, api_keys):
    workspace_path = shutil.copytree(shop.path, "shop")
    log_path = Path("serve.log")
    arguments = ("limner", "serve", "-w", workspace_path, "--no-console")
    with log_path.open("w") as log_file, ServerProcess(*arguments, key="environment-key", log=log_file) as server:
        with limner.Client(server.address, api_keys["admin"]) as client, pytest.raises(limner.LimnerError, match="key"):
            client.recommend()
        with limner.Client(server.address, "environment-key") as client:
            assert client.profile("u001")["user"] == "u001"
        with limner.Client(server.address, api_keys["lists"]) as client:
            last_request_id = client.recommend("u001")["request_id"]
        assert stop_server(server, os.kill, signal.SIGTERM) == 0
    assert log_path.read_text().splitlines() == [
        f"Serving {workspace_path} at {server.address}. API documentation: {server.address}/docs"
    ]
    assert last_request_id in limner.Workspace(workspace_path).live().impressions()["request_id"].to_pylist()
