"""The request object that page handlers receive, and the registry of those handlers."""

import math
import time
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import pyarrow as pa
from starlette.background import BackgroundTask
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response

from limner.common.formatting import format_value
from limner.common.i18n import Message
from limner.errors import InvalidParameterError, LimnerError
from limner.io.export import export
from limner.server.console.background_tasks import BackgroundTaskManager
from limner.server.console.display_names import DisplayNames
from limner.server.console.rendering import build_url, get_template_environment
from limner.server.console.uploads import UploadStore
from limner.workspace import Workspace

T = TypeVar("T")

_SECTION_TIMEOUT_SECONDS = 0.12  # From the start of the request. Sections that take longer are loaded by polling.
_MAX_NUMERIC_PARAMETER = 1e9
_MAX_QUOTED_VALUE_LENGTH = 30


@dataclass(frozen=True)
class PageSection(Generic[T]):
    """The data of one section of a page, which can fail or be loading without affecting the other sections.

    Attributes:
        value: The result of the section's query.
        error: The description of the query's failure.
        is_loading: Whether the query is still running. The browser then polls the page until it has finished.
    """

    value: T | None = None
    error: str | None = None
    is_loading: bool = False


@dataclass
class PageRequest:
    """One request to the console, with the services that its handler and template need.

    Attributes:
        path: The URL path without the console's prefix.
        parameters: The query parameters of a GET request, or the form fields of a POST request.
        is_post: Whether the method is POST, which changes data. Only a GET request has a URL that can be shared.
        csrf_token: The CSRF token of the session, or "" if the user is not signed in.
    """

    workspace: Workspace
    tasks: BackgroundTaskManager
    uploads: UploadStore
    locale: str
    path: str
    parameters: ImmutableMultiDict[str, Any]
    is_post: bool
    csrf_token: str = ""
    started_at_seconds: float = field(default_factory=time.monotonic)

    @cached_property
    def names(self) -> DisplayNames:
        """The display names in this request's locale."""
        return DisplayNames(self.workspace, self.locale)

    def get_text(self, name: str, default: str = "") -> str:
        """Return the parameter `name` without surrounding whitespace, or `default` if it is missing or empty."""
        return _clean_parameter(self.parameters.get(name, "")) or default

    def get_list(self, name: str) -> list[str]:
        """Return the non-empty values of the repeated parameter `name`."""
        values = map(_clean_parameter, self.parameters.getlist(name))
        return [value for value in values if value]

    def get_flag(self, name: str) -> bool:
        """Return whether the checkbox `name` is checked."""
        return bool(self.get_text(name))

    def get_number(self, name: str, default: float = 0, maximum: float = _MAX_NUMERIC_PARAMETER) -> float:
        """Return the parameter `name` as a number.

        Raises:
            InvalidParameterError: If it is not a number from 0 to `maximum`.
        """
        raw_value = self.get_text(name)
        try:
            number = float(raw_value or default)
        except ValueError:
            number = math.nan
        if not 0 <= number <= maximum:
            message = Message(
                '"{value}" is not a number from 0 to {maximum:,.0f}.',
                value=raw_value[:_MAX_QUOTED_VALUE_LENGTH],
                maximum=maximum,
            )
            raise InvalidParameterError(message, parameter=name, value=raw_value)
        return number

    def get_entered_number(self, name: str, default: float, maximum: float = _MAX_NUMERIC_PARAMETER) -> float:
        """Return the parameter `name` as `get_number` does, but reject a field that was submitted empty."""
        if name in self.parameters and not self.get_text(name):
            raise InvalidParameterError(Message("A number is missing. Fill in the empty field."), parameter=name)
        return self.get_number(name, default, maximum)

    def get_integer(self, name: str, default: int = 0, maximum: float = _MAX_NUMERIC_PARAMETER) -> int:
        """Return the parameter `name` as `get_number` does, rounded down."""
        return int(self.get_number(name, default, maximum))

    def load_section(self, query: Callable[[], T]) -> PageSection[T]:
        """Run a fast query now. A `LimnerError` becomes the section's error instead of failing the page."""
        try:
            return PageSection(query())
        except LimnerError as error:
            return PageSection(error=error.description)

    def load_cached_section(
        self, key: Hashable, query: Callable[[], T], ttl_seconds: float = math.inf
    ) -> PageSection[T]:
        """Run a possibly slow query in the background, and return a loading section if it does not finish in time.

        Args:
            key: The cache key. It must include everything that the query depends on, apart from the workspace.
            query: Computes the section's value.
            ttl_seconds: How long to cache the result. A change to the workspace always invalidates it.
        """
        future = self.tasks.submit_cached(self._workspace_version, key, query, ttl_seconds)
        remaining_seconds = self.started_at_seconds + _SECTION_TIMEOUT_SECONDS - time.monotonic()
        wait([future], timeout=max(remaining_seconds, 0))
        return self.load_section(future.result) if future.done() else PageSection(is_loading=True)

    def format_local_time(self, timestamp: datetime) -> str:
        """Format `timestamp` in the workspace's time zone."""
        return format_value(timestamp.astimezone(ZoneInfo(self.workspace.timezone)))

    def build_current_url(self, /, **overrides: object) -> str:
        """Return the URL of this page with some query parameters replaced. An override of None removes one."""
        query = {name: self.parameters.getlist(name) for name in self.parameters}
        return build_url(self.path, **(query | overrides))

    def render_page(self, template_name: str, status_code: int = HTTPStatus.OK, /, **variables: object) -> Response:
        """Render a template with `variables`, this request as `request`, and its display names as `names`."""
        template = get_template_environment(self.locale).get_template(template_name)
        return HTMLResponse(template.render(variables, request=self, names=self.names), status_code)

    def create_download(self, table: pa.Table, file_stem: str) -> Response:
        """Return `table` as an attachment: Excel if the parameter `format` is "xlsx", and otherwise CSV."""
        suffix = ".xlsx" if self.get_text("format") == "xlsx" else ".csv"
        directory = TemporaryDirectory()
        path = Path(directory.name, f"table{suffix}")
        export(table, path)
        return FileResponse(path, filename=file_stem + suffix, background=BackgroundTask(directory.cleanup))

    @cached_property
    def _workspace_version(self) -> Hashable:
        return self.workspace.version


PageHandler = Callable[[PageRequest], Response]

PAGE_HANDLERS: dict[tuple[str, str], PageHandler] = {}
"""The handlers by HTTP method and path. Importing `limner.server.console.pages` registers them."""


def register_page(path: str) -> Callable[[PageHandler], PageHandler]:
    """Register the GET handler of `path`. It must not change anything, because its URL can be shared."""
    return lambda handler: PAGE_HANDLERS.setdefault(("GET", path), handler)


def register_action(path: str) -> Callable[[PageHandler], PageHandler]:
    """Register the POST handler of `path`. It is called only with a valid CSRF token."""
    return lambda handler: PAGE_HANDLERS.setdefault(("POST", path), handler)


def redirect_to(path: str, /, **query: object) -> Response:
    """Return a redirect to a console page."""
    return RedirectResponse(build_url(path, **query), HTTPStatus.SEE_OTHER)


def _clean_parameter(value: object) -> str:
    """Strip whitespace, and replace NUL, which is invalid in HTML and crashes some libraries."""
    return str(value).strip().replace("\0", "\ufffd")
