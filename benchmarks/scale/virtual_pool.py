"""A pool in virtual time: the real broker on a real database, virtual workers and a real `PendingCalls`."""

import contextlib
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from promptmill.broker.core import Broker
from promptmill.broker.storage.database import open_database
from promptmill.broker.storage.store import Store, StoredJob
from promptmill.client.jobs.encoding import Packed, encode_row, pack_params
from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.client.transport.pending_calls import PendingCalls
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.rows import Row, row_size
from promptmill.run.one_request import GATHER_S, TURN_S
from promptmill.run.waiting_rows import WaitingRows, rows_to_have_out

from .clock import Clock
from .fixed_split import Tally
from .virtual_worker import MODEL, VirtualWorker
from .workloads import Machine, Prompt

HOP_S = 0.001  # from a sender to the broker's next turn, and from that turn back
IDLE_TURN_S = 0.05
_CLIENT = b"client"


class VirtualPool:
    def __init__(self, store: Store, machines: Sequence[Machine]) -> None:
        self.clock = Clock()
        self.broker_cpu_s = 0.0
        self._broker = Broker(store, self.clock.now)
        self._inbox: list[tuple[bytes, bytes]] = []
        self._client = PendingCalls(partial(self._to_broker, _CLIENT))
        self._receivers: dict[bytes, Callable[[bytes], None]] = {_CLIENT: self._to_client}
        self._workers: list[VirtualWorker] = []
        for number, machine in enumerate(machines):
            # Workers that all beat at one instant would let the broker serve them in one turn.
            self.clock.after(limits.HEARTBEAT_S * number / len(machines), partial(self._add_worker, number, machine))
        self._client.session.dial(self.clock.now)
        self.clock.every(limits.HEARTBEAT_S, lambda: self._client.session.send(m.Ping()))
        self.clock.every(IDLE_TURN_S, self._turn)
        self.clock.run_for(2 * limits.HEARTBEAT_S)

    def submit(self, prompts: Iterable[Prompt]) -> StoredJob:
        """Store a job in batches, as `submit` does. The workers go on meanwhile."""
        job = uuid.uuid4().hex
        self._call(m.OpenJob(job, job, MODEL, 0, None, "submit"))
        for number, batch in enumerate(limits.batches(map(to_row, prompts), row_size)):
            self._call(m.AddRows(job, str(number), b"", batch, bulk=True))
        self._call(m.CloseJob(job))
        return self._broker.stored.records[job]

    def finish(self, record: StoredJob) -> Tally:
        """Its time runs from the first step of any engine until the last output is stored."""
        self.clock.run_until(lambda: not record.unfinished)
        if record.failed:
            raise RuntimeError(f"{record.failed:,} rows failed")
        started_at = min(worker.started_at for worker in self._workers if worker.started_at is not None)
        busy_s = [worker.busy_s for worker in self._workers]
        return Tally(self.clock.now - started_at, busy_s, record.prompt_tokens, record.cached_tokens)

    def run_file(self, prompts: Iterable[Prompt], rows_a_second: float) -> Tally:
        """Sort the rows on the disk as they are read, and feed a live job from there, as `run` does in each turn."""
        record, waiting, rows = LiveJobState(MODEL, 0), WaitingRows(None), map(to_row, prompts)
        self._client.open(record)
        began_at, prompt_tokens, cached_tokens = self.clock.now, 0, 0
        while (read := list(islice(rows, round(rows_a_second * TURN_S)))) or not record.is_over:
            waiting.add(read, [b""] * len(read))
            if not read or waiting.first_rows.need_no_sorting or self.clock.now - began_at > GATHER_S:
                out = record.counts.queued - record.counts.finished
                room = rows_to_have_out(record.window, is_reading=bool(read)) - out
                record.add([row for _, row in waiting.take(room, limits.WINDOW_BYTES)])
                record.closed = not (read or waiting.count)
                self._client.touch(record)
                self._client.flush()
            self.clock.run_for(TURN_S)
            for output in record.read():
                prompt_tokens, cached_tokens = (
                    prompt_tokens + output.prompt_tokens,
                    cached_tokens + output.cached_tokens,
                )
        return Tally(
            self.clock.now - began_at, [worker.busy_s for worker in self._workers], prompt_tokens, cached_tokens
        )

    def generate(self, prompts: Iterable[Prompt], priority: int = 0) -> float:
        """Make a live call, and return how long it took."""
        record, started_at = LiveJobState(MODEL, priority), self.clock.now
        record.add([to_row(prompt) for prompt in prompts])
        record.closed = True
        self._client.open(record)
        self._client.flush()
        self.clock.run_until(lambda: record.counts.finished == record.counts.queued)
        self._client.close(record)
        return self.clock.now - started_at

    def times_left(self) -> dict[str, float | None]:
        """By job id, what `status` says now about each stored job, and what each live job's progress bar shows."""
        stored = self._broker.stored
        times = {job_id: stored.describe(stored.records[job_id])["seconds_left"] for job_id in stored.feeders}
        return times | {job_id: record.counts.seconds_left for job_id, record in self._client.records.items()}

    def _call(self, call: m.Call) -> Any:
        replies: list[m.Reply] = []
        self._client.call(call, replies.append)
        self.clock.run_until(lambda: replies)
        if replies[0].error:
            raise RuntimeError(replies[0].error[1])
        return replies[0].value

    def _add_worker(self, number: int, machine: Machine) -> None:
        name = f"worker-{number}"
        self._workers.append(VirtualWorker(name, machine, self.clock, partial(self._to_broker, name.encode())))
        self._receivers[name.encode()] = self._workers[-1].receive

    def _to_client(self, frame: bytes) -> None:
        self._client.receive(frame, self.clock.now)
        self._client.flush()

    def _to_broker(self, peer: bytes, frame: bytes) -> bool:
        if not self._inbox:
            self.clock.after(HOP_S, self._turn)
        self._inbox.append((peer, frame))
        return True

    def _turn(self) -> None:
        inbox, self._inbox = self._inbox, []
        started = time.thread_time()
        for peer, frame in inbox:
            self._broker.receive(peer, frame, self.clock.now)
        frames = self._broker.flush(self.clock.now)
        self.broker_cpu_s += time.thread_time() - started
        for peer, frame in frames:
            self.clock.after(HOP_S, partial(self._receivers[peer], frame))


@contextlib.contextmanager
def virtual_pool(machines: Sequence[Machine]) -> Iterator[VirtualPool]:
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as database:
        database.execute("pragma synchronous = off")  # waiting for the disk takes no virtual time
        yield VirtualPool(Store(database), machines)


def run_job(prompts: Iterable[Prompt], machines: Sequence[Machine]) -> Tally:
    with virtual_pool(machines) as pool:
        return pool.finish(pool.submit(prompts))


def to_row(prompt: Prompt) -> Row:
    return encode_row(prompt.tokens, _params(prompt.answer_tokens, prompt.samples), {"echo": False})


@cache
def _params(answer_tokens: int | None, samples: int) -> Packed:
    length = {} if answer_tokens is None else {"max_tokens": answer_tokens, "ignore_eos": True}
    return pack_params(length | ({"n": samples} if samples > 1 else {}))
