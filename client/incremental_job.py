"""A live job that is fed while it runs."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from promptmill.errors import UsageError

from .blocking_core import BlockingCore
from .call_options import check_seconds
from .jobs.encoding import ParamsLike, Prompts
from .jobs.outputs import RequestOutput, read_output


class Session:
    """A live job that takes more prompts while it runs, as `Client.session` returns it.

        with client.session() as session:
            session.add(["One, two,", "A, B,"], {"max_tokens": 20})
            while session.unfinished:
                for output in session.get():
                    print(output.index, output.text)

    Any thread may add, get and abort. Leaving the `with` block cancels what is unfinished.
    """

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
        """Queue prompts, and return the indices that their outputs will have.

        `prompts` and `params` are as in `Client.generate`. It never waits for `get`, so the caller bounds how much is
        queued.
        """
        rows = list(self._core.live_rows(prompts, params, self._options))
        return list(self._background.call(lambda: self._call.add(rows)))

    def get(self, timeout: float | None = None) -> list[RequestOutput]:
        """Wait until a request has finished, and return every `RequestOutput` that has not been returned before.

        The list is empty after `timeout` seconds, or once the session is closed. With nothing unfinished, it waits for
        what another thread may add.
        """
        check_seconds("timeout", timeout)
        outputs = self._background.run(self._call.next_outputs(timeout))
        return [read_output(output.ticket, output.body) for output in outputs or ()]

    def abort(self, indices: int | Iterable[int]) -> None:
        """End the requests with these indices, which `add` returned.

        `get` then returns them with their tokens so far, and the `finish_reason` "abort".
        """
        given = list(indices) if isinstance(indices, Iterable) else [indices]
        if not all(isinstance(index, Integral) and 0 <= index < self._call.record.counts.queued for index in given):
            raise UsageError("indices: give those that `add` returned")
        self._background.call(lambda: self._call.abort([int(index) for index in given]))

    def close(self) -> None:
        """End the session, and cancel its unfinished requests."""
        self._background.call_soon(self._call.close)
