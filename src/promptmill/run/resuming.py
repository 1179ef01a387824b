"""Whether a state folder holds the beginning of the same run, and whether the output files are still ours."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from promptmill import data, fingerprint
from promptmill.client.cache.answer_cache import KeptAnswers
from promptmill.errors import JobError, StateError, UsageError
from promptmill.worker.engines.options import EngineOptions

from .reusing import Keeper
from .run_pool import RunPool
from .spec import Plan
from .state import KeptRows, Manifest, Size, State

log = logging.getLogger("promptmill")

_RETRY_MAY_CHANGE = ("parameter ", "override ", "--seed", "--fail-on", "--truncate-prompt-tokens")
_WAYS_ON = "--update runs only the rows that have no kept answer, --restart starts over, and another -o keeps both"
_JSON_FIELDS = ("hf-overrides", "default-chat-template-kwargs", "override-generation-config")


def resume(plan: Plan, state: State) -> Manifest:
    """The manifest of the run to continue, or of a new one. Refuses whatever would lose or mix up rows."""
    earlier, ours = find_earlier_run(plan, state)
    # A run may have died between its first finished row and its note of that.
    goes_on = earlier and not plan.restart and (earlier.started or state.has_finished_rows())
    if earlier and goes_on and plan.update:
        _keep_stored_answers(plan, state, earlier)
    elif earlier and goes_on:
        if earlier.is_pipeline:
            raise UsageError(f"{state.folder} holds the answers of a pipeline. {_WAYS_ON}")
        for stored in filter(None, (earlier.asked, earlier.retried_as)):
            _bring_up_to_date(stored, earlier.fingerprint_fields, plan)
        if plan.options != earlier.retried_as:
            _refuse_differences(earlier.asked, plan)
        if not (lost := earlier.kept.keys() - ours.keys()):
            return earlier
        _refuse_to_lose_rows(plan, state, earlier, min(lost))
        log.warning("The output of the earlier run is gone or has changed, so this one starts over.")
    # A run deletes the job that it replaces before it makes its own. So if the earlier run still names a job to
    # replace, it never made one, and that older job is the one left to delete.
    replaces = (earlier.replaces or earlier.job) if earlier else None
    fields = list(fingerprint.select(fingerprint.RESUME, {}))
    manifest = Manifest(asked=plan.options, fingerprint_fields=fields, served_model=plan.model, replaces=replaces)
    manifest.legacy_reading = plan.read.legacy
    manifest.keeps_answers = plan.keeps_answers and state.answers is not None
    if earlier and goes_on and plan.update:
        manifest.is_update = manifest.started = True
        manifest.retries, manifest.run_id = earlier.retries + plan.retry_failed, earlier.run_id
    else:
        state.discard_answers()
    state.save(manifest)
    state.clear(keep_sizes=[*ours.values()])
    return manifest


def find_earlier_run(plan: Plan, state: State) -> tuple[Manifest | None, dict[str, Size]]:
    """The earlier run's manifest, and those of the output files that it wrote. Refuses to replace any others."""
    try:
        earlier, sizes = state.load(), state.sizes()
    except StateError:
        if not plan.restart:
            raise
        earlier, sizes = None, {}
    kept = earlier.kept if earlier else {}
    present = {key: path for key, path in plan.outputs.items() if data.output_exists(path)}
    ours = {key for key in present.keys() & sizes if _is_ours(present[key], sizes[key], kept.get(key), state)}
    foreign = [key for key in present if key not in ours]
    if foreign and not plan.overwrite:
        path, size = present[foreign[0]], sizes.get(foreign[0])
        reason = "has changed since this run wrote it" if size and size.place == state.place_of(path) else "exists"
        raise UsageError(f"{path} {reason}; --overwrite replaces it")
    return earlier, {key: sizes[key] for key in ours}


def needs_legacy_reading(folder: Path | None, output: str | None) -> bool:
    """Whether `resume` will go on with a run that release 0.1 began, and not start over.

    This is asked before the input is opened, since a pipe cannot be read twice.
    """
    if folder is None:
        return False
    state = State(folder)
    if (earlier := state.load()) is None or not earlier.legacy_reading:
        return False
    with state.locked():
        sizes = state.sizes()
        for key, kept in earlier.kept.items():
            path = f"{output.rstrip('/')}/{key}" if output and data.is_output_folder(output) else output
            if not (path and key in sizes and data.output_exists(path) and _is_ours(path, sizes[key], kept, state)):
                return False
        return earlier.started or state.has_finished_rows()


