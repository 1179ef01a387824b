"""The leader's end of the link: which followers are there, what each is to do, and which has failed."""

import contextlib
import logging
import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple

import zmq
from pydantic import ValidationError

from promptmill.errors import PoolError
from promptmill.protocol import limits, sockets
from promptmill.protocol.account_door import AccountDoor

from ..settings import Settings
from . import link
from .link import FollowerState, Order, Start

log = logging.getLogger("promptmill")

_MESSAGES_A_TURN = 256
_FAREWELL_MS = 1000
# Neither keys nor --insecure apply to this link.
_OTHER_ACCOUNT = "node 0 belongs to another account of this machine: start every node of an engine under the same one"


class Failure(NamedTuple):
    """Why the engine must start again."""

    cause: str
    may_pass: bool  # It is not the model's fault, so even a first start is tried again.


@dataclass
class _Member:
    peer: bytes
    state: FollowerState
    heard_at: float
    order: Literal["wait", "run", "reset"]


class Roster:
    """Call `exchange` often, `begin` and `end` around each life of the engine, and `close` at last."""

    def __init__(self, settings: Settings) -> None:
        self._ranks, self._setup = range(1, settings.nnodes), link.setup_of(settings)
        self._members: dict[int, _Member] = {}
        self._replaced: set[bytes] = set()
        self.start = Start()
        self.failure: Failure | None = None
        assert settings.master_addr
        try:
            self._ip = link.resolve(settings.master_addr)
        except (OSError, UnicodeError):
            raise PoolError(f"--master-addr: no machine is known as {settings.master_addr}") from None
        self._is_alias = link.is_local_alias(settings.master_addr, self._ip)
        self._context = zmq.Context[sockets.Socket]()
        self._door = AccountDoor(self._context)
        try:
            address = link.endpoint(settings, "*" if self._is_alias else self._ip)
            self._socket = sockets.bind(
                self._context, zmq.ROUTER, address, most_bytes=link.MESSAGE_BYTES, before_bind=self._door.guard
            )
        except PoolError as error:
            self._context.destroy()
            raise PoolError(
                f"{error.message}. On node 0, --master-addr must be this machine, with --master-port and the next free"
            ) from None

    @property
    def absent(self) -> list[int]:
        """The nodes that are not there to begin."""
        waiting = {rank for rank, each in self._members.items() if each.order == "wait" and not each.state.is_leaving}
        return [rank for rank in self._ranks if rank not in waiting]

    @property
    def leaving(self) -> list[int]:
        """The nodes that still run, but have been told to stop."""
        return [rank for rank, each in self._members.items() if each.order == "run" and each.state.is_leaving]

    @property
    def progress_at(self) -> float:
        """When the load last made progress on any follower."""
        return max((each.heard_at - each.state.idle_s for each in self._members.values()), default=0.0)

    @property
    def own_ip(self) -> str:
        """Once no node is absent."""
        return self._members[1].state.leader_ip if self._is_alias else self._ip

    def begin(self, *, has_speedups: bool, cache_blocks: int | None) -> None:
        """Have every follower start its ranks. They share a seed, since all must draw the same tokens."""
        self.start = Start(seed=secrets.randbits(31), has_speedups=has_speedups, cache_blocks=cache_blocks)
        self.failure = None
        for member in self._members.values():
            member.order = "run"

    def end(self) -> None:
        """Have every follower end its ranks."""
        for member in self._members.values():
            if member.order == "run":
                member.order = "reset"

    def exchange(self, now: float, *, is_ready: bool) -> None:
        """Answer what the followers have sent, and note those that have fallen silent."""
        self._door.answer_all()
        for _ in range(_MESSAGES_A_TURN):
            try:
                name, frame, *_more = self._socket.recv_multipart(zmq.DONTWAIT, copy=False)
                state = FollowerState.model_validate_json(frame.bytes)
            except zmq.Again:
                break
            except ValidationError:
                continue
            peer, sender = name.bytes, self._door.sender_of(frame)
            if sender == "gone":
                continue
            reason = self._objection(peer, state) if sender == "own" else _OTHER_ACCOUNT
            if reason:
                self._send(peer, Order(kind="refuse", ticket=state.ticket, reason=reason[:4096]))
            else:
                order = self._hear(peer, state, now).order
                self._send(peer, Order(kind=order, ticket=state.ticket, start=self.start, is_ready=is_ready))
        else:
            return  # What is still unread may break a silence.
        for rank, member in list(self._members.items()):
            if now - member.heard_at > limits.SILENCE_S:
                self._lose(rank, Failure(f"it did not answer for {limits.SILENCE_S:g} s", may_pass=True))

    def close(self, error: str | None = None) -> None:
        """The followers end too, and with the same error. Only the first call counts."""
        if not self._context.closed:
            reason = (error or "")[:2000].encode(errors="backslashreplace").decode()[:4096]
            for member in self._members.values():
                self._send(member.peer, Order(kind="fail" if error else "finish", ticket="any", reason=reason))
            self._door.close()
            self._context.destroy(_FAREWELL_MS)

    def _objection(self, peer: bytes, state: FollowerState) -> str | None:
        if peer in self._replaced:
            return f"another machine has joined as node {state.rank}: give each its own --node-rank"
        names = self._setup.keys() | state.setup.keys()
        if differing := sorted(name for name in names if self._setup.get(name) != state.setup.get(name)):
            reason = f"node {state.rank} differs from node 0 in {', '.join(differing)}: give every node the same"
            log.warning("Refusing a node, since %s", reason)
            return reason
        return None if state.rank in self._ranks else f"there is no node {state.rank}"

    def _hear(self, peer: bytes, state: FollowerState, now: float) -> _Member:
        member = self._members.get(state.rank)
        if member and member.state.ticket == state.ticket:
            member.peer, member.state, member.heard_at = peer, state, now
            return member
        if member and member.peer != peer:
            self._replaced.add(member.peer)
            self._lose(state.rank, Failure("its command was started again", may_pass=True))
        elif member:
            self._lose(state.rank, Failure(state.failure or "it has ended its ranks", state.was_signalled))
        # Ranks that run already belong to an earlier leader, or to an engine that has given them up.
        member = self._members[state.rank] = _Member(peer, state, now, "reset" if state.is_running else "wait")
        return member

    def _lose(self, rank: int, failure: Failure) -> None:
        if self._members.pop(rank).order == "run" and self.failure is None:
            self.failure = failure._replace(cause=f"on node {rank}, {failure.cause}")

    def _send(self, peer: bytes, order: Order) -> None:
        with contextlib.suppress(zmq.ZMQError):  # It has gone, and its silence will show that.
            self._socket.send_multipart([peer, order.model_dump_json().encode()], zmq.DONTWAIT)
