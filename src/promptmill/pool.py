"""A client with a broker and workers of its own."""

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from .client.cache.answer_cache import AnswerCache, cache_folder
from .client.cache.fingerprints import PoolFingerprints, weights_of
from .clients import Client
from .errors import JobError, PoolError, UsageError
from .launch.launcher import Launch
from .launch.pool_models import PoolModels
from .protocol import keys
from .worker.supervision.settings import DEFAULT_SIZE, Settings


class Pool(Client):
    """Starts a model on every GPU of this machine, and is a `Client` of it.

        with Pool("Qwen/Qwen3-8B", max_model_len=8192) as pool:
            outputs = pool.generate(["The capital of France is"], SamplingParams(temperature=0, max_tokens=20))
        print(outputs[0].text)

    - `model` is a name on the Hugging Face Hub, or a folder.
    - `state` is a folder for the stored jobs, which then outlive the pool.
    - `gpus` says which GPUs to use, as in `[0, 1]` or "0,1". The default is all that are visible.
    - `tensor_parallel_size` is the GPUs for each worker. If you leave it out, a model that one GPU cannot hold is
      divided among as few as can.
    - `workers` is how many engines to start. "auto" is one for each group of GPUs, and more for a small model.
    - `engine="sim"` needs no model, and answers with the prompt's own words. It is for testing a program.
    - `launcher="ray"` starts the workers on a Ray cluster.
    - `base_url` starts no model, and calls `model` at that OpenAI-compatible server. The key is `api_key`, or else
      `$OPENAI_API_KEY`. The pool finds the server's pace, within any `requests_per_minute` and `tokens_per_minute`.
    - `keep_warm`, such as "15m" or a number of seconds, leaves the engines running until they are idle for that long.
      The next `Pool` or `promptmill run` with the same model and options then starts at once.
    - `lazy=True` returns at once, and loads each model when a call first needs it. A `map` whose answers are all kept
      then loads none.
    - `seed`, `listen` and `cache` are as in `Client`.
    - `engine_options` are those of `vllm.LLM`, as text, numbers, lists and dicts. They also include the options of
      `promptmill worker` for the engines, with underscores, such as `served_model_name` and `load_timeout`.

    Making one returns once the workers are ready. It raises a `UsageError` for a wrong option, a `PoolError` if the
    model cannot start, and a `StateError` if the `state` folder cannot be used. The workers end with the `with` block,
    with `close`, or with this process, unless they are kept warm.

    Other processes can join with `Client(pool.address)`. On Ray they also need `key=pool.key_file`, which is otherwise
    None.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        state: str | os.PathLike[str] | None = None,
        *,
        gpus: str | Sequence[int | str] | None = None,
        tensor_parallel_size: int = DEFAULT_SIZE,
        workers: int | Literal["auto"] = "auto",
        engine: Literal["vllm", "sim"] = "vllm",
        launcher: Literal["local", "ray"] = "local",
        base_url: str | None = None,
        api_key: str | None = None,
        keep_warm: str | float | timedelta | None = None,
        lazy: bool = False,
        seed: int | None = None,
        listen: str | None = "auto",
        cache: str | os.PathLike[str] | None = None,
        **engine_options: Any,
    ) -> None:
        settings = Settings.of(
            model,
            engine_options | {"base_url": base_url, "api_key": api_key},
            gpus=gpus,
            tensor_parallel_size=tensor_parallel_size,
            workers=workers,
            engine=engine,
            launcher=launcher,
            keep_warm=keep_warm,
        )
        settings.refuse_follower()
        settings.check_can_start()
        cache_folder("cache", cache)
        self._first, self._pid = settings, os.getpid()
        with contextlib.ExitStack() as stack:
            broker = Launch(Path(state) if state else None)
            stack.callback(broker.stop)
            bind, key = broker.open_to_ray(None, None) if launcher == "ray" else (None, None)
            self.key_file = key.with_name("admin.key") if key else None
            address = broker.start_broker(bind, key=key)
            if state:
                _wake_and_resume(address, settings.served_model, self.key_file)
            super().__init__(address, settings.served_model, self.key_file, listen=listen, seed=seed, cache=cache)
            self._core.trust_remote_code = bool(engine_options.get("trust_remote_code"))
            broker.on_error = self._core.fail
            logs = broker.logs if state else None
            self._models = PoolModels(
                address, keys.own(key, "worker"), self._core.ask, self._core.fail, logs, lazy=lazy
            )
            stack.callback(self._models.stop)
            stack.callback(super().close)
            self._models.add(settings)
            self._stack = stack.pop_all()

    def add_model(
        self,
        name: str | os.PathLike[str],
        *,
        gpus: str | Sequence[int | str] | None = None,
        workers: int | Literal["auto"] = "auto",
        base_url: str | None = None,
        api_key: str | None = None,
        **engine_options: Any,
    ) -> None:
        """Add another model, such as a judge, and return once its workers are ready.

        A call chooses it with `model=name`. The arguments are as in `Pool`. A model at a `base_url` needs no GPU.

        Models that have a GPU in common take turns on it, unless each has a `gpu_memory_utilization` and these fit
        together. One then runs until it has no calls left, while the other's calls gather. Such a model, like any of a
        lazy pool, is loaded by its first call, so this returns at once. Models that take turns refuse
        `collective_rpc`.

        Raises a `UsageError` if the pool already has a model of this name.
        """
        first = self._first
        own = {name: engine_options.pop(name) for name in ("tensor_parallel_size", "engine") if name in engine_options}
        same: dict[str, Any] = {} if base_url or first.api else {"engine": first.engine, "launcher": first.launcher}
        same |= {} if base_url else {"keep_warm": first.keep_warm}
        options = engine_options | {"base_url": base_url, "api_key": api_key}
        settings = Settings.of(name, options, gpus=gpus, workers=workers, **same | own)
        settings.check_can_start()
        for rival in filter(self._models.is_loaded, self._models.rivals_of(settings)):
            identity = self._background.run(PoolFingerprints(self._core.connection).identity(rival, None))
            if not all(map(weights_of, identity.fingerprints)):
                raise UsageError(
                    f"{rival} would have to take turns with {settings.served_model}, and would lose what "
                    "collective_rpc has changed. Give each model its own gpus, or a gpu_memory_utilization"
                )
        self._models.add(settings)

    def close(self) -> None:
        """Stop the workers and the broker. Stored jobs are lost, unless the pool has a `state` folder."""
        if os.getpid() == self._pid:
            self._stack.close()
        super().close()

    @property
    def _launch(self) -> Launch | None:
        """Of the first model's workers."""
        return self._models.launch_of(self._first.served_model)

    def _fingerprints(self, model: str | None, notes: AnswerCache) -> PoolFingerprints:
        from .run.on_demand_fingerprints import OnDemandFingerprints

        return OnDemandFingerprints(self._core, model, self._models, notes)


def _wake_and_resume(address: str, model: str, key: Path | None) -> None:
    """The pool that last used this folder may have been closed while it was paused or asleep."""
    with Client(address, model, key) as client, contextlib.suppress(PoolError, JobError):
        if client.is_sleeping():
            client.wake_up()
        if client.is_paused():
            client.resume_generation()
