"""The client for blocking programs: it runs the core on a thread of its own."""

import atexit
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import cycle
from typing import Any, Self, Unpack

from promptmill.errors import UsageError
from promptmill.protocol.bodies import unpack
from promptmill.protocol.keys import KeyLike

from .blocking_core import BlockingCore
from .call_options import (
    CallOptions,
    ChatOptions,
    GenerateOptions,
    RequestOptions,
    ScoreOptions,
    StreamOptions,
    TemplateOptions,
    check_options,
)
from .controls import Controls
from .incremental_job import Session
from .job_handles import Job
from .jobs.encoding import ParamsLike, Prompt, Prompts, refuse_tables
from .jobs.outputs import PoolingRequestOutput, RequestOutput, read_output
from .jobs.scored_outputs import ChoiceOutput
from .jobs.stored import StoredJob
from .prompts_call import PromptsCall
from .scoring import PARAMS, ChoiceCall, Context, Continuation, LikelihoodCall
from .transport.background_loop import blocking

Conversation = Sequence[Mapping[str, Any]]


class Client:
    """A client of a pool that is already running, such as one from `promptmill serve`.

        with Client() as client:
            print(client.generate("The capital of France is", {"max_tokens": 20})[0].text)

    - `address` is the broker's: `tcp://HOST:PORT`, `ipc://PATH`, or `file:PATH` for a file that holds it. It defaults
      to `$PROMPTMILL_BROKER`, or else `tcp://127.0.0.1:5557`.
    - `model` is the one that calls go to. It is needed only where the pool has several, and a call may name another.
    - `key` is the path of a file from `promptmill keys`. It defaults to `$PROMPTMILL_KEY`.
    - `listen` is where workers push outputs: "auto", an address, or None to have the broker relay them.
    - `connect_timeout` is how many seconds the broker may be silent before a call raises a `PoolError`. None waits for
      ever.
    - `seed` gives each row that has no seed one of its own, so that a program's samples repeat from run to run.
    - `cache` is a folder that keeps answers, so that a request which was answered before is not run again. Streams,
      sessions and stored jobs do not use it.

    It may be used from any thread, and inside an event loop. Use it in a `with` block, or call `close`.

    A wrong argument raises a `UsageError`. Controls, such as `sleep` and `reload_weights`, act on every worker of the
    model, and raise a `PoolError` if they fail.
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
        self._core = BlockingCore(address, model, key, listen, connect_timeout, seed, cache).__enter__()
        self._async, self._background = Controls(self._core), self._core.background
        atexit.register(self.close)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, model={self.model!r})"

    @property
    def address(self) -> str:
        """The broker's address, which another process can give to `Client` to join the same pool."""
        return self._core.address

    @property
    def model(self) -> str | None:
        """The name of the model that calls go to unless they name another, or None if the client was given none."""
        return self._core.model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect from the pool, and cancel this client's live calls. Stored jobs go on."""
        atexit.unregister(self.close)
        self._core.__exit__()

    # Live calls

    def generate(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        """Complete the prompts, and return a `RequestOutput` for each, in input order.

            outputs = client.generate(["One, two,", "A, B,"], SamplingParams(temperature=0, max_tokens=20))
            for output in outputs:
                print(output.error or output.text)

        `prompts` is one prompt, or an iterable of them, such as a list or a table's column. A prompt is text, token
        ids, or a dict with `prompt`, `prompt_token_ids` or `messages`, and perhaps `multi_modal_data`, `cache_salt`
        and the options of `chat`. Chats, tools and parameters from a table lose the nulls that it padded them with.

        `sampling_params` is a `SamplingParams`, vLLM's own, or a dict: one for all prompts, or one for each. A dict or
        None starts from the model's generation config.

        A bad prompt does not raise. Its output has `error` set, and the others run. These are the `options`:

        - `schema` is a pydantic class or a JSON schema that the answers must follow. An output's `parsed` is then an
          instance, or plain data.
        - `model` names the model, where the pool has several.
        - `priority` is one whole number for the call. Lower goes first, and the default is 0.
        - `lora_request` is a `LoRARequest`, or one for each prompt. The pool needs `enable_lora=True`.
        - `truncate_prompt_tokens`, `tokenization_kwargs` and `mm_processor_kwargs` are as in vLLM.
        - `timeout` is the seconds after which the call is cancelled, and raises a `WaitTimeoutError`.
        - `cache=False` draws afresh, on a client that has a cache.
        - `use_tqdm=False` hides the progress bar that a terminal or a notebook gets.
        - `on_progress` is called with a dict of counts every `progress_interval` seconds (30 by default), and at the
          end.
        """
        check_options(options, GenerateOptions)
        return _in_order(self._outputs(prompts, sampling_params, options))

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation] | None = None,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        *,
        messages: Conversation | Iterable[Conversation] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer conversations with the chat template, and return a `RequestOutput` for each, in input order.

            [output] = client.chat([{"role": "user", "content": "Why is the sky blue?"}], {"max_tokens": 100})
            print(output.text)

        `conversations` is a list of messages in OpenAI's form, or an iterable of such lists. `messages` is vLLM's name
        for the same argument. `sampling_params` is as in `generate`. A bad conversation does not raise, and its output
        has `error` set.

        The `options` for a chat are those of `vllm.LLM.chat`: `tools`, `chat_template`, `chat_template_kwargs`,
        `chat_template_content_format`, `add_generation_prompt` and `continue_final_message`. The others are `schema`,
        `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`, `mm_processor_kwargs`,
        `timeout`, `cache`, `use_tqdm`, `on_progress` and `progress_interval`, which `Client.generate` explains.
        """
        check_options(options, ChatOptions)
        if conversations is not None and messages is not None:
            raise UsageError("messages: it is another name for conversations, so give only one")
        prompts = chat_prompts(messages if conversations is None else conversations)
        return _in_order(self._outputs(prompts, sampling_params, options))

    def as_completed(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        **options: Unpack[GenerateOptions],
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Run the prompts, and yield each one's index and `RequestOutput` as soon as it finishes.

            for index, output in client.as_completed(f"Count to {n}:" for n in range(3)):
                print(index, output.text)

        The arguments are as in `generate`. A lazy or endless iterable is read as there is room, on another thread.
        Leaving the loop cancels the rest. With `PoolingParams` it embeds or classifies, as sessions and stored jobs do.

        The `options` are `schema`, `model`, `priority`, `lora_request`, `truncate_prompt_tokens`,
        `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`, `on_progress` and
        `progress_interval`, which `Client.generate` explains.
        """
        check_options(options, GenerateOptions)
        return ((output.index, output) for output in self._outputs(prompts, sampling_params, options))

    def stream(
        self, prompt: Prompt, sampling_params: ParamsLike = None, **options: Unpack[StreamOptions]
    ) -> Iterator[RequestOutput]:
        """Run one prompt, and yield `RequestOutput`s that each hold the newly generated tokens.

        The last has `finished` set. Raises a `RequestError` if the request fails.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`,
        `mm_processor_kwargs` and `timeout`, which `Client.generate` explains.
        """
        check_options(options, StreamOptions)
        return self._background.iterate(self._core.stream(prompt, sampling_params, "0", "DELTA", None, options))

    def session(self, **options: Unpack[RequestOptions]) -> Session:
        """Start a `Session`, which you `add` prompts to and `get` outputs from while it runs.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs` and
        `mm_processor_kwargs`, which `Client.generate` explains.
        """
        check_options(options, RequestOptions)
        return Session(self._core, options)

    def loglikelihood(
        self,
        contexts: Context | Iterable[Context],
        continuations: Continuation | Iterable[Continuation | Sequence[Continuation]],
        **options: Unpack[TemplateOptions],
    ) -> list[Any]:
        """Score how likely each continuation is after its context, without sampling.

            paris, rome = client.loglikelihood("The capital of France is", [" Paris", " Rome"])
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
        return self._scored(LikelihoodCall(contexts, continuations), options)

    def choose(
        self,
        prompts: Context | Iterable[Context],
        choices: Sequence[str] | Iterable[Sequence[str]],
        **options: Unpack[TemplateOptions],
    ) -> list[ChoiceOutput]:
        """Find the likeliest of `choices` as the start of the answer to each prompt, without sampling.

            question = [{"role": "user", "content": "Is the sky blue? Yes or No"}]
            [label] = client.choose([question], ["Yes", "No"])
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
        return self._scored(ChoiceCall(prompts, choices), options)

    def embed(
        self, prompts: Prompts, pooling_params: ParamsLike | Iterable[ParamsLike] = None, **options: Unpack[CallOptions]
    ) -> list[PoolingRequestOutput]:
        """Embed the prompts, and return a `PoolingRequestOutput` for each, with the vector in `outputs.embedding`.

        `pooling_params` is a `PoolingParams`, vLLM's own, or a dict: one for all prompts, or one for each. Outputs are
        in input order, and that of a bad prompt has `error` set.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`,
        `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`, `on_progress` and `progress_interval`, which
        `Client.generate` explains.
        """
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": "embed"})

    def classify(
        self, prompts: Prompts, pooling_params: ParamsLike | Iterable[ParamsLike] = None, **options: Unpack[CallOptions]
    ) -> list[PoolingRequestOutput]:
        """Run a classifier, and return a `PoolingRequestOutput` for each prompt, with `outputs.probs` for its classes.

        The arguments are as in `embed`. The `options` are `model`, `priority`, `lora_request`,
        `truncate_prompt_tokens`, `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`,
        `on_progress` and `progress_interval`, which `Client.generate` explains.
        """
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": "classify"})

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        pooling_params: ParamsLike = None,
        **options: Unpack[ScoreOptions],
    ) -> list[PoolingRequestOutput]:
        """Score documents against queries, and return a `PoolingRequestOutput` for each, with `outputs.score`.

        Give one query for all documents, or one for each. `pooling_params` is as in `embed`.

        The `options` are vLLM's `chat_template`, and `model`, `priority`, `lora_request`, `truncate_prompt_tokens`,
        `tokenization_kwargs`, `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`, `on_progress` and
        `progress_interval`, which `Client.generate` explains.
        """
        check_options(options, ScoreOptions)
        refuse_tables("queries", queries)
        refuse_tables("documents", documents)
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
        """Run any pooling task, and return a `PoolingRequestOutput` for each prompt, with an array in `outputs.data`.

        `pooling_task` is vLLM's name for the task, such as "token_embed", and defaults to the model's own. The other
        arguments are as in `embed`.

        The `options` are `model`, `priority`, `lora_request`, `truncate_prompt_tokens`, `tokenization_kwargs`,
        `mm_processor_kwargs`, `timeout`, `cache`, `use_tqdm`, `on_progress` and `progress_interval`, which
        `Client.generate` explains.
        """
        check_options(options, CallOptions)
        return self._pooled(prompts, pooling_params, {**options, "task": pooling_task or "encode"})

    def _scored(self, call: LikelihoodCall | ChoiceCall, options: Mapping[str, Any]) -> list[Any]:
        check_options(options, TemplateOptions)
        list(self._outputs(call.prompts, PARAMS, {**options, "task": call.task}, call.read))
        return call.results()

    def _pooled(self, prompts: Prompts, params: Any, options: Mapping[str, Any]) -> list[PoolingRequestOutput]:
        return _in_order(self._outputs(prompts, params, options, _pooling_output))

    def _outputs(
        self, prompts: Prompts, params: Any, options: Mapping[str, Any], read: Callable[[int, bytes], Any] = read_output
    ) -> Iterator[Any]:
        call = PromptsCall(self._core, prompts, params, options)
        try:
            while not call.is_over:
                yield from call.read(self._background.run(call.step()), read)
        finally:
            self._background.call_soon(call.live.close)
            call.progress.close()

    # Stored jobs

    def submit(
        self,
        prompts: Prompts,
        sampling_params: ParamsLike | Iterable[ParamsLike] = None,
        name: str | None = None,
        metadata: Any = None,
        ttl: float | timedelta | None = None,
        **options: Unpack[RequestOptions],
    ) -> Job:
        """Store the prompts as a job that runs without this client, and return its `Job` once they are stored.

            job = client.submit(["One", "Two"], {"max_tokens": 20}, name="nightly", metadata=["a", "b"])
            for output in job.results():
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
        return self._job(self._core.submit_prompts(prompts, sampling_params, name, metadata, ttl, options))

    def open_job(
        self, name: str, *, ttl: float | timedelta | None = None, model: str | None = None, priority: int = 0
    ) -> Job:
        """Return the `Job` of this name, made if need be, which any producer may `add` to until it is closed.

        `ttl` is seconds or a `timedelta`, after which the job is deleted. `model` and `priority` hold for all of its
        rows, and a lower priority goes first. Raises a `JobError` if the name belongs to a job for another model, or to
        one that `open_job` did not make.
        """
        return self._job(self._core.open_job(name, "open_job", ttl, model, priority))

    def job(self, name: str) -> Job:
        """Return the stored `Job` of this name. Raises a `JobError` if there is none."""
        return self._job(self._core.find_job(name))

    def jobs(self) -> list[Job]:
        """Return a `Job` for each stored job that this client may see, oldest first."""
        return [Job(job, self._core.seed, self._background) for job in self._background.run(self._core.jobs())]

    # Controls and look-ups

    status = blocking(Controls.status)
    model_info = blocking(Controls.model_info)
    tokenize = blocking(Controls.tokenize)
    detokenize = blocking(Controls.detokenize)
    get_tokenizer = blocking(Controls.get_tokenizer)
    get_default_sampling_params = blocking(Controls.get_default_sampling_params)
    get_supported_tasks = blocking(Controls.get_supported_tasks)
    is_tracing_enabled = blocking(Controls.is_tracing_enabled)
    check_health = blocking(Controls.check_health)
    pause_generation = blocking(Controls.pause_generation)
    resume_generation = blocking(Controls.resume_generation)
    is_paused = blocking(Controls.is_paused)
    sleep = blocking(Controls.sleep)
    wake_up = blocking(Controls.wake_up)
    is_sleeping = blocking(Controls.is_sleeping)
    reload_weights = blocking(Controls.reload_weights)
    get_weight_version = blocking(Controls.get_weight_version)
    add_lora = blocking(Controls.add_lora)
    remove_lora = blocking(Controls.remove_lora)
    list_loras = blocking(Controls.list_loras)
    reset_prefix_cache = blocking(Controls.reset_prefix_cache)
    reset_mm_cache = blocking(Controls.reset_mm_cache)
    collective_rpc = blocking(Controls.collective_rpc)
    start_profile = blocking(Controls.start_profile)
    stop_profile = blocking(Controls.stop_profile)
    do_log_stats = blocking(Controls.do_log_stats)
    scale = blocking(Controls.scale)
    scale_elastic_ep = blocking(Controls.scale_elastic_ep)

    def _job(self, finding: Coroutine[Any, Any, StoredJob]) -> Job:
        return Job(self._background.run(finding), self._core.seed, self._background)


def chat_prompts(conversations: object) -> list[dict[str, Any]]:
    """A prompt for each conversation."""
    if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
        raise UsageError("conversations: give a list of messages, or a list of such lists")
    refuse_tables("conversations", conversations)
    given = list(conversations)
    return [{"messages": turns} for turns in ([given] if given and isinstance(given[0], Mapping) else given)]


def _pooling_output(index: int, body: bytes) -> PoolingRequestOutput:
    """Also for a row that failed, whose content does not tell its kind."""
    return PoolingRequestOutput(index, unpack(body))


def _in_order(outputs: Iterable[Any]) -> list[Any]:
    return sorted(outputs, key=lambda output: output.index)
