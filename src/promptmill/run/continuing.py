"""Whether a run may continue what its state folder holds, and how."""

import json
import logging
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from promptmill.errors import StateError, UsageError

from .carrying import CarriedRows
from .contents import read_contents
from .output_files import OutputFiles
from .request_spec import RequestSpec, is_same_option
from .spec import RunSpec
from .state import Manifest, State

log = logging.getLogger("promptmill")

WAYS_ON = "--update runs only the rows that have no kept answer, --restart starts over, and another -o keeps both"


class Step(Enum):
    """How a run goes on from its state folder."""

    BEGIN = auto()  # There is nothing to go on from, or the user wants none of it.
    RESUME = auto()  # It is the same run.
    UPDATE = auto()  # Its rows may be others, and it reuses the answers that fit them.


@dataclass(frozen=True)
class Found:
    """What the disk has beside the manifest."""

    own_outputs: Collection[str]  # the names of the output files that are as the earlier run left them
    known_rows: int
    has_answers: bool  # or else an output whose rows can be carried over


@dataclass(frozen=True)
class Opened:
    """A run that may go on."""

    manifest: Manifest
    outputs: OutputFiles
    carried: CarriedRows
    leaves_output: bool  # it has rows beyond this run's `--limit`, so it is not written
    may_change_model: bool  # none of the earlier run's output is left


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
        if (earlier.written or earlier.weights or earlier.fingerprints) and not found.has_answers:
            raise UsageError(
                f"{folder} holds no answers, so --update would run every row. An earlier release made it, or it "
                "was pruned. Give --restart in place of --update to run them all"
            )
        return Step.UPDATE
    if earlier.options is None:
        raise UsageError(f"{folder} holds the answers of a pipeline. {WAYS_ON}")
    if earlier.retry_options is None or _changes(earlier.retry_options, spec):
        _refuse_differences(earlier.options, spec)
    is_lost = earlier.written.keys() - found.own_outputs and found.known_rows <= earlier.written_rows
    # After a retry with other parameters, only the same run knows which row has which.
    is_retried = earlier.retry_options or _changes(earlier.options, spec)
    return Step.UPDATE if is_lost and not is_retried else Step.RESUME


def open_run(spec: RunSpec, state: State) -> Opened:
    """The run to continue, or a new one. One that is refused leaves the state as it was."""
    try:
        earlier, known_rows = state.load(), sum(chunk.rows for chunk in state.chunks())
    except StateError:
        if not spec.reuse.restart:
            raise
        earlier, known_rows = None, 0
    outputs = OutputFiles(spec, state, earlier.written if earlier else {})
    outputs.name_leftovers()
    step = next_step(earlier, spec, _found(spec, state, outputs, known_rows))
    leaves_output = not (spec.reuse.restart or spec.output.overwrite) and outputs.reach_beyond_the_limit()
    carried = CarriedRows(spec, state, outputs)
    if earlier and leaves_output and not spec.pipeline:
        return Opened(earlier, outputs, carried, leaves_output=True, may_change_model=False)

    is_lost = bool(earlier and (outputs.lost or earlier.written.keys() - outputs.own.keys()))
    if earlier is None or step is Step.BEGIN:
        manifest = _new_manifest(spec, state)
    else:
        manifest = _updated(earlier, spec) if spec.reuse.update and not spec.pipeline else _resumed(earlier, spec)
        if is_lost:
            _forget_output(manifest)
            manifest.is_update = not spec.pipeline
        if earlier.written and step is Step.UPDATE:
            manifest.run_id = uuid.uuid4().hex  # The earlier run had ended.
        manifest.lacks_answers = _lacks_answers(earlier, state, carried)
        carried.refuse_losses(earlier, manifest, will_replace=not leaves_output)
        if is_lost:
            _say_how_it_is_written_again(spec, state)

    if spec.reuse.restart:
        state.discard_answers()
    if manifest != earlier:
        state.save(manifest)
    state.forget_pruning()
    if step is not Step.RESUME:
        state.replace_chunks([])
    if spec.reuse.restart:
        outputs.forget_other_outputs()
    return Opened(manifest, outputs, carried, leaves_output, may_change_model=step is Step.UPDATE and not outputs.own)


