"""Computes labels for all users, lazily and at most once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace as replace_fields

from limner.common.i18n import Text, join_words
from limner.data.timelines.aggregates import Aggregate, GroupedAggregate, ScalarAggregate
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.labels.base import (
    ContextInput,
    Float64Array,
    InputSource,
    Label,
    LabelResult,
    LabelUnavailableError,
    LogMetadata,
    get_input_sources,
    to_text,
)
from limner.labels.evidence import get_template_fields
from limner.storage.inference_reports import InferenceReport
from limner.storage.label_entries import NUMERIC_KINDS, GeneratedValues, LabelEntry, LabelKind

ARROW_TYPES: dict[LabelKind, pa.DataType] = {
    "count": pa.int64(),
    "number": pa.float64(),
    "share": pa.float64(),
    "date": pa.date32(),
    "flag": pa.bool_(),
    "text": pa.string(),
    "list": pa.list_(pa.string()),
    "items": pa.list_(pa.string()),
}

_VALUE_DECIMALS = 6


class LabelEvaluator:
    """Computes labels and their inputs on demand, and caches them. `evaluator[source]` returns the values of an input.

    Attributes:
        labels: The declarations, by name.
        missing_inputs: For each label found to be unavailable so far, what the log lacks.
        inference_reports: The model card of each inferred attribute that was computed so far, by label name.
        demographics: The `DemographicColumn` of each available demographic field.
        attributes: The users' imported attributes, which rule labels can test.
        audiences: The rule of each saved audience, which rule labels can refer to.
        topic_renames: The display name of a topic, by its derived name.
        get_items: Returns the item table, whose titles rule labels can refer to.
        contacts: The user-by-user `CsrMatrix` of the contacts file.
        previous_clusters: The `ClusterState` of the previous build, if any.
        mean_topic_shares: Stored population means from `build_mean_share_table`. If given, interests are computed
            against them, so that `timelines` can hold a single user.
    """

    def __init__(
        self,
        labels: Mapping[str, Label],
        timelines: PartitionedTimelines,
        metadata: LogMetadata,
        *,
        demographics: Mapping[str, Any] | None = None,
        attributes: pa.Table | None = None,
        audiences: Mapping[str, str] | None = None,
        topic_renames: Mapping[str, str] | None = None,
        get_items: Callable[[], pa.Table] | None = None,
        contacts: Any = None,
        previous_clusters: Any = None,
        mean_topic_shares: pa.Table | None = None,
    ) -> None:
        self.timelines = timelines
        self.metadata = metadata
        self.demographics = demographics or {}
        self.attributes = attributes
        self.audiences = audiences or {}
        self.topic_renames = topic_renames or {}
        self.get_items = get_items
        self.contacts = contacts
        self.previous_clusters = previous_clusters
        self.mean_topic_shares = mean_topic_shares
        self.labels: dict[str, Label] = {}
        self.missing_inputs: dict[str, Text] = {}
        self.inference_reports: dict[str, InferenceReport] = {}
        self._input_cache: dict[InputSource, Any] = {}
        self._results: dict[str, LabelResult] = {}
        self._entries: dict[str, LabelEntry] = {}
        # All unavailable labels share these arrays.
        self._get_null_array = cache(partial(pa.nulls, len(timelines.users)))
        self._get_nan_array = cache(partial(np.full, len(timelines.users), np.nan))
        for label in labels.values():
            self.add_label(label)

    def __getitem__(self, source: InputSource) -> Any:
        if isinstance(source, ContextInput):
            return self.metadata if source is ContextInput.METADATA else self
        if isinstance(source, str):
            return self.get_result(source).values
        if source not in self._input_cache:
            if isinstance(source, ScalarAggregate | GroupedAggregate):
                self.precompute_aggregates([source])
            else:
                self._input_cache[source] = self._call_with_inputs(source, get_input_sources(source))
        return self._input_cache[source]

    def add_label(self, label: Label) -> None:
        """Register `label`, without computing it."""
        self.labels[label.name] = label
        if missing_inputs := label.describe_missing_inputs(self.metadata):
            self.missing_inputs[label.name] = missing_inputs

    def precompute_aggregates(self, sources: Iterable[InputSource]) -> None:
        """Compute all aggregates that `sources` depend on, in one pass over the events."""
        aggregates = list(chain.from_iterable(map(self._iter_pending_aggregates, sources)))
        if aggregates:
            self._input_cache.update(self.timelines.compute_aggregates(aggregates, self.metadata.as_of).items())

    def get_result(self, name: str) -> LabelResult:
        """Return the result of a label. The values of an unavailable label are all unknown."""
        if name not in self._results:
            self._results[name] = self._compute_result(self.labels[name])
        return self._results[name]

    def require_result(self, name: str) -> LabelResult:
        """Return the result of a label that the calling label cannot do without.

        Raises:
            LabelUnavailableError: If the label is unavailable, with its missing inputs.
        """
        result = self.get_result(name)
        if name in self.missing_inputs:
            raise LabelUnavailableError(self.missing_inputs[name])
        return result

    def get_array(self, name: str) -> pa.Array:
        """Return the values of a label as an Arrow array. Text may be dictionary-encoded."""
        values = self.get_result(name).values
        kind = self.labels[name].kind
        if kind not in NUMERIC_KINDS:
            return values
        if name in self.missing_inputs:
            return self._get_null_array(ARROW_TYPES[kind])
        return to_date_array(values) if kind == "date" else _to_arrow(values).cast(ARROW_TYPES[kind])

    def build_label_table(self) -> pa.Table:
        """Return one row per user, with the column `user` and one column per label."""
        self.precompute_aggregates(self.labels)
        return pa.table({"user": self.timelines.users} | {name: self.get_array(name) for name in self.labels})

    def build_evidence_table(self) -> pa.Table:
        """Return one row per user, with a column LABEL.FIELD for each evidence field that is not itself a label."""
        columns = {}
        for name, label in self.labels.items():
            evidence = self.get_result(name).evidence
            if name in self.missing_inputs:
                continue
            for field_name in chain.from_iterable(map(get_template_fields, label.evidence)):
                source = label.inputs.get(field_name, field_name)
                if field_name in evidence:
                    columns[f"{name}.{field_name}"] = _to_arrow(evidence[field_name])
                elif source != field_name:
                    columns[f"{name}.{field_name}"] = _to_arrow(self[source])
        return pa.table(columns)

    def get_entry(self, name: str) -> LabelEntry:
        """Return the description of a label for a snapshot. This computes the label."""
        if name in self._entries:
            return self._entries[name]
        result = self.get_result(name)
        label = self.labels[name]
        return LabelEntry(
            name=label.name,
            title=label.title,
            title_zh=label.title_zh,
            tier=label.tier,
            dimension=label.dimension,
            kind=label.kind,
            definition=join_words(label.definition, result.note) if result.note else to_text(label.definition),
            evidence=tuple(map(to_text, label.evidence)),
            classes=result.classes or label.classes,
            missing_inputs=self.missing_inputs.get(name),
            generated_values=result.generated_values,
        )

    def add_generated_values(self, name: str, generated_values: Iterable[GeneratedValues]) -> None:
        """Make further stored values of a label translatable, such as those copied from the previous snapshot."""
        entry = self.get_entry(name)
        self._entries[name] = replace_fields(entry, generated_values=(*generated_values, *entry.generated_values))

    def clear_cache(self) -> None:
        """Free the per-user values, which would be recomputed on demand. The entries remain available."""
        self._entries = {name: self.get_entry(name) for name in self.labels}
        self._input_cache.clear()
        self._results.clear()

    def _compute_result(self, label: Label) -> LabelResult:
        is_numeric = label.kind in NUMERIC_KINDS
        unknown_values = self._get_nan_array() if is_numeric else self._get_null_array(ARROW_TYPES[label.kind])
        if label.name in self.missing_inputs:
            return LabelResult(unknown_values)
        try:
            output = self._call_with_inputs(label.compute, label.inputs)
        except LabelUnavailableError as error:
            self.missing_inputs[label.name] = to_text(error.missing_inputs)
            return LabelResult(unknown_values, backtest_report=error.backtest_report)
        result = output if isinstance(output, LabelResult) else LabelResult(output)
        if result.kind:
            label = replace(label, kind=result.kind)
            self.labels[label.name] = label
        if label.kind in ("number", "share"):
            # Rounding keeps floating-point noise from separating equal users. Adding 0.0 turns -0.0 into 0.0.
            result = replace(result, values=result.values.round(_VALUE_DECIMALS) + 0.0)
        return result

    def _call_with_inputs(self, function: Callable[..., Any], inputs: Mapping[str, InputSource]) -> Any:
        arguments = {name: self[source] for name, source in inputs.items()}
        with np.errstate(invalid="ignore", divide="ignore"):  # 0 / 0 is the normal way for a value to become unknown.
            return function(**arguments)

    def _iter_pending_aggregates(self, source: InputSource) -> Iterator[Aggregate]:
        if isinstance(source, ContextInput) or source in self._input_cache or source in self.missing_inputs:
            return
        if isinstance(source, ScalarAggregate | GroupedAggregate):
            yield source
            return
        inputs = self.labels[source].inputs if isinstance(source, str) else get_input_sources(source)
        for input_source in inputs.values():
            yield from self._iter_pending_aggregates(input_source)


EvaluatorInput = Annotated[LabelEvaluator, ContextInput.EVALUATOR]


def to_date_array(epoch_days: Float64Array) -> pa.Array:
    """Convert days since the Unix epoch to an Arrow date array, with null for NaN."""
    return _to_arrow(epoch_days).cast(pa.int32()).cast(pa.date32())


def _to_arrow(values: Any) -> pa.Array:
    return pa.array(values, mask=~np.isfinite(values)) if isinstance(values, np.ndarray) else values
