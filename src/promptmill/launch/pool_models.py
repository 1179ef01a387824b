"""The models of one pool: each is loaded when a call needs it, and those that need the same GPUs take turns.

A model keeps the GPUs until it has no calls left, so that the other's calls gather and swaps are few. Its workers then
end, which frees all of their memory, and needs no option from an engine that was started before there was a second.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptmill.errors import PoolError, PromptmillError, UsageError
from promptmill.protocol import messages as m
from promptmill.protocol.keys import Key
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.sharing import exclude_each_other

from .launcher import Launch

log = logging.getLogger("promptmill")

_POLL_S = 0.05
# A pause between two calls, as for a tool, should not cost a swap. The longer a load takes, the longer one may last.
_LEAST_IDLE_S = 0.5
_IDLE_SHARE_OF_A_LOAD = 0.05


@dataclass(eq=False)
class _Model:
    settings: Settings
    logs: Path | None
    launch: Launch | None = None  # while it has workers
    load_s: float = 0.0
    started_at: float | None = None  # while it loads
    busy_at: float = 0.0
    begun: int = 0  # the requests that its workers had been given at the last look
    wanted_since: float = math.inf
    is_leaving: bool = False

    @property
    def name(self) -> str:
        return self.settings.served_model

    @property
    def is_ready(self) -> bool:
        launch = self.launch
        return bool(launch and launch.supervisor and launch.supervisor.mains_are_ready and not self.is_leaving)


class PoolModels:
    """Always `stop` it. `call` gives the broker's reply, and `on_error` hears of a model that cannot run."""

    def __init__(
        self,
        broker: str,
        key: Key | None,
        call: Callable[[m.Call], Any],
        on_error: Callable[[PromptmillError], None],
        logs: Path | None,
        *,
        lazy: bool,
    ) -> None:
        self._broker, self._key, self._call, self._on_error, self._logs = broker, key, call, on_error, logs
        self._is_lazy = lazy
        self._models: dict[str, _Model] = {}
        self._rivals: dict[str, list[_Model]] = {}  # of each model that is loaded on demand
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._follow_demand, name="promptmill-models", daemon=True)

    @property
    def on_demand(self) -> list[Settings]:
        """Of the models that may not be loaded at a given moment."""
        return [self._models[name].settings for name in list(self._rivals)]

    def is_loaded(self, name: str) -> bool:
        """Whether its workers are ready now."""
        return self._models[name].is_ready

    def launch_of(self, name: str) -> Launch | None:
        """While it has workers."""
        return self._models[name].launch

    def rivals_of(self, settings: Settings) -> list[str]:
        """The models with which a new one would take turns."""
        return [name for name, model in self._models.items() if exclude_each_other(model.settings, settings)]

    def add(self, settings: Settings) -> None:
        """Load it now, unless the pool is lazy or the model has to take turns. Raises if it cannot start."""
        if settings.served_model in self._models:
            raise UsageError(f"this pool has {settings.served_model} already; give the new one a served_model_name")
        logs = self._logs / f"model-{len(self._models) + 1}" if self._logs and self._models else self._logs
        model, rivals = _Model(settings, logs), self.rivals_of(settings)
        if not (self._is_lazy or rivals):
            self._load_now(model)
            self._models[model.name] = model
            return
        with self._lock:
            self._models[model.name] = model
            self._rivals[model.name] = [self._models[name] for name in rivals]
            for name in rivals:
                self._rivals.setdefault(name, []).append(model)
            self._ask_for_demand()  # The broker then knows the name.
            if self._thread.ident is None:
                self._thread.start()

    def drain(self) -> None:
        """Start no more workers, and let all that run finish what fits their grace time."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(Launch.drain, self._last_launches()))

    def stop(self) -> None:
        """End every model's workers."""
        for launch in self._last_launches():
            launch.stop()

    def _last_launches(self) -> list[Launch]:
        self._stopping.set()
        with self._lock:
            return [model.launch for model in self._models.values() if model.launch]

    def _load_now(self, model: _Model) -> None:
        launch, started = Launch(logs=model.logs), time.monotonic()
        try:
            supervisor = launch.get_workers(model.settings, self._broker, self._key)
            launch.wait_until(lambda: supervisor.mains_are_ready)
            # The broker hears of a worker a moment after its supervisor does.
            if model.settings.workers:
                launch.wait_until(
                    lambda: model.name in {each["name"] for each in self._call(m.GetOverview())["models"]}
                )
        except BaseException:
            launch.stop()
            raise
        launch.on_error = self._on_error
        model.launch, model.load_s = launch, time.monotonic() - started

    def _follow_demand(self) -> None:
        while not self._stopping.wait(_POLL_S):
            try:
                with self._lock:
                    may_change = any(rivals or not self._models[name].launch for name, rivals in self._rivals.items())
                    if may_change and not self._stopping.is_set():
                        self._act_on(**self._ask_for_demand(), now=time.monotonic())
            except PromptmillError as error:
                if error.code != "no_broker":  # A broker that was killed is being restarted.
                    self._on_error(error)
                    return
            except OSError as error:
                self._on_error(PoolError(f"cannot start a model's workers: {error}"))
                return

    def _ask_for_demand(self) -> dict[str, dict[str, int]]:
        taking_turns = [name for name, rivals in self._rivals.items() if rivals]
        return dict(self._call(m.GetDemand(list(self._rivals), taking_turns)))

    def _act_on(self, waiting: dict[str, int], begun: dict[str, int], now: float) -> None:
        models = [self._models[name] for name in waiting]
        for model in models:
            if model.started_at and model.is_ready:
                model.load_s, model.started_at = now - model.started_at, None
            # A short call may have begun and ended since the last look.
            if waiting[model.name] or begun[model.name] != model.begun or model.started_at:
                model.busy_at, model.begun = now, begun[model.name]
            is_wanted = waiting[model.name] and not model.launch
            model.wanted_since = min(model.wanted_since, now) if is_wanted else math.inf
        # The one that has waited longest goes first, so that two cannot keep a third from its turn.
        for model in sorted(models, key=lambda each: each.wanted_since):
            in_the_way = [rival for rival in self._rivals[model.name] if rival.launch]
            if model.wanted_since < math.inf and all(_is_idle(rival, now) for rival in in_the_way):
                self._swap(in_the_way, model)

    def _swap(self, leaving: list[_Model], coming: _Model) -> None:
        for model in leaving:
            log.info("%s has no calls left, and gives its GPUs to %s.", model.name, coming.name)
            assert model.launch
            model.is_leaving = True
            model.launch.drain(quietly=True)
            model.launch.stop()
            model.launch, model.is_leaving = None, False
        coming.started_at = coming.busy_at = time.monotonic()
        coming.launch = Launch(logs=coming.logs)
        coming.launch.on_error = self._on_error
        coming.launch.get_workers(coming.settings, self._broker, self._key)


def _is_idle(model: _Model, now: float) -> bool:
    return now - model.busy_at > max(_LEAST_IDLE_S, _IDLE_SHARE_OF_A_LOAD * model.load_s)
