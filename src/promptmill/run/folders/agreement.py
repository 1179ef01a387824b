"""Whether a task may add to an output folder: it must have the folder's options, its function and its models."""

import asyncio
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptmill import fingerprint
from promptmill.errors import JobError, PoolError, UsageError

from ..contents import function_digest
from ..continuing import differences
from ..models import UNNAMED_CHANGE, model_of
from ..request_spec import RequestSpec
from ..spec import RunSpec
from ..state import Manifest
from .ledger import Ledger
from .models import FolderModels, name_of
from .records import FileRecord, Fingerprints, FolderSettings

_WAYS_ON = "--update makes its files again, reusing the kept answers that fit, and another -o keeps both"
_ASK_S = 2.0


class Agreement:
    """Making one refuses other options. Nothing is written before `save`, so a refused task leaves no trace.

    `earlier` is the manifest of a run that wrote this folder as a whole, as a trial with `--limit` does.
    """

    def __init__(self, spec: RunSpec, ledger: Ledger, earlier: Manifest | None) -> None:
        self._spec, self._ledger, reuse = spec, ledger, spec.reuse
        self._own = own = _settings_of(spec)
        self._stored = ledger.settings()
        found = self._stored or (earlier and _settings_in(earlier, spec))
        # A pipeline follows any edit, unless other tasks may still be running its earlier version.
        follows = spec.pipeline is not None and spec.output.shard_files is None and bool(found and found.is_pipeline)
        self._may_change = reuse.update or reuse.restart or follows
        self.retry_changes: list[str] = []  # the parameters that are only for the failed rows
        self._fingerprints: set[str] = set()  # that the models have now
        self.settings = own.model_copy()
        if found and found.started:
            self._go_on_from(found)
        self.settings.counts_within_files = own.counts_within_files or bool(found and found.counts_within_files)
        self.settings.files = own.files

    async def compare_models(self, models: FolderModels, records: Iterable[FileRecord]) -> None:
        """Call this on the connection's loop. A model is loaded only if nothing else can tell."""
        settings, reuse, recipe = self.settings, self._spec.reuse, self.settings.recipe
        names = {name for record in records if record.recipe == recipe for name in record.models}
        if settings.model_parts and not (self._may_change or reuse.allow_mixed):
            parts = await models.parts_from_files(self._spec.request.adapter)
            self._refuse_another_model(fingerprint.differences(settings.model_parts, parts))
        for name in sorted(names.union(settings.models)):
            identity = await models.identity_of(name, fresh=True)
            if not identity.fingerprints:
                raise UsageError(f"an adapter that {self._ledger.output} was made with cannot be read")
            self._fingerprints.update(identity.fingerprints)
            now, known = identity.fingerprints[0], settings.models.get(name, [])
            if reuse.allow_mixed:
                settings.models[name] = [*dict.fromkeys([*known, now])]
            elif self._may_change and (now not in known or reuse.update or reuse.restart):
                settings.models[name] = [now]
            elif now not in settings.models.setdefault(name, [now]):
                parts = identity.parts if name == models.own_name else {}
                self._refuse_another_model(fingerprint.differences(settings.model_parts, parts) or [UNNAMED_CHANGE])
            if name == models.own_name:
                settings.model_parts = identity.parts

    def had_another_context(self, record: FileRecord) -> bool:
        """Whether a file may have answers that met the end of the context, which is now of another length."""
        return any(model_of(each) in self._fingerprints for each in {*record.with_context} - self._fingerprints)

    def save(self) -> None:
        """Say what this task goes by. If another has written meanwhile, `confirm` compares the two."""
        is_replacing = self._stored is not None and self._stored.started
        if self.settings != self._stored and (is_replacing or self._ledger.settings() == self._stored):
            self._ledger.save_settings(self.settings)

    async def learn_parts(self, models: FolderModels) -> None:
        """Call this on the connection's loop. The workers may have gone since they answered."""
        if models.own_name in models.used and not self.settings.model_parts:
            with suppress(TimeoutError, PoolError):
                async with asyncio.timeout(_ASK_S):
                    identity = await models.identity_of(models.own_name)
                if identity.fingerprints[:1] == models.used[models.own_name][:1]:
                    self.settings.model_parts = identity.parts

    def confirm(self, used: Fingerprints) -> None:
        """Call this before files with these models' answers are published. Of two tasks, the first to answer wins."""
        stored, own = self._ledger.settings(), self.settings
        settings = (stored if stored and stored.started else own).model_copy(deep=True)
        if settings.recipe != own.recipe and (changes := _changes(settings, own)):
            reason = f"another run has given {self._ledger.output} other settings: {'; '.join(changes.values())}"
            raise UsageError(f"{reason}. This one's answers are kept")
        for name, made_by in used.items():
            known = settings.models.setdefault(name, made_by[:1])
            new = [each for each in made_by if each not in known]
            if not self._spec.reuse.allow_mixed and (new or any(map(_is_of_no_one_model, made_by))):
                changes_of_parts = "; ".join(fingerprint.differences(settings.model_parts, own.model_parts))
                raise JobError(
                    f"an answer has come from another model than that of {self._ledger.output}: "
                    f"{changes_of_parts or UNNAMED_CHANGE}. Run it again with the earlier model, or with --update "
                    "to make the files again, or with --allow-mixed to keep them",
                    "conflict",
                )
            known += new
        settings.started, settings.model_parts = True, settings.model_parts or own.model_parts
        self.settings = settings
        if settings != stored:
            self._ledger.save_settings(settings)

    def _go_on_from(self, found: FolderSettings) -> None:
        own, reuse = self._own, self._spec.reuse
        changes = _changes(found, own)
        if reuse.retry_failed and not self._may_change:
            self.retry_changes = [changes.pop(name) for name in [*changes] if RequestSpec.retry_may_change(name)]
        if not self._may_change:
            of_the_model = {} if reuse.allow_mixed else differences(found.model_options, own.model_options)
            self._refuse([*changes.values(), *of_the_model.values()])
        if not changes:
            self.settings = found.model_copy(update={"model_options": own.model_options}, deep=True)
        self.settings.started = True

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise UsageError(f"{self._ledger.output} was begun with other settings: {'; '.join(changes)}. {_WAYS_ON}")

    def _refuse_another_model(self, changes: list[str]) -> None:
        if changes:
            ways_on = "--update makes its files again, and --allow-mixed keeps them beside the new ones"
            raise UsageError(f"{self._ledger.output} was begun with another model: {'; '.join(changes)}. {ways_on}")


