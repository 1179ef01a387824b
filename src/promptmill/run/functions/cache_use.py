"""An estimate of how much of the engines' caches the rows under way need, for their next calls to find their prefixes.

Nothing is tokenized here. The tokens in a byte, the length of answers and the growth of contexts are learnt as answers
come. A prefix that several rows share counts once.
"""

from collections import Counter
from dataclasses import dataclass

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.prefix import BLOCK, covered_bytes, shared_blocks
from promptmill.protocol.rows import Output

from .row_state import Call, RowState

# What is assumed until it has been seen.
_TOKENS_A_BYTE = 0.25
_ANSWER_TOKENS = 500
_GROWTH = 0.3
_ROWS_TO_LEARN_FROM = 8
_CONTINUING_SHARE = 0.1  # with fewer rows than this that continue, an engine is better off kept full
_KEPT_STATES = 2  # a recurrent model keeps a context's state before its question, and at the end of its prompt


@dataclass(eq=False, slots=True)
class Hold:
    """One context of a row. It lasts until the row's next call, which takes its place."""

    use: "CacheUse"
    key: bytes
    prompt_bytes: int
    samples: int
    more_tokens: float  # of its answers, and of the turns that are expected to follow
    is_answered: bool = False
    is_counted: bool = False


class CacheUse:
    """Estimates what the rows need of one model's caches."""

    def __init__(self) -> None:
        self._prefixes: Counter[bytes] = Counter()  # for each, how many longer prefixes and holds rest on it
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
        hold = self._hold_for(call)
        self.count(hold)
        tokens = self._prompt_bytes * self._ratio("prompt tokens", "prompt bytes", _TOKENS_A_BYTE) + self._more_tokens
        tokens = self.costs.tokens(tokens, self._sequences, self._sequences + _KEPT_STATES * self._contexts)
        self.release(hold)
        return tokens

    def begin(self, call: Call) -> None:
        """The call's context takes the place of its row's answered ones."""
        row = call.row
        for earlier in [hold for hold in row.holds if hold.is_answered]:
            if not row.continues and _begins_with(call.request.key, earlier.key):
                row.continues = True
                self._seen["continuing rows"] += 1
            earlier.use.release(earlier)
            row.holds.remove(earlier)
        call.hold = self._hold_for(call)
        row.holds.append(call.hold)
        self.count(call.hold)

    def note_answer(self, call: Call, output: Output) -> None:
        """Its context stays, for the row's next call."""
        assert call.hold
        call.hold.is_answered = True
        if output.prompt_tokens:
            seen, row, tokens = self._seen, call.row, output.prompt_tokens + output.output_tokens
            seen["prompt tokens"] += output.prompt_tokens
            seen["prompt bytes"] += call.hold.prompt_bytes
            seen["answer tokens"] += output.output_tokens
            seen["answers"] += call.samples
            row.first_tokens, row.most_tokens = row.first_tokens or tokens, max(row.most_tokens, tokens)

    def note_end(self, row: RowState) -> None:
        """Learn from a row that has ended."""
        self._seen["rows"] += 1
        self._seen["first tokens"] += row.first_tokens
        self._seen["most tokens"] += row.most_tokens

    def count(self, hold: Hold) -> None:
        """Add the hold to the estimate, unless it is counted already."""
        if not hold.is_counted:
            self._change(hold, +1)

    def release(self, hold: Hold) -> None:
        """Take the hold out of the estimate, unless it is released already."""
        if hold.is_counted:
            self._change(hold, -1)

    def _hold_for(self, call: Call) -> Hold:
        request = call.request
        usual = self._ratio("answer tokens", "answers", request.max_tokens or _ANSWER_TOKENS)
        answers = call.samples * min(usual, request.max_tokens or usual)
        own = len(request.body) * self._ratio("prompt tokens", "prompt bytes", _TOKENS_A_BYTE) + answers
        # A conversation goes on from one of its samples, so only that one's share is assumed to grow.
        growth = self._ratio("most tokens", "first tokens", 1 + _GROWTH / call.samples)
        in_the_end = (call.row.first_tokens or own) * growth
        return Hold(self, request.key, len(request.body), call.samples, answers + max(0.0, in_the_end - own))

    def _change(self, hold: Hold, sign: int) -> None:
        """Walk up from the hold's whole key, as far as the prefixes that nothing else rests on."""
        hold.is_counted, key = sign > 0, hold.key
        while key:
            self._prefixes[key] += sign
            if self._prefixes[key] != (sign > 0):
                break
            if sign < 0:
                del self._prefixes[key]
            key = key[:-BLOCK]
        self._prompt_bytes += sign * (hold.prompt_bytes - covered_bytes(key))
        self._more_tokens += sign * hold.more_tokens
        self._contexts += sign
        self._sequences += sign * hold.samples

    def _ratio(self, above: str, below: str, otherwise: float) -> float:
        return self._seen[above] / self._seen[below] if self._seen[below] else otherwise


def _begins_with(key: bytes, earlier: bytes) -> bool:
    """The last block of the earlier prompt may differ, as where a question after a document is replaced."""
    return bool(earlier) and shared_blocks(key, earlier) >= max(1, len(earlier) // BLOCK - 1)
