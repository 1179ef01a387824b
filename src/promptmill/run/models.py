"""Which kept answers stand for a run's models, and whether each model's name has stood for one model."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Iterable

from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import Lora
from promptmill.errors import UsageError
from promptmill.fingerprint import CHANGED, ModelIdentity
from promptmill.protocol.bodies import Answer

from .contents import Maker
from .spec import RunSpec
from .state import Manifest, State

UNNAMED_CHANGE = "its weights, its adapter or an option that changes an answer has changed"
NEWER_FILES = (
    "an earlier release kept these answers, and the model's files are newer than they are. It read only samples of "
    "the weights, so nothing shows that they are the same. If they are, --allow-mixed adopts the answers; or else "
    "--update makes new ones"
)


class RunModels(PoolFingerprints):
    """Stands between a run and its pool's fingerprints. The coroutines run on the connection's loop."""

    def __init__(self, spec: RunSpec, state: State, manifest: Manifest, pool: PoolFingerprints) -> None:
        self._spec, self._state, self._manifest, self._pool = spec, state, manifest, pool
        self._by_old_fingerprint: dict[str, ModelIdentity] = {}
        self._made_by: defaultdict[tuple[str | None, Lora | None], set[str]] = defaultdict(set)
        self._spanning: set[tuple[str | None, Lora | None]] = set()  # one answer had two versions of them

    async def identity(self, model: str | None, lora: Lora | None, *, fresh: bool = False) -> ModelIdentity:
        """As `PoolFingerprints.identity`."""
        identity = await self._pool.identity(model, lora, fresh=fresh)
        for old in identity.old_fingerprints:
            if old not in identity.fingerprints:
                self._by_old_fingerprint[model_of(old)] = identity
        return identity

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """The fingerprints under which to look for an answer. The first is the one that a new answer gets."""
        identity, manifest = await self.identity(model, lora), self._manifest
        name = json.dumps([model or self._spec.pool.model, lora])
        earlier = manifest.models.get(name, [])
        if self._spec.pipeline and not set(identity.fingerprints) <= set(earlier):
            manifest.models = manifest.models | {name: [*dict.fromkeys([*identity.fingerprints, *earlier])]}
            await asyncio.to_thread(self._state.save, manifest)
        mixed = earlier if self._spec.reuse.allow_mixed and identity.fingerprints else []
        return [*dict.fromkeys([*identity.fingerprints, *identity.old_fingerprints, *mixed])]

    async def parts_from_files(self, lora: Lora | None) -> dict[str, str]:
        """As `PoolFingerprints.parts_from_files`."""
        return await self._pool.parts_from_files(lora)

    async def confirm(self, *loras: Lora | None) -> None:
        """As `PoolFingerprints.confirm`."""
        await self._pool.confirm(*loras)

    def admits(self, fingerprint: str, kept_at: float) -> bool:
        """Whether a kept answer may be used. Only one that release 0.2.0 knew by a sampled digest is in doubt."""
        if not self._by_old_fingerprint or "|" not in fingerprint:
            return True
        old, reuse = model_of(fingerprint), self._spec.reuse
        identity = self._by_old_fingerprint.get(old)
        if identity is None or identity.files_changed_at <= kept_at or self.has_adopted(identity):
            return True
        if reuse.allow_mixed:
            self.adopt(identity)
            return True
        if reuse.update or self._manifest.is_update:
            return False
        raise UsageError(NEWER_FILES)

    def adopt(self, identity: ModelIdentity) -> None:
        """From now on, what release 0.2.0 kept under this model's sampled digest counts as made by it."""
        old, new = model_of(identity.old_fingerprints[0]), model_of(identity.fingerprints[0])
        self._manifest.adopted = self._manifest.adopted | {old: new}
        self._state.save(self._manifest)

    def has_adopted(self, identity: ModelIdentity) -> bool:
        """Whether this run or an earlier try has adopted them."""
        return self._manifest.adopted.get(model_of(identity.old_fingerprints[0])) == model_of(identity.fingerprints[0])

    def note_answer(self, model: str | None, lora: Lora | None, answer: Answer) -> None:
        """Call this for each answer that a pipeline uses."""
        asked, made_by = (model or self._spec.pool.model, lora), answer.get("made_by")
        if answer.get("earlier_weights") or (made_by and made_by.endswith(f"|{CHANGED}")):
            self._spanning.add(asked)
        elif made_by:
            self._made_by[asked].add(made_by)

    def makers(self) -> list[Maker]:
        """What has made the run's answers."""
        made_by: dict[tuple[str | None, Lora | None], Iterable[str]] = dict(self._made_by)
        if not self._spec.pipeline:
            made_by = {(self._spec.pool.model, self._spec.request.adapter): self._manifest.fingerprints}
        return [*{(*asked, self._as_of_today(each)) for asked, some in made_by.items() for each in some}]

    async def are_still(self, makers: Iterable[Maker]) -> bool:
        """Whether each name stands for the model that it stood for."""
        for model, lora, made_by in makers:
            if made_by not in map(model_of, (await self.identity(model, lora)).fingerprints):
                return False
        return True

    async def take_changed(self) -> list[str]:
        """The models that have changed while the rows ran. If there are any, the count begins again."""
        asked = [maker[:2] for maker in self.makers()]
        changed = self._spanning | {each for each in asked if asked.count(each) > 1}
        for model, lora in changed:
            await self.identity(model, lora, fresh=True)
        if changed:
            self._made_by.clear()
            self._spanning.clear()
        return sorted({f"the adapter {lora[1]}" if lora else model or "the model" for model, lora in changed})

    def _as_of_today(self, fingerprint: str) -> str:
        model = model_of(fingerprint)
        identity = self._by_old_fingerprint.get(model)
        return model_of(identity.fingerprints[0]) if identity else self._manifest.adopted.get(model, model)


def model_of(fingerprint: str) -> str:
    """The fingerprint without the length of the context, which some of a model's answers have at their end."""
    return re.sub(r"\|\d{1,10}$", "", fingerprint)  # A digest is longer.
