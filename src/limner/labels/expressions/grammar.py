"""The grammar of the rule language, and the construction of its syntax tree."""

import math
import unicodedata
from dataclasses import replace
from functools import cache
from importlib.util import cache_from_source
from typing import Literal, NamedTuple

from lark import Lark, Token, Transformer, v_args

from limner.common.i18n import Message
from limner.common.time_units import DAYS_PER_WEEK
from limner.labels.expressions.nodes import (
    AudienceReference,
    EventCondition,
    Expression,
    ExpressionSyntaxError,
    LabelCondition,
    Lexeme,
    LogicalExpression,
    parse_number,
)

# The name after `->` is the method of `_TreeBuilder` that handles the alternative.
_GRAMMAR = r"""
    ?start: disjunction
    ?disjunction: conjunction
        | conjunction (_OR conjunction)+ -> build_or
    ?conjunction: operand
        | operand (_AND operand)+ -> build_and
    ?operand: _NOT operand -> build_not
        | _OPEN disjunction _CLOSE
        | "everyone"i -> build_and
        | AUDIENCE -> build_audience_reference
        | name -> build_boolean_test
        | name COMPARISON value -> build_comparison
        | name [NEGATION] "in"i list -> build_in
        | name [NEGATION] "between"i value _AND value -> build_between
        | name [NEGATION] "has"i values -> build_has_any
        | name [NEGATION] "has"i "any"i "of"i? list -> build_has_any
        | name [NEGATION] "has"i "all"i "of"i? list -> build_has_all
        | name [NEGATION] "contains"i values -> build_contains
        | name "is"i [NEGATION] value -> build_is
        | "did"i [NEGATION] NAME (filter | count | window)* -> build_event_condition
        | DID_NOT NAME (filter | count | window)* -> build_event_condition
    filter: ("of"i | "with"i | "on"i | "in"i)? COLUMN ("in"i list | values) -> build_filter
        | ("of"i | "with"i | "on"i | "in"i)? COLUMN COMPARISON value -> build_equality_filter
        | ("of"i | "with"i | "on"i | "in"i)? COLUMN _SUBSTRING values -> build_substring_filter
    count: [BOUND | COMPARISON] (NUMBER _TIMES | ONCE) -> build_count_bound
        | NUMBER "+" _TIMES -> build_minimum_count
        | "between"i NUMBER _AND NUMBER _TIMES -> build_count_range
    window: ("in"i | "within"i) "the"i? ("last"i | "past"i)? (NUMBER DAYS | SHORT_DAYS) -> build_window
    ?values: value -> build_list
        | list
    list: _OPEN value (_COMMA value)* _COMMA? _CLOSE -> build_list
    name: (NAME | BACKTICKED) -> build_lexeme
    value: (NAME | BACKTICKED | TEXT | DATE | NUMBER) -> build_lexeme

    _OR.2: /or(?!\w)|或者?|\|\|/i
    _AND.2: /and(?!\w)|并?且|&&/i
    _NOT.2: /(not|非)(?!\w)/i
    NEGATION.2: /not(?!\w)/i
    DID_NOT.2: /didn['’]t(?!\w)/i
    _TIMES: /times?(?!\w)/i
    ONCE.2: /(once|twice)(?!\w)/i
    DAYS: /(days?|weeks?)(?!\w)/i
    SHORT_DAYS.2: /\d++d(?!\w)/i
    COLUMN.2: /(item|category|tag|brand|topic|keyword|title)(?![^\W包])|商品|品类|标签|品牌|主题|关键词|标题|名称/i
    _SUBSTRING.2: /contain(s|ing)(?!\w)|包含/i
    BOUND.2: /(at\s+least|at\s+most|more\s+than|fewer\s+than|less\s+than|exactly)(?!\w)/i
    COMPARISON: /[<>＜＞!！=＝][=＝]|<>|[<>＜＞=＝≤≥≠]/
    _OPEN: /[(\[（]/
    _CLOSE: /[)\]）]/
    _COMMA: /[,，、]/
    AUDIENCE: /@[\w-]+/
    NAME: /((?!并?且|或)\w)++/i
    BACKTICKED: /`([^`]|``)++`/
    TEXT: /'([^']|'')*+'|"([^"]|"")*+"|‘[^’]*+’|“[^”]*+”/
    DATE.2: /\d{4}[-\/]\d\d?[-\/]\d\d?(?![^\W且或并])/
    NUMBER.1: /-?(\d++\.?+\d*+|\.\d++)(e-?\d\d?)?[%％]?+(?![^\W且或并]|\.)/
    %ignore /\s+/
"""

