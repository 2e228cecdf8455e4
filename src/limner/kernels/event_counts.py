"""Evaluation of event-count conditions for all users in one pass."""

import numpy as np

from limner.kernels.compilation import Int64Array, Int64Output, UInt8Array, UInt8Output, UInt32Array, jit_kernel
from limner.kernels.event_ranges import NO_TIME

COUNT_IN_RANGE = 1
COUNT_UNKNOWN = 2

_COUNT_BITS = 32


@jit_kernel
def count_matching_events(
    offsets: Int64Array,
    action_codes: UInt8Array,
    action_bits: int,
    value_codes: UInt32Array,
    allowed_values: UInt8Array,
    times_us: Int64Array,
    start_us: int,
    stop_us: int,
    min_count: int,
    max_count: int,
    prefix_sums: Int64Output,
    out_results: UInt8Output,
) -> None:
    """Test whether each user has `min_count` to `max_count` matching events from `start_us` up to `stop_us`.

    An event matches as in `build_event_mask`. `value_codes` and `times_us` may be empty. `out_results` receives
    `COUNT_IN_RANGE`, 0, or `COUNT_UNKNOWN` if the window has a start and a matching event has no timestamp.

    A loop over the few events of each user would mispredict its exit branch. Instead, the scratch array `prefix_sums`
    receives a running count over a block of events, and a user's count is the difference of two elements. The bits
    above the lowest `_COUNT_BITS` hold the number of events without a timestamp.
    """
    untimed_increment = 1 if start_us == NO_TIME else 1 << _COUNT_BITS
    user = 0
    running_count = 0
    count_before_user = 0
    block_start = offsets[0]
    while user < len(out_results):
        block_stop = min(block_start + len(prefix_sums) - 1, offsets[-1])
        prefix_sums[0] = running_count
        for index in range(block_stop - block_start):
            event = np.uint64(block_start + index)
            is_match = (action_bits >> action_codes[event]) & 1
            if len(value_codes):
                is_match &= allowed_values[value_codes[event]]
            time_us = times_us[event] if len(times_us) else NO_TIME
            increment = untimed_increment if time_us == NO_TIME else int((time_us >= start_us) & (time_us < stop_us))
            running_count += -is_match & increment  # -1 has all bits set
            prefix_sums[np.uint64(index + 1)] = running_count
        while user < len(out_results) and offsets[user + 1] <= block_stop:
            count = prefix_sums[np.uint64(offsets[user + 1] - block_start)] - count_before_user
            out_results[user] = COUNT_UNKNOWN if count >> _COUNT_BITS else (count >= min_count) & (count <= max_count)
            count_before_user += count
            user += 1
        block_start = block_stop
