"""A run that stops early waits for its requests to an API, which charges whether or not we take the answers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.transport.connection import Connection
from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.errors import PromptmillError
from promptmill.protocol.job_status import JobStatus

from .answers import Totals

log = logging.getLogger("promptmill")

_POLL_S = 0.05
_ASK_S = 2.0  # A pool that has gone must not hold up Ctrl-C.

_Report = Callable[[LiveJobState], Awaitable[JobStatus]]


async def wait_for_apis(connection: Connection, totals: Totals, report: _Report, timeout_s: float) -> None:
    """Start no more of the run's requests, and wait for those that an API has. Call this on the connection's loop."""
    models = PoolFingerprints(connection)

    async def is_being_paid_for(job: LiveJobState) -> bool:
        with suppress(TimeoutError, PromptmillError):
            async with asyncio.timeout(_ASK_S):
                if (await report(job))["running"]:
                    return (await models.identity(job.model, None)).parts.get("engine") == "api"
        return False

    async def must_wait() -> bool:
        # The rows go on meanwhile, and may open a job for another model.
        jobs = [job for job in totals.live_jobs if job.counts.finished < job.counts.queued and not job.error]
        for job in totals.live_jobs:
            job.is_held = True
        for job in jobs:
            connection.touch(job)
        await asyncio.sleep(_POLL_S)
        return any(await asyncio.gather(*map(is_being_paid_for, jobs)))

    if await must_wait():
        log.info("Finishing the rows that are running, for up to %g s.", timeout_s)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while await must_wait():
                    pass
