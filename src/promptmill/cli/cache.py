"""`promptmill cache`."""

import json
import re
import time
from pathlib import Path

import click

from promptmill.client.cache import pruning
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.durations import duration
from promptmill.errors import UsageError
from promptmill.run.state import MANIFEST, State
from promptmill.terminal_text import counted

from .common import PATH
from .terminal import say

_UNITS = {"b": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


# A bare number is refused, since taking 20 for bytes or 3 for seconds would remove every answer.
def size(text: str) -> int:
    """In bytes."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(b|[kmgt](?:i?b)?)", text.lower())):
        raise ValueError(f"{text!r} is no size with its unit, such as 500M or 20G")
    return int(float(found[1]) * _UNITS[found[2][0]])


def age(text: str) -> float:
    """In seconds."""
    if text[-1:].isdigit():
        raise ValueError(f"{text!r} is no age with its unit, such as 12h or 30d")
    return duration(text)


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--older-than", type=age, metavar="TIME", help="Remove the answers that are older, such as 30d.")
@click.option("--max-size", type=size, metavar="SIZE", help="Remove the oldest answers down to this size, such as 20G.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def cache(folder: Path, older_than: float | None, max_size: int | None, as_json: bool) -> None:
    """Show or prune the answers that a cache or an OUTPUT.state keeps.

    \b
    Example:
      promptmill cache answers.jsonl.state --older-than 30d
    """
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    state = State(folder)
    is_state = (folder / MANIFEST).exists()
    folders = [*filter(None, (state.answers, state.passing_answers))] if is_state else [AnswerFolder(folder)]
    before = pruning.measure(*folders)
    if older_than is not None:
        pruning.remove_up_to(folders, time.time() - older_than)
    if max_size is not None:
        pruning.shrink_to(folders, max_size)
    is_pruned = older_than is not None or max_size is not None
    now = pruning.measure(*folders) if is_pruned else before
    if as_json:
        say(json.dumps(now._asdict() | {"removed": before.answers - now.answers}))
        return
    removed = f"Removed {before.answers - now.answers:,}. " if is_pruned else ""
    age = f"; the oldest is from {time.strftime('%Y-%m-%d %H:%M', time.localtime(now.oldest))}" if now.oldest else ""
    say(f"{removed}{counted(now.answers, 'answer')} in {now.bytes / 2**20:,.1f} MiB{age}.")
