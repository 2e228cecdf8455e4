"""The recommendation service: the Python interface that `Workspace.live()` returns and the HTTP API wraps."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message, join_lines
from limner.common.time_units import NANOSECONDS_PER_MICROSECOND
from limner.data.events.record import OPT_OUT_ATTRIBUTE
from limner.errors import ConfigurationError, InvalidParameterError, LimitExceededError, NotFoundError
from limner.serving.candidate_sources import RankingContext
from limner.serving.explanations import format_slot_reason
from limner.serving.id_resolution import resolve_read_key, resolve_write_key
from limner.serving.impressions import build_impression_table, format_request_id
from limner.serving.item_catalog import parse_categories
from limner.serving.page_builder import EXPLORATION_SOURCE, SCORE_DECIMALS, PageSlot, build_page, rerank_items
from limner.serving.pagination import CHECKSUM_BYTES, decode_cursor, encode_cursor
from limner.serving.payload_validation import EVENTS_ADAPTER, ITEMS_ADAPTER, USERS_ADAPTER, validate_payloads
from limner.serving.queue_records import (
    WriteBatch,
    build_event_batch,
    build_item_record,
    build_link_records,
    build_user_record,
    split_contact_attributes,
)
from limner.serving.schemas import (
    MAX_PAGE_SIZE,
    EventPayload,
    ItemPayload,
    RecommendationPage,
    RecommendedItem,
    UserPayload,
    UserProfile,
    WriteReceipt,
)
from limner.serving.state import ServingState
from limner.serving.state_loader import ServingStateLoader
from limner.serving.user_state import UserState
from limner.storage.directory import WorkspaceDirectory
from limner.storage.event_queue import REQUEST_IDS_PER_MICROSECOND, RecordKind, ServedPage
from limner.storage.experiments import Arm
from limner.storage.queued_rows import MAX_ATTRIBUTE_NAMES
from limner.storage.scenes import Scene

MAX_RECENT_EVENTS = 1000
"""The number of queued events per identity key that a recommendation request reads."""

_PERSONALIZED_SOURCES = ("model", "discover", "again", "attributes")
_SCORE_SCALE = 10.0**SCORE_DECIMALS

_Assignment = tuple[str, str] | tuple[()]  # The experiment and arm names, or nothing outside an experiment.


class RecommendationService:
    """Serves recommendations and profiles from the latest snapshot, and records events as they arrive.

    Each call sees the latest build and every record that any process stored before it. Threads may share an instance.

    Args:
        directory: The workspace directory.
        get_profiles: Returns the reader of the latest snapshot.
        seed: The seed of the exploration draws.
    """

    def __init__(
        self, directory: WorkspaceDirectory, get_profiles: Callable[[], ProfileReader], seed: int | None = None
    ) -> None:
        self._event_queue = directory.event_queue
        self._state_loader = ServingStateLoader(directory, get_profiles, seed)
        self._last_request_id = 0
        if directory.exists:
            self._state_loader.get_state(is_for_reading=False)

    @property
    def state(self) -> ServingState:
        """The current snapshot and configuration. If `limner.toml` is invalid, the last valid one stays in use."""
        return self._state_loader.get_state()

    @property
    def write_state(self) -> ServingState:
        """Like `state`, but without raising if the snapshot is missing or damaged, because writes do not need one."""
        return self._state_loader.get_state(is_for_reading=False)

    def record(self, events: Iterable[EventPayload]) -> WriteReceipt:
        """Store events. When this returns, all of them are on disk; when it raises, none is."""
        return self.write_batch(self.prepare_events(validate_payloads(EVENTS_ADAPTER, events)))

    def update_users(self, users: Iterable[UserPayload]) -> WriteReceipt:
        """Add users or change their attributes. An email address or phone number becomes a linked id."""
        return self.write_batch(self.prepare_users(validate_payloads(USERS_ADAPTER, users)))

    def update_items(self, items: Iterable[ItemPayload]) -> WriteReceipt:
        """Add items or change their fields."""
        return self.write_batch(self.prepare_items(validate_payloads(ITEMS_ADAPTER, items)))

    def link(self, ids: Sequence[str]) -> WriteReceipt:
        """Declare that `ids` belong to the same user."""
        return self.write_batch(self.prepare_link(ids))

    def opt_out(self, user: str, out: bool = True) -> WriteReceipt:
        """Stop personalizing the recommendations of `user`, or resume if `out` is False."""
        return self.write_batch(self.prepare_opt_out(user, out))

    def write_batch(self, batch: WriteBatch) -> WriteReceipt:
        """Store the result of a `prepare_*` method durably. The server instead commits many batches together."""
        record_lists = [batch.records, batch.auxiliary_records]
        stored_count, _ = self._event_queue.append_batches(record_lists, served_pages=[], now_us=get_current_time_us())
        return batch.build_receipt(stored_count)

    def prepare_events(self, events: Sequence[EventPayload]) -> WriteBatch:
        """Convert validated events to a batch."""
        state = self.write_state
        return build_event_batch(
            events,
            now_us=get_current_time_us(),
            timezone=state.config.timezone,
            rating_midpoint=state.profiles.manifest.rating_midpoint,
            feedback=state.config.feedback,
            is_erased=state.is_erased,
        )

    def prepare_users(self, users: Sequence[UserPayload]) -> WriteBatch:
        """Convert validated user updates to a batch, with contact details as identity links, as in a users file."""
        state = self.write_state
        user_records = []
        auxiliary_records = []
        for user in users:
            if key := resolve_write_key(state, user["user"]):
                attributes, contacts = split_contact_attributes(
                    user.get("attributes", {}), state.config.default_calling_code
                )
                user_record = build_user_record(key, attributes)
                user_records.append(user_record)
                contact_keys = [contact for contact in contacts if contact != key and not state.is_erased(contact)]
                auxiliary_records += build_link_records([key, *contact_keys], get_current_time_us())
                if (choice := user_record.body["attributes"].get(OPT_OUT_ATTRIBUTE)) is not None:
                    # All of the user's ids must agree, as after `prepare_opt_out`.
                    other_keys = state.read_user_state(key, max_events=0).linked_keys[1:]
                    user_choices = [build_user_record(other, {OPT_OUT_ATTRIBUTE: choice}) for other in other_keys]
                    auxiliary_records += user_choices
        self._register_attribute_names(RecordKind.USERS, (record.body["attributes"] for record in user_records))
        return WriteBatch(len(users), user_records, auxiliary_records)

    def prepare_items(self, items: Sequence[ItemPayload]) -> WriteBatch:
        """Convert validated item updates to a batch."""
        self._register_attribute_names(RecordKind.ITEMS, (item.get("attributes", ()) for item in items))
        return WriteBatch(len(items), list(map(build_item_record, items)))

    def prepare_opt_out(self, user: str, is_opted_out: bool) -> WriteBatch:
        """Return a batch that stores the choice under each of the user's ids, so that all of them agree."""
        state = self.write_state
        keys = state.read_user_state(resolve_write_key(state, user), max_events=0).linked_keys
        records = [build_user_record(key, {OPT_OUT_ATTRIBUTE: is_opted_out}) for key in keys]
        return WriteBatch(submitted_count=1, records=records[:1], auxiliary_records=records[1:])

    def prepare_link(self, ids: Sequence[str]) -> WriteBatch:
        """Return a batch that links `ids`, or raise `InvalidParameterError` if fewer than two of them are usable."""
        state = self.write_state
        keys = list(dict.fromkeys(key for raw_id in ids if (key := resolve_write_key(state, raw_id))))
        if len(keys) < 2:
            raise InvalidParameterError(
                Message("A link needs at least two different ids that are neither placeholders nor erased."),
                parameter="ids",
                value=ids,
            )
        records = build_link_records(keys, get_current_time_us())
        link_records = [record for record in records if record.kind is RecordKind.LINKS]
        reverse_records = [record for record in records if record.kind is RecordKind.LOGINS]
        link_count = len(keys) - 1
        return WriteBatch(link_count, link_records, reverse_records)

    def recommend(
        self,
        user: str | None = None,
        n: int = 10,
        *,
        scene: str = "home",
        items: Sequence[str] = (),
        history: Sequence[str] = (),
        categories: Sequence[str] = (),
        exclude: Sequence[str] = (),
        cursor: str | None = None,
        explain: bool = False,
        arm: Arm | None = None,
        shown: Callable[[ServedPage], object] | None = None,
    ) -> RecommendationPage:
        """Return one page of recommendations.

        Args:
            user: Any id of the user. An unknown id, or None, gets cold-start recommendations.
            n: The page size, from 1 to `MAX_PAGE_SIZE`.
            scene: The name of the scene.
            items: The ids of the items on the current page or in the cart.
            history: The ids of items that the user viewed, oldest first. They affect this request only.
            categories: If not empty, only items in one of these categories are returned.
            exclude: The ids of items to leave out.
            cursor: The `next` field of the previous page.
            explain: Whether to add a `reason` to each item.
            arm: An arm to serve instead of the one that an experiment would assign.
            shown: Receives the impressions. Pass this service's `log` if the page is displayed; omit it to preview.

        Raises:
            InvalidParameterError: If `n`, `scene` or `cursor` is invalid.
        """
        if not 1 <= n <= MAX_PAGE_SIZE:
            raise InvalidParameterError(
                Message("The page size must be from 1 to {limit}, but is {size}.", limit=MAX_PAGE_SIZE, size=n),
                parameter="n",
                value=n,
            )
        state = self._state_loader.get_state()
        user_state, context = _build_context(state, user, items, history, categories)
        scene_name, scene_config, assignment = _select_scene(state, scene, user_state, context, arm)
        catalog = context.item_catalog
        excluded_items = set(catalog.get_indices(exclude))
        previous_checksums = decode_cursor(cursor) if cursor else b""
        if previous_checksums:
            excluded_items |= catalog.find_by_checksums(previous_checksums)
        exploration_pool = state.get_exploration_pool() if scene_config.explore else None
        slots = build_page(context, scene_config, n, excluded_items, exploration_pool)

        item_ids = [catalog.item_ids[slot.item_index] for slot in slots]
        request_id = self._generate_request_id()
        if shown and (slots or assignment):
            offset = len(previous_checksums) // CHECKSUM_BYTES  # The number of items on earlier pages.
            propensities = [slot.propensity for slot in slots]
            explored_ids = [catalog.item_ids[slot.item_index] for slot in slots if slot.source == EXPLORATION_SOURCE]
            key = user_state.key
            shown(ServedPage(request_id, key, scene_name, offset, item_ids, propensities, explored_ids, *assignment))
        page: RecommendationPage = {
            "request_id": format_request_id(request_id),
            "scene": scene_name,
            "personal": any(slot.source in _PERSONALIZED_SOURCES for slot in slots),
            "items": [_format_slot(context, slot, explain) for slot in slots],
            "next": encode_cursor(previous_checksums, item_ids) if len(slots) == n else None,
        }
        if assignment:
            page["experiment"], page["arm"] = assignment
        return page

    def validate_scenes(self, scene: str | None = None) -> None:
        """Raise `ConfigurationError` if a rule of `scene`, or of any scene, names an unknown item or category."""
        if errors := self.state.find_scene_errors(scene):
            message = join_lines(*(error.description for error in errors))
            raise ConfigurationError(message, parameter=errors[0].parameter, value=errors[0].value)

    def log(self, served_page: ServedPage) -> None:
        """Store the impressions of one page. Pass this method as `shown` to `recommend` or `rerank`."""
        self._event_queue.append_batches(batches=[], served_pages=[served_page], now_us=get_current_time_us())

    def rerank(
        self,
        user: str | None,
        items: Sequence[str],
        scores: Sequence[float] | None = None,
        scene: str = "search",
        shown: Callable[[ServedPage], object] | None = None,
    ) -> list[RecommendedItem]:
        """Reorder search results for a user, with the scene's pins first, and drop those that are ineligible in it.

        Args:
            user: Any id of the user, or None.
            items: The ids of the results, in the search engine's order.
            scores: The search engine's score of each result.
            scene: The scene that supplies the personal scores and their weight.
            shown: Receives the impressions, but only if the user is in an experiment.
        """
        if scores is not None and len(scores) != len(items):
            raise InvalidParameterError(
                Message("There are {items} items and {scores} scores.", items=len(items), scores=len(scores)),
                hint=Message("Pass one score per item, or no scores."),
                parameter="scores",
                value=scores,
            )
        state = self.state
        user_state, context = _build_context(state, user)
        scene_name, scene_config, assignment = _select_scene(state, scene, user_state, context, arm=None)
        results: list[RecommendedItem] = [
            {"item": item_id, "score": score} for item_id, score in rerank_items(context, scene_config, items, scores)
        ]
        if shown and assignment:
            item_ids = [result["item"] for result in results[:MAX_PAGE_SIZE]]
            propensities = [1.0] * len(item_ids)
            request_id = self._generate_request_id()
            explored_ids: list[str] = []
            offset = 0
            key = user_state.key
            shown(ServedPage(request_id, key, scene_name, offset, item_ids, propensities, explored_ids, *assignment))
        return results

    def related(self, item: str, n: int = 10, together: bool = False) -> list[RecommendedItem]:
        """Return the `n` available items most similar to `item`, or with `together` most often bought with it.

        Raises:
            NotFoundError: If `item` is unknown.
        """
        _, context = _build_context(self.state, user=None, context_item_ids=[item])
        if not context.context_items:
            raise NotFoundError(Message("No item has this id."), parameter="item", value=item)
        scene = Scene(sources=["together" if together else "related"], fallbacks=[], repeats=True)
        slots = build_page(context, scene, n, excluded_items=set(), exploration_pool=None)
        return [_format_slot(context, slot, explain=False) for slot in slots]

    def search(self, query: str, n: int = 10) -> list[RecommendedItem]:
        """Return the `n` best available items that have all words of `query`, in any order and simple inflection."""
        from limner.serving.item_search import search_items  # Recommendations do not need it.

        state = self.state
        slots = search_items(state, query, n)
        _, context = _build_context(state, user=None)
        return [_format_slot(context, slot, explain=False) for slot in slots]

    def profile(self, user: str, reveal: bool = False) -> UserProfile:
        """Return a profile like `Workspace.profile`, with the per-user labels updated for queued events."""
        from limner.serving.live_profiles import build_live_profile  # Loads the label evaluator and Numba.

        return build_live_profile(self.state, self.get_user_state(user), reveal)

    def get_timeline(self, user: str, n: int = 50_000) -> pa.Table:
        """Return the `n` latest events of `user`, newest first."""
        from limner.serving.live_profiles import build_user_timeline  # Loads the label evaluator and Numba.

        return build_user_timeline(self.state, self.get_user_state(user), max_events=max(n, 1))

    def get_user_state(self, user: str, max_events: int = 0) -> UserState:
        """Return the state of `user`, with up to `max_events` queued events per linked id."""
        state = self.state
        return state.read_user_state(resolve_read_key(state, user), max_events)

    def impressions(self) -> pa.Table:
        """Return one row per served item, with its position, its propensity and any `action` attributed to it."""
        return build_impression_table(self.state)

    def _register_attribute_names(self, kind: RecordKind, name_lists: Iterable[Iterable[str]]) -> None:
        """Raise `LimitExceededError` if the names would add too many columns to every later build."""
        names = {name.casefold() for name in chain.from_iterable(name_lists)} - {OPT_OUT_ATTRIBUTE}
        if not self._event_queue.register_attribute_names(kind, names, MAX_ATTRIBUTE_NAMES):
            raise LimitExceededError(
                Message(
                    "The workspace would have more than {limit} distinct attribute names.", limit=MAX_ATTRIBUTE_NAMES
                ),
                hint=Message("Each name becomes a column, so put variable data in the values. Nothing was stored."),
                parameter="attributes",
            )

    def _generate_request_id(self) -> int:
        """Return an increasing id that encodes the current time. The process id keeps workers from colliding."""
        request_id = get_current_time_us() * REQUEST_IDS_PER_MICROSECOND + os.getpid() % REQUEST_IDS_PER_MICROSECOND
        self._last_request_id = max(request_id, self._last_request_id + 1)
        return self._last_request_id


