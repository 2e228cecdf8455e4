"""Evaluates one condition on one column for all users. The result is null where the value is unknown."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.labels.expressions.nodes import ExpressionSyntaxError, LabelCondition, Lexeme, parse_number
from limner.labels.expressions.value_matcher import reduce_any_per_list, to_boolean_array

ARROW_COMPARISONS = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}

_ORDERING_OPERATORS = ("<", "<=", ">", ">=")
_TEXT_OPERATORS = ("has", "contains")
_NUMBER_PATTERN = r"^-?(\d+\.?\d*|\.\d+)$"
_BOOLEAN_LITERALS = {"true": True, "yes": True, "是": True, "false": False, "no": False, "否": False}
_INT32_LIMIT = 2**31
_MAX_CODES_FOR_SCAN = 4  # Up to this many passes of == are faster than one table lookup.


TextMatcher = Callable[[pa.Array], NDArray[np.bool_]]


def evaluate_comparison(condition: LabelCondition, column: pa.Array, match_text: TextMatcher) -> pa.Array:
    """Return whether each value of `column` satisfies `condition`.

    Args:
        condition: The condition, whose values are literals.
        column: The values of the label or attribute.
        match_text: Returns which of the distinct values of a text column match a literal of `condition`.

    Raises:
        ExpressionSyntaxError: If the operator or a literal does not suit the type of `column`.
    """
    label = condition.label
    is_list = pa.types.is_list(column.type)
    if condition.operator == "known":
        return column.is_valid()
    if is_list and condition.operator not in _TEXT_OPERATORS:
        raise ExpressionSyntaxError(
            label.position,
            Message("{name} is a list.", name=label.text),
            Message("Test it with has, for example: {name} has 'x'", name=label.text),
        )
    if condition.operator == "true":
        if column.type != pa.bool_():
            raise ExpressionSyntaxError(
                label.position,
                Message("{name} is not a yes/no label.", name=label.text),
                Message("Add a condition, such as > 5 or = 'x'."),
            )
        return column
    if not is_list and not _is_text(column):
        return _compare_scalars(condition, column)

    elements = column.values if is_list else column
    if pa.types.is_dictionary(elements.type):
        dictionary_matches = _compare_text(condition, elements.dictionary, match_text)
        matches = _expand_dictionary_matches(dictionary_matches, elements.indices)
    else:
        matches = _compare_text(condition, elements, match_text)
    return to_boolean_array(reduce_any_per_list(column, matches) if is_list else matches, column.is_valid())


def compare_columns(condition: LabelCondition, column: pa.Array, other_column: pa.Array) -> pa.Array:
    """Evaluate a comparison between two labels, such as `spend_30d > order_value`."""
    try:
        return pc.call_function(ARROW_COMPARISONS[condition.operator], [column, other_column])
    except pa.ArrowException:
        other_label = condition.values[0]
        cause = Message("{name} and {other} cannot be compared.", name=condition.label.text, other=other_label.text)
        raise ExpressionSyntaxError(other_label.position, cause) from None


def _is_text(column: pa.Array) -> bool:
    return bool(column.type == pa.string() or pa.types.is_dictionary(column.type))


def _compare_scalars(condition: LabelCondition, column: pa.Array) -> pa.Array:
    """Evaluate `condition` on a column of numbers, dates or booleans."""
    label = condition.label
    operator = condition.operator
    is_boolean = column.type == pa.bool_()
    if operator in _TEXT_OPERATORS or (is_boolean and operator in _ORDERING_OPERATORS):
        raise ExpressionSyntaxError(
            label.position,
            Message("{name} cannot be tested with {operator}.", name=label.text, operator=operator),
            Message("Use =.") if is_boolean else Message("Use =, > or in."),
        )
    values = [_parse_literal(literal, label.text, column.type) for literal in condition.values]
    if pa.types.is_integer(column.type) and not all(map(_fits_int32, values)):
        column = column.cast(pa.float64(), safe=False)
    value_array = pa.array(values).cast(column.type)
    if operator == "in":
        return pc.if_else(column.is_valid(), pc.is_in(column, value_array), None)
    return pc.call_function(ARROW_COMPARISONS[operator], [column, value_array[0]])


def _fits_int32(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < _INT32_LIMIT


def _parse_literal(literal: Lexeme, label_name: str, column_type: pa.DataType) -> object:
    text = literal.text
    if column_type == pa.bool_():
        if text.lower() in _BOOLEAN_LITERALS:
            return _BOOLEAN_LITERALS[text.lower()]
        cause = Message('{name} takes true or false, not "{value}".', name=label_name, value=text)
    elif column_type == pa.date32():
        if re.match(r"\d{4}\D", text):
            with suppress(ValueError, TypeError, OverflowError):
                return date(*map(int, re.split("[-/]", text)))
        cause = Message('{name} takes a date such as 2024-06-30, not "{value}".', name=label_name, value=text)
    else:
        if literal.kind == "number" or re.match(_NUMBER_PATTERN, text):
            with suppress(ValueError, OverflowError):
                return parse_number(literal)
        cause = Message('{name} takes a number, not "{value}".', name=label_name, value=text)
    raise ExpressionSyntaxError(literal.position, cause)


def _compare_text(condition: LabelCondition, distinct_values: pa.Array, match_text: TextMatcher) -> NDArray[np.bool_]:
    """Return whether each of `distinct_values` satisfies `condition`."""
    if condition.operator in _ORDERING_OPERATORS:
        return _compare_text_as_numbers(condition, distinct_values)
    matches = match_text(distinct_values)
    return ~matches if condition.operator == "!=" else matches


def _compare_text_as_numbers(condition: LabelCondition, values: pa.Array) -> NDArray[np.bool_]:
    """Evaluate an ordering on an attribute. Attributes are stored as text, even if they hold numbers."""
    non_numeric_values = values.filter(pc.invert(pc.match_substring_regex(values, _NUMBER_PATTERN)))
    if len(non_numeric_values):
        raise ExpressionSyntaxError(
            condition.label.position,
            Message(
                '{name} holds text such as "{example}", which has no order.',
                name=condition.label.text,
                example=non_numeric_values[0].as_py(),
            ),
            Message("Use = or in (…)."),
        )
    return np.asarray(_compare_scalars(condition, values.cast(pa.float64())).fill_null(False))


def _expand_dictionary_matches(dictionary_matches: NDArray[np.bool_], indices: pa.Array) -> NDArray[np.bool_]:
    """Return `dictionary_matches[indices]`. The result at a null index is arbitrary."""
    matching_codes = np.flatnonzero(dictionary_matches)
    matches = np.zeros(len(indices), bool)
    if not len(matching_codes) or not len(indices):
        return matches
    # Dropping the validity bitmap lets NumPy view the codes without a copy.
    _, data_buffer = indices.buffers()
    unmasked_indices = pa.Array.from_buffers(
        indices.type, len(indices), [None, data_buffer], null_count=0, offset=indices.offset
    )
    codes = np.asarray(unmasked_indices)
    if len(matching_codes) > _MAX_CODES_FOR_SCAN:
        return np.asarray(dictionary_matches.take(codes, mode="clip"))
    for code in matching_codes.tolist():
        matches |= codes == code
    return matches
