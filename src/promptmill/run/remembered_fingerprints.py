"""Which fingerprints a run's own engines would give, known without starting them.

Only an engine can say that, since it works out values such as the dtype. So what it says is noted among the answers,
under the digests of the model's files and the options that bear on it.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from promptmill.client.cache.answer_cache import MODEL_NOTE, AnswerCache
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerId, AnswerKeys, Content, Lora
from promptmill.client.transport.connection import Connection
from promptmill.errors import JobError, PoolError
from promptmill.fingerprint import FIELDS, UNSET, ModelIdentity, differences
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of
from promptmill.worker.engines.adapter_files import adapter_files
from promptmill.worker.engines.model_files import ModelFiles, changed_at, digest_of_files
from promptmill.worker.machine import vllm_builds
from promptmill.worker.supervision.config_file import options_in_file
from promptmill.worker.supervision.gpus import compute_capability, visible_gpus

from .spec import PoolSpec

_CONFIRM_S = 2.0


class _Files(NamedTuple):
    parts: dict[str, str]
    changed_at: float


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
        assert spec.settings
        self._settings = spec.settings
        self._options = options_in_file(spec.settings.engine_options) | spec.settings.engine_options.by_name()
        self._assumed: dict[Lora | None, ModelIdentity | None] = {}
        self._checked: set[Lora | None] = set()

    async def identity(self, model: str | None, lora: Lora | None, *, fresh: bool = False) -> ModelIdentity:
        """As `PoolFingerprints.identity`."""
        is_ours = model in (None, self._spec.model)
        if not self._has_loaded():
            if is_ours and lora not in self._assumed:
                self._assumed[lora] = await asyncio.to_thread(self._recall, lora)
            if is_ours and (assumed := self._assumed[lora]):
                return assumed
            await asyncio.to_thread(self._start_workers)
        identity = await super().identity(model, lora, fresh=fresh)
        if is_ours and lora not in self._checked:
            self._checked.add(lora)
            await asyncio.to_thread(self._remember, lora, identity)
            assumed = self._assumed.get(lora)
            if assumed and assumed.parts != identity.parts:
                changes = "; ".join(differences(assumed.parts, identity.parts)) or "its adapter cannot be read"
                raise JobError(
                    f"the model that has loaded is not the one whose kept answers this run began to reuse: {changes}. "
                    "The output is unchanged; run the command again, with --update if it has no --fn",
                    "conflict",
                )
        return identity

    async def parts_from_files(self, lora: Lora | None) -> dict[str, str]:
        """The digests of the files of the model and of the adapter, if this machine has them."""
        files = await asyncio.to_thread(self._look_at_files, lora)
        return files.parts if files else {}

    async def confirm(self, *loras: Lora | None) -> None:
        """As `PoolFingerprints.confirm`."""
        # Finished rows must not wait for an engine that died after the last of them.
        with suppress(TimeoutError, PoolError):
            async with asyncio.timeout(_CONFIRM_S):
                for lora in {*self._assumed, *loras} if self._has_loaded() else ():
                    await self.identity(self._spec.model, lora)

    def _recall(self, lora: Lora | None) -> ModelIdentity | None:
        # For a model that has never answered here, the engine starts at once, and its files are hashed meanwhile.
        if self._find(_key(self._settings.model)) is None or (files := self._look_at_files(lora)) is None:
            return None
        note = self._find(self._key_of(files))
        return replace(ModelIdentity(**unpack(note.body)), files_changed_at=files.changed_at) if note else None

    def _remember(self, lora: Lora | None, identity: ModelIdentity) -> None:
        files = self._look_at_files(lora)
        # The files may have changed since the engine loaded them.
        if files and files.parts.items() <= identity.parts.items():
            keys = _key(self._settings.model), self._key_of(files)
            self._cache.add([CacheEntry(key, MODEL_NOTE, OK, pack(asdict(identity))) for key in keys])

    def _find(self, key: bytes) -> CacheEntry | None:
        return self._cache.find([(key, [MODEL_NOTE])])[0]

    def _look_at_files(self, lora: Lora | None) -> _Files | None:
        """None where the files are not all on this machine, or are not what the workers will load."""
        settings = self._settings
        if settings.engine not in ("vllm", "sim") or settings.launcher != "local" or settings.workers == 0:
            return None
        with suppress(OSError, ValueError):
            model = ModelFiles(settings.model, self._options, settings.engine)
            adapter = adapter_files(lora[1]) if lora else []
            if (model.are_here or settings.engine == "sim") and (adapter or not lora):
                parts = model.digests() | {"adapter": digest_of_files(adapter) if adapter else UNSET}
                return _Files(parts, max(model.changed_at, changed_at(adapter)))
        return None

    def _key_of(self, files: _Files) -> bytes:
        settings = self._settings
        # Where vLLM fits the context to the memory, any option may change its length.
        fits_the_context = str(self._options.get("max-model-len")) in ("auto", "-1")
        options = {name: value for name, value in self._options.items() if name in FIELDS or fits_the_context}
        machine = None if settings.engine == "sim" else [vllm_builds(), bool(visible_gpus()), compute_capability()]
        return _key([settings.engine, settings.model, files.parts, options, machine])


def _key(facts: Any) -> bytes:
    text = json.dumps(["identity", facts], sort_keys=True, default=str)
    return AnswerKeys("", None, "").key(AnswerId(Content(digest_of(text.encode())), 0))
