"""Builds a user's profile and timeline from the snapshot plus the records that were queued since."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.profiles.identities import format_keys
from limner.common.i18n import Message
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.exclusion import find_excluded_items
from limner.data.events.ids import find_sorted_index
from limner.data.events.record import DEVICE_ID_ROLES, MULTI_VALUE_SEPARATOR, TOPIC_ROLES
from limner.data.identity.masking import mask_user_attributes
from limner.data.timelines.item_terms import ItemTermTable
from limner.errors import NotFoundError
from limner.labels.base import LogMetadata
from limner.labels.declared import build_declared_label
from limner.labels.evaluator import LabelEvaluator
from limner.labels.evidence import format_profile_evidence
from limner.labels.registry import FACT_LABELS
from limner.serving.assignment import select_assignment_key
from limner.serving.item_catalog import ItemCatalog
from limner.serving.label_overlay import (
    build_demographic_evaluator,
    build_event_evaluator,
    read_snapshot_events,
    select_live_labels,
)
from limner.serving.schemas import UserProfile
from limner.serving.state import ServingState
from limner.serving.user_state import UserState
from limner.storage.queued_rows import apply_attribute_update, parse_event_bodies
from limner.storage.snapshot_files import SnapshotTable

_MAX_PROFILE_EVENTS = 1_000_000
_TIMELINE_COLUMNS = ["time", "action", "item", "tag", "amount", "rating"]


def build_live_profile(state: ServingState, user_state: UserState, reveal: bool) -> UserProfile:
    """Return the user's stored profile, updated with their queued links, attributes and events.

    Args:
        state: The serving state.
        user_state: The user. Their queued events are read here, as one table.
        reveal: Whether to show email addresses and phone numbers unmasked.

    Raises:
        NotFoundError: If neither the snapshot nor the queue has the user.
    """
    queued_events = _read_queued_events(state, user_state, _MAX_PROFILE_EVENTS)
    profile = _read_stored_profile(state, user_state, len(queued_events) > 0, reveal)
    _update_ids(profile, state, user_state, reveal)
    profile["live_events"] = len(queued_events)
    if user_state.attributes:
        _update_attributes(profile, user_state.attributes, state.profiles.log_metadata, reveal)
    if len(queued_events) or user_state.linked_user_indices:
        _update_event_labels(profile, state, user_state, queued_events)
    return profile


def build_user_timeline(state: ServingState, user_state: UserState, max_events: int) -> pa.Table:
    """Return the user's latest `max_events` events, newest first, with times in the workspace's time zone."""
    queued_events = _read_queued_events(state, user_state, max_events)
    events = _combine_events(state, user_state, queued_events, max_events).select(_TIMELINE_COLUMNS)
    local_times = events["time"].cast(pa.timestamp("us", state.config.timezone))
    events = events.set_column(_TIMELINE_COLUMNS.index("time"), "time", local_times)
    return events.sort_by([("time", "descending")])[:max_events]


def _read_stored_profile(
    state: ServingState, user_state: UserState, has_queued_events: bool, reveal: bool
) -> UserProfile:
    profiles = state.profiles
    if user_state.user_index >= 0:
        return profiles.get_profile(profiles.get_column("user")[user_state.user_index].as_py(), reveal)
    has_queued_records = has_queued_events or user_state.attributes or len(user_state.linked_keys) > 1
    if user_state.key and has_queued_records:
        return profiles.build_empty_profile("")
    raise NotFoundError(Message("No user has this id."), parameter="user")


def _update_ids(profile: UserProfile, state: ServingState, user_state: UserState, reveal: bool) -> None:
    """Add the newly linked ids. A new user, or a device that has logged in, gets the id that a build would assign."""
    primary_key = select_assignment_key(user_state.linked_keys)
    has_logged_in = profile["user"].startswith(DEVICE_ID_ROLES) and not primary_key.startswith(DEVICE_ID_ROLES)
    if user_state.user_index < 0 or has_logged_in:
        profile["user"] = state.get_canonical_user_ids(pa.array([primary_key], pa.string()), reveal)[0].as_py()
    profile["ids"] = list(dict.fromkeys(profile["ids"] + format_keys(pa.array(user_state.linked_keys), reveal)))


def _update_attributes(profile: UserProfile, attributes: dict[str, str], metadata: LogMetadata, reveal: bool) -> None:
    """Add queued attributes and their demographic labels. As in a build, a label replaces an attribute of its name."""
    masked_attributes = mask_user_attributes(attributes)
    metadata = replace(metadata, as_of=metadata.as_of or datetime.now(UTC))
    evaluator = build_demographic_evaluator(FACT_LABELS, masked_attributes, metadata)
    _merge_labels(profile, evaluator)
    visible_attributes = attributes if reveal else masked_attributes
    update = {name: value for name, value in visible_attributes.items() if name.casefold() not in evaluator.labels}
    apply_attribute_update(profile["attributes"], update)


def _update_event_labels(
    profile: UserProfile, state: ServingState, user_state: UserState, queued_events: pa.Table
) -> None:
    """Recompute the per-user labels from all of the user's events, as of now."""
    events = _combine_events(state, user_state, queued_events)
    if not len(events):
        return
    labels = select_live_labels(FACT_LABELS)
    for name, declaration in state.config.labels.items():
        if declaration.aggregate and name in profile["labels"]:
            labels[name] = build_declared_label(name, declaration, {})

    # A client's clock may run ahead, and labels count only the events before their as-of time.
    last_event_us = pc.max(queued_events["time"]).value or 0
    after_last_event = datetime.fromtimestamp(last_event_us / MICROSECONDS_PER_SECOND, UTC) + timedelta(milliseconds=1)
    as_of = max(datetime.now(UTC), after_last_event).astimezone(ZoneInfo(state.config.timezone))

    profiles = state.profiles
    mean_topic_shares = profiles.get_table(SnapshotTable.MEAN_TOPIC_SHARES)
    evaluator = build_event_evaluator(
        labels,
        events,
        profiles.log_metadata,
        state.config.feedback,
        as_of,
        mean_topic_shares,
        _get_item_terms(state, events),
    )
    _merge_labels(profile, evaluator)
    profile["as_of"] = as_of