def get_current_time_us() -> int:
    """Return the current time in microseconds since the Unix epoch."""
    return time.time_ns() // NANOSECONDS_PER_MICROSECOND


def _build_context(
    state: ServingState,
    user: str | None,
    context_item_ids: Sequence[str] = (),
    history: Sequence[str] = (),
    categories: Sequence[str] = (),
) -> tuple[UserState, RankingContext]:
    """Read the user's state, and build the ranking context. A user who opted out is treated as anonymous."""
    catalog = state.get_item_catalog()
    user_state = state.read_user_state(user and resolve_read_key(state, user), MAX_RECENT_EVENTS)
    events = []
    if state.has_opted_out(user_state):
        user_state = UserState()
    else:
        # Histories that were linked after the build have no candidates in common yet, so they count as views.
        for user_index in user_state.linked_user_indices:
            positive_items = state.candidate_index.positive_items.get_indices(user_index)
            events += [_build_view_event(catalog.item_ids[item]) for item in positive_items]
        events += user_state.recent_events
        events += map(_build_view_event, history)
    context = RankingContext(
        state.candidate_index,
        catalog,
        user_state.user_index,
        partial(state.find_attribute_row_indices, user_state),
        catalog.get_indices(context_item_ids),
        frozenset(chain.from_iterable(map(parse_categories, categories))),
        model_name=state.profiles.manifest.model,
    )
    context.apply_events(events)
    return user_state, context


