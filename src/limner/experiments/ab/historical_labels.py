"""Label values at the start of an experiment. Current values may depend on the arm, which would bias a breakdown."""

from dataclasses import replace
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.data.timelines.aggregates import ALL_EVENTS, ScalarAggregate
from limner.errors import InsufficientDataError
from limner.labels.base import LogMetadata
from limner.labels.evaluator import LabelEvaluator
from limner.storage.label_entries import LabelEntry


def rewind_log_metadata(metadata: LogMetadata, as_of: datetime) -> LogMetadata:
    """Return `metadata` with an earlier as-of time.

    If the log has only dates, the day of `as_of` is excluded, because its events may have happened after `as_of`.
    """
    if "clock" not in metadata.roles:
        as_of = as_of.replace(hour=0, minute=0, second=0, microsecond=0)
    last_day = (as_of - timedelta(microseconds=1)).date()
    return replace(metadata, as_of=as_of, last_day=min(metadata.last_day or last_day, last_day))


def compute_historical_label(evaluator: LabelEvaluator, name: str, user_ids: pa.Array) -> tuple[pa.Array, LabelEntry]:
    """Return the label `name` of each of `user_ids` at the evaluator's as-of time, and the label's metadata.

    The value is null for a user without earlier events, because whether they appear in the log may depend on the arm.

    Raises:
        InsufficientDataError: If the label could not be computed for anyone at that time.
    """
    values = evaluator.get_array(name)
    entry = evaluator.get_entry(name)
    if entry.missing_inputs:
        raise InsufficientDataError(
            Message(
                "{name} was unknown for all users at the start of the experiment: it needs {missing_inputs}.",
                name=name,
                missing_inputs=entry.missing_inputs,
            ),
            parameter="by",
            value=name,
        )
    had_events = evaluator[ScalarAggregate("count", ALL_EVENTS)] > 0
    row_indices = pc.index_in(user_ids, evaluator.timelines.users.filter(had_events))
    return values.filter(had_events).take(row_indices), entry
