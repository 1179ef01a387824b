"""JSON Lines that grow as rows finish, and that a later run can continue."""

import os
from pathlib import Path
from typing import Any, Self

from promptmill.errors import PromptmillError, UsageError
from promptmill.files import storage, strict_json
from promptmill.files.layout import Layout
from promptmill.files.output_paths import is_output_folder, output_format
from promptmill.files.staging import sync_folder


class Appender:
    """Opening one drops a torn last line. `rows` counts the file's whole lines."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.check(path)
        self.rows = 0
        self.layout = layout
        self._failure = f"cannot write {path}"
        with storage.failing_as(PromptmillError, self._failure):
            self._file = Path(path).open("a+b", buffering=0)  # noqa: SIM115
            self._drop_torn_line()
            sync_folder(Path(path).resolve().parent)

    @staticmethod
    def check(path: str) -> None:
        """Refuse an output that cannot be appended to."""
        is_plain = output_format(path) == "jsonl" and not path.lower().endswith(".gz")
        if not is_plain or storage.is_url(path) or is_output_folder(path):
            raise UsageError(f"--order finished needs one local .jsonl file to append to, not {path}")

    def write(self, record: dict[str, Any]) -> None:
        """Readers see the row at once. It survives a power cut after `sync`."""
        line = strict_json.dump_line(self.layout.fill(record))
        with storage.failing_as(PromptmillError, self._failure):
            while line:
                line = line[self._file.write(line) :]
        self.rows += 1

    def sync(self) -> None:
        with storage.failing_as(PromptmillError, self._failure):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _drop_torn_line(self) -> None:
        whole_bytes = 0
        self._file.seek(0)
        while block := self._file.read(2**20):
            self.rows += block.count(b"\n")
            if b"\n" in block:
                whole_bytes = self._file.tell() - len(block) + block.rindex(b"\n") + 1
        self._file.truncate(whole_bytes)
