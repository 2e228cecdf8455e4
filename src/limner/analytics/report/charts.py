"""Builds charts as plain Plotly JSON.

Labels are `Text` until `render_chart_text` renders them. Plotly interprets some HTML in labels, so text from a log may
appear only as a line name, which `create_multi_line_chart` escapes.
"""

import html
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from limner.common.i18n import ContextMessage, Message, Renderer, Text
from limner.common.i18n.messages import JoinedText
from limner.common.time_units import SECONDS_PER_DAY
from limner.evaluation.long_tail import DegreeDistribution
from limner.evaluation.statistics import ActivityBin

Chart = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]

PRIMARY_COLOR = "#31587a"
ACCENT_COLOR = "#c8553d"
GRID_COLOR = "#e8e4dc"
CHART_HEIGHT_PIXELS = 240
USERS_AXIS_TITLE = ContextMessage("count", "Users")

_ITEMS_AXIS_TITLE = ContextMessage("count", "Items")
_ITEMS_PER_USER_AXIS_TITLE = Message("Items per user")
_LINE_COLORS = (PRIMARY_COLOR, ACCENT_COLOR, "#3d8f6b", "#c79a2b", "#7d5ba6", "#4aa3c7", "#8a8f98", "#b5577f")
_FONT_FAMILY = '-apple-system, BlinkMacSystemFont, "Segoe UI", Roboto, Arial, "Noto Sans CJK SC", sans-serif'
_TRANSPARENT = "rgba(0,0,0,0)"
_MULTI_LINE_CHART_HEIGHT_PIXELS = 300
_MAX_LINE_NAME_LENGTH = 60
_MAX_HISTOGRAM_EDGES = 12
_HISTOGRAM_DECADE_COUNT = 15
_HISTOGRAM_EDGE_CANDIDATES = np.outer(10 ** np.arange(_HISTOGRAM_DECADE_COUNT), [1, 2, 5]).ravel()
_MIN_FIRST_BIN_FRACTION = 0.02
_FOUR_WEEKS_MS = 28 * SECONDS_PER_DAY * 1000
_DATE_TICK_FORMATS = [
    {"dtickrange": [None, _FOUR_WEEKS_MS], "value": "%m-%d"},
    {"dtickrange": ["M1", "M6"], "value": "%Y-%m"},
    {"dtickrange": ["M12", None], "value": "%Y"},
]


def create_user_activity_chart(distribution: DegreeDistribution) -> Chart:
    """Plot the number of users against their number of items, on log-log axes."""
    tooltip = Message("{user_count} users have {item_count} items", user_count="%{y:,}", item_count="%{x:,}")
    return _create_long_tail_chart(distribution, _ITEMS_PER_USER_AXIS_TITLE, USERS_AXIS_TITLE, tooltip)


def create_item_popularity_chart(distribution: DegreeDistribution) -> Chart:
    """Plot the number of items against their number of users, on log-log axes."""
    tooltip = Message("{item_count} items have {user_count} users", item_count="%{y:,}", user_count="%{x:,}")
    return _create_long_tail_chart(distribution, Message("Users per item"), _ITEMS_AXIS_TITLE, tooltip)


def create_activity_popularity_chart(activity_bins: list[ActivityBin]) -> Chart:
    """Plot the mean popularity of a user's items against the user's number of items."""
    tooltip = Message(
        "{user_count} users; their items have {popularity} users on average",
        user_count="%{customdata:,}",
        popularity="%{y:,.1f}",
    )
    line = {
        "x": [_format_bin_range(activity_bin) for activity_bin in activity_bins],
        "y": [activity_bin.popularity for activity_bin in activity_bins],
        "customdata": [activity_bin.users for activity_bin in activity_bins],
        "line": {"color": PRIMARY_COLOR},
        "hovertemplate": create_hover_template(tooltip),
    }
    x_axis = create_axis(_ITEMS_PER_USER_AXIS_TITLE) | {"type": "category"}
    y_axis = create_axis(Message("Mean users per item")) | {"rangemode": "tozero"}
    return create_chart([line], x_axis, y_axis)


def create_histogram(column: pa.ChunkedArray) -> Chart:
    """Plot the number of users by a numeric label. Most labels are long-tailed, so bin edges run 1, 2, 5, 10, 20."""
    values = np.asarray(column.drop_null())
    edges = _HISTOGRAM_EDGE_CANDIDATES
    edges = edges[(edges > values.min()) & (edges <= values.max())]
    edges = edges[edges >= np.quantile(values, _MIN_FIRST_BIN_FRACTION)][-_MAX_HISTOGRAM_EDGES:]
    user_counts = np.bincount(np.searchsorted(edges, values, side="right"), minlength=len(edges) + 1)
    first_bin_name = f"< {_abbreviate_number(edges[0])}" if len(edges) else Message("All")
    bars = {
        "type": "bar",
        "x": [first_bin_name, *(f"{_abbreviate_number(edge)}+" for edge in edges)],
        "y": user_counts.tolist(),
        "marker": {"color": PRIMARY_COLOR},
        "hovertemplate": create_hover_template(Message("{user_count} users", user_count="%{y:,}")),
    }
    x_axis = create_axis() | {"type": "category", "tickangle": -45, "showgrid": False}
    return create_chart([bars], x_axis, create_axis(USERS_AXIS_TITLE))


