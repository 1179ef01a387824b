"""What a run is to do."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from promptmill import data, fingerprint
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.client.jobs.stored import Order
from promptmill.worker.supervision.settings import Settings

from .requests import Recipe, schema_fields

# These names are stored, so they are spelt out.
_PROMPT_OPTIONS = (
    *("column", "messages-column", "template", "image-column", "tools", "keep-columns"),
    *("system", "system-column", "system-template", "choices", "choices-column"),
)
_ENGINE_FILES = ("chat-template", "config")


@dataclass
class Plan:
    source: data.Input
    read: data.ReadOptions
    prompt: data.PromptOptions
    recipe: Recipe
    model: str | None
    settings: Settings | None  # None when the run uses a pool that is already there
    broker: str | None = None
    bind: str | None = None
    address_file: Path | None = None
    key: Path | None = None  # a client's with `broker`, and the broker's with `bind`
    insecure: bool = False
    connect_timeout: float = 60.0
    priority: int = 0
    output: str | None = None
    state: Path | None = None
    order: Order = "input"
    overwrite: bool = False
    restart: bool = False
    retry_failed: bool = False
    progress_interval_s: float = 30.0
    readable: bool = False  # rows and progress are text for a person, also in a pipe
    flat: bool = False
    update: bool = False
    cache: AnswerFolder | None = None  # one that runs share
    keeps_answers: bool = True  # in the state folder, also after the run has finished

    def state_folder(self) -> Path | None:
        """None if the run cannot be resumed, since there is no file to come back to."""
        return self.state or state_beside(self.output)

    @cached_property
    def output_names(self) -> dict[str, str]:
        """For each input file, its output's name within the output folder. Empty where there is no folder."""
        if self.output is None or not data.is_output_folder(self.output):
            return {}
        names, folder = data.output_names(self.output, self.source.files), self.output.rstrip("/")
        return {name: path.removeprefix(f"{folder}/") for name, path in names.items()}

    @cached_property
    def outputs(self) -> dict[str, str]:
        """Each output file's path, by that name, or by its own if it is the only one."""
        if self.output is None:
            return {}
        own = {self.output.partition("?")[0].rpartition("/")[2]: self.output}
        return {key: f"{self.output.rstrip('/')}/{key}" for key in self.output_names.values()} or own

    def first_layout(self) -> data.Layout:
        """The keys that the command line calls for. Rows may call for more."""
        recipe = self.recipe
        fields = schema_fields(recipe.params | recipe.overrides)
        for_chats = {} if self.source.has_raw_text else self._engine_fields
        return data.Layout(
            source=len(self.source.files) > 1 and not self.output_names,
            reasoning=bool(for_chats.get("reasoning-parser")),
            tool_calls=bool(for_chats.get("tool-call-parser")),
            answers=self.prompt.turns_column is not None,
            embedding_type="float64" if self.read.legacy else "float32",
            flat=data.Flat(tuple(self.source.columns), fields, False, self.source.arrow_types) if self.flat else None,
        ).widened(recipe.output_keys(recipe.params | recipe.overrides, self.source))

    @cached_property
    def options(self) -> dict[str, Any]:
        """Whatever bears on the outputs, which the hardware does not. Defaults are left out."""
        recipe, settings = self.recipe, self.settings
        model = settings.model if settings else self.model
        options = {
            "--model": model and (os.path.realpath(model) if Path(model).is_dir() else model),
            **{
                f"--{name}": _with_content(value) if name in _ENGINE_FILES else value
                for name, value in self._engine_fields.items()
            },
            "--order": self.order if self.order != "input" else None,
            "--task": recipe.task if recipe.task not in ("generate", "choose") else None,
            "--flat": self.flat or None,
            "--raw": self.prompt.chat is False or None,
            "--shard": self.read.shard,
            "--chat": self.prompt.chat or None,
            "--drop-last-answer": self.prompt.drop_last_answer or None,
            "--continue-last-answer": self.prompt.continue_last_answer or None,
            "--param-columns": self.prompt.param_columns or None,
            **{f"--{name}": getattr(self.prompt, name.replace("-", "_")) for name in _PROMPT_OPTIONS},
            **{f"parameter {name}": value for name, value in recipe.params.items()},
            **{f"override {name}": value for name, value in recipe.overrides.items()},
            "--seed": recipe.seed,
            "--fail-on": "length" if recipe.fail_on_length else None,
            "--truncate-prompt-tokens": recipe.truncate_prompt_tokens,
            "--add-special-tokens": recipe.add_special_tokens,
            "--lora": recipe.lora,
        }
        return {name: json.loads(json.dumps(value)) for name, value in options.items() if value is not None}

    @property
    def _engine_fields(self) -> dict[str, Any]:
        given = self.settings.engine_options.by_name() | {"engine": self.settings.engine} if self.settings else {}
        return fingerprint.select(fingerprint.RESUME, given)


def state_beside(output: str | None) -> Path | None:
    """The state folder of a run that names none."""
    if output is None or data.is_device(output):
        return None
    if data.is_url(output):
        return Path(f"{output.partition('?')[0].rstrip('/').rpartition('/')[2]}.state")
    return Path(f"{os.path.abspath(output)}.state")  # noqa: PTH100, which leaves links alone


def _with_content(value: Any) -> Any:
    """A file may be edited under the same name."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return value and {"file": value, "sha256": hashlib.sha256(Path(value).read_bytes()).hexdigest()[:32]}
    return value
