"""Early indicators of retention: which behavior in a user's first days is associated with returning later."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from limner.analytics.retention.history import FEWER_DAYS_HINT, RetentionHistory
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import ContextMessage, Message, Option, PluralMessage, join_sentences
from limner.common.statistics import compute_critical_z, compute_newcombe_interval, compute_wilson_interval
from limner.data.events.actions import ACTION_TITLES, ACTIONS
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.events.record import DERIVED_ROLES, select_subject_roles
from limner.data.timelines.aggregates import PURCHASE_EVENTS, Aggregate, EventFilter, GroupedAggregate, ScalarAggregate
from limner.data.timelines.aggregator import Aggregator
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.errors import InvalidParameterError
from limner.kernels.compilation import Float64Array, Int64Array

DEFAULT_EARLY_DAYS = 7
MAX_VALUES_PER_ROLE = 8
MIN_USERS_PER_SIDE = 10
"""An indicator is reported only if this many users have it and this many do not."""

_ROLE_INDICATOR_NAMES = {
    "category": ContextMessage("early indicator", "category: {value}"),
    "topic": ContextMessage("early indicator", "topic: {value}"),
    "payment": ContextMessage("early indicator", "payment: {value}"),
}


class EarlyIndicator(NamedTuple):
    """A behavior in the early period. A user for whom it is unknown is in neither mask."""

    name: Message
    is_present: UserMask
    is_absent: UserMask


def compute_early_indicators(history: RetentionHistory, groups: UserGroups, days: int | None = None) -> pa.Table:
    """Return one row per indicator, in descending order of the difference in retention.

    The early period is the `days` days from a user's first occasion. A user is retained if they have an occasion in the
    horizon after that period, so no event counts both as an indicator and as its outcome.
    """
    early_days = DEFAULT_EARLY_DAYS if days is None else days
    if early_days < 1:
        raise InvalidParameterError(
            Message("The early period must be at least 1 day, not {days}.", days=early_days),
            hint=Message("Change {option}.", option=Option("days")),
            parameter="days",
            value=early_days,
        )
    observation_days = early_days + history.horizon_days
    history.require_days(observation_days - 1, Message("early indicators"), FEWER_DAYS_HINT)
    is_observable = groups.population & (history.first_days + observation_days <= history.as_of_day)
    user_indices = history.occasions.user_indices
    age_days = history.occasions.days - history.first_days[user_indices]
    early_counts = np.bincount(user_indices[age_days < early_days], minlength=len(is_observable))
    is_in_horizon = (age_days >= early_days) & (age_days < observation_days)
    is_retained = np.bincount(user_indices[is_in_horizon], minlength=len(is_observable)) > 0

    indicators = list(_iter_indicators(history, early_days, early_counts, is_observable))
    names = [indicator.name for indicator in indicators]
    is_present = np.array([indicator.is_present for indicator in indicators])
    is_absent = np.array([indicator.is_absent for indicator in indicators])

    def count_users(members: UserMask) -> dict[str, Any]:
        with_indicator = is_present & (members & is_observable)
        without_indicator = is_absent & (members & is_observable)
        counts = {
            "sign": np.array(names),
            "people": with_indicator.sum(axis=1),
            "others": without_indicator.sum(axis=1),
            "people_retained": (with_indicator & is_retained).sum(axis=1),
            "others_retained": (without_indicator & is_retained).sum(axis=1),
        }
        retention_with = counts["people_retained"] / counts["people"].clip(1)
        retention_without = counts["others_retained"] / counts["others"].clip(1)
        row_indices = np.argsort(retention_without - retention_with, kind="stable")
        has_enough_users = np.minimum(counts["people"], counts["others"]) >= MIN_USERS_PER_SIDE
        row_indices = row_indices[has_enough_users[row_indices]]
        return {name: values[row_indices] for name, values in counts.items()}

    table = _add_retention_intervals(groups.build_table(count_users))
    note = join_sentences(
        PluralMessage(
            "Behavior in the {count:,} day from a user's first {unit}, and the share of users with an {unit} in the "
            "following {horizon} days.",
            "Behavior in the {count:,} days from a user's first {unit}, and the share of users with an {unit} in the "
            "following {horizon} days.",
            count=early_days,
            unit=history.unit,
            horizon=history.horizon_days,
        ),
        Message("The 95% intervals are Bonferroni-corrected for {count:,} comparisons.", count=len(table)),
        Message("This is correlation, not causation: only an experiment can show what improves retention."),
    )
    return attach_note(table, note, groups, {"sign": names})


def _add_retention_intervals(counts: pa.Table) -> pa.Table:
    """Replace the counts of retained users by rates, with simultaneous intervals for their differences."""
    z = compute_critical_z(len(counts))
    retention_with = compute_wilson_interval(np.asarray(counts["people_retained"]), np.asarray(counts["people"]), z)
    retention_without = compute_wilson_interval(np.asarray(counts["others_retained"]), np.asarray(counts["others"]), z)
    difference = compute_newcombe_interval(retention_with, retention_without)
    table = counts.drop_columns(["people_retained", "others_retained"])
    new_columns = {
        "stayed": retention_with.estimate,
        "others_stayed": retention_without.estimate,
        "difference": difference.estimate,
        "low": difference.low,
        "high": difference.high,
        "clear": difference.low * difference.high > 0,  # The interval excludes 0.
    }
    return pa.table([*table.columns, *new_columns.values()], [*table.column_names, *new_columns])


def _iter_indicators(
    history: RetentionHistory, early_days: int, occasion_counts: Int64Array, is_observable: UserMask
) -> Iterator[EarlyIndicator]:
    """Yield the candidate indicators. Medians and the most frequent values are those of the observable users."""
    distinct_items = ScalarAggregate("distinct", history.event_filter, "item")
    spend = ScalarAggregate("sum", PURCHASE_EVENTS, "amount_micros")
    discounted_lines = ScalarAggregate("sum", PURCHASE_EVENTS, "discount_indicator")
    actions = [action for action in ACTIONS if action in history.metadata.actions and action != "adjustment"]
    counts_by_action = {action: ScalarAggregate("count", EventFilter((action,))) for action in actions}
    available_roles = {*select_subject_roles(history.metadata.roles), *history.metadata.roles.difference(DERIVED_ROLES)}
    roles = [role for role in _ROLE_INDICATOR_NAMES if role in available_roles]
    counts_by_role = {role: GroupedAggregate(role, history.event_filter) for role in roles}
    aggregates: list[Aggregate] = [distinct_items, spend, discounted_lines]
    aggregates += [*counts_by_action.values(), *counts_by_role.values()]
    results = _select_early_events(history, early_days).compute_aggregates(aggregates, as_of=None)

    name: Message = ContextMessage("early indicator", "2 or more {unit}s", unit=history.unit)
    yield EarlyIndicator(name, occasion_counts > 1, occasion_counts == 1)

    item_counts = np.where(results[distinct_items] > 0, results[distinct_items], np.nan)
    if (median := _compute_median(item_counts[is_observable])) is not None:
        name = PluralMessage("over {count:,.0f} item", "over {count:,.0f} items", count=median)
        yield EarlyIndicator(name, item_counts > median, item_counts <= median)

    if history.is_order_based:
        order_values = results[spend] / MICROS_PER_CURRENCY_UNIT / occasion_counts.clip(1)
        if (median := _compute_median(order_values[is_observable])) is not None:
            name = ContextMessage("early indicator", "order value over {amount:,.2f}", amount=median)
            yield EarlyIndicator(name, order_values > median, order_values <= median)
        name = ContextMessage("early indicator", "a discount")
        yield EarlyIndicator(name, results[discounted_lines] > 0, results[discounted_lines] == 0)

    for action, event_count in counts_by_action.items():
        name = ContextMessage("early indicator", "any {action}", action=ACTION_TITLES[action])
        yield EarlyIndicator(name, results[event_count] > 0, results[event_count] == 0)

    for role, grouped_aggregate in counts_by_role.items():
        value_counts = results[grouped_aggregate]
        is_known = value_counts.sum_by_user() > 0
        users_per_value = is_observable @ (value_counts.matrix > 0).astype(np.int64)
        for value_index in np.argsort(-users_per_value, kind="stable")[:MAX_VALUES_PER_ROLE]:
            has_value = value_counts.matrix[:, [value_index]].toarray().ravel() > 0
            name = _ROLE_INDICATOR_NAMES[role].with_arguments(value=value_counts.terms[value_index].as_py())
            yield EarlyIndicator(name, has_value, is_known & ~has_value)


def _compute_median(values: Float64Array) -> float | None:
    """Return the lower median, ignoring NaN, or None if there are no values."""
    known_values = values[~np.isnan(values)]
    return float(np.quantile(known_values, 0.5, method="lower")) if len(known_values) else None


def _select_early_events(history: RetentionHistory, early_days: int) -> PartitionedTimelines:
    """Return the timelines with only the events of each user's early period."""
    first_day = ScalarAggregate("min", history.event_filter, "day")

    def filter_chunk(columns: EventColumns) -> Timelines:
        timelines = columns.timelines
        first_days = Aggregator(columns, history.metadata.as_of).compute_scalar(first_day)
        age_days = columns.epoch_day - first_days[timelines.get_event_user_indices()]
        event_indices = np.flatnonzero((age_days >= 0) & (age_days < early_days))
        early_columns = {name: values[event_indices] for name, values in timelines.columns.items()}
        return replace(timelines, offsets=np.searchsorted(event_indices, timelines.offsets), columns=early_columns)

    return replace(history.timelines, partitions=list(history.timelines.map_chunks(filter_chunk)))
