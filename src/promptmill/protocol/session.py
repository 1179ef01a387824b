"""Sessions: what turns a transport that may lose or repeat frames into one that is easy to reason about.

The rules:

1. A worker or a client *dials* the broker, by opening a session with a higher number than its last.
2. Each end numbers its messages from 0. The dialler's message 0 is a hello with its whole state.
3. A repeated message, or one of an older session, is ignored.
4. A gap ends the session. The broker says `Reset`, and the dialler dials again.

So nothing is ever retransmitted alone, and one path, the hello, recovers from a lost frame, a
reconnect and a restarted broker alike. Heartbeats are numbered too, which exposes a lost last frame.
"""

from collections.abc import Callable
from dataclasses import dataclass

from promptmill.errors import PoolError, from_code

from . import limits
from .codec import Envelope, decode, encode
from .messages import Message, Refused, Reset


@dataclass
class SessionCounters:
    """One end's count of a session's messages."""

    id: int
    heard_at: float
    sent: int = 0
    received: int = 0

    def wrap(self, message: Message) -> bytes:
        frame = encode(message, self.id, self.sent)
        self.sent += 1
        return frame

    def is_stale(self, envelope: Envelope) -> bool:
        return (envelope.session, envelope.number) < (self.id, self.received)

    def accept(self, envelope: Envelope, now: float) -> bool:
        """Count the message if it is the next one."""
        if (envelope.session, envelope.number) != (self.id, self.received):
            return False
        self.received += 1
        self.heard_at = now
        return True


class DiallingSession:
    """A worker's or a client's end. `greet` sends the hello, and then whatever must be said again."""

    def __init__(self, transmit: Callable[[bytes], bool], greet: Callable[[], None]) -> None:
        self._transmit = transmit
        self._greet = greet
        self._counters = SessionCounters(id=0, heard_at=0.0)
        self.is_open = False

    @property
    def session_id(self) -> int:
        return self._counters.id

    def send(self, message: Message) -> None:
        """Outside a session this drops the message, which the next greeting makes up for."""
        if self.is_open:
            self.is_open = self._transmit(self._counters.wrap(message))

    def receive(self, frame: bytes, now: float) -> Message | None:
        """The message, if it is the next one. Raises a PoolError if this broker will never serve us."""
        envelope = decode(frame)
        message = envelope.message
        if isinstance(message, Refused):
            raise from_code(message.code, f"the broker refused us: {message.reason}", PoolError)
        if envelope.session != self._counters.id or not self.is_open:
            return None
        if not isinstance(message, Reset):
            if self._counters.is_stale(envelope):
                return None
            if self._counters.accept(envelope, now):
                return message
        self.dial(now)
        return None

    def is_silent(self, now: float) -> bool:
        return now - self._counters.heard_at > limits.SILENCE_S

    def dial(self, now: float) -> None:
        self._counters = SessionCounters(self._counters.id + 1, heard_at=now)
        self.is_open = True
        self._greet()
