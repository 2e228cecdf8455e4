"""Formats values for users, identically on a terminal and on a page."""

from collections.abc import Sequence
from datetime import date, datetime

from limner.common.i18n import Message, join_list

StringOrStrings = str | Sequence[str]

_UNKNOWN = Message("unknown")
_YES = Message("yes")
_NO = Message("no")


def to_string_list(values: StringOrStrings) -> list[str]:
    """Return `values` as a list, in which a single string is one element."""
    return [values] if isinstance(values, str) else list(values)


def format_value(value: object) -> str:
    """Format a table cell. Words, such as "unknown" for None, are returned as translatable `Text`."""
    match value:
        case None:
            return _UNKNOWN
        case str():
            return value
        case bool():
            return _YES if value else _NO
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.2f}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M}"
        case date():
            return value.isoformat()
        case list():
            return join_list(map(format_value, value))
    return str(value)


def format_label_value(value: object, kind: str) -> str:
    """Format the value of a label of the given `kind`. A "share" is shown as a percentage."""
    return f"{value:.1%}" if kind == "share" and value is not None else format_value(value)


def format_label_range(low: object, high: object, kind: str) -> str:
    """Format an inclusive range of label values, or one value if both bounds look the same."""
    low_text = format_label_value(low, kind)
    high_text = format_label_value(high, kind)
    return low_text if low_text == high_text else Message("{low} to {high}", low=low_text, high=high_text)
