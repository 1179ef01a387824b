"""/health for probes, and /metrics for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from promptmill.errors import PoolError, WaitTimeoutError
from promptmill.protocol import messages as m

from .backend import Backend, TheBackend
from .json_checks import Json
from .monitor import Rates

router = APIRouter()

_PATIENCE_S = 3.0
_JOB_STATES = ("waiting", "running", "finished", "cancelled", "stopped")
_TROUBLES = ("lost", "restarting", "stuck")
_COUNTERS = {
    "completed": ("requests_completed", "Requests that succeeded"),
    "failed": ("requests_failed", "Requests that ended with an error"),
    "retries": ("request_retries", "Requests that were taken back from a worker, to run again"),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished requests"),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache"),
    "output_tokens": ("output_tokens", "Tokens generated"),
}
_WORKER_GAUGES = {
    "requests": "Requests that a worker holds",
    "running": "Sequences that a worker's engine has started",
    "cache_usage": "The share of a worker's KV cache that is in use",
}


async def fresh_overview(backend: Backend) -> Json:
    try:
        return await backend.overview(_PATIENCE_S)
    except WaitTimeoutError:
        raise PoolError(f"the broker did not answer within {_PATIENCE_S:g} s", "no_broker") from None


@router.get("/health")
async def health(backend: TheBackend, ready: bool = False) -> Json:
    """A pool with no worker is healthy, since it takes batches. `ready` asks for a worker as well."""
    workers = sum(worker["state"] == "ready" for worker in (await fresh_overview(backend))["workers"])
    if ready and not workers:
        raise PoolError("no worker is ready", "no_worker")
    return {"status": "ok", "ready_workers": workers}


@router.get("/metrics")
async def metrics(backend: TheBackend, request: Request) -> Response:
    try:
        status = await fresh_overview(backend)
    except PoolError:
        status = None
    reading = _Reading(status, request.state.monitor.rates, request.state.slots.taken, request.state.budget.held_bytes)
    return Response(generate_latest(reading), media_type=CONTENT_TYPE_LATEST)


@dataclass
class _Reading(Collector):
    status: Json | None
    rates: Rates
    live_requests: int
    held_bytes: int

    def collect(self) -> Iterator[Metric]:
        yield _gauge("broker_up", "Whether the broker answers", [], {(): self.status is not None})
        yield _gauge("live_requests", "Live HTTP requests in this gateway", [], {(): self.live_requests})
        yield _gauge("held_bytes", "What this gateway's requests hold in memory", [], {(): self.held_bytes})
        if (status := self.status) is None:
            return  # a backlog of 0 would tell an autoscaler to stop every worker
        waiting = {(model,): count for model, count in (status["backlog"] or {"": 0}).items()}
        yield _gauge("backlog_requests", "Requests that wait or run", ["model"], waiting)
        # KEDA reads only the first series of a metric, and cannot add them up.
        yield _gauge("pool_backlog_requests", "The same, for all models together", [], {(): sum(waiting.values())})
        yield _gauge("output_tokens_per_second", "Over the last five seconds", [], {(): self.rates.output_tokens})
        yield _gauge("broker_load", "The share of its time that it is busy", [], {(): status["broker"]["load"]})
        for key, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"promptmill_{name}", meaning, status["totals"][key])
        jobs = Counter[str](status["job_counts"])
        yield _gauge("jobs", "Stored jobs", ["state"], {(state,): jobs[state] for state in _JOB_STATES})
        workers = {(worker["id"], worker["model"]): worker for worker in status["workers"]}
        states = {(*key, s): w["state"] == s for key, w in workers.items() for s in get_args(m.WorkerState)}
        yield _gauge("worker_state", "1 for the state that a worker is in", ["worker", "model", "state"], states)
        troubles = Counter(w["trouble"]["kind"] for w in status["workers"] + status["lost_workers"] if w["trouble"])
        yield _gauge(
            "workers_in_trouble", "Workers that are unwell", ["kind"], {(kind,): troubles[kind] for kind in _TROUBLES}
        )
        for name, meaning in _WORKER_GAUGES.items():
            yield _gauge(f"worker_{name}", meaning, ["worker", "model"], {key: w[name] for key, w in workers.items()})


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"promptmill_{name}", meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge
