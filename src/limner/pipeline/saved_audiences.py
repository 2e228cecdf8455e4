"""Validates saved audiences and writes them to `limner.toml`."""

import dataclasses
import logging
import re

from msgspec.structs import replace

from limner.analytics.audiences.audience import create_rule_context
from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message, join_list
from limner.errors import ConflictError, InvalidParameterError, LimnerError, suggest_nearest_name
from limner.labels.expressions.evaluator import ExpressionEvaluator, validate_syntax
from limner.labels.expressions.nodes import AudienceReference, iter_leaves
from limner.storage.config import write_config
from limner.storage.directory import WorkspaceDirectory

logger = logging.getLogger(__name__)


def parse_audience_name(raw_name: str) -> str:
    """Return an audience name without its optional leading "@".

    Raises:
        InvalidParameterError: If the name is empty or has a character that a rule cannot refer to.
    """
    name = raw_name.removeprefix("@")
    if not re.fullmatch(r"[\w-]+", name):
        message = Message('The audience name "{name}" is invalid. Use only letters, digits, _ and -.', name=name)
        raise InvalidParameterError(message, parameter="name", value=name)
    return name


def save_audience(directory: WorkspaceDirectory, profiles: ProfileReader, name: str, rule: str) -> None:
    """Add or replace a saved audience. The caller must hold the write lock.

    Raises:
        LimnerError: If `rule` cannot be evaluated on `profiles`.
    """
    config = directory.config
    audiences = config.audiences | {name: rule}
    context = dataclasses.replace(create_rule_context(profiles), saved_audiences=audiences)
    previous_rule = config.audiences.get(name)
    ExpressionEvaluator(context)(f"@{name}")  # Evaluating it by name also detects circular references.
    if rule != previous_rule:
        ExpressionEvaluator(context, is_stored=False)(rule)
    write_config(directory.path, replace(config, audiences=audiences))
    if previous_rule not in (None, rule):
        logger.warning(Message("@{name} was replaced. Its previous rule was: {rule}", name=name, rule=previous_rule))


def count_saved_audiences(profiles: ProfileReader) -> dict[str, int | None]:
    """Return the size of each saved audience, or None if its rule cannot be evaluated on `profiles`."""
    context = create_rule_context(profiles)  # It reads `limner.toml`, so all audiences share it.
    counts: dict[str, int | None] = {}
    for name, rule in context.saved_audiences.items():
        try:
            counts[name] = ExpressionEvaluator(context)(rule).filter(profiles.visible_mask).true_count
        except LimnerError:
            counts[name] = None
    return counts


def delete_audience(directory: WorkspaceDirectory, name: str) -> None:
    """Remove a saved audience. The caller must hold the write lock.

    Raises:
        InvalidParameterError: If no audience has this name.
        ConflictError: If another audience, a label or a running experiment refers to it.
    """
    audiences = dict(directory.config.audiences)
    rule = audiences.pop(name, None)
    if rule is None:
        raise InvalidParameterError(
            Message('There is no saved audience "{name}".', name=name),
            hint=suggest_nearest_name(name, audiences),
            parameter="name",
            value=name,
        )
    if dependents := _find_dependents(directory, name, audiences):
        raise ConflictError(
            Message("@{name} is used by {dependents}.", name=name, dependents=join_list(dependents)),
            hint=Message("Remove those references first."),
            parameter="name",
            value=name,
        )
    write_config(directory.path, replace(directory.config, audiences=audiences))
    logger.info(Message("@{name} was deleted. Its rule was: {rule}", name=name, rule=rule))


def _find_dependents(directory: WorkspaceDirectory, name: str, other_audiences: dict[str, str]) -> list[str]:
    """Return the names of the audiences, labels and running experiments whose rule refers to `@name`."""
    named_rules = list(other_audiences.items())  # An audience, a label and an experiment may have the same name.
    for label_name, declaration in directory.config.labels.items():
        if declaration.rule:
            named_rules.append((label_name, declaration.rule))
    named_rules += [
        (experiment.name, experiment.audience)
        for experiment in directory.catalog.load_experiments().values()
        if experiment.audience and experiment.scene and not experiment.stopped_at
    ]
    return [dependent for dependent, rule in named_rules if _refers_to_audience(rule, name)]


def _refers_to_audience(rule: str, name: str) -> bool:
    if f"@{name}" not in rule:
        return False
    try:
        leaves = iter_leaves(validate_syntax(rule))
    except InvalidParameterError:
        return True  # The reference will be needed once the rule is repaired.
    return any(isinstance(leaf, AudienceReference) and leaf.name.text == name for leaf in leaves)
