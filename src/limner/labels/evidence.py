"""Formats the evidence that accompanies each label value in a profile.

An evidence template is a `str.format` string with two extensions: the format spec `# NOUN` prints a count followed by
the noun in singular or plural, and the spec of a list applies to each element.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from string import Formatter
from typing import Any

from limner.common.formatting import format_value
from limner.common.i18n import Message, join_clauses
from limner.labels.titles import get_value_title
from limner.storage.label_entries import LabelEntry

_IRREGULAR_PLURALS = {"person": "people"}  # Used by the templates in snapshots of earlier versions.


@dataclass(frozen=True)
class _FormattableValue:
    """A number, a date or a list of numbers that accepts the format specs of evidence templates."""

    value: Any

    def __format__(self, format_spec: str) -> str:
        elements = self.value if isinstance(self.value, list) else [self.value]
        return ", ".join(_format_scalar(element, format_spec) for element in elements)


def format_profile_evidence(
    entries: Iterable[LabelEntry], label_values: Mapping[str, Any], evidence_row: Mapping[str, Any]
) -> dict[str, str | None]:
    """Return the evidence text of each label that is known for one user.

    Args:
        entries: The labels to describe.
        label_values: The user's value of each label.
        evidence_row: The user's row of the evidence table, whose columns are named LABEL.FIELD.
    """
    fields_by_label: dict[str, dict[str, Any]] = defaultdict(dict)
    for column_name, value in evidence_row.items():
        label_name, _, field_name = column_name.partition(".")
        fields_by_label[label_name][field_name] = value
    return {
        entry.name: format_entry_evidence(entry, {**label_values, **fields_by_label[entry.name]})
        for entry in entries
        if label_values[entry.name] is not None
    }


def format_entry_evidence(entry: LabelEntry, fields: Mapping[str, Any]) -> str | None:
    """Fill in the evidence templates of `entry`. A clause with an unknown field is omitted; None if all are."""
    clauses: list[str] = []
    for template in entry.evidence:
        values = {name: fields.get(name) for name in get_template_fields(template)}
        if not all(map(_is_known, values.values())):
            continue
        arguments = {name: _to_argument(entry, value) for name, value in values.items()}
        if isinstance(template, Message):
            clauses.append(template.with_arguments(**arguments))
        else:
            clauses.append(template.format_map(arguments))
    if not clauses:
        return None
    return clauses[0] if len(clauses) == 1 else join_clauses(clauses)


@cache
def get_template_fields(template: str) -> tuple[str, ...]:
    """Return the field names of an evidence template, in order."""
    return tuple(field_name for _, field_name, _, _ in Formatter().parse(template) if field_name)


def _is_known(value: object) -> bool:
    return None not in value if isinstance(value, list) else value is not None


def _to_argument(entry: LabelEntry, value: object) -> object:
    sample = value[0] if isinstance(value, list) and value else value
    return get_value_title(entry, value) if isinstance(sample, str) else _FormattableValue(value)


def _format_scalar(value: Any, format_spec: str) -> str:
    if format_spec.startswith("#"):
        singular = format_spec.removeprefix("#").strip()
        noun = singular if value == 1 else _IRREGULAR_PLURALS.get(singular, f"{singular}s")
        return f"{value:,.0f} {noun}"
    if format_spec:
        return format(value, format_spec)
    text = format_value(value)
    return text.removesuffix(".00") if isinstance(value, float) else text
