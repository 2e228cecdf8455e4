"""Commands for offline evaluation and log statistics."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import limner
from limner.cli.arguments import parse_model_params, split_commas
from limner.cli.options import (
    DEFAULT_COMMON_FLAGS,
    DEFAULT_INPUT_FLAGS,
    CommonFlags,
    EffortOption,
    InputFlags,
    OutputOption,
)
from limner.cli.output import align_right, print_json, print_line, print_table, validate_output_path, write_table
from limner.common.formatting import format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    from limner.data.events.record import Events
    from limner.evaluation.long_tail import DegreeDistribution
    from limner.evaluation.statistics import LogStatistics

_DEFAULT_LIST_LENGTH = 10
_RATIO_METRICS = ("ndcg", "map", "hit_rate", "mean_recall", "gini")


def evaluate_models(
    log: str | None = None,
    /,
    *,
    model: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    param: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    n: Annotated[list[str] | None, Parameter(name="-n")] = None,
    split: Literal["kfold", "holdout", "time"] | None = None,
    folds: int | None = None,
    test: str | None = None,
    test_share: float | None = None,
    cutoff: str | None = None,
    horizon: int | None = None,
    repeats: Annotated[bool | None, Parameter(negative="--no-repeats")] = None,
    effort: EffortOption = None,
    seed: int = 0,
    output: OutputOption = None,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Compare recommender models offline, ranking all items for each test user.

    Args:
        log: A log. Default: the events of the workspace.
        model: The models to compare. Default: all that suit the log, including auto, which takes longest.
        param: K=V,V: the values to try, for each model that has this parameter.
        n: The list lengths, such as 5,10,20. Default: 10.
        split: The train/test split. Default: implied by the other options, or else kfold.
        folds: The number of cross-validation folds. Default: 8.
        test: A file of test events. The whole log is then the training set.
        test_share: The fraction of user-item pairs, or of the latest events, to test on. Default: 0.2.
        cutoff: Train on the events before this time, and test on the rest.
        horizon: Test only on this many days after the cutoff.
        repeats: Recommend and count items that the user already has. Default: on if the log has many repeats.
        seed: The random seed of the split.
    """
    # In `evaluate --model popular LOG`, the list of models consumes the log.
    if log is None and model and len(model) > 1 and Path(model[-1]).exists():
        *model, log = model
    validate_output_path(output, log, test)
    list_lengths = split_commas(n)
    if not all(length.isdecimal() for length in list_lengths):
        raise InvalidParameterError(f"-n takes whole numbers, such as 5,10,20, but got {','.join(list_lengths)}.")
    results = limner.evaluate(
        _load_events(log, input_flags, common),
        split_commas(model) or None,
        n=[int(length) for length in list_lengths] or _DEFAULT_LIST_LENGTH,
        params={name: split_commas([values]) for name, values in parse_model_params(param, effort).items()},
        split=split,
        folds=folds,
        test=None if test is None else limner.read_events(test, **input_flags.to_keywords()),
        test_share=test_share,
        cutoff=cutoff,
        horizon=horizon,
        repeats=repeats,
        seed=seed,
    )
    split_description = results.schema.metadata[b"split"].decode()
    repeats_description = results.schema.metadata[b"repeats"].decode()
    if output:
        write_table(results, output, common.json)
    elif common.json:
        print_json({"split": split_description, "repeats": repeats_description, "results": results.to_pylist()})
    if not common.json:
        _print_results(results.to_pylist(), split_description, repeats_description)


def _print_results(results: list[dict[str, Any]], split_description: str, repeats_description: str) -> None:
    first_result = results[0]  # All results share one split.
    test_size = f"{first_result['users']:,.0f} users and {first_result['test_pairs']:,.0f} test pairs"
    if first_result["folds"] > 1:
        test_size += " per fold; ± is the standard deviation over folds"
    split_title = split_description[0].upper() + split_description[1:]
    print_line(f"{split_title}: {test_size}.\n{repeats_description}\n")
    metric_titles = ["N", "precision %", "recall %", "coverage %", "popularity", *_RATIO_METRICS]
    print_table(["model", *align_right(*metric_titles, "hits", "fit s", "recommend s")], map(_format_result, results))


