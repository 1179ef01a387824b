"""What becomes of the requests that a worker held when it was lost, or when its engine died.

They run again, in smaller batches if memory ran out. Or they become suspects, whose order `crash_isolation.py` decides.
"""

from typing import Protocol

from promptmill.protocol import parts
from promptmill.protocol.messages import Died

from .crash_isolation import IN_A_GROUP, POISON, CrashIsolation, strikes_after
from .instructions import Blamed, Instruction, Struck, Throttled
from .state import Job, Worker
from .waiting_requests import Entry

# A vanished worker was probably pre-empted. But a request may also crash or freeze the worker's own process.
LOSSES_A_STRIKE = 3


class _Scheduler(Protocol):
    workers: dict[str, Worker]

    def instruct(self, instruction: Instruction) -> None: ...

    def requeue(self, job: Job, entries: list[Entry]) -> None: ...

    def assign(self, worker: Worker, job: Job, entries: list[Entry]) -> None: ...

    def close_lanes(self, worker: Worker) -> None: ...


class Crashes:
    """`held` are the requests whose leases the scheduler has just ended, by job."""

    def __init__(self, scheduler: _Scheduler) -> None:
        self._scheduler = scheduler
        self.isolation = CrashIsolation()

    def isolates(self, worker: Worker) -> bool:
        """Whether this worker is kept for the suspects."""
        return worker.info.id == self.isolation.worker_id

    def worker_left(self, worker: Worker, held: dict[Job, list[Entry]], now: float, *, vanished: bool) -> None:
        total = sum(map(len, held.values()))
        for job, entries in held.items():
            for entry in entries:
                # Once a request is to run singly, only what befalls it alone may count against it.
                if vanished and (total == 1 or entry.strikes < IN_A_GROUP):
                    entry.losses += 1
            unlucky = [entry for entry in entries if entry.losses >= LOSSES_A_STRIKE]
            self._scheduler.requeue(job, [entry for entry in entries if entry.losses < LOSSES_A_STRIKE])
            if unlucky:
                self.isolation.note_death(worker.info, now)
                self._strike(job, unlucky, total, "its worker's process died or froze")

    def engine_died(self, worker: Worker, held: dict[Job, list[Entry]], died: Died, now: float) -> None:
        total = sum(map(len, died.running.values()))
        for job, entries in held.items():
            if died.out_of_memory and len(entries) > 1:
                self._throttle(job, len(entries))
                self._scheduler.requeue(job, entries)
            else:
                self.isolation.batch_sizes[job] = max(len(entries), self.isolation.batch_sizes.get(job, 0))
                self.isolation.note_death(worker.info, now)
                self._strike(job, entries, total, died.cause)

    def run_suspects(self, now: float) -> None:
        """Give the isolation worker the next group once it is idle, or end the isolation if no suspect is left."""
        isolation = self.isolation
        if not (isolation.waiting or isolation.worker_id or isolation.preferred):
            return
        earlier_id = isolation.worker_id
        worker = isolation.choose_worker(self._scheduler.workers, now)
        if worker and worker.info.id != earlier_id:
            self._scheduler.close_lanes(worker)
        if worker and worker.active:
            return
        if not isolation.waiting:
            for job, batch_size in isolation.fatal_batch_sizes().items():
                self._throttle(job, batch_size)
            self.isolation = CrashIsolation()
        elif worker:
            self._scheduler.assign(worker, *isolation.next_group())

    def _strike(self, job: Job, entries: list[Entry], batch_size: int, cause: str) -> None:
        # What one part has done counts against its whole request, or each part would have to be found out in turn.
        wholes = [job.entries[parts.whole_ticket(entry.request.ticket)] for entry in entries]
        for entry, whole in zip(entries, wholes, strict=True):
            entry.strikes = whole.strikes = strikes_after(whole.strikes, batch_size)
            entry.losses = 0
            self.isolation.add(job, entry)
        self._scheduler.instruct(Struck(job, {whole.request.ticket: whole.strikes for whole in wholes}))
        for whole in dict.fromkeys(wholes):
            if whole.strikes >= POISON:
                self.isolation.explained = True
                self._scheduler.instruct(Blamed(job, whole.request.ticket, cause))

    def _throttle(self, job: Job, batch_size: int) -> None:
        if batch_size > 1:
            job.concurrency = min(batch_size, job.concurrency or batch_size) // 2 or 1
            self._scheduler.instruct(Throttled(job))
