"""The local engine, which also defines the interface of all engines."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from limner.common.filesystem import raise_open_file_limit
from limner.common.i18n import Message
from limner.common.progress import track_progress
from limner.common.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")

COMPRESSED_IPC_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4")

DEFAULT_PROGRESS_TITLE = Message("Processing")
PARTITION_PROGRESS_TITLE = Message("Processing users")


class Engine:
    """Runs tasks in the current process.

    Other engines may run a task twice or on another machine. A task must therefore have no side effects, except
    atomically replacing its own output files.

    Attributes:
        worker_count: The number of processes that run tasks. Work that one process handles efficiently as a whole is
            split into tasks only if this exceeds 1.
        scratch_directory: The directory for data that does not fit in memory. Every task can access it.
    """

    worker_count = 1

    def __init__(self, scratch_directory: Path | None = None) -> None:
        self.scratch_directory = scratch_directory

    def map_tasks(
        self,
        function: Callable[[T], R],
        tasks: Sequence[T],
        title: str = DEFAULT_PROGRESS_TITLE,
        single_threaded: bool = False,
    ) -> Iterator[R]:
        """Call `function` on each of `tasks`, and yield the results in order.

        Args:
            function: The task function.
            tasks: Its arguments.
            title: The title of the progress bar.
            single_threaded: Whether `function` uses only one thread. The local engine then runs tasks concurrently.
        """
        results = map_in_threads(function, tasks) if single_threaded else map(function, tasks)
        return track_progress(results, title, len(tasks))

    def broadcast_value(self, value: T) -> Callable[[], T]:
        """Share a large read-only `value` with many tasks, which call the returned function to get it."""
        return lambda: value

    def shuffle_tables(
        self,
        split_task: Callable[[T], Iterable[tuple[int, pa.Table]]],
        tasks: Sequence[T],
        process_partition: Callable[[int, pa.Table], R],
        partition_count: int,
    ) -> Iterator[R]:
        """Repartition tables, and yield the result of processing each partition that received any, in index order.

        Args:
            split_task: Yields the (partition index, table) fragments of one task.
            tasks: The arguments of `split_task`.
            process_partition: Receives a partition index and its fragments, concatenated in task order.
            partition_count: The exclusive upper bound of the partition indices.
        """
        tracked_tasks = track_progress(tasks, Message("Partitioning events by user"), len(tasks))
        fragments = (fragment for task in tracked_tasks for fragment in split_task(task))
        if partition_count == 1 or self.scratch_directory is None:
            tables_by_partition: dict[int, list[pa.Table]] = {}
            for partition_index, table in fragments:
                tables_by_partition.setdefault(partition_index, []).append(table)
            for partition_index in sorted(tables_by_partition):
                yield process_partition(partition_index, pa.concat_tables(tables_by_partition.pop(partition_index)))
            return

        spill_directory = self.scratch_directory / uuid.uuid4().hex
        spill_directory.mkdir(parents=True)
        raise_open_file_limit(partition_count)
        spill_paths = _spill_fragments(fragments, spill_directory)
        for partition_index in track_progress(sorted(spill_paths), PARTITION_PROGRESS_TITLE, len(spill_paths)):
            with pa.OSFile(str(spill_paths[partition_index])) as source:
                table = pa.ipc.open_stream(source).read_all()
            spill_paths[partition_index].unlink()
            yield process_partition(partition_index, table)


_current_engine: ContextVar[Engine | None] = ContextVar("engine", default=None)


def get_current_engine() -> Engine:
    """Return the engine set by `use_engine`. Other threads and remote tasks get a local engine."""
    return _current_engine.get() or Engine()


@contextmanager
def use_engine(engine: Engine) -> Iterator[None]:
    """Make `engine` the current engine of this thread for the duration of a `with` block."""
    token = _current_engine.set(engine)
    try:
        yield
    finally:
        _current_engine.reset(token)


def _spill_fragments(fragments: Iterable[tuple[int, pa.Table]], directory: Path) -> dict[int, Path]:
    """Write the fragments of each partition to one Arrow stream file, and return the paths by partition index."""
    paths = {}
    writers = {}
    with ExitStack() as exit_stack:
        for partition_index, table in fragments:
            if partition_index not in writers:
                paths[partition_index] = directory / str(partition_index)
                sink = exit_stack.enter_context(pa.OSFile(str(paths[partition_index]), "wb"))
                writer = pa.ipc.new_stream(sink, table.schema, options=COMPRESSED_IPC_OPTIONS)
                writers[partition_index] = exit_stack.enter_context(writer)
            writers[partition_index].write_table(table)
    return paths
