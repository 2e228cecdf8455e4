"""One snapshot, loaded for serving. A worker replaces the whole state when the workspace changes."""

import logging
import threading
import time
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.analytics.audiences.audience import Audience
from limner.analytics.eligibility import ItemEligibility
from limner.analytics.privacy import has_opted_out
from limner.analytics.profiles.reader import UNBOUNDED_AS_OF_US, ProfileReader
from limner.common.i18n import Message
from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.data.identity.masking import are_mobile_numbers, build_canonical_user_ids
from limner.data.identity.tombstones import Tombstones, build_visit_marker
from limner.data.timelines.partition import to_epoch_microseconds
from limner.errors import ConfigurationError, LimnerError, create_unknown_name_error
from limner.serving.arms import format_pause_warning, validate_experiment_scenes
from limner.serving.assignment import assign_arm_index, select_assignment_key
from limner.serving.candidate_files import get_running_experiments, precompute_arm_candidates
from limner.serving.candidate_index import CandidateIndex
from limner.serving.empty_snapshot import EmptySnapshot
from limner.serving.exploration import ExplorationPool
from limner.serving.item_catalog import ItemCatalog
from limner.serving.scene_rules import find_scene_errors
from limner.serving.user_state import UserState, UserStateReader, parse_user_key
from limner.storage.config import WorkspaceConfig
from limner.storage.experiments import Arm, Experiment
from limner.storage.scenes import Scene
from limner.storage.snapshot_files import SnapshotTable

logger = logging.getLogger(__name__)

EXPLORATION_POOL_TTL_SECONDS = 1.0

_MAX_QUOTED_NAME_LENGTH = 100


class _CachedPool(NamedTuple):
    pool: ExplorationPool
    expires_at_seconds: float
    catalog_version: int


