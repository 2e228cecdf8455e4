"""The console's ASGI application: static files, sign-in, CSRF protection and dispatch to page handlers."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from importlib.resources import files
from pathlib import Path
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route

from limner.analytics.report.templating import PLOTLY_SCRIPT_PATH
from limner.common.i18n import Message
from limner.common.i18n.catalogs import LOCALES, negotiate_locale
from limner.common.time_units import SECONDS_PER_DAY
from limner.errors import LimnerError, NotFoundError
from limner.server.console import pages  # noqa: F401 - Importing the pages registers their handlers.
from limner.server.console.authentication import (
    CONSOLE_PATH_PREFIX,
    FORM_TOO_LARGE_MESSAGE,
    MAX_FORM_BYTES,
    MAX_UPLOAD_BYTES,
    UPLOAD_TOO_LARGE_MESSAGE,
    ConsoleSession,
    SessionStore,
)
from limner.server.console.background_tasks import INTERNAL_ERROR_MESSAGE, BackgroundTaskManager
from limner.server.console.page_request import PAGE_HANDLERS, PageRequest, redirect_to
from limner.server.console.rendering import get_template_environment
from limner.server.console.uploads import MAX_UPLOAD_FILES, UploadStore
from limner.server.service_log import service_logger
from limner.workspace import Workspace

_STATIC_FILES = {
    "/static/report.css": files("limner.analytics.report") / "templates" / "report.css",
    "/static/plotly.js": PLOTLY_SCRIPT_PATH,
    **{f"/static/{file.name}": file for file in (files(__package__) / "static").iterdir()},
}
# Plotly adds an empty <style> element and fills it from JavaScript, which needs no further permission.
_EMPTY_STYLE_HASH = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE_HASH}; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_PAGE_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_STATIC_FILE_HEADERS = _PAGE_HEADERS | {"Cache-Control": "max-age=3600"}
_ERASURE_POLL_INTERVAL_SECONDS = 0.5
_LOCALE_PARAMETER = "lang"
_LOCALE_COOKIE_NAME = "limner-language"
_LOCALE_COOKIE_TTL_SECONDS = 365 * SECONDS_PER_DAY
_MAX_FORM_FIELDS = 5000
_SIGN_IN_PATH = "/sign-in"
_CONSOLE_URL_PATTERN = re.compile(rf"{CONSOLE_PATH_PREFIX}/[\w/-]*(\?[!-~]*)?")


class ConsoleApplication:
    """Serves the console of one workspace.

    Args:
        workspace: The workspace to show and change.
        is_admin_key: Returns whether a key that a user entered is the service's admin key.
    """

    def __init__(self, workspace: Workspace, is_admin_key: Callable[[str], bool]) -> None:
        self._workspace = workspace
        self._is_admin_key = is_admin_key
        self._sessions = SessionStore(workspace.path)
        self._tasks = BackgroundTaskManager()
        self._uploads = UploadStore(workspace.path)

    @asynccontextmanager
    async def manage_lifespan(self, _: Starlette) -> AsyncIterator[None]:
        """Poll for erasures while the application runs, and release its resources at shutdown."""
        polling_task = asyncio.create_task(self._poll_erasures())
        yield
        polling_task.cancel()
        self._tasks.close()
        self._uploads.close()

    async def handle_request(self, http_request: Request) -> Response:
        """Return a static file or a page. Any exception becomes an error page."""
        path = http_request.scope["path"].removeprefix(CONSOLE_PATH_PREFIX) or "/"
        if path in _STATIC_FILES:
            return FileResponse(Path(str(_STATIC_FILES[path])), headers=_STATIC_FILE_HEADERS)
        request = self._create_page_request(http_request, path)
        try:
            response = await self._authorize_and_dispatch(http_request, request)
        except Exception as error:
            status_code, description = _describe_error(error)
            response = await run_in_threadpool(request.render_page, "error.html", status_code, error=description)
        finally:
            await http_request.close()
        if http_request.query_params.get(_LOCALE_PARAMETER):
            _set_cookie(http_request, response, _LOCALE_COOKIE_NAME, request.locale, _LOCALE_COOKIE_TTL_SECONDS)
        response.headers.update(_PAGE_HEADERS)
        return response

    def _create_page_request(self, http_request: Request, path: str) -> PageRequest:
        locale = negotiate_locale(
            http_request.headers.get("accept-language", ""),
            http_request.query_params.get(_LOCALE_PARAMETER),
            http_request.cookies.get(_LOCALE_COOKIE_NAME),
        )
        query = [(name, value) for name, value in http_request.query_params.multi_items() if name != _LOCALE_PARAMETER]
        return PageRequest(
            workspace=self._workspace,
            tasks=self._tasks,
            uploads=self._uploads,
            locale=locale,
            path=path,
            parameters=ImmutableMultiDict[str, Any](query),
            is_post=http_request.method == "POST",
        )

    async def _poll_erasures(self) -> None:
        """Delete uploads after an erasure, which another process may start.

        A running import keeps its file, because it omits erased users by itself.
        """
        while True:
            await asyncio.sleep(_ERASURE_POLL_INTERVAL_SECONDS)
            if not self._tasks.is_job_running:
                with suppress(OSError):  # The next poll retries.
                    await run_in_threadpool(self._uploads.delete_uploads_predating_erasure)

    async def _authorize_and_dispatch(self, http_request: Request, request: PageRequest) -> Response:
        session_id = http_request.cookies.get(self._sessions.cookie_name)
        session = self._sessions.find_session(session_id)
        is_sign_in = request.path == _SIGN_IN_PATH
        if request.is_post:
            _require_same_origin(http_request)
            if session or is_sign_in:
                request.parameters = await _read_form(http_request, is_upload=request.path == "/import/upload")
        if is_sign_in or session is None:
            return self._sign_in(http_request, request)

        request.csrf_token = session.csrf_token
        if request.is_post:
            _require_csrf_token(request, session)
            if request.path == "/sign-out":
                self._sessions.delete_session(session_id)
                return redirect_to(_SIGN_IN_PATH)
        handler = PAGE_HANDLERS.get(("POST" if request.is_post else "GET", request.path))
        if handler is None:
            raise NotFoundError(Message("This page does not exist."))
        if not request.path.startswith("/import") and not self._workspace.is_built:
            return redirect_to("/import")
        return await run_in_threadpool(handler, request)

    def _sign_in(self, http_request: Request, request: PageRequest) -> Response:
        """Start a session if the request has a valid link token or admin key, and otherwise show the sign-in form."""
        next_url = _get_url_after_sign_in(request)
        if request.path != _SIGN_IN_PATH:
            return request.render_page("sign_in.html", HTTPStatus.UNAUTHORIZED, next_url=next_url, error=None)
        credential = request.get_text("key" if request.is_post else "token")
        if not credential:
            return request.render_page("sign_in.html", next_url=next_url, error=None)
        if request.is_post:
            is_valid = self._is_admin_key(credential)
            error = Message("The admin key is incorrect.")
        else:
            is_valid = self._sessions.is_valid_link_token(credential)
            error = Message("This sign-in link has expired.")
        if not is_valid:
            return request.render_page("sign_in.html", HTTPStatus.UNAUTHORIZED, next_url=next_url, error=error)
        response = RedirectResponse(next_url, HTTPStatus.SEE_OTHER)
        _set_cookie(
            http_request, response, self._sessions.cookie_name, self._sessions.create_session(), ttl_seconds=None
        )
        return response


def create_console_app(workspace: Workspace, is_admin_key: Callable[[str], bool]) -> Starlette:
    """Return the ASGI application of a `ConsoleApplication` with these arguments."""
    console = ConsoleApplication(workspace, is_admin_key)
    routes = [Route("/{path:path}", console.handle_request, methods=["GET", "POST"])]
    return Starlette(routes=routes, lifespan=console.manage_lifespan)


def warm_up_console(workspace: Workspace) -> None:
    """Load the recommendation service and compile the templates, so that the first request is not slow."""
    with suppress(LimnerError, OSError):
        workspace.live()
    for locale in LOCALES:
        environment = get_template_environment(locale)
        for template_path in (files(__package__) / "templates").iterdir():
            environment.get_template(template_path.name)


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the text of the error page. An unexpected error is logged and not shown."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, NotFoundError):
        return HTTPStatus.NOT_FOUND, error.description
    if isinstance(error, LimnerError):
        return HTTPStatus.BAD_REQUEST, error.description
    if isinstance(error, OSError):
        return HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    service_logger.error("A console page failed.", exc_info=error)
    return HTTPStatus.INTERNAL_SERVER_ERROR, INTERNAL_ERROR_MESSAGE


def _require_same_origin(http_request: Request) -> None:
    if http_request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(HTTPStatus.FORBIDDEN, Message("Changes must be submitted from the console's own pages."))


def _require_csrf_token(request: PageRequest, session: ConsoleSession) -> None:
    submitted_token = request.get_text("csrf_token").encode(errors="replace")
    if not hmac.compare_digest(submitted_token, session.csrf_token.encode()):
        message = Message("This form has expired. Go back, reload the page, and submit it again.")
        raise HTTPException(HTTPStatus.FORBIDDEN, message)


def _get_url_after_sign_in(request: PageRequest) -> str:
    """Return the page that the user asked for, or the home page. It is never a URL outside the console."""
    if request.path == _SIGN_IN_PATH:
        url = request.get_text("next")
    else:
        url = "" if request.is_post else request.build_current_url()
    return url if _CONSOLE_URL_PATTERN.fullmatch(url) else f"{CONSOLE_PATH_PREFIX}/"


async def _read_form(http_request: Request, is_upload: bool) -> ImmutableMultiDict[str, Any]:
    """Parse the request body. Checking Content-Length bounds its size, because the server reads no more than that."""
    headers = http_request.headers
    if "content-length" not in headers or "transfer-encoding" in headers:
        raise HTTPException(HTTPStatus.LENGTH_REQUIRED, Message("A form request must have a Content-Length header."))
    max_body_bytes = MAX_FORM_BYTES + MAX_UPLOAD_BYTES if is_upload else MAX_FORM_BYTES
    if int(headers["content-length"]) > max_body_bytes:
        message = UPLOAD_TOO_LARGE_MESSAGE if is_upload else FORM_TOO_LARGE_MESSAGE
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    try:
        return await http_request.form(max_files=MAX_UPLOAD_FILES if is_upload else 0, max_fields=_MAX_FORM_FIELDS)
    except (ClientDisconnect, FormParserError, HTTPException):
        message = Message("The form data is incomplete or malformed. Submit it again.")
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None


def _set_cookie(http_request: Request, response: Response, name: str, value: str, ttl_seconds: int | None) -> None:
    """Set a cookie with `SameSite=Lax`, so that a shared URL opens signed in. That is safe as no GET changes data."""
    is_secure = "https" in (http_request.url.scheme, http_request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        name, value, ttl_seconds, path=CONSOLE_PATH_PREFIX, secure=is_secure, httponly=True, samesite="lax"
    )
