"""The client for blocking programs: a thin layer over `AsyncClient`."""

import atexit
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, Unpack

from promptmill.errors import PromptmillError, UsageError
from promptmill.protocol.messages import Call

from .async_client import AsyncClient, progress_for
from .background import Background
from .encoding import ParamsLike, Prompts
from .jobs import AsyncJob, Order, read_row
from .options import CallOptions, ChatOptions, RequestOptions, check_options
from .outputs import RequestOutput, read_output

Conversation = Sequence[Mapping[str, Any]]


class Client:
    """Joins the pool whose broker is at `address`. It may be used from any thread, and inside an event loop.

    `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    A call fails once the broker has been silent for `connect_timeout` seconds.
    With a `seed`, each row that has none gets its own, derived from it.
    """

    def __init__(
        self,
        address: str | None = None,
        model: str | None = None,
        *,
        listen: str | None = "auto",
        connect_timeout: float = 60.0,
        seed: int | None = None,
    ) -> None:
        self._async = AsyncClient(address, model, listen=listen, connect_timeout=connect_timeout, seed=seed)
        self.address, self.model = self._async.address, model
        self._background = Background()
        self._run = self._background.run
        atexit.register(self.close)
        self._connection = self._background.call(lambda: self._async._connection)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, model={self.model!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the live calls. Stored jobs go on."""
        atexit.unregister(self.close)
        if self._background.is_usable:
            self._run(self._async.close())
            self._background.stop()

    # Live calls

    def generate(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[CallOptions],
    ) -> list[RequestOutput]:
        """An output for each prompt, in input order. A bad prompt fails only its own."""
        check_options(options, CallOptions)
        return _in_order(self._outputs(prompts, sampling_params, options))

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or many."""
        check_options(options, ChatOptions)
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            raise UsageError("messages: give a list of messages, or a list of such lists")
        given: list[Any] = list(messages)
        conversations = [given] if given and isinstance(given[0], Mapping) else given
        return _in_order(self._outputs([{"messages": turns} for turns in conversations], sampling_params, options))

    def as_completed(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[CallOptions],
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Each prompt's index and output, as they finish. Leaving the loop cancels the rest.

        A lazy or endless iterable is read as there is room, on another thread.
        """
        check_options(options, CallOptions)
        return ((output.index, output) for output in self._outputs(prompts, sampling_params, options))

    def _outputs(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> Iterator[RequestOutput]:
        call, progress = self._async._new_call(options), progress_for(options)
        try:
            self._run(self._async._feed(call, prompts, params, options))
            while (outputs := self._run(call.next_outputs(progress.look_every_s))) is not None:
                for output in outputs:
                    yield read_output(output.ticket, output.body)
                progress.update(call.record.counts)
            progress.finish(call.record.counts)
        finally:
            self._background.call_soon(call.close)
            progress.close()

    # Stored jobs

    def submit(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        name: str | None = None,
        metadata: Any = None,
        ttl: float | timedelta | None = None,
        **options: Unpack[RequestOptions],
    ) -> "Job":
        """Store a job and return it. The same name with the same content is the same job."""
        return self._job(self._run(self._async.submit(prompts, sampling_params, name, metadata, ttl, **options)))

    def open_job(
        self, name: str, *, ttl: float | timedelta | None = None, model: str | None = None, priority: int = 0
    ) -> "Job":
        """The job of this name, made if need be, which any number of producers may add to until it is closed."""
        return self._job(self._run(self._async.open_job(name, ttl=ttl, model=model, priority=priority)))

    def job(self, name: str) -> "Job":
        return self._job(self._run(self._async.job(name)))

    def jobs(self) -> list["Job"]:
        """The stored jobs, oldest first."""
        return [self._job(job) for job in self._run(self._async.jobs())]

    def status(self) -> dict[str, Any]:
        """The pool's `workers` and `jobs`, as `promptmill status --json` prints them."""
        return self._run(self._async.status())

    def _call(self, call: Call) -> Any:
        return self._run(self._connection.call(call))

    def _fail(self, error: PromptmillError) -> None:
        """For whoever started the pool, when it stops."""
        self._background.call_soon(lambda: self._connection.fail(error))

    def _job(self, job: AsyncJob) -> "Job":
        return Job(job, self._background)


class Job:
    """A job in the broker's store. It lasts until it is deleted or expires, whatever becomes of this client."""

    def __init__(self, job: AsyncJob, background: Background) -> None:
        self._async, self._background, self._run = job, background, background.run
        self.name = job.name

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    def add(
        self,
        prompts: Prompts,
        params: ParamsLike | Iterable[ParamsLike] = None,
        key: str | None = None,
        metadata: Any = None,
        **options: Unpack[RequestOptions],
    ) -> list[int]:
        """Store more rows, and return their indices. A repeated `key` adds nothing, and returns the first ones."""
        return self._run(self._async.add(prompts, params, key, metadata, **options))

    def close(self) -> None:
        """No more rows will come, so the job can finish."""
        self._run(self._async.close())

    def status(self) -> dict[str, Any]:
        return self._run(self._async.status())

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait until it is finished, cancelled or stopped. Returns its status."""
        return self._run(self._async.wait(timeout))

    def cancel(self) -> None:
        """Stop it. The rows that have finished stay, and `retry` resumes it."""
        self._run(self._async.cancel())

    def retry(self) -> int:
        """Run the failed rows again, and resume a job that was cancelled or stopped. Returns how many failed rows."""
        return self._run(self._async.retry())

    def delete(self) -> None:
        self._run(self._async.delete())

    def trim(self, cursor: int) -> None:
        """Free every row whose cursor is at most this one."""
        self._run(self._async.trim(cursor))

    def result(self, index: int, timeout: float | None = None) -> RequestOutput:
        return self._run(self._async.result(index, timeout))

    def results(
        self, order: Order = "input", timeout: float | None = None, *, after: int | None = None, partial: bool = False
    ) -> Iterator[RequestOutput]:
        """Every output, waiting for each as needed; with `partial`, only those that there are now.

        In "finished" order, `after` continues from an output's `cursor`.
        """
        for page in self._background.iterate(self._async._pages(order, timeout, after, partial)):
            yield from map(read_row, page)


def _in_order(outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    return sorted(outputs, key=lambda output: output.index)
