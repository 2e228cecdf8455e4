"""The stored text model, which gives any item its keywords, topic and text neighbors without a build.

The file is memory-mapped, and this module needs neither SciPy nor Numba.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.models.serialization import read_model_file, write_model_file
from limner.models.text.fields import FieldRole, TextField
from limner.models.text.keywords import compute_keyword_weights, list_keywords
from limner.models.text.neighbors import NeighborIndex, SparseRows, find_top_indices, score_pair
from limner.models.text.vectors import (
    SIMILARITY_ROLE_WEIGHTS,
    TOPIC_ROLE_WEIGHTS,
    Corpus,
    SparseVectors,
    Weights,
    compute_idf,
    compute_vectors,
)
from limner.storage.snapshots import Snapshot

MAX_TERMS_PER_ITEM = 64
"""The number of terms of each item that text neighbors are found with."""

_MAX_SHARED_KEYWORDS = 3


class ItemTerms(NamedTuple):
    """The topic of an item, which is None if it has no word of any topic, and its keywords, best first."""

    topic: str | None
    keywords: list[str]


class TextNeighbor(NamedTuple):
    """An item with similar text, its similarity from 0 to 1, and the words that contribute most to it."""

    item: str
    score: float
    shared_keywords: list[str]


@dataclass(frozen=True)
class _Query:
    """One tokenized item.

    Attributes:
        corpus: Its tokens, with term indices of its own.
        model_terms: The index of each of its terms in the model, or -1 for an unknown term.
        document_frequencies: The number of the model's items that have each of its terms.
    """

    corpus: Corpus
    model_terms: NDArray[np.int64]
    document_frequencies: NDArray[np.int64]

    def compute_vector(self, term_weights: Weights, role_weights: NDArray[np.float64]) -> SparseVectors:
        """Return the item's unit vector."""
        return compute_vectors(next(self.corpus.iter_term_counts()), term_weights, role_weights)