class ServingState:
    """The data with which a worker answers requests, for one snapshot and one configuration.

    Attributes:
        profiles: The reader of the snapshot.
        is_built: Whether the snapshot comes from a build, as opposed to being an `EmptySnapshot`.
        config: The workspace configuration.
        candidate_index: The candidates of the snapshot's own model.
        user_state_reader: Reads user states, without the erasure check that `read_user_state` adds.
        scenes: The built-in and the configured scenes, by name.
        experiments: The running experiments that can be served, by scene name.

    Raises:
        LimnerError: If a scene has an invalid audience rule, or refers to an unknown scene.
    """

    def __init__(self, profiles: ProfileReader, config: WorkspaceConfig, random_generator: np.random.Generator) -> None:
        manifest = profiles.manifest
        self.profiles = profiles
        self.is_built = not isinstance(profiles.snapshot, EmptySnapshot)
        self.config = config
        self._random_generator = random_generator
        self._event_queue = profiles.directory.event_queue

        self._candidate_indexes: dict[str, CandidateIndex] = {}
        self.candidate_index = self.get_candidate_index(Arm())
        self.user_state_reader = UserStateReader(
            event_queue=self._event_queue,
            candidate_index=self.candidate_index,
            snapshot_keys=profiles.get_table(SnapshotTable.IDS)["key"],
            user_count=len(profiles.user_table),
            last_compacted_sequence=manifest.last_sequence,
            as_of_us=to_epoch_microseconds(manifest.as_of) if manifest.as_of else UNBOUNDED_AS_OF_US,
        )

        eligibility = ItemEligibility(profiles, config.exclude_items)
        self._item_catalog = ItemCatalog(profiles.get_table(SnapshotTable.ITEMS), eligibility, profiles.snapshot)
        self._last_item_sequence = manifest.last_sequence
        self._item_update_lock = threading.Lock()
        self._cached_pool: _CachedPool | None = None

        self._tombstones = self._load_tombstones()
        self._opted_out_mask = profiles.opted_out_mask
        self.scenes = config.all_scenes
        self._audience_masks: dict[str, NDArray[np.bool_]] = {}
        for scene in self.scenes.values():
            for rule, target_name in scene.audiences.items():
                self._validate_scene_name(target_name)
                self._load_audience(rule)
        self.experiments = self._load_experiments()

    def find_scene_errors(self, scene_name: str | None = None) -> list[ConfigurationError]:
        """Return the errors of the rules of one scene, or of all scenes, that name an unknown item or category."""
        scenes = {name: scene for name, scene in self.config.scenes.items() if scene_name in (None, name)}
        return find_scene_errors(scenes, self.profiles.snapshot, self.get_item_catalog()) if scenes else []

    def refresh_from_catalog(self) -> None:
        """Reload erasures and experiments, which must take effect even while `limner.toml` is invalid."""
        self._tombstones = self._load_tombstones()
        self.experiments = self._load_experiments()

    def get_candidate_index(self, arm: Arm) -> CandidateIndex:
        """Return the candidates of an arm's model, computing them first if the snapshot has none."""
        if not self.is_built:
            return CandidateIndex.create_empty()
        suffix = arm.candidate_file_suffix
        if suffix not in self._candidate_indexes:
            snapshot = self.profiles.snapshot
            precompute_arm_candidates(snapshot, arm)
            self._candidate_indexes[suffix] = CandidateIndex.load(snapshot.get_candidate_index_path(suffix))
        return self._candidate_indexes[suffix]

    def get_item_catalog(self) -> ItemCatalog:
        """Return the item catalog, with every update that any process has acknowledged."""
        if self._event_queue.read_item_updates(self._last_item_sequence):
            with self._item_update_lock:
                # Read again, because another thread may have applied these updates in the meantime.
                if updates := self._event_queue.read_item_updates(self._last_item_sequence):
                    self._item_catalog.apply_updates(body for _, body in updates)
                    self._last_item_sequence, _ = updates[-1]
        return self._item_catalog

    def get_exploration_pool(self) -> ExplorationPool:
        """Return the exploration pool, which is rebuilt after an item update or `EXPLORATION_POOL_TTL_SECONDS`."""
        now_seconds = time.monotonic()
        catalog_version = self._item_catalog.version
        cached = self._cached_pool
        if cached is None or now_seconds >= cached.expires_at_seconds or cached.catalog_version != catalog_version:
            feedback_counts = self._event_queue.read_exploration_counts()
            pool = ExplorationPool(self._item_catalog, feedback_counts, self._random_generator)
            cached = self._cached_pool = _CachedPool(pool, now_seconds + EXPLORATION_POOL_TTL_SECONDS, catalog_version)
        return cached.pool

    def get_canonical_user_ids(self, keys: pa.Array, reveal: bool = False) -> pa.Array:
        """Return the user id that a build would derive from each identity key, masked unless `reveal` is set."""
        secret = None if reveal else self.profiles.directory.catalog.get_secret()
        return build_canonical_user_ids(keys, secret, self._user_ids_are_mobile_numbers)

    def is_erased(self, key: str) -> bool:
        """Return whether an identity key belongs to an erased user."""
        return self._tombstones.contains_marker(key)

    def drop_erased_rows(self, table: pa.Table) -> pa.Table:
        """Return `table` without the rows of erased users, as compaction stores it."""
        scrubbed_table, is_erased = self._tombstones.scrub_table(table)
        return scrubbed_table.filter(~is_erased)

    def read_user_state(self, key: str | None, max_events: int) -> UserState:
        """Return the state of the user with `key`, with up to `max_events` recent events per linked key.

        An erased user gets the state of an anonymous user. Their events on a shared device are left out for everyone.
        """
        if key is None:
            return UserState()
        user_state = self.user_state_reader.read_user_state(key, max_events)
        if not self._tombstones:
            return user_state
        if any(map(self.is_erased, user_state.linked_keys)):
            return UserState()
        # An event without a user is anonymous, so only its device and time can identify it as erased.
        user_state.recent_events = [
            event
            for event in user_state.recent_events
            if "user" in event or not self.is_erased(build_visit_marker(f"device:{event['device']}", event["time"]))
        ]
        return user_state

    def has_opted_out(self, user_state: UserState) -> bool:
        """Return whether the user has opted out of personalization under any linked id."""
        user_indices = (user_state.user_index, *user_state.linked_user_indices)
        return has_opted_out(user_indices, user_state.opt_out_updates, self._opted_out_mask)

    def assign_arm(self, experiment: Experiment, user_state: UserState) -> str | None:
        """Return the name of the user's arm, or None if the user is not in `experiment`.

        A user who was exposed under any linked id keeps the arm of the first exposure.
        """
        keys = user_state.linked_keys
        if not keys:
            return None
        if (first_arm := self._event_queue.find_first_arm(experiment.name, keys)) in experiment.arms:
            return first_arm
        if experiment.audience and not self._is_in_audience(experiment.audience, user_state):
            return None
        arm_index = assign_arm_index(
            experiment.name, select_assignment_key(keys), experiment.weights, experiment.traffic_fraction
        )
        if arm_index is None:
            return None
        if user_state.user_index < 0 and parse_user_key(keys[0], self.config.default_calling_code) is None:
            return None  # A placeholder id such as "guest" stands for many users.
        return list(experiment.arms)[arm_index]

    def resolve_scene(self, name: str, user_state: UserState) -> tuple[str, Scene]:
        """Return the name and configuration of the scene to serve, after applying the audience rules of scene `name`.

        Raises:
            InvalidParameterError: If there is no scene `name`.
        """
        self._validate_scene_name(name)
        for rule, target_name in self.scenes[name].audiences.items():
            if self._is_in_audience(rule, user_state):
                return target_name, self.scenes[target_name]
        return name, self.scenes[name]

    def find_attribute_row_indices(self, user_state: UserState) -> list[int]:
        """Return the rows of `CandidateIndex.attribute_candidates` that match the user's current attributes."""
        attributes = {}
        if user_state.user_index >= 0:
            for name, column_name in self._attribute_column_names.items():
                attributes[name] = self.profiles.get_column(column_name)[user_state.user_index].as_py()
        attributes |= {name.casefold(): value for name, value in user_state.attributes.items()}

        row_indices = []
        for name, joined_values in attributes.items():
            if not joined_values:
                continue
            for value in str(joined_values).split(MULTI_VALUE_SEPARATOR):
                term = _normalize_attribute_term(f"{name}={value}".casefold())
                if term in self._row_indices_by_attribute_term:
                    row_indices.append(self._row_indices_by_attribute_term[term])
        return row_indices

    def _validate_scene_name(self, name: str) -> None:
        if name not in self.scenes:
            quoted_name = name[:_MAX_QUOTED_NAME_LENGTH]
            raise create_unknown_name_error(Message("scene"), quoted_name, self.scenes, parameter="scene")

    def _is_in_audience(self, rule: str, user_state: UserState) -> bool:
        return user_state.user_index >= 0 and bool(self._audience_masks[rule][user_state.user_index])

    def _load_audience(self, rule: str) -> None:
        if self.is_built and rule not in self._audience_masks:
            self._audience_masks[rule] = Audience.from_rule(self.profiles, rule, is_stored=True).member_mask

    def _load_tombstones(self) -> Tombstones:
        # `WorkspaceDirectory.load_tombstones` reads limner.toml, which may be invalid at this point.
        catalog = self.profiles.directory.catalog
        hashes = pa.array(catalog.list_tombstones(), pa.string())
        return Tombstones(catalog.get_secret(), hashes, self.config.default_calling_code)

    def _load_experiments(self) -> dict[str, Experiment]:
        """Load the audience and candidates of each running experiment. One that fails is logged and left out."""
        experiments: dict[str, Experiment] = {}
        if not self.is_built:
            return experiments
        for scene_name, experiment in get_running_experiments(self.profiles.directory).items():
            try:
                validate_experiment_scenes(experiment, self.scenes)
                if experiment.audience:
                    self._load_audience(experiment.audience)
                for arm in experiment.arms.values():
                    self.get_candidate_index(arm)
                experiments[scene_name] = experiment
            except LimnerError as error:
                logger.warning(format_pause_warning(experiment, error))
        return experiments

    @cached_property
    def _user_ids_are_mobile_numbers(self) -> bool:
        return are_mobile_numbers(self.user_state_reader.snapshot_keys)

    @cached_property
    def _row_indices_by_attribute_term(self) -> dict[str, int]:
        """The row index of each normalized term that enough users share to have candidates."""
        row_indices = np.flatnonzero(np.diff(self.candidate_index.attribute_candidates.indptr))
        terms = self.candidate_index.attribute_terms.take(row_indices).to_pylist()
        return {
            _normalize_attribute_term(term.casefold()): row_index
            for term, row_index in zip(terms, row_indices.tolist(), strict=True)
        }

    @cached_property
    def _attribute_column_names(self) -> dict[str, str]:
        """The columns of the user table that occur in a term, keyed by their case-folded names."""
        attribute_names = {term.partition("=")[0] for term in self._row_indices_by_attribute_term}
        column_names = self.profiles.user_table.column_names
        return {name.casefold(): name for name in column_names if name.casefold() in attribute_names}


@lru_cache(maxsize=4096)
def _normalize_attribute_term(term: str) -> str:
    """Spell a gender as its label does, so that `gender=f` becomes `gender=female`. Other terms are unchanged."""
    name, _, value = term.partition("=")
    if name != "gender":
        return term
    from limner.io.parsing.demographics import parse_genders  # Slow to import, and most workspaces do not need it.

    return f"gender={parse_genders(pa.array([value]))[0].as_py()}"
