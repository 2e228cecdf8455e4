"""Derives the keywords and the topic of each item, and the text model of a snapshot."""

from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text, join_list
from limner.data.events.availability import find_fee_items
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.models.association.basket_builder import build_baskets, build_user_baskets
from limner.models.association.baskets import Baskets
from limner.models.text.fields import are_ids_titles, select_text_fields
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.pipeline.stages.base import BuildContext
from limner.pipeline.stages.items import find_most_frequent_values
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Snapshot

_MAX_CO_PURCHASE_EVENTS = 5_000_000  # Of a larger log, a sample of the users is read.


class TopicState(msgspec.Struct, frozen=True):
    """Describes the table `SnapshotTable.TOPIC_HISTORY`.

    Attributes:
        as_of: The as-of time of the build that assigned the topics.
        clustered_text_count: See `TopicHistory`.
    """

    as_of: datetime | None = msgspec.field(name="as_of")
    clustered_text_count: int = msgspec.field(name="clustered_text_count")


def write_item_terms(context: BuildContext, log: ResolvedLog, timelines: PartitionedTimelines) -> pa.Table | None:
    """Write and return the table `SnapshotTable.ITEM_TERMS`, or return None if no item has text."""
    if not len(log.item_attributes) and "title" not in log.metadata.roles and not _may_have_title_ids(timelines):
        return None
    items = _collect_item_text(log.item_attributes, timelines)
    fields = select_text_fields(items)
    if not fields:
        return None
    # Deferred, because a build without item text needs neither.
    from limner.models.text.analysis import analyze_item_text
    from limner.models.text.continuity import TopicHistory

    has_purchases = "purchase" in log.metadata.actions
    fee_items = pa.array(find_fee_items(items) if has_purchases else [], pa.string())
    previous_snapshot = context.previous_snapshot
    state = previous_snapshot.read_document(SnapshotDocument.TOPIC_STATE, TopicState) if previous_snapshot else None
    history = None
    if previous_snapshot and state:
        history = TopicHistory(previous_snapshot.read_table(SnapshotTable.TOPIC_HISTORY), state.clustered_text_count)
    # A build as of a past time must neither use nor replace the topics that later purchases formed.
    as_of = context.explicit_as_of
    is_past_build = bool(state and state.as_of and as_of and as_of < state.as_of)

    analysis = analyze_item_text(
        items.filter(pc.invert(pc.is_in(items["item"], fee_items))),
        fields,
        _collect_baskets(timelines, has_purchases),
        history,
        context.config.topics,
        force_recluster=is_past_build,
    )
    if analysis is None:
        return None
    if history is None or not is_past_build:
        history = analysis.history
        state = TopicState(log.metadata.as_of, history.clustered_text_count)
    item_terms = analysis.item_terms.take(pc.index_in(items["item"], analysis.item_terms["item"]))
    keywords = item_terms["keywords"].fill_null(pa.scalar([], item_terms["keywords"].type))
    item_terms = pa.table({"item": items["item"], "topic": item_terms["topic"], "keywords": keywords})
    analysis.model.save(context.snapshot.text_model_path)
    context.snapshot.write_table(SnapshotTable.ITEM_TERMS, item_terms)
    context.snapshot.write_table(SnapshotTable.TOPIC_HISTORY, history.assignments)
    context.snapshot.write_document(SnapshotDocument.TOPIC_STATE, state)
    return item_terms


def describe_unknown_topics(display_names: dict[str, str], snapshot: Snapshot) -> list[Text]:
    """Return a build note if a key of the `[topics]` table is not the derived name of a topic."""
    if not display_names:
        return []
    derived_names = set()
    if snapshot.has_table(SnapshotTable.TOPIC_HISTORY):
        topics = snapshot.read_table(SnapshotTable.TOPIC_HISTORY)["topic"].unique().drop_null()
        derived_names = {name.casefold() for name in topics.to_pylist()}
    unknown_names = [name for name in display_names if name.casefold() not in derived_names]
    if not unknown_names:
        return []
    note = Message(
        "[topics] in limner.toml renames topics that do not exist: {names}. Each key must be a topic's original name.",
        names=join_list(unknown_names),
    )
    return [note]


def _list_item_id_arrays(timelines: PartitionedTimelines) -> list[pa.Array]:
    dictionaries = (partition.dictionaries.get("item") for partition in timelines.partitions)
    return [dictionary.values for dictionary in dictionaries if dictionary]


def _may_have_title_ids(timelines: PartitionedTimelines) -> bool:
    """Check a sample of each partition's item ids, so that a log without text does not pay for sorting them."""
    return any(map(are_ids_titles, _list_item_id_arrays(timelines)))


def _collect_item_text(item_attributes: pa.Table, timelines: PartitionedTimelines) -> pa.Table:
    """Return the attributes of every item of the log or the item files, sorted by id, with its title in either."""
    id_arrays = _list_item_id_arrays(timelines)
    item_ids = pa.chunked_array([*id_arrays, *item_attributes["item"].chunks], pa.string()).unique().drop_null().sort()
    attributes = item_attributes.take(pc.index_in(item_ids, item_attributes["item"])).drop_columns("item")
    event_titles = pc.list_element(find_most_frequent_values(timelines, item_ids, "title", limit=1), 0)
    titles = pc.coalesce(attributes["title"], event_titles)
    return attributes.drop_columns("title").add_column(0, "title", titles).add_column(0, "item", item_ids)


def _collect_baskets(timelines: PartitionedTimelines, has_purchases: bool) -> list[Baskets]:
    event_count = sum(partition.event_count for partition in timelines.partitions)
    if event_count > _MAX_CO_PURCHASE_EVENTS and len(timelines.users):
        step = event_count // _MAX_CO_PURCHASE_EVENTS + 1
        timelines = timelines.take_users(np.arange(0, len(timelines.users), step))
    return [build_baskets(timelines, has_purchases), build_user_baskets(timelines)]
