"""A task's state folder among those of the other tasks, as far as they are on its disk."""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.errors import StateError

from ..journal import discard_journals
from ..spec import RunSpec
from ..state import Manifest, State

_BEGUN = "begun-files.txt"


class TaskStates:
    """When N or the input changes, files move between tasks. Their answers are then found where they were kept."""

    def __init__(self, spec: RunSpec, state: State) -> None:
        assert state.folder
        self._spec, self._state, self._folder = spec, state, state.folder
        root = state.folder.parent if spec.output.shard_files else state.folder
        folders = [root, *root.glob("task-*-of-*")]
        self._root, self._others = root, [State(each) for each in folders if each != state.folder]
        try:
            self.earlier = state.load()
        except StateError:
            if not spec.reuse.restart:
                raise
            self.earlier = None
        self.manifest = self._next_manifest()
        self._names_of_others: set[str] | None = None

    def have_answers(self, names: Collection[str]) -> bool:
        """Whether the states with these names are all here, with every answer that they were given."""
        if self._names_of_others is None:
            self._names_of_others = {*self._read_names_of_others()}
        return {*names} <= {self.manifest.name, *self._names_of_others}

    def begin(self) -> None:
        """Call this once nothing can refuse the run."""
        if self._spec.reuse.restart:
            self._state.discard_answers()
            (self._folder / _BEGUN).unlink(missing_ok=True)
        discard_journals(self._folder)
        self._state.save(self.manifest)
        self._state.forget_pruning()

    def note_begun(self, name: str) -> None:
        """Answers for this file may be here from now on."""
        with self._state.writing(), (self._folder / _BEGUN).open("a") as file:
            print(json.dumps(name), file=file)

    def answers_of_others(self, names: Collection[str]) -> list[AnswerFolder]:
        """Of the tasks that have begun any of these files, and of a trial that had no share. They are only read."""
        if self.manifest.is_restart or not names:
            return []
        lines = {json.dumps(name) for name in names}
        others = [each for each in self._others if each.folder == self._root or lines & {*_begun_in(each.folder)}]
        return [each.answers for each in others if each.answers and each.answers.path.exists()]

    def end(self, *, keeps_logs: bool) -> None:
        """The task has reached its end, whether or not rows have failed."""
        state = self._state
        self.manifest.is_restart, self.manifest.run_id = False, uuid.uuid4().hex
        state.save(self.manifest)
        if self._spec.reuse.no_cache and state.passing_answers:
            state.passing_answers.discard()
        if not keeps_logs:
            state.remove_logs()

    def _next_manifest(self) -> Manifest:
        """It never counts as started, since the output folder has the settings. A name stands for a set of answers."""
        earlier, restart = self.earlier, self._spec.reuse.restart
        manifest = Manifest(options=None if self._spec.pipeline else self._spec.compared, is_restart=restart)
        if earlier and not restart:
            manifest.run_id, manifest.is_restart = earlier.run_id, earlier.is_restart
            manifest.models, manifest.adopted = earlier.models, earlier.adopted
            if _is_whole(self._state):
                manifest.name = earlier.name
        return manifest

    def _read_names_of_others(self) -> Iterator[str]:
        for state in self._others:
            with suppress(StateError):
                if (manifest := state.load()) and _is_whole(state):
                    yield manifest.name
            if state.answers:
                state.answers.close()


def _is_whole(state: State) -> bool:
    return not state.was_pruned and state.answers is not None and state.answers.has_model_answers()


def _begun_in(folder: Path | None) -> list[str]:
    with suppress(OSError):
        return (folder / _BEGUN).read_text().splitlines() if folder else []
    return []
