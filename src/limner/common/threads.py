"""Thread pools for work that releases the GIL: kernels, Arrow and DuckDB."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice
from typing import Any, TypeVar, cast

from limner.common.i18n import Message
from limner.errors import ConfigurationError

InputT = TypeVar("InputT")
ResultT = TypeVar("ResultT")

_MIN_PARALLEL_INPUTS = 2
_PENDING_TASKS_PER_THREAD = 2


def get_thread_count() -> int:
    """Return `LIMNER_THREADS`, or else the number of cores that this process may use."""
    configured_count = os.environ.get("LIMNER_THREADS")
    if not configured_count:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not configured_count.isdecimal() or int(configured_count) < 1:
        raise ConfigurationError(
            Message('LIMNER_THREADS must be a whole number of 1 or more, but is "{value}".', value=configured_count),
            value=configured_count,
        )
    return int(configured_count)


def map_in_threads(function: Callable[[InputT], ResultT], inputs: Iterable[InputT]) -> Iterator[ResultT]:
    """Apply `function` to `inputs` on a thread pool, and yield the results in order.

    `inputs` is consumed only slightly ahead of the results, which bounds memory. Each call has its own pool, so it is
    safe to call from several threads and after a fork.
    """
    thread_count = get_thread_count()
    inputs = iter(inputs)
    first_inputs = deque(islice(inputs, _MIN_PARALLEL_INPUTS))
    if len(first_inputs) < _MIN_PARALLEL_INPUTS:
        yield from map(function, first_inputs)
        return
    with ThreadPoolExecutor(thread_count, thread_name_prefix="limner") as pool:
        # Popping drops this function's references, so a large input is freed when its task ends.
        futures = deque(pool.submit(function, first_inputs.popleft()) for _ in range(_MIN_PARALLEL_INPUTS))
        for value in inputs:
            futures.append(pool.submit(function, value))
            if len(futures) > _PENDING_TASKS_PER_THREAD * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread. Limner's threads already use all cores, and BLAS sums depend on its thread count."""
    controller = _get_thread_pool_controller(is_scipy_loaded="scipy.linalg" in sys.modules)
    return cast("AbstractContextManager[object]", controller.limit(limits=1, user_api="blas"))


@cache
def _get_thread_pool_controller(is_scipy_loaded: bool) -> Any:
    """`is_scipy_loaded` is the cache key: the libraries are scanned again once SciPy has loaded its own BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
