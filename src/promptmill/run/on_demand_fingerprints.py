"""The fingerprints of a pool whose models are loaded on demand. One whose answers are all kept is never loaded."""

from functools import partial

from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import Lora
from promptmill.client.core import ClientCore
from promptmill.fingerprint import ModelIdentity
from promptmill.launch.pool_models import PoolModels
from promptmill.protocol import messages as m

from .remembered_fingerprints import RememberedFingerprints
from .spec import PoolSpec


class OnDemandFingerprints(PoolFingerprints):
    """`model` is the run's own, which a call has unless it names another."""

    def __init__(self, core: ClientCore, model: str | None, models: PoolModels, notes: AnswerCache) -> None:
        super().__init__(core.connection)
        self._model, self._models = model, models
        self._remembered: dict[str | None, PoolFingerprints] = {}
        for settings in models.on_demand:
            name = settings.served_model
            # A question to a model that has no workers is what starts them.
            self._remembered[name] = RememberedFingerprints(
                core.connection, PoolSpec(name, settings=settings), notes, lambda: None, partial(models.is_loaded, name)
            )

    async def identity(self, model: str | None, lora: Lora | None, *, fresh: bool = False) -> ModelIdentity:
        """As `PoolFingerprints.identity`."""
        name = model or self._model
        if remembered := await self._remembered_for(name):
            return await remembered.identity(name, lora, fresh=fresh)
        return await super().identity(name, lora, fresh=fresh)

    async def parts_from_files(self, lora: Lora | None) -> dict[str, str]:
        """As `PoolFingerprints.parts_from_files`."""
        remembered = await self._remembered_for(self._model)
        return await remembered.parts_from_files(lora) if remembered else {}

    async def confirm(self, *loras: Lora | None) -> None:
        """As `PoolFingerprints.confirm`."""
        for name in list(self._remembered):
            if remembered := await self._remembered_for(name):
                await remembered.confirm(*(loras if name == self._model else ()))

    async def _remembered_for(self, name: str | None) -> PoolFingerprints | None:
        """After `reload_weights`, the model's own files say nothing about what its workers will load."""
        if name in self._remembered and (await self._connection.call(m.GetState(name)))["weights"]["path"]:
            self._remembered.pop(name, None)
        return self._remembered.get(name)
