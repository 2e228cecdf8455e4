"""Names each topic after the words and word pairs that its titles have and those of other topics lack."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from limner.models.text.clustering import NO_TOPIC, Embedding, Labels, build_membership_matrix, normalize_rows
from limner.models.text.fields import FieldRole
from limner.models.text.stop_words import CHINESE_PRODUCT_SUFFIXES
from limner.models.text.vectors import NO_TERM, Corpus, Weights
from limner.models.text.words import is_chinese

_MIN_SIMILARITY_TO_MOVE = 0.1
_SUFFICIENT_COVERAGE = 0.6
_HEAD_RATE_EXPONENT = 0.3
_CHINESE_NON_PRODUCT_FACTOR = 0.4
_MIN_SCORE_OF_ADDED_PHRASE = 0.55
_MIN_BESTSELLER_SHARE = 0.004
_MIN_BESTSELLER_BASKET_COUNT = 100
_MAX_BESTSELLER_TOPIC_COUNT = 30
_ABBREVIATION_FACTOR = 0.4
_VOWELS = frozenset("aeiouy")
_MIN_ADDED_COVERAGE = 0.12
_MIN_PRECISION_OF_ADDED_PHRASE = 0.35
_MIN_PAIR_FRACTION = 0.55  # A word is extended to a pair that accounts for over this fraction of its titles.


@dataclass(frozen=True)
class TitlePhrases:
    """The phrases of each title. A phrase is a term, whose index it keeps, or a pair of adjacent terms.

    Attributes:
        matrix: A binary matrix of titles by phrases.
        basket_counts: The number of baskets with each title.
        pair_terms: The two terms of each pair. Pair `p` is the phrase `len(spellings) + p`.
        term_scores: How well each term suits a name: its factor, times a score for being a noun.
        spellings: The word of each term.
    """

    matrix: sparse.csr_array
    basket_counts: NDArray[np.int64]
    pair_terms: NDArray[np.int64]
    term_scores: NDArray[np.float64]
    spellings: list[str]

    @classmethod
    def from_corpus(
        cls,
        corpus: Corpus,
        item_indices: NDArray[np.int64],
        basket_counts: NDArray[np.int64],
        term_factors: Weights,
        spellings: list[str],
    ) -> TitlePhrases:
        """Collect the phrases of the items at `item_indices`, without the terms whose factor is 0."""
        item_rows = np.full(corpus.item_count, -1)
        item_rows[item_indices] = np.arange(len(item_indices))
        word_terms = np.where(term_factors[corpus.word_terms] == 0, NO_TERM, corpus.word_terms)
        row_blocks = []
        term_blocks = []
        first_item = 0
        for block in corpus.blocks:
            block_items, roles = np.divmod(block.get_segment_indices(), len(FieldRole))
            token_rows = item_rows[first_item + block_items]
            is_used = (roles == FieldRole.TITLE) & (token_rows >= 0)
            row_blocks.append(token_rows[is_used])
            term_blocks.append(word_terms[block.word_indices[is_used]])
            first_item += len(block.token_counts)
        terms = np.concatenate(term_blocks).astype(np.int64)
        is_term = terms != NO_TERM
        rows = np.concatenate(row_blocks)[is_term]
        next_terms = np.roll(terms, -1)[is_term]  # Each title ends with a phrase break.
        terms = terms[is_term]

        term_count = len(spellings)
        is_pair = (next_terms != NO_TERM) & (next_terms != terms)
        pair_keys, pair_indices = np.unique((terms * term_count + next_terms)[is_pair], return_inverse=True)
        entries = (np.append(rows, rows[is_pair]), np.append(terms, term_count + pair_indices))
        shape = (len(item_indices), term_count + len(pair_keys))
        matrix = sparse.csr_array((np.ones(len(entries[0]), np.float32), entries), shape=shape).sign()
        # A noun ends a phrase more often than an adjective does.
        head_counts = np.bincount(terms[~is_pair], minlength=term_count)
        head_rates = (head_counts + 0.5) / (np.bincount(terms, minlength=term_count) + 1)
        return cls(
            matrix,
            basket_counts,
            np.column_stack(np.divmod(pair_keys, term_count)),
            term_factors * _score_nouns(head_rates, spellings),
            spellings,
        )

    def get_terms(self, phrase: int) -> list[int]:
        """Return the one or two terms of `phrase`."""
        return [phrase] if phrase < len(self.spellings) else self.pair_terms[phrase - len(self.spellings)].tolist()

    def format_name(self, phrases: list[int]) -> str:
        """Return the name that lists `phrases`, such as "Shampoo & Hair Oil" or "牛奶与酸奶"."""
        texts = []
        for phrase in phrases:
            words = [_capitalize_word(self.spellings[term]) for term in self.get_terms(phrase)]
            texts.append(("" if any(map(is_chinese, words)) else " ").join(words))
        return ("与" if all(map(is_chinese, texts)) else " & ").join(texts)


def choose_name_phrases(titles: TitlePhrases, labels: Labels) -> list[list[int]]:
    """Return the phrases that name each cluster. The list is empty for a cluster whose titles have no terms."""
    membership = build_membership_matrix(labels, labels.max(initial=-1) + 1)
    weights = np.sqrt(1 + titles.basket_counts / max(titles.basket_counts.mean(), 1))  # Names reflect what sells.
    total_counts = weights @ titles.matrix
    return [
        _choose_cluster_phrases(titles, titles.matrix[rows], weights[rows], total_counts)
        for rows in np.split(membership.indices, membership.indptr[1:-1])[: membership.shape[0]]
    ]


def split_off_bestsellers(titles: TitlePhrases, labels: Labels) -> Labels:
    """Give each bestseller a cluster of its own if no cluster's name has a phrase of its title.

    A staple such as "bananas" may be one text among thousands, but it shapes more profiles than most topics do.
    """
    cluster_phrases = choose_name_phrases(titles, labels)
    name_phrases = [phrase for phrases in cluster_phrases for phrase in phrases]
    basket_counts = titles.basket_counts
    is_bestseller = basket_counts > max(_MIN_BESTSELLER_SHARE * basket_counts.sum(), _MIN_BESTSELLER_BASKET_COUNT)
    rows = np.flatnonzero(is_bestseller & (labels != NO_TOPIC))
    rows = rows[titles.matrix[rows][:, name_phrases].sum(axis=1) == 0]
    rows = rows[np.argsort(-basket_counts[rows], kind="stable")[:_MAX_BESTSELLER_TOPIC_COUNT]]
    new_labels = labels.copy()
    new_labels[rows] = len(cluster_phrases) + np.arange(len(rows))
    return new_labels


def move_to_named_clusters(titles: TitlePhrases, labels: Labels, embedding: Embedding) -> Labels:
    """Move each title that has no phrase of its cluster's name to the nearest cluster whose name it has, if any."""
    cluster_phrases = choose_name_phrases(titles, labels)
    centroids = normalize_rows(build_membership_matrix(labels, len(cluster_phrases)) @ embedding)
    phrase_titles = titles.matrix.tocsc()
    new_labels = labels.copy()
    best_similarities = np.where(labels == NO_TOPIC, np.inf, _MIN_SIMILARITY_TO_MOVE)
    for cluster, phrases in enumerate(cluster_phrases):
        rows = np.unique(phrase_titles[:, phrases].indices)
        similarities = np.where(labels[rows] == cluster, np.inf, embedding[rows] @ centroids[cluster])
        is_better = similarities > best_similarities[rows]
        new_labels[rows[is_better]] = cluster
        best_similarities[rows[is_better]] = similarities[is_better]
    return new_labels


