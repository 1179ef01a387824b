"""The workloads: seeded, and built from public data."""

import base64
import csv
import io
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..drafts import read_problems

TOKENS_A_WORD = 1.05
VOCABULARY = 49_152  # of the models that the stop tokens are counted for
VERDICT_TOKENS = 100
# Every value is bounded, so that random weights come to the answer's end too.
FIELDS = {
    "topic": ["money", "time", "distance", "food", "other"],
    "difficulty": ["easy", "medium", "hard"],
    "steps": list(range(1, 10)),
    "has_fractions": [True, False],
    "is_well_posed": [True, False],
}
SCHEMA = {
    "type": "object",
    "properties": {name: {"enum": values} for name, values in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}


class Item(NamedTuple):
    prompt: str | list[dict[str, Any]] | tuple[int, ...]  # text, a conversation, or token ids
    output_tokens: int | None  # the most for each sample
    samples: int = 1
    params: dict[str, Any] = {}  # noqa: RUF012
    later_turns: tuple[str, ...] = ()  # the user's, each of which follows an answer
    rubric: str = ""  # by which each sample is then judged
    choices: tuple[str, ...] = ()  # which are scored, in place of generating
    shared_tokens: int = 0  # how many of its first token ids other rows have too
    schema: dict[str, Any] | None = None  # which its answer follows
    is_embedded: bool = False

    @property
    def is_pipeline(self) -> bool:
        return bool(self.later_turns or self.rubric)

    @property
    def has_fixed_length(self) -> bool:
        return not (self.schema or "stop_token_ids" in self.params)

    @property
    def total_tokens(self) -> int:
        """Of all its answers, where their lengths are fixed."""
        own = (self.output_tokens or 0) * (self.samples + len(self.later_turns))
        return own + VERDICT_TOKENS * self.samples * bool(self.rubric)

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else "\n".join(str(turn["content"]) for turn in self.prompt)


class Workloads:
    def __init__(self, data: Path, scale: float, model: str = "") -> None:
        """Only the replayed workloads need the `model`, which is a folder with a tokenizer."""
        self._data, self._scale, self._model = data, scale, model
        lines = (data / "gsm8k_test.jsonl").read_text().splitlines()
        self._questions = [json.loads(line)["question"] for line in lines]
        self._words = [word for question in self._questions for word in question.split() if word.isalpha()]

    def get(self, name: str) -> list[Item]:
        """`NAME@N` is the first N rows of a workload."""
        name, _, rows = name.partition("@")
        makers: dict[str, Callable[[], list[Item]]] = {
            "short": lambda: self._short(6000, 64),
            "label": lambda: self._short(12_000, 1),
            "docs": self._docs,
            "docs-chat": self._docs_as_chats,
            "chat": self._chat,
            "long": lambda: self._long(300),
            "long-900": lambda: self._long(900),
            "judge": self._judge,
            "judge-200": lambda: self._judge()[:200],
            "samples": self._samples,
            "reason": self._reason,
            "uncapped": self._uncapped,
            "top-p": lambda: [item._replace(params={"top_p": 0.95, "top_k": 20}) for item in self._short(3000, 64)],
            "mixed": self._mixed,
            "schema": self._with_a_schema,
            "images": self._questions_on_images,
            "embed": self._passages,
            "turns": self._turns,
            "best-of-8": self._best_of_eight,
            "choices-1": lambda: self._questions_with_choices(lambda rng: (" A", " B", " C", " D")),
            "choices-8": lambda: self._questions_with_choices(lambda rng: [f" {self._text(rng, 8.5)}" for _ in "ABCD"]),
            "choices-1-500": lambda: self.get("choices-1")[:500],
            "choices-8-500": lambda: self.get("choices-8")[:500],
            "labels": lambda: self._behind_one_prefix(1000, 450, range(60, 140), 4),
            "judge-500": lambda: self._behind_one_prefix(500, 1500, range(100, 500), 150),
            "short-prefix": lambda: self._behind_one_prefix(600, 100, range(20, 200), 32),
            "docs-50": lambda: self._questions_on_documents(50, range(2500, 4500), 4),
            "pairs": lambda: self._questions_on_documents(120, range(200, 1200), 2),
            "samples-40": self._forty_samples,
            "reason-256": lambda: self._reason_with_fixed_lengths(800, 2000),
            "reason-1k": lambda: self._reason_with_fixed_lengths(400, 1000),
            "chat-250": self._chat_as_token_ids,
            "reason-real": lambda: self._replayed("reasoning_samples.jsonl"),
            "reason-real-3k": lambda: self._replayed("reasoning_samples.jsonl", most_tokens=3000),
            "judge-real": lambda: self._replayed("judge_verdicts.jsonl"),
            "warm-up": lambda: [
                item._replace(samples=1 + number % 2)
                for number, item in enumerate(self._behind_one_prefix(150, 700, range(5, 200), 12))
            ],
            "ten": lambda: self.get("short@10"),
        }
        return makers[name]()[: int(rows) if rows else None]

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
        return [Item(self._text(rng, prompt), answer) for prompt, answer in self._trace()[: self._count(1000)]]

    def _trace(self) -> list[tuple[int, int]]:
        with (self._data / "azure_llm_2023_conv.csv").open() as file:
            return [(min(6000, int(row["ContextTokens"])), int(row["GeneratedTokens"])) for row in csv.DictReader(file)]

    def _long(self, count: int) -> list[Item]:
        """Short questions with long answers, as in reasoning."""
        rng = random.Random(4)
        return [Item(item.prompt, rng.randrange(1000, 4000)) for item in self._short(count, 0)]

    def _judge(self) -> list[Item]:
        """One rubric, and then each row's own answer to be judged."""
        rng = random.Random(6)
        rubric = self._text(rng, 2000)
        return [Item(f"{rubric}\n\n{self._text(rng, rng.randrange(150, 450))}", 200) for _ in range(self._count(2000))]

    def _samples(self) -> list[Item]:
        """Sixteen samples of each long prompt."""
        rng = random.Random(7)
        return [Item(self._text(rng, 4000), 400, samples=16) for _ in range(self._count(64))]

    def _reason(self) -> list[Item]:
        """Eight long samples of each question, whose lengths nobody knows beforehand."""
        questions = self._short(40, 0)
        return [Item(item.prompt, 4096, 8, _ends_by_chance(1700, seed)) for seed, item in enumerate(questions)]

    def _turns(self) -> list[Item]:
        """Conversations of six turns, each on a document of its own. The documents do not all fit in the cache."""
        rng = random.Random(9)
        return [
            Item(self._text(rng, 3060), 100, later_turns=tuple(self._text(rng, 60) for _ in range(5)))
            for _ in range(self._count(300))
        ]

    def _best_of_eight(self) -> list[Item]:
        """Eight samples of each question, and then a verdict on each sample."""
        rubric = self._text(random.Random(10), 2000)
        return [Item(item.prompt, 300, 8, rubric=rubric) for item in self._short(250, 0)]

    def _questions_with_choices(self, choices: Callable[[random.Random], Sequence[str]]) -> list[Item]:
        """Questions of 1,000 tokens that share nothing, with four choices each."""
        rng = random.Random(11)
        return [Item(self._text(rng, 1000), 0, choices=tuple(choices(rng))) for _ in range(self._count(2000))]

    def _uncapped(self) -> list[Item]:
        """Answers with no `max_tokens`, of which the cache holds only a part at a time."""
        rng = random.Random(8)
        return [Item(self._text(rng, 500), None, 4, _ends_by_chance(400, seed)) for seed in range(self._count(400))]

    def _mixed(self) -> list[Item]:
        """Chats under 100 system prompts, of which a few are common and most are rare. All lengths have long tails."""
        rng = random.Random(18)
        systems = [self._text(rng, _long_tailed(rng, 800, 4000)) for _ in range(self._count(100))]
        chosen = rng.choices(systems, [1 / rank for rank in range(1, len(systems) + 1)], k=self._count(1500))
        chats = [_chat(system, self._text(rng, _long_tailed(rng, 100, 2000))) for system in chosen]
        return [Item(chat, _long_tailed(rng, 50, 400)) for chat in chats]

    def _with_a_schema(self) -> list[Item]:
        """Five fields for each question. The last turn is an example, which is also the simulated engine's answer."""
        rng = random.Random(19)
        system, example = self._text(rng, 300), json.dumps({name: values[0] for name, values in FIELDS.items()})
        return [Item(_chat(system, item.text, example), 500, schema=SCHEMA) for item in self._short(3000, 0)]

    def _questions_on_images(self) -> list[Item]:
        """Two questions on each of 200 images, shuffled."""
        rng = random.Random(20)
        images = [{"type": "image_url", "image_url": {"url": _new_image()}} for _ in range(self._count(200))] * 2
        rng.shuffle(images)
        contents = [[image, {"type": "text", "text": rng.choice(self._questions)}] for image in images]
        return [Item([{"role": "user", "content": content}], 32) for content in contents]

    def _passages(self) -> list[Item]:
        rng = random.Random(21)
        texts = (self._text(rng, _long_tailed(rng, 120, 500)) for _ in range(self._count(20_000)))
        return [Item(text, 0, is_embedded=True) for text in texts]

    # The rest are smaller, so that one turn on a GPU can take several models. They are given as token ids.

    def _behind_one_prefix(self, count: int, shared: int, own: range, answer: int) -> list[Item]:
        rng = random.Random(12)
        prefix = _ids(rng, shared)
        return [
            Item(prefix + _ids(rng, rng.choice(own)), answer, shared_tokens=shared) for _ in range(self._count(count))
        ]

    def _questions_on_documents(self, count: int, lengths: range, questions: int) -> list[Item]:
        """So many questions on each document, shuffled."""
        rng = random.Random(13)
        texts = [_ids(rng, rng.choice(lengths)) for _ in range(self._count(count))] * questions
        items = [Item(text + _ids(rng, rng.randrange(30, 120)), 48, shared_tokens=len(text)) for text in texts]
        rng.shuffle(items)
        return items

    def _forty_samples(self) -> list[Item]:
        rng = random.Random(14)
        prompts = [_ids(rng, rng.randrange(1000, 1800)) for _ in range(self._count(40))]
        return [Item(prompt, 250, samples=12, shared_tokens=len(prompt) - 1) for prompt in prompts]

    def _reason_with_fixed_lengths(self, mean_tokens: int, most_tokens: int) -> list[Item]:
        """Eight rows for each of 32 short questions."""
        rng = random.Random(15)
        questions = [_ids(rng, 80) for _ in range(self._count(32))]
        return [
            Item(question, min(most_tokens, 100 + int(rng.expovariate(1 / mean_tokens))))
            for question in questions
            for _ in range(8)
        ]

    def _replayed(self, name: str, most_tokens: int | None = None) -> list[Item]:
        """Real answers, which an engine with `enable_trace_replay` gives whatever its weights are."""
        problems = read_problems(self._data / name, Path(self._model, "tokenizer.json"))
        return [
            Item(tuple(prompt), len(sample), params={"trace_decode_token_ids": sample})
            for prompt, samples in problems[: self._count(len(problems))]
            for sample in (whole[:most_tokens] for whole in samples)
        ]

    def _chat_as_token_ids(self) -> list[Item]:
        rng = random.Random(16)
        return [Item(_ids(rng, prompt), answer) for prompt, answer in self._trace()[5000 : 5000 + self._count(250)]]


def in_best_order(items: list[Item]) -> list[Item]:
    """As a careful user would sort them: rows that share a prefix together, and otherwise the longest answers first."""
    if isinstance(items[0].prompt, tuple):
        return sorted(items, key=lambda item: (item.prompt[: item.shared_tokens], -(item.output_tokens or 0)))
    by_text = sorted(items, key=lambda item: item.text)
    shares_prefixes = len({item.text[:300] for item in items}) < len(items)
    return by_text if shares_prefixes else sorted(by_text, key=lambda item: -(item.output_tokens or 0))


def primers_of(items: list[Item]) -> list[list[int]]:
    """Each shared prefix with one more token. An engine that has run these has a state or a window at each branch."""
    prefixes = {item.prompt[: item.shared_tokens] for item in items if item.shared_tokens}
    return [[*prefix, 7] for prefix in sorted(prefixes)]


def steps_of_every_size() -> list[list[Item]]:
    """Calls of one prompt each. The kernels of experts are compiled anew for each size of step, at its first use."""
    rng = random.Random(17)
    sizes = [round(1.3**power) for power in range(8, 35)]
    return [[Item(_ids(rng, length), 1)] for size in sizes for length in (size | 1, size // 16 * 16 + 16)]


def _ids(rng: random.Random, count: int) -> tuple[int, ...]:
    return tuple(rng.choices(range(100, 49_000), k=count))


def _long_tailed(rng: random.Random, median: int, most: int) -> int:
    return min(most, 1 + int(median * rng.lognormvariate(0, 0.8)))


def _chat(system: str, *turns: str) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}, *({"role": "user", "content": turn} for turn in turns)]


def _new_image() -> str:
    """A JPEG of a photograph's size, as a URL. It has no seed, since no salt keeps it out of the caches for images."""
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (80, 60), random.randbytes(80 * 60 * 3)).resize((640, 480)).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _ends_by_chance(mean_tokens: int, number: int) -> dict[str, Any]:
    """Random weights draw every token about as often. The seed gives each system nearly the same lengths."""
    return {"stop_token_ids": list(range(1000, 1000 + round(VOCABULARY / mean_tokens))), "seed": 100 * number}
