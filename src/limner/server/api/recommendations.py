"""The routes that return recommendations and rerank search results."""

from collections.abc import Sequence
from typing import Annotated, Any, get_origin
from urllib.parse import parse_qsl

import msgspec
from fastapi import Query, Response
from pydantic import BaseModel, Field, TypeAdapter
from starlette.types import Scope

from limner.server.api.parameters import IdList, PageSize, PathId, StrictRequest
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.server.queue_writer import QueueWriter
from limner.serving.schemas import MAX_BATCH_SIZE, BoundedNumber, IdText, RecommendationPage, RecommendedItem
from limner.serving.service import RecommendationService

_MAX_CURSOR_LENGTH = 8000


class RecommendationQuery(StrictRequest):
    """The options of a recommendation request."""

    n: PageSize = 10
    scene: IdText = "home"
    item: IdList = Field(default_factory=list, description="The items on the current page or in the cart.")
    category: IdList = Field(default_factory=list, description="Return only items in one of these categories.")
    exclude: IdList = Field(default_factory=list, description="Items to leave out.")
    cursor: Annotated[str, Field(max_length=_MAX_CURSOR_LENGTH)] | None = Field(
        None, description="The `next` field of the previous page."
    )
    explain: bool = False


class RecommendationRequest(RecommendationQuery):
    """A recommendation request for a user, for a history of items, or for both."""

    user: IdText | None = None
    history: IdList = Field(default_factory=list, description="The items that the user viewed, oldest first.")


class RerankRequest(StrictRequest):
    """Search results to reorder, optionally with the search engine's scores."""

    user: IdText | None = None
    items: IdList
    scores: Annotated[list[BoundedNumber], Field(max_length=MAX_BATCH_SIZE)] | None = None
    scene: IdText = "search"


class ItemListResponse(BaseModel):
    """Items in descending order of score."""

    items: list[RecommendedItem]


_PATH_ID_ADAPTER: TypeAdapter[str] = TypeAdapter(PathId)
_REPEATABLE_PARAMETERS = {
    name for name, field in RecommendationQuery.model_fields.items() if get_origin(field.annotation) is list
}


def create_recommendation_router(service: RecommendationService, writer: QueueWriter) -> ResourceRouter:
    """Declare the routes that recommend items to a user."""
    router = ResourceRouter("recommendations")

    def serve_page(user: str | None, query: RecommendationQuery, history: list[str]) -> Response:
        page = service.recommend(
            user,
            query.n,
            scene=query.scene,
            items=query.item,
            history=history,
            categories=query.category,
            exclude=query.exclude,
            cursor=query.cursor,
            explain=query.explain,
            shown=writer.log_impressions,
        )
        return build_json_response(page)

    @router.declare_route(
        "GET",
        "/v1/users/{id}/recommendations",
        name="recommendations",
        key_scope=KeyScope.RECOMMENDATIONS,
        fast_path=_parse_get_request,
        response_model=RecommendationPage,
    )
    async def get_user_recommendations(id: PathId, query: Annotated[RecommendationQuery, Query()]) -> Response:
        """Return one page of a scene. An unknown id gets cold-start results; `device:ID` is an anonymous visitor."""
        return serve_page(id, query, history=[])

    @router.declare_route(
        "POST",
        "/v1/recommendations",
        name="recommendations_for_a_visit",
        key_scope=KeyScope.RECOMMENDATIONS,
        fast_path=_parse_post_request,
        response_model=RecommendationPage,
    )
    async def request_recommendations(body: RecommendationRequest) -> Response:
        """Return one page of a scene for a user, for a history of items, or for both."""
        return serve_page(body.user, body, body.history)

    @router.declare_route(
        "POST", "/v1/rerank", name="rerank", key_scope=KeyScope.RECOMMENDATIONS, response_model=ItemListResponse
    )
    def rerank_items(body: RerankRequest) -> Response:
        """Reorder search results by blending the search engine's scores with the user's preferences."""
        results = service.rerank(body.user, body.items, body.scores, body.scene, writer.log_impressions)
        return build_json_response({"items": results})

    return router


def _parse_get_request(scope: Scope, path_parameters: Sequence[str]) -> tuple[str, RecommendationQuery]:
    parameters: dict[str, Any] = {}
    if query_string := scope["query_string"]:
        for name, value in parse_qsl(query_string.decode("latin-1"), keep_blank_values=True):
            if name in _REPEATABLE_PARAMETERS:
                parameters.setdefault(name, []).append(value)
            else:
                parameters[name] = value
    (encoded_user_id,) = path_parameters
    return _PATH_ID_ADAPTER.validate_python(encoded_user_id), RecommendationQuery.model_validate(parameters)


def _parse_post_request(scope: Scope, _path_parameters: Sequence[str]) -> tuple[RecommendationRequest]:
    return (RecommendationRequest.model_validate(msgspec.json.decode(scope["body"])),)
