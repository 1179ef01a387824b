"""The class that takes the place of `vllm.LLM`."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import count
from typing import Any, NotRequired, Self, TypedDict

from promptmill.client.call_options import CHAT_OPTIONS
from promptmill.client.jobs.encoding import ParamsLike, Prompts
from promptmill.client.jobs.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from promptmill.client.sync_client import Conversation, chat_prompts
from promptmill.errors import RequestError, UsageError
from promptmill.pool import Pool
from promptmill.protocol.params import SamplingParams

from .model_config import Engine, ModelConfig
from .vllm_arguments import pool_options

_MAX_TOKENS = 16
_CALLERS_FAULTS = ("invalid_request", "context_length_exceeded", "too_large", "unsupported")


class TextPrompt(TypedDict):
    """A prompt that is text, as in vLLM: a dict with `prompt`, and perhaps `multi_modal_data` and `cache_salt`."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt that is token ids, as in vLLM: a dict with `prompt_token_ids`.

    It may also have `multi_modal_data` and `cache_salt`.
    """

    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class LLM:
    """Takes the place of `vllm.LLM` in a program that is written for it, with its arguments and its defaults.

        llm = LLM("Qwen/Qwen3-8B", workers="auto")
        outputs = llm.generate(["The capital of France is"], SamplingParams(temperature=0))
        print(outputs[0].outputs[0].text)

    `options` are those of `vllm.LLM` and of `Pool`. It uses only as many GPUs as the parallel sizes say, unless you
    give `workers` or `gpus`. `workers="auto"` uses all.

    As in vLLM, and unlike in a `Pool`, `max_tokens` defaults to 16, a bad prompt raises a ValueError for the whole
    call, samples repeat from run to run, and the workers end with the object.

    Its attribute `pool` is the `Pool` behind it, for `choose`, `map` and the rest. `model_config` and
    `llm_engine.model_config` stand for vLLM's `ModelConfig`.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        self.pool = Pool(model, seed=seed, **pool_options(options))
        weakref.finalize(self, _close, self.pool).atexit = False  # The pool sees to that itself.
        self.model_config = ModelConfig(os.fspath(model), self.pool.model_info(), options)
        self.llm_engine = Engine(self.model_config)
        self._request_ids = count()

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        """Make one from an instance of vLLM's `EngineArgs`."""
        return cls(**vars(engine_args))

    def generate(
        self, prompts: Prompts, sampling_params: ParamsLike | Sequence[ParamsLike] = None, **options: Any
    ) -> list[RequestOutput]:
        """Complete the prompts, and return a `RequestOutput` for each, in input order.

        The arguments and the `options` are those of `Client.generate`, which include vLLM's `use_tqdm`, `lora_request`,
        `priority` and `tokenization_kwargs`. A list of priorities is ignored.

        The first prompt that fails cancels the rest. It raises a `UsageError`, which is a ValueError, if the prompt was
        at fault, and otherwise a `RequestError`.
        """
        return self._generated(prompts, sampling_params, options)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ParamsLike | Sequence[ParamsLike] = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, and return a `RequestOutput` for each, in input order.

        The `options` are those of `Client.chat`, which include vLLM's `tools`, `chat_template` and
        `chat_template_kwargs`. A conversation that fails raises, as in `generate`.
        """
        chat = {name: options.pop(name) for name in CHAT_OPTIONS & options.keys()}
        prompts = [prompt | {k: v for k, v in chat.items() if v is not None} for prompt in chat_prompts(messages)]
        return self._generated(prompts, sampling_params, options | {"use_tqdm": use_tqdm, "lora_request": lora_request})

    def embed(self, prompts: Prompts, **options: Any) -> list[PoolingRequestOutput]:
        """Embed the prompts, and return a `PoolingRequestOutput` for each, with the vector in `outputs.embedding`.

        The `options` are `pooling_params` and those of `Client.embed`. A prompt that fails raises, as in `generate`.
        """
        return self._pooled(self.pool.embed(prompts, **options))

    def classify(self, prompts: Prompts, **options: Any) -> list[PoolingRequestOutput]:
        """Run a classifier, and return a `PoolingRequestOutput` for each prompt, with `outputs.probs` for its classes.

        The `options` are `pooling_params` and those of `Client.classify`. A prompt that fails raises, as in `generate`.
        """
        return self._pooled(self.pool.classify(prompts, **options))

    def score(
        self, data_1: str | Sequence[str], data_2: str | Sequence[str], **options: Any
    ) -> list[PoolingRequestOutput]:
        """Score documents against queries, and return a `PoolingRequestOutput` for each, with `outputs.score`.

        `data_1` is one query, or one for each of the documents in `data_2`. The `options` are `pooling_params` and
        those of `Client.score`. A pair that fails raises, as in `generate`.
        """
        return self._pooled(self.pool.score(data_1, data_2, **options))

    def encode(self, prompts: Prompts, pooling_params: Any = None, **options: Any) -> list[PoolingRequestOutput]:
        """Run any pooling task, and return a `PoolingRequestOutput` for each prompt, with a tensor in `outputs.data`.

        The `options` are `pooling_task` and those of `Client.encode`. A prompt that fails raises, as in `generate`.
        """
        return self._pooled(self.pool.encode(prompts, pooling_params, **options))

    def get_tokenizer(self) -> Any:
        """Return the model's tokenizer, loaded in this process by transformers."""
        return self.pool.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the `SamplingParams` of the model's generation config, which a call uses if it is given none.

        Where that sets no `max_tokens`, it is 16.
        """
        params: SamplingParams = _with_limit(self.pool.get_default_sampling_params())
        return params

    def sleep(self, level: int = 1, mode: Any = "abort") -> None:
        """Free the GPUs' memory until `wake_up`, for example for a training step.

        Level 0 only pauses. Level 1 frees the cache and moves the weights to main memory. Level 2 discards both, so
        that waking loads the weights again. On a GPU, 1 and 2 need the engine option `enable_sleep_mode=True`. `mode`
        is as in `Client.pause_generation`.
        """
        self.pool.sleep(level, mode)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Wake the engines after `sleep`, and return whether they are now wholly awake.

        `tags` wakes only a part: `["weights"]` or `["kv_cache"]`.
        """
        return self.pool.wake_up(tags)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empty each engine's prefix cache, and return False if an engine was too busy to.

        With `reset_running_requests`, running requests give up their blocks and compute them again. With
        `reset_connector`, a KV connector's cache is emptied too.
        """
        return self.pool.reset_prefix_cache(reset_running_requests, reset_connector)

    def reset_mm_cache(self) -> None:
        """Empty each engine's cache of processed images and other media."""
        self.pool.reset_mm_cache()

    def collective_rpc(
        self, method: str, timeout: float | None = None, args: Sequence[Any] = (), kwargs: Any = None
    ) -> list[Any]:
        """Call a method of vLLM's worker class on every rank, and return a list of the results.

        Unlike in vLLM, `method` must be a name and not a function. The arguments are as in `Client.collective_rpc`.
        """
        return self.pool.collective_rpc(method, timeout, args, kwargs)

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start vLLM's profiler in every engine. It needs the option `profiler_config`.

        `profile_prefix` goes into the names of the traces.
        """
        self.pool.start_profile(profile_prefix)

    def stop_profile(self) -> None:
        """Stop the profiler that `start_profile` started, and have each engine write its trace."""
        self.pool.stop_profile()

    def __repr__(self) -> str:
        return f"LLM({self.model_config.model!r})"

    def _generated(self, prompts: Prompts, params: Any, options: dict[str, Any]) -> list[RequestOutput]:
        if isinstance(options.get("priority"), Sequence):
            del options["priority"]  # The call returns only once all of its prompts have run.
        if params is None:
            params = self.get_default_sampling_params()
        params = [*map(_with_limit, params)] if isinstance(params, Sequence | Iterator) else _with_limit(params)
        finished: Any = self.pool.as_completed(prompts, params, **options)
        with closing(finished):
            return self._in_order(output for _, output in finished)

    def _pooled(self, outputs: list[PoolingRequestOutput]) -> list[PoolingRequestOutput]:
        for output in self._in_order(iter(outputs)):
            output.outputs.__class__ = _PoolingOutputWithTensor
        return outputs

    def _in_order(self, outputs: Iterator[Any]) -> list[Any]:
        """Raises at the first failure, which cancels the prompts that are left."""
        finished = []
        for output in outputs:
            if error := output.error:
                kind = UsageError if error.code in _CALLERS_FAULTS else RequestError
                raise kind(f"prompt {output.index}: {error.message}", error.code)
            finished.append(output)
        finished.sort(key=lambda output: output.index)
        for output in finished:
            output.request_id, output.metrics = str(next(self._request_ids)), None
        return finished


class _PoolingOutputWithTensor(PoolingOutput):
    @property
    def data(self) -> Any:
        import torch

        return torch.from_numpy(self._array())


def _with_limit(params: Any) -> Any:
    """Our own class, a dict and None get the `max_tokens` that vLLM's class has by default."""
    if isinstance(params, SamplingParams) and "max_tokens" not in params.model_fields_set:
        return params.model_copy(update={"max_tokens": _MAX_TOKENS})
    return {"max_tokens": _MAX_TOKENS, **(params or {})} if isinstance(params, Mapping | None) else params


def _close(pool: Pool) -> None:
    """The collector may call this on one of the pool's own threads, which closing has to wait for."""
    if threading.current_thread().name.startswith("promptmill"):
        threading.Thread(target=pool.close).start()
    else:
        pool.close()
