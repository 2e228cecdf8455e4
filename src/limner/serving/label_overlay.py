"""Recomputes one user's labels at request time, with the same label declarations as a build."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa

from limner.data.events.record import FeedbackMode
from limner.data.events.spelling import normalize_spellings
from limner.data.timelines.item_terms import ItemTermTable
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.io.parsing.consent import CONSENT_LABEL, find_consent_columns, parse_consent
from limner.io.parsing.demographics import find_demographic_columns
from limner.labels.base import Label, LogMetadata
from limner.labels.evaluator import LabelEvaluator
from limner.labels.facts.demographics import DemographicColumn

_DEFAULT_HORIZON_DAYS = 28  # For a snapshot whose log had no times, and therefore has no horizon.
_PLACEHOLDER_USER_ID = ""


def select_live_labels(labels: Mapping[str, Label]) -> dict[str, Label]:
    """Return the labels that depend only on one user's events, and so can be updated between builds."""
    return {
        name: label
        for name, label in labels.items()
        if label.tier == "fact" and label.dimension != "who" and not label.depends_on_population
    }


def build_demographic_evaluator(
    labels: Mapping[str, Label], attributes: Mapping[str, str], metadata: LogMetadata
) -> LabelEvaluator:
    """Return an evaluator of those demographic `labels` for which one user's `attributes` provide the inputs."""
    demographics = {
        role: DemographicColumn(attribute_name, pa.array([attributes[attribute_name]]))
        for role, (attribute_name, *_) in find_demographic_columns(attributes).items()
    }
    if consent_columns := {name: pa.array([attributes[name]]) for name in find_consent_columns(attributes)}:
        demographics[CONSENT_LABEL] = DemographicColumn(CONSENT_LABEL, parse_consent(consent_columns))
    metadata = replace(metadata, roles=frozenset(demographics))
    available_labels = {
        name: label
        for name, label in labels.items()
        if label.dimension == "who" and not label.describe_missing_inputs(metadata)
    }
    timelines = PartitionedTimelines.from_partitions([Timelines.from_inactive_users(pa.array([_PLACEHOLDER_USER_ID]))])
    return LabelEvaluator(available_labels, timelines, metadata, demographics=demographics)


def read_snapshot_events(
    timelines: PartitionedTimelines, user_index: int, roles: frozenset[str], max_events: int | None = None
) -> pa.Table:
    """Return the events of one user in a snapshot: all of them, or the latest `max_events`."""
    partition_starts = np.cumsum([0, *(len(partition.users) for partition in timelines.partitions)])
    concatenated_row_index = timelines.row_indices[user_index]
    partition_index = int(np.searchsorted(partition_starts, concatenated_row_index, side="right")) - 1
    row_index = int(concatenated_row_index - partition_starts[partition_index])
    timeline = timelines.partitions[partition_index].slice_users(row_index, row_index + 1)
    if max_events is not None and timeline.event_count > max_events:
        latest_columns = {name: column[-max_events:] for name, column in timeline.columns.items()}
        timeline = replace(timeline, offsets=np.array([0, max_events]), columns=latest_columns)
    return timeline.to_event_table(roles)


def build_event_evaluator(
    labels: Mapping[str, Label],
    events: pa.Table,
    metadata: LogMetadata,
    feedback: FeedbackMode,
    as_of: datetime,
    mean_topic_shares: pa.Table,
    item_terms: ItemTermTable | None,
) -> LabelEvaluator:
    """Return an evaluator of `labels` for a single user.

    Args:
        labels: The labels to evaluate.
        events: All events of the user, under any of their ids.
        metadata: The metadata of the snapshot's log. It is extended with the roles and actions in `events`.
        feedback: The workspace's feedback mode.
        as_of: The time as of which the labels are computed.
        mean_topic_shares: The snapshot's mean share of each topic, with which the user's interests are compared.
        item_terms: The current topic and keywords of the items in `events`, if items have any.
    """
    present_roles = {role for role in events.column_names if events[role].null_count < len(events)}
    metadata = replace(
        metadata,
        as_of=as_of,
        roles=metadata.roles | present_roles | {"clock"},
        actions=metadata.actions.union(events["action"].unique().to_pylist()),
        horizon_days=metadata.horizon_days or _DEFAULT_HORIZON_DAYS,
    )
    events = events.set_column(events.column_names.index("user"), "user", pa.repeat(_PLACEHOLDER_USER_ID, len(events)))
    timeline = Timelines.from_events(normalize_spellings(events), metadata.timezone, metadata.rating_midpoint, feedback)
    timelines = PartitionedTimelines.from_partitions([replace(timeline, item_terms=item_terms)])
    return LabelEvaluator(labels, timelines, metadata, mean_topic_shares=mean_topic_shares)
