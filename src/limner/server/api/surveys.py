"""The survey page for respondents, and the routes that return survey results."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cache
from http import HTTPStatus
from importlib.resources import files
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from limner.common.i18n import Interface, Message, Renderer
from limner.common.i18n.catalogs import negotiate_locale
from limner.common.i18n.templating import install_renderer
from limner.errors import NotFoundError
from limner.server.api.parameters import PathId
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.server.service_log import service_logger
from limner.storage.surveys import RATING_SCALE, SURVEY_QUESTIONS
from limner.workspace import Workspace

MAX_SURVEY_FORM_BYTES = 4096

_STYLESHEET = (files(__package__) / "templates" / "survey.css").read_text("utf-8")
_STYLESHEET_HASH = base64.b64encode(hashlib.sha256(_STYLESHEET.encode()).digest()).decode()
_PAGE_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLESHEET_HASH}'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Robots-Tag": "noindex, nofollow",
    "X-Content-Type-Options": "nosniff",
}
_IS_LIKED_BY_FORM_VALUE = {"like": True, "dislike": False}
_RATINGS_BY_FORM_VALUE = {str(rating): rating for rating in RATING_SCALE}
_QUESTION_TEXTS = {
    "relevance": Message("These picks match my interests."),
    "novelty": Message("They showed me something new."),
    "satisfaction": Message("Overall, I am satisfied with this list."),
}
_INCOMPLETE_MESSAGE = Message("Please answer all three questions below the list, and send again.")
_NOT_SAVED_MESSAGE = Message("We could not save your answers just now. Please send them again.")


class _SurveyView(StrEnum):
    """What the survey page shows. The template compares the values."""

    FORM = "form"
    COMPLETED = "completed"
    UNAVAILABLE = "unavailable"


def create_survey_router(workspace: Workspace) -> ResourceRouter:
    """Declare `/survey/TOKEN` and the routes under `/v1/surveys`."""
    router = ResourceRouter("surveys")
    surveys = workspace.surveys

    @router.declare_route(
        "GET HEAD POST",
        "/survey/{token:path}",
        name="survey_page",
        key_scope=None,  # The token in the link authenticates the respondent.
        parameter_pattern=".*",
        max_form_bytes=MAX_SURVEY_FORM_BYTES,
        include_in_schema=False,
    )
    def serve_survey_page(token: str, request: Request) -> Response:
        locale = negotiate_locale(request.headers.get("accept-language", ""), request.query_params.get("lang"))
        questionnaire = surveys.sheet(token)
        if questionnaire is None:
            return _render_page(locale, _SurveyView.UNAVAILABLE, HTTPStatus.NOT_FOUND)
        if questionnaire.answered:
            return _render_page(locale, _SurveyView.COMPLETED)
        form = dict(parse_qsl(request.scope["body"].decode("latin-1")))

        def render_form(status: HTTPStatus, error_message: str | None) -> Response:
            return _render_page(locale, _SurveyView.FORM, status, questionnaire.titles, form, error_message)

        if request.method != "POST":
            return render_form(HTTPStatus.OK, error_message=None)
        ratings = _parse_ratings(form)
        if len(ratings) < len(SURVEY_QUESTIONS):
            return render_form(HTTPStatus.UNPROCESSABLE_ENTITY, _INCOMPLETE_MESSAGE)
        try:
            surveys.answer(token, ratings, _parse_item_feedback(form, len(questionnaire.titles)))
        except NotFoundError:
            return _render_page(locale, _SurveyView.UNAVAILABLE, HTTPStatus.NOT_FOUND)
        except OSError as error:
            service_logger.error("A survey response could not be stored: %s", error)
            return render_form(HTTPStatus.SERVICE_UNAVAILABLE, _NOT_SAVED_MESSAGE)
        return _render_page(locale, _SurveyView.COMPLETED)

    @router.declare_route("GET", "/v1/surveys", name="all_surveys", key_scope=KeyScope.ADMIN)
    def list_surveys() -> Response:
        """Return all surveys, with their numbers of invitations and responses."""
        return build_json_response(surveys.all())

    @router.declare_route("GET", "/v1/surveys/{name}", name="survey_results", key_scope=KeyScope.ADMIN)
    def get_survey_results(name: PathId) -> Response:
        """Return a survey's results by arm, by stratum and by both, with 95% confidence intervals."""
        return build_json_response(surveys.results(name))

    return router


def _parse_ratings(form: Mapping[str, str]) -> dict[str, int]:
    """Return the valid ratings in a submitted form, by question."""
    return {
        question: _RATINGS_BY_FORM_VALUE[form[question]]
        for question in SURVEY_QUESTIONS
        if form.get(question) in _RATINGS_BY_FORM_VALUE
    }


def _parse_item_feedback(form: Mapping[str, str], item_count: int) -> dict[int, bool]:
    """Return whether the respondent likes each item that they marked, by position."""
    form_values = (form.get(f"item{position}", "") for position in range(item_count))
    return {
        position: _IS_LIKED_BY_FORM_VALUE[value]
        for position, value in enumerate(form_values)
        if value in _IS_LIKED_BY_FORM_VALUE
    }


def _render_page(
    locale: str,
    view: _SurveyView,
    status: HTTPStatus = HTTPStatus.OK,
    item_titles: Sequence[str] = (),
    form: Mapping[str, str] | None = None,
    error_message: str | None = None,
) -> Response:
    page = _load_template(locale).render(view=view, item_titles=item_titles, form=form, error_message=error_message)
    return HTMLResponse(page, status.value, _PAGE_HEADERS)


@cache
def _load_template(locale: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    install_renderer(environment, Renderer(locale, Interface.HTTP))
    template_globals = {
        "stylesheet": Markup(_STYLESHEET),
        "questions": {question: _QUESTION_TEXTS[question] for question in SURVEY_QUESTIONS},
        "rating_values": list(_RATINGS_BY_FORM_VALUE),
    }
    return environment.get_template("survey.html", globals=template_globals)
