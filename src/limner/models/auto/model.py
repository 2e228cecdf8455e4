"""The `Auto` model class."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.i18n.serialization import decode_document, encode_document
from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.errors import InvalidParameterError
from limner.models.auto.fallback_chain import FallbackChainScores, FallbackStage
from limner.models.auto.features import RerankerItemFeatures, compute_item_features
from limner.models.auto.reranker import CandidateSource, RerankedScores
from limner.models.auto.sampling import TUNING_SAMPLE_EVENT_COUNT, sample_users
from limner.models.auto.search import list_applicable_components, select_models
from limner.models.auto.selection import Effort, ModelSelection
from limner.models.auto.tuning import CANDIDATE_MODEL_CLASSES
from limner.models.base import Model, Seed
from limner.models.buy_again import MIN_REPEAT_RATE, BuyAgain, compute_repeat_rate
from limner.models.by_labels import ByLabels, LabelAffinities
from limner.models.query import ScoringQuery
from limner.models.scores import ItemScores
from limner.models.serialization import ModelFile

_MAX_GROWTH_FACTOR = 2  # A selection expires once the number of pairs has grown or shrunk by this factor.
_FALLBACK_SOURCE_COUNT = 2  # The number of best sources that supply more items after the ranker.


@dataclass(frozen=True)
class AutoState:
    """What `Auto` learns.

    Attributes:
        selection_json: The `ModelSelection`, as JSON.
        model_states: The learned state of each model in use, by model name.
        item_features: The ranker's item features. They are empty if there is no ranker.
    """

    selection_json: Annotated[str, StoredAs("choice")]
    model_states: Annotated[dict[str, Any], StoredAs("parts")]
    item_features: Annotated[RerankerItemFeatures, StoredAs("item_features")]


@dataclass(frozen=True, kw_only=True)
class Auto(Model[AutoState]):
    """Tunes the applicable models on a validation split, and combines the best with a learned ranker.

    It applies action weights and time decay where they improve validation results, and recommends repeats if the
    repeat rate is high. A user with too few recommendations gets more from the best single models, and then from
    `by-labels`, which also covers cold-start users and items.

    Attributes:
        effort: The search budget.
        seed: The seed of the validation splits, the sample and the ranker.
        repeats: Whether to recommend a user's own items again. By default the log's repeat rate decides.
    """

    name = "auto"
    display_name = Message("Automatic selection")
    description = Message("Tunes all applicable models and combines the best with a learned ranker.")

    effort: Effort = "normal"
    seed: Seed = 0
    repeats: bool | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighted is not None or self.half_life is not None:
            raise InvalidParameterError(
                Message("auto tunes the parameters weighted and half_life itself."),
                hint=Message("To set them, choose another model."),
                parameter="half_life" if self.weighted is None else "weighted",
                value=self.half_life if self.weighted is None else self.weighted,
            )

    @property
    def choice(self) -> ModelSelection:
        """The models that the fitted model selected, with their validation results."""
        return _decode_selection(self.fit_result.state.selection_json)

    def reuse_selection(self, previous_selection: ModelSelection | None) -> Self:
        """Make the next fit skip the search if `previous_selection` is still valid for its data. Returns this model."""
        vars(self)["_previous_selection"] = previous_selection
        return self

    # Each selected model applies its own weights to the histories, so they are passed on unweighted.
    def learn_weighted_state(self, interactions: Interactions) -> AutoState:
        return self.learn(interactions)

    def score_with_weighted_histories(
        self, interactions: Interactions, state: AutoState, query: ScoringQuery
    ) -> ItemScores:
        return self.score(interactions, state, query)

    def learn(self, interactions: Interactions) -> AutoState:
        tuning_sample = sample_users(interactions, TUNING_SAMPLE_EVENT_COUNT, self.seed)
        repeat_rate = compute_repeat_rate(tuning_sample)
        repeats = repeat_rate >= MIN_REPEAT_RATE if self.repeats is None else self.repeats
        selection: ModelSelection | None = vars(self).pop("_previous_selection", None)
        if selection is None or not self._is_selection_valid(selection, interactions, repeats):
            selection = select_models(interactions, self.effort, repeats, repeat_rate, self.seed, tuning_sample)

        models: dict[str, Model[Any]] = {}
        if ByLabels.is_applicable(interactions):
            models[ByLabels.name] = ByLabels()
        models |= {model.name: model for model in _create_source_models(selection)}
        model_states = {name: model.learn_weighted_state(interactions) for name, model in models.items()}
        if selection.ranker:
            item_features = compute_item_features(interactions, repeats)
        else:
            item_features = RerankerItemFeatures.create_empty()
        return AutoState(encode_document(selection).decode(), model_states, item_features)

    def score(self, interactions: Interactions, state: AutoState, query: ScoringQuery) -> ItemScores:
        selection = _decode_selection(state.selection_json)
        sources = [
            CandidateSource(model, state.model_states[model.name], trial.ndcg)
            for model, trial in zip(_create_source_models(selection), selection.sources, strict=True)
        ]
        has_history = ~self._find_users_without_history(state, query.histories)
        stages = []
        if selection.ranker:
            uses_repurchase_features = selection.repeats and interactions.has_timestamps
            rerank = partial(
                RerankedScores, interactions, sources, state.item_features, uses_repurchase_features, selection.ranker
            )
            stages.append(FallbackStage(rerank, has_history))
        for source in sources[:_FALLBACK_SOURCE_COUNT]:
            only_repeats = isinstance(source.model, BuyAgain)
            stages.append(FallbackStage(partial(source.score_items, interactions), has_history, only_repeats))
        if ByLabels.name in state.model_states:
            score_by_labels = partial(
                ByLabels().score_with_weighted_histories, interactions, state.model_states[ByLabels.name]
            )
            stages.append(FallbackStage(score_by_labels, np.ones_like(has_history)))
        return FallbackChainScores(query, stages)

    def find_cold_start_users(self, state: AutoState, histories: UserHistories) -> NDArray[np.bool_]:
        lacks_history = self._find_users_without_history(state, histories)
        affinities: LabelAffinities | None = state.model_states.get(ByLabels.name)
        if affinities is None:
            return lacks_history
        return lacks_history & ByLabels().find_cold_start_users(affinities, histories)

    def allows_repeats(self, state: AutoState) -> bool:
        return _decode_selection(state.selection_json).repeats

    def load_state(self, model_file: ModelFile, stored_path: str) -> AutoState:
        # The type of each state depends on its model, so the fields of `AutoState` are read by their stored names.
        model_states = {
            name: CANDIDATE_MODEL_CLASSES[name]().load_state(model_file, f"{stored_path}.parts.{name}")
            for name in model_file.read_value(f"{stored_path}.parts", list)
        }
        return AutoState(
            selection_json=model_file.read_value(f"{stored_path}.choice", str),
            model_states=model_states,
            item_features=model_file.read_value(f"{stored_path}.item_features", RerankerItemFeatures),
        )

    def _find_users_without_history(self, state: AutoState, histories: UserHistories) -> NDArray[np.bool_]:
        """Return a mask of the users whom the ranker or, without one, the best source cannot score."""
        selection = _decode_selection(state.selection_json)
        if selection.ranker:
            return super().find_cold_start_users(state, histories)
        best_model = _create_source_models(selection)[0]
        return best_model.find_cold_start_users(state.model_states[best_model.name], histories)

    def _is_selection_valid(self, selection: ModelSelection, interactions: Interactions, repeats: bool) -> bool:
        """Return whether `selection` came from a search on similar data that ended no later than `interactions`."""
        has_same_settings = (
            selection.effort == self.effort
            and selection.repeats == repeats
            and selection.applicable_components == list_applicable_components(interactions, repeats, self.effort)
        )
        end_time_us = interactions.scale.end_time_us
        if end_time_us is None:
            has_no_future_data = selection.log_end_us is None
        else:
            has_no_future_data = (selection.log_end_us or np.inf) <= end_time_us
        growth_factor = (interactions.histories.positive_items.entry_count + 1) / (selection.pair_count + 1)
        has_similar_size = 1 / _MAX_GROWTH_FACTOR < growth_factor < _MAX_GROWTH_FACTOR
        was_validated = selection.trial_count > 0
        return bool(has_same_settings and has_no_future_data and was_validated and has_similar_size)


@lru_cache(maxsize=4)
def _decode_selection(selection_json: str) -> ModelSelection:
    return decode_document(selection_json, ModelSelection)


def _create_source_models(selection: ModelSelection) -> list[Model[Any]]:
    return [CANDIDATE_MODEL_CLASSES[source.model](**source.params) for source in selection.sources]
