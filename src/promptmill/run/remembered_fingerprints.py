"""Which fingerprints a run's own engines would give, known without starting them.

Only an engine can say that. So what it says is kept among the answers, under a digest of all that it was started with.
"""

import asyncio
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from promptmill.client.cache.answer_cache import MODEL_NOTE, AnswerCache
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerId, AnswerKeys, Content, Lora
from promptmill.client.transport.connection import Connection
from promptmill.errors import JobError, PoolError
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of
from promptmill.worker.machine import vllm_builds
from promptmill.worker.supervision.gpus import visible_gpus

from .spec import PoolSpec

_CONFIRM_S = 2.0


class RememberedFingerprints(PoolFingerprints):
    """Starts the workers if it has nothing to go by, and checks what it went by once they have loaded."""

    def __init__(
        self,
        connection: Connection,
        spec: PoolSpec,
        cache: AnswerCache,
        start_workers: Callable[[], None],
        has_loaded: Callable[[], bool],
    ) -> None:
        super().__init__(connection)
        self._spec, self._cache, self._start_workers, self._has_loaded = spec, cache, start_workers, has_loaded
        self._assumed: dict[Lora | None, list[str] | None] = {}
        self._checked: set[Lora | None] = set()

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """As `PoolFingerprints.get`."""
        is_ours = model in (None, self._spec.model)
        if not self._has_loaded():
            if is_ours and lora not in self._assumed:
                self._assumed[lora] = await asyncio.to_thread(self._recall, lora)
            if is_ours and (assumed := self._assumed[lora]):
                return assumed
            await asyncio.to_thread(self._start_workers)
        fingerprints = await super().get(model, lora)
        if is_ours and lora not in self._checked:
            self._checked.add(lora)
            await asyncio.to_thread(self._remember, lora, fingerprints)
            if (assumed := self._assumed.get(lora)) and assumed[:1] != fingerprints[:1]:
                raise JobError(
                    "the model that has loaded is not the one whose kept answers this run began to reuse. The output "
                    "is unchanged; run the command again, with --update if it has no --fn",
                    "conflict",
                )
        return fingerprints

    async def confirm(self, *loras: Lora | None) -> None:
        """As `PoolFingerprints.confirm`."""
        # Finished rows must not wait for an engine that died after the last of them.
        with suppress(TimeoutError, PoolError):
            async with asyncio.timeout(_CONFIRM_S):
                for lora in {*self._assumed, *loras} if self._has_loaded() else ():
                    await self.get(None, lora)

    def _recall(self, lora: Lora | None) -> list[str] | None:
        [kept] = self._cache.find([(key, [MODEL_NOTE])]) if (key := self._key(lora)) else [None]
        return list(unpack(kept.body)) if kept else None

    def _remember(self, lora: Lora | None, fingerprints: list[str]) -> None:
        if key := self._key(lora):
            self._cache.add([CacheEntry(key, MODEL_NOTE, OK, pack(fingerprints))])

    def _key(self, lora: Lora | None) -> bytes | None:
        """None where this machine cannot see the model's files."""
        settings = self._spec.settings
        assert settings
        options = settings.engine_options.by_name()
        is_simulated = settings.engine == "sim"
        model_files = [settings.model] if is_simulated else _files_of(settings.model, options)
        if not model_files or settings.launcher != "local" or settings.workers == 0:
            return None
        machine = None if is_simulated else [vllm_builds(), bool(visible_gpus())]
        # An option may name a file or a folder, such as a chat template, which can be edited under the same name.
        named = [_listing(value) for value in [*options.values(), lora and lora[1]] if isinstance(value, str)]
        facts = json.dumps([settings.engine, model_files, options, lora, named, machine], sort_keys=True, default=str)
        return AnswerKeys("", None, "").key(AnswerId(Content(digest_of(facts.encode())), 0))


def _files_of(model: str, options: dict[str, object]) -> list[object]:
    if os.path.exists(model):  # noqa: PTH110, which unlike `Path.exists` takes any text
        return _listing(model)
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, "config.json", options.get("download-dir"), options.get("revision"))
        return [config] if isinstance(config, str) else []  # its path has the commit
    return []


def _listing(name: str) -> list[object]:
    """The name, the size and the time of a file, or of each file in a folder."""
    with suppress(OSError, ValueError):
        path = Path(name).resolve()
        found = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in found]
    return []
