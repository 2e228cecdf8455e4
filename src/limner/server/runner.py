"""Starts the service: its API keys, workers, console process and build scheduler."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from tempfile import TemporaryDirectory

import uvicorn
from starlette.types import ASGIApp

from limner.common.i18n import Message, Option
from limner.errors import InvalidParameterError
from limner.server.api.monitoring import MULTIPROCESS_DIRECTORY_VARIABLE
from limner.server.api_keys import ApiKeyVerifier, issue_api_keys, read_environment_keys
from limner.server.app import create_app
from limner.server.build_scheduler import BuildScheduler
from limner.server.console.authentication import rotate_link_secret
from limner.server.console_process import (
    ANY_FREE_PORT,
    CONSOLE_PORT_VARIABLE,
    LOOPBACK_HOST,
    ConsoleProcess,
    ConsoleProxy,
)
from limner.server.workers import UVICORN_OPTIONS, run_workers
from limner.storage.event_queue import EventQueue
from limner.workspace import Workspace

_WORKSPACE_VARIABLE = "LIMNER_WORKSPACE"
_MAX_PORT = 65_535


def create_worker_app() -> ASGIApp:
    """Create the application of a uvicorn worker, from the environment variables that `run_server` set."""
    app = create_app(Workspace(os.environ[_WORKSPACE_VARIABLE]))
    if console_port := os.environ.get(CONSOLE_PORT_VARIABLE):
        app = ConsoleProxy(app, int(console_port))
    gc.collect()
    gc.freeze()  # Otherwise each full collection would pause the worker to traverse all imported objects.
    return app


def find_free_port(preferred_port: int) -> int:
    """Return `preferred_port` if it is free on the loopback interface, or else any free port."""
    with suppress(OSError), socket.create_server((LOOPBACK_HOST, preferred_port)):
        return preferred_port
    with socket.create_server((LOOPBACK_HOST, ANY_FREE_PORT)) as probe:
        _, port = probe.getsockname()
        return int(port)


def run_server(
    workspace: Workspace,
    *,
    host: str,
    port: int,
    worker_count: int,
    rebuild_interval_seconds: float,
    replace_keys: bool,
    enable_console: bool,
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Serve `workspace` until the process is interrupted.

    Args:
        workspace: The workspace, which is created if it does not exist.
        host: The address to listen on.
        port: The port to listen on.
        worker_count: The number of worker processes.
        rebuild_interval_seconds: The time between scheduled builds, or 0 for none.
        replace_keys: Whether to revoke the stored API keys and sign-in links, and issue new keys.
        enable_console: Whether to serve the web console.
        on_ready: Receives any newly issued keys, by scope, just before the workers start.

    Raises:
        InvalidParameterError: If an argument is out of range, or the address is in use.
        ConfigurationError: If the environment has the same key for two scopes.
    """
    _validate_options(port, worker_count, rebuild_interval_seconds)
    _validate_address(host, port)
    read_environment_keys()  # Fails on invalid keys before anything is created.
    workspace.create()
    event_queue = EventQueue(workspace.path)
    event_queue.create_schema()
    workspace.live()  # Precomputes the candidates once, rather than in each worker.
    new_keys = issue_api_keys(event_queue, replace_keys)
    key_hashes = ApiKeyVerifier(event_queue.read_api_keys()).list_key_hashes()
    rotate_link_secret(workspace.path, key_hashes, force=replace_keys)
    on_ready(new_keys)

    app_name = f"{__name__}:{create_worker_app.__name__}"
    # This also configures logging, which the threads below need.
    config = uvicorn.Config(app_name, factory=True, host=host, port=port, workers=worker_count, **UVICORN_OPTIONS)
    os.environ[_WORKSPACE_VARIABLE] = str(workspace.path.resolve())
    with ExitStack() as cleanup:
        if worker_count > 1:
            os.environ[MULTIPROCESS_DIRECTORY_VARIABLE] = cleanup.enter_context(TemporaryDirectory())
        if enable_console:
            console_process = ConsoleProcess(workspace.path.resolve())
            os.environ[CONSOLE_PORT_VARIABLE] = str(console_process.port)
            console_process.start()
            cleanup.callback(console_process.stop)
        build_scheduler = BuildScheduler(workspace.path, rebuild_interval_seconds)
        build_scheduler.start()
        cleanup.callback(build_scheduler.stop)
        # Uvicorn raises SIGTERM again after its shutdown. Exiting normally lets the cleanup run.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        run_workers(config)


def _validate_options(port: int, worker_count: int, rebuild_interval_seconds: float) -> None:
    if worker_count < 1:
        raise InvalidParameterError(
            Message("The number of workers must be at least 1, but is {value}.", value=worker_count),
            parameter="workers",
            value=worker_count,
        )
    if not 1 <= port <= _MAX_PORT:
        raise InvalidParameterError(
            Message("The port must be from 1 to {limit}, but is {value}.", limit=_MAX_PORT, value=port),
            parameter="port",
            value=port,
        )
    if rebuild_interval_seconds < 0:
        raise InvalidParameterError(
            Message("The time between builds must not be negative."),
            parameter="rebuild_every",
            value=rebuild_interval_seconds,
        )


def _validate_address(host: str, port: int) -> None:
    """Raise `InvalidParameterError` unless the service can listen on `host` and `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InvalidParameterError(
            Message(
                "The service cannot listen on {host}, port {port}: {cause}.", host=host, port=port, cause=error.strerror
            ),
            hint=Message("Choose another port with {option}.", option=Option("port")),
            parameter="port",
            value=port,
        ) from None
