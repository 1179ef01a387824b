"""A worker on a real socket hangs up after the broker has read, and before it sends."""

import contextlib

import pytest
import zmq

from promptmill.broker import server
from promptmill.protocol import limits, sockets
from promptmill.protocol import messages as m
from tests.broker.rig import Worker, prompts
from tests.support import wait_until


class WiredWorker(Worker):
    """It runs four rows."""

    def __init__(self, rig, router):
        super().__init__(rig, m.WorkerInfo("w", "host", 1, "model"), limit=4)
        self.router, self.identity = router, b"wired"
        self.dial()
        wait_until(lambda: self.take_turn() or len(self.running) == 4)

    def dial(self):
        self.socket = self.router.context.socket(zmq.DEALER)
        self.socket.routing_id = self.identity
        self.socket.connect(sockets.bound_address(self.router))
        self.tracker.session.dial(self.rig.now)

    def transmit(self, frame):
        return sockets.try_send(self.socket, frame)

    def take_turn(self):
        self.flush()
        server.turn(self.rig.broker, self.router, self.rig.now)
        while self.socket.poll(0):
            self.tracker.receive(self.socket.recv(), self.rig.now)

    def hang_up(self):
        self.socket.close(linger=1000)
        wait_until(self.is_unreachable)

    def is_unreachable(self):
        try:
            self.router.send_multipart([self.identity, b""], zmq.DONTWAIT)
        except zmq.ZMQError:
            return True


@pytest.fixture
def job(client):
    return client.submit(prompts("row", 4))


@pytest.fixture
def worker(rig, job, tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback((context := zmq.Context()).destroy, linger=0)
        yield WiredWorker(rig, sockets.bind(context, zmq.ROUTER, f"ipc://{tmp_path}/s"))


def take_a_turn(rig, worker, during_the_commit, after_the_sends=lambda: None):
    def flush(now):
        del rig.broker.flush
        frames = rig.broker.flush(now)
        during_the_commit()
        yield from frames
        after_the_sends()

    rig.broker.flush = flush
    rig.now += limits.HEARTBEAT_S  # so that it has a pulse to send
    server.turn(rig.broker, worker.router, rig.now)


def test_its_rows_are_taken_back_at_once(rig, client, job, worker):
    take_a_turn(rig, worker, worker.hang_up)
    assert (client.status(job)["running"], client.status(job)["suspects"]) == (0, 0)


def test_its_word_that_the_engine_died_still_counts(rig, client, job, worker):
    def die():
        worker.tracker.died("it died", out_of_memory=False)
        worker.hang_up()

    take_a_turn(rig, worker, die)
    assert client.status(job)["suspects"] == 4


def test_it_keeps_its_rows_if_it_has_already_dialled_again(rig, client, job, worker):
    def dial():
        worker.dial()
        assert worker.router.poll(30_000)

    take_a_turn(rig, worker, worker.hang_up, dial)
    assert client.status(job)["running"] == 4
