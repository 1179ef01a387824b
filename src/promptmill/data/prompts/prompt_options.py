"""What the command line says about reading files and making prompts."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from promptmill.errors import UsageError

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "excel", "text")
QUOTINGS = ("csv", "none")
TASKS = ("generate", "embed", "classify", "score")

_SYSTEM = ("system", "system_column", "system_template")
_LAST_ANSWER = ("drop_last_answer", "continue_last_answer")
_CHOICES = ("choices", "choices_column")
_PROMPT_COLUMN = ("column", "messages_column", "turns_column")
_MAKE_A_CHAT = (*_SYSTEM, "tools", "image_column", "turns_column")
_ALTERNATIVES = {
    (*_PROMPT_COLUMN, "template"): "what the prompt is",
    _CHOICES: "what the choices are",
    _SYSTEM: "what the system message is",
    _LAST_ANSWER: "what becomes of a chat's last answer",
}


@dataclass(frozen=True)
class ReadOptions:
    """Which rows to read, and how. What is `None` is worked out from each file."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    limit: int | None = None
    shard: tuple[int, int] | None = None  # (I, N): the rows whose index modulo N is I
    quoting: str | None = None  # "csv" lets quotes enclose a cell, and with "none" they are text
    legacy: bool = False  # read as release 0.1 did, for a run that it began
    typed: bool = False  # dates and bytes stay what they are, for a function to get them
    no_header: bool = False  # a table's first row is data, and its columns are 1, 2 and so on
    sheet: str | int | None = None  # of a workbook: its name, or else its number from 1

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UsageError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.quoting not in (None, *QUOTINGS):
            raise UsageError(f"--quoting must be one of {', '.join(QUOTINGS)}, not {self.quoting!r}")
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--delimiter must be one character, such as ';' or tab, not {self.delimiter!r}")
        if self.limit is not None and self.limit < 0:
            raise UsageError(f"--limit must be 0 or more, not {self.limit}")
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            raise UsageError(f"--shard I/N needs I from 0 to N-1, not {self.shard[0]}/{self.shard[1]}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown; try utf-8, utf-16 or cp1252") from None


@dataclass(frozen=True)
class PromptOptions:
    """How a row's columns become a prompt and its parameters."""

    column: str | None = None
    template: str | None = None
    image_column: str | None = None
    chat: bool | None = None  # True is --chat and False is --raw
    system: str | None = None
    tools: list[Any] | None = None
    task: str = "generate"
    param_columns: Sequence[str] = ()
    keep_columns: Sequence[str] | None = None  # None keeps them all
    messages_column: str | None = None
    system_column: str | None = None
    system_template: str | None = None
    drop_last_answer: bool = False
    continue_last_answer: bool = False
    makes_prompts: bool = True  # False where a function makes them
    turns_column: str | None = None
    choices: Sequence[str] | None = None
    choices_column: str | None = None

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise UsageError(f"--task must be one of {', '.join(TASKS)}, not {self.task!r}")
        for names, what in _ALTERNATIVES.items():
            if len(given := self._given(names)) > 1:
                raise UsageError(f"{' and '.join(given)} each say {what}; give only one")
        if self.chat is False and (given := self._given((*_MAKE_A_CHAT, "messages_column"))):
            raise UsageError(f"{given[0]} needs a chat template; leave out --raw")
        if self.task == "score" and (given := self._given(("chat",)) + self.chat_options):
            raise UsageError(f"--task score reads no chats; leave out {' and '.join(given)}")
        unfit = self._given(_LAST_ANSWER) + ["--task"] * (self.task != "generate")
        if self.turns_column is not None and unfit:
            raise UsageError(f"--turns-column has the model answer each of a user's turns; leave out {unfit[0]}")
        unfit = self._given(("turns_column", "param_columns")) + ["--task"] * (self.task != "generate")
        if self.has_choices and unfit:
            raise UsageError(f"{self._given(_CHOICES)[0]} scores answers and generates none; leave out {unfit[0]}")

    @property
    def has_choices(self) -> bool:
        """Whether each row gets the likeliest of some given answers."""
        return self.choices is not None or self.choices_column is not None

    @property
    def wants_chat(self) -> bool:
        """Whether text is sent as a user's turn."""
        return bool(self.chat or self._given(_MAKE_A_CHAT))

    @property
    def chat_options(self) -> list[str]:
        """Those of the options for the parts of a chat that were given, as they are typed."""
        return self._given((*_MAKE_A_CHAT, "messages_column", *_LAST_ANSWER))

    @property
    def prompt_column(self) -> str | None:
        """The column that was named as the prompt's, by any of the options for that."""
        return next((name for name in (self.column, self.messages_column, self.turns_column) if name is not None), None)

    @property
    def prompt_option(self) -> str:
        """The option that named `prompt_column`, as it is typed."""
        return self._given(_PROMPT_COLUMN)[0]

    def _given(self, names: Sequence[str]) -> list[str]:
        given = [name for name in names if getattr(self, name) not in (None, False, [], ())]
        return [f"--{name.replace('_', '-')}" for name in given]
