"""The distribution of a label's values over users."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.table_messages import attach_column_messages
from limner.common.formatting import format_label_range, format_label_value
from limner.data.events.spelling import fold_case
from limner.labels.expressions.formatting import format_condition, format_range, quote_name
from limner.storage.column_encoding import dictionary_encode_column
from limner.storage.label_entries import NUMERIC_KINDS, LabelEntry

_MAX_NUMERIC_BINS = 10


class _ValueCount(NamedTuple):
    value: Any
    user_count: int


class _DistributionBin(NamedTuple):
    value: str | None
    user_count: int
    rule: str


def compute_label_distribution(name: str, column: pa.Array, entry: LabelEntry | None) -> pa.Table:
    """Count the users per value of a label or attribute. Numbers are grouped into bins of about equal size.

    Args:
        name: The name of the label or attribute.
        column: Its value for each user.
        entry: The label's definition, or None for an attribute.

    Returns:
        One row per value or bin, with `value`, the number of users as `people`, their `share` of all users, and the
        `rule` that selects them. If the label is unknown for some users, the last row has a null `value`.
    """
    kind = entry.kind if entry else "text"
    if kind in NUMERIC_KINDS:
        bins = _bin_numbers(name, column.drop_null(), kind)
    else:
        bins = _bin_categories(name, column, kind, entry.classes if entry else ())
    if column.null_count:
        bins.append(_DistributionBin(None, column.null_count, f"{quote_name(name)} is unknown"))
    values = [value_bin.value for value_bin in bins]
    user_counts = np.array([value_bin.user_count for value_bin in bins], np.int64)
    table = pa.table(
        {
            "value": pa.array(values, pa.string()),
            "people": user_counts,
            "share": user_counts / max(len(column), 1),
            "rule": pa.array([value_bin.rule for value_bin in bins], pa.string()),
        }
    )
    return attach_column_messages(table, "value", values)


def _bin_categories(name: str, column: pa.Array, kind: str, classes: tuple[str, ...]) -> list[_DistributionBin]:
    """Return one bin per value, in the order of `classes` if there are any, and otherwise by descending count."""
    is_list = kind in ("list", "items")
    values = dictionary_encode_column(column.flatten()) if is_list else column
    distinct_values, user_counts = pc.value_counts(values.drop_null()).flatten()
    value_counts = list(map(_ValueCount, distinct_values.to_pylist(), user_counts.to_pylist()))
    if kind in ("text", "list") and name != "user":
        value_counts = _merge_spellings(value_counts)
    if classes:
        value_counts.sort(key=lambda value_count: classes.index(value_count.value))
    else:
        value_counts = _sort_by_descending_count(value_counts)
    operator = "has" if is_list else "="
    return [
        _DistributionBin(format_label_value(value, kind), user_count, format_condition(name, operator, value))
        for value, user_count in value_counts
    ]


def _sort_by_descending_count(value_counts: list[_ValueCount]) -> list[_ValueCount]:
    return sorted(value_counts, key=lambda value_count: (-value_count.user_count, value_count.value))


def _merge_spellings(value_counts: list[_ValueCount]) -> list[_ValueCount]:
    """Merge values that rules treat as equal, such as "Gold" and "gold", under their most frequent spelling."""
    value_counts = _sort_by_descending_count(value_counts)
    spellings = pa.table(
        {
            "value": pa.array([value for value, _ in value_counts], pa.string()),
            "count": [user_count for _, user_count in value_counts],
        }
    )
    spellings = spellings.append_column("key", fold_case(spellings["value"]))
    merged = spellings.group_by("key", use_threads=False).aggregate([("value", "first"), ("count", "sum")])
    return list(map(_ValueCount, merged["value_first"].to_pylist(), merged["count_sum"].to_pylist()))


def _bin_numbers(name: str, known_values: pa.Array, kind: str) -> list[_DistributionBin]:
    """Return one bin per distinct value if there are few, and otherwise decile bins. Equal values share a bin."""
    values = np.sort(np.asarray(known_values))
    is_first_occurrence = np.append(True, values[1:] != values[:-1])[: len(values)]
    lower_bounds = values[is_first_occurrence]
    if len(lower_bounds) > _MAX_NUMERIC_BINS:
        lower_bounds = values[np.arange(_MAX_NUMERIC_BINS) * len(values) // _MAX_NUMERIC_BINS]
    bin_offsets = np.unique([*np.searchsorted(values, lower_bounds), len(values)]).tolist()
    bins = []
    for start, stop in pairwise(bin_offsets):
        low = values[start].item()
        high = values[stop - 1].item()
        bins.append(_DistributionBin(format_label_range(low, high, kind), stop - start, format_range(name, low, high)))
    return bins
