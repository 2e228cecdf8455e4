"""The items that can be recommended: those of a snapshot, plus the updates that were queued since."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Any
from unicodedata import normalize
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.analytics.eligibility import ItemEligibility
from limner.data.events.record import MULTI_VALUE_SEPARATOR, TRUE_VALUES
from limner.data.item_table import (
    DISPLAY_NAME_COLUMN,
    MAX_NAME_CHARACTERS,
    are_topics_categories,
    get_categories_or_topics,
    get_display_names,
    has_derived_terms,
)
from limner.serving.item_text import LiveItemText
from limner.storage.snapshots import Snapshot

# An item is in the long tail if its user count is at most this quantile of all items, or at most this count.
_LONG_TAIL_QUANTILE = 0.2
_LONG_TAIL_USER_COUNT = 5

_TEXT_NEIGHBOR_COUNT = 100
_MAX_SEARCHED_TEXT_NEIGHBORS = 2000
_MAX_CACHED_NEIGHBOR_LISTS = 4096


class _TopicCategories(list[frozenset[str]]):
    """The topic of each item as its category. That of an updated item is computed only when a request reads it."""

    def __init__(self, categories: Iterable[frozenset[str]], get_topic: Callable[[int], str | None]) -> None:
        super().__init__(categories)
        self._get_topic = get_topic
        self.stale_indices: set[int] = set()

    def __getitem__(self, index: Any) -> Any:
        if index in self.stale_indices:
            self[index] = parse_categories(self._get_topic(index))
            self.stale_indices.discard(index)
        return super().__getitem__(index)


class ItemCatalog:
    """The metadata, availability and popularity of all items.

    An item's index is its row in the snapshot's item table. Items that are added later get the next indices.

    Attributes:
        item_ids: The id of each item.
        index_by_id: The inverse of `item_ids`.
        categories: The normalized categories of each item, or its topic if no item of the snapshot has a category.
        text: The topics, keywords and text neighbors of the items, or None if those of the snapshot have no text.
        eligibility: The ineligible items by id, including those that have no index.
        ineligible_items: The indices of the items that must not be recommended.
        featured_items: The indices of the featured items.
        updated_fields: The fields that were changed since the snapshot, by item id.
        version: The number of times that updates were applied.
        popularity: The popularity of each item, scaled to at most 1.
        popular_items: The indices of the items with any popularity, most popular first.
        new_items: The indices of the items without events. Those added since the snapshot come first, newest first.
        long_tail_items: The indices of the items with events but few users, most popular first.
    """

    def __init__(self, items: pa.Table, eligibility: ItemEligibility, snapshot: Snapshot) -> None:
        self.item_ids: list[str] = items["item"].to_pylist()
        self.index_by_id = {item_id: index for index, item_id in enumerate(self.item_ids)}
        self.categories = list(map(parse_categories, get_categories_or_topics(items).to_pylist()))
        self.text = LiveItemText(snapshot, items, eligibility.updated_fields) if has_derived_terms(items) else None
        self.eligibility = eligibility
        self.ineligible_items = set(self.get_indices(eligibility.ineligible_ids))
        self.featured_items = _find_featured_items(items)
        self.updated_fields = eligibility.updated_fields
        self.version = 0

        popularity = _compute_popularity(items)
        self.popularity: list[float] = (popularity / max(popularity.max(initial=0), 1)).tolist()
        popularity_order = np.argsort(-popularity, kind="stable")
        self.popular_items: list[int] = popularity_order[: np.count_nonzero(popularity)].tolist()
        self._popular_items_by_category: dict[str, list[int]] = defaultdict(list)
        for index in self.popular_items:
            for category in self.categories[index]:
                self._popular_items_by_category[category].append(index)

        if (text := self.text) and are_topics_categories(items):
            self.categories = _TopicCategories(self.categories, lambda index: text.get_terms(self.item_ids[index])[0])
        self._text_neighbor_cache: dict[int, dict[int, float]] = {}

        user_counts = np.asarray(items["people"])
        event_counts = np.asarray(items["events"])
        self.new_items: list[int] = np.flatnonzero((user_counts == 0) & (event_counts == 0)).tolist()
        quantile_user_count = np.quantile(user_counts, _LONG_TAIL_QUANTILE) if len(user_counts) else 0
        has_few_users = user_counts <= max(quantile_user_count, _LONG_TAIL_USER_COUNT)
        long_tail = np.flatnonzero(has_few_users & (event_counts > 0))
        self.long_tail_items: list[int] = long_tail[np.argsort(-popularity[long_tail], kind="stable")].tolist()

        self._titles = _select_titles(items).combine_chunks()
        self._has_titles = self._titles.null_count < len(items)
        self._id_checksums = np.empty(0, np.uint32)

    def apply_updates(self, encoded_bodies: Iterable[str]) -> None:
        """Add or change items, given the JSON bodies of queued item records, oldest first."""
        for item_id in self.eligibility.apply_updates(encoded_bodies):
            fields = self.updated_fields[item_id]
            index = self.index_by_id.get(item_id, len(self.item_ids))
            _set_membership(self.ineligible_items, index, item_id in self.eligibility.ineligible_ids)
            if index == len(self.item_ids):
                self._add_item(item_id)
            if isinstance(self.categories, _TopicCategories):
                _set_membership(self.categories.stale_indices, index, "category" not in fields)
            if "category" in fields:
                self._set_categories(index, parse_categories(fields["category"]))
            if "featured" in fields:
                _set_membership(self.featured_items, index, fields["featured"].lower() in TRUE_VALUES)
        self._text_neighbor_cache = {}
        self.version += 1

    def get_indices(self, item_ids: Iterable[str]) -> list[int]:
        """Return the indices of `item_ids`, skipping unknown ids."""
        return [index for item_id in item_ids if (index := self.index_by_id.get(item_id)) is not None]

    def get_title(self, index: int) -> str | None:
        """Return the current title of an item, or None if it has none."""
        stored_title = self._titles[index].as_py() if self._has_titles and index < len(self._titles) else None
        updated_fields = self.updated_fields.get(self.item_ids[index])
        return updated_fields.get("title", stored_title) if updated_fields else stored_title

    def has_supplied_category(self, index: int) -> bool:
        """Return whether the categories of an item were supplied, as opposed to being its topic or missing."""
        if isinstance(self.categories, _TopicCategories):
            return "category" in self.updated_fields.get(self.item_ids[index], ())
        return bool(self.categories[index])

    def get_text_neighbors(self, index: int) -> dict[int, float]:
        """Return the eligible items with the most similar text, best first. The best one has the score 1."""
        if self.text is None:
            return {}
        cache = self._text_neighbor_cache
        if (scores := cache.get(index)) is None:
            searched_count = min(_TEXT_NEIGHBOR_COUNT + len(self.ineligible_items), _MAX_SEARCHED_TEXT_NEIGHBORS)
            neighbors = [
                (neighbor, score)
                for item_id, score in self.text.find_neighbors(self.item_ids[index], searched_count)
                if (neighbor := self.index_by_id.get(item_id)) is not None and neighbor not in self.ineligible_items
            ]
            scores = {neighbor: score / neighbors[0][1] for neighbor, score in neighbors[:_TEXT_NEIGHBOR_COUNT]}
            if len(cache) >= _MAX_CACHED_NEIGHBOR_LISTS:
                cache.clear()
            cache[index] = scores
        return scores

    def find_by_checksums(self, checksums: bytes) -> set[int]:
        """Return the indices of the items whose ids have one of the big-endian CRC-32 `checksums`."""
        if len(self._id_checksums) < len(self.item_ids):
            self._id_checksums = np.array([crc32(item_id.encode()) for item_id in self.item_ids], np.uint32)
        is_match = np.isin(self._id_checksums, np.frombuffer(checksums, ">u4").astype(np.uint32))
        return set(np.flatnonzero(is_match).tolist())

    def get_popular_in_categories(self, categories: Iterable[str], limit: int) -> list[int]:
        """Return the indices of the `limit` most popular eligible items of each category, most popular first."""
        indices: set[int] = set()
        for category in categories:
            popular_items = self._popular_items_by_category.get(category, ())
            indices.update(islice(filterfalse(self.ineligible_items.__contains__, popular_items), limit))
        return sorted(indices, key=lambda index: (-self.popularity[index], index))

    def _add_item(self, item_id: str) -> None:
        index = len(self.item_ids)
        self.item_ids.append(item_id)
        self.categories.append(frozenset())
        self.popularity.append(0.0)
        # Other threads read without a lock, so the index is published only after the lists have an entry for it.
        self.index_by_id[item_id] = index
        self.new_items.insert(0, index)

    def _set_categories(self, index: int, categories: frozenset[str]) -> None:
        if self.popularity[index]:
            for category in categories - self.categories[index]:
                insort(self._popular_items_by_category[category], index, key=lambda other: -self.popularity[other])
        self.categories[index] = categories


@lru_cache(maxsize=4096)
def parse_categories(value: str | None) -> frozenset[str]:
    """Split a multi-value category field into lowercase, NFKC-normalized category names."""
    if not value:
        return frozenset()
    return frozenset(normalize("NFKC", name).lower().strip() for name in value.split(MULTI_VALUE_SEPARATOR))


def _select_titles(items: pa.Table) -> pa.ChunkedArray:
    """Return the display names, unless they only repeat the categories, which a shop must not print as titles."""
    names = get_display_names(items)
    if DISPLAY_NAME_COLUMN not in items.column_names:
        return names
    categories = pc.replace_substring(items["category"], MULTI_VALUE_SEPARATOR, ", ")
    is_category = pc.equal(names, pc.utf8_slice_codeunits(categories, 0, MAX_NAME_CHARACTERS)).fill_null(False)
    is_other_attribute = pc.and_(pc.and_not(names.is_valid(), is_category), items["title"].is_null())
    return names if pc.any(is_other_attribute).as_py() else items["title"]


def _compute_popularity(items: pa.Table) -> NDArray[np.float64 | np.int64]:
    """Score items by their recent user count. All-time user counts, or else event counts, break ties."""
    user_counts = np.asarray(items["people"])
    popularity = user_counts if user_counts.any() else np.asarray(items["events"])
    if "recent_people" in items.column_names:
        recent_user_weight = popularity.max(initial=0) + 1.0  # One recent user outweighs any all-time count.
        popularity = popularity + np.asarray(items["recent_people"]) * recent_user_weight
    return popularity


def _find_featured_items(items: pa.Table) -> set[int]:
    """Return the indices of the items whose optional attribute `featured` is true."""
    values = next((items[name].to_pylist() for name in items.column_names if name.lower() == "featured"), ())
    return {index for index, value in enumerate(values) if value and value.lower() in TRUE_VALUES}


def _set_membership(indices: set[int], index: int, is_member: bool) -> None:
    if is_member:
        indices.add(index)
    else:
        indices.discard(index)
