"""The evidence on which questions about unused columns are based, and the form of a question."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Option, Text, join_lines
from limner.errors import InvalidInputError
from limner.io.columns import BoolArray, combine_chunks, find_present_values, flatten_to_text, sample_values
from limner.io.parsing.numbers import PAID_ROLES
from limner.io.schema.event_schema import EventSchema
from limner.io.schema.order_statuses import FALSE_WORDS, StatusResolver
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowSource

_ZERO_PATTERN = r"^\D*0[^1-9]*$"  # Also "$0.00" and "0000-00-00".


@dataclass(frozen=True)
class QuestionContext:
    """A log, as far as it has been interpreted.

    Attributes:
        schema: Its schema.
        resolver: Interprets statuses.
        is_counted: For each row of the first batch, whether no known status excludes it.
        map_action: Returns the action of a raw value of the action column.
    """

    schema: EventSchema
    resolver: StatusResolver
    is_counted: BoolArray
    map_action: Callable[[str], str | None]

    @property
    def source(self) -> RowSource:
        """The log."""
        return self.schema.sample.source

    @property
    def roles(self) -> RoleMapping:
        """The roles in use."""
        return self.schema.layout.roles

    @property
    def paid_role(self) -> str | None:
        """The role from which amounts are computed, if any."""
        return next((role for role in PAID_ROLES if role in self.roles), None)

    def is_declared(self, *roles: str) -> bool:
        """Return whether the user or a source profile has assigned any of `roles`, even to no column."""
        return not self.schema.declared_roles.keys().isdisjoint(roles)

    def get_counted_values(self, column: str) -> pa.Array:
        """Return a sample of the distinct values of `column` in the counted rows of the first batch."""
        values = self.source.first_table[column]
        if not self.is_counted.all():
            values = values.filter(self.is_counted)
        return sample_values(flatten_to_text(combine_chunks(values)).unique())

    def has_values_in_purchases(self, column: str) -> bool:
        """Return whether `column` has a value in a row of the first batch whose action is a purchase."""
        table = self.source.first_table
        actions = table[self.roles["action"][0]].filter(find_present_values(table[column]))
        return "purchase" in map(
            self.map_action, flatten_to_text(combine_chunks(actions)).unique().drop_null().to_pylist()
        )

    def get_nonzero_values(self, column: str) -> pa.Array:
        """Return the result of `get_counted_values` without zeros and false values."""
        values = self.get_counted_values(column)
        is_false = pc.is_in(pc.utf8_lower(values), pa.array(FALSE_WORDS))
        return values.filter(pc.invert(pc.or_(is_false, pc.match_substring_regex(values, _ZERO_PATTERN))))


def create_answer(**columns_by_role: str) -> Option:
    """Return the `columns` option that answers a question."""
    return Option("columns", columns_by_role)


def create_question(message: Text, *answers: Text) -> InvalidInputError:
    """Return the error that asks a question. Each of `answers` is one line of its hint, with one option."""
    return InvalidInputError(message, hint=join_lines(*answers), parameter="columns")
