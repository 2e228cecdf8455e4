"""Conversion funnels: how many users complete each step, in order, within a window after the first step."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from limner.analytics.retention.history import InsufficientHistoryError, RetentionHistory
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import ContextMessage, Message, Option, PluralMessage, Renderer, Text, join_list, join_sentences
from limner.common.statistics import compute_wilson_interval, divide_or_nan
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.actions import ACTION_TITLES, ACTIONS
from limner.data.timelines.aggregates import EventFilter
from limner.data.timelines.aggregator import MAX_WINDOW_DAYS
from limner.data.timelines.columns import EventColumns
from limner.errors import InvalidParameterError, suggest_nearest_name
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.kernels import funnels
from limner.kernels.compilation import Float64Array

FunnelSteps = list[tuple[str, ...]]
"""For each step, the actions that complete it."""

DEFAULT_STEPS = (("view", "click"), ("cart",), ("purchase",))
DEFAULT_WINDOW_DAYS = 7
MIN_STEPS = 2
MAX_STEPS = 12
OCCASION_STEP_COUNT = 3
"""The length of the fallback funnel, whose steps are a user's first occasions."""

_FIRST_STEP_BIT = np.uint32(1)
_STEP_SEPARATOR = re.compile("[,，、]")
_ALTERNATIVE_SEPARATOR = re.compile("[|｜]")
_MAX_BYPASSED_FRACTION = 0.5  # If more of the converted users skip a default step, it is not part of the usual path.


class FunnelProgress(NamedTuple):
    """Each user's progress through a funnel.

    Attributes:
        step_names: The title of each step.
        wait_seconds: A users-by-steps matrix of the time since the previous step; NaN if the step was not reached.
        has_entered: Users who took the first step, even if their window is still open.
        has_converted: Users who got from the first step to the last within the window, by any path.
        window_description: Sentences that define the conversion window, and name any omitted default step.
    """

    step_names: list[Text]
    wait_seconds: Float64Array
    has_entered: UserMask
    has_converted: UserMask
    window_description: Text


def compute_funnel(
    history: RetentionHistory,
    groups: UserGroups,
    steps: str | Sequence[str] = (),
    window_days: int | None = None,
    same_item: bool = False,
) -> pa.Table:
    """Return one row per funnel step. `compute_funnel_progress` describes the arguments.

    `low` and `high` bound `of_previous`. `bypassed` counts users who missed the step but converted by another path.
    `open` counts users whose every window is still open.

    Raises:
        InsufficientHistoryError: If users entered the funnel, but no window has closed.
    """
    progress = compute_funnel_progress(history, steps, window_days, same_item)
    step_count = len(progress.step_names)
    has_reached = ~np.isnan(progress.wait_seconds)
    if progress.has_entered.any() and not has_reached.any():
        raise InsufficientHistoryError(
            Message("The log is too short for this funnel: no user's conversion window has closed."),
            hint=Message("Choose a shorter {option}.", option=Option("window")),
            parameter="window",
            value=window_days,
        )

    def compute_columns(members: UserMask) -> dict[str, Any]:
        user_counts = has_reached[members].sum(axis=0)
        previous_step_counts = np.append(0, user_counts[:-1])  # The first step has no predecessor, so its rate is NaN.
        step_conversion = compute_wilson_interval(user_counts, previous_step_counts)
        median_seconds = np.full(step_count, np.nan)
        for step_index in range(1, step_count):
            wait_seconds = progress.wait_seconds[members & has_reached[:, step_index], step_index]
            if len(wait_seconds):
                median_seconds[step_index] = np.median(wait_seconds)
        converted_counts = has_reached[members & progress.has_converted].sum(axis=0)
        open_count = (members & progress.has_entered).sum() - user_counts[0]
        return {
            "step": progress.step_names,
            "people": user_counts,
            "share": divide_or_nan(user_counts, user_counts[0]),
            "of_previous": step_conversion.estimate,
            "low": step_conversion.low,
            "high": step_conversion.high,
            "median_seconds": median_seconds,
            "bypassed": np.append(0, -np.diff(converted_counts)),
            "open": np.ma.array([open_count] * step_count, mask=np.arange(step_count) > 0),
        }

    has_bypasses = (progress.has_converted & ~has_reached[:, -1]).any()
    note = join_sentences(
        Message("Each step counts the users who completed it and all earlier steps, in order."),
        progress.window_description,
        Message("All steps must be on the same item.") if same_item else None,
        Message("Users whose every window is still open are excluded, and do not count as drop-offs."),
        Message("Users who bypassed a step still completed the last one.") if has_bypasses else None,
    )
    return attach_note(groups.build_table(compute_columns), note, groups, {"step": progress.step_names})


