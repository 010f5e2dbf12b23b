"""`GET /metrics`. It needs no key, so no label holds an address, a task or anything that a client chose."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric

from forgeway.pool import NewCall, Pool, Unavailable

from .conversation import Refusal

log = logging.getLogger(__name__)

FRESH_SECONDS = 1.0
"""However often the route is called, the database is asked no more often than this."""
DATABASE_SECONDS = 3.0

_LOCAL = CollectorRegistry()
ProcessCollector(registry=_LOCAL)
_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_CALLS = Counter("forgeway_calls", "Calls stored.", ["protocol", "finish_reason"], registry=_LOCAL)
_REFUSED = Counter("forgeway_refused_calls", "Calls that got an error.", ["code"], registry=_LOCAL)
_EXCLUDED = Counter("forgeway_excluded_calls", "Calls that will not be trained on.", ["reason"], registry=_LOCAL)
_UPSTREAM = Counter("forgeway_upstream_calls", "Calls that an upstream answered.", ["upstream"], registry=_LOCAL)
_FORKS = Counter("forgeway_forks", "Calls that started a new branch.", ["reason"], registry=_LOCAL)
_PROMPT = Counter("forgeway_prompt_tokens", "Tokens in prompts.", registry=_LOCAL)
_CACHED = Counter("forgeway_cached_tokens", "Tokens in prompts that the engine had cached.", registry=_LOCAL)
_SAMPLED = Counter("forgeway_sampled_tokens", "Tokens in replies.", registry=_LOCAL)
_SECONDS = Histogram("forgeway_call_seconds", "From a request to its whole reply.", buckets=_BUCKETS, registry=_LOCAL)
_QUEUED = Histogram("forgeway_queued_seconds", "From a request to an engine.", buckets=_BUCKETS, registry=_LOCAL)


def count_call(call: NewCall, cached_tokens: int) -> None:
    excluded = call.excluded or (None if call.delivered else "undelivered")
    _CALLS.labels(call.protocol, call.finish_reason).inc()
    _PROMPT.inc(call.base_tokens + len(call.new_ids))
    _CACHED.inc(cached_tokens)
    _SAMPLED.inc(len(call.completion_ids))
    _SECONDS.observe(call.seconds)
    _QUEUED.observe(call.queued_seconds)
    if excluded:
        _EXCLUDED.labels(excluded).inc()
    if call.fork_reason:
        _FORKS.labels(call.fork_reason).inc()
    if log.isEnabledFor(logging.DEBUG):
        fields = {
            "protocol": call.protocol,
            "version": call.version,
            "prompt_tokens": call.base_tokens + len(call.new_ids),
            "sampled_tokens": len(call.completion_ids),
            "seconds": round(call.seconds, 3),
            "finish_reason": call.finish_reason,
            "fork_reason": call.fork_reason,
            "excluded": excluded,
        }
        log.debug("stored a call", extra={"fields": fields})


def count_upstream_call(upstream: str) -> None:
    _UPSTREAM.labels(upstream).inc()


def count_refusal(refusal: Refusal) -> None:
    _REFUSED.labels(refusal.code).inc()
    log.debug("refused a call", extra={"fields": {"status": refusal.status, "code": refusal.code}})


def metrics_routes(pool: Pool) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    experiment = _ExperimentMetrics(pool)
    local = _LOCAL if pool.settings.gateway.workers == 1 else _WorkerMetrics()

    @router.get("/metrics")
    async def metrics() -> Response:
        await experiment.refresh()
        return Response(generate_latest(local) + generate_latest(experiment), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _WorkerMetrics:
    """This process's metrics, labelled with its pid: a scrape reaches only one of the workers."""

    def collect(self) -> Iterator[Metric]:
        for family in _LOCAL.collect():
            family.samples = [one._replace(labels={**one.labels, "worker": str(os.getpid())}) for one in family.samples]
            yield family


class _ExperimentMetrics:
    """The figures that all gateways share. Through them the trainer needs no port of its own."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._status: dict[str, Any] | None = None
        self._read_at = -FRESH_SECONDS
        self._lock = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._lock:
            if time.monotonic() - self._read_at >= FRESH_SECONDS:
                try:
                    self._status = await asyncio.wait_for(self._pool.status(), DATABASE_SECONDS)
                except (Unavailable, TimeoutError):
                    self._status = None
                self._read_at = time.monotonic()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        yield GaugeMetricFamily("forgeway_database_up", "Whether Postgres answered.", int(status is not None))
        if status is None:
            return
        window, processes = status["window"], status["processes"]
        for name, meaning, value in (
            ("step", "Steps committed.", status["step"]),
            ("live_version", "The version that agents get.", status["version"]),
            ("newest_version", "The last version committed.", status["newest_version"]),
            ("window_head", "The lowest position that is open or finished.", status["head"]),
            ("window_capacity", "N.", window["capacity"]),
            ("window_width", "W.", window["width"]),
            ("calls_in_flight", "Over all gateways.", sum(one.get("calls", 0) for one in processes)),
        ):
            yield GaugeMetricFamily(f"forgeway_{name}", meaning, value)
        roles = [one["role"] for one in processes]
        engines = [*{engine["url"]: engine["state"] for one in processes for engine in one.get("engines", ())}.values()]
        figures = {name: value for name, value in (status["metrics"] or {}).items() if isinstance(value, int | float)}
        for name, meaning, label, values in (
            ("groups", "In the window.", "state", {state: window[state] for state in ("open", "finished", "claimed")}),
            ("processes", "Running.", "role", {role: roles.count(role) for role in ("gateway", "trainer")}),
            ("engines", "Listed.", "state", {state: engines.count(state) for state in ("up", "down", *engines)}),
            ("last_step", "The last step's steps.metrics.", "metric", figures),
        ):
            family = GaugeMetricFamily(f"forgeway_{name}", meaning, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
