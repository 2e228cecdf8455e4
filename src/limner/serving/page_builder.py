"""Builds one page of a scene: retrieval, boosts, filters, pins, the category cap and exploration slots."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter

import msgspec

from limner.serving.candidate_sources import CANDIDATE_SOURCES, RankingContext, ScoredItems, sum_weighted_scores
from limner.serving.exploration import ExplorationPool
from limner.serving.item_catalog import parse_categories
from limner.storage.scenes import CATEGORY_BOOST_PREFIX, CandidateSourceName, Scene

PINNED_SOURCE = "pinned"
EXPLORATION_SOURCE = "explore"
SCORE_DECIMALS = 6

_MAX_RESCORED_CANDIDATES = 300
"""The number of candidates that are taken from a source when it is blended or boosted."""
_MAX_SCANNED_CANDIDATES = 5000
"""If filters reject this many candidates, the page is returned with fewer items than requested."""
_ROUND_HALF_UP_OFFSET = 0.5 + 1e-9
"""The excess over 0.5 covers floating-point error: 50 * 0.29 is 14.499999999999998."""
_EXPLORATION_SEED_ITEM_COUNT = 3
_ASSOCIATED_ITEMS_PER_SEED = 5

_Candidates = Iterator[tuple[int, float, str]]  # Item index, score and source name.


class PageSlot(msgspec.Struct, gc=False):
    """One position on a page.

    Attributes:
        item_index: The item's index in the item catalog.
        score: The item's score, which is at most that of the previous slot.
        source: The name of a candidate source, `PINNED_SOURCE` or `EXPLORATION_SOURCE`.
        propensity: The probability that this item was chosen for the slot. It is 1 outside exploration slots.
    """

    item_index: int
    score: float
    source: str
    propensity: float = 1.0


def build_page(
    context: RankingContext,
    scene: Scene,
    page_size: int,
    excluded_items: set[int],
    exploration_pool: ExplorationPool | None,
) -> list[PageSlot]:
    """Return up to `page_size` slots: pinned items, then ranked candidates, then exploration slots.

    Args:
        context: The request. If it has no category filter, it receives that of `scene`.
        scene: The configuration of the page.
        page_size: The number of items requested.
        excluded_items: The items that the caller excludes or that were on earlier pages. The set is not modified.
        exploration_pool: The items to explore, or None for no exploration.
    """
    catalog = context.item_catalog
    excluded_items = _collect_excluded_items(context, scene, excluded_items)
    request_categories = context.categories
    scene_categories = frozenset(chain.from_iterable(map(parse_categories, scene.categories)))
    context.categories = request_categories or scene_categories

    def is_eligible(item: int) -> bool:
        return not (
            item in excluded_items
            or item in catalog.ineligible_items
            or (request_categories and request_categories.isdisjoint(catalog.categories[item]))
            or (scene_categories and scene_categories.isdisjoint(catalog.categories[item]))
        )

    pinned_items = dict.fromkeys(catalog.get_indices(scene.pins))
    slots = [PageSlot(item, 1.0, PINNED_SOURCE) for item in pinned_items if is_eligible(item)][:page_size]
    excluded_items.update(slot.item_index for slot in slots)
    target_exploration_count = int(page_size * scene.explore + _ROUND_HALF_UP_OFFSET)
    exploration_slot_count = min(target_exploration_count, page_size - len(slots))

    category_cap = scene.most_a_category
    category_counts: Counter[str] = Counter()
    max_candidate_count = _MAX_SCANNED_CANDIDATES + len(excluded_items) + len(catalog.ineligible_items)
    candidates = islice(_iter_candidates(context, scene), max_candidate_count)

    def fill_slots(slot_count: int) -> None:
        if len(slots) >= slot_count:
            return
        for item, score, source in candidates:
            if not is_eligible(item):
                continue
            if category_cap:
                if any(category_counts[category] >= category_cap for category in catalog.categories[item]):
                    continue
                category_counts.update(catalog.categories[item])
            slots.append(PageSlot(item, min(score, slots[-1].score) if slots else score, source))
            excluded_items.add(item)
            if len(slots) == slot_count:
                return

    if exploration_pool is not None and exploration_slot_count:
        fill_slots(page_size - exploration_slot_count)
        ranked_count = len(slots)
        _append_exploration_slots(
            context, scene, slots, exploration_slot_count, exploration_pool, excluded_items, is_eligible
        )
        if category_cap:
            for slot in slots[ranked_count:]:
                category_counts.update(catalog.categories[slot.item_index])
    fill_slots(page_size)  # This includes the slots for which the pool had no eligible item.
    return slots


def rerank_items(
    context: RankingContext, scene: Scene, item_ids: Sequence[str], engine_scores: Sequence[float] | None
) -> list[tuple[str, float]]:
    """Return the id and score of each search result that is eligible in `scene`: pinned items, then the best first.

    Args:
        context: The request.
        scene: Supplies the pins, the exclusions, the categories and the personal scores.
        item_ids: The search results, which may include unknown items.
        engine_scores: The score of each search result, or None to score them by position.
    """
    if not item_ids:
        return []
    catalog = context.item_catalog
    items = list(map(catalog.index_by_id.get, item_ids))
    unknown_ids = [item_id for item_id, item in zip(item_ids, items, strict=True) if item is None]
    excluded_ids = {*scene.exclude, *catalog.eligibility.find_ineligible_unknown_ids(unknown_ids)}
    scene_categories = frozenset(chain.from_iterable(map(parse_categories, scene.categories)))
    pinned_results = []
    other_results = []
    scores = _compute_rerank_scores(context, scene, items, engine_scores)
    for item_id, item, score in zip(item_ids, items, scores, strict=True):
        if item in catalog.ineligible_items or item_id in excluded_ids:
            continue
        if scene_categories and (item is None or scene_categories.isdisjoint(catalog.categories[item])):
            continue
        if item_id in scene.pins:
            pinned_results.append((item_id, 1.0))
        else:
            other_results.append((item_id, round(score, SCORE_DECIMALS)))
    pinned_results.sort(key=lambda result: scene.pins.index(result[0]))
    other_results.sort(key=itemgetter(1), reverse=True)  # Ties keep the engine's order.
    return pinned_results + other_results


def _compute_rerank_scores(
    context: RankingContext, scene: Scene, items: Sequence[int | None], engine_scores: Sequence[float] | None
) -> list[float]:
    """Blend a search engine's scores with personal scores.

        score = (1 - scene.personal) * engine score + scene.personal * personal score

    Both scores are scaled to at most 1. The personal score is the sum of the scene's candidate score, the highest
    similarity to one of the user's positive items, and the fraction of those items that are in the item's category.

    Args:
        context: The request.
        scene: Supplies the candidate sources and the weight `personal`.
        items: The index of each search result, or None for an unknown item. It must not be empty.
        engine_scores: The score of each search result. By default, scores decrease linearly with position.
    """
    base_scores = list(engine_scores or range(len(items), 0, -1))
    min_base_score = min(0, *base_scores)
    base_score_range = (max(base_scores) - min_base_score) or 1
    positive_items = context.get_positive_items()
    categories = context.item_catalog.categories
    top_candidates = islice(_iter_primary_candidates(context, scene), _MAX_RESCORED_CANDIDATES)
    candidate_scores = {item: score for item, score, _ in top_candidates}
    category_counts = Counter(chain.from_iterable(categories[item] for item in positive_items))

    def compute_personal_score(item: int | None) -> float:
        if item is None or item in context.negative_items:
            return 0
        neighbors = context.get_similar_items(item, search_text=False)
        similarity = max((score for neighbor, score in neighbors.items() if neighbor in positive_items), default=0)
        similarity = max(similarity, 1 if item in positive_items else 0)
        category_count = max((category_counts[category] for category in categories[item]), default=0)
        category_affinity = category_count / max(len(positive_items), 1)
        return min(candidate_scores.get(item, 0), 1) + similarity + category_affinity

    personal_scores = list(map(compute_personal_score, items))
    personal_scale = max(1, *personal_scores)
    return [
        (1 - scene.personal) * (base_score - min_base_score) / base_score_range
        + scene.personal * personal_score / personal_scale
        for base_score, personal_score in zip(base_scores, personal_scores, strict=True)
    ]


def _collect_excluded_items(context: RankingContext, scene: Scene, request_exclusions: set[int]) -> set[int]:
    """Return a new set with the exclusions of the request, the scene and the user's history."""
    index = context.candidate_index
    allows_repeats = scene.repeats
    if allows_repeats is None:
        allows_repeats = index.allows_repeats or (
            "again" in scene.sources and len(index.repurchase_candidates.indices) > 0
        )
    excluded_items = request_exclusions.union(
        context.negative_items, context.context_items, context.item_catalog.get_indices(scene.exclude)
    )
    excluded_items |= context.purchased_items if allows_repeats else context.get_positive_items()
    return excluded_items


