"""Reranks the candidates of several models with gradient-boosted trees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limner.common.progress import track_progress
from limner.common.threads import get_thread_count
from limner.data.interactions.dataset import Interactions
from limner.kernels.compilation import Float32Array, Float64Array
from limner.kernels.csr import CsrMatrix, is_in_sorted
from limner.kernels.dense import DenseMatrix
from limner.kernels.sparse_product import NO_SCALING
from limner.kernels.trees import TreeEnsemble
from limner.models.auto.features import (
    RETRIEVAL_DEPTH,
    RerankerCandidates,
    RerankerItemFeatures,
    compute_candidate_features,
)
from limner.models.base import Model
from limner.models.query import ScoringQuery
from limner.models.scores import RANKING_PROGRESS_TITLE, ItemScores, ScoreContributions

_USERS_PER_BLOCK = 2_048
# A source whose explanations name nothing explains an item only if it ranks the item this many positions higher.
_UNNAMED_EXPLANATION_PENALTY = 30
_MIN_PROBABILITY = 1e-9  # Only positive scores are recommended.

_TOTAL_LEARNING_RATE = 10  # It is divided among the trees, so that fewer trees take larger steps.
_MIN_LEARNING_RATE = 0.01
_POSITIVES_PER_LEAF = 1_000
_MIN_LEAF_COUNT = 8
_MAX_LEAF_COUNT = 48
# LightGBM's threads busy-wait. With few rows on a loaded machine, that takes far longer than the training itself.
_MAX_SINGLE_THREADED_ROWS = 100_000


@dataclass(frozen=True)
class CandidateSource:
    """A fitted model that supplies candidates.

    Attributes:
        model: The model's parameters.
        state: Its learned state.
        validation_score: Its validation NDCG, which weights its candidates in rank fusion.
    """

    model: Model[Any]
    state: Any
    validation_score: float

    def score_items(self, interactions: Interactions, query: ScoringQuery) -> ItemScores:
        """Score the users in `query`, given the training data `interactions`."""
        return self.model.score_with_weighted_histories(interactions, self.state, query)


@dataclass(frozen=True)
class RerankedScores:
    """The ranker's scores for the candidates of several models.

    Attributes:
        interactions: The training data.
        sources: The models that supply candidates.
        item_features: The features of all items.
        uses_repurchase_features: Whether the ranker has features of each user's repurchase history.
        ranker_text: The LightGBM model in text format.
        query: The users to score.
    """

    interactions: Interactions
    sources: list[CandidateSource]
    item_features: RerankerItemFeatures
    uses_repurchase_features: bool
    ranker_text: str
    query: ScoringQuery

    def build_candidate_features(
        self, excluded_items: CsrMatrix, allowed_mask: Float64Array = NO_SCALING
    ) -> tuple[CsrMatrix, DenseMatrix]:
        """Return each user's candidates, and a feature matrix with one row per candidate."""
        candidates = self._retrieve_candidates(excluded_items, allowed_mask)
        features = compute_candidate_features(
            candidates, self.query.histories, self.item_features, self.uses_repurchase_features
        )
        return candidates.fused_scores, features

    def select_top_items(self, n: int, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> CsrMatrix:
        blocks = [CsrMatrix.create_empty(0, excluded_items.column_count)]
        block_starts = range(0, excluded_items.row_count, _USERS_PER_BLOCK)
        for start in track_progress(block_starts, RANKING_PROGRESS_TITLE, len(block_starts)):
            stop = start + _USERS_PER_BLOCK
            block_scores = replace(self, query=self.query.slice_users(start, stop))
            block_exclusions = excluded_items.slice_rows(start, stop)
            candidates, features = block_scores.build_candidate_features(block_exclusions, allowed_mask)
            ranked = rerank_candidates(self.ranker_text, candidates, features)
            blocks.append(ranked.filter_entries(ranked.get_positions_in_row() < n))
        return CsrMatrix.stack_rows(blocks)

    def explain_scores(self, recommendations: CsrMatrix) -> ScoreContributions:
        """Return the contributions from the source that ranks each item highest, scaled to the ranker's score."""
        scores_by_source = [source.score_items(self.interactions, self.query) for source in self.sources]
        best_sources, best_scores = self._find_best_sources(recommendations, scores_by_source)
        contributions = ScoreContributions.from_single_kind(recommendations, "popular")
        for source_index in np.unique(best_sources[best_sources >= 0]):
            is_explained = best_sources == source_index
            source_items = recommendations.with_values(best_scores).filter_entries(is_explained)
            source_contributions = scores_by_source[source_index].explain_scores(source_items)
            score_ratios = recommendations.values[is_explained] / best_scores[is_explained]
            contributions.assign_entries(is_explained, source_contributions.scale_values(score_ratios))
        return contributions

    def _retrieve_candidates(self, excluded_items: CsrMatrix, allowed_mask: Float64Array) -> RerankerCandidates:
        recommendations_by_source = []
        for source in self.sources:
            scores = source.score_items(self.interactions, self.query)
            recommendations_by_source.append(scores.select_top_items(RETRIEVAL_DEPTH, excluded_items, allowed_mask))
        source_weights = [source.validation_score for source in self.sources]
        return RerankerCandidates.from_recommendations(recommendations_by_source, source_weights)

    def _find_best_sources(
        self, recommendations: CsrMatrix, scores_by_source: list[ItemScores]
    ) -> tuple[NDArray[np.int64], Float32Array]:
        """Return the index of the source that ranks each recommendation highest, or -1, and its score there."""
        entry_count = recommendations.entry_count
        pair_keys = recommendations.get_pair_keys()
        best_positions = np.full(entry_count, np.inf)
        best_sources = np.full(entry_count, -1)
        best_scores = np.zeros(entry_count, np.float32)
        exclusion_variants = [self.query.histories.seen_items]
        if self.uses_repurchase_features:  # Repeats appear only in a ranking that includes the user's own items.
            exclusion_variants.append(CsrMatrix.create_empty(recommendations.row_count, recommendations.column_count))

        for source_index, source in enumerate(self.sources):
            penalty = 0 if source.model.has_named_contributions else _UNNAMED_EXPLANATION_PENALTY
            for excluded_items in exclusion_variants:
                retrieved = scores_by_source[source_index].select_top_items(RETRIEVAL_DEPTH, excluded_items, NO_SCALING)
                retrieved_keys = retrieved.get_pair_keys()
                key_order = np.argsort(retrieved_keys)
                sorted_keys = retrieved_keys[key_order]
                is_retrieved = is_in_sorted(pair_keys, sorted_keys)
                retrieved_entries = key_order[np.searchsorted(sorted_keys, pair_keys[is_retrieved])]
                positions = np.full(entry_count, np.inf)
                positions[is_retrieved] = retrieved.get_positions_in_row()[retrieved_entries] + penalty
                is_better = positions < best_positions
                best_positions[is_better] = positions[is_better]
                best_sources[is_better] = source_index
                best_scores[is_better] = retrieved.values[retrieved_entries][is_better[is_retrieved]]
        return best_sources, best_scores


def train_ranker(features: DenseMatrix, is_hit: NDArray[np.bool_], tree_count: int, seed: int) -> str:
    """Train a LightGBM classifier that predicts `is_hit` for each row of `features`, and return it in text format."""
    import lightgbm  # It is slow to import, and only training needs it.

    params = {
        "objective": "binary",
        "learning_rate": _TOTAL_LEARNING_RATE / tree_count + _MIN_LEARNING_RATE,
        "num_leaves": int(np.clip(is_hit.sum() // _POSITIVES_PER_LEAF, _MIN_LEAF_COUNT, _MAX_LEAF_COUNT)),
        "min_data_in_leaf": 200,
        "lambda_l2": 20,
        "feature_fraction": 0.6,
        "max_bin": 63,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": get_thread_count() if len(features) > _MAX_SINGLE_THREADED_ROWS else 1,
        "seed": seed,
        "verbosity": -1,
    }
    booster = lightgbm.train(params, lightgbm.Dataset(features, is_hit, params=params), tree_count)
    return str(booster.model_to_string())


def rerank_candidates(ranker_text: str, candidates: CsrMatrix, features: DenseMatrix) -> CsrMatrix:
    """Sort each user's candidates by the probability of a hit that the LightGBM model `ranker_text` predicts."""
    logits = _parse_ranker(ranker_text).predict_scores(features.T)
    probabilities = 1 / (1 + np.exp(-logits))
    return candidates.with_values(probabilities.clip(min=_MIN_PROBABILITY)).sort_by_value()


@lru_cache(maxsize=4)
def _parse_ranker(ranker_text: str) -> TreeEnsemble:
    return TreeEnsemble.from_lightgbm_text(ranker_text)
