"""Turns the identifiers of labels, items, scenes, arms and rules into the text that pages show."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from limner.common.formatting import format_value
from limner.common.i18n import ContextMessage, Message, join_list, join_words
from limner.data.events.actions import ACTION_TITLES
from limner.data.events.ids import find_sorted_index
from limner.data.events.record import MULTI_VALUE_SEPARATOR, ROLE_TITLES
from limner.data.item_table import get_display_names, get_unique_name
from limner.labels.expressions.nodes import (
    AudienceReference,
    EventCondition,
    Expression,
    ExpressionSyntaxError,
    LabelCondition,
    LogicalExpression,
)
from limner.labels.expressions.parser import parse_expression
from limner.labels.titles import get_value_title
from limner.models import MODELS
from limner.storage.experiments import CONTROL_ARM
from limner.storage.label_entries import LabelEntry
from limner.workspace import Workspace

# Keyed by the value of the operator menu on the Audiences page.
OPERATOR_TITLES = {
    "=": ContextMessage("operator", "is"),
    "!=": ContextMessage("operator", "is not"),
    ">=": ContextMessage("operator", "is at least"),
    "<=": ContextMessage("operator", "is at most"),
    ">": ContextMessage("operator", "is greater than"),
    "<": ContextMessage("operator", "is less than"),
    "has": ContextMessage("operator", "includes"),
    "not has": ContextMessage("operator", "does not include"),
    "is known": ContextMessage("operator", "is known"),
    "is unknown": ContextMessage("operator", "is unknown"),
    "did": ContextMessage("operator", "did"),
    "did not": ContextMessage("operator", "did not"),
    "in it": ContextMessage("operator", "is a member"),
    "not in it": ContextMessage("operator", "is not a member"),
}
CONJUNCTION_TITLES = {"and": ContextMessage("operator", "and"), "or": ContextMessage("operator", "or")}
SCENE_TITLES = {
    "home": ContextMessage("scene", "Home page"),
    "hot": ContextMessage("scene", "Most popular"),
    "new": ContextMessage("scene", "New arrivals"),
    "welcome": ContextMessage("scene", "Welcome"),
    "buy-again": ContextMessage("scene", "Buy again"),
    "discover": ContextMessage("scene", "Discover"),
    "item": ContextMessage("scene", "Item page"),
    "cart": ContextMessage("scene", "Cart page"),
    "search": ContextMessage("scene", "Search results"),
    "win-back": ContextMessage("scene", "Win-back"),
}

_ARM_TITLES = {CONTROL_ARM: ContextMessage("arm", "Control group"), "treated": ContextMessage("arm", "Treatment group")}
_FREE_TEXT_KINDS = ("text", "list", "items")


class ItemCaption(NamedTuple):
    """An item's title, or its id if it has none, and its comma-separated categories."""

    name: str
    categories: str


class _UndescribableRuleError(Exception):
    """The rule has a form that the menus of the Audiences page cannot produce."""


