"""Kernels that aggregate a range of events per user.

The events of user `u` are those from `starts[u]` up to `stops[u]` whose `mask` is 1. Events are sorted by user and then
by time, so every kernel reads memory sequentially, and a time window is just a shorter range.
"""

import numpy as np

from limner.kernels.compilation import (
    Float64Array,
    Float64Output,
    Int64Array,
    Int64Output,
    UInt8Array,
    UInt8Output,
    UInt32Array,
    UInt32Output,
    jit_kernel,
)

NO_TIME = np.iinfo(np.int64).min
"""The time of an event without a timestamp. It sorts before all other times."""

SUMMARY_STATISTICS = ("count", "sum", "min", "max", "last")
"""The output rows of `summarize_values`."""


@jit_kernel
def build_event_mask(
    action_codes: UInt8Array, action_bits: int, value_codes: UInt32Array, allowed_values: UInt8Array, mask: UInt8Output
) -> None:
    """Set `mask` to 1 for events whose action is in the bitset `action_bits` and whose value is allowed.

    `allowed_values` is 0 or 1 for each code in `value_codes`. If `value_codes` is empty, only the action is tested.
    """
    bits = np.uint32(action_bits)
    for event in range(len(action_codes)):
        mask[event] = np.uint32(bits >> np.uint32(action_codes[event])) & 1
    for event in range(len(value_codes)):
        mask[event] &= allowed_values[value_codes[event]]


@jit_kernel
def find_first_events_since(offsets: Int64Array, times_us: Int64Array, since_us: int, out_indices: Int64Output) -> None:
    """Write the index of each user's first event at or after `since_us`, or the end of the user's range.

    The search runs backward, because `since_us` is usually near the end of the log.
    """
    for user in range(len(out_indices)):
        index = offsets[user + 1]
        while index > offsets[user] and times_us[np.uint64(index - 1)] >= since_us:
            index -= 1
        out_indices[user] = index


@jit_kernel
def count_events(starts: Int64Array, stops: Int64Array, mask: UInt8Array, out_counts: Float64Output) -> None:
    """Write the number of selected events of each user."""
    for user in range(len(starts)):
        event_count = 0
        for event in range(np.uint64(starts[user]), np.uint64(stops[user])):
            event_count += mask[event]
        out_counts[user] = event_count


@jit_kernel
def summarize_values(
    starts: Int64Array, stops: Int64Array, mask: UInt8Array, values: Float64Array, out: Float64Output
) -> None:
    """Write the `SUMMARY_STATISTICS` of each user's selected `values`, ignoring NaN.

    `out` is a flattened matrix with one row per statistic. For a user without values, all but the count are NaN.
    """
    user_count = len(starts)
    for user in range(user_count):
        value_count = 0
        total = 0.0
        minimum = np.inf
        maximum = -np.inf
        last_value = np.nan
        for event in range(np.uint64(starts[user]), np.uint64(stops[user])):
            value = values[event]
            is_included = (mask[event] != 0) & (value == value)  # NaN is not equal to itself
            value_count += is_included
            total += value if is_included else 0.0
            minimum = min(minimum, value if is_included else np.inf)
            maximum = max(maximum, value if is_included else -np.inf)
            last_value = value if is_included else last_value
        out[user] = value_count
        out[user_count + user] = total if value_count else np.nan
        out[2 * user_count + user] = minimum if value_count else np.nan
        out[3 * user_count + user] = maximum if value_count else np.nan
        out[4 * user_count + user] = last_value


@jit_kernel
def compute_differences(offsets: Int64Array, mask: UInt8Array, values: Float64Array, out: Float64Output) -> None:
    """Write each selected value minus the user's previous selected value.

    The result is infinite for a user's first value, and NaN for an event that is not selected or has no value.
    """
    for user in range(len(offsets) - 1):
        previous_value = -np.inf
        for event in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            value = values[event]
            is_included = (mask[event] != 0) & (value == value)  # NaN is not equal to itself
            out[event] = value - previous_value if is_included else np.nan
            previous_value = value if is_included else previous_value


@jit_kernel
def sum_by_term(
    starts: Int64Array,
    stops: Int64Array,
    mask: UInt8Array,
    value_codes: UInt32Array,
    term_offsets: Int64Array,
    term_indices: UInt32Array,
    values: Float64Array,
    keep_latest: bool,
    entry_by_term: Int64Output,
    out_offsets: Int64Output,
    out_terms: UInt32Output,
    out_totals: Float64Output,
) -> None:
    """Write a user-by-term CSR matrix with the sum of `values`, or with the last value if `keep_latest` is set.

    The terms of an event are row `value_codes[event]` of the CSR structure `term_offsets`, `term_indices`. If `values`
    is empty, events are counted. `entry_by_term` is zeroed scratch space that holds 1 + the latest output entry of each
    term. Entries of earlier users are recognized as stale, so it needs no reset between users.
    """
    entry_count = 0
    for user in range(len(starts)):
        first_entry = entry_count
        out_offsets[user] = first_entry
        for event in range(np.uint64(starts[user]), np.uint64(stops[user])):
            value = values[event] if len(values) else 1.0
            if mask[event] == 0 or value != value:  # NaN is not equal to itself
                continue
            code = np.uint64(value_codes[event])
            for index in range(np.uint64(term_offsets[code]), np.uint64(term_offsets[code + np.uint64(1)])):
                term = term_indices[index]
                if entry_by_term[term] <= first_entry:
                    out_terms[entry_count] = term
                    out_totals[entry_count] = 0
                    entry_count += 1
                    entry_by_term[term] = entry_count
                entry = np.uint64(entry_by_term[term] - 1)
                out_totals[entry] = value if keep_latest else out_totals[entry] + value
    out_offsets[len(starts)] = entry_count
