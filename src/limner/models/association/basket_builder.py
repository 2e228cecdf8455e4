"""Groups events into baskets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.data.interactions.vocabulary import Vocabulary
from limner.data.timelines.aggregates import PURCHASE_EVENTS
from limner.data.timelines.columns import EventColumns
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, encode_pairs
from limner.models.association.baskets import Baskets

_EventGroups = tuple[NDArray[Any], NDArray[np.bool_]]
"""A key that tells the baskets of one user apart, and whether the event is in a basket, for each event."""
_GroupFinder = Callable[[EventColumns, NDArray[np.bool_]], _EventGroups]
"""Takes the columns of a chunk, and whether each event has a user."""


def build_baskets(timelines: PartitionedTimelines, has_purchases: bool) -> Baskets:
    """Group the events of `timelines` into baskets.

    If the log `has_purchases`, a basket is an order. Otherwise it is the items with positive feedback from one user:
    in one visit or, without times of day, on one date or, without dates, in the whole log.
    """
    return _group_events(timelines, _find_orders if has_purchases else _find_visits)


def build_user_baskets(timelines: PartitionedTimelines) -> Baskets:
    """Return one basket per user, of all items with positive feedback."""
    return _group_events(timelines, _find_histories)


def _group_events(timelines: PartitionedTimelines, find_groups: _GroupFinder) -> Baskets:
    chunks = list(timelines.map_chunks(partial(_build_chunk_baskets, find_groups)))

    # The chunks of one partition share one array of item ids, which is encoded only once.
    dictionaries = {id(item_ids): item_ids for item_ids, _ in chunks}
    vocabulary, item_codes = Vocabulary.encode_column(pa.chunked_array(dictionaries.values(), pa.string()))
    dictionary_ends = np.cumsum([len(item_ids) for item_ids in dictionaries.values()])
    codes_by_dictionary = dict(zip(dictionaries, np.split(item_codes, dictionary_ends), strict=False))

    matrices = []
    for item_ids, basket_items in chunks:
        column_indices = codes_by_dictionary[id(item_ids)][basket_items.column_indices].view(np.uint32)
        matrices.append(CsrMatrix(basket_items.offsets, column_indices, IMPLICIT_ONES, len(vocabulary)))
    return Baskets(vocabulary.ids, CsrMatrix.stack_rows(matrices))


def _build_chunk_baskets(find_groups: _GroupFinder, columns: EventColumns) -> tuple[pa.Array, CsrMatrix]:
    """Return the item ids of the chunk's partition, and a matrix of the chunk's baskets by those items."""
    event_users = columns.timelines.get_event_user_indices()
    has_user = np.asarray(columns.timelines.users.is_valid())[event_users]
    basket_keys, is_included = find_groups(columns, has_user)

    value_codes, item_dictionary = columns.get_text_column("item")
    item_ids, value_items = item_dictionary.split_terms()
    is_included = is_included & (value_items.get_row_lengths() > 0)[value_codes]
    event_items = value_items.column_indices[value_items.offsets[value_codes[is_included]]]
    distinct_keys, event_baskets = np.unique(
        encode_pairs(event_users[is_included], basket_keys[is_included]), return_inverse=True
    )
    return item_ids, CsrMatrix.from_pair_counts(event_baskets, event_items, len(distinct_keys), len(item_ids))


def _find_orders(columns: EventColumns, has_user: NDArray[np.bool_]) -> _EventGroups:
    order_codes, order_dictionary = columns.get_text_column("order")
    has_order_id = np.asarray(order_dictionary.values.is_valid())[order_codes]
    basket_keys, _ = columns.order_or_date
    return basket_keys, columns.get_filter_mask(PURCHASE_EVENTS).view(bool) & (has_user | has_order_id)


def _find_visits(columns: EventColumns, has_user: NDArray[np.bool_]) -> _EventGroups:
    date_codes, _ = columns.date
    # Visits are numbered from above the highest date, so that the two kinds of key never collide.
    visit_keys = np.cumsum(columns.visit_start_indicator == 1) + date_codes.max(initial=0)
    return np.where(columns.seconds_of_day > 0, visit_keys, date_codes), has_user & (columns.positive_indicator == 1)


def _find_histories(columns: EventColumns, has_user: NDArray[np.bool_]) -> _EventGroups:
    return np.zeros(len(has_user), np.uint32), has_user & (columns.positive_indicator == 1)
