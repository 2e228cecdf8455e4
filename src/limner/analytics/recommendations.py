"""Batch recommendations and similar users from the model of a snapshot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.eligibility import find_ineligible_items
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.text_neighbors import add_text_neighbors
from limner.common.i18n import Message
from limner.errors import InsufficientDataError
from limner.models.registry import configure_model, load
from limner.storage.snapshots import Snapshot

if TYPE_CHECKING:
    from pathlib import Path

    from limner.io.reader import LogInput
    from limner.models import Model
    from limner.models.ranker import RecommendOptions


class _CachedModel(NamedTuple):
    snapshot: Snapshot
    model: Model[Any]


class BatchRecommender:
    """Answers recommendation queries from a snapshot, and keeps its model loaded between queries.

    Args:
        workspace_path: Names the workspace in error messages.
    """

    def __init__(self, workspace_path: Path) -> None:
        self._workspace_path = workspace_path
        self._cached_model: _CachedModel | None = None

    def get_model(
        self,
        profiles: ProfileReader,
        model: str | Model[Any] | None = None,
        params: Mapping[str, object] | None = None,
    ) -> Model[Any]:
        """Return the snapshot's model or, if `model` or `params` differ from it, one fitted on the same data.

        Raises:
            InsufficientDataError: If the snapshot has no model.
        """
        built_model = self._load_built_model(profiles)
        requested_model = configure_model(built_model if model in (None, built_model.name) else model, params or {})
        if requested_model == built_model:
            return built_model
        return requested_model.fit_interactions(built_model.fit_result.interactions, built_model.fit_result.feedback)

    def recommend_items(
        self,
        profiles: ProfileReader,
        users: Iterable[object] | None,
        n: int,
        *,
        history: Iterable[object] | LogInput | None,
        model: str | Model[Any] | None,
        params: Mapping[str, object] | None,
        explain: bool,
        reveal: bool,
        options: RecommendOptions,
        activate_engine: Callable[[], AbstractContextManager[None]],
    ) -> pa.Table:
        """Recommend items, with the arguments of `Workspace.recommend`.

        Ineligible items are left out. Unknown, erased and opted-out users get non-personalized recommendations.
        Fitting another model, and recommending for all users, run inside the context from `activate_engine`.
        """
        with activate_engine() if model or params else nullcontext():
            fitted_model = self.get_model(profiles, model, params)
        interactions = fitted_model.fit_result.interactions
        if ineligible_ids := find_ineligible_items(profiles):
            blocked_items = options.get("block")
            blocked_ids = [] if blocked_items is None else interactions.items.coerce_ids(blocked_items).to_pylist()
            options = options.copy()
            options["block"] = ineligible_ids + blocked_ids
        if history is not None:
            return fitted_model.recommend(users, n, history=history, explain=explain, **options)

        if users is None:
            canonical_ids = interactions.users.coerce_ids(_list_user_ids(profiles, reveal=False))
            output_ids = interactions.users.coerce_ids(_list_user_ids(profiles, reveal=reveal))
        else:
            output_ids = interactions.users.coerce_ids(users).unique()
            canonical_ids = profiles.resolve_user_ids(output_ids)
        opted_out_ids = profiles.get_opted_out_user_ids()
        if len(opted_out_ids):
            canonical_ids = pc.if_else(pc.is_in(canonical_ids, opted_out_ids), None, canonical_ids)
        with activate_engine() if users is None else nullcontext():
            user_indices = interactions.users.encode_ids(canonical_ids)
            return fitted_model.recommend_for_indices(user_indices, output_ids, n, explain, options)

    def find_similar_items(self, profiles: ProfileReader, items: Iterable[object] | None, n: int) -> pa.Table:
        """Return the `n` most similar eligible items of each of `items`, or of every eligible item."""
        model = self.get_model(profiles)
        ineligible_ids = find_ineligible_items(profiles)
        if items is None:  # A text search for each item without neighbors would take quadratic time.
            item_ids = model.fit_result.interactions.items.ids
            items = item_ids.filter(pc.invert(pc.is_in(item_ids, pa.array(ineligible_ids, pa.string()))))
            return model.similar_items(items, n, block=ineligible_ids)
        item_ids = model.fit_result.interactions.items.coerce_ids(items).unique()
        neighbors = model.similar_items(item_ids, n, block=ineligible_ids)
        return add_text_neighbors(profiles, neighbors, item_ids, n, ineligible_ids)

    def find_similar_users(self, profiles: ProfileReader, users: Iterable[object] | None, n: int) -> pa.Table:
        """Return the `n` most similar users of each of `users`, or of every user. Erased users are left out."""
        model = self.get_model(profiles)
        if users is None:
            canonical_ids = _list_user_ids(profiles, reveal=False)
        else:
            canonical_ids = profiles.resolve_user_ids(model.fit_result.interactions.users.coerce_ids(users))
        return profiles.drop_erased_users(model.similar_people(canonical_ids.drop_null(), n), "similar")

    def _load_built_model(self, profiles: ProfileReader) -> Model[Any]:
        if self._cached_model is None or self._cached_model.snapshot != profiles.snapshot:
            if profiles.manifest.model is None:
                raise InsufficientDataError(
                    Message(
                        "{path} has no recommendations, because they need a log with user ids and item ids.",
                        path=self._workspace_path,
                    )
                )
            self._cached_model = _CachedModel(profiles.snapshot, load(profiles.snapshot.model_path))
        return self._cached_model.model


def _list_user_ids(profiles: ProfileReader, *, reveal: bool) -> pa.ChunkedArray:
    return profiles.get_label_table(reveal, ["user"])["user"]
