"""Each call of each row with its answer, as JSON Lines, for debugging a pipeline."""

import json
import re
from pathlib import Path
from typing import Any, Protocol

from promptmill.data.cells import parsed
from promptmill.data.storage import failing_as
from promptmill.data.strict_json import dump_line
from promptmill.errors import PromptmillError, UsageError
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.rows import Row

_ASKED = ("task", "prompt", "prompt_token_ids", "messages", "continuations", "query", "document", "documents")
_SAID = ("text", "reasoning", "tool_calls", "finish_reason")
_SCORES = ("likelihoods", "probs", "coverage")
_FIRST_LINE = re.compile(rb'\{"index": \d+, "model": .*, "try": \d+, "reused": ')
_HEAD_BYTES = 8192


class CallLog(Protocol):
    """Whatever is told of a pipeline's calls."""

    def write(self, index: int, model: str | None, request: Row, attempt: int, answer: Answer, is_reused: bool) -> None:
        """One draw of one call."""


class Trace:
    """It replaces the file, so `check` that first. A line can be read as soon as it is written."""

    @staticmethod
    def check(path: Path) -> None:
        """Refuse a file that holds anything but an earlier trace."""
        if not path.is_file():
            return
        with failing_as(UsageError, f"trace: cannot read {path}"), path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not _FIRST_LINE.match(head):
            raise UsageError(f"--trace: {path} exists, and is not a trace; --overwrite replaces it")

    def __init__(self, path: Path) -> None:
        self._path = path
        with failing_as(UsageError, f"trace: cannot write {path}"):
            self._file = path.open("wb")

    def write(self, index: int, model: str | None, request: Row, attempt: int, answer: Answer, is_reused: bool) -> None:
        """One draw of one call."""
        body = unpack(request.body)
        line: dict[str, Any] = {"index": index, "model": model, "try": attempt, "reused": is_reused}
        line |= {name: body[name] for name in _ASKED if name in body} | {"params": unpack(body["params"])}
        line["seed"] = line["params"].get("seed", body.get("seed"))
        line["answers"] = [{k: v for k, v in sample.items() if k in _SAID} for sample in answer.get("outputs", ())]
        line |= {name: value for name, value in answer.items() if name in _SCORES}
        if "http_body" in body:
            line |= {"url": body["url"], "body": json.loads(body["http_body"])}
        if "response" in answer:
            line["response"] = parsed(answer["response"][1])
        line["error"] = dict(zip(("code", "message"), answer["error"], strict=True)) if "error" in answer else None
        with failing_as(PromptmillError, f"cannot write {self._path}"):
            self._file.write(dump_line(line))
            self._file.flush()

    def close(self) -> None:
        """Nothing is written after this."""
        self._file.close()
