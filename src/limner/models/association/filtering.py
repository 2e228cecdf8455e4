"""Removes the association rules that mention given items."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc


def drop_rules_with_items(rules: pa.Table, item_ids: Sequence[str]) -> pa.Table:
    """Return the rules that have none of `item_ids` in their antecedent or as their consequent."""
    if not item_ids:
        return rules
    dropped_ids = pa.array(item_ids, pa.string())
    antecedents = rules["left"].combine_chunks()
    is_kept = ~pc.is_in(rules["right"], dropped_ids).to_numpy()
    is_dropped_item = pc.is_in(antecedents.flatten(), dropped_ids)
    is_kept[pc.list_parent_indices(antecedents).filter(is_dropped_item).to_numpy()] = False
    return rules.filter(is_kept)
