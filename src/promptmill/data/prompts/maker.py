"""Making each row's prompt."""

from collections.abc import Sequence
from typing import Any

from promptmill.data.cells import RowError, fault_of_all, is_unset, parsed, parsed_with_items
from promptmill.data.columns import PROMPT_COLUMNS, find, fold, listed, matching
from promptmill.data.prompts import chats, images, sharegpt
from promptmill.data.prompts.advice import WrongFormError, not_a_prompt, place_of_chat
from promptmill.data.prompts.choices import Choices
from promptmill.data.prompts.column_paths import ColumnPath, find_path
from promptmill.data.prompts.prompt_columns import PromptColumns, find_prompt_columns
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.prompts.template import Template, Templates
from promptmill.data.read.table import Cells, Table
from promptmill.errors import UsageError
from promptmill.padding import unpadded

Prompt = dict[str, Any]


class PromptMaker:
    """Makes the prompts of one file. What is unclear in `head`, the file's first rows, is refused."""

    def __init__(
        self, options: PromptOptions, templates: Templates, source: str, table: Table, head: list[Cells]
    ) -> None:
        columns, template = table.columns, templates.prompt
        self._system = SystemMessage(options, templates.system, table, head)
        self._options, self._template, self._source = options, template, source
        self._pads_with_null, self._json_parts = table.pads_with_null, table.json_parts
        self._wants_chat = options.wants_chat
        self._image = find_path(options.image_column, columns, "--image-column", head) if options.image_column else None
        usual = {name: (matching(name, columns) or [name])[0] for name in ("tools", "chat_template_kwargs")}
        self._chat_columns = {name: ColumnPath(column, column) for name, column in usual.items()}
        if options.tools_column is not None:
            self._chat_columns["tools"] = find_path(options.tools_column, columns, "--tools-column", head)
        self._query = find("query", columns, "--task score") if options.task == "score" else None
        named = options.prompt_column
        self._named = None if named is None else find_path(named, columns, options.prompt_option, head)
        self._choices = Choices(options, columns, head) if options.has_choices else None
        found = PromptColumns([]) if template else self._find_columns(table, head)
        self._candidates, self._are_chats, self._alpaca = found
        is_sharegpt = any(fold(each) in sharegpt.COLUMNS for each in self._candidates)
        self._may_list_bare_functions = is_sharegpt or options.tools_column is not None
        self.has_document_lists = bool(self._query) and any(self._documents(cells) is not None for cells in head)
        # With no column named, a row far down may still be a chat among texts.
        may_vary = options.prompt_column is None and self._query is None
        self._others = [name for name in PROMPT_COLUMNS if may_vary and name not in self._candidates]
        self._keys = (*self._candidates, *self._others)
        # The one column whose text is the whole prompt, where nothing else needs a look.
        is_plain = len(self._candidates) == 1 and not (self._wants_chat or self._query or self._alpaca)
        is_text = is_plain and not self._holds_lists(self._candidates[0])
        self._plain = self._candidates[0] if is_text else None
        self._not_plain = frozenset([*self._others, *(path.column for path in self._chat_columns.values())])
        self.prompt_columns = self._keys if template is None else ()
        self.columns = {*self._candidates, *self._system.columns, *(template.columns if template else ())}
        self.columns |= {path.column for path in (self._named, *self._chat_columns.values()) if path}
        filled_rows = [cells for cells in head if any(value is not None for value in cells.values())]
        for option, each in (("--template", template), ("--system-template", templates.system)):
            if each and (fault := fault_of_all(filled_rows, each.render)):
                raise UsageError(f"{option} fits none of the first rows. In the first, {fault}")

    def holds_chats(self, column: str) -> bool:
        """Whether the text in this one of `prompt_columns` is read as a conversation."""
        return (self._are_chats and column in self._candidates) or fold(column) == "messages"

    def describe(self, columns: Sequence[str]) -> str:
        if self._template:
            what = f"the template over {listed(self._template.columns)}"
        else:
            what = "column " + " or ".join(map(repr, self._candidates))
        if self._query:
            return f"the query is column {self._query!r} and the document is {what}"
        extras = [*(self._alpaca.columns if self._alpaca else ()), *([self._image.name] if self._image else ())]
        extras += [self._choices.path.name] if self._choices and self._choices.path else []
        extras += [path.name for path in self._chat_columns.values() if path.column in columns]
        system = f"; the system message comes from {listed(self._system.columns)}" if self._system.columns else ""
        subject = "the prompt is" if self._options.turns_column is None else "the user's turns are"
        return f"{subject} {what}" + (f", with {listed(extras)}" if extras else "") + system

    def make(self, cells: Cells, *, with_images: bool = True) -> Prompt:
        """The row's prompt, or a `RowError`. Leaving out the images saves reading them."""
        if self._query:
            return self._to_score(cells.get(self._query), cells)
        prompt = self._prompt(cells, with_images=with_images)
        return prompt | {"choices": self._choices.of(cells)} if self._choices else prompt

    def gist(self, cells: Cells) -> Any:
        """What rows with equal prompts have in common, at a fraction of the cost of `make`. An image is not read."""
        if self._query:
            return cells.get(self._query)
        content: Any = self._content(cells)
        if isinstance(content, list) and content and isinstance(content[0], dict):
            turns = chats.without_last_answer(content) if self._options.drop_last_answer else content
            content = turns[-1].get("content")
        return (content, self._image.of(cells)) if self._image else content

    def _to_score(self, query: Any, cells: Cells) -> Prompt:
        """Where the first rows have lists, a lone document is a list of one, so that all rows get the same columns."""
        if (documents := self._documents(cells)) is not None:
            return _with_documents(query, documents)
        document = self._content(cells)
        return _with_documents(query, [document]) if self.has_document_lists else _pair(query, document)

    def _documents(self, cells: Cells) -> list[Any] | None:
        if self._template:
            return None
        [column] = self._candidates
        return _listed_documents(column, self._named.of(cells) if self._named else cells.get(column))

    def _prompt(self, cells: Cells, *, with_images: bool) -> Prompt:
        if self._plain:
            text = cells.get(self._plain)
            if type(text) is str and text and self._not_plain.isdisjoint(cells):
                return {"prompt": text}
        content = self._content(cells)
        parts = images.image_parts(self._image.of(cells), self._source) if self._image and with_images else []
        if not content and not parts:
            raise RowError("the prompt is empty")
        extras, system = self._chat_extras(cells), self._system.of(cells)
        if isinstance(content, str):
            if not self._wants_chat and (self._options.chat is False or not extras):
                return {"prompt": content}
            content = [{"role": "user", "content": content}]
        elif not isinstance(content[0], dict):
            if system is not None or parts:
                raise RowError("token ids cannot take a system prompt or an image")
            return {"prompt_token_ids": content}
        if self._options.drop_last_answer:
            content = chats.without_last_answer(content)
        if system is not None and content[0].get("role") not in ("system", "developer"):
            content = [{"role": "system", "content": system}, *content]
        if self._image is None and images.count_places(content):
            content = self._without_places(content)
        messages = images.with_images(content, parts, self._source) if with_images else content
        return (chats.continuing(messages) if self._options.continue_last_answer else {"messages": messages}) | extras

    def _without_places(self, messages: list[Any]) -> list[Any]:
        if not self._options.no_images:
            raise WrongFormError("the chat has a place for an image; name the images' column with --image-column")
        return images.without_places(messages)

    def turns(self, cells: Cells) -> list[str]:
        """With `--turns-column`, all of the row's. Its prompt has only the first."""
        assert self._named
        return chats.user_turns(self._named.of(cells), self._named.name)

    def _holds_lists(self, column: str) -> bool:
        return self.holds_chats(column) or fold(column) == "prompt_token_ids"

    def _find_columns(self, table: Table, head: list[Cells]) -> PromptColumns:
        if self._named:
            return PromptColumns([self._named.name], are_chats=self._options.messages_column is not None)
        if self._query:
            return PromptColumns([_document_column(table.columns)])
        others = [*self._system.columns, *([self._choices.path.name] if self._choices and self._choices.path else ())]
        return find_prompt_columns(table, head, self._image.name if self._image else None, others)

    def _content(self, cells: Cells) -> str | list[Any]:
        """The row's text, messages or token ids."""
        if self._template:
            return self._template.render(cells, is_padded=self._pads_with_null)
        if self._options.turns_column is not None:
            return self.turns(cells)[0]
        if self._named and self._named.steps and self._named.name not in cells:
            if (value := self._named.of(cells)) is None:
                raise RowError(f"the row has no value at {self._named.name}")
            cells = cells | {self._named.name: value}
        content = self._in_columns(cells)
        return self._alpaca.content(content, cells) if self._alpaca and isinstance(content, str) else content

    def _in_columns(self, cells: Cells) -> str | list[Any]:
        filled = [name for name in self._candidates if not is_unset(cells.get(name))]
        if not any(name in cells for name in self._candidates):
            filled = [name for name in self._others if not is_unset(cells.get(name))]
            if not any(name in cells for name in self._keys):
                raise RowError(f"the row has no column {' or '.join(map(repr, self._candidates))}")
        if len(filled) > 1:
            raise RowError(f"each of {listed(filled)} could be the prompt; name one with --column")
        if not filled:
            return next((cells[name] for name in self._candidates if isinstance(cells.get(name), str)), "")
        name, value = filled[0], cells[filled[0]]
        if isinstance(value, str) and not self._holds_lists(name):
            return value
        value = parsed_with_items(self._json_parts[name](value) if name in self._json_parts else value)
        if isinstance(value, list):
            if fold(name) != "prompt_token_ids" and all(isinstance(item, dict) for item in value):
                return sharegpt.as_messages(unpadded(value) if self._pads_with_null else value)
            if not self.holds_chats(name) and all(type(item) is int for item in value):
                return value
        if self.holds_chats(name) and not place_of_chat(value):
            raise RowError(f"{name} must be a list of objects, each with a role and content")
        raise not_a_prompt(name, value)

    def _chat_extras(self, cells: Cells) -> dict[str, Any]:
        extras: dict[str, Any] = {"tools": self._options.tools} if self._options.tools else {}
        for name, path in self._chat_columns.items():
            value = parsed_with_items(path.of(cells))
            if is_unset(value):
                continue
            if not isinstance(value, list if name == "tools" else dict):
                raise RowError(f"{path.name} must be a JSON {'array' if name == 'tools' else 'object'}")
            own: Any = unpadded(value) if self._pads_with_null else value
            if own:
                extras[name] = sharegpt.as_tools(own) if name == "tools" and self._may_list_bare_functions else own
        return extras


