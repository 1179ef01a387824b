"""A live job that is fed while it runs."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from promptmill.errors import UsageError

from .blocking_core import BlockingCore
from .jobs.encoding import ParamsLike, Prompts
from .jobs.outputs import RequestOutput, read_output
from .options import check_seconds


class Session:
    """Any thread may add, get and abort. Leaving the `with` block cancels what is unfinished."""

    def __init__(self, core: BlockingCore, options: Mapping[str, Any]) -> None:
        self._core, self._background, self._options = core, core.background, options
        self._call = core.live_call(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def unfinished(self) -> int:
        """How many outputs `get` has yet to return."""
        record = self._call.record
        return self._background.call(lambda: record.counts.queued - record.counts.finished + len(record.unread))

    def add(self, prompts: Prompts, params: ParamsLike | Iterable[ParamsLike] = None) -> list[int]:
        """Returns their indices. It never waits for `get`, so the caller bounds how much is queued."""
        rows = list(self._core.live_rows(prompts, params, self._options))
        return list(self._background.call(lambda: self._call.add(rows)))

    def get(self, timeout: float | None = None) -> list[RequestOutput]:
        """What has finished, as soon as anything has. Empty after `timeout` seconds, or once the session is closed."""
        check_seconds("timeout", timeout)
        outputs = self._background.run(self._call.next_outputs(timeout))
        return [read_output(output.ticket, output.body) for output in outputs or ()]

    def abort(self, indices: int | Iterable[int]) -> None:
        """These finish with the tokens that they have, and the reason "abort"."""
        given = list(indices) if isinstance(indices, Iterable) else [indices]
        if not all(isinstance(index, Integral) and 0 <= index < self._call.record.counts.queued for index in given):
            raise UsageError("indices: give those that `add` returned")
        self._background.call(lambda: self._call.abort([int(index) for index in given]))

    def close(self) -> None:
        self._background.call_soon(self._call.close)
