"""LoRA adapters. An engine numbers them itself, since two clients may both call theirs 1."""

import asyncio
from contextlib import suppress
from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from promptmill.errors import RequestError

from ..adapter_files import adapter_version, is_on_the_hub, known_adapter
from .failure_causes import in_brief
from .ranks import adapter_matching


class Adapters:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._ids = count(1)
        self._loading = asyncio.Lock()
        self._loaded: dict[str, Any] = {}  # by name and version
        self._objections: dict[str, str] = {}  # to the versions that do not fit the model
        self._downloads: dict[str, str] = {}  # the folders of those from the Hub, by their repositories
        self.paths: dict[str, str] = {}  # of those that the pool has, which OpenAI bodies may name as their model

    async def get(self, name: str, path: str) -> Any:
        """It is loaded first, because a request with an adapter that cannot load kills the engine."""
        if self._llm.vllm_config.lora_config is None:
            raise RequestError("lora_request: start the pool with --enable-lora (in Python, enable_lora=True)")
        version = adapter_version(name, path)
        async with self._loading:
            if version not in self._loaded and version not in self._objections:
                await self._load(version, path)
        if version in self._objections:
            raise RequestError(f"lora_request: {path} {self._objections[version]}")
        return self._loaded[version]

    async def folder_of(self, path: str) -> str:
        """One on the Hub is downloaded once, so that it stays the same for as long as this engine lives."""
        if path not in self._downloads and is_on_the_hub(path):
            with suppress(Exception):  # vLLM tries again when it loads the adapter, and then says what is wrong.
                if (folder := await asyncio.to_thread(get_adapter_absolute_path, path)) != path:
                    self._downloads[path] = folder
                    known_adapter.cache_clear()
        return self._downloads.get(path, path)

    async def _load(self, version: str, path: str) -> None:
        try:
            request = LoRARequest(version, next(self._ids), await self.folder_of(path))
            # On a thread, so that the loop finds the digest ready when the first answer needs it.
            await asyncio.to_thread(known_adapter, path, version)
            await self._llm.add_lora(request)
            objection = await adapter_matching.objection(self._llm, request)
        except Exception as error:
            raise RequestError(f"lora_request: cannot load {path}: {in_brief(error)}") from None
        if objection:
            self._objections[version] = objection
            await self._llm.remove_lora(request.lora_int_id)
        else:
            self._loaded[version] = request

    async def add(self, name: str, path: str) -> None:
        await self.get(name, path)
        self.paths[name] = path

    async def remove(self, name: str) -> None:
        self.paths.pop(name, None)
        for version in [version for version in self._loaded if version.rpartition("@")[0] == name]:
            await self._llm.remove_lora(self._loaded.pop(version).lora_int_id)

    def forget_all(self) -> None:
        """vLLM has dropped them, as it does when its weights are reloaded."""
        self._loaded.clear()
