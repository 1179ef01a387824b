"""From the arguments of `map` to a run."""

import os
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from promptmill import data
from promptmill.client.cache.answer_cache import cache_folder
from promptmill.client.core import ClientCore
from promptmill.client.options import CallOptions, check_options
from promptmill.client.progress import Progress
from promptmill.errors import UsageError
from promptmill.protocol.params import SamplingParams, checked
from promptmill.run import options as run_options
from promptmill.run.functions.function_spec import Pipeline
from promptmill.run.functions.llm import generating_params
from promptmill.run.mapping import MapRun
from promptmill.run.requests import Recipe
from promptmill.run.spec import Plan

# These are about the run as a whole, with a function and with a template alike.
_CALL_OPTIONS = ("model", "priority", "use_tqdm", "on_progress", "progress_interval")
_FLAGS = ("overwrite", "restart", "retry_failed")
_OF_THE_RUN = {
    *_CALL_OPTIONS,
    *_FLAGS,
    *run_options.READ_OPTIONS,
    "state",
    "trace",
    "cache",
    "seed",
    "keep_columns",
    "order",
}
# Any other option that goes with a template is a parameter of the engine.
_OF_A_TEMPLATE = {
    *run_options.PROMPT_OPTIONS,
    *("tools", "param_columns", "lora", "truncate_prompt_tokens", "add_special_tokens", "fail_on"),
    *("json_schema", "params", "overrides"),
}
_OTHER_NAMES = {"schema": "json_schema", "param": "params", "override": "overrides"}


def prepare_map(
    core: ClientCore, fn: Any, input: Any, output: Any, named: Mapping[str, Any], options: dict[str, Any]
) -> MapRun:
    """Blocks while it looks at the input's first rows. `named` has `id`, `concurrency` and `row_timeout`."""
    check_options({name: options[name] for name in _CALL_OPTIONS if name in options}, CallOptions)
    own = {name: value for name, value in options.items() if name not in _OF_THE_RUN}
    has_turns, seed = options.get("turns_column") is not None, options.get("seed", core.seed)
    if has_turns and fn is not None:
        raise UsageError("turns_column: the turns are the prompts, so give None in place of a function or a template")
    is_template = isinstance(fn, str) or has_turns
    if not isinstance(seed, int | None):
        raise UsageError("seed: give a whole number")
    if options.get("order") not in (None, "input", "finished") or (options.get("order") == "finished" and not output):
        raise UsageError('order: give "input", or else "finished" with an output')
    pipeline = Pipeline(
        None if is_template else _not_none(fn),
        named["id"],
        named["concurrency"],
        named["row_timeout"],
        Path(_path("trace", options["trace"])) if options.get("trace") else None,
        {} if is_template else _checked_defaults(own) | {"model": options.get("model")},
    )
    if is_template:
        given = _as_run_options(own) | {"template": fn, "keep_columns": options.get("keep_columns"), "seed": seed}
        prompt, recipe = run_options.prompt_options(given), run_options.recipe_of(given)
    else:
        prompt, recipe = (
            data.PromptOptions(keep_columns=options.get("keep_columns"), makes_prompts=False),
            Recipe(seed=seed),
        )
    read = run_options.read_options(options, typed=not is_template)
    output = None if output is None else _path("output", output)
    cache = options.get("cache", True)
    plan = Plan(
        _source(input, read, prompt, output),
        read,
        prompt,
        recipe,
        model=options.get("model") or core.model,
        settings=None,
        priority=options.get("priority") or 0,
        output=output,
        state=Path(_path("state", options["state"])) if options.get("state") else None,
        order=options.get("order") or "input",
        cache=core.cache.folder if core.cache and cache is True else cache_folder("cache", cache is not True and cache),
        keeps_answers=cache is not False,
    )
    plan = replace(plan, **{name: bool(options.get(name)) for name in _FLAGS})  # type: ignore[arg-type]
    return MapRun(plan, pipeline, Progress.of_call(options), _total(input, read))


def _not_none(fn: Any) -> Any:
    """None would stand for a template, and is no function either."""
    return object() if fn is None else fn


def _checked_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    """A mistake in them would otherwise fail every row."""
    checked(SamplingParams, generating_params(defaults))
    return defaults


def _as_run_options(given: dict[str, Any]) -> dict[str, Any]:
    if unfit := given.keys() & {"check", "retries"}:
        raise UsageError(f"{min(unfit)}: a template has none; write a function that gives it to `llm.chat`")
    given = {_OTHER_NAMES.get(name, name): value for name, value in given.items()}
    if given.pop("raw", False):
        given["chat"] = False
    params = {name: value for name, value in given.items() if name not in _OF_A_TEMPLATE and value is not None}
    return {name: given[name] for name in given.keys() & _OF_A_TEMPLATE} | {
        "params": params | dict(given.get("params") or ())
    }


def _source(given: Any, read: data.ReadOptions, prompt: data.PromptOptions, output: str | None) -> data.Input:
    """Several files are a list of `Path`s, since a list of strings is a list of rows."""
    paths = [given] if isinstance(given, str | os.PathLike) else given if isinstance(given, list | tuple) else []
    if paths and (paths is not given or all(isinstance(each, os.PathLike) for each in paths)):
        return data.Input([os.fspath(path) for path in paths], read, prompt, output)
    return data.Input.of_rows(given, read, prompt)


def _total(given: Any, read: data.ReadOptions) -> int | None:
    """How many rows there will be, where that is known before they are read."""
    if not isinstance(given, Sized) or isinstance(given, str | Mapping) or read.shard:
        return None
    return len(given) if read.limit is None else min(len(given), read.limit)


def _path(name: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"{name}: give a path")
    return str(os.fspath(given))
