"""Derives the keywords, the topics and the text model of a catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from limner.common.threads import limit_blas_threads
from limner.models.association.baskets import Baskets
from limner.models.text.clustering import (
    MAX_SMALL_CATALOG_SIZE,
    NO_TOPIC,
    build_membership_matrix,
    cluster_rows,
    embed_items,
)
from limner.models.text.co_purchases import encode_basket_texts, find_co_purchases
from limner.models.text.continuity import TopicHistory, Topics, extend_topics, inherit_names
from limner.models.text.fields import FieldRole, TextField
from limner.models.text.keywords import compute_keyword_weights, list_keywords
from limner.models.text.model import MAX_TERMS_PER_ITEM, TextModel, hash_stems
from limner.models.text.naming import TitlePhrases, choose_name_phrases, move_to_named_clusters, split_off_bestsellers
from limner.models.text.neighbors import NeighborIndex, SparseRows
from limner.models.text.term_weights import compute_topic_factors
from limner.models.text.vectors import (
    SIMILARITY_ROLE_WEIGHTS,
    TOPIC_ROLE_WEIGHTS,
    Corpus,
    Weights,
    compute_idf,
    compute_vectors,
)

_UBIQUITOUS_TERM_FACTOR = 0.2  # A word of nearly all items rarely names a topic.
_MAX_TOPIC_TERM_COUNT = 30_000


@dataclass(frozen=True)
class TextAnalysis:
    """The result of `analyze_item_text`.

    Attributes:
        item_terms: One row per item, with the columns `item`, `topic` and `keywords`.
        model: Describes items that are added later.
        history: The input that keeps the topics of the next analysis stable.
    """

    item_terms: pa.Table
    model: TextModel
    history: TopicHistory


def analyze_item_text(
    items: pa.Table,
    fields: Sequence[TextField],
    basket_sets: list[Baskets],
    history: TopicHistory | None = None,
    display_names: Mapping[str, str] | None = None,
    *,
    force_recluster: bool = False,
) -> TextAnalysis | None:
    """Derive keywords, topics and a text model, or return None if the text has no words.

    Items with the same words have the same topic, and neither ids nor the order of the items affect a new clustering.

    Args:
        items: One row per item, sorted by the column `item`.
        fields: The text columns of `items`, from `select_text_fields`.
        basket_sets: The groups of items that were bought together.
        history: The topics of the previous analysis, if any.
        display_names: The name to show for a topic, by its derived name, ignoring case.
        force_recluster: Whether `history` only provides names, even if the catalog has changed little.
    """
    corpus = Corpus.from_table(items, fields)
    if not corpus.stems:
        return None
    item_ids = items["item"]
    frequencies = corpus.count_items_per_term()
    idf = compute_idf(frequencies, len(items))
    spellings = corpus.choose_spellings()
    term_hashes = hash_stems(corpus.stems)
    keyword_weights = compute_keyword_weights(frequencies, len(items))

    # Hash order is pseudorandom, so the first texts are a sample.
    item_hashes = _hash_texts(corpus, term_hashes)
    text_hashes, text_items, item_texts = np.unique(item_hashes, return_index=True, return_inverse=True)
    topic_factors = compute_topic_factors(corpus)
    vectors = _build_topic_vectors(corpus, text_items, idf, keyword_weights, topic_factors)
    basket_texts = encode_basket_texts(basket_sets, item_ids, item_texts, len(text_hashes))
    co_purchases = find_co_purchases(basket_texts)
    name_factors = np.where(keyword_weights > 0, topic_factors, _UBIQUITOUS_TERM_FACTOR * topic_factors)
    titles = TitlePhrases.from_corpus(corpus, text_items, basket_texts.count_column_entries(), name_factors, spellings)

    with limit_blas_threads():
        embedding = embed_items(_select_shared_terms(vectors), co_purchases)
        embedding[np.diff(vectors.indptr) == 0] = 0
        labels = cluster_rows(embedding)
        if len(labels) > MAX_SMALL_CATALOG_SIZE:
            labels = split_off_bestsellers(titles, labels)
        labels = move_to_named_clusters(titles, labels, embedding)
        topics = _name_clusters(titles, labels)
        clustered_text_count = len(text_hashes)
        if history is not None:
            previous_topics, is_unchanged = history.find_previous_topics(item_ids, item_texts, text_hashes)
            if force_recluster or history.is_outdated(is_unchanged):
                topics = inherit_names(topics, previous_topics)
            else:
                topics = extend_topics(previous_topics, is_unchanged, topics, embedding)
                clustered_text_count = history.clustered_text_count

    renames = {name.casefold(): display_name for name, display_name in (display_names or {}).items()}
    topic_names = [renames.get(name.casefold(), name) for name in topics.names]
    item_labels = topics.labels[item_texts]
    item_topics = pa.array(item_labels, mask=item_labels == NO_TOPIC)
    hash_terms = np.argsort(term_hashes)
    model = TextModel(
        field_names=[field.name for field in fields],
        field_roles=[int(field.role) for field in fields],
        item_ids=item_ids.combine_chunks(),
        term_hashes=term_hashes[hash_terms],
        hash_terms=hash_terms,
        spellings=pa.array(spellings, pa.string()),
        document_frequencies=frequencies,
        item_texts=item_texts,
        neighbor_index=_build_neighbor_index(
            _build_matrix(corpus, idf, SIMILARITY_ROLE_WEIGHTS)[text_items], co_purchases
        ),
        topic_names=topic_names,
        topic_index=_convert_rows(_compute_centroids(vectors, topics).T.tocsr()),
    )
    item_terms = {
        "item": item_ids,
        "topic": pa.array(topic_names, pa.string()).take(item_topics),
        "keywords": list_keywords(corpus, keyword_weights, model.spellings),
    }
    derived_names = pa.array(topics.names, pa.string()).take(item_topics)
    assignments = pa.table({"item": item_ids, "text_hash": item_hashes, "topic": derived_names})
    return TextAnalysis(pa.table(item_terms), model, TopicHistory(assignments, clustered_text_count))


def _hash_texts(corpus: Corpus, term_hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a hash of the terms of each item, with their roles and counts. It does not depend on other items."""
    blocks = []
    for counts in corpus.iter_term_counts():
        odd_factors = (2 * (counts.counts * len(FieldRole) + counts.roles) + 1).astype(np.uint64)
        hashes = np.zeros(counts.item_count, np.uint64)
        np.add.at(hashes, counts.item_indices, term_hashes[counts.term_indices] * odd_factors)
        blocks.append(hashes)
    return np.concatenate(blocks)


