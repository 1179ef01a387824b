"""Following one streamed request. The client stays with the attempt that spoke first."""

from promptmill.protocol.bodies import Answer, error_output, unpack
from promptmill.protocol.deltas import extend
from promptmill.protocol.rows import FAILED, Delta, Output


class Stream:
    def __init__(self) -> None:
        self.answer = Answer()  # as far as it has come, so that unread deltas take no room of their own
        self.has_news = False
        self._next = 0

    def receive(self, delta: Delta) -> Output | None:
        """Returns the request's last output, if the delta shows that its first attempt is lost."""
        part: Answer = unpack(delta.body)
        if self.answer and part["attempt"] != self.answer["attempt"]:
            return _lost(delta.ticket)
        # After a gap the deltas are ignored, and the output brings the rest.
        if delta.number == self._next:
            extend(self.answer, part)
            self._next, self.has_news = self._next + 1, True
        return None

    def ending(self, output: Output) -> Output:
        """A second attempt may say something else than what the reader has seen."""
        if self.answer and output.outcome != FAILED and unpack(output.body).get("attempt") != self.answer["attempt"]:
            return _lost(output.ticket)
        return output


def _lost(ticket: int) -> Output:
    return error_output(ticket, "worker_lost", "the worker was lost after the stream had begun")
