"""The supervisor on node 0. Its one worker starts when every follower is there, and again when any of them fails."""

import signal
import time
from pathlib import Path

from promptmill.errors import PoolError, PromptmillError
from promptmill.processes.child import Child
from promptmill.protocol.keys import Key
from promptmill.protocol.messages import Loading

from ...process import WorkerSpec
from ..settings import Settings
from ..supervisor import Slot, Supervisor
from . import link
from .roster import Roster


class Leader(Supervisor):
    """A `Supervisor` whose engine has ranks on other nodes too."""

    def __init__(self, settings: Settings, broker: str, logs: Path, scratch: Path, key: Key | None = None) -> None:
        super().__init__(settings, broker, logs, scratch, key)
        self._capacity = 1
        self._roster = Roster(settings)
        self._waiting_since: float | None = None
        self._drains_for: list[int] = []

    def poll(self) -> None:
        """Raises a PromptmillError with the cause if the engine cannot run, and so do the followers."""
        is_ready = any(slot.child and slot.ready_at is not None for slot in self._slots)
        self._roster.exchange(time.monotonic(), is_ready=is_ready)
        try:
            super().poll()
        except PromptmillError as error:
            self._roster.close(error.message)
            raise
        if not any(slot.child for slot in self._slots):
            self._roster.end()

    def kill(self) -> None:
        """The followers' commands end too."""
        super().kill()
        self._roster.close()

    def _loads(self) -> list[Loading]:
        return super()._loads() if self._waiting_since is None else [Loading("waiting for the other nodes")]

    def _start(self, slot: Slot) -> None:
        settings, now = self._settings, time.monotonic()
        if not (absent := self._roster.absent):
            self._waiting_since, self._drains_for = None, []
            self._roster.begin(has_speedups=self._uses_speedups, cache_blocks=slot.placement.cache_blocks)
            super()._start(slot)
        elif self._waiting_since is None:
            self._waiting_since = now
        elif 0 < settings.load_timeout < now - self._waiting_since:
            raise PoolError(
                f"node {absent[0]} of {settings.nnodes} did not join within {settings.load_timeout:g} s: run "
                f"`promptmill worker --node-rank {absent[0]}` there with these engine options, or raise --load-timeout"
            )

    def _spawn(self, slot: Slot, spec: WorkerSpec, env: dict[str, str]) -> Child:
        assert spec.engine.nodes
        spec.engine.nodes.address, spec.engine.nodes.seed = self._roster.own_ip, self._roster.start.seed
        spec.engine.quick_start = False  # The followers do not know the job, and all ranks must compile alike.
        return super()._spawn(slot, spec, env | link.environment_for(self._roster.own_ip))

    def _reason_to_end(self, slot: Slot, child: Child, now: float) -> PoolError | None:
        if self._roster.leaving and not self._drains_for:
            self._drains_for = self._roster.leaving
            child.send_signal(signal.SIGTERM)
        if failure := self._roster.failure:
            return PoolError(failure.cause)
        # This node's ranks wait in silence while another node downloads.
        slot.progress_at = max(slot.progress_at, self._roster.progress_at)
        return super()._reason_to_end(slot, child, now)

    def _on_exit(self, slot: Slot, error: PromptmillError, now: float, *, was_signalled: bool) -> None:
        if self._drains_for:
            error, was_signalled = PoolError(f"node {self._drains_for[0]} was told to stop"), True
        elif failure := self._roster.failure:  # This node's own error is then only about a broken connection.
            error, was_signalled = PoolError(failure.cause), failure.may_pass
        super()._on_exit(slot, error, now, was_signalled=was_signalled)
