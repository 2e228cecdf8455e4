"""Commands for retention analysis and the win-back list."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Group, Parameter

from limner.cli.arguments import parse_fraction, split_commas
from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption, RevealOption
from limner.cli.output import (
    align_right,
    export_if_requested,
    has_contact_columns,
    log_truncation,
    print_arrow_table,
    print_json,
    print_line,
    print_table,
    validate_output_path,
)
from limner.common.formatting import format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    import pyarrow as pa

    from limner.analytics.retention.analysis import RetentionAnalysis
    from limner.analytics.retention.formatting import FormattedTable
    from limner.analytics.retention.overview import RetentionOverview

logger = logging.getLogger(__name__)

_MAX_PRINTED_COHORTS = 24
_MAX_OVERVIEW_COHORTS = 13
_PRINTED_USER_COUNT = 10

app = App(name="retention", help="Analyze retention and churn: cohorts, funnels, survival and the win-back list.")


@Parameter(name="*", group=Group.create_ordered("Population options", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class PopulationFlags:
    audience: str = "everyone"
    """The rule that selects the users, as in limner audience."""
    by: str | None = None
    """Group by the current value of this label or attribute."""
    activity: bool = False
    """Measure retention by any activity instead of purchases."""

    def create_analysis(self, common: CommonFlags, output_path: Path | None = None) -> RetentionAnalysis:
        """Validate `output_path`, and return the retention analysis of the selected users."""
        validate_output_path(output_path)
        return common.open_and_require_users().retention(self.audience, self.by, activity=self.activity)


DEFAULT_POPULATION_FLAGS = PopulationFlags()


@app.default
def show_overview(
    *, population: PopulationFlags = DEFAULT_POPULATION_FLAGS, common: CommonFlags = DEFAULT_COMMON_FLAGS
) -> None:
    """Show the key findings, and a short form of each table."""
    from limner.analytics.retention.formatting import format_key_findings, split_tables_by_group
    from limner.analytics.retention.table_text import get_table_note

    overview = population.create_analysis(common).overview()
    if common.json:
        summary = {"people": overview.user_count, "unit": overview.unit, "horizon": overview.horizon}
        notes = {name: get_table_note(table) for name, table in overview.tables.items()}
        print_json(summary | overview.tables | {"notes": notes, "lacking": overview.skip_reasons})
        return
    print_line(
        f"{overview.user_count:,} users. Retention is measured by {overview.unit}s, "
        f"with a horizon of {overview.horizon} days."
    )
    for group, group_tables in split_tables_by_group(overview.tables).items():
        print_line(f"\n{population.by}: {format_value(group)}" if population.by else "")
        for finding in format_key_findings(group_tables, overview.unit, overview.horizon):
            print_line(f"- {finding}")
    if not population.by:
        _print_overview_tables(overview)
    for reason in overview.skip_reasons.values():
        logger.info(reason)
    logger.info("For full tables and definitions: limner retention cohorts, funnel, survival, stages or losses")
    logger.info("For the users to win back: limner retention win-back")


def _print_overview_tables(overview: RetentionOverview) -> None:
    from limner.analytics.retention import formatting

    sections: dict[str, tuple[str, Callable[[pa.Table], FormattedTable]]] = {
        "cohorts": (
            "Cohorts (? marks an incomplete period; the first cohort includes customers from before the log)",
            lambda table: formatting.format_cohort_table(table, _MAX_OVERVIEW_COHORTS),
        ),
        "funnel": ("Funnel", formatting.format_funnel_table),
        "lifetime": (
            f"Survival: users without a gap of over {overview.horizon} days so far",
            formatting.format_survival_table,
        ),
        "stages": (f"Lifecycle stages, {overview.horizon} days ago and now", formatting.format_stage_table),
    }
    for name, (title, format_table) in sections.items():
        if name in overview.tables and len(overview.tables[name]):
            print_line(f"\n{title}")
            _print_formatted_table(format_table(overview.tables[name]))


@app.command(name="cohorts", sort_key=0)
def show_cohorts(
    *,
    period: Literal["day", "week", "month"] | None = None,
    output: OutputOption = None,
    population: PopulationFlags = DEFAULT_POPULATION_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Group users by their first period, and show the share who returned in each later period.

    Args:
        period: The length of a period. Default: chosen from the time span of the log.
    """
    from limner.analytics.retention.formatting import format_cohort_table

    table = population.create_analysis(common, output).cohorts(period)
    _show_table(
        table, lambda group_table: format_cohort_table(group_table, _MAX_PRINTED_COHORTS), output, population, common
    )
    if len(table["cohort"].unique()) > _MAX_PRINTED_COHORTS and not (output or common.json):
        logger.info(f"Showing the latest {_MAX_PRINTED_COHORTS} cohorts. Export all with -o FILE.")


