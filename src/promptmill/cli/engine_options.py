"""The options for this machine's workers. Whatever we do not know goes to the engine."""

import difflib
import glob
import re
from collections.abc import Sequence
from pathlib import Path

import click

from promptmill.errors import UsageError
from promptmill.worker.supervision.settings import Settings

from .common import Options, together

PASS_ON = {"ignore_unknown_options": True}
EPILOG = """Any other option goes to the engine as `vllm serve` takes it, such as --dtype, --max-model-len or
--gpu-memory-utilization (which is for each GPU, and is divided among its workers)."""

_DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|txt)(\.gz)?$", re.IGNORECASE)
_SWITCH = re.compile(r"--(no|enable|disable|enforce|trust|skip|async)[-_]|.*=")
_TAKES_A_FILE = re.compile(r".*(template|config|path|file|dir|plugin)$")


def _workers(text: str) -> int | str:
    return text if text == "auto" else int(text)


engine_options = together(
    click.option(
        "--model", "--model-path", "model", metavar="NAME", help="A name on the Hugging Face Hub, or a folder."
    ),
    click.option("--served-model-name", metavar="NAME", help="The name that clients use. [default: --model]"),
    click.option("--gpus", metavar="0,1,...", help="Which GPUs to use. [default: all that are visible]"),
    click.option(
        "--tp", "-tp", "--tensor-parallel-size", "tensor_parallel_size", type=int, help="GPUs for each worker."
    ),
    click.option("--pipeline-parallel-size", "-pp", "pipeline_parallel_size", type=int, help="Times --tp GPUs."),
    click.option("--data-parallel-size", "-dp", "data_parallel_size", type=int, help="As --workers."),
    click.option("--workers", type=_workers, metavar="N|auto", help="How many workers to start. [default: auto]"),
    click.option("--engine", type=click.Choice(["vllm", "sim"]), help="sim answers with the prompt's own words."),
    click.option("--launcher", type=click.Choice(["local", "ray"]), help="ray starts the workers on a Ray cluster."),
    click.option("--stall-timeout", type=float, metavar="S", help="Restart an engine this long stuck. [default: 300]"),
    click.option("--drain-timeout", type=float, metavar="S", help="Time to finish rows after SIGTERM. [default: 20]"),
    click.option(
        "--shared-attention/--no-shared-attention",
        default=None,
        help="Read a prefix once for all the rows that share it. [default: on, where it suits]",
    ),
)
_OURS = (
    *("served_model_name", "gpus", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("workers", "engine", "launcher", "stall_timeout", "drain_timeout", "shared_attention"),
)


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The inputs, and the engine's options. Only vLLM knows which of those take a value, so this goes by looks."""
    inputs: list[str] = []
    engine: list[str] = []
    takes_value = in_option = False
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            engine.append(word)
            takes_value, in_option = not _SWITCH.match(word), True
            continue
        if takes_value:
            is_input = word == "-" or bool(_DATA_FILE.search(word) and not _TAKES_A_FILE.match(engine[-1]))
        else:
            is_input = not in_option or _could_be_input(word)
        (inputs if is_input else engine).append(word)
        takes_value, in_option = False, not is_input
    return inputs, engine


def settings_from(options: Options, words: list[str], *, will_start: bool = True) -> Settings:
    if not options["model"]:
        raise UsageError("give --model: a name on the Hugging Face Hub, or a folder")
    _refuse_misspellings(words)
    given = {name: options[name] for name in _OURS if options[name] is not None}
    settings = Settings.of(options["model"], given, arguments=words)
    if will_start:
        settings.check_can_start()
    return settings


def refuse_engine_options(options: Options, words: list[str]) -> None:
    """For a run on a pool that is already there."""
    _refuse_misspellings(words)
    if given := words + [f"--{name.replace('_', '-')}" for name in _OURS if options[name] is not None]:
        reason = "is not an option for --broker, whose pool has its own engines"
        raise UsageError(f"{given[0]} {reason if options['broker'] else 'would go to the engine, so give --model'}")


def _could_be_input(word: str) -> bool:
    return word == "-" or "://" in word or bool(_DATA_FILE.search(word)) or glob.has_magic(word) or Path(word).exists()


def _refuse_misspellings(words: list[str]) -> None:
    """One of our own, at once. vLLM needs several seconds to say so about its options."""
    ours = [name for param in click.get_current_context().command.params for name in param.opts]
    for word in words:
        name = word.partition("=")[0].replace("_", "-")
        near = difflib.get_close_matches(name, ours, 1, 0.9) or [each for each in ours if each.endswith(name[1:])]
        if name.startswith("--") and near:
            raise UsageError(f"there is no option {name}. Did you mean {near[0]}?")
