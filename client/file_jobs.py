"""A stored job as the commands that read and write files need it: in encoded rows. It is not public."""

from collections.abc import Iterator
from typing import Any, Self

from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.origins import Origin
from promptmill.protocol.rows import Row, row_size

from .jobs.stored import Order
from .sync_client import Client, Job


class FileJob(Job):
    @classmethod
    def find(cls, client: Client, name: str) -> Self:
        return cls(client.job(name)._async, client._background)

    @classmethod
    def for_run(cls, client: Client, name: str, priority: int, weights: str | None) -> Self:
        return cls(client._run(client._async._open(name, "run", None, None, priority, weights)), client._background)

    @classmethod
    def submit(cls, client: Client, rows: Iterator[Row], name: str | None, ttl_s: float | None, priority: int) -> Self:
        submitting = client._async._submit_rows(rows, name, "submit_file", ttl_s, None, priority)
        return cls(client._run(submitting), client._background)

    @property
    def origin(self) -> Origin:
        return self._async._origin

    @property
    def is_reachable(self) -> bool:
        return self._async._connection.is_open

    def reopen(self) -> None:
        """Resume it if it was cancelled or stopped, and let it take more rows."""
        self._background.run(self._async._retry([]))
        self._call(m.CloseJob(self._async._id, closed=False))

    def add_rows(self, start: int, rows: list[Row]) -> None:
        """Adding the rows from the same index again adds nothing."""
        for batch in limits.batches(rows, row_size):
            self._call(m.AddRows(self._async._id, f"row {start}", b"", batch, bulk=True))
            start += len(batch)

    def retry_rows(self, rows: Iterator[tuple[int, Row]]) -> None:
        for batch in limits.batches(rows, lambda retry: row_size(retry[1])):
            self._background.run(self._async._retry([*batch]))

    def failed_rows(self) -> Iterator[int]:
        for indices in self._background.iterate(self._async._failed()):
            yield from indices

    def pages(self, order: Order, *, partial: bool) -> Iterator[list[Any]]:
        return self._background.iterate(self._async._pages(order, None, None, partial))

    def _call(self, call: m.Call) -> None:
        self._background.run(self._async._connection.call(call))
