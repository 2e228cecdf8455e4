"""The candidate sources of scenes.

Each source yields (item index, score) pairs in descending order of score. Scores are at most about 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from limner.data.events.actions import ACTIONS
from limner.serving.candidate_index import CandidateIndex, RankedLists
from limner.serving.item_catalog import ItemCatalog
from limner.storage.scenes import CandidateSourceName

ScoredItems = Iterable[tuple[int, float]]

MODEL_SOURCES = ("model", "discover")
"""The sources whose candidates depend on the model. Similar and associated items come from the log alone."""

# The neighbors of the k-th most recent item (k = 0, 1, ...) are added with the weight 0.8 * 0.7**k.
_MAX_RECENT_ITEMS = 10
_RECENT_ITEM_WEIGHT = 0.8
_RECENCY_DECAY = 0.7

_MAX_POPULAR_ITEMS_PER_CATEGORY = 1000
_COLD_START_NEIGHBORS_PER_CATEGORY = 30
_COLD_START_HALF_SCORE_RANK = 10  # The rank at which a substitute neighbor's score has fallen from 1 to 0.5.


@dataclass(slots=True)
class RankingContext:
    """The inputs of one recommendation request. All items are indices into `item_catalog`.

    Attributes:
        candidate_index: The precomputed candidates of the snapshot, or of the user's experiment arm.
        item_catalog: The current items.
        user_index: The user's row in the snapshot, or `NO_USER_INDEX`.
        get_attribute_row_indices: Returns the user's row indices in `candidate_index.attribute_candidates`. It is
            called on demand, because most requests do not need them.
        context_items: The items on the current page or in the cart.
        categories: If not empty, the categories to which the results are restricted.
        model_name: The model that ranked the candidates of `candidate_index`.
        recent_items: The items with positive feedback since the snapshot, most recent first.
        negative_items: The items with negative feedback, in the snapshot or since.
        purchased_items: The items that were purchased since the snapshot.
    """

    candidate_index: CandidateIndex
    item_catalog: ItemCatalog
    user_index: int
    get_attribute_row_indices: Callable[[], list[int]]
    context_items: list[int]
    categories: frozenset[str]
    model_name: str | None = None
    recent_items: list[int] = field(default_factory=list)
    negative_items: set[int] = field(default_factory=set)
    purchased_items: set[int] = field(default_factory=set)

    def apply_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Derive the user's recent, negative and purchased items from the time-ordered events since the snapshot.

        As in a build, only a decisive action, such as a purchase, overrides earlier negative feedback.
        """
        self.negative_items.update(self.candidate_index.negative_items.get_indices(self.user_index))
        ordered_items: dict[int, None] = {}  # An ordered set. A repeated item moves to the end.
        for event in events:
            item = self.item_catalog.index_by_id.get(event.get("item", ""))
            if item is None or not event["sign"]:
                continue
            ordered_items.pop(item, None)
            if event["sign"] < 0:
                self.negative_items.add(item)
            elif item not in self.negative_items or ACTIONS[event["action"]].is_decisive:
                self.negative_items.discard(item)
                ordered_items[item] = None
                if event["action"] == "purchase":
                    self.purchased_items.add(item)
        self.recent_items = list(reversed(ordered_items))

    def get_positive_items(self) -> set[int]:
        """Return the items with positive feedback, in the snapshot or since."""
        snapshot_items = self.candidate_index.positive_items.get_indices(self.user_index)
        return {*snapshot_items, *self.recent_items} - self.negative_items

    def get_similar_items(self, item: int, search_text: bool = True) -> dict[int, float]:
        """Return the neighbors of `item` with their scores.

        An item without any gets the popular items of its supplied categories, or else its text neighbors. A caller
        with hundreds of items turns off `search_text`, because each search takes milliseconds.
        """
        if neighbors := self.candidate_index.similar_items.get_scores(item):
            return neighbors
        catalog = self.item_catalog
        if catalog.has_supplied_category(item):
            popular_items = catalog.get_popular_in_categories(
                catalog.categories[item], _COLD_START_NEIGHBORS_PER_CATEGORY
            )
            neighbors = {
                other: 1 / (1 + rank / _COLD_START_HALF_SCORE_RANK) for rank, other in enumerate(popular_items)
            }
        return neighbors or (catalog.get_text_neighbors(item) if search_text else {})


