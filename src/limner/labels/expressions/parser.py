"""Parses a rule, and turns parser failures into errors that say what was expected."""

import re
from functools import lru_cache
from typing import cast

from lark import UnexpectedInput, UnexpectedToken

from limner.common.i18n import ContextMessage, Message, Option, join_sentences
from limner.common.i18n.messages import JoinedText
from limner.labels.expressions.grammar import get_parser
from limner.labels.expressions.nodes import Expression, ExpressionSyntaxError, LogicalExpression

MAX_EXPRESSION_CHARACTERS = 100_000
MAX_NESTING_DEPTH = 50
MAX_CONDITIONS = 500

_CACHED_EXPRESSION_COUNT = 64
_MAX_QUOTED_TOKEN_CHARACTERS = 30
_LOOKBEHIND_CHARACTERS = 9
_OPENING_QUOTES = tuple("'\"‘“`")

# For the terminals of the grammar that are worth mentioning: what the user could type.
_TERMINAL_DESCRIPTIONS = {
    "COMPARISON": Message("a condition such as > 5, = 'x', in (…), has 'x' or is known"),
    "TEXT": ContextMessage("rule syntax", "a value"),
    "AUDIENCE": Message("a label, did ACTION, or @AUDIENCE"),
    "_AND": "and, or",
    "_CLOSE": ContextMessage("rule syntax", "a closing bracket"),
    "_OPEN": ContextMessage("rule syntax", "a list in brackets"),
    "DAYS": "days",
    "_TIMES": "times",
    "BOUND": "of category 'x', 2 times, in 30 days",
    "NUMBER": ContextMessage("rule syntax", "a number"),
    "NAME": ContextMessage("rule syntax", "a name"),
}


@lru_cache(_CACHED_EXPRESSION_COUNT)
def parse_expression(text: str) -> Expression:
    """Parse a rule into a syntax tree.

    Raises:
        ExpressionSyntaxError: If `text` is invalid, or exceeds the limits on length, depth or conditions.
    """
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise ExpressionSyntaxError(
            position=0,
            cause=Message("it is longer than {limit:,} characters.", limit=MAX_EXPRESSION_CHARACTERS),
            hint=Message("For a long list of ids, use {option}.", option=Option("among")),
        )
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise ExpressionSyntaxError(
            surrogate.start(), Message("this is not a valid character."), Message("Enter the rule in UTF-8.")
        )
    try:
        expression = cast("Expression", get_parser().parse(text))
    except UnexpectedInput as error:
        raise _convert_parser_error(text, error) from None
    _check_size_limits(expression)
    return expression


def _convert_parser_error(text: str, error: UnexpectedInput) -> ExpressionSyntaxError:
    is_at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    position = len(text) if is_at_end else error.pos_in_stream or 0
    remainder = text[position:]
    if remainder.startswith(_OPENING_QUOTES) and not isinstance(error, UnexpectedToken):
        return ExpressionSyntaxError(position, Message("this quote is never closed."))
    is_thousands_separator = re.search(r"\d$", text[:position]) and re.match(r",\d{3}", remainder)
    if is_thousands_separator:
        return ExpressionSyntaxError(position, Message("write the number without commas."))

    if is_at_end:
        cause = Message("the rule ends too early.")
    else:
        cause = Message('unexpected "{token}".', token=remainder.split()[0][:_MAX_QUOTED_TOKEN_CHARACTERS])
    terminals = set(error.interactive_parser.accepts())  # type: ignore[no-untyped-call]
    hints = [_describe_expected_input(terminals)]
    follows_bare_word = re.search(r"[^\W\d]\s+\w$", text[max(position - _LOOKBEHIND_CHARACTERS, 0) : position + 1])
    if follows_bare_word and "_AND" in terminals and "BOUND" not in terminals:
        hints.append(Message("Put a value with spaces in 'quotes', and a label with spaces in `backticks`."))
    return ExpressionSyntaxError(position, cause, join_sentences(*hints))


def _describe_expected_input(terminals: set[str]) -> str | None:
    """List what the parser would accept, omitting terminals that a more general description covers."""
    if "BOUND" in terminals:
        terminals = terminals - {"COMPARISON"}
    if terminals & {"TEXT", "AUDIENCE", "BOUND"}:
        terminals = terminals - {"NUMBER", "NAME", "_OPEN"}
    descriptions = [description for terminal, description in _TERMINAL_DESCRIPTIONS.items() if terminal in terminals]
    if not descriptions:
        return None
    alternatives = JoinedText(descriptions, ContextMessage("alternative separator", "; or "))
    return Message("Expected: {alternatives}.", alternatives=alternatives)


def _check_size_limits(expression: Expression) -> None:
    """Traverse the tree level by level, because recursion could overflow the stack before the depth is checked."""
    level = [expression]
    condition_count = 0
    for _ in range(MAX_NESTING_DEPTH):
        next_level: list[Expression] = []
        for node in level:
            if isinstance(node, LogicalExpression):
                next_level += node.operands
            else:
                condition_count += 1
        level = next_level
    if level or condition_count > MAX_CONDITIONS:
        raise ExpressionSyntaxError(
            position=0,
            cause=Message(
                "it is nested more than {depth} levels deep, or has more than {count} conditions.",
                depth=MAX_NESTING_DEPTH,
                count=MAX_CONDITIONS,
            ),
            hint=Message("To test for many values, use in (…)."),
        )
