"""Experiment metrics: the built-in ones, those declared in `limner.toml`, and expressions such as "revenue/orders"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from limner.common.formatting import to_string_list
from limner.common.i18n import ContextMessage, Message, Text, join_list, join_sentences
from limner.data.events.actions import ACTION_TITLES, ACTIONS, TRANSACTION_ACTIONS
from limner.data.events.filters import describe_events, get_filter_terms
from limner.data.events.record import ROLE_TITLES
from limner.data.timelines.aggregates import ACTIVITY_EVENTS
from limner.errors import (
    ConfigurationError,
    InvalidParameterError,
    LimitExceededError,
    create_unknown_name_error,
    suggest_nearest_name,
)
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.schema.column_names import normalize_name
from limner.labels.base import LogMetadata
from limner.storage.experiments import MetricDeclaration

CLICK_RATE = "click_rate"

BUILT_IN_METRICS = {
    "conversion": MetricDeclaration("purchase", aggregate="any"),
    "revenue": MetricDeclaration(list(TRANSACTION_ACTIONS), aggregate="sum"),
    CLICK_RATE: MetricDeclaration("click", per="impression"),
    "retention": MetricDeclaration(aggregate="any", after=1),
    "orders": MetricDeclaration("purchase", aggregate="orders"),
}
_BUILT_IN_TITLES = {
    "conversion": ContextMessage("metric", "conversion"),
    "revenue": ContextMessage("metric", "revenue"),
    CLICK_RATE: ContextMessage("metric", "click rate"),
    "retention": ContextMessage("metric", "retention"),
    "orders": ContextMessage("metric", "orders"),
}
# Other accepted names of the built-in metrics, in the form that `normalize_name` returns.
_SYNONYMS = {
    **{normalize_name(name): name for name in BUILT_IN_METRICS},
    **dict.fromkeys(("conversionrate", "cvr", "转化", "转化率"), "conversion"),
    **dict.fromkeys(("revenueaperson", "revenueperperson", "revenueperuser", "spend", "arpu"), "revenue"),
    **dict.fromkeys(("收入", "人均收入", "销售额"), "revenue"),
    **dict.fromkeys(("ctr", "clickthroughrate", "点击率"), CLICK_RATE),
    **dict.fromkeys(("retentionrate", "留存", "留存率"), "retention"),
    "订单数": "orders",
}
_MAX_METRICS = 20
_MAX_QUOTED_NAME_LENGTH = 100


class MissingInput(NamedTuple):
    """Something that a metric needs and the log lacks.

    Attributes:
        description: A noun phrase, such as "purchase events".
        is_specific_action: Whether only events of the metric's own actions are missing. Live traffic may bring them.
    """

    description: Text
    is_specific_action: bool


@dataclass(frozen=True)
class ResolvedMetric:
    """A metric whose names have all been looked up. With a `denominator`, it is a ratio of two totals."""

    name: str
    numerator: MetricDeclaration
    denominator: MetricDeclaration | None = None

    @property
    def components(self) -> list[MetricDeclaration]:
        """The numerator, and the denominator if there is one."""
        return [self.numerator, self.denominator] if self.denominator else [self.numerator]

    @property
    def is_proportion(self) -> bool:
        """Whether values are displayed as percentages."""
        return self.name == CLICK_RATE or all(component.aggregate == "any" for component in self.components)

    @property
    def sign(self) -> int:
        """1 if a higher value is better, and -1 if a lower one is."""
        if self.numerator.better:
            return -1 if self.numerator.better == "lower" else 1
        has_only_negative_actions = all(ACTIONS[action].sign < 0 for action in get_metric_actions(self.numerator))
        return -1 if has_only_negative_actions and self.numerator.aggregate != "sum" else 1

    def format_definition(self) -> Text:
        """Return a phrase that defines the metric for users."""
        numerator = _describe_aggregate(self.numerator)
        if self.denominator:
            denominator = _describe_aggregate(self.denominator)
            return Message("{numerator} divided by {denominator}", numerator=numerator, denominator=denominator)
        if self.is_proportion:
            return ContextMessage("metric", "the share of {users}", users=numerator)
        return ContextMessage("metric", "{total}, per user", total=numerator)

    def find_missing_input(self, metadata: LogMetadata) -> MissingInput | None:
        """Return the first input of this metric that the log lacks, or None."""
        for component in self.components:
            actions = get_metric_actions(component)
            if not metadata.actions.intersection(actions):
                if actions == ACTIVITY_EVENTS.actions:
                    return MissingInput(describe_events(()), is_specific_action=False)
                alternatives = join_list((describe_events([action]) for action in actions), "or")
                return MissingInput(alternatives, is_specific_action=True)
            summed_roles = [component.of] if component.aggregate == "sum" else []
            for role in (*summed_roles, *get_filter_terms(component)):
                if role not in metadata.roles:
                    description = ContextMessage("metric", "each event's {role}", role=ROLE_TITLES[role])
                    return MissingInput(description, is_specific_action=False)
        return None


def resolve_metrics(
    expressions: str | Sequence[str], declared_metrics: Mapping[str, MetricDeclaration]
) -> list[ResolvedMetric]:
    """Parse metric expressions, dropping duplicates.

    An expression is a declared or built-in name, "retention_DAYS", an action, "any ACTION", or two of these joined by
    a slash.
    """
    expressions = to_string_list(expressions)
    if len(expressions) > _MAX_METRICS:
        raise LimitExceededError(
            Message("Specify at most {limit} metrics, not {count:,}.", limit=_MAX_METRICS, count=len(expressions)),
            parameter="metrics",
        )
    metrics = [_parse_expression(expression.strip(), declared_metrics) for expression in expressions]
    return list({metric.name: metric for metric in metrics}.values())


def adapt_metrics_to_log(metrics: list[ResolvedMetric], metadata: LogMetadata) -> list[ResolvedMetric]:
    """Make views the denominator of the click rate if the log has views but no impressions."""
    if "impression" in metadata.actions or "view" not in metadata.actions:
        return metrics
    return [
        ResolvedMetric(metric.name, metric.numerator, MetricDeclaration("view"))
        if metric.numerator == BUILT_IN_METRICS[CLICK_RATE]
        else metric
        for metric in metrics
    ]


def get_metric_actions(declaration: MetricDeclaration) -> tuple[str, ...]:
    """Return the actions that a metric counts."""
    return tuple(to_string_list(declaration.action)) or ACTIVITY_EVENTS.actions


def format_metric_name(name: str) -> str:
    """Return the title of a `ResolvedMetric.name`. A name that the user declared is not translated."""
    if name in _BUILT_IN_TITLES:
        return _BUILT_IN_TITLES[name]
    if name in ACTION_TITLES:
        return ACTION_TITLES[name]
    if "/" in name:
        numerator, denominator = map(format_metric_name, name.split("/", maxsplit=1))
        return ContextMessage("metric", "{numerator}/{denominator}", numerator=numerator, denominator=denominator)
    if match := re.fullmatch(r"retention_(?P<days>\d+)", name):
        return ContextMessage("metric", "day-{days} retention", days=match["days"])
    if (action := name.removeprefix("any ")) in ACTION_TITLES:
        return ContextMessage("metric", "any {action}", action=ACTION_TITLES[action])
    return name.replace("_", " ")


def _parse_expression(expression: str, declared_metrics: Mapping[str, MetricDeclaration]) -> ResolvedMetric:
    if expression in declared_metrics:  # A declared name may contain a slash.
        numerator_text, denominator_text = expression, ""
    else:
        numerator_text, _, denominator_text = expression.partition("/")
    name, numerator = _resolve_name(numerator_text.strip(), declared_metrics)
    if not (denominator_text or numerator.per):
        return ResolvedMetric(name, numerator)
    denominator_name, denominator = _resolve_name((denominator_text or numerator.per or "").strip(), declared_metrics)
    if denominator.per or (denominator_text and numerator.per):
        raise InvalidParameterError(
            Message('The metric "{name}" has a ratio as its numerator or denominator.', name=expression),
            hint=Message("Only totals can be divided."),
            parameter="metrics",
            value=expression,
        )
    return ResolvedMetric(f"{name}/{denominator_name}" if denominator_text else name, numerator, denominator)


def _resolve_name(raw_name: str, declared_metrics: Mapping[str, MetricDeclaration]) -> tuple[str, MetricDeclaration]:
    """Return the canonical name and the declaration of an expression without a slash."""
    if raw_name in declared_metrics:
        _validate_actions(raw_name, declared_metrics[raw_name])
        return raw_name, declared_metrics[raw_name]
    if name := _SYNONYMS.get(normalize_name(raw_name)):
        return name, BUILT_IN_METRICS[name]
    if match := re.fullmatch(r"retention(?P<days>[1-9]\d{0,2})d?", normalize_name(raw_name)):
        days = match["days"]
        return f"retention_{days}", replace(BUILT_IN_METRICS["retention"], after=int(days))

    raw_action = re.sub(r"(?i)^any[ _]", "", raw_name)
    action = raw_action if raw_action in ACTIONS else build_action_mapping({}).get(normalize_action_value(raw_action))
    if action and raw_action == raw_name:
        return action, MetricDeclaration(action)
    if action:
        return f"any {action}", MetricDeclaration(action, aggregate="any")

    known_names = [*BUILT_IN_METRICS, *declared_metrics]
    raise InvalidParameterError(
        Message('There is no metric "{name}".', name=raw_name[:_MAX_QUOTED_NAME_LENGTH]),
        hint=join_sentences(
            suggest_nearest_name(raw_name, [*known_names, *ACTIONS]),
            Message(
                'Choose from {names}; or an action, such as cart or "any cart"; or a ratio, such as revenue/orders.',
                names=join_list(known_names),
            ),
        ),
        parameter="metrics",
        value=raw_name,
    )


def _validate_actions(name: str, declaration: MetricDeclaration) -> None:
    for action in to_string_list(declaration.action):
        if action not in ACTIONS:
            error = create_unknown_name_error(Message("action"), action, ACTIONS)
            raise ConfigurationError(
                Message("limner.toml, [metrics.{name}]: {problem}", name=name, problem=error.message),
                hint=error.hint,
                value=action,
            )


def _describe_aggregate(declaration: MetricDeclaration) -> Text:
    text = describe_events(to_string_list(declaration.action), get_filter_terms(declaration))
    if declaration.after:
        text = ContextMessage("metric", "{events} from day {day} on", events=text, day=declaration.after)
    match declaration.aggregate:
        case "any":
            text = ContextMessage("metric", "users with {events}", events=text)
        case "orders":
            text = ContextMessage("metric", "distinct orders in {events}", events=text)
        case "sum":
            text = ContextMessage("metric", "total {role} of {events}", role=ROLE_TITLES[declaration.of], events=text)
    if declaration.cap:
        text = ContextMessage("metric", "{total}, capped at {cap:g}", total=text, cap=declaration.cap)
    return text
