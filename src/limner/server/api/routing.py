"""Route declarations, from which FastAPI, the auth middleware and the fast path are all configured.

A short handler is `async def` and runs on the event loop, where it needs no thread. A slow or blocking handler is a
plain `def`, which FastAPI runs in its thread pool.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.types import Scope

from limner.server.api_keys import KeyScope

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])

ArgumentParser = Callable[[Scope, Sequence[str]], tuple[Any, ...]]
"""Returns a handler's positional arguments, given a request and its raw path parameters. Raises `ValueError` if the
request is invalid."""

_PATH_PARAMETER = re.compile(r"\{[^}]+\}")
_PATH_SEGMENT_PATTERN = "[^/]+"


@dataclass(frozen=True)
class RouteDeclaration:
    """One route of the API.

    Attributes:
        methods: The HTTP methods.
        path: The path template.
        handler: The function that returns the response. Its docstring is the description in the OpenAPI document.
        name: The `route` label in metrics and the prefix of the OpenAPI operation id. It is public: do not change it.
        key_scope: The key that the route requires, or None for a public route. The admin key is always accepted.
        max_form_bytes: For a public route, the size limit of a POST body. With 0, the body is not read.
        parameter_pattern: The regular expression that a path parameter must match for `key_scope` to apply.
        fast_path: If set, valid requests skip FastAPI's dispatch. The handler must be `async` and return a response.
        fastapi_options: Further arguments of `FastAPI.add_api_route`.
    """

    methods: list[str]
    path: str
    handler: Callable[..., Any]
    name: str
    key_scope: KeyScope | None
    max_form_bytes: int
    parameter_pattern: str
    fast_path: ArgumentParser | None
    fastapi_options: dict[str, Any]

    def build_path_pattern(self, capture_parameters: bool = False) -> str:
        """Return a regular expression for the raw paths of this route."""
        parameter = f"({self.parameter_pattern})" if capture_parameters else f"(?:{self.parameter_pattern})"
        return parameter.join(map(re.escape, _PATH_PARAMETER.split(self.path)))


class ResourceRouter:
    """Collects the routes of one resource.

    Args:
        tag: The heading of these routes in the OpenAPI document.
    """

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self.routes: list[RouteDeclaration] = []

    def declare_route(
        self,
        methods: str,
        path: str,
        *,
        name: str,
        key_scope: KeyScope | None,
        max_form_bytes: int = 0,
        parameter_pattern: str = _PATH_SEGMENT_PATTERN,
        fast_path: ArgumentParser | None = None,
        **fastapi_options: Any,
    ) -> Callable[[HandlerT], HandlerT]:
        """Return a decorator that registers a handler. `methods` is space-separated; see `RouteDeclaration`."""

        def register_handler(handler: HandlerT) -> HandlerT:
            summary = handler.__name__.replace("_", " ").capitalize()
            route = RouteDeclaration(
                methods=methods.split(),
                path=path,
                handler=handler,
                name=name,
                key_scope=key_scope,
                max_form_bytes=max_form_bytes,
                parameter_pattern=parameter_pattern,
                fast_path=fast_path,
                fastapi_options={"tags": [self._tag], "summary": summary, **fastapi_options},
            )
            self.routes.append(route)
            return handler

        return register_handler
