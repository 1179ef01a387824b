"""The record of one live job: which requests are unsent, which are out, and which outputs are unread."""

import secrets
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from promptmill.errors import PromptmillError
from promptmill.protocol import limits
from promptmill.protocol.bodies import aborted_output
from promptmill.protocol.messages import Abort, Feed
from promptmill.protocol.order import in_running_order
from promptmill.protocol.rows import Delta, Output, Request, Row, body_size
from promptmill.protocol.work import Work, work_of

from .token_stream import Stream

# Past either of these, the job's dispatch stops until its reader catches up.
UNREAD_BYTES = 64 * limits.MIB
UNREAD_ROWS = 16_384


@dataclass
class Counts:
    queued: int = 0
    finished: int = 0
    output_tokens: int = 0
    unfinished_tokens: int = 0
    seconds_left: float | None = None


class LiveJobState:
    def __init__(self, model: str | None, priority: int, on_change: Callable[[], None] = lambda: None) -> None:
        self.id, self.token = uuid.uuid4().hex, secrets.token_hex(16)
        self.model, self.priority = model, priority
        self.on_change = on_change
        self.rank: int | None = None
        self.tenant: str | None = None  # for whom an admin makes the call
        self.stream: Stream | None = None  # for a job of one streamed request
        self.counts = Counts()
        self.closed = False
        self.is_held = False  # its caller is about to stop, and wants no more requests to start
        self.work_to_come: Work | None = None  # what the caller has yet to add, if it knows
        self._work = Work()  # of the requests that have no output
        self.error: PromptmillError | None = None
        self.unsent_bytes = 0
        self.window = 0  # how many unfinished requests the broker last asked for
        self.unread: list[Output] = []
        # What arrives while one segment is being sent is sorted as the next.
        self._segment: deque[Request] = deque()
        self._arrivals: list[Request] = []
        self._ahead: deque[Request] = deque()  # these are sent first, and pass the others in the broker too
        self._out: dict[int, Request] = {}
        self._out_bytes = self._unread_bytes = 0
        self._done: list[int] = []
        self._aborting: set[int] = set()
        self._last_sent: tuple[int, bool, bool] | None = None  # unsent, paused and closed

    @property
    def unsent(self) -> int:
        return len(self._ahead) + len(self._segment) + len(self._arrivals)

    @property
    def paused(self) -> bool:
        return self.is_held or self._unread_bytes > UNREAD_BYTES or len(self.unread) > UNREAD_ROWS

    @property
    def is_complete(self) -> bool:
        return self.closed and self.counts.finished == self.counts.queued

    @property
    def is_over(self) -> bool:
        """Whether every output has been read, and no more will come."""
        return self.is_complete and not self.unread

    @property
    def has_said_all(self) -> bool:
        """Whether the broker needs to hear no more until an output comes."""
        return self._last_sent == (0, False, True) and not (self._done or self._aborting)

    def add(self, rows: list[Row], *, ahead: bool = False) -> range:
        indices = range(self.counts.queued, self.counts.queued + len(rows))
        self.counts.queued += len(rows)
        self._work = self._work.plus(work_of([row for row in rows if row.outcome is None]))
        for index, row in zip(indices, rows, strict=True):
            if row.outcome is not None:
                self._keep(Output(index, row.outcome, 0, 0, 0, row.body))
            else:
                (self._ahead if ahead else self._arrivals).append(Request(index, row.key, row.max_tokens, row.body))
                self.unsent_bytes += len(row.body)
        self.on_change()
        return indices

    def receive(self, outputs: list[Output], deltas: Sequence[Delta] = ()) -> None:
        """The first output for a request wins. A repeat is acknowledged again, so that its sender lets go."""
        if self.stream:
            lost = [output for delta in deltas if (output := self.stream.receive(delta))]
            outputs = lost + [self.stream.ending(output) for output in outputs]
        answered = []
        for output in outputs:
            self._done.append(output.ticket)
            if request := self._out.pop(output.ticket, None):
                self._out_bytes -= len(request.body)
                self._keep(output)
                answered.append(request)
        self._work = self._work.minus(work_of(answered))
        self.on_change()

    def abort(self, tickets: list[int]) -> None:
        wanted = set(tickets)
        self._aborting |= wanted & self._out.keys()
        if wanted - self._out.keys():
            for request in [
                request for request in (*self._ahead, *self._segment, *self._arrivals) if request.ticket in wanted
            ]:
                self.unsent_bytes -= len(request.body)
                self._work = self._work.minus(work_of([request]))
                self._keep(aborted_output(request.ticket))
            self._ahead = deque(request for request in self._ahead if request.ticket not in wanted)
            self._segment = deque(request for request in self._segment if request.ticket not in wanted)
            self._arrivals = [request for request in self._arrivals if request.ticket not in wanted]
        self.on_change()

    def aborts(self) -> Abort | None:
        """It is said again until the outputs come, since their worker may die and another get them."""
        self._aborting = {ticket for ticket in self._aborting if ticket in self._out}
        return Abort(self.id, sorted(self._aborting)) if self._aborting else None

    def fail(self, error: PromptmillError) -> None:
        self.error = self.error or error
        self.on_change()

    def read(self) -> list[Output]:
        outputs, self.unread, self._unread_bytes = self.unread, [], 0
        return outputs

    def feeds(self, window: int, *, afresh: bool = False) -> Iterator[Feed]:
        """What the broker has yet to hear. `afresh` is for one that may have forgotten the job."""
        self.window = window
        requests = list(self._out.values()) if afresh else []
        ahead = 0
        # Refilled in larger steps than it drains, since a message costs more than a request in it.
        if len(self._out) <= window - window // 16 and not self.paused:
            ahead, taken = len(self._ahead), self._take(window)
            ahead = min(ahead, len(taken))
            requests = taken[:ahead] + requests + taken[ahead:]
        state = (self.unsent, self.paused, self.closed)
        if not (requests or self._done or afresh or state != self._last_sent):
            return
        self._last_sent, unsent = state, self.unsent + len(requests)
        for batch in list(limits.batches(requests, body_size)) or [[]]:
            done, self._done = self._done[: limits.WINDOW_ROWS], self._done[limits.WINDOW_ROWS :]
            unsent -= len(batch)
            yield Feed(
                self.id,
                batch,
                done,
                unsent,
                self.counts.output_tokens,
                self.paused,
                self.closed,
                min(ahead, len(batch)),
                self._work_left(),
            )
            ahead = max(0, ahead - len(batch))

    def _work_left(self) -> Work | None:
        if self.work_to_come:
            return self._work.plus(self.work_to_come)
        return self._work if self.closed else None

    def _take(self, window: int) -> list[Request]:
        taken = []
        while self.unsent and len(self._out) < window and self._out_bytes < limits.WINDOW_BYTES:
            if not (self._ahead or self._segment):
                self._segment, self._arrivals = deque(in_running_order(self._arrivals)), []
            request = (self._ahead or self._segment).popleft()
            self._out[request.ticket] = request
            self._out_bytes += len(request.body)
            self.unsent_bytes -= len(request.body)
            taken.append(request)
        return taken

    def _keep(self, output: Output) -> None:
        self.unread.append(output)
        self._unread_bytes += len(output.body)
        self.counts.finished += 1
        self.counts.output_tokens += output.output_tokens
