"""Rules that exclude items, such as postage or fuel, by id or attribute.

A rule is `PATTERN`, which is matched against item ids, or `ATTRIBUTE=PATTERN`. A pattern that starts with `^` or `re:`
is a regular expression. Any other pattern is a comma-separated list of values with the wildcards `*` and `?`.
"""

import fnmatch
import re
import time
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_sentences
from limner.data.events.audit import ImportAudit
from limner.data.events.record import CONTEXT_PREFIX, MULTI_VALUE_SEPARATOR, ROLE_TYPES
from limner.errors import InvalidParameterError, LimitExceededError

MAX_REGEX_SECONDS = 1.0
"""The CPU time that a regular expression may take on all values, beyond `_REGEX_SECONDS_PER_VALUE` for each."""
_REGEX_SECONDS_PER_VALUE = 0.001


def find_excluded_items(rules: Sequence[str], tables: Sequence[pa.Table]) -> tuple[pa.Array, list[Text]]:
    """Return the distinct items that match any of `rules`, and one audit note per rule.

    Each of `tables` has the column `item` and any number of attribute columns.

    Raises:
        InvalidParameterError: If a rule contains an invalid regular expression.
        LimitExceededError: If a regular expression backtracks for longer than `MAX_REGEX_SECONDS`.
    """
    excluded_items = []
    notes = []
    for rule in rules:
        attribute, pattern = _parse_rule(rule)
        is_match = _compile_pattern(pattern.strip(), is_item_id=attribute == "item")
        matches_by_column = []
        for table in tables:
            column_names = [name for name in table.column_names if _is_attribute_column(name, attribute)]
            matches_by_column += [_find_matching_items(table, name, is_match) for name in column_names]
        rule_items = _concatenate_distinct(matches_by_column)
        excluded_items.append(rule_items)
        note: Text = Message("Items excluded by {rule}: {count:,}.", rule=rule, count=len(rule_items))
        if not matches_by_column:
            warning = Message('No items file or log has the attribute "{attribute}" yet.', attribute=attribute)
            note = join_sentences(note, warning)
        notes.append(note)
    return _concatenate_distinct(excluded_items), notes


def find_rule_columns(rules: Sequence[str], audit: ImportAudit) -> dict[str, str]:
    """Map each source column whose header is an attribute in `rules` to the name under which it is stored."""
    attributes = [attribute for attribute, _ in map(_parse_rule, rules)]
    stored_names = {}
    for interpretation in audit.columns:
        header = interpretation.column
        if not any(_is_attribute_column(header, attribute) for attribute in attributes):
            continue
        if not interpretation.role:
            stored_names[header] = CONTEXT_PREFIX + header
        elif interpretation.role in ROLE_TYPES:
            stored_names[header] = interpretation.role
    return stored_names


def _parse_rule(rule: str) -> tuple[str, str]:
    """Split `rule` into its attribute and its pattern."""
    attribute, _, pattern = rule.partition("=")
    if pattern and re.fullmatch(r"[\w .-]+", attribute):
        return attribute, pattern
    return "item", rule


def _is_attribute_column(column_name: str, attribute: str) -> bool:
    """Compare the two names, ignoring case, punctuation and the context prefix."""
    return _normalize_name(column_name.removeprefix(CONTEXT_PREFIX)) == _normalize_name(attribute)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _compile_pattern(pattern: str, is_item_id: bool) -> Callable[[str], bool]:
    """Return a predicate for column values. Wildcard patterns are case-sensitive only for item ids."""
    if pattern.startswith(("^", "re:")):
        return _compile_regex(pattern)

    wildcard_patterns = {pattern, *(alternative.strip() for alternative in pattern.split(","))}
    # fnmatch would read "[" as the start of a character class; "[[]" matches it literally.
    alternatives = (fnmatch.translate(wildcard.replace("[", "[[]")) for wildcard in wildcard_patterns)
    wildcard_regex = re.compile("|".join(alternatives), re.NOFLAG if is_item_id else re.IGNORECASE)

    def is_match(value: str) -> bool:
        candidates = {value} if is_item_id else {value, *value.split(MULTI_VALUE_SEPARATOR)}
        return any(wildcard_regex.match(candidate) for candidate in candidates)

    return is_match


def _compile_regex(pattern: str) -> Callable[[str], bool]:
    import regex  # Unlike `re`, it has a timeout, and unlike Arrow's RE2, it has lookahead.

    hint = Message("Correct the value of {option}.", option=Option("exclude_items"))
    try:
        compiled_pattern = regex.compile(pattern.removeprefix("re:"))
    except regex.error as error:
        raise InvalidParameterError(
            Message(
                'The item exclusion pattern "{pattern}" is not a regular expression: {cause}.',
                pattern=pattern,
                cause=str(error),
            ),
            hint=hint,
            parameter="exclude_items",
            value=pattern,
        ) from None
    remaining_seconds = MAX_REGEX_SECONDS

    def is_match(value: str) -> bool:
        nonlocal remaining_seconds
        start_seconds = time.thread_time()
        try:
            match = compiled_pattern.search(value, timeout=max(remaining_seconds, 0.0))
        except TimeoutError:
            raise LimitExceededError(
                Message(
                    'The item exclusion pattern "{pattern}" backtracks for more than {limit:g} s on "{value}".',
                    pattern=pattern,
                    limit=MAX_REGEX_SECONDS,
                    value=value,
                ),
                hint=hint,
                parameter="exclude_items",
                value=pattern,
            ) from None
        elapsed_seconds = time.thread_time() - start_seconds
        remaining_seconds = min(remaining_seconds + _REGEX_SECONDS_PER_VALUE - elapsed_seconds, MAX_REGEX_SECONDS)
        return match is not None

    return is_match


def _find_matching_items(table: pa.Table, column_name: str, is_match: Callable[[str], bool]) -> pa.Array:
    column = table[column_name].cast(pa.string())
    matching_values = [value for value in column.unique().drop_null().to_pylist() if is_match(value)]
    return table["item"].filter(pc.is_in(column, pa.array(matching_values, pa.string()))).unique().drop_null()


def _concatenate_distinct(arrays: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.string()), *arrays]).unique()
