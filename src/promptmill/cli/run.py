"""`promptmill run`."""

import ctypes
import gc
import logging
import platform
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import click

from promptmill.checked_options import flag_of
from promptmill.client.cache.answer_cache import cache_folder
from promptmill.client.call_options import RequestOptions, check_options
from promptmill.data import OUTPUT_FORMATS
from promptmill.errors import UsageError
from promptmill.run.dry_run import dry_run
from promptmill.run.report import terminal_progress
from promptmill.run.runner import run_file
from promptmill.run.sample import as_sample, what_became_of_the_answers
from promptmill.run.spec import OutputSpec, PoolSpec, ReuseSpec

from .added_models import add_model_option, added_models
from .common import PATH, SOME_ROWS_FAILED, Options, check_bind, key_option, listen_options, was_typed
from .engine_options import (
    EPILOG,
    PASS_ON,
    engine_options,
    keep_warm_option,
    needed_by_the_rows,
    refuse_engine_options,
    settings_from,
    split_words,
)
from .pipeline_options import function_options, pipeline_from
from .request_options import request_options, shard, spec_from
from .terminal import say

log = logging.getLogger("promptmill")

# Rows move in batches of thousands. At Python's own threshold, looking for cycles among them takes a fifth of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# Left to itself, glibc raises these two after the first large row, and then each thread keeps all that it has freed.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@click.command(context_settings=PASS_ON, epilog=EPILOG)
@click.argument("words", nargs=-1, metavar="[INPUT]...")
@click.option(
    "-o", "--output", "--output-file", "output", metavar="PATH", help="A .jsonl, .csv or .parquet file, or DIR/."
)
@click.option(
    "--output-format",
    type=click.Choice(OUTPUT_FORMATS),
    help="The format of the files in DIR/. [default: each input's own]",
)
@engine_options
@keep_warm_option
@request_options
@click.option(
    "--order",
    type=click.Choice(["input", "finished"]),
    default="input",
    help="Write the rows in input order, or each as it finishes. [default: input]",
)
@function_options
@add_model_option
@click.option(
    "--trace", type=PATH, help="With --fn or --turns-column: write each call and its answer here, as JSON Lines."
)
@click.option("--shard-files", type=shard, metavar="I/N", help="Run task I of N's share of the files, into DIR/.")
@click.option(
    "--sample",
    type=int,
    metavar="N",
    help="Show N rows from all over the input, within any --limit and --shard, and write no output. A larger "
    "sample has the rows of a smaller one. The input is read twice.",
)
@click.option("--flat", is_flag=True, help="Write the input's columns and the answer's side by side.")
@click.option(
    "--readable/--json",
    default=None,
    help="In a pipe, show rows and progress as a terminal gets them, or as JSON. [default: JSON, unless --sample]",
)
@click.option("--update", is_flag=True, help="After an edit, run only the rows that have no kept answer.")
@click.option("--allow-mixed", is_flag=True, help="Go on with another model, and keep the earlier one's answers.")
@click.option("--cache", metavar="DIR", help="Keep answers here too, and reuse those that any run has kept.")
@click.option("--no-cache", is_flag=True, help="Drop this run's answers once it has ended.")
@click.option("--overwrite", is_flag=True, help="Replace an output that this run did not write, or cannot make again.")
@click.option("--restart", is_flag=True, help="Delete the kept answers, and start over with new ones.")
@click.option("--retry-failed", is_flag=True, help="Run the failed rows again, with new parameters if you like.")
@click.option("--state", type=PATH, help="Where finished rows are kept. [default: OUTPUT.state]")
@click.option(
    "--progress-interval",
    type=click.FloatRange(0),
    default=30.0,
    metavar="S",
    help="Seconds between lines of progress, where there is no terminal. [default: 30]",
)
@click.option("--broker", metavar="ADDRESS", help="Use this running pool, and start none.")
@click.option(
    "--connect-timeout", type=float, default=60.0, metavar="S", help="Seconds to wait for the --broker. [default: 60]"
)
@click.option(
    "--priority", type=int, default=0, help="The job's priority on a running pool. Lower goes first. [default: 0]"
)
@click.option("--bind", metavar="ADDRESS", help="Let other machines' workers join this run.")
@listen_options
@key_option("a client's with --broker, and broker.key with --bind")
def run(words: tuple[str, ...], **options: Any) -> int:
    """Run a file of prompts on every GPU. The same command again resumes it.

    \b
    Example:
      promptmill run prompts.jsonl -o answers.jsonl --model Qwen/Qwen3-8B --max-tokens 200
      promptmill run questions.csv -o best.parquet --model Qwen/Qwen3-8B --fn pipeline.py:best_of_eight

    \b
    Exit status: 0 every row succeeded; 3 some rows failed; 1 could not finish;
    2 wrong usage; 130 or 143 interrupted.
    """
    paths, engine_words = split_words(words, for_vllm=options["engine"] != "sim" and not options["broker"])
    path = None if options["output"] == "-" else options["output"]
    output = OutputSpec.among(options, output=path, stdout=sys.stdout)
    reuse = ReuseSpec.among(options, shared_cache=cache_folder("--cache", options["cache"]))
    _refuse_contradictions(options, output)
    # What a function prints must not come between the rows.
    prints_aside = redirect_stdout(sys.stdout if path and options["sample"] is None else sys.stderr)
    with prints_aside:
        pipeline, pool = pipeline_from(options), _pool_from(options, engine_words)
    by_file = None if options["sample"] is not None or (options["dry_run"] and not output.shard_files) else output
    spec = replace(spec_from(options, paths, path, pipeline, by_file), output=output, reuse=reuse, pool=pool)
    spec = as_sample(spec, options["sample"], readable=options["readable"] is not False)
    if options["dry_run"]:
        return SOME_ROWS_FAILED if dry_run(spec, say) else 0
    _suit_memory_to_many_rows()
    with prints_aside:
        summary = run_file(spec, terminal_progress(options["progress_interval"], readable=spec.output.readable))
    log.info("%s", summary.in_words(spec))
    if spec.sample:
        log.info("%s", what_became_of_the_answers(spec.sample))
    return SOME_ROWS_FAILED if summary.failed or summary.unreadable else 0


