"""What a run is to do, and whether a state folder holds the beginning of the same run."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptmill import files
from promptmill.errors import StateError, UsageError
from promptmill.worker.settings import Settings

from .requests import Recipe
from .state import Manifest, State

log = logging.getLogger("promptmill")

# A retry may change these, and the parameters.
_RETRY_MAY_CHANGE = ("parameter ", "override ", "--seed", "--fail-on", "--truncate-prompt-tokens")
# These names are stored, so they are spelt out.
_PROMPT_OPTIONS = (
    "column",
    "template",
    "image-column",
    "chat",
    "system",
    "tools",
    "task",
    "param-columns",
    "keep-columns",
)
_ENGINE_OPTIONS_THAT_COUNT = (
    *("revision", "quantization", "hf-overrides", "tokenizer", "chat-template", "default-chat-template-kwargs"),
    *("generation-config", "override-generation-config", "reasoning-parser", "tool-call-parser", "config"),
)


@dataclass
class Plan:
    source: files.Input
    read: files.ReadOptions
    prompt: files.PromptOptions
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
    order: str = "input"
    overwrite: bool = False
    restart: bool = False
    retry_failed: bool = False
    progress_interval_s: float = 30.0

    def state_folder(self) -> Path | None:
        """None if the run cannot be resumed, since there is no file to come back to."""
        if self.state or self.output is None or files.is_device(self.output):
            return self.state
        if files.is_url(self.output):
            return Path(f"{self.output.partition('?')[0].rstrip('/').rpartition('/')[2]}.state")
        return Path(f"{os.path.abspath(self.output)}.state")  # noqa: PTH100, which leaves links alone

    def output_files(self) -> dict[str, str]:
        """Each output file, under the name of its input file; or the only one, under an empty name."""
        if self.output is None:
            return {}
        if files.is_output_folder(self.output):
            return files.output_names(self.output, self.source.files)
        return {"": self.output}

    def asked(self) -> dict[str, Any]:
        """Whatever bears on the outputs, which the hardware does not."""
        recipe, settings = self.recipe, self.settings
        model = settings.model if settings else self.model
        asked = {
            "--model": model and (os.path.realpath(model) if Path(model).is_dir() else model),
            "--engine": settings.engine if settings and settings.engine != "vllm" else None,
            **{f"--{name}": settings and settings.argument(name) for name in _ENGINE_OPTIONS_THAT_COUNT},
            "--order": self.order,
            "--shard": self.read.shard,
            **{f"--{name}": getattr(self.prompt, name.replace("-", "_")) or None for name in _PROMPT_OPTIONS},
            **{f"parameter {name}": value for name, value in recipe.params.items()},
            **{f"override {name}": value for name, value in recipe.overrides.items()},
            "--seed": recipe.seed,
            "--fail-on": "length" if recipe.fail_on_length else None,
            "--truncate-prompt-tokens": recipe.truncate_prompt_tokens,
            "--lora": recipe.lora,
        }
        return {name: json.dumps(value, sort_keys=True) for name, value in asked.items() if value is not None}


def take_up(plan: Plan, state: State) -> Manifest:
    """The manifest of the run to continue, or of a new one. Refuses whatever would lose or mix up rows."""
    try:
        earlier = state.load()
    except StateError:
        if not plan.restart:
            raise
        earlier = None
    outputs = {key_of(plan, path): path for path in plan.output_files().values()}
    sizes = earlier.sizes if earlier else {}
    foreign = [path for key, path in outputs.items() if files.output_exists(path) and not _is_ours(path, sizes, key)]
    if foreign and not plan.overwrite:
        reason = "has changed since this run wrote it" if key_of(plan, foreign[0]) in sizes else "exists"
        raise UsageError(f"{foreign[0]} {reason}; --overwrite replaces it")
    # A run may have died between its first finished row and its note of that.
    if earlier and not plan.restart and (earlier.started or state.has_finished_rows()):
        if plan.asked() != earlier.retried_as:
            _refuse_differences(earlier.asked, plan)
        kept = [outputs.get(key) for key in earlier.kept_rows]
        if all(path and files.output_exists(path) and path not in foreign for path in kept):
            earlier.sizes = {key: size for key, size in sizes.items() if outputs.get(key) not in foreign}
            return earlier
        log.warning("The output of the earlier run is gone or has changed, so this one starts over.")
    manifest = Manifest(asked=plan.asked(), sizes=sizes, served_model=plan.model)
    state.save(manifest)
    state.clear()
    return manifest


def key_of(plan: Plan, path: str) -> str:
    """An output file's name in the manifest, which holds whichever folder the run is started from."""
    assert plan.output is not None
    return path.removeprefix(plan.output.rstrip("/")).lstrip("/") or path.rpartition("/")[2]


def size_of(path: str) -> int | None:
    return None if files.is_url(path) else Path(path).stat().st_size


def _is_ours(path: str, sizes: dict[str, int | None], key: str) -> bool:
    """A local file has no size on record while we are writing it."""
    if key not in sizes or sizes[key] == size_of(path):
        return key in sizes
    return sizes[key] is None and (not path.endswith(".jsonl") or files.Appender.could_have_written(path))


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} was {before.get(name, 'not given')[:200]} and is now {now.get(name, 'not given')[:200]}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }


def _refuse_differences(before: dict[str, Any], plan: Plan) -> None:
    changes = differences(before, plan.asked())
    beyond_a_retry = [change for name, change in changes.items() if not name.startswith(_RETRY_MAY_CHANGE)]
    if refused := beyond_a_retry if plan.retry_failed else list(changes.values()):
        retry = "" if beyond_a_retry else "--retry-failed applies this to the failed rows, "
        raise UsageError(
            f"this is not the run that {plan.state_folder()} holds: {'; '.join(refused)}. "
            f"{retry}--restart starts over, and another -o keeps both"
        )
