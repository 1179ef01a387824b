"""How long each job has left. The progress bar, `status` and the dashboard all show what is worked out here.

A job's pace changes whenever another starts or ends, so its recent pace says little. Its remaining work is priced in
seconds of a worker (`job_cost.py`), and the jobs are then played out in the order of their priorities.
"""

from collections import Counter
from collections.abc import Mapping

from promptmill.protocol.limits import HEARTBEAT_S
from promptmill.protocol.messages import Heartbeat, StepTimes

from ..scheduling.scheduler import Scheduler
from ..scheduling.state import Job
from .job_cost import LEAST_ROWS, JobCost

_MOST_JOBS = 128  # Playing out more would hold up the broker.
_LEAST_S = 3.0  # With less to go, the age of an estimate is too large a part of it.
_ALONE = 0.9  # With this share of the workers, the engines' steps are the job's own.
_MEMORY = 0.75  # of a share's weight is left after each update
_LEAST_SHARE = 0.01  # for a job that waits behind another
_LAST_ROUNDS = 2  # When the workers hold most of what is left, only the longest answers count.


class TimeLeft:
    """Of one model's jobs. Give it each heartbeat, and call `update` about as often."""

    def __init__(self) -> None:
        self._costs: dict[Job, JobCost] = {}
        self._recent_shares: dict[Job, float] = {}
        self._steps, self._new_tokens = StepTimes(), Counter[str]()  # since the last update
        self._updated_at = 0.0

    def note(self, heartbeat: Heartbeat) -> None:
        self._steps = self._steps.plus(heartbeat.steps)
        self._new_tokens.update(heartbeat.new_tokens)

    def update(self, scheduler: Scheduler, workers: int, now: float) -> None:
        """Set each job's `seconds_left`. `workers` counts those that can run any row now."""
        for job in self._costs:
            job.seconds_left = None
        # Small calls come and go. They slow the others, which shows in what those cost.
        jobs = [job for job in scheduler.followed.values() if job.finished + job.unfinished >= LEAST_ROWS]
        held = {job: len(scheduler.leases.of_job(job.id)) for job in jobs} if len(jobs) <= _MOST_JOBS else {}
        shares = self._share_out(held, workers, now)

        batch_sizes = [worker.heartbeat.running for worker in scheduler.workers.values()]
        batch_size, all_started = max(batch_sizes, default=0), sum(batch_sizes)
        work_s: dict[Job, float | None] = {}
        for job, its_held in held.items():
            if job.work_left:
                cost = self._costs.get(job) or self._costs.setdefault(job, JobCost(job.work_left, now))
                cost.note(job, job.work_left, scheduler.leases.of_job(job.id), now)
                if job.work_left.rows > _LAST_ROUNDS * its_held:
                    started = min(its_held, round(shares[job] * all_started))
                    work_s[job] = None if job.paused else cost.of_the_rest(its_held, started, batch_size)
            elif job.unfinished > its_held:
                work_s[job] = None
        if workers:
            self._play_out(work_s, workers)

    def _share_out(self, held: dict[Job, int], workers: int, now: float) -> dict[Job, float]:
        """Divide the time since the last update among the jobs, and return their shares.

        Each sequence in a step gains a token, so tokens show who had the steps. Scoring makes none, and goes by leases.
        """
        worker_s, self._updated_at = workers * (now - self._updated_at), now
        steps, tokens = self._steps, {job: self._new_tokens[job.id] for job in held}
        self._steps, self._new_tokens = StepTimes(), Counter()
        self._costs = {job: cost for job, cost in self._costs.items() if job in held}
        shares = _shares(tokens if any(tokens.values()) else held)
        for job, cost in self._costs.items():
            mixed = StepTimes(all_s=shares[job] * steps.all_s, unknown_s=shares[job] * steps.all_s)
            cost.spend(shares[job] * worker_s, tokens[job], steps if shares[job] >= _ALONE else mixed)
        self._recent_shares = {job: _MEMORY * self._recent_shares.get(job, 0.0) + shares[job] for job in shares}
        return shares

    def _play_out(self, work_s: dict[Job, float | None], workers: int) -> None:
        """The lowest priority goes first. Its jobs share the workers in the proportions that they have had lately."""
        clock_s = -HEARTBEAT_S  # An estimate is about that old when it is seen.
        for priority in sorted({job.priority for job in work_s}):
            peers = [job for job in work_s if job.priority == priority]
            left_s = {job: seconds for job in peers if (seconds := work_s[job]) is not None}
            if len(left_s) < len(peers):
                return  # Nobody knows yet for how long one of them will hold the others back.
            while left_s:
                shares = _shares({job: max(self._recent_shares[job], _LEAST_SHARE) for job in left_s})
                first = min(left_s, key=lambda job: left_s[job] / shares[job])
                step_s = left_s.pop(first) / shares[first]
                clock_s += step_s / workers
                first.seconds_left = clock_s if clock_s >= _LEAST_S else None
                left_s = {job: seconds - step_s * shares[job] for job, seconds in left_s.items()}


def _shares(amounts: Mapping[Job, float]) -> dict[Job, float]:
    """Each one's part of the whole. Where all have nothing, their parts are equal."""
    total = sum(amounts.values())
    return {job: amount / total if total else 1 / len(amounts) for job, amount in amounts.items()}
