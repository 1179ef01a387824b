"""From the arguments of `map` to a run."""

import os
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from promptmill import data
from promptmill.client.cache.answer_cache import cache_folder
from promptmill.client.call_options import CallOptions, check_options
from promptmill.client.core import ClientCore
from promptmill.client.progress import Progress
from promptmill.errors import UsageError
from promptmill.protocol.params import SamplingParams, checked

from .folders.choosing import share_for
from .from_options import input_options, request_spec
from .functions.llm import generating_params
from .pipeline_spec import PipelineSpec
from .request_spec import RequestSpec
from .result import MapResult
from .run_loop import RunLoop
from .runner import runner_for
from .sample import as_sample
from .spec import OutputSpec, PoolSpec, ReuseSpec, RunSpec

_OF_ANY_CALL = ("model", "priority", "use_tqdm", "on_progress", "progress_interval")
# These are about the run as a whole, with a function and with a template alike.
_OF_THE_RUN = {
    *_OF_ANY_CALL,
    *data.ReadOptions.model_fields,
    *("output", "state", "order", "overwrite", "restart", "retry_failed", "cache", "seed", "keep_columns"),
    *("allow_mixed", "output_format", "id", "concurrency", "row_timeout", "trace", "sample", "shard_files", "update"),
}
# Any other option that goes with a template is a parameter of the engine.
_OF_A_TEMPLATE = {*data.PromptOptions.model_fields, *RequestSpec.model_fields, "json_schema"}
_OTHER_NAMES = {"schema": "json_schema", "param": "params", "override": "overrides"}
_FLAG = re.compile(r"(?<![\w'\"-])--([a-z][a-z-]*)")


def runner_for_map(core: ClientCore, fn: Any, input: Any, given: dict[str, Any]) -> RunLoop:
    """This blocks while it looks at the input's first rows. `given` has all the other arguments."""
    check_options({name: given[name] for name in _OF_ANY_CALL if name in given}, CallOptions)
    if given.get("turns_column") is not None and fn is not None:
        raise UsageError("turns_column: the turns are the prompts, so give None in place of a function or a template")
    if given.get("order") == "finished" and not given["output"]:
        raise UsageError('order: give "input", or else "finished" with an output')
    options: dict[str, Any] = {name: value for name, value in given.items() if name in _OF_THE_RUN}
    options.setdefault("seed", core.seed)
    others = {name: value for name, value in given.items() if name not in _OF_THE_RUN}
    has_function = not (isinstance(fn, str) or given.get("turns_column") is not None)
    if has_function:
        # A mistake in the defaults would otherwise fail every row.
        checked(SamplingParams, generating_params(others))
        pipeline = PipelineSpec.among(options, function=fn, defaults=others | {"model": options.get("model")})
    else:
        options |= _as_run_options(others) | {"template": fn}
        pipeline = PipelineSpec.among(options, overrides={})
    request, (read, prompt) = (
        request_spec(options),
        input_options(options | {"keeps_types": True}, has_function=has_function),
    )
    output = OutputSpec.among(options, output=_output_path(options["output"]))
    cache = options.get("cache", True)
    shared = (core.cache and core.cache.folder) if cache is True else cache_folder("cache", cache)
    # With a state folder or a seed of its own, the same `map` is meant to give the same samples.
    if output.state_folder is None and given.get("seed") is None and (shared or request.seed is not None):
        pipeline = pipeline.model_copy(update={"earlier_maps": core.drawn})
    notes: list[str] = []
    if output.shard_files and options.get("sample") is not None:
        raise UsageError("give only one of sample and shard_files")
    # Unless it is asked to, `map` skips no file, since its result has every row as the function returned it.
    paths, is_whole = _paths_in(input), options.get("sample") is None
    share = share_for(paths, read, output, notes, only_if_asked=True) if is_whole else None
    spec = RunSpec(
        data.Input.of_no_files(read, prompt, notes) if share else _source(input, read, prompt, output.output),
        request,
        output,
        ReuseSpec.among(options, shared_cache=shared, no_cache=cache is False),
        PoolSpec(options.get("model") or core.model, options.get("priority") or 0),
        pipeline,
        share=share,
    )
    spec = as_sample(spec, options.get("sample"))
    return runner_for(spec, Progress.of_call(options), None if spec.sample else _total(input, read))


@contextmanager
def naming_arguments() -> Iterator[None]:
    """The messages that `map` shares with the command name flags, and a program should hear of its own arguments."""

    def argument(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in {*_OF_THE_RUN, *_OF_A_TEMPLATE, "raw"} else flag[0]

    try:
        yield
    except UsageError as error:
        error.message = _FLAG.sub(argument, error.message)
        error.args = (error.message,)
        raise


def _as_run_options(given: dict[str, Any]) -> dict[str, Any]:
    if unfit := given.keys() & {"check", "retries"}:
        raise UsageError(f"{min(unfit)}: a template has none; write a function that gives it to `llm.chat`")
    given = {_OTHER_NAMES.get(name, name): value for name, value in given.items()}
    if given.pop("raw", False):
        given["chat"] = False
    options = {name: value for name, value in given.items() if name in _OF_A_TEMPLATE}
    params = {name: value for name, value in given.items() if name not in _OF_A_TEMPLATE and value is not None}
    return options | {"params": params | dict(given.get("params") or ())}


def _paths_in(given: Any) -> list[str]:
    """Several files are a list of `Path`s, since a list of strings is a list of rows."""
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    are_paths = isinstance(given, list | tuple) and all(isinstance(each, os.PathLike) for each in given)
    return [os.fspath(path) for path in given] if are_paths else []


def _source(given: Any, read: data.ReadOptions, prompt: data.PromptOptions, output: str | None) -> data.Input:
    if paths := _paths_in(given):
        return data.Input(paths, read, prompt, output)
    source = data.Input.of_rows(given, read, prompt, is_result=isinstance(given, MapResult))
    if isinstance(given, MapResult):
        source.labels = given._labels_of_rows()  # noqa: SLF001
    return source


def _total(given: Any, read: data.ReadOptions) -> int | None:
    """How many rows there will be, where that is known before they are read."""
    if not isinstance(given, Sized) or isinstance(given, str | Mapping) or read.shard:
        return None
    return len(given) if read.limit is None else min(len(given), read.limit)


def _output_path(given: Any) -> str | None:
    if given is not None and not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise UsageError("output: give a path")
    return None if given is None else str(os.fspath(given))