def _changes(before: FolderSettings, now: FolderSettings) -> dict[str, str]:
    changes = differences(before.options, now.options)
    if before.is_pipeline != now.is_pipeline:
        changes["--fn"] = "it was a pipeline" if before.is_pipeline else "it was no pipeline"
    elif before.function != now.function:
        changes["--fn"] = "the function has changed, or something that it reaches"
    return changes


def _is_of_no_one_model(made_by: str) -> bool:
    return made_by.rpartition("|")[2] == fingerprint.CHANGED


def _settings_of(spec: RunSpec) -> FolderSettings:
    assert spec.share
    settings = _with_options(spec.compared, spec)
    settings.is_pipeline, settings.files = spec.pipeline is not None, len(spec.share.of_all_tasks)
    settings.counts_within_files = spec.output.shard_files is not None
    try:
        settings.function = function_digest(spec).hex() if spec.has_function else None
    except UsageError as error:
        if spec.output.shard_files:
            raise UsageError(f"--shard-files: the tasks must know that they run one function, but {error}") from None
        settings.function = uuid.uuid4().hex  # It counts as edited, so its rows run again from the kept answers.
    return settings


def _settings_in(manifest: Manifest, spec: RunSpec) -> FolderSettings:
    settings = _with_options(manifest.options or {}, spec)
    settings.is_pipeline, settings.started = manifest.options is None, True
    if manifest.fingerprints:
        settings.models = {name_of(spec, None, spec.request.adapter): [*{*map(model_of, manifest.fingerprints)}]}
        settings.model_parts = manifest.parts
    return settings


def _with_options(compared: dict[str, Any], spec: RunSpec) -> FolderSettings:
    of_the_model = {name: value for name, value in compared.items() if name in spec.names_of_the_model}
    options = {name: value for name, value in compared.items() if name not in of_the_model}
    # Each machine may have its own copy of a model's folder, and then the fingerprint tells.
    if Path(of_the_model.get("--model", "")).is_absolute():
        of_the_model["--model"] = "a folder"
    return FolderSettings(options=options, model_options=of_the_model)
