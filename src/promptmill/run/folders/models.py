"""Which models a task's answers have come from."""

import json

from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import Lora
from promptmill.fingerprint import CHANGED, ModelIdentity
from promptmill.protocol.bodies import Answer

from ..contents import Maker
from ..models import RunModels, model_of
from ..spec import RunSpec
from ..state import Manifest, State
from .records import Fingerprints


def name_of(spec: RunSpec, model: str | None, lora: Lora | None) -> str:
    """The run's own model has no name here, since it may lie elsewhere on each machine."""
    return json.dumps([None if model == spec.pool.model else model, lora])


class FolderModels(RunModels):
    """A run's models, by the names that an output folder has for them."""

    def __init__(self, spec: RunSpec, state: State, manifest: Manifest, pool: PoolFingerprints) -> None:
        super().__init__(spec, state, manifest, pool)
        self._noted: set[Maker] = set()
        self.starts_afresh = False  # There is no answer to look for, so the first rows need not wait for the model.
        self.own_name = name_of(spec, None, spec.request.adapter)
        self.used: Fingerprints = {}  # It is replaced and never changed, since another thread reads it.
        self.with_context: frozenset[str] = frozenset()  # as in `FileRecord`

    async def identity_of(self, name: str, *, fresh: bool = False) -> ModelIdentity:
        """What a name stands for now."""
        model, lora = json.loads(name)
        return await self.identity(model or self._spec.pool.model, lora and (lora[0], lora[1]), fresh=fresh)

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """As `RunModels.get`."""
        return [] if self.starts_afresh and not self.used else await super().get(model, lora)

    def note_answer(self, model: str | None, lora: Lora | None, answer: Answer) -> None:
        """Call this for each answer before it is used."""
        made_by = CHANGED if answer.get("earlier_weights") else answer.get("made_by")
        if made_by and (model, lora, made_by) not in self._noted:
            self._noted.add((model, lora, made_by))
            name = name_of(self._spec, model, lora)
            if made_by != model_of(made_by):
                self.with_context |= {made_by}
            self.used = self.used | {name: [*dict.fromkeys([*self.used.get(name, ()), self._as_of_today(made_by)])]}