def _build_matrix(corpus: Corpus, term_weights: Weights, role_weights: NDArray[np.float64]) -> sparse.csr_array:
    """Return the TF-IDF matrix of items by terms."""
    blocks = []
    for counts in corpus.iter_term_counts():
        vectors = compute_vectors(counts, term_weights, role_weights).select_largest(MAX_TERMS_PER_ITEM)
        arrays = (vectors.weights, vectors.term_indices.astype(np.int32), vectors.get_offsets().astype(np.int32))
        blocks.append(sparse.csr_array(arrays, shape=(vectors.item_count, len(term_weights))))
    return sparse.vstack(blocks, format="csr")


def _build_topic_vectors(
    corpus: Corpus, text_items: NDArray[np.int64], idf: Weights, keyword_weights: Weights, topic_factors: Weights
) -> sparse.csr_array:
    """Return the vectors that the items at `text_items` are clustered by."""
    weights = keyword_weights * topic_factors
    if len(text_items) <= MAX_SMALL_CATALOG_SIZE:
        weights /= idf  # Without a reduction of dimensions, rare words would outweigh the kind of product.
    vectors = _build_matrix(corpus, weights, TOPIC_ROLE_WEIGHTS)[text_items]
    if not keyword_weights.all():  # A word of nearly all items counts only for those that have no other.
        is_empty = sparse.diags_array((np.diff(vectors.indptr) == 0).astype(np.float32))
        vectors += is_empty @ _build_matrix(corpus, topic_factors, TOPIC_ROLE_WEIGHTS)[text_items]
    return vectors


def _select_shared_terms(vectors: sparse.csr_array) -> sparse.csr_array:
    """Return the columns of the most frequent terms, with rows of unit length."""
    frequencies = np.bincount(vectors.indices, minlength=vectors.shape[1])
    terms = np.argsort(-frequencies, kind="stable")[:_MAX_TOPIC_TERM_COUNT]
    min_frequency = 1 if vectors.shape[0] <= MAX_SMALL_CATALOG_SIZE else 2
    return _normalize_sparse_rows(vectors[:, terms[frequencies[terms] >= min_frequency]])


def _name_clusters(titles: TitlePhrases, labels: NDArray[np.int64]) -> Topics:
    """Name the clusters, merge those that get the same name, and drop those that get none."""
    names = [titles.format_name(phrases) if phrases else None for phrases in choose_name_phrases(titles, labels)]
    distinct_names = sorted({name for name in names if name})
    topic_indices = np.full(labels.max() + 2, NO_TOPIC)  # The last element is for `NO_TOPIC` itself.
    topic_indices[: len(names)] = [distinct_names.index(name) if name else NO_TOPIC for name in names]
    return Topics(topic_indices[labels], distinct_names)


def _compute_centroids(vectors: sparse.csr_array, topics: Topics) -> sparse.csr_array:
    return _normalize_sparse_rows(build_membership_matrix(topics.labels, len(topics.names)) @ vectors)


def _normalize_sparse_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each row of `matrix` to unit length in place."""
    matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix


def _build_neighbor_index(vectors: sparse.csr_array, co_purchases: sparse.csr_array) -> NeighborIndex:
    return NeighborIndex(_convert_rows(vectors), _convert_rows(vectors.T.tocsr()), _convert_rows(co_purchases))


def _convert_rows(matrix: sparse.csr_array) -> SparseRows:
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)
