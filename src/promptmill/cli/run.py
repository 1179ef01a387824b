"""`promptmill run`."""

from typing import Any

import click

from promptmill.client.cache.answer_cache import cache_folder
from promptmill.errors import UsageError
from promptmill.run.dry_run import dry_run, show_function_rows
from promptmill.run.mapping import run_pipeline
from promptmill.run.resuming import needs_legacy_reading
from promptmill.run.runner import run_file
from promptmill.run.spec import Plan, state_beside

from .common import PATH, SOME_ROWS_FAILED, check_bind, key_option, listen_options, was_typed
from .engine_options import (
    EPILOG,
    PASS_ON,
    engine_options,
    needed_by_the_rows,
    refuse_engine_options,
    settings_from,
    split_words,
)
from .pipeline_options import function_options, pipeline_from, with_defaults
from .request_options import request_options, requests_from
from .terminal import say


@click.command(context_settings=PASS_ON, epilog=EPILOG)
@click.argument("words", nargs=-1, metavar="[INPUT]...")
@click.option(
    "-o", "--output", "--output-file", "output", metavar="PATH", help="A .jsonl, .csv or .parquet file, or DIR/."
)
@engine_options
@request_options
@click.option(
    "--order",
    type=click.Choice(["input", "finished"]),
    default="input",
    help="Write the rows in input order, or each as it finishes. [default: input]",
)
@function_options
@click.option("--trace", type=PATH, help="With --fn: write each call and its answer here.")
@click.option("--flat", is_flag=True, help="Write the input's columns and the answer's side by side.")
@click.option("--readable", is_flag=True, help="Show rows and progress as a terminal gets them, also in a pipe.")
@click.option("--update", is_flag=True, help="After an edit, run only the rows that have no kept answer.")
@click.option("--cache", metavar="DIR", help="Keep answers here too, and reuse those that any run has kept.")
@click.option("--no-cache", is_flag=True, help="Keep no answers once the run has finished.")
@click.option("--overwrite", is_flag=True, help="Replace an output that this run did not write.")
@click.option("--restart", is_flag=True, help="Start over, and do not resume.")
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
    output = None if options["output"] == "-" else options["output"]
    _refuse_contradictions(options, output)
    pipeline = pipeline_from(options)
    settings = None
    if options["broker"]:
        refuse_engine_options(options, engine_words)
        if options["bind"]:
            raise UsageError("give only one of --broker and --bind")
    elif options["model"] or not options["dry_run"]:
        settings = settings_from(options, needed_by_the_rows(options) + engine_words, will_start=not options["dry_run"])
        settings.refuse_follower()
        if settings.workers == 0 and not options["bind"]:
            raise UsageError("with --workers 0, give --bind so that other workers can join")
    else:
        refuse_engine_options(options, engine_words)
    on_ray = options["launcher"] == "ray"  # which makes keys if there are none
    if options["bind"]:
        check_bind(options["bind"], options["key"], insecure=options["insecure"] or on_ray)
    may_resume = not (options["restart"] or options["dry_run"] or options["update"] or pipeline)
    legacy = may_resume and needs_legacy_reading(options["state"] or state_beside(output), output)
    requests = requests_from(options, paths, output, legacy=legacy)
    if legacy:
        requests.source.notes.append(
            "Release 0.1 began this run, so its input is read as it was then; --restart reads it by today's rules."
        )
    if options["flat"] and requests.source.is_openai_batch:
        raise UsageError("OpenAI batch lines have an output format of their own; leave out --flat")
    if options["dry_run"] and options["fn"]:
        return show_function_rows(requests.source, say)
    if options["dry_run"]:
        return SOME_ROWS_FAILED if dry_run(requests.source, requests.recipe, say) else 0
    same_name = (
        "broker",
        "bind",
        "address_file",
        "priority",
        "state",
        "order",
        "overwrite",
        "restart",
        "retry_failed",
        "flat",
        "readable",
        "update",
    )
    plan = Plan(
        *requests,
        model=settings.served_model if settings else options["model"],
        settings=settings,
        output=output,
        connect_timeout=options["connect_timeout"],
        key=options["key"] if options["broker"] or options["bind"] or (on_ray and was_typed("key")) else None,
        insecure=options["insecure"],
        progress_interval_s=options["progress_interval"],
        cache=cache_folder("--cache", options["cache"]),
        keeps_answers=not options["no_cache"],
        **{name: options[name] for name in same_name},
    )
    if pipeline:
        return SOME_ROWS_FAILED if run_pipeline(plan, with_defaults(pipeline, plan)) else 0
    return SOME_ROWS_FAILED if run_file(plan) else 0


def _refuse_contradictions(options: dict[str, Any], output: str | None) -> None:
    for first, second in (("update", "restart"), ("cache", "no_cache")):
        if options[first] and options[second]:
            raise UsageError(f"give only one of --{first} and --{second.replace('_', '-')}")
    if options["update"] and not (options["state"] or state_beside(output) or options["cache"]):
        raise UsageError("--update reuses the answers in OUTPUT.state, so give the earlier run's -o")
