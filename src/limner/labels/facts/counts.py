"""Labels that count a user's events, over all time and in recent windows."""

from limner.common.i18n import Message, join_words
from limner.data.events.filters import describe_events
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, EventFilter, ScalarAggregate
from limner.labels.base import Float64Array, LabelGroup, LabelResult, Requirement
from limner.labels.evaluator import to_date_array
from limner.labels.requirements import RATINGS, TIMES

count_labels = LabelGroup("fact", "behaviour")

WINDOW_DEFINITION = Message(
    "Limited to the {days} days before the as-of date; unknown if any such event of the user has no date."
)

_COUNT_WINDOWS_DAYS = (7, 30, 90)

_ACTION_NAMES_ZH = {"view": "浏览", "click": "点击", "cart": "加购", "favorite": "收藏", "like": "点赞"}
_WINDOW_EVIDENCE = {
    "events": Message("of {events} in total"),
    "views": Message("of {views} in total"),
    "clicks": Message("of {clicks} in total"),
    "carts": Message("of {carts} in total"),
    "favorites": Message("of {favorites} in total"),
    "likes": Message("of {likes} in total"),
    "ratings": Message("of {ratings} in total"),
}


def _get_total_count(count: Float64Array, last_day: Float64Array) -> LabelResult:
    return LabelResult(count, evidence={"last": to_date_array(last_day)})


def _get_window_count(count: Float64Array) -> Float64Array:
    return count


def _declare_count_labels(
    name: str, title_zh: str, definition: str, aggregate: ScalarAggregate, *requirements: Requirement
) -> None:
    """Declare the all-time count `name`, and a count such as `name_7d` for each of `_COUNT_WINDOWS_DAYS`."""
    title = name.title()
    event_filter = aggregate.event_filter
    count_labels(
        title,
        title_zh,
        "count",
        *requirements,
        name=name,
        definition=definition,
        evidence=[Message("from the log"), Message("last on {last}")],
        count=aggregate,
        last_day=ScalarAggregate("max", event_filter, "day"),
    )(_get_total_count)
    for days in _COUNT_WINDOWS_DAYS:
        count_labels(
            f"{title} in {days} days",
            f"近{days}天{title_zh}",
            "count",
            *requirements,
            TIMES,
            name=f"{name}_{days}d",
            definition=join_words(definition, WINDOW_DEFINITION.with_arguments(days=days)),
            evidence=_WINDOW_EVIDENCE[name],
            count=ScalarAggregate("count", event_filter.with_window(days), aggregate.column),
        )(_get_window_count)


_declare_count_labels(
    "events",
    "行为次数",
    Message("Number of activity events. Impressions, returns and adjustments are not activity."),
    ScalarAggregate("count", ACTIVITY_EVENTS),
)
for action, action_name_zh in _ACTION_NAMES_ZH.items():
    _declare_count_labels(
        f"{action}s",
        f"{action_name_zh}次数",
        Message("Number of {events}.", events=describe_events([action])),
        ScalarAggregate("count", EventFilter((action,))),
        Requirement(describe_events([action]), actions=(action,)),
    )
_declare_count_labels(
    "ratings",
    "评分次数",
    Message("Number of events with a rating."),
    ScalarAggregate("count", ACTIVITY_EVENTS, "rating"),
    RATINGS,
)
