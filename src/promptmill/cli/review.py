"""`promptmill show` and `promptmill diff`."""

import logging
import sys
from pathlib import Path

import click

from promptmill.data import strict_json
from promptmill.errors import UsageError
from promptmill.review import finished_rows, output_diff
from promptmill.terminal_text import counted

from .common import PATH
from .terminal import say

log = logging.getLogger("promptmill")


@click.command()
@click.argument("output")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="The first N rows. [default: 20 as text, or all]")
@click.option("--failed", is_flag=True, help="Only the rows that have failed.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON Lines, and the counts to standard error.")
@click.option("-o", "file", metavar="FILE", help="Write the rows to a .jsonl, .csv, .tsv or .parquet file.")
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
@click.option("--state", type=PATH, metavar="DIR", help="The run's state, if it had this option too.")
def show(
    output: str, limit: int | None, failed: bool, as_json: bool, file: str | None, overwrite: bool, state: Path | None
) -> None:
    """Show the rows that have finished, while their run goes on, after it was killed, or at its end.

    \b
    Example:
      promptmill show answers.jsonl --failed
    """
    if as_json and file:
        raise UsageError("give only one of --json and -o")
    rows = finished_rows.show(output, limit=limit, failed=failed, state=state)
    if file:
        written = rows.write(file, overwrite=overwrite)
        say(f"{rows.summary}\n\nWrote {counted(written, 'row')} to {file}.")
    elif as_json:
        log.info("%s", rows.summary)
        sys.stdout.buffer.writelines(map(strict_json.dump_line, rows))
    else:
        for paragraph in rows.paragraphs():
            say(f"{paragraph}\n")


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--id", metavar="COLUMN", help="Join the rows by this column. [default: their input's cells, or index]")
@click.option("--examples", type=click.IntRange(0), default=5, metavar="N", help="Show N changed rows. [default: 5]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def diff(old: str, new: str, id: str | None, examples: int, as_json: bool) -> None:
    """Compare two outputs row by row: what changed in each column, old labels against new, and examples.

    \b
    Example:
      promptmill diff first.jsonl second.jsonl
    """
    found = output_diff.diff(old, new, id=id, examples=examples)
    if as_json:
        sys.stdout.buffer.write(strict_json.dump_line(found.to_dict()))
    else:
        say(repr(found))