class SystemMessage:
    """Makes the system messages of one file. `columns` are those that it reads."""

    def __init__(self, options: PromptOptions, template: Template | None, table: Table, head: Sequence[Cells]) -> None:
        self._text, self._template, self._pads_with_null = options.system, template, table.pads_with_null
        name = options.system_column
        self._path = None if name is None else find_path(name, table.columns, "--system-column", head)
        self.columns = template.columns if template else [self._path.name] if self._path else []

    def of(self, cells: Cells) -> str | None:
        """The message's text, or None if this row has none."""
        if self._template:
            return self._template.render(cells, is_padded=self._pads_with_null)
        if self._path is None:
            return self._text
        value = self._path.of(cells)
        if is_unset(value):
            return None
        if not isinstance(value, str):
            raise RowError(f"column {self._path.name!r} is not text, so it cannot be the system message")
        return value


def _document_column(columns: Sequence[str]) -> str:
    """The column of `--task score` that is meant where no option names it."""
    has_lists = matching("documents", columns) and not matching("document", columns)
    return find("documents" if has_lists else "document", columns, "--task score")


def _listed_documents(column: str, cell: Any) -> list[Any] | None:
    """The cell's documents, if it lists some. Text in a column that is named `document` is always one."""
    items = cell if fold(column) == "document" else parsed(cell)
    is_spelt_list = isinstance(items, list) and all(isinstance(each, str) for each in items)
    return items if isinstance(cell, list) or is_spelt_list else None


def _pair(query: Any, document: Any) -> dict[str, Any]:
    """The prompt for one document."""
    return {"query": _text("the query", query), "document": _text("the document", document)}


def _with_documents(query: Any, documents: list[Any]) -> dict[str, Any]:
    """The prompt for a list of them."""
    if not documents:
        raise RowError("the list of documents is empty")
    texts = [_text(f"document {number}", each) for number, each in enumerate(documents, 1)]
    return {"query": _text("the query", query), "documents": texts}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise RowError(f"{name} is {'empty' if is_unset(value) else 'not text'}")
    return value
