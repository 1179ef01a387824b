"""How many requests a worker asks for: enough that its engine never starves, and little more.

Whatever waits inside a worker has to be recalled before it can go to another, and stands ahead of the next job. So
beside what runs, a worker keeps about one second of work. While its engine has room, it also keeps enough to
fill the next steps. A request that waits long for a download is none of that work, so another is taken in its place.
"""

import math
from collections import deque
from collections.abc import Sequence

from promptmill.protocol.prefix import BLOCK, covered_bytes, shared_blocks
from promptmill.protocol.rows import Request

from .engines import EngineInfo, Load

RESERVE_S = 1.0
MIN_RESERVE = 8
STEPS_AHEAD = 2
FULL_CACHE = 0.95
BYTES_A_TOKEN = 5
MOST_SLOW_DOWNLOADS = 256  # they may all arrive at once, and each then takes memory
LEAST_NEW_SHARE = 1 / 8  # A key says nothing of its prompt's end, which may be new even if the keys are equal.
_MEMORY_S = 3.0
_STEPS_TO_START = 3  # an engine with room may take this long to show a new request as running


class Credit:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._request_bytes = 4096.0  # a guess, until some have come
        self._last_key = b""
        self._started = 0
        self._starts_a_second = 0.0
        self._measured_at = 0.0
        self._steps = 0
        self._waiting = deque([0], maxlen=_STEPS_TO_START + 1)  # after each of the latest steps

    def note_requests(self, requests: Sequence[Request]) -> None:
        """What a request shares with the one before it comes from the cache, and so does not help to fill a step."""
        new_bytes = 0.0
        for request in requests:
            shared_key = request.key[: BLOCK * shared_blocks(self._last_key, request.key)]
            shared = covered_bytes(shared_key) / max(1, covered_bytes(request.key))
            new_bytes += len(request.body) * max(LEAST_NEW_SHARE, 1 - shared)
            self._last_key = request.key
        self.note_sizes(len(requests), new_bytes)

    def note_sizes(self, count: int, size_bytes: float) -> None:
        self._request_bytes += (size_bytes / count - self._request_bytes) * min(1.0, count / 16)

    def limit(self, load: Load, active: int, finished: int, now: float) -> int:
        """`active` requests are in the engine, and `finished` have left it since it started."""
        running = _requests_among(min(load.running, load.sequences), load, active)
        self._starts_a_second *= math.exp((self._measured_at - now) / _MEMORY_S)
        self._starts_a_second += max(0, finished + running - self._started) / _MEMORY_S
        self._started, self._measured_at = max(self._started, finished + running), now

        slots = self._info.max_num_seqs
        free_slots = max(0, slots - load.running) if load.cache_usage < FULL_CACHE else 0
        next_steps = STEPS_AHEAD * self._info.max_num_batched_tokens * BYTES_A_TOKEN / self._request_bytes
        reserve = max(min(MIN_RESERVE, slots), min(free_slots, next_steps))
        replacements = min(load.downloading_slowly, MOST_SLOW_DOWNLOADS)
        return running + replacements + int(reserve + min(slots, self._starts_a_second * RESERVE_S))

    def waiting(self, load: Load, active: int) -> int:
        """How many requests have waited through the latest steps, and so would start sooner on an idle worker."""
        waiting = _requests_among(max(0, load.sequences - load.running), load, active)
        if load.steps != self._steps:
            self._steps = load.steps
            self._waiting.append(waiting)
        return min(waiting, *self._waiting)


def _requests_among(sequences: int, load: Load, active: int) -> int:
    """An engine counts sequences, of which a request has one for each sample."""
    return max(0, active - load.downloading) * sequences // max(1, load.sequences)
