"""Partitions the resolved events by user, and writes each partition's timelines to the snapshot.

A partition is a contiguous range of user ids, so concatenating per-partition results keeps the users sorted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common import engines, memory, sql
from limner.data.events.spelling import normalize_spellings
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.pipeline.event_log.population import Population
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.pipeline.event_log.scan import create_connection_factory
from limner.storage.snapshot_files import SnapshotTable
from limner.storage.snapshots import Snapshot

MAX_EVENTS_PER_PARTITION = 3_000_000
_MAX_PARTITION_COUNT = 500  # The shuffle keeps one file open per partition.
_MEMORY_BUDGET_BYTES_PER_EVENT = 2_000  # Processing a partition then takes about a quarter of the memory limit.
_ROWS_PER_BATCH = 1_000_000
_SAMPLED_USERS_PER_PARTITION = 200


@dataclass(frozen=True)
class PartitionedLog:
    """The result of partitioning.

    Attributes:
        timelines: The timelines of all users, including those without events.
        event_partitions: The partitions that have events, in id order.
        lower_bounds: The smallest user id in the range of each of `event_partitions`.
    """

    timelines: PartitionedTimelines
    event_partitions: list[Timelines]
    lower_bounds: list[str]


def partition_events(connection: sql.Connection, log: ResolvedLog, snapshot: Snapshot) -> PartitionedLog:
    """Shuffle the events into partitions, and write each partition's timelines to `snapshot`.

    Users who appear only in a user file get empty timelines in one additional partition.

    Args:
        connection: The connection on which `log` was resolved.
        log: The events to partition.
        snapshot: The snapshot being built.
    """
    engine = engines.get_current_engine()
    partition_count = _choose_partition_count(log.max_event_count, engine.worker_count)
    lower_bounds = _choose_lower_bounds(log.population, partition_count)
    partition_index_sql = _build_partition_index_sql(lower_bounds, log.metadata.roles)
    queries = [
        f"SELECT *, ({partition_index_sql})::USMALLINT AS partition_index FROM ({slice_query})"
        for slice_query in log.slice_queries
    ]
    open_connection = create_connection_factory(connection, queries)
    # The tasks are serialized for remote workers, so they capture these two values and not the whole log.
    metadata = log.metadata
    spelling_maps = log.spelling_maps

    def read_partitioned_batches(query: str) -> Iterator[tuple[int, pa.Table]]:
        with open_connection() as task_connection:
            if partition_count == 1:
                yield 0, task_connection.sql(query).to_arrow_table().drop_columns("partition_index")
                return
            task_connection.execute("SET streaming_buffer_size = '128MB'")  # Lets DuckDB run ahead of the reader.
            for batch in task_connection.sql(query).to_arrow_reader(_ROWS_PER_BATCH):
                yield from _split_by_partition(pa.Table.from_batches([batch]))

    def write_partition(partition_index: int, events: pa.Table) -> tuple[int, Path]:
        partition = Timelines.from_events(
            normalize_spellings(events, spelling_maps), metadata.timezone, metadata.rating_midpoint, metadata.feedback
        )
        return partition_index, _write_timelines(snapshot, partition_index, partition)

    event_partitions = []
    used_lower_bounds = []
    written_partitions = engine.shuffle_tables(read_partitioned_batches, queries, write_partition, partition_count)
    for partition_index, path in written_partitions:
        event_partitions.append(Timelines.load(path))
        used_lower_bounds.append(lower_bounds[partition_index])

    all_partitions = list(event_partitions)
    inactive_users = _find_inactive_users(log.population, event_partitions)
    if len(inactive_users):
        inactive_partition = Timelines.from_inactive_users(inactive_users.combine_chunks())
        all_partitions.append(Timelines.load(_write_timelines(snapshot, partition_count, inactive_partition)))
    timelines = PartitionedTimelines.from_partitions(all_partitions)
    snapshot.write_table(SnapshotTable.TIMELINE_ROWS, pa.table({"place": timelines.row_indices}))
    return PartitionedLog(timelines, event_partitions, used_lower_bounds)


def _choose_partition_count(event_count: int, worker_count: int) -> int:
    events_per_partition = min(MAX_EVENTS_PER_PARTITION, memory.get_memory_limit() // _MEMORY_BUDGET_BYTES_PER_EVENT)
    required_count = event_count // events_per_partition + 1
    return min(max(required_count, worker_count), _MAX_PARTITION_COUNT)


def _choose_lower_bounds(population: Population, partition_count: int) -> list[str]:
    """Return the smallest user id of each partition, such that the partitions have about equally many events.

    The bounds are quantiles of a sample of user ids that is weighted by event count.
    """
    users = population.attribution.table["person"]
    if partition_count == 1 or not len(users):
        return [""] * partition_count
    cumulative_counts = np.cumsum(population.event_counts)
    sample_size = partition_count * _SAMPLED_USERS_PER_PARTITION
    sampled_positions = np.linspace(0, cumulative_counts[-1], sample_size, endpoint=False)
    sample = users.take(np.searchsorted(cumulative_counts, sampled_positions, side="right")).drop_null().sort()
    if not len(sample):
        return [""] * partition_count
    quantile_indices = np.arange(1, partition_count) * len(sample) // partition_count
    return ["", *sample.take(quantile_indices).to_pylist()]


def _build_partition_index_sql(lower_bounds: list[str], roles: frozenset[str]) -> str:
    """Return SQL for an event's partition. Anonymous events are spread by a hash that keeps each order together."""
    hash_columns = ", ".join(sql.quote_identifier(role) for role in ("order", "item", "action") if role in roles)
    anonymous_index = f"hash(coalesce({hash_columns})) % {len(lower_bounds)}"
    return f'CASE WHEN "user" IS NULL THEN {anonymous_index} ELSE {_build_binary_search_sql(lower_bounds)} END'


def _build_binary_search_sql(lower_bounds: list[str], first_index: int = 0) -> str:
    """Return nested CASE expressions for the index of the id range that contains `user`."""
    if len(lower_bounds) == 1:
        return str(first_index)
    middle = len(lower_bounds) // 2
    lower_half = _build_binary_search_sql(lower_bounds[:middle], first_index)
    upper_half = _build_binary_search_sql(lower_bounds[middle:], first_index + middle)
    return f'CASE WHEN "user" < {sql.quote_literal(lower_bounds[middle])} THEN {lower_half} ELSE {upper_half} END'


def _split_by_partition(events: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Yield the index and the rows of each partition that occurs in `events`, preserving the row order."""
    partition_indices = np.asarray(events["partition_index"])
    sorted_events = events.drop_columns("partition_index").take(np.argsort(partition_indices, kind="stable"))
    start = 0
    for partition_index, row_count in enumerate(np.bincount(partition_indices).tolist()):
        if row_count:
            yield partition_index, sorted_events.slice(start, row_count)
            start += row_count


def _write_timelines(snapshot: Snapshot, partition_index: int, partition: Timelines) -> Path:
    return snapshot.write_table(f"timelines-{partition_index}", partition.to_storage_table())


def _find_inactive_users(population: Population, event_partitions: list[Timelines]) -> pa.ChunkedArray:
    """Return the users who are in a user file but have no events."""
    active_users = pa.concat_arrays([partition.users for partition in event_partitions])
    listed_users = population.attributes["user"]
    return listed_users.filter(pc.invert(pc.is_in(listed_users, active_users)))
