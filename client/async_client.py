"""The client for asyncio programs."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import timedelta
from itertools import count
from typing import Any, Self, Unpack

from promptmill.errors import JobError, UsageError
from promptmill.protocol import addresses, limits
from promptmill.protocol import messages as m
from promptmill.protocol.rows import Row

from .connection import Connection
from .encoding import ParamsLike, Prompts, encode_row, is_one_prompt, pair_up, row_seed
from .jobs import AsyncJob, stored_rows
from .live import LiveCall
from .options import CallOptions, RequestOptions, body_fields, check_options, check_seconds, check_text
from .outputs import RequestOutput, read_output
from .progress import Progress

_ENCODED_IN_PLACE = 16  # more prompts than this are encoded on a thread, to keep the loop free


class AsyncClient:
    """Joins the pool whose broker is at `address`. Use it as `async with AsyncClient(...) as client`.

    `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    A call fails once the broker has been silent for `connect_timeout` seconds.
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
        check_text("address", address)
        check_text("model", model)
        check_seconds("connect_timeout", connect_timeout)
        if seed is not None and not isinstance(seed, int):
            raise UsageError("seed: give a whole number")
        self.address = addresses.check(address or addresses.default_broker())
        self.model = model
        self._listen = listen if listen in ("auto", None) else addresses.check(listen or "")
        self._connect_timeout, self._seed = connect_timeout, seed
        self._row_numbers = count()
        self._opened: Connection | None = None

    def __repr__(self) -> str:
        return f"AsyncClient({self.address!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the live calls. Stored jobs go on."""
        await self._connection.close()

    @property
    def _connection(self) -> Connection:
        """Made at first use, since it belongs to the loop that is running then."""
        if self._opened is None:
            self._opened = Connection(self.address, self._listen, self._connect_timeout)
        return self._opened

    # Live calls

    async def as_completed(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[CallOptions],
    ) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each prompt's index and output, as they finish. Closing the iterator cancels the rest."""
        check_options(options, CallOptions)
        call, progress = self._new_call(options), progress_for(options)
        try:
            await self._feed(call, prompts, sampling_params, options)
            while (outputs := await call.next_outputs(progress.look_every_s)) is not None:
                for output in outputs:
                    yield output.ticket, read_output(output.ticket, output.body)
                progress.update(call.record.counts)
            progress.finish(call.record.counts)
        finally:
            call.close()
            progress.close()

    def _new_call(self, options: Mapping[str, Any]) -> LiveCall:
        model = options.get("model") or self.model
        return LiveCall(self._connection, model, options.get("priority", 0), options.get("timeout"))

    async def _feed(self, call: LiveCall, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> None:
        rows = self._live_rows(prompts, params, options)
        if is_one_prompt(prompts) or (isinstance(prompts, Sequence) and len(prompts) <= _ENCODED_IN_PLACE):
            call.add(list(rows), last=True)
        elif isinstance(prompts, Sized):
            call.add(await asyncio.to_thread(lambda: list(rows)), last=True)
        else:
            call.draw_from(rows)

    def _live_rows(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> Iterator[Row]:
        pairs, fields = pair_up(prompts, params), body_fields(options)
        if self._seed is None:
            return (encode_row(prompt, its_params, fields) for prompt, its_params in pairs)
        # Numbered across calls, so that the same prompts draw new samples the next time.
        seeds = (row_seed(self._seed, number) for number in self._row_numbers)
        return (encode_row(*pair, fields | {"seed": seed}) for pair, seed in zip(pairs, seeds, strict=False))

    # Stored jobs

    async def submit(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        name: str | None = None,
        metadata: Any = None,
        ttl: float | timedelta | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncJob:
        """Store a job and return it. The same name with the same content is the same job."""
        seed_of = None if self._seed is None else lambda index: row_seed(self._seed, index)
        rows = stored_rows(prompts, sampling_params, metadata, options, seed_of)
        return await self._submit_rows(rows, name, "submit", ttl, options.get("model"), options.get("priority", 0))

    async def open_job(
        self, name: str, *, ttl: float | timedelta | None = None, model: str | None = None, priority: int = 0
    ) -> AsyncJob:
        """The job of this name, made if need be, which any number of producers may add to until it is closed."""
        return await self._open(name, "open_job", ttl, model, priority)

    async def job(self, name: str) -> AsyncJob:
        check_text("name", name or "", limits.NAME_CHARS)
        return AsyncJob(self._connection, await self._connection.call(m.FindJob(name)), self._seed)

    async def jobs(self) -> list[AsyncJob]:
        """The stored jobs, oldest first."""
        return [AsyncJob(self._connection, job, self._seed) for job in (await self.status())["jobs"] if job["name"]]

    async def status(self) -> dict[str, Any]:
        """The pool's `workers` and `jobs`, as `promptmill status --json` prints them."""
        return dict(await self._connection.call(m.GetStatus()))

    async def _submit_rows(
        self,
        rows: Iterator[Row],
        name: str | None,
        origin: str,
        ttl: float | timedelta | None,
        model: str | None,
        priority: int,
    ) -> AsyncJob:
        job = await self._open(f"job-{uuid.uuid4().hex[:12]}" if name is None else name, origin, ttl, model, priority)
        try:
            await job._add_rows("submit", rows, must_match=True)
        except Exception:
            # Nobody could ever finish a job whose name they were not told.
            if name is None and self._connection.is_open:
                await job.delete()
            raise
        await job.close()
        return job

    async def _open(
        self, name: str, origin: str, ttl: float | timedelta | None, model: str | None, priority: int
    ) -> AsyncJob:
        check_text("name", name or "", limits.NAME_CHARS)
        check_options({"model": model, "priority": priority}, RequestOptions)
        ttl_s = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if ttl_s is not None and not (isinstance(ttl_s, int | float) and 0 < ttl_s < 1e12):
            raise UsageError("ttl: give a timedelta or a number of seconds, above 0")
        model = model or self.model
        status = await self._connection.call(m.OpenJob(uuid.uuid4().hex, name, model, priority, ttl_s, origin))
        if status["origin"] != origin:
            raise JobError(f"job {name!r} exists, and was made by {status['origin']}", "conflict")
        if model and status["model"] not in (model, None):
            raise JobError(f"job {name!r} exists, for the model {status['model']}", "conflict")
        return AsyncJob(self._connection, status, self._seed)


def progress_for(options: Mapping[str, Any]) -> Progress:
    return Progress(
        bar=bool(options.get("use_tqdm", True)),
        on_progress=options.get("on_progress"),
        interval_s=options.get("progress_interval", 30.0),
    )
