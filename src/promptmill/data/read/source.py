"""One input file: a look at its first rows now, and all of them later."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from promptmill.data.read.damage import DamagedFileError, telling_damage
from promptmill.data.read.head import put_back, take_head
from promptmill.data.read.table import NumberedCells, Table
from promptmill.data.storage import STDIN, failing_as
from promptmill.errors import UsageError

HEAD_ROWS = 100


def size_chars(record: object) -> int:
    """About how much memory a record takes."""
    return len(repr(record))


class Source:
    is_in_memory = False

    def __init__(self, name: str, open_table: Callable[[], AbstractContextManager[Table]], can_reopen: bool) -> None:
        self.name = name
        self.label = "standard input" if name == STDIN else name
        self._open_table = open_table
        self.can_reopen = can_reopen
        self._held = ExitStack()
        self._rest: Iterator[NumberedCells] = iter(())

    def preview(self) -> tuple[Table, list[NumberedCells]]:
        """The table, with the columns of its first rows, and those rows. A pipe stays open after this."""
        with self.named_errors(), ExitStack() as stack:
            table = stack.enter_context(self._open_table())
            head = take_head(table.records, HEAD_ROWS, size_chars)
            seen = (name for _, cells in head if isinstance(cells, dict) for name in cells)
            table.columns = list(dict.fromkeys([*table.columns, *seen]))
            if not self.can_reopen:
                self._held, self._rest = stack.pop_all(), put_back(head, table.records)
            table.records = iter(())
            return table, head

    def make_rereadable(self) -> None:
        """Keep a pipe open, and copy its records to a temporary file as they are read. Only this reads that file."""
        if self.can_reopen:
            return
        self._pipe = self._held.pop_all()
        copy = self._pipe.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

        def records() -> Iterator[NumberedCells]:
            copy.seek(0)
            while copy.peek(1):
                yield pickle.load(copy)
            for record in self._rest:
                pickle.dump(record, copy)
                yield record

        self._open_table, self.can_reopen = lambda: nullcontext(Table("", records())), True

    @contextmanager
    def records(self) -> Iterator[Iterator[NumberedCells]]:
        with self.named_errors(), self._held.pop_all() as stack:
            yield stack.enter_context(self._open_table()).records if self.can_reopen else self._rest

    def fail_alone(self, notes: list[str], damage: DamagedFileError | None) -> None:
        """From now on, one bad row stands for whatever damage leaves unread. `damage` is what its first rows showed."""
        open_table, said = self._open_table, set()

        def bad_row(number: int, error: DamagedFileError) -> NumberedCells:
            fault = str(error).removeprefix(f"{self.label}: ")
            if fault not in said:  # A file may be read more than once.
                said.add(fault)
                notes.append(f"{self.label}: {fault}. It fails alone, and one failed row stands for its unread rows")
            return number, fault

        def records() -> Iterator[NumberedCells]:
            number = 0
            try:
                with telling_damage(), open_table() as table:
                    for number, cells in table.records:
                        yield number, cells
            except DamagedFileError as error:
                yield bad_row(number + 1, error)

        if damage:
            only_row = bad_row(1, damage)
            self._open_table, self.can_reopen = lambda: nullcontext(Table("", iter([only_row]))), True
        else:
            self._open_table = lambda: nullcontext(Table("", records()))

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Whatever goes wrong with this file is a `UsageError` that names it."""
        try:
            with failing_as(UsageError, "cannot be read"), telling_damage():
                yield
        except UsageError as error:
            raise type(error)(f"{self.label}: {error}") from error
