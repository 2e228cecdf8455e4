"""Runs the console in its own process, so that a slow page never delays a recommendation. Workers proxy to it."""

import mimetypes
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import httpx
import psutil
import uvicorn
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from limner.server.api_keys import ApiKeyVerifier, KeyScope
from limner.server.console.authentication import (
    CONSOLE_PATH_PREFIX,
    MAX_FORM_BYTES,
    MAX_UPLOAD_BYTES,
    UPLOAD_TOO_LARGE_MESSAGE,
)
from limner.server.service_log import service_logger
from limner.server.workers import UVICORN_OPTIONS
from limner.storage.event_queue import EventQueue
from limner.workspace import Workspace

CONSOLE_PORT_VARIABLE = "LIMNER_CONSOLE_PORT"
LOOPBACK_HOST = "127.0.0.1"
ANY_FREE_PORT = 0

_HOP_BY_HOP_HEADERS = (b"connection", b"keep-alive", b"transfer-encoding", b"date", b"expect")
_PROCESS_POLL_SECONDS = 0.2
_TERMINATE_TIMEOUT_SECONDS = 2
_RESTART_DELAY_SECONDS = 1
_SHUTDOWN_TIMEOUT_SECONDS = 1
_KEEPALIVE_SECONDS = 2
_CONSOLE_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 5)  # A class on Windows, a nice value elsewhere.
_STATIC_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class ConsoleProcess(threading.Thread):
    """Supervises the console process, and restarts it if it dies.

    The console listens on the loopback interface, and authenticates its users itself.

    Attributes:
        port: The console's port, which stays the same across restarts.
    """

    def __init__(self, workspace_path: Path) -> None:
        super().__init__(daemon=True)
        self._workspace_path = workspace_path
        self._listening_socket = socket.create_server((LOOPBACK_HOST, ANY_FREE_PORT))
        self._stop_requested = threading.Event()
        _, port = self._listening_socket.getsockname()
        self.port: int = port

    def run(self) -> None:
        while not self._stop_requested.is_set():
            with tempfile.TemporaryDirectory(prefix="limner-console-", ignore_cleanup_errors=True) as scratch_directory:
                exit_code = self._supervise_process(scratch_directory)
            # Ctrl-C reaches the console before this thread is told to stop, so do not restart it at once.
            if not self._stop_requested.wait(_RESTART_DELAY_SECONDS) and exit_code:
                service_logger.error("The console process died (exit code %d), and is restarted.", exit_code)

    def stop(self) -> None:
        """End the console process and this thread."""
        self._stop_requested.set()
        self.join()
        self._listening_socket.close()

    def _supervise_process(self, scratch_directory: str) -> int | None:
        """Run one console process until it exits or a stop is requested, and return its exit code."""
        arguments = (self._workspace_path, self._listening_socket, scratch_directory)
        process = multiprocessing.get_context("spawn").Process(target=_run_console, args=arguments)
        process.start()
        while not self._stop_requested.wait(_PROCESS_POLL_SECONDS) and process.is_alive():
            pass
        process.terminate()
        process.join(_TERMINATE_TIMEOUT_SECONDS)
        process.kill()
        process.join()
        return process.exitcode


class ConsoleProxy:
    """Forwards console requests to the console process on `port`, and all other requests to `api_app`."""

    def __init__(self, api_app: ASGIApp, port: int) -> None:
        self._api_app = api_app
        self._console_url = httpx.URL(f"http://{LOOPBACK_HOST}:{port}")
        # The connection is plain HTTP, so verify=False only skips loading the certificates.
        limits = httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS)
        self._transport = httpx.AsyncHTTPTransport(verify=False, limits=limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = self._api_app
        path = scope.get("path", "")
        if path.startswith(f"{CONSOLE_PATH_PREFIX}/"):
            responder = await self._forward_request(Request(scope, receive))
        elif path in ("/", CONSOLE_PATH_PREFIX):
            responder = RedirectResponse(f"{CONSOLE_PATH_PREFIX}/")
        await responder(scope, receive, send)

    async def _forward_request(self, request: Request) -> Response:
        # The console's response is read only after the whole body is sent, so the body's size is limited here.
        if "transfer-encoding" in request.headers:
            return PlainTextResponse("A form needs a Content-Length header.", HTTPStatus.LENGTH_REQUIRED)
        if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES + MAX_FORM_BYTES:
            return PlainTextResponse(UPLOAD_TOO_LARGE_MESSAGE, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            url = self._console_url.copy_with(raw_path=request.scope["raw_path"] + b"?" + request.scope["query_string"])
            headers = _drop_hop_by_hop_headers(request.headers.raw)
            body = request.stream() if "content-length" in request.headers else None
            upstream_request = httpx.Request(request.method, url, headers=headers, content=body)
            upstream = await self._transport.handle_async_request(upstream_request)
        except (httpx.TransportError, httpx.InvalidURL, ClientDisconnect, UnicodeError):
            return PlainTextResponse("The console did not respond. Try again.", HTTPStatus.BAD_GATEWAY)
        close_upstream = BackgroundTask(upstream.aclose)
        response = StreamingResponse(upstream.aiter_raw(), upstream.status_code, background=close_upstream)
        response.raw_headers = _drop_hop_by_hop_headers(upstream.headers.raw)
        return response


def _drop_hop_by_hop_headers(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP_HEADERS]


def _run_console(workspace_path: Path, listening_socket: socket.socket, scratch_directory: str) -> None:
    """The main function of the console process. It stores uploads and exports in `scratch_directory`."""
    from limner.server.console.app import create_console_app, warm_up_console  # API workers must not load the pages.

    threading.Thread(target=_exit_with_parent, args=(scratch_directory,), daemon=True).start()
    _configure_process(scratch_directory)
    key_verifier = ApiKeyVerifier(EventQueue(workspace_path).read_api_keys())
    workspace = Workspace(workspace_path)
    threading.Thread(target=warm_up_console, args=(workspace,), daemon=True).start()

    def is_admin_key(key: str) -> bool:
        return key_verifier.get_scope(b"bearer " + key.encode(errors="replace")) == KeyScope.ADMIN

    config = uvicorn.Config(
        create_console_app(workspace, is_admin_key),
        # The default event loop on Windows binds a socket to one process permanently, which would prevent a restart.
        loop="asyncio:SelectorEventLoop" if sys.platform == "win32" else "auto",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        **UVICORN_OPTIONS,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listening_socket])


def _configure_process(scratch_directory: str) -> None:
    from tqdm import tqdm  # API workers do not need it.

    os.environ["OMP_WAIT_POLICY"] = "passive"
    tempfile.tempdir = scratch_directory
    # The default lock of tqdm is a semaphore, which Python reports as leaked when a signal ends the process.
    tqdm.set_lock(threading.RLock())
    with suppress(psutil.Error):
        psutil.Process().nice(_CONSOLE_PRIORITY)
    # The Windows registry may map these extensions to text/plain, which browsers reject.
    for extension, media_type in _STATIC_MEDIA_TYPES.items():
        mimetypes.add_type(media_type, extension)


def _exit_with_parent(scratch_directory: str) -> None:
    """Wait for the service to end. If it was killed, it could not delete `scratch_directory`, so do that here."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(0)
