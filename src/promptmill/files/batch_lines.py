"""The lines of an OpenAI batch file, whether it is read from disk or was uploaded to the gateway."""

from typing import Any

from promptmill.files.cells import RowError, parsed


def is_batch_line(cells: dict[str, Any]) -> bool:
    """Whether it was meant as one, even if something is wrong with it."""
    return "body" in cells and ("custom_id" in cells or ("method" in cells and "url" in cells))


def batch_request(cells: dict[str, Any]) -> dict[str, Any]:
    """The line's `url` and `body`."""
    if not isinstance(cells.get("custom_id"), str):
        raise RowError("a batch line needs a custom_id that is a string")
    if str(cells.get("method", "POST")).upper() != "POST":
        raise RowError("a batch line's method must be POST")
    if not isinstance(cells.get("url"), str):
        raise RowError("a batch line needs a url, such as /v1/chat/completions")
    if not isinstance(body := parsed(cells.get("body")), dict):
        raise RowError("a batch line needs a body that is a JSON object")
    return {"url": cells["url"], "body": body}
