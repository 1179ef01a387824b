"""The life of a request that runs as parts (see `protocol.parts`), from its division to its one output."""

from collections.abc import Iterable
from typing import Protocol

from promptmill.protocol import parts
from promptmill.protocol.messages import Release
from promptmill.protocol.rows import Output

from . import division_plan
from .instructions import Instruction, Joined, Send
from .joined_output import join
from .state import Job, Leases, Worker
from .waiting_requests import Entry


class _Scheduler(Protocol):
    """To the scheduler, a part is a request like any other."""

    def instruct(self, instruction: Instruction) -> None: ...

    def requeue(self, job: Job, entries: list[Entry]) -> None: ...

    def withdraw(self, job: Job, entry: Entry) -> None: ...

    def note_finished(self, job: Job, entry: Entry) -> None: ...


class Divisions:
    def __init__(self, scheduler: _Scheduler, leases: Leases) -> None:
        self._scheduler, self._leases = scheduler, leases
        self._unclaimed_parts: dict[str, set[int]] = {}  # by job: held by a worker, of requests that were not yet fed

    def note_held(self, job_id: str, tickets: Iterable[int]) -> None:
        """A worker has said hello with these. `claim_parts` finds their places."""
        if held := set(filter(parts.is_part, tickets)):
            self._unclaimed_parts.setdefault(job_id, set()).update(held)

    def forget(self, job_id: str) -> None:
        self._unclaimed_parts.pop(job_id, None)

    def note_outputs(self, job: Job, sender: Worker, outputs: list[Output]) -> None:
        """The first output for a part wins. Only a worker that has its lease goes on holding it."""
        for output in [output for output in outputs if parts.is_part(output.ticket)]:
            ticket, holder = output.ticket, self._leases.of_job(job.id).get(output.ticket)
            if parts.whole_ticket(ticket) not in job.divisions and holder is sender:
                self._leases.end(job.id, [ticket])  # The record had the whole output before the broker restarted.
                self._unclaimed_parts.get(job.id, set()).discard(ticket)
                holder = None
            if holder is not sender:
                self._scheduler.instruct(Send(sender, Release(job.id, [ticket])))
            self.keep(job, output)

    def divide(self, jobs: list[Job], waiting: int, with_room: list[Worker]) -> None:
        """Put the jobs' few waiting requests, or parts of them, in the lanes of the idle workers."""
        # An API would charge for each part's prompt, and has its own way with seeds.
        idle = [worker for worker in with_room if not worker.active and worker.fingerprint.get("engine") != "api"]
        if len(idle) < 2 or waiting > division_plan.FEW_REQUESTS * len(idle):
            return
        free = [job for job in jobs if job.rank is None and not (job.concurrency or job.upstream)]
        found = [(job, entry) for job in free for entry in job.backlog.entries()]
        plan = division_plan.plan([entry.request for _, entry in found], len(idle)) if found else []
        for (job, entry), pieces in zip(found, plan, strict=False):
            if len(pieces) > 1:
                job.backlog.remove(entry)
                for part, piece in zip(job.cut(entry, [piece.samples for piece in pieces]), pieces, strict=True):
                    job.backlog.add_to_lane(part, idle[piece.worker].info.id)
            else:
                job.backlog.move_to_lane(entry, idle[pieces[0].worker].info.id)

    def keep(self, job: Job, output: Output) -> None:
        whole = parts.whole_ticket(output.ticket)
        division = job.divisions.get(whole)
        if division and (entry := division.unanswered.pop(output.ticket, None)):
            self._scheduler.note_finished(job, entry)
            division.outputs[output.ticket] = output
            self.join_if_complete(job, whole)

    def join_if_complete(self, job: Job, ticket: int, *, is_repeat: bool = False) -> None:
        if (division := job.divisions.get(ticket)) and not division.unanswered:
            self._scheduler.instruct(Joined(job, join(ticket, list(division.outputs.values())), is_repeat))

    def end(self, job: Job, tickets: list[int]) -> list[int]:
        """Returns the tickets of these requests' parts."""
        if not (job.divisions or job.id in self._unclaimed_parts):
            return []
        done, unclaimed = set(tickets), self._unclaimed_parts.get(job.id, set())
        ended = sorted(part for part in unclaimed if parts.whole_ticket(part) in done)
        unclaimed.difference_update(ended)
        for ticket in sorted(done & job.divisions.keys()):
            division = job.divisions.pop(ticket)
            for entry in division.unanswered.values():
                self._scheduler.withdraw(job, entry)
            ended += [*division.unanswered, *division.outputs]
        return ended

    def claim_parts(self, job: Job) -> None:
        """After a restart or a silence, a worker goes on with a part unless its samples have gone to another."""
        for ticket in sorted(self._unclaimed_parts.pop(job.id, ())):
            if ticket not in self._leases.of_job(job.id):
                continue
            if parts.whole_ticket(ticket) not in job.entries:
                self._unclaimed_parts.setdefault(job.id, set()).add(ticket)
            elif not self._claim_part(job, ticket):
                for worker in self._leases.end(job.id, [ticket]):
                    self._scheduler.instruct(Send(worker, Release(job.id, [ticket])))

    def _claim_part(self, job: Job, ticket: int) -> bool:
        whole, claimed = parts.whole_ticket(ticket), parts.samples_of(ticket)
        if division := job.divisions.get(whole):
            if ticket in division.outputs:
                return True
            candidates = {entry: parts.samples_of(part) for part, entry in division.unanswered.items()}
        else:
            candidates = {job.entries[whole]: range(parts.divisible_samples(job.entries[whole].request))}
        for entry, samples in candidates.items():
            is_free = entry.request.ticket == ticket or entry.request.ticket not in self._leases.of_job(job.id)
            if is_free and samples.start <= claimed.start < claimed.stop <= samples.stop:
                self._scheduler.withdraw(job, entry)
                new = job.cut(entry, [claimed, range(samples.start, claimed.start), range(claimed.stop, samples.stop)])
                self._scheduler.requeue(job, new[1:])
                return True
        return False
