"""Commands for user surveys."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from limner.cli.commands.service import DEFAULT_ADDRESS
from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption
from limner.cli.output import (
    align_right,
    export_if_requested,
    print_arrow_table,
    print_json,
    print_line,
    print_result,
    print_table,
    validate_output_path,
    write_table,
)
from limner.common.formatting import format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    import pyarrow as pa

    from limner.experiments.surveys.analysis import SurveyEstimate, SurveyResults

logger = logging.getLogger(__name__)

_RATING_MEASURES = ("relevance", "novelty", "satisfaction")
_PROPORTION_TITLES = {
    "relevance_agree": "relevant",
    "novelty_agree": "novel",
    "satisfaction_agree": "satisfied",
    "liked": "liked",
    "disliked": "disliked",
}

_RevealOption = Annotated[
    bool, Parameter(negative="--no-reveal", help="Show email addresses and phone numbers unmasked, to send the links.")
]

app = App(name="survey", help="Ask users to rate their recommendations. Without a subcommand, list the surveys.")


@app.default
def list_surveys(*, output: OutputOption = None, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """List the surveys."""
    import msgspec
    import pyarrow as pa

    validate_output_path(output)
    surveys = common.open_workspace().surveys.all()
    table = pa.Table.from_pylist(msgspec.to_builtins(surveys, builtin_types=(datetime,), enc_hook=str))
    if export_if_requested(table, output, common.json):
        return
    if not surveys:
        print_line("There are no surveys. Create one with: limner survey draw NAME --by lifecycle -o links.csv")
        return
    rows = [
        (
            survey.name,
            survey.status,
            format_value(survey.expires_at),
            format_value(survey.invited_count),
            format_value(survey.answered_count),
            format_value(survey.arms),
        )
        for survey in surveys
    ]
    print_table(["survey", "status", "expires (UTC)", *align_right("invited", "answered"), "arms"], rows)


@app.command(name="draw", sort_key=0)
def draw_sample(
    name: str,
    /,
    *,
    n: Annotated[int, Parameter(name="-n")] = 200,
    by: str | None = None,
    stratum: list[str] | None = None,
    audience: str = "everyone",
    arm: list[str] | None = None,
    scene: str = "home",
    items: int = 8,
    days: float = 14,
    address: str = DEFAULT_ADDRESS,
    seed: int | None = None,
    reveal: _RevealOption = True,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Draw a sample of users, and create a link for each.

    For example: limner survey draw spring --by lifecycle --arm home --arm popular -o links.csv

    Args:
        name: The name of the survey.
        n: The sample size.
        by: The label or attribute whose values are the strata.
        stratum: Instead of --by: a rule, or @NAME. Repeatable; a user belongs to the first stratum that matches.
        audience: The rule that selects the population.
        arm: A scene, or a model with optional parameters, such as "als factors=32". Repeatable. Default: --scene.
        scene: The scene that a model's recommendations are generated in.
        items: The number of items to rate, up to 10.
        days: The number of days until the links expire.
        address: The base URL at which respondents reach limner serve.
        seed: The random seed of the sample and the arms. The links differ every time.
    """
    surveys = common.open_and_warn_if_stale().surveys
    if output:
        _validate_links_path(output)
    links = surveys.draw(
        name,
        n,
        by=by,
        strata=stratum or (),
        audience=audience,
        arms=arm or (),
        scene=scene,
        items=items,
        days=days,
        address=address,
        seed=seed,
        reveal=reveal,
    )
    try:
        _write_links(links, output, common.json)
    except BaseException:
        surveys.remove(name)
        logger.warning(f"The links could not all be written, so the survey {name} was removed.")
        raise
    logger.info(f"The links work for {days:g} days, while limner serve runs at {address}")
    logger.info(f"To list them again, or for another --address, run: limner survey links {name}")


