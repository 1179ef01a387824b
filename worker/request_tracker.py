"""Tracks the requests that a worker runs and the outputs that it owes. It does no I/O and reads no clock.

One rule: push each output to its job's record, and hold it until the broker says that it has arrived.
"""

import secrets
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from typing import Literal, NamedTuple, Protocol

from promptmill.errors import RequestError
from promptmill.fingerprint import OLD_WEIGHTS
from promptmill.protocol import limits, parts
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import PROMPT_ONLY, Answer, Body, error_output, has_failed, is_cut, pack, read_body
from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.rows import ABORTED, CUT, FAILED, OK, Delta, Output, body_size
from promptmill.protocol.session import DiallingSession

from .answer_checks import AnswerRules
from .answer_fingerprints import AnswerFingerprints, RequestFacts
from .confinement import confine
from .engines import EngineInfo, Load
from .step_timer import StepTimer

RESEND_S = 3.0
_LONGEST_RESEND_S = 24.0
_CANNOT_GENERATE = "this model does not generate; ask it to embed, classify or score, as with --task embed"


class Runner(Protocol):
    def add(self, requests: Sequence[tuple[int, Body]]) -> None: ...

    def hurry(self, request_ids: Sequence[int]) -> None: ...

    def started(self) -> set[int]: ...

    def drop(self, request_ids: Sequence[int]) -> None: ...

    def abort(self, request_ids: Sequence[int]) -> None: ...


class ClientChannel(Protocol):
    """The way straight to a client's socket."""

    def prepare(self, route: m.Route, now: float) -> None: ...

    def push(self, route: m.Route, outputs: m.Outputs, now: float) -> Literal["sent", "later", "relay"]: ...

    def distrust(self, route: m.Route, now: float) -> None: ...


class _Run(NamedTuple):
    job: str
    ticket: int
    size_bytes: int
    rules: AnswerRules
    facts: RequestFacts


