"""Keeps a worker's serving state up to date with the workspace on disk."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime

import numpy as np

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message
from limner.errors import LimnerError, NotBuiltError
from limner.serving.arms import get_error_summary
from limner.serving.candidate_files import get_running_experiments
from limner.serving.empty_snapshot import EmptySnapshot
from limner.serving.pauses import record_pause_state
from limner.serving.state import ServingState
from limner.storage.directory import WorkspaceDirectory
from limner.storage.snapshots import DamagedSnapshotError

logger = logging.getLogger(__name__)

_FileVersion = tuple[int, int] | None  # The modification time and inode, or None for a missing file.


class ServingStateLoader:
    """Reloads the serving state after a build, a configuration change, an experiment change or an erasure.

    Args:
        directory: The workspace directory.
        get_profiles: Returns the reader of the latest snapshot.
        seed: The seed of the exploration draws.
    """

    def __init__(
        self, directory: WorkspaceDirectory, get_profiles: Callable[[], ProfileReader], seed: int | None
    ) -> None:
        self._directory = directory
        self._get_profiles = get_profiles
        self._random_generator = np.random.default_rng(seed)
        self._watched_paths = [str(path) for path in directory.watched_paths]
        self._reload_lock = threading.Lock()
        self._loaded_versions: list[_FileVersion] = []
        self._read_error: NotBuiltError | None = None
        self._state: ServingState

    def get_state(self, is_for_reading: bool = True) -> ServingState:
        """Return the current state. If a change is invalid, the last valid configuration stays in use.

        A workspace without a snapshot has the state of an `EmptySnapshot`, which is enough to store records.

        Args:
            is_for_reading: Whether to raise instead of returning an empty state that would hide imported events.

        Raises:
            NotBuiltError: If `is_for_reading` is set, and the snapshot is damaged or imported files await a build.
            LimnerError: If no state was ever loaded, and the configuration is invalid.
        """
        if self._read_file_versions() != self._loaded_versions:
            with self._reload_lock:
                if (versions := self._read_file_versions()) != self._loaded_versions:
                    self._state = self._load_state()
                    self._loaded_versions = versions
        state = self._state
        if not state.is_built and is_for_reading and self._read_error:
            raise copy(self._read_error)  # Raising one instance repeatedly would grow its traceback.
        return state

    def _load_state(self) -> ServingState:
        try:
            return self._load_current_state()
        except NotBuiltError as error:
            return self._load_state_without_snapshot(error)
        except LimnerError as error:
            if not self._loaded_versions:
                raise
            logger.warning(Message("Keeping the last valid configuration: {cause}", cause=get_error_summary(error)))
        # A new snapshot must still be loaded, because builds prune the queued records that the old one depends on.
        with suppress(LimnerError):
            return ServingState(self._get_profiles(), self._state.config, self._random_generator)
        self._state.refresh_from_catalog()
        return self._state

    def _load_current_state(self) -> ServingState:
        """Load the state of the current configuration, and record which experiments it pauses or resumes."""
        profiles = self._get_profiles()
        profiles.snapshot.verify_mapped_files()
        # Read first, so that an experiment that starts during the load is not recorded as paused.
        running_experiments = get_running_experiments(self._directory)
        state = ServingState(profiles, self._directory.config, self._random_generator)
        for error in state.find_scene_errors():  # The scene is still served, since its other rules are valid.
            logger.error(error.description)
        for scene_name, experiment in running_experiments.items():
            record_pause_state(self._directory, experiment, scene_name not in state.experiments, datetime.now(UTC))
        return state

    def _load_state_without_snapshot(self, error: NotBuiltError) -> ServingState:
        """Keep the loaded state if the damage does not affect it. Otherwise, or without one, use an empty snapshot."""
        if self._loaded_versions and self._state.is_built and self._state.profiles.snapshot.directory.exists():
            with suppress(DamagedSnapshotError):
                self._state.profiles.snapshot.verify_mapped_files()
                self._state.refresh_from_catalog()
                return self._state
        directory = self._directory
        has_log_files = any(record.kind == "events" and not record.last_sequence for record in directory.list_imports())
        self._read_error = error if has_log_files or isinstance(error, DamagedSnapshotError) else None
        config = directory.config
        profiles = ProfileReader(directory, EmptySnapshot(directory.snapshots.directory, config.timezone), 0)
        return ServingState(profiles, config, self._random_generator)

    def _read_file_versions(self) -> list[_FileVersion]:
        return list(map(_read_file_version, self._watched_paths))


def _read_file_version(path: str) -> _FileVersion:
    try:
        status = os.stat(path)  # noqa: PTH116 - this runs three times per request, and pathlib is slower
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_ino
