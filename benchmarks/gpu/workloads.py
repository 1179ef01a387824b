"""The workloads: seeded, and built from public data."""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

TOKENS_A_WORD = 1.05


class Item(NamedTuple):
    prompt: str | list[dict[str, Any]]  # text, or a conversation
    output_tokens: int

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else "\n".join(turn["content"] for turn in self.prompt)


class Workloads:
    def __init__(self, data: Path, scale: float) -> None:
        self._data, self._scale = data, scale
        lines = (data / "gsm8k_test.jsonl").read_text().splitlines()
        self._questions = [json.loads(line)["question"] for line in lines]
        self._words = [word for question in self._questions for word in question.split() if word.isalpha()]

    def get(self, name: str) -> list[Item]:
        makers: dict[str, Callable[[], list[Item]]] = {
            "short": lambda: self._short(6000, 64),
            "label": lambda: self._short(12_000, 1),
            "docs": self._docs,
            "docs-chat": self._docs_as_chats,
            "chat": self._chat,
            "long": lambda: self._long(300),
            "long-900": lambda: self._long(900),
            "ten": lambda: self._short(6000, 64)[:10],
        }
        return makers[name]()

    def _count(self, count: int) -> int:
        return max(1, round(count * self._scale))

    def _text(self, rng: random.Random, tokens: int) -> str:
        return " ".join(rng.choices(self._words, k=max(1, int(tokens / TOKENS_A_WORD))))

    def _short(self, count: int, output_tokens: int) -> list[Item]:
        """Questions behind a random number, so that no two share a prefix."""
        rng, questions = random.Random(1), self._questions
        texts = (f"{rng.random():.8f} {questions[i % len(questions)]}" for i in range(self._count(count)))
        return [Item(text, output_tokens) for text in texts]

    def _docs(self) -> list[Item]:
        """Six questions on each of 300 documents, shuffled. The documents do not all fit in the cache."""
        rng = random.Random(2)
        texts = [self._text(rng, 3000) for _ in range(self._count(300))]
        items = [Item(f"{text}\n\n{rng.choice(self._questions)}", 32) for text in texts for _ in range(6)]
        rng.shuffle(items)
        return items

    def _docs_as_chats(self) -> list[Item]:
        system = {"role": "system", "content": self._text(random.Random(5), 2000)}
        return [Item([system, {"role": "user", "content": item.prompt}], 32) for item in self._docs()]

    def _chat(self) -> list[Item]:
        """Prompt and answer lengths from Azure's conversation trace. Nothing is shared."""
        rng = random.Random(3)
        with (self._data / "azure_llm_2023_conv.csv").open() as file:
            rows = list(csv.DictReader(file))[: self._count(1000)]
        return [Item(self._text(rng, min(6000, int(r["ContextTokens"]))), int(r["GeneratedTokens"])) for r in rows]

    def _long(self, count: int) -> list[Item]:
        """Short questions with long answers, as in reasoning."""
        rng = random.Random(4)
        return [Item(item.prompt, rng.randrange(1000, 4000)) for item in self._short(count, 0)]
