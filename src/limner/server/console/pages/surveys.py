"""The survey pages: creating a survey, showing its results, and closing it."""

from starlette.responses import Response

from limner.experiments.surveys.strata import UNKNOWN_STRATUM
from limner.server.console.page_request import PageRequest, redirect_to, register_action, register_page

DEFAULT_SAMPLE_SIZE = 200
DEFAULT_DURATION_DAYS = 14

_RESULT_TTL_SECONDS = 2  # Answers change a result without changing the workspace version.


@register_page("/experiments/survey")
def show_survey(request: PageRequest) -> Response:
    """Show the results of the survey `name`."""
    manager = request.workspace.surveys
    name = request.get_text("name")
    survey = manager.get(name)
    results_section = request.load_cached_section(
        ("survey", repr(survey)), lambda: manager.results(name), _RESULT_TTL_SECONDS
    )
    return request.render_page(
        "survey.html", survey=survey, results_section=results_section, unknown_stratum=UNKNOWN_STRATUM
    )


@register_action("/experiments/survey/draw")
def create_survey(request: PageRequest) -> Response:
    """Draw a sample and download its links."""
    name = request.get_text("name")
    links = request.workspace.surveys.draw(
        name,
        int(request.get_entered_number("n", DEFAULT_SAMPLE_SIZE)),
        by=request.get_text("by") or None,
        audience=request.get_text("rule", "everyone"),
        arms=request.get_list("arm"),
        days=request.get_entered_number("days", DEFAULT_DURATION_DAYS),
        address=request.get_text("address"),
        reveal=request.get_flag("reveal"),
    )
    return request.create_download(links, name)


@register_action("/experiments/survey/links")
def export_survey_links(request: PageRequest) -> Response:
    """Download the links of an open survey again."""
    name = request.get_text("name")
    links = request.workspace.surveys.links(name, reveal=request.get_flag("reveal"))
    return request.create_download(links, name)


@register_action("/experiments/survey/close")
def close_survey(request: PageRequest) -> Response:
    """Close a survey, which disables its links."""
    request.workspace.surveys.close(request.get_text("name"))
    return redirect_to("/experiments")
