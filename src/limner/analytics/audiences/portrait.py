"""Describes how an audience differs from a baseline, by the target group index (TGI, 目标群体指数)."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from limner.analytics.table_messages import attach_column_messages, read_translatable_rows
from limner.analytics.user_groups import UserMask
from limner.common.formatting import format_label_value, format_value
from limner.common.i18n import Message
from limner.data.events.record import DERIVED_ROLES, select_subject_roles
from limner.storage.column_encoding import convert_to_floats, dictionary_encode_column
from limner.storage.label_entries import DISCRETE_LABELS, NUMERIC_KINDS, LabelEntry

MIN_USERS_PER_VALUE = 10
MIN_SIGNIFICANT_Z_SCORE = 3

PORTRAIT_SCHEMA = pa.schema(
    {
        "label": pa.string(),
        "value": pa.string(),
        "people": pa.int64(),
        "known": pa.int64(),
        "share": pa.float64(),
        "overall": pa.float64(),
        "tgi": pa.float64(),
        "z": pa.float64(),
        "clear": pa.bool_(),
        "overall_people": pa.int64(),
        "overall_known": pa.int64(),
    }
)

_MAX_TOP_TRAITS = 24
_MAX_TOP_TRAITS_PER_LABEL = 3
_TGI_DECIMALS = 1
_Z_SCORE_DECIMALS = 2
_BOTTOM_QUINTILE = 0.2
_TOP_QUINTILE = 0.8
_SORT_KEYS = [("z", "descending"), ("label", "ascending"), ("value", "ascending")]
_MIN_USERS_FOR_CLEAR_DIFFERENCE = 5  # With fewer, the normal approximation overstates the significance.
_IDENTIFIER_COLUMNS = ("user", "email", "phone")
_WINDOWED_LABELS = ("orders", "spend", "events", "views", "clicks", "carts", "favorites", "likes", "ratings")
# The built-in labels that restate another label.
_REDUNDANT_LABELS = {
    *(f"{name}_{days}d" for name, days in product(_WINDOWED_LABELS, (7, 30, 90))),
    *DISCRETE_LABELS,
    *("top_categories", "top_tags", "top_brands", "top_topics", "top_keywords"),
    *("interests", "implicit_share", "price_level", "churn_reasons"),
}


class _ValueCounts(NamedTuple):
    """How many members, and how many users of the baseline, have one value of a label."""

    value: str
    member_count: int
    baseline_count: int


class _Trait(NamedTuple):
    """The counts of one value, and the numbers of members and of baseline users whose label is known."""

    label: str
    counts: _ValueCounts
    sample_size: int
    baseline_size: int


def select_default_portrait_columns(entries: Iterable[LabelEntry], column_names: Sequence[str]) -> list[str]:
    """Return `column_names` without identifiers, dates, and unavailable or redundant labels."""
    entries = list(entries)
    omitted_names = {
        entry.name
        for entry in entries
        if entry.missing_inputs or entry.kind == "date" or entry.name in _REDUNDANT_LABELS
    }
    interest_roles = {entry.name.removesuffix("_interests") for entry in entries if not entry.missing_inputs}
    superseded_roles = set(DERIVED_ROLES).difference(select_subject_roles(interest_roles))
    omitted_names.update(f"{role}_interests" for role in superseded_roles)
    return [name for name in column_names if name not in omitted_names and name not in _IDENTIFIER_COLUMNS]


def compute_portrait(
    users: pa.Table,
    entries: Mapping[str, LabelEntry],
    member_mask: UserMask,
    population_mask: UserMask,
    keep_duplicates: bool,
) -> pa.Table:
    """Compare an audience with the population on each value of each column of `users`.

    A value is included if its observed or its expected number of members is at least `MIN_USERS_PER_VALUE`. A numeric
    column contributes its bottom and top quintiles as values.

    Args:
        users: The label and attribute columns to compare, with one row per user.
        entries: The label definitions, by name. A column without one is treated as text.
        member_mask: Whether each user is in the audience.
        population_mask: Whether each user is in the population, which includes the audience.
        keep_duplicates: Whether to keep a row with the same value and counts as an earlier one, as when an attribute
            and the label derived from it are both compared.

    Returns:
        A table of `PORTRAIT_SCHEMA`, by descending `z`. `share` is `people / known` among the members, and `overall` is
        `overall_people / overall_known` in the population. Both count only users whose label is known.
        `tgi = 100 * share / overall`. `z` is the z-score of `people` under random sampling without replacement, and
        `clear` is whether it is significant.
    """
    rows = []
    for trait in _iter_traits(users, entries, member_mask, population_mask, population_mask, keep_duplicates):
        _, counts, sample_size, population_size = trait
        population_rate = counts.baseline_count / population_size
        expected_count = sample_size * population_rate
        if max(counts.member_count, expected_count) < MIN_USERS_PER_VALUE:
            continue
        # The member count follows the hypergeometric distribution under the null hypothesis.
        finite_population_factor = (population_size - sample_size) / max(population_size - 1, 1)
        variance = expected_count * (1 - population_rate) * finite_population_factor
        z_score = (counts.member_count - expected_count) / variance**0.5 if variance else 0.0
        rows.append(_build_row(trait, z_score, is_testable=True))
    return _build_portrait_table(rows).sort_by(_SORT_KEYS)


def compare_audiences(
    users: pa.Table,
    entries: Mapping[str, LabelEntry],
    member_mask: UserMask,
    baseline_mask: UserMask,
    population_mask: UserMask,
) -> pa.Table:
    """Return a table like that of `compute_portrait`, with the users of `baseline_mask` as `overall`.

    A value is included if the two audiences together have at least `MIN_USERS_PER_VALUE` users with it. `z` is the
    pooled two-proportion statistic, which assumes that they are disjoint. Quintiles are those of `population_mask`.
    """
    rows = []
    for trait in _iter_traits(users, entries, member_mask, baseline_mask, population_mask, keep_duplicates=False):
        _, counts, sample_size, baseline_size = trait
        total_count = counts.member_count + counts.baseline_count
        if total_count < MIN_USERS_PER_VALUE:
            continue
        pooled_rate = total_count / (sample_size + baseline_size)
        variance = pooled_rate * (1 - pooled_rate) * (1 / sample_size + 1 / baseline_size)
        difference = counts.member_count / sample_size - counts.baseline_count / baseline_size
        z_score = difference / variance**0.5 if variance else 0.0
        overrepresented_count = counts.member_count if difference > 0 else counts.baseline_count
        rows.append(_build_row(trait, z_score, is_testable=overrepresented_count >= _MIN_USERS_FOR_CLEAR_DIFFERENCE))
    return _build_portrait_table(rows).sort_by(_SORT_KEYS)


def select_top_traits(portrait: pa.Table) -> pa.Table:
    """Return the most significant rows of `portrait`, at most a few per label, by descending TGI."""
    significant_rows = read_translatable_rows(portrait.filter(portrait["clear"]))
    significant_rows.sort(key=lambda row: -abs(row["z"]))
    row_counts_by_label = Counter[str]()
    top_rows = []
    for row in significant_rows:
        row_counts_by_label[row["label"]] += 1
        if row_counts_by_label[row["label"]] <= _MAX_TOP_TRAITS_PER_LABEL:
            top_rows.append(row)
    top_rows = top_rows[:_MAX_TOP_TRAITS]
    top_rows.sort(key=lambda row: -np.inf if row["tgi"] is None else -row["tgi"])  # A null TGI is infinite.
    return _build_portrait_table(top_rows)


def _build_portrait_table(rows: list[dict[str, Any]]) -> pa.Table:
    table = pa.Table.from_pylist(rows, PORTRAIT_SCHEMA)
    return attach_column_messages(table, "value", (row["value"] for row in rows))


def _build_row(trait: _Trait, z_score: float, is_testable: bool) -> dict[str, Any]:
    member_rate = trait.counts.member_count / trait.sample_size
    baseline_rate = trait.counts.baseline_count / trait.baseline_size
    return {
        "label": trait.label,
        "value": trait.counts.value,
        "people": trait.counts.member_count,
        "known": trait.sample_size,
        "share": member_rate,
        "overall": baseline_rate,
        "tgi": round(100 * member_rate / baseline_rate, _TGI_DECIMALS) if baseline_rate else None,
        "z": round(z_score, _Z_SCORE_DECIMALS),
        "clear": is_testable and abs(z_score) >= MIN_SIGNIFICANT_Z_SCORE,
        "overall_people": trait.counts.baseline_count,
        "overall_known": trait.baseline_size,
    }


def _iter_traits(
    users: pa.Table,
    entries: Mapping[str, LabelEntry],
    member_mask: UserMask,
    baseline_mask: UserMask,
    population_mask: UserMask,
    keep_duplicates: bool,
) -> Iterator[_Trait]:
    """Yield each value of each column that is known for at least one member and one baseline user."""
    seen_counts: set[_ValueCounts] = set()
    for name in users.column_names:
        column = dictionary_encode_column(users[name])
        is_known = np.asarray(column.is_valid())
        sample_size = int((is_known & member_mask).sum())
        baseline_size = int((is_known & baseline_mask).sum())
        if sample_size == 0 or baseline_size == 0:
            continue
        kind = entries[name].kind if name in entries else "text"
        if kind in NUMERIC_KINDS and name not in DISCRETE_LABELS:
            value_counts = _count_extreme_quintiles(column, kind, member_mask, baseline_mask, population_mask)
        else:
            value_counts = _count_categories(column, member_mask, baseline_mask)
        for counts in value_counts:
            if keep_duplicates or counts not in seen_counts:
                seen_counts.add(counts)
                yield _Trait(name, counts, sample_size, baseline_size)


def _count_categories(column: pa.Array, member_mask: UserMask, baseline_mask: UserMask) -> Iterator[_ValueCounts]:
    if not pa.types.is_list(column.type):
        column = column.dictionary_encode()
    user_indices = np.arange(len(column))
    if pa.types.is_list(column.type):
        user_indices = np.repeat(user_indices, np.diff(np.asarray(column.offsets)))
        column = column.values
    null_code = len(column.dictionary)
    codes = np.asarray(column.indices.fill_null(null_code))
    member_counts = np.bincount(codes[member_mask[user_indices]], minlength=null_code + 1)
    baseline_counts = np.bincount(codes[baseline_mask[user_indices]], minlength=null_code + 1)
    for code in np.flatnonzero((member_counts + baseline_counts)[:null_code] >= MIN_USERS_PER_VALUE):
        value = format_value(column.dictionary[code].as_py())
        yield _ValueCounts(value, int(member_counts[code]), int(baseline_counts[code]))


def _count_extreme_quintiles(
    column: pa.Array, kind: str, member_mask: UserMask, baseline_mask: UserMask, population_mask: UserMask
) -> Iterator[_ValueCounts]:
    """Count the users in the bottom and top quintiles of a numeric column, skipping one that is empty or universal."""
    values = convert_to_floats(column)
    known_values = values[population_mask & ~np.isnan(values)]
    low_bound = np.quantile(known_values, _BOTTOM_QUINTILE, method="lower")
    high_bound = np.quantile(known_values, _TOP_QUINTILE, method="higher")
    if high_bound <= low_bound:  # One value spans both quintiles, so the top one starts at the next larger value.
        high_bound = known_values[known_values > low_bound].min(initial=np.inf)
    quintiles = (
        (low_bound, values <= low_bound, Message("{bound} or less") if low_bound > known_values.min() else None),
        (high_bound, values >= high_bound, Message("{bound} or more") if high_bound < known_values.max() else None),
    )
    for bound, is_in_quintile, range_template in quintiles:
        population_count = int((is_in_quintile & population_mask).sum())
        if 0 < population_count < len(known_values):
            bound_text = format_label_value(column[int(np.argmax(values == bound))].as_py(), kind)
            description = range_template.with_arguments(bound=bound_text) if range_template else bound_text
            member_count = int((is_in_quintile & member_mask).sum())
            yield _ValueCounts(description, member_count, int((is_in_quintile & baseline_mask).sum()))
