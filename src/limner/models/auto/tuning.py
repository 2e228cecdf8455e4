"""Lists the candidate models of `auto`, and tunes their parameters by coordinate search.

The budget is counted in trials, not in seconds, so the same data gives the same result on any machine.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from limner.common.i18n import Message
from limner.common.memory import get_memory_limit
from limner.common.progress import track_progress
from limner.data.interactions.dataset import Interactions
from limner.kernels.sparse_product import NO_SCALING
from limner.models.als import ALS
from limner.models.auto.sampling import is_large_log
from limner.models.auto.selection import Effort, TrialResult
from limner.models.auto.validation import VALIDATION_TOP_N, ValidationSplit
from limner.models.base import Model
from limner.models.buy_again import BuyAgain
from limner.models.by_labels import MAX_INTEREST_TERMS, ByLabels
from limner.models.ease import EASE
from limner.models.graph_filter import GraphFilter
from limner.models.item_cf import ItemCF
from limner.models.neighbors import MAX_HISTORY_ITEMS
from limner.models.next_item import NextItem
from limner.models.personal_rank import PersonalRank
from limner.models.popular import Popular, Trending
from limner.models.rp3beta import RP3beta
from limner.models.tags import TagNorm
from limner.models.user_cf import UserCF

SearchGrid = dict[str, tuple[object, ...]]
"""The ordered values of each parameter, which include its default."""


@dataclass(frozen=True)
class SearchBudget:
    """The limits of the search at one level of effort.

    Attributes:
        trials_per_model: The maximum number of configurations of each tuned model.
        tuned_model_count: How many of the best models are tuned.
        trial_user_count: The number of validation users in a trial.
        ranker_user_count: The number of users that supply training examples for the ranker.
        split_count: The maximum number of validation splits that those examples come from.
        source_count: The maximum number of models that supply candidates to the ranker.
        tree_count: The number of trees of the ranker.
        max_multiplications: A model is skipped if fitting it and recommending for all users would take more.
        max_memory_bytes: A model is skipped if it would need more. The limit is fixed, so that machines agree.
        max_reranked_users: A log with more users gets no ranker, which serves only a few hundred users per second.
    """

    trials_per_model: int
    tuned_model_count: int
    trial_user_count: int
    ranker_user_count: int
    split_count: int
    source_count: int
    tree_count: int
    max_multiplications: float
    max_memory_bytes: float
    max_reranked_users: int


SEARCH_BUDGETS: dict[Effort, SearchBudget] = {
    "low": SearchBudget(
        trials_per_model=1,
        tuned_model_count=0,
        trial_user_count=1_000,
        ranker_user_count=0,
        split_count=1,
        source_count=1,
        tree_count=0,
        max_multiplications=3e11,
        max_memory_bytes=4e9,
        max_reranked_users=0,
    ),
    "normal": SearchBudget(
        trials_per_model=6,
        tuned_model_count=4,
        trial_user_count=2_000,
        ranker_user_count=12_000,
        split_count=6,
        source_count=7,
        tree_count=150,
        max_multiplications=6e11,
        max_memory_bytes=4e9,
        max_reranked_users=100_000,
    ),
    "high": SearchBudget(
        trials_per_model=14,
        tuned_model_count=7,
        trial_user_count=5_000,
        ranker_user_count=30_000,
        split_count=6,
        source_count=9,
        tree_count=500,
        max_multiplications=2e13,
        max_memory_bytes=16e9,
        max_reranked_users=1_000_000,
    ),
}

_CANDIDATE_CLASSES: list[type[Model[Any]]] = [
    Popular,
    Trending,
    ItemCF,
    RP3beta,
    NextItem,
    ByLabels,
    TagNorm,
    UserCF,
    ALS,
    EASE,
    GraphFilter,
    PersonalRank,
    BuyAgain,
]
CANDIDATE_MODEL_CLASSES = {model_class.name: model_class for model_class in _CANDIDATE_CLASSES}
"""The models that `auto` can select, by name."""

# The most influential parameter of each model comes first.
_SEARCH_GRIDS: dict[type[Model[Any]], SearchGrid] = {
    UserCF: {"k": (10, 30, 80, 200, 500), "iif": (False, True)},
    ItemCF: {"k": (5, 20, 80, 300), "norm": (False, True), "iuf": (False, True)},
    RP3beta: {"beta": (0, 0.2, 0.4, 0.6, 0.8), "alpha": (0.3, 0.55, 0.8, 1.1), "k": (30, 100, 300)},
    EASE: {"regularization": (8, 25, 70, 200, 500, 1500, 5000)},
    ALS: {"alpha": (0, 1, 4, 15, 50), "regularization": (1, 3, 10, 30, 100), "factors": (32, 64, 128, 256)},
    GraphFilter: {"beta": (0, 0.15, 0.3, 0.4, 0.5), "flatness": (1, 2, 4, 8, 16), "order": (3, 5, 7, 9)},
    PersonalRank: {"tag_weight": (0, 0.05, 0.3, 1), "alpha": (0.3, 0.6, 0.8)},
    NextItem: {"window": (1, 2, 5, 12)},
}
_HALF_LIFE_GRID_DAYS = (7, 14, 30, 90, 270, None)
_SEARCH_PASS_COUNT = 2
_RANDOM_ACCESS_COST = 30  # A multiplication with random memory access costs as much as this many vectorized ones.
_MAX_MEMORY_LIMIT_FRACTION = 0.5


def list_candidate_models(interactions: Interactions, repeats: bool, budget: SearchBudget) -> list[Model[Any]]:
    """Return the applicable models, with default parameters, whose cost on all of `interactions` is within `budget`.

    `item-cf` is always included. So is `buy-again` if `repeats` is set and the log has timestamps, because it reads
    each event only once.
    """
    memory_estimates = _estimate_memory_bytes(interactions) if is_large_log(interactions) else {}
    max_memory_bytes = min(budget.max_memory_bytes, get_memory_limit() * _MAX_MEMORY_LIMIT_FRACTION)
    models = [
        model_class()
        for model_class, multiplication_count in _estimate_multiplications(interactions).items()
        if multiplication_count <= budget.max_multiplications
        and memory_estimates.get(model_class, 0) <= max_memory_bytes
        and model_class.is_applicable(interactions)
        and (model_class is not TagNorm or interactions.tag_items.entry_count)  # Keywords add nothing to the others.
    ]
    if repeats and BuyAgain.is_applicable(interactions):
        models.append(BuyAgain())
    return models


def tune_models(
    models: list[Model[Any]], validation: ValidationSplit, budget: SearchBudget
) -> tuple[dict[Model[Any], TrialResult], int]:
    """Evaluate all `models`, and tune the best of them.

    Returns:
        The best configuration of each model with its result, sorted by descending NDCG, and the number of trials.
    """
    results: dict[Model[Any], TrialResult] = {}

    def get_validation_score(model: Model[Any]) -> float:
        if model not in results:
            results[model] = run_trial(model, validation)
        return results[model].ndcg

    tracked_models = track_progress(models, Message("Comparing models"), len(models))
    models = sorted(tracked_models, key=get_validation_score, reverse=True)
    tuned_indices = range(min(budget.tuned_model_count, len(models)))
    for index in track_progress(tuned_indices, Message("Tuning parameters"), budget.tuned_model_count):
        grid = _build_search_grid(models[index], validation.train)
        models[index] = _run_coordinate_search(models[index], grid, get_validation_score, budget.trials_per_model)
    models.sort(key=get_validation_score, reverse=True)
    return {model: results[model] for model in models}, len(results)


def run_trial(model: Model[Any], validation: ValidationSplit) -> TrialResult:
    """Fit `model` on the training part of `validation`, and measure it on the held-out part."""
    state = model.learn_weighted_state(validation.train)
    scores = model.score_with_weighted_histories(validation.train, state, validation.query)
    recommendations = scores.select_top_items(VALIDATION_TOP_N, validation.excluded_items, NO_SCALING)
    ndcg, precision = validation.compute_metrics(recommendations)
    return TrialResult(model.name, model.params, ndcg, precision)


def _estimate_multiplications(interactions: Interactions) -> dict[type[Model[Any]], float]:
    """Estimate each model's cost of fitting and recommending for all users. The coefficients are empirical.

    The order of the result is the order of the trials, which breaks ties. A cost of 0 means negligible.
    """
    histories = interactions.histories
    user_items = histories.positive_items
    user_count = user_items.row_count
    item_count = user_items.column_count
    pair_count = user_items.entry_count
    tag_products = float(interactions.tag_items.get_row_lengths() @ histories.tag_counts.count_column_entries())
    user_cooccurrences = float((user_items.count_column_entries().astype(float) ** 2).sum())
    is_dense_ease = item_count <= EASE().dense_items
    estimates: dict[type[Model[Any]], float] = {
        Popular: 0,
        Trending: 0,
        ItemCF: 0,
        RP3beta: 0,
        NextItem: 0,
        ByLabels: 0,
        TagNorm: _RANDOM_ACCESS_COST * tag_products,
        UserCF: _RANDOM_ACCESS_COST * user_cooccurrences,
        ALS: 16.0 * user_count * item_count + 2e4 * pair_count,
        EASE: (item_count**3 / 2 + pair_count * item_count) if is_dense_ease else 5e7 * item_count,
        GraphFilter: 14.0 * user_count * (pair_count + 4 * item_count),
        PersonalRank: 20.0 * user_count * (_count_graph_edges(interactions) + 4 * item_count),
    }
    if is_large_log(interactions):
        item_cooccurrences = float((user_items.get_row_lengths().clip(max=MAX_HISTORY_ITEMS) ** 2).sum())
        estimates[RP3beta] = _RANDOM_ACCESS_COST * item_cooccurrences
        term_count = len(interactions.topics) + len(interactions.tags)
        profile_entry_count = min(MAX_INTEREST_TERMS, term_count) * user_count + histories.attributes.entry_count
        estimates[ByLabels] = _RANDOM_ACCESS_COST * float(profile_entry_count * min(ByLabels().k, item_count))
    return estimates


def _estimate_memory_bytes(interactions: Interactions) -> dict[type[Model[Any]], float]:
    """Estimate each model's peak memory at the largest values of its search grid. The coefficients are empirical."""
    histories = interactions.histories
    user_count = histories.positive_items.row_count
    item_count = histories.positive_items.column_count
    pair_count = histories.positive_items.entry_count
    return {
        RP3beta: 24 * pair_count + 2_400 * item_count,
        NextItem: 300 * histories.item_events.events.entry_count,
        TagNorm: 16 * histories.tag_counts.entry_count,
        UserCF: 12 * pair_count + 4_000 * user_count,
        ALS: 16 * pair_count + 3_072 * (user_count + item_count),
        EASE: 20 * pair_count + 12_000 * item_count,
        GraphFilter: 16 * pair_count + 2_000 * (user_count + item_count),
        PersonalRank: 100 * _count_graph_edges(interactions) + 2_000 * (user_count + item_count),
    }


