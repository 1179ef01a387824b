"""Each model's pool-wide state: paused, asleep, its weights and its adapters.

A change is first a proposal, which every worker tries. It is stored once one of them has taken it on.
If none can, the workers go back to the state before, so a bad path cannot take the pool down.
"""

import uuid
from collections import defaultdict, deque
from dataclasses import asdict, dataclass, field, replace

from pydantic import TypeAdapter

from promptmill.errors import JobError
from promptmill.protocol import messages as m

from ..peers.sessions import Peers
from ..scheduling.state import Worker
from ..storage.store import Store
from .registry import ModelRegistry

CHANGES_WAITING = 1024
ADAPTERS = 4096
_PARTS = {"weights", "kv_cache"}
_NEED_A_WORKER = ("reload", "add_adapter")
_STATE = TypeAdapter(m.PoolState)


@dataclass
class _Change:
    client: bytes
    call: m.ChangeState
    awaited: set[str] = field(default_factory=set)  # worker ids
    succeeded: int = 0
    errors: dict[str, str] = field(default_factory=dict)
    is_undone: bool = False


@dataclass
class _Model:
    stored: m.PoolState
    wanted: m.PoolState  # differs from `stored` while a change is tried
    waiting: deque[_Change] = field(default_factory=deque)
    tried: _Change | None = None
    ranks: dict[str, int] = field(default_factory=dict)  # by worker id, also for those that are restarting


class Controls:
    def __init__(self, store: Store, registry: ModelRegistry, peers: Peers) -> None:
        self._store, self._registry, self._peers = store, registry, peers
        states = {name: _STATE.validate_json(state) for name, state in store.states().items()}
        self._models: defaultdict[str, _Model] = defaultdict(lambda: _Model(m.PoolState(), m.PoolState()))
        self._models.update({name: _Model(state, state) for name, state in states.items()})

    def state_of(self, model: str) -> m.PoolState:
        return self._models[model].stored

    def answer(self, client: bytes, call: m.GetState | m.ChangeState) -> None:
        try:
            name = self._registry.choose_model(call.model, must_be_known=True)
            if name not in self._registry.models:
                raise JobError("no worker has joined this pool yet", "no_worker")
            model = self._models[name]
            if len(model.waiting) >= CHANGES_WAITING:
                raise JobError(f"{CHANGES_WAITING} controls are already waiting", "overloaded")
        except JobError as error:
            self._peers.send(client, m.Reply(call.call, error=(error.code, error.message)))
            return
        if isinstance(call, m.GetState):
            self._peers.send(client, m.Reply(call.call, asdict(model.stored)))
        elif not any(c and (c.client, c.call.call) == (client, call.call) for c in (model.tried, *model.waiting)):
            model.waiting.append(_Change(client, call))

    def count(self, name: str) -> int:
        """The changes that need the model's workers."""
        model = self._models[name]
        return bool(model.tried) + sum(change.call.action in _NEED_A_WORKER for change in model.waiting)

    def gate(self, worker: Worker, report: m.Report) -> m.Report:
        """A report from before the worker had the current state offers no credit."""
        is_behind = report.state_id != self._models[worker.info.model].wanted.id
        if is_behind and report.state in ("ready", "paused", "asleep"):
            return replace(report, state="updating", limit=0)
        return report

    def worker_joined(self, worker: Worker) -> None:
        """Call this before the scheduler has it."""
        model = self._models[worker.info.model]
        if not worker.info.side:
            taken = {w.info.rank for w in self._workers(worker.info.model) if not w.info.side}
            wish = model.ranks.get(worker.info.id, worker.info.rank)
            rank = wish if wish not in taken else min(set(range(len(taken) + 1)) - taken)
            model.ranks = {other: its for other, its in model.ranks.items() if its != rank} | {worker.info.id: rank}
            worker.info.rank = rank
        self._peers.send(worker.peer, m.SetState(model.wanted, worker.info.rank))

    def worker_left(self, worker: Worker) -> None:
        if change := self._models[worker.info.model].tried:
            change.awaited.discard(worker.info.id)

    def applied(self, worker: Worker, applied: m.Applied) -> None:
        model = self._models[worker.info.model]
        if applied.state_id != model.wanted.id:
            return
        worker.error = applied.error
        if (change := model.tried) and worker.info.id in change.awaited:
            change.awaited.remove(worker.info.id)
            if applied.error:
                change.errors.setdefault(worker.info.id, applied.error)
            else:
                change.succeeded += 1

    def advance(self) -> None:
        for name, model in self._models.items():
            while (model.tried or model.waiting) and not (model.tried and model.tried.awaited):
                if model.tried:
                    self._conclude(name, model, model.tried)
                elif self._awaits_a_load(name, model):
                    break
                else:
                    self._begin(name, model, model.waiting.popleft())

    def _awaits_a_load(self, name: str, model: _Model) -> bool:
        """No engine starts during a sleep, and the call to wake would wait behind this one."""
        needs_a_worker = model.waiting[0].call.action in _NEED_A_WORKER
        return needs_a_worker and not model.stored.sleep_level and self._registry.is_yet_to_load(name)

    def _begin(self, name: str, model: _Model, change: _Change) -> None:
        try:
            proposal = changed(model.stored, change.call)
        except JobError as error:
            self._peers.send(change.client, m.Reply(change.call.call, error=(error.code, error.message)))
            return
        model.tried = change
        self._propose(name, model, change, proposal)

    def _conclude(self, name: str, model: _Model, change: _Change) -> None:
        unproven = not change.succeeded and (change.errors or change.call.action in _NEED_A_WORKER)
        if unproven and not change.is_undone:
            change.is_undone = True
            self._propose(name, model, change, replace(model.stored, id=uuid.uuid4().hex, mode="wait"))
            return
        model.tried, model.stored = None, model.wanted
        self._store.save_state(name, _STATE.dump_json(model.stored))
        reply = m.Reply(change.call.call, asdict(model.stored))
        if change.errors:
            outcome = "nothing was changed" if change.is_undone else "the other workers have it, and these take no work"
            reply.error = "control_failed", f"{change.call.action} failed, and {outcome}: {on_workers(change.errors)}"
        elif change.is_undone:
            reply.error = "no_worker", f"no worker is there to try the {change.call.action}"
        self._peers.send(change.client, reply)

    def _propose(self, name: str, model: _Model, change: _Change, state: m.PoolState) -> None:
        model.wanted = state
        # A worker that is still loading takes the state on later, by itself.
        change.awaited = {w.info.id for w in self._workers(name) if w.has_engine and w.state != "draining"}
        for worker in self._workers(name):
            self._peers.send(worker.peer, m.SetState(state, worker.info.rank))
            report = m.Report(worker.state, worker.limit, worker.left, worker.left_bytes, state_id="earlier")
            self._registry.schedulers[name].report(worker, self.gate(worker, report))

    def _workers(self, name: str) -> list[Worker]:
        return list(self._registry.schedulers[name].workers.values())


