"""The Overview page: key metrics and charts of the whole workspace."""

import pyarrow as pa
import pyarrow.compute as pc
from starlette.responses import Response

from limner.analytics.summaries import NOMINAL_DAYS_PER_MONTH, SalesTotals
from limner.common.i18n import ContextMessage, Message
from limner.common.time_units import DAYS_PER_WEEK
from limner.server.console.page_request import PageRequest, register_page
from limner.server.console.pages.labels import load_distribution
from limner.workspace import Workspace

_POPULAR_ROW_COUNT = 8
_FREQUENCY_TITLES_BY_PERIOD_DAYS = {
    1: ContextMessage("chart frequency", "Daily"),
    DAYS_PER_WEEK: ContextMessage("chart frequency", "Weekly"),
    NOMINAL_DAYS_PER_MONTH: ContextMessage("chart frequency", "Monthly"),
}


@register_page("/")
def show_overview(request: PageRequest) -> Response:
    """Show the console's home page."""
    workspace = request.workspace
    return request.render_page(
        "overview.html",
        manifest=workspace.manifest,
        metrics_section=request.load_cached_section("metrics", lambda: _compute_key_metrics(workspace)),
        activity_section=request.load_cached_section("activity", workspace.activity),
        lifecycle_section=load_distribution(request, "lifecycle"),
        popularity_section=request.load_section(lambda: _build_popularity_tables(workspace)),
        long_tail_section=request.load_cached_section("long tails", workspace.long_tails),
        frequency_titles=_FREQUENCY_TITLES_BY_PERIOD_DAYS,
    )


def _compute_key_metrics(workspace: Workspace) -> tuple[list[tuple[str, float | None]], SalesTotals]:
    """Return each metric's title and value, which is None if the log lacks its inputs, and the sales totals."""
    users = workspace.labels(names=["events_30d"])
    sales = workspace.compute_sales_totals()
    metrics: list[tuple[str, float | None]] = [
        (ContextMessage("count", "Users"), len(users)),
        (Message("30-day active users"), pc.sum(pc.greater(users["events_30d"], 0)).as_py()),
        (ContextMessage("count", "Events"), workspace.manifest.event_count),
        (ContextMessage("count", "Items"), workspace.manifest.item_count),
        (ContextMessage("count", "Orders"), sales.order_count),
        (Message("Net spend"), None if sales.net_amount is None else round(sales.net_amount)),
    ]
    return metrics, sales


def _build_popularity_tables(workspace: Workspace) -> dict[str, pa.Table]:
    return {
        "item_table": workspace.hot(_POPULAR_ROW_COUNT),
        "topic_table": workspace.hot(_POPULAR_ROW_COUNT, topics=True),
    }
