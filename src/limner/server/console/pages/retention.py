"""The Retention page: cohorts, funnels, the win-back list and the backtests of predictions."""

from starlette.responses import Response

from limner.analytics.spreadsheet import format_user_spreadsheet
from limner.server.console.page_request import PageRequest, PageSection, register_action, register_page

_PREVIEWED_WIN_BACK_USERS = 25


@register_page("/retention")
def show_retention(request: PageRequest) -> Response:
    """Show the tab `view` for the audience `rule`, broken down by the label `by`."""
    view = request.get_text("view", "overview")
    rule = request.get_text("rule", "everyone")
    breakdown_label = request.get_text("by") or None
    return request.render_page(
        "retention.html",
        view=view,
        rule=rule,
        breakdown_label=breakdown_label,
        saved_audiences=request.workspace.saved_audiences(),
        attributes=request.workspace.attributes(),
        view_section=_load_view(request, view, rule, breakdown_label),
    )


@register_action("/retention/export")
def export_win_back_list(request: PageRequest) -> Response:
    """Download the win-back list. An Excel file is localized and formatted for reading."""
    workspace = request.workspace
    limit = request.get_integer("n") or None
    users = workspace.win_back(request.get_text("rule", "everyone"), limit, reveal=request.get_flag("reveal"))
    if request.get_text("format") == "xlsx":
        users = format_user_spreadsheet(users, workspace.entries(), request.locale)
    return request.create_download(users, "win-back")


def _load_view(request: PageRequest, view: str, rule: str, breakdown_label: str | None) -> PageSection[object]:
    workspace = request.workspace
    if view == "cards":
        return PageSection(workspace.cards())
    if view == "win-back":
        return request.load_cached_section((view, rule), lambda: workspace.win_back(rule, _PREVIEWED_WIN_BACK_USERS))
    if view == "funnel":
        steps = tuple(request.get_list("step"))
        window_days = request.get_integer("window") or None
        return request.load_cached_section(
            (view, rule, breakdown_label, steps, window_days),
            lambda: workspace.retention(rule, breakdown_label).funnel(steps, window_days),
        )
    return request.load_cached_section(
        ("retention", rule, breakdown_label), lambda: workspace.retention(rule, breakdown_label).overview()
    )
