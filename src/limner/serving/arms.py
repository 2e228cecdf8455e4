"""Parses and validates the arms of an experiment or a survey."""

import math
from collections.abc import Iterable, Mapping

import pyarrow as pa
from msgspec.structs import replace

from limner.common.i18n import Command, Message, Option, Text, join_list, join_sentences
from limner.data.events.spelling import fold_case
from limner.errors import ConfigurationError, InvalidParameterError, LimnerError, suggest_nearest_name
from limner.serving.candidate_sources import MODEL_SOURCES
from limner.storage.experiments import CONTROL_ARM, Arm, Experiment
from limner.storage.scenes import Scene
from limner.storage.snapshots import Manifest

_MAX_ARM_NAME_LENGTH = 100


def parse_arm(specification: str, scene: str, scenes: Mapping[str, Scene]) -> Arm:
    """Parse an arm: the name of a scene, or the name of a model followed by any `KEY=VALUE` parameters.

    Args:
        specification: The arm as the user wrote it, such as `"discover"` or `"als factors=32"`.
        scene: The scene in which a model arm replaces the built model.
        scenes: All scenes, by name.

    Raises:
        InvalidParameterError: If `specification` is neither, or is a model and `scene` uses no model.
    """
    if specification.strip() in scenes:
        return Arm(scene=specification.strip())
    return parse_model_arm(specification, scene, scenes)


def parse_model_arm(specification: str, scene: str, scenes: Mapping[str, Scene]) -> Arm:
    """Parse an arm as a model, even if a scene has the same name. `parse_arm` describes the arguments and errors."""
    from limner.models.registry import MODELS, create_model  # Loads Numba, which serving does not need.

    model_name, *assignments = specification.split() or [""]
    if model_name.lower() not in MODELS or not all("=" in assignment for assignment in assignments):
        raise InvalidParameterError(
            Message(
                'The arm "{arm}" is neither a scene nor a model with optional parameters, such as "als factors=32".',
                arm=specification,
            ),
            hint=suggest_nearest_name(model_name, [*scenes, *MODELS]),
            parameter="arms",
            value=specification,
        )
    parameters = dict(assignment.split("=", maxsplit=1) for assignment in assignments)
    if not _uses_model(scenes[scene], scenes):
        raise InvalidParameterError(
            Message(
                'The scene "{scene}" has no model source, so the model {model} would change nothing in it.',
                scene=scene,
                model=model_name,
            ),
            parameter="arms",
            value=specification,
        )
    return Arm(model=create_model(model_name, **parameters).name, params=parameters)


def validate_arms_differ(arms: Mapping[str, Arm], scene: str, scenes: Mapping[str, Scene], manifest: Manifest) -> None:
    """Raise `InvalidParameterError` if an arm has the scene configuration and the model of the first arm.

    Args:
        arms: The arms by name, the control first.
        scene: The scene that an arm without its own scene is served in.
        scenes: All scenes, by name.
        manifest: Names the built model, which an arm without its own model uses.
    """
    (control_name, control), *treatments = arms.items()
    control_scene = _normalize_scene(scenes[control.scene or scene])
    for name, arm in treatments:
        has_same_scene = _normalize_scene(scenes[arm.scene or scene]) == control_scene
        if has_same_scene and _have_same_model(arm, control, manifest):
            raise InvalidParameterError(
                Message(
                    'The arm "{arm}" has the same scene settings and model as "{control}", so it would test nothing.',
                    arm=name,
                    control=control_name,
                ),
                hint=Message("Choose another scene, another model or other parameters."),
                parameter="arms",
                value=name,
            )


def _uses_model(scene: Scene, scenes: Mapping[str, Scene]) -> bool:
    """Return whether `scene`, or a scene that its audience rules select, has a model source."""
    served_scenes = [scene, *(scenes[name] for name in scene.audiences.values() if name in scenes)]
    return any(source in MODEL_SOURCES for served in served_scenes for source in (*served.sources, *served.fallbacks))


