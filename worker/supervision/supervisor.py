"""Starts one machine's workers, restarts those that die, and stops them. Its owner calls `poll` often.

vLLM sizes its cache by measuring the whole GPU. So on each GPU one worker starts alone, and those that
share the GPU follow with sizes that the first one worked out. They also find its compile cache warm.
"""

import logging
import os
import signal
import socket
import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from promptmill.errors import PoolError, PromptmillError, UsageError
from promptmill.processes.child import Child, describe_exit
from promptmill.protocol.keys import Key
from promptmill.protocol.loading import earliest
from promptmill.protocol.messages import Loading

from ..engines import CANNOT_START, OUT_OF_MEMORY, REFUSED, EngineInfo, Placement
from ..process import BROKER_HAS_CHANGED, HAND_OVER_S, WorkerSpec
from . import quick_start
from .automatic_tp import fit_to_gpus
from .gpus import side_workers_allowed
from .load_notices import LoadNotices, timed_out
from .settings import MOST_WORKERS, Settings
from .vllm_environment import environment

log = logging.getLogger("promptmill")

FIRST_BACK_OFF_S = 0.25
LONGEST_BACK_OFF_S = 30.0
STEADY_S = 10.0  # a worker that has lived this long restarts without the back-off
FAILED_STARTS = 5  # in a row, before a worker that once ran is given up
_FROZEN_MARGIN_S = 10.0
_PORTS_FOR_EACH = 16


@dataclass(frozen=True)
class WorkerPosition:
    """One worker's place among those of a launcher, which gives it its name and grows the pool itself."""

    launcher: str
    number: int

    @property
    def id(self) -> str:
        return f"{self.launcher}-{self.number}"


