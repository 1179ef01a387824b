"""The broker's end of each session (see `protocol.session`), and the frames that wait for the next commit."""

from promptmill.protocol import limits
from promptmill.protocol.codec import ProtocolError, decode, encode
from promptmill.protocol.messages import ClientHello, Message, Refused, Reply, Reset, WorkerHello
from promptmill.protocol.session import SessionCounters

_REMEMBER_ENDED_S = 120.0


class Peers:
    def __init__(self) -> None:
        self.sessions: dict[bytes, SessionCounters] = {}
        self.outbox: list[tuple[bytes, bytes]] = []
        self._ended: dict[bytes, SessionCounters] = {}  # so that a late hello cannot open the same session again

    def receive(self, peer: bytes, frame: bytes, now: float) -> Message | None:
        """The message, if it is the next one of its session or opens a new one."""
        try:
            envelope = decode(frame)
        except ProtocolError as error:
            self.refuse(peer, error.message)
            return None
        session = self.sessions.get(peer)
        if session and session.is_stale(envelope):
            return None
        if envelope.number == 0 and isinstance(envelope.message, ClientHello | WorkerHello):
            ended = self._ended.get(peer)
            if ended is None or ended.id < envelope.session:
                session = self.sessions[peer] = SessionCounters(envelope.session, heard_at=now)
        if session and session.accept(envelope, now):
            return envelope.message
        self.outbox.append((peer, encode(Reset(), envelope.session)))
        return None

    def send(self, peer: bytes, message: Message) -> None:
        if session := self.sessions.get(peer):
            try:
                self.outbox.append((peer, session.wrap(message)))
            except ProtocolError as error:
                # It is too large. Anything but a reply is batched, so only an absurd peer causes that.
                if isinstance(message, Reply):
                    self.send(peer, Reply(message.call, error=("too_large", error.message)))

    def end(self, peer: bytes) -> None:
        if session := self.sessions.pop(peer, None):
            self._ended[peer] = session

    def forget_ended(self, now: float) -> None:
        self._ended = {peer: s for peer, s in self._ended.items() if now - s.heard_at < _REMEMBER_ENDED_S}

    def refuse(self, peer: bytes, reason: str, code: str = "protocol_error") -> None:
        self.outbox.append((peer, encode(Refused(reason, code))))

    def silent(self, now: float) -> list[bytes]:
        return [peer for peer, session in self.sessions.items() if now - session.heard_at > limits.SILENCE_S]
