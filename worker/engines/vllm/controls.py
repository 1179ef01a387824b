"""The controls of the `Engine` protocol, on vLLM."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptmill.errors import PoolError

from .. import EngineSpec
from ..model_files import KnownFiles, changed_at, digest_of_files, local_states
from . import weight_files
from .adapters import Adapters

_HEALTH_S = 60.0
_PASSED_ON = frozenset(
    {
        *("get_supported_tasks", "reset_prefix_cache", "reset_mm_cache", "collective_rpc"),
        *("start_profile", "stop_profile", "is_tracing_enabled"),
    }
)


class Controls:
    _llm: Any
    _adapters: Adapters

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._tensors: weight_files.Tensors = {}  # of the checkpoint that the engine started with
        self.is_running = asyncio.Event()
        self.is_running.set()

    async def pause(self, *, clear_cache: bool) -> None:
        self.is_running.clear()
        await self._llm.pause_generation(mode="keep", clear_cache=clear_cache)

    async def resume(self) -> None:
        await self._llm.resume_generation()
        self.is_running.set()

    def check_can_sleep(self) -> None:
        if self._llm.vllm_config.device_config.device_type != "cpu" and not self._llm.model_config.enable_sleep_mode:
            raise PoolError("to free its memory, a pool must be started with --enable-sleep-mode")

    # Straight to the ranks. vLLM's own `wake_up` would run the requests before the weights were back.

    async def sleep(self, level: int) -> None:
        await self.pause(clear_cache=True)
        await self._llm.collective_rpc("sleep", kwargs={"level": level})

    async def wake(self, tags: list[str]) -> None:
        await self._llm.collective_rpc("wake_up", kwargs={"tags": tags})

    def _note_tensors(self) -> None:
        """Call this at the start, since a trainer may later replace the checkpoint."""
        config = self._llm.vllm_config
        with suppress(Exception):  # vLLM has loaded it, perhaps from a place or in a format that only it can read.
            folder = weight_files.folder_of(
                config.model_config.model, config.model_config.revision, config, download=False
            )
            self._tensors = weight_files.tensors_in(weight_files.files_in(folder, config), config)

    async def check_weights(self, path: str) -> None:
        await asyncio.to_thread(weight_files.check, path, self._llm.vllm_config, self._tensors)

    async def load_weights(self, path: str | None) -> KnownFiles:
        # By its folder, since vLLM forgets the revision once it has loaded other weights.
        config, model = self._llm.vllm_config, path or self._spec.model
        revision = None if path else config.model_config.revision
        folder = await asyncio.to_thread(weight_files.folder_of, model, revision, config, download=False)
        files = weight_files.files_in(folder, config)
        states = local_states(files)
        self._adapters.forget_all()
        # Loading needs room, and the extensible cache lends its own only from a pause that has cleared it.
        await self.pause(clear_cache=True)
        hashing = asyncio.get_running_loop().run_in_executor(None, _know, folder, files, config)
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        known = await hashing
        if local_states(weight_files.files_in(folder, config)) != states:
            raise PoolError(f"the checkpoint in {model} changed while it was loading")
        return known

    async def add_adapter(self, name: str, path: str) -> None:
        await self._adapters.add(name, path)

    async def remove_adapter(self, name: str) -> None:
        await self._adapters.remove(name)

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        match method:
            case "check_health":
                # vLLM's own check passes on a core that has stopped reading.
                try:
                    await asyncio.wait_for(self._llm.is_sleeping(), _HEALTH_S)
                except TimeoutError:
                    raise PoolError(f"the engine did not answer within {_HEALTH_S:g} s") from None
            case "download_adapter":
                await self._adapters.folder_of(arguments["path"])
            case "tokenize":
                encode = self._llm.get_tokenizer().encode
                return await asyncio.to_thread(encode, arguments["text"], add_special_tokens=arguments["special"])
            case "detokenize":
                return await asyncio.to_thread(self._llm.get_tokenizer().decode, arguments["token_ids"])
            case _ if method in _PASSED_ON:
                return await getattr(self._llm, method)(**arguments)
        return None


def _know(folder: Path, files: list[Path], config: Any) -> KnownFiles:
    return KnownFiles(digest_of_files(files), weight_files.old_digest(str(folder), None, config), changed_at(files))
