"""The pool as a whole, and who is looking at it."""

import time

from fastapi import APIRouter, Request

from ..backend import TheBackend
from ..json_checks import Json
from ..metrics import fresh_overview
from ..monitor import Monitor

router = APIRouter()


@router.get("/state")
async def state(backend: TheBackend, request: Request, since: float = 0) -> Json:
    """With the rates that are newer than `since`. The backlog is the caller's own, and the totals are the pool's."""
    monitor: Monitor = request.state.monitor
    overview = await fresh_overview(backend)
    served = {worker["model"] for worker in overview["workers"] if _can_run_any_row(worker)}
    resting = {model["name"] for model in overview["models"] if model["paused"] or model["sleeping"]}
    # A job whose rows are all running holds no other back, and may well end before anything is known about it.
    jobs = [job for job in overview["running_jobs"] if job["total"] > job["completed"] + job["failed"] + job["running"]]
    times = [job["seconds_left"] for job in jobs]
    return {
        **{key: overview[key] for key in ("models", "totals", "broker", "live_calls")},
        "workers": overview["workers"] + overview["lost_workers"],
        "caller": {"name": backend.key_name, "tenant": backend.tenant} if backend.key_name else None,
        "backlog": sum(overview["backlog"].values()),
        "unserved": sum(count for model, count in overview["backlog"].items() if model not in served | resting),
        "held_back": sum(count for model, count in overview["backlog"].items() if model in resting),
        "seconds_left": None if None in times else max(filter(None, times), default=None),
        "history": [rates._asdict() for rates in monitor.history if rates.time > since],
        "time": time.time(),
    }


def _can_run_any_row(worker: Json) -> bool:
    is_stuck = worker["trouble"] and worker["trouble"]["kind"] == "stuck"
    return worker["state"] == "ready" and not (worker["side"] or is_stuck)
