"""The syntax tree of a rule, and the errors that point into its text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from limner.common.i18n import Message, join_lines, join_sentences
from limner.errors import InsufficientDataError, InvalidParameterError, LimnerError

_EXCERPT_CHARACTERS_BEFORE = 50
_EXCERPT_CHARACTERS_AFTER = 40


@dataclass(frozen=True)
class Lexeme:
    """A name or a literal, without its quotes.

    Attributes:
        position: The zero-based offset of its first character in the rule.
    """

    text: str
    kind: Literal["name", "text", "number"]
    position: int


@dataclass(frozen=True)
class LabelCondition:
    """A condition on a label or an attribute, such as `spend > 100`.

    Attributes:
        operator: A comparison operator, "in", "has", "contains", "known", or "true" for a bare boolean label.
    """

    label: Lexeme
    operator: str
    values: tuple[Lexeme, ...] = ()


@dataclass(frozen=True)
class EventCondition:
    """A condition on the number of a user's events, such as `did view of tag 'eco' 2 times in 30 days`.

    Attributes:
        column: The role that must have one of `values`, if the events are filtered.
        is_substring: Whether one of `values` need only be part of the role's value.
        min_count: The inclusive lower bound of the number of events.
        max_count: The inclusive upper bound.
        days: The length of the window before the as-of date, or None for all time.
    """

    action: Lexeme
    column: Lexeme | None = None
    values: tuple[Lexeme, ...] = ()
    is_substring: bool = False
    min_count: float = 1
    max_count: float = math.inf
    days: int | None = None


@dataclass(frozen=True)
class AudienceReference:
    """A reference to a saved audience, written as `@name`."""

    name: Lexeme


@dataclass(frozen=True)
class LogicalExpression:
    """A logical operation. An "and" without operands matches all users."""

    operator: Literal["and", "or", "not"]
    operands: tuple[Expression, ...]


Expression = LabelCondition | EventCondition | AudienceReference | LogicalExpression


def parse_number(lexeme: Lexeme) -> float:
    """Return the value of a numeric literal. A percentage is divided in decimal, so that 7% equals 0.07 exactly."""
    digits = lexeme.text.rstrip("%％")
    is_percentage = digits != lexeme.text
    return float(Decimal(digits) / 100 if is_percentage else digits)


def iter_leaves(expression: Expression) -> Iterator[LabelCondition | EventCondition | AudienceReference]:
    """Yield the conditions and audience references of `expression`, from left to right."""
    if isinstance(expression, LogicalExpression):
        for operand in expression.operands:
            yield from iter_leaves(operand)
    else:
        yield expression


class ExpressionInputError(InsufficientDataError):
    """A rule is valid, but the log lacks the data that it tests.

    Attributes:
        missing_inputs: A noun phrase that completes "It needs ...".
    """

    missing_inputs: str


class ExpressionSyntaxError(Exception):
    """An error at a position in a rule. It is internal: `to_user_error` adds the text of the rule.

    Attributes:
        position: The zero-based offset of the error.
        cause: A sentence that follows a colon, and so starts in lowercase.
        hint: How to fix the error, if known.
        missing_inputs: What the log lacks, if that is the cause.
    """

    def __init__(self, position: int, cause: str, hint: str | None = None, missing_inputs: str | None = None) -> None:
        super().__init__(position, cause, hint, missing_inputs)
        self.position = position
        self.cause = cause
        self.hint = hint
        self.missing_inputs = missing_inputs

    def to_user_error(self, rule_text: str, source: str) -> LimnerError:
        """Return an error that quotes `rule_text` with a caret under the position. `source` names the rule."""
        from rich.cells import cell_len  # Only this error needs rich, which is slow to import.

        text_before = _to_printable_line(rule_text[max(self.position - _EXCERPT_CHARACTERS_BEFORE, 0) : self.position])
        text_after = _to_printable_line(rule_text[self.position : self.position + _EXCERPT_CHARACTERS_AFTER])
        summary = Message(
            "{source}, at position {position}: {cause}", source=source, position=self.position + 1, cause=self.cause
        )
        # The hint is part of the message, so that the excerpt and the caret come last.
        message = join_lines(
            join_sentences(summary, self.hint), f"  {text_before}{text_after}", f"  {' ' * cell_len(text_before)}^"
        )
        if self.missing_inputs is None:
            return InvalidParameterError(message, parameter="rule", value=rule_text)
        error = ExpressionInputError(message, parameter="rule", value=rule_text)
        error.missing_inputs = self.missing_inputs
        return error


def _to_printable_line(text: str) -> str:
    """Replace line breaks with spaces, and lone surrogates with question marks."""
    return " ".join(text.splitlines()).encode(errors="replace").decode()
