"""The search of `auto`: tunes each model, trains a ranker over the best, and keeps it only if it outperforms them."""

import logging
from typing import Any, NamedTuple

import numpy as np

from limner.common.i18n import Message, Option, Text
from limner.common.memory import get_memory_limit
from limner.common.progress import track_progress
from limner.data.interactions.dataset import Interactions
from limner.kernels.sparse_product import NO_SCALING
from limner.models.auto.features import compute_item_features
from limner.models.auto.reranker import CandidateSource, RerankedScores, rerank_candidates, train_ranker
from limner.models.auto.sampling import FINAL_SAMPLE_EVENT_COUNT, sample_users
from limner.models.auto.selection import Effort, ModelSelection, TrialResult
from limner.models.auto.tuning import SEARCH_BUDGETS, SearchBudget, list_candidate_models, run_trial, tune_models
from limner.models.auto.validation import VALIDATION_TOP_N, ValidationSplit
from limner.models.base import Model
from limner.models.buy_again import BuyAgain
from limner.models.item_cf import ItemCF
from limner.models.popular import Popular
from limner.models.rp3beta import RP3beta
from limner.models.user_cf import UserCF

logger = logging.getLogger(__name__)

ModelResults = dict[Model[Any], TrialResult]
"""Models with their validation results, sorted by descending NDCG."""

_MIN_VALIDATION_USERS = 50  # With fewer, the differences between models are noise.
_MIN_RANKER_USERS = 300
_MIN_RANKER_POSITIVES = 50
_MIN_SOURCE_NDCG_FRACTION = 0.2  # Of the best model's NDCG.
_RANKER_TEST_DIVISOR = 4  # One in this many validation users is held out from the ranker's training to test it.
_SUFFICIENT_RANKER_USER_FRACTION = 0.8  # Of the budget. A further split is not worth fitting for the remainder.
_MAX_REPEAT_SPLITS = 3  # Older periods of repurchases do not improve the ranker.
_FINALIST_COUNT = 3
_MAX_FINAL_VALIDATION_USERS = 10_000
# The memory limit must allow this much per event of the final sample. Its trials use at most a third of that.
_MEMORY_BUDGET_BYTES_PER_EVENT = 500


class _TestedRanker(NamedTuple):
    """A ranker in LightGBM's text format, with the results on users that it was not trained on."""

    ranker_text: str
    baseline_result: TrialResult
    best_source_result: TrialResult
    ranker_result: TrialResult


def list_applicable_components(interactions: Interactions, repeats: bool, effort: Effort) -> list[str]:
    """Return the names of the candidate models, and of the optional feature groups that a ranker would have.

    A stored selection is reused only while this list is unchanged, so its values are part of the stored format.
    """
    components = [model.name for model in list_candidate_models(interactions, repeats, SEARCH_BUDGETS[effort])]
    if interactions.has_timestamps:
        components.append("times")
    if len(interactions.tags) + len(interactions.topics):
        components.append("words")
    return components


