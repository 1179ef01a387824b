"""Which request goes to which worker, for one model. It does no I/O and reads no clock.

Events come in through the methods. What follows from them collects in `instructions`.

A request in a job's window is always in exactly one place: the job's backlog, the suspects of a crash,
or a lease. Or it is divided, and then the same holds for each part that has no output yet. It leaves the window only
when the job's record says that it is done.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby

from promptmill.protocol import limits, parts
from promptmill.protocol import messages as m
from promptmill.protocol.rows import Request, body_size

from . import division_plan, fair_share, recalls, shares, side_workers
from .crash_isolation import CrashIsolation
from .crashes import Crashes
from .divisions import Divisions
from .instructions import Instruction, Send
from .job_queue import JobQueue
from .resting_rows import RestingRows
from .state import Job, Leases, Worker
from .urgent_calls import SMALL_CALL, UrgentCalls
from .waiting_requests import Affinity, Entry
from .worker_speed import WorkerSpeeds


class Scheduler:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        # Those that are large or have begun. Only they have progress to follow, among thousands of calls that wait.
        self.followed: dict[str, Job] = {}
        self.workers: dict[str, Worker] = {}
        self.leases = Leases()
        self.instructions: list[Instruction] = []
        self.crashes = Crashes(self)
        self.divisions = Divisions(self, self.leases)
        self.ready: Counter[bool] = Counter()  # main workers under False, side workers under True
        self.has_credit: dict[Worker, None] = {}  # the ready workers that have room for more requests
        self.retries = 0  # requests that were taken back from a worker
        self._active = 0  # requests in the engines of ready workers
        self._outstanding = 0  # those, and all that any worker could take at the priority which is being dispatched
        self._for_side_workers = 0  # the same, without the waiting ones that do not suit side workers
        self._dispatched_at = 0.0
        self._job_queue = JobQueue()
        self._affinity = Affinity()
        self._speeds = WorkerSpeeds()
        self._urgent_calls = UrgentCalls(self.jobs, self.leases)
        self._crowded: dict[Worker, None] = {}  # the ready workers in whose engines requests wait

    @property
    def isolation(self) -> CrashIsolation:
        return self.crashes.isolation

    # Jobs

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.wake(job)

    def wake(self, job: Job) -> None:
        """Its `upstream` or `paused` has changed."""
        self._job_queue.join(job)
        if job.finished + job.unfinished >= SMALL_CALL or job.id in self.leases.holders:
            self.followed[job.id] = job

    def feed(
        self, job: Job, requests: list[Request], strikes: Mapping[int, int] | None = None, *, ahead: int = 0
    ) -> None:
        """The first `ahead` of the requests go before the job's other waiting ones."""
        holders = self.leases.of_job(job.id)
        has_choice = len(self.workers) > 1
        if ahead and has_choice and job.resting is None and job.rank is None:
            job.resting = RestingRows()
        for number, request in enumerate(requests):
            if request.ticket in job.entries:
                # A client says everything again after a broken session, in which the output may have been lost.
                self.divisions.join_if_complete(job, request.ticket, is_repeat=True)
                continue
            entry = job.entries[request.ticket] = Entry(request, strikes.get(request.ticket, 0) if strikes else 0)
            job.size_bytes += len(request.body)
            if request.ticket in holders:
                continue
            if entry.strikes:
                self.isolation.add(job, entry)
            else:
                owner = self._affinity.owner(request.key) if has_choice else None
                job.backlog.add(entry, owner if owner in self.workers else None, is_ahead=number < ahead)
                if job.resting:
                    job.resting.note_request(owner if number < ahead else None)
        self.divisions.claim_parts(job)
        if requests:
            side_workers.note_sizes(job, requests)
        self.wake(job)

    def finish(self, job: Job, tickets: list[int], sender: Worker | None = None) -> None:
        """The record has these outputs. Their holders let go of them, and so does whoever sent them."""
        its_parts = self.divisions.end(job, tickets)
        for ticket in tickets:
            if entry := job.entries.pop(ticket, None):
                job.size_bytes -= len(entry.request.body)
                job.finished += 1
                if entry.strikes or entry.waiting:
                    self.note_finished(job, entry)
        holders = self.leases.end(job.id, tickets)
        if job.resting:
            for worker, held in holders.items():
                job.resting.note_answers(worker.info.id, len(held), self._dispatched_at)
        if sender and tickets:
            holders[sender] = tickets
        for worker, held in (*holders.items(), *self.leases.end(job.id, its_parts).items()):
            self._send(worker, m.Release(job.id, held))

    def give_back(self, job: Job, worker: Worker, tickets: list[int]) -> None:
        """The worker cut these short, and they must run again."""
        self.requeue(job, self._take_for_retry(worker, {job.id: tickets}).get(job, []))
        self._send(worker, m.Release(job.id, tickets))

    def abort(self, job: Job, tickets: list[int]) -> list[int]:
        """Tell those who run these to stop. Returns the tickets that were still waiting."""
        holders = self.leases.of_job(job.id)
        its_parts = [part for ticket in job.divisions.keys() & tickets for part in job.divisions[ticket].unanswered]
        held = [ticket for ticket in tickets + its_parts if ticket in holders]
        for worker in dict.fromkeys(holders[ticket] for ticket in held):
            self._send(worker, m.Abort(job.id, [ticket for ticket in held if holders[ticket] is worker]))
        for part in its_parts:
            if part not in holders:
                self.divisions.keep(job, parts.aborted_part(part))
        return [ticket for ticket in tickets if job.entry(ticket) and ticket not in holders]

    def drop_job(self, job_id: str) -> None:
        if job := self.jobs.pop(job_id, None):
            self.followed.pop(job_id, None)
            self._job_queue.leave(job)
            self.isolation.drop(job)
        self.divisions.forget(job_id)
        for worker in self.leases.end(job_id, list(self.leases.of_job(job_id))):
            self._send(worker, m.Forget(job_id))

    # Workers

    def add_worker(self, worker: Worker, held: Mapping[str, list[int]]) -> None:
        """It keeps what it holds, unless that went to another worker while it was away."""
        self.workers[worker.info.id] = worker
        for job_id, tickets in held.items():
            holders = self.leases.of_job(job_id)
            job = self.jobs.get(job_id)
            moved = {ticket for ticket in tickets if ticket in holders or (job and ticket in job.divisions)}
            if moved:
                self._send(worker, m.Release(job_id, sorted(moved)))
            kept = [ticket for ticket in tickets if ticket not in moved]
            self.leases.add(job_id, worker, kept)
            self.divisions.note_held(job_id, kept)
            if job:
                self.followed[job_id] = job
                for ticket in job.entries.keys() & kept:
                    self.withdraw(job, job.entries[ticket])
                self.divisions.claim_parts(job)

    def report(self, worker: Worker, report: m.Report) -> None:
        self._speeds.note(worker, min(report.left, worker.sent) - worker.left, self._active)
        self._count(worker, -1)
        worker.state, worker.limit = report.state, min(report.limit, limits.WINDOW_ROWS)
        worker.left, worker.left_bytes = min(report.left, worker.sent), report.left_bytes
        worker.waiting = report.waiting
        self._count(worker, +1)

    def take_back(self, worker: Worker, returned: m.Returned) -> None:
        self._count(worker, -1)
        # Counted at once, or its next report would pass them for finished.
        worker.left = min(worker.left + sum(map(len, returned.tickets.values())), worker.sent)
        worker.waiting, worker.owes_return = 0, False
        self._count(worker, +1)
        for job, entries in self._end_leases(worker, returned.tickets).items():
            self.requeue(job, entries)

    def drop_worker(self, worker: Worker, now: float, *, vanished: bool) -> None:
        self._count(worker, -1)
        worker.state = "dead"
        del self.workers[worker.info.id]
        self._speeds.forget(worker)
        self.close_lanes(worker)
        held = self._take_for_retry(worker, self.leases.of_worker(worker))
        self.crashes.worker_left(worker, held, now, vanished=vanished)

    def engine_died(self, worker: Worker, died: m.Died, now: float) -> None:
        self.report(worker, m.Report("dead", 0, worker.sent, worker.sent_bytes))
        self.crashes.engine_died(worker, self._take_for_retry(worker, died.running), died, now)

    # Dispatch

    def in_turn(self) -> list[Job]:
        """The jobs whose turn is near: by priority, then the tenant and the job that hold the least."""
        jobs = self._job_queue.fronts(self.room())
        by_tenant = self._held_by_tenant({job.tenant for job in jobs})
        return sorted(jobs, key=lambda j: (j.priority, by_tenant[j.tenant], len(self.leases.of_job(j.id))))

    def failures(self) -> dict[str, str]:
        """Each main worker's error, if all of them have failed to take on the pool's state."""
        main = [worker for worker in self.workers.values() if not worker.info.side]
        return {w.info.id: w.error or "" for w in main} if all(w.state == "failed" for w in main) else {}

    def room(self) -> int:
        return sum(worker.limit - worker.active for worker in self.has_credit)

    def can_dispatch(self) -> bool:
        return bool(self.has_credit or next(self._urgent(), None))

    def dispatch(self, now: float) -> None:
        self._dispatched_at = now
        self.crashes.run_suspects(now)
        for job, rooms in self._urgent():
            self._serve_at_once(job, rooms)
        if self.has_credit:
            self._dispatch_by_credit()
        if self.has_credit and self._crowded:
            self._recall_waiting_requests()

    def _dispatch_by_credit(self) -> None:
        for priority, group in groupby(self.in_turn(), key=lambda job: job.priority):
            peers = list(group)
            waiting = self._job_queue.waiting(priority, peers)
            if len(self.has_credit) > 1 and waiting.total() <= division_plan.FEW_REQUESTS * len(self.has_credit):
                self.divisions.divide(peers, waiting.total(), self._main_workers(self.has_credit))
                waiting = self._job_queue.waiting(priority, peers)
            self._outstanding, self._for_side_workers = self._active + waiting.total(), self._active + waiting[True]
            tenants: dict[str, list[Job]] = {}
            for job in peers:
                if job.backlog.size:
                    tenants.setdefault(job.tenant, []).append(job)
            fair_share.among_tenants(tenants, self._held_by_tenant(tenants), self.room, self._serve)

    def _held_by_tenant(self, rivals: Collection[str]) -> Counter[str]:
        held: Counter[str] = Counter()
        for job_id, holders in self.leases.holders.items() if len(rivals) > 1 else ():
            if job := self.jobs.get(job_id):
                held[job.tenant] += len(holders)
        return held

    def _serve(self, job: Job, quota: int) -> int:
        """Hand out up to `quota` of the job's requests. Returns how many went."""
        if not (quota and self.has_credit):
            return 0
        use_side_workers = side_workers.can_help(job, self._for_side_workers, self.ready[False])

        def may_run_it(worker: Worker) -> bool:
            is_meant = job.rank in (None, worker.info.rank) and (use_side_workers or not worker.info.side)
            return is_meant and worker.state == "ready" and not self.crashes.isolates(worker)

        sharers = self.ready[False] + use_side_workers * self.ready[True]
        # Side workers are there for their CPU cores, so the sizes of their caches must not decide their shares.
        if job.resting and sharers == self.ready[False] > 1:
            job.resting.forget_old(self._dispatched_at)
            offers = shares.of_turns(job, job.resting, list(filter(may_run_it, self.workers.values())), self.leases)
        else:
            workers = list(filter(may_run_it, self.has_credit))
            offers = shares.of_requests(job, workers, self._outstanding, sharers, self._speeds)
        unused = quota
        for worker, most, fresh, steal in offers:
            if not unused or not job.backlog.size:
                break
            count = min(unused, min(most, worker.limit) - worker.active)
            if job.concurrency:
                count = min(count, job.concurrency - len(self.leases.of_worker(worker).get(job.id, ())))
            room_bytes = limits.WINDOW_BYTES - worker.active_bytes
            entries = job.backlog.take(worker.info.id, count, room_bytes, fresh=fresh, steal=steal)
            self.assign(worker, job, entries)
            unused -= len(entries)
        self._job_queue.note_served(job, quota - unused)
        return quota - unused

    def _urgent(self) -> Iterator[tuple[Job, dict[Worker, int]]]:
        """The small calls that need not wait for credit, each with the workers' room. None do while a worker idles."""
        for job in self._job_queue.small_calls():
            rooms = {w: self._urgent_calls.room(w, job) for w in self._main_workers(self.workers.values())}
            if not any(rooms.values()):
                return  # The calls after it are no more urgent.
            if not job.concurrency and (job.rank is not None or all(worker.active for worker in rooms)):
                yield job, {w: room for w, room in rooms.items() if room and job.rank in (None, w.info.rank)}

    def _serve_at_once(self, job: Job, rooms: dict[Worker, int]) -> None:
        """Workers that have its prefixes go first. The rest stays together, since it slows whatever worker gets it."""
        for fresh in (False, True):
            for worker in sorted(rooms, key=lambda worker: worker.active):
                room_bytes = limits.WINDOW_BYTES - worker.active_bytes
                entries = job.backlog.take(worker.info.id, rooms[worker], room_bytes, fresh=fresh, steal=fresh)
                self.assign(worker, job, entries)
                rooms[worker] -= len(entries)

    def _recall_waiting_requests(self) -> None:
        """A worker returns only what it has not started, and those go out again once it has said so."""
        crowded = [worker for worker in self._crowded if not self.crashes.isolates(worker)]
        if not crowded or any(worker.owes_return for worker in crowded):
            return
        with_room = self._main_workers(self.has_credit)
        a_worker_idles = any(not worker.active for worker in with_room)
        for worker, count in recalls.plan(crowded, with_room, self._speeds):
            held = [self.jobs[job_id] for job_id in self.leases.of_worker(worker) if job_id in self.jobs]
            if jobs := [job.id for job in held if recalls.may_move(job, a_worker_idles=a_worker_idles)]:
                worker.owes_return = True
                self._send(worker, m.Recall(jobs, count))

    def _main_workers(self, workers: Iterable[Worker]) -> list[Worker]:
        """Those of them that could be given any request now."""
        taking = [worker for worker in workers if worker.state == "ready" and worker.limit]
        return [worker for worker in taking if not worker.info.side and not self.crashes.isolates(worker)]

    # Moving requests, also for `Divisions` and `Crashes`

    def assign(self, worker: Worker, job: Job, entries: list[Entry]) -> None:
        if not entries:
            return
        requests = [entry.request for entry in entries]
        self.followed[job.id] = job
        is_urgent = self._urgent_calls.note_assigned(worker, job)
        self._count(worker, -1)
        worker.sent += len(requests)
        worker.sent_bytes += sum(map(body_size, requests))
        self._count(worker, +1)
        self.leases.add(job.id, worker, [request.ticket for request in requests])
        if len(self.workers) > 1:
            self._affinity.remember(worker.info.id, requests)
        for batch in limits.batches(requests, body_size):
            self._send(worker, m.Assign(job.id, job.route, batch, job.tenant, is_urgent=is_urgent))

    def requeue(self, job: Job, entries: list[Entry]) -> None:
        job.backlog.put_back([entry for entry in entries if not entry.strikes])
        for entry in entries:
            if entry.strikes:
                self.isolation.add(job, entry)
        self.wake(job)

    def note_finished(self, job: Job, entry: Entry) -> None:
        if entry.strikes and entry.request.ticket in self.leases.of_job(job.id):
            self.isolation.has_cleared = True
        self.withdraw(job, entry)

    def withdraw(self, job: Job, entry: Entry) -> None:
        if entry.strikes:
            self.isolation.remove(job, entry.request.ticket)
        elif entry.waiting:
            job.backlog.remove(entry)

    def close_lanes(self, worker: Worker) -> None:
        for job in self._job_queue:
            job.backlog.close_lane(worker.info.id)

    def instruct(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    # Bookkeeping

    def _count(self, worker: Worker, sign: int) -> None:
        """Take a worker out of the totals before it changes, and put it back after."""
        self.has_credit.pop(worker, None)
        self._crowded.pop(worker, None)
        if worker.state == "ready":
            self.ready[worker.info.side] += sign
            self._active += sign * worker.active
            if sign > 0 and worker.active < worker.limit and worker.active_bytes < limits.WINDOW_BYTES:
                self.has_credit[worker] = None
            if sign > 0 and worker.waiting:
                self._crowded[worker] = None

    def _take_for_retry(self, worker: Worker, tickets: Mapping[str, Iterable[int]]) -> dict[Job, list[Entry]]:
        """These have to run again."""
        ended = self._end_leases(worker, tickets)
        self.retries += sum(map(len, ended.values()))
        return ended

    def _end_leases(self, worker: Worker, tickets: Mapping[str, Iterable[int]]) -> dict[Job, list[Entry]]:
        """End those of these leases that the worker has. Returns what had no output yet."""
        ended = {}
        for job_id, some in list(tickets.items()):
            held = sorted(self.leases.of_worker(worker).get(job_id, set()).intersection(some))
            self.leases.end(job_id, held)
            if (job := self.jobs.get(job_id)) and (entries := list(filter(None, map(job.entry, held)))):
                ended[job] = entries
        return ended

    def _send(self, worker: Worker, message: m.Message) -> None:
        self.instructions.append(Send(worker, message))
