"""Stored jobs, as producers and readers see them."""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Literal, Unpack

from promptmill.errors import JobError, UsageError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import unpack
from promptmill.protocol.origins import FROM_FILES, FileRow, Origin
from promptmill.protocol.rows import Row, row_size

from ..options import RowOptions, check_options, check_seconds, check_text
from ..transport.connection import Connection
from .encoding import ParamsLike, Prompts, rows_of, seeds_from
from .outputs import RequestOutput, read_output

Order = Literal["input", "finished"]
_LAST = b"."  # ends the digest of the last batch of an `add`


class AsyncJob:
    """A job in the broker's store. It lasts until it is deleted or expires, whatever becomes of this client."""

    def __init__(self, connection: Connection, status: Mapping[str, Any], seed: int | None = None) -> None:
        self._connection, self._seed = connection, seed
        self._id: str = status["id"]
        self._origin: Origin = status["origin"]
        self.name: str = status["name"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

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
        name = f"key {key}" if key else f"once {uuid.uuid4().hex}"
        rows = rows_of(prompts, params, options, seeds_from(self._seed, name), metadata)
        return [
            index
            for indices in await self._add_rows(name, rows, must_match=False, keep_key=bool(key))
            for index in indices
        ]

    async def close(self) -> None:
        """No more rows will come, so the job can finish."""
        await self._connection.call(m.CloseJob(self._id))

    async def status(self) -> dict[str, Any]:
        return dict(await self._connection.call(m.GetJob(self._id)))

    async def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait until it is finished, cancelled or stopped. Returns its status."""
        check_seconds("timeout", timeout)
        return dict(await self._ask(m.GetJob(self._id, wait=True), _deadline(timeout)))

    async def cancel(self) -> None:
        """Stop it. The rows that have finished stay, and `retry` resumes it."""
        await self._connection.call(m.CancelJob(self._id))

    async def retry(self) -> int:
        """Run the failed rows again, and resume a job that was cancelled or stopped. Returns how many failed rows."""
        retried = await self._retry([])
        async for failed in self._failed():
            retried += await self._retry([(index, None) for index in failed])
        return retried

    async def delete(self) -> None:
        await self._connection.call(m.DeleteJob(self._id))

    async def trim(self, cursor: int) -> None:
        """Free every row whose cursor is at most this one."""
        while await self._connection.call(m.TrimJob(self._id, _check_position("cursor", cursor))):
            pass

    async def result(self, index: int, timeout: float | None = None) -> RequestOutput:
        check_seconds("timeout", timeout)
        read = m.ReadRows(self._id, "input", _check_position("index", index), 1, wait=True)
        rows, _ = await self._ask(read, _deadline(timeout))
        if not rows:
            raise JobError(f"job {self.name!r} has no row {index}", "not_found")
        return self._read(rows[0])

    async def results(
        self, order: Order = "input", timeout: float | None = None, *, after: int | None = None, partial: bool = False
    ) -> AsyncIterator[RequestOutput]:
        """Every output, waiting for each as needed; with `partial`, only those that there are now.

        In "finished" order, `after` continues from an output's `cursor`.
        """
        async for page in self._pages(order, timeout, after, partial):
            for row in page:
                yield self._read(row)

    async def _pages(
        self, order: Order, timeout: float | None, after: int | None, partial: bool
    ) -> AsyncGenerator[list[Any], None]:
        check_seconds("timeout", timeout)
        if order not in ("input", "finished"):
            raise UsageError(f"order: {order!r} is neither 'input' nor 'finished'")
        if after is not None and order != "finished":
            raise UsageError("after: a cursor needs order='finished'")
        start = 0 if after is None else _check_position("after", after) + 1
        deadline = _deadline(timeout)
        while start is not None:
            rows, start = await self._ask(m.ReadRows(self._id, order, start, 1024, wait=not partial), deadline)
            yield rows

    def _read(self, row: list[Any]) -> RequestOutput:
        """A row of a file has its columns for metadata."""
        index, cursor, body, metadata = row
        file_row = FileRow(*unpack(metadata)) if self._origin in FROM_FILES else None
        if self._origin == "http" or (file_row and "openai_batch" in file_row.keys):
            raise JobError(
                f"job {self.name!r} is an OpenAI batch: `promptmill results` writes its lines", "unsupported"
            )
        output: RequestOutput = read_output(index, body, cursor, metadata)
        if file_row:
            output.metadata = json.loads(file_row.input)
        return output

    async def _ask(self, call: m.Call, deadline: float | None) -> Any:
        # Even with no time left, what is ready gets a moment to arrive.
        return await self._connection.call(call, deadline and max(0.1, deadline - time.monotonic()))

    async def _add_rows(
        self, name: str, rows: Iterator[Row], *, must_match: bool, keep_key: bool = True
    ) -> list[range]:
        """Store rows in batches whose keys come from `name`, so that doing it again adds nothing."""
        batches = limits.batches(rows, row_size)
        added: list[range] = []
        batch = await asyncio.to_thread(next, batches, None) or []
        while True:
            following = await asyncio.to_thread(next, batches, None) or []
            digest = digest_of(batch) + (b"+" if following else _LAST)
            call = m.AddRows(self._id, f"{name} {len(added)}", digest, batch, bool(following or added), keep_key)
            first, count, stored = await self._connection.call(call)
            if must_match and stored != digest:
                raise JobError(f"job {self.name!r} exists, with other prompts or parameters", "conflict")
            added.append(range(first, first + count))
            if stored.endswith(_LAST):
                return added
            batch = following

    async def _failed(self) -> AsyncGenerator[list[int], None]:
        start = 0
        while failed := await self._connection.call(m.ListFailed(self._id, start)):
            yield failed
            start = failed[-1] + 1

    async def _retry(self, rows: list[tuple[int, Row | None]]) -> int:
        return int(await self._connection.call(m.RetryRows(self._id, rows)))


def digest_of(rows: list[Row]) -> bytes:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row.body)
        digest.update(row.metadata)
    return digest.digest()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _check_position(name: str, value: object) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < limits.JOB_ROWS:
        raise UsageError(f"{name}: give a whole number from 0")
    return int(value)
