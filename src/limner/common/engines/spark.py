"""The Spark engine. Executors must have the same Limner version, and see the workspace at the same path.

This module uses private PySpark APIs, which is the reason for the upper bound on pyspark in pyproject.toml.
"""

import os
import pickle
import re
import shutil
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
from pyspark import Broadcast, SparkConf, SparkContext, TaskContext, cloudpickle
from pyspark.errors import PySparkRuntimeError
from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession

from limner.common.engines.local import COMPRESSED_IPC_OPTIONS, DEFAULT_PROGRESS_TITLE, PARTITION_PROGRESS_TITLE, Engine
from limner.common.i18n import Message, Option
from limner.common.progress import track_progress
from limner.errors import ConfigurationError, InvalidParameterError, LimnerError

T = TypeVar("T")
R = TypeVar("R")

# These are plain tuples, so that an executor without Limner can create them.
_TaskResult = tuple[bool, bytes]
"""Whether a task succeeded, and its pickled return value or error."""
_ShuffleRecord = tuple[int, tuple[tuple[int, int], _TaskResult]]
"""(partition index, (sort key, result)), where a successful result holds a serialized table."""

_TARGET_RESULT_BYTES_PER_JOB = 2**27
_INITIAL_TASKS_PER_WORKER = 2
_MAX_TASKS_PER_WORKER = 16
_MIN_WORKER_COUNT = 2  # callers split work into tasks only if there are several workers
_LOOPBACK_ADDRESS = "127.0.0.1"

_serialize_object: Callable[[object], bytes] = cloudpickle.dumps


