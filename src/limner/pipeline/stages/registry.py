"""The stages of a build, in order. Each reads the results of earlier stages and writes its part of the snapshot."""

import gc
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from limner.common import memory
from limner.common.i18n import Message, Option, Text, join_sentences
from limner.data.events.availability import describe_fee_items, find_fee_items
from limner.data.interactions.dataset import Interactions
from limner.data.item_table import get_display_names
from limner.data.timelines.item_terms import ItemTermTable
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.kernels.csr import CsrMatrix
from limner.labels.base import LogMetadata
from limner.models import Auto, Model
from limner.models.association.basket_builder import build_baskets
from limner.models.association.mining import mine_rules
from limner.models.auto.selection import ModelSelection
from limner.models.registry import configure_model
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.pipeline.pinned_definitions import LabelDefinitions, resolve_definitions
from limner.pipeline.stages.base import BuildContext, BuildStage
from limner.pipeline.stages.item_text import describe_unknown_topics, write_item_terms
from limner.pipeline.stages.items import build_item_table, build_topic_table
from limner.pipeline.stages.labeling import UserLabeling, write_relations
from limner.pipeline.stages.partitions import PartitionedLog, partition_events
from limner.pipeline.stages.training_set import build_training_set
from limner.serving.scene_rules import find_known_targets, find_scene_errors, list_rule_targets
from limner.storage.config import write_pinned_definitions
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Manifest

_PEAK_LABELING_BYTES_PER_USER = 2_400
_MIN_USERS_FOR_GARBAGE_COLLECTION = 20_000  # Below this, a collection costs more time than the memory is worth.
_MAX_RECENT_WINDOW_DAYS = 28


class LabelingResult(NamedTuple):
    """What later stages need from the labeling stage. The label values themselves are only in the snapshot.

    Attributes:
        metadata: The log's metadata, with the roles that demographics and contacts add.
        definitions: The horizon and the retention basis.
        label_names: The names of all labels.
        unavailable_labels: The missing inputs of each label that could not be computed.
        contacts: The user-by-user contact matrix.
        notes: Warnings about declared labels.
    """

    metadata: LogMetadata
    definitions: LabelDefinitions
    label_names: list[str]
    unavailable_labels: dict[str, Text]
    contacts: CsrMatrix
    notes: list[Text]


class ItemProfilingResult(NamedTuple):
    """What the manifest needs from the item profiling stage.

    Attributes:
        recent_window_days: The window of recent popularity, or None if the log has no timestamps.
        item_count: The number of items that have events.
        fee_items: The items that were detected as fees.
        notes: Warnings about attribute files, fees and scene rules.
    """

    recent_window_days: int | None
    item_count: int
    fee_items: list[str]
    notes: list[Text]


def _resolve_log(context: BuildContext) -> ResolvedLog:
    """Resolve the events and identities, and fail early if labeling the users would not fit in memory."""
    log = ResolvedLog.from_imports(
        context.connection, context.directory, context.store, context.config, context.explicit_as_of
    )
    is_canonical = log.population.identity.ids["name"]
    user_count = pc.sum(is_canonical, min_count=0).as_py()
    memory.require_memory(
        _PEAK_LABELING_BYTES_PER_USER * user_count,
        Message("Labeling {count:,} users", count=user_count),
        Message("Raise {option}, or build on a machine with more memory.", option=Option("memory")),
    )
    return log


def _partition_events(context: BuildContext) -> PartitionedLog:
    with context.connection as connection:  # Closing it releases DuckDB's memory before labeling.
        return partition_events(connection, context.get_result(RESOLVE_LOG), context.snapshot)


def _analyze_item_text(context: BuildContext) -> pa.Table | None:
    return write_item_terms(context, context.get_result(RESOLVE_LOG), context.get_result(PARTITION_EVENTS).timelines)


def _get_timelines_with_terms(context: BuildContext) -> PartitionedTimelines:
    timelines = context.get_result(PARTITION_EVENTS).timelines
    if context.get_result(ANALYZE_ITEM_TEXT) is None:
        return timelines
    return timelines.with_item_terms(ItemTermTable(context.snapshot.get_table_path(SnapshotTable.ITEM_TERMS)))


