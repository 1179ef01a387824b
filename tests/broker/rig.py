"""A broker in virtual time, on a perfect network, with workers whose engines do only what a test says."""

import sqlite3
import uuid
from itertools import count
from types import SimpleNamespace

from promptmill.broker.core import Broker
from promptmill.broker.storage.database import SCHEMA
from promptmill.broker.storage.store import Store
from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.client.transport.pending_calls import PendingCalls
from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer, Completion, pack, unpack
from promptmill.protocol.prefix import prefix_key
from promptmill.protocol.rows import Row
from promptmill.worker.request_tracker import RequestTracker


def prompts(name, how_many):
    return [f"{name} {n}" for n in range(how_many)]


def rows(texts, max_tokens=0, params=None, **fields):
    bodies = [pack({"prompt": text, "params": pack(params or {}), **fields}) for text in texts]
    return [Row(prefix_key(text.encode()), max_tokens, body) for text, body in zip(texts, bodies, strict=True)]


def text_of(body):
    """An answer's text, which is its prompt, or else its error's code."""
    answer = unpack(body)
    return answer["error"][0] if "error" in answer else answer["outputs"][0]["text"]


class Rig:
    def __init__(self, access=None):
        self.now, self.access = 0.0, access
        self.database = sqlite3.connect(":memory:")
        self.database.executescript(SCHEMA)
        self.broker = Broker(Store(self.database), self.now, access)
        self.peers = {}  # those that the network reaches
        self.inbox = []
        self.identities = (b"%d" % n for n in count())

    def worker(self, name="w", limit=8, key=None, slots=None, **info):
        """With `slots`, its engine runs that many requests, and the others wait in it."""
        worker = Worker(self, m.WorkerInfo(name, "host", 1, **{"model": "model", **info}), limit, slots).join(key)
        if slots:
            worker.tracker.session.send(m.Loaded({}, max_num_seqs=slots))
            self.settle()
        return worker

    def client(self, key=None):
        return Client(self).join(key)

    def restart_broker(self):
        self.database.rollback()
        self.broker = Broker(Store(self.database), self.now, self.access)

    def settle(self):
        """Pass frames until there are none, in no time."""
        while True:
            for peer in self.peers.values():
                peer.flush()
            frames, self.inbox = self.inbox, []
            for identity, frame in frames:
                self.broker.receive(identity, frame, self.now, "192.0.2.7")
            replies = self.broker.flush(self.now)
            for identity, frame in replies:
                if identity in self.peers:
                    self.peers[identity].tracker.receive(frame, self.now)
            if not (frames or replies):
                return

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now += limits.HEARTBEAT_S
            for peer in self.peers.values():
                peer.beat()
            self.settle()


class Peer:
    def __init__(self, rig):
        self.rig, self.identity = rig, next(rig.identities)
        self.frames = []  # all that it has sent

    def transmit(self, frame):
        self.frames.append(frame)
        self.rig.inbox.append((self.identity, frame))
        return True

    def join(self, key=None):
        if key:
            self.identity = key.as_member().public.encode() + self.identity
        self.rig.peers[self.identity] = self
        self.tracker.session.dial(self.rig.now)
        self.rig.settle()
        return self

    def fall_silent(self):
        del self.rig.peers[self.identity]


class Worker(Peer):
    def __init__(self, rig, info, limit, slots=None):
        super().__init__(rig)
        self.info, self.limit, self.slots = info, limit, slots
        self.tracker = RequestTracker(info, self.transmit, clients=None)
        self.tracker.runner = SimpleNamespace(add=self.add, hurry=self.hurry, started=self.in_batch, drop=self.drop)
        self.tracker.state = "ready"
        self.started = []  # every prompt that it was given
        self.hurried = []
        self.samples_started = 0
        self._running = {}
        self._seeds = {}  # that vLLM would draw each request's samples with

    @property
    def running(self):
        return list(self._running.values())

    def add(self, requests):
        self._running |= {request_id: body.prompt for request_id, body in requests}
        self.started += [body.prompt for _, body in requests]
        for request_id, body in requests:
            params = unpack(body.params) if body.params else {}
            seed = params.get("seed", body.seed or 0)
            self._seeds[request_id] = range(seed, seed + params.get("n", 1))
            self.samples_started += len(self._seeds[request_id])

    def hurry(self, request_ids):
        self.hurried += [self._running[request_id] for request_id in request_ids]

    def in_batch(self):
        return set(list(self._running)[: self.slots])

    def drop(self, request_ids):
        for request_id in request_ids:
            del self._running[request_id]

    def flush(self):
        self.tracker.flush(self.limit, self.rig.now, len(self._running) - len(self.in_batch()))

    def beat(self):
        self.tracker.heartbeat(len(self._running), 0.0, {}, self.rig.now)

    def offer(self, limit):
        self.limit = limit
        self.rig.settle()

    def finish(self, how_many=None, tokens=1, reason="stop"):
        """The oldest requests, or all that run now."""
        for request_id in list(self._running)[:how_many]:
            completion = Completion(text=self._running.pop(request_id), token_ids=[0] * tokens, finish_reason=reason)
            samples = [completion | {"stop_reason": seed} for seed in self._seeds.pop(request_id)]
            self.tracker.finished(request_id, Answer(outputs=samples, prompt_tokens=1, cached_tokens=0))
        self.rig.settle()

    def finish_everything(self):
        while self._running:
            self.finish()

    def die(self, out_of_memory=False):
        """Its engine dies. Returns the worker that takes its place."""
        self.tracker.died("it died", out_of_memory=out_of_memory)
        self.rig.settle()
        self.tracker.session.send(m.Bye())
        return self.vanish()

    def vanish(self):
        """Its process is killed. Returns the worker that takes its place."""
        self.fall_silent()
        return Worker(self.rig, self.info, self.limit).join()


class Client(Peer):
    def __init__(self, rig):
        super().__init__(rig)
        self.tracker = PendingCalls(self.transmit)

    def flush(self):
        self.tracker.flush()

    def beat(self):
        self.tracker.session.send(m.Ping())

    def call(self, call):
        replies = []
        self.tracker.call(call, replies.append)
        self.rig.settle()
        (reply,) = replies
        if reply.error:
            raise JobError(reply.error[1], reply.error[0])
        return reply.value

    def generate(self, texts, priority=0, max_tokens=0, rank=None, **fields):
        record = LiveJobState(None, priority)
        record.add(rows(texts, max_tokens, **fields))
        record.closed, record.rank = True, rank
        self.tracker.open(record)
        self.rig.settle()
        return record

    def open_job(self, name=None, priority=0, ttl_s=None):
        job = uuid.uuid4().hex
        return self.call(m.OpenJob(job, name or job, None, priority, ttl_s, "submit"))["id"]

    def add(self, job, texts, max_tokens=0, params=None):
        self.call(m.AddRows(job, uuid.uuid4().hex, b"", rows(texts, max_tokens, params)))

    def submit(self, texts, max_tokens=0, params=None, **options):
        job = self.open_job(**options)
        self.add(job, texts, max_tokens, params)
        self.call(m.CloseJob(job))
        return job

    def status(self, job):
        return self.call(m.GetJob(job))

    def results(self, job):
        """Of the rows that have finished, in input order."""
        page, _ = self.call(m.ReadRows(job, "input", 0, limits.BATCH_ROWS, wait=False))
        return [text_of(body) for _, _, body, _ in page]
