"""Labels for when, how often and how a user is active."""

from typing import Annotated

import numpy as np

from limner.common.i18n import ContextMessage, Message
from limner.common.time_units import SECONDS_PER_MINUTE
from limner.data.timelines.aggregates import (
    ACTIVITY_EVENTS,
    PURCHASE_EVENTS,
    RETURN_EVENTS,
    GroupedAggregate,
    ScalarAggregate,
)
from limner.data.timelines.columns import DAY_PARTS
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.labels.base import Float64Array, LabelGroup, LabelResult, MetadataInput, Requirement
from limner.labels.binning import (
    MID_RANK,
    assign_bins,
    compute_percentile_ranks,
    describe_bin_ranges,
    keep_where,
    to_categorical,
)
from limner.labels.cadence import ActivityCadence, HorizonDays, RetentionCadence
from limner.labels.requirements import BROWSING, ITEMS, RATINGS, TIME_OF_DAY, TIMES
from limner.labels.titles import get_value_title
from limner.storage.label_entries import GeneratedValues

behavior_labels = LabelGroup("fact", "behaviour")

LIFECYCLE_STAGES = ("prospect", "new", "active", "revived", "dormant", "lost")

_FREQUENCIES = ("daily", "weekly", "monthly", "rarely")
_TIMES_OF_DAY = (*DAY_PARTS.values.to_pylist(), "any time")
_TIMES_OF_WEEK = ("weekdays", "all week", "weekends")
_RATING_HABITS = ("critical", "middling", "generous")

# The definitions state these thresholds.
_HORIZONS_UNTIL_LOST = 3
_FREQUENCY_EDGES_DAYS = (3, 14, 60)
_MIN_TENURE_DAYS_FOR_FREQUENCY = 14
_MIN_ACTIVE_DAYS_FOR_FREQUENCY = 3
_MIN_VISITS_FOR_TIME_OF_DAY = 3
_MIN_ACTIVE_DAYS_FOR_TIME_OF_WEEK = 5
_WEEKEND_SHARE_EDGES = (0.15, 0.5)
_MIN_RATINGS_FOR_HABIT = 5
_RATING_RANK_EDGES = (0.25, 0.75)


@behavior_labels(
    "Lifecycle stage",
    "生命周期阶段",
    LIFECYCLE_STAGES,
    TIMES,
    definition=Message(
        "Based on purchases or, in a log without purchases, on any activity. H is the horizon. "
        "prospect: none yet; new: first within H days; active: last within H days; "
        "revived: active again after a gap of more than 3H days; dormant: last within 3H days; "
        "lost: last more than 3H days ago."
    ),
    evidence=[
        Message("first {first:# day} ago, last {last:# day} ago"),
        Message("after a gap of {pause:# day}"),
        Message("no {lack} yet"),
    ],
)
def lifecycle(
    metadata: MetadataInput,
    cadence: RetentionCadence,
    horizon_days: HorizonDays,
    return_count: Annotated[Float64Array, ScalarAggregate("count", RETURN_EVENTS)],
) -> LabelResult:
    days_since_first = metadata.as_of_day - cadence.first_day
    days_since_last = metadata.as_of_day - cadence.last_day
    lost_after_days = _HORIZONS_UNTIL_LOST * horizon_days
    # A return implies a purchase that the log lacks. Its date is unknown, and so is the stage.
    is_prospect = (cadence.event_count == 0) & (return_count == 0)
    is_revived = (cadence.last_gap_days > lost_after_days) & (cadence.day_count > 1)
    conditions = {  # The first condition that holds determines the stage.
        "prospect": is_prospect,
        "new": days_since_first <= horizon_days,
        "lost": days_since_last > lost_after_days,
        "dormant": days_since_last > horizon_days,
        "revived": is_revived,
        "active": ~np.isnan(days_since_last),
    }
    stage_indices = np.select(list(conditions.values()), list(map(LIFECYCLE_STAGES.index, conditions)), np.nan)
    if cadence.event_filter == PURCHASE_EVENTS:
        event_name = ContextMessage("lifecycle event", "purchase")
        note = Message("In this log, stages are based on purchases, and H is {days} days.", days=horizon_days)
    else:
        event_name = ContextMessage("lifecycle event", "activity")
        note = Message("In this log, stages are based on activity, and H is {days} days.", days=horizon_days)
    evidence = {
        "first": days_since_first,
        "last": days_since_last,
        "pause": keep_where(is_revived, cadence.last_gap_days),
        # A prospect's event count is 0, which is the index of the only class.
        "lack": to_categorical(keep_where(is_prospect, cadence.event_count), [event_name]),
    }
    return LabelResult(
        to_categorical(stage_indices, LIFECYCLE_STAGES),
        note,
        evidence,
        generated_values=(GeneratedValues(event_name, [str(event_name)]),),
    )


