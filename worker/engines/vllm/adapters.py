"""LoRA adapters. An engine numbers them itself, since two clients may both call theirs 1."""

import asyncio
from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest

from promptmill.errors import RequestError

from ..request_checks import adapter_version
from .failure_causes import in_brief
from .ranks import adapter_matching


class Adapters:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._ids = count(1)
        self._loading = asyncio.Lock()
        self._loaded: dict[str, Any] = {}  # by name and version
        self._objections: dict[str, str] = {}  # to the versions that do not fit the model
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

    async def _load(self, version: str, path: str) -> None:
        request = LoRARequest(version, next(self._ids), path)
        try:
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
