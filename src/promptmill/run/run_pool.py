"""The pool that a run uses: one that is already there, or its own, whose workers start only once they are needed."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from promptmill.client.blocking_core import BlockingCore
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.errors import WaitTimeoutError
from promptmill.launch.launcher import Launch
from promptmill.launch.pool_models import PoolModels
from promptmill.protocol import addresses, keys
from promptmill.worker.engines import EngineInfo
from promptmill.worker.process import HAND_OVER_S
from promptmill.worker.supervision.supervisor import Supervisor

from .on_demand_fingerprints import OnDemandFingerprints
from .remembered_fingerprints import RememberedFingerprints
from .spec import PoolSpec

_POLL_S = 0.1
_SIGNAL_S = 1.0  # for workers elsewhere to get the same signal, and to say that they drain


class RunPool:
    """Within a `with` block, `core` is connected. A pool of our own has its logs in the folder `logs`."""

    def __init__(self, spec: PoolSpec, logs: Path | None = None) -> None:
        self._spec, self._logs, self._bind, self._key = spec, logs, spec.bind, spec.key
        self._launch: Launch | None = None
        self._models: PoolModels | None = None  # if there are several, which are then loaded on demand
        self._starting = threading.Lock()
        self.on_engine_ready: Callable[[EngineInfo], None] | None = None

    def __enter__(self) -> Self:
        spec = self._spec
        with contextlib.ExitStack() as stack:
            if spec.broker is None:
                self._launch = Launch(logs=self._logs)
                stack.callback(self._launch.stop)
                if spec.settings and spec.settings.launcher == "ray":
                    self._bind, self._key = self._launch.open_to_ray(spec.bind, spec.key, insecure=spec.insecure)
                self._bound = self._launch.start_broker(
                    self._bind, spec.address_file, self._key, insecure=spec.insecure
                )
            address = spec.broker or addresses.local_form(self._bound)
            key = spec.key if spec.broker else keys.own(self._key, "admin")
            self.core = BlockingCore(address, spec.model, key, connect_timeout=spec.connect_timeout)
            stack.enter_context(self.core)
            if self._launch:
                self._launch.on_error = self.core.fail
            if spec.settings and spec.added_models:
                worker_key = keys.own(self._key, "worker")
                self._models = PoolModels(self._bound, worker_key, self.core.ask, self.core.fail, self._logs, lazy=True)
                stack.callback(self._models.stop)
                for settings in (spec.settings, *spec.added_models):
                    self._models.add(settings)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def engine_info(self) -> EngineInfo | None:
        """Of the first of our own engines, once it is ready."""
        launch = self._models.launch_of(self._spec.model or "") if self._models else self._launch
        return launch.supervisor.info if launch and launch.supervisor else None

    def look_after(self) -> None:
        """Call this often. It calls `on_engine_ready` once."""
        if self.on_engine_ready and (info := self.engine_info):
            self.on_engine_ready(info)
            self.on_engine_ready = None

    def start_workers(self, job_tokens: int | None = None, *, may_be_warm: bool = True) -> None:
        """Start them, unless that is done or the pool is not ours. They start more quickly for few `job_tokens`."""
        launch, settings = self._launch, self._spec.settings
        with self._starting:
            if launch and settings and not (launch.supervisor or self._models):
                settings = copy.copy(settings)
                settings.job_tokens = job_tokens
                start = launch.get_workers if may_be_warm else launch.start_workers
                start(settings, self._bound, keys.own(self._key, "worker"))

    def wait_for_workers(self, deadline: float, *, with_side_workers: bool = False) -> None:
        """Wait until the workers that `start_workers` has started here are ready. Raises if they cannot be."""
        supervisor = self._launch and self._launch.supervisor
        assert self._launch and isinstance(supervisor, Supervisor)

        def are_ready() -> bool:
            if time.monotonic() > deadline:
                raise WaitTimeoutError("the workers did not start in time")
            return not supervisor.is_starting if with_side_workers else supervisor.mains_are_ready

        self._launch.wait_until(are_ready)

    def fingerprints(self, cache: AnswerCache) -> PoolFingerprints:
        """For our own pool they are remembered among the kept answers, so that a full replay loads no model."""
        if self._spec.settings is None:
            return PoolFingerprints(self.core.connection)
        if self._models:
            return OnDemandFingerprints(self.core, self._spec.model, self._models, cache)
        has_loaded = lambda: self.engine_info is not None  # noqa: E731
        return RememberedFingerprints(self.core.connection, self._spec, cache, self.start_workers, has_loaded)

    def drain(self, interruption: BaseException) -> None:
        """Let the workers finish what fits their grace time. Whoever presses Ctrl-C does not want to wait for that."""
        if isinstance(interruption, KeyboardInterrupt):
            return
        settings, started = self._spec.settings, time.monotonic()
        if self._models:
            self._models.drain()
        elif self._launch and settings:
            self._launch.drain()
        # A cluster manager stops every node at once, and their workers need this broker for their last rows.
        if not (self._bind and settings):
            return
        while (elapsed := time.monotonic() - started) < settings.drain_timeout + HAND_OVER_S:
            states = {worker["state"] for worker in self.core.background.run(self.core.overview())["workers"]}
            if not states or (elapsed > _SIGNAL_S and "draining" not in states):
                return
            time.sleep(_POLL_S)
