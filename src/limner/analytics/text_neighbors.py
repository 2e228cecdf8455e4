"""Completes a table of similar items with the text neighbors of the items that have no other neighbors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.profiles.reader import ProfileReader
from limner.data.events.ids import find_sorted_index
from limner.data.item_table import has_derived_terms
from limner.storage.snapshot_files import SnapshotTable


def add_text_neighbors(
    profiles: ProfileReader, neighbors: pa.Table, item_ids: pa.Array, n: int, ineligible_ids: list[str]
) -> pa.Table:
    """Return `neighbors`, plus up to `n` rows for each of `item_ids` that has none, in the order of `item_ids`.

    Args:
        profiles: The snapshot.
        neighbors: The columns item, similar, rank and score.
        item_ids: The requested items. Unknown ids are ignored.
        n: The maximum number of neighbors per item.
        ineligible_ids: The items that must not be neighbors.
    """
    items = profiles.get_table(SnapshotTable.ITEMS)
    cold_ids = item_ids.filter(pc.invert(pc.is_in(item_ids, neighbors["item"])))
    if not len(cold_ids) or not has_derived_terms(items):
        return neighbors
    from limner.models.text.model import load_text_model  # Most items have neighbors by their users.

    model = load_text_model(profiles.snapshot)
    assert model is not None
    is_eligible = ~np.asarray(pc.is_in(model.item_ids, pa.array(ineligible_ids, pa.string())))
    text_columns = {"item", "title", *model.field_names}.intersection(items.column_names)
    rows = []
    for attributes in items.select(text_columns).filter(pc.is_in(items["item"], cold_ids)).to_pylist():
        scores = model.score_items(attributes) * is_eligible
        scores[find_sorted_index(model.item_ids, attributes["item"])] = 0
        candidates = np.flatnonzero(scores)
        best_indices = candidates[np.argsort(-scores[candidates], kind="stable")[:n]]
        rows += [
            {"item": attributes["item"], "similar": model.item_ids[index].as_py(), "rank": rank, "score": scores[index]}
            for rank, index in enumerate(best_indices, 1)
        ]
    table = pa.concat_tables([neighbors, pa.Table.from_pylist(rows, neighbors.schema)])
    return table.take(pc.sort_indices(pc.index_in(table["item"], item_ids)))
