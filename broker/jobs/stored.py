"""Stored jobs: the calls that producers and readers make, and each job's life from made to swept away."""

from collections import defaultdict
from itertools import islice
from typing import Any

from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.rows import ABORTED, FAILED, INDEX_MASK, Output

from ..models import fingerprint
from ..models.registry import ModelRegistry
from ..peers.sessions import Peers
from ..scheduling.crash_isolation import KILLS_A_JOB
from ..scheduling.scheduler import Scheduler
from ..scheduling.state import Job, Worker
from ..scheduling.waiting_requests import LOOKAHEAD, Backlog
from ..status import describe_stored, state_of
from ..storage.store import DAMAGED, Store, StoredJob
from . import output_pages
from .feeder import Feeder
from .job_index import JobIndex

PARKED_A_JOB = 65_536
_JOBS_A_ROUND = 64
_READ_AHEAD_ROWS = 1024
_NOT_YET = object()
_DISK_IS_FULL = "the broker's disk is full: make room on it, or delete a job"


class StoredJobs:
    def __init__(self, store: Store, registry: ModelRegistry, peers: Peers) -> None:
        self._store, self._registry, self._peers = store, registry, peers
        records = store.records()
        self._last_number = max((record.number for record in records), default=0)
        self._deleted = [record for record in records if record.name is None]
        self.records = {record.id: record for record in records if record.name is not None}
        self._by_name = {(record.tenant, record.name): record for record in self.records.values()}
        self.feeders: dict[str, Feeder] = {}  # of the jobs that may still run something
        self._uncounted: dict[str, Feeder] = {}  # those of them that are closed, and whose work is not yet known
        self.index = JobIndex()
        self._limited_by: dict[str, str] = {}
        # Calls that wait for their job to change.
        self._parked: dict[str, dict[tuple[bytes, int], m.Call]] = {}
        self._changed: dict[str, set[int] | None] = {}  # with the rows that finished, if that is all
        for record in self.records.values():
            registry.had_jobs.add(record.model)
            self._settle(record)

    # Calls

    def call(self, client: bytes, call: m.Call, now: float) -> None:
        try:
            value = self._answer(call, now)
            if value is not _NOT_YET:
                self._peers.send(client, m.Reply(call.call, value))
            elif isinstance(call, m.JobCall):
                parked = self._parked.setdefault(call.job, {})
                if len(parked) >= PARKED_A_JOB:
                    raise JobError(f"{PARKED_A_JOB:,} calls already wait for this job", "overloaded")
                parked[client, call.call] = call
        except JobError as error:
            self._peers.send(client, m.Reply(call.call, error=(error.code, error.message)))

    def answer_parked(self, now: float) -> None:
        changed, self._changed = self._changed, {}
        for job_id, finished in changed.items():
            parked = self._parked.get(job_id, {})
            for key in [key for key, call in parked.items() if finished is None or _may_be_ready(call, finished)]:
                self.call(key[0], parked.pop(key), now)
            if not parked:
                self._parked.pop(job_id, None)

    def awaited_models(self) -> defaultdict[bytes, set[str]]:
        """For each client, the models without a ready worker whose jobs it waits for."""
        models: defaultdict[bytes, set[str]] = defaultdict(set)
        for job_id, parked in self._parked.items():
            if (feeder := self.feeders.get(job_id)) and not self._registry.of(feeder.job).ready[False]:
                for client, _ in parked:
                    models[client].add(feeder.job.model)
        return models

    def forget_calls(self, client: bytes) -> None:
        for parked in self._parked.values():
            for key in [key for key in parked if key[0] == client]:
                del parked[key]

    def _answer(self, call: m.Call, now: float) -> Any:
        if self._store.disk_is_full and self._takes_space(call):
            raise JobError(_DISK_IS_FULL, "disk_full")
        if isinstance(call, m.DocumentCall):
            return self._store.documents.answer(call, now)
        if isinstance(call, m.OpenJob):
            return self.describe(self._by_name.get((call.tenant or ADMIN, call.name)) or self._create(call, now))
        if isinstance(call, m.FindJob):
            return self.describe(self._find(call.tenant, call.name))
        assert isinstance(call, m.JobCall)
        record = self.records.get(call.job)
        if record is None or call.tenant not in (None, record.tenant):
            if isinstance(call, m.DeleteJob):
                return None
            raise JobError("the job was deleted, or has expired", "not_found")
        match call:
            case m.GetJob():
                over = state_of(record) != "running"
                return self.describe(record) if over or not call.wait else _NOT_YET
            case m.ReadRows():
                return output_pages.read(self._store, record, call) or _NOT_YET
            case m.BrowseRows():
                return output_pages.browse(self._store, record, call)
            case m.ListFailed():
                return self._store.failed_from(record, call.start)
            case m.TrimJob():
                return self._store.trim(record, call.cursor)
            case m.AddRows():
                return self._store.find_batch(record, call.key) or self._add(record, call, now)
            case m.RetryRows():
                return self._retry(record, call)
            case m.CloseJob():
                record.closed = True
                if feeder := self.feeders.get(record.id):
                    feeder.note_arrival(now, more_coming=False)
            case m.CancelJob():
                if state_of(record) != "finished" and record.halted not in ("expired", "failed"):
                    record.halted = call.ending
            case m.ExpireJob():
                record.expires_at = now + call.ttl_s
            case m.DeleteJob():
                self._delete(record)
                return None
        self._update(record)
        return self.describe(record)

    def _takes_space(self, call: m.Call) -> bool:
        if isinstance(call, m.OpenJob):
            return (call.tenant or ADMIN, call.name) not in self._by_name
        if isinstance(call, m.PutDocument):
            return call.version == 0
        return isinstance(call, m.AddRows | m.RetryRows | m.PutChunk)

    def _find(self, tenant: str | None, name: str) -> StoredJob:
        """An admin finds its own jobs first, and then any tenant's, also as TENANT/NAME."""
        if record := self._by_name.get((tenant or ADMIN, name)):
            return record
        owner, _, its_name = name.partition("/")
        if tenant is None and (record := self._by_name.get((owner, its_name))):
            return record
        found = [record for record in self.records.values() if record.name == name] if tenant is None else []
        if len(found) > 1:
            names = ", ".join(f"{record.tenant}/{record.name}" for record in found[:10])
            raise JobError(f"several tenants have a job named {name!r}, so give one of: {names}", "conflict")
        if not found:
            raise JobError(f"there is no job named {name!r}", "not_found")
        return found[0]

    def _create(self, call: m.OpenJob, now: float) -> StoredJob:
        if call.job in self.records or any(call.job in s.jobs for s in self._registry.schedulers.values()):
            raise JobError("another job has this id", "conflict")
        model = self._registry.choose_model(call.model, must_be_known=False)
        self._last_number += 1
        expires_at = now + call.ttl_s if call.ttl_s else None
        tenant = call.tenant or ADMIN
        record = StoredJob(
            self._last_number, call.job, call.name, tenant, model, call.priority, call.origin, now, expires_at
        )
        self.records[record.id] = self._by_name[tenant, call.name] = record
        self._update(record)
        return record

    def _add(self, record: StoredJob, call: m.AddRows, now: float) -> tuple[int, int, bytes]:
        if record.closed or state_of(record) == "cancelled":
            raise JobError(f"job {record.name!r} is {record.halted or 'closed'}, and takes no more rows", "job_closed")
        if record.total + len(call.rows) > limits.JOB_ROWS:
            raise JobError(f"a job holds at most {limits.JOB_ROWS:,} rows", "too_large")
        first, feeder = record.total, self.feeders.get(record.id)
        segments = feeder.segments_for(call.rows, bulk=call.bulk) if feeder else [0] * len(call.rows)
        self._store.add_batch(record, call, segments, now)
        self._registry.totals.failed += sum(row.outcome == FAILED for row in call.rows)
        if feeder:
            feeder.note_arrival(now, more_coming=call.bulk)
        self._update(record)
        return first, len(call.rows), call.digest

    def _retry(self, record: StoredJob, call: m.RetryRows) -> int:
        if record.origin == "http" and state_of(record) != "running":
            reason = "is a batch that has ended, and its files cannot change"
            raise JobError(f"job {record.name!r} {reason}: make a new batch of the lines that failed", "conflict")
        has_other_weights = record.weights not in (None, self._registry.weights.get(record.model, record.weights))
        if has_other_weights and (call.rows or (record.halted and record.unfinished)):
            raise JobError(fingerprint.job_has_other_weights(record.name), "conflict")
        record.halted, record.kills = None, 0
        feeder = self.feeders.get(record.id)
        segment = feeder.next_segment if feeder else 0
        retried = sum(self._store.retry(record, index, segment) for index in call.rows)
        if feeder and retried:
            feeder.note_retry()
        self._update(record)
        return retried

    def _delete(self, record: StoredJob) -> None:
        del self.records[record.id], self._by_name[record.tenant, record.name]
        record.name, record.halted = None, "cancelled"
        self._deleted.append(record)
        self._update(record)
        self._limited_by.pop(record.id, None)

    def describe(self, record: StoredJob) -> dict[str, Any]:
        feeder = self.feeders.get(record.id)
        job = describe_stored(record, feeder.job if feeder else None, self._registry, self._limited_by.get(record.id))
        if feeder and self._store.disk_is_full:
            job |= {"state": "waiting", "waiting_for": "room on the broker's disk"}
        return job

    def is_waiting(self, record: StoredJob) -> bool:
        """Whether nothing can run its rows now. It is for a job that is not over."""
        return self._store.disk_is_full or not self._registry.schedulers[record.model].ready[False]

    # Running

    def top_up(self, scheduler: Scheduler, now: float) -> None:
        """Read ahead for the jobs whose turn is near, within one bound for them all."""
        feeders = [self.feeders[job.id] for job in scheduler.in_turn() if job.id in self.feeders][:_JOBS_A_ROUND]
        for feeder in feeders:
            if not feeder.job.backlog.size:
                # Entries that were withdrawn would pass for a full window, and no dispatch would clear them.
                feeder.job.backlog = Backlog()
            wanted = scheduler.room() // len(feeders) + LOOKAHEAD
            size_bytes = limits.WINDOW_BYTES * max(1, len(scheduler.workers)) // len(feeders)
            feeder.top_up(wanted, _READ_AHEAD_ROWS // len(feeders), size_bytes, now)
            if damaged := feeder.damaged:
                feeder.damaged = []
                self.finish(feeder.job, [Output(ticket, FAILED, 0, 0, 0, DAMAGED) for ticket in damaged])

    def finish(self, job: Job, outputs: list[Output], sender: Worker | None = None) -> None:
        if sender:
            outputs = self.rerun_aborted(job, outputs, sender)
        self.feeders[job.id].keep(outputs)
        if (record := self.records[job.id]).completed:
            record.weights = self._registry.weights.get(job.model)
        self._registry.of(job).finish(job, [output.ticket for output in outputs], sender)
        self._update(record, [output.ticket & INDEX_MASK for output in outputs])

    def rerun_aborted(self, job: Job, outputs: list[Output], sender: Worker) -> list[Output]:
        """Text that a pause or a sleep cut short is never a row's output. Returns the other outputs."""
        if aborted := [output.ticket for output in outputs if output.outcome == ABORTED]:
            self._registry.of(job).give_back(job, sender, aborted)
        return [output for output in outputs if output.outcome != ABORTED]

    def blame(self, job: Job, output: Output) -> None:
        record = self.records[job.id]
        record.kills += 1
        self.finish(job, [output])
        if record.kills >= KILLS_A_JOB and record.unfinished:
            record.halted = "stopped"
            self._update(record)

    def throttle(self, job: Job) -> None:
        self.records[job.id].concurrency = job.concurrency
        self._store.save(self.records[job.id])

    def begun_with_others(self, model: str, weights: str | None) -> list[str]:
        records = [self.records[job_id] for job_id, feeder in self.feeders.items() if feeder.job.model == model]
        return [f"{r.tenant}/{r.name}" for r in records if r.unfinished and r.weights not in (None, weights)]

    def name_model(self, model: str) -> None:
        for record in self.records.values():
            if not record.model:
                record.model = model
                self._store.save(record)

    def expire(self, now: float) -> None:
        self._store.forget_passing_keys(now)
        while record := self.index.pop_expired(now):
            self._delete(record)

    def sweep(self) -> bool:
        """Remove a little of what was deleted. Returns whether more is left."""
        if self._deleted and not self._store.sweep(self._deleted[-1]):
            self._deleted.pop()
        return bool(self._deleted)

    def count_work(self) -> bool:
        """Count a little of the work that closed jobs have left. Returns whether there is more to count."""
        for feeder in list(islice(self._uncounted.values(), 1)):
            feeder.count_some_work()
            if feeder.job.work_left:
                del self._uncounted[feeder.job.id]
        return bool(self._uncounted)

    def _update(self, record: StoredJob, finished: list[int] | None = None) -> None:
        self._store.save(record)
        so_far = self._changed.setdefault(record.id, set())
        if so_far is None or finished is None or state_of(record) != "running":
            self._changed[record.id] = None
        else:
            so_far.update(finished)
        self._settle(record)

    def _settle(self, record: StoredJob) -> None:
        """Give a job to the scheduler or take it away, as its state now asks."""
        self.index.note(record)
        runs = state_of(record) == "running"
        if runs and record.id not in self.feeders:
            self.feeders[record.id] = Feeder(record, self._store, self._registry)
        if runs:
            running = self.feeders[record.id]
            running.job.expects_more = not record.closed
            if record.closed and not running.job.work_left:
                self._uncounted[record.id] = running
        elif feeder := self.feeders.pop(record.id, None):
            self._uncounted.pop(record.id, None)
            self._registry.of(feeder.job).drop_job(record.id)
            for cause, _ in feeder.job.limits.most_common(1):
                self._limited_by[record.id] = cause


def _may_be_ready(call: m.Call, finished: set[int]) -> bool:
    """Thousands may each wait for a row of their own, and asking the store about all of them takes long."""
    return isinstance(call, m.ReadRows) and (call.order == "finished" or call.start in finished)