def select_models(
    interactions: Interactions,
    effort: Effort,
    repeats: bool,
    repeat_rate: float,
    seed: int,
    tuning_sample: Interactions,
) -> ModelSelection:
    """Select the models of `auto`, their parameters and optionally a ranker.

    Args:
        interactions: The whole training data, on which the selected models must be affordable.
        effort: The search budget.
        repeats: Whether users' own items are recommended and count as hits.
        repeat_rate: The measured repeat rate, which is only recorded.
        seed: The random seed.
        tuning_sample: The users to run trials on. It is `interactions` itself unless the log is large.
    """
    budget = SEARCH_BUDGETS[effort]
    models = list_candidate_models(interactions, repeats, budget)
    max_validation_users = max(budget.trial_user_count, budget.ranker_user_count)
    validation = ValidationSplit.from_interactions(
        tuning_sample, repeats, split_index=0, max_users=max_validation_users, seed=seed
    )
    sampled_user_count = None if tuning_sample is interactions else len(tuning_sample.users)

    def create_selection(
        description: Text,
        trial_count: int,
        sources: list[TrialResult],
        results: list[TrialResult],
        sampled_user_count: int | None,
        ranker_text: str | None = None,
    ) -> ModelSelection:
        return ModelSelection(
            effort=effort,
            repeats=repeats,
            repeat_rate=repeat_rate,
            validation_description=description,
            trial_count=trial_count,
            sources=sources,
            results=results,
            ranker=ranker_text,
            log_end_us=interactions.scale.end_time_us,
            pair_count=interactions.histories.positive_items.entry_count,
            applicable_components=list_applicable_components(interactions, repeats, effort),
            sampled_user_count=sampled_user_count,
        )

    if len(validation) < _MIN_VALIDATION_USERS:
        reason = Message("there are too few users to compare models")
        default_sources = _select_default_sources(models, repeats)
        return create_selection(
            reason, trial_count=0, sources=default_sources, results=[], sampled_user_count=sampled_user_count
        )

    logger.info(Message("Comparing {count} models with {option}", count=len(models), option=Option("effort", effort)))
    model_results, trial_count = tune_models(models, validation.take_first_users(budget.trial_user_count), budget)
    sources = _select_ranker_sources(model_results, budget)
    best_model, *_ = model_results
    can_train_ranker = (
        len(interactions.users) <= budget.max_reranked_users
        and len(sources) > 1
        and len(validation) >= _MIN_RANKER_USERS
        and best_model != Popular()
    )
    if can_train_ranker:
        tested = _train_and_test_ranker(tuning_sample, validation, sources, repeats, budget, seed)
        if tested and tested.ranker_result.ndcg > tested.best_source_result.ndcg:
            results = [tested.baseline_result, tested.best_source_result, tested.ranker_result]
            source_results = list(sources.values())
            return create_selection(
                validation.description, trial_count, source_results, results, sampled_user_count, tested.ranker_text
            )

    if sampled_user_count:
        validation, sampled_user_count = _create_final_split(interactions, repeats, seed)
        if len(validation) >= _MIN_VALIDATION_USERS:
            model_results = _run_final_trials(list(model_results), validation)
        trial_count += len(model_results)
    best_result, *other_results = model_results.values()
    source_results = [best_result]
    if best_result.model == BuyAgain.name:  # It knows only the user's own items, so the runner-up supplies new ones.
        source_results += other_results[:1]
    results = [model_results[Popular()], best_result]
    return create_selection(validation.description, trial_count, source_results, results, sampled_user_count)


def _select_default_sources(models: list[Model[Any]], repeats: bool) -> list[TrialResult]:
    """Return the sources for a log that is too small for validation, with placeholder metrics."""
    names = [model.name for model in (BuyAgain(), UserCF(), ItemCF()) if model in models]
    source_count = 2 if repeats else 1  # With repeats, a second model supplies the new items that buy-again cannot.
    return [TrialResult(name, params={}, ndcg=1, precision=0) for name in names[:source_count]]


def _select_ranker_sources(model_results: ModelResults, budget: SearchBudget) -> ModelResults:
    """Return the best models, except the popularity baseline and those that are far behind the best."""
    best_result, *_ = model_results.values()
    min_ndcg = _MIN_SOURCE_NDCG_FRACTION * best_result.ndcg
    eligible_models = [
        model for model, result in model_results.items() if result.ndcg >= min_ndcg and model != Popular()
    ]
    return {model: model_results[model] for model in eligible_models[: budget.source_count]}


