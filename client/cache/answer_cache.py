"""Finding and keeping answers, in a run's own folder and in a cache that runs share."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from promptmill.errors import UsageError
from promptmill.protocol.bodies import Answer, has_failed, is_cut, unpack
from promptmill.protocol.rows import CUT, FAILED, OK

from .answer_file import CacheEntry
from .answer_folder import AnswerFolder
from .keys import is_for_all
from .prompts import without_prompt

# What is kept besides the models' answers has one of these in place of a fingerprint.
STEP, MODEL_NOTE, ROW_NOTE = "step", "model", "row"

_Wanted = tuple[bytes, Sequence[str]]  # a key, and the fingerprints to look for


@dataclass
class AnswerCache:
    """An answer goes to both folders, so that a run resumes whatever becomes of the cache. The methods block."""

    own: AnswerFolder | None = None
    shared: AnswerFolder | None = None
    read_only: AnswerFolder | None = None  # It is looked at between the other two.
    others: Sequence[AnswerFolder] = ()  # So are these, which belong to other tasks of the same run.
    reads_shared: bool = True  # If not, answers are still added to it.
    # It is given the fingerprint and the time of each answer that is found. One that it refuses counts as missing.
    admits: Callable[[str, float], bool] | None = None

    def __bool__(self) -> bool:
        return bool(self.own or self.shared or self.read_only)

    def has_answers(self) -> bool:
        """Whether there is an answer of any model to be found."""
        return any(folder.has_model_answers() for folder in self._folders_to_read())

    def has_old_keys(self) -> bool:
        """Whether it is worth giving `find` any `old_keys`."""
        return any(folder.has_old_keys() for folder in self._folders_to_read())

    def find(self, wanted: Sequence[_Wanted], old_keys: Sequence[bytes | None] = ()) -> list[CacheEntry | None]:
        """For each key, an answer under the first of the fingerprints beside it that has one.

        A good answer is preferred to one that failed, then the run's own, and then the newest, since that may have
        been made to replace the others. What only another folder had is kept in the run's own too.

        `old_keys` has release 0.2's key for each. What only that finds is kept again under today's.
        """
        results: list[CacheEntry | None] = [None] * len(wanted)
        new = dict(enumerate(key for key, _ in wanted))
        old = {number: key for number, key in enumerate(old_keys) if key}
        for folder, keys in product(self._folders_to_read(), (new, old)):
            missing = [number for number in keys if _could_be_better(results[number])]
            found = self._find_in(folder, [(keys[number], wanted[number][1]) for number in missing]) if missing else []
            copies = []
            for number, entry in zip(missing, found, strict=True):
                if entry and (results[number] is None or entry.outcome != FAILED):
                    results[number] = best = entry if keys is new else stripped(entry)._replace(key=new[number])
                    if not (folder is self.own and keys is new):
                        copies.append(best)
            self.add_own(copies)
        return results

    def find_by_prefix(self, prefixes: Sequence[bytes]) -> list[CacheEntry]:
        """Every answer whose key begins with one of these. The run's own come last, and then the newest."""
        folders = reversed(self._folders_to_read())
        return [entry for folder in folders for entry in folder.find(prefixes, as_prefixes=True)]

    def _find_in(self, folder: AnswerFolder, wanted: Sequence[_Wanted]) -> list[CacheEntry | None]:
        best: dict[tuple[bytes, str], CacheEntry] = {}
        for entry in folder.find([key for key, _ in wanted]):
            if entry.outcome != FAILED or _could_be_better(best.get(entry[:2])):
                best[entry[:2]] = entry

        def first_admitted(key: bytes, fingerprints: Sequence[str]) -> CacheEntry | None:
            for fingerprint in fingerprints:
                entry = best.get((key, fingerprint))
                if entry and (self.admits is None or self.admits(fingerprint, entry.kept_at)):
                    return entry
            return None

        return [first_admitted(*each) for each in wanted] if best else [None] * len(wanted)

    def _folders_to_read(self) -> list[AnswerFolder]:
        return [*filter(None, (self.own, self.read_only, *self.others, self.shared if self.reads_shared else None))]

    def add(self, answers: Iterable[CacheEntry | None]) -> None:
        """They are on the disk when this returns. A None is skipped."""
        kept = [*filter(None, answers)]
        if self.own:
            self.own.add(kept)
        if self.shared:
            self.shared.add([each for each in kept if is_for_all(each.key)])

    def add_own(self, entries: Iterable[CacheEntry]) -> None:
        """As `add`, for entries that are of no use to another run, and so stay out of the shared cache."""
        if self.own:
            self.own.add([*entries])


def entry_for(key: bytes, answer: Answer, body: bytes, fingerprints: Sequence[str]) -> CacheEntry | None:
    """None for an output that another run should ask for again. `fingerprints` are the model's, if they are known.

    An answer that failed only a check is kept, as it was paid for. So is the fact that a request kills the engine.
    """
    is_poison = "error" in answer and answer["error"][0] == "engine_crash"
    if not (fingerprint := fingerprints[0] if is_poison and fingerprints else answer.get("made_by")):
        return None
    return CacheEntry(key, fingerprint, outcome_of(answer), without_prompt(answer, body))


def stripped(entry: CacheEntry) -> CacheEntry:
    """An entry of release 0.2, without the prompt that it may have."""
    is_of_a_model = "|" in entry.fingerprint
    return entry._replace(body=without_prompt(unpack(entry.body), entry.body)) if is_of_a_model else entry


def outcome_of(answer: Answer) -> int:
    """Whether the answer has failed, was cut off by length, or is whole."""
    if has_failed(answer):
        return FAILED
    return CUT if is_cut(answer) else OK


def cache_folder(name: str, given: object) -> AnswerFolder | None:
    """The shared cache that the argument `name` gives, which may be another run's state folder."""
    if given is None or given is False:
        return None
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)) or "://" in os.fspath(given):
        raise UsageError(f"{name}: give the path of a folder")
    path = Path(given).expanduser()
    if not next(each for each in (path, *path.absolute().parents) if each.exists()).is_dir():
        raise UsageError(f"{name}: {path} is not a folder")
    is_state_folder = (path / "manifest.json").exists()
    return AnswerFolder(path / "answers" if is_state_folder else path)


def _could_be_better(kept: CacheEntry | None) -> bool:
    return kept is None or kept.outcome == FAILED
