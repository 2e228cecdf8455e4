"""Builds the models' training set: each partition is encoded separately, and the results are merged on disk."""

import uuid
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common import engines
from limner.common.engines.spill_buffer import SpillBuffer
from limner.common.i18n import Message
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.data.events.actions import ACTIONS
from limner.data.events.record import Events
from limner.data.interactions.dataset import FeedbackScale, Interactions, UserHistories
from limner.data.interactions.encoded_events import MODEL_INPUT_ROLES, EncodedEvents
from limner.data.interactions.event_matrix import EventMatrix
from limner.data.interactions.vocabulary import CodeArray, Vocabulary
from limner.data.timelines.partition import Timelines
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.kernels.event_ranges import NO_TIME
from limner.models import serialization
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.pipeline.stages.partitions import PartitionedLog

_ACTION_WEIGHTS = np.array([action.weight for action in ACTIONS.values()])


class _PartitionEvents(Events):
    """The events of one partition, which report the roles of the whole log so that all partitions are encoded alike."""

    def has_role(self, role: str) -> bool:
        return role in self.table.column_names


class _EncodingTask(NamedTuple):
    partition: Timelines
    user_attributes: pa.Table
    item_attributes: pa.Table | None


class _FeedbackSummary(NamedTuple):
    """The facts about one partition's feedback events that the shared `FeedbackScale` depends on.

    Attributes:
        positive_weights: The distinct action weights of the positive events.
        boundary_times_us: The first and the last feedback time, or nothing if no feedback has a timestamp.
    """

    positive_weights: set[float]
    boundary_times_us: list[int]


@dataclass(frozen=True)
class _MergedVocabulary:
    """The union of the partitions' vocabularies of one kind.

    Attributes:
        vocabulary: The union. Like its inputs it is sorted, so recoding keeps the columns of each CSR row sorted.
        code_maps: Per partition, the merged code of each local code. A final -1 maps the missing code -1 to itself.
    """

    vocabulary: Vocabulary
    code_maps: list[CodeArray]

    @classmethod
    def from_partitions(cls, vocabularies: list[Vocabulary]) -> "_MergedVocabulary":
        id_arrays = [vocabulary.ids for vocabulary in vocabularies]
        merged_vocabulary, codes = Vocabulary.encode_column(pa.chunked_array(id_arrays, pa.string()))
        split_points = np.cumsum([len(ids) for ids in id_arrays[:-1]])
        code_maps = [np.append(partition_codes, np.int32(-1)) for partition_codes in np.split(codes, split_points)]
        return cls(merged_vocabulary, code_maps)

    def concatenate_codes(self, local_code_arrays: list[NDArray[Any]]) -> CodeArray:
        """Convert each partition's local codes to merged codes, and concatenate them."""
        buffer = SpillBuffer(np.int32)
        for local_codes, code_map in zip(local_code_arrays, self.code_maps, strict=True):
            buffer.append_block(code_map[local_codes])
        return buffer.to_array()


