"""How a row's columns become a prompt and its parameters."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from promptmill.checked_options import CheckedOptions, Resume, flag_of
from promptmill.errors import UsageError

Task = Literal["generate", "embed", "classify", "score"]
TASKS = get_args(Task)

_SYSTEM = ("system", "system_column", "system_template")
_LAST_ANSWER = ("drop_last_answer", "continue_last_answer")
_CHOICES = ("choices", "choices_column")
_PROMPT_COLUMN = ("column", "messages_column", "turns_column")
_MAKE_A_CHAT = (*_SYSTEM, "tools", "tools_column", "image_column", "turns_column")
_ALTERNATIVES = {
    (*_PROMPT_COLUMN, "template"): "what the prompt is",
    ("image_column", "no_images"): "whether images are sent",
    _CHOICES: "what the choices are",
    _SYSTEM: "what the system message is",
    _LAST_ANSWER: "what becomes of a chat's last answer",
}


_Text = Annotated[str | None, Resume.COMPARES]


class PromptOptions(CheckedOptions):
    """Each field is the option of `run` that has its name."""

    column: _Text = None
    messages_column: _Text = None
    turns_column: _Text = None
    template: _Text = None
    image_column: _Text = None
    no_images: bool = False  # a column of images is only data
    tools_column: _Text = None
    system: _Text = None
    system_column: _Text = None
    system_template: _Text = None
    choices_column: _Text = None
    choices: Annotated[list[str] | None, Resume.COMPARES] = None
    chat: Annotated[bool | None, Resume.COMPARES] = None  # True is --chat and False is --raw
    tools: Annotated[list[Any] | None, Resume.COMPARES] = None
    task: Annotated[Task, Resume.COMPARES] = "generate"
    param_columns: Annotated[tuple[str, ...], Resume.COMPARES] = ()
    keep_columns: Annotated[list[str] | None, Resume.COMPARES] = None  # None keeps them all
    drop_last_answer: Annotated[bool, Resume.COMPARES] = False
    continue_last_answer: Annotated[bool, Resume.COMPARES] = False
    makes_prompts: bool = True  # False where a function makes them

    def model_post_init(self, _: object) -> None:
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
        return [flag_of(name) for name in given]
