"""Runs the drafter's kernels in Triton's interpreter on a CPU, beside a plain implementation.

It is a script, because TRITON_INTERPRET must be set before Triton is imported.
"""

import random

import numpy as np
import torch

from benchmarks.drafts import SCOPES, PlainDrafter, Row
from promptmill.worker.engines.vllm.speculation import ngram_table
from promptmill.worker.engines.vllm.speculation.ngram_table import NgramTable, Scopes

SLOTS, LONGEST = 5, 128


class Engine:
    """The text of some rows, as vLLM's model runner keeps it."""

    def __init__(self):
        self.token_ids = torch.zeros(SLOTS, LONGEST, dtype=torch.int32)
        self.lengths = torch.zeros(SLOTS, dtype=torch.int32)
        self.table, self.plain, self.rows, self.started = (
            NgramTable(self.token_ids, self.lengths),
            PlainDrafter(),
            {},
            0,
        )

    def start(self, slot, prompt, salt=None):
        self.started += 1
        scopes = Scopes(hash(("row", self.started)), hash((salt, tuple(prompt))), hash(("salt", salt)))
        self.rows[slot] = Row(dict(zip(SCOPES, scopes, strict=True)), list(prompt))
        self.table.begin_row(slot, scopes, len(prompt))

    def step(self, new_tokens):
        """Returns the drafts for each slot that has new tokens."""
        for slot, tokens in new_tokens.items():
            text = self.rows[slot].text
            text += tokens
            self.token_ids[slot, : len(text)], self.lengths[slot] = torch.tensor(text), len(text)
        counts = torch.tensor([len(tokens) for tokens in new_tokens.values()], dtype=torch.int32)
        drafts = self.table.draft(torch.tensor(list(new_tokens), dtype=torch.int32), counts).tolist()
        return {slot: its for slot, its in zip(new_tokens, drafts, strict=True) if new_tokens[slot]}


def equals_a_plain_implementation():
    rng, engine, kinds_of_draft = random.Random(0), Engine(), set()
    words = [1, 2, 3, 49_151, 2**20 - 1]
    prompts = [rng.choices(words, k=length) for length in (1, 7, 70)]
    for step in range(14):
        for slot in range(SLOTS):
            if step == 0 or rng.random() < 0.1:
                engine.start(slot, rng.choice(prompts), rng.choice("ab"))
        # A row with no new tokens is still reading its prompt.
        new = {slot: rng.choices(words, k=rng.randrange(5)) for slot in rng.sample(range(SLOTS), 4)}
        drafts = engine.step(new)
        assert list(drafts.values()) == engine.plain.draft([engine.rows[slot] for slot in drafts])
        kinds_of_draft |= set(map(tuple, drafts.values()))
    assert len(kinds_of_draft) > 15


def drafts_from_siblings_and_ended_answers_but_never_from_another_salt():
    engine, secret = Engine(), [11, 12, 13, 14, 15, 16]
    engine.start(0, [7, 8], "ours")
    engine.start(1, [7, 8], "ours")
    engine.start(2, [7, 8], "theirs")
    drafts = engine.step({0: secret, 1: secret[:2], 2: secret[:2]})
    assert (drafts[1], drafts[2]) == ([13, 14, 15], [0, 0, 0])
    engine.start(0, [9], "ours")
    engine.start(1, [9], "theirs")
    assert engine.step({0: [13], 1: [13]}) == {0: [14, 15, 16], 1: [0, 0, 0]}


def keeps_the_running_rows_text_when_its_stamps_run_out():
    ngram_table._LAST_STAMP, engine = 2, Engine()
    engine.start(0, [1, 2, 3, 4, 5, 6])
    assert [engine.step({0: [token]})[0] for token in (1, 2, 3)][-1] == [4, 5, 6]
    assert engine.table._stamp == 1


if __name__ == "__main__":
    with np.errstate(over="ignore"):  # The hash is meant to overflow.
        equals_a_plain_implementation()
        drafts_from_siblings_and_ended_answers_but_never_from_another_salt()
        keeps_the_running_rows_text_when_its_stamps_run_out()
    print("all equal")
