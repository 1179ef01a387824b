"""The options for this machine's workers. Whatever we do not know goes to the engine."""

import contextlib
import difflib
import glob
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from promptmill.data.read.formats import FORMAT_OF_EXTENSION
from promptmill.data.storage import extension
from promptmill.errors import UsageError
from promptmill.worker.engines.options import OPTION
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.vllm_environment import options_with_values

from .common import Options, together
from .repeated_options import EngineOption

PASS_ON = {"ignore_unknown_options": True}
EPILOG = """Any other option goes to the engine as `vllm serve` takes it, such as --dtype, --max-model-len or
--gpu-memory-utilization (which is for each GPU, and is divided among its workers)."""

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM offers


def _workers(text: str) -> int | str:
    return text if text == "auto" else int(text)


_option = partial(click.option, cls=EngineOption)
engine_options = together(
    _option("--model", "--model-path", "model", metavar="NAME", help="A name on the Hugging Face Hub, or a folder."),
    _option("--served-model-name", metavar="NAME", help="The name that clients use. [default: --model]"),
    _option(
        "--base-url",
        metavar="URL",
        help="Call the --model at this OpenAI-compatible server, with the key in $OPENAI_API_KEY, and load none.",
    ),
    _option("--requests-per-minute", type=float, metavar="N", help="With --base-url: send no more than this."),
    _option("--tokens-per-minute", type=float, metavar="N", help="With --base-url: use no more than this."),
    _option("--gpus", metavar="0,1,...", help="Which GPUs to use. [default: all that are visible]"),
    _option(
        "--tp",
        "-tp",
        "--tensor-parallel-size",
        "tensor_parallel_size",
        type=int,
        help="GPUs for each worker. [default: as few as hold the model]",
    ),
    _option(
        "--pipeline-parallel-size",
        "-pp",
        "pipeline_parallel_size",
        type=int,
        help="Pipeline stages for each worker, each with --tp GPUs.",
    ),
    _option(
        "--data-parallel-size",
        "-dp",
        "data_parallel_size",
        type=int,
        help="The number of workers, unless expert parallelism is on.",
    ),
    _option("--workers", type=_workers, metavar="N|auto", help="How many workers to start. [default: auto]"),
    _option(
        "--nnodes",
        type=int,
        metavar="N",
        help="Machines that one worker's --tp GPUs are spread over. Give it here, and not in a --config file.",
    ),
    _option("--node-rank", type=int, metavar="N", help="Which of the --nnodes this machine is. [default: 0]"),
    _option("--master-addr", metavar="HOST", help="Where the other nodes reach node 0."),
    _option(
        "--master-port",
        type=int,
        metavar="PORT",
        help="The port of node 0, which uses the next one too. [default: 29501]",
    ),
    _option(
        "--headless",
        is_flag=True,
        default=None,
        help="Only join node 0's engine, as in vLLM. A --node-rank above 0 implies it.",
    ),
    _option(
        "--engine",
        type=click.Choice(["vllm", "sim"]),
        help="sim needs no model, and answers with the prompt's own words. [default: vllm]",
    ),
    _option(
        "--launcher",
        type=click.Choice(["local", "ray"]),
        help="Start the workers on this machine, or on a Ray cluster. [default: local]",
    ),
    _option(
        "--stall-timeout",
        type=float,
        metavar="S",
        help="Restart an engine that is stuck for this many seconds. [default: 300]",
    ),
    _option(
        "--load-timeout",
        type=float,
        metavar="S",
        help="End a load that is stuck for this many seconds; 0 is never. [default: 600]",
    ),
    _option("--drain-timeout", type=float, metavar="S", help="Seconds to finish rows after SIGTERM. [default: 20]"),
    _option(
        "--shared-attention/--no-shared-attention",
        default=None,
        help="Read a prefix once for all the rows that share it. [default: on, where it suits]",
    ),
    _option(
        "--speculate",
        type=click.Choice(["auto", "off"]),
        help="Check drafted tokens in each step, while that is faster. The answers stay the same. [default: auto]",
    ),
)
keep_warm_option = click.option(
    "--keep-warm",
    metavar="TIME",
    help="Leave the model loaded for the next command, until it is idle this long: 15m. 0 uses warm engines once more.",
)
_OURS = (
    *("served_model_name", "gpus", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("workers", "engine", "launcher", "stall_timeout", "load_timeout", "drain_timeout", "shared_attention"),
    *("speculate", "nnodes", "node_rank", "master_addr", "master_port"),
    *("base_url", "requests_per_minute", "tokens_per_minute", "keep_warm"),
)


def split_words(words: Sequence[str], *, for_vllm: bool = True) -> tuple[list[str], list[str]]:
    """The inputs, and the engine's options with their values.

    A word that cannot be an input stays with the option before it, for the engine's parser to take or to refuse.
    So vLLM is asked only about an option that a possible input follows. The simulated engine's all take a value.
    """
    inputs: list[str] = []
    engine: list[str] = []
    target = inputs
    for before, word in zip(["", *words], words, strict=False):
        if OPTION.match(word):
            target = engine
        elif _could_be_input(word) and not (_is_bare_option(before) and (not for_vllm or _takes_value(before, word))):
            target = inputs
        target.append(word)
    return inputs, engine


def settings_from(options: Options, words: list[str], *, will_start: bool = True) -> Settings:
    if not options["model"]:
        which = "its name on that server" if options["base_url"] else "a name on the Hugging Face Hub, or a folder"
        raise UsageError(f"give --model: {which}")
    _refuse_misspellings(words)
    given = {name: options[name] for name in _OURS if options.get(name) is not None}
    settings = Settings.of(options["model"], given, words)
    if options["headless"] and not settings.node_rank:
        raise UsageError("--headless is for the other nodes of an engine: give --nnodes, and a --node-rank above 0")
    if will_start:
        settings.check_can_start()
    return settings


def needed_by_the_rows(options: Options) -> list[str]:
    """Engine options that follow from the request options. The user's own come later, and win."""
    if options["base_url"] and options["lora"]:
        raise UsageError("--lora: with --base-url, give the name under which the server has the adapter as --model")
    if options["engine"] == "sim" or options["base_url"]:
        return []
    if options["lora"]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, StopIteration):
            rank = json.loads(Path(options["lora"], "adapter_config.json").read_text())["r"]
            return ["--enable-lora", f"--max-lora-rank={next(most for most in _LORA_RANKS if most >= rank)}"]
        if Path(options["lora"]).exists() or options["lora"].startswith(("/", ".")):
            raise UsageError(f"--lora: {options['lora']} is not a folder with an adapter_config.json that gives a rank")
        return ["--enable-lora"]
    return [] if options["task"] == "generate" else ["--runner=pooling"]