class SparkEngine(Engine):
    """Runs tasks on a Spark cluster.

    Spark retries a task whose executor is lost. A `LimnerError` or `OSError` is returned as a result instead of raised,
    so it reaches the caller unchanged and without retries.

    Raises:
        InvalidParameterError: If `session` is a Spark Connect session.
    """

    def __init__(self, session: SparkSession, scratch_directory: Path | None = None) -> None:
        super().__init__(scratch_directory and scratch_directory.absolute())
        if not hasattr(session, "_jsc"):
            raise InvalidParameterError(
                Message("Limner needs a classic Spark session, but this is a Spark Connect session."),
                parameter="engine",
            )
        self.session = session
        self._context = session.sparkContext
        # Executors test for this file to verify that they share the driver's file system.
        self._probe_path = self.scratch_directory and self.scratch_directory.with_name(f".spark-{uuid.uuid4().hex}")
        self._broadcast_finalizers: list[Any] = []
        self._unused_broadcasts: list[Broadcast[Any]] = []
        settings = dict(self._context.getConf().getAll())
        self._cores_per_task = max(1, int(float(settings.get("spark.task.cpus", 1))))
        self.worker_count = max(_MIN_WORKER_COUNT, _count_requested_cores(settings) // self._cores_per_task)
        self._update_worker_count()

    def map_tasks(
        self,
        function: Callable[[T], R],
        tasks: Sequence[T],
        title: str = DEFAULT_PROGRESS_TITLE,
        single_threaded: bool = False,
    ) -> Iterator[R]:
        def run_job(task_indices: range) -> list[_TaskResult]:
            run_remotely = self._wrap_for_executor(lambda serialized_task: function(pickle.loads(serialized_task)))
            serialized_tasks = [_serialize_object(tasks[index]) for index in task_indices]
            return self._context.parallelize(serialized_tasks, len(task_indices)).map(run_remotely).collect()

        return track_progress(self._run_in_batches(run_job, len(tasks)), title, len(tasks))

    def broadcast_value(self, value: T) -> Callable[[], T]:
        broadcast = self._context.broadcast(_CloudpickledValue(value))
        handle = _BroadcastHandle(broadcast, [value])
        self._broadcast_finalizers = [finalizer for finalizer in self._broadcast_finalizers if finalizer.alive]
        # A finalizer may run during another call into the JVM, so it only queues the broadcast for destruction.
        self._broadcast_finalizers.append(weakref.finalize(handle, self._unused_broadcasts.append, broadcast))
        return handle

    def shuffle_tables(
        self,
        split_task: Callable[[T], Iterable[tuple[int, pa.Table]]],
        tasks: Sequence[T],
        process_partition: Callable[[int, pa.Table], R],
        partition_count: int,
    ) -> Iterator[R]:
        if not tasks:
            return

        def split_and_serialize(serialized_task: bytes) -> list[tuple[int, bytes]]:
            return [(index, _serialize_table(table)) for index, table in split_task(pickle.loads(serialized_task))]

        split_remotely = self._wrap_for_executor(split_and_serialize)

        def emit_records(indexed_task: tuple[int, bytes]) -> list[_ShuffleRecord]:
            task_index, serialized_task = indexed_task
            succeeded, payload = split_remotely(serialized_task)
            if not succeeded:  # send the error to partition 0, where it sorts before all fragments
                return [(0, ((-1, task_index), (False, payload)))]
            return [
                (partition_index, ((task_index, fragment_index), (True, serialized_table)))
                for fragment_index, (partition_index, serialized_table) in enumerate(pickle.loads(payload))
            ]

        def merge_records(records: Iterable[_ShuffleRecord]) -> list[R]:
            sorted_records = sorted(records)
            if not sorted_records:
                return []
            partition_index, (_sort_key, (succeeded, first_payload)) = sorted_records[0]
            if not succeeded:
                raise _deserialize_error(first_payload)
            results = (result for _, (_sort_key, result) in sorted_records)
            table = pa.concat_tables(pa.ipc.open_stream(payload).read_all() for _, payload in results)
            sorted_records.clear()  # frees the serialized tables
            return [process_partition(partition_index, table)]

        indexed_tasks = self._context.parallelize(list(enumerate(map(_serialize_object, tasks))), len(tasks))
        shuffled_records = indexed_tasks.flatMap(emit_records).partitionBy(partition_count, partitionFunc=int)

        def run_job(partition_indices: range) -> list[_TaskResult]:
            merge_remotely = self._wrap_for_executor(merge_records)
            return self._context.runJob(
                shuffled_records, lambda records: [merge_remotely(records)], list(partition_indices)
            )

        results = self._run_in_batches(run_job, partition_count)
        yield from chain.from_iterable(track_progress(results, PARTITION_PROGRESS_TITLE, partition_count))

    def close(self) -> None:
        """Delete the probe file and destroy all broadcasts. The session keeps running."""
        if self._probe_path:
            self._probe_path.unlink(missing_ok=True)
        for finalizer in self._broadcast_finalizers:
            finalizer()
        self._destroy_unused_broadcasts()

    def _run_in_batches(self, run_job: Callable[[range], list[_TaskResult]], task_count: int) -> Iterator[Any]:
        """Yield the results of all tasks. Each job is sized by the largest result so far, to bound driver memory."""
        start = 0
        batch_size = _INITIAL_TASKS_PER_WORKER * self.worker_count
        max_result_bytes = 1
        while start < task_count:
            self._destroy_unused_broadcasts()
            task_indices = range(start, min(start + batch_size, task_count))
            pending_results = run_job(task_indices)[::-1]  # reversed, so that `pop` returns them in task order
            start += batch_size
            max_result_bytes = max(max_result_bytes, *(len(payload) for _, payload in pending_results))
            self._update_worker_count()
            tasks_per_worker = _TARGET_RESULT_BYTES_PER_JOB // max_result_bytes // self.worker_count
            batch_size = self.worker_count * min(max(tasks_per_worker, 1), _MAX_TASKS_PER_WORKER)
            while pending_results:  # popping frees each payload once it is consumed
                succeeded, payload = pending_results.pop()
                if not succeeded:
                    raise _deserialize_error(payload)
                yield pickle.loads(payload)

    def _wrap_for_executor(self, function: Callable[[Any], object]) -> Callable[[Any], _TaskResult]:
        """Return a closure that checks the executor's environment and then calls `function`.

        The closure must refer to nothing in Limner before the checks pass, or Spark could not unpickle it.
        """
        driver_version = sys.modules["limner"].__version__
        serialized_function = _serialize_object(function)
        probe_path = self._probe_path
        if probe_path and not probe_path.exists():
            probe_path.parent.mkdir(parents=True, exist_ok=True)
            probe_path.touch()

        def check_and_run(argument: Any) -> _TaskResult:
            try:
                executor_version = __import__("limner").__version__
            except ImportError:
                executor_version = None
            if executor_version != driver_version:
                return False, pickle.dumps((driver_version, executor_version, sys.executable))

            from limner.common.engines.spark import run_task

            return run_task(serialized_function, argument, probe_path)

        return check_and_run

    def _update_worker_count(self) -> None:
        """Account for executors that have registered since the last call."""
        self.worker_count = max(self.worker_count, self._context.defaultParallelism // self._cores_per_task)

    def _destroy_unused_broadcasts(self) -> None:
        while self._unused_broadcasts:
            self._unused_broadcasts.pop().destroy()


def run_task(serialized_function: bytes, argument: Any, probe_path: Path | None) -> _TaskResult:
    """Run a task on an executor, with as many threads as Spark has assigned cores to it."""
    task_context = TaskContext.get()
    core_count = max(1, int(task_context.cpus())) if task_context else 1
    os.environ["LIMNER_THREADS"] = str(core_count)
    pa.set_cpu_count(core_count)
    try:
        if probe_path and not probe_path.exists():
            raise ConfigurationError(
                Message("The Spark executors cannot access {directory}.", directory=str(probe_path.parent)),
                hint=Message("Keep the workspace on storage that every machine mounts at the same path."),
            )
        return True, _serialize_object(pickle.loads(serialized_function)(argument))
    except (LimnerError, OSError) as error:
        return False, _serialize_object(error)


def _deserialize_error(payload: bytes) -> Exception:
    """Return the error of a failed task. An executor without this Limner version sends a plain tuple instead."""
    error = pickle.loads(payload)
    if isinstance(error, Exception):
        return error
    driver_version, executor_version, python_path = error
    if executor_version:
        message = Message(
            "The driver runs Limner {driver_version}, but the Spark executors have {executor_version} in {python}.",
            driver_version=driver_version,
            executor_version=executor_version,
            python=python_path,
        )
    else:
        message = Message("Limner is not installed in {python} on the Spark executors.", python=python_path)
    hint = Message(
        "Install limner=={version} there, or set PYSPARK_PYTHON to another interpreter.", version=driver_version
    )
    return ConfigurationError(message, hint=hint)


class _CloudpickledValue:
    """Unpickles as the wrapped value. Broadcasts use the standard pickler, which cannot serialize lambdas."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_serialize_object(self._value),)


class _BroadcastHandle(Generic[T]):
    """A callable that returns a broadcast value. On the driver, `local_value` holds the original as its one element."""

    def __init__(self, broadcast: Any, local_value: Sequence[T] = ()) -> None:
        self._broadcast = broadcast
        self._local_value = local_value

    def __call__(self) -> T:
        return self._local_value[0] if self._local_value else self._broadcast.value

    def __reduce__(self) -> tuple[Any, ...]:
        return _BroadcastHandle, (self._broadcast,)


def _serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=COMPRESSED_IPC_OPTIONS) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _count_requested_cores(settings: dict[str, str]) -> int:
    """Return the number of cores that the cluster will have once all its executors have registered."""
    if match := re.match(r"local-cluster\[\s*(?P<executors>\d+)\s*,\s*(?P<cores>\d+)", settings["spark.master"]):
        return int(match["executors"]) * int(match["cores"])
    executor_count = int(settings.get("spark.executor.instances", 0))
    cores_per_executor = int(settings.get("spark.executor.cores", 1))
    return int(settings.get("spark.cores.max", executor_count * cores_per_executor))


@contextmanager
def open_spark_session(master: str | None) -> Iterator[SparkSession]:
    """Yield the active Spark session, or else start one from Spark's configuration and stop it afterward.

    Raises:
        ConfigurationError: If Java is missing or Spark fails to start.
    """
    active_session = None
    with suppress(PySparkRuntimeError):
        active_session = SparkSession.active()
    session = active_session or _start_session(master)
    try:
        yield session
    finally:
        if not active_session:
            session.stop()


def _start_session(master: str | None) -> SparkSession:
    _require_java()
    if master and master.startswith("local"):  # a local cluster needs these to launch its executors
        os.environ.setdefault("SPARK_HOME", _find_spark_home())
        os.environ.setdefault("SPARK_SCALA_VERSION", "2.13")
        os.environ.setdefault("SPARK_LOCAL_IP", _LOOPBACK_ADDRESS)
    try:
        SparkContext._ensure_initialized()  # starts the JVM, which is what reads spark-defaults.conf
        settings = SparkConf().setMaster(master) if master else SparkConf()
        is_local = (settings.get("spark.master") or "local").startswith("local")
        defaults = {"spark.log.level": "ERROR", "spark.locality.wait": "0"}
        if is_local:
            defaults["spark.driver.host"] = _LOOPBACK_ADDRESS
            defaults["spark.driver.bindAddress"] = _LOOPBACK_ADDRESS
            defaults["spark.ui.enabled"] = "false"
        for key, value in defaults.items():
            settings.setIfMissing(key, value)
        settings.set("spark.ui.showConsoleProgress", "false")
        session = SparkSession.builder.config(conf=settings).appName("Limner").getOrCreate()
    except Exception as error:  # JVM errors arrive in several wrapper types
        cause = str(getattr(error, "java_exception", error)).strip().partition("\n")[0]
        raise ConfigurationError(
            Message("Spark did not start: {cause}", cause=cause),
            hint=Message("Check {option}, and that Java is version 17 or later.", option=Option("master")),
        ) from None
    if is_local and "PYSPARK_PYTHON" not in os.environ:
        session.sparkContext.pythonExec = sys.executable
    return session


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    if shutil.which("java", path=java_home and str(Path(java_home, "bin"))):
        return
    if java_home:
        message = Message("Spark needs Java 17 or later, but JAVA_HOME ({directory}) has none.", directory=java_home)
    else:
        message = Message("Spark needs Java 17 or later, but there is none on the PATH.")
    hint = Message("Install it, for example with: {command}", command="apt install default-jre-headless")
    raise ConfigurationError(message, hint=hint)
