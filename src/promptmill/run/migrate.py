"""All that knows of earlier releases' runs. It turns a state folder of 0.1 or 0.2 into one of today's format, once.

Those releases both wrote `"format": 1` into the manifest, and had a run's finished rows in a stored job: in the
folder's own `broker.db`, or on the pool that the run used. Here those rows become kept answers. Until the new manifest
is written, which is the last step that counts, only files that the old releases ignore are changed. So after a kill,
the migration starts again.
"""

import contextlib
import fcntl
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from promptmill import data, fingerprint
from promptmill.broker.storage import database
from promptmill.client.blocking_core import BlockingCore, BlockingJob
from promptmill.client.cache.answer_cache import AnswerCache, entry_for, outcome_of, stripped
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.fingerprints import weights_of
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.cache.old_keys import old_key
from promptmill.client.core import ClientCore
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.data.cells import is_unset
from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.data.strict_json import as_text, dump_line
from promptmill.data.write.paths import output_format
from promptmill.durable import replacing
from promptmill.errors import JobError, StateError, UsageError
from promptmill.launch.launcher import Launch
from promptmill.padding import without_nulls
from promptmill.protocol import limits
from promptmill.protocol.bodies import Answer, pack
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.rows import FAILED
from promptmill.repeats import Repeats, digest_of
from promptmill.scratch_db import scratch_db
from promptmill.worker.engines.options import EngineOptions

from .continuing import Step, look_around, next_step
from .history import InputChangedError, known_rows
from .image_rows import ImageRows
from .output_rows import OutputRow, to_output_row
from .rows import RunRow, RunRows
from .spec import RunSpec
from .state import FORMAT, MANIFEST, Chunk, Manifest, State, WrittenRows

log = logging.getLogger("promptmill")

_OLD_CHUNKS, _OLD_LOCK, _UNMATCHED = "chunks.txt", "lock", "unmatched-rows.jsonl"
_PIPELINE = {"--fn": True}
_TYPED_AS_JSON = ("hf-overrides", "default-chat-template-kwargs", "override-generation-config")
_TEXT_KEYS = ("text", "reasoning", "finish_reason")  # In CSV and Parquet, any other key that is text holds JSON.


class _OldManifest(BaseModel):
    """The defaults are for release 0.1, which did not write those fields."""

    job: str
    asked: dict[str, Any]
    started: bool = False
    retried_as: dict[str, Any] | None = None
    kept: dict[str, WrittenRows] = {}
    kept_keys: list[str] = []
    kept_weights: str | None = None
    # The engine's options that `asked` accounts for.
    fingerprint_fields: list[str] = [
        *("engine", "revision", "quantization", "hf-overrides", "tokenizer", "chat-template", "config"),
        *("default-chat-template-kwargs", "generation-config", "override-generation-config"),
        *("reasoning-parser", "tool-call-parser"),
    ]
    legacy_reading: bool = True  # release 0.1 began it, and read some files in another way
    is_update: bool = False
    run_id: str = ""