def _normalize_scene(scene: Scene) -> Scene:
    """Return `scene` in a form in which equivalent spellings, and settings without an effect, compare equal."""
    weights = scene.sources if isinstance(scene.sources, dict) else dict.fromkeys(scene.sources, 1.0)
    if len(weights) == 1:
        weights = dict.fromkeys(weights, 1.0)
    default = Scene()
    return replace(
        scene,
        sources=weights,
        categories=sorted(set(scene.categories)),
        exclude=sorted(set(scene.exclude)),
        policy=scene.policy if scene.explore else default.policy,
        epsilon=scene.epsilon if scene.explore and scene.policy == "epsilon" else default.epsilon,
    )


def _have_same_model(first: Arm, second: Arm, manifest: Manifest) -> bool:
    """Compare the models of two arms with default parameters filled in. Without a built model, no arm has one."""
    if manifest.model is None or not (first.model or second.model):
        return True
    if (first.model or manifest.model) != (second.model or manifest.model):
        return False
    from limner.models.registry import create_model  # Loads Numba, which serving does not need.

    first_model, second_model = (
        create_model(arm.model or manifest.model, **(arm.params if arm.model else manifest.params))
        for arm in (first, second)
    )
    return first_model == second_model


def validate_experiment_scenes(experiment: Experiment, scenes: Mapping[str, Scene]) -> None:
    """Raise `ConfigurationError` if `experiment` or one of its arms uses a scene that is not in `scenes`."""
    for name in (experiment.scene, *(arm.scene for arm in experiment.arms.values())):
        if name and name not in scenes:
            raise ConfigurationError(Message("limner.toml no longer has the scene {name}.", name=name), value=name)


def format_pause_warning(experiment: Experiment, cause: LimnerError) -> Text:
    """Return the warning for an experiment whose arms cannot be served because of `cause`."""
    stop_command = Command(
        "experiment stop",
        cli=f"limner experiment stop {experiment.name}",
        python=f'Workspace.experiments.stop("{experiment.name}")',
    )
    return join_sentences(
        Message("The experiment {name} is paused, and its arms are not served.", name=experiment.name),
        get_error_summary(cause),
        Message("Fix the cause, or stop the experiment with {command}.", command=stop_command),
    )


def get_error_summary(error: LimnerError) -> str:
    """Return the first line of an error. Later lines may quote a rule or a file."""
    description = error.description
    return description.splitlines()[0] if "\n" in description else description


def validate_arm_names(arms: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return (name, specification) pairs as a dictionary, with the control arm's name in its standard spelling.

    Raises:
        InvalidParameterError: If a name is empty, too long, or equal to another one when case is ignored.
    """
    named_arms = [
        (CONTROL_ARM if name.casefold() == CONTROL_ARM else name, specification) for name, specification in arms
    ]
    names = [name for name, _ in named_arms]
    distinct_names = fold_case(pa.array(names, pa.string())).unique().to_pylist()
    has_duplicates = len(distinct_names) < len(names)
    has_valid_lengths = all(0 < len(name) <= _MAX_ARM_NAME_LENGTH for name in distinct_names)
    if has_duplicates or not has_valid_lengths:
        raise InvalidParameterError(
            Message("Each arm needs a unique name of 1 to {limit} characters.", limit=_MAX_ARM_NAME_LENGTH),
            parameter="arms",
            value=names,
        )
    return dict(named_arms)


def compute_arm_weights(arms: Mapping[str, Arm], split: Mapping[str, float] | None) -> list[float]:
    """Return the fraction of users in each of `arms`: proportional to `split`, or equal without it.

    Raises:
        InvalidParameterError: If `split` does not have exactly one positive, finite weight per arm.
    """
    is_valid = not split or (split.keys() == arms.keys() and all(0 < weight < math.inf for weight in split.values()))
    if not is_valid:
        raise InvalidParameterError(
            Message("The traffic split needs a weight above 0 for each of these arms: {arms}.", arms=join_list(arms)),
            hint=Message("Specify the weights with {option}.", option=Option("split")),
            parameter="split",
            value=split,
        )
    weights = [split[name] if split else 1 for name in arms]
    return [weight / sum(weights) for weight in weights]


def validate_traffic_fraction(traffic_fraction: float) -> float:
    """Return `traffic_fraction`, or raise `InvalidParameterError` if it is not from 0 to 1."""
    if not 0 <= traffic_fraction <= 1:
        raise InvalidParameterError(
            Message("The share of traffic must be from 0 to 100%, but is {share:.0%}.", share=traffic_fraction),
            parameter="share",
            value=traffic_fraction,
        )
    return traffic_fraction
