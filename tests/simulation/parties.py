"""The broker, the workers and the clients: the real logic, driven as its own process drives it."""

import sqlite3

from promptmill.broker.core import Broker
from promptmill.broker.storage.database import SCHEMA
from promptmill.broker.storage.store import Store
from promptmill.client.transport.pending_calls import PendingCalls
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.codec import encode
from promptmill.worker.engines import EngineInfo
from promptmill.worker.request_tracker import RequestTracker

from .engine import Engine, EngineDiedError
from .invariants import check_broker
from .network import BROKER

HAND_OVER_S = 1.0


class BrokerProcess:
    def __init__(self, world):
        self._world = world
        self.database = sqlite3.connect(":memory:")
        self.database.executescript(SCHEMA)
        self.broker = None
        self._start_at = 0.0
        self._dies = None

    def kill(self):
        """During its next turn."""
        self._dies = self._world.random.choice(["before the commit", "after the commit", "after sending"])

    def step(self, now):
        world, network = self._world, self._world.network
        if self.broker is None:
            if now < self._start_at:
                return
            self.broker = Broker(Store(self.database), now)
        for peer, frame in network.arrivals(BROKER):
            self.broker.receive(peer, frame, now)
        frames = [] if self._dies == "before the commit" else self.broker.flush(now)
        for peer, frame in [] if self._dies == "after the commit" else frames:
            network.send(BROKER, peer, frame)
        if self._dies:
            self.database.rollback()
            network.lose(BROKER)
            self.broker, self._dies, self._start_at = None, None, now + world.downtime_s()
            return
        # The socket notices some closed connections at once. The others are found by their silence.
        for peer in dict.fromkeys(peer for peer, _ in frames):
            if peer in world.hung_up:
                self.broker.drop(peer, now)
        check_broker(self.broker)


class Process:
    """What a worker and a client have in common. Each life has a new identity and a new tracker."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.peer, self.tracker = None, None
        self._lives = 0
        self._start_at = world.now + world.random.random()
        self._beat_at = 0.0

    def kill(self):
        if self.tracker:
            self.tracker, self._start_at = None, self.world.now + self.world.downtime_s()
            if self.world.random.random() < 0.5:
                self.world.hung_up.add(self.peer)

    def transmit(self, frame):
        # For a while, a socket may take frames for a broker that is gone.
        if self.world.broker.broker is None and self.world.random.random() < 0.5:
            return False
        self.world.network.send(self.peer, BROKER, frame)
        return True

    def step(self, now):
        if self.tracker is None:
            if now < self._start_at:
                return
            self._lives += 1
            self.start(f"{self.name}.{self._lives}".encode(), now)
        session = self.tracker.session
        for sender, frame in self.world.network.arrivals(self.peer):
            self.receive(sender, frame, now)
        if now >= self._beat_at:
            self._beat_at = now + limits.HEARTBEAT_S
            session.is_open &= not session.is_silent(now)
            self.beat(now)
        if not session.is_open and self.world.broker.broker:
            session.dial(now)
        self.work(now)


class WorkerProcess(Process):
    def start(self, peer, now):
        random = self.world.random
        self.peer, self.engine = peer, Engine(self.world)
        self.tracker = RequestTracker(
            m.WorkerInfo(self.name, "host", 1, "model"), self.transmit, Direct(self.world, peer)
        )
        self._limit = random.choice([1, 3, 8, 20])
        self._ready_at = now + random.random() / 2
        self._drain_until = self._leave_by = None

    def drain(self):
        if self.tracker and self.tracker.state == "ready":
            self.tracker.state, self._drain_until = "draining", self.world.now + self.world.random.random()

    def receive(self, sender, frame, now):
        self.tracker.receive(frame, now)

    def beat(self, now):
        self.tracker.heartbeat(len(self.tracker.runs), 0.0, {}, now)

    def work(self, now):
        tracker = self.tracker
        if tracker.state == "loading" and now >= self._ready_at:
            tracker.runner, tracker.state = self.engine, "ready"
            tracker.loaded(EngineInfo(100, self._limit, 100, False, {}, fingerprint={"weights": "the same"}))
        if tracker.runner:
            self._run_engine(now)
        tracker.flush(self._limit, now, len(self.engine.waiting & self.engine.running.keys()))
        if tracker.state == "dead":
            self._leave_by = self._leave_by or now + HAND_OVER_S
            if not tracker.owes_outputs or now >= self._leave_by:
                tracker.session.send(m.Bye())
                self.kill()

    def _run_engine(self, now):
        try:
            for request_id, answer in self.engine.step(now):
                self.tracker.finished(request_id, answer)
        except EngineDiedError as death:
            self.tracker.died(death.cause, out_of_memory=death.cause == "out of memory")
        if self._drain_until and (not self.tracker.runs or now > self._drain_until):
            self.tracker.abandon()


class Direct:
    """A worker's way straight to the clients."""

    def __init__(self, world, peer):
        self._world, self._peer = world, peer
        self._relay_until = {}

    def prepare(self, route, now):
        pass

    def push(self, route, outputs, now):
        if now < self._relay_until.get(route.address, 0):
            return "relay"
        if self._world.random.random() < 0.1:
            return "later"
        self._world.network.send(self._peer, route.address.encode(), encode(outputs))
        return "sent"

    def distrust(self, route, now):
        self._relay_until[route.address] = now + 5


class ClientProcess(Process):
    """It runs scripts (see `workload`). They outlive it, as a user who runs the same program again."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.scripts = {}  # each with the call that it waits for, if any
        self._replies = {}

    def run(self, script):
        self.scripts[script] = None

    def start(self, peer, now):
        # Calls of the last life that came late would be a second user, whom the scripts do not expect.
        self.world.network.lose(BROKER, sender=self.peer or peer)
        self.peer, self.tracker = peer, PendingCalls(self.transmit)
        self.tracker.address = self.world.random.choice([peer.decode(), peer.decode(), None, "unreachable"])
        self._replies.clear()
        for script, call in self.scripts.items():
            if call:
                self._call(script, call)

    def receive(self, sender, frame, now):
        if sender == BROKER:
            self.tracker.receive(frame, now)
        else:
            self.tracker.receive_direct(frame)

    def beat(self, now):
        self.tracker.session.send(m.Ping())

    def work(self, now):
        for script, call in list(self.scripts.items()):
            if call is None or script in self._replies:
                try:
                    self.scripts[script] = call = script.send(self._replies.pop(script, None))
                except StopIteration:
                    del self.scripts[script]
                    continue
                if call:
                    self._call(script, call)
        self.tracker.flush()

    def _call(self, script, call):
        self.tracker.call(call, lambda reply: self._replies.update({script: reply}))
