"""Churn points: after which order, on which days and at which funnel step users are lost."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from limner.analytics.retention.funnel import compute_funnel_progress
from limner.analytics.retention.history import RetentionHistory
from limner.analytics.retention.survival import compute_lifetimes
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import ContextMessage, Message
from limner.common.statistics import compute_wilson_interval
from limner.common.time_units import DAYS_PER_WEEK

MAX_POINTS_PER_KIND = 10

_MIN_HORIZON_FOR_WEEKLY_SPANS = 14
_MIN_HORIZON_FOR_MONTHLY_SPANS = 60
_DAYS_PER_MONTHLY_SPAN = 30


class ChurnPoint(NamedTuple):
    """A point in the customer journey at which users may be lost.

    Attributes:
        kind: "order", "day" or "step".
        name: The value of the column `point`.
        has_reached: Users who reached the point, and whose outcome there is observable.
        has_churned: Users who were lost at the point. It is meaningful only where `has_reached` is true.
    """

    kind: str
    name: Message
    has_reached: UserMask
    has_churned: UserMask


def compute_churn_points(history: RetentionHistory, groups: UserGroups) -> pa.Table:
    """Return one row per churn point that any user reached.

    `most` marks, for each kind, the first point with the largest number of lost users.
    """
    history.require_days(history.horizon_days, Message("churn points"))
    points = [*_iter_order_points(history), *_iter_day_points(history), *_iter_step_points(history)]
    kinds = np.array([point.kind for point in points])
    names = [point.name for point in points]
    has_reached = np.array([point.has_reached for point in points])
    has_churned = has_reached & np.array([point.has_churned for point in points])

    def compute_columns(members: UserMask) -> dict[str, Any]:
        user_counts = np.count_nonzero(has_reached & members, axis=1)
        churned_counts = np.count_nonzero(has_churned & members, axis=1)
        churn_rate = compute_wilson_interval(churned_counts, user_counts)
        is_largest = np.zeros(len(points), bool)
        for kind in set(kinds):
            counts_of_kind = np.where(kinds == kind, churned_counts, 0)
            if counts_of_kind.any():
                is_largest[np.argmax(counts_of_kind)] = True
        columns: dict[str, Any] = {
            "kind": kinds,
            "point": np.array(names),
            "people": user_counts,
            "lost": churned_counts,
            "share": churn_rate.estimate,
            "low": churn_rate.low,
            "high": churn_rate.high,
            "most": is_largest,
        }
        return {name: values[user_counts > 0] for name, values in columns.items()}

    note = Message(
        "A user churns after an {unit} if no other follows within {horizon} days. The churn day is the day of that "
        "{unit}, counted from the first. A user drops off at a step of the default funnel if they stop there and do "
        "not reach the last step by another path. Only users with an observable outcome are counted. The bounds are "
        "95% Wilson intervals.",
        unit=history.unit,
        horizon=history.horizon_days,
    )
    return attach_note(groups.build_table(compute_columns), note, groups, {"point": names})


def _iter_order_points(history: RetentionHistory) -> Iterator[ChurnPoint]:
    for rank in range(MAX_POINTS_PER_KIND):
        days = history.get_nth_values(rank, history.occasions.days)
        gap_days = history.get_nth_values(rank, history.occasions.gap_days)
        name = ContextMessage("churn point", "after {unit} {number}", unit=history.unit, number=rank + 1)
        is_observable = days + history.horizon_days < history.as_of_day
        yield ChurnPoint("order", name, has_reached=is_observable, has_churned=gap_days > history.horizon_days)


def _iter_day_points(history: RetentionHistory) -> Iterator[ChurnPoint]:
    """Yield day 0 and then spans of equal length. A span counts the users who were observed until its end."""
    lifetime_days, follow_up_days = compute_lifetimes(history)
    span_days = _choose_span_days(history.horizon_days)
    last_days = range(0, MAX_POINTS_PER_KIND * span_days, span_days)
    for previous_day, last_day in pairwise([-1, *last_days]):
        first_day = previous_day + 1
        if first_day == last_day:
            name = ContextMessage("churn point", "on day {number}", number=last_day)
        else:
            name = ContextMessage("churn point", "on days {first} to {last}", first=first_day, last=last_day)
        has_reached = (lifetime_days > previous_day) & (follow_up_days >= last_day)
        yield ChurnPoint("day", name, has_reached, has_churned=lifetime_days <= last_day)


def _choose_span_days(horizon_days: int) -> int:
    if horizon_days < _MIN_HORIZON_FOR_WEEKLY_SPANS:
        return 1
    return DAYS_PER_WEEK if horizon_days < _MIN_HORIZON_FOR_MONTHLY_SPANS else _DAYS_PER_MONTHLY_SPAN


def _iter_step_points(history: RetentionHistory) -> Iterator[ChurnPoint]:
    progress = compute_funnel_progress(history)
    has_reached = ~np.isnan(progress.wait_seconds)
    for index, (step, next_step) in enumerate(pairwise(progress.step_names)):
        name = ContextMessage("churn point", "from {step} to {next_step}", step=step, next_step=next_step)
        has_dropped_off = ~progress.has_converted & ~has_reached[:, index + 1]
        yield ChurnPoint("step", name, has_reached[:, index], has_dropped_off)
