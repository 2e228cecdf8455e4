"""Formats retention tables and their key findings, identically for a terminal and a page."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.retention.cohorts import PERIOD_TITLES
from limner.analytics.retention.stages import NOT_YET_SEEN, TRANSITION_STAGES
from limner.analytics.retention.table_text import get_cell_text
from limner.analytics.table_messages import read_translatable_rows
from limner.common.formatting import format_value
from limner.common.i18n import ContextMessage, Message, PluralMessage, Text
from limner.common.time_units import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from limner.labels.titles import get_value_title

TableRow = Mapping[str, Any]

_SURVIVAL_TABLE_DAYS = (0, 1, 7, 14, 28, 60, 90, 180, 365, 730, 1095)
_MAX_INDICATOR_FINDINGS = 3
_COHORT_KEY_COLUMN_COUNT = 2  # The cohort's name and size precede its retention rates.

_USERS_TITLE = Message("users")
_INTERVAL_TITLE = Message("95% interval")


class FormattedTable(NamedTuple):
    """A table of text for display. The first column labels the rows; all others should be right-aligned."""

    header: list[str]
    rows: list[list[str]]


def split_by_group(table: pa.Table) -> dict[str | None, pa.Table]:
    """Return the rows of each group, keyed by its title. A table without a breakdown has the one key None."""
    group_column = table["group"] if "group" in table.column_names else pa.nulls(len(table), pa.string())
    tables_by_group = {}
    for name in group_column.unique().to_pylist():
        title = None if name is None else get_cell_text(table, "group", name)
        tables_by_group[title] = table.filter(pc.is_in(group_column, pa.array([name], pa.string())))
    return tables_by_group


def split_tables_by_group(tables: Mapping[str, pa.Table]) -> dict[str | None, dict[str, pa.Table]]:
    """Split the tables of an overview, and return each group's tables by name."""
    split_tables = {name: split_by_group(table) for name, table in tables.items()}
    # Only the stage table has rows for every group, so it determines their order.
    tables_by_group: dict[str | None, dict[str, pa.Table]] = {group: {} for group in split_tables.get("stages", ())}
    for name, group_tables in split_tables.items():
        for group, table in group_tables.items():
            tables_by_group.setdefault(group, {})[name] = table
    return tables_by_group


def format_cohort_table(table: pa.Table, max_cohorts: int) -> FormattedTable:
    """Format the latest `max_cohorts` cohorts, with at most as many periods, as a retention triangle."""
    period = next(name for name in table.column_names if name in PERIOD_TITLES)
    rows_by_cohort: dict[object, list[str]] = {}
    for row in table.to_pylist():
        cohort = row["cohort"]
        if cohort not in rows_by_cohort:
            rows_by_cohort[cohort] = [format_cohort_name(cohort, period), format_value(row["people"])]
        if row[period] > 0:
            rows_by_cohort[cohort].append("?" if row["share"] is None else f"{row['share']:.0%}")
    latest_rows = list(rows_by_cohort.values())[-max_cohorts:]
    max_age = max_cohorts - 1  # Age 0 counts as a period, but has no column.
    rows = [cells[: _COHORT_KEY_COLUMN_COUNT + max_age] for cells in latest_rows]
    column_count = max(map(len, rows), default=_COHORT_KEY_COLUMN_COUNT)
    ages = range(1, column_count - _COHORT_KEY_COLUMN_COUNT + 1)
    header = [PERIOD_TITLES[period], _USERS_TITLE, *(f"+{age}" for age in ages)]
    return FormattedTable(header, [cells + [""] * (column_count - len(cells)) for cells in rows])


def format_cohort_name(start_date: object, period: str) -> str:
    """Format a cohort's first day as YYYY-MM-DD, or as YYYY-MM for a monthly cohort."""
    return str(start_date)[: len("YYYY-MM")] if period == "month" else str(start_date)


def format_funnel_table(table: pa.Table) -> FormattedTable:
    """Format one group's funnel, with a last row for the users whose window is still open."""
    rows = [
        [
            row["step"],
            format_value(row["people"]),
            _format_percentage(row["share"]),
            _format_percentage(row["of_previous"]),
            _format_interval(row),
            _format_duration(row["median_seconds"]),
            format_value(row["bypassed"] or ""),
        ]
        for row in read_translatable_rows(table)
    ]
    if open_count := table["open"][0].as_py():
        rows.append([Message("(window open)"), format_value(open_count), "", "", "", "", ""])
    has_bypasses = any(bypassed_cell for *_, bypassed_cell in rows)
    header: list[str] = [
        ContextMessage("funnel", "step"),
        _USERS_TITLE,
        ContextMessage("funnel", "overall rate"),
        ContextMessage("funnel", "step rate"),
        _INTERVAL_TITLE,
        ContextMessage("funnel", "median time"),
        ContextMessage("funnel", "bypassed") if has_bypasses else "",
    ]
    return FormattedTable(header, rows)


