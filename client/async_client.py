"""The client for asyncio programs."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from datetime import timedelta
from typing import Any, Self, Unpack

from promptmill.errors import PoolError, PromptmillError, UsageError
from promptmill.protocol.keys import KeyLike
from promptmill.protocol.params import PoolingParams

from .call_options import GenerateOptions, RequestOptions, StreamOptions, TemplateOptions, check_options
from .controls import Controls
from .core import ClientCore
from .job_handles import AsyncJob
from .jobs.encoding import ParamsLike, Prompt, Prompts
from .jobs.outputs import PoolingRequestOutput, RequestOutput, read_output
from .jobs.scored_outputs import ChoiceOutput
from .prompts_call import PromptsCall
from .scoring import PARAMS, ChoiceCall, Context, Continuation, LikelihoodCall


class AsyncClient(Controls):
    """A client of a running pool for asyncio programs, with the methods of vLLM's `EngineClient`.

        async with AsyncClient() as client:
            async for index, output in client.as_completed(["One, two,", "A, B,"], {"max_tokens": 20}):
                print(index, output.text)

    - `address` is the broker's: `tcp://HOST:PORT`, `ipc://PATH`, or `file:PATH` for a file that holds it. It defaults
      to `$PROMPTMILL_BROKER`, or else `tcp://127.0.0.1:5557`.
    - `model` is the one that calls go to. It is needed only where the pool has several, and a call may name another.
    - `key` is the path of a file from `promptmill keys`. It defaults to `$PROMPTMILL_KEY`.
    - `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    - `connect_timeout` is how many seconds the broker may be silent before a call raises a `PoolError`. None waits for
      ever.
    - `seed` gives each row that has no seed one of its own, so that a program's samples repeat from run to run.
    - `cache` is a folder in which `as_completed`, `choose`, `loglikelihood` and `map` keep their answers, so that a
      request which was answered before is not run again.

    `generate` and `encode` take one request, as in vLLM. For many prompts, use `as_completed`. The client belongs to
    the event loop on which it is first used. Its attribute `address` is the broker's.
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
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(ClientCore(address, model, key, listen, connect_timeout, seed, cache))
        self.address = self._core.address

    @property
    def model(self) -> str | None:
        """The name of the model that calls go to unless they name another. It may be set."""
        return self._core.model

    @model.setter
    def model(self, model: str | None) -> None:
        self._core.model = model

    def __repr__(self) -> str:
        return f"AsyncClient({self.address!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect from the pool, and cancel this client's live calls. Stored jobs go on."""
        await self._core.aclose()

    # vLLM's EngineClient

    @property
    def errored(self) -> bool:
        """Whether the client is closed, or has given up on the broker. `errored` and `is_stopped` are the same."""
        return bool(self._core.error)

    is_stopped = errored

    @property
    def is_running(self) -> bool:
        """Whether the client is open, and has not given up on the broker."""
        return not self.errored

    @property
    def dead_error(self) -> PromptmillError:
        """The exception that says why the client has stopped, for a caller to raise once `errored` is true."""
        return self._core.error or PoolError("the pool has stopped")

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
        """Run one request, and yield its `RequestOutput` each time that it has grown.

            async for output in client.generate("One, two,", SamplingParams(max_tokens=20), request_id="r1"):
                print(output.text)

        Outputs are cumulative, unless the `output_kind` of `sampling_params` says otherwise. Raises a `RequestError` if
        the request fails.

        - `request_id` is put on the outputs, and is what `abort` takes.
        - `prompt_text` becomes the outputs' `prompt`, for a prompt that is given as token ids.
        - `trace_headers` go to vLLM's tracing.
        - `data_parallel_rank` sends the request to the worker of that rank. A worker keeps its rank across restarts,
          and a request for one that has been gone for 5 s fails.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`,
        `mm_processor_kwargs` and `timeout`, which `Client.generate` explains.
        """
        check_options(options, StreamOptions)
        own = {**options, "trace_headers": trace_headers, "prompt_text": prompt_text}
        return self._core.stream(
            prompt, sampling_params, request_id, _output_kind(sampling_params), data_parallel_rank, own
        )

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
        """Run one pooling request, and yield its one `PoolingRequestOutput`.

        `pooling_params` is a `PoolingParams` or vLLM's own, whose `task` defaults to the model's. The other arguments
        are as in `generate`. Raises a `RequestError` if the request fails.
        """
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
        outputs = self._core.one_request(
            prompt, pooling_params, request_id, data_parallel_rank, own, lambda part, _: PoolingRequestOutput(0, part)
        )
        async with aclosing(outputs):
            async for output in outputs:
                output.request_id = request_id
                if output.error:
                    raise output.error
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End this client's requests that have this id, or one of these ids. They finish with their tokens so far.

        An id that is not running is ignored.
        """
        wanted = {request_id} if isinstance(request_id, str) else set(request_id)
        for call in [call for call, its_id in self._core.request_ids.items() if its_id in wanted]:
            call.abort([0])
        self._core.connection.gate.abort(wanted)

    # Live calls

    async def as_completed(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Run the prompts, and yield each one's index and `RequestOutput` as soon as it finishes.

        `prompts` and `sampling_params` are as in `Client.generate`, and the output of a bad prompt has `error` set.
        Closing the iterator cancels the rest.

        The `options` are `schema`, `model`, `priority`, `lora_request`, `truncate_prompt_tokens`,
        `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`, `on_progress` and
        `progress_interval`, which `Client.generate` explains.
        """
        check_options(options, GenerateOptions)
        call = PromptsCall(self._core, prompts, sampling_params, options)
        with closing(call.progress), closing(call.live):
            while not call.is_over:
                for output in call.read(await call.step(), read_output):
                    yield output.index, output

    async def loglikelihood(
        self,
        contexts: Context | Iterable[Context],
        continuations: Continuation | Iterable[Continuation | Sequence[Continuation]],
        **options: Unpack[TemplateOptions],
    ) -> list[Any]:
        """Score how likely each continuation is after its context, without sampling.

            paris, rome = await client.loglikelihood("The capital of France is", [" Paris", " Rome"])
            print(paris.logprob, rome.logprob, paris.is_greedy)

        A context is raw text, token ids or a list of messages. A continuation is text or token ids. Give one
        continuation for all contexts, or for each context one continuation or a list of them.

        Returns, for each context, a `LikelihoodOutput` or a list of them. A lone context gives a flat list. A
        continuation that is empty or does not fit fails alone, and has its cause in `error`.

        The `options` for a chat are those of `vllm.LLM.chat`: `tools`, `chat_template`, `chat_template_kwargs`,
        `chat_template_content_format`, `add_generation_prompt` and `continue_final_message`. The others are `model`,
        `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`,
        `cache`, `use_tqdm`, `on_progress` and `progress_interval`, which `Client.generate` explains.
        """
        return await self._scored(LikelihoodCall(contexts, continuations), options)

    async def choose(
        self,
        prompts: Context | Iterable[Context],
        choices: Sequence[str] | Iterable[Sequence[str]],
        **options: Unpack[TemplateOptions],
    ) -> list[ChoiceOutput]:
        """Find the likeliest of `choices` as the start of the answer to each prompt, without sampling.

            question = [{"role": "user", "content": "Is the sky blue? Yes or No"}]
            [label] = await client.choose([question], ["Yes", "No"])
            print(label.choice, label.probs, label.coverage)

        A prompt is raw text, token ids or a list of messages. Give one list of choices for all prompts, or a list for
        each.

        Returns a `ChoiceOutput` for each prompt, in input order. A choice that is empty, repeated or too long fails its
        row. In a list for all prompts, an empty or repeated one raises a `UsageError` before anything runs.

        The `options` for a chat are those of `vllm.LLM.chat`: `tools`, `chat_template`, `chat_template_kwargs`,
        `chat_template_content_format`, `add_generation_prompt` and `continue_final_message`. The others are `model`,
        `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`,
        `cache`, `use_tqdm`, `on_progress` and `progress_interval`, which `Client.generate` explains.
        """
        return await self._scored(ChoiceCall(prompts, choices), options)

    async def _scored(self, scored: LikelihoodCall | ChoiceCall, options: Mapping[str, Any]) -> list[Any]:
        check_options(options, TemplateOptions)
        call = PromptsCall(self._core, scored.prompts, PARAMS, {**options, "task": scored.task})
        with closing(call.progress), closing(call.live):
            while not call.is_over:
                list(call.read(await call.step(), scored.read))
        return scored.results()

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
        """Store the prompts as a job that runs without this client, and return its `AsyncJob` once they are stored.

            job = await client.submit(["One", "Two"], {"max_tokens": 20}, name="weekly", metadata=["a", "b"])
            async for output in job.results():
                print(output.metadata, output.text)

        - `prompts` and `sampling_params` are as in `Client.generate`.
        - `name` finds the job again, and is made up if you give none. The same name with the same content is the same
          job, so a program that is started again stores nothing twice. With other content, it raises a `JobError`.
        - `metadata` comes back on the outputs. Give a value for each prompt, or one dict or string for all. A lone
          prompt that is not in a list gets it whole.
        - `ttl` is seconds or a `timedelta`, after which the job is deleted.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs` and
        `mm_processor_kwargs`, which `Client.generate` explains.
        """
        job = await self._core.submit_prompts(prompts, sampling_params, name, metadata, ttl, options)
        return AsyncJob(job, self._core.seed)

    async def open_job(
        self, name: str, *, ttl: float | timedelta | None = None, model: str | None = None, priority: int = 0
    ) -> AsyncJob:
        """Return the `AsyncJob` of this name, made if need be, which any producer may `add` to until it is closed.

        `ttl` is seconds or a `timedelta`, after which the job is deleted. `model` and `priority` hold for all of its
        rows, and a lower priority goes first. Raises a `JobError` if the name belongs to a job for another model, or to
        one that `open_job` did not make.
        """
        return AsyncJob(await self._core.open_job(name, "open_job", ttl, model, priority), self._core.seed)

    async def job(self, name: str) -> AsyncJob:
        """Return the stored `AsyncJob` of this name. Raises a `JobError` if there is none."""
        return AsyncJob(await self._core.find_job(name), self._core.seed)

    async def jobs(self) -> list[AsyncJob]:
        """Return an `AsyncJob` for each stored job that this client may see, oldest first."""
        return [AsyncJob(job, self._core.seed) for job in await self._core.jobs()]


def _output_kind(params: Any) -> str:
    """By name, so that vLLM's enumeration serves as well as ours."""
    kind = params.get("output_kind") if isinstance(params, Mapping) else getattr(params, "output_kind", None)
    name = str(getattr(kind, "name", kind or "CUMULATIVE"))
    if name not in ("CUMULATIVE", "DELTA", "FINAL_ONLY"):
        raise UsageError("output_kind: give a RequestOutputKind")
    return name
