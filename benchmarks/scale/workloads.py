"""The prompts of the cases that run in virtual time, and the engines that they run on."""

import json
import random
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from promptmill.worker.engines.sim.batching import BLOCK_TOKENS
from promptmill.worker.engines.sim.engine import SimOptions
from promptmill.worker.engines.sim.toy_model import VOCAB_SIZE

_FIRST_TOKEN = 2**16  # from here on an id packs into five bytes, as a token of text does


class Prompt(NamedTuple):
    tokens: list[int]
    answer_tokens: int | None  # Without a limit, the simulated engine answers with the prompt itself.
    samples: int = 1


class Machine(NamedTuple):
    """An engine whose steps take `slowdown` times as long as the cost model says."""

    options: SimOptions
    slowdown: float = 1.0


def machine(*, scale: int = 1, **options: int) -> Machine:
    """With a `scale`, each token stands for that many, which keeps a workload of long prompts cheap to run."""
    full = SimOptions.model_validate(options)
    tokens = {"kv_tokens": full.kv_tokens // scale, "max_num_batched_tokens": full.max_num_batched_tokens // scale}
    return Machine(full.model_copy(update=tokens), slowdown=scale)


def passage(number: int, length: int) -> list[int]:
    """Passages of different numbers differ within their first two tokens."""
    high, low = divmod(number, VOCAB_SIZE - _FIRST_TOKEN)
    return [_FIRST_TOKEN + low] + [_FIRST_TOKEN + high] * (length - 1)


def unrelated(count: int, prompt_tokens: int, answer_tokens: range) -> Iterator[Prompt]:
    chance = random.Random(0)
    for number in range(count):
        yield Prompt(passage(number, prompt_tokens), chance.choice(answer_tokens))


class Documents(NamedTuple):
    """A shuffled file in which each row is a system prompt, a document and a question."""

    documents: int
    questions: int  # on each document
    document_tokens: int
    systems: int = 1
    system_tokens: int = 0
    question_tokens: int = 2
    answer_tokens: int = 2

    @property
    def rows(self) -> int:
        return self.documents * self.questions

    def prompts(self) -> Iterator[Prompt]:
        order = array("I", range(self.rows))
        random.Random(0).shuffle(order)
        for row in order:
            document = row // self.questions
            tokens = passage(document % self.systems, self.system_tokens) if self.system_tokens else []
            tokens += passage(document, self.document_tokens) + passage(row, self.question_tokens)
            yield Prompt(tokens, self.answer_tokens)

    def least_computed(self) -> int:
        """The prompt tokens that an endless cache would compute."""
        shared = self.systems * self.system_tokens + self.documents * self.document_tokens
        return shared + self.rows * self.question_tokens


MOONCAKE_FILE = "mooncake_conversation_trace.jsonl"
MOONCAKE_BLOCK_TOKENS = 512
MOONCAKE_SCALE = MOONCAKE_BLOCK_TOKENS // BLOCK_TOKENS


def mooncake(folder: Path) -> Iterator[Prompt]:
    """A block of the trace becomes a block of the engine. One token follows, since the last is never cached."""
    with (folder / MOONCAKE_FILE).open() as lines:
        for row in map(json.loads, lines):
            tokens = [token for block in row["hash_ids"] for token in passage(block, BLOCK_TOKENS)]
            yield Prompt([*tokens, _FIRST_TOKEN], -(-row["output_length"] // MOONCAKE_SCALE) or 1)
