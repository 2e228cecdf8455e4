"""Funnel analysis: each user's progress through ordered steps, in one pass over the events."""

import numpy as np

from limner.kernels.compilation import Float64Array, Float64Output, Int64Array, Int64Output, UInt32Array, jit_kernel


@jit_kernel
def match_funnel_steps(
    offsets: Int64Array,
    times_us: Int64Array,
    days: Float64Array,
    step_masks: UInt32Array,
    group_codes: UInt32Array,
    step_order: Int64Array,
    window_days: int,
    latest_events: Int64Output,
    entry_days: Float64Output,
    out_times_us: Int64Output,
    out_delays_us: Float64Output,
) -> None:
    """Find when each user first reached each step of a funnel.

    For each group and step, only the most recent chain of steps is kept, because it has the most window left.

    Args:
        offsets: The range of events of each user.
        times_us: The time of each event, ascending within a user.
        days: The local date of each event, in days since the epoch.
        step_masks: For each event, one bit per step that it matches.
        group_codes: The group of each event, such as its item. All steps of a chain belong to one group.
        step_order: The order in which the steps are tried for events with the same time.
        window_days: The maximum number of days from the first step of a chain to its last.
        latest_events: Zeroed scratch space. For each group and step, 1 + the index of the last event that reached the
            step. Indices of earlier users are recognized as stale, so it needs no reset between users.
        entry_days: Scratch space. For each group and step, the day on which that event's chain began.
        out_times_us: For each user and step, the time at which the step was first reached.
        out_delays_us: For each user and step, the time since the previous step. It must be filled with NaN, which
            remains for steps that were not reached.
    """
    step_count = len(step_order)
    for user in range(len(offsets) - 1):
        start = offsets[user]
        while start < offsets[user + 1]:
            time_us = times_us[start]
            stop = start + 1
            while stop < offsets[user + 1] and times_us[stop] == time_us:
                stop += 1
            for step in step_order:
                for event in range(start, stop):
                    matches_step = (np.int64(step_masks[event]) >> step) & 1
                    if not matches_step:
                        continue
                    slot = np.int64(group_codes[event]) * step_count + step
                    if step == 0:
                        entry_days[slot] = days[event]
                        delay_us = 0.0
                    elif latest_events[slot - 1] > offsets[user] and days[event] - entry_days[slot - 1] <= window_days:
                        entry_days[slot] = entry_days[slot - 1]
                        delay_us = float(time_us - times_us[latest_events[slot - 1] - 1])
                    else:
                        continue
                    latest_events[slot] = event + 1
                    out_index = user * step_count + step
                    is_first = np.isnan(out_delays_us[out_index])
                    # Among simultaneous events, the one with the shortest delay is reported.
                    if is_first or (out_times_us[out_index] == time_us and delay_us < out_delays_us[out_index]):
                        out_times_us[out_index] = time_us
                        out_delays_us[out_index] = delay_us
            start = stop
