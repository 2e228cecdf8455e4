"""The topics, keywords and text neighbors of the current items, including those added since the snapshot."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING

import pyarrow as pa

from limner.data.events.ids import find_sorted_index
from limner.storage.snapshots import Snapshot

if TYPE_CHECKING:
    from limner.models.text.model import TextModel

_MAX_CACHED_ITEMS = 4096
_MAX_SCANNED_UPDATES = 200
_MAX_COMPARED_UPDATES = 20

_Attributes = tuple[tuple[str, str], ...]
"""The text of one item by attribute name. It is the key of the caches, so an update needs no invalidation."""


class LiveItemText:
    """Applies the snapshot's text model to single items. The model is loaded on first use, and results are cached.

    Args:
        snapshot: A snapshot that has a text model.
        items: Its item table.
        updated_fields: The fields that were changed since the snapshot, by item id. Their names are lowercase.
    """

    def __init__(self, snapshot: Snapshot, items: pa.Table, updated_fields: dict[str, dict[str, str]]) -> None:
        self._snapshot = snapshot
        self._items = items
        self._updated_fields = updated_fields
        self._describe_text = lru_cache(_MAX_CACHED_ITEMS)(lambda text: self._model.describe_item(dict(text)))
        self._search_text = lru_cache(_MAX_CACHED_ITEMS)(lambda text, n: self._model.find_neighbors(dict(text), n))

    def get_terms(self, item_id: str) -> tuple[str | None, list[str]]:
        """Return the topic and the keywords of an item. It keeps those of the snapshot until its text changes."""
        stored_text = self._read_text(item_id, updated_fields={})
        text = self._read_text(item_id, self._updated_fields.get(item_id, {}))
        row_index = find_sorted_index(self._items["item"], item_id)
        if row_index >= 0 and text == stored_text:
            return self._items["topic"][row_index].as_py(), self._items["keywords"][row_index].as_py() or []
        topic, keywords = self._describe_text(text)
        return topic, keywords

    def find_neighbors(self, item_id: str, n: int) -> list[tuple[str, float]]:
        """Return the ids and similarities of the items with the most similar text, best first.

        They are up to `n` items of the snapshot, and some of the latest additions, which are not in its index.
        """
        text = self._read_text(item_id, self._updated_fields.get(item_id, {}))
        scores = {neighbor.item: neighbor.score for neighbor in self._search_text(text, n)}
        keywords = set(self._describe_text(text).keywords)
        latest_updates = islice(reversed(self._updated_fields.copy().items()), _MAX_SCANNED_UPDATES)
        candidates = (
            self._read_text(other_id, fields)
            for other_id, fields in latest_updates
            if other_id != item_id and any(keyword in fields.get("title", "").lower() for keyword in keywords)
        )
        for other_text in map(dict, islice(candidates, _MAX_COMPARED_UPDATES)):
            scores[other_text["item"]] = self._model.compute_similarity(dict(text), other_text)
        return sorted(((other_id, score) for other_id, score in scores.items() if score), key=lambda pair: -pair[1])

    @cached_property
    def _model(self) -> TextModel:
        from limner.models.text.model import load_text_model  # Most requests concern only items with events.

        model = load_text_model(self._snapshot)
        assert model is not None
        return model

    def _read_text(self, item_id: str, updated_fields: Mapping[str, str]) -> _Attributes:
        row_index = find_sorted_index(self._items["item"], item_id)
        text = {}
        for name in dict.fromkeys(("title", *self._model.field_names)):
            value = updated_fields.get(name.casefold())
            if value is None and row_index >= 0 and name in self._items.column_names:
                value = self._items[name][row_index].as_py()
            if isinstance(value, str):
                text[name] = value
        return tuple((text | {"item": item_id}).items())
