"""The simulated engine's batch, cache and costs. It has no clock, so it also runs in virtual time."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from itertools import takewhile

from .. import PROMPT_TOKENS_BESIDE_URGENT

BLOCK_TOKENS = 16

# Fitted to vLLM with an 8B model in bfloat16 on an H100; docs/scale.md has the fit.
STEP_S = 5e-3
TOKEN_S = 25e-6
CACHE_READ_S = 45e-9  # for each token of context, for each token generated


@dataclass(eq=False, slots=True)
class Sequence:
    id: int  # of its request, which has a sequence for each sample
    prompt: list[int]
    length: int  # of its answer
    salt: str = ""
    generated: int = 0
    cached_tokens: int = 0
    blocks: list[int] = field(default_factory=list)  # the hashes of its prompt's whole blocks
    own_blocks: int = 0  # for the rest of the prompt, and the answer
    sample: int = 0
    is_urgent: bool = False


class PrefixCache:
    """Blocks that a sequence uses are pinned. The others stay until they are the least recently used."""

    def __init__(self, tokens: int) -> None:
        self.capacity = tokens // BLOCK_TOKENS
        self.in_use = 0
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def admit(self, sequence: Sequence) -> bool:
        needed = sum(block not in self._users for block in sequence.blocks) + sequence.own_blocks
        if self.in_use + needed > self.capacity:
            return False
        hits = 0
        for position, block in enumerate(sequence.blocks):
            hits += hits == position and (block in self._users or block in self._idle)
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        self.in_use += needed
        while self.in_use + len(self._idle) > self.capacity:
            self._idle.popitem(last=False)
        # The last token is always computed, for the sake of its logits.
        sequence.cached_tokens = min(hits, (len(sequence.prompt) - 1) // BLOCK_TOKENS) * BLOCK_TOKENS
        return True

    def release(self, sequence: Sequence) -> None:
        self.in_use -= sequence.own_blocks
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._idle[block] = None
                self.in_use -= 1

    def clear(self) -> None:
        self._idle.clear()


class SimCore:
    def __init__(self, max_num_seqs: int, max_num_batched_tokens: int, kv_tokens: int) -> None:
        self._max_num_seqs, self._max_num_batched_tokens = max_num_seqs, max_num_batched_tokens
        self.cache = PrefixCache(kv_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence, samples: int = 1) -> None:
        prompt, block = sequence.prompt, hash(sequence.salt) if sequence.salt else 0
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            block = hash((block, *prompt[end - BLOCK_TOKENS : end]))
            sequence.blocks.append(block)
        sequence.own_blocks = -(-(len(prompt) + sequence.length) // BLOCK_TOKENS) - len(sequence.blocks)
        self.waiting.append(sequence)
        self.waiting.extend(replace(sequence, sample=number) for number in range(1, samples))

    def hurry(self, ids: set[int]) -> None:
        for sequence in self.waiting:
            sequence.is_urgent |= sequence.id in ids
        self.waiting = deque(sorted(self.waiting, key=lambda sequence: not sequence.is_urgent))

    def drop(self, ids: set[int]) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if sequence.id not in ids)
        self._retire([sequence for sequence in self.running if sequence.id in ids])

    def begin_step(self) -> float:
        """Admit what fits. Returns what the step costs, in seconds."""
        tokens = len(self.running)
        context = sum(len(sequence.prompt) + sequence.generated for sequence in self.running)
        most_tokens = self._max_num_batched_tokens
        if self.waiting and any(sequence.is_urgent for sequence in (self.waiting[0], *self.running)):
            most_tokens = min(most_tokens, tokens + PROMPT_TOKENS_BESIDE_URGENT)
        while self.waiting and tokens < (self._max_num_batched_tokens if self.waiting[0].is_urgent else most_tokens):
            if len(self.running) < self._max_num_seqs and self.cache.admit(self.waiting[0]):
                sequence = self.waiting.popleft()
                # One that was preempted computes its answer so far again.
                tokens += len(sequence.prompt) - sequence.cached_tokens + sequence.generated
                self.running.append(sequence)
            elif not (self.waiting[0].is_urgent and self._preempt()):
                break
        return STEP_S + tokens * TOKEN_S + context * CACHE_READ_S

    def end_step(self) -> list[Sequence]:
        """Each running sequence gains a token. Returns those that it finishes."""
        for sequence in self.running:
            sequence.generated += 1
        return self._retire([sequence for sequence in self.running if sequence.generated >= sequence.length])

    def _preempt(self) -> bool:
        """The last to start of those that are not urgent waits again, if there is one. It keeps its tokens."""
        victim = next((sequence for sequence in reversed(self.running) if not sequence.is_urgent), None)
        if victim:
            self._retire([victim])
            urgent = sum(1 for _ in takewhile(lambda sequence: sequence.is_urgent, self.waiting))
            self.waiting.insert(urgent, victim)
        return victim is not None

    def _retire(self, sequences: list[Sequence]) -> list[Sequence]:
        if sequences:
            gone = set(sequences)
            self.running = [sequence for sequence in self.running if sequence not in gone]
            for sequence in sequences:
                self.cache.release(sequence)
        return sequences