@behavior_labels(
    "Items",
    "涉及商品数",
    "count",
    ITEMS,
    definition=Message("Number of distinct items in the user's activity."),
    evidence=Message("in {events:# event}"),
)
def items(item_count: Annotated[Float64Array, ScalarAggregate("distinct", ACTIVITY_EVENTS, "item")]) -> Float64Array:
    return item_count


@behavior_labels(
    "Active days",
    "活跃天数",
    "count",
    TIMES,
    definition=Message("Number of local calendar days with any activity."),
    evidence=[Message("with {events:# event}"), Message("from {first_active} to {last_active}")],
)
def active_days(activity: ActivityCadence) -> Float64Array:
    is_known = (activity.day_count > 0) | (activity.event_count == 0)  # It is unknown if all events lack a date.
    return keep_where(is_known, activity.day_count)


@behavior_labels(
    "First active",
    "首次活跃日期",
    "date",
    TIMES,
    definition=Message("Local date of the first activity."),
    evidence=Message("first of {active_days:# active day}"),
)
def first_active(activity: ActivityCadence) -> Float64Array:
    return activity.first_day


@behavior_labels(
    "Last active",
    "最近活跃日期",
    "date",
    TIMES,
    definition=Message("Local date of the last activity."),
    evidence=Message("last of {active_days:# active day}"),
)
def last_active(activity: ActivityCadence) -> Float64Array:
    return activity.last_day


@behavior_labels(
    "Days since active",
    "距上次活跃天数",
    "count",
    TIMES,
    definition=Message("Calendar days from the last activity to the as-of date."),
    evidence=Message("last on {last_active}"),
)
def days_since_active(metadata: MetadataInput, activity: ActivityCadence) -> Float64Array:
    return metadata.as_of_day - activity.last_day


@behavior_labels(
    "Frequency",
    "活跃频率",
    _FREQUENCIES,
    TIMES,
    definition=Message(
        "Days since the first activity / active days: daily below 3, weekly below 14, monthly below 60, otherwise "
        "rarely. Requires 14 days since the first activity and, for any value but rarely, 3 active days."
    ),
    evidence=Message("active on {active_days} of {days:# day}"),
)
def frequency(metadata: MetadataInput, activity: ActivityCadence) -> LabelResult:
    elapsed_days = metadata.as_of_day - activity.first_day
    interval_days = keep_where(elapsed_days >= _MIN_TENURE_DAYS_FOR_FREQUENCY, elapsed_days / activity.day_count)
    bin_indices = assign_bins(interval_days, _FREQUENCY_EDGES_DAYS)
    is_known = (activity.day_count >= _MIN_ACTIVE_DAYS_FOR_FREQUENCY) | (bin_indices == _FREQUENCIES.index("rarely"))
    return LabelResult(to_categorical(keep_where(is_known, bin_indices), _FREQUENCIES), evidence={"days": elapsed_days})


@behavior_labels(
    "Visits",
    "访问次数",
    "count",
    TIME_OF_DAY,
    definition=Message(
        "Number of visits (sessions). A visit ends after more than 30 minutes of inactivity. "
        "A timestamp of exactly midnight is treated as a date and belongs to no visit."
    ),
    evidence=Message("with {events:# event}"),
)
def visits(
    visit_count: Annotated[Float64Array, ScalarAggregate("count", ACTIVITY_EVENTS, "visit_start_indicator")],
    events: Float64Array,
) -> Float64Array:
    is_known = (visit_count > 0) | (events == 0)  # It is unknown if all events lack a time of day.
    return keep_where(is_known, visit_count)


@behavior_labels(
    "Visit length in minutes",
    "平均访问时长",
    "number",
    TIME_OF_DAY,
    BROWSING,
    definition=Message("Mean time from the first to the last event of a visit, in minutes."),
    evidence=Message("based on {visits:# visit}"),
)
def visit_minutes(
    total_seconds: Annotated[Float64Array, ScalarAggregate("sum", ACTIVITY_EVENTS, "visit_seconds")],
    visits: Float64Array,
) -> Float64Array:
    return total_seconds / SECONDS_PER_MINUTE / visits


@behavior_labels(
    "Duration",
    "总时长",
    "number",
    Requirement(ContextMessage("requirement", "durations"), roles=("duration",)),
    definition=Message("Sum of the events' durations, in the unit of the log."),
    evidence=Message("based on {timed:# event}"),
)
def duration(
    total_duration: Annotated[Float64Array, ScalarAggregate("sum", ACTIVITY_EVENTS, "duration")],
    event_count: Annotated[Float64Array, ScalarAggregate("count", ACTIVITY_EVENTS, "duration")],
) -> LabelResult:
    return LabelResult(keep_where(event_count > 0, total_duration), evidence={"timed": event_count})


