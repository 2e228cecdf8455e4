"""Assembles the API application of one worker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from starlette.types import ASGIApp

from limner import __version__
from limner.errors import NotBuiltError
from limner.server.api.audiences import create_audience_router
from limner.server.api.documentation import create_documentation_router, document_authentication
from limner.server.api.error_handlers import HANDLED_EXCEPTIONS, handle_exception
from limner.server.api.events import create_event_router
from limner.server.api.experiments import create_experiment_router
from limner.server.api.items import create_item_router
from limner.server.api.monitoring import create_monitoring_router
from limner.server.api.recommendations import create_recommendation_router
from limner.server.api.surveys import create_survey_router
from limner.server.api.users import create_user_router
from limner.server.api_keys import ApiKeyVerifier
from limner.server.fast_path import FastPathMiddleware
from limner.server.middleware import AuthMiddleware
from limner.server.queue_writer import QueueWriter
from limner.storage.event_queue import EventQueue
from limner.workspace import Workspace


def create_app(workspace: Workspace) -> ASGIApp:
    """Return the ASGI application for `workspace`: the auth middleware, then the fast path, then FastAPI."""
    service = workspace.live()
    event_queue = EventQueue(workspace.path)
    event_queue.create_schema()
    writer = QueueWriter(event_queue)
    metrics_registry = CollectorRegistry()
    # Warm up, so that the first request does not wait for lazy loading. Neither call stores anything.
    with suppress(NotBuiltError):
        service.recommend()
    service.prepare_events([{"user": "warm-up-user", "item": "warm-up-item"}])

    @asynccontextmanager
    async def run_writer(_app: FastAPI) -> AsyncIterator[None]:
        writer.start()
        yield
        writer.close()

    # openapi_url=None disables FastAPI's own documentation pages, which load their scripts from a CDN.
    app = FastAPI(title="Limner", version=__version__, lifespan=run_writer, openapi_url=None, redirect_slashes=False)
    routers = [
        create_recommendation_router(service, writer),
        create_item_router(service, writer),
        create_event_router(service, writer),
        create_user_router(workspace, writer),
        create_audience_router(workspace),
        create_experiment_router(workspace),
        create_survey_router(workspace),
        create_monitoring_router(service, event_queue, metrics_registry),
        create_documentation_router(app),
    ]
    routes = [route for router in routers for route in router.routes]
    for route in routes:
        app.add_api_route(route.path, route.handler, methods=route.methods, name=route.name, **route.fastapi_options)
    for exception_type in HANDLED_EXCEPTIONS:
        app.add_exception_handler(exception_type, handle_exception)
    document_authentication(app, routes)

    key_verifier = ApiKeyVerifier(event_queue.read_api_keys())
    return AuthMiddleware(FastPathMiddleware(app, routes), routes, key_verifier, metrics_registry)
