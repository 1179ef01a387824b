"""The run's side of the steps' processes: how many there are, which step gets one, and when one is killed."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing import Pipe
from typing import Any

from promptmill.errors import JobError, RequestError
from promptmill.processes.child import describe_exit, findable

from ..background_work import BackgroundWork
from ..reach.changes import plainly_changed
from ..reach.graph import Reached
from ..step_values import NeedsThreadError, StepTimeoutError
from ..turns_to_run import MOST_STEPS, TurnsToRun
from .line import Line
from .serving import Reply
from .shipping import Sender

_GROW_EVERY_S = 0.02
_BRIEF_S = 0.002
_CLOSE_S = 10.0
_STDERR = 2


@dataclass(eq=False)
class _Process:
    number: int
    line: Line
    parcels: int = 0  # that it has loaded


class ProcessPool:
    """Use it on the rows' loop, and always `close` it. Nothing starts until a step has to run."""

    def __init__(self, background: BackgroundWork) -> None:
        self._background, self._sender = background, Sender()
        self._cores = min(len(os.sched_getaffinity(0)), MOST_STEPS)
        self._turns = TurnsToRun(self._cores)
        self._host: tuple[subprocess.Popen[bytes], Line] | None = None
        self._imported: set[str] | None = None  # by the host
        self._numbers = count()
        self._idle: list[_Process] = []
        self._running: dict[_Process, float] = {}  # since when

    def pack(self, function: Callable[..., Any], arguments: tuple[Any, ...], reached: list[Reached]) -> bytes:
        """Call this right after hashing, so that what runs is what was hashed."""
        for each in reached:
            if each.handle:
                raise NeedsThreadError(f"reaches {each.handle}, and no other process can use that")
            changed = plainly_changed(each)
            if changed:
                raise NeedsThreadError(f"reaches {changed}, which has changed since the first call")
        try:
            for each in reached:
                self._sender.add(each)
            return self._sender.shared.dumps((function, arguments))
        except Exception as error:
            raise NeedsThreadError(f"cannot be sent to a process: {error}") from None

    async def run(
        self, name: str, call: bytes, timeout: float | None, queued: Callable[[], AbstractContextManager[None]]
    ) -> bytes:
        """Returns the packed result. It is within `queued` whenever the time is not the step's own."""
        with queued():
            await self._turns.take()
        process = None
        try:
            with queued():
                process = self._idle_process() or self._start_process()
                await self._catch_up(process)
            reply = await self._call(process, name, call, timeout)
            if reply.has_large_data:
                with queued():
                    _checked(await process.line.ask("look_at_large_data"))
        except EOFError:
            assert process
            status = await self._ask_host(self._end(process))
            raise RequestError(f"the process of the step {name} {describe_exit(status)}", "function_error") from None
        except BaseException:
            if process:
                self._end(process).cancel()
            raise
        else:
            self._idle.append(process)
        finally:
            self._turns.give_back()
        if reply.error:
            raise self._sender.shared.loads(reply.error)
        return reply.result

    async def close(self) -> None:
        """Returns once every process has ended."""
        for process in [*self._idle, *self._running]:
            process.line.close()
        if self._host:
            host, line = self._host
            line.close()
            host.terminate()
            await asyncio.to_thread(_wait_for_end, host)

    async def _catch_up(self, process: _Process) -> None:
        """The first reply also says that the process has started."""
        while process.parcels < len(self._sender.parcels):
            parcels, process.parcels = self._sender.parcels[process.parcels :], len(self._sender.parcels)
            # Sending much to a process that is not reading yet would block the loop.
            await process.line.ask("load", [])
            _checked(await process.line.ask("load", parcels))

    async def _call(self, process: _Process, name: str, call: bytes, timeout: float | None) -> Reply:
        reply = process.line.ask("call", call)
        self._running[process] = time.monotonic()
        try:
            if timeout is not None:
                await asyncio.wait([reply], timeout=timeout)
                # If other code has held up the loop, the reply may be there unread.
                if not process.line.has_reply:
                    raise StepTimeoutError(name, timeout)
            return _checked(await reply)
        finally:
            reply.cancel()
            del self._running[process]

    def _idle_process(self) -> _Process | None:
        """The one that ran last, so that a few do all the work when they can."""
        while self._idle:
            process = self._idle.pop()
            if not process.line.is_closed:
                return process
            self._end(process).cancel()
        return None

    def _start_process(self) -> _Process:
        if self._imported != self._sender.libraries:
            self._imported = set(self._sender.libraries)
            self._host_line().ask("prepare", sys.path, sys.argv, sorted(self._imported)).cancel()
        ours, theirs = Pipe()
        process = _Process(next(self._numbers), Line(ours))
        with theirs:
            self._host_line().ask("start", process.number, enclosed=theirs).cancel()
        return process

    def _end(self, process: _Process) -> asyncio.Future[Any]:
        process.line.close()
        return self._host_line().ask("end", process.number)

    def _host_line(self) -> Line:
        if self._host is None:
            ours, theirs = Pipe()
            with theirs:
                host = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.host", str(os.getpid()), str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR if sys.stdout is sys.stderr else None,
                    pass_fds=[theirs.fileno()],
                    env=findable(dict(os.environ)),
                    start_new_session=True,  # Ctrl-C is for the run, which then ends them.
                )
            self._host = host, Line(ours)
            self._background.start(self._follow_demand())
        return self._host[1]

    async def _ask_host(self, reply: asyncio.Future[Any]) -> Any:
        try:
            return await reply
        except EOFError:
            self._background.stop_the_run(JobError("the parent of the steps' processes has died", "function_error"))

    async def _follow_demand(self) -> None:
        """Each step that waits, as for a server, makes room for one more.

        Steps that compute get no more processes than there are cores. With more, they would all slow down until they
        ran out of time, and a verifier would take that for a wrong answer.
        """
        while True:
            await asyncio.sleep(_GROW_EVERY_S)
            if not self._turns.has_queue:
                continue
            since, waiting = time.monotonic() - _BRIEF_S, 0
            if self._count_running(since):
                computing = await self._ask_host(self._host_line().ask("count_computing"))
                waiting = max(self._count_running(since) - computing, 0)
            self._turns.set_limit(min(self._cores + waiting, MOST_STEPS))

    def _count_running(self, since: float) -> int:
        return sum(started <= since and not each.line.has_reply for each, started in self._running.items())


def _checked(reply: Reply) -> Reply:
    if reply.cannot_load:
        raise NeedsThreadError(f"cannot be sent to a process: {reply.cannot_load}")
    if reply.changed:
        raise NeedsThreadError(f"changes {reply.changed}, of which each process has only a copy")
    return reply


def _wait_for_end(host: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        host.wait(_CLOSE_S)
    # Something is left only if the host itself was killed, or is stuck.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(host.pid, signal.SIGKILL)
    host.wait()
