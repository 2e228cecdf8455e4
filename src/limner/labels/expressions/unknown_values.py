"""Tells a misspelled literal from a valid value that no user has at present."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message, join_list, join_sentences
from limner.errors import suggest_nearest_name
from limner.labels.expressions.nodes import ExpressionSyntaxError, Lexeme
from limner.labels.expressions.value_matcher import MAX_SUGGESTION_CANDIDATES, ValueMatcher

logger = logging.getLogger(__name__)

_MAX_REPORTED_LITERALS = 3  # Per condition, because each costs a search for the nearest term.
_MAX_LISTED_CHOICES = 10
_MAX_COMPARED_LENGTH = 100
_MIN_TYPO_SIMILARITY = 0.75


@dataclass
class UnknownValueChecker:
    """Collects the literals of a rule that match neither a user nor the item catalog.

    Attributes:
        errors: One error per unknown literal that is not an evident typo. It is raised only if no user matches the
            rule, so `plan != 'banned'` works on a day when nobody is banned.
    """

    errors: list[ExpressionSyntaxError] = field(default_factory=list)

    def check_literals(
        self,
        description: str,
        literals: Sequence[Lexeme],
        list_matchers: Callable[[], list[ValueMatcher]],
        *,
        is_substring: bool,
        is_strict: bool,
    ) -> None:
        """Report the `literals` that none of the matchers knows.

        Args:
            description: The label or event column that was searched.
            literals: The literals that no user has.
            list_matchers: Returns matchers over the valid values.
            is_substring: Whether a literal need only be part of a value.
            is_strict: Whether to reject unknown literals. Otherwise they are only logged.

        Raises:
            ExpressionSyntaxError: If `is_strict`, and a literal is a misspelling of a valid value.
        """
        if not literals:
            return
        matchers = list_matchers()
        is_known = np.zeros(len(literals), bool)
        for matcher in matchers:
            is_known |= matcher.match_literals(literals, is_substring)[1]
        for index in np.flatnonzero(~is_known)[:_MAX_REPORTED_LITERALS]:
            literal = literals[index]
            text = literal.text[:_MAX_COMPARED_LENGTH]
            candidates = _select_candidates(text, matchers)
            cause = Message('No user has "{value}" as {column}.', value=text, column=description)
            error = ExpressionSyntaxError(literal.position, cause, _create_hint(text, candidates))
            if is_strict and not is_substring and _is_typo(text, candidates):
                raise error
            if is_strict:
                self.errors.append(error)
            else:
                logger.warning(join_sentences(error.cause, error.hint))

    def report_errors(self, matches: pa.Array) -> None:
        """Raise the first collected error if the rule's result `matches` selects no user, and otherwise log all."""
        if self.errors and not matches.true_count:
            raise self.errors[0]
        for error in self.errors:
            logger.warning(join_sentences(error.cause, error.hint))


def _select_candidates(text: str, matchers: list[ValueMatcher]) -> list[str]:
    """Return the distinct terms and titles or, if there are too many, those with the most bigrams of `text`."""
    arrays = [terms for matcher in matchers for terms in (matcher.terms, matcher.titles) if terms is not None]
    terms = pa.chunked_array(arrays, pa.string()).drop_null().unique()
    if len(terms) > MAX_SUGGESTION_CANDIDATES:
        lowercase_terms = pc.utf8_lower(terms)
        shared_counts: NDArray[np.int64] = np.zeros(len(terms), np.int64)
        for bigram in {text[start : start + 2].lower() for start in range(len(text))}:
            shared_counts += np.asarray(pc.match_substring(lowercase_terms, bigram))
        terms = terms.take(np.argsort(-shared_counts, kind="stable")[:MAX_SUGGESTION_CANDIDATES])
    return [term[:_MAX_COMPARED_LENGTH] for term in terms.to_pylist()]


def _create_hint(text: str, candidates: list[str]) -> str | None:
    if suggestion := suggest_nearest_name(text, candidates):
        return suggestion
    if not candidates:
        return None
    return Message("Its values include: {values}.", values=join_list(candidates[:_MAX_LISTED_CHOICES]))


def _is_typo(text: str, candidates: list[str]) -> bool:
    """Return whether `text` is close to a candidate. Values that differ only in digits, such as ids, are distinct."""
    query = text.casefold()
    matches = get_close_matches(query, [term.casefold() for term in candidates], n=1, cutoff=_MIN_TYPO_SIMILARITY)
    return bool(matches) and (matches[0] == query or re.sub(r"\d", "", matches[0]) != re.sub(r"\d", "", query))
