"""Noticing rows that can be sent, but probably not as their owner meant."""

from collections.abc import Collection, Sequence

from promptmill.data.columns import fold
from promptmill.data.prompts.chats import ends_in_answer, looks_like_chat
from promptmill.data.prompts.maker import Prompt, PromptMaker
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.prompts.template import names_in
from promptmill.data.read.table import Cells

# For each column's name, what it probably holds, and the option that sends that.
_UNUSED_COLUMNS = {
    **dict.fromkeys(("system", "system_prompt", "system_message"), ("the system message", "--system-column")),
    **dict.fromkeys(("function", "functions"), ("tools", "--tools-column")),
}


class Notices:
    """Adds each kind of notice to `notes` once, for the first row that calls for it."""

    def __init__(self, options: PromptOptions, notes: list[str]) -> None:
        self._options, self._notes = options, notes
        self._given: set[str] = set()
        self._seen_columns: set[str] = set()

    def see_options(self, columns: Sequence[str]) -> None:
        """Look for what the options say about these columns."""
        known = set(map(fold, columns))
        if named := sorted(name for name in names_in(self._options.system or "") if fold(name) in known):
            self._say("braces", f"--system sends {{{named[0]}}} as typed; to fill in the column, use --system-template")

    def see_row(self, cells: Cells, prompt: Prompt, maker: PromptMaker, file: str) -> None:
        """Look at a row of `file`, and at the prompt that `maker` made of it."""
        if not self._seen_columns.issuperset(cells):
            self._see_columns(cells.keys() - self._seen_columns, maker.columns, file)
        if self._options.task == "score":
            return
        for name in maker.prompt_columns:
            if type(text := cells.get(name)) is str and looks_like_chat(text) and not maker.holds_chats(name):
                self._say(
                    "chat",
                    f"{file}: column {name!r} holds a conversation, which is sent as text; "
                    f"to read it as a chat, give --messages-column {name!r}",
                )
        is_unsettled = self._options.task == "generate" and not self._options.continue_last_answer
        if "messages" in prompt and is_unsettled and ends_in_answer(prompt["messages"]):
            self._say(
                "answer",
                f"{file}: a chat ends with the assistant's answer, so the model sees it and speaks after it; "
                "--drop-last-answer leaves it out, and --continue-last-answer has the model go on with it",
            )

    def _see_columns(self, names: set[str], used: Collection[str], file: str) -> None:
        self._seen_columns |= names
        for name in sorted(names):
            if fold(name) in _UNUSED_COLUMNS and name not in used and self._options.task != "score":
                what, option = _UNUSED_COLUMNS[fold(name)]
                self._say(
                    option, f"{file}: column {name!r} is kept as data; to send it as {what}, give {option} {name!r}"
                )

    def _say(self, kind: str, note: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            self._notes.append(note)
