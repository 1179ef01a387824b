"""The broker without its socket and its clock: frames and the time go in, and frames come out.

Nothing comes out before what it speaks of is committed, so whatever was acknowledged is on disk.
"""

from collections import Counter, defaultdict
from typing import Any

from promptmill.errors import AccessError, PoolError, PromptmillError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import error_output
from promptmill.protocol.parts import whole_ticket
from promptmill.protocol.session import SessionCounters

from . import status
from .jobs import listing
from .jobs.live import LiveJobs
from .jobs.stored import StoredJobs
from .jobs.time_left import TimeLeft
from .models import fingerprint
from .models.demand import demand
from .models.pool_state import Controls
from .models.registry import ModelRegistry
from .models.worker_health import WorkerHealth
from .models.worker_rpc import WorkerRpc
from .peers.access import Access
from .peers.sessions import Peers
from .scheduling.instructions import Blamed, Joined, Send, Struck, Throttled
from .scheduling.scheduler import Scheduler
from .scheduling.state import Worker
from .storage.store import Store

# After a restart, the workers get this long to say what they hold before any of it is handed out again.
ROLL_CALL_S = 4 * limits.HEARTBEAT_S
_CUT_OFF = "its process ended, or its connection broke"
_REVOKED = AccessError("this key has been revoked")