def refuse_engine_options(options: Options, words: list[str]) -> None:
    """For a run on a pool that is already there."""
    _refuse_misspellings(words)
    if given := words + [f"--{name.replace('_', '-')}" for name in (*_OURS, "headless") if options[name] is not None]:
        reason = "is not an option for --broker, whose pool has its own engines"
        raise UsageError(
            f"{given[0].partition('=')[0]} {reason if options['broker'] else 'would go to the engine, so give --model'}"
        )


def _could_be_input(word: str) -> bool:
    is_pattern = glob.has_magic(word) and not word.startswith(("{", '["'))  # JSON has brackets too.
    # `Path.exists` would raise for a value that is too long to be a file's name.
    return word == "-" or "://" in word or _is_data_file(word) or is_pattern or os.path.exists(word)  # noqa: PTH110


def _is_data_file(word: str) -> bool:
    return extension(word) in FORMAT_OF_EXTENSION


def _is_bare_option(word: str) -> bool:
    return bool(OPTION.match(word)) and "=" not in word


def _takes_value(option: str, word: str) -> bool:
    if (names := options_with_values()) is None:
        # Only the workers have vLLM, as on a Ray cluster. Their parser refuses the option if this guess is wrong.
        return word != "-" and not _is_data_file(word)
    return option.partition(".")[0].replace("_", "-") in names


def _refuse_misspellings(words: list[str]) -> None:
    """One of our own, at once. vLLM needs several seconds to say so about its options."""
    ours = [name for param in click.get_current_context().command.params for name in param.opts]
    for word in words:
        name = word.partition("=")[0].replace("_", "-")
        near = difflib.get_close_matches(name, ours, 1, 0.9) or [each for each in ours if each.endswith(name[1:])]
        if name.startswith("--") and near:
            raise UsageError(f"there is no option {name}. Did you mean {near[0]}?")
