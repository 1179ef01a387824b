"""How long each running job has left.

A job's pace changes whenever another starts or ends, so its recent pace says little. What one of its rows costs does
not change. That cost is measured in worker-seconds, and the jobs are then played out by the scheduler's rules.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from .json_checks import Json

_LEAST_S = 4.0
_WINDOW_S = 30.0
_MOST_SAMPLES = 3600


class _Sample(NamedTuple):
    time: float
    worker_s: float  # what the job has had of the workers so far
    ended: int  # rows


class _Cost:
    """Of one job's rows."""

    def __init__(self, job: Json) -> None:
        self._first_ended, self._worker_s = _ended(job), 0.0
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self.row_s: float | None = None

    def note(self, job: Json, worker_s: float, now: float) -> None:
        self._worker_s += worker_s
        samples, ended = self._samples, _ended(job)
        if samples and ended < samples[-1].ended:  # its failed rows were queued again
            samples.clear()
        # Only moments at which rows have ended count. Before the first, the engines were still filling up.
        if ended == (samples[-1].ended if samples else self._first_ended):
            return
        samples.append(_Sample(now, self._worker_s, ended))
        # Rows that start together end together, so a window must see all that the workers hold pass through.
        while (
            len(samples) > 2 and now - samples[1].time >= _WINDOW_S and ended - samples[1].ended >= 2 * job["running"]
        ):
            samples.popleft()
        first = samples[0]
        if now - first.time >= _LEAST_S and ended - first.ended >= job["running"]:
            self.row_s = (self._worker_s - first.worker_s) / (ended - first.ended) or None


class TimeLeft:
    """Give it the pool's overview about once a second."""

    def __init__(self) -> None:
        self._costs: dict[str, _Cost] = {}
        self._noted_at: float | None = None
        self.seconds: dict[str, float] = {}  # by job id, for those of which enough is known

    def note(self, overview: Json, now: float) -> None:
        """Bring `seconds` up to date."""
        elapsed_s, self._noted_at = 0.0 if self._noted_at is None else now - self._noted_at, now
        workers = working(overview)
        by_model: defaultdict[str, list[Json]] = defaultdict(list)
        for job in overview["running_jobs"]:
            by_model[job["model"]].append(job)
        self._costs = {job["id"]: self._costs.get(job["id"]) or _Cost(job) for job in overview["running_jobs"]}
        self.seconds = {}
        for model, jobs in by_model.items():
            held = sum(job["running"] for job in jobs)
            for job in jobs:
                self._costs[job["id"]].note(job, elapsed_s * workers[model] * job["running"] / (held or 1), now)
            if workers[model]:
                self._play_out(jobs, workers[model])

    def _play_out(self, jobs: list[Json], workers: int) -> None:
        """The lowest priority goes first. Its tenants get equal shares, and so do each tenant's jobs."""
        clock_s = 0.0
        for priority in sorted({job["priority"] for job in jobs}):
            work_s, tenants = dict[str, float](), dict[str, str]()
            for job in (job for job in jobs if job["priority"] == priority):
                if row_s := self._costs[job["id"]].row_s:
                    work_s[job["id"]], tenants[job["id"]] = row_s * _unfinished(job), job["tenant"]
                elif _unfinished(job) > job["running"]:
                    return  # nobody knows yet for how long it will hold the others back
            while work_s:
                counts = Counter(tenants[each] for each in work_s)
                shares = {each: workers / len(counts) / counts[tenants[each]] for each in work_s}
                step_s, first = min((work_s[each] / shares[each], each) for each in work_s)
                self.seconds[first] = clock_s = clock_s + step_s
                work_s = {each: left - step_s * shares[each] for each, left in work_s.items() if each != first}


def working(overview: Json) -> Counter[str]:
    """For each model, how many workers can run any of its rows now."""
    ready = [worker for worker in overview["workers"] if worker["state"] == "ready" and not worker["side"]]
    return Counter(worker["model"] for worker in ready if (worker["trouble"] or {}).get("kind") != "stuck")


def _ended(job: Json) -> int:
    return int(job["completed"] + job["failed"])


def _unfinished(job: Json) -> int:
    return int(job["total"]) - _ended(job)