class DisplayNames:
    """The display text of one request. Text from a log is returned unchanged, and Limner's own as `Text`."""

    def __init__(self, workspace: Workspace, locale: str) -> None:
        self._workspace = workspace
        self._locale = locale

    @cached_property
    def label_entries(self) -> dict[str, LabelEntry]:
        """The definitions of the latest build's labels, by name."""
        return {entry.name: entry for entry in self._workspace.entries()}

    def list_section_labels(self, section_name: str) -> list[LabelEntry]:
        """Return the labels of one profile section, which is a dimension of fact labels or another tier."""
        return [
            entry
            for entry in self.label_entries.values()
            if section_name == (entry.dimension if entry.tier == "fact" else entry.tier)
        ]

    def get_label_title(self, name: str) -> str:
        """Return the title of a label, or `name` itself for an attribute."""
        entry = self.label_entries.get(name)
        return entry.get_title(self._locale) if entry else name

    def format_label_value(self, name: str, value: Any) -> str:
        """Format a value of the label or attribute `name`. An already formatted value, such as a range, is kept."""
        entry = self.label_entries.get(name)
        if entry is None:
            return format_value(value)
        if entry.kind == "items" and value is not None:
            item_ids = value if isinstance(value, list) else [value]
            return join_list(self.get_item_caption(item_id).name for item_id in item_ids)
        return get_value_title(entry, value)

    def format_group_titles(self, name: str, values: Iterable[str | None]) -> list[str]:
        """Format the values of the label `name` that the groups of a breakdown stand for."""
        return [self.format_label_value(name, value) for value in values]

    def format_trait_value(self, name: str, value: str) -> str:
        """Format the value of a portrait row.

        A portrait mixes labels in one column, so an attribute's "yes" may have been restored as the message of a flag.
        """
        entry = self.label_entries.get(name)
        is_free_text = entry is None or entry.kind in _FREE_TEXT_KINDS
        return self.format_label_value(name, str(value) if is_free_text else value)

    def get_item_caption(self, item_id: str) -> ItemCaption:
        """Return the caption of an item, which need not be in the latest build."""
        row_index = find_sorted_index(self._items["item"], item_id)
        if row_index < 0:
            return ItemCaption(item_id, "")
        name = get_display_names(self._items)[row_index].as_py()
        categories = (self._items["category"][row_index].as_py() or "").replace(MULTI_VALUE_SEPARATOR, ", ")
        return ItemCaption(get_unique_name(self._items, row_index), "" if categories == name else categories)

    def format_scene(self, name: str) -> str:
        """Return a scene's name, preceded by its title if it is built in."""
        return _prepend_title(SCENE_TITLES.get(name), name)

    def format_arm(self, name: str) -> str:
        """Return an arm's name, preceded by its title if it is a default arm or a built-in scene."""
        return _prepend_title(_ARM_TITLES.get(name) or SCENE_TITLES.get(name), name)

    def format_model(self, name: str) -> str:
        """Return a model's name, preceded by its display name if it has one."""
        return _prepend_title(MODELS[name].display_name if name in MODELS else None, name)

    def get_model_description(self, name: str) -> str:
        """Return the one-line description of a model, or "" if it has none."""
        return (MODELS[name].description if name in MODELS else None) or ""

    def describe_rule(self, rule: str) -> str:
        """Return a rule in natural language if the menus could have produced it, and otherwise unchanged."""
        try:
            return self._describe_expression(parse_expression(rule))
        except (ExpressionSyntaxError, _UndescribableRuleError):
            return rule

    @cached_property
    def _items(self) -> pa.Table:
        return self._workspace.items()

    def _describe_expression(self, expression: Expression) -> str:
        match expression:
            case LogicalExpression("and", ()):  # The rule "everyone" is an empty conjunction.
                return Message("All users")
            case LogicalExpression("not", (LabelCondition(label, "known"),)):
                return join_words(self.get_label_title(label.text), OPERATOR_TITLES["is unknown"])
            case LogicalExpression("not", (EventCondition() as condition,)) if _is_simple_event_condition(condition):
                return _describe_event_condition(condition, is_negated=True)
            case LogicalExpression("not", (operand,)):
                return Message("not: {condition}", condition=self._describe_expression(operand))
            case LogicalExpression(
                "and", (LabelCondition(label, ">=", (low,)), LabelCondition(second_label, "<=", (high,)))
            ) if label.text == second_label.text:
                title = self.get_label_title(label.text)
                return Message("{label} is between {low} and {high}", label=title, low=low.text, high=high.text)
            case LogicalExpression(operator, (first, *others)) if all(map(_is_atomic, expression.operands)):
                phrases = [self._describe_expression(first)]
                for operand in others:
                    phrases += [CONJUNCTION_TITLES[operator], self._describe_expression(operand)]
                return join_words(*phrases)
            case AudienceReference(name):
                return f"@{name.text}"
            case EventCondition() if _is_simple_event_condition(expression):
                return _describe_event_condition(expression, is_negated=False)
            case LabelCondition():
                return self._describe_label_condition(expression)
        raise _UndescribableRuleError

    def _describe_label_condition(self, condition: LabelCondition) -> str:
        operator_title = OPERATOR_TITLES.get("is known" if condition.operator == "known" else condition.operator)
        if operator_title is None:
            raise _UndescribableRuleError
        name = condition.label.text
        values = join_list(self.format_label_value(name, value.text) for value in condition.values)
        return join_words(self.get_label_title(name), operator_title, values)


def describe_filter(role: str, is_substring: bool) -> str:
    """Return the phrase that precedes the values of an event filter, such as "title contains"."""
    if is_substring:
        return ContextMessage("event filter", "{role} contains", role=ROLE_TITLES[role])
    if role == "item":
        return ContextMessage("event filter", "id or title is")
    return ContextMessage("event filter", "{role} is", role=ROLE_TITLES[role])


def _prepend_title(title: str | None, name: str) -> str:
    """The name stays visible, because the API and an experiment's conclusion refer to it."""
    return join_words(title, "·", name) if title else name


def _is_atomic(expression: Expression) -> bool:
    """Return whether the description of `expression` is unambiguous without parentheses."""
    match expression:
        case LogicalExpression("not", (EventCondition() | LabelCondition(_, "known"),)):
            return True
    return not isinstance(expression, LogicalExpression)


def _is_simple_event_condition(condition: EventCondition) -> bool:
    """Return whether `condition` has no bounds on the number of events."""
    return (condition.min_count, condition.max_count) == (1, math.inf)


def _describe_event_condition(condition: EventCondition, is_negated: bool) -> str:
    if is_negated:
        template = (
            Message("did not {action} in the last {days} days") if condition.days else Message("did not {action}")
        )
    else:
        template = Message("did {action} in the last {days} days") if condition.days else Message("did {action}")
    action = condition.action.text
    description = template.with_arguments(action=ACTION_TITLES.get(action, action), days=condition.days)
    if condition.column is None:
        return description
    return ContextMessage(
        "event filter",
        "{condition} ({test} {values})",
        condition=description,
        test=describe_filter(condition.column.text, condition.is_substring),
        values=join_list((value.text for value in condition.values), "or"),
    )
