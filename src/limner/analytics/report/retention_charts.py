"""Builds the charts of the retention tables. Each table must hold one group of users."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.report.charts import (
    ACCENT_COLOR,
    CHART_HEIGHT_PIXELS,
    GRID_COLOR,
    PRIMARY_COLOR,
    USERS_AXIS_TITLE,
    Chart,
    Trace,
    create_axis,
    create_chart,
    create_hover_template,
    create_multi_line_chart,
)
from limner.analytics.retention.formatting import format_churn_point_range, format_cohort_name, format_stage
from limner.analytics.retention.stages import TRANSITION_STAGES
from limner.analytics.retention.table_text import get_cell_text
from limner.common.formatting import format_value
from limner.common.i18n import ContextMessage, Message
from limner.common.i18n.messages import JoinedText

DAYS_SINCE_START_TITLE = Message("Days since start")

_COHORT_AGE_TITLES = {
    "day": DAYS_SINCE_START_TITLE,
    "week": Message("Weeks since start"),
    "month": Message("Months since start"),
}
_MAX_PLOTTED_COHORTS = 36
_MAX_ANNOTATED_PERIODS = 18
_HEATMAP_COLOR_SCALE = [[0, "#f3f6f9"], [1, "#7ba1c3"]]  # Light enough for dark text.
_HEATMAP_ROW_HEIGHT_PIXELS = 22
_HEATMAP_AXIS_HEIGHT_PIXELS = 70
_PERCENT_AXIS = {"tickformat": ".0%", "rangemode": "tozero"}
_CATEGORY_AXIS = {"type": "category", "showgrid": False}
_TOP_DOWN_CATEGORY_AXIS = _CATEGORY_AXIS | {"autorange": "reversed"}


def create_cohort_heatmap(table: pa.Table) -> Chart:
    """Plot the retention rate of the latest cohorts by age. Age 0 is always 100%, and is omitted to keep contrast."""
    period = next(name for name in _COHORT_AGE_TITLES if name in table.column_names)
    latest_cohorts = table["cohort"].unique()[-_MAX_PLOTTED_COHORTS:]
    rows = table.filter(pc.is_in(table["cohort"], latest_cohorts)).to_pylist()
    rates = {(row["cohort"], row[period]): row["share"] for row in rows}
    cohort_names = {row["cohort"]: f"{format_cohort_name(row['cohort'], period)} ({row['people']:,})" for row in rows}
    max_age = max((row[period] for row in rows if row["share"] is not None), default=0)
    ages = list(range(1, max_age + 1))
    trace = {
        "x": ages,
        "y": list(cohort_names.values()),
        "z": _build_matrix(rates, list(cohort_names), ages),
        "texttemplate": "%{z:.0%}" if len(ages) <= _MAX_ANNOTATED_PERIODS else "",
        "hovertemplate": create_hover_template("%{z:.1%}"),
    }
    return _create_heatmap(trace, _COHORT_AGE_TITLES[period], Message("Cohort (users)"))


def create_stage_transition_heatmap(table: pa.Table) -> Chart:
    """Plot the users who moved between lifecycle stages, colored by their fraction of the previous stage."""
    rows = table.to_pylist()
    rates = {(row["before"], row["now"]): row["share"] for row in rows}
    count_texts = {(row["before"], row["now"]): format_value(row["people"]) for row in rows if row["people"]}
    previous_stages = [stage for stage in TRANSITION_STAGES if stage in table["before"].to_pylist()]
    current_stages = [stage for stage in TRANSITION_STAGES if stage in table["now"].to_pylist()]
    trace = {
        "x": [format_stage(stage) for stage in current_stages],
        "y": [format_stage(stage) for stage in previous_stages],
        "z": _build_matrix(rates, previous_stages, current_stages),
        "text": _build_matrix(count_texts, previous_stages, current_stages, default=""),
        "texttemplate": "%{text}",
        "hovertemplate": create_hover_template(Message("{rate} of stage {stage}", rate="%{z:.1%}", stage="%{y}")),
    }
    return _create_heatmap(trace, Message("Current stage"), Message("Previous stage"))


def create_funnel_chart(table: pa.Table) -> Chart:
    """Plot the users who reached each funnel step, with those who bypassed it stacked beside them."""
    rows = table.to_pylist()
    step_names = [
        JoinedText([get_cell_text(table, "step", row["step"]), f"{row['people']:,} ({row['share'] or 0:.0%})"], "<br>")
        for row in rows
    ]
    reached_bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row["people"] for row in rows],
        "y": step_names,
        "marker": {"color": PRIMARY_COLOR},
        "hoverinfo": "skip",
    }
    traces = [reached_bars]
    bypassed_counts = [row["bypassed"] for row in rows]
    if any(bypassed_counts):
        captions = [
            ContextMessage("funnel", "{count:,} bypassed", count=count) if count else "" for count in bypassed_counts
        ]
        traces.append(reached_bars | {"x": bypassed_counts, "text": captions, "marker": {"color": GRID_COLOR}})
    chart = create_chart(traces, create_axis(USERS_AXIS_TITLE), create_axis() | _TOP_DOWN_CATEGORY_AXIS)
    chart["layout"]["barmode"] = "stack"
    return chart


def create_survival_chart(table: pa.Table) -> Chart:
    """Plot a Kaplan-Meier curve with its confidence band. Where a bound is undefined, the band follows the curve."""
    days = table["day"].to_pylist()
    band_edge = {"x": days, "mode": "lines", "hoverinfo": "skip", "line": {"shape": "hv", "width": 0}}
    lower_edge = band_edge | {"y": pc.coalesce(table["low"], table["share"]).to_pylist()}
    upper_edge = band_edge | {
        "y": pc.coalesce(table["high"], table["share"]).to_pylist(),
        "fill": "tonexty",
        "fillcolor": f"{PRIMARY_COLOR}33",  # The suffix is the alpha channel: 20% opacity.
    }
    curve = {
        "x": days,
        "y": table["share"].to_pylist(),
        "mode": "lines",
        "line": {"shape": "hv", "color": PRIMARY_COLOR},
        "hovertemplate": create_hover_template(Message("{rate} after day {day}", rate="%{y:.1%}", day="%{x}")),
    }
    traces = [lower_edge, upper_edge, curve]
    return create_chart(traces, create_axis(DAYS_SINCE_START_TITLE), create_axis() | _PERCENT_AXIS)


def create_grouped_survival_chart(tables: list[pa.Table | None], group_names: list[str]) -> Chart:
    """Plot one Kaplan-Meier curve for each group that has a table."""
    lines_by_name = {
        name: {"x": table["day"].to_pylist(), "y": table["share"].to_pylist(), "mode": "lines", "line": {"shape": "hv"}}
        for table, name in zip(tables, group_names, strict=True)
        if table
    }
    return create_multi_line_chart(lines_by_name, create_axis(DAYS_SINCE_START_TITLE), create_axis() | _PERCENT_AXIS)


def create_churn_point_chart(table: pa.Table, kind: str, x_title: str) -> Chart:
    """Plot the churn rate at each point of one `kind`, highlighting the point that lost the most users."""
    rows = table.filter(pc.field("kind") == kind).to_pylist()
    tooltip = Message(
        "{churned_count} of {user_count} users", churned_count="%{customdata[0]:,}", user_count="%{customdata[1]:,}"
    )
    bars = {
        "type": "bar",
        "x": [format_churn_point_range(table, row["point"]) for row in rows],
        "y": [row["share"] for row in rows],
        "customdata": [[row["lost"], row["people"]] for row in rows],
        "error_y": {
            "array": [row["high"] - row["share"] for row in rows],
            "arrayminus": [row["share"] - row["low"] for row in rows],
            "color": "#999",
            "thickness": 1,
        },
        "marker": {"color": [ACCENT_COLOR if row["most"] else PRIMARY_COLOR for row in rows]},
        "hovertemplate": create_hover_template(tooltip),
    }
    return create_chart([bars], create_axis(x_title) | _CATEGORY_AXIS, create_axis() | _PERCENT_AXIS)


def _build_matrix(
    values: dict[tuple[Any, Any], Any], row_keys: list[Any], column_keys: list[Any], default: object = None
) -> list[list[Any]]:
    def build_row(row_key: object) -> list[Any]:
        return [values.get((row_key, column_key), default) for column_key in column_keys]

    return [build_row(row_key) for row_key in row_keys]


def _create_heatmap(trace: Trace, x_title: str, y_title: str) -> Chart:
    style = {
        "type": "heatmap",
        "colorscale": _HEATMAP_COLOR_SCALE,
        "zmin": 0,
        "showscale": False,
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
        "textfont": {"color": "#1f2933"},
    }
    x_axis = create_axis(x_title) | _CATEGORY_AXIS
    y_axis = create_axis(y_title) | _TOP_DOWN_CATEGORY_AXIS
    chart = create_chart([trace | style], x_axis, y_axis)
    required_height = _HEATMAP_AXIS_HEIGHT_PIXELS + _HEATMAP_ROW_HEIGHT_PIXELS * len(trace["y"])
    chart["layout"]["height"] = max(CHART_HEIGHT_PIXELS, required_height)
    return chart