def look_around(earlier: Manifest, spec: RunSpec, state: State, known_rows: int) -> Found:
    """Refuses to go on if that would replace an output which the earlier run did not write."""
    return _found(spec, state, OutputFiles(spec, state, earlier.written), known_rows)


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A sentence for each of the compared options that has changed."""

    def shown(options: dict[str, Any], name: str) -> str:
        return json.dumps(options[name])[:200] if name in options else "not given"

    changes = {}
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            changes[name] = f"{name} was {shown(before, name)} and is now {shown(now, name)}"
        elif not is_same_option(name, before.get(name), now.get(name)):
            changes[name] = f"{name} has its keys in another order, which changes the answers"
    return changes


def _found(spec: RunSpec, state: State, outputs: OutputFiles, known_rows: int) -> Found:
    has_answers = spec.reuse.update and bool(read_contents(state) or state.cache(spec.reuse.shared_cache).has_answers())
    return Found(outputs.own.keys(), known_rows, has_answers)


def _changes(before: dict[str, Any], spec: RunSpec) -> dict[str, str]:
    allowed = spec.names_of_the_model if spec.reuse.allow_mixed else set()
    return {name: change for name, change in differences(before, spec.compared).items() if name not in allowed}


def _refuse_differences(before: dict[str, Any], spec: RunSpec) -> None:
    changes = _changes(before, spec)
    beyond_a_retry = [change for name, change in changes.items() if not RequestSpec.retry_may_change(name)]
    if refused := beyond_a_retry if spec.reuse.retry_failed else list(changes.values()):
        advice = "" if beyond_a_retry else "--retry-failed applies this to the failed rows, "
        if changes.keys() <= spec.names_of_the_model:
            advice = "--allow-mixed keeps the earlier rows beside the new ones, "
        raise UsageError(
            f"this is not the run that {spec.output.state_folder} holds: {'; '.join(refused)}. {advice}{WAYS_ON}"
        )


def _new_manifest(spec: RunSpec, state: State) -> Manifest:
    # A pipeline may change in any way, so it has nothing to wait for before it counts as started.
    manifest = Manifest(options=None if spec.pipeline else spec.compared, started=spec.pipeline is not None)
    manifest.is_restart = spec.reuse.restart
    # A try may have died between its first answers and its note of them.
    manifest.is_update = not (spec.pipeline or spec.reuse.restart) and state.cache().has_answers()
    return manifest


def _updated(earlier: Manifest, spec: RunSpec) -> Manifest:
    manifest = Manifest(options=spec.compared, started=True, is_update=True, adopted=earlier.adopted)
    manifest.is_restart, manifest.counts_in_shard = earlier.is_restart, earlier.counts_in_shard
    manifest.run_id = earlier.run_id
    if spec.reuse.allow_mixed:
        manifest.fingerprints = earlier.fingerprints
    return manifest


def _resumed(earlier: Manifest, spec: RunSpec) -> Manifest:
    manifest = earlier.model_copy(deep=True)
    if spec.reuse.allow_mixed:
        for options in filter(None, (manifest.options, manifest.retry_options)):
            for name in spec.names_of_the_model:
                options.pop(name, None)
            options |= {name: value for name, value in spec.compared.items() if name in spec.names_of_the_model}
    if spec.reuse.retry_failed and manifest.written_failures:
        _forget_output(manifest)
    return manifest


def _forget_output(manifest: Manifest) -> None:
    """Every row is then written again."""
    manifest.written, manifest.written_keys, manifest.written_failures = {}, [], 0


def _lacks_answers(earlier: Manifest, state: State, carried: CarriedRows) -> bool:
    if earlier.lacks_answers or state.was_pruned:
        return True
    had_answers = earlier.written or earlier.migrated_at or (carried.contents and carried.contents.makers)
    return bool(had_answers) and not state.cache().has_answers()


def _say_how_it_is_written_again(spec: RunSpec, state: State) -> None:
    if state.cache().has_answers():
        log.warning("The output is gone or has changed. The kept answers are reused, and --restart gives new ones.")
    else:
        log.warning(
            "The output is gone or has changed. %s holds no answers, so every row runs again%s.",
            state.folder,
            " unless the cache has its answer" if spec.reuse.shared_cache else "",
        )
