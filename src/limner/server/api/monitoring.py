"""The health checks and the Prometheus metrics."""

import os

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.serving.service import RecommendationService
from limner.storage.event_queue import EventQueue

MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class _WorkspaceCollector(Collector):
    """Reports the gauges of the snapshot and the event queue, which are the same for every worker."""

    def __init__(self, service: RecommendationService, event_queue: EventQueue) -> None:
        self._service = service
        self._event_queue = event_queue

    def collect(self) -> list[GaugeMetricFamily]:
        profiles = self._service.write_state.profiles
        manifest = profiles.manifest
        failure = profiles.directory.build_failures.read_failure()
        queued_count = self._event_queue.get_last_sequence() - manifest.last_sequence
        return [
            GaugeMetricFamily(
                "limner_built_timestamp_seconds", "Build time of the served snapshot", manifest.built_at.timestamp()
            ),
            GaugeMetricFamily("limner_people", "Users in the served snapshot", manifest.user_count),
            GaugeMetricFamily("limner_records_since_build", "Events and updates queued since the build", queued_count),
            GaugeMetricFamily(
                "limner_build_failures",
                "Scheduled builds that have failed since the last successful build",
                failure.failure_count if failure else 0,
            ),
        ]


def create_monitoring_router(
    service: RecommendationService, event_queue: EventQueue, worker_registry: CollectorRegistry
) -> ResourceRouter:
    """Declare `/healthz`, `/readyz` and `/metrics`. `worker_registry` holds this worker's request metrics."""
    router = ResourceRouter("monitoring")
    workspace_registry = CollectorRegistry()
    workspace_registry.register(_WorkspaceCollector(service, event_queue))

    @router.declare_route("GET", "/healthz", name="health", key_scope=None)
    async def check_liveness() -> dict[str, str]:
        """Succeed while the worker is running."""
        return {"status": "ok"}

    @router.declare_route("GET", "/readyz", name="readiness", key_scope=None)
    async def check_readiness() -> dict[str, str]:
        """Succeed if the configuration is loaded and the event queue is readable, even before the first build."""
        service.write_state.get_item_catalog()
        return {"status": "ready"}

    @router.declare_route(
        "GET", "/metrics", name="metrics", key_scope=KeyScope.RECOMMENDATIONS, response_class=Response
    )
    def get_metrics() -> Response:
        """Return the metrics of all workers in the Prometheus text format."""
        request_registry = worker_registry
        if MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
            request_registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(request_registry)  # type: ignore[no-untyped-call]
        content = generate_latest(request_registry) + generate_latest(workspace_registry)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    return router
