"""Live jobs. Their record is the client, so the broker only holds a window and passes messages on."""

from collections.abc import Iterable
from dataclasses import dataclass

from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import aborted_output
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.rows import Output

from ..models.pool_state import on_workers
from ..models.registry import ModelRegistry
from ..peers.sessions import Peers
from ..scheduling.crash_isolation import KILLS_A_JOB
from ..scheduling.state import Job
from ..status import awaited_model

MIN_WINDOW = 4096
RESTART_WAIT_S = 5.0  # for a restarted worker to say hello again


@dataclass
class LiveJob:
    job: Job
    client: bytes
    kills: int = 0
    rank_seen_at: float | None = None


class LiveJobs:
    def __init__(self, registry: ModelRegistry, peers: Peers) -> None:
        self._registry, self._peers = registry, peers
        self.jobs: dict[str, LiveJob] = {}
        self._by_client: dict[bytes, dict[str, Job]] = {}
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
        self._by_client.setdefault(client, {})[job.id] = job
        self._registry.add_job(job)

    def feed(self, client: bytes, feed: m.Feed) -> None:
        job = self._by_client.get(client, {}).get(feed.job)
        if job is None:
            return
        job.upstream, job.output_tokens, job.paused = feed.unsent, feed.output_tokens, feed.paused
        job.expects_more = feed.unsent > 0 or not feed.closed
        self._registry.of(job).finish(job, feed.done)
        self._registry.of(job).feed(job, feed.requests, ahead=feed.ahead)
        # With slack, since after a reconnect it may still hold requests that the client has had outputs for.
        if job.size_bytes > 3 * limits.WINDOW_BYTES or len(job.entries) > 2 * limits.WINDOW_ROWS:
            self._stop(job, "overloaded", "the client sent more than the broker's window")

    def abort(self, client: bytes, abort: m.Abort) -> None:
        if job := self._by_client.get(client, {}).get(abort.job):
            waiting = self._registry.of(job).abort(job, abort.tickets)
            self._peers.send(client, m.Outputs(job.id, [aborted_output(ticket) for ticket in waiting]))
            self._registry.of(job).finish(job, waiting)

    def stop_those_without_their_rank(self, now: float) -> None:
        for live in [live for live in self.jobs.values() if live.job.rank is not None]:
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
            self._registry.of(job).drop_job(job_id)
            if not self._by_client[client]:
                del self._by_client[client]

    def relay(self, outputs: m.Outputs) -> None:
        self.relayed += len(outputs.outputs)
        self._peers.send(self.jobs[outputs.job].client, outputs)

    def blame(self, job: Job, output: Output) -> None:
        live = self.jobs[job.id]
        self._peers.send(live.client, m.Outputs(job.id, [output]))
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
        jobs = self._by_client.get(client, {}).values()
        unserved = {model for model in {job.model for job in jobs} if not self._registry.schedulers[model].ready[False]}
        return m.ClientPulse(
            window=min(limits.WINDOW_ROWS, MIN_WINDOW + 2 * credit),
            unfinished_tokens={job.id: job.unfinished_tokens for job in jobs if job.unfinished_tokens},
            unserved=[awaited_model(model, self._registry)[:4096] for model in sorted(unserved.union(awaited_models))],
        )

    def _stop(self, job: Job, code: str, reason: str) -> None:
        client = self.jobs[job.id].client
        self._peers.send(client, m.Stopped(job.id, code, reason[:4096]))
        self.close(client, job.id)
