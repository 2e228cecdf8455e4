"""Formats the explanation of a recommendation as a short phrase."""

from collections.abc import Callable, Mapping
from typing import Any

from limner.common.i18n import ContextMessage, Message, PluralMessage, join_list

# For each kind of contribution that names its sources: the phrase if all are named, and the phrase if some are not.
_NAMED_SOURCE_PHRASES = {
    "item": (Message("related to {names}"), Message("related to {names} and {count:,} more")),
    "tag": (Message("tagged {names}"), Message("tagged {names} and {count:,} more")),
    "topic": (Message("in category {names}"), Message("in category {names} and {count:,} more")),
    "label": (Message("liked by users with {names}"), Message("liked by users with {names} and {count:,} more")),
}
_UNNAMED_SOURCE_PHRASES = {
    "popular": ContextMessage("recommendation reason", "popular"),
    "trending": ContextMessage("recommendation reason", "trending"),
    "random": ContextMessage("recommendation reason", "randomly selected"),
}


def format_reasons(
    row: Mapping[str, Any], get_item_title: Callable[[str], str | None], max_named_sources: int = 2
) -> str:
    """Summarize why an item was recommended, such as "related to Tea, Milk and 3 more".

    Args:
        row: A row of `recommend(explain=True)`, with the columns `item` and `because`.
        get_item_title: Returns the title of an item id, or None if the item has none.
        max_named_sources: How many of the largest contributions to name. The others are counted.
    """
    contributions = row["because"]
    largest_contribution = contributions[0]
    kind = largest_contribution["kind"]
    term_count = sum(contribution["count"] for contribution in contributions)
    if kind == "similar_people":
        return PluralMessage("liked by {count:,} similar user", "liked by {count:,} similar users", count=term_count)
    if kind in _UNNAMED_SOURCE_PHRASES:
        return _UNNAMED_SOURCE_PHRASES[kind]
    if kind == "item" and largest_contribution["id"] == row["item"]:
        return ContextMessage("recommendation reason", "in the user's history")

    names = [
        contribution["id"]
        for contribution in contributions[:max_named_sources]
        if contribution["kind"] == kind and contribution["id"] is not None
    ]
    if kind == "item":
        names = [get_item_title(item_id) or item_id for item_id in names]
    complete_phrase, truncated_phrase = _NAMED_SOURCE_PHRASES[kind]
    if term_count > len(names):
        return truncated_phrase.with_arguments(names=join_list(names), count=term_count - len(names))
    return complete_phrase.with_arguments(names=join_list(names))
