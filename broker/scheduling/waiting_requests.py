"""A job's waiting requests, in prefix order, and which worker should get which.

Requests that share a prefix stand together in the queue. A worker takes them in *runs* that end where
the least is shared. What it has no room for yet waits in its *lane*, and so does a new request whose
prefix it has seen. Another worker takes from that lane only when there is nothing else.
A request that goes on with an earlier one, such as a conversation's next turn, never waits in the queue.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

from promptmill.protocol.prefix import ancestors, shared_blocks
from promptmill.protocol.rows import Request

LOOKAHEAD = 64  # how far a run may go past what was asked for, and the length of a lane


@dataclass(eq=False, slots=True)
class Entry:
    request: Request
    strikes: int = 0  # see `crash_isolation`
    losses: int = 0  # workers that vanished with it
    # An entry that stops waiting is only marked, and is skipped when it comes up.
    waiting: bool = False
    shared: int = 0  # blocks in common with the entry before it


class Backlog:
    def __init__(self) -> None:
        self.size = 0
        self.queue: deque[Entry] = deque()
        self.ahead: deque[Entry] = deque()  # these go before the queue, to any worker
        self.lanes: dict[str, deque[Entry]] = {}  # by worker id
        self._last_key = b""

    def add(self, entry: Entry, owner: str | None = None, *, is_ahead: bool = False) -> None:
        entry.waiting = True
        self.size += 1
        if owner is not None and (is_ahead or len(self.lanes.get(owner, ())) < LOOKAHEAD):
            self.lanes.setdefault(owner, deque()).append(entry)
        elif is_ahead:
            self.ahead.append(entry)
        else:
            entry.shared = shared_blocks(self._last_key, entry.request.key)
            self._last_key = entry.request.key
            self.queue.append(entry)

    def add_to_lane(self, entry: Entry, worker_id: str) -> None:
        """However long that lane is."""
        self.add(entry, worker_id, is_ahead=True)

    def move_to_lane(self, entry: Entry, worker_id: str) -> None:
        """For a backlog of few entries, since all are searched."""
        for entries in (self.ahead, self.queue, *self.lanes.values()):
            while entry in entries:
                entries.remove(entry)
        self.lanes.setdefault(worker_id, deque()).append(entry)

    def entries(self) -> list[Entry]:
        everywhere = chain(self.ahead, self.queue, *self.lanes.values())
        return list(dict.fromkeys(entry for entry in everywhere if entry.waiting))

    def put_back(self, entries: list[Entry]) -> None:
        """They go first, since they have waited longest."""
        for entry in entries:
            entry.waiting = True
        self.size += len(entries)
        self.queue.extendleft(sorted(entries, key=lambda e: (e.request.key, e.request.ticket), reverse=True))

    def remove(self, entry: Entry) -> None:
        if entry.waiting:
            entry.waiting = False
            self.size -= 1

    def close_lane(self, worker_id: str) -> None:
        self.queue.extendleft(reversed(self.lanes.pop(worker_id, deque())))

    def take(self, worker_id: str, count: int, size_bytes: int, *, fresh: bool, steal: bool) -> list[Entry]:
        """From the worker's lane; then, if allowed, from the queue; and then from another's lane."""
        taken: list[Entry] = []
        lane = self.lanes.pop(worker_id, deque())
        while len(taken) < count and size_bytes > 0:
            if lane:
                entry = lane.popleft()
                if entry.waiting:
                    entry.waiting = False
                    size_bytes -= len(entry.request.body)
                    taken.append(entry)
            elif fresh and self.ahead:
                lane.append(self.ahead.popleft())
            elif fresh and self.queue:
                lane.extend(self.queue.popleft() for _ in range(self._run_length(count - len(taken))))
            elif steal and self.lanes:
                lane.extendleft(self._steal())
            else:
                break
        if lane:
            self.lanes[worker_id] = lane
        self.size -= len(taken)
        return taken

    def _run_length(self, wanted: int) -> int:
        if len(self.queue) <= wanted or self.queue[wanted].shared == 0:
            return min(wanted, len(self.queue))
        links = [entry.shared for entry in islice(self.queue, wanted, wanted + LOOKAHEAD)]
        if len(links) < LOOKAHEAD:
            links.append(0)  # the end of the queue
        return wanted + links.index(min(links))

    def _steal(self) -> list[Entry]:
        """The far half of the longest lane, last first."""
        victim = max(self.lanes, key=lambda worker_id: len(self.lanes[worker_id]))
        lane = self.lanes[victim]
        stolen = [lane.pop() for _ in range((len(lane) + 1) // 2)]
        if not lane:
            del self.lanes[victim]
        return stolen


class Affinity:
    """Which worker last got which prefix, across jobs. The older half is forgotten when it is full."""

    _PREFIXES = 50_000

    def __init__(self) -> None:
        self._new: dict[bytes, str] = {}
        self._old: dict[bytes, str] = {}

    def remember(self, worker_id: str, requests: Iterable[Request]) -> None:
        # The last block may hold a question, where the one before holds only the document.
        for request in requests:
            for key in ancestors(request.key, 2):
                self._new[key] = worker_id
        if len(self._new) > self._PREFIXES:
            self._new, self._old = {}, self._new

    def owner(self, key: bytes) -> str | None:
        """Five blocks back is a third of the prompt. Less than that is not worth waiting for."""
        for prefix in ancestors(key, 6):
            if owner := self._new.get(prefix) or self._old.get(prefix):
                return owner
        return None
