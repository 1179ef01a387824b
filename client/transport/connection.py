"""A client's sockets and timers, around its `PendingCalls`. Everything here runs on one event loop."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import zmq

from promptmill.errors import PoolError, PromptmillError, UsageError, WaitTimeoutError, from_code
from promptmill.protocol import limits, sockets
from promptmill.protocol import messages as m
from promptmill.protocol.broker_socket import BrokerSocket, Endpoint
from promptmill.protocol.keys import Key

from .call_gate import CallGate
from .inbox import Inbox
from .live_job_state import LiveJobState
from .pending_calls import PendingCalls

log = logging.getLogger("promptmill")

_DIAL_S = 0.02
_FIRST_NOTICE_S, _NOTICE_EVERY_S = 5.0, 60.0


class Connection:
    def __init__(self, address: str, key: Key | None, listen: str | None, connect_timeout_s: float) -> None:
        self._address, self._listen, self._connect_timeout_s = address, listen, connect_timeout_s
        self.loop = asyncio.get_running_loop()
        self._context = zmq.Context[sockets.Socket]()
        self._socket = BrokerSocket(self._context, address, key)
        self._pending = PendingCalls(self._socket.send)
        self.gate = CallGate(self._pending.most_calls)
        self._inbox = Inbox(self._context, self._pending, self._socket.flush_soon, has_keys=key is not None)
        self._absent_s = self._unserved_s = 0.0
        self.error: PromptmillError | None = None  # once set, for good
        self.absence: PoolError | None = None  # until the broker is heard again
        self._socket.open(Endpoint(self._pending.session, self._on_frame, self._pending.flush, self.fail))
        self._keeper = asyncio.create_task(self._keep_in_touch())

    @property
    def is_open(self) -> bool:
        return self._pending.session.is_open and not self.error

    async def call(self, call: m.Call, timeout_s: float | None = None) -> Any:
        self._check()
        future: asyncio.Future[m.Reply] = self.loop.create_future()
        call_id = self._pending.call(call, lambda reply: None if future.done() else future.set_result(reply))
        try:
            reply = await asyncio.wait_for(future, timeout_s)
        except TimeoutError:
            raise WaitTimeoutError("the timeout passed first; `status` shows what the pool is doing") from None
        finally:
            self._pending.hang_up(call_id)
        if isinstance(reply.value, PromptmillError):
            raise reply.value
        if reply.error:
            raise from_code(*reply.error)
        return reply.value

    def open(self, record: LiveJobState) -> None:
        self._check()
        # Not before the first live job, since a client of stored jobs needs no socket of its own.
        if self._listen and self._socket.target:
            self._inbox.open(self._listen, self._socket.target)
        self._pending.open(record)
        self._socket.flush_soon()

    def touch(self, record: LiveJobState) -> None:
        self._pending.touch(record)
        self._socket.flush_soon()

    def abort(self, record: LiveJobState, tickets: list[int]) -> None:
        record.abort(tickets)
        self._pending.send_aborts(record)
        self.touch(record)

    def end(self, record: LiveJobState) -> None:
        self._pending.close(record)

    def fail(self, error: PromptmillError) -> None:
        self.error = self.error or error
        self.gate.fail(self.error)
        self._pending.fail(self.error)

    async def close(self) -> None:
        if self._context.closed:
            return
        self.fail(PoolError("the client is closed", "closed"))
        self._pending.session.send(m.Bye())
        self._keeper.cancel()
        self._socket.close(linger_ms=500)
        self._inbox.close()
        self._context.term()
        with contextlib.suppress(asyncio.CancelledError):
            await self._keeper

    def _check(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError("an AsyncClient belongs to the event loop that first used it: make one for each loop")
        if self.error:
            raise self.error

    def _on_frame(self, frame: bytes) -> None:
        if self._pending.receive(frame, time.monotonic()):
            self._absent_s, self.absence = 0.0, None

    async def _keep_in_touch(self) -> None:
        session = self._pending.session
        while not self.error:
            self._socket.look_after(time.monotonic())
            session.send(m.Ping())
            self.gate.use_new_room()
            self._socket.flush_soon()
            # Counted in naps, so that a loop that was blocked does not take its own silence for the broker's.
            nap_s = limits.HEARTBEAT_S if session.is_open else _DIAL_S
            await asyncio.sleep(nap_s)
            self._note_waiting(nap_s)

    def _note_waiting(self, nap_s: float) -> None:
        waiting = self._pending.is_waiting
        self._absent_s = self._absent_s + nap_s if waiting else 0.0
        if self._absent_s > max(self._connect_timeout_s, nap_s * 4):
            reason = f"no broker answered at {self._address} within {self._connect_timeout_s:g} s"
            self.absence = PoolError(f"{reason}: is `promptmill serve` running there?", "no_broker")
            self.gate.fail(self.absence)
            self._pending.fail(self.absence)
        elif _is_due(self._absent_s, nap_s):
            log.warning("Waiting for the broker at %s", self._address)
        self._unserved_s = self._unserved_s + nap_s if waiting and self._pending.unserved else 0.0
        if _is_due(self._unserved_s, nap_s):
            log.warning("Waiting for a worker with %s", ", ".join(self._pending.unserved))


def _is_due(waited_s: float, nap_s: float) -> bool:
    return waited_s >= _FIRST_NOTICE_S and (waited_s - _FIRST_NOTICE_S) % _NOTICE_EVERY_S < nap_s
