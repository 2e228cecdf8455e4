"""Looks up and inserts the experiment records of a workspace's catalog."""

from collections.abc import Mapping

from limner.common.i18n import Command, Message, join_sentences
from limner.errors import ConflictError, NotFoundError, suggest_nearest_name
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Experiment

MAX_QUOTED_NAME_LENGTH = 80


def get_experiment(experiments: Mapping[str, Experiment], name: str) -> Experiment:
    """Return the experiment `name`, or raise `NotFoundError` if there is none."""
    if name not in experiments:
        raise NotFoundError(
            Message('There is no experiment "{name}".', name=name[:MAX_QUOTED_NAME_LENGTH]),
            hint=suggest_nearest_name(name, experiments),
            parameter="name",
            value=name,
        )
    return experiments[name]


def insert_experiment(directory: WorkspaceDirectory, experiment: Experiment) -> None:
    """Add `experiment` to the catalog, or raise `ConflictError` as `check_conflicts` does."""

    def insert_record(experiments: dict[str, Experiment]) -> None:
        check_conflicts(experiments, experiment)  # Inside the transaction, so no concurrent insert is missed.
        experiments[experiment.name] = experiment

    directory.catalog.update_experiments(insert_record)


def check_conflicts(experiments: Mapping[str, Experiment], new_experiment: Experiment) -> None:
    """Raise `ConflictError` if the name of `new_experiment` is in use, or another experiment runs on its scene."""
    name = new_experiment.name
    scene = new_experiment.scene
    if name in experiments:
        command = Command(
            "experiment_members", cli=f"limner experiment members {name}", python=f'experiments.members("{name}")'
        )
        raise ConflictError(
            Message("The experiment {name} already exists.", name=name),
            hint=join_sentences(
                Message("Choose another name."), Message("To list its users, use {command}.", command=command)
            ),
            parameter="name",
            value=name,
        )
    for other in experiments.values():
        if scene and other.scene == scene and not other.stopped_at:
            command = Command(
                "stop_experiment",
                cli=f"limner experiment stop {other.name}",
                python=f'experiments.stop("{other.name}")',
            )
            raise ConflictError(
                Message(
                    "{name} is running on the scene {scene}, which can have only one experiment at a time.",
                    name=other.name,
                    scene=scene,
                ),
                hint=Message("Stop it with {command}.", command=command),
                parameter="scene",
                value=scene,
            )
