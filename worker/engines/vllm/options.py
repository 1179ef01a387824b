"""From the user's options to vLLM's configuration, through vLLM's own parser."""

import dataclasses
import difflib
import os
import secrets
from collections.abc import Iterable
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from promptmill.errors import UsageError

from .. import EngineSpec

# `LLM`'s batch limits. With the default context they would be 128 sequences and 2,048 tokens a step.
USAGE_CONTEXT = UsageContext.LLM_CLASS


def engine_arguments(spec: EngineSpec) -> Any:
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := sorted(spec.options.keys() - known):
        _refuse(unknown[0], known)
    arguments = _parse(spec.arguments) if spec.arguments else {}
    # With vLLM's fixed seed, every worker would draw the same samples.
    arguments |= {"seed": secrets.randbits(31), **spec.options, "model": spec.model, "disable_log_stats": False}
    return AsyncEngineArgs(**arguments)


def engine_config(arguments: Any) -> Any:
    method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    config = arguments.create_engine_config(USAGE_CONTEXT)
    # On a CPU that call asks for spawn, which doubles the time to start. This process is fresh, so it may fork.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
    return config


def _parse(words: list[str]) -> dict[str, Any]:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))

    def fail(message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            _refuse(message.split()[2].partition("=")[0], parser._option_string_actions)
        raise UsageError(message)

    parser.error = fail
    parsed = vars(parser.parse_args(words))
    return {field.name: parsed[field.name] for field in dataclasses.fields(AsyncEngineArgs) if field.name in parsed}


def _refuse(name: str, known: Iterable[str]) -> NoReturn:
    hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.75))
    raise UsageError(f"neither promptmill nor vLLM has an option {name}.{hint}")