def _append_exploration_slots(
    context: RankingContext,
    scene: Scene,
    slots: list[PageSlot],
    slot_count: int,
    pool: ExplorationPool,
    excluded_items: set[int],
    is_eligible: Callable[[int], bool],
) -> None:
    """Append up to `slot_count` draws from `pool` to `slots`, and to `excluded_items`, which `is_eligible` reads."""
    score = slots[-1].score if slots else 1.0
    categories = context.item_catalog.categories
    category_cap = scene.most_a_category
    full_categories: set[str] = set()

    def can_add_item(item: int) -> bool:
        return is_eligible(item) and full_categories.isdisjoint(categories[item])

    # With a category cap, each draw can fill a category, so the items are drawn one at a time.
    draw_sizes = [1] * slot_count if category_cap else [slot_count]
    for draw_size in draw_sizes:
        if category_cap:
            category_counts = Counter(chain.from_iterable(categories[slot.item_index] for slot in slots))
            full_categories = {category for category, count in category_counts.items() if count >= category_cap}
        # Without category rules, only an excluded pool item can be ineligible, so the others need no check.
        has_category_rules = context.categories or category_cap
        items_to_check = pool.item_indices if has_category_rules else pool.positions.keys() & excluded_items
        excluded_positions = [pool.positions[item] for item in items_to_check if not can_add_item(item)]
        extra_items = [item for item in _find_associated_items(context) if item not in pool.positions]
        draws = pool.sample_items(scene, list(filter(can_add_item, extra_items)), excluded_positions, draw_size)
        for item, propensity in draws:
            slots.append(PageSlot(item, score, EXPLORATION_SOURCE, propensity))
            excluded_items.add(item)