def compute_funnel_progress(
    history: RetentionHistory, steps: str | Sequence[str] = (), window_days: int | None = None, same_item: bool = False
) -> FunnelProgress:
    """Match each user's events against the steps of a funnel.

    An entry counts only once its window has closed, whatever its outcome. Counting early conversions from open windows
    would overstate the conversion rate.

    Args:
        history: The log.
        steps: One action per step, or alternatives separated by "|". By default, those of `DEFAULT_STEPS` that the log
            has and that most converted users took or, if fewer than `MIN_STEPS`, each user's first occasions.
        window_days: The days after the first step within which the others must follow.
        same_item: Whether all steps must be on one item.
    """
    action_steps = _parse_steps(history, steps)
    if window_days is None:
        # The fallback funnel allows one horizon for each step after the first.
        window_days = DEFAULT_WINDOW_DAYS if action_steps else (OCCASION_STEP_COUNT - 1) * history.horizon_days
    if not 0 <= window_days <= MAX_WINDOW_DAYS:
        raise InvalidParameterError(
            Message(
                "The conversion window must be 0 to {limit:,} days, not {days:,}.",
                limit=MAX_WINDOW_DAYS,
                days=window_days,
            ),
            hint=Message("Change {option}.", option=Option("window")),
            parameter="window",
            value=window_days,
        )
    if same_item:
        _validate_same_item(history, action_steps)

    if not action_steps:
        step_names: list[Text] = [_format_occasion_name(history.unit, rank) for rank in range(OCCASION_STEP_COUNT)]
        wait_seconds, has_entered = _match_occasions(history, window_days)
        description = _describe_window(window_days, Message("the user's first {unit}", unit=history.unit))
        has_converted = ~np.isnan(wait_seconds[:, -1])
        return FunnelProgress(step_names, wait_seconds, has_entered, has_converted, description)

    step_names = [_format_step_name(actions) for actions in action_steps]
    wait_seconds, has_entered = _match_actions(history, action_steps, window_days, same_item)
    # A user converts by any path from the first step to the last. But a last step that repeats an earlier action, as in
    # "purchase,purchase,purchase", is defined by the steps before it, which therefore cannot be bypassed.
    first_step, *intermediate_steps, last_step = action_steps
    is_last_step_repeated = _find_repeated_steps(action_steps)[-1]
    direct_wait_seconds = wait_seconds
    if intermediate_steps and not is_last_step_repeated:
        direct_wait_seconds, _ = _match_actions(history, [first_step, last_step], window_days, same_item)
    has_converted = ~np.isnan(direct_wait_seconds[:, -1])
    description = _describe_window(window_days, ContextMessage("funnel entry", "any {step}", step=step_names[0]))
    bypass_count = np.count_nonzero(has_converted & np.isnan(wait_seconds[:, -1]))
    if not steps and bypass_count > _MAX_BYPASSED_FRACTION * np.count_nonzero(has_converted):
        first_name, *omitted_names, last_name = step_names
        omission = Message(
            'The step "{step}" is omitted, because most users who completed the last step bypassed it.',
            step=join_list(omitted_names),
        )
        description = join_sentences(description, omission)
        return FunnelProgress([first_name, last_name], direct_wait_seconds, has_entered, has_converted, description)
    return FunnelProgress(step_names, wait_seconds, has_entered, has_converted, description)


def _format_occasion_name(unit: str, rank: int) -> Text:
    """Return the title of a user's occasion at the zero-based `rank`, such as "order 1"."""
    return ContextMessage("nth occasion", "{unit} {number}", unit=unit, number=rank + 1)


def _format_step_name(actions: Sequence[str]) -> Text:
    name: Text = ACTION_TITLES[actions[0]]
    for action in actions[1:]:
        name = join_list([name, ACTION_TITLES[action]], "or")
    return name


def _describe_window(window_days: int, entry_event: Text) -> Text:
    if not window_days:
        return Message("The conversion window is the day of {event}.", event=entry_event)
    return PluralMessage(
        "The conversion window is {count:,} day from {event}.",
        "The conversion window is {count:,} days from {event}.",
        count=window_days,
        event=entry_event,
    )


def _validate_same_item(history: RetentionHistory, action_steps: FunnelSteps) -> None:
    option = Option("same_item", True)
    if not action_steps:
        raise InvalidParameterError(
            Message("{option} needs steps that are actions.", option=option),
            hint=Message("For example: {option}.", option=Option("steps", ["purchase", "purchase"], is_example=True)),
            parameter="same_item",
        )
    if "item" not in history.metadata.roles:
        raise InvalidParameterError(Message("{option} needs a log with items.", option=option), parameter="same_item")