def build_training_set(log: ResolvedLog, partitioned_log: PartitionedLog, scratch_directory: Path) -> Interactions:
    """Return the interactions of all users. The result does not depend on the number of partitions.

    Args:
        log: Provides the metadata, and the user and item attributes.
        partitioned_log: The partitioned events.
        scratch_directory: Where tasks write their partial results.
    """
    metadata = log.metadata
    roles = metadata.roles.intersection(MODEL_INPUT_ROLES) - {"title"}  # The item table provides the titles.
    partitions = partitioned_log.event_partitions
    item_attributes = log.create_events(pa.table({})).items

    def encode_partition(task: _EncodingTask, scale: FeedbackScale | None) -> Interactions:
        events = _PartitionEvents(
            task.partition.to_event_table(roles),
            metadata.timezone,
            metadata.feedback,
            users=task.user_attributes,
            items=task.item_attributes,
        )
        return EncodedEvents.from_events(events).to_interactions(scale)

    if len(partitions) == 1:
        return encode_partition(_EncodingTask(partitions[0], log.population.attributes, item_attributes), scale=None)

    # First pass: find the weight and time scale of the whole log, which every partition must be encoded with.
    engine = engines.get_current_engine()
    positive_weights: set[float] = set()
    boundary_times_us: list[int] = []
    for summary in engine.map_tasks(_summarize_feedback, partitions):
        if metadata.feedback == "signed":
            positive_weights |= summary.positive_weights
        boundary_times_us += summary.boundary_times_us
    shared_scale = FeedbackScale(
        rating_midpoint=metadata.rating_midpoint,
        unit_weight=min(positive_weights, default=1.0),
        end_time_us=max(boundary_times_us, default=None),
    )

    # Second pass: encode each partition to a file, which the driver memory-maps.
    def write_encoded_partition(task: _EncodingTask) -> Path:
        path = scratch_directory / uuid.uuid4().hex
        serialization.write_model_file(path, {}, encode_partition(task, shared_scale))
        return path

    user_tables = _split_user_attributes(log.population.attributes, partitioned_log.lower_bounds)
    tasks = [
        _EncodingTask(partition, user_table, item_attributes if index == 0 else None)  # One copy is enough.
        for index, (partition, user_table) in enumerate(zip(partitions, user_tables, strict=True))
    ]
    paths = engine.map_tasks(write_encoded_partition, tasks, Message("Building the training set"))
    datasets: list[Interactions] = [serialization.read_model_file(path).read_value("", Interactions) for path in paths]

    merged_scale = replace(
        shared_scale,
        has_varied_weights=len(positive_weights) > 1 or any(dataset.scale.has_varied_weights for dataset in datasets),
        has_repeatable_actions=any(dataset.scale.has_repeatable_actions for dataset in datasets),
    )
    time_span_us = max(boundary_times_us, default=0) - min(boundary_times_us, default=0)
    return _merge_datasets(datasets, merged_scale, max_age_days=time_span_us / MICROSECONDS_PER_DAY)


def _summarize_feedback(partition: Timelines) -> _FeedbackSummary:
    has_user = np.repeat(np.asarray(partition.users.is_valid()), np.diff(partition.offsets))
    signs = np.where(has_user, partition.columns["sign"], 0)  # Anonymous events are not feedback.
    is_action_used = np.bincount(partition.columns["action"][signs > 0], minlength=len(_ACTION_WEIGHTS)) > 0
    positive_weights = set(_ACTION_WEIGHTS[is_action_used].astype(float).tolist())

    times_us = partition.columns["time"][signs != 0] if "time" in partition.columns else np.empty(0, np.int64)
    times_us = times_us[times_us != NO_TIME]
    boundary_times_us = [int(times_us.min()), int(times_us.max())] if len(times_us) else []
    return _FeedbackSummary(positive_weights, boundary_times_us)


def _split_user_attributes(attributes: pa.Table, lower_bounds: list[str]) -> list[pa.Table]:
    """Return the rows in each partition's id range. They are copies, since pickling a slice includes all rows."""
    attributes = attributes.sort_by("user")
    split_points = [pc.sum(pc.less(attributes["user"], bound), min_count=0).as_py() for bound in lower_bounds[1:]]
    return [attributes.take(np.arange(start, stop)) for start, stop in pairwise([0, *split_points, len(attributes)])]