@dataclass
class _Job:
    route: m.Route | None
    running: dict[int, int] = field(default_factory=dict)  # the engine's id for each ticket
    unsent: dict[int, Output] = field(default_factory=dict)
    sent: dict[int, tuple[Output, float]] = field(default_factory=dict)  # with the time, oldest first
    resend_s: float = RESEND_S
    has_parts: bool = False
    deltas: list[Delta] = field(default_factory=list)

    def note_sent(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            self.sent[output.ticket] = self.unsent.pop(output.ticket), now


class RequestTracker:
    def __init__(self, info: m.WorkerInfo, transmit: Callable[[bytes], bool], clients: ClientChannel) -> None:
        self._info, self._clients = info, clients
        self.session = DiallingSession(transmit, self._greet)
        self.runner: Runner | None = None
        self.state: m.WorkerState = "loading"
        self.state_id = ""
        self.pool_is_done = False
        self._step_timer = StepTimer()
        self._finished_tokens: Counter[str] = Counter()  # by job, since the last heartbeat
        self._unfinished_tokens: Counter[str] = Counter()  # at the last heartbeat
        self.runs: dict[int, _Run] = {}
        self.active_bytes = self.held_bytes = 0
        self.finished_count = 0
        self._tally = m.Tally()
        self.fingerprints: AnswerFingerprints | None = None
        self._loaded: m.Loaded | None = None
        self._engine_is_seeded = self._engine_is_pooling = False
        self.adapter_paths: set[str] = set()
        self._jobs: dict[str, _Job] = {}
        self._due: dict[str, None] = {}  # those that may have something to send
        self._ids = count()
        self._life = uuid.uuid4().hex[:8]  # tells this process's attempts from those of any other
        self._deltas_sent: dict[int, int] = {}  # by the engine's id, for streamed requests
        self._left = self._left_bytes = 0
        self._reported: m.Report | None = None

    @property
    def owes_outputs(self) -> bool:
        return any(job.unsent or job.sent for job in self._jobs.values())

    def receive(self, frame: bytes, now: float) -> m.Message | None:
        match message := self.session.receive(frame, now):
            case m.Assign():
                self._start(message, now)
            case m.Recall():
                self._give_back(message)
            case m.Release():
                self._release(message.job, message.tickets)
            case m.Forget():
                self._forget(message.job)
            case m.Abort() if self.runner and (job := self._jobs.get(message.job)):
                self.runner.abort([job.running[ticket] for ticket in message.tickets if ticket in job.running])
            case m.SetState():
                self._info.rank = message.rank
                self.adapter_paths = {adapter.path for adapter in message.state.adapters.values()}
            case m.WorkerPulse():
                self.pool_is_done = message.done
        return message

    def loaded(self, info: EngineInfo) -> None:
        self.fingerprints = AnswerFingerprints(info)
        self._engine_is_seeded, self._engine_is_pooling = info.is_seeded, info.is_pooling
        reported = info.fingerprint | {OLD_WEIGHTS: self.fingerprints.weights.old_digest}
        self._loaded = m.Loaded(reported, info.cache_tokens, info.max_num_seqs, CacheCosts(**info.cache_costs))
        self.session.send(self._loaded)

    def progressed(self, request_id: int, delta: Answer) -> None:
        if run := self.runs.get(request_id):
            number = self._deltas_sent[request_id] = self._deltas_sent.get(request_id, -1) + 1
            delta["attempt"], delta["worker"] = f"{self._life}-{request_id}", self._info.id
            self._jobs[run.job].deltas.append(Delta(run.ticket, number, pack(delta)))
            self._due[run.job] = None

    def finished(self, request_id: int, answer: Answer) -> None:
        if request_id in self._deltas_sent:
            answer["attempt"] = f"{self._life}-{request_id}"
        if run := self._leave(request_id):
            if parts.is_part(run.ticket):
                parts.number_samples(answer, run.ticket)
            if self.fingerprints:
                self.fingerprints.add_to(answer, run.facts, pool_has_adapters=bool(self.adapter_paths))
            output = to_output(run.ticket, answer, self._info.id, run.rules)
            # A request that only rebuilds a kept answer's prompt is no row.
            self._hold(run.job, output, is_counted=answer.get("task") != PROMPT_ONLY)

    def flush(self, limit: int, now: float, waiting: int = 0) -> None:
        """Send the outputs that are due, and offer credit for `limit` requests in all."""
        due, self._due = self._due, {}
        for job_id in due:
            if job := self._jobs.get(job_id):
                self._push(job_id, job, now)
                if job.deltas or job.unsent:
                    self._due[job_id] = None
        if self.state != "ready" or self.held_bytes > limits.WINDOW_BYTES:
            limit = 0
        report = m.Report(self.state, limit, self._left, self._left_bytes, self.state_id, waiting)
        if report != self._reported:
            self._reported = report
            self.session.send(report)

    def stepped(self, load: Load, now: float) -> None:
        self._step_timer.note_step(load, self.finished_count, now)

    def heartbeat(
        self,
        running: int,
        cache_usage: float,
        generated: dict[int, int],
        now: float,
        stalled_s: float = 0.0,
        loading: m.Loading | None = None,
    ) -> None:
        tokens: Counter[str] = Counter()
        for request_id, so_far in generated.items():
            if run := self.runs.get(request_id):
                tokens[run.job] += so_far
        if self.state != "ready":
            self._step_timer.rest()
        heartbeat = m.Heartbeat(running, cache_usage, tokens, self._tally, stalled_s or None, loading)
        heartbeat.steps = self._step_timer.take()
        heartbeat.new_tokens = self._finished_tokens + tokens - self._unfinished_tokens
        self.session.send(heartbeat)
        self._tally, self._finished_tokens, self._unfinished_tokens = m.Tally(), Counter(), tokens
        for job_id, job in self._jobs.items() if self.session.is_open else ():
            self._resend(job_id, job, now)

    def died(self, cause: str, *, out_of_memory: bool) -> None:
        """The outputs that it holds are still good, so go on flushing for a while."""
        running = {job_id: list(job.running) for job_id, job in self._jobs.items() if job.running}
        self.session.send(m.Died(cause[:2000], out_of_memory, running))
        self.abandon()

    def abandon(self) -> None:
        """Give up whatever is unfinished."""
        self.state, self.runner = "dead", None
        for request_id in list(self.runs):
            self._leave(request_id)

    def forget_jobs(self) -> None:
        """Drop every request and output, and go on working."""
        for job_id in list(self._jobs):
            self._forget(job_id)

    def forget_everything(self) -> None:
        """The broker has shut this worker out, so nobody waits for what it holds."""
        self.abandon()
        self._jobs.clear()

    def _greet(self) -> None:
        held = {job_id: [*job.running, *job.unsent, *job.sent] for job_id, job in self._jobs.items()}
        self._left, self._left_bytes, self._reported = 0, 0, None
        self.session.send(m.WorkerHello(self._info, held, len(self.runs), self.active_bytes))
        if self._loaded:
            self.session.send(self._loaded)
        for job in self._jobs.values():
            job.unsent |= {ticket: output for ticket, (output, _) in job.sent.items()}
            job.sent.clear()
        self._due = dict.fromkeys(self._jobs)

    def _start(self, assign: m.Assign, now: float) -> None:
        if self.runner is None:
            return  # it crossed our last report, and the broker takes it back when we leave
        job = self._jobs.setdefault(assign.job, _Job(assign.route))
        job.route = assign.route
        if job.route:
            self._clients.prepare(job.route, now)
        accepted = []
        for ticket, _, _, packed in assign.requests:
            is_part = parts.is_part(ticket)
            job.has_parts |= is_part
            try:
                body = read_body(packed)
                if self._engine_is_pooling and body.task == "generate" and not body.prompt_only:
                    raise RequestError(_CANNOT_GENERATE, "unsupported")
                rules = AnswerRules.of(body)
                if is_part:
                    rules = rules._replace(among=self._narrow(body, ticket))
                if assign.tenant != ADMIN:
                    confine(body, assign.tenant, assign.grants, self.adapter_paths)
            except RequestError as error:
                self._left, self._left_bytes = self._left + 1, self._left_bytes + len(packed)
                self._hold(assign.job, error_output(ticket, error.code, error.message, self._info.id))
                continue
            request_id = job.running[ticket] = next(self._ids)
            self.runs[request_id] = _Run(assign.job, ticket, len(packed), rules, RequestFacts.of(body))
            self.active_bytes += len(packed)
            accepted.append((request_id, body))
        self.runner.add(accepted)
        if assign.is_urgent:
            self.runner.hurry([request_id for request_id, _ in accepted])

    def _narrow(self, body: Body, ticket: int) -> tuple[int, int]:
        """As `parts.narrow`. A part with no seed would repeat the samples of any engine that has this one's seed."""
        if self._engine_is_seeded and body.seed is None:
            body.seed = secrets.randbits(62)
        return parts.narrow(body, ticket)

    def _give_back(self, recall: m.Recall) -> None:
        """An engine starts its requests in the order in which they came, so the newest are those that wait."""
        tickets: dict[str, list[int]] = {}
        if self.runner:
            jobs, started = set(recall.jobs), self.runner.started() | self._deltas_sent.keys()
            newest = islice(reversed(self.runs.items()), recall.count)
            returned = {each: run for each, run in newest if run.job in jobs and each not in started}
            self.runner.drop(list(returned))
            for request_id, run in returned.items():
                self._leave(request_id)
                tickets.setdefault(run.job, []).append(run.ticket)
            self.finished_count -= len(returned)  # since they say nothing of the engine's pace
            for job_id in tickets:
                self._forget_if_empty(job_id)
        self.session.send(m.Returned(tickets))

    def _leave(self, request_id: int) -> _Run | None:
        if run := self.runs.pop(request_id, None):
            del self._jobs[run.job].running[run.ticket]
            self._deltas_sent.pop(request_id, None)
            self.active_bytes -= run.size_bytes
            self.finished_count += 1
            self._left += 1
            self._left_bytes += run.size_bytes
        return run

    def _hold(self, job_id: str, output: Output, *, is_counted: bool = True) -> None:
        self._jobs[job_id].unsent[output.ticket] = output
        self._due[job_id] = None
        self.held_bytes += len(output.body)
        self._tally.output_tokens += output.output_tokens
        # The broker counts a divided request, once it has all its parts.
        if not parts.is_part(output.ticket):
            self._tally.count(output, is_row=is_counted)
        self._finished_tokens[job_id] += output.output_tokens

    def _forget(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            self._release(job_id, [*job.running, *job.unsent, *job.sent])

    def _release(self, job_id: str, tickets: list[int]) -> None:
        if (job := self._jobs.get(job_id)) is None:
            return
        dropped = []
        for ticket in tickets:
            if ticket in job.sent:
                self.held_bytes -= len(job.sent.pop(ticket)[0].body)
            elif ticket in job.unsent:
                self.held_bytes -= len(job.unsent.pop(ticket).body)
            elif ticket in job.running:
                dropped.append(job.running[ticket])
                self._leave(dropped[-1])
        if dropped and self.runner:
            self.runner.drop(dropped)
        job.resend_s = RESEND_S
        self._forget_if_empty(job_id)

    def _forget_if_empty(self, job_id: str) -> None:
        job = self._jobs[job_id]
        if not (job.running or job.unsent or job.sent):
            del self._jobs[job_id]

    def _push(self, job_id: str, job: _Job, now: float) -> None:
        token = job.route.token if job.route else ""
        if job.has_parts:
            of_parts = [output for ticket, output in job.unsent.items() if parts.is_part(ticket)]
            for batch in limits.batches(of_parts, body_size):
                self.session.send(m.PartOutputs(job_id, batch))
                job.note_sent(batch, now)
        for deltas in list(limits.batches(job.deltas, body_size)):
            if not self._send(job, m.Outputs(job_id, [], token, deltas), now):
                return
            del job.deltas[: len(deltas)]
        for batch in limits.batches(list(job.unsent.values()), body_size):
            if not self._send(job, m.Outputs(job_id, batch, token), now):
                return
            job.note_sent(batch, now)

    def _send(self, job: _Job, outputs: m.Outputs, now: float) -> bool:
        """False if it has to wait for a connection."""
        way = self._clients.push(job.route, outputs, now) if job.route else "relay"
        if way == "relay":
            self.session.send(outputs)
        return way != "later"

    def _resend(self, job_id: str, job: _Job, now: float) -> None:
        overdue = [out for out, _ in takewhile(lambda sent: now - sent[1] > job.resend_s, job.sent.values())]
        if not overdue:
            return
        # A part is held until its request's other parts have finished, which says nothing of the way to the client.
        if job.route and not all(parts.is_part(output.ticket) for output in overdue):
            self._clients.distrust(job.route, now)
        job.resend_s = min(2 * job.resend_s, _LONGEST_RESEND_S)
        for output in overdue:
            job.unsent[output.ticket] = job.sent.pop(output.ticket)[0]
        self._due[job_id] = None


def to_output(ticket: int, answer: Answer, worker: str, rules: AnswerRules) -> Output:
    """An answer that breaks a rule fails, and keeps its samples."""
    if "error" in answer:
        return error_output(ticket, *answer["error"], worker)
    tokens = answer.get("output_tokens", 0) - answer.get("kept_tokens", 0)
    for completion in answer.get("outputs", ()):
        tokens += len(completion["token_ids"])
    try:
        rules.check(answer)
    except RequestError as error:
        answer["error"] = error.code, error.message
    answer["worker"] = worker
    try:
        body = pack(answer)
    except (ValueError, TypeError, OverflowError) as error:
        return error_output(ticket, "engine_error", f"the engine's answer cannot be sent: {error}", worker)
    if len(body) > limits.OUTPUT_BYTES:
        reason = f"the output has {len(body):,} bytes, over the limit of {limits.OUTPUT_BYTES:,}"
        return error_output(ticket, "too_large", reason, worker)
    prompt_tokens, cached_tokens = answer.get("prompt_tokens", 0), answer.get("cached_tokens", 0)
    return Output(ticket, _outcome(answer), prompt_tokens, cached_tokens, tokens, body)


def _outcome(answer: Answer) -> int:
    if answer.get("aborted"):
        return ABORTED
    if has_failed(answer):
        return FAILED
    return CUT if is_cut(answer) else OK