def create_time_series_chart(activity: pa.Table, column_name: str) -> Chart:
    """Plot one column of the result of `compute_activity_by_period`."""
    line = {
        "x": activity["first_day"].cast(pa.string()).to_pylist(),
        "y": activity[column_name].to_pylist(),
        "mode": "lines" if len(activity) > 1 else "markers",
        "fill": "tozeroy",
        "fillcolor": f"{PRIMARY_COLOR}1c",  # The suffix is the alpha channel: 11% opacity.
        "line": {"color": PRIMARY_COLOR},
        "hovertemplate": create_hover_template("%{x}: %{y:,.0f}"),
    }
    x_axis = create_axis() | {
        "type": "date",
        "tickformatstops": _DATE_TICK_FORMATS,
        "hoverformat": "%Y-%m-%d",
        "nticks": 5,
        "showgrid": False,
    }
    return create_chart([line], x_axis, create_axis() | {"rangemode": "tozero"})


def create_metric_curves_chart(evaluation: pa.Table, metric: str) -> Chart:
    """Plot `metric` against the list length, with one line per model of an evaluation."""
    lines_by_model: dict[str, Trace] = {}
    for row in evaluation.to_pylist():
        line = lines_by_model.setdefault(row["model"], {"x": [], "y": []})
        line["x"].append(row["n"])
        line["y"].append(row[metric])
    y_axis = create_axis() | {"tickformat": ".1%", "rangemode": "tozero"}
    return create_multi_line_chart(lines_by_model, create_axis(Message("List length")), y_axis)


def create_multi_line_chart(lines_by_name: Mapping[str, Trace], x_axis: Axis, y_axis: Axis) -> Chart:
    """Return a chart with a legend. Names must be rendered already; they are truncated and HTML-escaped."""
    traces = [
        line | {"name": html.escape(name[:_MAX_LINE_NAME_LENGTH], quote=False)} for name, line in lines_by_name.items()
    ]
    chart = create_chart(traces, x_axis, y_axis)
    chart["layout"] |= {
        "showlegend": True,
        "colorway": _LINE_COLORS,
        "height": _MULTI_LINE_CHART_HEIGHT_PIXELS,
        "hovermode": "x unified",
        "hoverlabel": {"namelength": -1},  # -1 disables truncation.
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02},
    }
    return chart


def create_chart(traces: list[Any], x_axis: Axis, y_axis: Axis) -> Chart:
    """Return a chart in the common style, without a legend or a toolbar."""
    layout = {
        "xaxis": x_axis,
        "yaxis": y_axis,
        "height": CHART_HEIGHT_PIXELS,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "showlegend": False,
        "font": {"family": _FONT_FAMILY, "size": 12, "color": "#555"},
        "paper_bgcolor": _TRANSPARENT,
        "plot_bgcolor": _TRANSPARENT,
    }
    return {"data": traces, "layout": layout, "config": {"displayModeBar": False, "responsive": True}}


def create_axis(title: str = "") -> Axis:
    """Return a linear axis that cannot be zoomed."""
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": GRID_COLOR,
        "zeroline": False,
        "automargin": True,
        "fixedrange": True,
        "ticklabelstandoff": 4,
    }


def create_hover_template(tooltip: str) -> Text:
    """Return a Plotly hover template that shows `tooltip` and hides the secondary box with the trace name."""
    return JoinedText([tooltip, "<extra></extra>"], "")


def render_chart_text(value: Any, renderer: Renderer) -> Any:
    """Return a copy of a chart, or of a value within one, in which `renderer` has rendered every `Text`."""
    if isinstance(value, dict):
        return {key: render_chart_text(element, renderer) for key, element in value.items()}
    if isinstance(value, list):
        return [render_chart_text(element, renderer) for element in value]
    return renderer.render(value)


def _create_long_tail_chart(distribution: DegreeDistribution, x_title: str, y_title: str, tooltip: str) -> Chart:
    points = {
        "x": distribution.values,
        "y": distribution.counts,
        "mode": "markers",
        "marker": {"color": PRIMARY_COLOR, "size": 5, "opacity": 0.6},
        "hovertemplate": create_hover_template(tooltip),
    }
    traces: list[Trace] = [points]
    if fit := distribution.power_law:
        # The fitted line ends where it predicts a count of 0.5, or at the largest observed value.
        end = min(distribution.maximum, fit.start * max(2 * fit.count_at_start, 2) ** (1 / fit.exponent))
        count_at_end = fit.count_at_start * (end / fit.start) ** -fit.exponent
        traces.append(
            {
                "x": [fit.start, end],
                "y": [fit.count_at_start, count_at_end],
                "mode": "lines",
                "line": {"color": ACCENT_COLOR},
                "hoverinfo": "skip",
            }
        )
    log_scale = {"type": "log", "dtick": 1}
    return create_chart(traces, create_axis(x_title) | log_scale, create_axis(y_title) | log_scale)


def _format_bin_range(activity_bin: ActivityBin) -> str:
    if activity_bin.min_item_count == activity_bin.max_item_count:
        return f"{activity_bin.min_item_count:,}"
    return f"{activity_bin.min_item_count:,}–{activity_bin.max_item_count:,}"


def _abbreviate_number(number: int) -> str:
    for unit, suffix in ((1_000_000, "M"), (1_000, "k")):
        if number >= unit:
            return f"{number // unit}{suffix}"
    return str(number)
