"""TF-IDF vectors of items. A build and a request use the same functions, and neither SciPy nor Numba is needed.

A term is the stem of a word. The weight of a term in an item is the sum over the item's field roles of
`role weight * ln(1 + count) * idf / norm of that role's vector`, and each item's vector has unit length.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.models.text.fields import FieldRole, TextField
from limner.models.text.words import PHRASE_BREAK, split_tokens, stem_word

Indices = NDArray[np.int32]
Weights = NDArray[np.float32]

NO_TERM = -1
"""The term index of a phrase break."""

SIMILARITY_ROLE_WEIGHTS = np.array([1.0, 0.5, 0.85, 0.4, 0.5])
"""The weight of each `FieldRole` in the vectors that text neighbors are found with."""

TOPIC_ROLE_WEIGHTS = np.array([1.0, 0.6, 0.7, 0.8, 0.0])
"""The weight of each `FieldRole` in the vectors that topics are found with."""

_ITEMS_PER_BLOCK = 10_000
_SINGULAR_PREFERENCE = 3  # A plural is shown only if it is this many times as frequent, so that keywords are stable.


@dataclass(frozen=True)
class TokenBlock:
    """The tokens of consecutive items.

    Attributes:
        word_indices: The word of each token, in the order of item, role and position. Word 0 is `PHRASE_BREAK`.
        token_counts: The number of tokens of each item (row) and role (column).
    """

    word_indices: Indices
    token_counts: Indices

    def get_segment_indices(self) -> NDArray[np.int64]:
        """Return `item * len(FieldRole) + role` for each token."""
        return np.repeat(np.arange(self.token_counts.size), self.token_counts.ravel())


@dataclass(frozen=True)
class TermCounts:
    """How often each term occurs in each role of each item of a block, sorted by item, role and term."""

    item_count: int
    item_indices: NDArray[np.int64]
    roles: NDArray[np.int64]
    term_indices: NDArray[np.int64]
    counts: NDArray[np.int64]

    @classmethod
    def from_tokens(cls, block: TokenBlock, word_terms: Indices) -> TermCounts:
        """Count the tokens of `block`, given the term index of each word."""
        token_terms = word_terms[block.word_indices]
        keys = (block.get_segment_indices() << 32 | token_terms)[token_terms != NO_TERM]
        keys, counts = np.unique(keys, return_counts=True)
        item_indices, roles = np.divmod(keys >> 32, len(FieldRole))
        return cls(len(block.token_counts), item_indices, roles, keys & 0xFFFFFFFF, counts)


@dataclass(frozen=True)
class SparseVectors:
    """One sparse vector per item, as entries that are sorted by item."""

    item_count: int
    item_indices: NDArray[np.int64]
    term_indices: NDArray[np.int64]
    weights: Weights

    def select_largest(self, max_count: int) -> SparseVectors:
        """Keep the `max_count` largest entries of each item, in descending order. Ties keep their order."""
        # Positive floats have the same order as their bit patterns.
        order = np.argsort((self.item_indices << 32) - self.weights.view(np.int32), kind="stable")
        ranks = np.arange(len(order)) - self.get_offsets()[self.item_indices]
        return self.select_entries(order[ranks < max_count])

    def select_entries(self, entries: NDArray[np.int64] | NDArray[np.bool_]) -> SparseVectors:
        """Return the vectors with only `entries`, a mask or indices that keep the items in order."""
        return SparseVectors(
            self.item_count, self.item_indices[entries], self.term_indices[entries], self.weights[entries]
        )

    def get_offsets(self) -> NDArray[np.int64]:
        """Return the index of each item's first entry, followed by the number of entries."""
        return np.searchsorted(self.item_indices, np.arange(self.item_count + 1))


