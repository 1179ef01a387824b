"""JSON Lines that grow as rows finish, and that a later run can continue."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self

from promptmill.data import compression, storage, strict_json
from promptmill.data.write.layout import Layout
from promptmill.data.write.paths import is_device, is_output_folder, output_format
from promptmill.data.write.reading_back import output_digest
from promptmill.durable import sync_folder
from promptmill.errors import PromptmillError, UsageError

_STARTS = (b'{"index": ', b'{"id": "batch_req_')
_INDEX = re.compile(b"(?:%b)([0-9]{1,18})" % b"|".join(map(re.escape, _STARTS)))


class Appender:
    """Give it every row from the first, after the `keep_rows` that are only in the file.

    What the file already has is left as it is, up to the first line that differs: a torn one, or the row of
    an earlier try. From there on it is written again. Nothing changes before the first row.
    `before_losing_lines` is called if whole lines are about to go.
    """

    def __init__(
        self, path: str, layout: Layout, keep_rows: int = 0, before_losing_lines: Callable[[], None] = lambda: None
    ) -> None:
        self.check(path)
        self.layout, self._before_losing_lines = layout, before_losing_lines
        self._failure = f"cannot write {path}"
        self._path, self._digest = Path(path), hashlib.sha256()  # of all that the file should hold
        self._is_at_end = False
        with storage.failing_as(PromptmillError, self._failure):
            self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115
            self._old = Path(path).open("rb")  # noqa: SIM115
            self.rows = 0
            for line in islice(self._old, keep_rows):
                self._digest.update(line)
                self.rows += 1
            sync_folder(Path(path).resolve().parent)

    @staticmethod
    def check(path: str) -> None:
        """Refuse an output that cannot be appended to."""
        is_plain = output_format(path) == "jsonl" and not compression.is_named_compressed(path)
        if not is_plain or storage.is_url(path) or is_output_folder(path) or is_device(path):
            raise UsageError(f"--order finished needs one local .jsonl file to append to, not {path}")

    @staticmethod
    def could_have_written(path: str) -> bool:
        with Path(path).open("rb") as file:
            head = file.read(32)
        return any(head[: len(start)] == start[: len(head)] for start in _STARTS)

    @staticmethod
    def indices_in(path: str) -> Iterator[int]:
        """The index of each row that the file has, in the file's order."""
        with suppress(FileNotFoundError), Path(path).open("rb") as file:
            yield from (int(found[1]) for line in file if (found := _INDEX.match(line)))

    def write(self, record: dict[str, Any]) -> None:
        """Readers see the row at once."""
        line = strict_json.dump_line(self.layout.fill(record))
        self._digest.update(line)
        with storage.failing_as(PromptmillError, self._failure):
            if not self._is_at_end and (old := self._old.readline(len(line))) != line:
                self._cut(self._old.tell() - len(old))
            while line and self._is_at_end:
                line = line[self._file.write(line) :]
        self.rows += 1

    @property
    def digest(self) -> str:
        """Of all that the file should hold."""
        return self._digest.hexdigest()[:32]

    def is_intact(self) -> bool:
        """Whether the file that is now at the path has exactly these rows. An editor may have saved over it."""
        return self._path.exists() and output_digest(str(self._path)) == self.digest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file, self._old, storage.failing_as(PromptmillError, self._failure):
            if error_type is None and not self._is_at_end:
                self._cut(self._old.tell())
            os.fsync(self._file.fileno())

    def _cut(self, size_bytes: int) -> None:
        self._old.seek(size_bytes)
        if self._old.readline().endswith(b"\n"):
            self._before_losing_lines()
        if size_bytes < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(size_bytes)
        self._is_at_end = True
