"""Whether a run may continue what its state folder holds, and whether the output files are still its own."""

import hashlib
import json
import logging
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import Any

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.errors import StateError, UsageError

from .request_spec import RequestSpec, is_same_option
from .spec import RunSpec
from .state import Manifest, Size, State, WrittenRows

log = logging.getLogger("promptmill")

WAYS_ON = "--update runs only the rows that have no kept answer, --restart starts over, and another -o keeps both"


class Step(Enum):
    """How a run goes on from its state folder."""

    BEGIN = auto()  # There is nothing to go on from, or the user wants none of it.
    RESUME = auto()  # It is the same run.
    UPDATE = auto()  # It is a new run, which reuses the answers that fit it.


@dataclass(frozen=True)
class Found:
    """What the disk has beside the manifest."""

    own_outputs: dict[str, Size]  # those of the output files that are as the earlier run left them
    known_rows: int
    has_answers: bool


def next_step(earlier: Manifest | None, spec: RunSpec, found: Found) -> Step:
    """Raises a UsageError for whatever would lose or mix up rows. This reads and writes nothing."""
    folder = spec.output.state_folder
    if earlier is None or not earlier.started or spec.reuse.restart:
        return Step.BEGIN
    if spec.pipeline:
        if earlier.options is not None:
            raise UsageError(f"{folder} holds a run that is no pipeline. Give another output to keep it, or --restart")
        return Step.RESUME
    if spec.reuse.update:
        if (earlier.written or earlier.weights) and not found.has_answers:
            raise UsageError(
                f"{folder} holds no answers, so --update would run every row. An earlier release or --no-cache "
                "made it, or it was pruned. Give --restart in place of --update to run them all"
            )
        return Step.UPDATE
    if earlier.options is None:
        raise UsageError(f"{folder} holds the answers of a pipeline. {WAYS_ON}")
    if earlier.retry_options is None or differences(earlier.retry_options, spec.compared):
        _refuse_differences(earlier.options, spec)
    if not (lost := earlier.written.keys() - found.own_outputs.keys()):
        return Step.RESUME
    if found.known_rows > earlier.written_rows:
        raise UsageError(
            f"this run's first rows are in {spec.output_paths.get(min(lost), min(lost))}, which is gone or has "
            f"changed, and {folder} holds later ones. Put it back as it was; or give --update to reuse the answers "
            "that are kept, or --restart to start over"
        )
    return Step.UPDATE


def open_manifest(spec: RunSpec, state: State) -> Manifest:
    """The manifest of the run to continue, or of a new one."""
    try:
        earlier = state.load()
        found = look_around(earlier, spec, state, sum(chunk.rows for chunk in state.chunks()))
    except StateError:
        if not spec.reuse.restart:
            raise
        earlier, found = None, Found(_own_outputs({}, {}, spec, state), 0, has_answers=False)
    step = next_step(earlier, spec, found)
    if earlier and step is Step.RESUME:
        return earlier
    if earlier and step is Step.UPDATE and not spec.reuse.update:
        if has_answers := AnswerCache(state.answers).has_answers():
            log.warning("The output is gone or has changed. The kept answers are reused, and --restart gives new ones.")
        else:
            log.warning(
                "The output is gone or has changed. %s holds no answers, so every row runs again%s.",
                state.folder,
                " unless the cache has its answer" if spec.reuse.shared_cache else "",
            )
        if earlier.retry_options and has_answers:
            # Its rows were made with several sets of parameters, and only the same run knows which row has which.
            earlier.written, earlier.is_update = {}, True
            state.save(earlier)
            return earlier
    # A pipeline may change in any way, so it has nothing to wait for before it counts as started.
    manifest = Manifest(options=None if spec.pipeline else spec.compared, started=spec.pipeline is not None)
    if earlier and step is Step.UPDATE:
        manifest.is_update = manifest.started = True
        manifest.run_id, manifest.counts_in_shard = earlier.run_id, earlier.counts_in_shard
    if spec.reuse.restart:
        state.discard_answers()
    state.begin(manifest, [*found.own_outputs.values()])
    return manifest


def look_around(earlier: Manifest | None, spec: RunSpec, state: State, known_rows: int) -> Found:
    """Refuses to go on if that would replace an output which the earlier run did not write."""
    own_outputs = _own_outputs(earlier.written if earlier else {}, state.sizes(), spec, state)
    has_answers = spec.reuse.update and AnswerCache(state.answers, spec.reuse.shared_cache).has_answers()
    return Found(own_outputs, known_rows, has_answers)


def written_rows(spec: RunSpec, name: str, rows: int) -> WrittenRows:
    """What a later run must know of an output file. One that is appended to has no size to be known by."""
    is_appended = spec.output.order == "finished"
    return WrittenRows(rows=rows, digest=_digest(spec.output_paths[name], rows) if is_appended else None)


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A sentence for each of the compared options that has changed."""

    def shown(options: dict[str, Any], name: str) -> str:
        return json.dumps(options[name])[:200] if name in options else "not given"

    return {
        name: f"{name} was {shown(before, name)} and is now {shown(now, name)}"
        for name in sorted(before.keys() | now.keys())
        if not is_same_option(name, before.get(name), now.get(name))
    }


def _refuse_differences(before: dict[str, Any], spec: RunSpec) -> None:
    changes = differences(before, spec.compared)
    beyond_a_retry = [change for name, change in changes.items() if not RequestSpec.retry_may_change(name)]
    if refused := beyond_a_retry if spec.reuse.retry_failed else list(changes.values()):
        retry = "" if beyond_a_retry else "--retry-failed applies this to the failed rows, "
        raise UsageError(
            f"this is not the run that {spec.output.state_folder} holds: {'; '.join(refused)}. {retry}{WAYS_ON}"
        )


def _own_outputs(
    written: dict[str, WrittenRows], sizes: dict[str, Size], spec: RunSpec, state: State
) -> dict[str, Size]:
    own = {}
    for name, path in spec.output_paths.items():
        signature, size = data.output_signature(path), sizes.get(name)
        if signature and size and _is_ours(path, signature[0], size, written.get(name), state):
            own[name] = size
        elif signature and not spec.output.overwrite:
            was_ours = size and size.place == state.place_of(path)
            reason = "has changed since this run wrote it" if was_ours else "exists"
            raise UsageError(f"{path} {reason}; --overwrite replaces it")
    return own


def _is_ours(path: str, size_bytes: int, noted: Size, written: WrittenRows | None, state: State) -> bool:
    if noted.size_bytes is not None:
        return noted.size_bytes == size_bytes
    if written and written.digest:
        return written.digest == _digest(path, written.rows)
    if noted.place != state.place_of(path):
        return False
    if data.is_url(path) or not path.endswith(".jsonl"):
        return True  # the run died just as the file appeared
    return data.Appender.could_have_written(path)


def _digest(path: str, lines: int) -> str:
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        for line in islice(file, lines):
            digest.update(line)
    return digest.hexdigest()[:32]