@dataclass(frozen=True)
class TextModel:
    """The vocabulary, the topics and the inverted index of the items of one build.

    Each method takes the attributes of an item by name, including `item` and `title`, and ignores those that the build
    did not read as text.

    Attributes:
        field_names: The attributes that are read as text.
        field_roles: The `FieldRole` of each.
        item_ids: The items of the build, in ascending order.
        term_hashes: The `hash_stems` value of each term, in ascending order.
        hash_terms: The term index of each of `term_hashes`.
        spellings: The word that each term is shown as.
        document_frequencies: The number of items that have each term.
        item_texts: The index of each item's text in `neighbor_index`.
        neighbor_index: The distinct texts.
        topic_names: The display name of each topic.
        topic_index: The topics of each term, with the term's weight in their unit centroids.
    """

    field_names: Annotated[list[str], StoredAs("field_names")]
    field_roles: Annotated[list[int], StoredAs("field_roles")]
    item_ids: Annotated[pa.Array, StoredAs("item_ids")]
    term_hashes: Annotated[NDArray[np.uint64], StoredAs("term_hashes")]
    hash_terms: Annotated[NDArray[np.int64], StoredAs("hash_terms")]
    spellings: Annotated[pa.Array, StoredAs("spellings")]
    document_frequencies: Annotated[NDArray[np.int64], StoredAs("document_frequencies")]
    item_texts: Annotated[NDArray[np.int64], StoredAs("item_texts")]
    neighbor_index: Annotated[NeighborIndex, StoredAs("neighbor_index")]
    topic_names: Annotated[list[str], StoredAs("topic_names")]
    topic_index: Annotated[SparseRows, StoredAs("topic_index")]

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically."""
        write_model_file(path, {}, self)

    def describe_item(self, attributes: Mapping[str, object]) -> ItemTerms:
        """Return the keywords of an item, and the topic whose centroid is nearest to its text."""
        query = self._parse_item(attributes)
        spellings = pa.array(self._get_spellings(query), pa.string())
        keyword_weights = compute_keyword_weights(query.document_frequencies, len(self.item_ids))
        keywords = list_keywords(query.corpus, keyword_weights, spellings)[0].as_py()

        idf = compute_idf(query.document_frequencies, len(self.item_ids))
        vector = query.compute_vector(idf * (query.model_terms >= 0), TOPIC_ROLE_WEIGHTS)
        model_terms = query.model_terms[vector.term_indices]
        scores = self.topic_index.sum_rows(model_terms, vector.weights, len(self.topic_names))
        return ItemTerms(self.topic_names[scores.argmax()] if scores.any() else None, keywords)

    def score_items(self, attributes: Mapping[str, object]) -> Weights:
        """Return the similarity of an item to each of `item_ids`."""
        return self._score_query(self._parse_item(attributes))[0]

    def find_neighbors(self, attributes: Mapping[str, object], n: int) -> list[TextNeighbor]:
        """Return up to `n` items with the most similar text, best first, without the item `attributes["item"]`."""
        query = self._parse_item(attributes)
        scores, vector = self._score_query(query)
        candidates = find_top_indices(scores, n + 1)
        is_other_item = pc.not_equal(self.item_ids.take(candidates), str(attributes.get("item", "")))
        neighbors = candidates[np.asarray(is_other_item)][:n]
        return list(
            map(
                TextNeighbor,
                self.item_ids.take(neighbors).to_pylist(),
                scores[neighbors].tolist(),
                self._list_shared_keywords(query, vector, neighbors),
            )
        )

    def compute_similarity(self, first: Mapping[str, object], second: Mapping[str, object]) -> float:
        """Return the score that `second` would have as a text neighbor of `first` if it were the only item."""
        weights_by_stem = []
        for query in map(self._parse_item, (first, second)):
            vector = self._compute_similarity_vector(query)
            stems = map(query.corpus.stems.__getitem__, vector.term_indices)
            weights_by_stem.append(dict(zip(stems, vector.weights.tolist(), strict=True)))
        first_weights, second_weights = weights_by_stem
        return score_pair(sum(weight * second_weights.get(stem, 0) for stem, weight in first_weights.items()))

    def _parse_item(self, attributes: Mapping[str, object]) -> _Query:
        fields = list(map(TextField, self.field_names, map(FieldRole, self.field_roles)))
        if "title" not in self.field_names:  # A new item may have a title although no item of the build has one.
            fields.insert(0, TextField("title", FieldRole.TITLE))
        corpus = Corpus.from_item(attributes, fields)
        hashes = hash_stems(corpus.stems)
        positions = np.minimum(np.searchsorted(self.term_hashes, hashes), len(self.term_hashes) - 1)
        is_known = self.term_hashes[positions] == hashes
        model_terms = np.where(is_known, self.hash_terms[positions], -1)
        return _Query(corpus, model_terms, np.where(is_known, self.document_frequencies[model_terms], 0))

    def _get_spellings(self, query: _Query) -> list[str]:
        """Return the model's spelling of each term of `query`, or the item's own for an unknown term."""
        return [
            self.spellings[model_term].as_py() if model_term >= 0 else spelling
            for model_term, spelling in zip(query.model_terms.tolist(), query.corpus.choose_spellings(), strict=True)
        ]

    def _compute_similarity_vector(self, query: _Query) -> SparseVectors:
        idf = compute_idf(query.document_frequencies, len(self.item_ids))
        return query.compute_vector(idf, SIMILARITY_ROLE_WEIGHTS).select_largest(MAX_TERMS_PER_ITEM)

    def _score_query(self, query: _Query) -> tuple[Weights, SparseVectors]:
        """Return the similarity to each item, and the entries of the query's vector whose terms the model has."""
        vector = self._compute_similarity_vector(query)
        vector = vector.select_entries(query.model_terms[vector.term_indices] >= 0)
        model_terms = query.model_terms[vector.term_indices]
        return self.neighbor_index.score_texts(model_terms, vector.weights)[self.item_texts], vector

    def _list_shared_keywords(
        self, query: _Query, vector: SparseVectors, item_indices: NDArray[np.int64]
    ) -> list[list[str]]:
        """Return, for each of `item_indices`, the terms with the largest contributions to its similarity."""
        model_terms = query.model_terms[vector.term_indices]
        positions, terms, weights = self.neighbor_index.text_terms.take_rows(self.item_texts[item_indices])
        entries, columns = np.nonzero(terms[:, None] == model_terms)
        contributions = np.zeros((len(item_indices), len(model_terms)), np.float32)
        contributions[positions[entries], columns] = weights[entries] * vector.weights[columns]
        words = self.spellings.take(model_terms).to_pylist()
        best_columns = np.argsort(-contributions, axis=1, kind="stable")[:, :_MAX_SHARED_KEYWORDS].tolist()
        return [
            [words[column] for column in columns if item_contributions[column]]
            for item_contributions, columns in zip(contributions, best_columns, strict=True)
        ]


def hash_stems(stems: Iterable[str]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each stem, which is the same in every process."""
    return np.frombuffer(b"".join(blake2b(stem.encode(), digest_size=8).digest() for stem in stems), "<u8")


def load_text_model(snapshot: Snapshot) -> TextModel | None:
    """Memory-map the text model of `snapshot`, or return None if its items have no text."""
    path = snapshot.text_model_path
    return cast("TextModel", read_model_file(path).read_value("", TextModel)) if path.exists() else None
