"""Validates and starts a new A/B test or campaign."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import UTC, date, datetime

from msgspec.structs import replace

from limner.analytics.audiences.audience import Audience
from limner.analytics.profiles.reader import ProfileReader
from limner.common.formatting import StringOrStrings, to_string_list
from limner.common.i18n import Message, Option
from limner.errors import InvalidParameterError, create_unknown_name_error
from limner.experiments.ab.files import save_initial_attributes, write_campaign_assignments
from limner.experiments.ab.metrics import resolve_metrics
from limner.experiments.ab.records import MAX_QUOTED_NAME_LENGTH, check_conflicts, insert_experiment
from limner.io.parsing.timestamps import parse_timestamp
from limner.pipeline.erasure import complete_pending_erasures
from limner.serving.arms import (
    compute_arm_weights,
    parse_arm,
    validate_arm_names,
    validate_arms_differ,
    validate_traffic_fraction,
)
from limner.serving.candidate_files import precompute_arm_candidates
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import CONTROL_ARM, MAX_ARMS, Arm, Experiment

_MAX_NAME_LENGTH = 60
_MIN_ARMS = 2  # The control and one treatment.


def start_experiment(
    directory: WorkspaceDirectory,
    get_profiles: Callable[[], ProfileReader],
    name: str,
    arms: StringOrStrings | Mapping[str, str],
    *,
    scene: str,
    traffic_fraction: float,
    split: Mapping[str, float] | None,
    audience: str | None,
    metrics: StringOrStrings,
) -> Experiment:
    """Start an A/B test on the live requests for `scene`. `ExperimentManager.start` describes the arguments."""
    scenes = directory.config.all_scenes
    if scene not in scenes:
        raise create_unknown_name_error(Message("scene"), scene, scenes, parameter="scene")
    arm_specs = validate_arm_names(arms.items() if isinstance(arms, Mapping) else _name_arms(arms))
    parsed_arms = {CONTROL_ARM: Arm()}
    for arm_name, arm_spec in arm_specs.items():
        parsed_arms[arm_name] = parse_arm(arm_spec, scene, scenes)
    if audience:
        Audience.from_rule(get_profiles(), audience)  # Raises if the rule is invalid.
    weights = compute_arm_weights(parsed_arms, split)
    experiment = Experiment(
        name=name,
        scene=scene,
        arms=parsed_arms,
        weights=weights,
        traffic_fraction=traffic_fraction,
        audience=audience,
        metrics=to_string_list(metrics),
        started_at=datetime.now(UTC),
    )
    experiment = _validate_new_experiment(directory, experiment)
    validate_arms_differ(parsed_arms, scene, scenes, get_profiles().manifest)
    # The lock keeps a build from publishing a snapshot that lacks the candidates of these models.
    has_model_arm = any(arm.model for arm in parsed_arms.values())
    with _lock_workspace(directory) if has_model_arm else nullcontext():
        for arm in (Arm(), *parsed_arms.values()):
            precompute_arm_candidates(get_profiles().snapshot, arm)
        save_initial_attributes(get_profiles(), experiment)
        directory.event_queue.open_experiment(name)
        insert_experiment(directory, experiment)
    return experiment


def start_campaign(
    directory: WorkspaceDirectory,
    get_profiles: Callable[[], ProfileReader],
    name: str,
    audience: str,
    *,
    among: Iterable[object] | None,
    holdout: float,
    arms: StringOrStrings,
    sent_at: str | date | None,
    metrics: StringOrStrings,
) -> Experiment:
    """Assign an audience to the arms of a campaign. `ExperimentManager.split` describes the arguments."""
    if not 0 < holdout < 1:
        raise InvalidParameterError(
            Message("The holdout must be between 0 and 100%, such as 10%, not {holdout:.0%}.", holdout=holdout),
            parameter="holdout",
            value=holdout,
        )
    treatment_names = validate_arm_names(_name_arms(arms))
    if CONTROL_ARM in treatment_names:
        raise InvalidParameterError(
            Message('The arm name "{name}" is reserved for the holdout.', name=CONTROL_ARM),
            hint=Message("Give the other arms different names."),
            parameter="arms",
            value=arms,
        )
    campaign_arms = dict.fromkeys([CONTROL_ARM, *treatment_names], Arm())
    weights = [holdout, *((1 - holdout) / len(treatment_names) for _ in treatment_names)]
    if sent_at is None:
        started_at = datetime.now(UTC)
    else:
        started_at = parse_timestamp(sent_at, Option("at"), directory.config.timezone)
    campaign = Experiment(
        name=name,
        scene=None,
        arms=campaign_arms,
        weights=weights,
        traffic_fraction=1,
        audience=audience,
        metrics=to_string_list(metrics),
        started_at=started_at,
    )
    # The name is validated under the lock, or a concurrent split could overwrite this campaign's file.
    with _lock_workspace(directory):
        campaign = _validate_new_experiment(directory, campaign)
        profiles = get_profiles()
        write_campaign_assignments(profiles, campaign, Audience.from_rule(profiles, audience, among).member_mask)
        save_initial_attributes(profiles, campaign)
        insert_experiment(directory, campaign)
    return campaign


def _validate_new_experiment(directory: WorkspaceDirectory, experiment: Experiment) -> Experiment:
    """Validate an experiment before anything is stored, and return it with canonical metric names."""
    if not re.fullmatch(rf"[\w-]{{1,{_MAX_NAME_LENGTH}}}", experiment.name):
        raise InvalidParameterError(
            Message(
                'An experiment name must have 1 to {limit} letters, digits, _ or -, not "{name}".',
                limit=_MAX_NAME_LENGTH,
                name=experiment.name[:MAX_QUOTED_NAME_LENGTH],
            ),
            parameter="name",
            value=experiment.name,
        )
    if not _MIN_ARMS <= len(experiment.arms) <= MAX_ARMS:
        raise InvalidParameterError(
            Message(
                "An experiment must have 1 to {limit} arms besides the control, not {count}.",
                limit=MAX_ARMS - 1,
                count=len(experiment.arms) - 1,
            ),
            parameter="arms",
        )
    check_conflicts(directory.catalog.load_experiments(), experiment)
    metric_names = [metric.name for metric in resolve_metrics(experiment.metrics, directory.config.metrics)]
    traffic_fraction = validate_traffic_fraction(experiment.traffic_fraction)
    return replace(experiment, traffic_fraction=traffic_fraction, metrics=metric_names)


@contextmanager
def _lock_workspace(directory: WorkspaceDirectory) -> Iterator[None]:
    """Hold the write lock, with no erasure pending."""
    with directory.acquire_write_lock():
        complete_pending_erasures(directory)
        yield


def _name_arms(arm_specs: StringOrStrings) -> list[tuple[str, str]]:
    """Pair each arm with its default name, which is its own text."""
    return [(arm_spec.strip(), arm_spec) for arm_spec in to_string_list(arm_specs)]
