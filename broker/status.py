"""What `status` says about workers and jobs, and what holds a job back."""

from dataclasses import asdict
from typing import Any

from promptmill.protocol.job_status import JobState
from promptmill.protocol.loading import earliest, in_words
from promptmill.protocol.messages import PoolState
from promptmill.protocol.parts import whole_ticket

from .models.registry import ModelRegistry
from .models.worker_health import Loss, Trouble, WorkerHealth, loading_of
from .scheduling.state import Job, Worker
from .storage.store import StoredJob

_BUSY_BROKER = 0.9
_WITHHELD = "only an admin may see the cause"
_WORKER_KEYS = ("id", "host", "pid", "model", "gpus", "rank", "side", "capacity")
_COUNTS = ("total", "completed", "failed", "cut_off", "prompt_tokens", "cached_tokens", "output_tokens")


def state_of(record: StoredJob) -> JobState:
    if record.halted:
        return "stopped" if record.halted == "stopped" else "cancelled"
    return "finished" if record.closed and not record.unfinished else "running"


def what_limits(job: Job, registry: ModelRegistry) -> str | None:
    """None while no worker is ready."""
    scheduler = registry.of(job)
    if not scheduler.ready[False]:
        return None
    if job.paused:
        return "reader"
    if registry.broker_load > _BUSY_BROKER:
        return "broker"
    starved = any(not worker.info.side for worker in scheduler.has_credit) and not job.backlog.size
    return "input" if starved and job.expects_more else "engines"


def awaited_model(model: str, registry: ModelRegistry) -> str:
    """The name of a model that no ready worker has, with the reason if one is known."""
    # Until a first model is ready, a job that named none waits for whichever comes.
    schedulers = [scheduler for name, scheduler in registry.schedulers.items() if model in (name, "")]
    workers = [worker for scheduler in schedulers for worker in scheduler.workers.values()]
    loading = earliest(filter(None, map(loading_of, workers)))
    name = model or "any model"
    states = {worker.state for worker in workers}
    if loading:
        return f"{name} ({in_words(loading)})"
    if "asleep" in states or model in registry.asleep:
        return f"{name} (asleep until wake_up)"
    if "paused" in states:
        return f"{name} (paused until resume_generation)"
    return f"{name} (waiting for its turn on the GPUs)" if model in registry.taking_turns else name


def describe_model(name: str, state: PoolState, registry: ModelRegistry) -> dict[str, Any]:
    return {
        "name": name,
        "paused": state.paused,
        "sleeping": state.sleep_level is not None,
        "takes_turns": name in registry.taking_turns,
        "weight_version": state.weights.version,
        "loras": {name: adapter.number for name, adapter in state.adapters.items()},
    }


def describe_workers(
    heard_at: dict[Worker, float], health: WorkerHealth, now: float, *, with_causes: bool
) -> dict[str, list[dict[str, Any]]]:
    """Those that are connected, and those that are lost. An engine's last words may quote any tenant's prompt."""

    def describe(worker: Worker, trouble: Trouble | None) -> dict[str, Any]:
        loss = health.losses.get(worker.info.id)
        if trouble and trouble.kind != "stuck" and not with_causes:
            trouble = trouble._replace(cause=_WITHHELD)
        return _describe_worker(worker) | {
            "trouble": trouble._asdict() if trouble else None,
            "losses": loss.count if loss else 0,
            "last_loss": {"at": loss.at, "cause": loss.cause if with_causes else _WITHHELD} if loss else None,
        }

    def describe_lost(loss: Loss) -> dict[str, Any]:
        at_rest = {"requests": 0, "running": 0, "cache_usage": 0.0}
        return describe(loss.worker, loss.trouble_while_away(now)) | at_rest

    present = {worker.info.id for worker in heard_at}
    return {
        "workers": [describe(worker, health.trouble(worker, at, now)) for worker, at in heard_at.items()],
        "lost_workers": [describe_lost(loss) for name, loss in health.losses.items() if name not in present],
    }


def _describe_worker(worker: Worker) -> dict[str, Any]:
    return {
        **{key: getattr(worker.info, key) for key in _WORKER_KEYS},
        "state": worker.state,
        "loading": asdict(loading) if (loading := loading_of(worker)) else None,
        "error": worker.error,
        "requests": worker.active,
        "running": worker.heartbeat.running,
        "cache_usage": worker.heartbeat.cache_usage,
        "cache_tokens": worker.cache_tokens,
        "cache_costs": asdict(worker.cache_costs),
        "max_num_seqs": worker.max_num_seqs,
    }


def describe_stored(
    record: StoredJob, job: Job | None, registry: ModelRegistry, limited_by: str | None
) -> dict[str, Any]:
    """`job` is the scheduler's window, while it has one. After that, `limited_by` is for the whole run."""
    return {
        "id": record.id,
        "name": record.name,
        "tenant": record.tenant,
        "kind": "stored",
        "origin": record.origin,
        "model": record.model or None,
        "state": state_of(record),
        "ended_as": record.halted if record.halted in ("expired", "failed") else None,
        "priority": record.priority,
        "closed": bool(record.closed),
        **{count: getattr(record, count) for count in _COUNTS},
        "weights": record.weights,
        "created_at": record.created_at,
        "expires_at": record.expires_at,
        **_AT_REST,
        "limited_by": limited_by,
        "concurrency": record.concurrency or None,
        **(_in_motion(job, registry) if job else {}),
    }


def describe_live(job: Job, registry: ModelRegistry) -> dict[str, Any]:
    """It has a stored job's keys, with None for what only its client knows, such as how many rows failed."""
    return {
        "id": job.id,
        **dict.fromkeys(("name", "origin", "ended_as", "weights", "created_at", "expires_at", *_COUNTS)),
        "closed": not job.expects_more,
        "tenant": job.tenant,
        "kind": "live",
        "model": job.model or None,
        "state": "running",
        "priority": job.priority,
        "total": job.finished + job.unfinished,
        "completed": job.finished,
        "output_tokens": job.output_tokens,
        "concurrency": job.concurrency or None,
        **_AT_REST,
        **_in_motion(job, registry),
    }


_AT_REST = {"running": 0, "suspects": 0, "unfinished_tokens": 0, "seconds_left": None, "waiting_for": None}


def _in_motion(job: Job, registry: ModelRegistry) -> dict[str, Any]:
    scheduler = registry.of(job)
    held = scheduler.leases.of_job(job.id)
    motion: dict[str, Any] = {
        "running": len(set(map(whole_ticket, held))) if job.divisions else len(held),
        "suspects": len(scheduler.isolation.waiting.get(job, ())),
        "unfinished_tokens": job.unfinished_tokens,
        "seconds_left": job.seconds_left,
        "limited_by": what_limits(job, registry),
    }
    if registry.lacks_a_worker(job):
        resting = any(worker.state in ("paused", "asleep") for worker in scheduler.workers.values())
        reason = "the pool to resume" if resting else f"a worker with {awaited_model(job.model, registry)}"
        reason = "a control that mends the failed workers" if scheduler.failures() else reason
        motion |= {"state": "waiting", "waiting_for": reason, "seconds_left": None}
    return motion
