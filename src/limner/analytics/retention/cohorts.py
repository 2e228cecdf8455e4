"""Cohort retention: of the users acquired in one period, the fraction who are active in each later period."""

from datetime import timedelta
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.analytics.retention.history import InsufficientHistoryError, RetentionHistory
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import ContextMessage, Message, Option, join_sentences
from limner.common.statistics import divide_or_nan
from limner.common.time_units import DAYS_PER_WEEK
from limner.errors import create_unknown_name_error
from limner.kernels.compilation import Int64Array

CohortPeriod = Literal["day", "week", "month"]

PERIOD_TITLES = {
    "day": ContextMessage("cohort period", "day"),
    "week": ContextMessage("cohort period", "week"),
    "month": ContextMessage("cohort period", "month"),
}
MAX_COHORTS = 1000

_MAX_DAYS_FOR_DAILY_COHORTS = 28
_MAX_DAYS_FOR_WEEKLY_COHORTS = 182
_FIRST_MONDAY = 4  # In days since the epoch, which was a Thursday.


def choose_default_period(history: RetentionHistory) -> CohortPeriod:
    """Return the cohort period that suits the length of the log."""
    day_count = history.as_of_day - history.start_day
    if day_count <= _MAX_DAYS_FOR_DAILY_COHORTS:
        return "day"
    return "week" if day_count <= _MAX_DAYS_FOR_WEEKLY_COHORTS else "month"


def compute_cohorts(history: RetentionHistory, groups: UserGroups, period: CohortPeriod | None = None) -> pa.Table:
    """Return one row per cohort and per period since its acquisition.

    `active` and `share` are null for a period that is incomplete or that overlaps a gap in the log.

    Raises:
        InsufficientHistoryError: If the log spans more than `MAX_COHORTS` periods.
    """
    period = period or choose_default_period(history)
    if period not in get_args(CohortPeriod):
        raise create_unknown_name_error(Message("period"), period, get_args(CohortPeriod), parameter="period")
    occasions = history.occasions
    last_day = max(history.last_complete_day, occasions.days.max())
    boundary_days = np.array([history.start_day, history.as_of_day, last_day])
    first_period, current_period, last_period = _convert_days_to_periods(boundary_days, period)
    period_count = int(last_period - first_period + 1)
    if period_count > MAX_COHORTS:
        raise InsufficientHistoryError(
            Message(
                "The log spans {count:,} {period}s, and the limit is {limit:,} cohorts.",
                count=period_count,
                period=PERIOD_TITLES[period],
                limit=MAX_COHORTS,
            ),
            hint=Message("Choose a longer {option}.", option=Option("period")),
            parameter="period",
            value=period,
        )

    # Outliers before the start day join the first cohort.
    occasion_periods = (_convert_days_to_periods(occasions.days, period) - first_period).clip(0)
    first_occasion_indices = np.arange(len(occasion_periods)) - occasions.ranks
    occasion_cohorts = occasion_periods[first_occasion_indices]
    is_first_in_period = (occasions.ranks == 0) | (occasion_periods != np.roll(occasion_periods, 1))
    user_indices = occasions.user_indices[is_first_in_period]
    matrix_indices = (occasion_cohorts * period_count + occasion_periods)[is_first_in_period]

    start_dates = _get_start_dates(first_period + np.arange(period_count + 1), period).tolist()
    has_data_gap = np.array(
        [
            history.metadata.overlaps_data_gap(start, next_start - timedelta(days=1))
            for start, next_start in pairwise(start_dates)
        ]
    )

    def compute_columns(members: UserMask) -> dict[str, Any]:
        flat_counts = np.bincount(matrix_indices[members[user_indices]], minlength=period_count * period_count)
        active_matrix = flat_counts.reshape(period_count, period_count)  # Cohorts by periods.
        is_after_acquisition = np.triu(np.ones((period_count, period_count), bool))
        cohort_indices, period_indices = np.nonzero(is_after_acquisition & (active_matrix.diagonal() > 0)[:, None])
        cohort_sizes = active_matrix[cohort_indices, cohort_indices]
        active_counts = active_matrix[cohort_indices, period_indices]
        is_unknown = (first_period + period_indices >= current_period) | has_data_gap[period_indices]
        return {
            "cohort": _get_start_dates(first_period + cohort_indices, period),
            "people": cohort_sizes,
            period: period_indices - cohort_indices,
            "active": np.ma.array(active_counts, mask=is_unknown),
            "share": np.where(is_unknown, np.nan, divide_or_nan(active_counts, cohort_sizes)),
        }

    period_title = PERIOD_TITLES[period]
    note = join_sentences(
        Message(
            "Users are grouped by the {period} of their first {unit}. Retention is the share of a cohort with an "
            "{unit} in each later {period}.",
            period=period_title,
            unit=history.unit,
        ),
        Message("A {period} that is incomplete or missing from the log is unknown.", period=period_title),
        Message("The first cohort includes customers acquired before the log starts, and so may the next few."),
    )
    return attach_note(groups.build_table(compute_columns), note, groups)


def _convert_days_to_periods(days: Int64Array, period: CohortPeriod) -> Int64Array:
    """Convert days since the epoch to periods since the epoch. Weeks start on Monday."""
    if period == "month":
        return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return (days - _FIRST_MONDAY) // DAYS_PER_WEEK if period == "week" else days


def _get_start_dates(epoch_periods: Int64Array, period: CohortPeriod) -> NDArray[np.datetime64]:
    if period == "month":
        return epoch_periods.astype("datetime64[M]").astype("datetime64[D]")
    days = epoch_periods * DAYS_PER_WEEK + _FIRST_MONDAY if period == "week" else epoch_periods
    return days.astype("datetime64[D]")