def retrieve_model_candidates(context: RankingContext) -> ScoredItems:
    """Return the model's precomputed candidates, plus the neighbors of the user's recent items."""
    return _add_recent_item_neighbors(context, context.candidate_index.model_candidates)


def retrieve_discovery_candidates(context: RankingContext) -> ScoredItems:
    """Return the model's candidates computed without repeats, plus the neighbors of the user's recent items."""
    index = context.candidate_index
    candidates = index.discovery_candidates if index.allows_repeats else index.model_candidates
    return _add_recent_item_neighbors(context, candidates)


def retrieve_repurchase_candidates(context: RankingContext) -> ScoredItems:
    """Return the user's own items, ranked by the `buy-again` model."""
    return context.candidate_index.repurchase_candidates.get_scores(context.user_index).items()


def retrieve_similar_items(context: RankingContext) -> ScoredItems:
    """Return the neighbors of the context items, or else of the user's most recent item."""
    seed_items = context.context_items or context.recent_items[:1]
    return sum_weighted_scores((context.get_similar_items(item).items(), 1) for item in seed_items)


def retrieve_associated_items(context: RankingContext) -> ScoredItems:
    """Return the items that association rules link to the context items, or else to the user's most recent item."""
    seed_items = context.context_items or context.recent_items[:1]
    associated_items = context.candidate_index.associated_items
    return sum_weighted_scores((associated_items.get_scores(item).items(), 1) for item in seed_items)


def retrieve_attribute_candidates(context: RankingContext) -> ScoredItems:
    """Return the items that are popular among users with the same attribute values, averaged over these values."""
    row_indices = context.get_attribute_row_indices()
    candidates = context.candidate_index.attribute_candidates
    return sum_weighted_scores(
        (candidates.get_scores(row_index).items(), 1 / len(row_indices)) for row_index in row_indices
    )


def retrieve_popular_items(context: RankingContext) -> ScoredItems:
    """Return the most popular items, within the requested categories if there are any."""
    catalog = context.item_catalog
    if context.categories:
        items = catalog.get_popular_in_categories(context.categories, _MAX_POPULAR_ITEMS_PER_CATEGORY)
    else:
        items = catalog.popular_items
    return ((item, catalog.popularity[item]) for item in items)


def retrieve_featured_items(context: RankingContext) -> ScoredItems:
    """Return the featured items, beginning with those added since the snapshot."""
    return ((item, 1.0) for item in sorted(context.item_catalog.featured_items, reverse=True))


def retrieve_new_items(context: RankingContext) -> ScoredItems:
    """Return the items without events."""
    return ((item, 1.0) for item in context.item_catalog.new_items)


def sum_weighted_scores(
    weighted_lists: Iterable[tuple[ScoredItems, float]], initial_scores: dict[int, float] | None = None
) -> ScoredItems:
    """Sum weighted scores by item, and sort them in descending order. Ties keep their order of first appearance.

    Args:
        weighted_lists: Pairs of scored items and their weight.
        initial_scores: Scores to start from. The dictionary is modified.
    """
    scores = initial_scores or {}
    for scored_items, weight in weighted_lists:
        for item, score in scored_items:
            scores[item] = scores.get(item, 0) + weight * score
    return sorted(scores.items(), key=itemgetter(1), reverse=True)


def _add_recent_item_neighbors(context: RankingContext, candidates: RankedLists) -> ScoredItems:
    recent_items = context.recent_items[:_MAX_RECENT_ITEMS]
    if not recent_items:
        return candidates.iter_entries(context.user_index)
    weighted_neighbors = (
        (context.get_similar_items(item).items(), _RECENT_ITEM_WEIGHT * _RECENCY_DECAY**recency_rank)
        for recency_rank, item in enumerate(recent_items)
    )
    return sum_weighted_scores(weighted_neighbors, candidates.get_scores(context.user_index))


CANDIDATE_SOURCES: dict[CandidateSourceName, Callable[[RankingContext], ScoredItems]] = {
    "model": retrieve_model_candidates,
    "discover": retrieve_discovery_candidates,
    "again": retrieve_repurchase_candidates,
    "related": retrieve_similar_items,
    "together": retrieve_associated_items,
    "attributes": retrieve_attribute_candidates,
    "hot": retrieve_popular_items,
    "featured": retrieve_featured_items,
    "new": retrieve_new_items,
}
