"""Selects the keywords of each item."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.models.text.fields import FieldRole, select_text_fields
from limner.models.text.vectors import Corpus, SparseVectors, TermCounts, Weights, compute_idf, compute_vectors

MAX_KEYWORD_COUNT = 10

_KEYWORD_LIST_TYPE = pa.list_(pa.string())
_ROLE_WEIGHTS = np.array([1.0, 0.5, 0.3, 0.0, 0.0])
_MAX_ITEM_FRACTION = 0.8  # A word of more items, such as the name of the shop, describes none of them.
_MIN_ITEMS_FOR_FREQUENCY_LIMIT = 10
_UNIQUE_TERM_FACTOR = 0.25  # A word of one item only is often a misspelling or a model name.


def extract_keywords(items: pa.Table) -> pa.Array:
    """Return a list of lowercase keywords for each row of `items`, best first. It is empty for an item without text.

    Args:
        items: The column `item`, and optionally `title` and any other attributes.
    """
    fields = select_text_fields(items)
    if not fields:
        return pa.repeat(pa.scalar([], _KEYWORD_LIST_TYPE), len(items))
    corpus = Corpus.from_table(items, fields)
    weights = compute_keyword_weights(corpus.count_items_per_term(), len(items))
    return list_keywords(corpus, weights, pa.array(corpus.choose_spellings(), pa.string()))


def compute_keyword_weights(document_frequencies: NDArray[np.int64], item_count: int) -> Weights:
    """Return the weight of each term as a keyword, which is 0 if nearly all items have it."""
    weights = compute_idf(document_frequencies, item_count)
    weights[document_frequencies <= 1] *= _UNIQUE_TERM_FACTOR
    if item_count >= _MIN_ITEMS_FOR_FREQUENCY_LIMIT:
        weights[document_frequencies > _MAX_ITEM_FRACTION * item_count] = 0
    return weights


def list_keywords(corpus: Corpus, keyword_weights: Weights, spellings: pa.Array) -> pa.Array:
    """Return the keyword list of each item of `corpus`, given the weight and the spelling of each term."""
    lists = []
    for counts in corpus.iter_term_counts():
        keywords = _select_keywords(counts, keyword_weights)
        offsets = keywords.get_offsets().astype(np.int32)
        lists.append(pa.ListArray.from_arrays(offsets, spellings.take(keywords.term_indices), _KEYWORD_LIST_TYPE))
    return pa.concat_arrays(lists)


def _select_keywords(counts: TermCounts, keyword_weights: Weights) -> SparseVectors:
    """Return the best terms of each item. The terms of the title precede all others."""
    vectors = compute_vectors(counts, keyword_weights, _ROLE_WEIGHTS)
    title_keys = (counts.item_indices << 32 | counts.term_indices)[counts.roles == FieldRole.TITLE]
    is_in_title = np.isin(vectors.item_indices << 32 | vectors.term_indices, title_keys, assume_unique=True)
    scores = vectors.weights + is_in_title.astype(np.float32)
    ranked_vectors = SparseVectors(vectors.item_count, vectors.item_indices, vectors.term_indices, scores)
    return ranked_vectors.select_largest(MAX_KEYWORD_COUNT)
