"""Work that outlives a request: cached slow queries, and the running import or build."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from limner.common.i18n import Message
from limner.common.progress import observe_progress
from limner.errors import ConflictError, LimnerError
from limner.server.service_log import service_logger

INTERNAL_ERROR_MESSAGE = Message("An internal error occurred. The service log has the details.")

_MAX_CACHED_RESULTS = 200
_QUERY_THREAD_COUNT = 4
_FAILURE_TTL_SECONDS = 10  # The cause of a failure may be transient.


class JobKind(Enum):
    """The operations that the console runs in the background."""

    IMPORT = auto()
    BUILD = auto()


_JOB_TITLES = {JobKind.IMPORT: Message("Importing"), JobKind.BUILD: Message("Building")}


@dataclass
class BackgroundJob:
    """The state of an import or a build. It is the `ProgressObserver` of the job's thread.

    Attributes:
        settings_url: The page on which the user can correct the job's options if it fails.
        question_url: The page that asks the question at which the job stopped, if any.
        completed_fraction: The progress, from 0 to 1.
        current_step: The title of the step in progress.
        result: The return value, once the job has succeeded.
        error: The description of the failure, once the job has failed.
    """

    kind: JobKind
    settings_url: str | None = None
    question_url: str | None = None
    started_at_seconds: float = field(default_factory=time.monotonic)
    completed_fraction: float = 0
    current_step: str = ""
    is_running: bool = True
    result: Any = None
    error: str | None = None

    @property
    def title(self) -> str:
        """The heading to show while the job runs."""
        return _JOB_TITLES[self.kind]

    @property
    def elapsed_seconds(self) -> int:
        """The whole seconds since the job started."""
        return int(time.monotonic() - self.started_at_seconds)

    def update_stage(self, title: str, completed_fraction: float) -> None:
        """Record the progress of a build, which is a sequence of stages."""
        if self.kind is JobKind.BUILD:
            self.current_step = title
            self.completed_fraction = completed_fraction

    def update_loop(self, title: str, completed_fraction: float) -> None:
        """Record the progress of an import, which is one loop. A build's many loops would reset its progress bar."""
        if self.kind is JobKind.IMPORT:
            self.current_step = title
            self.completed_fraction = completed_fraction


class _CachedQuery:
    """The future of a query, with the time at which it finished."""

    def __init__(self, future: Future[Any]) -> None:
        self.future = future
        self._finished_at_seconds: float | None = None
        future.add_done_callback(self._record_finish_time)

    def is_expired(self, ttl_seconds: float) -> bool:
        if self._finished_at_seconds is None:
            return False
        if self.future.exception():
            ttl_seconds = min(ttl_seconds, _FAILURE_TTL_SECONDS)
        return time.monotonic() - self._finished_at_seconds > ttl_seconds

    def _record_finish_time(self, _: Future[Any]) -> None:
        self._finished_at_seconds = time.monotonic()


class BackgroundTaskManager:
    """Runs slow queries on a thread pool with an LRU cache, and at most one job at a time.

    Attributes:
        job: The running job, or else the last one.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_QUERY_THREAD_COUNT, thread_name_prefix="console")
        self._lock = threading.Lock()
        self._cache: OrderedDict[Hashable, _CachedQuery] = OrderedDict()
        self._cached_version: Hashable = None
        self.job: BackgroundJob | None = None

    @property
    def is_job_running(self) -> bool:
        """Whether an import or a build is in progress."""
        return self.job is not None and self.job.is_running

    def close(self) -> None:
        """Cancel the queued queries, without waiting for the running ones."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def submit_cached(
        self, workspace_version: Hashable, key: Hashable, query: Callable[[], Any], ttl_seconds: float
    ) -> Future[Any]:
        """Return the future of `query`, starting it unless it is running or its cached result is still valid.

        Args:
            workspace_version: A new value clears the whole cache.
            key: Identifies the query and all its arguments.
            query: Computes the result.
            ttl_seconds: How long a result stays valid after the query has finished.
        """
        with self._lock:
            if workspace_version != self._cached_version:
                self._cached_version = workspace_version
                self._cache.clear()
            cached_query = self._cache.get(key)
            if cached_query is None or cached_query.is_expired(ttl_seconds):
                cached_query = _CachedQuery(self._executor.submit(query))
                self._cache[key] = cached_query
            self._cache.move_to_end(key)
            if len(self._cache) > _MAX_CACHED_RESULTS:
                self._cache.popitem(last=False)
            return cached_query.future

    def start_job(self, job: BackgroundJob, operation: Callable[[], Any]) -> None:
        """Run `operation` on a new thread, recording its progress and outcome in `job`.

        Raises:
            ConflictError: If another job is running.
        """
        with self._lock:
            if self.is_job_running:
                raise ConflictError(
                    Message("An import or a build is already running."), hint=Message("Wait until it has finished.")
                )
            self.job = job
        threading.Thread(target=_run_job, args=(job, operation), daemon=True).start()


def _run_job(job: BackgroundJob, operation: Callable[[], Any]) -> None:
    try:
        with observe_progress(job):
            job.result = operation()
    except LimnerError as error:
        job.error = error.description
    except OSError as error:
        job.error = str(error)
    except Exception:
        job.error = INTERNAL_ERROR_MESSAGE
        service_logger.exception("A console job failed.")
    finally:
        job.is_running = False
