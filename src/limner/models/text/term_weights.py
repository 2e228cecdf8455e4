"""Weights the terms for clustering, so that topics are kinds of product rather than brands or colors."""

import numpy as np
from numpy.typing import NDArray

from limner.models.text.fields import FieldRole
from limner.models.text.stop_words import CHINESE_PRODUCT_SUFFIXES, DESCRIPTIVE_WORDS, MODIFIER_WORDS
from limner.models.text.vectors import NO_TERM, Corpus, Weights
from limner.models.text.words import is_chinese, stem_word

_BRAND_FACTOR = 0.3
_DESCRIPTIVE_FACTOR = 0.4
_CHINESE_NON_PRODUCT_FACTOR = 0.5
_MIN_BRAND_FRACTION = 0.7
_MIN_LEADING_TITLE_FRACTION = 0.4
_MIN_LEADING_TERM_COUNT = 50  # A few leading words are more likely kinds of product than brands.


def compute_topic_factors(corpus: Corpus) -> Weights:
    """Return a factor for each term: 1 by default, less for a brand or a material, and 0 for a color."""
    factors = np.ones(len(corpus.stems), np.float32)
    factors[_find_supplied_brand_terms(corpus) | _find_leading_terms(corpus)] = _BRAND_FACTOR
    is_other_chinese_word = [is_chinese(stem) and not stem.endswith(CHINESE_PRODUCT_SUFFIXES) for stem in corpus.stems]
    factors[is_other_chinese_word] *= _CHINESE_NON_PRODUCT_FACTOR
    for words, factor in ((DESCRIPTIVE_WORDS, _DESCRIPTIVE_FACTOR), (MODIFIER_WORDS, 0)):
        stems = set(map(stem_word, words))
        factors[[stem in stems for stem in corpus.stems]] = factor
    return factors


def _find_supplied_brand_terms(corpus: Corpus) -> NDArray[np.bool_]:
    """Return whether most titles with each term belong to items whose brand has it too."""
    title_counts, brand_counts = np.zeros((2, len(corpus.stems)), np.int64)
    for counts in corpus.iter_term_counts():
        keys = counts.item_indices << 32 | counts.term_indices
        is_brand = counts.roles == FieldRole.BRAND
        is_title = (counts.roles == FieldRole.TITLE) & np.isin(counts.item_indices, counts.item_indices[is_brand])
        title_terms = counts.term_indices[is_title]
        np.add.at(title_counts, title_terms, 1)
        np.add.at(brand_counts, title_terms[np.isin(keys[is_title], keys[is_brand], assume_unique=True)], 1)
    return np.asarray(brand_counts > _MIN_BRAND_FRACTION * (title_counts + 1))


def _find_leading_terms(corpus: Corpus) -> NDArray[np.bool_]:
    """Return whether each term mostly starts a title or follows such a term, if many titles start with such terms."""
    title_counts = np.zeros(len(corpus.stems), np.int64)
    start_blocks = []
    for block in corpus.blocks:
        terms = corpus.word_terms[block.word_indices]
        segments = block.get_segment_indices()
        is_title_term = (segments % len(FieldRole) == FieldRole.TITLE) & (terms != NO_TERM)
        np.add.at(title_counts, terms[is_title_term], 1)
        title_positions = np.flatnonzero(is_title_term)
        starts = title_positions[np.diff(segments[title_positions], prepend=-1) > 0]
        start_blocks.append((terms[starts], terms[starts + 1]))  # Each title ends with a phrase break.
    first_terms, second_terms = map(np.concatenate, zip(*start_blocks, strict=True))

    min_counts = _MIN_BRAND_FRACTION * (title_counts + 1)
    leading_counts = np.bincount(first_terms, minlength=len(title_counts))
    is_leading = leading_counts > min_counts
    has_leading_term = is_leading[first_terms]
    if is_leading.sum() < _MIN_LEADING_TERM_COUNT or has_leading_term.mean() < _MIN_LEADING_TITLE_FRACTION:
        return np.zeros(len(title_counts), bool)
    np.add.at(leading_counts, second_terms[has_leading_term & (second_terms != NO_TERM)], 1)
    return np.asarray(leading_counts > min_counts)
