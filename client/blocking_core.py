"""The core and its stored jobs, for blocking code. Neither is public."""

from collections.abc import Coroutine, Iterator
from typing import Any, Self

from promptmill.errors import PromptmillError
from promptmill.protocol import messages as m

from .core import ClientCore
from .jobs.stored import Order, StoredJob
from .jobs.stored_result import FinishedRow
from .transport.background_loop import Background, blocking
from .transport.callers_loop import CallersLoop


class BlockingCore(ClientCore):
    """A core with an event loop on a thread of its own. `background.run` waits for any of its coroutines."""

    def __enter__(self) -> Self:
        self.background, self.callers_loop = Background(), CallersLoop()
        self.background.call(lambda: self.connection)
        return self

    def __exit__(self, *_: object) -> None:
        if self.background.is_usable:
            self.background.run(self.aclose())
            self.background.stop()
            self.callers_loop.close()

    def fail(self, error: PromptmillError) -> None:
        """End every call with this error. Whoever started the pool does so when it stops."""
        self.background.call_soon(lambda: self.connection.fail(error))

    def ask(self, call: m.Call) -> Any:
        """Wait for the broker's reply."""
        return self.background.run(self.call(call))

    def blocking_job(self, finding: Coroutine[Any, Any, StoredJob]) -> "BlockingJob":
        """Wait for `find_job`, `open_job` or `submit_rows`."""
        return BlockingJob(self.background.run(finding), self.background)


class BlockingJob:
    """A `StoredJob` whose methods block."""

    def __init__(self, job: StoredJob, background: Background) -> None:
        self._async, self._background, self.name = job, background, job.name

    status = blocking(StoredJob.status)
    cancel = blocking(StoredJob.cancel)
    delete = blocking(StoredJob.delete)

    def pages(self, order: Order, *, partial: bool) -> Iterator[list[FinishedRow]]:
        """As `StoredJob.pages`."""
        return self._background.iterate(self._async.pages(order, partial=partial))
