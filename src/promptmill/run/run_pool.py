"""The pool that a run uses: one that is already there, or its own, whose workers start only once they are needed."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Self

from promptmill.client.blocking_core import BlockingCore
from promptmill.client.cache.answer_cache import KeptAnswers
from promptmill.client.cache.fingerprints import PoolStamps
from promptmill.errors import WaitTimeoutError
from promptmill.launch.launcher import Launch
from promptmill.protocol import addresses, keys
from promptmill.worker.engines import EngineInfo
from promptmill.worker.process import HAND_OVER_S
from promptmill.worker.supervision.supervisor import Supervisor

from .remembered_fingerprints import RememberedStamps
from .spec import Plan

_POLL_S = 0.1
_SIGNAL_S = 1.0  # for workers elsewhere to get the same signal, and to say that they drain


class RunPool:
    """Within a `with` block, `core` is connected. A broker of our own keeps its store and its logs in `folder`."""

    def __init__(self, plan: Plan, folder: Path | None) -> None:
        self._plan, self._folder = plan, folder
        self._launch: Launch | None = None
        self._starting = threading.Lock()

    def __enter__(self) -> Self:
        plan = self._plan
        with contextlib.ExitStack() as stack:
            if plan.broker is None:
                # A run holds GPUs, and nobody is there to make room.
                self._launch = Launch(self._folder, stop_on_full_disk=True)
                stack.callback(self._launch.stop)
                if plan.settings and plan.settings.launcher == "ray":
                    plan.bind, plan.key = self._launch.open_to_ray(plan.bind, plan.key, insecure=plan.insecure)
                self._bound = self._launch.start_broker(plan.bind, plan.address_file, plan.key)
            address = plan.broker or addresses.local_form(self._bound)
            key = plan.key if plan.broker else keys.own(plan.key, "admin")
            self.core = stack.enter_context(
                BlockingCore(address, plan.model, key, connect_timeout=plan.connect_timeout)
            )
            if self._launch:
                self._launch.on_error = self.core.fail
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def engine_info(self) -> EngineInfo | None:
        """Of the first of our own engines, once it is ready."""
        return self._launch.supervisor.info if self._launch and self._launch.supervisor else None

    def start_workers(self) -> None:
        """Start them, unless that is done or the pool is not ours. Any thread may call it."""
        launch, settings = self._launch, self._plan.settings
        with self._starting:
            if launch and settings and not launch.supervisor:
                launch.start_workers(settings, self._bound, keys.own(self._plan.key, "worker"))

    def wait_for_workers(self, deadline: float, *, with_side_workers: bool = False) -> None:
        """Wait until the workers that `start_workers` has started here are ready. Raises if they cannot be."""
        supervisor = self._launch and self._launch.supervisor
        assert self._launch and isinstance(supervisor, Supervisor)

        def are_ready() -> bool:
            if time.monotonic() > deadline:
                raise WaitTimeoutError("the workers did not start in time")
            return not supervisor.is_starting if with_side_workers else supervisor.mains_are_ready

        self._launch.wait_until(are_ready)

    def stamps(self, kept: KeptAnswers) -> PoolStamps:
        """For our own pool they are remembered among the kept answers, so that a full replay loads no model."""
        if self._plan.settings is None:
            return PoolStamps(self.core.connection)
        has_loaded = lambda: self.engine_info is not None  # noqa: E731
        return RememberedStamps(self.core.connection, self._plan, kept, self.start_workers, has_loaded)

    def drain(self) -> None:
        """A cluster manager stops every node at once, and their workers need this broker for their last rows."""
        plan, started = self._plan, time.monotonic()
        if self._launch:
            self._launch.drain()
        if not (plan.bind and plan.settings):
            return
        while (elapsed := time.monotonic() - started) < plan.settings.drain_timeout + HAND_OVER_S:
            states = {worker["state"] for worker in self.core.background.run(self.core.overview())["workers"]}
            if not states or (elapsed > _SIGNAL_S and "draining" not in states):
                return
            time.sleep(_POLL_S)
