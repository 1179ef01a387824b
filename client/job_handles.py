"""`AsyncJob` and `Job`: a stored job as the library's users see it, in prompts and outputs."""

import functools
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, Unpack

from promptmill.errors import JobError, UsageError

from .jobs.encoding import ParamsLike, Prompts, rows_of, seeds_from
from .jobs.outputs import RequestOutput
from .jobs.stored import Order, StoredJob
from .options import RowOptions, check_options, check_text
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
    """A job in the broker's store. It lasts until it is deleted or expires, whatever becomes of this client."""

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
        """Store more rows, and return their indices. A repeated `key` adds nothing, and returns the first ones."""
        check_text("key", key)
        for name in options.keys() & {"model", "priority"}:
            raise UsageError(f"{name}: it is the job's, so give it to open_job")
        check_options(options, RowOptions)
        series = f"key {key}" if key else f"once {uuid.uuid4().hex}"
        rows = rows_of(prompts, params, options, seeds_from(self._seed, series), metadata)
        return [index for batch in await self._stored.load(rows, series=series, keep_keys=bool(key)) for index in batch]

    async def result(self, index: int, timeout: float | None = None) -> RequestOutput:
        """One row's output, waiting for it if need be."""
        if row := await self._stored.row(index, timeout):
            return row.as_output(self.name)
        raise JobError(f"job {self.name!r} has no row {index}", "not_found")

    async def results(
        self, order: Order = "input", timeout: float | None = None, *, after: int | None = None, partial: bool = False
    ) -> AsyncIterator[RequestOutput]:
        """Every output, waiting for each as needed; with `partial`, only those that there are now.

        In "finished" order, `after` continues from an output's `cursor`.
        """
        async for page in self._stored.pages(order, timeout, after, partial=partial):
            for row in page:
                yield row.as_output(self.name)


class Job:
    """A job in the broker's store. It lasts until it is deleted or expires, whatever becomes of this client."""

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
        """Every output, waiting for each as needed; with `partial`, only those that there are now.

        In "finished" order, `after` continues from an output's `cursor`.
        """
        pages = self._background.iterate(self._stored.pages(order, timeout, after, partial=partial))
        return (row.as_output(self.name) for page in pages for row in page)
