"""A worker's life: load the engine, keep it fed, and leave without losing anything."""

import asyncio
import gc
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import zmq

from promptmill.errors import PoolError, PromptmillError
from promptmill.fingerprint import ModelIdentity
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer, Body, pack, unpack_value
from promptmill.protocol.broker_socket import BrokerSocket, Endpoint
from promptmill.protocol.keys import Key
from promptmill.protocol.sockets import Socket

from .client_sockets import ClientSockets
from .credit import Credit
from .engines import (
    NO_CHAT_TEMPLATE,
    OUT_OF_MEMORY,
    REFUSED,
    Engine,
    EngineDeadError,
    EngineInfo,
    EngineSpec,
    make_engine,
)
from .engines.lasting_thread import on_a_lasting_thread
from .load_watch import LoadWatch
from .request_tracker import RequestTracker
from .stall_watch import StallWatch
from .state_reconciler import StateReconciler, describe, pack_plainly

_TICK_S = 0.025
_PROBE = -1
HAND_OVER_S = 5.0  # how long a worker that leaves waits for its last outputs to be acknowledged
BROKER_HAS_CHANGED = signal.SIGUSR2  # from the supervisor of engines that are kept warm
_LASTING_CALLS = ("collective_rpc", "start_profile", "grow", "retire")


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
    restart_cause: str | None = None


