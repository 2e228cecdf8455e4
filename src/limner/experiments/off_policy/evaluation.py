"""Estimates the click rate of a target policy from logged impressions, and checks whether the log supports that."""

import os
from pathlib import Path
from typing import Unpack

import msgspec
import numpy as np
from msgspec.structs import replace

from limner.common.i18n import Message, Text, join_clauses, join_sentences
from limner.data.events.read_options import ReadKeywords, ReadOptions, parse_read_options
from limner.errors import InvalidParameterError, suggest_nearest_name
from limner.experiments.off_policy.estimators import (
    ClickRateEstimate,
    WeightedClicks,
    compute_clustered_standard_error,
    compute_effective_sample_size,
)
from limner.experiments.off_policy.impressions import ClusterUnit, assign_clusters, encode_sorted, read_impressions
from limner.experiments.off_policy.policies import (
    POLICY_ROLE_PREFIX,
    TargetPolicy,
    build_column_policy,
    build_uniform_policy,
    read_policy_table,
)
from limner.io.schema.roles import find_column
from limner.io.sources.factory import open_source
from limner.io.sources.source import RowSource

_UNIFORM_POLICY_NAMES = ("uniform", "random")
_MAX_UNSUPPORTED_FRACTION = 0.01
_MIN_EFFECTIVE_ROWS = 100
_MIN_EFFECTIVE_CLUSTERS = 30
# The mean weight may differ from 1 by this many standard errors, clipped to the range below.
_MEAN_WEIGHT_TOLERANCE_ERRORS = 3
_MIN_MEAN_WEIGHT_TOLERANCE = 0.05
_MAX_MEAN_WEIGHT_TOLERANCE = 0.25
_SMALL_RATE = 0.01

_TOO_FEW_CLUSTERS_MESSAGES = {
    "user": Message("the effective number of users is {count}, below the minimum of {minimum}"),
    "request": Message("the effective number of requests is {count}, below the minimum of {minimum}"),
    "row": Message("the effective number of rows is {count}, below the minimum of {minimum}"),
}


class OffPolicyResult(msgspec.Struct, frozen=True):
    """The estimated click rate of a target policy. The `name` of a field is its name in JSON output.

    Attributes:
        policy: The policy's name.
        row_count: The number of impressions used.
        click_count: The number of clicks among them.
        logged: Their observed click rate, under the logging policy.
        ipw: The inverse propensity weighting estimate.
        self_normalized: The self-normalized estimate, which `conclusion` quotes.
        doubly_robust: The doubly robust estimate, or None if the policy is a column.
        effective_sample_size: Kish's effective sample size of the importance weights.
        mean_weight: The mean importance weight, which should be close to 1.
        max_weight: The largest importance weight.
        unsupported_fraction: The policy's probability mass on items that the log never showed, or None if the policy is
            a column.
        clustered_by: The unit of the standard errors: "user", "request" or "row".
        can_tell: Whether all diagnostics passed.
        conclusion: The result, or the failed diagnostics, as text.
        notes: How the log and the policy were interpreted.
    """

    policy: str
    row_count: int = msgspec.field(name="rows")
    click_count: int = msgspec.field(name="clicks")
    logged: ClickRateEstimate
    ipw: ClickRateEstimate
    self_normalized: ClickRateEstimate = msgspec.field(name="self_normalised")
    doubly_robust: ClickRateEstimate | None
    effective_sample_size: float
    mean_weight: float
    max_weight: float = msgspec.field(name="largest_weight")
    unsupported_fraction: float | None = msgspec.field(name="unseen")
    clustered_by: ClusterUnit
    can_tell: bool
    conclusion: Text
    notes: list[Text]


