"""What one of the processes does: it runs one step at a time, on its main thread."""

import asyncio
import inspect
import os
import sys
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from promptmill.errors import RequestError

from ..reach.changes import Watch
from ..reach.graph import Node, Reach
from ..reach.variables import Variable
from ..step_values import name_of, packed_result
from .shipping import Receiver


class Reply(NamedTuple):
    """The answer to any of the run's requests."""

    result: bytes = b""
    error: bytes | None = None  # what the step has raised, pickled
    changed: str | None = None  # the name of a variable
    has_large_data: bool = False  # that is still to be looked at, which is no part of the step's time
    cannot_load: str | None = None  # why


class Server:
    """The run calls its methods."""

    def __init__(self) -> None:
        self._receiver, self._reach, self._watch = Receiver(), Reach(for_changes=True), Watch()
        self._large: list[tuple[str, Node]] = []

    def load(self, parcels: list[bytes]) -> Reply:
        """What they hold is hashed now, since later it would count against a step's `timeout`."""
        try:
            for parcel in parcels:
                for value in self._receiver.load(parcel):
                    self._reach.of_global(Variable(name_of(value), value))
        except Exception as error:
            return Reply(cannot_load=_in_words(error))
        return Reply()

    def call(self, pickled: bytes) -> Reply:
        """Run a step, and see whether it has changed anything that it reaches."""
        try:
            function, arguments = self._receiver.shared.loads(pickled)
        except Exception as error:
            return Reply(cannot_load=_in_words(error))
        reached = self._reach.of_function(function, row=None)
        try:
            result = function(*arguments)
            reply = Reply(packed_result(function, asyncio.run(result) if inspect.iscoroutine(result) else result))
        except Exception as error:
            reply = Reply(error=self._pickled(error))
        except BaseException as error:  # such as that of `sys.exit`, which must not end the run's own process
            stopped = RequestError(f"the step {name_of(function)} raised {_in_words(error)}", "function_error")
            reply = Reply(error=self._pickled(stopped.with_traceback(error.__traceback__)))
        _tidy_up()
        self._large = self._watch.large_to_look_at(reached)
        return reply._replace(changed=self._watch.changed_small(reached), has_large_data=bool(self._large))

    def look_at_large_data(self) -> Reply:
        """That of the last call."""
        return Reply(changed=self._watch.changed_large(self._large))

    def _pickled(self, error: Exception) -> bytes:
        shared = self._receiver.shared
        try:
            pickled = shared.dumps(error)
            shared.loads(pickled)
        except Exception:
            return shared.dumps(RuntimeError(_in_words(error)).with_traceback(error.__traceback__))
        return pickled


def _tidy_up() -> None:
    """Flush what the step has printed, and reap the orphans of its children, which this process adopts."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _in_words(error: Any) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
