"""The jobs in sum, for those who ask every second. It looks at no job that is over."""

from collections import Counter
from typing import Any

from ..models.registry import ModelRegistry
from .live import LiveJobs
from .stored import StoredJobs

MOST_RUNNING_JOBS = 256


def summarize_jobs(stored: StoredJobs, live: LiveJobs, registry: ModelRegistry, tenant: str | None) -> dict[str, Any]:
    """`running_jobs` has the stored jobs that have rows left and a worker. It is empty if there are very many."""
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
        backlog[job.model] += len(job.entries) + job.upstream
    return {
        "job_counts": dict(counts),
        "live_calls": len(calls),
        "backlog": {model: min(count, 2**62) for model, count in backlog.items()},
        "running_jobs": [stored.describe(record) for record in running] if len(running) <= MOST_RUNNING_JOBS else [],
    }
