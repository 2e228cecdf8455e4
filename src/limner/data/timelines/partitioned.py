"""The timelines of all users, and parallel computation over their partitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.engines import Engine, get_current_engine
from limner.common.engines.local import PARTITION_PROGRESS_TITLE
from limner.common.threads import map_in_threads
from limner.data.events.feedback import get_numeric_column, infer_rating_midpoint
from limner.data.events.record import Events
from limner.data.timelines.aggregates import Aggregate, ScalarAggregate
from limner.data.timelines.aggregator import Aggregator
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.item_terms import ItemTermTable
from limner.data.timelines.partition import TextDictionary, Timelines
from limner.kernels.compilation import Float64Array, Int64Array

T = TypeVar("T")

EVENTS_PER_CHUNK = 250_000
"""The approximate size of a chunk, chosen so that its columns stay in the CPU cache."""

# A single aggregate shares no columns with others, so the cache matters less than the overhead per chunk.
_SINGLE_AGGREGATE_CHUNK_FACTOR = 4
# Each partition caches its own list of all items, which does not fit in memory for many partitions.
_MAX_CACHED_PARTITIONS = 8


@dataclass(frozen=True)
class PartitionedTimelines:
    """The time-ordered events of all users, partitioned by user.

    Attributes:
        partitions: Disjoint groups of users with their events.
        users: All user ids in ascending order, without the null id of anonymous events.
        row_indices: For each of `users`, its row in the concatenation of `partitions`.
    """

    partitions: Sequence[Timelines]
    users: pa.Array
    row_indices: Int64Array

    @classmethod
    def from_partitions(cls, partitions: Sequence[Timelines]) -> PartitionedTimelines:
        """Index the users of at least one partition."""
        users = pa.concat_arrays([partition.users for partition in partitions])
        identified_user_count = len(users) - users.null_count  # nulls sort last
        row_indices = np.asarray(pc.sort_indices(users)).astype(np.int64)[:identified_user_count]
        return cls(partitions, users.take(row_indices), row_indices)

    @classmethod
    def from_events(cls, events: Events) -> PartitionedTimelines:
        """Convert an in-memory log to a single partition."""
        rating_midpoint = infer_rating_midpoint(get_numeric_column(events.table, "rating"))
        partition = Timelines.from_events(events.table, events.timezone, rating_midpoint, events.feedback)
        return cls.from_partitions([partition])

    @property
    def item_terms(self) -> ItemTermTable | None:
        """The argument of `with_item_terms`, or None if the events have no topics and keywords."""
        return self.partitions[0].item_terms

    def with_item_terms(self, item_terms: ItemTermTable) -> PartitionedTimelines:
        """Return timelines whose events also have the topic and the keywords of their item."""
        return replace(self, partitions=[replace(partition, item_terms=item_terms) for partition in self.partitions])

    def list_dictionaries(self, role: str) -> list[TextDictionary]:
        """Return the dictionary of the text column `role` for each partition that has it."""
        return [column[1] for partition in self.partitions if (column := partition.get_text_column(role))]

    def map_chunks(
        self, function: Callable[[EventColumns], T], events_per_chunk: int = EVENTS_PER_CHUNK
    ) -> Iterator[T]:
        """Call `function` in parallel on chunks of whole users, including the anonymous row, and yield in row order."""

        def process_chunk(chunk: Timelines) -> T:
            return function(EventColumns(chunk))

        def process_partitions(partitions: Iterable[Timelines]) -> Iterator[T]:
            chunks = (chunk for partition in partitions for chunk in partition.iter_chunks(events_per_chunk))
            return map_in_threads(process_chunk, chunks)

        if get_current_engine().worker_count > 1:
            results_by_partition = self.map_partitions(lambda partition: list(process_partitions([partition])))
            return chain.from_iterable(results_by_partition)
        if len(self.partitions) > _MAX_CACHED_PARTITIONS:
            return process_partitions(map(Timelines.without_caches, self.partitions))
        return process_partitions(self.partitions)

    def map_partitions(self, function: Callable[[Timelines], T]) -> Iterator[T]:
        """Call `function` on each partition, on the current engine if all are on disk, and otherwise locally."""
        engine = get_current_engine() if all(partition.path for partition in self.partitions) else Engine()
        discard_caches = len(self.partitions) > _MAX_CACHED_PARTITIONS

        def process_partition(partition: Timelines) -> T:
            return function(partition.without_caches() if discard_caches else partition)

        return engine.map_tasks(process_partition, self.partitions, PARTITION_PROGRESS_TITLE)

    def take_users(self, user_indices: NDArray[np.intp]) -> PartitionedTimelines:
        """Return in-memory timelines of the users at `user_indices` in `users`."""
        user_ids = self.users.take(user_indices)
        partitions = list(self.map_partitions(lambda partition: partition.select_users(user_ids)))
        nonempty_partitions = [partition for partition in partitions if len(partition.users)]
        return PartitionedTimelines.from_partitions(nonempty_partitions or partitions[:1])

    def get_user_indices(self) -> Int64Array:
        """Return the index in `users` of each row of the concatenated partitions. Anonymous rows get `len(users)`."""
        row_count = sum(len(partition.users) for partition in self.partitions)
        user_indices = np.full(row_count, len(self.users))
        user_indices[self.row_indices] = np.arange(len(self.users))
        return user_indices

    def gather_results(self, chunk_results: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """Combine per-user arrays from `map_chunks` into one array in the order of `users`."""
        return np.concatenate(list(chunk_results))[self.row_indices]

    def compute_scalar(self, aggregate: ScalarAggregate, as_of: datetime | None) -> Float64Array:
        """Return the value of one aggregate for each of `users`, over the events before `as_of`."""

        def aggregate_chunk(columns: EventColumns) -> Float64Array:
            return Aggregator(columns, as_of).compute_scalar(aggregate)

        return self.gather_results(self.map_chunks(aggregate_chunk, _SINGLE_AGGREGATE_CHUNK_FACTOR * EVENTS_PER_CHUNK))

    def compute_aggregates(self, aggregates: Iterable[Aggregate], as_of: datetime | None) -> dict[Aggregate, Any]:
        """Compute `aggregates` in one pass over the events before `as_of`.

        Returns:
            An array for each `ScalarAggregate` and a `UserTermMatrix` for each `GroupedAggregate`, in the order of
            `users`.
        """
        distinct_aggregates = list(dict.fromkeys(aggregates))
        user_count = len(self.users)
        scalar_values = {}
        matrix_builders = {}
        for aggregate in distinct_aggregates:
            if isinstance(aggregate, ScalarAggregate):
                scalar_values[aggregate] = np.empty(user_count + 1)  # the extra element absorbs anonymous rows
            else:
                # Deferred, because importing SciPy is slow and scalar aggregates do not need it.
                from limner.data.timelines.term_matrix import UserTermMatrixBuilder

                matrix_builders[aggregate] = UserTermMatrixBuilder()

        def aggregate_chunk(columns: EventColumns) -> tuple[int, list[Any]]:
            aggregator = Aggregator(columns, as_of)
            return len(columns.timelines.users), [aggregator(aggregate) for aggregate in distinct_aggregates]

        user_indices = self.get_user_indices()
        start_index = 0
        for row_count, chunk_results in self.map_chunks(aggregate_chunk):
            chunk_user_indices = user_indices[start_index : start_index + row_count]
            start_index += row_count
            for aggregate, chunk_result in zip(distinct_aggregates, chunk_results, strict=True):
                if isinstance(aggregate, ScalarAggregate):
                    scalar_values[aggregate][chunk_user_indices] = chunk_result
                else:
                    matrix_builders[aggregate].append_chunk(chunk_result)

        results: dict[Aggregate, Any] = {}
        for aggregate in distinct_aggregates:
            if isinstance(aggregate, ScalarAggregate):
                results[aggregate] = scalar_values[aggregate][:user_count]
            else:
                results[aggregate] = matrix_builders.pop(aggregate).build_matrix(self.row_indices)
        return results
