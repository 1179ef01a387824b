"""What every client is built on: the library's two, `run`, the commands and the gateway. It is not public."""

import asyncio
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from promptmill.errors import JobError, PromptmillError, UsageError, WaitTimeoutError
from promptmill.protocol import addresses, keys, limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer, aborted_answer
from promptmill.protocol.deltas import Reading
from promptmill.protocol.job_creator import Origin
from promptmill.protocol.rows import Row

from .cache.answer_cache import cache_folder
from .cache.calls import ClientCache, ReusingCall
from .cache.drawn_samples import DrawnSamples
from .cache.keys import AnswerKeys
from .call_options import RequestOptions, check_options, check_seconds, check_text
from .jobs.encoding import Prompt, Prompts, is_one_prompt, rows_of
from .jobs.live import LiveCall
from .jobs.outputs import RequestOutput
from .jobs.stored import StoredJob
from .transport.call_gate import Line
from .transport.connection import Connection

T = TypeVar("T")
Ttl = float | timedelta | None


class ClientCore:
    """One connection to a broker, and the ways to start live and stored jobs on it. See `Client` for the arguments."""

    def __init__(
        self,
        address: str | None = None,
        model: str | None = None,
        key: keys.KeyLike | None = None,
        listen: str | None = "auto",
        connect_timeout: float | None = 60.0,
        seed: int | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        check_text("address", address)
        check_text("model", model)
        check_seconds("connect_timeout", connect_timeout)
        if seed is not None and not isinstance(seed, int):
            raise UsageError("seed: give a whole number")
        self.address, self.model = addresses.check(address or addresses.default_broker()), model
        key = keys.default_key(self.address) if key is None else key
        self.key = None if key is None else keys.read(key, "client", "admin")
        self._listen = listen if listen in ("auto", None) else addresses.check(listen or "")
        self.connect_timeout, self.seed = math.inf if connect_timeout is None else connect_timeout, seed
        self.own_tenant = self.key.tenant if self.key else keys.ADMIN
        folder = cache_folder("cache", cache)
        self._keys, self.drawn = AnswerKeys(self.own_tenant, seed, uuid.uuid4().hex), DrawnSamples()
        self.cache = ClientCache(folder, self._keys, self.drawn) if folder else None
        self.request_ids: dict[LiveCall, str] = {}  # of the single requests that are running
        self.trust_remote_code = False  # for loading the model's tokenizer in this process
        self._connection: Connection | None = None

    @property
    def connection(self) -> Connection:
        """It is made at first use, since it belongs to the loop that is running then."""
        if self._connection is None:
            self._connection = Connection(self.address, self.key, self._listen, self.connect_timeout)
        return self._connection

    @property
    def error(self) -> PromptmillError | None:
        """Set once the client is closed, and while it has given up on the broker."""
        return (self._connection.error or self._connection.absence) if self._connection else None

    async def aclose(self) -> None:
        """Cancels the live calls. Stored jobs go on."""
        await self.connection.close()
        if self.cache:
            self.cache.folder.close()

    async def call(self, call: m.Call, timeout_s: float | None = None) -> Any:
        """The broker's reply. Every call about a stored job comes through here."""
        return await self.connection.call(call, timeout_s)

    async def status(self) -> dict[str, Any]:
        """The whole pool's, as far as this client's key may see it."""
        return dict(await self.call(m.GetStatus()))

    async def overview(self, timeout_s: float | None = None) -> dict[str, Any]:
        """The status with its jobs in sum. Whatever polls the pool asks for this, since `status` lists every job."""
        return dict(await self.call(m.GetOverview(), timeout_s))

    # Live jobs

    def live_call(self, options: Mapping[str, Any]) -> LiveCall:
        """A live job that has no rows yet."""
        model = options.get("model") or self.model
        return LiveCall(self.connection, model, options.get("priority") or 0, options.get("timeout"))

    def call_of_prompts(
        self, prompts: Prompts, params: Any, options: Mapping[str, Any]
    ) -> tuple[LiveCall, Iterator[Row]]:
        """A live job, which uses this client's cache if it has one, and the rows to feed it."""
        if not (self.cache and options.get("cache", True)):
            return self.live_call(options), self.live_rows(prompts, params, options)
        model, priority = options.get("model") or self.model, options.get("priority") or 0
        call = ReusingCall(self.connection, model, priority, options.get("timeout"), self.cache)
        return call, rows_of(prompts, params, options)  # the call derives their seeds from their keys

    def live_rows(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> Iterator[Row]:
        """The prompts as rows, each with a seed for its next sample if this client has a seed."""
        return self._seeded_rows(rows_of(prompts, params, options), self.drawn, options)

    def _seeded_rows(self, rows: Iterator[Row], drawn: DrawnSamples, options: Mapping[str, Any]) -> Iterator[Row]:
        model = options.get("model") or self.model
        return rows if self.seed is None else (drawn.seeded(self._keys, model, row) for row in rows)

    async def one_request(
        self,
        prompt: Prompt,
        params: Any,
        request_id: str,
        rank: int | None,
        options: Mapping[str, Any],
        to_output: Callable[[Answer, bool], T],
    ) -> AsyncGenerator[T, None]:
        """An output each time that the answer has grown. `to_output` gets the answer, and whether it is whole.

        A second generator around this one would add to what the garbage collector has to visit for each waiting call.
        """
        if not is_one_prompt(prompt):
            raise UsageError("prompt: give one prompt")
        if rank is not None and not (isinstance(rank, int) and 0 <= rank < 2**63):
            raise UsageError("data_parallel_rank: give a whole number from 0")
        [row] = self.live_rows(prompt, params, options)
        gate, timeout_s, began_at = self.connection.gate, options.get("timeout"), time.monotonic()
        line = Line(options.get("model") or self.model, options.get("priority") or 0, rank)
        try:
            async with asyncio.timeout(timeout_s):
                may_go = await gate.enter(line, request_id)
        except TimeoutError:
            raise WaitTimeoutError(f"the request had not started after {timeout_s:g} s") from None
        if not may_go:
            yield to_output(aborted_answer(), True)
            return
        call = self.live_call(options)
        call.has_waited(time.monotonic() - began_at)
        call.when_ended(partial(gate.leave, line))
        call.record.rank, self.request_ids[call] = rank, request_id
        try:
            async for answer, is_whole in call.parts(row):
                yield to_output(answer, is_whole)
        finally:
            del self.request_ids[call]
            call.close()

    def stream(
        self, prompt: Prompt, params: Any, request_id: str, kind: str, rank: int | None, options: Mapping[str, Any]
    ) -> AsyncGenerator[RequestOutput, None]:
        """One request's outputs as it runs. `kind` is the name of a `RequestOutputKind`."""
        reading = Reading() if kind == "DELTA" else None
        to_output = partial(_streamed_output, request_id, options.get("prompt_text"), reading)
        own = {**options, "stream": kind != "FINAL_ONLY"}
        return self.one_request(prompt, params, request_id, rank, own, to_output)

    # Stored jobs

    async def find_job(self, name: str) -> StoredJob:
        """Raises a JobError if there is none of this name."""
        check_text("name", name or "", limits.NAME_CHARS)
        return StoredJob(self.call, await self.call(m.FindJob(name)))

    async def job_with_id(self, job_id: str) -> StoredJob:
        """An id is unique in the pool, and a name only within its tenant."""
        return StoredJob(self.call, await self.call(m.GetJob(job_id)))

    async def jobs(self) -> list[StoredJob]:
        """The stored jobs, oldest first, and then the runs."""
        return [StoredJob(self.call, job) for job in (await self.status())["jobs"] if job["name"]]

    async def search_jobs(
        self, words: str, state: m.ListedState | None, offset: int, limit: int
    ) -> tuple[list[StoredJob], int]:
        """A page of the jobs whose names have all these words, and how many there are in all."""
        found = await self.call(m.ListJobs(words, state, offset, limit))
        return [StoredJob(self.call, job) for job in found["jobs"]], found["matches"]

    async def open_job(
        self,
        name: str,
        origin: Origin,
        ttl: Ttl = None,
        model: str | None = None,
        priority: int = 0,
    ) -> StoredJob:
        """The job of this name, made if need be."""
        check_text("name", name or "", limits.NAME_CHARS)
        check_options({"model": model, "priority": priority}, RequestOptions)
        ttl_s = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if ttl_s is not None and not (isinstance(ttl_s, int | float) and 0 < ttl_s < 1e12):
            raise UsageError("ttl: give a timedelta or a number of seconds, above 0")
        model = model or self.model
        status = await self.call(m.OpenJob(uuid.uuid4().hex, name, model, priority, ttl_s, origin))
        if status["origin"] != origin:
            raise JobError(f"job {name!r} exists, and was made by {status['origin']}", "conflict")
        if model and status["model"] not in (model, None):
            raise JobError(f"job {name!r} exists, for the model {status['model']}", "conflict")
        return StoredJob(self.call, status)

    async def submit_prompts(
        self, prompts: Prompts, params: Any, name: str | None, metadata: Any, ttl: Ttl, options: Mapping[str, Any]
    ) -> StoredJob:
        """`submit_rows`, for a caller's prompts."""
        check_options(options, RequestOptions)
        # A job counts its own rows alone, so that submitting it again gives the same job.
        rows = self._seeded_rows(rows_of(prompts, params, options, metadata=metadata), DrawnSamples(), options)
        return await self.submit_rows(rows, name, "submit", ttl, options.get("model"), options.get("priority") or 0)

    async def submit_rows(
        self, rows: Iterator[Row], name: str | None, origin: Origin, ttl: Ttl, model: str | None, priority: int
    ) -> StoredJob:
        """A closed job that has exactly these rows."""
        own_name = f"job-{uuid.uuid4().hex[:12]}" if name is None else name
        job = await self.open_job(own_name, origin, ttl, model, priority)
        try:
            await job.load(rows, series="submit", must_match=True)
        except (Exception, asyncio.CancelledError):
            # Nobody could ever finish a job whose name they were not told.
            if name is None and self.connection.is_open:
                await job.delete()
            raise
        await job.close()
        return job


def _streamed_output(
    request_id: str, prompt_text: str | None, reading: Reading | None, answer: Answer, is_whole: bool
) -> RequestOutput:
    """With a `reading`, it has only what is new. Raises the error of a request that has failed."""
    # A new `Reading` copies the whole answer, which goes on growing.
    output = RequestOutput(0, (reading or Reading()).news(answer))
    output.request_id, output.finished = request_id, is_whole
    output.prompt = prompt_text or output.prompt
    if output.error:
        raise output.error
    return output
