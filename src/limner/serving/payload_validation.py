"""Validates the payloads of Python callers. Over HTTP, the request models validate them instead."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import FailFast, TypeAdapter, ValidationError

from limner.common.i18n import Message
from limner.errors import InvalidInputError
from limner.serving.schemas import EventPayload, ItemPayload, UserPayload

PayloadT = TypeVar("PayloadT")

EVENTS_ADAPTER: TypeAdapter[list[EventPayload]] = TypeAdapter(Annotated[list[EventPayload], FailFast()])
USERS_ADAPTER: TypeAdapter[list[UserPayload]] = TypeAdapter(Annotated[list[UserPayload], FailFast()])
ITEMS_ADAPTER: TypeAdapter[list[ItemPayload]] = TypeAdapter(Annotated[list[ItemPayload], FailFast()])


def validate_payloads(adapter: TypeAdapter[list[PayloadT]], payloads: Iterable[Any]) -> list[PayloadT]:
    """Validate an iterable of payloads, or a single one, and report the first error as `InvalidInputError`."""
    try:
        return adapter.validate_python([payloads] if isinstance(payloads, dict) else list(payloads))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ", ".join(map(str, first_error["loc"]))
        raise InvalidInputError(
            Message("Record {location}: {problem}.", location=location, problem=first_error["msg"]),
            value=first_error["input"],
        ) from None
