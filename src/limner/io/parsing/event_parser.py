"""Parses the rows of an event log into events."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from limner.common.i18n import Message, Text
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import IDENTITY_ROLES
from limner.io.columns import (
    ParsedColumn,
    cast_to_text,
    combine_chunks,
    find_present_values,
    match_values,
    parse_categorical,
    to_bool_array,
)
from limner.io.parsing.actions import TRANSACTION_ROLES, ActionParser
from limner.io.parsing.currency_converter import CurrencyConverter
from limner.io.parsing.discounts import DISCOUNT_ROLES, DiscountParser
from limner.io.parsing.line_amounts import CHARGES_COLUMN, WEIGHT_ROLES, compute_line_amounts, compute_line_weights
from limner.io.parsing.numbers import CHARGE_ROLES, MAX_NUMERIC_VALUE, REFUND_ROLES, Float64Array, scale_numbers
from limner.io.parsing.order_index import OrderIndex
from limner.io.parsing.order_states import apply_order_states
from limner.io.parsing.parser import BatchParser, ColumnsByRole
from limner.io.parsing.rejects import Anomaly, RejectCollector
from limner.io.parsing.statuses import StatusParser, has_state
from limner.io.parsing.transactions import normalize_transactions
from limner.io.schema.event_roles import STATUS_ROLES
from limner.io.schema.event_schema import infer_event_schema
from limner.io.schema.order_keys import compute_positions, encode_keys
from limner.io.schema.order_statuses import EXCLUDING_STATES, StatusResolver
from limner.io.schema.questions.context import QuestionContext
from limner.io.schema.questions.unused_columns import check_unrecognized_amounts, check_unused_columns
from limner.io.sources.source import RowBatch, RowSource

_CONVERTED_COLUMNS = ("amount", "price", "refunded", CHARGES_COLUMN, *DISCOUNT_ROLES)

_MISSING_TIME = Message("missing time")
_MISSING_SUBJECT = Message("no user, item or order")
_AMOUNT_TOO_LARGE = Message("the amount exceeds {limit:,.0f}", limit=MAX_NUMERIC_VALUE)

_ROLE_DESCRIPTIONS: Mapping[str, Message] = {
    "order_total": Message("paid for the order, and allocated to its lines by their value"),
    "list_amount": Message("line amount before the discount"),
    "list_price": Message("unit price before the discount"),
    "refund": Message("deducted from the line amount"),
    "order_refund": Message("deducted from the order's amount"),
    "returned_quantity": Message("its fraction of the line amount is deducted"),
}

_ANOMALY_NOTES = {
    Anomaly.INVALID_CHARGE: Message('Values in column "{column}" that are not numbers, and are ignored: {count:,}.'),
    Anomaly.UNSTATED_REFUND: Message(
        "Partly refunded lines that count in full, as no refund amount is stated: {count:,}."
    ),
    Anomaly.FAILED_REFUND: Message("Failed or canceled refunds, which are not deducted: {count:,}."),
}


class EventParser(BatchParser):
    """Parses an event log: completes order lines, maps actions and statuses, and computes line amounts.

    Args:
        source: The log.
        options: The read options.
        timezone: The time zone of the workspace.
        workspace_currency: The currency of the amounts that the workspace already has, if it is known.

    Attributes:
        keeps_actions_encoded: Whether the `action` column of the result stays dictionary-encoded.
    """

    deferred_roles = (*DISCOUNT_ROLES, *STATUS_ROLES, "currency")
    context_roles = (*STATUS_ROLES, *CHARGE_ROLES, "currency")
    keeps_actions_encoded = False

    def __init__(
        self, source: RowSource, options: ReadOptions, timezone: str, workspace_currency: str | None = None
    ) -> None:
        schema = infer_event_schema(source, options)
        profile = schema.profile
        source = profile.source
        self.profile_title = profile.title or None
        self._layout = schema.layout
        options = replace(options, time_format=options.time_format or profile.time_format)
        super().__init__(source, self._layout.roles, options, timezone, profile.timezone)

        self._action_parser = ActionParser(
            source, self.roles, profile.actions | options.actions, profile.unknown_action
        )
        status_resolver = StatusResolver(options.actions, profile.statuses)
        self._status_parser = StatusParser(source, self.roles, status_resolver)
        self._discount_parser = DiscountParser(schema.discount_columns, self._resolve_decimal_mark)
        if self._action_parser.has_purchases:
            is_counted = ~has_state(self._status_parser.compute_states(source.first_table), EXCLUDING_STATES)
            check_unused_columns(QuestionContext(schema, status_resolver, is_counted, self._action_parser.map_value))
        else:
            is_counted = np.ones(len(source.first_table), bool)
            check_unrecognized_amounts(
                QuestionContext(schema, status_resolver, is_counted, self._action_parser.map_value)
            )
        self._currency_converter = CurrencyConverter(
            source, self.roles, options, workspace_currency, profile.currency, profile.minor_units
        )
        self._order_index: OrderIndex | None = None
        if self._layout.has_order_level_amounts or self._layout.filled_columns:
            self._order_index = OrderIndex(source, self._layout, self._compute_line_weights)

    @property
    def currency(self) -> str | None:
        """The currency of the parsed amounts, if it is known."""
        return self._currency_converter.currency

    def complete_rows(self, batch: RowBatch) -> RowBatch:
        """Copy order-level fields to the lines of their order that lack them."""
        return self._order_index.fill_order_fields(batch) if self._order_index else batch

    def finalize_columns(self, columns: ColumnsByRole, rejects: RejectCollector) -> None:
        """Derive each row's action, amount and discount, and reject rows without a time, an action or a subject."""
        batch = rejects.batch
        states = self._status_parser.compute_states(batch.table)
        if "time" in columns:
            # Some platforms give a time only to the orders that were paid.
            needs_time = ~has_state(states, EXCLUDING_STATES)
            rejects.reject_rows(to_bool_array(columns["time"].is_null()) & needs_time, _MISSING_TIME)
        columns["action"] = self._action_parser.resolve_actions(columns, rejects)
        subject_roles = [role for role in (*IDENTITY_ROLES, "item", *TRANSACTION_ROLES) if role in columns]
        lacks_subject = np.all([to_bool_array(columns[role].is_null()) for role in subject_roles], axis=0)
        rejects.reject_rows(lacks_subject, _MISSING_SUBJECT)
        if self.source.has_nested_lines and "event_id" in columns:
            columns["event_id"] = _create_line_event_ids(columns, batch)

        allocate_to_lines = self._order_index.create_allocator(batch) if self._order_index else np.asarray
        compute_line_amounts(columns, self._layout, allocate_to_lines, self._discount_parser, rejects)
        if self.roles.keys() & {*STATUS_ROLES, *REFUND_ROLES}:
            is_undecided = apply_order_states(columns, states, rejects)
            if is_undecided.any():
                raise self._status_parser.create_unknown_values_error(batch.table.filter(is_undecided))
        else:
            normalize_transactions(columns)
        factors = self._currency_converter.compute_factors(batch.table, ~rejects.is_rejected)
        if np.any(factors != 1):
            columns |= {name: scale_numbers(columns[name], factors) for name in _CONVERTED_COLUMNS if name in columns}

        if "time" in columns and columns["time"].null_count:
            is_canceled = match_values(columns["action"], ["cancelled"])
            rejects.reject_rows(to_bool_array(columns["time"].is_null()) & ~is_canceled, _MISSING_TIME)
        if not self.keeps_actions_encoded:
            columns["action"] = columns["action"].dictionary_decode()
        # A parsed number is within the limit, but a product or a sum may not be.
        if "amount" in columns and (len(self.roles.get("amount", [])) != 1 or np.any(factors != 1)):
            is_too_large = to_bool_array(pc.greater(pc.abs(columns["amount"]), MAX_NUMERIC_VALUE))
            rejects.reject_rows(is_too_large, _AMOUNT_TOO_LARGE)

    def describe_column(self, column: str, role: str | None) -> Text:
        """Describe how a column is interpreted, including the mapping of actions and statuses."""
        if role == "action":
            return self._action_parser.describe_mapping()
        if role in STATUS_ROLES:
            return self._status_parser.describe_column(column, role)
        if role in DISCOUNT_ROLES:
            return self._discount_parser.describe_role(role, self.anomaly_counts)
        if role in self._layout.included_charges:
            return Message("not spend, so deducted from the amount paid")
        if role in CHARGE_ROLES:
            return Message("not spend, and not part of the line amount")
        if role == "amount" and "order_total" in self.roles:
            return Message("the value of the line, by which the order total is allocated")
        if role == "price" and not self.roles.keys() & {"order_total", "amount", "list_amount"}:
            if "quantity" in self.roles:
                return Message("unit price; line amount = quantity × price")
            return Message("line amount")
        return _ROLE_DESCRIPTIONS.get(role or "") or self.describe_role(role)

    def get_notes(self) -> list[Text]:
        """Return the audit notes, including those on discounts, exchange rates and the default action."""
        notes = [
            *super().get_notes(),
            *self._discount_parser.get_notes(self.anomaly_counts),
            *self._currency_converter.get_notes(),
        ]
        for (anomaly, column), count in sorted(self.anomaly_counts.items(), key=lambda entry: entry[0][1]):
            if count and anomaly in _ANOMALY_NOTES:
                notes.append(_ANOMALY_NOTES[anomaly].with_arguments(column=column, count=count))
        return notes + self._action_parser.get_notes()

    def _parse_role(self, role: str, table: pa.Table) -> ParsedColumn:
        if role == "action":
            return parse_categorical(combine_chunks(table[self.roles[role][0]]))
        return super()._parse_role(role, table)

    def _compute_line_weights(self, table: pa.Table) -> Float64Array:
        parse_role = partial(self._parse_role, table=table)
        numbers = {role: np.asarray(parse_role(role).values) for role in WEIGHT_ROLES if role in self.roles}
        weights = compute_line_weights(numbers, self._layout, len(table))
        if "item" in self.roles:  # A row that only summarizes its order gets nothing, unless the order has no other.
            return np.where(find_present_values(table[self.roles["item"][0]]), weights, 0)
        return weights


def _create_line_event_ids(columns: ColumnsByRole, batch: RowBatch) -> pa.Array:
    """Give each nested line its own event id, which a retry of its record repeats.

    A purchase is identified by its order instead, since a reloaded confirmation page reports it with a new event id.
    """
    event_ids = columns["event_id"]
    if "order" in columns:
        order_ids = pc.binary_join_element_wise("order", columns["order"], ":")
        event_ids = pc.if_else(
            match_values(columns["action"], ["purchase"]), pc.coalesce(order_ids, event_ids), event_ids
        )
    positions = compute_positions(encode_keys(pa.array(batch.line_numbers)))
    numbered_ids = pc.binary_join_element_wise(event_ids, cast_to_text(pa.array(positions)), "#")
    return pc.if_else(positions > 0, numbered_ids, event_ids)
