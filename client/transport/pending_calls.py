"""Tracks a client's live jobs and its unanswered calls. It does no I/O and reads no clock."""

import secrets
import uuid
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from promptmill.errors import PromptmillError, from_code
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.codec import ProtocolError, decode
from promptmill.protocol.session import DiallingSession

from .live_job_state import LiveJobState

# The broker keeps a call that waits until it can answer, or until its session ends.
ABANDONED_CALLS = 256


class PendingCalls:
    def __init__(self, transmit: Callable[[bytes], bool]) -> None:
        self.session = DiallingSession(transmit, self._greet)
        self.address: str | None = None  # where workers can push to us
        self.public: str | None = None  # the key of that socket
        self.worker_keys: frozenset[str] = frozenset()
        self.records: dict[str, LiveJobState] = {}
        self.unserved: list[str] = []
        self._window = 0
        self._changed: dict[LiveJobState, None] = {}
        # A program may have tens of thousands of calls that only wait, so a pulse looks only at these.
        self._unsettled: dict[str, LiveJobState] = {}  # they may have more to say
        self._with_progress: set[str] = set()  # the ids of those that the last pulse spoke of
        self._calls: dict[int, tuple[m.Call, Callable[[m.Reply], None]]] = {}
        self._call_ids = count()
        self._abandoned = 0  # in this session

    @property
    def is_waiting(self) -> bool:
        return bool(self.records or self._calls)

    def most_calls(self) -> int:
        """How many single requests the broker has a use for: as many as it wants of one job."""
        return min(max(self._window, limits.LEAST_WINDOW_ROWS), limits.CALLS)

    def open(self, record: LiveJobState) -> None:
        self.records[record.id] = record
        self._announce(record)
        self.touch(record)

    def touch(self, record: LiveJobState) -> None:
        """It may have something to say at the next flush."""
        self._changed[record] = None
        if record.id in self.records:
            self._unsettled[record.id] = record

    def send_aborts(self, record: LiveJobState) -> None:
        if abort := record.aborts():
            self.session.send(abort)

    def close(self, record: LiveJobState) -> None:
        self._unsettled.pop(record.id, None)
        if self.records.pop(record.id, None):
            self.session.send(m.Close(record.id))

    def call(self, call: m.Call, on_reply: Callable[[m.Reply], None]) -> int:
        call = replace(call, call=next(self._call_ids))
        self._ask(call, on_reply)
        return call.call

    def hang_up(self, call_id: int) -> None:
        if self._calls.pop(call_id, None):
            self._abandoned += 1
            if self._abandoned >= ABANDONED_CALLS:
                self.session.is_open = False

    def receive(self, frame: bytes, now: float) -> bool:
        """A frame from the broker. Returns whether it was news."""
        match message := self.session.receive(frame, now):
            case m.Outputs() if record := self.records.get(message.job):
                record.receive(message.outputs, message.deltas)
                self.touch(record)
            case m.Reply() if pending := self._calls.pop(message.call, None):
                pending[1](message)
            case m.Stopped() if record := self.records.pop(message.job, None):
                record.fail(from_code(message.code, message.reason))
            case m.WorkerKeys():
                self.worker_keys = frozenset(message.keys)
            case m.ClientPulse():
                self._on_pulse(message)
        return message is not None

    def receive_direct(self, frame: bytes) -> None:
        """Without keys anyone can reach this socket, so whatever lacks a job's token is ignored."""
        try:
            message = decode(frame).message
        except ProtocolError:
            return
        if not isinstance(message, m.Outputs) or (record := self.records.get(message.job)) is None:
            return
        if secrets.compare_digest(message.token.encode(), record.token.encode()):
            record.receive(message.outputs, message.deltas)
            # Closing the job acknowledges its last outputs. If its reader is slow, the next pulse does.
            if record.is_complete:
                self._unsettled[record.id] = record
            else:
                self.touch(record)

    def flush(self) -> None:
        changed, self._changed = self._changed, {}
        for record in changed if self.session.is_open else ():
            if record.id in self.records:
                for feed in record.feeds(self._window):
                    self.session.send(feed)

    def fail(self, error: PromptmillError) -> None:
        """End every job and call that is under way."""
        for record in list(self.records.values()):
            self.close(record)
            record.fail(error)
        calls, self._calls = self._calls, {}
        for call_id, (_, on_reply) in calls.items():
            on_reply(m.Reply(call_id, value=error))

    def _on_pulse(self, pulse: m.ClientPulse) -> None:
        self._window, self.unserved = pulse.window, pulse.unserved
        before, self._with_progress = self._with_progress, pulse.unfinished_tokens.keys() | pulse.seconds_left.keys()
        for record in filter(None, map(self.records.get, before | self._with_progress)):
            record.counts.unfinished_tokens = pulse.unfinished_tokens.get(record.id, 0)
            record.counts.seconds_left = pulse.seconds_left.get(record.id)
        unsettled, self._unsettled = self._unsettled, {}
        for record in unsettled.values():
            if record.id in self.records and not record.has_said_all:
                self.send_aborts(record)
                self.touch(record)

    def _greet(self) -> None:
        self._abandoned = 0
        self.session.send(m.ClientHello(list(self.records)))
        for record in self.records.values():
            self._announce(record)
            for feed in record.feeds(self._window, afresh=True):
                self.session.send(feed)
        for call, on_reply in list(self._calls.values()):
            self._ask(call, on_reply)

    def _ask(self, call: m.Call, on_reply: Callable[[m.Reply], None]) -> None:
        self.session.send(call)
        # By the time that it is sent again, its job may have been made and deleted, and no id is used twice.
        if isinstance(call, m.OpenJob) and self.session.is_open:
            call = replace(call, job=uuid.uuid4().hex)
        self._calls[call.call] = call, on_reply

    def _announce(self, record: LiveJobState) -> None:
        route = m.Route(self.address, record.token, self.public) if self.address else None
        self.session.send(m.Open(record.id, record.model, record.priority, route, record.rank, tenant=record.tenant))
