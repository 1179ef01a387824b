"""A worker's life: load the engine, keep it fed, and leave without losing anything."""

import asyncio
import gc
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass

import zmq

from promptmill.errors import PoolError, PromptmillError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer, Body, pack, unpack_value
from promptmill.protocol.broker_socket import Line, Party
from promptmill.protocol.keys import Key
from promptmill.protocol.rows import body_size
from promptmill.protocol.sockets import Socket

from .client_sockets import DirectSockets
from .credit import Credit
from .engines import Engine, EngineDeadError, EngineInfo, EngineSpec, make_engine
from .request_tracker import Ledger
from .stall_watch import StallWatch
from .state_reconciler import Steward, describe, pack_plainly

_TICK_S = 0.025
_PROBE = -1
REFUSED = "refused"  # the code of an error that no restart would mend
HAND_OVER_S = 5.0  # how long a worker that leaves waits for its last outputs to be acknowledged


@dataclass
class WorkerSpec:
    id: str
    broker: str
    served_model: str
    gpus: list[str]
    rank: int
    capacity: int | None
    engine: EngineSpec
    stall_timeout_s: float
    drain_timeout_s: float
    key: Key | None


class Worker:
    def __init__(self, spec: WorkerSpec, tell: Callable[..., None]) -> None:
        self._spec, self._tell = spec, tell
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context[Socket]()
        self._direct = DirectSockets(self._context, spec.key)
        self._line = Line(self._context, spec.broker, spec.key)
        self._flush_soon = self._line.flush_soon
        side = spec.engine.placement.side_cache_bytes is not None
        info = m.WorkerInfo(
            spec.id, socket.gethostname(), os.getpid(), spec.served_model, spec.gpus, side, spec.rank, spec.capacity
        )
        self._ledger = Ledger(info, self._line.send, self._direct)
        self._steward = Steward(self._ledger, self._flush_soon, self._end, tell)
        self._asked: set[asyncio.Task[None]] = set()
        self._working: tuple[Engine, Credit] | None = None
        self._watch = StallWatch(spec.stall_timeout_s)
        self._drain_until: float | None = None
        self._outcome: asyncio.Future[None] = self._loop.create_future()
        self._line.open(Party(self._ledger.link, self._on_frame, self._flush, self._refused))

    async def run(self) -> None:
        self._loop.add_signal_handler(signal.SIGTERM, self._drain, self._spec.drain_timeout_s)
        # A fault in a callback must end the worker, not leave it half working.
        self._loop.set_exception_handler(self._on_loop_error)
        tasks = [asyncio.create_task(work) for work in (self._keep_in_touch(), self._run_engine())]
        for task in tasks:
            task.add_done_callback(lambda done: None if done.cancelled() else self._end(done.exception()))
        try:
            await self._outcome
        except EngineDeadError as death:
            # Under Slurm or systemd, the signal that drains us may be what ended the engine.
            if self._drain_until is None:
                self._ledger.died(death.message, out_of_memory=death.out_of_memory)
                raise
        except Exception as error:
            # A fault of ours may come from one request, which would otherwise end every worker that it reaches.
            if not isinstance(error, PromptmillError):
                self._ledger.died(describe(error), out_of_memory=isinstance(error, MemoryError))
            raise
        finally:
            await self._leave()

    async def _run_engine(self) -> None:
        engine, info = await asyncio.wrap_future(_load_in_background(self._spec.engine, self._steward.wait_until_awake))
        gc.freeze()
        gc.set_threshold(50_000)
        self._working = engine, Credit(info)
        self._info = info
        # An engine that loads may still die on its first step, and no user's request should be blamed for that.
        task, params = ("encode", {}) if info.is_pooling else ("generate", {"max_tokens": 1})
        engine.add([(_PROBE, Body(task=task, prompt_token_ids=[1], params=pack(params), cache_salt="probe"))])
        await engine.run(self)

    # What the engine calls

    def finished(self, request_id: int, answer: Answer) -> None:
        if request_id != _PROBE:
            self._ledger.finished(request_id, self._steward.stamped(request_id, answer))
        elif self._working and self._ledger.state == "loading":
            self._ledger.loaded(self._info.traits)
            self._ledger.runner = self._working[0]
            self._steward.take_charge(self._working[0])
            self._tell(ready=asdict(self._info))
        self._flush_soon()

    def progressed(self, request_id: int, delta: Answer) -> None:
        self._ledger.progressed(request_id, delta)
        self._flush_soon()

    def stepped(self) -> None:
        self._flush_soon()

    # The broker

    def _on_frame(self, frame: bytes) -> None:
        match message := self._ledger.receive(frame, time.monotonic()):
            case m.Assign() if self._working and message.requests:
                self._working[1].note_sizes(len(message.requests), sum(map(body_size, message.requests)))
            case m.SetState():
                self._steward.want(message.state)
            case m.Ask():
                task = asyncio.create_task(self._answer(message))
                self._asked.add(task)
                task.add_done_callback(self._asked.discard)

    async def _answer(self, ask: m.Ask) -> None:
        session, value = self._ledger.link.session_id, None
        try:
            arguments = unpack_value(ask.arguments)
            if ask.method == "check_health":
                self._steward.check_health()
            if ask.method == "grow":
                self._tell(grow=int(arguments["workers"]))
            elif ask.method == "retire":
                self._tell(retire=True)
                self._drain(float(arguments["drain_timeout"]))
            elif ask.method == "do_log_stats" and self._working:
                print(self._working[0].current_load(), flush=True)
            elif self._working:
                value = await self._working[0].ask(ask.method, arguments)
            if ask.method == "model_info":
                value = {"name": self._spec.served_model, **asdict(self._info)}
            told = m.Told(ask.ask, pack_plainly(value), None)
        except Exception as error:
            told = m.Told(ask.ask, b"", describe(error))
        if self._ledger.link.session_id == session:  # or else the broker has given up on it
            self._ledger.link.send(told)

    def _refused(self, error: PoolError) -> None:
        self._ledger.forget_everything()
        self._end(PoolError(error.message, REFUSED))

    def _flush(self) -> None:
        ledger, now, limit = self._ledger, time.monotonic(), 0
        if self._working:
            engine, credit = self._working
            limit = credit.limit(engine.current_load(), len(ledger.runs), ledger.finished_count, now)
        ledger.flush(limit, now)

    async def _keep_in_touch(self) -> None:
        ledger, beat_at = self._ledger, 0.0
        while True:
            now = time.monotonic()
            if now >= beat_at:
                beat_at = now + limits.HEARTBEAT_S
                self._beat(now)
            if self._drain_until is not None and (not ledger.runs or now > self._drain_until):
                self._end(None)
            self._flush_soon()
            await asyncio.sleep(_TICK_S)

    def _beat(self, now: float) -> None:
        link = self._ledger.link
        self._tell(pool_is_done=self._ledger.pool_is_done, connected=link.is_open)
        self._line.look_after(now)
        self._direct.close_idle(now)
        if self._working is None:
            self._ledger.heartbeat(0, 0.0, {}, now)
            return
        engine = self._working[0]
        load = engine.current_load()
        self._ledger.heartbeat(load.running, load.cache_usage, engine.generated(), now)
        if self._watch.has_stalled(load.steps, now, has_work=load.sequences > 0 and not self._steward.is_frozen):
            self._end(EngineDeadError(f"the engine made no progress for {self._spec.stall_timeout_s:g} s"))

    # Leaving

    def _drain(self, timeout_s: float) -> None:
        self._drain_until = min(time.monotonic() + timeout_s, self._drain_until or math.inf)
        self._ledger.state = "draining"

    def _end(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error) if error else self._outcome.set_result(None)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        loop.default_exception_handler(context)
        if "handle" in context and isinstance(error := context.get("exception"), Exception):
            self._end(error)

    async def _leave(self) -> None:
        self._ledger.abandon()
        deadline = time.monotonic() + HAND_OVER_S
        while self._ledger.owes_outputs and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_S)
        self._ledger.link.send(m.Bye())
        self._line.close(linger_ms=1000)
        self._context.destroy()


def _load_in_background(spec: EngineSpec, wait_for_leave: Callable[[], None]) -> Future[tuple[Engine, EngineInfo]]:
    """On a thread, so that heartbeats go on."""
    future: Future[tuple[Engine, EngineInfo]] = Future()

    def load() -> None:
        # The engine's processes inherit this mask. So when a cluster manager signals every process
        # of the job, they carry on, and the worker can still drain.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            engine = make_engine(spec)
            wait_for_leave()
            future.set_result((engine, engine.load()))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load, name="load", daemon=True).start()
    return future
