"""The audit of an import: how each column was interpreted, and what happened to each row."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from limner.common.i18n import ContextMessage, Text

MICROS_PER_CURRENCY_UNIT = 1_000_000
"""Money is summed in integer millionths, so totals are exact and independent of row order."""

_MONEY_DECIMAL_DIGITS = 6

OUTCOME_TITLES = {
    "read": ContextMessage("import outcome", "read"),
    "used": ContextMessage("import outcome", "used"),
    "anonymous": ContextMessage("import outcome", "anonymous"),
    "excluded": ContextMessage("import outcome", "excluded"),
    "already there": ContextMessage("import outcome", "already there"),
    "rejected": ContextMessage("import outcome", "rejected"),
    "shipping and tax": ContextMessage("import outcome", "shipping and tax"),
}
"""The translatable name of each key of `ImportAudit.get_totals_by_outcome`."""

RemovalOutcome = Literal["excluded", "already_there"]
"""The outcomes to which rows can move after they have been parsed."""


class ColumnInterpretation(Struct, frozen=True):
    """How one source column was read.

    Attributes:
        column: The header of the column.
        role: The role of the column, or None if it is kept as context.
        description: How its values were parsed.
    """

    column: str = field(name="column")
    role: str | None = field(name="role")
    description: Text = field(name="how")


class RowTotals(Struct, frozen=True):
    """A number of rows and their net amount, which is purchases minus returns."""

    row_count: int = field(name="rows", default=0)
    net_amount: float = field(name="money", default=0.0)

    def __add__(self, other: RowTotals) -> RowTotals:
        net_amount = round(self.net_amount + other.net_amount, _MONEY_DECIMAL_DIGITS)
        return RowTotals(self.row_count + other.row_count, net_amount)

    def __sub__(self, other: RowTotals) -> RowTotals:
        return self + RowTotals(-other.row_count, -other.net_amount)


class ImportAudit(Struct, frozen=True):
    """The reconciliation of one import: read = used + anonymous + excluded + already_there + rejected.

    The equation holds for both row counts and amounts.

    Attributes:
        source: The name of the source.
        layout: A description of its format.
        columns: The interpretation of each source column.
        read: All rows of the source.
        used: The imported rows that have a user.
        anonymous: The imported rows that have no user.
        excluded: The rows left out deliberately, for example by an item exclusion rule.
        already_there: The rows that duplicate those of another export.
        rejected: The rows that could not be parsed.
        notes: Warnings and assumptions to show to the user.
        shipping_and_tax: What the orders that count paid besides their goods. It is not spend, and not part of `read`.
        currency: The currency of the amounts, if the source or the workspace states one.
        source_profile: The title of the source profile that was used, if any.
    """

    source: Text = field(name="source")
    layout: Text = field(name="layout")
    columns: list[ColumnInterpretation] = field(name="columns")
    read: RowTotals = field(name="read")
    used: RowTotals = field(name="used")
    anonymous: RowTotals = field(name="anonymous")
    excluded: RowTotals = field(name="excluded")
    already_there: RowTotals = field(name="already_there")
    rejected: RowTotals = field(name="rejected")
    notes: list[Text] = field(name="notes")
    shipping_and_tax: RowTotals = field(name="shipping_and_tax", default=RowTotals())
    currency: str | None = field(name="currency", default=None)
    source_profile: str | None = field(name="source_profile", default=None)

    def reclassify_rows(self, used: RowTotals, anonymous: RowTotals, outcome: RemovalOutcome) -> ImportAudit:
        """Return a copy with the new totals `used` and `anonymous`, and with the difference added to `outcome`."""
        removed = self.used + self.anonymous - used - anonymous
        if outcome == "excluded":
            return replace(self, used=used, anonymous=anonymous, excluded=self.excluded + removed)
        return replace(self, used=used, anonymous=anonymous, already_there=self.already_there + removed)

    def with_notes(self, *notes: Text) -> ImportAudit:
        """Return a copy with `notes` appended."""
        return replace(self, notes=[*self.notes, *notes])

    def get_totals_by_outcome(self) -> dict[str, RowTotals]:
        """Return the totals by outcome, in the order of the audit table, followed by any shipping and tax."""
        totals_by_outcome = {
            "read": self.read,
            "used": self.used,
            "anonymous": self.anonymous,
            "excluded": self.excluded,
            "already there": self.already_there,
            "rejected": self.rejected,
        }
        if self.shipping_and_tax.row_count:
            totals_by_outcome["shipping and tax"] = self.shipping_and_tax
        return totals_by_outcome
