"""Matches the literals of a rule against the distinct values of a text column."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.events.spelling import fold_case
from limner.labels.expressions.nodes import ExpressionSyntaxError, Lexeme

MAX_SUGGESTION_CANDIDATES = 2000
"""Finding the nearest term among more than these takes too long."""
_ASCII_PUNCTUATION_PATTERN = r"([!-/:-@\[-`{-~])"


@dataclass(frozen=True)
class ValueMatcher:
    """Splits and normalizes the distinct values of a column once, so that each later search is a single pass.

    Attributes:
        is_exact: Whether matching is exact, as for ids. Otherwise it ignores letter case and character width.
        is_multi_valued: Whether a value holds several terms, joined by `MULTI_VALUE_SEPARATOR`.
        get_titles: Returns the title under which each of the given terms is shown, or null. A literal may be a title.
    """

    distinct_values: pa.Array
    is_exact: bool = False
    is_multi_valued: bool = False
    get_titles: Callable[[pa.Array], pa.Array] | None = None

    @cached_property
    def terms(self) -> pa.Array:
        """The terms of all values, in order."""
        return self._term_lists.flatten() if self.is_multi_valued else self.distinct_values

    @cached_property
    def keys(self) -> pa.Array:
        """The terms in the form in which they are compared."""
        return self._normalize_terms(self.terms)

    @cached_property
    def titles(self) -> pa.Array | None:
        """The title of each term, or None if the terms have no titles."""
        return self.get_titles(self.terms) if self.get_titles else None

    @cached_property
    def _title_keys(self) -> pa.Array:
        return fold_case(self.titles)

    @cached_property
    def _term_lists(self) -> pa.Array:
        return pc.split_pattern(self.distinct_values, MULTI_VALUE_SEPARATOR)

    def match_literals(
        self, literals: Sequence[Lexeme], is_substring: bool = False, aliases: Mapping[str, str] | None = None
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which distinct values match any of `literals`, and which literals match any value.

        Args:
            literals: Terms or their titles. A literal that is a term is not compared with the titles.
            is_substring: Whether a literal need only be part of a term or title. Such literals are alternatives, so
                all count as present if one is.
            aliases: The term that a literal also matches, ignoring case, unless the literal is one of these terms.
        """
        texts = pa.array([literal.text for literal in literals], pa.string())
        if is_substring:
            term_matches = self._match_substrings(texts, literals[0].position)
            is_present = np.full(len(literals), term_matches.any())
        else:
            term_matches, is_present = _match_keys(self.keys, self._normalize_terms(texts))
            if aliases:
                targets = {term.casefold() for term in aliases.values()}
                terms = {alias.casefold(): term for alias, term in aliases.items() if alias.casefold() not in targets}
                alias_terms = pa.array([terms.get(literal.text.casefold(), literal.text) for literal in literals])
                alias_matches, is_alias = _match_keys(self.keys, self._normalize_terms(alias_terms))
                term_matches = term_matches | alias_matches
                is_present |= is_alias
            if self.get_titles and not is_present.all():
                title_matches, is_title = _match_keys(self._title_keys, fold_case(texts.filter(~is_present)))
                term_matches = term_matches | title_matches
                is_present[~is_present] = is_title
        if self.is_multi_valued:
            return reduce_any_per_list(self._term_lists, term_matches), is_present
        return term_matches, is_present

    def _match_substrings(self, texts: pa.Array, position: int) -> NDArray[np.bool_]:
        pattern = "|".join(re.sub(_ASCII_PUNCTUATION_PATTERN, r"\\\1", text) for text in fold_case(texts).to_pylist())
        try:
            matches = pc.match_substring_regex(self.keys, pattern, ignore_case=self.is_exact)
            if self.get_titles:
                matches = pc.or_kleene(matches, pc.match_substring_regex(self._title_keys, pattern))
        except pa.ArrowInvalid:
            raise ExpressionSyntaxError(position, Message("the search text is too long.")) from None
        return np.asarray(matches.fill_null(False))

    def _normalize_terms(self, terms: pa.Array) -> pa.Array:
        return terms if self.is_exact else fold_case(terms)


def _match_keys(keys: pa.Array, literal_keys: pa.Array) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which `keys` are in `literal_keys`, and which `literal_keys` are in `keys`."""
    key_matches = pc.is_in(keys, literal_keys)
    return np.asarray(key_matches), np.array(pc.is_in(literal_keys, keys.filter(key_matches)))


def reduce_any_per_list(lists: pa.Array, element_matches: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which of `lists` have a matching element. `element_matches` covers the elements of all lists in order."""
    element_indices = np.flatnonzero(element_matches).astype(np.int32)
    list_indices = np.searchsorted(np.asarray(lists.offsets), element_indices, side="right") - 1
    list_matches = np.zeros(len(lists), bool)
    list_matches[list_indices] = True
    return list_matches


def to_boolean_array(mask: NDArray[np.bool_], is_known: pa.Array | None = None) -> pa.Array:
    """Convert `mask` to an Arrow array, with null where `is_known` is false."""
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))  # Several times faster than Arrow's own conversion.
    array = pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])
    return array if is_known is None else pc.if_else(is_known, array, None)
