"""Summarizes rejected rows by reason, and fails an import that has too many."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

import pyarrow as pa

from limner.common.i18n import Message, Option, PluralMessage, Text, join_lines, join_list, join_words
from limner.data.identity.masking import mask_contact_details
from limner.errors import InvalidInputError
from limner.io.parsing.rejects import MAX_FOOTNOTE_ROWS, RejectedRow
from limner.io.reject_reasons import RejectCategory, RejectReason

MAX_REJECTED_FRACTION = 0.05

_MAX_LISTED_REASONS = 3


@dataclass(frozen=True)
class _ReasonGroup:
    """The rows whose reasons have the same `RejectReason.group_key`."""

    first_line_number: int
    first_reason: RejectReason
    row_count: int


@dataclass
class RejectSummary:
    """The number of rejected rows and the first example, for each kind of reason."""

    _groups: dict[Hashable, _ReasonGroup] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, rows: Iterable[RejectedRow]) -> RejectSummary:
        """Summarize rows that are in line order."""
        summary = cls()
        for row in rows:
            summary._add_group(_ReasonGroup(row.line_number, row.reason, row_count=1))
        return summary

    def merge_summary(self, later_summary: RejectSummary) -> None:
        """Add the rows of a later batch."""
        for group in later_summary._groups.values():
            self._add_group(group)

    def describe_rejects(self, source_name: str) -> Text:
        """Return a warning with the number of rejected rows and the most frequent reasons."""
        groups = list(self._groups.values())
        heading = PluralMessage(
            "{source}: {count:,} row was rejected.",
            "{source}: {count:,} rows were rejected.",
            source=source_name,
            count=sum(group.row_count for group in groups),
        )
        return join_lines(heading, *_describe_top_reasons(groups))

    def check_rejected_fraction(
        self, source_name: str, row_count: int, max_fraction: float = MAX_REJECTED_FRACTION
    ) -> None:
        """Raise if so many rows are invalid that the format was probably misinterpreted.

        Repeated headers, totals and the first `MAX_FOOTNOTE_ROWS` footnotes do not count.

        Raises:
            InvalidInputError: If more than `max_fraction` of the `row_count` rows are invalid.
        """
        groups = [
            group for group in self._groups.values() if group.first_reason.category is not RejectCategory.NOT_DATA
        ]
        invalid_count = sum(group.row_count for group in groups)
        footnote_count = sum(
            group.row_count for group in groups if group.first_reason.category is RejectCategory.FOOTNOTE
        )
        if invalid_count - min(footnote_count, MAX_FOOTNOTE_ROWS) <= max_fraction * row_count:
            return
        options = join_list([Option("columns"), Option("time_format"), Option("actions")], "or")
        raise InvalidInputError(
            Message(
                "{source}: {invalid_count:,} of {row_count:,} rows cannot be read, which is over {limit:.0%}, "
                "so nothing was imported.",
                source=source_name,
                invalid_count=invalid_count,
                row_count=row_count,
                limit=max_fraction,
            ),
            hint=join_lines(
                Message("The most frequent reasons:"),
                *_describe_top_reasons(groups),
                Message("Correct these rows, or specify their format with {options}.", options=options),
            ),
        )

    def _add_group(self, group: _ReasonGroup) -> None:
        key = group.first_reason.group_key
        if earlier_group := self._groups.get(key):
            group = replace(earlier_group, row_count=earlier_group.row_count + group.row_count)
        self._groups[key] = group


def _describe_top_reasons(groups: list[_ReasonGroup]) -> list[Text]:
    """Return an indented line for each of the largest groups."""
    lines = []
    for group in sorted(groups, key=lambda group: -group.row_count)[:_MAX_LISTED_REASONS]:
        line: Text = Message(
            "line {line}: {reason}", line=group.first_line_number, reason=_format_masked_reason(group.first_reason)
        )
        if group.row_count > 1:
            line = Message("{line} (and {count:,} more like it)", line=line, count=group.row_count - 1)
        lines.append(join_words(" ", line))
    return lines


def _format_masked_reason(reason: RejectReason) -> Message:
    """Fill in the template of `reason`, with email addresses and phone numbers masked."""
    arguments = {
        name: mask_contact_details(pa.array([value]))[0].as_py() if isinstance(value, str) else value
        for name, value in reason.arguments.items()
    }
    return reason.template.with_arguments(**arguments)