def _label_users(context: BuildContext) -> LabelingResult:
    timelines = _get_timelines_with_terms(context)
    result = _write_label_tables(context, timelines)
    if len(timelines.users) > _MIN_USERS_FOR_GARBAGE_COLLECTION:
        gc.collect()  # The evaluator and its predictors form reference cycles.
    return result


def _write_label_tables(context: BuildContext, timelines: PartitionedTimelines) -> LabelingResult:
    labeling = UserLabeling.from_log(
        timelines, context.get_result(RESOLVE_LOG), context.config, context.previous_snapshot
    )
    evaluator = labeling.evaluator
    evaluator.precompute_aggregates(evaluator.labels)
    previous_snapshot = context.previous_snapshot
    previous_manifest = previous_snapshot.manifest if previous_snapshot else None
    definitions = resolve_definitions(evaluator, context.config, previous_manifest)
    # The aggregates computed so far do not depend on these fields.
    evaluator.metadata = replace(
        evaluator.metadata, horizon_days=definitions.horizon_days, retention_basis=definitions.retention_basis
    )
    labeling.write_tables(context.snapshot, context.baseline_snapshot)
    context.snapshot.write_document(
        SnapshotDocument.LABEL_ENTRIES, [evaluator.get_entry(name) for name in evaluator.labels]
    )
    return LabelingResult(
        metadata=evaluator.metadata,
        definitions=definitions,
        label_names=list(evaluator.labels),
        unavailable_labels=evaluator.missing_inputs,
        contacts=evaluator.contacts,
        notes=labeling.get_notes(),
    )


def _profile_items(context: BuildContext) -> ItemProfilingResult:
    """Write the item table, the topic table and the association rules."""
    log = context.get_result(RESOLVE_LOG)
    timelines = _get_timelines_with_terms(context)
    labeling = context.get_result(LABEL_USERS)
    horizon_days = labeling.definitions.horizon_days
    recent_window_days = horizon_days and min(horizon_days, _MAX_RECENT_WINDOW_DAYS)
    has_purchases = "purchase" in labeling.metadata.actions

    items = build_item_table(timelines, labeling.metadata, recent_window_days, log.item_attributes)
    context.snapshot.write_table(SnapshotTable.ITEMS, items)
    if log.excluded_items:
        context.snapshot.write_document(SnapshotDocument.EXCLUDED_ITEMS, log.excluded_items)
    context.snapshot.write_table(
        SnapshotTable.TOPICS, build_topic_table(timelines, labeling.metadata, recent_window_days)
    )
    context.snapshot.write_table(SnapshotTable.ASSOCIATION_RULES, mine_rules(build_baskets(timelines, has_purchases)))

    active_items = items["item"].filter(pc.greater(items["events"], 0))
    fee_items = find_fee_items(items) if has_purchases else []
    notes = _describe_unmatched_attributes(log, timelines, active_items) + describe_fee_items(fee_items)
    notes += _check_scene_rules(context) + describe_unknown_topics(context.config.topics, context.snapshot)
    return ItemProfilingResult(recent_window_days, len(active_items), fee_items, notes)


def _check_scene_rules(context: BuildContext) -> list[Text]:
    """Describe the scene rules that name nothing. A target that an earlier build had stays valid after it leaves."""
    targets = list_rule_targets(context.config.scenes.values())
    if context.previous_snapshot and (former_targets := find_known_targets(context.previous_snapshot, targets)):
        context.snapshot.write_document(SnapshotDocument.SCENE_TARGETS, sorted(former_targets))
    return [error.description for error in find_scene_errors(context.config.scenes, context.snapshot)]


