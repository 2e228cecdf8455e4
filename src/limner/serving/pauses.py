"""Records the periods in which a live experiment cannot be served, which its analysis excludes."""

import logging
from datetime import datetime

from msgspec.structs import replace

from limner.common.i18n import Message
from limner.errors import LimnerError
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Experiment, Pause

logger = logging.getLogger(__name__)


def record_pause_state(
    directory: WorkspaceDirectory, experiment: Experiment, is_paused: bool, changed_at: datetime
) -> Experiment:
    """Begin or end a pause at `changed_at`, unless `experiment` is already in that state, and return the new record.

    A catalog that cannot be written is logged, because serving and reading must work on a full or read-only disk.
    """
    if experiment.is_paused == is_paused:
        return experiment

    def update_record(experiments: dict[str, Experiment]) -> None:
        stored = experiments.get(experiment.name)
        if stored and not stored.stopped_at and stored.is_paused != is_paused:  # Another process may have been first.
            experiments[stored.name] = _toggle_pause(stored, changed_at)

    try:
        directory.catalog.update_experiments(update_record)
    except (LimnerError, OSError) as error:
        logger.warning(
            Message("The pause of {name} could not be recorded: {cause}", name=experiment.name, cause=str(error))
        )
    return _toggle_pause(experiment, changed_at)


def _toggle_pause(experiment: Experiment, changed_at: datetime) -> Experiment:
    """End the open pause, or begin one. Pauses never overlap, and none precedes the start of the experiment."""
    pauses = list(experiment.pauses or ())
    if experiment.is_paused:
        pauses[-1] = replace(pauses[-1], ended_at=max(changed_at, pauses[-1].started_at))
    else:
        resumed_at = pauses[-1].ended_at if pauses else None
        pauses.append(Pause(max(changed_at, resumed_at or experiment.started_at)))
    return replace(experiment, pauses=pauses)
