"""Builds the declared labels that filter events: aggregates and predictions."""

from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from limner.common.formatting import to_string_list
from limner.common.i18n import ContextMessage, Message, join_list, join_words
from limner.data.events.actions import ACTIONS
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.events.filters import LABEL_FILTER_ROLES, describe_events, get_filter_terms, requires_exact_match
from limner.data.events.record import ROLE_TITLES
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, TRANSACTION_EVENTS, EventFilter, ScalarAggregate
from limner.data.timelines.partition import NUMERIC_ROLES
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.errors import InvalidParameterError, create_unknown_name_error
from limner.labels.base import (
    ContextInput,
    Float64Array,
    Label,
    LabelResult,
    LabelUnavailableError,
    Requirement,
    get_input_sources,
)
from limner.labels.binning import keep_where
from limner.labels.cadence import HorizonDays
from limner.labels.evaluator import EvaluatorInput, LabelEvaluator
from limner.labels.expressions.value_matcher import MAX_SUGGESTION_CANDIDATES
from limner.labels.predicted.builtin import TrainingWindowsInput
from limner.labels.predicted.classifiers import PROBABILITY_EVIDENCE, EventClassifier
from limner.labels.requirements import TIMES, describe_event_role
from limner.storage.label_declarations import LabelDeclaration

# For each value of "of" that the aggregate "distinct" accepts: the event column.
_DISTINCT_COLUMNS = {
    "day": "date",
    "order": "order",
    "payment": "payment",
    **{role: role for role in LABEL_FILTER_ROLES},
}
_COUNTING_FUNCTIONS = ("count", "distinct", "days_since")
_MIN_SUGGESTION_SIMILARITY = 0.5

_AGGREGATE_DEFINITIONS = {
    "count": Message("Number of the user's {events}."),
    "distinct": Message("Number of distinct values of {column} in the user's {events}."),
    "days_since": Message("Days since the last of the user's {events}."),
    "sum": Message("Sum of {column} across the user's {events}."),
    "mean": Message("Mean of {column} across the user's {events}."),
    "min": Message("Minimum of {column} across the user's {events}."),
    "max": Message("Maximum of {column} across the user's {events}."),
}


class _EventSelection(NamedTuple):
    """The events that a declaration selects, what the log must have for them, and a noun phrase for them."""

    event_filter: EventFilter
    requirements: tuple[Requirement, ...]
    description: str


def build_aggregate_label(base_label: Label, declaration: LabelDeclaration) -> Label:
    """Return `base_label` completed as the aggregate that `declaration` describes."""
    function = declaration.aggregate or ""
    role = declaration.of
    _validate_aggregate_column(function, role)
    selection = _select_events(declaration, TRANSACTION_EVENTS if role == "amount" else ACTIVITY_EVENTS)
    event_filter = selection.event_filter.with_window(declaration.days)
    aggregate = _create_aggregate(function, role, event_filter)
    is_counting = function in _COUNTING_FUNCTIONS
    divisor = MICROS_PER_CURRENCY_UNIT if role == "amount" else 1

    requirements = list(selection.requirements)
    if declaration.days or function == "days_since" or role == "day":
        requirements.append(TIMES)
    if role and role != "day":
        requirements.append(Requirement(describe_event_role(role), roles=(role,)))

    def compute_values(
        evaluator: LabelEvaluator, values: Float64Array, event_count: Float64Array, value_count: Float64Array
    ) -> LabelResult:
        if len(evaluator.timelines.users) > 1:  # In the live profile of one user, an absent term is normal.
            _check_terms_occur(event_filter, evaluator.timelines)
        evidence = {"matching": event_count}
        if function == "days_since":
            return LabelResult(evaluator.metadata.as_of_day - values, evidence=evidence)
        if function == "sum":
            values = np.where(event_count == 0, 0, values)
        values = values / divisor
        if function == "mean":
            values = values / value_count
        return LabelResult(keep_where(~np.isnan(event_count), values), evidence=evidence)

    return replace(
        base_label,
        kind="count" if is_counting else "number",
        definition=_describe_aggregate(declaration, selection.description),
        compute=compute_values,
        inputs={
            "evaluator": ContextInput.EVALUATOR,
            "values": aggregate,
            "event_count": ScalarAggregate("count", event_filter),
            "value_count": ScalarAggregate("count", event_filter, None if is_counting else aggregate.column),
        },
        requirements=tuple(requirements),
        evidence=(Message("based on {matching:# event}"),),
    )


