"""Evaluates rules in three-valued logic: an unknown value satisfies neither a condition nor its negation."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial, reduce
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Command, Message, join_list, join_sentences
from limner.data.events.actions import ACTION_TITLES, ACTIONS
from limner.data.events.filters import describe_events
from limner.data.events.record import DERIVED_ROLES, ROLE_TITLES, TOPIC_ROLES
from limner.data.timelines.aggregates import ACTIVITY_EVENTS
from limner.errors import suggest_nearest_name
from limner.labels.expressions.comparison import ARROW_COMPARISONS, compare_columns, evaluate_comparison
from limner.labels.expressions.nodes import (
    AudienceReference,
    EventCondition,
    Expression,
    ExpressionSyntaxError,
    LabelCondition,
    Lexeme,
    LogicalExpression,
    iter_leaves,
    parse_number,
)
from limner.labels.expressions.parser import MAX_CONDITIONS, MAX_NESTING_DEPTH, parse_expression
from limner.labels.expressions.unknown_values import UnknownValueChecker
from limner.labels.expressions.value_matcher import ValueMatcher
from limner.labels.expressions.vocabulary import (
    CHINESE_RENDERER,
    check_classes,
    create_value_title_lookup,
    get_item_titles,
    get_item_titles_or_ids,
    list_catalog_terms,
)
from limner.labels.requirements import TIMES, TOPIC_REQUIREMENTS, describe_event_role
from limner.labels.titles import list_titled_values
from limner.storage.label_entries import LabelEntry

if TYPE_CHECKING:
    from limner.data.timelines.partitioned import PartitionedTimelines

logger = logging.getLogger(__name__)

_MAX_SAVED_AUDIENCE_DEPTH = 8
_TERM_ROLES = (*TOPIC_ROLES, "payment", "campaign")
_TOPIC_LABELS = ("topic_interests", "top_topics")
_CATEGORY_OR_TOPIC_LABELS = ("interests", "purchase_preference")
_DEFAULT_SOURCE = Message("Invalid rule")


@dataclass(frozen=True)
class ExpressionContext:
    """The data that rules are evaluated on.

    Attributes:
        canonical_names: Maps each name or title of a label or an attribute to its name.
        get_column: Returns the values of a label or an attribute.
        get_entry: Returns the entry of a label, or None for an attribute.
        saved_audiences: The rule of each saved audience.
        get_timelines: Returns the events. Only event conditions call it.
        get_items: Returns the item table, for the titles and topics of items.
        roles: The roles that the log has.
        actions: The actions that the log has.
        topic_renames: The display name of a topic, by its derived name. A rule may use either.
        has_pending_erasure: Whether the events and items may hold values of an erased user, which no hint may quote.
        matcher_cache: Matchers, created on demand. They stay valid as long as the columns do.
    """

    user_count: int
    canonical_names: Mapping[str, str]
    get_column: Callable[[str], pa.Array]
    get_entry: Callable[[str], LabelEntry | None]
    saved_audiences: Mapping[str, str]
    get_timelines: Callable[[], PartitionedTimelines]
    get_items: Callable[[], pa.Table]
    as_of: datetime | None
    roles: Collection[str]
    actions: Collection[str]
    topic_renames: Mapping[str, str] = field(default_factory=dict)
    has_pending_erasure: bool = False
    matcher_cache: dict[object, ValueMatcher] = field(default_factory=dict)


@dataclass
class ExpressionEvaluator:
    """Evaluates a rule, and records what it refers to.

    Attributes:
        is_stored: Whether the rule was accepted earlier, so that a value that has since disappeared is no error. That
            is always true of the saved audiences that the rule refers to.
        referenced_labels: The labels and attributes that were tested.
        referenced_values: The text literals that were searched for, except user ids.
    """

    context: ExpressionContext
    is_stored: bool = True
    referenced_labels: list[str] = field(default_factory=list)
    referenced_values: list[str] = field(default_factory=list)
    _audience_results: dict[str, pa.Array] = field(default_factory=dict)
    _audiences_in_progress: set[str] = field(default_factory=set)
    _condition_count: int = 0
    _value_checker: UnknownValueChecker = field(default_factory=UnknownValueChecker)

    def __call__(self, rule_text: str, source: str = _DEFAULT_SOURCE, depth: int = 0) -> pa.Array:
        """Return true, false or null (unknown) for each user.

        Args:
            rule_text: The rule.
            source: The start of an error message, which says where the rule comes from.
            depth: The nesting depth at which a saved audience is referenced.

        Raises:
            InvalidParameterError: If the rule is invalid.
            ExpressionInputError: If the log lacks the data that the rule tests.
        """
        with _convert_syntax_errors(rule_text, source):
            expression = parse_expression(rule_text)
            self._condition_count += sum(not isinstance(leaf, AudienceReference) for leaf in iter_leaves(expression))
            if self._condition_count > MAX_CONDITIONS:
                cause = Message(
                    "including the saved audiences that it uses, it has more than {count} conditions.",
                    count=MAX_CONDITIONS,
                )
                raise ExpressionSyntaxError(position=0, cause=cause)
            matches = self._evaluate_node(expression, depth)
            if not self._audiences_in_progress:
                self._value_checker.report_errors(matches)
            return matches

    def _evaluate_node(self, node: Expression, depth: int) -> pa.Array:
        if depth > MAX_NESTING_DEPTH:
            cause = Message(
                "including the audiences that use it, it is nested more than {depth} levels deep.",
                depth=MAX_NESTING_DEPTH,
            )
            raise ExpressionSyntaxError(position=0, cause=cause)
        match node:
            case LogicalExpression("not", (operand,)):
                return pc.invert(self._evaluate_node(operand, depth + 1))
            case LogicalExpression(operator, operands):
                if not operands:
                    return pa.repeat(True, self.context.user_count)
                results = [self._evaluate_node(operand, depth + 1) for operand in operands]
                return reduce(pc.and_kleene if operator == "and" else pc.or_kleene, results)
            case LabelCondition():
                return self._evaluate_label_condition(node)
            case EventCondition():
                return self._evaluate_event_condition(node)
            case AudienceReference(name):
                return self._evaluate_saved_audience(name, depth)

    def _evaluate_label_condition(self, condition: LabelCondition) -> pa.Array:
        name = self._resolve_name(condition.label)
        column = self._load_column(name, condition.label, must_be_available=condition.operator != "known")
        entry = self.context.get_entry(name)
        kind = entry.kind if entry else "text"
        condition = replace(condition, label=replace(condition.label, text=name))
        if name == "gender" and entry and condition.operator in ("=", "!=", "in"):
            condition = replace(condition, values=_normalize_genders(condition.values))

        if kind in ("text", "list", "items"):
            if name != "user":
                self.referenced_values += [literal.text for literal in condition.values]
        elif condition.operator in ARROW_COMPARISONS and self._is_label_reference(condition.values[0], kind):
            other_label = condition.values[0]
            return compare_columns(condition, column, self._load_column(self._resolve_name(other_label), other_label))
        if kind == "share" and condition.values:
            _warn_about_missing_percent_sign(name, condition.values[0])

        return evaluate_comparison(condition, column, partial(self._match_label_values, condition, entry))

    def _match_label_values(
        self, condition: LabelCondition, entry: LabelEntry | None, distinct_values: pa.Array
    ) -> NDArray[np.bool_]:
        """Return which of the `distinct_values` of a label or an attribute match a literal of `condition`."""
        name = condition.label.text
        kind = entry.kind if entry else "text"
        is_substring = condition.operator == "contains"
        is_multi_valued = condition.operator == "has" and kind == "text"
        if kind == "items":
            matcher = self._create_item_matcher(distinct_values)
        else:
            matcher = ValueMatcher(distinct_values, name == "user", is_multi_valued, create_value_title_lookup(entry))
        matcher = self.context.matcher_cache.setdefault((name, is_multi_valued), matcher)
        has_topics = name in _TOPIC_LABELS or (
            name in _CATEGORY_OR_TOPIC_LABELS and "category" not in self.context.roles
        )
        aliases = self.context.topic_renames if has_topics else None
        matches, is_present = matcher.match_literals(condition.values, is_substring, aliases)
        if is_present.all():
            return matches
        if entry and entry.classes and (self._is_strict or not is_substring):
            check_classes(condition, entry)
            return matches

        def list_matchers() -> list[ValueMatcher]:
            if name == "user":  # A list of ids may include some that have no profile, and a hint must not quote ids.
                return []
            if kind == "items":
                return [matcher, self._get_catalog_matcher("item")]
            matchers = [matcher]
            if entry and (titled_values := list_titled_values(name)):
                matchers.append(ValueMatcher(pa.array(titled_values), get_titles=create_value_title_lookup(entry)))
            if entry and entry.dimension != "who":
                derived_roles = [role for role in DERIVED_ROLES if role in self.context.roles]
                matchers += map(self._get_catalog_matcher, (*_TERM_ROLES, *derived_roles))
            return matchers

        # Any number is a valid value of an attribute, which is stored as text.
        absent_literals = [
            literal for literal in compress(condition.values, ~is_present) if entry or literal.kind != "number"
        ]
        self._value_checker.check_literals(
            name,
            absent_literals,
            list_matchers,
            is_substring=is_substring,
            is_strict=self._is_strict and name != "user",
        )
        return matches

    @property
    def _is_strict(self) -> bool:
        return not self.is_stored and not self._audiences_in_progress

    def _create_item_matcher(self, item_ids: pa.Array) -> ValueMatcher:
        return ValueMatcher(item_ids, is_exact=True, get_titles=partial(get_item_titles, self.context.get_items()))

    def _get_catalog_matcher(self, role: str) -> ValueMatcher:
        """Return a matcher over all values of `role` in the events and the item files."""
        if self.context.has_pending_erasure:
            return ValueMatcher(pa.array([], pa.string()))
        cache = self.context.matcher_cache
        key = ("catalog", role)
        if key not in cache:
            terms = list_catalog_terms(self.context.get_items(), self.context.get_timelines(), role)
            cache[key] = self._create_role_matcher(role, terms)
        return cache[key]

    def _create_role_matcher(self, role: str, values: pa.Array) -> ValueMatcher:
        if role == "item":
            return self._create_item_matcher(values)
        return ValueMatcher(values, is_multi_valued=role != "title")

    def _is_label_reference(self, value: Lexeme, kind: str) -> bool:
        """Return whether to treat a bare word as a label, even a misspelled one. For a flag, it may be `true`."""
        if value.kind != "name" or value.text[:1].isdigit():
            return False
        return kind != "flag" or resolve_label_name(self.context.canonical_names, value.text) is not None

    def _resolve_name(self, label: Lexeme) -> str:
        name = resolve_label_name(self.context.canonical_names, label.text)
        if name is None:
            list_command = Command("labels", cli="limner labels", python="Workspace.catalogue()")
            raise ExpressionSyntaxError(
                label.position,
                Message('there is no label "{name}".', name=label.text),
                suggest_nearest_name(label.text, self.context.canonical_names)
                or Message("List the labels with {command}.", command=list_command),
            )
        return name

    def _load_column(self, name: str, label: Lexeme, must_be_available: bool = True) -> pa.Array:
        entry = self.context.get_entry(name) if must_be_available else None
        if entry and entry.missing_inputs:
            cause = Message(
                "{name} is unknown for all users: it needs {inputs}.", name=name, inputs=entry.missing_inputs
            )
            raise ExpressionSyntaxError(label.position, cause, missing_inputs=entry.missing_inputs)
        self.referenced_labels.append(name)
        return self.context.get_column(name)

    def _evaluate_event_condition(self, condition: EventCondition) -> pa.Array:
        from limner.labels.expressions.event_counts import count_matching_events  # It loads Numba.

        actions = self._resolve_actions(condition.action)
        if condition.days is not None and self.context.as_of is None:
            cause = Message("the log has no timestamps, so a window cannot be applied.")
            raise ExpressionSyntaxError(condition.action.position, cause, missing_inputs=TIMES.description)
        timelines = self.context.get_timelines()
        value_masks: list[NDArray[np.bool_] | None] = [None] * len(timelines.partitions)
        if condition.column is not None:
            value_masks = self._match_event_values(
                timelines, condition.column, condition.values, condition.is_substring
            )
        return count_matching_events(timelines, self.context.as_of, condition, actions, value_masks)

    def _match_event_values(
        self, timelines: PartitionedTimelines, column: Lexeme, literals: tuple[Lexeme, ...], is_substring: bool
    ) -> list[NDArray[np.bool_] | None]:
        """Return, for each partition, which dictionary values of `column` match, or None if it lacks the column."""
        role = column.text
        role_title = ROLE_TITLES.get(role, role)
        source_role = "item" if role == "title" else role
        if source_role not in self.context.roles:
            cause = Message("the log has no {role} for its events.", role=role_title)
            missing_inputs = (
                TOPIC_REQUIREMENTS[role].description if role in DERIVED_ROLES else describe_event_role(role)
            )
            raise ExpressionSyntaxError(column.position, cause, missing_inputs=missing_inputs)
        value_masks: list[NDArray[np.bool_] | None] = []
        literal_is_present = np.zeros(len(literals), bool)
        for index, partition in enumerate(timelines.partitions):
            text_column = partition.get_text_column(source_role)
            if text_column is None:
                value_masks.append(None)
                continue
            cache_key = (role, index, "events")
            if cache_key not in self.context.matcher_cache:
                values = text_column[1].values
                if role == "title":
                    values = get_item_titles_or_ids(self.context.get_items(), values)
                self.context.matcher_cache[cache_key] = self._create_role_matcher(role, values)
            value_mask, is_in_partition = self.context.matcher_cache[cache_key].match_literals(
                literals, is_substring, self.context.topic_renames if role == "topic" else None
            )
            value_masks.append(value_mask)
            literal_is_present |= is_in_partition
        self._value_checker.check_literals(
            Message("an event's {role}", role=role_title),
            list(compress(literals, ~literal_is_present)),
            lambda: [self._get_catalog_matcher(role)],
            is_substring=is_substring,
            is_strict=self._is_strict,
        )
        self.referenced_values += [literal.text for literal in literals]
        return value_masks

    def _resolve_actions(self, action_lexeme: Lexeme) -> tuple[str, ...]:
        action = action_lexeme.text.lower()
        if action == "anything":
            return ACTIVITY_EVENTS.actions
        if action not in ACTIONS:
            action = _resolve_action_synonym(action)
        if action in self.context.actions:
            return (action,)
        choices = [*(name for name in ACTIONS if name in self.context.actions), "anything"]
        is_valid_action = action in ACTIONS
        raise ExpressionSyntaxError(
            action_lexeme.position,
            Message('the log has no action "{action}".', action=action_lexeme.text),
            join_sentences(
                None if is_valid_action else suggest_nearest_name(action, choices),
                Message("Choose from: {choices}.", choices=join_list(choices)),
            ),
            missing_inputs=describe_events([action]) if is_valid_action else None,
        )

    def _evaluate_saved_audience(self, reference: Lexeme, depth: int) -> pa.Array:
        name = reference.text
        saved_audiences = self.context.saved_audiences
        if name not in saved_audiences:
            save_command = Command(
                "save_audience", cli="limner audience RULE --save NAME", python="Workspace.save_audience(name, rule)"
            )
            raise ExpressionSyntaxError(
                reference.position,
                Message('there is no saved audience "{name}".', name=name),
                suggest_nearest_name(name, saved_audiences)
                or Message("Save one with {command}.", command=save_command),
            )
        if name in self._audiences_in_progress:
            cause = Message("the audience {name} refers to itself.", name=name)
            raise ExpressionSyntaxError(reference.position, cause)
        if name not in self._audience_results:
            if len(self._audiences_in_progress) >= _MAX_SAVED_AUDIENCE_DEPTH:
                cause = Message(
                    "saved audiences refer to each other more than {depth} levels deep.",
                    depth=_MAX_SAVED_AUDIENCE_DEPTH,
                )
                raise ExpressionSyntaxError(reference.position, cause)
            self._audiences_in_progress.add(name)
            source = Message("Invalid rule of the audience {name}", name=name)
            self._audience_results[name] = self(saved_audiences[name], source, depth)
            self._audiences_in_progress.remove(name)
        return self._audience_results[name]


def resolve_label_name(canonical_names: Mapping[str, str], alias: str) -> str | None:
    """Return the name of the label or attribute that `alias` refers to, ignoring letter case, or None."""
    if name := canonical_names.get(alias):
        return name
    names_by_folded_alias = {known_alias.casefold(): name for known_alias, name in canonical_names.items()}
    return names_by_folded_alias.get(alias.casefold())


def validate_syntax(rule_text: str) -> Expression:
    """Parse a rule without evaluating it.

    Raises:
        InvalidParameterError: If the syntax is invalid.
    """
    with _convert_syntax_errors(rule_text, _DEFAULT_SOURCE):
        return parse_expression(rule_text)


@contextmanager
def _convert_syntax_errors(rule_text: str, source: str) -> Iterator[None]:
    try:
        yield
    except ExpressionSyntaxError as error:
        raise error.to_user_error(rule_text, source) from None


def _normalize_genders(literals: tuple[Lexeme, ...]) -> tuple[Lexeme, ...]:
    """Convert spellings such as "F" to the stored values, as an import does."""
    from limner.io.parsing.demographics import parse_genders  # Most rules need none of the import code.

    genders = parse_genders(pa.array([literal.text for literal in literals])).to_pylist()
    return tuple(
        replace(literal, text=gender or literal.text) for literal, gender in zip(literals, genders, strict=True)
    )


def _resolve_action_synonym(synonym: str) -> str:
    """Return the action that a log would mean by `synonym`, or `synonym` itself if there is no specific one."""
    from limner.io.schema.action_names import build_action_mapping, normalize_action_value  # As in _normalize_genders.

    action = build_action_mapping({}).get(normalize_action_value(synonym), "other")
    if action != "other":  # "login" and "logout" are both stored as "other".
        return action
    actions_by_title = {CHINESE_RENDERER.render(title): name for name, title in ACTION_TITLES.items()}
    return str(actions_by_title.get(synonym, synonym))


def _warn_about_missing_percent_sign(label_name: str, literal: Lexeme) -> None:
    if literal.kind == "number" and literal.text.isdecimal() and parse_number(literal) > 1:
        logger.warning(
            Message("{name} is a fraction from 0 to 1. Did you mean {value}%?", name=label_name, value=literal.text)
        )
