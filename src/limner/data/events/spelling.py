"""Spelling normalization for tags, categories, brands and payment methods: "Beauty" and "BEAUTY." are one term."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import MULTI_VALUE_SEPARATOR

NORMALIZED_ROLES = ("tag", "category", "brand", "payment")

SpellingMap = dict[str, dict[str, str]]
"""For each role, the replacement of every column value that changes."""


def compute_spelling_replacements(value_counts: Mapping[str, int], display_names: Mapping[str, str]) -> dict[str, str]:
    """Map column values to their normalized form, omitting those that do not change.

    Each term is replaced by its display name, if it has one, and then by the most frequent variant of that spelling.
    A term that contains a digit may be an id, so it is not merged with variants.

    Args:
        value_counts: The frequency of each distinct column value. A value may consist of several terms.
        display_names: Names for terms that are codes, such as tag ids.
    """
    term_counts: Counter[str] = Counter()
    for value, count in value_counts.items():
        for term in value.split(MULTI_VALUE_SEPARATOR):
            term_counts[display_names.get(term, term)] += count
    term_replacements = _choose_canonical_spellings(term_counts)
    term_replacements |= {term: term_replacements.get(name, name) for term, name in display_names.items()}
    if not term_replacements:
        return {}

    value_replacements = {}
    for value in value_counts:
        terms = (term_replacements.get(term, term) for term in value.split(MULTI_VALUE_SEPARATOR))
        normalized_value = MULTI_VALUE_SEPARATOR.join(terms)
        if normalized_value != value:
            value_replacements[value] = normalized_value
    return value_replacements


def normalize_spellings(table: pa.Table, spelling_map: SpellingMap | None = None) -> pa.Table:
    """Apply `spelling_map` to `table`. Without a map, the replacements are computed from the table itself."""
    for role in set(NORMALIZED_ROLES) & set(table.column_names):
        column = table[role]
        if spelling_map is None:
            replacements = compute_spelling_replacements(_count_normalizable_values(column), display_names={})
        else:
            replacements = spelling_map.get(role, {})
        if replacements:
            replaced_values = pa.array(replacements.values()).take(pc.index_in(column, pa.array(replacements)))
            table = table.set_column(table.column_names.index(role), role, pc.coalesce(replaced_values, column))
    return table


def match_terms(terms: pa.Array, query_terms: Sequence[str]) -> pa.Array:
    """Return whether each of `terms` is in `query_terms`, ignoring case and character width."""
    return pc.is_in(fold_case(terms), fold_case(pa.array(query_terms, pa.string())))


def fold_case(terms: pa.Array) -> pa.Array:
    """Return `terms` NFKC-normalized, in lowercase, and without surrounding whitespace."""
    return pc.utf8_trim_whitespace(pc.utf8_lower(pc.utf8_normalize(terms, "NFKC")))


def _choose_canonical_spellings(term_counts: Counter[str]) -> dict[str, str]:
    """Map each term that has spelling variants to the most frequent variant. Ties go to the first in sort order."""
    variants_by_key = defaultdict(list)
    for term in term_counts:
        if not any(map(str.isdigit, term)):
            words = unicodedata.normalize("NFKC", term).casefold().rstrip(".。").split()
            variants_by_key[" ".join(words) or term].append(term)
    canonical_spellings: dict[str, str] = {}
    for variants in variants_by_key.values():
        if len(variants) > 1:
            most_frequent = min(variants, key=lambda variant: (-term_counts[variant], variant))
            canonical_spellings |= dict.fromkeys(variants, most_frequent)
    return canonical_spellings


def _count_normalizable_values(column: pa.ChunkedArray) -> dict[str, int]:
    """Count the distinct values of `column`, except single terms with a digit, which never change."""
    value_counts = pc.value_counts(column.drop_null())
    is_normalizable = pc.match_substring_regex(
        value_counts.field("values"), rf"^\D*$|{re.escape(MULTI_VALUE_SEPARATOR)}"
    )
    values, counts = value_counts.filter(is_normalizable).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))