def format_survival_table(table: pa.Table) -> FormattedTable:
    """Format one group's survival curve at a few round days, up to the longest follow-up."""
    curve = table.to_pylist()
    curve_days = table["day"].to_pylist()
    rows = []
    for day in _SURVIVAL_TABLE_DAYS:
        if not curve_days or day > curve_days[-1]:
            break
        next_index = bisect_right(curve_days, day)
        row = curve[next_index - 1] if next_index else {"share": 1.0, "low": None}
        at_risk_count = curve[next_index]["at_risk"] if next_index < len(curve) else 0
        rows.append(
            [format_value(day), _format_percentage(row["share"]), _format_interval(row), format_value(at_risk_count)]
        )
    header: list[str] = [
        ContextMessage("survival", "after day"),
        ContextMessage("survival", "share"),
        _INTERVAL_TITLE,
        ContextMessage("survival", "still observed"),
    ]
    return FormattedTable(header, rows)


def format_stage(stage: str | None) -> str:
    """Return the title of one of `TRANSITION_STAGES`."""
    if stage is None:
        return format_value(None)
    return Message("not yet seen") if stage == NOT_YET_SEEN else get_value_title("lifecycle", stage)


def format_stage_table(table: pa.Table) -> FormattedTable:
    """Format one group's stage transitions as a matrix, with previous stages as rows and current stages as columns."""
    user_counts = {(row["before"], row["now"]): row["people"] for row in table.to_pylist()}
    previous_stages = [stage for stage in TRANSITION_STAGES if stage in table["before"].to_pylist()]
    current_stages = [stage for stage in TRANSITION_STAGES if stage in table["now"].to_pylist()]
    rows = []
    for previous_stage in previous_stages:
        counts = [
            format_value(user_counts.get((previous_stage, current_stage), "")) for current_stage in current_stages
        ]
        rows.append([format_stage(previous_stage), *counts])
    return FormattedTable([Message("before \\ now"), *map(format_stage, current_stages)], rows)


def format_churn_point_table(table: pa.Table) -> FormattedTable:
    """Format one group's churn points."""
    rows = [
        [
            row["point"],
            format_value(row["people"]),
            format_value(row["lost"]),
            _format_percentage(row["share"]),
            _format_interval(row),
        ]
        for row in read_translatable_rows(table)
    ]
    header: list[str] = [
        Message("churn point"),
        _USERS_TITLE,
        ContextMessage("churn point", "lost"),
        Message("churn rate"),
        _INTERVAL_TITLE,
    ]
    return FormattedTable(header, rows)


def format_churn_point_range(table: pa.Table, point: str) -> str:
    """Return the order number or the days of a churn point, such as "3" or "8–14", for the axis of a chart."""
    name = get_cell_text(table, "point", point)
    assert isinstance(name, Message)
    return "–".join(str(name.arguments[key]) for key in ("number", "first", "last") if key in name.arguments)


def format_early_indicator_table(table: pa.Table) -> FormattedTable:
    """Format one group's early indicators. Differences are in percentage points."""
    rows = [
        [
            row["sign"],
            format_value(row["people"]),
            _format_percentage(row["stayed"]),
            _format_percentage(row["others_stayed"]),
            f"{100 * row['difference']:+.1f}",
            Message("{low:+.1f} to {high:+.1f}", low=100 * row["low"], high=100 * row["high"]),
            Message("significant") if row["clear"] else "",
        ]
        for row in read_translatable_rows(table)
    ]
    header: list[str] = [
        Message("early indicator"),
        _USERS_TITLE,
        ContextMessage("early indicator", "retained"),
        ContextMessage("early indicator", "others"),
        ContextMessage("early indicator", "difference (points)"),
        _INTERVAL_TITLE,
        "",
    ]
    return FormattedTable(header, rows)


