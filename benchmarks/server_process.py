"""Runs a server as a subprocess on the loopback interface, and generates load on it with wrk."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

API_KEY = "the-benchmark-key"

_STARTUP_POLL_SECONDS = 0.1
# Sets the headers and the seed, and prints [requests, failures, duration, p99 latency], with times in microseconds.
_LUA_PRELUDE = """
    wrk.headers["Authorization"] = "Bearer %(key)s"
    wrk.headers["Content-Type"] = "application/json"
    run_id = %(run_id)d
    math.randomseed(run_id)
    function done(summary, latency)
        local errors = summary.errors
        local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
        local p99 = latency:percentile(99)
        print(string.format("[%%d, %%d, %%d, %%d]", summary.requests, failures, summary.duration, p99))
    end
"""


class ServerProcess:
    """A server in its own process group, which keeps its port across restarts.

    Args:
        *arguments: A module for `python -m` and its arguments, without `--port`.
        key: The admin key. With an empty string, the server issues its own.
        log: A file that receives the server's output.
        **environment: Further environment variables.
    """

    def __init__(self, *arguments, key=API_KEY, log=None, **environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"
        self._log_file = log
        self._command = [sys.executable, "-m", *map(str, arguments), "--port", str(self.port)]
        self._environment = os.environ | {"LIMNER_API_KEY": key} | environment

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start the server, and wait until it responds."""
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdout=self._log_file or subprocess.DEVNULL,
            stderr=self._log_file,
            start_new_session=True,
        )
        while self.process.poll() is None:
            with suppress(OSError):
                self.fetch_text("/docs")
                return self
            time.sleep(_STARTUP_POLL_SECONDS)
        raise RuntimeError(f"{self._command} exited during startup.")

    def kill(self):
        """Send SIGKILL to the server and all of its descendants."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def fetch_text(self, path):
        """Return the body of a GET request for `path`."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {API_KEY}"})
            return connection.getresponse().read().decode()

    def get_cpu_seconds(self):
        """Return the CPU time of the main process so far."""
        cpu_times = psutil.Process(self.process.pid).cpu_times()
        return cpu_times.user + cpu_times.system

    def get_resident_mebibytes(self):
        """Return the resident memory of the main process."""
        return psutil.Process(self.process.pid).memory_info().rss / 2**20


class LoadResult(NamedTuple):
    """The summary of one wrk run."""

    request_count: int
    failure_count: int
    duration_seconds: float
    p99_milliseconds: float

    @property
    def requests_per_second(self):
        return self.request_count / self.duration_seconds


class WrkRunner:
    """A wrk process, which starts immediately. `script` is Lua that defines `request()`, and may use `run_id`."""

    def __init__(self, server, script, scratch_directory, duration_seconds, connection_count):
        run_id = time.time_ns() % 2**31
        script_path = Path(scratch_directory, f"{run_id}.lua")
        script_path.write_text(_LUA_PRELUDE % {"key": API_KEY, "run_id": run_id} + script)
        options = ["-t1", f"-c{connection_count}", f"-d{duration_seconds}s", "--timeout", "10s", "-s", script_path]
        self._process = subprocess.Popen(["wrk", *options, server.address], stdout=subprocess.PIPE, text=True)

    def wait_for_result(self):
        """Wait for the run to end, and return its `LoadResult`."""
        output, _ = self._process.communicate()
        request_count, failure_count, duration_us, p99_us = json.loads(output.splitlines()[-1])
        return LoadResult(request_count, failure_count, duration_us / 1e6, p99_us / 1e3)

    def stop_load(self):
        """End the run early, and return its `LoadResult`."""
        self._process.send_signal(signal.SIGINT)
        return self.wait_for_result()
