"""Splits users into groups by the values of a label, for breakdowns and survey strata."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.formatting import format_label_range, format_value
from limner.common.i18n import Message
from limner.storage.column_encoding import convert_to_floats, dictionary_encode_column
from limner.storage.label_entries import DISCRETE_LABELS, NUMERIC_KINDS, LabelEntry

UserMask = NDArray[np.bool_]

MAX_QUANTILE_BINS = 4
MAX_CATEGORIES = 12
OTHERS_GROUP = Message("(others)")

_FLAG_TITLES = {"yes": format_value(True), "no": format_value(False)}


@dataclass(frozen=True)
class UserGroups:
    """A set of users, optionally split into named groups.

    Attributes:
        population: All users of the set.
        named_masks: Each group's name and members, or None if the set is not split. The name None stands for users
            whose label is unknown. Names that Limner generates, such as ranges, are translatable `Text`.
    """

    population: UserMask
    named_masks: list[tuple[str | None, UserMask]] | None = None

    @classmethod
    def from_label(cls, column: pa.Array, entry: LabelEntry | None, population: UserMask) -> UserGroups:
        """Split `population` by a label: numbers into quantile bins, other values into categories.

        Empty groups are omitted. A user with a list of values belongs to the group of each value.

        Args:
            column: The label's value for every user.
            entry: The label's metadata, or None for an attribute, which is treated as text.
            population: The users to split.
        """
        kind = entry.kind if entry else "text"
        class_order = entry.classes if entry else ()
        is_known = population & np.asarray(column.is_valid())
        if kind in NUMERIC_KINDS:
            is_discrete = entry is not None and entry.name in DISCRETE_LABELS
            groups = _group_numbers(column, kind, is_known, is_discrete)
        elif kind == "flag":
            groups = _group_by_category(pc.if_else(column, "yes", "no"), class_order, is_known)
            groups = [(_FLAG_TITLES.get(name, name), members) for name, members in groups]
        else:
            groups = _group_by_category(column, class_order, is_known)
        unknown_group = (None, population & ~is_known)
        return cls(population, [(name, members) for name, members in [*groups, unknown_group] if members.any()])

    def build_table(self, compute_columns: Callable[[UserMask], Mapping[str, Any]]) -> pa.Table:
        """Call `compute_columns` with each group's members, and concatenate the results. NaN becomes null.

        If the set is split, the table starts with the column `group`.
        """

        def build_group_table(members: UserMask) -> pa.Table:
            columns = compute_columns(members)
            return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})

        if self.named_masks is None:
            return build_group_table(self.population)
        # An empty population has no groups. It gets one unnamed group, so that the table still has its columns.
        named_masks = self.named_masks or [(None, self.population)]
        tables = []
        for name, members in named_masks:
            table = build_group_table(members)
            tables.append(table.add_column(0, "group", pa.repeat(pa.scalar(name, pa.string()), len(table))))
        return pa.concat_tables(tables)


def _group_numbers(column: pa.Array, kind: str, is_known: UserMask, is_discrete: bool) -> list[tuple[str, UserMask]]:
    """Return bins of about equal size, each named by its range, or one bin per value if `is_discrete`."""
    values = convert_to_floats(column)
    upper_bounds = np.unique(values[is_known])
    if len(upper_bounds) > MAX_QUANTILE_BINS and not is_discrete:
        probabilities = np.arange(1, MAX_QUANTILE_BINS + 1) / MAX_QUANTILE_BINS
        upper_bounds = np.unique(np.quantile(values[is_known], probabilities, method="inverted_cdf"))
        if len(upper_bounds) == 1:  # Most users have the maximum, so the others get a bin of their own.
            second_largest = values[is_known & (values < upper_bounds[0])].max()
            upper_bounds = np.unique([*upper_bounds, second_largest])

    bin_indices = np.searchsorted(upper_bounds, values)
    groups = []
    for bin_index in range(len(upper_bounds)):
        members = is_known & (bin_indices == bin_index)
        bounds = pc.min_max(column.filter(members)).as_py()
        groups.append((format_label_range(bounds["min"], bounds["max"], kind), members))
    return groups


def _group_by_category(column: pa.Array, class_order: Sequence[str], is_known: UserMask) -> list[tuple[str, UserMask]]:
    """Return the most frequent values, in `class_order` if they appear in it, and last a group of all other users."""
    column = dictionary_encode_column(column)
    user_indices = np.arange(len(column))
    if pa.types.is_list(column.type):
        user_indices = np.asarray(pc.list_parent_indices(column))
        column = column.flatten()
    is_counted = is_known[user_indices]
    if not is_counted.any():
        return [(OTHERS_GROUP, is_known)]

    codes = np.asarray(column.indices.fill_null(0))[is_counted]
    user_indices = user_indices[is_counted]
    counts = np.bincount(codes, minlength=len(column.dictionary))
    frequencies = pa.table({"count": counts, "value": column.dictionary})
    ranked_codes = pc.sort_indices(frequencies, [("count", "descending"), ("value", "ascending")])
    groups = []
    for code in ranked_codes[:MAX_CATEGORIES].to_pylist():
        members = np.bincount(user_indices[codes == code], minlength=len(is_known)) > 0
        groups.append((str(column.dictionary[code].as_py()), members))

    def get_class_rank(group: tuple[str, UserMask]) -> int:
        name, _ = group
        return class_order.index(name) if name in class_order else len(class_order)

    groups.sort(key=get_class_rank)
    is_grouped = np.any([members for _, members in groups], axis=0)
    return [*groups, (OTHERS_GROUP, is_known & ~is_grouped)]
