"""Keeps the topics of a workspace stable from one build to the next."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.models.text.clustering import NO_TOPIC, Embedding, Labels, build_membership_matrix, find_nearest_centroids
from limner.models.text.naming import make_name_unique

_MIN_UNCHANGED_FRACTION = 0.5
_MAX_GROWTH_FACTOR = 2
_MIN_OVERLAP_TO_INHERIT = 0.25  # The Jaccard index of a cluster and a previous topic.
_MIN_NEW_FRACTION_OF_NEW_TOPIC = 0.7


@dataclass(frozen=True)
class Topics:
    """The topic index of each distinct text, or `NO_TOPIC`, and the derived name of each topic."""

    labels: Labels
    names: list[str]


@dataclass(frozen=True)
class TopicHistory:
    """What a build passes on to the next one.

    Attributes:
        assignments: One row per item, with the columns `item`, `text_hash`, and `topic` as named before any renaming.
        clustered_text_count: The number of distinct texts when all items were last clustered anew.
    """

    assignments: pa.Table
    clustered_text_count: int

    def find_previous_topics(
        self, item_ids: pa.ChunkedArray, item_texts: NDArray[np.int64], text_hashes: NDArray[np.uint64]
    ) -> tuple[Topics, NDArray[np.bool_]]:
        """Return the previous topic of each distinct text, and whether the text itself is unchanged.

        An edited text has the previous topic of one of its items.

        Args:
            item_ids: The current items.
            item_texts: The index of each item's text.
            text_hashes: The hash of each distinct text.
        """
        topics = self.assignments["topic"].combine_chunks().dictionary_encode()
        row_labels = topics.indices.fill_null(NO_TOPIC)
        item_labels = row_labels.take(pc.index_in(item_ids, self.assignments["item"])).fill_null(NO_TOPIC)
        labels = np.full(len(text_hashes), NO_TOPIC)
        np.maximum.at(labels, item_texts, np.asarray(item_labels))
        text_rows = pc.index_in(pa.array(text_hashes), self.assignments["text_hash"])
        text_labels = np.asarray(row_labels.take(text_rows).fill_null(NO_TOPIC))
        is_unchanged = text_labels != NO_TOPIC
        return Topics(np.where(is_unchanged, text_labels, labels), topics.dictionary.to_pylist()), is_unchanged

    def is_outdated(self, is_unchanged: NDArray[np.bool_]) -> bool:
        """Return whether the catalog has changed so much that all items should be clustered anew."""
        has_grown = len(is_unchanged) > _MAX_GROWTH_FACTOR * self.clustered_text_count
        return has_grown or bool(is_unchanged.mean() < _MIN_UNCHANGED_FRACTION)


def inherit_names(clusters: Topics, previous: Topics) -> Topics:
    """Return `clusters`, each named as the previous topic that it overlaps most. A name is inherited at most once."""
    overlaps = _count_overlaps(clusters, previous)
    unions = overlaps.sum(axis=1, keepdims=True) + overlaps.sum(axis=0) - overlaps
    jaccard_indices = overlaps / np.maximum(unions, 1)
    names: dict[int, str] = {}
    while jaccard_indices.max(initial=0) >= _MIN_OVERLAP_TO_INHERIT:
        cluster, topic = divmod(int(jaccard_indices.argmax()), len(previous.names))
        names[cluster] = previous.names[topic]
        jaccard_indices[cluster] = jaccard_indices[:, topic] = 0
    for cluster, name in enumerate(clusters.names):
        if cluster not in names:
            names[cluster] = make_name_unique(name, {used_name.casefold() for used_name in names.values()})
    return Topics(clusters.labels, [names[cluster] for cluster in range(len(names))])


def extend_topics(previous: Topics, is_unchanged: NDArray[np.bool_], clusters: Topics, embedding: Embedding) -> Topics:
    """Keep the topic of each unchanged text, and assign the others.

    A cluster that consists mostly of new texts becomes a topic. Any other new text joins the nearest previous topic.
    """
    labels = np.where(is_unchanged, previous.labels, NO_TOPIC)
    is_new = ~is_unchanged & (clusters.labels != NO_TOPIC)
    if not is_new.any():
        return Topics(labels, previous.names)
    centroids = build_membership_matrix(labels, len(previous.names)) @ embedding
    labels[is_new] = find_nearest_centroids(embedding[is_new], centroids)

    names = list(previous.names)
    topic_indices = {name.casefold(): index for index, name in enumerate(names)}
    for cluster, name in enumerate(clusters.names):
        is_member = clusters.labels == cluster
        if is_new[is_member].mean() >= _MIN_NEW_FRACTION_OF_NEW_TOPIC and name.casefold() not in topic_indices:
            topic_indices[name.casefold()] = len(names)
            names.append(name)
        if name.casefold() in topic_indices:
            labels[is_member & is_new] = topic_indices[name.casefold()]
    return Topics(labels, names)


def _count_overlaps(first: Topics, second: Topics) -> NDArray[np.float32]:
    first_members = build_membership_matrix(first.labels, len(first.names))
    second_members = build_membership_matrix(second.labels, len(second.names))
    return np.asarray((first_members @ second_members.T).toarray())
