"""`promptmill tune`."""

import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import click

from promptmill import data
from promptmill.errors import PromptmillError, Terminated, UsageError
from promptmill.run.spec import PoolSpec
from promptmill.terminal_text import table
from promptmill.tune import report
from promptmill.tune.candidates import Candidate
from promptmill.tune.tuner import TuneOptions, Tuner
from promptmill.worker.supervision.settings import Settings

from .common import Options
from .engine_options import EPILOG, PASS_ON, engine_options, needed_by_the_rows, settings_from, split_words
from .pipeline_options import function_options, pipeline_from
from .request_options import request_options, spec_from
from .run import run
from .terminal import say


@click.command(context_settings=PASS_ON, epilog=EPILOG)
@click.argument("words", nargs=-1, metavar="[INPUT]...")
@click.option("--try", "tries", multiple=True, metavar="'OPTIONS'", help="Also try these engine options. Repeatable.")
@click.option("--draft", metavar="MODEL", help="Try speculating with this smaller model or EAGLE head.")
@click.option(
    "--budget",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=20.0,
    metavar="MINUTES",
    help="Stop after this long. Ctrl-C also prints what there is so far. [default: 20]",
)
@click.option(
    "--price-per-gpu-hour",
    type=click.FloatRange(0, 1e9),
    metavar="PRICE",
    help="Also show what the run would cost at this price.",
)
@click.option("--only-baseline", is_flag=True, help="Only estimate the time with your own settings.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "-o", "--output", "--output-file", "output", metavar="PATH", help="The output of the `run` command that is printed."
)
@engine_options
@request_options
@function_options
def tune(words: tuple[str, ...], **options: Any) -> int:
    """Estimate how long a run will take, and find settings that make it faster. It runs only a sample.

    \b
    Example:
      promptmill tune prompts.jsonl --model Qwen/Qwen3-8B --max-tokens 500
      promptmill tune prompts.jsonl --model Qwen/Qwen3-8B --try '--max-num-seqs 256' --budget 10
    """
    paths, engine_words = split_words(_without_options_of_run(words), for_vllm=options["engine"] != "sim")
    if options["dry_run"]:
        raise UsageError("--dry-run is an option of `promptmill run`")
    if options["base_url"]:
        raise UsageError("--base-url: tune tries an engine's settings, and an API has none. `run` finds its pace")
    if options["only_baseline"] and (options["tries"] or options["draft"]):
        raise UsageError("--only-baseline tries nothing else; leave out --try and --draft")
    # What a function prints must not get into the report, which a program may read.
    with redirect_stdout(sys.stderr):
        pipeline = pipeline_from(options)
    settings_with = partial(_settings_with, options, needed_by_the_rows(options) + engine_words)
    settings = settings_with(())
    tries = [_candidate(text) for text in dict.fromkeys(options["tries"])]
    output = None if options["output"] == "-" else options["output"]
    spec = replace(spec_from(options, paths, output, pipeline), pool=PoolSpec(settings.served_model, settings=settings))
    data.check_output(output, spec.source.files)
    if not spec.source.can_read_again:
        raise UsageError("tune reads its input twice, so give it a file and not a pipe")
    tune_options = TuneOptions(settings_with, tries, options["draft"], 60 * options["budget"], options["only_baseline"])
    tuner = Tuner(spec, tune_options)

    def show() -> None:
        found = report.as_object(tuner.findings, _command_to_run(sys.argv[1:]), options["price_per_gpu_hour"])
        say(json.dumps(found) if options["as_json"] else report.as_text(found, table))

    try:
        with redirect_stdout(sys.stderr):
            tuner.run()
    except (KeyboardInterrupt, Terminated):
        tuner.findings.notes.append("It was interrupted, so these are the settings that had finished.")
        show()
        raise
    except PromptmillError as error:
        if tuner.findings.results:
            tuner.findings.notes.append(f"It ended early, since your own settings failed: {error.message}")
            show()
        raise
    show()
    return 0


def _without_options_of_run(words: Sequence[str]) -> tuple[str, ...]:
    """Those that only `run` has, such as --flat, do nothing here. They stay in the command that is printed."""
    ours = {param.name for param in tune.params} - {"words"}
    others = [param for param in run.params if param.name not in ours]
    command = click.Command("run", PASS_ON, params=others, add_help_option=False)
    given = command.make_context("tune", list(words), click.get_current_context().parent).params
    if given["broker"] or given["bind"]:
        raise UsageError("tune starts its own workers on this machine; leave out --broker and --bind")
    return tuple(given["words"])


@click.command(context_settings=PASS_ON, add_help_option=False)
@click.argument("words", nargs=-1)
@engine_options
def _engine_options_alone() -> None:
    """Only for parsing the value of a `--try`."""


def _parsed(words: Sequence[str]) -> Options:
    return _engine_options_alone.make_context("--try", list(words)).params


def _candidate(text: str) -> Candidate:
    """Whatever is wrong with our own options is refused now. The engine judges its own when it starts."""
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"--try {text!r}: {error}") from None
    if not (words and words[0].startswith("-")):
        raise UsageError(f"--try {text!r}: give options, as in --try '--max-num-seqs 256'")
    ours = {name for param in click.get_current_context().command.params for name in param.opts}
    if unfit := [word for word in _parsed(words)["words"] if word.partition("=")[0].replace("_", "-") in ours]:
        raise UsageError(f"--try {text!r}: {unfit[0]} changes the rows and not the engine, so give it to tune itself")
    return Candidate(text, words)


def _settings_with(options: Options, engine_words: list[str], more: Sequence[str]) -> Settings:
    """Later options win, as they would on the command line."""
    added = _parsed(more)
    words = [*engine_words, *added.pop("words")]
    settings = settings_from(options | {name: value for name, value in added.items() if value is not None}, words)
    if settings.launcher != "local" or settings.nnodes > 1 or settings.workers == 0:
        raise UsageError("tune measures the workers of this machine; leave out --launcher, --nnodes and --workers 0")
    return settings


def _command_to_run(typed: Sequence[str]) -> list[str]:
    """The command line, with `run` for `tune` and without the options that only `tune` has."""
    of_run = {param.name for param in run.params}
    own = {
        param.opts[0]: param for param in tune.params if isinstance(param, click.Option) and param.name not in of_run
    }
    command, rest = ["promptmill", "run"], list(typed[1:])
    while rest:
        name, equals, _ = (word := rest.pop(0)).partition("=")
        if (option := own.get(name.replace("_", "-"))) is None:
            command.append(word)
        elif not (equals or option.is_flag):
            del rest[:1]
    return command
