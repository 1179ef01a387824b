"""Finding and keeping answers, in a run's own folder and in a cache that runs share."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptmill.errors import UsageError
from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import CUT, FAILED, OK

from .answer_file import Kept
from .answer_folder import AnswerFolder
from .keys import is_for_all

# What is kept besides the models' answers has one of these in place of a stamp.
STEP, MODEL_NOTE = "step", "model"


@dataclass
class KeptAnswers:
    """An answer goes to both folders, so that a run resumes whatever becomes of the cache. The methods block."""

    own: AnswerFolder | None = None
    shared: AnswerFolder | None = None

    def __bool__(self) -> bool:
        return bool(self.own or self.shared)

    def close(self) -> None:
        """Lets go of the folders' files."""
        for folder in filter(None, (self.own, self.shared)):
            folder.close()

    def has_answers(self) -> bool:
        """Whether either folder has an answer of any model."""
        return any(folder.has_any_but(MODEL_NOTE) for folder in filter(None, (self.own, self.shared)))

    def find(self, wanted: Sequence[tuple[bytes, Sequence[str]]]) -> list[Kept | None]:
        """For each key, an answer with one of the stamps beside it. A good one is preferred, and then the oldest."""
        best: dict[tuple[bytes, str], Kept] = {}
        results: list[Kept | None] = [None] * len(wanted)
        for folder in filter(None, (self.own, self.shared)):
            missing = [key for (key, _), kept in zip(wanted, results, strict=True) if _could_be_better(kept)]
            for kept in folder.find(missing) if missing else ():
                if _could_be_better(best.get(kept[:2])):
                    best[kept[:2]] = kept
            results = [next(filter(None, (best.get((key, stamp)) for stamp in its)), None) for key, its in wanted]
        return results

    def add(self, answers: Iterable[Kept | None]) -> None:
        """They are on the disk when this returns. A None is skipped."""
        kept = [*filter(None, answers)]
        if self.own:
            self.own.add(kept)
        if self.shared:
            self.shared.add([each for each in kept if is_for_all(each.key)])


def to_keep(key: bytes, answer: Answer, body: bytes, stamps: Sequence[str]) -> Kept | None:
    """None for an output that the next run should ask for again. `stamps` are the model's, as far as they are known.

    An answer that failed only a check is kept, as it was paid for. So is the fact that a request kills the engine.
    """
    is_poison = "error" in answer and answer["error"][0] == "engine_crash"
    if not (stamp := stamps[0] if is_poison and stamps else answer.get("made_by")):
        return None
    is_cut = answer.get("cut") or any(sample["finish_reason"] == "length" for sample in answer.get("outputs", ()))
    return Kept(key, stamp, FAILED if "error" in answer else CUT if is_cut else OK, body)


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


def _could_be_better(kept: Kept | None) -> bool:
    return kept is None or kept.outcome == FAILED
