"""Builds JSON responses. An error body has a readable `detail` and a stable `code`."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from fastapi import Response

from limner.common.i18n import Interface, Renderer, Text

UNAUTHORIZED_CODE = "unauthorized"
FORBIDDEN_CODE = "forbidden"
METHOD_NOT_ALLOWED_CODE = "method_not_allowed"
UNAVAILABLE_CODE = "unavailable"

_RENDERER = Renderer(interface=Interface.HTTP)


def render_text(value: object) -> str:
    """Render a `Text` in English for an HTTP client. Raises `TypeError` for any other value."""
    if not isinstance(value, Text):
        raise TypeError(f"A value of type {type(value).__name__} cannot be encoded as JSON.")
    return value.render(_RENDERER)


_encode_json = msgspec.json.Encoder(enc_hook=render_text).encode


def build_json_response(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Encode `document` with msgspec, which is much faster than FastAPI's validation and encoding."""
    return Response(_encode_json(document), status, headers, media_type="application/json")


def build_error_response(
    status: HTTPStatus, code: str, detail: object, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an error response. `detail` is a message, or a list of validation errors."""
    return build_json_response({"detail": detail, "code": code}, status.value, headers)
