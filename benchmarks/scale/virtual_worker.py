"""A worker in virtual time: the real request tracker, credit rule and simulated engine, with no socket."""

from collections.abc import Callable
from typing import Literal

from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer
from promptmill.worker.credit import Credit
from promptmill.worker.engines import EngineSpec
from promptmill.worker.engines.options import EngineOptions
from promptmill.worker.engines.sim.engine import SimEngine
from promptmill.worker.request_tracker import RequestTracker

from .clock import Clock
from .workloads import Machine

MODEL = "sim"


class _Relay:
    """Live outputs go through the broker."""

    def prepare(self, route: m.Route, now: float) -> None:
        pass

    def push(self, route: m.Route, outputs: m.Outputs, now: float) -> Literal["relay"]:
        return "relay"

    def distrust(self, route: m.Route, now: float) -> None:
        pass


class VirtualWorker:
    def __init__(self, name: str, machine: Machine, clock: Clock, transmit: Callable[[bytes], bool]) -> None:
        self._clock, self._slowdown, self._step_ms = clock, machine.slowdown, machine.options.step_ms
        self._engine = SimEngine(EngineSpec("sim", MODEL, EngineOptions(keywords=machine.options.model_dump())))
        info = self._engine.load()
        self._credit = Credit(info)
        self._tracker = RequestTracker(m.WorkerInfo(name, "virtual", 0, MODEL), transmit, _Relay())
        self._tracker.runner, self._tracker.state = self._engine, "ready"
        self._stepping = False
        self.busy_s = 0.0
        self.started_at: float | None = None
        self._tracker.session.dial(clock.now)
        self._tracker.session.send(m.Loaded({}, info.cache_tokens, info.max_num_seqs))
        clock.every(limits.HEARTBEAT_S, self._beat)

    def receive(self, frame: bytes) -> None:
        message = self._tracker.receive(frame, self._clock.now)
        if isinstance(message, m.Assign):
            self._credit.note_requests(message.requests)
            self._step()
        self._flush()

    def finished(self, request_id: int, answer: Answer) -> None:
        self._tracker.finished(request_id, answer)

    def stepped(self) -> None:
        self._stepping = False
        self._tracker.stepped(self._engine.current_load(), self._clock.now)
        self._step()
        self._flush()

    def _step(self) -> None:
        if self._stepping or not self._tracker.runs:
            return
        if self.started_at is None:
            self.started_at = self._clock.now
        cost_s = self._engine.begin_step() * self._slowdown
        if self._step_ms is not None:
            cost_s = self._step_ms / 1000
        self._stepping = True
        self.busy_s += cost_s
        self._clock.after(cost_s, lambda: self._engine.end_step(self))

    def _flush(self) -> None:
        tracker, now, load = self._tracker, self._clock.now, self._engine.current_load()
        limit = self._credit.limit(load, len(tracker.runs), tracker.finished_count, now)
        tracker.flush(limit, now, self._credit.waiting(load, len(tracker.runs)))

    def _beat(self) -> None:
        load = self._engine.current_load()
        self._tracker.heartbeat(load.running, load.cache_usage, self._engine.generated(), self._clock.now)
        self._flush()