@dataclass(frozen=True)
class Corpus:
    """The tokenized text of some items. Term indices do not depend on the order of the items.

    Attributes:
        blocks: The tokens of the items, in order.
        words: The distinct words, starting with `PHRASE_BREAK`.
        word_terms: The term index of each word.
        stems: The stem of each term, in ascending order.
    """

    blocks: list[TokenBlock]
    words: list[str]
    word_terms: Indices
    stems: list[str]

    @classmethod
    def from_table(cls, items: pa.Table, fields: Sequence[TextField]) -> Corpus:
        """Tokenize the columns `fields` of `items`."""
        batches = items.select([field.name for field in fields]).combine_chunks().to_batches(_ITEMS_PER_BLOCK)
        return cls._from_batches(
            (zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in batches), fields
        )

    @classmethod
    def from_item(cls, attributes: Mapping[str, object], fields: Sequence[TextField]) -> Corpus:
        """Tokenize one item. Attribute names ignore case, and a list value is read as its elements."""
        values = {name.casefold(): value for name, value in attributes.items()}
        values.setdefault("tag", values.get("tags"))
        texts = []
        for field in fields:
            value = values.get(field.name.casefold())
            if isinstance(value, list):
                value = "|".join(map(str, value))
            texts.append(value if isinstance(value, str) else None)
        return cls._from_batches([[texts]], fields)

    @classmethod
    def _from_batches(cls, batches: Iterable[Iterable[Sequence[str | None]]], fields: Sequence[TextField]) -> Corpus:
        word_indices: dict[str, int] = defaultdict(count(1).__next__, {PHRASE_BREAK: 0})
        blocks = [_tokenize_rows(rows, fields, word_indices) for rows in batches]
        words = list(word_indices)
        word_stems = [stem_word(word) for word in words[1:]]
        stems = sorted(set(word_stems))
        term_indices = {stem: index for index, stem in enumerate(stems)}
        word_terms = np.array([NO_TERM, *map(term_indices.__getitem__, word_stems)], np.int32)
        return cls(blocks, words, word_terms, stems)

    @property
    def item_count(self) -> int:
        return sum(len(block.token_counts) for block in self.blocks)

    def iter_term_counts(self) -> Iterator[TermCounts]:
        """Yield the term counts of each block."""
        return (TermCounts.from_tokens(block, self.word_terms) for block in self.blocks)

    def count_items_per_term(self) -> NDArray[np.int64]:
        """Return the document frequency of each term."""
        frequencies = np.zeros(len(self.stems), np.int64)
        for counts in self.iter_term_counts():
            keys = np.sort(counts.item_indices << 32 | counts.term_indices)
            distinct_keys = keys[np.diff(keys, prepend=-1) > 0]
            frequencies += np.bincount(distinct_keys & 0xFFFFFFFF, minlength=len(frequencies))
        return frequencies

    def choose_spellings(self) -> list[str]:
        """Return the word that each term is shown as: its most frequent form, with a preference for the singular."""
        word_counts = sum(np.bincount(block.word_indices, minlength=len(self.words)) for block in self.blocks)
        scores = np.where([word.endswith("s") for word in self.words], 1, _SINGULAR_PREFERENCE) * word_counts
        spellings = [""] * len(self.stems)
        for _, word, term_index in sorted(
            zip(scores[1:].tolist(), self.words[1:], self.word_terms[1:].tolist(), strict=True)
        ):
            spellings[term_index] = word
        return spellings


def compute_idf(document_frequencies: NDArray[np.int64], item_count: int) -> Weights:
    """Return the inverse document frequency, ln(1 + items / items with the term). It is positive."""
    return np.log1p(item_count / np.maximum(document_frequencies, 1)).astype(np.float32)


def compute_vectors(counts: TermCounts, term_weights: Weights, role_weights: NDArray[np.float64]) -> SparseVectors:
    """Return the unit vector of each item, without the terms and the roles whose weight is 0."""
    is_used = (term_weights[counts.term_indices] > 0) & (role_weights[counts.roles] > 0)
    item_indices = counts.item_indices[is_used]
    roles = counts.roles[is_used]
    term_indices = counts.term_indices[is_used]
    weights = np.log1p(counts.counts[is_used]) * term_weights[term_indices]
    scaled_weights = _normalize_groups(weights, item_indices * len(FieldRole) + roles) * role_weights[roles]
    keys, entry_indices = np.unique(item_indices << 32 | term_indices, return_inverse=True)
    unit_weights = _normalize_groups(np.bincount(entry_indices, scaled_weights), keys >> 32)
    return SparseVectors(counts.item_count, keys >> 32, keys & 0xFFFFFFFF, unit_weights.astype(np.float32))


def _normalize_groups(weights: NDArray[np.number], group_indices: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(weights / np.sqrt(np.bincount(group_indices, weights**2))[group_indices], np.float64)


def _tokenize_rows(
    rows: Iterable[Sequence[str | None]], fields: Sequence[TextField], word_indices: dict[str, int]
) -> TokenBlock:
    """Tokenize `rows`, which have one text per field, and add their new words to `word_indices`."""
    columns = sorted(enumerate(field.role for field in fields), key=lambda column: column[1])
    tokens = array("i")
    token_counts = array("i")
    for row in rows:
        row_counts = [0] * len(FieldRole)
        for column_index, role in columns:
            text = row[column_index]
            if text and (role != FieldRole.TITLE or not row_counts[role]):
                start = len(tokens)
                tokens.extend(map(word_indices.__getitem__, split_tokens(text)))
                tokens.append(0)  # A phrase ends with its field.
                row_counts[role] += len(tokens) - start
        token_counts.extend(row_counts)
    return TokenBlock(np.array(tokens, np.int32), np.array(token_counts, np.int32).reshape(-1, len(FieldRole)))