def build_prediction_label(base_label: Label, declaration: LabelDeclaration) -> Label:
    """Return `base_label` completed as the probability of the event that `declaration` describes."""
    selection = _select_events(declaration, ACTIVITY_EVENTS)

    def compute_values(
        windows: TrainingWindowsInput, default_horizon_days: HorizonDays, evaluator: EvaluatorInput
    ) -> LabelResult:
        _check_terms_occur(selection.event_filter, evaluator.timelines)
        classifier = EventClassifier.fit(windows, selection.event_filter, declaration.days or default_horizon_days)
        return classifier.build_label_result(base_label.name)

    return replace(
        base_label,
        tier="predicted",
        kind="share",
        definition=Message(
            "Probability of any {events} in the next H days, for users who have been active.",
            events=selection.description,
        ),
        compute=compute_values,
        inputs=get_input_sources(compute_values),
        requirements=(*selection.requirements, TIMES),
        evidence=PROBABILITY_EVIDENCE,
        depends_on_population=True,
    )


def _select_events(declaration: LabelDeclaration, default_filter: EventFilter) -> _EventSelection:
    actions = tuple(to_string_list(declaration.action or declaration.predict))
    for action in actions:
        if action not in ACTIONS:
            raise create_unknown_name_error(ROLE_TITLES["action"], action, ACTIONS, parameter="action")
    terms_by_role = get_filter_terms(declaration, LABEL_FILTER_ROLES)
    if len(terms_by_role) > 1:
        raise InvalidParameterError(Message("Specify only one of: {keys}.", keys=join_list(terms_by_role)))

    event_filter = EventFilter(actions or default_filter.actions)
    described_actions = () if event_filter == ACTIVITY_EVENTS else event_filter.actions
    requirements = [Requirement(describe_events(described_actions), actions=event_filter.actions)]
    for role, terms in terms_by_role.items():
        event_filter = replace(event_filter, column=role, terms=terms)
        requirements.append(Requirement(describe_event_role(role), roles=(role,)))
    return _EventSelection(event_filter, tuple(requirements), describe_events(described_actions, terms_by_role))


def _check_terms_occur(event_filter: EventFilter, timelines: PartitionedTimelines) -> None:
    """Make the label unavailable if no event has any filter term: a typo must not yield 0 for all users."""
    role = event_filter.column
    if role is None:
        return
    dictionaries = timelines.list_dictionaries(role)
    is_exact = requires_exact_match(role)
    has_match = any(dictionary.match_values(event_filter.terms, is_exact).any() for dictionary in dictionaries)
    if has_match or not dictionaries:
        return
    term = event_filter.terms[0]
    known_terms, _ = dictionaries[0].split_terms()
    candidates = known_terms[:MAX_SUGGESTION_CANDIDATES].to_pylist()
    missing_inputs = Message('events with the {role} "{term}"', role=ROLE_TITLES[role], term=term)
    if nearest_terms := get_close_matches(term, candidates, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY):
        missing_inputs = Message('{events}; the nearest is "{term}"', events=missing_inputs, term=nearest_terms[0])
    raise LabelUnavailableError(missing_inputs)


def _validate_aggregate_column(function: str, role: str | None) -> None:
    if function in ("count", "days_since"):
        if role is not None:
            message = Message('The aggregate "{function}" takes no "of".', function=function)
            raise InvalidParameterError(message, parameter="of", value=role)
        return
    choices = tuple(_DISTINCT_COLUMNS) if function == "distinct" else NUMERIC_ROLES
    if role not in choices:
        message = Message(
            'The aggregate "{function}" requires "of", one of: {choices}.',
            function=function,
            choices=join_list(choices),
        )
        raise InvalidParameterError(message, parameter="of", value=role)


def _create_aggregate(function: str, role: str | None, event_filter: EventFilter) -> ScalarAggregate:
    """Return the aggregate from which the label is computed: the sum for a mean, and the last day for `days_since`."""
    column = "amount_micros" if role == "amount" else role
    match function:
        case "count":
            return ScalarAggregate("count", event_filter)
        case "distinct":
            return ScalarAggregate("distinct", event_filter, _DISTINCT_COLUMNS[role or ""])
        case "days_since":
            return ScalarAggregate("max", event_filter, "day")
        case "min":
            return ScalarAggregate("min", event_filter, column)
        case "max":
            return ScalarAggregate("max", event_filter, column)
    return ScalarAggregate("sum", event_filter, column)


def _describe_aggregate(declaration: LabelDeclaration, event_description: str) -> str:
    role = declaration.of or ""
    column_title = ContextMessage("aggregate column", "day") if role == "day" else ROLE_TITLES.get(role, role)
    template = _AGGREGATE_DEFINITIONS[declaration.aggregate or ""]
    definition = template.with_arguments(column=column_title, events=event_description)
    if not declaration.days:
        return definition
    return join_words(definition, Message("Limited to the {days} days before the as-of date.", days=declaration.days))
