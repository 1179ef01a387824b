"""What is known about all stored jobs together, kept up as each changes.

A pool may have tens of thousands of jobs that are over, so nothing that runs often may look at each of them.
"""

import heapq
from collections import Counter, defaultdict

from promptmill.protocol.job_status import JobState

from ..status import state_of
from ..storage.store import StoredJob


class JobIndex:
    """Call `note` after each change to a job."""

    def __init__(self) -> None:
        self._noted: dict[StoredJob, tuple[JobState, float | None]] = {}
        self._counts: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # by tenant; None has them all
        # A heap. It also has the entries of jobs that have since been deleted or given another time.
        self._expiries: list[tuple[float, int, StoredJob]] = []

    def note(self, record: StoredJob) -> None:
        """The job is new, has changed, or was deleted."""
        state, expires_at = self._noted.pop(record, (None, None))
        if state:
            self._count(record, state, -1)
        if record.name is None:
            return
        self._noted[record] = state_of(record), record.expires_at
        self._count(record, state_of(record), +1)
        if record.expires_at is not None and record.expires_at != expires_at:
            heapq.heappush(self._expiries, (record.expires_at, record.number, record))
            if len(self._expiries) > 2 * len(self._noted):
                self._expiries = sorted((at, r.number, r) for r, (_, at) in self._noted.items() if at is not None)

    def counts(self, tenant: str | None) -> Counter[str]:
        """The jobs in each state. Those that wait for a worker count as running."""
        return Counter(self._counts.get(tenant))

    def pop_expired(self, now: float) -> StoredJob | None:
        """A job whose time has come, which the caller must delete."""
        while self._expiries and self._expiries[0][0] <= now:
            expires_at, _, record = heapq.heappop(self._expiries)
            if record in self._noted and record.expires_at == expires_at:
                return record
        return None

    def _count(self, record: StoredJob, state: JobState, change: int) -> None:
        self._counts[None][state] += change
        self._counts[record.tenant][state] += change
