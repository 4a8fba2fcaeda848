"""Prometheus metrics. Labels hold route patterns, never what a user sent."""

import time

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tbsg_runtime.core.pipeline import Stopwatch

SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 15, 60)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "tbsg_request_seconds",
            "From a request to its answer",
            ["route", "status"],
            registry=registry,
            buckets=SECONDS,
        )
        self.stages = Histogram(
            "tbsg_stage_seconds", "Time in each stage, for a batch", ["stage"], registry=registry, buckets=SECONDS
        )
        self.batches = Histogram("tbsg_batch_size", "Searches in a batch", registry=registry, buckets=(1, 2, 4, 8, 16))
        self.waiting = Gauge("tbsg_waiting_requests", "Requests in a queue", ["queue"], registry=registry)

    def record(self, clock: Stopwatch) -> None:
        for stage, seconds in clock.seconds.items():
            self.stages.labels(stage).observe(seconds)


class Timed:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self.metrics.requests.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self.app(scope, receive, timed)
