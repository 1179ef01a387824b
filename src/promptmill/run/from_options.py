"""From the options of `run`, which `map` takes too, to the input and the requests of a `RunSpec`.

The options come in one mapping, by their names with underscores. Past this module, each is a typed field.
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
from .request_spec import ONE_ANSWER, RequestSpec

_SAMPLING_OPTIONS = ("max_tokens", "temperature", "top_p", "n")
_SCHEMA_EXAMPLE = "For example: --json-schema schemas.py:Verdict"


def input_options(options: Mapping[str, Any], *, has_function: bool) -> tuple[data.ReadOptions, data.PromptOptions]:
    """Which rows to read, and how their columns become a prompt."""
    template, tools = options.get("template"), options.get("tools")
    if template is not None and options.get("template_file"):
        raise UsageError("give only one of --template and --template-file")
    if options.get("template_file"):
        template = data.read_small_file(options["template_file"]).removesuffix("\n")
    if isinstance(tools, str | os.PathLike):
        tools = _read_json("--tools", Path(tools), list)
    prompt = data.PromptOptions.among(
        options, template=template, tools=tools, choices=_choices(options), makes_prompts=not has_function
    )
    return data.ReadOptions.among(options, typed=has_function), prompt


def request_spec(options: Mapping[str, Any]) -> RequestSpec:
    """What the options add to each row."""
    params = {name: options[name] for name in _SAMPLING_OPTIONS if options.get(name) is not None}
    task = options.get("task") or "generate"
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
    lora = options.get("lora") and as_seen_by_workers("--lora", options["lora"])
    return RequestSpec.among(options, task=task, lora=lora, params=params, overrides=overrides, answer_schema=schema)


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