def _count_graph_edges(interactions: Interactions) -> int:
    histories = interactions.histories
    return histories.positive_items.entry_count + histories.tag_counts.entry_count + interactions.tag_items.entry_count


def _build_search_grid(model: Model[Any], interactions: Interactions) -> SearchGrid:
    """Return the model's most influential parameter, then `weighted` and `half_life`, then its other parameters."""
    if type(model) is Popular:  # It stays the untuned baseline.
        return {}
    model_grid = _SEARCH_GRIDS.get(type(model), {})
    grid = dict(islice(model_grid.items(), 1))
    events = interactions.histories.item_events.events
    has_event_weights = len(events.values) > 0
    has_repeated_pairs = events.entry_count > interactions.histories.positive_items.entry_count
    if has_event_weights or has_repeated_pairs:
        grid["weighted"] = (None, not interactions.scale.has_varied_weights)  # The default, and its opposite.
    if interactions.has_timestamps:
        grid["half_life"] = _HALF_LIFE_GRID_DAYS
    grid |= model_grid
    if not len(interactions.tags):
        grid.pop("tag_weight", None)
    return grid


def _run_coordinate_search(
    model: Model[Any], grid: SearchGrid, get_validation_score: Callable[[Model[Any]], float], max_trials: int
) -> Model[Any]:
    """Move one parameter at a time along its grid while the score improves, and return the best configuration.

    A parameter is moved to later values first, and to earlier values only if that did not help.
    """
    evaluated_models = {model}
    for name, values in list(grid.items()) * _SEARCH_PASS_COUNT:
        start_index = values.index(getattr(model, name))
        later_values = values[start_index + 1 :]
        earlier_values = values[:start_index][::-1]
        for direction in (later_values, earlier_values):
            for value in direction:
                candidate = replace(model, **{name: value})  # type: ignore[arg-type]
                if candidate not in evaluated_models and len(evaluated_models) >= max_trials:
                    return model
                evaluated_models.add(candidate)
                if get_validation_score(candidate) <= get_validation_score(model):
                    break
                model = candidate
            if getattr(model, name) != values[start_index]:
                break
    return model
