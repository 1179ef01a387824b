"""A broker as a child process, and workers on this machine or on Ray, looked after by a thread."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptmill.errors import PoolError, PromptmillError, StateError, UsageError
from promptmill.processes.child import Child, describe_exit
from promptmill.protocol import addresses
from promptmill.protocol.keys import Key
from promptmill.worker.supervision.nodes.follower import Follower
from promptmill.worker.supervision.nodes.leader import Leader
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.supervisor import Supervisor

from .key_folder import KeyFolder
from .scratch_folder import ScratchFolder
from .warm import keepers
from .warm.borrowed import BorrowedWorkers, borrow, start_keeper

if TYPE_CHECKING:
    from .ray.workers import RayWorkers

log = logging.getLogger("promptmill")

_POLL_S = 0.02


class BrokerProcess:
    """It is restarted if something kills it, but not if it stops with a reason."""

    def __init__(self, spec: dict[str, Any], logs: Path) -> None:
        self._spec = spec
        self._log = logs / "broker.log"
        self._child: Child | None = Child("promptmill.broker", self._spec, self._log)
        self.address: str | None = None

    def poll(self) -> None:
        if (child := self._child) is None:
            return
        status = child.exit_status()
        for report in child.reports():
            self.address = report.get("ready", self.address)
            if "notice" in report:
                log.warning("%s", report["notice"])
        if status is None:
            return
        self._child = None
        child.end()
        if child.failure or status > 0 or self.address is None:
            raise child.failure or PoolError(f"the broker {describe_exit(status)}. Its log is {self._log}")
        log.warning("Restarting the broker, which %s", describe_exit(status))
        self._child = Child("promptmill.broker", self._spec | {"bind": self.address}, self._log)

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.send_signal(signal.SIGINT)
            deadline = time.monotonic() + 10
            while child.exit_status() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            child.end()


class Launch:
    """Call `start_broker`, `start_workers` (or `get_workers`) or both, or else `start_follower`; and always `stop`.

    A broker with a `state` folder outlasts a full disk. The `logs` are in that folder unless they are given.
    """

    def __init__(self, state: Path | None = None, *, logs: Path | None = None) -> None:
        self._scratch_folder = ScratchFolder()
        self._scratch = self._scratch_folder.path
        self._outlasts_full_disk = bool(state)
        self._state = state.absolute() if state else self._scratch
        self.logs = logs.absolute() if logs else self._state / "logs"
        self.supervisor: Supervisor | RayWorkers | BorrowedWorkers | None = None
        self._follower: Follower | None = None
        self._drain_timeout = 0.0
        self.error: PromptmillError | None = None
        self.on_error: Callable[[PromptmillError], None] = lambda _: None
        self._broker: BrokerProcess | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._look_after, name="promptmill-supervisor", daemon=True)
        self._thread.start()

    def open_to_ray(self, bind: str | None, key: Path | None, *, insecure: bool = False) -> tuple[str, Path | None]:
        """An address for the broker that Ray's nodes can reach, and so a key, which is made if there is none."""
        from .ray import cluster

        host = cluster.join()
        if key is None and not insecure:
            folder = KeyFolder(self._scratch / "keys")
            folder.create()
            self._scratch_folder.keep(self._scratch / "keys")
            key = folder.file("broker")
        return bind or f"tcp://{host}:*", key

    def start_broker(
        self,
        bind: str | None = None,
        address_file: Path | None = None,
        key: Path | None = None,
        *,
        insecure: bool = False,
    ) -> str:
        """Returns the address that it has bound."""
        self._make_logs()
        with self._lock:
            bind = bind or f"ipc://{self._scratch}/broker"
            spec = {"bind": bind, "state": self._state, "address_file": address_file, "key": key, "insecure": insecure}
            self._broker = broker = BrokerProcess(spec | {"outlasts_full_disk": self._outlasts_full_disk}, self.logs)
        self.wait_until(lambda: broker.address is not None)
        assert broker.address
        return broker.address

    def start_workers(self, settings: Settings, broker: str, key: Key | None = None) -> "Supervisor | RayWorkers":
        self._drain_timeout = settings.drain_timeout
        if settings.launcher == "ray":
            from .ray.workers import RayWorkers

            self.supervisor = RayWorkers(settings, broker, key)
        else:
            self._make_logs()
            keepers.make_room_for(settings)
            kind = Leader if settings.nnodes > 1 and settings.workers else Supervisor
            self.supervisor = kind(settings, addresses.local_form(broker), self.logs, self._scratch, key)
        return self.supervisor

    def get_workers(
        self, settings: Settings, broker: str, key: Key | None = None
    ) -> "Supervisor | RayWorkers | BorrowedWorkers":
        """As `start_workers`, but it uses warm engines that suit, and keeps new ones warm if the settings say so."""
        if key and settings.keep_warm:
            raise UsageError("keep_warm: engines with a pool's key cannot be kept, since the next command has none")
        address = addresses.local_form(broker)
        warm = None if key else borrow(settings, address)
        if not warm and settings.keep_warm:
            keepers.make_room_for(settings)
            warm = start_keeper(settings, address)
        self._drain_timeout = settings.drain_timeout
        self.supervisor = warm or self.start_workers(settings, broker, key)
        return self.supervisor

    def start_follower(self, settings: Settings) -> Follower:
        """For a node other than the first of an engine."""
        self._make_logs()
        keepers.make_room_for(settings)
        self._follower = Follower(settings, self.logs, self._scratch)
        return self._follower

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises the error that ends the launch, if that comes first."""
        while not self.error and not condition():
            time.sleep(_POLL_S / 2)
        if self.error:
            raise self.error

    def drain(self, *, quietly: bool = False) -> None:
        """Let the workers finish what fits their grace time, and wait for them."""
        if self.supervisor and not quietly:
            log.info("Finishing the rows that are running, for up to %g s.", self._drain_timeout)
        if supervisor := self.supervisor or self._follower:
            with self._lock:
                supervisor.drain()
            self.wait_until(lambda: supervisor.has_stopped)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        # An error names a log, which must still be there to read.
        self._scratch_folder.close(keep_logs=bool(self.error and str(self._scratch) in self.error.message))

    def _make_logs(self) -> None:
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"cannot make the state folder {self.logs.parent}: {error.strerror}") from None

    def _look_after(self) -> None:
        """The clean-up is here too, where Ctrl-C cannot cut it short."""
        try:
            while not self._stopping.wait(_POLL_S):
                with self._lock:
                    self._scratch_folder.restore()
                    if self._broker:
                        self._broker.poll()
                    if supervisor := self.supervisor or self._follower:
                        supervisor.poll()
        except (PromptmillError, OSError) as error:
            self.error = error if isinstance(error, PromptmillError) else PoolError(f"cannot start a process: {error}")
            self.on_error(self.error)
        finally:
            with self._lock:
                if supervisor := self.supervisor or self._follower:
                    supervisor.kill()
                if self._broker:
                    self._broker.stop()
