"""The route that records events."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import Response
from pydantic import Field
from starlette.types import Scope

from limner.server.api.parameters import StrictRequest
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.server.queue_writer import QueueWriter
from limner.serving.schemas import MAX_BATCH_SIZE, EventPayload, WriteReceipt
from limner.serving.service import RecommendationService


class EventBatch(StrictRequest):
    """Several events, which are stored together."""

    events: Annotated[list[EventPayload], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]


def create_event_router(service: RecommendationService, writer: QueueWriter) -> ResourceRouter:
    """Declare `POST /v1/events`."""
    router = ResourceRouter("events")

    @router.declare_route(
        "POST",
        "/v1/events",
        name="events",
        key_scope=KeyScope.RECOMMENDATIONS,
        fast_path=_parse_event_request,
        response_model=WriteReceipt,
    )
    async def record_events(body: EventBatch | EventPayload) -> Response:
        """Store one event or a batch. On success all of them are on disk; on failure none is."""
        events = body.events if isinstance(body, EventBatch) else [body]
        return build_json_response(await writer.write_batch(service.prepare_events(events)))

    return router


def is_event_batch(body: object) -> bool:
    """Return whether a decoded request body has the form of a batch rather than of one event."""
    return isinstance(body, dict) and "events" in body


def _parse_event_request(scope: Scope, _path_parameters: Sequence[str]) -> tuple[EventBatch]:
    body = msgspec.json.decode(scope["body"])
    return (EventBatch.model_validate(body if is_event_batch(body) else {"events": [body]}),)
