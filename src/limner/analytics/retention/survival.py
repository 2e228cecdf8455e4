"""Kaplan-Meier curves of customer lifetime and of the time to a second occasion."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from limner.analytics.retention.history import RetentionHistory
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import Message, join_sentences
from limner.common.statistics import CRITICAL_Z
from limner.errors import create_unknown_name_error
from limner.kernels.compilation import Float64Array

SurvivalCurve = Literal["lifetime", "second-order"]


class CensoredDurations(NamedTuple):
    """Right-censored durations, in days from each user's first occasion.

    Attributes:
        days: The duration. If it exceeds `follow_up_days`, only that fact is known.
        follow_up_days: How long the user was observed; negative or NaN if not at all.
    """

    days: Float64Array
    follow_up_days: Float64Array


def compute_lifetimes(history: RetentionHistory) -> CensoredDurations:
    """Return the days to each user's last occasion before their first gap longer than the horizon.

    Churn becomes observable one horizon after it happens, so every user is censored one horizon before the last
    complete day, even a user who returned since. Following only those users for longer would add days on which no churn
    could be observed, and bias the curve upward.
    """
    occasions = history.occasions
    precedes_churn = occasions.gap_days > history.horizon_days
    churn_days = np.full(len(history.first_days), np.inf)
    np.minimum.at(churn_days, occasions.user_indices[precedes_churn], occasions.days[precedes_churn].astype(float))
    censoring_day = history.last_complete_day - history.horizon_days
    return CensoredDurations(churn_days - history.first_days, censoring_day - history.first_days)


def compute_days_to_second_occasion(history: RetentionHistory) -> CensoredDurations:
    """Return the days to each user's second occasion, censored at the last complete day."""
    gap_days = history.get_nth_values(rank=0, values=history.occasions.gap_days)
    return CensoredDurations(gap_days, history.last_complete_day - history.first_days)


def compute_survival_curve(
    history: RetentionHistory, groups: UserGroups, curve: SurvivalCurve = "lifetime"
) -> pa.Table:
    """Return the survival curve of each group, with the columns of `estimate_kaplan_meier`."""
    if curve not in get_args(SurvivalCurve):
        raise create_unknown_name_error(Message("curve"), curve, get_args(SurvivalCurve), parameter="curve")
    if curve == "lifetime":
        history.require_days(history.horizon_days, Message("lifetimes"))
        days, follow_up_days = compute_lifetimes(history)
        definition = Message(
            "The share of users retained beyond each day. A lifetime runs from the first {unit} to the last one before "
            "a gap of over {horizon} days, even if the user returns later. Churn takes that long to observe, so all "
            "users are censored {horizon} days ago.",
            unit=history.unit,
            horizon=history.horizon_days,
        )
    else:
        days, follow_up_days = compute_days_to_second_occasion(history)
        definition = Message(
            "The share of users without a second {unit} after each day. Each user counts for as long as they were "
            "observed.",
            unit=history.unit,
        )

    def compute_columns(members: UserMask) -> dict[str, Any]:
        is_observed = members & (follow_up_days >= 0)
        observed_days = np.minimum(days, follow_up_days)[is_observed]
        return estimate_kaplan_meier(observed_days, (days <= follow_up_days)[is_observed])

    note = join_sentences(definition, Message("The bounds are 95% confidence intervals."))
    return attach_note(groups.build_table(compute_columns), note, groups)


def estimate_kaplan_meier(days: Float64Array, has_ended: UserMask) -> dict[str, Any]:
    """Estimate the survival function: share(t) = ∏ (1 − ended(d) / at_risk(d)) over the days d ≤ t.

    Args:
        days: Each user's observed duration.
        has_ended: Whether the duration ended with the event rather than by censoring.

    Returns:
        The columns `day`, `at_risk`, `ended`, `censored`, `share`, `low` and `high`. The bounds are Greenwood's 95%
        interval on the log(−log share) scale, and NaN where the share is 0 or 1.
    """
    unique_days, day_indices, exit_counts = np.unique(days.astype(np.int64), return_inverse=True, return_counts=True)
    ended_counts = np.bincount(day_indices[has_ended], minlength=len(unique_days))
    at_risk_counts = exit_counts[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - ended_counts / at_risk_counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        greenwood_sums = np.cumsum(ended_counts / at_risk_counts / (at_risk_counts - ended_counts))
        exponents = np.exp(CRITICAL_Z * np.sqrt(greenwood_sums) / -np.log(survival))
    has_interval = (survival > 0) & (survival < 1)
    return {
        "day": unique_days,
        "at_risk": at_risk_counts,
        "ended": ended_counts,
        "censored": exit_counts - ended_counts,
        "share": survival,
        "low": np.where(has_interval, survival**exponents, np.nan),
        "high": np.where(has_interval, survival ** (1 / exponents), np.nan),
    }
