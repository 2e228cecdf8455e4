"""Runs the API workers with uvicorn, and reports those that die."""

import sys
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from limner.server.service_log import LOGGING_CONFIG, service_logger

UVICORN_OPTIONS: dict[str, Any] = {
    # A name instead of the class, which a worker would have to import before it can answer a health check.
    "http": "limner.server.http_protocol:BoundedHttpProtocol",
    "access_log": False,
    "log_config": LOGGING_CONFIG,
    "server_header": False,
    "proxy_headers": False,
    "ws": "none",
    # On a busy host, a new worker can take much longer than uvicorn's default of 5 seconds to answer.
    "timeout_worker_healthcheck": 120,
}
"""The `uvicorn.Config` arguments that the API workers and the console share."""


class WorkerSupervisor(Multiprocess):
    """Logs each worker that is replaced, which uvicorn does only at a level that the service does not show.

    Attributes:
        restart_count: The number of workers that were replaced.
    """

    restart_count = 0

    def keep_subprocess_alive(self) -> None:
        previous_workers = list(self.processes)
        super().keep_subprocess_alive()
        for worker in previous_workers:
            # Ctrl-C also reaches the workers, which may exit before this process has handled the signal.
            if worker not in self.processes and not self.signal_queue:
                self.restart_count += 1
                service_logger.error(
                    "Worker %s died or hung (exit code %s), and was restarted. Restarts so far: %d.",
                    worker.pid,
                    worker.exitcode,
                    self.restart_count,
                )


def run_workers(config: uvicorn.Config) -> None:
    """Serve until the process is interrupted. Exit with a nonzero code if a worker cannot start."""
    if config.workers > 1:
        supervisor = WorkerSupervisor(config, [config.bind_socket()])
        supervisor.run()
        has_failed = any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes)
    else:
        server = uvicorn.Server(config)
        with suppress(KeyboardInterrupt):
            server.run()
        has_failed = not server.started
    if has_failed:
        sys.exit(STARTUP_FAILURE)
