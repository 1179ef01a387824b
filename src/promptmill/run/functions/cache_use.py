"""An estimate of how much of the engines' caches the rows under way need, for their next calls to find their prefixes.

Nothing is tokenized here. The tokens in a byte, the length of answers and the growth of contexts are learnt as answers
come. A prefix that several rows share counts once.
"""

from collections import Counter

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.prefix import BLOCK, covered_bytes, shared_blocks
from promptmill.protocol.rows import Output

from .row_state import Call, Reservation, RowState

# What is assumed until it has been seen.
_TOKENS_A_BYTE = 0.25
_ANSWER_TOKENS = 500
_GROWTH = 0.3
_ROWS_TO_LEARN_FROM = 8
_CONTINUING_SHARE = 0.1  # with fewer rows than this that continue, an engine is better off kept full
_KEPT_STATES = 2  # a recurrent model keeps a context's state before its question, and at the end of its prompt


class CacheUse:
    """Estimates what the rows need of one model's caches."""

    def __init__(self) -> None:
        self._prefixes: Counter[bytes] = Counter()  # for each, how many longer prefixes and reservations rest on it
        self._prompt_bytes, self._more_tokens = 0, 0.0
        self._contexts = self._sequences = 0
        self.costs = CacheCosts()
        self._seen: Counter[str] = Counter()

    @property
    def rows_to_learn_from(self) -> int:
        """How many more rows must end before `matters` is known."""
        return max(0, _ROWS_TO_LEARN_FROM - self._seen["rows"])

    @property
    def matters(self) -> bool:
        """False once it is clear that these rows gain nothing from a cache that keeps their contexts."""
        return self.rows_to_learn_from > 0 or self._seen["continuing rows"] >= _CONTINUING_SHARE * self._seen["rows"]

    def tokens_with(self, call: Call) -> float:
        """What the rows would need if this call's row were admitted too."""
        reservation = self._reservation_for(call)
        self.count(reservation)
        tokens = self._prompt_bytes * self._ratio("prompt tokens", "prompt bytes", _TOKENS_A_BYTE) + self._more_tokens
        tokens = self.costs.tokens(tokens, self._sequences, self._sequences + _KEPT_STATES * self._contexts)
        self.release(reservation)
        return tokens

    def note_next_call(self, call: Call, earlier: Reservation) -> None:
        """Learn whether the row goes on from a context that it has had an answer to."""
        if not call.row.continues and _begins_with(call.request.key, earlier.key):
            call.row.continues = True
            self._seen["continuing rows"] += 1

    def reserve_for(self, call: Call) -> None:
        """Count the context of a call that is being sent."""
        call.reservation = self._reservation_for(call)
        call.row.reservations.append(call.reservation)
        self.count(call.reservation)

    def note_answer(self, call: Call, output: Output) -> None:
        """Its context stays, for the row's next call."""
        assert call.reservation
        call.reservation.is_answered = True
        if output.prompt_tokens:
            seen, row, tokens = self._seen, call.row, output.prompt_tokens + output.output_tokens
            seen["prompt tokens"] += output.prompt_tokens
            seen["prompt bytes"] += call.reservation.prompt_bytes
            seen["answer tokens"] += output.output_tokens
            seen["answers"] += call.samples
            row.first_tokens, row.most_tokens = row.first_tokens or tokens, max(row.most_tokens, tokens)

    def note_end(self, row: RowState) -> None:
        """Learn from a row that has ended."""
        self._seen["rows"] += 1
        self._seen["first tokens"] += row.first_tokens
        self._seen["most tokens"] += row.most_tokens

    def count(self, reservation: Reservation) -> None:
        """Add the reservation to the estimate, unless it is counted already."""
        if not reservation.is_counted:
            self._change(reservation, +1)

    def release(self, reservation: Reservation) -> None:
        """Take the reservation out of the estimate, unless it is released already."""
        if reservation.is_counted:
            self._change(reservation, -1)

    def _reservation_for(self, call: Call) -> Reservation:
        request = call.request
        usual = self._ratio("answer tokens", "answers", request.max_tokens or _ANSWER_TOKENS)
        answers = call.samples * min(usual, request.max_tokens or usual)
        own = len(request.body) * self._ratio("prompt tokens", "prompt bytes", _TOKENS_A_BYTE) + answers
        # A conversation goes on from one of its samples, so only that one's share is assumed to grow.
        growth = self._ratio("most tokens", "first tokens", 1 + _GROWTH / call.samples)
        in_the_end = (call.row.first_tokens or own) * growth
        return Reservation(
            call.model, request.key, len(request.body), call.samples, answers + max(0.0, in_the_end - own)
        )

    def _change(self, reservation: Reservation, sign: int) -> None:
        """Walk up from the reservation's whole key, as far as the prefixes that nothing else rests on."""
        reservation.is_counted, key = sign > 0, reservation.key
        while key:
            self._prefixes[key] += sign
            if self._prefixes[key] != (sign > 0):
                break
            if sign < 0:
                del self._prefixes[key]
            key = key[:-BLOCK]
        self._prompt_bytes += sign * (reservation.prompt_bytes - covered_bytes(key))
        self._more_tokens += sign * reservation.more_tokens
        self._contexts += sign
        self._sequences += sign * reservation.samples

    def _ratio(self, above: str, below: str, otherwise: float) -> float:
        return self._seen[above] / self._seen[below] if self._seen[below] else otherwise


def _begins_with(key: bytes, earlier: bytes) -> bool:
    """The last block of the earlier prompt may differ, as where a question after a document is replaced."""
    return bool(earlier) and shared_blocks(key, earlier) >= max(1, len(earlier) // BLOCK - 1)
