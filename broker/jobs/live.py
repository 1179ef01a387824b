"""Live jobs. Their record is the client, so the broker only holds a window and passes messages on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import aborted_output
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.parts import is_part
from promptmill.protocol.rows import Output

from ..models.pool_state import on_workers
from ..models.registry import ModelRegistry
from ..peers.sessions import Peers
from ..scheduling.crash_isolation import KILLS_A_JOB
from ..scheduling.state import Job
from ..status import awaited_model, describe_live

RESTART_WAIT_S = 5.0  # for a restarted worker to say hello again


@dataclass
class LiveJob:
    job: Job
    client: bytes
    kills: int = 0
    rank_seen_at: float | None = None
    report: m.ReportRun | None = None  # the latest, if the job is a run's
    reported_since: float = 0.0


class LiveJobs:
    def __init__(self, registry: ModelRegistry, peers: Peers) -> None:
        self._registry, self._peers = registry, peers
        self.jobs: dict[str, LiveJob] = {}
        self._by_client: dict[bytes, dict[str, Job]] = {}
        self.runs: dict[str, LiveJob] = {}  # those of the jobs that a run has reported on
        self._pinned: dict[str, LiveJob] = {}  # those that only the worker of one rank may run
        self._failed_since: dict[str, float] = {}  # by model
        self.relayed = 0

    def keep_only(self, client: bytes, job_ids: list[str]) -> None:
        for job_id in sorted(self._by_client.get(client, {}).keys() - job_ids):
            self.close(client, job_id)

    def open(self, client: bytes, message: m.Open) -> None:
        if message.job in self.jobs:
            return
        try:
            if len(self._by_client.get(client, ())) >= limits.CALLS:
                raise JobError(f"a client may have {limits.CALLS:,} calls in flight", "overloaded")
            model = self._registry.choose_model(message.model, must_be_known=True)
        except JobError as error:
            self._peers.send(client, m.Stopped(message.job, error.code, error.message))
            return
        job = Job(message.job, model, message.priority, message.tenant or ADMIN, message.route, message.rank)
        self.jobs[job.id] = LiveJob(job, client)
        if job.rank is not None:
            self._pinned[job.id] = self.jobs[job.id]
        self._by_client.setdefault(client, {})[job.id] = job
        self._registry.add_job(job)

    def feed(self, client: bytes, feed: m.Feed) -> None:
        job = self._by_client.get(client, {}).get(feed.job)
        if job is None:
            return
        if any(is_part(request.ticket) for request in feed.requests):
            self._stop(job, "protocol_error", "a request has a ticket that only the broker may give")
            return
        job.upstream, job.output_tokens, job.paused = feed.unsent, feed.output_tokens, feed.paused
        job.expects_more = feed.unsent > 0 or not feed.closed
        job.work_left = feed.work_left or job.work_left
        self._registry.of(job).finish(job, feed.done)
        self._registry.of(job).feed(job, feed.requests, ahead=feed.ahead)
        # With slack, since after a reconnect it may still hold requests that the client has had outputs for.
        if job.size_bytes > 3 * limits.WINDOW_BYTES or len(job.entries) > 2 * limits.WINDOW_ROWS:
            self._stop(job, "overloaded", "the client sent more than the broker's window")

    def abort(self, client: bytes, abort: m.Abort) -> None:
        if job := self._by_client.get(client, {}).get(abort.job):
            waiting = self._registry.of(job).abort(job, abort.tickets)
            self.deliver(job, [aborted_output(ticket) for ticket in waiting])
            self._registry.of(job).finish(job, waiting)

    def run_meant_by(self, client: bytes, call: m.Call) -> LiveJob | None:
        """The run that a call about a job is about, if it is about one."""
        if isinstance(call, m.ReportRun):
            return self.jobs[call.job] if call.job in self._by_client.get(client, ()) else None
        found = self.runs.get(call.job) if isinstance(call, m.JobCall) else None
        if isinstance(call, m.FindJob):
            found = next((run for run in self.runs.values() if run.report and run.report.name == call.name), None)
        return found if found and call.tenant in (None, found.job.tenant) else None

    def answer(self, run: LiveJob, call: m.Call, now: float) -> m.Reply:
        """A run can be looked at and cancelled like a stored job, but its rows are not here."""
        match call:
            case m.ReportRun():
                run.report, run.reported_since = call, run.reported_since or now
                self.runs[run.job.id] = run
            case m.CancelJob() | m.DeleteJob():
                self._stop(run.job, "cancelled", "the job was cancelled; the same command resumes it")
                return m.Reply(call.call)
            case m.BrowseRows():
                return m.Reply(call.call, ([], None))
            case m.FindJob() | m.GetJob(wait=False):
                pass
            case _:
                return m.Reply(call.call, error=("unsupported", "this job is a run's, which keeps its rows itself"))
        return m.Reply(call.call, self.describe(run))

    def describe(self, live: LiveJob) -> dict[str, Any]:
        described = describe_live(live.job, self._registry)
        if live.report:
            reported = ("name", "total", "completed", "failed", "cut_off", "prompt_tokens")
            described |= {key: getattr(live.report, key) for key in reported}
            described |= {"origin": "run", "created_at": live.reported_since}
        return described

    def describe_runs(self, tenant: str | None) -> list[dict[str, Any]]:
        return [self.describe(run) for run in self.runs.values() if tenant in (None, run.job.tenant)]

    def stop_those_without_their_rank(self, now: float) -> None:
        for live in list(self._pinned.values()):
            ranks = sorted(w.info.rank for w in self._registry.of(live.job).workers.values() if not w.info.side)
            if live.rank_seen_at is None or live.job.rank in ranks:
                live.rank_seen_at = now
            elif now - live.rank_seen_at > RESTART_WAIT_S:
                self._stop(live.job, "unknown_rank", f"no worker has rank {live.job.rank}; there are {ranks[:64]}")

    def stop_those_whose_workers_have_failed(self, now: float) -> None:
        """Only a control mends such workers, and whoever would send it may be waiting for this call."""
        errors = {model: errors for model, its in self._registry.schedulers.items() if (errors := its.failures())}
        self._failed_since = {model: self._failed_since.get(model, now) for model in errors}
        for model in [model for model, since in self._failed_since.items() if now - since > RESTART_WAIT_S]:
            reason = (
                f"no worker takes work until a control succeeds, such as reload_weights: {on_workers(errors[model])}"
            )
            for live in [live for live in self.jobs.values() if live.job.model == model]:
                self._stop(live.job, "no_worker", reason)

    def close(self, client: bytes, job_id: str) -> None:
        if job := self._by_client.get(client, {}).pop(job_id, None):
            del self.jobs[job_id]
            self.runs.pop(job_id, None)
            self._pinned.pop(job_id, None)
            self._registry.of(job).drop_job(job_id)
            if not self._by_client[client]:
                del self._by_client[client]

    def relay(self, outputs: m.Outputs) -> None:
        self.relayed += len(outputs.outputs)
        self._peers.send(self.jobs[outputs.job].client, outputs)

    def deliver(self, job: Job, outputs: list[Output]) -> None:
        """Outputs that the broker has put together. The client acknowledges them like any other."""
        self._peers.send(self.jobs[job.id].client, m.Outputs(job.id, outputs))

    def blame(self, job: Job, output: Output) -> None:
        live = self.jobs[job.id]
        self.deliver(job, [output])
        self._registry.of(job).finish(job, [output.ticket])
        live.kills += 1
        if live.kills >= KILLS_A_JOB:
            self._stop(job, "stopped", f"{KILLS_A_JOB} of this call's requests have killed the engine")

    def refuse_other_models(self) -> None:
        """Calls that came before the pool knew any model may now turn out to name a wrong one."""
        for live in list(self.jobs.values()):
            try:
                self._registry.choose_model(live.job.model, must_be_known=True)
            except JobError as error:
                self._stop(live.job, error.code, error.message)

    def pulse(self, client: bytes, credit: int, awaited_models: Iterable[str] = ()) -> m.ClientPulse:
        """While the pool works, this costs no more for a client that has many calls waiting."""
        own, schedulers = self._by_client.get(client, {}), self._registry.schedulers.values()
        jobs = [own[job_id] for each in schedulers for job_id in sorted(each.followed.keys() & own.keys())]
        without_worker = [each.jobs.keys() & own.keys() for each in schedulers if not each.ready[False]]
        stranded = [own[job_id] for job_ids in without_worker for job_id in job_ids]
        unserved = {job.model for job in stranded if self._registry.lacks_a_worker(job)}
        return m.ClientPulse(
            window=min(limits.WINDOW_ROWS, limits.LEAST_WINDOW_ROWS + 2 * credit),
            unfinished_tokens={job.id: job.unfinished_tokens for job in jobs if job.unfinished_tokens},
            unserved=[awaited_model(model, self._registry)[:4096] for model in sorted(unserved.union(awaited_models))],
            seconds_left={job.id: job.seconds_left for job in jobs if job.seconds_left},
        )

    def _stop(self, job: Job, code: str, reason: str) -> None:
        client = self.jobs[job.id].client
        self._peers.send(client, m.Stopped(job.id, code, reason[:4096]))
        self.close(client, job.id)
