"""The server's log and its figures for Prometheus. No prompt or reply reaches either."""

from __future__ import annotations

import time
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kernweave.generation.batching.scheduler import Scheduler
from kernweave.serving.bridge import Bridge
from kernweave.serving.errors import log
from kernweave.serving.exchange import Exchange
from kernweave.serving.model import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# An application seldom shows these refusals, so the log tells which name would have to be allowed.
_REFUSED_HEADERS = {"host_not_allowed": "host", "origin_not_allowed": "origin"}
_LONGEST_HEADER = 100
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_SCHEDULER_COUNTERS = {  # by the field of the scheduler's counts
    "reused_tokens": ("cached_tokens", "Tokens of prompts that came from the prefix cache."),
    "computed_tokens": ("computed_tokens", "Tokens of prompts that the model has read."),
    "generated_tokens": ("generated_tokens", "Tokens of replies."),
    "steps": ("steps", "Steps of the model."),
    "pauses": ("pauses", "Times that a reply gave up its memory to older ones."),
}
_SCHEDULER_GAUGES = {
    "running": ("replies_running", "Replies that the model is working on."),
    "waiting": ("replies_waiting", "Replies in the queue."),
    "cached_sequences": ("cached_sequences", "Sequences that the prefix cache holds in memory."),
    "memory_bytes": ("cache_bytes", "The memory of running and cached sequences."),
    "most_memory_bytes": ("cache_limit_bytes", "The budget for that memory."),
    "disk_bytes": ("cache_disk_bytes", "The size of the cache's folder."),
}


class _SchedulerCounts(Collector):
    """Reads the scheduler's own counts at each scrape, so that a token costs nothing here."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        counts = self._scheduler.counts
        for field, (name, meaning) in _SCHEDULER_COUNTERS.items():
            yield CounterMetricFamily(f"kernweave_{name}", meaning, getattr(counts, field))
        for field, (name, meaning) in _SCHEDULER_GAUGES.items():
            yield GaugeMetricFamily(f"kernweave_{name}", meaning, getattr(counts, field))


class Metrics:
    def __init__(self, model: ServedModel, bridge: Bridge) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "kernweave_requests",
            "Requests that have ended.",
            ("endpoint", "status"),
            registry=registry,
        )
        self._first_token, self._duration = (
            Histogram(f"kernweave_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("request_duration", "From the arrival of a request for replies to its end."),
            )
        )
        meaning = "Replies that are being prepared, waiting, running or being sent."
        admitted = Gauge("kernweave_replies_admitted", meaning, registry=registry)
        admitted.set_function(lambda: bridge.places_taken)
        registry.register(_SchedulerCounts(model.scheduler))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def record(self, endpoint: str, exchange: Exchange) -> None:
        """Counts a request that has ended, and logs it unless it only asked about the server."""
        self._requests.labels(endpoint, exchange.status).inc()
        outcome = f"{endpoint} {exchange.status} {exchange.code}".rstrip()
        if header := _REFUSED_HEADERS.get(exchange.code):
            outcome += f": {exchange.request.headers.get(header, '')[:_LONGEST_HEADER]!a}"
        if exchange.answer is None or exchange.job is None:
            if exchange.code:
                log.info("%s", outcome)
            return
        counts, seconds = exchange.answer.token_counts(), time.monotonic() - exchange.started_at
        self._duration.observe(seconds)
        if exchange.job.first_token_at is not None:
            self._first_token.observe(exchange.job.first_token_at - exchange.started_at)
        log.info(
            "%s: %d prompt tokens (%d cached), %d generated, %.2f s", outcome, *counts, seconds
        )
