"""Runs a build: compacts the event queue, runs the build stages, and publishes the resulting snapshot."""

import logging
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

from msgspec.structs import replace

from limner.common import engines, memory, sql
from limner.common.i18n import Message, Option
from limner.data.timelines.partition import to_epoch_microseconds
from limner.errors import InvalidParameterError
from limner.io.parsing.timestamps import parse_timestamp
from limner.models import Model
from limner.models.registry import configure_model
from limner.pipeline.compaction import compact_event_queue
from limner.pipeline.stages.base import BuildContext
from limner.pipeline.stages.registry import BUILD_STAGES, WRITE_MANIFEST
from limner.serving.candidate_files import get_running_experiments, list_experiment_arms, precompute_candidates
from limner.storage.config import MAX_HORIZON_DAYS, PinnedDefinitions, WorkspaceConfig, write_config
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore
from limner.storage.snapshots import Manifest

logger = logging.getLogger(__name__)

_NO_AS_OF_US = 2**62  # Later than any event.


def build_and_save_options(
    directory: WorkspaceDirectory,
    *,
    as_of: str | date | None,
    horizon: int | None,
    model: str | Model[Any] | None,
    params: Mapping[str, object] | None,
    memory_limit: str | None,
) -> Manifest:
    """Build with the options of `Workspace.build`, and on success save all but `as_of` to `limner.toml`.

    The caller must hold the write lock.
    """
    stored_config = directory.config
    overrides: dict[str, Any] = {}  # By key of `limner.toml`.
    if memory_limit:
        overrides["memory"] = memory_limit
    if horizon is not None:
        overrides["horizon"] = _validate_horizon(horizon) or None
    is_model_specified = bool(model or params)
    if is_model_specified:
        base_model = model or configure_model(stored_config.model, stored_config.params)
        configured_model = configure_model(base_model, params or {})
        overrides["model"] = configured_model.name
        overrides["params"] = {  # TOML has no null.
            name: "none" if value is None else value for name, value in configured_model.params.items()
        }

    config = replace(stored_config, **overrides)
    if horizon == 0:
        config = replace(config, pinned=PinnedDefinitions())  # The build derives and pins them again.
    explicit_as_of = None if as_of is None else parse_timestamp(as_of, Option("as_of"), config.timezone)
    manifest = build_snapshot(directory, config, explicit_as_of, force_reselect=is_model_specified)
    if overrides:
        # Read the file again, because it may have been edited during the build.
        write_config(directory.path, replace(directory.config, **overrides))
    return manifest


def build_snapshot(
    directory: WorkspaceDirectory,
    config: WorkspaceConfig,
    explicit_as_of: datetime | None,
    *,
    force_reselect: bool = False,
    compare_with_previous: bool = True,
    erasure_count: int | None = None,
) -> Manifest:
    """Build and publish a snapshot. If it fails, the previous one stays current. The caller must hold the write lock.

    Args:
        directory: The workspace.
        config: The configuration to build with.
        explicit_as_of: The as-of time, or None to infer it from the log.
        force_reselect: Whether the `auto` model searches again instead of reusing its previous selection.
        compare_with_previous: Whether to store a copy of the previous labels, so that profiles can show changes.
        erasure_count: The number of erasures applied to the imports. It defaults to the number marked as finished.
    """
    memory_limit_bytes = memory.parse_memory_limit(config.memory)
    engine = engines.get_current_engine()
    if not engine.scratch_directory:
        engine = engines.Engine(directory.scratch_directory)
    if erasure_count is None:
        erasure_count = directory.catalog.count_erasures().finished
    last_sequence = compact_event_queue(directory)
    store = ImportStore(directory.imports_directory, directory.catalog.list_imports())
    previous_snapshot = directory.snapshots.get_current()
    if previous_snapshot and not previous_snapshot.is_intact():
        logger.warning(Message("The previous build is damaged, and is being replaced."))
        previous_snapshot = None
    previous_manifest = previous_snapshot.manifest if previous_snapshot else None

    with (
        memory.limit_memory(memory_limit_bytes),
        engines.use_engine(engine),
        directory.snapshots.publish_snapshot() as snapshot,
        sql.connect_duckdb(config.timezone, directory.scratch_directory) as connection,
    ):
        context = BuildContext(
            directory=directory,
            config=config,
            store=store,
            connection=connection,
            snapshot=snapshot,
            previous_snapshot=previous_snapshot,
            baseline_snapshot=previous_snapshot if compare_with_previous else None,
            explicit_as_of=explicit_as_of,
            force_reselect=force_reselect,
            last_sequence=last_sequence,
            erasure_count=erasure_count,
        )
        context.run_stages(BUILD_STAGES)
        manifest = context.get_result(WRITE_MANIFEST)
        context.clear_results()
        if directory.event_queue.exists:  # Only a workspace that has been served pays for the candidate indexes.
            precompute_candidates(snapshot, list_experiment_arms(get_running_experiments(directory)))

    directory.build_failures.clear_failure()
    if previous_manifest is None:
        directory.snapshots.prune_snapshots()
    elif last_sequence:
        _prune_event_queue(directory, previous_manifest, manifest)
    return manifest


def rebuild_snapshot(
    directory: WorkspaceDirectory,
    config: WorkspaceConfig,
    *,
    compare_with_previous: bool = True,
    erasure_count: int | None = None,
) -> Manifest:
    """Call `build_snapshot` with the explicit as-of time of the current snapshot, if it has one."""
    manifest = directory.snapshots.read_current_manifest()
    explicit_as_of = manifest.as_of if manifest and manifest.is_as_of_explicit else None
    return build_snapshot(
        directory, config, explicit_as_of, compare_with_previous=compare_with_previous, erasure_count=erasure_count
    )


def _validate_horizon(horizon: int) -> int:
    if horizon not in range(MAX_HORIZON_DAYS + 1):
        message = Message(
            "The horizon must be a whole number of days up to {maximum}, not {value}.",
            maximum=MAX_HORIZON_DAYS,
            value=horizon,
        )
        raise InvalidParameterError(message, parameter="horizon", value=horizon)
    return int(horizon)


def _prune_event_queue(directory: WorkspaceDirectory, previous_manifest: Manifest, new_manifest: Manifest) -> None:
    """Delete the queued records that both snapshots contain. Workers may still be serving the previous snapshot."""
    as_of_times_us = [
        to_epoch_microseconds(manifest.as_of) for manifest in (previous_manifest, new_manifest) if manifest.as_of
    ]
    directory.event_queue.prune_records(
        previous_manifest.last_sequence,
        min(as_of_times_us, default=_NO_AS_OF_US),
        to_epoch_microseconds(new_manifest.built_at),
    )
