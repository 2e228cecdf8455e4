"""Mines association rules directly from a log, without a workspace."""

from typing import Unpack

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option
from limner.data.events.availability import find_log_fee_items
from limner.data.events.read_options import ReadKeywords
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.errors import InsufficientDataError
from limner.io.reader import LogInput, read_events
from limner.models.association.basket_builder import build_baskets
from limner.models.association.filtering import drop_rules_with_items
from limner.models.association.mining import mine_rules


def rules(
    log: LogInput,
    min_support: float | None = None,
    min_confidence: float | None = None,
    all_rules: bool = False,
    **options: Unpack[ReadKeywords],
) -> pa.Table:
    """Return the association rules of a log, with the best first, except those with a fee such as postage.

    Args:
        log: Events, a file or a data frame.
        min_support: A fraction of the baskets or, if it is above 1, a number of baskets. By default 5 baskets, or
            0.001 with `all_rules`.
        min_confidence: A fraction. By default there is no minimum, or 0.5 with `all_rules`.
        all_rules: Whether to return every rule that reaches both thresholds, without pruning redundant ones.
        **options: The options of `read_events`.

    Returns:
        A table with the columns left, right, count, support, confidence and lift.

    Raises:
        InsufficientDataError: If the log has no item column.
    """
    events = read_events(log, **options)
    if not events.has_role("item"):
        raise InsufficientDataError(
            Message("Association rules need items, and this log has no item column."),
            hint=Message("If it has one, specify it with {option}.", option=Option("columns", {"item": "NAME"})),
        )
    has_purchases = pc.index(events.table["action"], "purchase").as_py() >= 0
    baskets = build_baskets(PartitionedTimelines.from_events(events), has_purchases)
    mined_rules = mine_rules(baskets, min_support, min_confidence, all_rules)
    return drop_rules_with_items(mined_rules, find_log_fee_items(events))
