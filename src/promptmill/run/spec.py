"""What a run is to do. The command and `map` both make a `RunSpec`, and nothing changes it afterwards."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import field_validator

from promptmill import data, fingerprint
from promptmill.checked_options import CheckedOptions, Resume
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.client.jobs.stored import Order
from promptmill.errors import UsageError
from promptmill.worker.supervision.settings import Settings

from .pipeline_spec import PipelineSpec
from .request_spec import RequestSpec
from .share import FilePair, Share

_ENGINE_FILES = ("chat-template", "config")
# With answers this short, a large job keeps the GPU full, and a small one gains less than drafts add to the start.
_TOO_SHORT_FOR_DRAFTS = 256


class OutputSpec(CheckedOptions):
    """Where the rows go, and in what form."""

    output: str | None = None
    output_format: Annotated[data.OutputFormat | None, Resume.COMPARES] = None  # of a folder's files
    shard_files: tuple[int, int] | None = None  # (I, N): this is task I of N, which share the files and the folder
    state: Path | None = None
    order: Annotated[Order, Resume.COMPARES] = "input"
    flat: Annotated[bool, Resume.COMPARES] = False
    overwrite: bool = False
    stdout: Any = None  # the stream that gets the rows if there is no `output`
    readable: bool = False  # rows and progress are text for a person, also in a pipe

    @field_validator("state")
    @classmethod
    def _local(cls, state: Path | None) -> Path | None:
        if state and re.match(r"[a-zA-Z][\w+.:-]+:/", str(state)):  # A path has only one of a URL's two slashes.
            raise UsageError("--state: give a folder on a disk, or on a network file system; a URL cannot hold it")
        return state

    def model_post_init(self, _: object) -> None:
        if self.shard_files:
            task, tasks = self.shard_files
            if not 0 <= task < tasks:
                raise UsageError(f"--shard-files I/N needs I from 0 to N-1, not {task}/{tasks}")
            if not (self.output and data.is_output_folder(self.output)):
                raise UsageError("--shard-files needs an output folder, whose name ends in /")
        if self.output_format and not (self.output and data.is_output_folder(self.output)):
            raise UsageError(
                "--output-format is for an output folder, whose name ends in /; a file's name tells its own"
            )

    @property
    def state_folder(self) -> Path | None:
        """None if the run cannot be resumed, since there is no file to come back to."""
        folder = self._state_of_all_tasks
        return folder / "task-{}-of-{}".format(*self.shard_files) if folder and self.shard_files else folder

    @property
    def _state_of_all_tasks(self) -> Path | None:
        if self.state or self.output is None or data.is_device(self.output):
            return self.state
        if data.is_url(self.output):
            return Path(f"{self.output.partition('?')[0].rstrip('/').rpartition('/')[2]}.state")
        return Path(f"{os.path.abspath(self.output)}.state")  # noqa: PTH100, which leaves links alone


class ReuseSpec(CheckedOptions):
    """What becomes of the answers of earlier runs, and of this one's."""

    restart: bool = False
    update: bool = False
    retry_failed: bool = False
    allow_mixed: bool = False  # the run goes on with another model than made its earlier answers
    no_cache: bool = False  # the answers go once the run has finished
    shared_cache: AnswerFolder | None = None


@dataclass(frozen=True)
class PoolSpec:
    """The pool that answers: one that is at `broker`, or one of the run's own that has `settings`."""

    model: str | None = None
    priority: int = 0
    settings: Settings | None = None
    broker: str | None = None
    bind: str | None = None
    address_file: Path | None = None
    key: Path | None = None  # a client's with `broker`, and the broker's with `bind`
    insecure: bool = False
    connect_timeout: float = 60.0
    added_models: tuple[Settings, ...] = ()  # that a function calls by name


@dataclass(frozen=True)
class Sample:
    """It makes a run one of only `size` of the rows of the `whole` run."""

    size: int
    whole: "RunSpec"


