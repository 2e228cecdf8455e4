"""Evaluates an event condition for all users."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common import engines
from limner.common.threads import map_in_threads
from limner.data.timelines.aggregates import EventFilter
from limner.data.timelines.aggregator import compute_window_start_us
from limner.data.timelines.partition import Timelines, to_epoch_microseconds
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.kernels import event_counts
from limner.kernels.event_counts import COUNT_IN_RANGE, COUNT_UNKNOWN
from limner.kernels.event_ranges import NO_TIME
from limner.labels.expressions.nodes import EventCondition
from limner.labels.expressions.value_matcher import to_boolean_array
from limner.labels.expressions.vocabulary import ITEM_BASED_ROLES

_INT64_MAX = np.iinfo(np.int64).max
_USERS_PER_TASK = 65_536
_EVENTS_PER_BLOCK = 2048


class _CountTask(NamedTuple):
    partition: Timelines
    value_mask: NDArray[np.bool_] | None
    first_user_index: int


def count_matching_events(
    timelines: PartitionedTimelines,
    as_of: datetime | None,
    condition: EventCondition,
    actions: Sequence[str],
    value_masks: Sequence[NDArray[np.bool_] | None],
) -> pa.Array:
    """Return whether each user's number of matching events is within the bounds of `condition`, or null if unknown.

    The counts equal those of `PartitionedTimelines.compute_scalar`, but the kernel tests each one as it is computed,
    so they are never materialized.

    Args:
        timelines: The events.
        as_of: The exclusive end of the window, or None for a log without timestamps.
        condition: Provides the bounds, the window length and the filtered column.
        actions: The actions that count.
        value_masks: For each partition, which dictionary values of the filtered column match. None if there is no
            filter, or if the partition lacks the column.
    """
    action_bits = EventFilter(tuple(actions)).action_bits
    start_us = compute_window_start_us(as_of, condition.days) if as_of and condition.days else NO_TIME
    stop_us = to_epoch_microseconds(as_of) if as_of else _INT64_MAX
    min_count = int(condition.min_count)
    max_count = int(min(condition.max_count, _INT64_MAX))

    def run_task(task: _CountTask) -> NDArray[np.uint8]:
        columns = task.partition.columns
        offsets = task.partition.offsets[task.first_user_index : task.first_user_index + _USERS_PER_TASK + 1]
        task_action_bits = action_bits
        value_codes = np.empty(0, np.uint32)
        value_mask = np.empty(0, bool)
        if condition.column and task.value_mask is None:
            task_action_bits = 0  # The partition lacks the filtered column, so no event matches.
        elif condition.column and task.value_mask is not None:
            value_codes = columns["item" if condition.column.text in ITEM_BASED_ROLES else condition.column.text]
            value_mask = task.value_mask
        times_us = columns.get("time", np.empty(0, np.int64))
        scratch = np.empty(_EVENTS_PER_BLOCK + 1, np.int64)
        statuses = np.empty(len(offsets) - 1, np.uint8)
        event_counts.count_matching_events(
            offsets, columns["action"], task_action_bits, value_codes, value_mask.view(np.uint8),
            times_us, start_us, stop_us, min_count, max_count, scratch, statuses,
        )  # fmt: skip
        return statuses

    tasks: list[_CountTask] = []
    for partition, partition_mask in zip(timelines.partitions, value_masks, strict=True):
        starts = range(0, len(partition.users), _USERS_PER_TASK)
        tasks += [_CountTask(partition, partition_mask, start) for start in starts]
    engine = engines.get_current_engine()
    results = map_in_threads(run_task, tasks) if engine.worker_count == 1 else engine.map_tasks(run_task, tasks)
    statuses = timelines.gather_results(results)
    return to_boolean_array(statuses == COUNT_IN_RANGE, to_boolean_array(statuses != COUNT_UNKNOWN))