@dataclass(eq=False)
class Slot:
    """A place for a worker, whichever process fills it now."""

    id: str
    gpus: list[str]
    placement: Placement
    followers: list["Slot"] = field(default_factory=list)
    start_at: float | None = 0.0  # None while it runs, or waits for the first on its GPU
    child: Child | None = None
    has_spoken: bool = False  # so its process has set up its signals
    ready_at: float | None = None
    loading: Loading = field(default_factory=lambda: Loading("starting"))
    progress_at: float = 0.0  # of its load
    has_run: bool = False
    has_speedups: bool = True  # in its latest start
    fewer_cache_blocks: int | None = None  # what its engine asked to be given after running out of memory
    is_extra: bool = False  # `scale` asked for it, so the others go on if it cannot start
    is_retired: bool = False
    failed_starts: int = 0
    restart_cause: str | None = None
    back_off_s: float = FIRST_BACK_OFF_S

    @property
    def number(self) -> int:
        return int(self.id.rpartition("-")[2])

    @property
    def is_side(self) -> bool:
        return self.placement.side_cache_bytes is not None


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        broker: str,
        logs: Path,
        scratch: Path,
        key: Key | None = None,
        position: WorkerPosition | None = None,
    ) -> None:
        self._key, self._position = key, position
        self._settings, self._broker, self._logs, self._scratch = settings, broker, logs, scratch
        self._name = position.launcher if position else f"{socket.gethostname()[:64]}-{uuid.uuid4().hex[:4]}"
        self._count = position.number if position else 0
        self._notices = LoadNotices(settings.model, logs)
        self._slots: list[Slot] = []
        self._spare: list[Slot] = []  # places that `scale` may fill
        self.to_add = 0  # workers that `scale` has asked for
        self._capacity: int | None = None
        self._stop_by: float | None = None
        self._uses_speedups = True  # until an engine fails to start with them
        self.info: EngineInfo | None = None  # from the first engine that is ready
        self.is_done = False  # the pool has had jobs, and has none left
        self.connected = False
        self.is_retired = False  # `scale` has taken away its last worker
        self.was_controlled = False  # a control may have made an engine differ from a new one
        settings.check_can_start()
        self._settings = settings = fit_to_gpus(settings)
        groups = settings.gpu_groups()
        self._starts_quickly = quick_start.suits(settings, groups)
        self._plan(groups)

    @property
    def mains_are_ready(self) -> bool:
        return all(slot.has_run for slot in self._slots if not slot.is_side)

    @property
    def is_starting(self) -> bool:
        return not all(slot.has_run for slot in self._slots)

    @property
    def has_stopped(self) -> bool:
        return self._stop_by is not None and not any(slot.child for slot in self._slots)

    @property
    def gpus(self) -> list[str]:
        return list(dict.fromkeys(name for slot in self._slots for name in slot.gpus))

    def change_broker(self) -> None:
        """The `file:` address now names another broker, or none. A worker that is just starting notices by itself."""
        for slot in self._slots:
            if slot.child and slot.has_spoken:
                slot.child.send_signal(BROKER_HAS_CHANGED)

    def poll(self) -> None:
        """Raises a PromptmillError with the cause if the workers cannot run."""
        now = time.monotonic()
        self._notices.update(earliest(self._loads()), now)
        # A worker that the broker has seen leave may still hold its place here.
        if self.to_add and not self._position and not any(slot.is_retired for slot in self._slots):
            self._grow(self.to_add)
            self.to_add = 0
        for slot in list(self._slots):
            if slot.child:
                self._watch(slot, slot.child, now)
            elif self._stop_by is None and slot.start_at is not None and now >= slot.start_at:
                self._start(slot)

    def drain(self) -> None:
        """Go on polling until `has_stopped`."""
        if self._stop_by is None:
            self._stop_by = time.monotonic() + self._settings.drain_timeout + HAND_OVER_S + 1
            for slot in self._slots:
                if slot.child:
                    slot.child.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._stop_by = 0.0
        for slot in self._slots:
            if slot.child:
                slot.child.send_signal(signal.SIGKILL)
        for slot in self._slots:
            child, slot.child = slot.child, None
            if child:
                child.end()

    def _loads(self) -> list[Loading]:
        """Those that somebody waits for."""
        return [slot.loading for slot in self._slots if slot.child and slot.ready_at is None and not slot.is_side]

    def _plan(self, groups: list[list[str]]) -> None:
        settings = self._settings
        workers = len(groups) if settings.workers == "auto" else settings.workers
        may_have_side_workers = settings.workers == "auto" and settings.engine == "vllm" and not self._starts_quickly
        max_side_workers = side_workers_allowed(groups) if may_have_side_workers else 0
        for first_index, gpus in enumerate(groups[:workers]):
            sharers = len(range(first_index, workers, len(groups)))
            first, *others = (
                self._new_slot(gpus, Placement(sharers, max_side_workers=max_side_workers)) for _ in range(sharers)
            )
            if gpus and settings.engine == "vllm":
                first.followers = others
                for slot in others:
                    slot.start_at = None
        # Engines on a GPU have divided its memory, so no more fit there later.
        if groups[0] and not self._position:
            self._spare = [self._new_slot(gpus, Placement()) for gpus in groups[workers:]]
            self._slots = [slot for slot in self._slots if slot not in self._spare]
            self._capacity = self._count
        if settings.api:  # A second worker would not know of the first one's requests, and exceed the limits.
            self._capacity = self._count

    def _grow(self, workers: int) -> None:
        for _ in range(min(workers, MOST_WORKERS)):
            if self._spare:
                self._slots.append(slot := self._spare.pop(0))
                slot.start_at, slot.is_retired, slot.has_run = 0.0, False, False
            elif self._capacity is None:
                slot = self._new_slot([], Placement(sharers=len(self._slots) + 1))
            else:
                return
            slot.is_extra = True

    def _retire(self, slot: Slot) -> None:
        """It is draining. Its side workers go with it."""
        slot.is_retired = True
        for side in [other for other in self._slots if other.is_side and other.gpus == slot.gpus]:
            side.is_retired = True
            if side.child:
                side.child.send_signal(signal.SIGTERM)
            else:
                self._slots.remove(side)

    def _new_slot(self, gpus: list[str], placement: Placement) -> Slot:
        self._slots.append(Slot(f"{self._name}-{self._count}", gpus, placement))
        self._count += 1
        return self._slots[-1]

    def _log_of(self, slot: Slot) -> Path:
        return self._logs / f"worker-{slot.number}.log"

    def _start(self, slot: Slot) -> None:
        settings = self._settings
        slot.has_speedups = self._uses_speedups
        engine = replace(
            settings.engine_spec(),
            placement=slot.placement,
            number=slot.number,
            log=str(self._log_of(slot)),
            has_speedups=slot.has_speedups,
            quick_start=self._starts_quickly,
        )
        spec = WorkerSpec(
            slot.id,
            self._broker,
            settings.served_model,
            slot.gpus,
            # A launcher's positions may have gaps, so the broker picks the lowest free rank.
            0 if self._position else slot.number,
            self._capacity,
            engine,
            settings.stall_timeout,
            settings.drain_timeout,
            self._key,
            slot.restart_cause,
        )
        processes = slot.placement.sharers * settings.gpus_for_each
        env = environment(slot.gpus, processes, self._scratch) if settings.engine == "vllm" else {}
        # vLLM takes the first free port from this one on, and binds it later. Engines that start together would clash.
        if (port := os.environ.get("VLLM_PORT", "")).isdecimal():
            env["VLLM_PORT"] = str(int(port) + _PORTS_FOR_EACH * slot.number)
        slot.child = self._spawn(slot, spec, env)
        slot.start_at = slot.ready_at = None
        slot.has_spoken = False
        slot.loading, slot.progress_at = Loading("starting"), time.monotonic()

    def _spawn(self, slot: Slot, spec: WorkerSpec, env: dict[str, str]) -> Child:
        return Child("promptmill.worker", asdict(spec), self._log_of(slot), env)

    def _watch(self, slot: Slot, child: Child, now: float) -> None:
        status = child.exit_status()
        for report in child.reports():
            if "ready" in report:
                self._on_ready(slot, EngineInfo(**report["ready"]), now)
            elif "loading" in report:
                slot.loading = Loading(**report["loading"])
                slot.progress_at = now - (slot.loading.idle_s or 0)
            elif "notice" in report:
                log.warning("Worker %s %s", slot.id, report["notice"])
            elif "grow" in report:
                self.to_add += report["grow"]
            elif "retire" in report:
                self._retire(slot)
            elif "controlled" in report:
                self.was_controlled = True
            elif "connected" in report:
                slot.has_spoken = True
                self.connected, self.is_done = report["connected"], report["pool_is_done"]
        error = (
            self._reason_to_end(slot, child, now)
            if status is None
            else PoolError(f"its process {describe_exit(status)}")
        )
        if error is None and (self._stop_by is None or now < self._stop_by):
            return
        slot.child = None
        child.end()
        if slot.is_retired:
            self._set_aside(slot)
        elif error and self._stop_by is None:
            self._on_exit(slot, child.failure or error, now, was_signalled=status is not None and status <= 0)

    def _reason_to_end(self, slot: Slot, child: Child, now: float) -> PoolError | None:
        """Of a worker whose process is still there."""
        settings = self._settings
        if slot.ready_at is not None:
            is_frozen = now - child.heard_at > settings.stall_timeout + _FROZEN_MARGIN_S
            return PoolError("its process froze") if is_frozen else None
        is_stuck = 0 < settings.load_timeout < now - slot.progress_at
        return timed_out(slot.loading, settings.load_timeout) if is_stuck else None

    def _on_ready(self, slot: Slot, info: EngineInfo, now: float) -> None:
        slot.ready_at, slot.failed_starts, slot.fewer_cache_blocks = now, 0, info.fewer_cache_blocks
        if slot.has_run:
            return
        slot.has_run = True
        if self.info is None:
            self.info = info
            if slot.gpus and self._settings.engine == "vllm":
                self._note_first_engine(info)
        if slot.followers or info.side_workers:
            # From now on others use this GPU, so a restart cannot measure it either.
            for each in (slot, *slot.followers):
                each.placement = Placement(slot.placement.sharers, cache_blocks=info.cache_blocks)
            for follower in slot.followers:
                follower.start_at = now
            slot.followers = []
        for _ in range(info.side_workers):
            self._new_slot(slot.gpus, Placement(side_cache_bytes=info.side_cache_bytes))

    def _note_first_engine(self, info: EngineInfo) -> None:
        quick_start.note_start(self._settings)
        if info.is_quick_start:
            log.info("The job is small, so the model was not compiled. The next start will compile it.")
        is_expected = self._settings.shared_attention and self._uses_speedups and not info.is_pooling
        if is_expected and not info.shared_attention:
            log.warning("Using vLLM's attention, because %s.", info.shared_attention_reason)

    def _on_exit(self, slot: Slot, error: PromptmillError, now: float, *, was_signalled: bool) -> None:
        if error.code == REFUSED:
            raise error
        if not was_signalled and self._may_be_our_fault(slot, error):
            self._start_without_speedups(slot, error, now)
            return
        if error.code == OUT_OF_MEMORY and slot.fewer_cache_blocks:
            slot.placement = replace(slot.placement, cache_blocks=slot.fewer_cache_blocks)
        if slot.ready_at is None:
            slot.failed_starts += 1
            if slot.failed_starts >= FAILED_STARTS or not (slot.has_run or was_signalled):
                self._give_up(slot, error)
                return
        elif now - slot.ready_at > STEADY_S:
            slot.back_off_s = FIRST_BACK_OFF_S
        log.warning("Restarting worker %s in %.2g s: %s", slot.id, slot.back_off_s, error.message)
        slot.start_at = now + slot.back_off_s
        slot.restart_cause = error.message[:2000].encode(errors="backslashreplace").decode()
        slot.back_off_s = min(2 * slot.back_off_s, LONGEST_BACK_OFF_S)

    def _may_be_our_fault(self, slot: Slot, error: PromptmillError) -> bool:
        """Whether the start that has just failed had speed-ups which have never been seen to work on this machine."""
        have_worked = any(other.has_run and other.has_speedups for other in self._slots)
        is_untried = self._settings.engine == "vllm" and slot.has_speedups and not have_worked
        return is_untried and error.code not in (CANNOT_START, UsageError.code)

    def _start_without_speedups(self, slot: Slot, error: PromptmillError, now: float) -> None:
        if self._uses_speedups:
            cause = error.message.partition("\n")[0]
            log.warning("Starting again without promptmill's speed-ups, since the engine failed with them: %s", cause)
        self._uses_speedups, slot.start_at = False, now

    def _set_aside(self, slot: Slot) -> None:
        self._slots.remove(slot)
        if not slot.is_side:
            self._spare = sorted([slot, *self._spare], key=lambda spare: spare.number)
        self.is_retired = not self._slots

    def _give_up(self, slot: Slot, error: PromptmillError) -> None:
        others_run = any(other.has_run and not other.is_side for other in self._slots if other is not slot)
        if slot.is_side or ((slot.has_run or slot.is_extra) and others_run):
            # Only here. If the failure is fatal, another thread must not see the workers as all ready, or as retired.
            self._set_aside(slot)
            log.warning("Going on without worker %s, which could not start: %s", slot.id, error.message)
        elif error.code == "usage":
            raise error
        else:
            raise PoolError(f"the worker could not start: {error.message}\nIts log is {self._log_of(slot)}")