def migrate(spec: RunSpec, state: State) -> None:
    """Call this under the state's lock. A run that would be refused leaves the folder in its old format."""
    try:
        stored = state.read_manifest()
    except StateError:
        return  # The run says so, unless it is to restart.
    if not (state.folder and stored):
        return
    if stored["format"] < FORMAT:
        with _old_lock(state, state.folder):
            _convert(spec, state)
    # The lock's file goes last, so it also shows that a migration was killed before it had tidied up.
    if (state.folder / _OLD_LOCK).exists():
        database.remove_database(state.folder)
        for name in (_OLD_CHUNKS, _OLD_LOCK):
            (state.folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _old_lock(state: State, folder: Path) -> Iterator[None]:
    """The old releases take a `lockf` lock, which neither sees nor is seen by today's `flock`."""
    with state.writing():
        file = (folder / _OLD_LOCK).open("a")
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise StateError(f"another run is using {folder}") from None
        yield


def _convert(spec: RunSpec, state: State) -> None:
    try:
        old = _OldManifest.model_validate(state.read_manifest())
        chunks = state.read_log(_OLD_CHUNKS, Chunk)
    except (ValidationError, StateError):
        if spec.reuse.restart:
            return
        raise state.damaged(f"{MANIFEST} or {_OLD_CHUNKS} is not readable") from None
    manifest, known = _translated(old, spec), sum(chunk.rows for chunk in chunks)
    assert state.folder
    manifest.migrated_at = (state.folder / MANIFEST).stat().st_mtime
    with _old_job(spec, state, old) as job:
        if job and not spec.reuse.restart:
            _keep_answers(job, state, manifest)
        step = next_step(manifest, spec, look_around(manifest, spec, state, known))
        if step is Step.RESUME and not spec.pipeline:
            if known > manifest.written_rows and not job:
                raise UsageError(
                    f"an earlier release began the run in {state.folder}, and its finished rows are on the pool that "
                    "it used. Give that --broker once more; or else --update reuses the answers that are kept here"
                )
            if known < manifest.written_rows + (job.status()["total"] if job else 0):
                raise state.damaged(f"{_OLD_CHUNKS} is missing or cut short")
            is_seeded_and_half_done = "--seed" in old.asked and known > manifest.written_rows
            # Only a run that looked for kept answers made its seeds from their keys.
            manifest.old_seeds = is_seeded_and_half_done and bool(old.is_update or spec.reuse.shared_cache)
            manifest.seeds_by_position = is_seeded_and_half_done and not manifest.old_seeds
            chunks = _RowTaker(spec, state, manifest).take(job, chunks, may_read_differently=old.legacy_reading)
        _remove_prompts(state)
        state.replace_chunks(chunks)
        state.save(manifest)
        if job and spec.pool.broker:
            job.delete()


def _translated(old: _OldManifest, spec: RunSpec) -> Manifest:
    manifest = Manifest(
        name=old.job,
        options=None if old.asked == _PIPELINE else _options(old.asked, old, spec),
        retry_options=old.retried_as and _options(old.retried_as, old, spec),
        started=old.started,
        is_update=old.is_update,
        weights=old.kept_weights,
        written=old.kept,
        written_keys=old.kept_keys,
        old_seeds=old.asked == _PIPELINE,
        counts_in_shard=spec.source.read_options.shard is not None,
    )
    manifest.run_id = old.run_id or manifest.run_id
    return manifest


def _options(asked: dict[str, Any], old: _OldManifest, spec: RunSpec) -> dict[str, Any]:
    """The options that an earlier release stored, in the form of `RunSpec.compared`."""
    options = dict(asked)
    if options.pop("--raw", None):
        options["--chat"] = False
    engine = {name: options.pop(f"--{name}", None) for name in fingerprint.select(fingerprint.RESUME, {})}
    for name in _TYPED_AS_JSON:
        # These were stored as they were typed: as JSON, or as dotted keys in the form `a.b=1 c=2`.
        if isinstance(text := engine[name], str):
            dotted = [f"--{name}.{part}" for part in re.split(r" (?=[\w.+-]+=)", text) if re.match(r"[\w.+-]+=", part)]
            is_json = text.strip().startswith("{") and text.strip().endswith("}")
            engine[name] = EngineOptions((f"--{name}={text}", *([] if is_json else dotted))).by_name()[name]
    # What an option was that the earlier release did not compare is unknown, so it is taken to be what it is now.
    engine |= {name: spec.compared.get(f"--{name}") for name in engine.keys() - old.fingerprint_fields}
    return options | {
        f"--{name}": value for name, value in fingerprint.select(fingerprint.RESUME, engine).items() if value
    }


@contextlib.contextmanager
def _old_job(spec: RunSpec, state: State, old: _OldManifest) -> Iterator[BlockingJob | None]:
    """The run's stored job, if it is to be found. Only a broker can read a store, so one is started for that."""
    assert state.folder
    pool, job = spec.pool, None
    with contextlib.ExitStack() as stack:
        brokers: list[BlockingCore] = []
        if (state.folder / database.FILE).exists() and old.asked != _PIPELINE and not spec.reuse.restart:
            launch = Launch(state.folder)
            stack.callback(launch.stop)
            brokers.append(BlockingCore(launch.start_broker()))
        if pool.broker:
            brokers.append(BlockingCore(pool.broker, key=pool.key, connect_timeout=pool.connect_timeout))
        for core in brokers:
            with contextlib.suppress(JobError):
                job = job or stack.enter_context(core).blocking_job(core.find_job(old.job))
        yield job


def _finished_rows(job: BlockingJob | None) -> Iterator[tuple[FinishedRow, Answer]]:
    """In input order, and without those that were damaged on the disk, which run again."""
    for row in chain.from_iterable(job.pages("input", partial=True) if job else ()):
        answer = row.answer()
        if row.cursor is not None and answer.get("error", ("", ""))[0] != "damaged":
            yield row, answer


def _keep_answers(job: BlockingJob, state: State, manifest: Manifest) -> None:
    """Keep those answers that have a key and a fingerprint, as most of 0.2's have. Any later run can reuse these."""

    def entries() -> Iterator[CacheEntry | None]:
        for row, answer in _finished_rows(job):
            file_row, made_by = row.file_row(), answer.get("made_by")
            if made_by and made_by not in manifest.fingerprints:
                manifest.fingerprints.append(made_by)
                manifest.weights = weights_of(made_by) or manifest.weights
            if file_row and file_row.answer_key:
                entry = entry_for(file_row.answer_key, answer, row.body, ())
                yield entry and entry._replace(kept_at=manifest.migrated_at or 0.0)

    job.cancel()  # On a shared pool it may still be running, and the rows must be the same each time they are read.
    status = job.status()
    # A run may have died between its first finished row and its note of that.
    manifest.started |= status["completed"] > 0
    manifest.weights = status["weights"] or manifest.weights
    _keep(state, filter(None, entries()))


def _remove_prompts(state: State) -> None:
    """Release 0.2 kept the prompt of a function's call with its answer."""
    assert state.answers
    for file in state.answers.files():
        with state.answers.tolerating_damage(file.path):
            file.rewrite(stripped)


def _keep(state: State, entries: Iterable[CacheEntry]) -> None:
    for batch in limits.batches(entries, lambda entry: len(entry.body)):
        AnswerCache(state.answers).add(batch)


class _RowTaker:
    """Makes each finished row's answer one that the run will find, under the key that its row has today."""

    def __init__(self, spec: RunSpec, state: State, manifest: Manifest) -> None:
        self._spec, self._state, self._manifest = spec, state, manifest
        self._kept_at = manifest.migrated_at or 0.0
        first = spec.request.as_stored(manifest.options or {})
        tenant = ClientCore(spec.pool.broker, key=spec.pool.key).own_tenant if spec.pool.broker else ADMIN
        self._keys = AnswerKeys(tenant, first.seed, manifest.run_id)
        spec.source.make_rereadable()
        self._rows = RunRows(replace(spec, request=first), state.folder)
        self._rows.go_on_from(manifest, AnswerCache(state.answers))
        self._images = ImageRows(state, manifest) if spec.source.prompt_options.image_column else None

    def take(self, job: BlockingJob | None, chunks: list[Chunk], *, may_read_differently: bool) -> list[Chunk]:
        """Returns the chunks that still describe the input."""
        source = self._spec.source
        try:
            for _ in known_rows(iter(self._rows), chunks, self._state):
                pass
        except InputChangedError:
            # Rows that have only some of their cells cannot show that they are the same.
            has_all_cells = source.prompt_options.keep_columns is None and not source.is_openai_batch
            # Today's reading never finds fewer rows in a file.
            has_last_row = any(islice(self._rows, sum(chunk.rows for chunk in chunks) - 1, None))
            if not (may_read_differently and has_all_cells and has_last_row):
                raise
            self._take_by_cells(job)
            return []
        _keep(self._state, self._by_position(job))
        return chunks

    def _by_position(self, job: BlockingJob | None) -> Iterator[CacheEntry]:
        rows = iter(self._rows)
        for finished, answer in _finished_rows(job):
            file_row = finished.file_row()
            assert file_row
            row = next(each for each in rows if each.index == file_row.row)
            if row.answer_id:
                entry = self._entry(row, answer)
                # A retry's answer is to another request than the row's, so it stays the run's own.
                is_for_all = "made_by" in answer and file_row.answer_key == self._old_key(row)
                yield entry._replace(fingerprint=answer["made_by"], kept_at=self._kept_at) if is_for_all else entry
            yield from self._image_entries(row, answer)

    def _take_by_cells(self, job: BlockingJob | None) -> None:
        """The output is written anew, so its rows become answers too. Those that match no row are set aside."""
        folder = self._state.folder
        assert folder
        old_rows, repeats = scratch_db("create table rows (key blob primary key, row blob)", folder), Repeats(folder)
        stored = (to_output_row(row) for row, answer in _finished_rows(job) if "error" not in answer)
        for old in chain(self._written_rows(), stored):
            old_rows.execute("insert into rows values (?, ?)", (_identity(old["input"], repeats), pack_plain(old)))

        def entries() -> Iterator[CacheEntry]:
            repeats = Repeats(folder)
            for row in filter(lambda each: each.answer_id or self._images, self._rows):
                key = _identity(row.start["input"], repeats)
                for (packed,) in old_rows.execute("delete from rows where key = ? returning row", (key,)).fetchall():
                    columns = {name: value for name, value in unpack_plain(packed).items() if name not in row.start}
                    if row.answer_id:
                        yield self._entry(row, Answer(columns=columns))
                    yield from self._image_entries(row, Answer(columns=columns))

        _keep(self._state, entries())
        self._manifest.written = {}
        [(unmatched,)] = old_rows.execute("select count(*) from rows")
        if unmatched:
            with self._state.writing(), replacing(folder / _UNMATCHED, "partial") as file:
                file.writelines(dump_line(unpack_plain(row)) for (row,) in old_rows.execute("select row from rows"))
            log.warning(
                "Release 0.1 began this run, and the input now reads differently. Rows that have changed run again, "
                "and their earlier results (%s) are in %s.",
                f"{unmatched:,}",
                folder / _UNMATCHED,
            )

    def _written_rows(self) -> Iterator[OutputRow]:
        for name, written in self._manifest.written.items():
            path = self._spec.output_paths[name]
            format = output_format(path)
            read = data.ReadOptions.among({"format": format}, encoding="utf-8", quoting="csv", limit=written.rows)
            for row in data.Input([path], read, data.PromptOptions(makes_prompts=False)):
                yield row.cells if format == "jsonl" else _from_table(row.cells)

    def _image_entries(self, row: RunRow, answer: Answer) -> Iterator[CacheEntry]:
        """What lets the row keep its answer without its image, whether that is gone already or goes later."""
        if self._images and row.answer_id:
            yield self._images.note_for(row)
        elif self._images and outcome_of(answer) != FAILED:
            yield self._images.entry_without_id(row, answer)

    def _old_key(self, row: RunRow) -> bytes | None:
        assert row.request and row.answer_id
        return old_key(self._keys, row.request, row.answer_id)

    def _entry(self, row: RunRow, answer: Answer) -> CacheEntry:
        assert row.answer_id
        return CacheEntry(self._keys.key(row.answer_id), self._manifest.name, outcome_of(answer), pack(answer))


def _from_table(cells: dict[str, Any]) -> OutputRow:
    """A row of a CSV or Parquet output, as it was before it was written."""
    row: OutputRow = {"input": cells.get("input") or {}}
    for name, value in cells.items():
        if name.startswith("input."):
            row["input"][name.removeprefix("input.")] = value
        elif name in (*_TEXT_KEYS, "source") or not isinstance(value, str):
            row.setdefault(name, value)
        elif value:
            row[name] = json.loads(value)
    return row


def _identity(cells: dict[str, Any], repeats: Repeats) -> bytes:
    """The cells as text and without the empty ones, since an output's format may have changed both."""
    texts = sorted((name, as_text(without_nulls(value))) for name, value in cells.items() if not is_unset(value))
    digest = digest_of(pack_plain(texts))
    return digest + b"%d" % repeats.count(digest)
