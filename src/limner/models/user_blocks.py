"""Processes users in blocks, which bounds memory and lets the engine run the blocks in other processes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from limner.common import engines
from limner.data.interactions.dataset import Interactions
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.csr import ENTRIES_PER_BLOCK, split_by_cost

ResultT = TypeVar("ResultT")

_MIN_ENTRIES_PER_TASK = 50_000
_TASKS_PER_WORKER = 2


def map_user_blocks(
    process_block: Callable[[CodeArray, pa.Array], ResultT],
    interactions: Interactions,
    user_indices: CodeArray,
    user_ids: pa.Array,
    n: int,
    title: str,
) -> Iterator[ResultT]:
    """Call `process_block` on consecutive blocks of users, and yield its results in order.

    A block is bounded in entries, which are its users' events plus their recommendations. A user with a very long
    history, such as a bot, therefore shares a block with few others.

    Args:
        process_block: Takes the indices and the ids of the users in one block.
        interactions: The training data.
        user_indices: Each user's index in `interactions`, or -1.
        user_ids: Each user's id.
        n: The number of recommendations per user.
        title: The title of the progress bar.
    """
    engine = engines.get_current_engine()
    event_offsets = interactions.histories.item_events.events.offsets
    event_counts = np.where(user_indices < 0, 0, event_offsets[user_indices + 1] - event_offsets[user_indices])
    cumulative_entries = np.concatenate(([0], np.cumsum(event_counts + min(n, len(interactions.items)))))

    entries_per_block = ENTRIES_PER_BLOCK
    if engine.worker_count != 1:
        entries_per_task = int(cumulative_entries[-1]) // (_TASKS_PER_WORKER * engine.worker_count) + 1
        entries_per_block = min(max(entries_per_task, _MIN_ENTRIES_PER_TASK), ENTRIES_PER_BLOCK)
    block_ranges = split_by_cost(cumulative_entries, entries_per_block)
    if len(block_ranges) == 1:
        return iter([process_block(user_indices, user_ids)])
    # `take` copies the ids, whereas pickling an Arrow slice would send all of them with every task.
    tasks = [(user_indices[start:stop], user_ids.take(np.arange(start, stop))) for start, stop in block_ranges]
    return engine.map_tasks(partial(_run_block, process_block), tasks, title)


def _run_block(process_block: Callable[[CodeArray, pa.Array], ResultT], task: tuple[CodeArray, pa.Array]) -> ResultT:
    return process_block(*task)