def estimate(
    impressions: object, policy: object = "uniform", *, scene: str | None = None, **options: Unpack[ReadKeywords]
) -> OffPolicyResult:
    """Estimate the click rate that `policy` would have had in the slots of logged impressions.

    Args:
        impressions: A file or a data frame with `item`, `propensity` and `click` for each item shown.
        policy: "uniform"; or the column of the log that holds the policy's probability of the logged item; or a file or
            a data frame of items and probabilities, keyed by any of user, position and other columns of the log.
        scene: Use only the impressions of this scene.
        **options: The reading options of `read_events`. In `columns`, roles with the prefix "policy." refer to the
            policy's table.
    """
    policy_name, target, notes = _read_inputs(impressions, policy, scene, parse_read_options(options))
    table = target.impressions
    clicks = np.asarray(table["click"]).astype(float)
    clusters, cluster_unit = assign_clusters(table)
    sample = WeightedClicks(clicks, target.probabilities / np.asarray(table["propensity"]), clusters)
    logged = WeightedClicks(clicks, np.ones(len(table)), clusters).estimate_ipw()
    self_normalized = sample.estimate_self_normalized()

    doubly_robust = None
    unsupported_fraction = None
    if target.distribution:
        has_positions = "position" in table.column_names
        positions = encode_sorted(table["position"]) if has_positions else np.zeros(len(table), np.int64)
        doubly_robust = sample.estimate_doubly_robust(target.distribution, positions)
        unsupported_fraction = target.distribution.compute_unsupported_fraction()
    if unsupported_fraction and unsupported_fraction <= _MAX_UNSUPPORTED_FRACTION:
        notes.append(
            Message(
                "{fraction} of the policy's choices are items that the log never showed.",
                fraction=format_click_rate(unsupported_fraction),
            )
        )
    problems = _run_diagnostics(sample, unsupported_fraction or 0, cluster_unit)
    return OffPolicyResult(
        policy=policy_name,
        row_count=len(table),
        click_count=int(clicks.sum()),
        logged=logged,
        ipw=sample.estimate_ipw(),
        self_normalized=self_normalized,
        doubly_robust=doubly_robust,
        effective_sample_size=compute_effective_sample_size(sample.weights),
        mean_weight=float(sample.weights.mean()),
        max_weight=float(sample.weights.max()),
        unsupported_fraction=unsupported_fraction,
        clustered_by=cluster_unit,
        can_tell=not problems,
        conclusion=join_sentences(_format_conclusion(self_normalized, logged, problems), _describe_coverage(target)),
        notes=notes,
    )


def format_click_rate(rate: float) -> str:
    """Format a rate as a percentage with two decimals, or with three if it is below 1%."""
    return f"{rate:.3%}" if 0 < abs(rate) < _SMALL_RATE else f"{rate:.2%}"


def _read_inputs(
    impressions: object, policy: object, scene: str | None, options: ReadOptions
) -> tuple[str, TargetPolicy, list[Text]]:
    """Return the policy's name, the policy joined to the log, and the notes on both."""
    log_columns = {}
    policy_columns = {}
    for role, column_name in options.columns.items():
        if role.startswith(POLICY_ROLE_PREFIX):
            policy_columns[role.removeprefix(POLICY_ROLE_PREFIX)] = column_name
        else:
            log_columns[role] = column_name
    log_options = replace(options, columns=log_columns)
    source = open_source(impressions, log_options, "impressions")
    is_uniform = isinstance(policy, str) and policy.lower() in _UNIFORM_POLICY_NAMES
    target_column = _find_target_column(source, policy) if isinstance(policy, str) and not is_uniform else None
    log = read_impressions(source, log_options, scene, target_column)
    if is_uniform:
        name = "uniform"
        target = build_uniform_policy(log)
    elif target_column:
        name = target_column
        target = build_column_policy(log)
    else:
        name = Path(policy).name if isinstance(policy, str | os.PathLike) else Message("the policy's table")
        target = read_policy_table(log, policy, name, ReadOptions(columns=policy_columns, decimal=options.decimal))
    return name, target, log.notes + target.notes


def _find_target_column(source: RowSource, policy: str) -> str | None:
    """Return the column of the log that `policy` names, or None if `policy` is, or looks like, a file."""
    if Path(policy).is_file():
        return None
    column_name = find_column(source, policy)
    if not column_name and not Path(policy).suffix:
        raise InvalidParameterError(
            Message(
                'The policy "{policy}" is neither a file nor a column of {source}.', policy=policy, source=source.name
            ),
            hint=join_sentences(
                suggest_nearest_name(policy, [*_UNIFORM_POLICY_NAMES, *source.columns]),
                Message('Specify "uniform", a column or a file.'),
            ),
            parameter="policy",
            value=policy,
        )
    return column_name


