"""Maps the values of a log's action column to actions."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, Option, Text, join_lines, join_list
from limner.data.events.actions import ACTION_TITLES, infer_default_action
from limner.errors import InvalidInputError
from limner.io.columns import BoolArray, build_dictionary_array, to_bool_array
from limner.io.parsing.numbers import PAID_ROLES
from limner.io.parsing.rejects import RejectCollector
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.schema.roles import RoleMapping, create_column_option, sample_distinct_values
from limner.io.sources.source import RowSource

TRANSACTION_ROLES = ("order", "quantity", *PAID_ROLES)
"""The roles that make a row an order line."""

MAX_LISTED_VALUES = 12

_MISSING_ACTION = Message("missing action")


class ActionParser:
    """Resolves the action of each row, from the action column or else from the other roles.

    Args:
        source: The log.
        roles: Its roles.
        overrides: The actions of raw values that a source profile or the `actions` option declares.
        unknown_action: The action of values that nothing maps. Without it, or in a row with an amount, they are an
            error.
    """

    def __init__(
        self, source: RowSource, roles: RoleMapping, overrides: Mapping[str, str], unknown_action: str | None = None
    ) -> None:
        self._source_name = source.name
        self._roles = roles
        self._unknown_action = unknown_action
        self._observed_values = sample_distinct_values(source, roles.get("action", []))
        self._mapping = build_action_mapping(overrides, self._observed_values)
        self._default_action = "purchase" if roles.keys() & TRANSACTION_ROLES else infer_default_action(roles)

    @property
    def has_purchases(self) -> bool:
        """Whether the first batch has a row that is logged as a purchase."""
        if "action" not in self._roles:
            return self._default_action == "purchase"
        return "purchase" in map(self.map_value, self._observed_values)

    def map_value(self, raw_value: str) -> str | None:
        """Return the action of a raw value, or None if it is unknown."""
        return self._mapping.get(normalize_action_value(raw_value), self._unknown_action)

    def resolve_actions(self, columns: dict[str, pa.Array], rejects: RejectCollector) -> pa.Array:
        """Return the action of each row as a dictionary array, and reject the rows that lack one.

        Raises:
            InvalidInputError: If a value is unknown.
        """
        if "action" not in columns:
            codes = pa.array(np.zeros(len(rejects.is_rejected), np.int32))
            return build_dictionary_array(codes, pa.array([self._default_action]))

        raw_actions = columns["action"]
        keys = map(normalize_action_value, raw_actions.dictionary.to_pylist())
        actions = pa.array(list(map(self._mapping.get, keys)), pa.string())
        if actions.null_count:
            is_unmapped = to_bool_array(actions.is_null().take(raw_actions.indices)) & ~rejects.is_rejected
            if self._unknown_action:
                is_unmapped &= _find_rows_with_amounts(columns, len(is_unmapped))
                actions = actions.fill_null(self._unknown_action)
            if is_unmapped.any():
                raise self._create_unknown_values_error(sorted(raw_actions.filter(is_unmapped).unique().to_pylist()))
        if raw_actions.null_count:
            # A row without an item or an order, such as a login, needs no action and becomes "other".
            needs_action = np.zeros(len(raw_actions), bool)
            for role in columns.keys() & {"item", *TRANSACTION_ROLES}:
                needs_action |= to_bool_array(columns[role].is_valid())
            rejects.reject_rows(to_bool_array(raw_actions.is_null()) & needs_action, _MISSING_ACTION)
        null_code = len(actions)
        actions = pa.concat_arrays([actions, pa.nulls(1, pa.string())]).fill_null("other")
        return build_dictionary_array(raw_actions.indices.fill_null(null_code), actions)

    def describe_mapping(self) -> Text:
        """Describe the action of each value in the first batch, for the audit."""
        descriptions: list[Text] = []
        for raw_value in self._observed_values:
            if action := self.map_value(raw_value):
                description = Message("{value} is {action}", value=raw_value, action=ACTION_TITLES[action])
                descriptions.append(ACTION_TITLES[action] if raw_value == action else description)
        return join_list(descriptions)

    def get_notes(self) -> list[Text]:
        """Return the audit note on the default action, if the log has no action column."""
        if "action" in self._roles:
            return []
        action = ACTION_TITLES[self._default_action]
        if self._roles.keys() & {"quantity", *PAID_ROLES}:
            note = Message(
                'There is no action column, so each row is read as "{action}", '
                "or as a return if its quantity or amount is negative.",
                action=action,
            )
        else:
            note = Message('There is no action column, so each row is read as "{action}".', action=action)
        return [note]

    def _create_unknown_values_error(self, values: list[str]) -> InvalidInputError:
        # An unknown word may be the status of an unpaid order, so only an example for codes shows a purchase.
        are_codes = all(value.lstrip("-").isdecimal() for value in values)
        example = dict(zip(values, ("click", "purchase" if are_codes else "other"), strict=False))
        return InvalidInputError(
            Message(
                '{source}: column "{column}" contains values that map to no action: {values}.',
                source=self._source_name,
                column=self._roles["action"][0],
                values=list_values(values),
            ),
            hint=join_lines(
                Message(
                    "Specify the mapping, for example: {option}", option=Option("actions", example, is_example=True)
                ),
                Message('The action "other" counts only as activity.'),
                Message("If it is not an action column, specify {option}", option=create_column_option("action", "")),
            ),
            parameter="actions",
            value=values,
        )


def _find_rows_with_amounts(columns: dict[str, pa.Array], row_count: int) -> BoolArray:
    has_amount = np.zeros(row_count, bool)
    for role in columns.keys() & {"order_total", "amount", "list_amount"}:
        has_amount |= np.nan_to_num(np.asarray(columns[role])) != 0
    return has_amount


def list_values(values: list[str]) -> str:
    """Join the first `MAX_LISTED_VALUES` of `values` for a message."""
    listed_values = join_list(values[:MAX_LISTED_VALUES])
    return Message("{values} and more", values=listed_values) if len(values) > MAX_LISTED_VALUES else listed_values