def _get_item_terms(state: ServingState, events: pa.Table) -> ItemTermTable | None:
    """Return the current topic and keywords of the items in `events`, or None if the snapshot has none."""
    catalog = state.get_item_catalog()
    if catalog.text is None:
        return None
    items = state.profiles.get_table(SnapshotTable.ITEMS).select(["item", "topic", "keywords"])
    item_ids = events["item"].unique().drop_null().to_pylist()
    updated_ids = [item_id for item_id in item_ids if item_id in catalog.updated_fields]
    unchanged_indices = catalog.get_indices(set(item_ids).difference(updated_ids))
    updated_rows = [
        dict(zip(items.column_names, (key, *catalog.text.get_terms(key)), strict=True)) for key in updated_ids
    ]
    tables = [items.take(pa.array(unchanged_indices, pa.int64())), pa.Table.from_pylist(updated_rows, items.schema)]
    return ItemTermTable(pa.concat_tables(tables))


def _merge_labels(profile: UserProfile, evaluator: LabelEvaluator) -> None:
    """Replace the value, evidence and availability of each label of a single-user `evaluator`."""
    label_columns = evaluator.build_label_table().to_pydict()
    label_values = {name: column[0] for name, column in label_columns.items() if name != "user"}
    entries = list(map(evaluator.get_entry, evaluator.labels))
    evidence_rows = evaluator.build_evidence_table().to_pylist()
    evidence_row = evidence_rows[0] if evidence_rows else {}

    profile["labels"] |= label_values
    profile["evidence"] = {name: text for name, text in profile["evidence"].items() if name not in label_values}
    profile["evidence"] |= format_profile_evidence(entries, profile["labels"], evidence_row)
    profile["unavailable"] = {name: text for name, text in profile["unavailable"].items() if name not in label_values}
    profile["unavailable"] |= {entry.name: entry.missing_inputs for entry in entries if entry.missing_inputs}


def _read_queued_events(state: ServingState, user_state: UserState, max_events: int) -> pa.Table:
    """Return the latest `max_events` events per linked id that the snapshot lacks, in time order."""
    reader = state.user_state_reader
    bodies = []
    for key in user_state.linked_keys:
        records = reader.event_queue.read_user_records(key, reader.last_compacted_sequence, reader.as_of_us, max_events)
        bodies += [body for kind, body in reversed(records) if kind == "events"]
    return state.drop_erased_rows(parse_event_bodies(bodies)).sort_by("time")


def _combine_events(
    state: ServingState, user_state: UserState, queued_events: pa.Table, max_events: int | None = None
) -> pa.Table:
    """Return the user's snapshot events, up to `max_events` per linked history, followed by `queued_events`."""
    profiles = state.profiles
    tables = [
        read_snapshot_events(profiles.timelines, user_index, profiles.log_metadata.roles, max_events)
        for user_index in (user_state.user_index, *user_state.linked_user_indices)
        if user_index >= 0
    ]
    tables.append(_resolve_queued_events(state, queued_events))
    return pa.concat_tables(tables, promote_options="default")


def _resolve_queued_events(state: ServingState, events: pa.Table) -> pa.Table:
    """Return queued events as a build would see them.

    Canceled orders and excluded items are dropped, and an event without topics gets those of its item.
    """
    events = events.filter(pc.not_equal(events["action"], "cancelled"))
    item_ids = events["item"].unique()
    get_topics = partial(_get_item_topics, state.profiles.get_table(SnapshotTable.ITEMS), state.get_item_catalog())
    topic_schema = pa.schema(dict.fromkeys(TOPIC_ROLES, pa.string()))
    item_topics = pa.Table.from_pylist(list(map(get_topics, item_ids.to_pylist())), topic_schema)
    event_topics = item_topics.take(pc.index_in(events["item"], item_ids))
    for role in TOPIC_ROLES:
        events = events.set_column(events.column_names.index(role), role, pc.coalesce(events[role], event_topics[role]))
    excluded_item_ids, _ = find_excluded_items(state.config.exclude_items, [events])
    return events.filter(pc.invert(pc.is_in(events["item"], excluded_item_ids)))


def _get_item_topics(items: pa.Table, catalog: ItemCatalog, item_id: str | None) -> dict[str, str | None]:
    """Return the current category, brand and tags of an item, as event fields."""
    row_index = find_sorted_index(items["item"], item_id)
    topics = {}
    if row_index >= 0:
        (topics,) = items.select(["category", "brand", "tags"]).slice(row_index, length=1).to_pylist()
    topics["tag"] = MULTI_VALUE_SEPARATOR.join(topics.pop("tags", None) or ()) or None
    updated_fields = catalog.updated_fields.get(item_id or "", {})
    return topics | {role: value for role, value in updated_fields.items() if role in TOPIC_ROLES}
