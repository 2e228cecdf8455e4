"""Starts and stops servers on the loopback interface."""

import socket
import threading
import time
from contextlib import contextmanager

import psutil
import uvicorn

from limner.server.workers import UVICORN_OPTIONS

_POLL_INTERVAL_SECONDS = 0.1
_MAX_POLL_COUNT = 600
_EXIT_TIMEOUT_SECONDS = 60


@contextmanager
def serve_app(app):
    """Serve an ASGI application on a thread of this process, and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, **UVICORN_OPTIONS | {"log_config": None}))
        thread = threading.Thread(target=server.run, args=([listening_socket],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listening_socket.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    """Poll `condition` for about a minute, and return its first truthy result."""
    for _ in range(_MAX_POLL_COUNT):
        if result := condition():
            return result
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise AssertionError("Timed out waiting for the condition.")


def stop_server(server, send_signal, signal_number):
    """Signal a `ServerProcess` with `os.kill` or `os.killpg`, wait for its descendants, and return its exit code."""
    descendants = psutil.Process(server.process.pid).children(recursive=True)
    send_signal(server.process.pid, signal_number)
    exit_code = server.process.wait(_EXIT_TIMEOUT_SECONDS)
    wait_until(lambda: not any(map(_is_alive, descendants)))
    return exit_code


def _is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
