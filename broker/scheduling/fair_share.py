"""How the workers' room is shared among the jobs of one priority: evenly among tenants, and then among their jobs."""

from collections import Counter
from collections.abc import Callable, Mapping

from .state import Job

Serve = Callable[[Job, int], int]  # hands out up to so many of a job's requests, and returns how many went


def among_tenants(jobs: Mapping[str, list[Job]], held: Counter[str], room: Callable[[], int], serve: Serve) -> None:
    """Level the requests that the tenants have `held` by workers, however many jobs each has. Both are by tenant."""
    wanting = list(jobs)
    while wanting and (free := room()):
        tenant = min(wanting, key=lambda each: held[each])
        level = -(-(free + sum(held[each] for each in wanting)) // len(wanting))
        quota = min(free, level - held[tenant])
        given = _among_jobs(jobs[tenant], quota, serve)
        held[tenant] += given
        if given < quota:
            wanting.remove(tenant)


def _among_jobs(jobs: list[Job], quota: int, serve: Serve) -> int:
    """What one job cannot use goes to the others. Returns how many requests went."""
    unused = quota
    while jobs and unused:
        each, wanting = -(-unused // len(jobs)), []
        for job in jobs:
            given = serve(job, min(each, unused))
            unused -= given
            if given and job.backlog.size:
                wanting.append(job)
            if not unused:
                break
        jobs = wanting
    return quota - unused
