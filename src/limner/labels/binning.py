"""Converts numbers to ranks, bins and classes. Equal values always get equal results, and unknown stays unknown."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, join_clauses
from limner.data.timelines.columns import keep_where as keep_where  # Labels import it with the other conversions.
from limner.labels.base import Float64Array

TERCILE_EDGES = (1 / 3, 2 / 3)
MID_RANK = 0.5
"""The `tie_weight` that gives tied values their average rank."""


def compute_percentile_ranks(values: Float64Array, tie_weight: float = 0) -> Float64Array:
    """Return, for each value, the fraction of the known values that are lower.

    Args:
        values: Numbers, with NaN for unknown.
        tie_weight: How much an equal value counts, from 0 to 1.
    """
    is_known = ~np.isnan(values)
    _, distinct_indices, counts = np.unique(values[is_known], return_inverse=True, return_counts=True)
    distinct_ranks = (counts.cumsum() - (1 - tie_weight) * counts) / is_known.sum()
    ranks = np.full(len(values), np.nan)
    ranks[is_known] = distinct_ranks[distinct_indices]
    return ranks


def assign_bins(values: Float64Array, edges: Sequence[float]) -> Float64Array:
    """Return the bin index of each value: 0 below `edges[0]`, 1 from `edges[0]` up to `edges[1]`, and so on."""
    return keep_where(~np.isnan(values), np.searchsorted(edges, values, side="right").astype(float))


def to_categorical(class_indices: Float64Array, classes: Sequence[str]) -> pa.Array:
    """Return a dictionary array of the `classes` at `class_indices`, with null for NaN."""
    codes = pa.array(np.nan_to_num(class_indices).astype(np.int32), mask=np.isnan(class_indices))
    return pa.DictionaryArray.from_arrays(codes, pa.array(classes, pa.string()))


def describe_bin_ranges(
    values: Float64Array, bin_indices: Float64Array, bin_titles: Sequence[object], format_spec: str
) -> str:
    """Return a sentence with the range of `values` in each non-empty bin, or an empty string if all are empty."""
    clauses = []
    for bin_index, title in enumerate(bin_titles):
        bin_values = values[bin_indices == bin_index]
        if not len(bin_values):
            continue
        low = format(bin_values.min(), format_spec)
        high = format(bin_values.max(), format_spec)
        value_range = low if low == high else Message("{low} to {high}", low=low, high=high)
        clauses.append(Message("{bin} is {range}", bin=title, range=value_range))
    return Message("In this log, {ranges}.", ranges=join_clauses(clauses)) if clauses else ""
