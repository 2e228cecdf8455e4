"""Calls the busiest routes directly, because FastAPI's dispatch takes longer than building a page does.

The fast path uses the same handlers and the same validation models as FastAPI. An invalid request falls through to
FastAPI, which reports the validation errors.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from limner.errors import LimitExceededError, LimnerError
from limner.server.api.error_handlers import handle_exception
from limner.server.api.responses import build_error_response
from limner.server.api.routing import ArgumentParser, RouteDeclaration

MAX_OBJECT_FIELDS = 1000

_FastRoute = tuple[re.Pattern[str], ArgumentParser, RouteDeclaration]  # The path pattern, parser and declaration.


class FastPathMiddleware:
    """Dispatches the routes that declare a `fast_path`. It must run inside `AuthMiddleware`, which reads the body."""

    def __init__(self, app: ASGIApp, routes: Iterable[RouteDeclaration]) -> None:
        self._app = app
        self._routes_by_method: dict[str, list[_FastRoute]] = defaultdict(list)
        for route in routes:
            if route.fast_path:
                path_pattern = re.compile(route.build_path_pattern(capture_parameters=True))
                for method in route.methods:
                    self._routes_by_method[method].append((path_pattern, route.fast_path, route))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = self._app
        if parsed_request := self._parse_request(scope):
            route, arguments = parsed_request
            scope["route"] = route  # Labels the request metrics.
            try:
                responder = await route.handler(*arguments)
            except (LimnerError, OSError) as error:
                responder = await handle_exception(None, error)
        elif _has_oversized_object(scope.get("body", b"")):
            detail = f"An object in the body has more than {MAX_OBJECT_FIELDS:,} fields. Send only documented fields."
            responder = build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, LimitExceededError.code, detail)
        await responder(scope, receive, send)

    def _parse_request(self, scope: Scope) -> tuple[RouteDeclaration, tuple[Any, ...]] | None:
        """Return the route and its handler's arguments, or None if FastAPI must handle the request."""
        for path_pattern, parse_arguments, route in self._routes_by_method.get(scope.get("method", ""), ()):
            if match := path_pattern.fullmatch(scope["path"]):
                try:
                    return route, parse_arguments(scope, match.groups())
                except (ValueError, RecursionError, msgspec.DecodeError):
                    return None
        return None


def _has_oversized_object(body: bytes) -> bool:
    """Return whether a JSON body has an object with too many fields. FastAPI would format an error for each of them."""
    field_counts: list[int] = []
    if body.count(b":") > MAX_OBJECT_FIELDS:
        with suppress(ValueError, RecursionError):  # FastAPI reports malformed JSON.
            json.loads(body, object_pairs_hook=lambda fields: field_counts.append(len(fields)))
    return max(field_counts, default=0) > MAX_OBJECT_FIELDS
