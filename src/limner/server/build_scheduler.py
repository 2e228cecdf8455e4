"""Runs scheduled builds, each in a subprocess, so that a failed build cannot affect the service."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from limner.common.i18n import Interface, Message, Renderer, Text, join_sentences
from limner.common.i18n.serialization import deserialize_text
from limner.errors import LimnerError
from limner.server.service_log import service_logger
from limner.storage.checksums import FileVersion
from limner.storage.directory import WorkspaceDirectory

_SCHEDULE_POLL_SECONDS = 1.0
_PROCESS_POLL_SECONDS = 0.1
_IMPORT_SETTLE_SECONDS = 60.0  # An import is usually followed by further imports and an explicit build.
_FIRST_RETRY_SECONDS = 60.0
_MAX_RETRY_SECONDS = 900.0
_STOP_EXIT_CODES = (-signal.SIGINT, -signal.SIGTERM)  # These signals reach a build when the service is stopped.
_BUILD_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)  # A class on Windows, a nice value elsewhere.


class BuildScheduler(threading.Thread):
    """Builds periodically if the workspace has changed.

    It builds immediately to complete an erasure, to replace a damaged snapshot, and when the first events arrive.

    Args:
        workspace_path: The workspace to build.
        interval_seconds: The minimum time between periodic builds, or 0 for none and no first build.
    """

    def __init__(self, workspace_path: Path, interval_seconds: float) -> None:
        super().__init__(daemon=True)
        self._directory = WorkspaceDirectory(workspace_path)
        self._interval_seconds = interval_seconds
        self._retry_delay_seconds = 0.0
        self._checked_versions: dict[Path, FileVersion] = {}
        self._is_damaged = False
        self._stop_requested = threading.Event()

    def run(self) -> None:
        last_build_seconds = time.monotonic()
        while not self._stop_requested.wait(_SCHEDULE_POLL_SECONDS):
            with suppress(LimnerError, OSError):
                if self.is_build_due(time.monotonic() - last_build_seconds):
                    try:
                        self._run_build()
                    finally:
                        last_build_seconds = time.monotonic()

    def stop(self) -> None:
        """Terminate any running build, which leaves the workspace unchanged, and stop the thread."""
        self._stop_requested.set()
        self.join()

    def is_build_due(self, elapsed_seconds: float) -> bool:
        """Return whether to start a build, given the time since the previous one ended."""
        directory = self._directory
        self._check_snapshot()
        if 0 < self._interval_seconds <= elapsed_seconds and directory.has_unbuilt_changes():
            return True
        if elapsed_seconds < self._retry_delay_seconds:
            return False
        started_erasure_count, finished_erasure_count = directory.catalog.count_erasures()
        if started_erasure_count > finished_erasure_count:
            return True
        if directory.snapshots.get_current() is None:
            has_settled = time.time() - directory.catalog.path.stat().st_mtime >= _IMPORT_SETTLE_SECONDS
            is_ready = directory.event_queue.has_events() or (has_settled and directory.has_unbuilt_changes())
            return is_ready and self._interval_seconds > 0
        return self._is_damaged

    def _check_snapshot(self) -> None:
        """If any file of the snapshot has changed, verify the snapshot, and make the workers verify what they map."""
        snapshots = self._directory.snapshots
        snapshot = snapshots.get_current()
        paths = snapshot.directory.glob("[!.]*") if snapshot else ()
        versions = {path: FileVersion.from_path(path) for path in paths}
        if versions and versions == self._checked_versions:
            return
        if any(self._checked_versions.get(path, version) != version for path, version in versions.items()):
            os.utime(snapshots.pointer_path)  # Workers reload when it changes.
        was_damaged = self._is_damaged
        self._is_damaged = snapshot is not None and not snapshot.is_intact(force_read=False)
        self._checked_versions = versions
        if self._is_damaged and not was_damaged:
            service_logger.error("The snapshot is damaged, so it will be rebuilt.")

    def _run_build(self) -> None:
        """Run a build at low priority, and log and store its outcome."""
        command = [sys.executable, "-P", "-m", "limner.server.scheduled_build", str(self._directory.path.resolve())]
        environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
        # Standard error is discarded, because it may quote user data.
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            with suppress(psutil.Error):
                psutil.Process(process.pid).nice(_BUILD_PRIORITY)
            output = None
            while output is None:
                if self._stop_requested.is_set():
                    process.terminate()
                    return
                with suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=_PROCESS_POLL_SECONDS)
        if not process.returncode:
            self._retry_delay_seconds = 0
            service_logger.info("A new snapshot is being served.")
        elif process.returncode not in _STOP_EXIT_CODES:
            self._report_failure(_parse_build_error(output, process.returncode))

    def _report_failure(self, error: Text) -> None:
        self._retry_delay_seconds = min(2 * self._retry_delay_seconds or _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        summary, _, _details = error.render(Renderer(interface=Interface.CLI)).partition("\n")  # They may quote data.
        service_logger.error("A build failed, and any previous snapshot is still served: %s", summary)
        self._directory.build_failures.record_failure(error)


def _parse_build_error(output: bytes, exit_code: int) -> Text:
    """Return the error that a build process printed, or else describe its exit."""
    with suppress(msgspec.DecodeError):
        error = deserialize_text(msgspec.json.decode(output.rpartition(b"\n")[2]))
        if exit_code > 0 and isinstance(error, str):
            return join_sentences(error)
    return Message("The build process ended with exit code {code}. It may have run out of memory.", code=exit_code)
