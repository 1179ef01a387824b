"""Runs and stored jobs together: a page of those that match a search, and all of them in sum."""

from collections import Counter
from typing import Any

from promptmill.protocol.messages import ListJobs

from ..models.registry import ModelRegistry
from ..status import state_of
from ..storage.store import StoredJob
from .live import LiveJobs
from .stored import StoredJobs

MOST_RUNNING_JOBS = 256


def search(stored: StoredJobs, live: LiveJobs, call: ListJobs) -> dict[str, Any]:
    """Runs come first, then the other jobs that are not over, and within each kind the newest."""
    runs = [run for run in reversed(live.describe_runs(call.tenant)) if call.state in (None, run["state"])]
    found = [record for record in reversed(stored.records.values()) if call.tenant in (None, record.tenant)]
    for word in call.words.casefold().split():
        runs = [run for run in runs if word in run["name"].casefold()]
        found = [record for record in found if word in (record.name or "").casefold()]
    if call.state in ("running", "waiting"):
        found = [record for record in found if record.id in stored.feeders]
        found = [record for record in found if stored.is_waiting(record) == (call.state == "waiting")]
    elif call.state:
        found = [record for record in found if (record.halted or state_of(record)) == call.state]
    else:
        found.sort(key=lambda record: record.id not in stored.feeders)
    matches: list[dict[str, Any] | StoredJob] = [*runs, *found]
    page = matches[call.offset : call.offset + call.limit]
    jobs = [job if isinstance(job, dict) else stored.describe(job) for job in page]
    return {"jobs": jobs, "matches": len(matches)}


def summarize_jobs(stored: StoredJobs, live: LiveJobs, registry: ModelRegistry, tenant: str | None) -> dict[str, Any]:
    """Some ask for this every second, so it looks at no job that is over.

    `running_jobs` has the runs and the stored jobs that have rows left and a worker, unless there are very many.
    """
    counts, backlog = stored.index.counts(tenant), Counter(dict.fromkeys(registry.models, 0))
    running = []
    for record in map(stored.records.__getitem__, stored.feeders):
        if tenant in (None, record.tenant):
            backlog[record.model] += record.unfinished
            if stored.is_waiting(record):
                counts["running"] -= 1
                counts["waiting"] += 1
            elif record.unfinished:
                running.append(record)
    calls = [each.job for each in live.jobs.values() if tenant in (None, each.job.tenant)]
    for job in calls:
        backlog[job.model] += job.unfinished
    runs = live.describe_runs(tenant)
    counts.update(run["state"] for run in runs)
    running_runs = [
        run for run in runs if run["state"] == "running" and run["total"] > run["completed"] + run["failed"]
    ]
    are_few = len(running) + len(running_runs) <= MOST_RUNNING_JOBS
    return {
        "job_counts": dict(counts),
        "live_calls": len(calls) - len(runs),
        "backlog": {model: min(count, 2**62) for model, count in backlog.items()},
        "running_jobs": [*map(stored.describe, running), *running_runs] if are_few else [],
    }
