"""The client for asyncio programs."""

import asyncio
import math
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import aclosing
from datetime import timedelta
from typing import Any, Self, Unpack

from promptmill.errors import JobError, PoolError, PromptmillError, UsageError
from promptmill.protocol import addresses, keys, limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer
from promptmill.protocol.deltas import Reading
from promptmill.protocol.keys import KeyLike
from promptmill.protocol.origins import Origin
from promptmill.protocol.params import PoolingParams
from promptmill.protocol.rows import Row

from .controls import Controls
from .jobs.encoding import ParamsLike, Prompt, Prompts, head_start, is_one_prompt, rows_of, seeds_from
from .jobs.live import LiveCall
from .jobs.outputs import PoolingRequestOutput, RequestOutput, read_output
from .jobs.stored import AsyncJob
from .options import CallOptions, RequestOptions, StreamOptions, check_options, check_seconds, check_text
from .progress import Progress
from .transport.connection import Connection

_ENCODED_IN_PLACE = 16  # more prompts than this are encoded on a thread, to keep the loop free


class AsyncClient(Controls):
    """Joins the pool whose broker is at `address`. Use it as `async with AsyncClient(...) as client`.

    `key` is a file from `promptmill keys`, and defaults to $PROMPTMILL_KEY.
    `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    A call fails once the broker has been silent for `connect_timeout` seconds.
    """

    def __init__(
        self,
        address: str | None = None,
        model: str | None = None,
        key: KeyLike | None = None,
        listen: str | None = "auto",
        connect_timeout: float | None = 60.0,
        *,
        seed: int | None = None,
    ) -> None:
        check_text("address", address)
        check_text("model", model)
        check_seconds("connect_timeout", connect_timeout)
        if seed is not None and not isinstance(seed, int):
            raise UsageError("seed: give a whole number")
        self.address = addresses.check(address or addresses.default_broker())
        self.model = model
        key = keys.default_key(self.address) if key is None else key
        self._key = None if key is None else keys.read(key, "client", "admin")
        self._listen = listen if listen in ("auto", None) else addresses.check(listen or "")
        self._connect_timeout, self._seed = math.inf if connect_timeout is None else connect_timeout, seed
        self._seeds = seeds_from(seed)  # one series for all calls, so the same prompts draw new samples each time
        self._requests: dict[LiveCall, str] = {}
        self._tokenizers: dict[str | None, Any] = {}
        self._trust_remote_code = False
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
            self._opened = Connection(self.address, self._key, self._listen, self._connect_timeout)
        return self._opened

    # vLLM's EngineClient

    @property
    def errored(self) -> bool:
        """Whether it is closed, or has given up on the broker."""
        return bool(self._opened and (self._opened.error or self._opened.absence))

    is_stopped = errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def dead_error(self) -> PromptmillError:
        return (self._opened and (self._opened.error or self._opened.absence)) or PoolError("the pool has stopped")

    def generate(
        self,
        prompt: Prompt,
        sampling_params: ParamsLike,
        request_id: str,
        *,
        prompt_text: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
        data_parallel_rank: int | None = None,
        **options: Unpack[StreamOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """One request's outputs as it runs: cumulative, unless `output_kind` says otherwise. Raises if it fails."""
        check_options(options, StreamOptions)
        own = {**options, "trace_headers": trace_headers, "prompt_text": prompt_text}
        return self._generate(
            prompt, sampling_params, request_id, _output_kind(sampling_params), data_parallel_rank, own
        )

    async def _generate(
        self, prompt: Prompt, params: Any, request_id: str, kind: str, rank: int | None, options: Mapping[str, Any]
    ) -> AsyncGenerator[RequestOutput, None]:
        reading = Reading()
        own = {**options, "stream": kind != "FINAL_ONLY"}
        async with aclosing(self._one(prompt, params, request_id, rank, own)) as answers:
            async for answer, finished in answers:
                # A new `Reading` copies the answer, which goes on growing.
                output = RequestOutput(0, (reading if kind == "DELTA" else Reading()).news(answer))
                output.request_id, output.finished = request_id, finished
                output.prompt = options.get("prompt_text") or output.prompt
                if output.error:
                    raise output.error
                yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | Any,
        request_id: str,
        lora_request: Any = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int | None = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        prompt_text: str | None = None,  # a pooling output has no prompt to put it in
        data_parallel_rank: int | None = None,
        truncate_prompt_tokens: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        options = StreamOptions(
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
            truncate_prompt_tokens=truncate_prompt_tokens,
            model=model,
            timeout=timeout,
        )
        check_options(options, StreamOptions)
        own = {**options, "task": "encode", "trace_headers": trace_headers}
        async with aclosing(self._one(prompt, pooling_params, request_id, data_parallel_rank, own)) as answers:
            async for answer, _ in answers:
                output = PoolingRequestOutput(0, answer)
                output.request_id = request_id
                if output.error:
                    raise output.error
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """These finish with the tokens that they have."""
        wanted = {request_id} if isinstance(request_id, str) else set(request_id)
        for call in [call for call, its_id in self._requests.items() if its_id in wanted]:
            call.abort([0])

    async def get_tokenizer(self, *, model: str | None = None) -> Any:
        """The model's tokenizer, loaded in this process by transformers."""
        if model not in self._tokenizers:
            info = await self.model_info(model=model)
            self._tokenizers[model] = await asyncio.to_thread(_load_tokenizer, info, self._trust_remote_code)
        return self._tokenizers[model]

    async def _one(
        self, prompt: Prompt, params: Any, request_id: str, rank: int | None, options: Mapping[str, Any]
    ) -> AsyncGenerator[tuple[Answer, bool], None]:
        if not is_one_prompt(prompt):
            raise UsageError("prompt: give one prompt")
        if rank is not None and not (isinstance(rank, int) and 0 <= rank < 2**63):
            raise UsageError("data_parallel_rank: give a whole number from 0")
        [row] = self._live_rows(prompt, params, options)
        call = self._new_call(options)
        call.record.rank, self._requests[call] = rank, request_id
        try:
            async for part in call.parts(row):
                yield part
        finally:
            del self._requests[call]
            call.close()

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
        return LiveCall(self._connection, model, options.get("priority") or 0, options.get("timeout"))

    async def _feed(self, call: LiveCall, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> None:
        rows = self._live_rows(prompts, params, options)
        if is_one_prompt(prompts) or (isinstance(prompts, Sequence) and len(prompts) <= _ENCODED_IN_PLACE):
            # A caller's generator may block, or call this client.
            is_lazy = isinstance(params, Iterator)
            call.add(await asyncio.to_thread(lambda: list(rows)) if is_lazy else list(rows), last=True)
        elif isinstance(prompts, Sized):
            head, rest = await asyncio.to_thread(head_start, rows, len(prompts))
            if head:
                call.add(head)
            call.add(await asyncio.to_thread(lambda: list(rest)), last=True)
        else:
            call.draw_from(rows)

    def _live_rows(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> Iterator[Row]:
        return rows_of(prompts, params, options, self._seeds)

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
        check_options(options, RequestOptions)
        rows = rows_of(prompts, sampling_params, options, seeds_from(self._seed), metadata)
        return await self._submit_rows(rows, name, "submit", ttl, options.get("model"), options.get("priority") or 0)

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

    async def _submit_rows(
        self,
        rows: Iterator[Row],
        name: str | None,
        origin: Origin,
        ttl: float | timedelta | None,
        model: str | None,
        priority: int,
    ) -> AsyncJob:
        job = await self._open(f"job-{uuid.uuid4().hex[:12]}" if name is None else name, origin, ttl, model, priority)
        try:
            await job._add_rows("submit", rows, must_match=True)
        except (Exception, asyncio.CancelledError):
            # Nobody could ever finish a job whose name they were not told.
            if name is None and self._connection.is_open:
                await job.delete()
            raise
        await job.close()
        return job

    async def _open(
        self,
        name: str,
        origin: Origin,
        ttl: float | timedelta | None,
        model: str | None,
        priority: int,
        weights: str | None = None,
    ) -> AsyncJob:
        check_text("name", name or "", limits.NAME_CHARS)
        check_options({"model": model, "priority": priority}, RequestOptions)
        ttl_s = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if ttl_s is not None and not (isinstance(ttl_s, int | float) and 0 < ttl_s < 1e12):
            raise UsageError("ttl: give a timedelta or a number of seconds, above 0")
        model = model or self.model
        status = await self._connection.call(m.OpenJob(uuid.uuid4().hex, name, model, priority, ttl_s, origin, weights))
        if status["origin"] != origin:
            raise JobError(f"job {name!r} exists, and was made by {status['origin']}", "conflict")
        if model and status["model"] not in (model, None):
            raise JobError(f"job {name!r} exists, for the model {status['model']}", "conflict")
        return AsyncJob(self._connection, status, self._seed)


def _output_kind(params: Any) -> str:
    """By name, so that vLLM's enumeration serves as well as ours."""
    kind = params.get("output_kind") if isinstance(params, Mapping) else getattr(params, "output_kind", None)
    name = str(getattr(kind, "name", kind or "CUMULATIVE"))
    if name not in ("CUMULATIVE", "DELTA", "FINAL_ONLY"):
        raise UsageError("output_kind: give a RequestOutputKind")
    return name


def _load_tokenizer(info: Mapping[str, Any], trust_remote_code: bool) -> Any:
    if info["tokenizer"] is None:
        raise UsageError(f"{info['name']} has no tokenizer; `tokenize` and `detokenize` still work")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError("get_tokenizer needs transformers; `tokenize` and `detokenize` work without it") from None
    try:
        revision = info["tokenizer_revision"]
        return AutoTokenizer.from_pretrained(info["tokenizer"], revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise PoolError(f"cannot load the tokenizer {info['tokenizer']} on this machine: {error}") from None


def progress_for(options: Mapping[str, Any]) -> Progress:
    return Progress(
        bar=bool(options.get("use_tqdm", True)),
        on_progress=options.get("on_progress"),
        interval_s=30.0 if (interval_s := options.get("progress_interval")) is None else interval_s,
    )
