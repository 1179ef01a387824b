"""The client for blocking programs: a thin layer over `AsyncClient`."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import cycle
from typing import Any, Self, Unpack

from promptmill.errors import PromptmillError, UsageError
from promptmill.protocol.bodies import unpack
from promptmill.protocol.keys import KeyLike
from promptmill.protocol.rows import Output

from .async_client import AsyncClient, progress_for
from .jobs.encoding import ParamsLike, Prompt, Prompts
from .jobs.outputs import PoolingRequestOutput, RequestOutput, read_output
from .jobs.stored import AsyncJob, Order
from .options import CallOptions, ChatOptions, RequestOptions, ScoreOptions, StreamOptions, check_options
from .session import Session
from .transport.background_loop import Background, blocking

Conversation = Sequence[Mapping[str, Any]]


class Client:
    """Joins the pool whose broker is at `address`. It may be used from any thread, and inside an event loop.

    `key` is a file from `promptmill keys`, and defaults to $PROMPTMILL_KEY.
    `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    A call fails once the broker has been silent for `connect_timeout` seconds.
    With a `seed`, each row that has none gets its own, derived from it.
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
        self._async = AsyncClient(address, model, key, listen, connect_timeout, seed=seed)
        self._background = Background()
        self._run = self._background.run
        atexit.register(self.close)
        self._connection = self._background.call(lambda: self._async._connection)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, model={self.model!r})"

    @property
    def address(self) -> str:
        return self._async.address

    @property
    def model(self) -> str | None:
        return self._async.model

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
        conversations: Conversation | Iterable[Conversation] | None = None,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        *,
        messages: Conversation | Iterable[Conversation] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or many. `messages` is `LLM.chat`'s name for them."""
        check_options(options, ChatOptions)
        if conversations is not None and messages is not None:
            raise UsageError("messages: it is another name for conversations, so give only one")
        prompts = _chat_prompts(messages if conversations is None else conversations)
        return _in_order(self._outputs(prompts, sampling_params, options))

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

    def stream(
        self, prompt: Prompt, sampling_params: ParamsLike = None, **options: Unpack[StreamOptions]
    ) -> Iterator[RequestOutput]:
        """Outputs that each hold the newly generated tokens. Raises if the request fails."""
        check_options(options, StreamOptions)
        return self._background.iterate(self._async._generate(prompt, sampling_params, "0", "DELTA", None, options))

    def session(self, **options: Unpack[RequestOptions]) -> Session:
        """A job to `add` to and `get` from while it runs."""
        check_options(options, RequestOptions)
        return Session(self._async, self._background, options)

    def embed(
        self, prompts: Prompts, pooling_params: ParamsLike | Iterable[ParamsLike] = None, **options: Unpack[CallOptions]
    ) -> list[PoolingRequestOutput]:
        """Each output has `outputs.embedding`."""
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": "embed"})

    def classify(
        self, prompts: Prompts, pooling_params: ParamsLike | Iterable[ParamsLike] = None, **options: Unpack[CallOptions]
    ) -> list[PoolingRequestOutput]:
        """Each output has `outputs.probs`."""
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": "classify"})

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        pooling_params: ParamsLike = None,
        **options: Unpack[ScoreOptions],
    ) -> list[PoolingRequestOutput]:
        """One query against each document, or each query against its own. Each output has `outputs.score`."""
        check_options(options, ScoreOptions)
        if not (isinstance(queries, Iterable) and isinstance(documents, Iterable)):
            raise UsageError("queries, documents: give each as a string or a list of them")
        left, right = ([side] if isinstance(side, str) else list(side) for side in (queries, documents))
        if len(left) not in (1, len(right)):
            raise UsageError(f"queries: give one, or one for each of the {len(right)} documents")
        pairs = [{"query": query, "document": document} for query, document in zip(cycle(left), right)]
        return self._pooled(pairs, pooling_params, {**options, "task": "score"})

    def encode(
        self,
        prompts: Prompts,
        pooling_params: ParamsLike | Iterable[ParamsLike] = None,
        *,
        pooling_task: str | None = None,
        **options: Unpack[CallOptions],
    ) -> list[PoolingRequestOutput]:
        """Any pooling task, by default the model's own. Each output has `outputs.data`."""
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": pooling_task or "encode"})

    def _pooled(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> list[PoolingRequestOutput]:
        return _in_order(self._outputs(prompts, params, options, _pooling_output))

    def _outputs(
        self, prompts: Prompts, params: Any, options: Mapping[str, Any], read: Callable[[int, bytes], Any] = read_output
    ) -> Iterator[Any]:
        call, progress = self._async._new_call(options), progress_for(options)

        # A passage to the loop's thread and back is a large part of a small call, so there are few.
        async def start() -> list[Output] | None:
            await self._async._feed(call, prompts, params, options)
            return await call.next_outputs(progress.look_every_s)

        try:
            outputs = self._run(start())
            while outputs is not None:
                for output in outputs:
                    yield read(output.ticket, output.body)
                progress.update(call.record.counts)
                outputs = None if call.record.is_over else self._run(call.next_outputs(progress.look_every_s))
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

    # Controls and look-ups

    status = blocking(AsyncClient.status)
    model_info = blocking(AsyncClient.model_info)
    tokenize = blocking(AsyncClient.tokenize)
    detokenize = blocking(AsyncClient.detokenize)
    get_tokenizer = blocking(AsyncClient.get_tokenizer)
    get_default_sampling_params = blocking(AsyncClient.get_default_sampling_params)
    get_supported_tasks = blocking(AsyncClient.get_supported_tasks)
    is_tracing_enabled = blocking(AsyncClient.is_tracing_enabled)
    check_health = blocking(AsyncClient.check_health)
    pause_generation = blocking(AsyncClient.pause_generation)
    resume_generation = blocking(AsyncClient.resume_generation)
    is_paused = blocking(AsyncClient.is_paused)
    sleep = blocking(AsyncClient.sleep)
    wake_up = blocking(AsyncClient.wake_up)
    is_sleeping = blocking(AsyncClient.is_sleeping)
    reload_weights = blocking(AsyncClient.reload_weights)
    get_weight_version = blocking(AsyncClient.get_weight_version)
    add_lora = blocking(AsyncClient.add_lora)
    remove_lora = blocking(AsyncClient.remove_lora)
    list_loras = blocking(AsyncClient.list_loras)
    reset_prefix_cache = blocking(AsyncClient.reset_prefix_cache)
    reset_mm_cache = blocking(AsyncClient.reset_mm_cache)
    collective_rpc = blocking(AsyncClient.collective_rpc)
    start_profile = blocking(AsyncClient.start_profile)
    stop_profile = blocking(AsyncClient.stop_profile)
    do_log_stats = blocking(AsyncClient.do_log_stats)
    scale = blocking(AsyncClient.scale)
    scale_elastic_ep = blocking(AsyncClient.scale_elastic_ep)

    def _fail(self, error: PromptmillError) -> None:
        """For whoever started the pool, when it stops."""
        self._background.call_soon(lambda: self._connection.fail(error))

    def _job(self, job: AsyncJob) -> "Job":
        return Job(job, self._background)


class Job:
    """A job in the broker's store. It lasts until it is deleted or expires, whatever becomes of this client."""

    def __init__(self, job: AsyncJob, background: Background) -> None:
        self._async, self._background = job, background
        self.name = job.name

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
        for page in self._background.iterate(self._async._pages(order, timeout, after, partial)):
            yield from map(self._async._read, page)


def _chat_prompts(conversations: object) -> list[dict[str, Any]]:
    if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
        raise UsageError("conversations: give a list of messages, or a list of such lists")
    given = list(conversations)
    return [{"messages": turns} for turns in ([given] if given and isinstance(given[0], Mapping) else given)]


def _pooling_output(index: int, body: bytes) -> PoolingRequestOutput:
    """Also for a row that failed, whose content does not tell its kind."""
    return PoolingRequestOutput(index, unpack(body))


def _in_order(outputs: Iterable[Any]) -> list[Any]:
    return sorted(outputs, key=lambda output: output.index)