@app.command(name="funnel", sort_key=1)
def show_funnel(
    *,
    steps: list[str] | None = None,
    window: int | None = None,
    same_item: bool = False,
    output: OutputOption = None,
    population: PopulationFlags = DEFAULT_POPULATION_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show how many users complete each step of a funnel, in order.

    Args:
        steps: Comma-separated actions, such as "view|click,cart,purchase". Default: those of this example that the
            log has, or else the first three orders.
        window: The days allowed from the first step to the last. Default: 7, or the horizon for a funnel of orders.
        same_item: Require all steps to be on the same item.
    """
    from limner.analytics.retention.formatting import format_funnel_table

    table = population.create_analysis(common, output).funnel(",".join(split_commas(steps)), window, same_item)
    _show_table(table, format_funnel_table, output, population, common)


@app.command(name="survival", sort_key=2)
def show_survival(
    *,
    curve: Literal["lifetime", "second-order"] = "lifetime",
    output: OutputOption = None,
    population: PopulationFlags = DEFAULT_POPULATION_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show the Kaplan-Meier curve of customer lifetime, or of the time to the second order.

    Args:
        curve: The duration to measure from the first order.
    """
    from limner.analytics.retention.formatting import format_survival_table

    table = population.create_analysis(common, output).survival(curve)
    _show_table(table, format_survival_table, output, population, common)


@app.command(name="stages", sort_key=3)
def show_stage_transitions(
    *,
    days: int | None = None,
    output: OutputOption = None,
    population: PopulationFlags = DEFAULT_POPULATION_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show how users moved between lifecycle stages.

    Args:
        days: The number of days to look back. Default: the horizon.
    """
    from limner.analytics.retention.formatting import format_stage_table

    table = population.create_analysis(common, output).stages(days)
    _show_table(table, format_stage_table, output, population, common)


@app.command(name="losses", sort_key=4)
def show_churn_points(
    *,
    signs: bool = False,
    days: int | None = None,
    output: OutputOption = None,
    population: PopulationFlags = DEFAULT_POPULATION_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show where users churn (by order, day and funnel step), and which early behavior correlates with retention.

    Args:
        signs: Show only the early indicators. With -o or --json, they replace the churn points.
        days: The length of the early period, in days. Default: 7.
    """
    from limner.analytics.retention.formatting import format_churn_point_table, format_early_indicator_table
    from limner.analytics.retention.history import InsufficientHistoryError

    analysis = population.create_analysis(common, output)
    show_table = partial(_show_table, output_path=output, population=population, common=common)
    if signs:
        show_table(analysis.signs(days), format_early_indicator_table)
        return
    show_table(analysis.losses(), format_churn_point_table)
    if output or common.json:
        logger.info("For the early indicators of retention, add --signs.")
        return
    try:
        early_indicators = analysis.signs(days)
    except InsufficientHistoryError as error:
        logger.info(error.description)
        return
    print_line()
    show_table(early_indicators, format_early_indicator_table)


@app.command(name="win-back", sort_key=5)
def list_win_back_users(
    *,
    audience: str = "everyone",
    n: Annotated[int | None, Parameter(name="-n")] = None,
    offers: int = 3,
    campaign: str | None = None,
    holdout: str = "10%",
    language: Literal["en", "zh"] | None = None,
    reveal: RevealOption = False,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the users to win back, overdue regulars first, each with reasons and items to offer.

    Args:
        audience: List all users who match this rule, instead of those at risk.
        n: The maximum number of users. Default: no limit.
        offers: The number of items to offer to each user.
        campaign: Start a campaign of this name on these users, and leave its control group out of the list.
        holdout: The percentage of the campaign's users in the control group.
        language: The language of an xlsx file's headings and reasons. Default: that of the log's header.
    """
    import pyarrow.compute as pc

    from limner.analytics.spreadsheet import detect_import_language, format_user_spreadsheet

    validate_output_path(output)
    workspace = common.open_and_require_users()
    if not (output or common.json):
        if campaign:
            raise InvalidParameterError("--campaign requires a file for the list of users.", hint="Add -o FILE.")
        log_truncation(workspace.win_back(audience, n, offers=0), _PRINTED_USER_COUNT)
        n = _PRINTED_USER_COUNT if n is None else min(n, _PRINTED_USER_COUNT)
    users = workspace.win_back(audience, n, offers=offers, reveal=reveal)
    if campaign:
        holdout_fraction = parse_fraction(holdout, "--holdout")
        workspace.experiments.split(campaign, among=users["user"].to_pylist(), holdout=holdout_fraction)
        treated_users = workspace.experiments.members(campaign, reveal=reveal)["user"]
        users = users.filter(pc.is_in(users["user"], treated_users))
        logger.info(f"The control group is left out. After importing a newer log: limner experiment results {campaign}")
    if output and not reveal and has_contact_columns(users):
        logger.info("Email addresses and phone numbers are masked. For a mailing list, add --reveal.")
    if output and output.suffix.lower() == ".xlsx":
        locale = language or detect_import_language(workspace.imports())
        users = format_user_spreadsheet(users, workspace.entries(), locale)
    if not export_if_requested(users, output, common.json):
        offer_column = "offer_titles" if "offer_titles" in users.column_names else "offer"
        column_names = ("user", "churn_risk", "recoverable_value", "reasons", offer_column)
        print_arrow_table(users.select([name for name in column_names if name in users.column_names]))


def _show_table(
    table: pa.Table,
    format_table: Callable[[pa.Table], FormattedTable],
    output_path: Path | None,
    population: PopulationFlags,
    common: CommonFlags,
) -> None:
    """Export `table`, or print it group by group. Then log its definition."""
    from limner.analytics.retention.formatting import split_by_group
    from limner.analytics.retention.table_text import get_table_note

    if not export_if_requested(table, output_path, common.json):
        for index, (group, group_table) in enumerate(split_by_group(table).items()):
            if index > 0:
                print_line()
            if population.by:
                print_line(f"{population.by}: {format_value(group)}")
            _print_formatted_table(format_table(group_table))
        if not len(table):
            print_line("Too few of these users have been observed for long enough.")
    logger.info(get_table_note(table))


def _print_formatted_table(table: FormattedTable) -> None:
    row_heading, *value_headings = table.header
    print_table([row_heading, *align_right(*value_headings)], table.rows)