def _create_final_split(interactions: Interactions, repeats: bool, seed: int) -> tuple[ValidationSplit, int]:
    """Return a validation split of a larger sample than the tuning sample, and that sample's number of users."""
    event_count = min(FINAL_SAMPLE_EVENT_COUNT, get_memory_limit() // _MEMORY_BUDGET_BYTES_PER_EVENT)
    sample = sample_users(interactions, event_count, seed)
    split = ValidationSplit.from_interactions(
        sample, repeats, split_index=0, max_users=_MAX_FINAL_VALIDATION_USERS, seed=seed
    )
    return split, len(sample.users)


def _run_final_trials(ranked_models: list[Model[Any]], validation: ValidationSplit) -> ModelResults:
    """Compare the best models again on a larger sample.

    A small sample has few co-occurrences, which favors popularity. The best item-neighborhood model gains most from
    more users, so it is always included.
    """
    neighborhood_models = [model for model in ranked_models if isinstance(model, ItemCF | RP3beta)]
    finalists = dict.fromkeys([*ranked_models[:_FINALIST_COUNT], *neighborhood_models[:1], Popular()])
    tracked_finalists = track_progress(finalists, Message("Comparing the best models on more users"), len(finalists))
    results = {model: run_trial(model, validation) for model in tracked_finalists}
    return {model: results[model] for model in sorted(results, key=lambda model: -results[model].ndcg)}


def _train_and_test_ranker(
    interactions: Interactions,
    first_split: ValidationSplit,
    sources: ModelResults,
    repeats: bool,
    budget: SearchBudget,
    seed: int,
) -> _TestedRanker | None:
    """Train a ranker on the candidates of `sources`, in `first_split` and in further splits of `interactions`.

    Returns:
        The ranker with its test results, or None if there are fewer than `_MIN_RANKER_POSITIVES` positive examples.
    """
    test_split = first_split.take_first_users(len(first_split) // _RANKER_TEST_DIVISOR)
    split_count = min(budget.split_count, _MAX_REPEAT_SPLITS) if repeats else budget.split_count
    uses_repurchase_features = repeats and interactions.has_timestamps
    feature_blocks = []
    target_blocks = []
    user_count = 0
    for split_index in track_progress(range(split_count), Message("Collecting ranker training examples"), split_count):
        split = first_split
        if split_index > 0:
            remaining_user_count = budget.ranker_user_count - user_count
            split = ValidationSplit.from_interactions(interactions, repeats, split_index, remaining_user_count, seed)
        if not len(split):
            break
        fitted_sources = [
            CandidateSource(model, model.learn_weighted_state(split.train), result.ndcg)
            for model, result in sources.items()
        ]
        scores = RerankedScores(
            interactions=split.train,
            sources=fitted_sources,
            item_features=compute_item_features(split.train, repeats),
            uses_repurchase_features=uses_repurchase_features,
            ranker_text="",  # Building the features needs no ranker.
            query=split.query,
        )
        candidates, features = scores.build_candidate_features(split.excluded_items)
        if split is first_split:  # Its first users are the test users.
            best_source = fitted_sources[0]
            test_candidates = candidates.slice_rows(0, len(test_split))
            test_features = features[: test_candidates.entry_count]
        is_test_user = np.isin(split.query.user_indices, test_split.query.user_indices)
        is_training_example = ~is_test_user[candidates.get_row_indices()]
        feature_blocks.append(features[is_training_example])
        target_blocks.append(split.find_hits(candidates)[is_training_example])
        user_count += len(split)
        if user_count > _SUFFICIENT_RANKER_USER_FRACTION * budget.ranker_user_count:
            break
    if sum(targets.sum() for targets in target_blocks) < _MIN_RANKER_POSITIVES:
        return None
    ranker_text = train_ranker(np.concatenate(feature_blocks), np.concatenate(target_blocks), budget.tree_count, seed)

    baseline = CandidateSource(Popular(), Popular().learn_weighted_state(test_split.train), validation_score=0)
    ndcg, precision = test_split.compute_metrics(rerank_candidates(ranker_text, test_candidates, test_features))
    return _TestedRanker(
        ranker_text=ranker_text,
        baseline_result=_test_source(baseline, test_split),
        best_source_result=_test_source(best_source, test_split),
        ranker_result=TrialResult("auto", params={}, ndcg=ndcg, precision=precision),
    )


def _test_source(source: CandidateSource, test_split: ValidationSplit) -> TrialResult:
    scores = source.score_items(test_split.train, test_split.query)
    recommendations = scores.select_top_items(VALIDATION_TOP_N, test_split.excluded_items, NO_SCALING)
    ndcg, precision = test_split.compute_metrics(recommendations)
    return TrialResult(source.model.name, params={}, ndcg=ndcg, precision=precision)
