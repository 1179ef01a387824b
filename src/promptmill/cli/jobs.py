"""The commands for stored jobs: `submit`, `results`, `cancel`, `retry` and `delete`."""

import logging
from typing import Any

import click

from promptmill import data
from promptmill.client.blocking_core import BlockingCore
from promptmill.client.jobs.stored import Order
from promptmill.client.sync_client import Client
from promptmill.durations import duration
from promptmill.errors import JobError, UsageError
from promptmill.run.dry_run import dry_run
from promptmill.run.output_rows import stored_pages
from promptmill.run.report import log_notes
from promptmill.run.stored_rows import stored_rows
from promptmill.run.writing import Writer

from .common import SOME_ROWS_FAILED, with_client, with_core
from .request_options import request_options, spec_from
from .terminal import say

log = logging.getLogger("promptmill")


@click.command()
@click.argument("paths", nargs=-1, metavar="INPUT...")
@click.option(
    "--name", help="The job's name. The same name with the same content is the same job. [default: a new name]"
)
@click.option("--model", metavar="NAME", help="The model, where the pool has several.")
@click.option("--priority", type=int, default=0, help="The job's priority. Lower goes first. [default: 0]")
@click.option("--ttl", type=duration, metavar="TIME", help="Delete the job after this long, such as 7d.")
@request_options
@with_core
def submit(core: BlockingCore, paths: tuple[str, ...], **options: Any) -> int:
    """Store a job on a running pool, print its name, and return.

    \b
    Example:
      promptmill submit prompts.jsonl --name nightly --max-tokens 200
    """
    if options["turns_column"] is not None:
        raise UsageError(
            "--turns-column sends each turn after the answer to the one before, which a stored job cannot do; "
            "use `promptmill run --broker ADDRESS`"
        )
    spec = spec_from(options, paths)
    if options["dry_run"]:
        return SOME_ROWS_FAILED if dry_run(spec, say) else 0
    log_notes(spec.source.notes)
    job = core.blocking_job(
        core.submit_rows(stored_rows(spec), options["name"], "submit_file", options["ttl"], None, options["priority"])
    )
    log_notes(spec.source.notes)
    say(job.name)
    return 0


@click.command()
@click.argument("name", metavar="JOB")
@click.option("-o", "--output", metavar="PATH", help="A .jsonl, .csv or .parquet file. [default: standard output]")
@click.option("--partial", is_flag=True, help="Write what has finished, and do not wait.")
@click.option("--follow", is_flag=True, help="Write each output as it finishes.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@with_core
def results(core: BlockingCore, name: str, output: str | None, partial: bool, follow: bool, overwrite: bool) -> int:
    """Wait for a job, and write its outputs in input order.

    \b
    Example:
      promptmill results nightly -o answers.jsonl
    """
    if partial and follow:
        raise UsageError("give only one of --partial and --follow")
    if output and data.is_output_folder(output):
        raise UsageError(f"{output} is a folder; give -o a file's name")
    data.check_output(output, [])
    if output and follow:
        data.Appender.check(output)
    if output and not overwrite and data.output_signature(output):
        raise UsageError(f"{output} exists; --overwrite replaces it")
    job = core.blocking_job(core.find_job(name))
    status = job.status()
    if status["waiting_for"] and not partial:
        log.info("Job %s is waiting for %s.", name, status["waiting_for"])
    order: Order = "finished" if follow else "input"
    paths = {"": output} if output else {}
    Writer(lambda: stored_pages(job, order, partial=partial), paths, data.Layout(), (), order).write()
    status = job.status()
    if status["state"] == "cancelled" and not partial:
        raise JobError(f"job {name!r} was cancelled before all its rows had finished", "cancelled")
    return SOME_ROWS_FAILED if status["failed"] else 0


@click.command()
@click.argument("name", metavar="JOB")
@with_client
def cancel(client: Client, name: str) -> None:
    """Stop a job. Its finished rows stay, and `retry` resumes it.

    \b
    Example:
      promptmill cancel nightly
    """
    client.job(name).cancel()


@click.command()
@click.argument("name", metavar="JOB")
@with_client
def retry(client: Client, name: str) -> None:
    """Run a job's failed rows again, and resume it if it was cancelled or stopped.

    \b
    Example:
      promptmill retry nightly
    """
    log.info("%s failed rows will run again.", f"{client.job(name).retry():,}")


@click.command()
@click.argument("name", metavar="JOB")
@with_client
def delete(client: Client, name: str) -> None:
    """Remove a job with all its rows.

    \b
    Example:
      promptmill delete nightly
    """
    client.job(name).delete()
