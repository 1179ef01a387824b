"""How much of one job's waiting requests each worker is offered, and in which order."""

from collections.abc import Iterator
from typing import NamedTuple

from .resting_rows import RestingRows
from .state import Job, Leases, Worker
from .worker_speed import WorkerSpeeds


class Offer(NamedTuple):
    """The worker takes from its lane. The next offer is worked out only once it has."""

    worker: Worker
    most: int  # the requests that it may then hold, of all jobs
    fresh: bool = False  # it also takes from the queue
    steal: bool = False  # and then from other workers' lanes


def of_requests(
    job: Job, workers: list[Worker], outstanding: int, sharers: int, speeds: WorkerSpeeds
) -> Iterator[Offer]:
    """An even share keeps the first worker with room from taking all of a small job, or of a tail."""
    if job.rank is not None:
        yield from (Offer(worker, worker.limit, fresh=True, steal=True) for worker in workers)
        return
    share = -(-outstanding // max(1, sharers))
    workers = sorted(workers, key=lambda worker: worker.active)
    for worker in [worker for worker in workers if worker.info.id in job.backlog.lanes]:
        # A prefix's next request may come before the worker has reported its last, so there is room for both.
        yield Offer(worker, min(_with_slack(share), max(2, speeds.share(worker, outstanding, even=share))))
    for worker in workers:
        most = min(share, speeds.share(worker, outstanding, even=share))
        yield Offer(worker, most, fresh=True, steal=not (job.upstream and worker.active))


def of_turns(job: Job, resting: RestingRows, workers: list[Worker], leases: Leases) -> Iterator[Offer]:
    """A pipeline's rows are shared out by the sizes of the caches. Those between two turns count where they were.

    Its requests alone would mislead: a worker's next turns come in a burst, while the others' rows are with the client.
    """
    rows = len(job.entries) + sum(resting.on(worker.info.id) for worker in workers)
    caches = {worker: max(1, worker.cache_tokens) for worker in workers}
    all_caches = sum(caches.values())
    share = {worker: -(-rows * cache // all_caches) for worker, cache in caches.items()}

    def held(worker: Worker) -> int:
        return len(leases.of_worker(worker).get(job.id, ()))

    def room(worker: Worker) -> int:
        return share[worker] - held(worker) - resting.on(worker.info.id)

    for worker in [worker for worker in workers if worker.info.id in job.backlog.lanes]:
        yield Offer(worker, worker.active + max(2, _with_slack(share[worker])) - held(worker))
    for worker in sorted(workers, key=room, reverse=True):
        yield Offer(worker, worker.active + room(worker), fresh=True, steal=True)


def _with_slack(share: int) -> int:
    """A cached prefix is worth a little imbalance."""
    return share + share // 4 + 1