def _parse_steps(history: RetentionHistory, raw_steps: str | Sequence[str]) -> FunnelSteps:
    """Return the actions of each step. An empty list selects the fallback funnel of occasions."""
    logged_actions = [action for action in ACTIONS if action in history.metadata.actions]
    steps: FunnelSteps = []
    if not raw_steps:
        for default_actions in DEFAULT_STEPS:
            if actions := tuple(action for action in default_actions if action in logged_actions):
                steps.append(actions)
        return steps if len(steps) >= MIN_STEPS else []

    for raw_step in _STEP_SEPARATOR.split(raw_steps) if isinstance(raw_steps, str) else raw_steps:
        actions = tuple(map(_resolve_action_name, _ALTERNATIVE_SEPARATOR.split(raw_step)))
        for action in actions:
            if action not in logged_actions:
                raise InvalidParameterError(
                    Message('The log has no action "{action}".', action=action),
                    hint=join_sentences(
                        suggest_nearest_name(action, logged_actions),
                        Message("Choose steps from: {actions}.", actions=join_list(logged_actions)),
                    ),
                    parameter="steps",
                    value=action,
                )
        steps.append(actions)
    if not MIN_STEPS <= len(steps) <= MAX_STEPS:
        raise InvalidParameterError(
            Message("A funnel must have 2 to {limit} steps, not {count}.", limit=MAX_STEPS, count=len(steps)),
            hint=Message("Separate the steps with commas."),
            parameter="steps",
            value=raw_steps,
        )
    return steps


def _resolve_action_name(raw_name: str) -> str:
    """Return the action for its name, its Chinese title, or a synonym that an import accepts. Else, the name itself."""
    name = raw_name.strip().lower()
    renderer = Renderer("zh")
    actions_by_title = {renderer.render(title): action for action, title in ACTION_TITLES.items()}
    return actions_by_title.get(name) or build_action_mapping({}).get(normalize_action_value(name), name)


def _find_repeated_steps(steps: FunnelSteps) -> list[bool]:
    """Return, for each step, whether it shares an action with an earlier step."""
    earlier_actions: set[str] = set()
    is_repeated = []
    for actions in steps:
        is_repeated.append(not earlier_actions.isdisjoint(actions))
        earlier_actions.update(actions)
    return is_repeated


def _match_occasions(history: RetentionHistory, window_days: int) -> tuple[Float64Array, UserMask]:
    """Return `wait_seconds` and `has_entered` for the funnel of each user's first occasions."""
    ranks = range(OCCASION_STEP_COUNT)
    days = np.column_stack([history.get_nth_values(rank, history.occasions.days) for rank in ranks])
    seconds = np.column_stack([history.get_nth_values(rank, history.occasions.seconds) for rank in ranks])
    window_end_days = days[:, :1] + window_days
    is_reached = (days <= window_end_days) & (window_end_days < history.as_of_day)
    wait_seconds = np.where(is_reached, np.diff(seconds, prepend=seconds[:, :1]), np.nan)
    return wait_seconds, ~np.isnan(history.first_days)


def _match_actions(
    history: RetentionHistory, steps: FunnelSteps, window_days: int, same_item: bool
) -> tuple[Float64Array, UserMask]:
    """Return `wait_seconds` and `has_entered` for a funnel of actions."""
    # Events with equal timestamps count in step order. But a step that repeats an action needs a later timestamp than
    # its predecessor, so it is evaluated before that predecessor.
    is_repeated = _find_repeated_steps(steps)
    evaluation_order = np.append(np.flatnonzero(is_repeated)[::-1], np.flatnonzero(np.logical_not(is_repeated)))

    def match_chunk(columns: EventColumns) -> tuple[Float64Array, UserMask]:
        timelines = columns.timelines
        user_count = len(timelines.users)
        is_eligible = history.select_observed_events(columns)
        if same_item:
            item_codes, items = columns.get_text_column("item")
            is_eligible &= np.asarray(items.values.is_valid())[item_codes]
            item_count = len(items.values)
        else:  # All events count as one item.
            item_codes = np.zeros(timelines.event_count, np.uint32)
            item_count = 1

        step_bits = np.zeros(timelines.event_count, np.uint32)  # Bit i is set if the event matches step i.
        for step_index, actions in enumerate(steps):
            matches_step = is_eligible & columns.get_filter_mask(EventFilter(actions))
            step_bits |= matches_step.astype(np.uint32) << step_index
        is_entry = (step_bits & _FIRST_STEP_BIT) != 0
        has_entered = np.bincount(timelines.get_event_user_indices()[is_entry], minlength=user_count) > 0
        is_window_open = columns.epoch_day + window_days >= history.as_of_day
        step_bits[is_window_open] &= ~_FIRST_STEP_BIT  # An entry counts only once its window has closed.

        wait_us = np.full((user_count, len(steps)), np.nan)
        if has_entered.any():
            # The kernel's scratch arrays, which `match_funnel_steps` describes.
            latest_events = np.zeros(len(steps) * item_count, np.int64)
            entry_days = np.empty(len(steps) * item_count)
            reached_times_us = np.empty(wait_us.size, np.int64)
            funnels.match_funnel_steps(
                timelines.offsets,
                timelines.columns["time"],
                columns.epoch_day,
                step_bits,
                item_codes,
                evaluation_order,
                window_days,
                latest_events,
                entry_days,
                reached_times_us,
                wait_us.reshape(-1),
            )
        return wait_us / MICROSECONDS_PER_SECOND, has_entered

    wait_chunks, entered_chunks = zip(*history.timelines.map_chunks(match_chunk), strict=True)
    return history.timelines.gather_results(wait_chunks), history.timelines.gather_results(entered_chunks)