@behavior_labels(
    "Time of day",
    "活跃时段",
    _TIMES_OF_DAY,
    TIME_OF_DAY,
    definition=Message(
        "The period in which more than half of the visits start: night (from 0:00), morning (6:00), "
        "afternoon (12:00) or evening (18:00); otherwise any time. Requires 3 visits."
    ),
    evidence=Message("{most} of {visits:# visit} in the {part}"),
)
def time_of_day(
    visit_starts: Annotated[UserTermMatrix, GroupedAggregate("day_part", ACTIVITY_EVENTS, "visit_start_indicator")],
    visits: Float64Array,
) -> LabelResult:
    visits_per_period = visit_starts.align_terms(DAY_PARTS.values).matrix.toarray()
    peak_visit_count = visits_per_period.max(axis=1)
    peak_period = visits_per_period.argmax(axis=1).astype(float)
    has_majority = 2 * peak_visit_count > visits
    class_indices = np.where(has_majority, peak_period, _TIMES_OF_DAY.index("any time"))
    return LabelResult(
        to_categorical(keep_where(visits >= _MIN_VISITS_FOR_TIME_OF_DAY, class_indices), _TIMES_OF_DAY),
        evidence={"most": peak_visit_count, "part": to_categorical(peak_period, _TIMES_OF_DAY)},
    )


@behavior_labels(
    "Time of week",
    "活跃日偏好",
    _TIMES_OF_WEEK,
    TIMES,
    definition=Message(
        "Share of active days that are Saturdays or Sundays: weekdays below 15%, weekends from 50%, otherwise "
        "all week. Requires 5 active days."
    ),
    evidence=Message("{weekend:.0f} of {active_days:# active day} on weekends"),
)
def time_of_week(
    weekend_day_count: Annotated[Float64Array, ScalarAggregate("sum", ACTIVITY_EVENTS, "weekend_indicator")],
    active_days: Float64Array,
) -> LabelResult:
    weekend_share = keep_where(active_days >= _MIN_ACTIVE_DAYS_FOR_TIME_OF_WEEK, weekend_day_count / active_days)
    values = to_categorical(assign_bins(weekend_share, _WEEKEND_SHARE_EDGES), _TIMES_OF_WEEK)
    return LabelResult(values, evidence={"weekend": weekend_day_count})


@behavior_labels(
    "Mean rating",
    "平均评分",
    "number",
    RATINGS,
    definition=Message("Mean of the user's ratings."),
    evidence=Message("based on {ratings:# rating}"),
)
def mean_rating(
    rating_sum: Annotated[Float64Array, ScalarAggregate("sum", ACTIVITY_EVENTS, "rating")], ratings: Float64Array
) -> Float64Array:
    return rating_sum / ratings


@behavior_labels(
    "Rating habit",
    "评分习惯",
    _RATING_HABITS,
    RATINGS,
    definition=Message(
        "critical in the lowest quartile of mean ratings, generous in the highest, otherwise middling. "
        "Ties get their average rank. Requires 5 ratings."
    ),
    evidence=Message("mean of {mean_rating} across {ratings:# rating}"),
    depends_on_population=True,
)
def rating_habit(mean_rating: Float64Array, ratings: Float64Array) -> LabelResult:
    ranks = compute_percentile_ranks(keep_where(ratings >= _MIN_RATINGS_FOR_HABIT, mean_rating), tie_weight=MID_RANK)
    bin_indices = assign_bins(ranks, _RATING_RANK_EDGES)
    titles = [get_value_title("rating_habit", habit) for habit in _RATING_HABITS]
    note = describe_bin_ranges(mean_rating, bin_indices, titles, ".2f")
    return LabelResult(to_categorical(bin_indices, _RATING_HABITS), note)


@behavior_labels(
    "Explicit share",
    "显性反馈占比",
    "share",
    definition=Message("Share of activity that is explicit feedback: ratings, likes, dislikes, favorites and tags."),
    evidence=Message("{stated:.0f} of {events:# event}"),
)
def explicit_share(
    explicit_count: Annotated[Float64Array, ScalarAggregate("sum", ACTIVITY_EVENTS, "explicit_indicator")],
    events: Float64Array,
) -> LabelResult:
    return LabelResult(explicit_count / events, evidence={"stated": explicit_count})


@behavior_labels(
    "Implicit share",
    "隐性反馈占比",
    "share",
    definition=Message("Share of activity that is implicit feedback: 1 − explicit share."),
    evidence=Message("based on {events:# event}"),
)
def implicit_share(explicit_share: Float64Array) -> Float64Array:
    return 1 - explicit_share
