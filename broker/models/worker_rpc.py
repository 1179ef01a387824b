"""One-off calls that go to a model's workers, and come back with each one's answer."""

import secrets
from dataclasses import dataclass, field
from itertools import count

from promptmill.errors import JobError
from promptmill.protocol import messages as m

from ..peers.sessions import Peers
from ..scheduling.state import Worker
from .pool_state import on_workers
from .registry import ModelRegistry

MAX_RPCS = 4096


@dataclass
class _Rpc:
    client: bytes
    call: m.AskWorkers
    may_name_adapters: bool
    values: dict[str, bytes | None] = field(default_factory=dict)  # by worker id, in order of rank
    errors: dict[str, str] = field(default_factory=dict)
    awaited: set[Worker] = field(default_factory=set)


class WorkerRpc:
    def __init__(self, registry: ModelRegistry, peers: Peers) -> None:
        self._registry, self._peers = registry, peers
        self._unsent: list[_Rpc] = []
        self._sent: dict[int, _Rpc] = {}
        # Weights that a call may have changed are known by its id, which must thus differ from any earlier broker's.
        self._ids = count(secrets.randbits(60))

    def start(self, client: bytes, call: m.AskWorkers, *, may_name_adapters: bool) -> None:
        rpcs = [*self._unsent, *self._sent.values()]
        if len(rpcs) >= MAX_RPCS:
            self._peers.send(
                client, m.Reply(call.call, error=("overloaded", f"{MAX_RPCS} calls already wait for workers"))
            )
        elif not any((rpc.client, rpc.call.call) == (client, call.call) for rpc in rpcs):
            self._unsent.append(_Rpc(client, call, may_name_adapters))

    def count(self, model: str) -> int:
        """The calls that wait for the model's workers."""
        return sum(self._model_of(rpc.call) == model for rpc in (*self._unsent, *self._sent.values()))

    def advance(self) -> None:
        unsent, self._unsent = self._unsent, []
        for rpc in unsent:
            if rpc.call.may_load and self._registry.is_yet_to_load(self._model_of(rpc.call)):
                self._unsent.append(rpc)
                continue
            try:
                workers = self._choose(rpc.call)
            except JobError as error:
                self._peers.send(rpc.client, m.Reply(rpc.call.call, error=(error.code, error.message)))
                continue
            self._sent[rpc_id := next(self._ids)] = rpc
            rpc.awaited, rpc.values = set(workers), dict.fromkeys(worker.info.id for worker in workers)
            for worker in workers:
                self._peers.send(
                    worker.peer, m.RpcRequest(rpc_id, rpc.call.method, rpc.call.arguments, rpc.may_name_adapters)
                )

    def on_reply(self, worker: Worker, reply: m.RpcReply) -> None:
        rpc = self._sent.get(reply.rpc_id)
        if rpc is None or worker not in rpc.awaited:
            return
        rpc.awaited.remove(worker)
        rpc.values[worker.info.id] = reply.value
        if reply.error:
            rpc.errors[worker.info.id] = reply.error
        if not rpc.awaited:
            del self._sent[reply.rpc_id]
            error = ("control_failed", f"{rpc.call.method} failed {on_workers(rpc.errors)}") if rpc.errors else None
            self._peers.send(rpc.client, m.Reply(rpc.call.call, list(rpc.values.values()), error))

    def worker_left(self, worker: Worker) -> None:
        for rpc_id in list(self._sent):
            self.on_reply(worker, m.RpcReply(rpc_id, b"", "the worker was lost before it answered"))

    def _model_of(self, call: m.AskWorkers) -> str:
        models = self._registry.models
        return call.model or (models[0] if len(models) == 1 else "")

    def _choose(self, call: m.AskWorkers) -> list[Worker]:
        model = self._registry.choose_model(call.model, must_be_known=True)
        if call.method == "collective_rpc" and model in self._registry.taking_turns:
            reason = f"{model} takes turns on its GPUs, and would lose at each swap what collective_rpc has changed"
            raise JobError(f"{reason}. Give each model its own gpus, or a gpu_memory_utilization", "control_failed")
        present = self._registry.schedulers[model].workers.values() if model in self._registry.schedulers else ()
        workers = sorted(present, key=lambda worker: (worker.info.side, worker.info.rank))
        if call.worker is not None:
            workers = [
                w for w in workers if call.worker == w.info.id or (call.worker == w.info.rank and not w.info.side)
            ]
            if not workers:
                raise JobError(f"there is no worker {call.worker!r}", "no_worker")
        # Even a worker that is still loading can be told to leave.
        workers = [worker for worker in workers if worker.has_engine or call.method == "retire"]
        if not workers or self._registry.is_yet_to_load(model):
            raise JobError(f"no worker has loaded {model or 'a model'}", "no_worker")
        return [min(workers, key=lambda worker: worker.state == "updating")] if call.any_one else workers
