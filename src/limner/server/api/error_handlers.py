"""Converts exceptions to error responses."""

from http import HTTPStatus
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from limner.errors import InvalidInputError, LimnerError, NotBuiltError, NotFoundError
from limner.server.api.events import EventBatch, is_event_batch
from limner.server.api.responses import METHOD_NOT_ALLOWED_CODE, UNAVAILABLE_CODE, build_error_response, render_text
from limner.server.service_log import service_logger
from limner.storage.snapshots import DamagedSnapshotError

HANDLED_EXCEPTIONS = (RequestValidationError, HTTPException, LimnerError, OSError, RecursionError)

_MAX_VALIDATION_ERRORS = 5
_MAX_LOCATION_LENGTH = 100
_CODES_BY_STATUS = {HTTPStatus.NOT_FOUND: NotFoundError.code, HTTPStatus.METHOD_NOT_ALLOWED: METHOD_NOT_ALLOWED_CODE}


async def handle_exception(_request: object, error: Exception) -> Response:
    """Return the response for one of `HANDLED_EXCEPTIONS`."""
    if isinstance(error, RequestValidationError):
        detail = _summarize_validation_errors(error)
        return build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, InvalidInputError.code, detail)
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        code = _CODES_BY_STATUS.get(status, InvalidInputError.code)
        return build_error_response(status, code, error.detail, error.headers)
    if isinstance(error, NotBuiltError):
        is_damaged = isinstance(error, DamagedSnapshotError)
        detail_text = (
            "The latest build is damaged. Retry later." if is_damaged else "The workspace has not been built yet."
        )
        return build_error_response(HTTPStatus.SERVICE_UNAVAILABLE, error.code, detail_text)
    if isinstance(error, LimnerError):
        status = HTTPStatus.NOT_FOUND if isinstance(error, NotFoundError) else HTTPStatus.BAD_REQUEST
        return build_error_response(status, error.code, _replace_surrogates(render_text(error.description)))
    if isinstance(error, RecursionError):
        return build_error_response(HTTPStatus.BAD_REQUEST, InvalidInputError.code, "The body is nested too deeply.")
    service_logger.error("A request failed: %s", error)
    return build_error_response(
        HTTPStatus.SERVICE_UNAVAILABLE,
        UNAVAILABLE_CODE,
        "The workspace cannot be read or written at the moment. Nothing was stored, so retry the request.",
    )


def _summarize_validation_errors(error: RequestValidationError) -> list[dict[str, Any]]:
    """Return the location, message and type of the first few errors. The input is left out, since it may be large."""
    return [
        {
            "loc": [_replace_surrogates(str(component))[:_MAX_LOCATION_LENGTH] for component in field_error["loc"]],
            "msg": field_error["msg"],
            "type": field_error["type"],
        }
        for field_error in _select_relevant_errors(error)[:_MAX_VALIDATION_ERRORS]
    ]


def _select_relevant_errors(error: RequestValidationError) -> list[dict[str, Any]]:
    """For a body that may be a batch or a single event, keep only the errors of the form that it resembles.

    Pydantic reports the errors of both members of that union, with the member's class name as the second component
    of each location.
    """
    field_errors = list(error.errors())
    batch_name = EventBatch.__name__
    is_union_error = any(field_error["loc"][1:2] == (batch_name,) for field_error in field_errors)
    if not is_union_error:
        return field_errors
    relevant_errors = []
    for field_error in field_errors:
        request_part, member_name, *field_path = field_error["loc"]
        is_batch_error = member_name == batch_name
        if is_batch_error == is_event_batch(error.body):
            relevant_errors.append(field_error | {"loc": (request_part, *field_path)})
    return relevant_errors


def _replace_surrogates(text: str) -> str:
    """Replace the lone surrogates that a request may contain, which cannot be encoded as UTF-8."""
    return text.encode(errors="replace").decode()