def _merge_datasets(datasets: list[Interactions], scale: FeedbackScale, max_age_days: float) -> Interactions:
    """Concatenate the partitions' users, recoding items, tags, attributes and topics to merged vocabularies.

    Args:
        datasets: The encoded partitions, in user id order.
        scale: The feedback scale of the whole log.
        max_age_days: The age given to the events of a partition that has no timestamps.
    """
    items = _MergedVocabulary.from_partitions([dataset.items for dataset in datasets])
    tags = _MergedVocabulary.from_partitions([dataset.tags for dataset in datasets])
    attributes = _MergedVocabulary.from_partitions([dataset.attributes for dataset in datasets])
    topics = _MergedVocabulary.from_partitions([dataset.topics for dataset in datasets])

    def stack_event_matrices(matrices: list[EventMatrix], columns: _MergedVocabulary) -> EventMatrix:
        event_counts = [matrix.events.entry_count for matrix in matrices]
        ages_days = _concatenate_optional_values([matrix.ages_days for matrix in matrices], event_counts, max_age_days)
        events = _stack_matrices([matrix.events for matrix in matrices], columns)
        return EventMatrix(events, ages_days, items.concatenate_codes([matrix.tagged_items for matrix in matrices]))

    histories = [dataset.histories for dataset in datasets]
    positive_items = _stack_matrices([history.positive_items for history in histories], items)
    if sum(history.seen_items.entry_count for history in histories) == positive_items.entry_count:
        seen_items = positive_items  # Positive items are a subset of seen items, so the matrices are equal.
    else:
        seen_items = _stack_matrices([history.seen_items for history in histories], items)
    merged_histories = UserHistories(
        positive_items=positive_items,
        seen_items=seen_items,
        tag_counts=_stack_matrices([history.tag_counts for history in histories], tags),
        attributes=_stack_matrices([history.attributes for history in histories], attributes),
        item_events=stack_event_matrices([history.item_events for history in histories], items),
        tag_events=stack_event_matrices([history.tag_events for history in histories], tags),
    )
    tag_items = _sum_matrices([dataset.tag_items for dataset in datasets], tags, items)
    item_topics = _sum_matrices([dataset.item_topics for dataset in datasets], items, topics)
    return Interactions(
        users=Vocabulary(pa.concat_arrays([dataset.users.ids for dataset in datasets])),
        histories=merged_histories,
        tag_items=tag_items,
        item_topics=item_topics.with_values(IMPLICIT_ONES),
        scale=scale,
        items=items.vocabulary,
        tags=tags.vocabulary,
        attributes=attributes.vocabulary,
        topics=topics.vocabulary,
    )


def _concatenate_optional_values(
    arrays: list[NDArray[np.float32]], lengths: list[int], default_value: float
) -> NDArray[np.float32]:
    """Concatenate arrays, expanding an empty one to `default_value` repeated. If all are empty, so is the result."""
    buffer = SpillBuffer(np.float32)
    if any(len(array) for array in arrays):
        for array, length in zip(arrays, lengths, strict=True):
            buffer.append_block(array if len(array) else np.full(length, default_value, np.float32))
    return buffer.to_array()


def _stack_matrices(matrices: list[CsrMatrix], columns: _MergedVocabulary) -> CsrMatrix:
    """Stack the partitions' matrices vertically, recoding their column indices."""
    row_lengths = np.concatenate([matrix.get_row_lengths() for matrix in matrices])
    offsets = np.append(0, row_lengths.cumsum())
    column_indices = columns.concatenate_codes([matrix.column_indices for matrix in matrices]).view(np.uint32)
    entry_counts = [matrix.entry_count for matrix in matrices]
    values = _concatenate_optional_values([matrix.values for matrix in matrices], entry_counts, default_value=1)
    return CsrMatrix(offsets, column_indices, values, len(columns.vocabulary))


def _sum_matrices(matrices: list[CsrMatrix], rows: _MergedVocabulary, columns: _MergedVocabulary) -> CsrMatrix:
    """Add the partitions' matrices element-wise, recoding their row and column indices."""
    from scipy.sparse import csr_array  # A build with one partition does not pay for this import.

    total: Any = csr_array((len(rows.vocabulary), len(columns.vocabulary)), dtype=np.float32)
    for matrix, row_map, column_map in zip(matrices, rows.code_maps, columns.code_maps, strict=True):
        coordinates = (row_map[matrix.get_row_indices()], column_map[matrix.column_indices])
        total += csr_array((matrix.get_explicit_values(), coordinates), total.shape)
    return CsrMatrix(
        total.indptr.astype(np.int64), total.indices.astype(np.uint32), total.data, len(columns.vocabulary)
    )
