"""The Items page: popular items and topics, association rules, and item profiles."""

from starlette.responses import Response

from limner.server.console.page_request import PageRequest, register_action, register_page

_ROWS_PER_PAGE = 25
_MAX_LISTED_ROWS = 1000
_SIMILAR_ITEM_COUNT = 8
_PREVIEWED_AUDIENCE_SIZE = 8
_EXPORTED_AUDIENCE_SIZE = 1000


@register_page("/items")
def show_items(request: PageRequest) -> Response:
    """Show the item `id` or, without that parameter, the table that `view` selects, filtered by the search text `q`."""
    if item_id := request.get_text("id"):
        return _show_item(request, item_id)
    workspace = request.workspace
    view = request.get_text("view", "hot")
    search_text = request.get_text("q")
    offset = request.get_integer("from")
    if view == "rules":
        table_section = request.load_section(workspace.rules)
    else:
        table_section = request.load_section(
            lambda: workspace.hot(
                _MAX_LISTED_ROWS, topics=view == "topics", rising=view == "rising", containing=search_text
            ),
        )
    return request.render_page(
        "items.html",
        view=view,
        search_text=search_text,
        table_section=table_section,
        offset=offset,
        page_size=_ROWS_PER_PAGE,
        recent_window_days=workspace.manifest.recent_window_days,
    )


@register_action("/items/export")
def export_item_audience(request: PageRequest) -> Response:
    """Download the target audience of an item."""
    item_id = request.get_text("id")
    users = request.workspace.audience_for(item_id, _EXPORTED_AUDIENCE_SIZE, reveal=request.get_flag("reveal"))
    return request.create_download(users, "audience")


def _show_item(request: PageRequest, id_or_title: str) -> Response:
    workspace = request.workspace
    item = workspace.item(id_or_title, who=False)
    item_id = item["item"]
    return request.render_page(
        "item.html",
        item=item,
        similar_items_section=request.load_section(lambda: workspace.live().related(item_id, _SIMILAR_ITEM_COUNT)),
        traits_section=request.load_cached_section(("item traits", item_id), lambda: workspace.item(item_id)["who"]),
        audience_section=request.load_cached_section(
            ("item audience", item_id), lambda: workspace.audience_for(item_id, _PREVIEWED_AUDIENCE_SIZE)
        ),
        exported_audience_size=_EXPORTED_AUDIENCE_SIZE,
    )
