"""A stored row as text for a person to read. A row that failed may hold anything, in any shape."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from promptmill.client.jobs.stored_result import BrowsedRow
from promptmill.protocol.bodies import Answer, is_cut

from ..json_checks import Json

_MOST_CHARS = 8000
_PROMPT_KEYS = ("instructions", "messages", "prompt", "input", "prompt_token_ids", "query", "document", "documents")
_NUMBERS = re.compile(r"\d+(?:[,.]\d+)*")
_ID_COLUMNS = ("custom_id", "id")

Failure = tuple[str, str]  # a code and a message


def describe(row: BrowsedRow, unfinished: Failure | None) -> Json:
    """`outcome` is unfinished, answered, cut_off or failed. With `unfinished`, such a row has failed in that way."""
    stored, request = row.stored, row.request()
    file_row, given = stored.file_row(), stored.given()
    if http_body := request.get("http_body"):
        request = json.loads(http_body)
    # A row that never became a request has only its line or its columns to show.
    refused = file_row.refused.decode(errors="replace").strip() if file_row else ""
    parts = [request[key] for key in _PROMPT_KEYS if request.get(key)] or [refused or (request if http_body else given)]
    described = {
        "index": stored.position,
        "where": _as_text(file_row.where) if file_row else f"index {stored.position}",
        "id": _id_in(given),
        "input": _as_text("\n".join(map(_readable, parts))),
    }
    if failure := failure_of(row, unfinished):
        return described | {"outcome": "failed", "code": failure[0], "answer": _as_text(failure[1])}
    if not row.has_finished:
        return described | {"outcome": "unfinished", "code": None, "answer": ""}
    answer = stored.answer()
    outcome = "cut_off" if is_cut(answer) else "answered"
    return described | {"outcome": outcome, "code": None, "answer": _as_text(_said(answer))}


def group_by_cause(rows: list[BrowsedRow]) -> list[Json]:
    """Each group has the message of its first row."""
    groups: dict[str, Json] = {}
    for row in rows:
        group = describe_cause(failure_of(row) or ("unknown", "the row has no error"), row.stored.position, count=0)
        groups.setdefault(group["key"], group)["count"] += 1
    return list(groups.values())


def describe_cause(failure: Failure, first: int, count: int) -> Json:
    """No row of the cause lies before the index `first`."""
    code, message = failure
    return {"key": cause_of(failure), "code": code, "message": _as_text(message, 300), "first": first, "count": count}


def cause_of(failure: Failure) -> str:
    """Messages that differ only in their numbers have one cause. It is a digest, since it goes into addresses."""
    code, message = failure
    return hashlib.sha256(f"{code} {_as_text(_NUMBERS.sub('#', message[:300]))}".encode()).hexdigest()[:16]


def failure_of(row: BrowsedRow, unfinished: Failure | None = None) -> Failure | None:
    """Why the row has failed, if it has."""
    if not row.has_finished:
        return unfinished
    answer = row.stored.answer()
    if "error" in answer:
        return answer["error"]
    status, message = answer.get("response", (200, ""))
    if status < 400:
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        message = str(json.loads(message)["error"]["message"])
    return f"HTTP {status}", message


def _id_in(given: Any) -> str:
    """The value of the column that names a row, if it has one."""
    columns = {str(name).lower(): value for name, value in given.items()} if isinstance(given, dict) else {}
    ids = [columns[name] for name in _ID_COLUMNS if columns.get(name) is not None]
    return _as_text(_readable(ids[0]), 1024) if ids else ""


def _said(answer: Answer) -> str:
    if "probs" in answer:
        return "\n".join(f"{choice}: {chance:.1%}" for choice, chance in answer["probs"].items())
    if "data" in answer:
        return f"{answer['task']}: {' by '.join(map(str, answer['data'][0])) or 1} numbers"
    if "outputs" in answer:
        samples = [sample["text"] for sample in answer["outputs"]]
    else:
        body = json.loads(answer["response"][1])
        samples = [_readable(choice.get("message") or choice.get("text")) for choice in body.get("choices", ())]
        samples = [text.removeprefix("assistant: ") for text in samples or [_readable(body.get("output", body))]]
    return samples[0] if len(samples) == 1 else "\n\n".join(f"[{n}] {text}" for n, text in enumerate(samples, 1))


def _readable(value: Any) -> str:
    """A conversation as a line for each turn, and media by their kind alone."""
    match value:
        case None:
            return ""
        case str():
            return value
        case [Mapping() | str(), *_]:
            return "\n".join(map(_readable, value))
        case {"role": str(role)}:
            said = [value.get(key) for key in ("reasoning", "content", "tool_calls")]
            return f"{role}: " + "\n".join(_readable(part) for part in said if part)
        case {"type": str(), "text": str(text)}:
            return text
        case {"type": str(kind)} if kind.startswith(("image", "audio", "video", "input_")):
            return f"[{kind}]"
    try:
        return json.dumps(value, ensure_ascii=False, default=repr)
    except TypeError:  # a key that JSON cannot have
        return repr(value)


def _as_text(text: str, most_chars: int = _MOST_CHARS) -> str:
    """A user's text may be of any length, and may have lone surrogates."""
    if len(text) > most_chars:
        # Prompts that share a long prefix differ only at their ends.
        text = f"{text[: most_chars // 2]} … ({len(text):,} characters in all) … {text[-most_chars // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
