"""Explains why an item is on a page."""

from limner.common.i18n import ContextMessage, Message
from limner.serving.candidate_sources import MODEL_SOURCES, RankingContext
from limner.serving.page_builder import EXPLORATION_SOURCE, PINNED_SOURCE, PageSlot

_ITEM_BASED_SOURCES = (*MODEL_SOURCES, "related", "together")
_MAX_RECENT_SOURCE_ITEMS = 10

_REPEAT_REASON = ContextMessage("recommendation reason", "in the user's history")
_DEFAULT_REASON = ContextMessage("recommendation reason", "matches the user's interests")
_REASONS_BY_SOURCE = {
    "again": _REPEAT_REASON,
    "attributes": ContextMessage("recommendation reason", "liked by similar users"),
    "hot": ContextMessage("recommendation reason", "popular"),
    "featured": ContextMessage("recommendation reason", "featured"),
    "new": ContextMessage("recommendation reason", "new"),
    PINNED_SOURCE: ContextMessage("recommendation reason", "pinned"),
    EXPLORATION_SOURCE: ContextMessage("recommendation reason", "selected for exploration"),
}
_REASONS_BY_UNPERSONALIZED_MODEL = {
    "popular": _REASONS_BY_SOURCE["hot"],
    "trending": ContextMessage("recommendation reason", "trending"),
    "random": ContextMessage("recommendation reason", "randomly selected"),
}


def format_slot_reason(context: RankingContext, slot: PageSlot) -> Message:
    """Return a short reason for `slot`, which names the user's or the request's related item if there is one."""
    default_reason = _REASONS_BY_SOURCE.get(slot.source, _DEFAULT_REASON)
    if slot.source in MODEL_SOURCES and context.model_name in _REASONS_BY_UNPERSONALIZED_MODEL:
        default_reason = _REASONS_BY_UNPERSONALIZED_MODEL[context.model_name]
        # The model ignores the user's history, so only the neighbors of recent items are added for this user.
        recent_items = context.recent_items[:_MAX_RECENT_SOURCE_ITEMS]
        source_item = next((item for item in recent_items if slot.item_index in context.get_similar_items(item)), None)
    else:
        source_item = find_source_item(context, slot)
    if source_item is None:
        return default_reason
    if source_item == slot.item_index:
        return _REPEAT_REASON
    catalog = context.item_catalog
    return Message("related to {names}", names=catalog.get_title(source_item) or catalog.item_ids[source_item])


def find_source_item(context: RankingContext, slot: PageSlot) -> int | None:
    """Return the context item or the user's item that best explains `slot`, or None if no item does."""
    if slot.source not in _ITEM_BASED_SOURCES:
        return None
    item = slot.item_index
    associated_items = context.candidate_index.associated_items
    for seed_item in context.context_items or context.recent_items[:_MAX_RECENT_SOURCE_ITEMS]:
        if item in context.get_similar_items(seed_item) or item in associated_items.get_indices(seed_item):
            return seed_item
    positive_items = context.get_positive_items()
    if item in positive_items:
        return item
    return next((neighbor for neighbor in context.get_similar_items(item) if neighbor in positive_items), None)