_OPERATOR_ALIASES = {"==": "=", "<>": "!=", "≤": "<=", "≥": ">=", "≠": "!="}
_LEXEME_KINDS: dict[str, Literal["text", "number"]] = {"TEXT": "text", "DATE": "text", "NUMBER": "number"}
_ROLES_BY_CHINESE_NAME = {
    "商品": "item",
    "品类": "category",
    "标签": "tag",
    "品牌": "brand",
    "主题": "topic",
    "关键词": "keyword",
    "标题": "title",
    "名称": "title",
}
_MAX_COUNT_DIGITS = 9
_REVERSED_BOUNDS_MESSAGE = Message("the lower bound must come first.")


class _FilterClause(NamedTuple):
    column: Lexeme
    values: tuple[Lexeme, ...]
    is_substring: bool = False


class _CountClause(NamedTuple):
    min_count: float
    max_count: float


class _WindowClause(NamedTuple):
    days: int


_EventClause = _FilterClause | _CountClause | _WindowClause


@cache
def get_parser() -> Lark:
    """Return the parser. Its tables take longer to build than a short command runs, so they are cached on disk."""
    cache_path = cache_from_source(__file__) + ".lark"
    return Lark(_GRAMMAR, parser="lalr", transformer=_TreeBuilder(), maybe_placeholders=True, cache=cache_path)


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, Expression]):
    """Builds the nodes of `nodes.py` while parsing. An optional token that is absent arrives as None."""

    def build_or(self, *operands: Expression) -> Expression:
        return LogicalExpression("or", operands)

    def build_and(self, *operands: Expression) -> Expression:
        return LogicalExpression("and", operands)

    def build_not(self, operand: Expression) -> Expression:
        return LogicalExpression("not", (operand,))

    def build_audience_reference(self, token: Token) -> Expression:
        return AudienceReference(Lexeme(token.removeprefix("@"), "name", _get_position(token)))

    def build_boolean_test(self, label: Lexeme) -> Expression:
        return LabelCondition(label, "true")

    def build_comparison(self, label: Lexeme, operator_token: Token, value: Lexeme) -> Expression:
        operator = _normalize_operator(operator_token)
        if value.kind == "name" and value.text.lower() == "null" and operator in ("=", "!="):
            return self.build_is(label, operator_token if operator == "!=" else None, value)
        return LabelCondition(label, operator, (value,))

    def build_in(self, label: Lexeme, negation: Token | None, values: tuple[Lexeme, ...]) -> Expression:
        return _negate_if(negation, LabelCondition(label, "in", values))

    def build_between(self, label: Lexeme, negation: Token | None, low: Lexeme, high: Lexeme) -> Expression:
        if low.kind == high.kind == "number" and parse_number(low) > parse_number(high):
            raise ExpressionSyntaxError(low.position, _REVERSED_BOUNDS_MESSAGE)
        bounds = (LabelCondition(label, ">=", (low,)), LabelCondition(label, "<=", (high,)))
        return _negate_if(negation, LogicalExpression("and", bounds))

    def build_has_any(self, label: Lexeme, negation: Token | None, values: tuple[Lexeme, ...]) -> Expression:
        return _negate_if(negation, LabelCondition(label, "has", values))

    def build_has_all(self, label: Lexeme, negation: Token | None, values: tuple[Lexeme, ...]) -> Expression:
        conditions = tuple(LabelCondition(label, "has", (value,)) for value in values)
        return _negate_if(negation, LogicalExpression("and", conditions))

    def build_contains(self, label: Lexeme, negation: Token | None, values: tuple[Lexeme, ...]) -> Expression:
        return _negate_if(negation, LabelCondition(label, "contains", values))

    def build_is(self, label: Lexeme, negation: Token | None, value: Lexeme) -> Expression:
        keyword = value.text.lower() if value.kind == "name" else None
        is_known = LabelCondition(label, "known")
        if keyword in ("unknown", "null"):
            return is_known if negation else self.build_not(is_known)
        return _negate_if(negation, is_known if keyword == "known" else LabelCondition(label, "=", (value,)))

    def build_event_condition(self, negation: Token | None, action: Token, *clauses: _EventClause) -> Expression:
        if len(set(map(type, clauses))) < len(clauses):
            cause = Message("an event condition takes at most one topic or item filter, one count and one window.")
            raise ExpressionSyntaxError(_get_position(action), cause)
        condition = EventCondition(self.build_lexeme(action))
        for clause in clauses:
            match clause:
                case _FilterClause(column, values, is_substring):
                    condition = replace(condition, column=column, values=values, is_substring=is_substring)
                case _CountClause(min_count, max_count):
                    condition = replace(condition, min_count=min_count, max_count=max_count)
                case _WindowClause(days):
                    condition = replace(condition, days=days)
        return _negate_if(negation, condition)

    def build_filter(self, column: Token, values: tuple[Lexeme, ...]) -> _FilterClause:
        role = _ROLES_BY_CHINESE_NAME.get(column, column.casefold())
        return _FilterClause(Lexeme(role, "name", _get_position(column)), values)

    def build_substring_filter(self, column: Token, values: tuple[Lexeme, ...]) -> _FilterClause:
        return self.build_filter(column, values)._replace(is_substring=True)

    def build_equality_filter(self, column: Token, operator_token: Token, value: Lexeme) -> _FilterClause:
        if _normalize_operator(operator_token) != "=":
            raise ExpressionSyntaxError(
                _get_position(operator_token),
                Message("an event filter supports only the operator =."),
                Message("To select users without such events, use did not."),
            )
        return self.build_filter(column, (value,))

    def build_count_bound(self, bound_token: Token | None, count_token: Token) -> _CountClause:
        count = _parse_count(count_token)
        default_bound = ">=" if count else "="  # 3 events satisfy "2 times", but only none satisfy "0 times".
        bound = " ".join(_normalize_operator(bound_token).lower().split()) if bound_token else default_bound
        match bound:
            case "at least" | ">=":
                return _CountClause(count, math.inf)
            case "more than" | ">":
                return _CountClause(count + 1, math.inf)
            case "exactly" | "=":
                return _CountClause(count, count)
            case "!=":
                raise ExpressionSyntaxError(
                    _get_position(count_token),
                    Message("a count does not support the operator !=."),
                    Message("Write: not did … exactly {count} times.", count=count),
                )
            case "at most" | "<=":
                return _CountClause(0, count)
            case _:  # "fewer than", "less than" or "<"
                return _CountClause(0, count - 1)

    def build_minimum_count(self, token: Token) -> _CountClause:
        return _CountClause(_parse_count(token), math.inf)

    def build_count_range(self, low_token: Token, high_token: Token) -> _CountClause:
        clause = _CountClause(_parse_count(low_token), _parse_count(high_token))
        if clause.min_count > clause.max_count:
            raise ExpressionSyntaxError(_get_position(low_token), _REVERSED_BOUNDS_MESSAGE)
        return clause

    def build_window(self, length_token: Token, unit: str = "days") -> _WindowClause:
        length = _parse_count(length_token.update(value=length_token.rstrip("dD")))
        if not length:
            raise ExpressionSyntaxError(_get_position(length_token), Message("a window must be at least 1 day."))
        is_in_weeks = unit.lower().startswith("w")
        return _WindowClause(length * DAYS_PER_WEEK if is_in_weeks else length)

    def build_list(self, *values: Lexeme) -> tuple[Lexeme, ...]:
        return values

    def build_lexeme(self, token: Token) -> Lexeme:
        text = str(token)
        if token.type in ("TEXT", "BACKTICKED"):
            quote = text[0]
            text = text[1:-1].replace(quote * 2, quote)  # A doubled quote is an escaped quote.
        return Lexeme(text, _LEXEME_KINDS.get(token.type, "name"), _get_position(token))


def _get_position(token: Token) -> int:
    return token.start_pos or 0


def _parse_count(token: Token) -> int:
    if token.type == "ONCE":
        return 2 if token.lower() == "twice" else 1
    if not token.isdecimal() or len(token) > _MAX_COUNT_DIGITS:
        raise ExpressionSyntaxError(_get_position(token), Message("expected a whole number from 0 to 999999999."))
    return int(token)


def _normalize_operator(token: Token) -> str:
    """Return the ASCII spelling of an operator, which may be full-width or a mathematical symbol."""
    normalized = _OPERATOR_ALIASES.get(token) or unicodedata.normalize("NFKC", token)
    return _OPERATOR_ALIASES.get(normalized, normalized)


def _negate_if(negation: Token | None, expression: Expression) -> Expression:
    return LogicalExpression("not", (expression,)) if negation else expression