def changed(state: m.PoolState, call: m.ChangeState) -> m.PoolState:
    state = replace(state, id=uuid.uuid4().hex, mode=call.mode, clear_cache=call.clear_cache)
    match call.action:
        case "pause" | "resume":
            return replace(state, paused=call.action == "pause")
        case "sleep":
            return replace(state, sleep_level=call.level, awake=())
        case "wake":
            return _woken(state, _PARTS if call.tags is None else set(call.tags))
        case "reload":
            return _woken(replace(state, weights=m.Weights(call.path, call.name, state.id)), {"weights"}, wholly=False)
        case "add_adapter":
            if len(state.adapters) >= ADAPTERS:
                raise JobError(f"a model may have {ADAPTERS} adapters", "control_failed")
            if state.sleep_level:
                raise JobError("wake the pool before adding an adapter", "control_failed")
            return replace(state, adapters=state.adapters | {call.name: m.Adapter(call.number, call.path, state.id)})
    return replace(state, adapters={name: each for name, each in state.adapters.items() if name != call.name})


def _woken(state: m.PoolState, parts: set[str], *, wholly: bool = True) -> m.PoolState:
    if state.sleep_level is None or (state.sleep_level == 0 and not wholly):
        return state
    awake = {*state.awake, *parts} & _PARTS
    if state.sleep_level == 0 or awake == _PARTS:
        return replace(state, sleep_level=None, awake=())
    return replace(state, awake=tuple(sorted(awake)))


def on_workers(errors: dict[str, str]) -> str:
    """Each cause once, with the workers that it befell."""
    by_cause: dict[str, list[str]] = {}
    for worker_id, cause in errors.items():
        by_cause.setdefault(cause, []).append(worker_id)
    return "; ".join(f"on {', '.join(ids)}: {cause}" for cause, ids in by_cause.items())[:8000]
