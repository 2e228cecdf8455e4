"""The base class of all models. A subclass defines only what to learn and how to score items."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Self,
    TypeVar,
    Unpack,
    get_type_hints,
)

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta
from numpy.typing import NDArray

from limner.common import engines
from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.events.record import FeedbackMode
from limner.data.interactions.dataset import FeedbackScale, Interactions, UserHistories
from limner.data.interactions.keyword_tags import remove_keyword_tags
from limner.data.interactions.vocabulary import CodeArray
from limner.errors import ConflictError, InsufficientDataError, InvalidParameterError
from limner.models import serialization
from limner.models.query import ScoringQuery
from limner.models.ranker import RankedRecommendations, RecommendOptions, rank_top_items, validate_top_n
from limner.models.recommendation_table import build_recommendation_table
from limner.models.scores import ItemScores
from limner.models.similarity import find_similar_items, find_similar_users
from limner.models.user_blocks import map_user_blocks

if TYPE_CHECKING:
    from limner.io.reader import LogInput

StateT = TypeVar("StateT")

HalfLifeDays = Annotated[float, Meta(ge=0.01)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
Seed = Annotated[int, Meta(ge=0)]


class DataRequirement(NamedTuple):
    """Something that a model needs in its training data.

    Attributes:
        description: What is needed, as a noun phrase for error messages.
        is_met: Returns whether the training data has it.
    """

    description: str
    is_met: Callable[[Interactions], bool]


REQUIRES_TIMESTAMPS = DataRequirement(Message("timestamps"), lambda interactions: interactions.has_timestamps)


@dataclass(frozen=True)
class FitResult(Generic[StateT]):
    """Everything that a fitted model holds, and that its file stores.

    Attributes:
        interactions: The training data.
        state: The result of `Model.learn`.
        feedback: How the training log was interpreted. A later `history` log is read the same way.
    """

    interactions: Annotated[Interactions, StoredAs("data")]
    state: Annotated[StateT, StoredAs("learned")]
    feedback: Annotated[FeedbackMode, StoredAs("feedback")]


@dataclass(frozen=True, kw_only=True)
class Model(ABC, Generic[StateT]):
    """A recommender. Its dataclass fields are its parameters, and `StateT` is the type of what it learns.

    In the formulas of subclasses, N(u) is the set of items with positive feedback from user u, and N(i) is the set of
    users with positive feedback on item i.

    Attributes:
        name: The identifier in the registry, on the command line and in model files.
        display_name: The title in user interfaces. Optional for a custom model.
        description: One sentence on what the model recommends. Optional for a custom model.
        requirement: What the training data must have, if anything.
        uses_tag_strengths: Whether the model reads the weighted tag counts, which are otherwise not computed.
        has_named_contributions: Whether its explanations name the items, tags or attributes behind a score.
        weighted: Whether an item counts by the number and weights of its events. By default it does if the log has
            actions of different weights or a weight column.
        half_life: The age in days at which an event counts half. By default events do not decay.
        repeats: Whether items with positive feedback from the user may be recommended again.
    """

    name: ClassVar[str]
    display_name: ClassVar[str | None] = None
    description: ClassVar[str | None] = None
    requirement: ClassVar[DataRequirement | None] = None
    uses_tag_strengths: ClassVar[bool] = False
    has_named_contributions: ClassVar[bool] = True

    weighted: bool | None = None
    half_life: HalfLifeDays | None = None
    repeats: bool = False

    def __post_init__(self) -> None:
        """Validate each parameter against its annotation, converting text as typed on a command line."""
        annotations = get_type_hints(type(self), include_extras=True)
        for field in fields(self):
            raw_value = getattr(self, field.name)
            try:
                value = msgspec.convert(_to_builtin_value(raw_value), annotations[field.name], strict=False)
            except msgspec.ValidationError as error:
                message = Message(
                    "{model}: {parameter} cannot be {value}. {cause}.",
                    model=self.name,
                    parameter=field.name,
                    value=repr(raw_value),
                    cause=str(error),
                )
                raise InvalidParameterError(message, parameter=field.name, value=raw_value) from None
            object.__setattr__(self, field.name, value)

    @abstractmethod
    def learn(self, interactions: Interactions) -> StateT:
        """Return the learned state: an array, a `CsrMatrix` or a dataclass of them.

        The return annotation of the override tells `load` which type to rebuild from a model file.
        """

    @abstractmethod
    def score(self, interactions: Interactions, state: StateT, query: ScoringQuery) -> ItemScores:
        """Score items for each history in `query`. The shared ranker handles exclusions, ties and fallbacks."""

    def find_cold_start_users(self, state: StateT, histories: UserHistories) -> NDArray[np.bool_]:
        """Return a mask of the users whose histories give this model nothing to score from."""
        return np.asarray(histories.positive_items.get_row_lengths() == 0)

    def allows_repeats(self, state: StateT) -> bool:
        """Return whether recommendations include a user's own items when the caller does not specify `repeats`."""
        return self.repeats

    def load_state(self, model_file: serialization.ModelFile, stored_path: str) -> StateT:
        """Read the learned state that `model_file` holds under the dotted `stored_path`."""
        state: StateT = model_file.read_value(stored_path, get_type_hints(self.learn)["return"])
        return state

    @classmethod
    def is_applicable(cls, interactions: Interactions) -> bool:
        """Return whether `interactions` meets the model's `requirement`."""
        return cls.requirement is None or cls.requirement.is_met(interactions)

    def is_weighted(self, interactions: Interactions) -> bool:
        """Return the `weighted` parameter, or its default for `interactions`."""
        return interactions.scale.has_varied_weights if self.weighted is None else self.weighted

    def learn_weighted_state(self, interactions: Interactions) -> StateT:
        """Call `learn` after applying `weighted` and `half_life` to the training histories."""
        histories = self._apply_weights(interactions, interactions.histories)
        return self.learn(replace(interactions, histories=histories))

    def score_with_weighted_histories(
        self, interactions: Interactions, state: StateT, query: ScoringQuery
    ) -> ItemScores:
        """Call `score` after applying `weighted` and `half_life` to the histories in `query`."""
        histories = self._apply_weights(interactions, query.histories)
        return self.score(interactions, state, replace(query, histories=histories))

    @property
    def params(self) -> dict[str, Any]:
        """The model's specific parameters, then those common to all models that differ from their defaults."""
        common_names = {field.name for field in fields(Model)}
        values = asdict(self)
        specific_params = {name: value for name, value in values.items() if name not in common_names}
        changed_common_params = {
            field.name: values[field.name]
            for field in fields(self)
            if field.name in common_names and values[field.name] != field.default
        }
        return specific_params | changed_common_params

    @property
    def fit_result(self) -> FitResult[StateT]:
        """The training data and the learned state. Raises `ConflictError` before `fit`."""
        if "_fit_result" not in vars(self):
            raise ConflictError(
                Message("This {model} model is not fitted.", model=self.name), hint=Message("Call fit(events) first.")
            )
        fit_result: FitResult[StateT] = vars(self)["_fit_result"]
        return fit_result

    def fit(self, log: LogInput) -> Self:
        """Fit on events, a file, a data frame or a SciPy users-by-items matrix, and return this model.

        Raises:
            InsufficientDataError: If the log lacks what the model requires, such as tags or timestamps.
        """
        scipy_sparse = sys.modules.get("scipy.sparse")  # A caller who passes a matrix has already imported SciPy.
        if scipy_sparse and scipy_sparse.issparse(log):
            return self.fit_interactions(Interactions.from_matrix(log))
        interactions, feedback = _read_interactions(log)
        return self.fit_interactions(interactions, feedback)

    def fit_interactions(self, interactions: Interactions, feedback: FeedbackMode = "signed") -> Self:
        """Fit on an encoded training set that was read with the given `feedback` mode, and return this model."""
        interactions = self.prepare_interactions(interactions)
        if not self.is_applicable(interactions):
            raise self._create_requirement_error(interactions)
        return self.set_fit_result(FitResult(interactions, self.learn_weighted_state(interactions), feedback))

    def prepare_interactions(self, interactions: Interactions) -> Interactions:
        """Return the training set to fit on. It may come from a tag model, whose keywords no other model uses."""
        return remove_keyword_tags(interactions)

    def set_fit_result(self, fit_result: FitResult[StateT]) -> Self:
        """Attach `fit_result` to this model, and return the model."""
        vars(self)["_fit_result"] = fit_result  # Only the parameters are frozen.
        return self

    def recommend(
        self,
        users: Iterable[object] | None = None,
        n: int = 10,
        *,
        history: Iterable[object] | LogInput | None = None,
        tags: Iterable[object] | None = None,
        explain: bool = False,
        **options: Unpack[RecommendOptions],
    ) -> pa.Table:
        """Return the top `n` items for each user.

        Args:
            users: User ids. By default, every user in the training data or in a `history` log.
            n: The maximum number of items per user.
            history: Events to score from instead of the training data: a list of one user's items, with the latest
                last, or a log of any number of users.
            tags: That one user's tags. By default they are the tags of the items in `history`.
            explain: Whether to add the column `because`, with contributions that sum to the score.
            **options: `allow`, `block`, `repeats` and `diversity`; see `RecommendOptions`.

        Returns:
            A table with the columns user, item, rank, score and fallback.
        """
        interactions = self.fit_result.interactions
        if history is None and tags is None:
            if users is None:
                user_ids = interactions.users.ids
                user_indices = np.arange(len(user_ids), dtype=np.int32)
            else:
                user_ids = interactions.users.coerce_ids(users).unique()
                user_indices = interactions.users.encode_ids(user_ids)
            return self.recommend_for_indices(user_indices, user_ids, n, explain, options)
        if history is None or isinstance(history, list | tuple | set | np.ndarray | pa.Array):
            query = ScoringQuery.from_item_history(interactions, users, [] if history is None else history, tags)
        else:
            history_interactions, _ = _read_interactions(history, interactions.scale, self.fit_result.feedback)
            query = ScoringQuery.from_log(interactions, users, history_interactions)
        return self.recommend_for_query(query, n, explain, options)

    def recommend_for_indices(
        self, user_indices: CodeArray, user_ids: pa.Array, n: int, explain: bool, options: RecommendOptions
    ) -> pa.Table:
        """Return the table of `recommend` for any number of users, computed in blocks.

        Args:
            user_indices: Each user's index in the training data, or -1 for an unknown user.
            user_ids: The id to report for each user.
            n: The maximum number of items per user.
            explain: Whether to add the column `because`.
            options: Filters and diversity.
        """
        interactions = self.fit_result.interactions
        get_model = self.broadcast_to_tasks()
        # Every block reads `allow` and `block`, so one-shot iterators are materialized first.
        options = options.copy()
        if (allowed_ids := options.get("allow")) is not None:
            options["allow"] = interactions.items.coerce_ids(allowed_ids)
        if (blocked_ids := options.get("block")) is not None:
            options["block"] = interactions.items.coerce_ids(blocked_ids)

        def recommend_block(block_indices: CodeArray, block_ids: pa.Array) -> pa.Table:
            model = get_model()
            query = ScoringQuery.from_user_indices(model.fit_result.interactions, block_indices, block_ids)
            return model.recommend_for_query(query, n, explain, options)

        title = Message("Generating recommendations")
        tables = map_user_blocks(recommend_block, interactions, user_indices, user_ids, validate_top_n(n), title)
        return pa.concat_tables(tables)

    def broadcast_to_tasks(self) -> Callable[[], Self]:
        """Return a function that the tasks of the current engine call to get this fitted model."""
        if engines.get_current_engine().worker_count == 1:
            return lambda: self
        # The closures below are pickled with each task, so they must not refer to `self` or `fit_result`.
        unfitted_model = replace(self)
        fit_result = self.fit_result
        if serialization.has_source_file(fit_result):
            get_fit_result = serialization.broadcast_value(fit_result)
            return lambda: unfitted_model.set_fit_result(get_fit_result())
        get_interactions = serialization.broadcast_value(fit_result.interactions)
        get_state = serialization.broadcast_value(fit_result.state)
        feedback = fit_result.feedback
        return lambda: unfitted_model.set_fit_result(FitResult(get_interactions(), get_state(), feedback))

    def recommend_for_query(self, query: ScoringQuery, n: int, explain: bool, options: RecommendOptions) -> pa.Table:
        """Return the table of `recommend` for the histories in `query`."""
        recommendations = self.rank_items(query, n, options)
        return build_recommendation_table(self.fit_result.interactions, query, recommendations, explain)

    def rank_items(self, query: ScoringQuery, n: int, options: RecommendOptions) -> RankedRecommendations:
        """Return the top `n` items for each history in `query` as item indices, without decoding them to ids."""
        interactions = self.fit_result.interactions
        state = self.fit_result.state
        if options.get("repeats") is None:
            options = options | {"repeats": self.allows_repeats(state)}
        scores = self.score_with_weighted_histories(interactions, state, query)
        is_cold_start = self.find_cold_start_users(state, query.histories)
        return rank_top_items(interactions, scores, query.histories, is_cold_start, validate_top_n(n), options)

    def similar_items(
        self, items: Iterable[object] | None = None, n: int = 10, *, block: Iterable[object] = ()
    ) -> pa.Table:
        """Return the `n` nearest items by cosine similarity to each of `items`, or to every item.

        The table has the columns item, similar, rank and score. No id in `block` is returned as a neighbor.
        """
        return find_similar_items(self.fit_result.interactions, items, validate_top_n(n), block)

    def similar_people(self, users: Iterable[object] | None = None, n: int = 10) -> pa.Table:
        """Return the `n` nearest users by cosine similarity to each of `users`, or to every user.

        The table has the columns user, similar, rank and score.
        """
        return find_similar_users(self.fit_result.interactions, users, validate_top_n(n))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model to one self-contained file, which `limner.models.load` opens."""
        serialization.write_model_file(Path(path), {"model": self.name, "params": self.params}, self.fit_result)

    def _apply_weights(self, interactions: Interactions, histories: UserHistories) -> UserHistories:
        return histories.apply_weights(self.is_weighted(interactions), self.half_life, self.uses_tag_strengths)

    def _create_requirement_error(self, interactions: Interactions) -> InsufficientDataError:
        if interactions.histories.positive_items.entry_count:
            template = Message("{model} needs {requirement}, and this log has none.")
        else:
            template = Message("{model} needs {requirement}, and this log has no positive feedback.")
        requirement = self.requirement.description if self.requirement else None
        message = template.with_arguments(model=self.name, requirement=requirement)
        return InsufficientDataError(message, parameter="model", value=self.name)


def _to_builtin_value(raw_value: object) -> object:
    """Convert a NumPy scalar to its Python type, and the command-line text "none" to None."""
    if isinstance(raw_value, np.generic):
        return raw_value.item()
    return None if raw_value == "none" else raw_value


def _read_interactions(
    log: LogInput, training_scale: FeedbackScale | None = None, feedback: FeedbackMode | None = None
) -> tuple[Interactions, FeedbackMode]:
    # Imported here for start-up time: a loaded model recommends without the readers.
    from limner.data.interactions.encoded_events import EncodedEvents
    from limner.io.reader import read_events

    events = read_events(log, feedback=feedback)
    return EncodedEvents.from_events(events).to_interactions(training_scale), events.feedback