class Worker:
    def __init__(self, spec: WorkerSpec, send_to_parent: Callable[..., None]) -> None:
        self._spec, self._send_to_parent = spec, send_to_parent
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context[Socket]()
        self._clients = ClientSockets(self._context, spec.key)
        self._socket = BrokerSocket(self._context, spec.broker, spec.key)
        self._flush_soon = self._socket.flush_soon
        side = spec.engine.placement.side_cache_bytes is not None
        info = m.WorkerInfo(
            spec.id, socket.gethostname(), os.getpid(), spec.served_model, spec.gpus, side, spec.rank, spec.capacity
        )
        info.restart_cause = spec.restart_cause
        self._tracker = RequestTracker(info, self._socket.send, self._clients)
        self._reconciler = StateReconciler(self._tracker, self._flush_soon, self._end, send_to_parent)
        self._rpc_tasks: set[asyncio.Task[None]] = set()
        self._working: tuple[Engine, Credit] | None = None
        self._watch = StallWatch(spec.stall_timeout_s)
        self._load_watch = LoadWatch(spec.engine, os.getpid())
        self._has_missed_template = False
        self._drain_until: float | None = None
        self._outcome: asyncio.Future[None] = self._loop.create_future()
        self._socket.open(Endpoint(self._tracker.session, self._on_frame, self._flush, self._refused))

    async def run(self) -> None:
        self._loop.add_signal_handler(signal.SIGTERM, self._drain, self._spec.drain_timeout_s)
        self._loop.add_signal_handler(BROKER_HAS_CHANGED, self._change_broker)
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
                self._tracker.died(death.message, out_of_memory=death.out_of_memory)
                raise PoolError(death.message, OUT_OF_MEMORY if death.out_of_memory else None) from death
        except Exception as error:
            # A fault of ours may come from one request, which would otherwise end every worker that it reaches.
            if not isinstance(error, PromptmillError):
                self._tracker.died(describe(error), out_of_memory=isinstance(error, MemoryError))
            raise
        finally:
            await self._leave()

    async def _run_engine(self) -> None:
        loading = on_a_lasting_thread(lambda: _load(self._spec.engine, self._reconciler.wait_until_awake))
        engine, info = await asyncio.wrap_future(loading)
        gc.freeze()
        gc.set_threshold(50_000)
        self._working = engine, Credit(info)
        self._info = info
        if self._spec.engine.api:  # Its server has answered a request during the load.
            self.finished(_PROBE, Answer())
        else:
            # An engine that loads may still die on its first step, and no user's request should be blamed for that.
            task, params = ("encode", {}) if info.is_pooling else ("generate", {"max_tokens": 1})
            engine.add([(_PROBE, Body(task=task, prompt_token_ids=[1], params=pack(params), cache_salt="probe"))])
        await engine.run(self)

    # What the engine calls

    def finished(self, request_id: int, answer: Answer) -> None:
        if request_id != _PROBE:
            self._tracker.finished(request_id, self._reconciler.with_weight_versions(request_id, answer))
            if (error := answer.get("error")) and error[1] == NO_CHAT_TEMPLATE and not self._has_missed_template:
                # Every chat will fail so, and whoever can mend that may never read the rows.
                self._has_missed_template = True
                self._send_to_parent(notice=f"fails chats, because {NO_CHAT_TEMPLATE}")
        elif self._working and self._tracker.state == "loading":
            self._load_watch.stop()
            self._tracker.loaded(self._info)
            self._tracker.runner = self._working[0]
            self._reconciler.attach_engine(self._working[0])
            self._send_to_parent(ready=asdict(self._info))
        self._flush_soon()

    def progressed(self, request_id: int, delta: Answer) -> None:
        self._tracker.progressed(request_id, delta)
        self._flush_soon()

    def stepped(self) -> None:
        if self._working:
            self._tracker.stepped(self._working[0].current_load(), time.monotonic())
        self._flush_soon()

    def noticed(self, text: str) -> None:
        self._send_to_parent(notice=text)

    # The broker

    def _on_frame(self, frame: bytes) -> None:
        match message := self._tracker.receive(frame, time.monotonic()):
            case m.Assign() if self._working and message.requests:
                self._working[1].note_requests(message.requests)
            case m.SetState():
                if message.state != m.PoolState():
                    self._send_to_parent(controlled=True)
                self._reconciler.want(message.state)
            case m.RpcRequest():
                if message.method in _LASTING_CALLS:
                    self._send_to_parent(controlled=True)
                task = asyncio.create_task(self._answer(message))
                self._rpc_tasks.add(task)
                task.add_done_callback(self._rpc_tasks.discard)

    async def _answer(self, rpc: m.RpcRequest) -> None:
        session_id = self._tracker.session.session_id
        value: Any = None
        try:
            arguments = unpack_value(rpc.arguments)
            if rpc.method == "check_health":
                self._reconciler.check_health()
            if rpc.method == "grow":
                self._send_to_parent(grow=int(arguments["workers"]))
            elif rpc.method == "retire":
                self._send_to_parent(retire=True)
                self._drain(float(arguments["drain_timeout"]))
            elif rpc.method == "do_log_stats" and self._working:
                print(self._working[0].current_load(), flush=True)
            elif rpc.method == "identity" and self._working and self._tracker.fingerprints:
                lora = arguments["lora"] and (str(arguments["lora"][0]), str(arguments["lora"][1]))
                may_look = not lora or rpc.may_name_adapters or lora[1] in self._tracker.adapter_paths
                if lora and may_look:
                    await self._working[0].ask("download_adapter", {"path": lora[1]})
                value = asdict(await self._tracker.fingerprints.identity(lora) if may_look else ModelIdentity())
            elif self._working:
                if rpc.method == "collective_rpc" and self._tracker.fingerprints:
                    self._tracker.fingerprints.forget_weights(rpc.rpc_id)
                value = await self._working[0].ask(rpc.method, arguments)
            if rpc.method == "model_info":
                value = {"name": self._spec.served_model, **asdict(self._info)}
            reply = m.RpcReply(rpc.rpc_id, pack_plainly(value), None)
        except Exception as error:
            reply = m.RpcReply(rpc.rpc_id, b"", describe(error))
        if self._tracker.session.session_id == session_id:  # or else the broker has given up on it
            self._tracker.session.send(reply)

    def _change_broker(self) -> None:
        """The last one has ended with its command, so nobody waits for its jobs."""
        self._tracker.forget_jobs()
        self._socket.start_afresh()

    def _refused(self, error: PoolError) -> None:
        self._tracker.forget_everything()
        self._end(PoolError(error.message, REFUSED))

    def _flush(self) -> None:
        tracker, now, limit, waiting = self._tracker, time.monotonic(), 0, 0
        if self._working:
            engine, credit = self._working
            load = engine.current_load()
            limit = credit.limit(load, len(tracker.runs), tracker.finished_count, now)
            waiting = credit.waiting(load, len(tracker.runs))
        tracker.flush(limit, now, waiting)

    async def _keep_in_touch(self) -> None:
        tracker, beat_at = self._tracker, 0.0
        while True:
            now = time.monotonic()
            if now >= beat_at:
                beat_at = now + limits.HEARTBEAT_S
                self._beat(now)
            if self._drain_until is not None and (not tracker.runs or now > self._drain_until):
                self._end(None)
            self._flush_soon()
            await asyncio.sleep(_TICK_S)

    def _beat(self, now: float) -> None:
        session = self._tracker.session
        try:
            self._send_to_parent(pool_is_done=self._tracker.pool_is_done, connected=session.is_open)
        except BrokenPipeError:
            raise PoolError("its supervisor has died") from None
        self._socket.look_after(now)
        self._clients.close_idle(now)
        loading = None
        if self._tracker.state == "loading":
            loading = self._load_watch.current(is_held_back=self._reconciler.pool_sleeps)
            self._send_to_parent(loading=asdict(loading))
        if self._working is None:
            self._tracker.heartbeat(0, 0.0, {}, now, loading=loading)
            return
        engine = self._working[0]
        load = engine.current_load()
        self._tracker.heartbeat(load.running, load.cache_usage, engine.generated(), now, self._watch.stalled_s, loading)
        if self._watch.has_stalled(load.steps, now, has_work=load.sequences > 0 and not self._reconciler.is_frozen):
            self._end(EngineDeadError(f"the engine made no progress for {self._spec.stall_timeout_s:g} s"))

    # Leaving

    def _drain(self, timeout_s: float) -> None:
        self._drain_until = min(time.monotonic() + timeout_s, self._drain_until or math.inf)
        self._tracker.state = "draining"

    def _end(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error) if error else self._outcome.set_result(None)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        loop.default_exception_handler(context)
        if "handle" in context and isinstance(error := context.get("exception"), Exception):
            self._end(error)

    async def _leave(self) -> None:
        self._tracker.abandon()
        deadline = time.monotonic() + HAND_OVER_S
        while self._tracker.owes_outputs and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_S)
        error = self._outcome.exception() if self._drain_until is None else None
        self._tracker.session.send(m.Bye(describe(error) if error else None))
        self._socket.close(linger_ms=1000)
        self._context.destroy()


def _load(spec: EngineSpec, wait_for_leave: Callable[[], None]) -> tuple[Engine, EngineInfo]:
    """Call it on a thread, so that heartbeats go on."""
    # The engine's processes inherit this mask. So when a cluster manager signals every process
    # of the job, they carry on, and the worker can still drain.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    engine = make_engine(spec)
    wait_for_leave()
    return engine, engine.load()
