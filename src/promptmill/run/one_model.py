"""A plain run has one model. This compares it with the one that made the run's earlier answers."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

from promptmill.client.cache.fingerprints import weights_of
from promptmill.errors import JobError, PoolError, UsageError
from promptmill.fingerprint import ModelIdentity, differences

from .models import NEWER_FILES, UNNAMED_CHANGE, RunModels, model_of
from .spec import RunSpec
from .state import Manifest, State, new_run_name

log = logging.getLogger("promptmill")

_WAYS_ON = (
    "Go on with the earlier one; or else --update runs its rows again, and --allow-mixed keeps them beside the new ones"
)
_ASK_S = 2.0
_POLL_S = 0.05


class OtherModelError(Exception):
    """An answer has come from another model than the run's."""


class OneModel:
    """The coroutines run on the connection's loop. With `may_change`, no row of the earlier model is in the output."""

    def __init__(self, spec: RunSpec, state: State, manifest: Manifest, models: RunModels, *, may_change: bool) -> None:
        self._spec, self._state, self._manifest, self._models = spec, state, manifest, models
        self._may_change, self._noting = may_change, threading.Lock()
        self._is_migrated = manifest.migrated_at is not None and manifest.started
        self.has_answered = bool(manifest.fingerprints) or self._is_migrated  # before this try

    @property
    def fingerprints(self) -> list[str]:
        """Those of the answers that belong to the run."""
        return self._manifest.fingerprints

    async def compare(self) -> None:
        """Raises a UsageError that names what has changed. The model is loaded only if nothing else can tell."""
        manifest, reuse = self._manifest, self._spec.reuse
        if not self.has_answered:
            return
        if not (reuse.allow_mixed or self._may_change):
            self._refuse(differences(manifest.parts, await self._models.parts_from_files(self._spec.request.adapter)))
        await asyncio.to_thread(self._compare_with, await self._identity())

    def accept(self, fingerprints: Sequence[str]) -> None:
        """Call this before answers with these fingerprints are used."""
        manifest = self._manifest
        with self._noting:
            if new := [each for each in dict.fromkeys(fingerprints) if each not in manifest.fingerprints]:
                known = {*map(model_of, manifest.fingerprints or new[:1])}
                if not (self._spec.reuse.allow_mixed or known.issuperset(map(model_of, new))):
                    raise OtherModelError
                manifest.fingerprints, manifest.started = [*manifest.fingerprints, *new], True
                self._state.save(manifest)

    async def note_parts(self) -> None:
        """Wait for the run's first answer, and note what its model is made of, so that a refusal can name a change."""
        manifest = self._manifest
        while not manifest.fingerprints:
            await asyncio.sleep(_POLL_S)
        if not manifest.parts and (identity := await self._identity_if_there()) and self._is_known(identity):
            manifest.parts = identity.parts
            await asyncio.to_thread(self._state.save, manifest)

    async def named_change(self) -> JobError:
        """The error for a run that an `OtherModelError` has stopped."""
        identity = await self._identity_if_there()
        changes = "; ".join(self._changes(identity.parts if identity else {}))
        return JobError(f"the model has changed during the run: {changes}. {_WAYS_ON}", "conflict")

    def _compare_with(self, identity: ModelIdentity) -> None:
        manifest = self._manifest
        if not identity.fingerprints:
            raise UsageError(f"the adapter {self._spec.request.lora} cannot be read, so it cannot be compared")
        if self._is_migrated:
            changes = self._changes_since_the_earlier_release(identity)
        else:
            changes = [] if self._is_known(identity) else self._changes(identity.parts)
        if changes and self._may_change and not self._spec.reuse.allow_mixed:
            log.info("The rows run again, since %s.", "; ".join(changes))
            manifest.name, manifest.fingerprints = new_run_name(), []
        elif not self._spec.reuse.allow_mixed:
            self._refuse(changes)
        manifest.fingerprints = [*dict.fromkeys([*manifest.fingerprints, *identity.fingerprints])]
        manifest.parts, manifest.migrated_at = identity.parts, None
        self._state.save(manifest)

    def _changes_since_the_earlier_release(self, identity: ModelIdentity) -> list[str]:
        """It noted a sampled digest of the weights, or nothing. The answers that it kept have the rest."""
        manifest, old = self._manifest, model_of(identity.old_fingerprints[0])
        assert manifest.migrated_at is not None
        first_kept = self._first_kept()
        made_by = {*map(model_of, manifest.fingerprints)} or first_kept.keys()
        if self._spec.reuse.allow_mixed:
            manifest.fingerprints = manifest.fingerprints or [*made_by]
        elif manifest.weights not in (None, weights_of(old)):
            return ["the checkpoint has changed"]
        elif made_by and old not in made_by:
            return self._changes({})
        elif identity.files_changed_at > min(first_kept.get(old, manifest.migrated_at), manifest.migrated_at):
            raise UsageError(NEWER_FILES)
        self._models.adopt(identity)
        return []

    def _first_kept(self) -> dict[str, float]:
        """When the first answer was kept of each model that had the run's weights."""
        first: dict[str, float] = {}
        for file in self._state.answers.files() if self._state.answers else ():
            for kept_at, fingerprint, _ in file.sizes():
                if "|" in fingerprint and weights_of(fingerprint) == self._manifest.weights:
                    first[model_of(fingerprint)] = min(kept_at, first.get(model_of(fingerprint), kept_at))
        return first

    def _is_known(self, identity: ModelIdentity) -> bool:
        return not {*map(model_of, self._manifest.fingerprints)}.isdisjoint(map(model_of, identity.fingerprints))

    def _changes(self, parts: dict[str, str]) -> list[str]:
        return differences(self._manifest.parts, parts) or [UNNAMED_CHANGE]

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            folder = self._state.folder
            raise UsageError(f"the run in {folder} was begun with another model: {'; '.join(changes)}. {_WAYS_ON}")

    async def _identity(self) -> ModelIdentity:
        return await self._models.identity(self._spec.pool.model, self._spec.request.adapter, fresh=True)

    async def _identity_if_there(self) -> ModelIdentity | None:
        """The workers may have gone since they answered."""
        with suppress(TimeoutError, PoolError):
            async with asyncio.timeout(_ASK_S):
                return await self._identity()
        return None
