"""The routes for user attributes, identity links, profiles, opt-outs and erasure."""

from http import HTTPStatus
from typing import Annotated

from fastapi import Response
from pydantic import Field

from limner.server.api.parameters import PathId, StrictRequest
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.server.queue_writer import QueueWriter
from limner.serving.schemas import MAX_BATCH_SIZE, IdText, UserPayload, WriteReceipt
from limner.workspace import Workspace

_MAX_IDS_PER_LINK = 10


class UserBatch(StrictRequest):
    """Users to add or update."""

    users: Annotated[list[UserPayload], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]


class LinkRequest(StrictRequest):
    """Ids that belong to the same user."""

    ids: Annotated[
        list[IdText],
        Field(min_length=2, max_length=_MAX_IDS_PER_LINK, examples=[["u7", "device:d42", "ann@example.com"]]),
    ]


def create_user_router(workspace: Workspace, writer: QueueWriter) -> ResourceRouter:
    """Declare `/v1/links` and the routes under `/v1/users`, except recommendations."""
    router = ResourceRouter("users")
    service = workspace.live()

    @router.declare_route("POST", "/v1/users", name="users", key_scope=KeyScope.ADMIN)
    async def update_users(body: UserBatch) -> WriteReceipt:
        """Add users, or change some of their attributes."""
        return await writer.write_batch(service.prepare_users(body.users))

    @router.declare_route("POST", "/v1/links", name="links", key_scope=KeyScope.ADMIN)
    async def link_ids(body: LinkRequest) -> WriteReceipt:
        """Declare that several ids belong to the same user."""
        return await writer.write_batch(service.prepare_link(body.ids))

    @router.declare_route("PUT", "/v1/users/{id}/opt-out", name="opt_out", key_scope=KeyScope.ADMIN)
    async def set_opt_out(id: PathId) -> WriteReceipt:
        """Stop personalization. The user gets cold-start recommendations, which are logged without an id."""
        return await writer.write_batch(service.prepare_opt_out(id, is_opted_out=True))

    @router.declare_route("DELETE", "/v1/users/{id}/opt-out", name="opt_in", key_scope=KeyScope.ADMIN)
    async def clear_opt_out(id: PathId) -> WriteReceipt:
        """Resume personalization for a user who opted out."""
        return await writer.write_batch(service.prepare_opt_out(id, is_opted_out=False))

    @router.declare_route("GET", "/v1/users/{id}", name="profile", key_scope=KeyScope.ADMIN)
    def get_profile(id: PathId) -> Response:
        """Return a user's labels with their evidence. Counts and interests include the latest events."""
        return build_json_response(service.profile(id))

    @router.declare_route(
        "DELETE", "/v1/users/{id}", name="forget", key_scope=KeyScope.ADMIN, status_code=HTTPStatus.ACCEPTED.value
    )
    def erase_user(id: PathId) -> Response:
        """Erase a user: from all responses at once, and from disk when the build that this starts has finished."""
        return build_json_response({"forgotten": workspace.forget(id, wait=False)}, HTTPStatus.ACCEPTED.value)

    return router
