"""The one event loop on which a blocking client runs its user's functions.

It runs on the caller's thread, since libraries that use signals work only on the main one. It lasts as long as the
client, since an async client of the user's is tied to the loop on which it was first used.
"""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import Any, Generic, TypeVar

from promptmill.errors import Terminated

from .background_loop import in_thread

T = TypeVar("T")
Drain = Callable[[BaseException], None]  # is told what has interrupted the work

_POLL_S = 0.1
_PATIENCE_S = 1.0  # with a function that keeps the run from stopping
_INSIST_S = 0.01
_STOP_S = 10.0
_TIDY_S = 1.0

# A task sets this before it calls the user's function, which may block, and which a signal may then break off.
runs_users_code = ContextVar("runs_users_code", default=False)


class _BrokenOff(BaseException):
    """Raised in a function that holds up the loop although the run is to stop."""


class CallersLoop:
    """Any thread may use it. A run that finds the loop busy with another gets a loop of its own."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._is_busy = self._is_closed = False

    def run(self, work: Coroutine[Any, Any, T], poll: Callable[[], None], drain: Drain) -> T:
        """Return the work's result, and call `poll` on this thread meanwhile.

        After Ctrl-C or `Terminated`, the work goes on until `drain` returns. Then it is cancelled and waited for.
        """
        with self._borrowed() as loop:
            return _Run(loop, work, drain).to_its_end(poll)

    def close(self) -> None:
        """If a run is using the loop, that closes it."""
        with self._lock:
            loop = None if self._is_busy or self._is_closed else self._loop
            self._is_closed = True
        if loop:
            _close(loop)

    @contextmanager
    def _borrowed(self) -> Iterator[asyncio.AbstractEventLoop]:
        with self._lock:
            is_ours = not (self._is_busy or self._is_closed)
            if is_ours:
                self._is_busy = True
                self._loop = loop = self._loop or asyncio.new_event_loop()
            else:
                loop = asyncio.new_event_loop()
        try:
            yield loop
        finally:
            with self._lock:
                if is_ours:
                    self._is_busy = False
                    # A function that never gives way leaves it running on another thread.
                    self._loop = None if loop.is_running() else loop
                is_kept = is_ours and not self._is_closed
            if not (is_kept or loop.is_running()):
                _close(loop)


class _Run(Generic[T]):
    """What a signal raises must not land in whichever task happens to run, so it is held back until the work has ended.

    A thread of its own stops the work, since a function may be holding up the loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], drain: Drain):
        self._loop, self._drain, self._task = loop, drain, loop.create_task(work)
        self._ended = threading.Event()
        self._task.add_done_callback(lambda _: self._ended.set())
        self._interruption: BaseException | None = None
        self._signal: int | None = None
        self._to_stopper: SimpleQueue[BaseException | None] = SimpleQueue()  # A signal's handler may use this kind.
        self._give_up_at = math.inf

    def to_its_end(self, poll: Callable[[], None]) -> T:
        # A thread that already runs a loop, as a notebook's does, cannot run a second.
        running = self._on_another_thread if _runs_a_loop() else self._on_this_thread
        stopper = in_thread(self._stop_when_told, "promptmill-stop")
        with self._holding_signals_back(), running() as wait_a_moment:
            while not self._ended.is_set() and time.monotonic() < self._give_up_at:
                try:
                    wait_a_moment()
                    if self._interruption is None:
                        poll()
                except BaseException as error:
                    self._interrupt(error)
            self._ended.set()
            self._to_stopper.put(None)
            while not stopper.done() and time.monotonic() < self._give_up_at:  # It may be draining.
                futures.wait([stopper], _POLL_S)
        if self._interruption:
            raise self._interruption
        return self._task.result()

    @contextmanager
    def _on_this_thread(self) -> Iterator[Callable[[], object]]:
        def wait_a_moment() -> None:
            moment = self._loop.create_task(asyncio.wait([self._task], timeout=_POLL_S))
            # asyncio lets `sys.exit` in any task end the loop. It also reaches the task's row, and fails that alone.
            while not moment.done():
                with suppress(SystemExit):
                    self._loop.run_until_complete(moment)

        yield wait_a_moment

    @contextmanager
    def _on_another_thread(self) -> Iterator[Callable[[], object]]:
        def run_loop() -> None:
            with self._on_this_thread() as wait_a_moment:
                while not self._ended.is_set():
                    try:
                        wait_a_moment()
                    except BaseException as error:
                        self._interrupt(error)

        thread = in_thread(run_loop, "promptmill-run")
        try:
            yield partial(self._ended.wait, _POLL_S)
        finally:
            futures.wait([thread], _TIDY_S)

    @contextmanager
    def _holding_signals_back(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in numbers if is_main}
        ours = {number: partial(self._on_signal, each) for number, each in handlers.items() if callable(each)}
        for number, handler in ours.items():
            signal.signal(number, handler)
        try:
            yield
        finally:
            for number, handler in ours.items():
                if signal.getsignal(number) is handler:  # The function may have set its own.
                    signal.signal(number, handlers[number])

    def _on_signal(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        if self._give_up_at < math.inf:
            if runs_users_code.get() and asyncio.current_task(self._loop):
                raise _BrokenOff
            return
        try:
            handler(number, frame)
        except BaseException as error:
            self._signal = number
            self._interrupt(error)

    def _interrupt(self, error: BaseException) -> None:
        """A second interruption does not wait for the drain."""
        if self._interruption is None:
            self._interruption = error
            self._to_stopper.put(error)
        elif self._give_up_at == math.inf:
            self._cancel(_PATIENCE_S)

    def _stop_when_told(self) -> None:
        try:
            interruption = self._to_stopper.get()
            if isinstance(interruption, KeyboardInterrupt | Terminated):
                self._drain(interruption)
        finally:
            if not self._ended.is_set():
                self._cancel(_STOP_S)
        # Many rows may be ready to block in turn, and each needs a signal of its own.
        pause_s = _PATIENCE_S
        while self._signal and not self._ended.wait(pause_s):
            signal.pthread_kill(threading.main_thread().ident or 0, self._signal)
            pause_s = _INSIST_S

    def _cancel(self, wait_s: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + wait_s)
        self._loop.call_soon_threadsafe(self._task.cancel)


def _runs_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _close(loop: asyncio.AbstractEventLoop) -> None:
    """The runner cancels the tasks that functions have left. One may ignore that, so the wait has a limit."""

    def close() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            pass

    futures.wait([in_thread(close, "promptmill-close")], _TIDY_S)
