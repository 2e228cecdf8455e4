"""The build stage that writes the per-user tables: labels, evidence, attributes, previous labels and relations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text
from limner.common.memory import release_memory
from limner.data.events.record import DERIVED_ROLES
from limner.data.interactions.dataset import Interactions
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.io.columns import combine_chunks
from limner.kernels.csr import CsrMatrix
from limner.labels.declared import add_declared_labels
from limner.labels.evaluator import LabelEvaluator
from limner.labels.facts.content import build_mean_share_table
from limner.labels.mined.clusters import ClusterState, fit_clusters
from limner.labels.mined.relations import build_contact_matrix, build_relation_table
from limner.labels.registry import BUILTIN_LABELS
from limner.pipeline.event_log.demographics import merge_demographics
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.pipeline.stages.items import build_item_table
from limner.pipeline.stages.user_attributes import build_attribute_tables, resolve_label_name_conflicts
from limner.storage.column_encoding import dictionary_encode_column
from limner.storage.config import WorkspaceConfig
from limner.storage.label_entries import GeneratedValues, LabelEntry
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Snapshot


@dataclass(frozen=True)
class UserLabeling:
    """The label evaluator of one build, with the users' attributes.

    Attributes:
        attributes: The imported attributes, with personal data masked.
        unmasked_attributes: The unmasked values of the masked columns.
    """

    evaluator: LabelEvaluator
    attributes: pa.Table
    unmasked_attributes: pa.Table

    @classmethod
    def from_log(
        cls,
        timelines: PartitionedTimelines,
        log: ResolvedLog,
        config: WorkspaceConfig,
        previous_snapshot: Snapshot | None,
    ) -> UserLabeling:
        """Prepare the built-in and declared labels, without computing them.

        `previous_snapshot` provides the clusters whose numbers are kept.
        """
        labels = add_declared_labels(BUILTIN_LABELS, config.labels)
        attributes, unmasked_attributes = build_attribute_tables(timelines.users, log.population)
        demographics = merge_demographics(timelines.users, attributes, log.log_demographics)
        # Demographic columns of the log become attributes too, so that rules can use their original names.
        for column in demographics.values():
            if column.name.casefold() not in map(str.casefold, attributes.column_names):
                attributes = attributes.append_column(column.name, column.values)
        superseded_names = [
            field for field, column in demographics.items() if field == column.name.casefold() and field in labels
        ]
        attributes = resolve_label_name_conflicts(attributes, labels, superseded_names)
        unmasked_attributes = resolve_label_name_conflicts(unmasked_attributes, labels, superseded_names)

        contacts = build_contact_matrix(timelines.users, *log.population.contacts.columns)
        roles = log.metadata.roles.union(demographics)
        if contacts.entry_count:
            roles |= {"contact"}
        if timelines.item_terms:
            roles = roles.union(DERIVED_ROLES)
        previous_clusters = None
        if previous_snapshot:
            previous_clusters = previous_snapshot.read_document(SnapshotDocument.CLUSTER_STATE, ClusterState)
        evaluator = LabelEvaluator(
            labels,
            timelines,
            replace(log.metadata, roles=roles),
            demographics=demographics,
            attributes=attributes,
            audiences=config.audiences,
            topic_renames=config.topics,
            get_items=cache(partial(build_item_table, timelines, log.metadata, None, log.item_attributes)),
            contacts=contacts,
            previous_clusters=previous_clusters,
        )
        return cls(evaluator, attributes, unmasked_attributes)

    def get_notes(self) -> list[Text]:
        """Return a note for each declared label that is unavailable, and the warnings of inferred attributes."""
        notes: list[Text] = [
            Message("The label {name} is unknown for all users: it needs {inputs}.", name=name, inputs=missing_inputs)
            for name, missing_inputs in self.evaluator.missing_inputs.items()
            if name not in BUILTIN_LABELS
        ]
        reports = self.evaluator.inference_reports.values()
        return notes + [report.warning for report in reports if report.is_accepted and report.warning]

    def write_tables(self, snapshot: Snapshot, baseline_snapshot: Snapshot | None) -> None:
        """Compute all labels, write them to `snapshot`, and free their values.

        Profiles report their changes since `baseline_snapshot`.
        """
        evaluator = self.evaluator
        evaluator.precompute_aggregates(evaluator.labels)
        snapshot.write_table(SnapshotTable.MEAN_TOPIC_SHARES, build_mean_share_table(evaluator))
        snapshot.write_table(SnapshotTable.UNMASKED_USER_COLUMNS, self.unmasked_attributes)
        snapshot.write_table(SnapshotTable.EVIDENCE, evaluator.build_evidence_table())
        reports = [evaluator.get_result(name).backtest_report for name in evaluator.labels]
        snapshot.write_document(SnapshotDocument.BACKTEST_REPORTS, [report for report in reports if report])
        if evaluator.inference_reports:
            snapshot.write_document(SnapshotDocument.INFERENCE_REPORTS, list(evaluator.inference_reports.values()))
        if cluster_state := self._select_cluster_state():
            snapshot.write_document(SnapshotDocument.CLUSTER_STATE, cluster_state)

        label_table = evaluator.build_label_table()
        evaluator.clear_cache()
        snapshot.write_table(SnapshotTable.USERS, _encode_columns(label_table, self.attributes))
        del label_table
        self._write_baseline_labels(snapshot, baseline_snapshot)
        release_memory()

    def _select_cluster_state(self) -> ClusterState | None:
        """Return the state for the next build. A build as of an earlier time must not replace a newer state."""
        previous_state: ClusterState | None = self.evaluator.previous_clusters
        if "cluster" in self.evaluator.missing_inputs:
            return previous_state
        state: ClusterState = self.evaluator[fit_clusters].state
        return previous_state if previous_state and previous_state.is_newer_than(state.as_of) else state

    def _write_baseline_labels(self, snapshot: Snapshot, baseline_snapshot: Snapshot | None) -> None:
        """Write the labels that the current users had in the baseline. `user` is null for a user who is new."""
        if baseline_snapshot is None:
            snapshot.write_table(SnapshotTable.BASELINE_LABELS, pa.table({}))
            return
        users = self.evaluator.timelines.users
        baseline_names = set(baseline_snapshot.manifest.labels)
        shared_names = [name for name in self.evaluator.labels if name in baseline_names]
        table = baseline_snapshot.read_table(SnapshotTable.USERS).select(["user", *shared_names])
        if not table["user"].equals(pa.chunked_array([users])):
            table = table.take(pc.index_in(users, table["user"]))
        table = _encode_columns(table)
        snapshot.write_table(SnapshotTable.BASELINE_LABELS, table)
        for entry in baseline_snapshot.read_document(SnapshotDocument.LABEL_ENTRIES, list[LabelEntry]) or ():
            if entry.name in shared_names:
                self.evaluator.add_generated_values(entry.name, _select_used_values(entry, table[entry.name]))


def write_relations(
    snapshot: Snapshot, users: pa.Array, interactions: Interactions | None, contacts: CsrMatrix
) -> None:
    """Write each user's contacts and nearest neighbors. This runs later, because it needs the training data."""
    snapshot.write_table(SnapshotTable.RELATIONS, build_relation_table(users, interactions, contacts))


def _select_used_values(entry: LabelEntry, column: pa.ChunkedArray) -> Iterator[GeneratedValues]:
    """Yield the generated values of `entry` that occur in `column`, so that they do not accumulate across builds."""
    if not entry.generated_values or entry.kind not in ("text", "list"):
        return
    elements = pc.list_flatten(column) if entry.kind == "list" else column
    used_values = set(elements.unique().to_pylist())
    for group in entry.generated_values:
        indices = [index for index, value in enumerate(group.values) if value in used_values]
        if indices:
            values = [group.values[index] for index in indices]
            counts = [group.counts[index] for index in indices] if group.counts else []
            yield GeneratedValues(group.message, values, counts)


def _encode_columns(*tables: pa.Table) -> pa.Table:
    """Return the columns of all `tables`, with text dictionary-encoded except for the user ids."""
    columns = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            columns[name] = column if name == "user" else dictionary_encode_column(combine_chunks(column))
    return pa.table(columns)