class Broker:
    def __init__(self, store: Store, now: float, access: Access | None = None) -> None:
        self._store = store
        self.access = access or Access()
        self._peers = Peers()
        self.registry = ModelRegistry(store)
        self.live = LiveJobs(self.registry, self._peers)
        self.stored = StoredJobs(store, self.registry, self._peers)
        self.controls = Controls(store, self.registry, self._peers)
        self._rpc = WorkerRpc(self.registry, self._peers)
        self._workers: dict[bytes, Worker] = {}
        self._health, self._started_at = WorkerHealth(), now
        self._dispatch_from = now + ROLL_CALL_S if self.registry.models else now
        self._pulse_at = now
        self._unclaimed_since: dict[str, float] = {}  # jobs that workers hold and no record has claimed
        self._time_left: defaultdict[str, TimeLeft] = defaultdict(TimeLeft)  # by model
        self.has_chores = False

    def receive(self, peer: bytes, frame: bytes, now: float, host: str = "") -> None:
        """With keys, a peer's name starts with the key that it has proven to have."""
        if not self.access.admits(peer):
            return self._expel(peer, _REVOKED, now)
        if (message := self._peers.receive(peer, frame, now)) is None:
            return None
        try:
            self.access.check(peer, message, host)
        except AccessError as error:
            if not isinstance(message, m.Call):
                return self._expel(peer, error, now)
            return self._peers.send(peer, m.Reply(message.call, error=(error.code, error.message)))
        return self._act(peer, message, now, host)

    def change_access(self, access: Access, now: float) -> None:
        if access is self.access:
            return
        self.access = access
        for peer in list(self._peers.sessions):
            if not access.admits(peer):
                self._expel(peer, _REVOKED, now)
            elif peer not in self._workers:
                self._peers.send(peer, m.WorkerKeys(access.worker_keys))

    def _act(self, peer: bytes, message: m.Message, now: float, host: str) -> None:
        if isinstance(message, m.WorkerHello | m.ClientHello):
            self._hello(peer, message, now, host)
        elif isinstance(message, m.Bye):
            self.drop(peer, now, vanished=False, cause=message.error)
        elif peer in self._workers:
            self._from_worker(self._workers[peer], message, now)
        else:
            self._from_client(peer, message, now)
        self._follow_instructions()

    def session_of(self, peer: bytes) -> SessionCounters | None:
        return self._peers.sessions.get(peer)

    def drop(self, peer: bytes, now: float, *, vanished: bool = True, cause: str | None = _CUT_OFF) -> None:
        """The peer has left, fallen silent or lost its connection. If it lives, it will dial again."""
        self._peers.end(peer)
        if worker := self._workers.pop(peer, None):
            self._health.note_leaving(worker, cause, now)
            self._scheduler(worker).drop_worker(worker, now, vanished=vanished)
            self.controls.worker_left(worker)
            self._rpc.worker_left(worker)
        else:
            self.live.keep_only(peer, [])
            self.stored.forget_calls(peer)
        self._follow_instructions()

    def flush(self, now: float) -> list[tuple[bytes, bytes]]:
        """Dispatch, commit, and return the frames to send, each with its peer."""
        if now >= self._pulse_at:
            self._pulse_at = now + limits.HEARTBEAT_S
            self._pulse(now)
        if now >= self._dispatch_from:
            self.controls.advance()
            self._rpc.advance()
            for scheduler in list(self.registry.schedulers.values()):
                if self.stored.feeders and not self._store.disk_is_full and scheduler.can_dispatch():
                    self.stored.top_up(scheduler, now)
                scheduler.dispatch(now)
        self._follow_instructions()
        self.stored.answer_parked(now)
        self.has_chores = self.stored.sweep() or self._store.documents.sweep(now) or self._store.shrink()
        self.has_chores |= self.stored.count_work()
        self._store.commit()
        frames, self._peers.outbox = self._peers.outbox, []
        return frames

    def _expel(self, peer: bytes, error: PromptmillError, now: float) -> None:
        self._peers.refuse(peer, error.message, error.code)
        self.drop(peer, now, vanished=False, cause=error.message)

    def _hello(self, peer: bytes, hello: m.WorkerHello | m.ClientHello, now: float, host: str) -> None:
        if earlier := self._workers.pop(peer, None):
            self._scheduler(earlier).drop_worker(earlier, now, vanished=False)
            self._rpc.worker_left(earlier)
        self.stored.forget_calls(peer)
        self.live.keep_only(peer, hello.jobs if isinstance(hello, m.ClientHello) else [])
        # What was meant for the earlier session must not go out under the new one.
        self._follow_instructions()
        if isinstance(hello, m.ClientHello):
            if self.access.has_keys:
                self._peers.send(peer, m.WorkerKeys(self.access.worker_keys))
            self._peers.send(peer, self.live.pulse(peer, self._credit()))
            return
        # The empty name belongs to the jobs that wait for the first model.
        if not hello.info.model:
            self._peers.refuse(peer, "a worker must name its model")
            self._peers.end(peer)
            return
        worker = Worker(peer, hello.info, host, sent=hello.active, sent_bytes=hello.active_bytes)
        scheduler = self._scheduler(worker)
        if predecessor := scheduler.workers.get(hello.info.id):
            self.drop(predecessor.peer, now)
        self._workers[peer] = worker
        self.controls.worker_joined(worker)
        self._health.note_joining(worker.info)
        scheduler.add_worker(worker, hello.held)
        for job_id, tickets in hello.held.items():
            if job_id in scheduler.jobs and (feeder := self.stored.feeders.get(job_id)):
                scheduler.finish(feeder.job, feeder.adopt(list(dict.fromkeys(map(whole_ticket, tickets)))))
        self._peers.send(peer, m.WorkerPulse(done=False))

    def _from_worker(self, worker: Worker, message: m.Message, now: float) -> None:
        match message:
            case m.Report():
                # Only now, so that the pool does not remember a model that never loaded.
                if (
                    message.state not in ("loading", "draining", "dead")
                    and worker.info.model not in self.registry.models
                ):
                    self._add_model(worker.info.model)
                self._scheduler(worker).report(worker, self.controls.gate(worker, message))
            case m.Loaded():
                worker.cache_tokens, worker.max_num_seqs = message.cache_tokens, message.max_num_seqs
                worker.cache_costs = message.cache_costs
                if not worker.info.side:  # for which its main worker has answered
                    self._compare(worker, message.fingerprint, now)
            case m.Applied():
                self.controls.applied(worker, message)
            case m.RpcReply():
                self._rpc.on_reply(worker, message)
            case m.Outputs() if message.job in self.live.jobs:
                self.live.relay(message)
            case m.Outputs() if self._store.disk_is_full:
                pass  # the worker keeps them, and sends them again to the broker that starts once there is room
            case m.Outputs() if feeder := self.stored.feeders.get(message.job):
                self.stored.finish(feeder.job, message.outputs, worker)
            case m.Outputs():
                pass  # its job is over, or its client has yet to dial again
            case m.PartOutputs():
                self._finish_parts(worker, message)
            case m.Returned():
                self._scheduler(worker).take_back(worker, message)
            case m.Heartbeat():
                self.registry.totals.add(message, worker.heartbeat)
                self._time_left[worker.info.model].note(message)
                worker.heartbeat = message
            case m.Died():
                self._health.note_loss(worker, message.cause, now)
                self._scheduler(worker).engine_died(worker, message, now)
            case _:
                self._peers.refuse(worker.peer, f"a worker may not send {type(message).__name__}")

    def _finish_parts(self, worker: Worker, message: m.PartOutputs) -> None:
        """Those that are passed over here come again, as whole outputs do."""
        scheduler, outputs = self._scheduler(worker), message.outputs
        if (job := scheduler.jobs.get(message.job)) is None:
            return
        if job.id in self.stored.feeders:
            if self._store.disk_is_full:
                return
            outputs = self.stored.rerun_aborted(job, outputs, worker)
        scheduler.divisions.note_outputs(job, worker, outputs)

    def _compare(self, worker: Worker, reported: dict[str, str], now: float) -> None:
        worker.fingerprint, model = reported, worker.info.model
        self.registry.rename_weights(model, reported, self.stored.records.values())
        replaced = self.controls.state_of(model).weights.path is not None
        weights, earlier = reported.get(fingerprint.WEIGHTS), self.registry.weights.get(model)
        reason = fingerprint.difference(
            worker, self._scheduler(worker).workers.values(), weights_were_replaced=replaced
        )
        if not (reason or replaced) and earlier != weights:
            reason = fingerprint.other_weights(self.stored.begun_with_others(model, weights))
        if reason:
            self._expel(worker.peer, PoolError(reason, "refused"), now)
        elif weights and weights != earlier and not replaced:
            self.registry.set_weights(model, weights)

    def _from_client(self, peer: bytes, message: m.Message, now: float) -> None:
        match message:
            case m.Feed():
                self.live.feed(peer, message)
            case m.Open() if message.job in self.stored.records:
                self._peers.send(peer, m.Stopped(message.job, "conflict", "a stored job has this id"))
            case m.Open():
                self.live.open(peer, message)
            case m.Close():
                self.live.close(peer, message.job)
            case m.Abort():
                self.live.abort(peer, message)
            case m.GetState() | m.ChangeState():
                self.controls.answer(peer, message)
            case m.AskWorkers():
                self._rpc.start(peer, message, may_name_adapters=self.access.may_name_adapters(peer))
            case m.GetDemand():
                for model in [each for each in message.models if each and each not in self.registry.models]:
                    self._add_model(model)
                self._peers.send(peer, m.Reply(message.call, demand(message, self.registry, self.controls, self._rpc)))
            case m.GetStatus():
                self._peers.send(peer, m.Reply(message.call, self._status(message.tenant, now)))
            case m.GetOverview():
                jobs = listing.summarize_jobs(self.stored, self.live, self.registry, message.tenant)
                self._peers.send(peer, m.Reply(message.call, self._describe_pool(message.tenant, now) | jobs))
            case m.ListJobs():
                self._peers.send(peer, m.Reply(message.call, listing.search(self.stored, self.live, message)))
            case m.CheckToken():
                self._peers.send(peer, self.access.check_token(message))
            case m.Call() if run := self.live.run_meant_by(peer, message):
                self._peers.send(peer, self.live.answer(run, message, now))
            case m.Call():
                self.stored.call(peer, message, now)
            case m.Ping():
                pass
            case _:
                self._peers.refuse(peer, f"a client may not send {type(message).__name__}")

    def _follow_instructions(self) -> None:
        for scheduler in list(self.registry.schedulers.values()):
            while scheduler.instructions:
                instructions, scheduler.instructions = scheduler.instructions, []
                for instruction in instructions:
                    if isinstance(instruction, Send):
                        if isinstance(assign := instruction.message, m.Assign):
                            self.access.prepare(assign, instruction.worker.host)
                        if self._workers.get(instruction.worker.peer) is instruction.worker:
                            self._peers.send(instruction.worker.peer, instruction.message)
                    elif scheduler.jobs.get(instruction.job.id) is instruction.job:
                        self._send_to_record(instruction)

    def _send_to_record(self, instruction: Struck | Blamed | Throttled | Joined) -> None:
        job = instruction.job
        feeder = self.stored.feeders.get(job.id)
        if isinstance(instruction, Blamed):
            reason = f"this request killed the engine twice while it ran alone: {instruction.cause}"
            self.registry.totals.failed += 1
            record = self.stored if feeder else self.live
            record.blame(job, error_output(instruction.ticket, "engine_crash", reason))
        elif isinstance(instruction, Joined):
            if not instruction.is_repeat:
                self.registry.totals.count(instruction.output)
            (self.stored.finish if feeder else self.live.deliver)(job, [instruction.output])
        elif feeder and isinstance(instruction, Struck):
            feeder.strike(instruction.strikes)
        elif feeder:
            self.stored.throttle(job)

    def _pulse(self, now: float) -> None:
        for peer in self._peers.silent(now):
            self.drop(peer, now, cause=f"it did not answer for {limits.SILENCE_S:g} s")
        self._health.forget_old(now)
        self._peers.forget_ended(now)
        self.stored.expire(now)
        self._store.documents.look_for_expired()
        self.live.stop_those_without_their_rank(now)
        self.live.stop_those_whose_workers_have_failed(now)
        unclaimed_since, self._unclaimed_since = self._unclaimed_since, {}
        for model, scheduler in self.registry.schedulers.items():
            self._count_unfinished_tokens(scheduler)
            self._time_left[model].update(scheduler, self._count_working(scheduler, now), now)
            # An unknown job may be a live one whose client has yet to notice our restart.
            for job_id in sorted(job_id for job_id in scheduler.leases.holders if job_id not in scheduler.jobs):
                self._unclaimed_since[job_id] = unclaimed_since.get(job_id, now)
                if now - self._unclaimed_since[job_id] > limits.SILENCE_S:
                    scheduler.drop_job(job_id)
        for feeder in self.stored.feeders.values():
            if cause := status.what_limits(feeder.job, self.registry):
                feeder.job.limits[cause] += 1
        credit, awaited_models = self._credit(), self.stored.awaited_models()
        for peer in self._peers.sessions:
            if worker := self._workers.get(peer):
                done = worker.info.model in self.registry.had_jobs and not self._scheduler(worker).jobs
                self._peers.send(peer, m.WorkerPulse(done and now >= self._dispatch_from))
            else:
                self._peers.send(peer, self.live.pulse(peer, credit, awaited_models[peer]))

    def _count_unfinished_tokens(self, scheduler: Scheduler) -> None:
        tokens: Counter[str] = Counter()
        for worker in scheduler.workers.values():
            tokens.update(worker.heartbeat.unfinished_tokens)
        for job in scheduler.followed.values():
            job.unfinished_tokens = min(tokens[job.id], 2**62) if job.id in tokens and job.entries else 0

    def _count_working(self, scheduler: Scheduler, now: float) -> int:
        """The workers that can run any of a model's rows now."""
        ready = [worker for worker in scheduler.workers.values() if worker.state == "ready" and not worker.info.side]
        troubles = [self._health.trouble(worker, self._peers.sessions[worker.peer].heard_at, now) for worker in ready]
        return sum(trouble is None or trouble.kind != "stuck" for trouble in troubles)

    def _add_model(self, model: str) -> None:
        self.registry.add_model(model)
        self.stored.name_model(model)
        self.live.refuse_other_models()

    def _status(self, tenant: str | None, now: float) -> dict[str, Any]:
        stored = [self.stored.describe(r) for r in self.stored.records.values() if tenant in (None, r.tenant)]
        live = [self.live.describe(live) for live in self.live.jobs.values() if tenant in (None, live.job.tenant)]
        return self._describe_pool(tenant, now) | {"jobs": stored + live}

    def _describe_pool(self, tenant: str | None, now: float) -> dict[str, Any]:
        heard_at = {worker: self._peers.sessions[peer].heard_at for peer, worker in self._workers.items()}
        return {
            "models": [
                status.describe_model(name, self.controls.state_of(name), self.registry)
                for name in self.registry.models
            ],
            **status.describe_workers(heard_at, self._health, now, with_causes=tenant is None),
            "totals": self.registry.totals.describe()
            | {"retries": sum(s.retries for s in self.registry.schedulers.values())},
            "broker": {
                "load": round(self.registry.broker_load, 3),
                "relayed_outputs": self.live.relayed,
                "started_at": self._started_at,
                "time": now,
            },
        }

    def _credit(self) -> int:
        return sum(worker.limit for worker in self._workers.values())

    def _scheduler(self, worker: Worker) -> Scheduler:
        return self.registry.schedulers[worker.info.model]