def _describe_unmatched_attributes(
    log: ResolvedLog, timelines: PartitionedTimelines, active_items: pa.ChunkedArray
) -> list[Text]:
    """Warn about attribute files that match no event, which usually means that the wrong column was taken as the id."""
    user_arrays = [partition.users for partition in timelines.partitions if partition.event_count]
    active_users = pa.chunked_array(user_arrays, pa.string())
    user_warning = Message("None of the {count:,} ids in the user files occurs in the log.")
    item_warning = Message("None of the {count:,} ids in the item files occurs in the log.")
    notes = []
    for role, attribute_ids, active_ids, warning in (
        ("user", log.population.attributes["user"], active_users, user_warning),
        ("item", log.item_attributes["item"], active_items, item_warning),
    ):
        if len(attribute_ids) and not pc.any(pc.is_in(attribute_ids, active_ids)).as_py():
            option = Option("columns", {role: "NAME"})
            hint = Message("Unless they are all new, specify the id column with {option}.", option=option)
            notes.append(join_sentences(warning.with_arguments(count=len(attribute_ids)), hint))
    return notes


def _write_identity_tables(context: BuildContext) -> None:
    population = context.get_result(RESOLVE_LOG).population
    context.snapshot.write_table(SnapshotTable.IDS, population.identity.ids)
    context.snapshot.write_table(SnapshotTable.LINKS, population.build_link_table())


def _has_users_and_items(context: BuildContext) -> bool:
    roles = context.get_result(RESOLVE_LOG).metadata.roles
    return roles >= {"user", "item"} and len(context.get_result(PARTITION_EVENTS).timelines.users) > 0


def _configure_model(context: BuildContext) -> Model[Any]:
    return configure_model(context.config.model, context.config.params)


def _build_training_set(context: BuildContext) -> Interactions:
    log = context.get_result(RESOLVE_LOG)
    interactions = build_training_set(log, context.get_result(PARTITION_EVENTS), context.directory.scratch_directory)
    items = context.snapshot.read_table(SnapshotTable.ITEMS)
    names = get_display_names(items)
    if interactions.tag_items.entry_count or names.null_count == len(names):
        return interactions
    item_titles = names.take(pc.index_in(interactions.items.ids, items["item"])).combine_chunks()
    return replace(interactions, item_titles=item_titles)


def _get_fitting_title(context: BuildContext) -> Text:
    return Message("Fitting {model}", model=context.get_result(CONFIGURE_MODEL).name)


def _fit_model(context: BuildContext) -> Model[Any]:
    model = context.get_result(CONFIGURE_MODEL)
    interactions = context.get_result(BUILD_TRAINING_SET)
    if isinstance(model, Auto):
        _fit_auto_model(context, model, interactions)
    else:
        model.fit_interactions(interactions, context.config.feedback)
    model.save(context.snapshot.model_path)
    return model


def _fit_auto_model(context: BuildContext, model: Auto, interactions: Interactions) -> None:
    """Fit `auto`, reusing its previous selection if allowed, and store the selection for later builds."""
    previous_selection = None
    if context.previous_snapshot and not context.force_reselect:
        previous_selection = context.previous_snapshot.read_document(SnapshotDocument.MODEL_SELECTION, ModelSelection)
    selection = model.reuse_selection(previous_selection).fit_interactions(interactions, context.config.feedback).choice

    # A build as of a past time must not replace a selection that was made on newer data.
    if previous_selection and context.explicit_as_of is not None:
        is_previous_newer = (previous_selection.log_end_us or 0) > (selection.log_end_us or 0)
        if is_previous_newer:
            selection = previous_selection
    context.snapshot.write_document(SnapshotDocument.MODEL_SELECTION, selection)


def _find_similar_users(context: BuildContext) -> None:
    users = context.get_result(PARTITION_EVENTS).timelines.users
    interactions = context.get_optional_result(BUILD_TRAINING_SET)
    write_relations(context.snapshot, users, interactions, context.get_result(LABEL_USERS).contacts)


