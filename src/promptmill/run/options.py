"""From the options of `run` to how rows are read and what is made of them. `map` takes the same ones in Python.

They are in a mapping, by their names with underscores. One that is missing is not given.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from promptmill import data
from promptmill.client.lora import as_seen_by_workers
from promptmill.client.schemas import json_schema_of
from promptmill.data.prompts.choices import typed_choices
from promptmill.errors import RequestError, UsageError
from promptmill.protocol.choices import checked_choices
from promptmill.protocol.params import PoolingParams, SamplingParams, checked

from . import user_code
from .requests import ONE_ANSWER, Recipe

READ_OPTIONS = ("format", "encoding", "delimiter", "quoting", "no_header", "sheet", "limit", "shard")
PROMPT_OPTIONS = (
    *("column", "messages_column", "turns_column", "image_column", "keep_columns", "task", "chat"),
    *("choices", "choices_column"),
    *("system", "system_column", "system_template", "drop_last_answer", "continue_last_answer"),
)
SAMPLING_OPTIONS = ("max_tokens", "temperature", "top_p", "n")
_SCHEMA_EXAMPLE = "For example: --json-schema schemas.py:Verdict"


def read_options(options: Mapping[str, Any], **fixed: Any) -> data.ReadOptions:
    """Which rows to read, and how."""
    return data.ReadOptions(**_given(options, READ_OPTIONS), **fixed)


def prompt_options(options: Mapping[str, Any], *, legacy: bool = False) -> data.PromptOptions:
    """How a row's columns become a prompt."""
    template, tools = options.get("template"), options.get("tools")
    if template is not None and options.get("template_file"):
        raise UsageError("give only one of --template and --template-file")
    if options.get("template_file"):
        template = data.read_small_file(options["template_file"], legacy=legacy).removesuffix("\n")
    return data.PromptOptions(
        **_given({**options, "choices": _choices(options)}, PROMPT_OPTIONS),
        template=template,
        tools=_read_json("--tools", Path(tools), list) if isinstance(tools, str | os.PathLike) else tools,
        param_columns=options.get("param_columns") or (),
    )


def recipe_of(options: Mapping[str, Any]) -> Recipe:
    """What the options add to each row."""
    params, task = _given(options, SAMPLING_OPTIONS), options.get("task") or "generate"
    if stop := options.get("stop"):
        params["stop"] = [stop] if isinstance(stop, str) else list(stop)
    schema = _schema(options.get("json_schema"))
    if schema is not None:
        named = f"--json-schema: {options['json_schema']}" if schema is not options["json_schema"] else "schema"
        params["structured_outputs"] = {"json": json_schema_of(schema, named)}
    params |= dict(options.get("params") or ())
    overrides = dict(options.get("overrides") or ())
    checked(SamplingParams if task == "generate" else PoolingParams, params | overrides)
    if options.get("turns_column") is not None and (params | overrides).get("n") not in (None, 1):
        raise UsageError(f"--turns-column: {ONE_ANSWER}; leave out -n")
    if options.get("choices") is not None or options.get("choices_column") is not None:
        if unused := [*params, *overrides]:
            raise UsageError(f"choices are scored and nothing is sampled, so leave out the parameter {unused[0]}")
        task = "choose"
    if options.get("fail_on") not in (None, "length"):
        raise UsageError('fail_on: give "length", or leave it out')
    return Recipe(
        task=task,
        lora=options.get("lora") and as_seen_by_workers("--lora", options["lora"]),
        params=params,
        overrides=overrides,
        schema=schema,
        seed=options.get("seed"),
        fail_on_length=options.get("fail_on") == "length",
        truncate_prompt_tokens=options.get("truncate_prompt_tokens"),
        add_special_tokens=options.get("add_special_tokens"),
    )


def _given(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def _choices(options: Mapping[str, Any]) -> list[str] | None:
    choices = typed_choices(options.get("choices"))
    if choices and len(choices) == 1:
        raise UsageError(f"--choices has only {choices[0][:60]!r}; give all in one value with commas, as in Yes,No")
    try:
        return None if choices is None else checked_choices(choices)
    except RequestError as error:
        raise UsageError(f"--choices: {error.message}") from None


def _schema(given: Any) -> Any:
    """A class or a dict. Text is the path of a JSON file, or else names a class as `file.py:Class`."""
    if not isinstance(given, str | os.PathLike):
        return given
    if ".py:" in os.fspath(given) or os.fspath(given).endswith(".py"):
        return user_code.load("--json-schema", os.fspath(given), _SCHEMA_EXAMPLE)
    return _read_json("--json-schema", Path(given), dict)


def _read_json(option_name: str, path: Path, kind: type) -> Any:
    try:
        value = json.loads(data.read_small_file(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{option_name}: {path} is not JSON ({error})") from None
    if not value or not isinstance(value, kind):
        raise UsageError(
            f"{option_name}: {path} should hold a JSON {'list' if kind is list else 'object'} that is not empty"
        )
    return value
