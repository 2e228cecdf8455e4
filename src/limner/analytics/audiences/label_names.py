"""Resolves the label names and titles that users type to the columns of a snapshot."""

from collections.abc import Sequence

from limner.analytics.profiles.reader import ProfileReader
from limner.common.formatting import to_string_list
from limner.common.i18n import Command, Message, join_sentences
from limner.errors import InsufficientDataError, InvalidParameterError, suggest_nearest_name
from limner.labels.expressions.evaluator import resolve_label_name

LabelNames = str | Sequence[str]

_ALL_LABELS = "all"


def resolve_label_names(profiles: ProfileReader, labels: LabelNames | None) -> list[str]:
    """Return the distinct column names that `labels` refer to, in order.

    Args:
        profiles: The snapshot.
        labels: Names or titles of labels or attributes, or "all" for every available label.

    Raises:
        InvalidParameterError: If a name matches no label or attribute.
    """
    aliases = [] if labels is None else to_string_list(labels)
    if aliases == [_ALL_LABELS]:
        return [name for name, entry in profiles.label_entries.items() if not entry.missing_inputs]
    column_names = []
    for alias in aliases:
        column_name = resolve_label_name(profiles.column_names_by_alias, alias)
        if column_name is None:
            raise InvalidParameterError(
                Message('There is no label "{name}".', name=alias),
                hint=suggest_nearest_name(alias, profiles.column_names_by_alias),
                parameter="labels",
                value=alias,
            )
        column_names.append(column_name)
    return list(dict.fromkeys(column_names))


def resolve_breakdown_label(profiles: ProfileReader, alias: str) -> str:
    """Return the column name of the label or attribute `alias`, checking that users can be grouped by it.

    Raises:
        InvalidParameterError: If `alias` is not the name or title of exactly one label or attribute.
        InsufficientDataError: If the log lacks the inputs of the label.
    """
    if alias in (_ALL_LABELS, "user"):
        list_labels = Command("labels", cli="limner labels", python="Workspace.catalogue()")
        raise InvalidParameterError(
            Message('Users cannot be grouped by "{name}".', name=alias),
            hint=join_sentences(
                Message("Specify one label or attribute."),
                Message("To list the labels, use {command}.", command=list_labels),
            ),
            parameter="by",
            value=alias,
        )
    (column_name,) = resolve_label_names(profiles, alias)
    entry = profiles.label_entries.get(column_name)
    if entry and entry.missing_inputs:
        raise InsufficientDataError(
            Message(
                "{name} is unknown for all users, because it needs {inputs}.",
                name=column_name,
                inputs=entry.missing_inputs,
            ),
            hint=Message("Group by another label."),
            parameter="by",
            value=alias,
        )
    return column_name
