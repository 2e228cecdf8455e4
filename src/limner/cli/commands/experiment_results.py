"""Commands for the power analysis and the results of experiments."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

import limner
from limner.cli.arguments import parse_arm_weights, parse_fraction, parse_number, split_commas
from limner.cli.options import (
    DEFAULT_COMMON_FLAGS,
    DEFAULT_INPUT_FLAGS,
    CommonFlags,
    InputFlags,
    MetricOption,
    SplitOption,
)
from limner.cli.output import RightAligned, align_right, print_json, print_line, print_table
from limner.common.formatting import format_label_value, format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    from limner.experiments.ab.external import AnalyzeOptions
    from limner.experiments.ab.result import ExperimentResult

logger = logging.getLogger(__name__)

_MIN_REPORTED_VARIANCE_REDUCTION = 0.01
_RESULT_HEADINGS: list[str | RightAligned] = ["arm", *align_right("users", "value", "lift", "95% interval"), "verdict"]


@Parameter(name="*", group=Group.create_ordered("Analysis options", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class AnalysisFlags:
    metric: MetricOption = None
    by: str | None = None
    """Break down the first metric by this label or attribute, as it was when the experiment started."""
    no_cuped: bool = False
    """Disable CUPED, the variance reduction that uses each user's behavior before exposure."""


DEFAULT_ANALYSIS_FLAGS = AnalysisFlags()


def plan_experiment(
    *,
    metric: str = "conversion",
    lift: Annotated[str, Parameter(allow_leading_hyphen=True)] = "5%",
    arms: int = 2,
    share: str = "100%",
    baseline: str | None = None,
    deviation: float | None = None,
    daily: float | None = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Estimate the users and days needed to detect a lift, from the workspace's recent weeks or from given figures.

    Args:
        metric: The primary metric.
        lift: The smallest relative change worth detecting.
        arms: The number of arms, including the control group.
        share: The percentage of traffic to enroll.
        baseline: The current value of the metric, such as 3%. With it, no workspace is needed.
        deviation: The standard deviation across users, for a baseline that is not a rate.
        daily: The number of users enrolled per day. Requires --baseline.
    """
    target_lift = parse_fraction(lift, "--lift")
    traffic_fraction = parse_fraction(share, "--share")
    if baseline is not None:
        parse_baseline = parse_fraction if deviation is None else parse_number
        baseline_mean = parse_baseline(baseline, "--baseline")
        plan = limner.plan(
            baseline_mean, target_lift, deviation=deviation, daily=daily, arms=arms, share=traffic_fraction
        )
    elif deviation or daily:
        raise InvalidParameterError("--deviation and --daily require --baseline.")
    else:
        plan = common.open_workspace().experiments.plan(metric, target_lift, arms=arms, share=traffic_fraction)
    if common.json:
        print_json(plan)
        return
    rows = [
        (
            window.days,
            f"{window.baseline:,.4g}",
            format_value(window.expected_user_count),
            format_value(window.required_user_count),
            format_value(window.fixed_horizon_user_count),
            format_label_value(window.minimum_detectable_lift, "share"),
        )
        for window in plan.windows
    ]
    print_line(plan.conclusion)
    print_line()
    headings = ["days", "baseline", "users", "required", "required (fixed horizon)", "detectable lift"]
    print_table(align_right(*headings), rows)


def show_results(
    name: str, /, *, analysis: AnalysisFlags = DEFAULT_ANALYSIS_FLAGS, common: CommonFlags = DEFAULT_COMMON_FLAGS
) -> None:
    """Show the results of an experiment so far. The test is sequential, so they may be checked every day.

    The verdict is on the metric that was planned at the start. Other values of --metric are exploratory.
    """
    experiments = common.open_workspace().experiments
    result = experiments.result(name, split_commas(analysis.metric), by=analysis.by, cuped=not analysis.no_cuped)
    _print_experiment_result(result, common.json)


def analyze_external_experiment(
    log: str | None = None,
    /,
    *,
    exposures: str,
    control: str | None = None,
    split: SplitOption = None,
    experiment: str | None = None,
    since: str | None = None,
    until: str | None = None,
    analysis: AnalysisFlags = DEFAULT_ANALYSIS_FLAGS,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Analyze an experiment that another system ran.

    Args:
        log: The events before and after exposure. Default: the events of the workspace.
        exposures: A file of user, arm and time. Map its columns as in --column arm=NAME --column exposures.time=NAME.
        control: The name of the control group, if it is not "control".
        experiment: The experiment to analyze, if the file holds several.
        since: The time from which the events of all users count. Required if the file has no times.
        until: Ignore events from this time on.
    """
    import msgspec

    from limner.experiments.ab.validity import SAMPLE_RATIO_SIGNIFICANCE_LEVEL

    options: AnalyzeOptions = {
        **input_flags.to_keywords(),
        "control": control,
        "split": parse_arm_weights(split),
        "experiment": experiment,
        "since": since,
    }
    metrics = split_commas(analysis.metric)
    cuped = not analysis.no_cuped
    if log is None:
        experiments = common.open_workspace().experiments
        result = experiments.analyze(exposures, metrics, by=analysis.by, cuped=cuped, until=until, **options)
    else:
        declared_metrics = (
            msgspec.to_builtins(common.open_workspace().experiments.metrics()) if common.workspace else None
        )
        result = limner.analyze(
            log, exposures, metrics, declared=declared_metrics, by=analysis.by, cuped=cuped, until=until, **options
        )
    _print_experiment_result(result, common.json)
    if result.sample_ratio_p < SAMPLE_RATIO_SIGNIFICANCE_LEVEL and not split:
        logger.info("If the arms were not meant to be equal in size, give their weights: --split control=90,NAME=10")


def _print_experiment_result(result: ExperimentResult, as_json: bool) -> None:
    from limner.experiments.ab.result import format_arm_result

    if as_json:
        print_json(result)
        return
    print_line(result.conclusion)
    print_line(f"Day {result.days}, {sum(size.user_count for size in result.arm_sizes):,} users.")
    for metric in result.metrics:
        role = "primary" if metric.metric == result.primary_metric else "exploratory"
        heading = f"\n{metric.metric}: {metric.definition} ({role} metric)."
        if metric.variance_removed >= _MIN_REPORTED_VARIANCE_REDUCTION:
            heading += f" CUPED reduced its variance by {metric.variance_removed:.0%}."
        print_line(heading)
        arm_rows = [list(format_arm_result(row, metric.is_proportion).values()) for row in metric.rows]
        print_table(_RESULT_HEADINGS, arm_rows)
    if result.breakdown:
        first_metric = result.metrics[0]
        group_rows = [
            [format_value(row.group), *format_arm_result(row, first_metric.is_proportion).values()]
            for row in result.breakdown
        ]
        print_line(f"\n{first_metric.metric} by {result.by}, with intervals corrected for multiple comparisons")
        print_table(["group", *_RESULT_HEADINGS], group_rows)
    for note in result.notes:
        logger.info(note)
