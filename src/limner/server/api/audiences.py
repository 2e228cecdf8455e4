"""The routes that count and list audiences."""

from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import Field

from limner.common.i18n import Message
from limner.errors import NotFoundError
from limner.server.api.parameters import MAX_MEMBERS_PER_PAGE, MAX_OFFSET, PathId, RuleText, StrictRequest
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.serving.schemas import IdText
from limner.workspace import Workspace


class AudienceRequest(StrictRequest):
    """An audience rule, and what to return besides the count."""

    rule: RuleText
    members: Annotated[
        int, Field(ge=0, le=MAX_MEMBERS_PER_PAGE, description="The number of members to list, in order of id.")
    ] = 0
    offset: Annotated[int, Field(ge=0, le=MAX_OFFSET)] = 0
    user: IdText | None = Field(None, description="Also return whether this user is a member.")


def create_audience_router(workspace: Workspace) -> ResourceRouter:
    """Declare the routes under `/v1/audiences`."""
    router = ResourceRouter("audiences")

    def evaluate_audience(request: AudienceRequest) -> Response:
        audience = workspace.audience(request.rule)
        result: dict[str, Any] = {"count": len(audience), "everyone": audience.everyone, "unknown": audience.unknown}
        if request.members:
            result["members"] = audience.list_user_ids(request.offset, request.members)
        if request.user is not None:
            result["member"] = audience.contains_user(request.user)
        return build_json_response(result)

    @router.declare_route("GET", "/v1/audiences", name="audiences", key_scope=KeyScope.ADMIN)
    def list_saved_audiences() -> dict[str, str]:
        """Return the rule of each saved audience, by name."""
        return workspace.saved_audiences()

    @router.declare_route("GET", "/v1/audiences/{name}", name="saved_audience", key_scope=KeyScope.ADMIN)
    def get_saved_audience(
        name: PathId,
        members: Annotated[int, Query(ge=0, le=MAX_MEMBERS_PER_PAGE)] = 0,
        offset: Annotated[int, Query(ge=0, le=MAX_OFFSET)] = 0,
        user: IdText | None = None,
    ) -> Response:
        """Return a saved audience's count as of the latest build, a page of members, and whether `user` is one."""
        if name not in workspace.saved_audiences():
            raise NotFoundError(Message("No audience is saved under this name."), parameter="name", value=name)
        return evaluate_audience(AudienceRequest(rule=f"@{name}", members=members, offset=offset, user=user))

    @router.declare_route("POST", "/v1/audiences/query", name="audience", key_scope=KeyScope.ADMIN)
    def query_audience(body: AudienceRequest) -> Response:
        """Return the count of any rule as of the latest build, a page of members, and whether `user` is one."""
        return evaluate_audience(body)

    return router
