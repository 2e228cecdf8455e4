"""Searches the current items: those of the snapshot, with the updates that were queued since."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.analytics.item_search import build_search_text, find_matches, get_search_text
from limner.data.item_table import get_display_names
from limner.serving.item_catalog import ItemCatalog
from limner.serving.page_builder import PageSlot
from limner.serving.state import ServingState
from limner.storage.snapshot_files import SnapshotTable

_SEARCH_SOURCE = "search"
_UPDATABLE_FIELDS = ("title", "category", "brand")
_EXACT_ID_SCORE = 1.0
_WORD_MATCH_SCORE = 0.5
_POPULARITY_WEIGHT = 0.25  # Popularity orders the items within one kind of match.


def search_items(state: ServingState, query: str, n: int) -> list[PageSlot]:
    """Return the `n` best eligible matches: the item with the id `query`, then whole words, then parts of words."""
    catalog = state.get_item_catalog()
    indices, is_partial = find_matches(get_search_text(state.profiles, SnapshotTable.ITEMS), query)
    updated_indices, updated_texts = _build_updated_texts(state, catalog)
    positions, is_update_partial = find_matches(updated_texts, query)
    is_current = ~np.isin(indices, updated_indices)
    indices = np.append(indices[is_current], updated_indices[positions])
    is_partial = np.append(is_partial[is_current], is_update_partial)

    popularity = np.fromiter(map(catalog.popularity.__getitem__, indices.tolist()), float, len(indices))
    scores = _WORD_MATCH_SCORE * ~is_partial + _POPULARITY_WEIGHT * popularity
    scores[indices == catalog.index_by_id.get(query.strip(), -1)] = _EXACT_ID_SCORE
    order = np.argsort(-scores, kind="stable")
    order = order[~np.isin(indices[order], list(catalog.ineligible_items))][:n]
    return [PageSlot(int(indices[position]), float(scores[position]), _SEARCH_SOURCE) for position in order]


def _build_updated_texts(state: ServingState, catalog: ItemCatalog) -> tuple[NDArray[np.intp], pa.Array]:
    """Return the indices of the items that were added or changed since the snapshot, and their searched text."""
    # An update that another thread is applying may have no index yet.
    updates = {key: fields for key, fields in catalog.updated_fields.copy().items() if key in catalog.index_by_id}
    indices = np.array(catalog.get_indices(updates), np.intp)
    items = state.profiles.get_table(SnapshotTable.ITEMS)
    row_indices = pa.array(indices, mask=indices >= len(items))
    columns = {"item": pa.array(updates, pa.string())}
    for name in _UPDATABLE_FIELDS:
        stored_values = get_display_names(items) if name == "title" else items[name]
        updated_values = pa.array([fields.get(name) for fields in updates.values()], pa.string())
        columns[name] = pc.coalesce(updated_values, stored_values.take(row_indices))
    return indices, build_search_text(pa.table(columns))
