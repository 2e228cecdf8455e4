"""Transitions between lifecycle stages."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from limner.analytics.retention.history import FEWER_DAYS_HINT, RetentionHistory, convert_day_to_date
from limner.analytics.retention.table_text import attach_note
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import Message, Option, PluralMessage, join_sentences
from limner.data.timelines.aggregates import ALL_EVENTS, ScalarAggregate
from limner.errors import InvalidParameterError
from limner.kernels.compilation import Int64Array
from limner.labels.base import LogMetadata
from limner.labels.evaluator import LabelEvaluator
from limner.labels.facts.behavior import LIFECYCLE_STAGES
from limner.labels.registry import FACT_LABELS

NOT_YET_SEEN = "not yet seen"
TRANSITION_STAGES = (NOT_YET_SEEN, *LIFECYCLE_STAGES, None)
"""The values of the columns `before` and `now`, in display order. None is an unknown stage."""


def compute_stage_transitions(history: RetentionHistory, groups: UserGroups, days: int | None = None) -> pa.Table:
    """Return one row per transition that occurred in the last `days` days, by default the horizon.

    `share` is relative to the users who were in the stage `before`.
    """
    days = history.horizon_days if days is None else days
    if days < 1:
        raise InvalidParameterError(
            Message("The lookback must be at least 1 day, not {days}.", days=days),
            hint=Message("Change {option}.", option=Option("days")),
            parameter="days",
            value=days,
        )
    history.require_days(days, Message("a {days:,}-day lookback", days=days), FEWER_DAYS_HINT)
    assert history.metadata.as_of
    current_metadata = history.metadata
    if history.use_any_activity:
        current_metadata = replace(current_metadata, retention_basis="activity")
    previous_metadata = replace(current_metadata, as_of=history.metadata.as_of - timedelta(days=days))

    # A user who appears only in a users file has no first event, and counts as a prospect at both times.
    event_count = ScalarAggregate("count", ALL_EVENTS)
    had_events = history.timelines.compute_scalar(event_count, previous_metadata.as_of) > 0
    has_events = history.timelines.compute_scalar(event_count, current_metadata.as_of) > 0
    previous_stages = _compute_stage_indices(history, previous_metadata)
    previous_stages[has_events & ~had_events] = TRANSITION_STAGES.index(NOT_YET_SEEN)
    stage_count = len(TRANSITION_STAGES)
    current_stages = _compute_stage_indices(history, current_metadata)
    transitions = previous_stages * stage_count + current_stages  # Flat indices into the transition matrix.

    def compute_columns(members: UserMask) -> dict[str, Any]:
        transition_matrix = np.bincount(transitions[members], minlength=stage_count**2).reshape(stage_count, -1)
        previous_indices, current_indices = np.nonzero(transition_matrix)
        user_counts = transition_matrix[previous_indices, current_indices]
        stage_names = pa.array(TRANSITION_STAGES)
        return {
            "before": stage_names.take(previous_indices),
            "now": stage_names.take(current_indices),
            "people": user_counts,
            "share": user_counts / transition_matrix.sum(axis=1)[previous_indices],
        }

    note = join_sentences(
        PluralMessage(
            "Each user's lifecycle stage on {date}, {count:,} day ago, and now.",
            "Each user's lifecycle stage on {date}, {count:,} days ago, and now.",
            date=convert_day_to_date(previous_metadata.as_of_day),
            count=days,
        ),
        Message(
            "Both stages are based on {unit}s, with a horizon of {horizon} days.",
            unit=history.unit,
            horizon=history.horizon_days,
        ),
    )
    return attach_note(groups.build_table(compute_columns), note, groups)


def _compute_stage_indices(history: RetentionHistory, metadata: LogMetadata) -> Int64Array:
    """Return each user's lifecycle stage at `metadata.as_of`, as an index into `TRANSITION_STAGES`."""
    evaluator = LabelEvaluator({"lifecycle": FACT_LABELS["lifecycle"]}, history.timelines, metadata)
    evaluator.precompute_aggregates(["lifecycle"])
    stage_indices = evaluator.get_array("lifecycle").indices.fill_null(len(LIFECYCLE_STAGES))
    return np.asarray(stage_indices, np.int64) + 1  # `NOT_YET_SEEN` precedes the lifecycle stages.
