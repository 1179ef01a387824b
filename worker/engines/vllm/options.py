"""From the user's options to vLLM's configuration, through vLLM's own parser."""

import copy
import dataclasses
import difflib
import os
import secrets
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NoReturn, get_args

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from promptmill.errors import UsageError

from .. import EngineSpec
from ..options import EngineOptions

# `LLM`'s batch limits. With the default context they would be 128 sequences and 2,048 tokens a step.
USAGE_CONTEXT = UsageContext.LLM_CLASS
_ONLY_FOR_VLLMS_SERVER = {
    "lora_modules": "add adapters with `promptmill control add-lora`",
    "api_key": "give the pool keys, with `promptmill keys`",
}
_COMPILE_OPTIONS = (
    *("compilation_config", "optimization_level", "enforce_eager", "performance_mode"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
)


class Options:
    """The engine's options, and those of the server around it, which bear on chats and OpenAI bodies."""

    def __init__(self, spec: EngineSpec) -> None:
        self._words = _with_config_file(spec.options)
        ours = {"model": spec.model, "served_model_name": [spec.served_model or spec.model], **spec.parallel_sizes}
        self._keywords: dict[str, Any] = spec.options.keywords | ours
        self._keywords.pop("config", None)
        types = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
        # The compile options start as None, so that one which is given with its default value can be seen.
        unset = dict.fromkeys(_COMPILE_OPTIONS)
        parsed, rest = _parse(AsyncEngineArgs.add_cli_args, self._words, unset) if self._words else ({}, [])
        self._typed: dict[str, Any] = {
            name: value for name, value in (parsed | self._keywords).items() if value is not None or name not in unset
        }
        # The server's modules take seconds to import, so they are asked only about what the engine does not know.
        given = vars(self.server) if rest or self._keywords.keys() - types.keys() else self._typed
        self.tool_call_parser: str | None = given.get("tool_call_parser")
        self.tool_parser_plugin: str | None = given.get("tool_parser_plugin")
        self.content_format: str = given.get("chat_template_content_format") or "auto"
        self.chat_template: str | None = given.get("chat_template")
        self.chat_template_kwargs: dict[str, Any] = given.get("default_chat_template_kwargs") or {}
        # With vLLM's fixed seed, every worker would draw the same samples.
        self.has_seed = bool(given.get("seed"))
        seed = given["seed"] + spec.number if self.has_seed else secrets.randbits(31)
        if spec.nodes and not self.has_seed:
            seed = spec.nodes.seed
        engine = {name: _as_config(value, types[name]) for name, value in given.items() if name in types}
        # This is a copy, since vLLM fills in the dicts and configurations that it is handed.
        self.by_name = {name.replace("_", "-"): copy.deepcopy(value) for name, value in (given | engine).items()}
        self.engine = AsyncEngineArgs(
            **engine | {"seed": seed, "disable_log_stats": False} | _node_options(spec, given)
        )

    def say_how_to_compile(self) -> bool:
        """Whether the user gave any option for compiling or for CUDA graphs, even with its default value."""
        return not self._typed.keys().isdisjoint(_COMPILE_OPTIONS)

    @cached_property
    def server(self) -> Namespace:
        from vllm.entrypoints.cli.serve import make_arg_parser

        parsed, rest = _parse(make_arg_parser, self._words)
        if rest:
            _refuse(rest[0].partition("=")[0], [f"--{name.replace('_', '-')}" for name in parsed])
        if unknown := sorted(self._keywords.keys() - parsed.keys()):
            _refuse(unknown[0], parsed)
        server = Namespace(**parsed | self._keywords)
        for name, instead in _ONLY_FOR_VLLMS_SERVER.items():
            if getattr(server, name, None):
                raise UsageError(f"--{name.replace('_', '-')} would have no effect here: {instead}")
        server.enable_auto_tool_choice = bool(server.tool_call_parser)
        self.details_were_asked_for: bool = server.enable_prompt_tokens_details
        server.enable_prompt_tokens_details = True  # the only word of how much came from the cache
        return server


def engine_config(arguments: Any) -> Any:
    method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
    config = arguments.create_engine_config(USAGE_CONTEXT)
    # On a CPU that call asks for spawn, which doubles the time to start. This process is fresh, so it may fork.
    # But a processor of images starts OpenMP's threads here, and a forked core would wait for them for ever.
    starts_threads = config.device_config.device_type == "cpu" and config.model_config.is_multimodal_model
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method or ("spawn" if starts_threads else "fork")
    if config.parallel_config.worker_cls == "vllm.v1.worker.cpu_worker.CPUWorker":
        config.parallel_config.worker_cls = f"{__package__}.ranks.cpu_rank.CpuRank"
    return config


def _node_options(spec: EngineSpec, given: dict[str, Any]) -> dict[str, Any]:
    """The supervisor must know of the other nodes, so vLLM may not learn of them in any other way."""
    if nodes := spec.nodes:
        return {"nnodes": nodes.count, "node_rank": nodes.rank, "master_addr": nodes.address, "master_port": nodes.port}
    if given.get("nnodes", 1) > 1:
        raise UsageError("give --nnodes, --node-rank and --master-addr on the command line, and spelt out")
    return {}


def _with_config_file(options: EngineOptions) -> list[str]:
    """The words, with a `--config` file in the one spelling that vLLM reads. It ignores the others in silence."""
    if path := options.keywords.get("config"):
        return ["--config", os.fspath(path), *options.words]
    return [part for word in options.words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]


def _as_config(value: Any, annotation: Any) -> Any:
    """`LLM` takes a dict for a part of the configuration, where the engine wants its class."""
    for kind in get_args(annotation) or [annotation]:
        if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return kind(**value)
    return value


def _parse(
    add_arguments: Callable[[Any], Any], words: list[str], defaults: dict[str, Any] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The values, and the words that are left over. `defaults` replace the parser's own."""
    parser = add_arguments(FlexibleArgumentParser(allow_abbrev=False))
    rest: list[str] = []

    def fail(message: str) -> None:
        if not message.startswith("unrecognized arguments: "):
            raise UsageError(message)
        rest.extend(message.split()[2:])

    # vLLM's own syntax, such as underscores and dotted JSON, works only through `parse_args`.
    parser.error = fail
    return vars(parser.parse_args(words, Namespace(**defaults or {}))), rest


def _refuse(name: str, known: Iterable[str]) -> NoReturn:
    hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.75))
    raise UsageError(f"neither promptmill nor vLLM has an option {name}.{hint}")