def _find_associated_items(context: RankingContext) -> dict[int, None]:
    """Return, as an ordered set, the items that association rules link to a few of the user's items."""
    index = context.candidate_index
    user_items = context.recent_items or index.positive_items.get_indices(context.user_index)
    associated_items: dict[int, None] = {}
    for seed_item in user_items[:_EXPLORATION_SEED_ITEM_COUNT]:
        for item in index.associated_items.get_indices(seed_item)[:_ASSOCIATED_ITEMS_PER_SEED]:
            associated_items[item] = None
    return associated_items


def _iter_candidates(context: RankingContext, scene: Scene) -> _Candidates:
    """Yield the candidates of the scene's sources, then those of each fallback, which is queried only when reached."""
    fallback_candidates = (
        (item, score, source)
        for source in scene.fallbacks
        for item, score in _apply_boosts(context, scene, CANDIDATE_SOURCES[source](context))
    )
    return chain(_iter_primary_candidates(context, scene), fallback_candidates)


def _iter_primary_candidates(context: RankingContext, scene: Scene) -> _Candidates:
    """Yield the blended candidates of `scene.sources`, each with the source that contributes most to its score."""
    if len(scene.sources) == 1:
        (only_source,) = scene.sources
        boosted_items = _apply_boosts(context, scene, CANDIDATE_SOURCES[only_source](context))
        return ((item, score, only_source) for item, score in boosted_items)

    weights: dict[CandidateSourceName, float] = (
        scene.sources if isinstance(scene.sources, dict) else dict.fromkeys(scene.sources, 1)
    )
    scores_by_source = {
        source: dict(islice(CANDIDATE_SOURCES[source](context), _MAX_RESCORED_CANDIDATES)) for source in weights
    }

    def find_main_source(item: int) -> str:
        return max(weights, key=lambda source: weights[source] * scores_by_source[source].get(item, 0))

    blended_items = sum_weighted_scores(
        (scores.items(), weights[source]) for source, scores in scores_by_source.items()
    )
    return ((item, score, find_main_source(item)) for item, score in _apply_boosts(context, scene, blended_items))


def _apply_boosts(context: RankingContext, scene: Scene, scored_items: ScoredItems) -> ScoredItems:
    """Multiply the top scores by the item's boost and its largest category boost, and sort them again."""
    if not scene.boosts:
        return scored_items
    catalog = context.item_catalog
    category_boosts: dict[str, float] = {}
    for target, multiplier in scene.boosts.items():
        if target.startswith(CATEGORY_BOOST_PREFIX):
            category_boosts |= dict.fromkeys(parse_categories(target.removeprefix(CATEGORY_BOOST_PREFIX)), multiplier)

    remaining_items = iter(scored_items)
    boosted_items = []
    for item, score in islice(remaining_items, _MAX_RESCORED_CANDIDATES):
        item_boost = scene.boosts.get(catalog.item_ids[item], 1)
        matching_boosts = [category_boosts[name] for name in catalog.categories[item] if name in category_boosts]
        boosted_items.append((item, score * item_boost * max(matching_boosts, default=1)))
    boosted_items.sort(key=itemgetter(1), reverse=True)
    return chain(boosted_items, remaining_items)
