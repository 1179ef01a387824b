"""What the broker says about one job. The docstring of `AsyncJob.status` explains each key."""

from typing import Literal, TypedDict

from .job_creator import Origin

JobState = Literal["waiting", "running", "finished", "cancelled", "stopped"]


class JobStatus(TypedDict):
    """The status of a stored job or of a run. A plain live call has None for what only its client knows."""

    id: str
    name: str
    tenant: str
    kind: Literal["live", "stored"]
    origin: Origin
    model: str | None
    state: JobState
    ended_as: Literal["expired", "failed"] | None
    priority: int
    closed: bool
    total: int
    completed: int
    failed: int
    cut_off: int
    running: int
    suspects: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    unfinished_tokens: int
    weights: str | None
    created_at: float
    expires_at: float | None
    seconds_left: float | None
    limited_by: str | None
    waiting_for: str | None
    concurrency: int | None
