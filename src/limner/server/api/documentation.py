"""The OpenAPI document and a Swagger UI page that loads nothing from the network."""

from collections.abc import Iterable

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from limner.server.api.routing import ResourceRouter, RouteDeclaration

_ERROR_DESCRIPTIONS = {
    "400": "Invalid input",
    "401": "Missing or invalid API key",
    "403": "The route requires the admin key",
    "404": "Not found",
    "413": "The body is too large",
    "414": "The query string is too long",
    "503": "Nothing was stored; retry the request",
}
_STATIC_PATH = "/static-offline-docs"
_SWAGGER_UI_PAGE = f"""<!DOCTYPE html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="stylesheet" href="{_STATIC_PATH}/swagger-ui.css">
<link rel="icon" href="{_STATIC_PATH}/favicon.png">
<title>Limner - Swagger UI</title>
</head>
<body>
<div id="swagger-ui"></div>
<script src="{_STATIC_PATH}/swagger-ui-bundle.js"></script>
<script>
SwaggerUIBundle({{
    "url": "/openapi.json",
    "dom_id": "#swagger-ui",
    "layout": "BaseLayout",
    "deepLinking": true,
    "showExtensions": true,
    "showCommonExtensions": true,
    "validatorUrl": null,
    "presets": [SwaggerUIBundle.presets.apis],
}})
</script>
</body>
</html>
"""


def create_documentation_router(app: FastAPI) -> ResourceRouter:
    """Declare `/openapi.json`, `/docs` and the assets of that page."""
    router = ResourceRouter("documentation")
    # Only the assets of fastapi-offline are used. Its application factory passes arguments that FastAPI deprecates.
    assets = StaticFiles(packages=[("fastapi_offline", "static")])

    @router.declare_route("GET HEAD", "/openapi.json", name="openapi", key_scope=None, include_in_schema=False)
    async def get_openapi_document() -> JSONResponse:
        return JSONResponse(app.openapi())

    @router.declare_route("GET", "/docs", name="custom_swagger_ui_html", key_scope=None, include_in_schema=False)
    async def get_swagger_ui_page() -> HTMLResponse:
        return HTMLResponse(_SWAGGER_UI_PAGE)

    @router.declare_route(
        "GET HEAD",
        f"{_STATIC_PATH}/{{file_name}}",
        name="static-offline-docs",
        key_scope=None,
        parameter_pattern=r"[\w.-]+",
        include_in_schema=False,
    )
    async def get_swagger_ui_asset(file_name: str, request: Request) -> Response:
        return await assets.get_response(file_name, request.scope)

    return router


def document_authentication(app: FastAPI, routes: Iterable[RouteDeclaration]) -> None:
    """Add the bearer scheme and the error statuses to the OpenAPI document that `app` caches.

    FastAPI cannot derive them, because the middleware checks keys before any route is reached.
    """
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for route in routes:
        if route.key_scope is None:
            continue
        for method in route.methods:
            operation = document["paths"][route.path][method.lower()]
            operation["security"] = [{"key": []}]
            operation["responses"] |= {status: {"description": text} for status, text in _ERROR_DESCRIPTIONS.items()}