def make_name_unique(name: str, used_names: Collection[str]) -> str:
    """Return `name`, with a number appended if it is one of the case-folded `used_names`."""

    def iter_candidates() -> Iterator[str]:
        yield name
        yield from (f"{name} {number}" for number in range(2, len(used_names) + 2))

    return next(candidate for candidate in iter_candidates() if candidate.casefold() not in used_names)


def _score_nouns(head_rates: NDArray[np.float64], spellings: list[str]) -> NDArray[np.float64]:
    """Return how likely each term is a kind of product: by its suffix in Chinese, and otherwise by `head_rates`."""
    scores = head_rates**_HEAD_RATE_EXPONENT
    for term, word in enumerate(spellings):
        if is_chinese(word):
            scores[term] = 1 if word.endswith(CHINESE_PRODUCT_SUFFIXES) else _CHINESE_NON_PRODUCT_FACTOR * scores[term]
        elif _is_abbreviation(word):
            scores[term] *= _ABBREVIATION_FACTOR
    return scores


def _capitalize_word(word: str) -> str:
    return word.upper() if _is_abbreviation(word) else word.title()


def _is_abbreviation(word: str) -> bool:
    return word.isascii() and _VOWELS.isdisjoint(word)


def _choose_cluster_phrases(
    titles: TitlePhrases,
    cluster_matrix: sparse.csr_array,
    weights: NDArray[np.float64],
    total_counts: NDArray[np.float64],
) -> list[int]:
    """Return the phrase that best covers the titles of one cluster, and a second one if many titles lack it."""
    term_count = len(titles.spellings)
    total_weight = weights.sum()
    phrases, columns = np.unique(cluster_matrix.indices, return_inverse=True)
    if not len(phrases):
        return []
    occurrences = sparse.csr_array((cluster_matrix.data, columns, cluster_matrix.indptr))
    counts = weights @ occurrences
    precisions = counts / total_counts[phrases]
    is_pair = phrases >= term_count
    last_terms = phrases.copy()
    last_terms[is_pair] = titles.pair_terms[phrases[is_pair] - term_count, 1]
    first_terms = phrases.copy()
    first_terms[is_pair] = titles.pair_terms[phrases[is_pair] - term_count, 0]
    qualities = np.sqrt(precisions) * titles.term_scores[last_terms]

    def choose_phrase(scores: NDArray[np.float64]) -> int:
        """Return the index of the best phrase, or of a pair that it is mostly a part of."""
        best = int(scores.argmax())
        if not is_pair[best] and titles.spellings[phrases[best]].endswith(CHINESE_PRODUCT_SUFFIXES):
            return best
        is_extension = is_pair & ((first_terms == phrases[best]) | (last_terms == phrases[best]))
        extension = int(np.lexsort((first_terms == phrases[best], counts * is_extension))[-1])
        return extension if is_extension[extension] and counts[extension] > _MIN_PAIR_FRACTION * counts[best] else best

    first = choose_phrase(counts * qualities)
    is_uncovered = occurrences[:, [first]].toarray().ravel() == 0
    added_coverages = (is_uncovered * weights) @ occurrences / total_weight
    is_candidate = (
        (added_coverages >= _MIN_ADDED_COVERAGE)
        & (precisions >= _MIN_PRECISION_OF_ADDED_PHRASE)
        & (titles.term_scores[last_terms] >= _MIN_SCORE_OF_ADDED_PHRASE)
    )
    first_text = titles.format_name([phrases[first]]).lower()
    for candidate in np.flatnonzero(is_candidate):  # Avoids "Lipstick & Lip" and "Cake Cases & Cake".
        text = titles.format_name([phrases[candidate]]).lower()
        is_candidate[candidate] = text not in first_text and first_text not in text
    if counts[first] >= _SUFFICIENT_COVERAGE * total_weight or not is_candidate.any():
        return [int(phrases[first])]
    second = choose_phrase(added_coverages * qualities * is_candidate)
    return [int(phrases[index]) for index in sorted((first, second), key=lambda index: -counts[index])]
