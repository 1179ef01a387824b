"""The controls of a whole pool, and its look-ups, under the names of vLLM's `EngineClient`."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from promptmill.cpu_torch import hide_what_cannot_load
from promptmill.errors import PoolError, RequestError, UsageError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import unpack_value
from promptmill.protocol.params import SamplingParams

from . import scaling
from .call_options import check_seconds, check_text
from .core import ClientCore
from .jobs.encoding import pack_fields
from .lora import LoRARequest, as_seen_by_workers, check_lora

log = logging.getLogger("promptmill")

_NOTICE_S = 60.0
_INFO_KEYS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "has_chat_template", "is_pooling"),
    *("default_sampling_params", "tokenizer", "tokenizer_revision", "shared_attention", "shared_attention_reason"),
    *("speculation", "speculation_reason"),
)


class Controls:
    """Each takes `model`, which is needed only where the pool has several."""

    def __init__(self, core: ClientCore) -> None:
        self._core, self._tokenizers = core, dict[str | None, Any]()

    async def status(self) -> dict[str, Any]:
        """Return a dict with the pool's `models`, `workers` and `jobs`, as `promptmill status --json` prints it.

        `jobs` has a dict for each job, which `Job.status` describes. A live call has None for what only its client
        knows. Times are seconds since 1970.

        `workers` has these for each worker, and `lost_workers` the same for those that have not come back:

        - `id`, `host`, `pid`, `model`, `gpus` and `rank` say which it is. `side` is whether it is a side worker, and
          `capacity` how many workers its supervisor's GPUs hold.
        - `state` is "loading", "ready", "updating" during a control, "paused", "asleep", "draining" before it leaves,
          "dead", or "failed" if it could not carry out a control that others did. `error` then says why.
        - `loading` is None, or has its start's `phase`, `downloaded_bytes`, `total_bytes`, and `idle_s` since its last
          progress.
        - `requests` is how many it holds, and `running` how many sequences its engine has started, on all ranks.
          `max_num_seqs` is the most that it runs, which for a hybrid model is no more than its cache has states for.
        - `cache_tokens` is how many tokens its cache holds in all attention layers, and `cache_usage` the share in use.
        - `cache_costs` has the `windowed_share` of those layers that keep only a `window` of tokens, and the
          `state_tokens` that a sequence's recurrent state takes. All are 0 for a model that keeps every token.
        - `trouble` is None, or has its `kind` ("lost", "restarting" or "stuck"), `since` and `cause`.
        - `losses` is how often it was lost since the broker started, and `last_loss` is None, or has `at` and `cause`.
          Only an admin sees a loss's cause, since an engine's last words may quote another tenant's prompt.

        `models` has each one's `name`, what the controls have set (`paused`, `sleeping`, `weight_version` and `loras`),
        and whether it `takes_turns` with another on its GPUs.

        `totals` has the pool's `completed`, `failed`, `retries`, `prompt_tokens`, `cached_tokens` and `output_tokens`,
        since the broker started.

        `broker` has its `load`, which is the share of its time that it is busy, `started_at`, its clock's `time`, and
        the `relayed_outputs` that could not go straight to their client.
        """
        return await self._core.status()

    # State that the pool keeps, and that a worker takes on when it joins

    async def pause_generation(
        self,
        *,
        mode: m.PauseMode = "abort",
        wait_for_inflight_requests: bool | None = None,
        clear_cache: bool = True,
        model: str | None = None,
    ) -> None:
        """Pause every worker until `resume_generation`. Requests that are sent meanwhile wait.

        `mode` says what becomes of running requests:

        - "abort" ends live requests with their tokens so far, and runs stored ones again later.
        - "wait" lets them finish. `wait_for_inflight_requests=True` means the same.
        - "keep" freezes them, to go on afterwards.

        With `clear_cache`, the engines also empty their caches, as in vLLM.
        """
        mode = _checked_mode("wait" if wait_for_inflight_requests else mode)
        await self._control(m.ChangeState(model, "pause", mode, bool(clear_cache)))

    async def resume_generation(self, *, model: str | None = None) -> None:
        """Let the workers run requests again after `pause_generation`."""
        await self._control(m.ChangeState(model, "resume"))

    async def is_paused(self, *, model: str | None = None) -> bool:
        """Return whether the pool is paused. As in vLLM, a pool that sleeps is paused too."""
        state = await self._state(model)
        return state["paused"] or state["sleep_level"] is not None

    async def sleep(self, level: int = 1, mode: m.PauseMode = "abort", *, model: str | None = None) -> None:
        """Free the GPUs' memory until `wake_up`, for example for a training step.

        Level 0 only pauses. Level 1 frees the cache and moves the weights to main memory. Level 2 discards both, so
        that waking loads the weights again. On a GPU, 1 and 2 need the engine option `enable_sleep_mode=True`.

        `mode` says what becomes of running requests, as in `pause_generation`. Requests that are sent meanwhile wait,
        and no engine starts.
        """
        if level not in (0, 1, 2):
            raise UsageError("level: give 0, 1 or 2")
        checked: Any = int(level)
        await self._control(m.ChangeState(model, "sleep", _checked_mode(mode), level=checked))

    async def wake_up(self, tags: Sequence[str] | None = None, *, model: str | None = None) -> bool:
        """Wake the pool after `sleep`, and return whether it is now wholly awake.

        `tags` wakes only a part: `["weights"]` or `["kv_cache"]`.
        """
        if tags is not None and not set(tags) <= {"weights", "kv_cache", "scheduling"}:
            raise UsageError("tags: give a list of 'weights' and 'kv_cache'")
        checked: Any = tags and list(tags)
        return (await self._control(m.ChangeState(model, "wake", "keep", tags=checked)))["sleep_level"] is None

    async def is_sleeping(self, *, model: str | None = None) -> bool:
        """Return whether the pool sleeps, wholly or in part."""
        return (await self._state(model))["sleep_level"] is not None

    async def reload_weights(
        self, path: str | os.PathLike[str], version: str, mode: m.PauseMode = "wait", *, model: str | None = None
    ) -> None:
        """Load another checkpoint of the same model into every engine, without restarting them.

        - `path` is a folder that the workers can read, or a name on the Hub. Keep it there, since a restart and a
          wake from level 2 read it again. If it is gone, loading another mends the pool.
        - `version` is your label for these weights. Outputs carry it as `weight_version`.
        - `mode` says what becomes of running requests, as in `pause_generation`. With "keep" they go on with the new
          weights, and a sample's `weight_versions` say which tokens came from which.

        Adapters are restored, and caches are cleared. During a sleep, it wakes only the weights.

        A checkpoint that lacks a tensor is refused, unless that is tied to another, or belongs to a draft head, which
        then stays as it was. Raises a `PoolError` if a worker cannot load the weights. If none can, the pool keeps
        those that it has. A load that fails halfway may cost each engine a restart.
        """
        check_text("version", version or "", limits.NAME_CHARS)
        change = m.ChangeState(
            model, "reload", _checked_mode(mode), name=version, path=as_seen_by_workers("path", path)
        )
        await self.model_info(model=model)  # waits for a worker that is restarting
        await self._control(change)

    async def get_weight_version(self, *, model: str | None = None) -> str:
        """Return the `version` of the last `reload_weights`, or "default" if there has been none."""
        return str((await self._state(model))["weights"]["version"])

    async def add_lora(self, lora_request: LoRARequest | Any, *, model: str | None = None) -> bool:
        """Load the adapter of a `LoRARequest` on every worker, ahead of its requests, and return True.

        One with the same name is replaced. The pool needs `enable_lora=True`. Raises a `PoolError` if the adapter
        cannot be loaded.
        """
        name, path = check_lora(lora_request)
        number = getattr(lora_request, "lora_int_id", None)
        if not isinstance(number, int) or not 0 < number < 2**63:
            raise UsageError("lora_request: its lora_int_id must be a whole number from 1")
        await self._control(m.ChangeState(model, "add_adapter", "keep", name=name, path=path, number=number))
        return True

    async def remove_lora(self, lora_id: int | str, *, model: str | None = None) -> bool:
        """Unload an adapter that `add_lora` loaded, by its id or its name, and return whether the pool had it.

        Raises a `UsageError` if several adapters have that id.
        """
        adapters = (await self._state(model))["adapters"]
        names = [name for name, adapter in adapters.items() if lora_id in (name, adapter["number"])]
        if len(names) > 1:
            raise UsageError(f"lora_id: {', '.join(names)} all have the id {lora_id}, so give a name")
        for name in names:
            await self._control(m.ChangeState(model, "remove_adapter", "keep", name=name))
        return bool(names)

    async def list_loras(self, *, model: str | None = None) -> set[int]:
        """Return the ids of the adapters that `add_lora` has loaded."""
        return {adapter["number"] for adapter in (await self._state(model))["adapters"].values()}

    # Calls to the workers that are there now

    async def check_health(self, *, model: str | None = None) -> None:
        """Raise a `PoolError` unless there is an engine, and each one answers."""
        await self._ask("check_health", model)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False, *, model: str | None = None
    ) -> bool:
        """Empty each engine's prefix cache, and return False if an engine was too busy to.

        With `reset_running_requests`, running requests give up their blocks and compute them again. With
        `reset_connector`, a KV connector's cache is emptied too.
        """
        arguments = {"reset_running_requests": reset_running_requests, "reset_connector": reset_connector}
        return all(await self._ask("reset_prefix_cache", model, arguments))

    async def reset_mm_cache(self, *, model: str | None = None) -> None:
        """Empty each engine's cache of processed images and other media."""
        await self._ask("reset_mm_cache", model)

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        worker: str | int | None = None,
        model: str | None = None,
    ) -> list[Any]:
        """Call a method of vLLM's worker class on every rank, and return a list of the results, worker by worker.

        - `method` is a name, since code is never sent. The engine option `worker_extension_cls` adds methods.
        - `timeout` is the seconds after which the call raises.
        - `args` and `kwargs` are the method's, and must be plain data. A result that is not comes as its `repr`.
        - `worker` picks one worker, by its id or its rank.
        """
        if not isinstance(method, str):
            raise UsageError("method: give a name, since code is never sent. worker_extension_cls adds methods")
        check_seconds("timeout", timeout)
        if not (isinstance(worker, int) and 0 <= worker < 2**63):
            check_text("worker", worker, limits.NAME_CHARS)
        arguments = {"method": method, "timeout": timeout, "args": args, "kwargs": kwargs}
        answers = await self._ask("collective_rpc", model, arguments, worker, timeout_s=timeout)
        return [result for ranks in answers for result in ranks]

    async def start_profile(self, profile_prefix: str | None = None, *, model: str | None = None) -> None:
        """Start vLLM's profiler in every engine. It needs the engine option `profiler_config`.

        `profile_prefix` goes into the names of the traces.
        """
        check_text("profile_prefix", profile_prefix, limits.NAME_CHARS)
        await self._ask("start_profile", model, {"profile_prefix": profile_prefix})

    async def stop_profile(self, *, model: str | None = None) -> None:
        """Stop the profiler that `start_profile` started, and have each engine write its trace."""
        await self._ask("stop_profile", model)

    async def do_log_stats(self, *, model: str | None = None) -> None:
        """Have each worker write a line about its load to its log."""
        await self._ask("do_log_stats", model)

    async def scale(self, workers: int, drain_timeout: float = 300, *, model: str | None = None) -> None:
        """Grow or drain the pool to this many workers, and wait until it is so.

        New workers start on the pool's unused GPUs. Those with the highest ranks leave first, and get `drain_timeout`
        seconds to finish their requests. Raises a `PoolError` if the GPUs cannot hold so many, or if the pool sleeps.
        """
        if not isinstance(workers, int) or workers < 1:
            raise UsageError("workers: give a whole number from 1")
        check_seconds("drain_timeout", drain_timeout)
        if await self.is_sleeping(model=model):
            raise PoolError("wake the pool before scaling it, since no engine starts during a sleep", "control_failed")
        name = (await self.model_info(model=model))["name"]
        await scaling.scale(self._core.overview, self._ask, name, workers, drain_timeout)

    async def scale_elastic_ep(
        self, new_data_parallel_size: int, drain_timeout: float = 300, *, model: str | None = None
    ) -> None:
        """Grow or drain the pool to `new_data_parallel_size` workers. This is `scale` under vLLM's name."""
        await self.scale(new_data_parallel_size, drain_timeout, model=model)

    # Look-ups

    async def model_info(self, *, model: str | None = None) -> dict[str, Any]:
        """Return a dict that describes the model as the engines run it, in place of vLLM's `model_config`.

        Its keys are `name`, `max_model_len`, `max_num_seqs`, `max_num_batched_tokens`, `has_chat_template`,
        `is_pooling`, `default_sampling_params`, `tokenizer`, `tokenizer_revision`, `shared_attention`,
        `shared_attention_reason`, `speculation` and `speculation_reason`. Like `tokenize` and the other questions to
        an engine, it waits up to `connect_timeout` seconds for a first worker.
        """
        info = await self._look_up("model_info", model)
        return {"name": info["name"], **{key: info[key] for key in _INFO_KEYS}}

    async def get_supported_tasks(self, *, model: str | None = None) -> tuple[str, ...]:
        """Return the names of the tasks that the model can do, such as "generate" or "embed"."""
        return tuple(await self._look_up("get_supported_tasks", model))

    async def is_tracing_enabled(self, *, model: str | None = None) -> bool:
        """Return whether the engines send OpenTelemetry traces."""
        return bool(await self._look_up("is_tracing_enabled", model))

    async def get_default_sampling_params(self, *, model: str | None = None) -> SamplingParams:
        """Return the `SamplingParams` of the model's generation config, which a call uses if it is given none."""
        return SamplingParams(**(await self.model_info(model=model))["default_sampling_params"])

    async def tokenize(self, text: str, add_special_tokens: bool = True, *, model: str | None = None) -> list[int]:
        """Return the token ids of one text, from a worker's tokenizer.

        `add_special_tokens` lets the tokenizer add its own, such as the BOS token.
        """
        if not isinstance(text, str):
            raise UsageError("text: give one string")
        return list(await self._look_up("tokenize", model, {"text": text, "special": add_special_tokens}))

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        """Return the text of these token ids, from a worker's tokenizer."""
        return str(await self._look_up("detokenize", model, {"token_ids": token_ids}))

    async def get_tokenizer(self, *, model: str | None = None) -> Any:
        """Return the model's tokenizer, loaded in this process by transformers.

        Raises a `UsageError` without transformers, and a `PoolError` if this machine cannot load the tokenizer's files.
        `tokenize` and `detokenize` need neither.
        """
        if model not in self._tokenizers:
            info = await self.model_info(model=model)
            self._tokenizers[model] = await asyncio.to_thread(_load_tokenizer, info, self._core.trust_remote_code)
        return self._tokenizers[model]

    async def _state(self, model: str | None) -> Any:
        return await self._control(m.GetState(model))

    async def _look_up(self, method: m.LookUp, model: str | None, arguments: dict[str, Any] | None = None) -> Any:
        """It waits for a first worker as long as it would for the broker."""
        deadline = time.monotonic() + self._core.connect_timeout
        while True:
            try:
                return (await self._ask(method, model, arguments, any_one=True))[0]
            except PoolError as error:
                if error.code != "no_worker" or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.1)

    async def _ask(
        self,
        method: m.Method,
        model: str | None,
        arguments: dict[str, Any] | None = None,
        worker: str | int | None = None,
        *,
        any_one: bool = False,
        timeout_s: float | None = None,
    ) -> list[Any]:
        try:
            packed = pack_fields(arguments or {})
        except RequestError as error:
            raise UsageError(error.message) from None
        if len(packed) > limits.REQUEST_BYTES:
            raise UsageError(f"the arguments of {method} have over {limits.REQUEST_BYTES:,} bytes")
        values = await self._control(m.AskWorkers(model, method, packed, worker, any_one), timeout_s)
        return [unpack_value(value) for value in values]

    async def _control(self, call: m.ModelCall, timeout_s: float | None = None) -> Any:
        check_text("model", call.model)
        call.model = call.model or self._core.model
        reply = asyncio.ensure_future(self._core.connection.call(call, timeout_s))
        try:
            while not (await asyncio.wait([reply], timeout=_NOTICE_S))[0]:
                log.warning("Still waiting for the workers; `promptmill status` shows what each is doing")
            return reply.result()
        finally:
            reply.cancel()


def _load_tokenizer(info: Mapping[str, Any], trust_remote_code: bool) -> Any:
    if info["tokenizer"] is None:
        raise UsageError(f"{info['name']} has no tokenizer; `tokenize` and `detokenize` still work")
    hide_what_cannot_load()
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError("get_tokenizer needs transformers; `tokenize` and `detokenize` work without it") from None
    try:
        revision = info["tokenizer_revision"]
        return AutoTokenizer.from_pretrained(info["tokenizer"], revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise PoolError(f"cannot load the tokenizer {info['tokenizer']} on this machine: {error}") from None


def _checked_mode(mode: m.PauseMode) -> m.PauseMode:
    if mode not in ("abort", "wait", "keep"):
        raise UsageError("mode: give 'abort', 'wait' or 'keep'")
    return mode