@app.command(name="links", sort_key=0)
def list_links(
    name: str,
    /,
    *,
    address: str | None = None,
    reveal: _RevealOption = True,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the links of an open survey again.

    Args:
        name: The name of the survey.
        address: The base URL at which respondents reach limner serve. Default: that of the draw.
    """
    validate_output_path(output)
    _write_links(common.open_workspace().surveys.links(name, address=address, reveal=reveal), output, common.json)


def _write_links(links: pa.Table, output_path: Path | None, as_json: bool) -> None:
    if not export_if_requested(links, output_path, as_json):
        print_table(links.column_names, map(_replace_nulls, links.to_pylist()))


@app.command(name="results", sort_key=1)
def show_survey_results(
    name: str, /, *, answers: bool = False, output: OutputOption = None, common: CommonFlags = DEFAULT_COMMON_FLAGS
) -> None:
    """Show the ratings by arm and stratum, with 95% confidence intervals.

    Args:
        name: The name of the survey.
        answers: List the individual answers instead of the estimates.
    """
    validate_output_path(output)
    surveys = common.open_workspace().surveys
    if answers:
        answer_table = surveys.answers(name)
        if export_if_requested(answer_table, output, common.json):
            return
        if len(answer_table):
            print_arrow_table(answer_table.drop_columns("items"))
        else:
            print_line("There are no answers yet.")
    elif output:
        write_table(_build_estimate_table(surveys.results(name)), output, common.json)
    elif common.json:
        print_json(surveys.results(name))
    else:
        _print_results(surveys.results(name))


@app.command(name="close", sort_key=2)
def close_survey(name: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Disable the links of a survey. Its answers remain available."""
    survey = common.open_workspace().surveys.close(name)
    print_result(survey, f"Closed {name}: {survey.answered_count:,} of {survey.invited_count:,} answered.", common.json)


@app.command(name="remove", sort_key=3)
def remove_survey(name: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Delete a survey with its links and answers. Its likes and dislikes remain in the event log."""
    common.open_workspace().surveys.remove(name)
    print_result({"removed": name}, f"Removed {name}.", common.json)


def _replace_nulls(row: dict[str, object]) -> list[object]:
    return [value or "" for value in row.values()]


def _validate_links_path(output_path: Path) -> None:
    """Raise unless `output_path` is new and writable, because the links cannot be retrieved after the draw."""
    import pyarrow as pa

    from limner.io.export import export, validate_export_path

    path = validate_export_path(output_path)
    if path.exists():
        raise InvalidParameterError(
            f"{output_path} exists, and may hold the links of another survey.", hint="Give -o a new file name."
        )
    export(pa.table({"link": [""]}), path)  # A trial write.
    path.unlink()


def _build_estimate_table(results: SurveyResults) -> pa.Table:
    """Return one row per estimate. For a difference, the column `against` names the reference arm."""
    import msgspec
    import pyarrow as pa

    column_types = dict.fromkeys(("arm", "against", "stratum"), pa.string())
    column_types |= dict.fromkeys(("population", "invited", "answered"), pa.int64())
    column_types["measure"] = pa.string()
    column_types |= dict.fromkeys(("value", "low", "high", "covered"), pa.float64())
    rows = []
    for group in msgspec.to_builtins([*results.groups, *results.differences], enc_hook=str):
        rows += [group | {"measure": measure} | (estimate or {}) for measure, estimate in group["measures"].items()]
    return pa.Table.from_pylist(rows, pa.schema(column_types))


def _print_results(results: SurveyResults) -> None:
    overall = results.groups[0]
    arms = results.survey.arms
    response_summary = f"{overall.answered_count:,} of {overall.invited_count:,} answered"
    print_line(f"{results.survey.name} ({results.status}): {response_summary}.")
    if not overall.answered_count:
        return
    print_line(results.sentence)

    # A row for the only stratum or the only arm would repeat the overall row.
    is_stratified = len({group.stratum for group in results.groups} - {None}) > 1
    groups = list(results.groups)
    if not is_stratified:
        groups = [group for group in groups if group.stratum is None]
    if len(arms) <= 1:
        groups = [group for group in groups if group.arm is None]
    rating_rows = []
    proportion_rows = []
    for group in groups:
        names = (group.arm or "all", group.stratum or "all")
        counts = (f"{group.population:,}", f"{group.answered_count:,}/{group.invited_count:,}")
        rating_rows.append((*names, *counts, *_format_estimates(group.measures, ("response", *_RATING_MEASURES))))
        proportion_rows.append((*names, *_format_estimates(group.measures, _PROPORTION_TITLES)))
    print_line("\nMean ratings from 1 to 5, with 95% confidence intervals")
    print_table(["arm", "stratum", *align_right("users", "answered"), "response rate", *_RATING_MEASURES], rating_rows)
    print_line("\nShare of users who agree, and of items liked or disliked")
    print_table(["arm", "stratum", *_PROPORTION_TITLES.values()], proportion_rows)

    compared_measures = (*_RATING_MEASURES, "liked")
    difference_rows = []
    for difference in results.differences:
        if is_stratified or difference.stratum is None:
            estimates = _format_estimates(difference.measures, compared_measures, sign_format="+")
            difference_rows.append((difference.arm, difference.stratum or "all", *estimates))
    if difference_rows:
        print_line(f"\nDifferences from {arms[0]}")
        print_table(["arm", "stratum", *compared_measures], difference_rows)
    for group in groups:
        if group.stratum is None and group.covered and group.covered < 1:
            print_line(f"Some strata have no answers, so {group.arm or 'all'} covers {group.covered:.1%} of the users.")


def _format_estimates(
    estimates: Mapping[str, SurveyEstimate | None], measures: Iterable[str], sign_format: str = ""
) -> list[str]:
    """Format each of `measures` as "value [low, high]". A `sign_format` of "+" also signs positive numbers."""
    texts = []
    for measure in measures:
        estimate = estimates[measure]
        if estimate is None:
            texts.append("unknown")
            continue
        number_format = sign_format + (".2f" if measure in _RATING_MEASURES else ".0%")
        low = format(estimate.low, number_format)
        high = format(estimate.high, number_format)
        texts.append(f"{estimate.value:{number_format}} [{low}, {high}]")
    return texts