def format_key_findings(tables: Mapping[str, pa.Table], unit: str, horizon_days: int) -> Iterator[Text]:
    """Yield summary sentences for one group.

    Args:
        tables: The group's overview tables. Missing ones are skipped.
        unit: `RetentionOverview.unit`.
        horizon_days: `RetentionOverview.horizon`.
    """
    lifetime_curve = tables["lifetime"].to_pylist() if tables.get("lifetime") else []
    if lifetime_curve and _find_median_days(lifetime_curve) != 0:  # A median of 0 restates the loss after occasion 1.
        duration_name = Message(
            "time from the first {unit} to the first gap of over {horizon} days", unit=unit, horizon=horizon_days
        )
        yield _describe_median(lifetime_curve, duration_name)
    if tables.get("second_order"):
        yield _describe_median(tables["second_order"].to_pylist(), Message("time to a second {unit}", unit=unit))
    if tables.get("losses"):
        yield from _describe_churn_points(tables["losses"], unit, horizon_days)
    if tables.get("signs"):
        yield from _describe_early_indicators(tables["signs"])


def _find_median_days(curve: Sequence[TableRow]) -> int | None:
    return next((row["day"] for row in curve if row["share"] <= 0.5), None)


def _describe_median(curve: Sequence[TableRow], duration_name: Text) -> Text:
    median_days = _find_median_days(curve)
    if median_days is None:
        return PluralMessage(
            "The median {duration} is over {count:,} day, the longest that can be observed.",
            "The median {duration} is over {count:,} days, the longest that can be observed.",
            duration=duration_name,
            count=curve[-1]["day"],
        )
    if median_days == 0:
        return Message("The median {duration} is 0 days: it ends on the first day.", duration=duration_name)
    return PluralMessage(
        "The median {duration} is {count:,} day.",
        "The median {duration} is {count:,} days.",
        duration=duration_name,
        count=median_days,
    )


def _describe_churn_points(table: pa.Table, unit: str, horizon_days: int) -> Iterator[Text]:
    """Yield the largest loss of each kind with its definition, except for those that restate the loss by occasion."""
    for row in read_translatable_rows(table):
        if not row["most"]:
            continue
        point_arguments = row["point"].arguments
        if row["kind"] == "order":
            template = Message(
                "By {unit}, the most users are lost {point}: {lost:,} of {total:,}, or {rate:.1%} ({interval}), had no "
                "further {unit} within {horizon} days. Some of them may return later."
            )
        elif row["kind"] == "day" and point_arguments.get("number") != 0:
            template = Message(
                "Counting from the first {unit}, the most users are lost {point}: {lost:,} of the {total:,} who "
                "remained, or {rate:.1%} ({interval}), then began a gap of over {horizon} days."
            )
        elif row["kind"] == "step" and "unit" not in point_arguments["step"].arguments:
            template = Message(
                "In the funnel, the most users drop off {point}: {lost:,} of {total:,}, or {rate:.1%} ({interval}), "
                "reached no later step within the conversion window."
            )
        else:
            continue
        yield template.with_arguments(
            unit=unit,
            horizon=horizon_days,
            point=row["point"],
            lost=row["lost"],
            total=row["people"],
            rate=row["share"],
            interval=_format_interval(row),
        )


def _describe_early_indicators(table: pa.Table) -> Iterator[Text]:
    significant_rows = [row for row in read_translatable_rows(table) if row["clear"]]
    if not significant_rows:
        yield Message("No early behavior is significantly associated with retention.")
        return
    # Rank by the smallest difference that each interval allows.
    significant_rows.sort(key=lambda row: -min(abs(row["low"]), abs(row["high"])))
    for row in significant_rows[:_MAX_INDICATOR_FINDINGS]:
        if row["difference"] > 0:
            template = Message('Users with "{indicator}" early on have higher retention: {rate} against {other_rate}.')
        else:
            template = Message('Users with "{indicator}" early on have lower retention: {rate} against {other_rate}.')
        yield template.with_arguments(
            indicator=row["sign"],
            rate=_format_percentage(row["stayed"]),
            other_rate=_format_percentage(row["others_stayed"]),
        )
    yield Message("This is correlation, not causation.")


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def _format_interval(row: TableRow) -> str:
    if row["low"] is None:
        return ""
    return Message("{low:.1f} to {high:.1%}", low=100 * row["low"], high=row["high"])


def _format_duration(seconds: float | None) -> str:
    """Format a duration in its largest unit. Zero is shown in days, because it is typical of a log with dates only."""
    if seconds is None:
        return ""
    if seconds >= SECONDS_PER_DAY or not seconds:
        return Message("{value:,.1f} days", value=seconds / SECONDS_PER_DAY)
    if seconds >= SECONDS_PER_HOUR:
        return Message("{value:,.1f} hours", value=seconds / SECONDS_PER_HOUR)
    if seconds >= SECONDS_PER_MINUTE:
        return Message("{value:,.1f} minutes", value=seconds / SECONDS_PER_MINUTE)
    return Message("{value:,.1f} seconds", value=seconds)
