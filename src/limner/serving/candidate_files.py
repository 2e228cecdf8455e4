"""Creates the candidate files of a snapshot: one for its own model, and one for each model under experiment."""

import logging
from collections.abc import Iterable, Mapping

from limner.common import engines
from limner.common.i18n import Message
from limner.common.memory import limit_memory, parse_memory_limit
from limner.common.progress import report_stage
from limner.data.events.availability import find_unavailable_items
from limner.errors import LimnerError
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Arm, Experiment
from limner.storage.snapshot_files import SnapshotTable
from limner.storage.snapshots import Snapshot

logger = logging.getLogger(__name__)

_BUILD_FRACTION_AT_START = 0.875  # For progress reports: candidates are the last stage of a build.


def precompute_candidates(snapshot: Snapshot, arms: Iterable[Arm] = ()) -> None:
    """Create the missing candidate files of `snapshot` and `arms`. An arm that fails is logged, and fails no build."""
    precompute_arm_candidates(snapshot, Arm())
    for arm in arms:
        try:
            precompute_arm_candidates(snapshot, arm)
        except LimnerError as error:
            logger.warning(
                Message("The arm {arm} cannot be served: {cause}", arm=arm.format_name(), cause=error.description)
            )


def precompute_arm_candidates(snapshot: Snapshot, arm: Arm) -> None:
    """Create the candidate file of `arm` unless it is intact. An arm without a model uses the snapshot's model."""
    path = snapshot.get_candidate_index_path(arm.candidate_file_suffix)
    if snapshot.has_candidate_index(arm.candidate_file_suffix):
        return
    # These modules load Numba, which a worker that only reads the file does not need.
    from limner.models.registry import create_model, load
    from limner.serving.precomputation import build_candidate_index

    if arm.model:
        report_stage(Message("Precomputing candidates of {model}", model=arm.model), _BUILD_FRACTION_AT_START)
    else:
        report_stage(Message("Precomputing candidates for serving"), _BUILD_FRACTION_AT_START)
    user_ids = snapshot.read_table(SnapshotTable.USERS)["user"].combine_chunks()
    items = snapshot.read_table(SnapshotTable.ITEMS)
    model = load(snapshot.model_path) if snapshot.manifest.model else None
    if model and arm.model:
        fit_result = model.fit_result
        model = create_model(arm.model, **arm.params).fit_interactions(fit_result.interactions, fit_result.feedback)

    engine = engines.get_current_engine()
    if not engine.scratch_directory:
        engine = engines.Engine(path.parent)  # Spill files are unnamed, so they leave nothing in the snapshot.
    workspace_directory = WorkspaceDirectory(path.parents[2])  # The file is WORKSPACE/snapshots/SNAPSHOT/FILE.
    with engines.use_engine(engine), limit_memory(parse_memory_limit(workspace_directory.config.memory)):
        index = build_candidate_index(
            model,
            user_ids,
            items["item"].combine_chunks(),
            snapshot.read_table(SnapshotTable.IDS),
            snapshot.read_table(SnapshotTable.ASSOCIATION_RULES),
            ineligible_ids=[*snapshot.manifest.fee_items, *find_unavailable_items(items)],
        )
        index.save(path)
    snapshot.seal_candidate_index(arm.candidate_file_suffix)


def get_running_experiments(directory: WorkspaceDirectory) -> dict[str, Experiment]:
    """Return the running online experiments, keyed by the scene whose requests each one receives."""
    return {
        experiment.scene: experiment
        for experiment in directory.catalog.load_experiments().values()
        if experiment.scene and not experiment.stopped_at
    }


def list_experiment_arms(experiments: Mapping[str, Experiment]) -> list[Arm]:
    """Return the arms of all `experiments`."""
    return [arm for experiment in experiments.values() for arm in experiment.arms.values()]
