"""Finding and keeping answers, in a run's own folder and in a cache that runs share."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptmill.errors import UsageError
from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import CUT, FAILED, OK

from .answer_file import CacheEntry
from .answer_folder import AnswerFolder
from .keys import is_for_all

# What is kept besides the models' answers has one of these in place of a fingerprint.
STEP, MODEL_NOTE, ROW_NOTE = "step", "model", "row"


@dataclass
class AnswerCache:
    """An answer goes to both folders, so that a run resumes whatever becomes of the cache. The methods block."""

    own: AnswerFolder | None = None
    shared: AnswerFolder | None = None

    def __bool__(self) -> bool:
        return bool(self.own or self.shared)

    def has_answers(self) -> bool:
        """Whether either folder has an answer of any model."""
        return any(folder.has_model_answers() for folder in filter(None, (self.own, self.shared)))

    def find(self, wanted: Sequence[tuple[bytes, Sequence[str]]]) -> list[CacheEntry | None]:
        """For each key, an answer under the first of the fingerprints beside it that has one.

        A good answer is preferred to one that failed, and then the oldest. What only the shared cache had is kept in
        the run's own folder too.
        """
        best: dict[tuple[bytes, str], CacheEntry] = {}
        results: list[CacheEntry | None] = [None] * len(wanted)
        for folder in filter(None, (self.own, self.shared)):
            missing = [key for (key, _), entry in zip(wanted, results, strict=True) if _could_be_better(entry)]
            before = results.copy()
            for entry in folder.find(missing) if missing else ():
                if _could_be_better(best.get(entry[:2])):
                    best[entry[:2]] = entry
            for number, (key, fingerprints) in enumerate(wanted if best else ()):
                results[number] = next((best[key, each] for each in fingerprints if (key, each) in best), None)
            if self.own and folder is self.shared:
                self.own.add([entry for entry, old in zip(results, before, strict=True) if entry and entry != old])
        return results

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
    return CacheEntry(key, fingerprint, outcome_of(answer), body)


def outcome_of(answer: Answer) -> int:
    """Whether the answer has failed, was cut off by length, or is whole."""
    if "error" in answer or answer.get("response", (200,))[0] >= 400:
        return FAILED
    is_cut = answer.get("cut") or any(sample["finish_reason"] == "length" for sample in answer.get("outputs", ()))
    return CUT if is_cut else OK


def cache_folder(name: str, given: object) -> AnswerFolder | None:
    """The shared cache that the argument `name` gives."""
    if given is None or given is False:
        return None
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)) or "://" in os.fspath(given):
        raise UsageError(f"{name}: give the path of a folder")
    path = Path(given).expanduser()
    if not next(each for each in (path, *path.absolute().parents) if each.exists()).is_dir():
        raise UsageError(f"{name}: {path} is not a folder")
    return AnswerFolder(path)


def _could_be_better(kept: CacheEntry | None) -> bool:
    return kept is None or kept.outcome == FAILED
