"""What came of one request to the server, and what that means: by OpenAI's documented errors, and by vLLM's."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, Literal

from promptmill.errors import RequestError

from ..openai_shapes import DONE

Verdict = Literal[
    "answered",
    "rejected",  # the request is at fault
    "denied",  # the request is, or else the key or the model is gone
    "limited",
    "unavailable",
    "failed",  # the server is at fault, or else the request makes it fail
    "fatal",  # no request can succeed until someone acts
]
# The finish reasons of a sample that the server gave up on. These are vLLM's and SGLang's, a proxy's, and DeepSeek's.
_BROKEN_OFF = frozenset({"abort", "error", "insufficient_system_resource"})


@dataclass(frozen=True)
class Reply:
    status: int  # 0 if there was no response, and `text` then says why
    text: str
    headers: Mapping[str, str] = field(default_factory=dict)
    timed_out: bool = False

    @cached_property
    def body(self) -> dict[str, Any]:
        """Of a stream, its last event. Empty if that is no JSON object."""
        text = self.text.lstrip()
        if text.startswith(("data:", "event:", ":")):
            text = text.rstrip().removesuffix(DONE.rstrip()).rpartition("\ndata:")[2].removeprefix("data:")
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case dict(body) | [dict(body)]:  # Gemini puts an error into a list.
                    return body
        return {}

    @property
    def error(self) -> dict[str, Any]:
        error = self.body.get("error") or self.body
        return error if isinstance(error, dict) else {"message": error}

    @cached_property
    def finish_reasons(self) -> set[str]:
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            return {choice.get("finish_reason") for choice in self.body["choices"]}
        return set()

    @property
    def message(self) -> str:
        if reasons := self.finish_reasons & _BROKEN_OFF:
            return f"its answer was broken off, with the finish reason {min(reasons)}"
        return " ".join(str(self.error.get("message") or self.text).split())[:1000]

    @property
    def cause(self) -> str:
        return f"status {self.status}: {self.message}" if self.status else self.message

    @property
    def is_out_of_quota(self) -> bool:
        return self.status == 402 or "insufficient_quota" in (self.error.get("type"), self.error.get("code"))

    @cached_property
    def verdict(self) -> Verdict:
        if self.status == 401 or self.is_out_of_quota:
            return "fatal"
        if self.status == 200:
            # A server that has begun its response can report a failure only inside it.
            has_failed = not self.body or self.body.get("error") or self.finish_reasons & _BROKEN_OFF
            return "failed" if has_failed else "answered"
        if self.status == 429:
            # No wait helps a request that is over the limit by itself.
            return "rejected" if self.message.startswith("Request too large") else "limited"
        if self.status in (503, 529):
            return "unavailable"
        if self.status in (403, 404):
            return "denied"
        if self.status == 501 or (400 <= self.status < 500 and self.status not in (408, 409)):
            return "rejected"
        return "failed"

    @property
    def tokens(self) -> int | None:
        """All that the request used, if the server says."""
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            return int(self.body.get("response", self.body)["usage"]["total_tokens"])
        return None

    @property
    def retry_after_s(self) -> float | None:
        for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            with contextlib.suppress(KeyError, ValueError):
                if 0 <= (wait_s := float(self.headers[name]) * unit_s) < math.inf:
                    return wait_s
        with contextlib.suppress(KeyError, ValueError):
            return max(0.0, parsedate_to_datetime(self.headers["retry-after"]).timestamp() - time.time())
        return None

    def as_request_error(self) -> RequestError:
        """For a request that the server will not answer."""
        code = str(self.error.get("code"))
        if code == "context_length_exceeded" or "maximum context length" in self.message:
            return RequestError(self.message, "context_length_exceeded")
        if code.startswith("unsupported") or self.status in (404, 405, 501):
            return RequestError(f"the server cannot do this: {self.message}", "unsupported")
        kind = {403: "forbidden", 413: "too_large", 429: "too_large"}.get(self.status, "invalid_request")
        return RequestError(f"the server refused it: {self.message}", kind)