def _run_diagnostics(sample: WeightedClicks, unsupported_fraction: float, cluster_unit: ClusterUnit) -> list[Text]:
    """Return a clause for each reason why the intervals cannot be trusted."""
    problems: list[Text | None] = []
    if unsupported_fraction > _MAX_UNSUPPORTED_FRACTION:
        problems.append(
            Message("{fraction:.0%} of its choices are items that the log never showed", fraction=unsupported_fraction)
        )
    problems.append(_check_mean_weight(sample))
    problems.append(_check_effective_size(sample, cluster_unit))
    if sample.clicks.all():
        problems.append(Message("every row counts as clicked, so impressions without a click are missing or misread"))
    elif not sample.clicks.any():
        problems.append(Message("no row counts as clicked"))
    return [problem for problem in problems if problem]


def _check_mean_weight(sample: WeightedClicks) -> Text | None:
    mean_weight = sample.weights.mean()
    tolerance = _MEAN_WEIGHT_TOLERANCE_ERRORS * compute_clustered_standard_error(sample.weights, sample.clusters)
    tolerance = min(_MAX_MEAN_WEIGHT_TOLERANCE, max(_MIN_MEAN_WEIGHT_TOLERANCE, tolerance))
    if not abs(mean_weight - 1) > tolerance:
        return None
    if mean_weight < 1:
        return Message(
            "the mean weight is {mean:.3g} instead of 1, so the policy chooses items that the log rarely or never "
            "showed, or the probabilities are wrong",
            mean=mean_weight,
        )
    return Message(
        "the mean weight is {mean:.3g} instead of 1, so a few rows dominate, or the probabilities are wrong",
        mean=mean_weight,
    )


def _check_effective_size(sample: WeightedClicks, cluster_unit: ClusterUnit) -> Text | None:
    effective_rows = compute_effective_sample_size(sample.weights)
    if effective_rows < _MIN_EFFECTIVE_ROWS:
        return Message(
            "the effective sample size is {count}, below the minimum of {minimum}",
            count=int(effective_rows),
            minimum=_MIN_EFFECTIVE_ROWS,
        )
    effective_clusters = compute_effective_sample_size(np.bincount(sample.clusters, sample.weights).astype(float))
    if effective_clusters < _MIN_EFFECTIVE_CLUSTERS:
        template = _TOO_FEW_CLUSTERS_MESSAGES[cluster_unit]
        return template.with_arguments(count=int(effective_clusters), minimum=_MIN_EFFECTIVE_CLUSTERS)
    return None


def _format_conclusion(target: ClickRateEstimate, logged: ClickRateEstimate, problems: list[Text]) -> Text:
    if problems:
        return Message(
            "The log cannot support an estimate for this policy: {problems}.", problems=join_clauses(problems)
        )
    are_intervals_disjoint = target.low > logged.high or target.high < logged.low
    if not are_intervals_disjoint:
        comparison = Message("That is not significantly different from the logged {rate}.")
    elif target.rate > logged.rate:
        comparison = Message("That is higher than the logged {rate}.")
    else:
        comparison = Message("That is lower than the logged {rate}.")
    summary = Message(
        "This policy would have had a click rate of about {rate} ({low} to {high}).",
        rate=format_click_rate(target.rate),
        low=format_click_rate(target.low),
        high=format_click_rate(target.high),
    )
    return join_sentences(summary, comparison.with_arguments(rate=format_click_rate(logged.rate)))


def _describe_coverage(target: TargetPolicy) -> Text | None:
    if not target.excluded_row_count:
        return None
    return Message(
        "This refers to the {count:,} of {total:,} slots that the policy covers.",
        count=len(target.impressions),
        total=len(target.impressions) + target.excluded_row_count,
    )
