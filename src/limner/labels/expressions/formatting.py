"""Builds the text of rules, for menus and charts. Names and values are quoted, so user data never becomes syntax."""

import re
from datetime import date

import numpy as np

_KEYWORDS = ("everyone", "did", "not", "and", "or")


def quote_name(label_name: str) -> str:
    """Return `label_name` as a rule refers to it: in backticks unless it is a plain identifier."""
    is_identifier = re.fullmatch(r"[A-Za-z_]\w*", label_name, re.ASCII) and label_name.lower() not in _KEYWORDS
    if is_identifier:
        return label_name
    return "`" + label_name.replace("`", "``") + "`"


def format_literal(value: object) -> str:
    """Return `value` as a literal of the rule language."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-")
    if isinstance(value, int | date):
        return str(value)
    return "'" + str(value).replace("'", "''") + "'"


def format_condition(label_name: str, operator: str, value: object) -> str:
    """Return a condition such as `gender = 'female'`."""
    return f"{quote_name(label_name)} {operator} {format_literal(value)}"


def format_range(label_name: str, low: object, high: object) -> str:
    """Return a condition for the inclusive range from `low` to `high`."""
    if low == high:
        return format_condition(label_name, "=", low)
    return f"{quote_name(label_name)} between {format_literal(low)} and {format_literal(high)}"


def join_expressions(expressions: list[str], operator: str = "and") -> str:
    """Combine rules with `operator`. The result for no rules is `everyone`."""
    if len(expressions) > 1:
        expressions = [f"({expression})" for expression in expressions]
    return f" {operator} ".join(expressions) or "everyone"