@dataclass(frozen=True)
class RunSpec:
    """A *plain* run has no `pipeline`, and resumes only as it began. A pipeline follows any edit."""

    source: data.Input
    request: RequestSpec = field(default_factory=RequestSpec)
    output: OutputSpec = field(default_factory=OutputSpec)
    reuse: ReuseSpec = field(default_factory=ReuseSpec)
    pool: PoolSpec = field(default_factory=PoolSpec)
    pipeline: PipelineSpec | None = None
    sample: Sample | None = None  # `sample.as_sample` makes such a spec
    share: Share | None = None  # If the file is the unit, these are the files, and `source` has only their options.
    only_file: FilePair | None = None  # the one of those that `source` is reading

    def __post_init__(self) -> None:
        if self.output.flat and self.source.is_openai_batch:
            raise UsageError("OpenAI batch lines have an output format of their own; leave out --flat")

    @property
    def has_function(self) -> bool:
        """Whether the user's function makes the requests."""
        return self.pipeline is not None and self.pipeline.function is not None

    @property
    def has_ids(self) -> bool:
        """Whether a column identifies each row."""
        return bool(self.pipeline and self.pipeline.id)

    @property
    def follows_changes(self) -> bool:
        """Whether the rows that have changed run again, and those that failed without an answer."""
        return self.pipeline is not None or self.reuse.update

    @property
    def pool_to_start(self) -> PoolSpec:
        """Its settings say whether the answers are too short to gain from drafts."""
        settings, max_tokens = self.pool.settings, self.request.params_of(None).get("max_tokens")
        are_short = self.request.task != "generate" or (max_tokens is not None and max_tokens <= _TOO_SHORT_FOR_DRAFTS)
        if settings is None or self.has_function or not are_short:
            return self.pool
        return replace(self.pool, settings=replace(settings, has_short_answers=True))

    @cached_property
    def output_names(self) -> dict[str, str]:
        """For each input file, its output's name within the output folder. Empty where there is no folder."""
        file = self.only_file
        return {file.source: file.name} if file else self._names_in_folder(self.output.output_format)

    @cached_property
    def counted_names(self) -> dict[str, str]:
        """The names that go into answers' ids and seeds. They ignore `output_format`, which changes no answer."""
        if file := self.only_file:
            return {file.source: file.counted_name}
        return self.sample.whole.counted_names if self.sample else self._names_in_folder(None)

    def _names_in_folder(self, format: data.OutputFormat | None) -> dict[str, str]:
        folder = self.output.output
        if folder is None or not data.is_output_folder(folder):
            return {}
        return data.names_in_folder(folder, self.source.files, format)

    @cached_property
    def output_paths(self) -> dict[str, str]:
        """Each output file's path, by that name, or by its own if it is the only one."""
        if (path := self.output.output) is None:
            return {}
        in_folder = {name: f"{path.rstrip('/')}/{name}" for name in self.output_names.values()}
        return in_folder or {path.partition("?")[0].rpartition("/")[2]: path}

    @property
    def names_sources(self) -> bool:
        """Whether each output row says which file it came from."""
        return len(self.source.files) > 1 and not (self.output_names or self.has_function)

    def first_layout(self, columns: tuple[str, ...]) -> data.Layout:
        """The keys that the options call for, with these columns of the input. Rows may call for more."""
        source, request = self.source, self.request
        if self.has_function:
            return data.Layout(flat=data.Flat(columns, (), True), arrow_columns=source.arrow_columns)
        for_chats = {} if source.has_raw_text else self._engine_fields
        is_flat = self.output.flat or self.pipeline is not None
        layout = data.Layout(
            source=self.names_sources,
            reasoning=bool(for_chats.get("reasoning-parser")),
            tool_calls=bool(for_chats.get("tool-call-parser")),
            answers=source.prompt_options.turns_column is not None,
            flat=data.Flat(columns, request.schema_fields()) if is_flat else None,
            arrow_columns=source.arrow_columns,
        )
        return layout.widened(request.output_keys(request.params_of(None), source))

    @cached_property
    def compared(self) -> dict[str, Any]:
        """The options that a resume compares, by their flags. These names are stored. Defaults are left out."""
        model = self.pool.settings.model if self.pool.settings else self.pool.model
        of_the_model = {"--model": os.path.realpath(model) if model and Path(model).is_dir() else model}
        for name, value in self._engine_fields.items():
            of_the_model[f"--{name}"] = _with_content(value) if name in _ENGINE_FILES else value
        compared = {flag: json.loads(json.dumps(value)) for flag, value in of_the_model.items() if value is not None}
        for group in (self.source.read_options, self.source.prompt_options, self.request, self.output):
            compared |= group.compared()
        return compared

    @property
    def names_of_the_model(self) -> set[str]:
        """Those of the compared options that say which model answers."""
        return {"--model", "--lora", *(f"--{name}" for name in self._engine_fields)}

    @property
    def _engine_fields(self) -> dict[str, Any]:
        settings = self.pool.settings
        given = settings.engine_options.by_name() | {"engine": settings.engine} if settings else {}
        return fingerprint.select(fingerprint.RESUME, given)


def _with_content(value: Any) -> Any:
    """A file may be edited under the same name."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return value and {"file": value, "sha256": hashlib.sha256(Path(value).read_bytes()).hexdigest()[:32]}
    return value
