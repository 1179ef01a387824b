"""The broker's end of each session (see `protocol.link`), and the frames that wait for the next commit."""

from promptmill.protocol import limits
from promptmill.protocol.codec import ProtocolError, decode, encode
from promptmill.protocol.link import Session
from promptmill.protocol.messages import ClientHello, Message, Refused, Reset, WorkerHello


class Peers:
    def __init__(self) -> None:
        self.sessions: dict[bytes, Session] = {}
        self.outbox: list[tuple[bytes, bytes]] = []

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
        if isinstance(envelope.message, ClientHello | WorkerHello) and envelope.number == 0:
            session = self.sessions[peer] = Session(envelope.session, heard_at=now)
        if session and session.accept(envelope, now):
            return envelope.message
        self.outbox.append((peer, encode(Reset(), envelope.session)))
        return None

    def send(self, peer: bytes, message: Message) -> None:
        if session := self.sessions.get(peer):
            self.outbox.append((peer, session.wrap(message)))

    def refuse(self, peer: bytes, reason: str) -> None:
        self.outbox.append((peer, encode(Refused(reason))))

    def silent(self, now: float) -> list[bytes]:
        return [peer for peer, session in self.sessions.items() if now - session.heard_at > limits.SILENCE_S]
