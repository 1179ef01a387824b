"""One-off calls that go to a model's workers, and come back with each one's answer."""

from dataclasses import dataclass, field
from itertools import count

from promptmill.errors import JobError
from promptmill.protocol import messages as m

from ..peers.sessions import Peers
from ..scheduling.state import Worker
from .pool_state import on_workers
from .registry import Fleet

ASKS = 4096


@dataclass
class _Ask:
    client: bytes
    call: m.AskWorkers
    values: dict[str, bytes | None] = field(default_factory=dict)  # by worker id, in order of rank
    errors: dict[str, str] = field(default_factory=dict)
    awaited: set[Worker] = field(default_factory=set)


class Asking:
    def __init__(self, fleet: Fleet, peers: Peers) -> None:
        self._fleet, self._peers = fleet, peers
        self._unsent: list[_Ask] = []
        self._sent: dict[int, _Ask] = {}
        self._ids = count()

    def ask(self, client: bytes, call: m.AskWorkers) -> None:
        asks = [*self._unsent, *self._sent.values()]
        if len(asks) >= ASKS:
            self._peers.send(client, m.Reply(call.call, error=("overloaded", f"{ASKS} calls already wait for workers")))
        elif not any((ask.client, ask.call.call) == (client, call.call) for ask in asks):
            self._unsent.append(_Ask(client, call))

    def advance(self) -> None:
        unsent, self._unsent = self._unsent, []
        for ask in unsent:
            try:
                workers = self._choose(ask.call)
            except JobError as error:
                self._peers.send(ask.client, m.Reply(ask.call.call, error=(error.code, error.message)))
                continue
            self._sent[ask_id := next(self._ids)] = ask
            ask.awaited, ask.values = set(workers), dict.fromkeys(worker.info.id for worker in workers)
            for worker in workers:
                self._peers.send(worker.peer, m.Ask(ask_id, ask.call.method, ask.call.arguments))

    def told(self, worker: Worker, told: m.Told) -> None:
        ask = self._sent.get(told.ask)
        if ask is None or worker not in ask.awaited:
            return
        ask.awaited.remove(worker)
        ask.values[worker.info.id] = told.value
        if told.error:
            ask.errors[worker.info.id] = told.error
        if not ask.awaited:
            del self._sent[told.ask]
            error = ("control_failed", f"{ask.call.method} failed {on_workers(ask.errors)}") if ask.errors else None
            self._peers.send(ask.client, m.Reply(ask.call.call, list(ask.values.values()), error))

    def worker_left(self, worker: Worker) -> None:
        for ask_id in list(self._sent):
            self.told(worker, m.Told(ask_id, b"", "the worker was lost before it answered"))

    def _choose(self, call: m.AskWorkers) -> list[Worker]:
        model = self._fleet.choose_model(call.model, must_be_known=True)
        present = self._fleet.schedulers[model].workers.values() if model in self._fleet.schedulers else ()
        workers = sorted(present, key=lambda worker: (worker.info.side, worker.info.rank))
        if call.worker is not None:
            workers = [
                w for w in workers if call.worker == w.info.id or (call.worker == w.info.rank and not w.info.side)
            ]
            if not workers:
                raise JobError(f"there is no worker {call.worker!r}", "no_worker")
        # Even a worker that is still loading can be told to leave.
        workers = [worker for worker in workers if worker.has_engine or call.method == "retire"]
        if not workers:
            raise JobError(f"no worker has loaded {model or 'a model'}", "no_worker")
        return workers[:1] if call.any_one else workers