def _pool_from(options: Options, engine_words: list[str]) -> PoolSpec:
    settings = None
    if options["broker"] or (options["dry_run"] and not options["model"]):
        refuse_engine_options(options, engine_words)
    else:
        settings = settings_from(options, needed_by_the_rows(options) + engine_words, will_start=not options["dry_run"])
        settings.refuse_follower()
        if settings.workers == 0 and not options["bind"]:
            raise UsageError("with --workers 0, give --bind so that other workers can join")
    on_ray = options["launcher"] == "ray"  # which makes keys if there are none
    if options["bind"]:
        check_bind(options["bind"], options["key"], insecure=options["insecure"] or on_ray)
    check_options({"priority": options["priority"]}, RequestOptions)
    return PoolSpec(
        model=settings.served_model if settings else options["model"],
        priority=options["priority"],
        settings=settings,
        broker=options["broker"],
        bind=options["bind"],
        address_file=options["address_file"],
        key=options["key"] if options["broker"] or options["bind"] or (on_ray and was_typed("key")) else None,
        insecure=options["insecure"],
        connect_timeout=options["connect_timeout"],
        added_models=added_models(options),
    )


def _refuse_contradictions(options: Options, output: OutputSpec) -> None:
    for first, second in (("update", "restart"), ("cache", "no_cache"), ("broker", "bind"), ("sample", "shard_files")):
        if options[first] and options[second]:
            raise UsageError(f"give only one of {flag_of(first)} and {flag_of(second)}")
    if options["update"] and not (output.state_folder or options["cache"]):
        raise UsageError("--update reuses the answers in OUTPUT.state, so give the earlier run's -o")


def _suit_memory_to_many_rows() -> None:
    """These hold for the whole process, so `map` leaves them to its caller."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**22)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**19)