def _format_result(result: dict[str, Any]) -> list[str]:
    return [
        f"{result['model']} {result['params']}".strip(),
        str(result["n"]),
        _format_percentage_points(result["precision"], result["precision_std"]),
        _format_percentage_points(result["recall"], result["recall_std"]),
        _format_percentage_points(result["coverage"]),
        f"{result['popularity']:.3f}",
        *(f"{result[metric]:.4f}" for metric in _RATIO_METRICS),
        f"{result['hits']:.0f}",
        f"{result['fit_seconds']:.3f}",
        f"{result['recommend_seconds']:.3f}",
    ]


def _format_percentage_points(mean: float, standard_deviation: float | None = None) -> str:
    """Format fractions multiplied by 100, without the "%" sign, which is in the column heading."""
    if standard_deviation is None:
        return f"{100 * mean:.2f}"
    return f"{100 * mean:.2f}±{100 * standard_deviation:.2f}"


def show_statistics(
    log: str | None = None,
    /,
    *,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Describe a log: its size, its type of feedback and its long tail.

    Args:
        log: A log. Default: the events of the workspace.
    """
    statistics = limner.stats(_load_events(log, input_flags, common))
    if common.json:
        print_json(statistics)
        return
    _print_log_size(statistics)
    print_line()
    distribution_rows = [
        ("activity: items per user", *_format_distribution(statistics.activity)),
        ("popularity: users per item", *_format_distribution(statistics.popularity)),
    ]
    print_table(["", *align_right("mean", "median", "max", "gini", "top 20% share"), "power law"], distribution_rows)
    print_line()
    band_rows = [
        (f"{band.min_item_count:,} to {band.max_item_count:,}", f"{band.users:,}", f"{band.popularity:,.1f}")
        for band in statistics.activity_against_popularity
    ]
    print_table(align_right("activity", "users", "mean popularity of their items"), band_rows)
    if statistics.correlation is not None:
        print_line(f"\nRank correlation of activity and popularity: {statistics.correlation:.2f}")


def _print_log_size(statistics: LogStatistics) -> None:
    feedback = statistics.feedback
    action_counts = ", ".join(f"{count:,} {action}" for action, count in feedback.actions.items())
    negative_feedback = format_value(feedback.negative)
    if feedback.rating_middle:
        negative_feedback += f", including ratings below {feedback.rating_middle:g}"
    rows = [
        ("events", format_value(statistics.events)),
        ("users", format_value(statistics.users)),
        ("items", format_value(statistics.items)),
        ("tags", format_value(statistics.tags)),
        ("pairs", format_value(statistics.pairs)),
        ("sparsity", f"{statistics.sparsity:.4%}"),
        ("feedback", f"{feedback.type}: {action_counts}"),
        ("negative", negative_feedback),
    ]
    print_table(["", ""], rows)


def _format_distribution(distribution: DegreeDistribution) -> tuple[str, ...]:
    fit_description = "too few values"
    if power_law := distribution.power_law:
        fit_description = (
            f"exponent {power_law.exponent} for x ≥ {power_law.start:,} ({power_law.tail_fraction:.0%} of values), "
            f"KS distance {power_law.ks_distance:.3f}"
        )
    return (
        f"{distribution.mean:,.1f}",
        f"{distribution.median:,g}",
        f"{distribution.maximum:,}",
        f"{distribution.gini:.3f}",
        f"{distribution.top_quintile_fraction:.0%}",
        fit_description,
    )


def _load_events(log: str | None, input_flags: InputFlags, common: CommonFlags) -> Events:
    """Read `log`, or else the events of the workspace, to which only `--feedback` applies."""
    if log is not None:
        return limner.read_events(log, **input_flags.to_keywords())
    replace(input_flags, feedback=None).require_unset()
    return limner.read_events(common.open_workspace().events(), feedback=input_flags.feedback)
