"""Item keywords as a substitute for tags: a positive event counts as applying each keyword of its item."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from limner.data.interactions.dataset import Interactions, UserHistories, count_tag_items
from limner.data.interactions.event_matrix import EventMatrix, take_unless_empty
from limner.data.interactions.vocabulary import Vocabulary
from limner.kernels.csr import CsrMatrix


def add_keyword_tags(interactions: Interactions, keywords: pa.Array) -> Interactions:
    """Return a training set whose tags are `keywords`, a list array with one row per item."""
    tags, tag_codes = Vocabulary.encode_column(pa.chunked_array([keywords.flatten()], pa.string()))
    item_codes = np.repeat(np.arange(len(keywords), dtype=np.int32), keywords.value_lengths().fill_null(0))
    item_tags = CsrMatrix.from_pair_counts(item_codes, tag_codes, len(keywords), len(tags))
    histories = tag_histories(interactions.histories, item_tags)
    tag_items = count_tag_items(histories.tag_events, len(keywords))
    return replace(interactions, tags=tags, histories=histories, tag_items=tag_items, has_keyword_tags=True)


def remove_keyword_tags(interactions: Interactions) -> Interactions:
    """Undo `add_keyword_tags`, if it was applied."""
    if not interactions.has_keyword_tags:
        return interactions
    no_keywords = pa.nulls(len(interactions.items), pa.list_(pa.string()))
    return replace(add_keyword_tags(interactions, no_keywords), has_keyword_tags=False)


def tag_histories(histories: UserHistories, item_tags: CsrMatrix) -> UserHistories:
    """Return `histories` with one tag event for each item event and each entry in the item's row of `item_tags`."""
    item_events = histories.item_events
    item_codes = item_events.events.column_indices.view(np.int32)
    event_tags = item_tags.take_rows(item_codes)
    event_indices = event_tags.get_row_indices()
    tag_events = EventMatrix.from_events(
        item_events.events.get_row_indices().view(np.int32)[event_indices],
        event_tags.column_indices,
        (item_events.events.row_count, item_tags.column_count),
        take_unless_empty(item_events.events.values, event_indices),
        take_unless_empty(item_events.ages_days, event_indices),
        item_codes[event_indices],
    )
    return replace(histories, tag_counts=tag_events.sum_events(), tag_events=tag_events)
