"""Stopping before a model loads, where a file's first rows show that its rows would fail or lose their images."""

from collections.abc import Collection, Sequence
from typing import Any

from promptmill.data.cells import RowError
from promptmill.data.columns import fold
from promptmill.data.prompts.chats import is_chat
from promptmill.data.prompts.images import holds_images
from promptmill.data.read.table import Cells
from promptmill.errors import UsageError

CONVERT = "If this is another provider's batch file, examples/convert_batch.py converts it"


class WrongFormError(RowError):
    """The row's prompt has a form that the options do not read. If all the first rows have, the run stops."""


def not_a_prompt(column: str, value: Any) -> WrongFormError:
    """The error for a cell that is neither text, a chat nor token ids."""
    if fold(column) == "prompt_token_ids":
        return WrongFormError(f"{column} must be a list of whole numbers")
    if isinstance(value, dict) and value.keys() & {"contents", "anthropic_version"}:
        return WrongFormError(f"column {column!r} holds a whole request. {CONVERT}")
    if place := place_of_chat(value):
        return WrongFormError(f"column {column!r} has a chat inside; give --messages-column '{column}{place}'")
    field = column + ("[0]" if isinstance(value, list) else ".FIELD" if isinstance(value, dict) else "")
    advice = f"column {column!r} is not text; to use it, give --template '{{{field}}}'"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return WrongFormError(f"{advice}, or --turns-column {column!r} if it holds a user's turns")
    return WrongFormError(advice)


def place_of_chat(value: Any) -> str | None:
    """The step that leads from this cell to a chat inside it, if it has one."""
    if isinstance(value, dict):
        return next((f".{name}" for name, item in value.items() if is_chat(item)), None)
    return "[0]" if isinstance(value, list) and value and is_chat(value[0]) else None


def refuse_unused_images(head: Sequence[Cells], used: Collection[str]) -> None:
    """A model that is asked about an image and is not shown it still answers, so nothing else would tell."""
    for cells in head:
        for name, cell in cells.items():
            if name not in used and holds_images(name, cell):
                raise UsageError(
                    f"column {name!r} holds images, which the model would not see. "
                    f"Give --image-column {name!r} to send them, or --no-images to go on without them"
                )
