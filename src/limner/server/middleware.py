"""The outermost middleware of the API: authentication, size limits and request metrics."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from time import perf_counter

from prometheus_client import CollectorRegistry, Histogram
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limner.errors import InvalidInputError, LimitExceededError
from limner.server.api.responses import FORBIDDEN_CODE, UNAUTHORIZED_CODE, build_error_response
from limner.server.api.routing import RouteDeclaration
from limner.server.api_keys import ApiKeyVerifier, KeyScope

MAX_BODY_BYTES = 2**21
MAX_QUERY_BYTES = 32_768

_LATENCY_BUCKETS_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)
_NO_ROUTE_LABEL = "none"
_UNHANDLED_ERROR_STATUS = HTTPStatus.INTERNAL_SERVER_ERROR.value  # If the application raises before it responds.


class AuthMiddleware:
    """Checks each request's key and size before it is parsed, and records its latency.

    A path that no route declares requires the admin key. The inner application sees the raw path, so that `%2F` in an
    id is not a separator, and finds the body in `scope["body"]`.

    Args:
        app: The inner application.
        routes: The declarations of all routes.
        key_verifier: Finds the scope of a key.
        registry: Receives the latency histogram.
    """

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[RouteDeclaration],
        key_verifier: ApiKeyVerifier,
        registry: CollectorRegistry,
    ) -> None:
        self._app = app
        self._key_verifier = key_verifier
        # Each set of routes is one regular expression, so a request is classified by a single match.
        self._public_routes = [route for route in routes if route.key_scope is None]
        self._public_path_pattern = re.compile(
            "|".join(f"({route.build_path_pattern()})" for route in self._public_routes)
        )
        self._recommendation_scope_pattern = re.compile(
            "|".join(
                f"(?:{'|'.join(route.methods)}) {route.build_path_pattern()}"
                for route in routes
                if route.key_scope is KeyScope.RECOMMENDATIONS
            )
        )
        self._latency_histogram = Histogram(
            "limner_request_seconds",
            "Request latency",
            ["route", "status"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._histograms_by_labels: dict[tuple[str, int], Histogram] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_seconds = perf_counter()
        status = _UNHANDLED_ERROR_STATUS
        scope["path"] = scope["raw_path"].decode("latin-1")

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        async def replay_body() -> Message:
            return {"type": "http.request", "body": scope.pop("body")} if "body" in scope else await receive()

        try:
            if public_route := self._find_public_route(scope["path"]):
                error_response = await _read_body(scope, receive, public_route.max_form_bytes)
            else:
                error_response = self._check_request(scope) or await _read_body(scope, receive, MAX_BODY_BYTES)
            await (error_response or self._app)(scope, replay_body, send_and_record_status)
        finally:
            route = scope.get("route")
            self._observe_latency(route.name if route else _NO_ROUTE_LABEL, status, perf_counter() - start_seconds)

    def _find_public_route(self, path: str) -> RouteDeclaration | None:
        match = self._public_path_pattern.fullmatch(path)
        # Each route is one capture group, and groups are numbered from 1.
        return self._public_routes[match.lastindex - 1] if match and match.lastindex else None

    def _check_request(self, scope: Scope) -> Response | None:
        """Return an error response if the key is insufficient or the request is too large."""
        headers = dict(scope["headers"])
        key_scope = self._key_verifier.get_scope(headers.get(b"authorization", b""))
        if key_scope is None:
            detail = "Send a valid API key in the header Authorization: Bearer KEY"
            challenge = {"WWW-Authenticate": "Bearer"}
            return build_error_response(HTTPStatus.UNAUTHORIZED, UNAUTHORIZED_CODE, detail, challenge)
        is_authorized = key_scope == KeyScope.ADMIN or self._recommendation_scope_pattern.fullmatch(
            f"{scope['method']} {scope['path']}"
        )
        if not is_authorized:
            detail = "The lists key is only for recommendations, events and metrics. Use the admin key."
            return build_error_response(HTTPStatus.FORBIDDEN, FORBIDDEN_CODE, detail)
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return _build_too_large_response(MAX_BODY_BYTES)
        if len(scope["query_string"]) > MAX_QUERY_BYTES:
            detail = f"The query string exceeds {MAX_QUERY_BYTES:,} bytes. Send the parameters in a POST body."
            return build_error_response(HTTPStatus.REQUEST_URI_TOO_LONG, LimitExceededError.code, detail)
        return None

    def _observe_latency(self, route_name: str, status: int, elapsed_seconds: float) -> None:
        labels = (route_name, status)
        if labels not in self._histograms_by_labels:  # `Histogram.labels` is too slow to call for each request.
            self._histograms_by_labels[labels] = self._latency_histogram.labels(*labels)
        self._histograms_by_labels[labels].observe(elapsed_seconds)


async def _read_body(scope: Scope, receive: Receive, max_bytes: int) -> Response | None:
    """Read the body of a POST request into `scope["body"]`, unless `max_bytes` is 0.

    The content type is set to JSON whatever the client sent, so that a plain `curl -d` works.

    Returns:
        An error response if the body is incomplete or too large.
    """
    body = bytearray()
    has_more_body = scope["method"] == "POST" and max_bytes > 0
    while has_more_body:
        message = await receive()
        if message["type"] != "http.request":
            return build_error_response(HTTPStatus.BAD_REQUEST, InvalidInputError.code, "The body is incomplete.")
        body += message.get("body", b"")
        if len(body) > max_bytes:
            return _build_too_large_response(max_bytes)
        has_more_body = message.get("more_body", False)
    if body:
        other_headers = (header for header in scope["headers"] if header[0] != b"content-type")
        scope["headers"] = [*other_headers, (b"content-type", b"application/json")]
    scope["body"] = bytes(body)
    return None


def _build_too_large_response(max_bytes: int) -> Response:
    detail = f"The body exceeds {max_bytes:,} bytes. Send less data per request."
    return build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, LimitExceededError.code, detail)
