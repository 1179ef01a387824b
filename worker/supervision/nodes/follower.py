"""The supervisor on a node other than the first. It runs the node's ranks while the leader says so."""

import contextlib
import logging
import math
import time
import uuid
from dataclasses import asdict, replace
from pathlib import Path

import zmq
from pydantic import ValidationError

from promptmill.errors import PoolError, UsageError
from promptmill.processes.child import Child, describe_exit
from promptmill.protocol import addresses, sockets
from promptmill.protocol.messages import Loading

from ...load_watch import LoadWatch
from ...process import HAND_OVER_S
from ..load_notices import LoadNotices
from ..settings import Settings
from ..vllm_environment import environment
from . import link
from .link import FollowerState, Order, Start

log = logging.getLogger("promptmill")

# A leader in a user's program may be held up for a while, and one that starts again resets these ranks at once.
PATIENCE_S = 60.0
_LOOK_UP_EVERY_S = 2.0


class Follower:
    """Its owner calls `poll` often, and `kill` at last. It knows nothing of the broker."""

    def __init__(self, settings: Settings, logs: Path, scratch: Path) -> None:
        settings.check_can_start()
        self._settings, self._scratch, self._log = settings, scratch, logs / f"node-{settings.node_rank}.log"
        [self._gpus] = settings.gpu_groups()
        self._state = FollowerState(
            rank=settings.node_rank, ticket=uuid.uuid4().hex, setup=link.setup_of(settings), leader_ip="unknown"
        )
        self._notices = LoadNotices(settings.model, logs)
        self._context = zmq.Context[sockets.Socket]()
        self._socket: sockets.Socket | None = None
        self._ranks: tuple[Child, LoadWatch] | None = None
        self._heard_at, self._beat_at, self._stop_by = time.monotonic(), 0.0, math.inf
        self.is_ready = False  # the whole engine is
        self.has_stopped = False

    def poll(self) -> None:
        """Raises a PromptmillError with the cause if the engine cannot run."""
        if self.has_stopped:
            return
        now, settings = time.monotonic(), self._settings
        for order in self._orders():
            self._heard_at = now
            self._obey(order)
        if self._ranks:
            self._watch(self._ranks[0], now)
        elif 0 < settings.load_timeout < now - self._heard_at:
            raise PoolError(
                f"node 0 did not answer at {link.endpoint(settings, str(settings.master_addr))} for "
                f"{settings.load_timeout:g} s: start it with the same --master-addr, or raise --load-timeout"
            )
        loading = self._ranks[1].current() if self._ranks else Loading("waiting for the other nodes")
        self._notices.update(None if self.is_ready or self.has_stopped else loading, now)
        self._state.idle_s = loading.idle_s or 0.0
        if now >= self._beat_at:
            self._beat(now)
        if self._state.is_leaving and (self._ranks is None or now > self._stop_by):
            self.has_stopped = True

    def drain(self) -> None:
        """The ranks go on until the leader has finished its rows. Go on polling until `has_stopped`."""
        self._state.is_leaving = True
        self._stop_by = min(self._stop_by, time.monotonic() + self._settings.drain_timeout + HAND_OVER_S + 1)

    def kill(self) -> None:
        """End the ranks, and the link."""
        self._end_ranks()
        self._context.destroy()

    def _orders(self) -> list[Order]:
        orders = []
        with contextlib.suppress(zmq.Again, ValidationError):
            while self._socket:
                orders.append(Order.model_validate_json(self._socket.recv(zmq.DONTWAIT)))
        return orders

    def _obey(self, order: Order) -> None:
        if order.kind == "refuse":
            raise UsageError(order.reason)
        if order.kind == "fail":
            own_log = f"\nThis node's log is {self._log}" if self._log.exists() else ""
            raise PoolError(f"node 0 has given up: {order.reason}{own_log}")
        if order.kind == "finish":
            self.has_stopped = True
        elif order.ticket != self._state.ticket:
            pass  # It answers a message from before the last reset.
        elif order.kind == "reset":
            self._end_ranks()
        elif order.kind == "run" and self._ranks is None:
            self._start(order.start)
        elif self._ranks and order.is_ready:
            self.is_ready = True
            self._ranks[1].stop()

    def _start(self, start: Start) -> None:
        spec = replace(self._settings.engine_spec(), log=str(self._log), has_speedups=start.has_speedups)
        spec.placement.cache_blocks = start.cache_blocks
        leader_ip = self._state.leader_ip
        assert spec.nodes
        spec.nodes.address, spec.nodes.seed = leader_ip, start.seed
        env = environment(self._gpus, self._settings.gpus_for_each, self._scratch) if spec.kind == "vllm" else {}
        env |= link.environment_for(addresses.own_host_towards(leader_ip, spec.nodes.port))
        child = Child("promptmill.worker", {"follow": asdict(spec)}, self._log, env)
        self._ranks, self._state.is_running = (child, LoadWatch(spec, child.pid)), True

    def _watch(self, child: Child, now: float) -> None:
        status = child.exit_status()
        child.reports()
        if status is not None:
            cause = child.failure.message if child.failure else f"its process {describe_exit(status)}"
            log.warning("This node's ranks have ended: %s\nTheir log is %s", cause, self._log)
            self._end_ranks(cause, was_signalled=status < 0)
        elif now - self._heard_at > PATIENCE_S:
            log.warning("Ending this node's ranks, since node 0 has not answered for %g s", PATIENCE_S)
            self._end_ranks("nothing was heard from node 0", was_signalled=True)

    def _end_ranks(self, cause: str | None = None, *, was_signalled: bool = False) -> None:
        if self._ranks:
            self._ranks[1].stop()
            self._ranks[0].end()
        state, self._ranks, self.is_ready, self._beat_at = self._state, None, False, 0.0
        state.ticket, state.is_running, state.was_signalled = uuid.uuid4().hex, False, was_signalled
        state.failure = cause and cause[:2000].encode(errors="backslashreplace").decode()[:4096]

    def _beat(self, now: float) -> None:
        self._beat_at = now + link.BEAT_S
        if self._ranks is None and (self._socket is None or now - self._heard_at > _LOOK_UP_EVERY_S):
            self._find_leader(now)
        if self._socket:
            sockets.try_send(self._socket, self._state.model_dump_json().encode())

    def _find_leader(self, now: float) -> None:
        """A cluster may make the leader's name only as it starts it, and give it another address the next time."""
        try:
            ip = link.resolve(str(self._settings.master_addr))
        except (OSError, UnicodeError):
            self._beat_at = now + _LOOK_UP_EVERY_S
            return
        if ip != self._state.leader_ip:
            if self._socket:
                self._socket.close()
            address, self._state.leader_ip = link.endpoint(self._settings, ip), ip
            self._socket = sockets.dialler(self._context, zmq.DEALER, address, None, None)
            # Only the newest message counts. With `immediate`, a disconnection would discard the leader's last order.
            self._socket.conflate, self._socket.immediate = True, False
            # So that the leader knows this command again after a reconnection.
            self._socket.routing_id = uuid.uuid4().hex.encode()
            sockets.connect(self._socket, address)
