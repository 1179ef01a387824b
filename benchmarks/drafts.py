"""How many tokens a step gives when recorded answers are replayed against the drafter's rule, on a CPU.

    python -m benchmarks.drafts FILE...    # JSON Lines of {"prompt": "...", "samples": ["...", ...]}

A draft is accepted if it is what the answer went on with, which is exactly the acceptance at the samples' temperature.
"""

import json
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from .gpu.shapes import TOKENIZER

LENGTHS = (1, 2, 3, 4, 6)
SCOPES = ("own", "prompt", "salt")
DRAFTS, MOST_TOKENS, PROMPTS_AT_ONCE = 3, 12_000, 16
Problem = tuple[list[int], list[list[int]]]  # a prompt and its samples


@dataclass
class Row:
    scopes: dict[str, Hashable]
    text: list[int]
    prompt_length: int = field(init=False)
    indexed: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)


class PlainDrafter:
    """The rule of `ngram_table.py` with a dict, which loses no entry. The tests compare the kernels with it."""

    def __init__(self) -> None:
        self._followed: dict[Hashable, int] = {}

    def draft(self, rows: Sequence[Row]) -> list[list[int]]:
        new: dict[Hashable, int] = {}
        for row in rows:
            for place in range(row.indexed, len(row.text)):
                for scope, _, key in self._keys(row, row.text[max(0, place - max(LENGTHS)) : place]):
                    if scope == "prompt" or place >= row.prompt_length:
                        new[key] = max(new.get(key, 0), row.text[place])
            row.indexed = len(row.text)
        self._followed |= new
        return [self._draft_one(row) for row in rows]

    def _draft_one(self, row: Row) -> list[int]:
        recent = row.text[-max(LENGTHS) :]
        for _ in range(DRAFTS):
            votes: Counter[int] = Counter()
            for scope, length, key in self._keys(row, recent):
                if key in self._followed:
                    votes[self._followed[key]] += length**2 * (7 if scope == "salt" else 10) + 2 * (scope == "own")
            recent.append(max(votes, key=lambda token: (votes[token], token), default=0))
        return recent[-DRAFTS:]

    @staticmethod
    def _keys(row: Row, before: list[int]) -> list[tuple[str, int, Hashable]]:
        contexts = [tuple(before[-length:]) for length in LENGTHS if length <= len(before)]
        return [(scope, len(each), (scope, name, each)) for scope, name in row.scopes.items() for each in contexts]


def read_problems(path: Path, tokenizer_file: Path) -> list[Problem]:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        (tokenizer.encode(line["prompt"]).ids, [tokenizer.encode(text).ids[:MOST_TOKENS] for text in line["samples"]])
        for line in lines
    ]


def tokens_a_step(problems: list[Problem], *, is_alone: bool) -> float:
    """If a row `is_alone`, it drafts only from its own prompt and answer."""
    drafter, tokens, steps = PlainDrafter(), 0, 0
    for first in range(0, len(problems), PROMPTS_AT_ONCE):
        running = []
        for number, (prompt, samples) in enumerate(problems[first : first + PROMPTS_AT_ONCE], first):
            for index, sample in enumerate(samples):
                names = [(number, index)] * 3 if is_alone else [(number, index), number, None]
                running.append((Row(dict(zip(SCOPES, names, strict=True)), list(prompt)), prompt + sample))
        while running:
            for (row, whole), drafts in zip(running, drafter.draft([row for row, _ in running]), strict=True):
                coming = whole[len(row.text) : len(row.text) + DRAFTS + 1]
                new = coming[: 1 + sum(takewhile(bool, map(eq, drafts, coming)))]
                row.text += new
                tokens, steps = tokens + len(new), steps + 1
            running = [(row, whole) for row, whole in running if len(row.text) < len(whole)]
    return tokens / steps


if __name__ == "__main__":
    print("| Answers | From the row's own text | And from other rows' |\n|---|---|---|")
    for path in map(Path, sys.argv[1:]):
        problems = read_problems(path, Path(hf_hub_download(TOKENIZER, "tokenizer.json")))
        figures = [f"{tokens_a_step(problems, is_alone=is_alone):.2f}" for is_alone in (True, False)]
        print(f"| {path.name} | {' | '.join(figures)} |")
