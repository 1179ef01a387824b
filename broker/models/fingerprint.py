"""Compares workers' fingerprints: their weights, and the settings that change an answer.

A model's name must stand for one model, or a job's outputs would differ by the worker that ran them.
"""

from collections.abc import Iterable

from promptmill.fingerprint import OLD_WEIGHTS

from ..scheduling.state import Worker

WEIGHTS = "weights"


def other_weights(jobs: list[str]) -> str | None:
    if not jobs:
        return None
    return (
        f"these jobs were begun with other weights than this worker has: {', '.join(jobs[:5])}. Give it those weights "
        "or another --served-model-name. Or else give up the jobs with `promptmill cancel`, "
        "for which `promptmill broker` on the same --state is enough"
    )


def job_has_other_weights(name: str | None) -> str:
    return (
        f"job {name!r} was begun with other weights than its model's workers now have. "
        "Start them with those weights, or begin again as a new job"
    )


def difference(newcomer: Worker, others: Iterable[Worker], *, weights_were_replaced: bool) -> str | None:
    """Why the newcomer may not join. Workers that are leaving do not count, so that a pool can change its model."""
    staying = (w for w in others if w.fingerprint and w is not newcomer and w.state not in ("draining", "dead"))
    if (other := next(staying, None)) is None:
        return None
    may_differ = {OLD_WEIGHTS, WEIGHTS} if weights_were_replaced else {OLD_WEIGHTS}
    # A worker reports every field that it knows, also an unset one. So one that it lacks is unknown, and matches.
    unlike = [
        f"{name} {value} where they have {other.fingerprint[name]}"
        for name, value in sorted(newcomer.fingerprint.items())
        if other.fingerprint.get(name, value) != value and name not in may_differ
    ]
    if not unlike:
        return None
    return (
        f"this worker differs from the others of {newcomer.info.model[:200]}, such as {other.info.id[:200]}: "
        f"it has {', and '.join(unlike)[:2000]}. "
        "Start it as they were started, or give it another --served-model-name"
    )