def _write_manifest(context: BuildContext) -> Manifest:
    log = context.get_result(RESOLVE_LOG)
    timelines = context.get_result(PARTITION_EVENTS).timelines
    labeling = context.get_result(LABEL_USERS)
    items = context.get_result(PROFILE_ITEMS)
    model = context.get_optional_result(FIT_MODEL)
    metadata = labeling.metadata
    baseline = context.baseline_snapshot.manifest if context.baseline_snapshot else None
    manifest = Manifest(
        built_at=datetime.now(UTC),
        as_of=metadata.as_of,
        is_as_of_explicit=context.explicit_as_of is not None,
        timezone=context.config.timezone,
        import_ids=[record.import_id for record in context.store.imports],
        last_sequence=context.last_sequence,
        erasure_count=context.erasure_count,
        event_count=sum(partition.event_count for partition in timelines.partitions),
        later_event_count=log.later_event_count,
        user_count=len(timelines.users),
        item_count=items.item_count,
        roles=sorted(metadata.roles),
        actions=sorted(metadata.actions),
        rating_midpoint=metadata.rating_midpoint,
        first_day=metadata.first_day,
        last_day=metadata.last_day,
        data_gaps=metadata.data_gaps,
        horizon=labeling.definitions.horizon_days,
        horizon_source=labeling.definitions.horizon_source,
        suggested_horizon=labeling.definitions.suggested_horizon_days,
        retention_basis=labeling.definitions.retention_basis,
        recent_window_days=items.recent_window_days,
        model=model.name if model else None,
        params=model.params if model else {},
        selection_summary=model.choice.describe() if isinstance(model, Auto) else None,
        labels=labeling.label_names,
        unavailable_labels=labeling.unavailable_labels,
        baseline_time=(baseline.as_of or baseline.built_at) if baseline else None,
        notes=log.notes + labeling.notes + items.notes,
        fee_items=items.fee_items,
    )
    context.snapshot.write_document(SnapshotDocument.MANIFEST, manifest)
    return manifest


def _pin_definitions(context: BuildContext) -> None:
    pinned = context.get_result(LABEL_USERS).definitions.pinned
    if pinned != context.config.pinned:
        write_pinned_definitions(context.directory.path, pinned)


RESOLVE_LOG: BuildStage[ResolvedLog] = BuildStage(
    "resolve_log", _resolve_log, Message("Resolving identities"), start_fraction=0.0
)
PARTITION_EVENTS: BuildStage[PartitionedLog] = BuildStage(
    "partition_events", _partition_events, Message("Partitioning events by user"), start_fraction=0.125
)
ANALYZE_ITEM_TEXT: BuildStage[pa.Table | None] = BuildStage("analyze_item_text", _analyze_item_text)
LABEL_USERS: BuildStage[LabelingResult] = BuildStage(
    "label_users", _label_users, Message("Labeling users"), start_fraction=0.25
)
PROFILE_ITEMS: BuildStage[ItemProfilingResult] = BuildStage(
    "profile_items", _profile_items, Message("Profiling items"), start_fraction=0.5
)
WRITE_IDENTITIES: BuildStage[None] = BuildStage("write_identities", _write_identity_tables)
CONFIGURE_MODEL: BuildStage[Model[Any]] = BuildStage(
    "configure_model", _configure_model, is_applicable=_has_users_and_items
)
BUILD_TRAINING_SET: BuildStage[Interactions] = BuildStage(
    "build_training_set",
    _build_training_set,
    Message("Building the training set"),
    start_fraction=0.55,
    is_applicable=_has_users_and_items,
)
FIT_MODEL: BuildStage[Model[Any]] = BuildStage(
    "fit_model", _fit_model, _get_fitting_title, start_fraction=0.625, is_applicable=_has_users_and_items
)
FIND_SIMILAR_USERS: BuildStage[None] = BuildStage(
    "find_similar_users", _find_similar_users, Message("Finding similar users"), start_fraction=0.75
)
WRITE_MANIFEST: BuildStage[Manifest] = BuildStage("write_manifest", _write_manifest)
PIN_DEFINITIONS: BuildStage[None] = BuildStage("pin_definitions", _pin_definitions)

BUILD_STAGES: tuple[BuildStage[Any], ...] = (
    RESOLVE_LOG,
    PARTITION_EVENTS,
    ANALYZE_ITEM_TEXT,
    LABEL_USERS,
    PROFILE_ITEMS,
    WRITE_IDENTITIES,
    CONFIGURE_MODEL,
    BUILD_TRAINING_SET,
    FIT_MODEL,
    FIND_SIMILAR_USERS,
    WRITE_MANIFEST,
    PIN_DEFINITIONS,
)
