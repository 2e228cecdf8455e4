"""Commands that start, modify and stop experiments and campaigns."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from cyclopts import App

from limner.cli.arguments import parse_arm_weights, parse_fraction, split_commas
from limner.cli.commands.audiences import read_id_file
from limner.cli.commands.experiment_results import analyze_external_experiment, plan_experiment, show_results
from limner.cli.commands.off_policy import estimate_policy
from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, MetricOption, OutputOption, RevealOption, SplitOption
from limner.cli.output import (
    RightAligned,
    export_if_requested,
    print_first_rows,
    print_json,
    print_line,
    print_result,
    print_table,
    validate_output_path,
)
from limner.common.formatting import format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    from limner.storage.experiments import Experiment

logger = logging.getLogger(__name__)

_PRINTED_USER_COUNT = 10

app = App(name="experiment", help="Run A/B tests of scenes and models, or measure a campaign against a control group.")
app.command(plan_experiment, name="plan", sort_key=0)
app.command(show_results, name="results", sort_key=4)
app.command(analyze_external_experiment, name="analyze", sort_key=5)
app.command(estimate_policy, name="estimate", sort_key=9)


@app.default
def list_experiments(*, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """List the experiments."""
    experiments = common.open_workspace().experiments.all()
    if common.json:
        print_json(experiments)
    elif experiments:
        _print_experiments(experiments)
    else:
        print_line("There are no experiments. Start one with: limner experiment start NAME --arm SCENE")


@app.command(name="start", sort_key=1)
def start_experiment(
    name: str,
    /,
    *,
    arm: list[str],
    scene: str = "home",
    share: str = "100%",
    split: SplitOption = None,
    audience: str | None = None,
    metric: MetricOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Test other scenes or models on live traffic. The control group gets the scene unchanged.

    Args:
        name: The name of the experiment.
        arm: A scene or a model, optionally with a name: discover, or "small=als factors=16". Repeatable.
        scene: The scene whose requests are split between the arms.
        share: The percentage of users to enroll.
        audience: Enroll only the users who match this rule.
    """
    arms = dict(map(_parse_arm, arm))
    if len(arms) < len(arm):
        raise InvalidParameterError("Two values of --arm have the same name.", hint="Name them, as in NAME=SCENE.")
    experiment = common.open_and_warn_if_stale().experiments.start(
        name,
        arms,
        scene=scene,
        share=parse_fraction(share, "--share"),
        split=parse_arm_weights(split),
        audience=audience,
        metrics=split_commas(metric),
    )
    _show_experiment(experiment, common.json)
    logger.info(f"The experiment is running. See its results with: limner experiment results {name}")


def _parse_arm(argument: str) -> tuple[str, str]:
    """Return the name and the specification of an arm. In "als factors=16", the "=" belongs to a parameter."""
    first_token = next(iter(argument.split()), "")
    if "=" not in first_token:
        return argument.strip(), argument
    name, _, specification = argument.partition("=")
    return name, specification


@app.command(name="split", sort_key=2)
def start_campaign(
    name: str,
    /,
    *,
    audience: str = "everyone",
    among: str | None = None,
    holdout: str = "10%",
    arm: list[str] | None = None,
    at: str | None = None,
    metric: MetricOption = None,
    reveal: RevealOption = False,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Hold out a random control group from a campaign's audience, and list the users to contact.

    Args:
        name: The name of the campaign.
        audience: The rule that selects the users, as in limner audience.
        among: Select only among the users in this file, such as an exported audience or win-back list.
        holdout: The percentage of users in the control group.
        arm: The name of each variant of the campaign. Default: one arm, treated.
        at: The time when the campaign is sent. Default: now.
    """
    validate_output_path(output, among)
    common.open_and_warn_if_stale().experiments.split(
        name,
        audience,
        among=read_id_file(among),
        holdout=parse_fraction(holdout, "--holdout"),
        arms=split_commas(arm) or "treated",
        at=at,
        metrics=split_commas(metric),
    )
    list_members(name, reveal=reveal, output=output, common=common)
    logger.info(f"After importing a newer log, run: limner experiment results {name}")


@app.command(name="members", sort_key=3)
def list_members(
    name: str,
    /,
    *,
    control: bool = False,
    reveal: RevealOption = False,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the users of an experiment with their arms.

    Args:
        name: The name of the experiment.
        control: Include the control group, which a campaign must not contact.
    """
    validate_output_path(output)
    members = common.open_workspace().experiments.members(name, control=control, reveal=reveal)
    if not export_if_requested(members, output, common.json):
        print_first_rows(members, _PRINTED_USER_COUNT)


@app.command(name="share", sort_key=6)
def set_traffic_fraction(name: str, share: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Set the percentage of users to enroll, such as 50%. No user changes arm."""
    experiment = common.open_workspace().experiments.set_share(name, parse_fraction(share, "SHARE"))
    _show_experiment(experiment, common.json)


@app.command(name="stop", sort_key=7)
def stop_experiment(name: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Stop an experiment. Its results remain available, and a campaign keeps counting later events."""
    _show_experiment(common.open_workspace().experiments.stop(name), common.json)


@app.command(name="remove", sort_key=8)
def remove_experiment(name: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Delete a stopped experiment and its exposures."""
    common.open_workspace().experiments.remove(name)
    print_result({"removed": name}, f"Removed {name}.", common.json)


def _show_experiment(experiment: Experiment, as_json: bool) -> None:
    if as_json:
        print_json(experiment)
    else:
        _print_experiments([experiment])


def _print_experiments(experiments: list[Experiment]) -> None:
    headings: list[str | RightAligned] = ["experiment", "scene", "audience", "arms", RightAligned("traffic")]
    print_table([*headings, "started", "stopped"], map(_format_experiment, experiments))


def _format_experiment(experiment: Experiment) -> list[str]:
    return [
        experiment.name,
        experiment.scene or "(campaign)",
        experiment.audience or "everyone",
        ", ".join(f"{arm} {100 * weight:.3g}%" for arm, weight in experiment.weights_by_arm.items()),
        f"{100 * experiment.traffic_fraction:g}%",
        format_value(experiment.started_at.astimezone()),
        format_value(experiment.stopped_at.astimezone()) if experiment.stopped_at else "",
    ]
