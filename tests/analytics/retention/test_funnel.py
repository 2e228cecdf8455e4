"""Conversion funnels, compared with an exhaustive search over each user's events."""

from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from limner.analytics.retention.churn_points import compute_churn_points
from limner.analytics.retention.funnel import DEFAULT_WINDOW_DAYS, compute_funnel
from limner.common.time_units import SECONDS_PER_HOUR
from tests.support.retention_logs import (
    HORIZON_DAYS,
    TODAY,
    RetentionEvent,
    build_history,
    compute_occasion_days,
    generate_logs,
    group_events_by_user,
)

STEP_LISTS = st.lists(st.sampled_from(["view", "cart", "purchase", "view|cart"]), min_size=2, max_size=4)
DENSE_LOGS = generate_logs(("view", "cart", "purchase"), days=[20, 21, 22, 24, TODAY - 2, TODAY - 1, TODAY])


def find_wait_hours(events, steps, window_days, same_item):
    """Return, for each step that one user reached, the shortest wait before the first time that they reached it.

    A path is a triple of its entry event, its second-to-last event and its last event.
    """
    step_actions = [set(step.split("|")) for step in steps]
    entries = [event for event in events if event.action in step_actions[0] and event.day + window_days < TODAY]
    paths = {(entry, entry, entry) for entry in entries}
    wait_hours = []
    for step_index, actions in enumerate(step_actions):
        if step_index > 0:
            is_repeated = any(actions & earlier_actions for earlier_actions in step_actions[:step_index])
            candidates = [event for event in events if event.action in actions]
            paths = extend_paths(paths, candidates, window_days, same_item, min_wait_hours=int(is_repeated))
        if paths:
            _, hours = min((last.time_hours, last.time_hours - previous.time_hours) for _, previous, last in paths)
            wait_hours.append(hours)
    return wait_hours


def extend_paths(paths, candidates, window_days, same_item, min_wait_hours):
    extended_paths = set()
    for entry, _, last in paths:
        for event in candidates:
            is_in_time = event.time_hours >= last.time_hours + min_wait_hours and event.day <= entry.day + window_days
            if is_in_time and (event.item == entry.item or not same_item):
                extended_paths.add((entry, last, event))
    return extended_paths


@settings(max_examples=100)
@given(DENSE_LOGS, STEP_LISTS, st.integers(0, 4), st.booleans())
def test_funnel_matches_exhaustive_search(events, steps, window_days, same_item):
    events = [*events, RetentionEvent("first", 0, "view"), RetentionEvent("first", 0, "cart")]
    wait_seconds_by_step = [[] for _ in steps]
    entered_count = 0
    for user_events in group_events_by_user(events):
        eligible_events = [event for event in user_events if event.item or not same_item]
        entered_count += any(event.action in steps[0] for event in eligible_events)
        for step_index, hours in enumerate(find_wait_hours(eligible_events, steps, window_days, same_item)):
            wait_seconds_by_step[step_index].append(SECONDS_PER_HOUR * hours)

    table = compute_funnel(*build_history(events), steps, window_days, same_item).to_pydict()
    assert table["people"] == list(map(len, wait_seconds_by_step))
    assert table["median_seconds"][1:] == [median(waits) if waits else None for waits in wait_seconds_by_step[1:]]
    assert table["open"][0] == entered_count - len(wait_seconds_by_step[0])


@given(generate_logs(("purchase",)))
def test_default_funnel_of_a_purchase_log_is_the_first_three_orders(events):
    window_days = 2 * HORIZON_DAYS
    expected_counts = [0, 0, 0]
    for order_days in compute_occasion_days(events):
        window_end = order_days[0] + window_days
        for rank, day in enumerate(order_days[:3]):
            expected_counts[rank] += day <= window_end < TODAY
    assert compute_funnel(*build_history(events))["people"].to_pylist() == expected_counts


@pytest.mark.parametrize("row_direction", [1, -1])
def test_simultaneous_events_count_in_step_order_but_not_as_a_repeated_step(row_direction):
    events = [RetentionEvent("a", 0, action) for action in ("click", "cart", "purchase", "purchase")]
    history, groups = build_history(events[::row_direction])
    assert compute_funnel(history, groups)["people"].to_pylist() == [1, 1, 1]
    assert compute_funnel(history, groups, "purchase,purchase")["people"].to_pylist() == [1, 0]


def test_bypassed_step_and_open_window_do_not_count_as_drop_offs():
    actions_by_user = {"complete": ("view", "cart", "purchase"), "direct": ("view", "purchase"), "lost": ("view",)}
    events = [RetentionEvent("recent", TODAY - DEFAULT_WINDOW_DAYS, "view")]
    for user, actions in actions_by_user.items():
        events += [RetentionEvent(user, 0, action) for action in actions]
    history, groups = build_history(events)
    funnel = compute_funnel(history, groups).to_pydict()
    assert (funnel["people"], funnel["bypassed"], funnel["open"]) == ([3, 1, 1], [0, 1, 0], [1, None, None])
    step_points = [row for row in compute_churn_points(history, groups).to_pylist() if row["kind"] == "step"]
    assert [(row["people"], row["lost"]) for row in step_points] == [(3, 1), (1, 0)]