def _select_scene(
    state: ServingState, requested_scene: str, user_state: UserState, context: RankingContext, arm: Arm | None
) -> tuple[str, Scene, _Assignment]:
    """Apply any experiment and audience rule to a request, and give `context` the candidates of the arm's model.

    Returns:
        The name and configuration of the scene to serve, and the user's experiment assignment.
    """
    assignment: _Assignment = ()
    experiment = state.experiments.get(requested_scene) if arm is None else None
    if experiment and (arm_name := state.assign_arm(experiment, user_state)):
        arm = experiment.arms[arm_name]
        assignment = (experiment.name, arm_name)
    if arm is not None:
        requested_scene = arm.scene or requested_scene
        context.candidate_index = state.get_candidate_index(arm)
        context.model_name = arm.model or context.model_name
    return *state.resolve_scene(requested_scene, user_state), assignment


def _build_view_event(item_id: str) -> dict[str, Any]:
    return {"item": item_id, "action": "view", "sign": 1}


def _format_slot(context: RankingContext, slot: PageSlot, explain: bool) -> RecommendedItem:
    catalog = context.item_catalog
    result: RecommendedItem = {
        "item": catalog.item_ids[slot.item_index],
        "score": round(slot.score * _SCORE_SCALE) / _SCORE_SCALE,  # Faster than `round` with a digit count.
        "source": slot.source,
    }
    if title := catalog.get_title(slot.item_index):
        result["title"] = title
    if explain:
        result["reason"] = format_slot_reason(context, slot)
    return result
