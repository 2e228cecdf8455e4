"""The routes that search items, update items and return related items."""

from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from limner.analytics.item_search import MAX_QUERY_CHARACTERS
from limner.server.api.parameters import PageSize, PathId, StrictRequest
from limner.server.api.recommendations import ItemListResponse
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.server.queue_writer import QueueWriter
from limner.serving.schemas import MAX_BATCH_SIZE, ItemPayload, WriteReceipt
from limner.serving.service import RecommendationService


class ItemBatch(StrictRequest):
    """Items to add or update."""

    items: Annotated[list[ItemPayload], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]


def create_item_router(service: RecommendationService, writer: QueueWriter) -> ResourceRouter:
    """Declare the routes under `/v1/items`."""
    router = ResourceRouter("items")

    @router.declare_route(
        "GET", "/v1/items", name="search", key_scope=KeyScope.RECOMMENDATIONS, response_model=ItemListResponse
    )
    def search_items(
        q: Annotated[str, Query(min_length=1, max_length=MAX_QUERY_CHARACTERS)], n: PageSize = 10
    ) -> Response:
        """Return the available items whose id, title, category or brand has all words of `q`, in any order."""
        return build_json_response({"items": service.search(q, n)})

    @router.declare_route(
        "GET",
        "/v1/items/{id}/similar",
        name="similar",
        key_scope=KeyScope.RECOMMENDATIONS,
        response_model=ItemListResponse,
    )
    async def get_similar_items(id: PathId, n: PageSize = 10) -> Response:
        """Return the available items that are most similar to an item."""
        return build_json_response({"items": service.related(id, n)})

    @router.declare_route(
        "GET",
        "/v1/items/{id}/bought-together",
        name="bought_together",
        key_scope=KeyScope.RECOMMENDATIONS,
        response_model=ItemListResponse,
    )
    async def get_items_bought_together(id: PathId, n: PageSize = 10) -> Response:
        """Return the available items that association rules link to an item."""
        return build_json_response({"items": service.related(id, n, together=True)})

    @router.declare_route("POST", "/v1/items", name="items", key_scope=KeyScope.ADMIN)
    async def update_items(body: ItemBatch) -> WriteReceipt:
        """Add or update items. An item that is not `available` is never recommended."""
        return await writer.write_batch(service.prepare_items(body.items))

    return router
