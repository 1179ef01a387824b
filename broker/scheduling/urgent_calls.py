"""Which calls do not wait for room in an engine.

A small call is *urgent* on a worker that runs a job of a later priority, or a large job of its own priority. It goes
there without credit, and the engine starts it at once. Rows that pause for it have to compute their context again, so
a worker holds only so many urgent requests.
"""

from collections.abc import Mapping

from .state import Job, Leases, Worker

SMALL_CALL = 32  # unfinished requests
MOST_URGENT = 128  # on one worker, and never more than half of its batch


def is_small(job: Job) -> bool:
    return job.unfinished <= SMALL_CALL


def _standing(job: Job) -> tuple[int, bool]:
    """The lower, the more urgent."""
    return job.priority, not is_small(job)


class UrgentCalls:
    def __init__(self, jobs: Mapping[str, Job], leases: Leases) -> None:
        self._jobs, self._leases = jobs, leases

    def room(self, worker: Worker, job: Job) -> int:
        """How many of the job's requests could now be urgent on this worker."""
        if not (worker.max_num_seqs and is_small(job)):
            return 0
        batch = self._least_urgent_job(worker)
        if batch is None or _standing(job) >= _standing(batch):
            return 0
        held = self._leases.of_worker(worker)
        worker.urgent_jobs = {job_id for job_id in worker.urgent_jobs if job_id in held}
        most = min(MOST_URGENT, max(1, worker.max_num_seqs // 2))
        return max(0, most - sum(len(held[job_id]) for job_id in worker.urgent_jobs))

    def note_assigned(self, worker: Worker, job: Job) -> bool:
        """Returns whether the requests are urgent."""
        if self.room(worker, job):
            worker.urgent_jobs.add(job.id)
            return True
        batch = self._least_urgent_job(worker)
        if batch is None or _standing(job) >= _standing(batch):
            worker.least_urgent_job = job.id
        return False

    def _least_urgent_job(self, worker: Worker) -> Job | None:
        """A worker may hold thousands of calls, so they are searched only when the one that was known has left."""
        held = self._leases.of_worker(worker)
        if worker.least_urgent_job not in held or worker.least_urgent_job not in self._jobs:
            newest_first = [self._jobs[job_id] for job_id in reversed(held) if job_id in self._jobs]
            worker.least_urgent_job = max(newest_first, key=_standing).id if newest_first else ""
        return self._jobs.get(worker.least_urgent_job)
