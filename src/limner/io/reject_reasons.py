"""Describes why a row was rejected, in a form that is cheap to create per row and can be translated later."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from limner.common.i18n import Message


class RejectCategory(Enum):
    """Whether a rejected row counts toward the limit on rejected rows."""

    INVALID = auto()
    """A data row that cannot be parsed. It always counts."""
    FOOTNOTE = auto()
    """A row with a single value, such as an export date below the table. The first few do not count."""
    NOT_DATA = auto()
    """A repeated header or a totals row. It never counts."""


@dataclass(frozen=True, slots=True)
class RejectReason:
    """The reason for rejecting one row.

    Attributes:
        template: A lowercase clause. Its placeholders, if `arguments` is not empty, are still unfilled.
        arguments: The values of the placeholders. `column` is the name of the column at fault.
        category: Whether the row counts toward the limit on rejected rows.
    """

    template: Message
    arguments: Mapping[str, object] = field(default_factory=dict)
    category: RejectCategory = RejectCategory.INVALID

    @property
    def group_key(self) -> tuple[str, object, RejectCategory]:
        """A key that is equal for reasons that differ only in the invalid value."""
        return self.template, self.arguments.get("column"), self.category

    def format_english(self) -> str:
        """Return the reason as `rejects.csv` stores it."""
        return self.template.format_map(self.arguments) if self.arguments else str(self.template)
