"""Builds labels from the declarations in `limner.toml`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, Text, join_clauses, join_list
from limner.data.events.filters import LABEL_FILTER_ROLES
from limner.errors import ConfigurationError, LimnerError, suggest_nearest_name
from limner.labels.base import (
    ContextInput,
    Float64Array,
    Label,
    LabelResult,
    LabelUnavailableError,
    create_declaration_error,
)
from limner.labels.binning import assign_bins, to_categorical
from limner.labels.declared_events import build_aggregate_label, build_prediction_label
from limner.labels.evaluator import LabelEvaluator
from limner.labels.expressions.evaluator import ExpressionContext, ExpressionEvaluator, validate_syntax
from limner.labels.expressions.nodes import ExpressionInputError
from limner.labels.inferred.declaration import build_inferred_label, build_probability_label
from limner.labels.python_label import build_python_label
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.label_entries import GeneratedValues

# For each configuration key that selects a type of label: the other keys that it allows.
_ALLOWED_KEYS = {
    "aggregate": ("of", "action", "days", *LABEL_FILTER_ROLES),
    "predict": ("days", *LABEL_FILTER_ROLES),
    "rule": (),
    "buckets": ("edges", "names"),
    "python": (),
    "infer": (),
}
_TYPE_SPECIFIC_KEYS = (*_ALLOWED_KEYS["aggregate"], *_ALLOWED_KEYS["buckets"])


def add_declared_labels(labels: Mapping[str, Label], declarations: Mapping[str, LabelDeclaration]) -> dict[str, Label]:
    """Return `labels` followed by the declared labels, each of which may use those before it.

    Raises:
        ConfigurationError: If a declaration is invalid.
    """
    all_labels = dict(labels)
    for name, declaration in declarations.items():
        try:
            all_labels[name] = build_declared_label(name, declaration, all_labels)
            if declaration.infer:
                probability_label = build_probability_label(all_labels[name])
                _validate_name(probability_label.name, all_labels)
                all_labels[probability_label.name] = probability_label
        except LimnerError as error:
            raise create_declaration_error(name, error) from None
    return all_labels


def build_declared_label(name: str, declaration: LabelDeclaration, previous_labels: Mapping[str, Label]) -> Label:
    """Return the label that `declaration` describes.

    Raises:
        LimnerError: If `name` or `declaration` is invalid.
    """
    _validate_name(name, previous_labels)
    _validate_keys(declaration)
    title = declaration.title or name
    base_label = Label(
        name=name,
        title=title,
        title_zh=declaration.title_zh or title,
        tier="fact",
        dimension=declaration.dimension,
        kind="number",
        definition="",
        compute=lambda: None,
        inputs={},
    )
    if declaration.rule:
        label = _build_rule_label(base_label, declaration.rule, list(previous_labels))
    elif declaration.predict:
        label = build_prediction_label(base_label, declaration)
    elif declaration.infer:
        label = build_inferred_label(base_label, declaration.infer, previous_labels)
    elif declaration.buckets:
        label = _build_bucket_label(base_label, declaration, previous_labels)
    elif declaration.python:
        label = build_python_label(base_label, declaration.python, list(previous_labels))
    else:
        label = build_aggregate_label(base_label, declaration)
    return replace(label, definition=declaration.definition or label.definition)


def _validate_name(name: str, previous_labels: Mapping[str, Label]) -> None:
    is_taken = name.casefold() in map(str.casefold, (*previous_labels, "user"))
    if is_taken or not re.fullmatch(r"[^\W\d]\w*", name):
        raise ConfigurationError(
            Message("The name must be unique, consist of letters, digits and _, and start with a letter."),
            parameter="name",
            value=name,
        )


def _validate_keys(declaration: LabelDeclaration) -> None:
    # The field names of a declaration are its configuration keys.
    label_types = [key for key in _ALLOWED_KEYS if getattr(declaration, key)]
    if len(label_types) != 1:
        raise ConfigurationError(Message("Specify exactly one of: {keys}.", keys=join_list(_ALLOWED_KEYS)))
    (label_type,) = label_types
    for key in _TYPE_SPECIFIC_KEYS:
        if getattr(declaration, key) and key not in _ALLOWED_KEYS[label_type]:
            message = Message('"{key}" cannot be combined with "{other}".', key=key, other=label_type)
            raise ConfigurationError(message, parameter=key, value=getattr(declaration, key))


def _build_rule_label(base_label: Label, rule_text: str, previous_label_names: list[str]) -> Label:
    validate_syntax(rule_text)
    return replace(
        base_label,
        kind="flag",
        definition=Message("Whether the user matches the rule: {rule}", rule=rule_text),
        compute=partial(_evaluate_rule, base_label.name, rule_text, previous_label_names),
        inputs={"evaluator": ContextInput.EVALUATOR},
    )


def _evaluate_rule(label_name: str, rule_text: str, label_names: list[str], evaluator: LabelEvaluator) -> pa.Array:
    """Evaluate a rule on the attributes and on the labels in `label_names`."""
    attributes = evaluator.attributes
    assert attributes is not None
    assert evaluator.get_items is not None
    metadata = evaluator.metadata

    def get_column(name: str) -> pa.Array:
        return evaluator.get_array(name) if name in label_names else attributes[name].combine_chunks()

    canonical_names = {evaluator.labels[name].title_zh: name for name in label_names}
    canonical_names |= {evaluator.labels[name].title: name for name in label_names}
    canonical_names |= {name: name for name in (*attributes.column_names, *label_names)}
    context = ExpressionContext(
        user_count=len(evaluator.timelines.users),
        canonical_names=canonical_names,
        get_column=get_column,
        get_entry=lambda name: evaluator.get_entry(name) if name in label_names else None,
        saved_audiences=evaluator.audiences,
        get_timelines=lambda: evaluator.timelines,
        get_items=evaluator.get_items,
        as_of=metadata.as_of,
        roles=metadata.roles,
        actions=metadata.actions,
        topic_renames=evaluator.topic_renames,
    )
    source = Message("limner.toml, invalid rule of [labels.{name}]", name=label_name)
    try:
        return ExpressionEvaluator(context)(rule_text, source)
    except ExpressionInputError as error:
        raise LabelUnavailableError(error.missing_inputs) from None


def _build_bucket_label(
    base_label: Label, declaration: LabelDeclaration, previous_labels: Mapping[str, Label]
) -> Label:
    source_label = _find_numeric_label(declaration.buckets or "", previous_labels)
    edges = declaration.edges
    ranges = _describe_bucket_ranges(edges)
    bucket_names = tuple(declaration.names or map(str, ranges))
    if len(bucket_names) != len(ranges) or len(set(bucket_names)) != len(ranges):
        message = Message(
            '{edge_count} edges make {bucket_count} buckets, so "names" needs {bucket_count} different names.',
            edge_count=len(edges),
            bucket_count=len(ranges),
        )
        raise ConfigurationError(message, parameter="names", value=declaration.names)
    default_names = () if declaration.names else tuple(GeneratedValues(title, [str(title)]) for title in ranges)

    def assign_buckets(values: Float64Array) -> LabelResult:
        return LabelResult(to_categorical(assign_bins(values, edges), bucket_names), generated_values=default_names)

    clauses = [
        bucket_range if name == bucket_range else Message("{bin} is {range}", bin=name, range=bucket_range)
        for name, bucket_range in zip(bucket_names, ranges, strict=True)
    ]
    return replace(
        base_label,
        tier=source_label.tier,
        kind="text",
        definition=Message("Buckets of {label}: {ranges}.", label=source_label.name, ranges=join_clauses(clauses)),
        compute=assign_buckets,
        inputs={"values": source_label.name},
        requirements=source_label.requirements,
        # `values` stays a placeholder, which is filled for each user.
        evidence=(Message("{label} is {values}", label=source_label.name, values="{values}"),),
        classes=bucket_names,
        depends_on_population=source_label.depends_on_population,
    )


def _find_numeric_label(name: str, labels: Mapping[str, Label]) -> Label:
    label = labels.get(name)
    if label is None or label.kind not in ("count", "number", "share"):
        raise ConfigurationError(
            Message('"{name}" is not a numeric label that is defined earlier.', name=name),
            hint=suggest_nearest_name(name, labels) if label is None else None,
            parameter="buckets",
            value=name,
        )
    return label


def _describe_bucket_ranges(edges: list[float]) -> list[Text]:
    """Return the range of each bucket. In English, these are also the default bucket names."""
    if not edges or not np.isfinite(edges).all() or any(low >= high for low, high in pairwise(edges)):
        message = Message('"edges" must be one or more numbers in ascending order.')
        raise ConfigurationError(message, parameter="edges", value=edges)
    edge_texts = [f"{edge:.12g}" for edge in edges]
    return [
        Message("under {high}", high=edge_texts[0]),
        *(Message("{low} to under {high}", low=low, high=high) for low, high in pairwise(edge_texts)),
        Message("{low} or more", low=edge_texts[-1]),
    ]
