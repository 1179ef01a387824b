"""Why an engine failed. Its core is another process, so the real cause is only in the log."""

import re
from pathlib import Path

from .. import NO_CHAT_TEMPLATE

_TAIL_BYTES = 256 * 1024
_EXCEPTION = re.compile(r"(?:^|\] |\) )((?:[a-z_][\w.]*\.)?[A-Z]\w*(?:Error|Exception)\b(?:: .*)?)$", re.MULTILINE)
# What the processes above the one that failed say about it.
_ECHOES = ("EngineDeadError", "initialization failed", "See root cause", "see root cause", "RuntimeError: cancelled")


class Log:
    def __init__(self, path: str | None) -> None:
        self._path = Path(path) if path else None
        self._start = 0
        self.skip_to_end()

    def skip_to_end(self) -> None:
        self._start = self._path.stat().st_size if self._path else 0

    def tail(self) -> str:
        """The end of what has been logged since `skip_to_end`."""
        if self._path is None:
            return ""
        with self._path.open("rb") as file:
            file.seek(max(self._start, self._path.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")

    def last_exception(self) -> str | None:
        found: list[str] = _EXCEPTION.findall(self.tail())
        return next((line[:1500] for line in reversed(found) if not any(echo in line for echo in _ECHOES)), None)


def in_brief(error: BaseException) -> str:
    """An exception of this process, without pydantic's framing."""
    while error.__cause__ and not str(error):
        error = error.__cause__
    if type(error).__name__ == "ChatTemplateResolutionError":
        return NO_CHAT_TEMPLATE
    if callable(errors := getattr(error, "errors", None)):
        first = errors()[0]
        return ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    return str(error).strip() or type(error).__name__


def is_refusal(error: BaseException) -> bool:
    """Whether the request was at fault. vLLM's own classes for that are ValueErrors only in some versions."""
    names = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
    return bool(names & {"RequestError", "ValueError", "TypeError", "VLLMValidationError", "VLLMClientError"})
