"""When requests that wait in a busy engine should move to another.

A request that moves leaves its family and its cached prefix behind, so that happens only once a worker is nearly idle.
"""

from collections.abc import Collection, Iterator

from .state import Job, Worker
from .worker_speed import WorkerSpeeds

NEARLY_IDLE = 4  # a worker is, if another holds this many times as much


def plan(
    crowded: Collection[Worker], with_room: Collection[Worker], speeds: WorkerSpeeds
) -> Iterator[tuple[Worker, int]]:
    """Workers in whose engines requests wait, each with how many it should return."""
    most = max(worker.active for worker in crowded)
    takers = [worker for worker in with_room if not worker.waiting and NEARLY_IDLE * worker.active <= most]
    if not takers:
        return
    held = sum(worker.active for worker in (*crowded, *takers))
    level = -(-held // (len(crowded) + len(takers)))
    room = sum(max(0, min(level, w.limit, speeds.share(w, held, even=level)) - w.active) for w in takers)
    for worker in sorted(crowded, key=lambda worker: -worker.active):
        count = min(worker.waiting, worker.active - level, room)
        if count > 0:
            room -= count
            yield worker, count


def may_move(job: Job, *, a_worker_idles: bool) -> bool:
    """While more of a job may come, a worker that has little left of it will probably soon have more."""
    return job.rank is None and not (job.concurrency or job.paused) and (a_worker_idles or not job.expects_more)