def kept_in(plan: Plan, key: str, rows: int) -> KeptRows:
    """A file that is appended to has no size to be known by."""
    return KeptRows(rows=rows, digest=_digest(plan.outputs[key], rows) if plan.order == "finished" else None)


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    def shown(options: dict[str, Any], name: str) -> str:
        return json.dumps(options[name])[:200] if name in options else "not given"

    return {
        name: f"{name} was {shown(before, name)} and is now {shown(now, name)}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }


def _keep_stored_answers(plan: Plan, state: State, earlier: Manifest) -> None:
    """Before an update, which gives up the earlier run's job. Refuses one that would run every row by surprise."""
    has_rows, own = bool(earlier.kept), KeptAnswers(state.answers)
    if plan.broker or state.has_store:
        only_to_read = replace(plan, settings=None, bind=None, address_file=None, key=plan.key if plan.broker else None)
        with RunPool(only_to_read, state.folder) as pool, suppress(JobError):  # it may have no job yet
            keeper = Keeper(own)
            for page in pool.core.blocking_job(pool.core.find_job(earlier.job)).pages("input", partial=True):
                has_rows |= any("outputs" in row.answer() or "error" not in row.answer() for row in page[:100])
                keeper.keep(page)
    if has_rows and not replace(own, shared=plan.cache).has_answers():
        raise UsageError(
            f"{state.folder} holds no answers, so --update would run every row. An earlier release or --no-cache "
            "made it, or it was pruned. Give --restart in place of --update to run them all"
        )


def _bring_up_to_date(stored: dict[str, Any], known: list[str], plan: Plan) -> None:
    """Puts the engine's options that an earlier release stored into today's form, so that they can be compared."""
    values = {name: stored.pop(f"--{name}", None) for name in fingerprint.select(fingerprint.RESUME, {})}
    for name in _JSON_FIELDS:
        # These were stored as they were typed: as JSON, or as dotted keys in the form `a.b=1 c=2`.
        if isinstance(text := values[name], str):
            dotted = [f"--{name}.{part}" for part in re.split(r" (?=[\w.+-]+=)", text) if re.match(r"[\w.+-]+=", part)]
            is_json = text.strip().startswith("{") and text.strip().endswith("}")
            values[name] = EngineOptions((f"--{name}={text}", *([] if is_json else dotted))).by_name()[name]
    # A field that the earlier release did not compare is unknown, so it matches whatever is given now.
    values |= {name: plan.options.get(f"--{name}") for name in values.keys() - known}
    stored |= {f"--{name}": value for name, value in fingerprint.select(fingerprint.RESUME, values).items() if value}


def _is_ours(path: str, size: Size, kept: KeptRows | None, state: State) -> bool:
    if size.size_bytes is not None:
        return size.size_bytes == data.output_size(path)
    if kept and kept.digest:
        return kept.digest == _digest(path, kept.rows)
    if size.place != state.place_of(path):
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


def _refuse_differences(before: dict[str, Any], plan: Plan) -> None:
    changes = differences(before, plan.options)
    beyond_a_retry = [change for name, change in changes.items() if not name.startswith(_RETRY_MAY_CHANGE)]
    if refused := beyond_a_retry if plan.retry_failed else list(changes.values()):
        retry = "" if beyond_a_retry else "--retry-failed applies this to the failed rows, "
        raise UsageError(
            f"this is not the run that {plan.state_folder()} holds: {'; '.join(refused)}. {retry}{_WAYS_ON}"
        )


def _refuse_to_lose_rows(plan: Plan, state: State, earlier: Manifest, key: str) -> None:
    has_gone_on = sum(chunk.rows for chunk in state.chunks()) > earlier.kept_rows
    if has_gone_on and (plan.broker or state.has_finished_rows()):
        raise UsageError(
            f"this run's first rows are only in {plan.outputs.get(key, key)}, which is gone or has changed, "
            f"and {state.folder} holds later ones. Put it back as it was; or give --update to reuse the answers "
            "that are kept, or --restart to start over"
        )
