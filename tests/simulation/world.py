"""One seed's run: a time of trouble, then healing, and then everything must come out right."""

import contextlib
import math
import random
import secrets
import uuid
from itertools import count

import pytest

from promptmill.broker import core
from promptmill.broker.jobs import feeder, stored
from promptmill.broker.scheduling import (
    crash_isolation,
    division_plan,
    job_queue,
    recalls,
    urgent_calls,
    waiting_requests,
)
from promptmill.broker.storage import store
from promptmill.client.transport import live_job_state
from promptmill.protocol import limits

from .invariants import leftovers
from .network import BROKER, Network
from .parties import BrokerProcess, ClientProcess, WorkerProcess
from .workload import StoredJob, live_job

TICK_S = 0.25
PATIENCE_S = 300.0

# A seed picks one value for each, so that a few dozen rows reach the bounds that are meant for millions.
KNOBS = [
    ([limits], "SILENCE_S", [2.0, 2.0, 4.0]),
    ([limits], "BATCH_BYTES", [200, limits.BATCH_BYTES]),
    ([waiting_requests, stored], "LOOKAHEAD", [2, 4, waiting_requests.LOOKAHEAD]),
    ([stored], "_READ_AHEAD_ROWS", [0, 8, 1024]),
    ([store], "_SWEEP_ROWS", [20, 2000]),
    ([limits], "LEAST_WINDOW_ROWS", [2, limits.LEAST_WINDOW_ROWS]),
    ([live_job_state], "UNREAD_ROWS", [3, live_job_state.UNREAD_ROWS]),
    ([crash_isolation], "GROUP", [4, crash_isolation.GROUP]),
    ([crash_isolation], "RESTART_WAIT_S", [0.0, 3.0]),
    ([core], "ROLL_CALL_S", [0.0, core.ROLL_CALL_S]),
    ([feeder], "PAUSE_S", [0.0, feeder.PAUSE_S]),
    ([job_queue], "FRONT", [1, 2, job_queue.FRONT]),
    ([job_queue], "TURN", [1, 3, job_queue.TURN]),
    ([division_plan], "LEAST_PART", [1, 2]),
    ([division_plan], "FEW_REQUESTS", [division_plan.FEW_REQUESTS, 100]),
    ([recalls], "NEARLY_IDLE", [1, recalls.NEARLY_IDLE]),
    ([urgent_calls], "SMALL_CALL", [2, 6, urgent_calls.SMALL_CALL]),
]


def simulate(seed):
    """Raises if anything goes wrong. Returns a checksum of all the traffic."""
    generator = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=generator.getrandbits(128)))
        patch.setattr(secrets, "token_hex", lambda size: generator.randbytes(size).hex())
        for modules, name, values in KNOBS:
            value = generator.choice(values)
            for module in modules:
                patch.setattr(module, name, value)
        world = World(generator)
        with contextlib.closing(world.broker.database):
            try:
                world.run()
            except Exception as error:
                error.add_note(f"seed {seed} failed at {world.now} s. Rerun: python -m tests.simulation --seed {seed}")
                raise
    return world.network.checksum


class World:
    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.trouble_s = random.choice([4, 8, 14])
        self.slowest_s = random.choice([0.1, 1, 3])
        self.engine_fits = random.choice([6, *[math.inf] * 6])
        self.cured = set()  # prompts that no longer kill an engine
        self.poison_left = random.choice([0, 0, 1, 2])
        self.hit_alone = set()  # prompts that ran alone when an engine died by chance
        self.hung_up = set()  # peers whose connection is known to be closed
        self.serial = count()
        self.network = Network(self)
        self.broker = BrokerProcess(self)
        self.workers = [WorkerProcess(self, f"worker{n}") for n in range(random.randint(1, 3))]
        self.clients = [ClientProcess(self, f"client{n}") for n in range(random.randint(1, 2))]
        for n in range(random.randint(1, 3)):
            client, name = random.choice(self.clients), f"job{n}"
            client.run(live_job(self, client, name) if random.random() < 0.5 else StoredJob(self, name).life())

    def run(self):
        faults = [self._kill_broker, self._kill_worker, self._kill_client, self._drain, self._doom, self._partition]
        weights = [self.random.choice([0.1, 1, 3]) for _ in faults]
        faults_a_second = self.random.choice([0.2, 0.5, 1])
        while self.now < self.trouble_s:
            if self.random.random() < faults_a_second * TICK_S:
                self.random.choices(faults, weights)[0]()
            self._tick()
        self.network.heal()
        while any(client.scripts for client in self.clients):
            assert self.now < PATIENCE_S, f"the jobs never finished, and these are held: {leftovers(self)}"
            self._tick()
        while held := leftovers(self):
            assert self.now < 2 * PATIENCE_S, f"the jobs are over, but these are still held: {held}"
            self._tick()

    def downtime_s(self):
        return self.random.choice([0.25, 0.25, 1, 3])

    def _tick(self):
        self.now += TICK_S
        for party in (*self.clients, *self.workers, self.broker):
            party.step(self.now)

    def _kill_broker(self):
        self.broker.kill()

    def _kill_worker(self):
        worker = self.random.choice(self.workers)
        if worker.tracker and worker.engine.may_die_by_chance():
            worker.kill()

    def _kill_client(self):
        self.random.choice(self.clients).kill()

    def _drain(self):
        self.random.choice(self.workers).drain()

    def _doom(self):
        worker = self.random.choice(self.workers)
        if worker.tracker:
            worker.engine.doom = self.random.choice(["bad luck", "out of memory"])

    def _partition(self):
        worker, client = self.random.choice(self.workers).peer, self.random.choice(self.clients).peer
        a, b = self.random.choice([(worker, BROKER), (worker, BROKER), (client, BROKER), (worker, client)])
        self.network.partition(a, b, 2 * limits.SILENCE_S * self.random.random())
