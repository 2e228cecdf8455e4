"""Combines the order, payment and after-sale statuses of each order line into one state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message, Option, Text, join_lines, join_list
from limner.errors import InvalidInputError
from limner.io.columns import BoolArray, combine_chunks, flatten_to_text, normalize_text
from limner.io.parsing.actions import MAX_LISTED_VALUES, list_values
from limner.io.parsing.numbers import REFUND_ROLES, assume_decimal_point, parse_numbers
from limner.io.schema.column_names import PAYMENT_STATUS_NAMES
from limner.io.schema.event_roles import STATUS_ROLES
from limner.io.schema.order_statuses import FALSE_WORDS, OrderState, StatusKind, StatusResolver
from limner.io.schema.roles import RoleMapping, create_column_option, find_candidate_columns
from limner.io.sources.source import RowSource

StateArray = NDArray[np.uint8]
"""An `OrderState` for each row."""

_NULL_TIME_PREFIX = "0000-00-00"  # MySQL's placeholder for a missing time.

_STATE_TEMPLATES = {
    OrderState.UNKNOWN: Message("{value} is not mapped"),
    OrderState.CANCELED: Message("{value} is canceled"),
    OrderState.UNPAID: Message("{value} is unpaid"),
    OrderState.REFUNDED: Message("{value} is refunded"),
    OrderState.PARTLY_REFUNDED: Message("{value} is partly refunded"),
}
_COUNTED_TEMPLATE = Message("{value} counts")


def has_state(states: StateArray, flags: OrderState) -> BoolArray:
    """Return which rows have any of `flags`."""
    return (states & np.uint8(flags)) > 0


@dataclass(frozen=True)
class _StatusColumn:
    """One column of a batch.

    Attributes:
        name: Its header.
        role: Its role.
        states_by_value: The state of each distinct value. A blank value is None.
        states: The state of each row.
    """

    name: str
    role: str
    states_by_value: dict[str | None, OrderState]
    states: StateArray


class StatusParser:
    """Parses the columns with one of `STATUS_ROLES`, and the words in a column of refund amounts."""

    def __init__(self, source: RowSource, roles: RoleMapping, resolver: StatusResolver) -> None:
        self._source = source
        self._resolver = resolver
        self._roles = {role: roles[role] for role in (*STATUS_ROLES, *REFUND_ROLES) if role in roles}

    def compute_states(self, table: pa.Table) -> StateArray:
        """Return the combined state of each raw row."""
        states = np.zeros(len(table), np.uint8)
        for column in self._parse_columns(table):
            states |= column.states
        return states

    def list_unknown_values(self, table: pa.Table) -> list[str]:
        """Return the statuses in `table` that have no known meaning."""
        return [value for column in self._parse_columns(table) for value in _get_unknown_values(column)]

    def create_unknown_values_error(self, table: pa.Table) -> InvalidInputError:
        """Return the error for the first column of `table` that has unknown statuses."""
        column = next(column for column in self._parse_columns(table) if _get_unknown_values(column))
        values = _get_unknown_values(column)
        other_columns = "+".join(name for name in self._roles[column.role] if name != column.name)
        return InvalidInputError(
            Message(
                '{source}: column "{column}" contains unknown order statuses: {values}.',
                source=self._source.name,
                column=column.name,
                values=list_values(values),
            ),
            hint=join_lines(
                Message(
                    "To leave out the orders with a status, specify for example {option}",
                    option=Option("actions", {values[0]: "cancelled"}, is_example=True),
                ),
                Message('Only a status that means that the buyer has paid takes the action "purchase" instead.'),
                Message(
                    "If it is not a status column, specify {option}",
                    option=create_column_option(column.role, other_columns),
                ),
            ),
            parameter="actions",
            value=values,
        )

    def describe_column(self, name: str, role: str) -> Text:
        """Describe how a column with one of `STATUS_ROLES` is interpreted, for the audit."""
        if role == "cancelled":
            return Message("a line with a time or a true value is canceled")
        if role == "paid":
            return Message("a line without a time or a true value is unpaid")
        states_by_value = self._parse_column(self._source.first_table, name, role).states_by_value
        descriptions = []
        for value, state in states_by_value.items():
            if value is not None:
                templates = (template for flag, template in _STATE_TEMPLATES.items() if flag in state)
                descriptions.append(next(templates, _COUNTED_TEMPLATE).with_arguments(value=value))
        return join_list(descriptions[:MAX_LISTED_VALUES])

    def _parse_columns(self, table: pa.Table) -> Iterator[_StatusColumn]:
        for role, names in self._roles.items():
            for name in names:
                yield self._parse_column(table, name, role)

    def _parse_column(self, table: pa.Table, name: str, role: str) -> _StatusColumn:
        encoded = pc.dictionary_encode(flatten_to_text(combine_chunks(table[name])), null_encoding="encode")
        text = normalize_text(encoded.dictionary)
        if role in REFUND_ROLES:
            text = pc.if_else(parse_numbers(text, assume_decimal_point).is_invalid, text, None)
        values = text.to_pylist()
        states_by_value = {value: self._resolve_value(value, name, role) for value in dict.fromkeys(values)}
        states = np.array([states_by_value[value] for value in values], np.uint8)
        return _StatusColumn(name, role, states_by_value, states[np.asarray(encoded.indices)])

    def _resolve_value(self, value: str | None, name: str, role: str) -> OrderState:
        if role in ("cancelled", "paid"):
            is_set = value is not None and value.lower() not in FALSE_WORDS and not value.startswith(_NULL_TIME_PREFIX)
            if role == "cancelled":
                return OrderState.CANCELED if is_set else OrderState.PURCHASED
            return OrderState.PURCHASED if is_set else OrderState.UNPAID
        if value is None:
            return OrderState.PURCHASED
        return self._resolver.resolve_status(value, _get_status_kind(name, role))


def _get_status_kind(name: str, role: str) -> StatusKind:
    if role != "status":
        return "refund"
    return "payment" if find_candidate_columns([name], (PAYMENT_STATUS_NAMES,)) else "order"


def _get_unknown_values(column: _StatusColumn) -> list[str]:
    return sorted(value for value, state in column.states_by_value.items() if value and state is OrderState.UNKNOWN)
