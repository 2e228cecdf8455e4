"""Integer encoding of multi-valued text columns, such as tags, categories and user attributes.

A *value* is the whole content of a field, such as "jazz|blues". A *term* is one of its parts, such as "jazz".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.interactions.vocabulary import CodeArray, Vocabulary
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, encode_pairs


@dataclass(frozen=True)
class MultiValueDictionary:
    """The distinct values of a multi-valued column, split into terms.

    Attributes:
        terms: All distinct terms.
        value_terms: A value-by-term matrix.
    """

    terms: Vocabulary
    value_terms: CsrMatrix

    @classmethod
    def encode_columns(
        cls, columns: list[pa.ChunkedArray], prefixes: list[str] | None = None
    ) -> tuple[MultiValueDictionary, CodeArray]:
        """Return the dictionary of the concatenated `columns`, and the value code of each of their rows.

        `prefixes` optionally gives one string per column, which is prepended to each of that column's terms.
        """
        if prefixes:
            columns = [_prefix_terms(column, prefix) for column, prefix in zip(columns, prefixes, strict=True)]
        chunks = [chunk for column in columns for chunk in column.chunks]
        values, value_codes = Vocabulary.encode_column(pa.chunked_array(chunks, pa.string()))
        term_lists = pc.split_pattern(values.ids, MULTI_VALUE_SEPARATOR)
        terms, term_codes = Vocabulary.encode_column(pa.chunked_array([term_lists.flatten()]))
        parent_values = np.asarray(pc.list_parent_indices(term_lists))
        value_terms = CsrMatrix.from_pair_counts(parent_values, term_codes, len(values), len(terms))
        return cls(terms, value_terms), value_codes

    def explode_values(self, value_codes: CodeArray) -> tuple[Vocabulary, NDArray[np.uint32], CodeArray]:
        """Expand `value_codes` to one element per term occurrence.

        Returns:
            The vocabulary of the terms that occur; and for each occurrence, its index in `value_codes` and its code in
            that vocabulary.
        """
        if (self.value_terms.get_row_lengths() == 1).all():
            source_indices = np.flatnonzero(value_codes >= 0).astype(np.uint32)
            term_by_value = self.value_terms.column_indices.view(np.int32)
            terms, term_codes = self.terms.restrict_to_codes(term_by_value[value_codes[source_indices]])
            return terms, source_indices, term_codes
        occurrences = self.value_terms.take_rows(value_codes)
        terms, term_codes = self.terms.restrict_to_codes(occurrences.column_indices.view(np.int32))
        return terms, occurrences.get_row_indices(), term_codes


@dataclass(frozen=True)
class EntityAttributes:
    """(entity, value) pairs, where an entity is a user or an item.

    Attributes:
        entity_codes: The user or item of each pair.
        value_codes: The value of each pair, or -1 if it is null.
        dictionary: The terms of each value.
    """

    entity_codes: CodeArray
    value_codes: CodeArray
    dictionary: MultiValueDictionary

    def build_term_matrix(
        self, entity_codes: CodeArray, value_codes: CodeArray, entity_count: int
    ) -> tuple[Vocabulary, CsrMatrix]:
        """Return the terms of the given pairs and a binary entity-by-term matrix. Pairs with a -1 are ignored."""
        is_valid = (entity_codes >= 0) & (value_codes >= 0)
        pair_keys = np.sort(encode_pairs(entity_codes, value_codes)[is_valid])
        pair_keys = pair_keys[np.diff(pair_keys, prepend=-1) > 0]  # several times faster than np.unique, which hashes
        # A pair key has the entity code in its high 32 bits and the value code in its low 32 bits.
        pair_entities = pair_keys >> 32
        pair_values = pair_keys.astype(np.int32)
        terms, pair_indices, term_codes = self.dictionary.explode_values(pair_values)
        counts = CsrMatrix.from_pair_counts(pair_entities[pair_indices], term_codes, entity_count, len(terms))
        return terms, counts.with_values(IMPLICIT_ONES)


def _prefix_terms(column: pa.ChunkedArray, prefix: str) -> pa.ChunkedArray:
    later_terms_prefixed = pc.replace_substring(column, MULTI_VALUE_SEPARATOR, MULTI_VALUE_SEPARATOR + prefix)
    return pc.binary_join_element_wise(prefix, later_terms_prefixed, "")
