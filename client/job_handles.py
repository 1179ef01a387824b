"""`AsyncJob` and `Job`: a stored job as the library's users see it, in prompts and outputs."""

import functools
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, Unpack

from promptmill.errors import JobError, UsageError

from .call_options import RowOptions, check_options, check_text
from .jobs.encoding import ParamsLike, Prompts, rows_of, seeds_from
from .jobs.outputs import RequestOutput
from .jobs.stored import Order, StoredJob
from .transport.background_loop import Background, P, T, blocking


def _passed_on(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """A method of `StoredJob` that is public as it is."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self._stored, *args, **kwargs)

    return call


class AsyncJob:
    """A job in the pool's store, as `AsyncClient.submit`, `open_job`, `job` and `jobs` return it.

    It lasts until it is deleted or expires, whatever becomes of this client. Its attribute `name` finds it again.
    """

    def __init__(self, job: StoredJob, seed: int | None) -> None:
        self._stored, self._seed, self.name = job, seed, job.name

    def __repr__(self) -> str:
        return f"AsyncJob({self.name!r})"

    close = _passed_on(StoredJob.close)
    status = _passed_on(StoredJob.status)
    wait = _passed_on(StoredJob.wait)
    cancel = _passed_on(StoredJob.cancel)
    retry = _passed_on(StoredJob.retry)
    delete = _passed_on(StoredJob.delete)
    trim = _passed_on(StoredJob.trim)

    async def add(
        self,
        prompts: Prompts,
        params: ParamsLike | Iterable[ParamsLike] = None,
        key: str | None = None,
        metadata: Any = None,
        **options: Unpack[RowOptions],
    ) -> list[int]:
        """Store more rows in an open job, and return their indices.

        - `prompts` and `params` are as in `Client.generate`.
        - `key` makes the call safe to repeat. A key that the job has seen adds nothing, and returns the first call's
          indices.
        - `metadata` comes back on the outputs. Give a value for each prompt, or one dict or string for all. A lone
          prompt that is not in a list gets it whole.

        The `options` are `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs` and `mm_processor_kwargs`,
        which `Client.generate` explains. Raises a `JobError` if the job is closed or cancelled.
        """
        check_text("key", key)
        for name in options.keys() & {"model", "priority"}:
            raise UsageError(f"{name}: it is the job's, so give it to open_job")
        check_options(options, RowOptions)
        series = f"key {key}" if key else f"once {uuid.uuid4().hex}"
        rows = rows_of(prompts, params, options, seeds_from(self._seed, series), metadata)
        return [index for batch in await self._stored.load(rows, series=series, keep_keys=bool(key)) for index in batch]

    async def result(self, index: int, timeout: float | None = None) -> RequestOutput:
        """Return the output of the row with this index, waiting for it if need be.

        Raises a `WaitTimeoutError` after `timeout` seconds, and a `JobError` if the row was trimmed or the job is over
        without it. In an open job, it also waits for a row that has yet to be added.
        """
        if row := await self._stored.row(index, timeout):
            return row.as_output(self.name)
        raise JobError(f"job {self.name!r} has no row {index}", "not_found")

    async def results(
        self, order: Order = "input", timeout: float | None = None, *, after: int | None = None, partial: bool = False
    ) -> AsyncIterator[RequestOutput]:
        """Iterate over the job's outputs, waiting for each as needed.

        - `order` is "input", or "finished" to get each as soon as it is there. Either goes on until the job is closed
          and done.
        - `timeout` is the seconds for the whole iteration, after which it raises a `WaitTimeoutError`. The job goes on.
        - `after` is the `cursor` of an output, to go on from there in any process. It needs the "finished" order.
        - `partial=True` gives only the outputs that there are now, and does not wait.

        A row that failed has `error` set. Raises a `JobError` if the job has been deleted or has stopped, or in the
        "input" order if its rows have been trimmed.
        """
        async for page in self._stored.pages(order, timeout, after, partial=partial):
            for row in page:
                yield row.as_output(self.name)


class Job:
    """A job in the pool's store, as `Client.submit`, `open_job`, `job` and `jobs` return it.

    It lasts until it is deleted or expires, whatever becomes of this client. Its attribute `name` finds it again.
    """

    def __init__(self, job: StoredJob, seed: int | None, background: Background) -> None:
        self._stored, self._async, self._background, self.name = job, AsyncJob(job, seed), background, job.name

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    add = blocking(AsyncJob.add)
    close = blocking(AsyncJob.close)
    status = blocking(AsyncJob.status)
    wait = blocking(AsyncJob.wait)
    cancel = blocking(AsyncJob.cancel)
    retry = blocking(AsyncJob.retry)
    delete = blocking(AsyncJob.delete)
    trim = blocking(AsyncJob.trim)
    result = blocking(AsyncJob.result)

    def results(
        self, order: Order = "input", timeout: float | None = None, *, after: int | None = None, partial: bool = False
    ) -> Iterator[RequestOutput]:
        pages = self._background.iterate(self._stored.pages(order, timeout, after, partial=partial))
        return (row.as_output(self.name) for page in pages for row in page)

    results.__doc__ = AsyncJob.results.__doc__
