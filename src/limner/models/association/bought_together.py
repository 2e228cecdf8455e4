"""Looks up the items that are frequently bought together with given items, in a table of rules."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option
from limner.errors import InvalidParameterError
from limner.models.association.strength import compute_rule_strength

_OUTPUT_COLUMN_NAMES = {
    "right": "item",
    "confidence": "confidence",
    "lift": "lift",
    "count": "count",
    "left": "because",
}


def find_bought_together(rules: pa.Table, items: Sequence[str], n: int) -> pa.Table:
    """Return up to `n` other items, each with its strongest rule whose antecedent is a subset of `items`.

    The result is sorted by strength. The order of `rules` is not used, because it penalizes a consequent that appears
    in many rules.

    Returns:
        A table with the columns item, confidence, lift, count and because, which is the rule's antecedent.

    Raises:
        InvalidParameterError: If `n` is negative.
    """
    if n < 0:
        message = Message("{option} must be 0 or more, not {value}.", option=Option("n"), value=n)
        raise InvalidParameterError(message, parameter="n", value=n)
    basket = pa.array(items, pa.string())
    antecedents = rules["left"].combine_chunks()
    is_missing_item = pc.invert(pc.is_in(antecedents.flatten(), basket))
    unmatched_rule_indices = pc.list_parent_indices(antecedents).filter(is_missing_item)
    is_applicable = ~pc.is_in(rules["right"], basket).to_numpy()
    is_applicable[unmatched_rule_indices.to_numpy()] = False
    rules = rules.filter(is_applicable)

    strengths = compute_rule_strength(
        rules["count"].to_numpy(), rules["confidence"].to_numpy(), rules["lift"].to_numpy()
    )
    rules = rules.take(np.argsort(-strengths, kind="stable"))
    top_items = pc.unique(rules["right"])[:n]
    strongest_rules = rules.take(pc.index_in(top_items, rules["right"].combine_chunks()))
    return strongest_rules.select(list(_OUTPUT_COLUMN_NAMES)).rename_columns(list(_OUTPUT_COLUMN_NAMES.values()))
