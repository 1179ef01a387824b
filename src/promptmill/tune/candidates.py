"""The settings that suit a card, a model and its work, with the most promising first."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from promptmill.worker.engines.layer_kinds import names_draft_head
from promptmill.worker.supervision.checkpoint import Checkpoint
from promptmill.worker.supervision.model_needs import ModelNeeds

_FP8_FROM = 8.9  # the compute capability of the first cards that multiply in FP8
_FEWEST_ANSWER_TOKENS = 16
_LEAST_REPEATED = 0.2


class Candidate(NamedTuple):
    """Options to add to the user's own."""

    name: str
    words: tuple[str, ...] = ()
    kind: str = ""  # The best of each kind are then tried together.
    objection: str | None = None  # why it is not tried


@dataclass(frozen=True)
class Facts:
    """What is known once the baseline has run."""

    is_simulated: bool
    gpus: int
    compute_capability: float | None  # None is a card that is not NVIDIA's
    tensor_parallel_size: int
    options: Mapping[str, Any]  # the user's, by their names with dashes
    fingerprint: Mapping[str, str]
    checkpoint: Checkpoint | None
    answer_tokens: float  # on average
    repeated_share: float


def suited_to(facts: Facts, draft: str | None) -> list[Candidate]:
    """List every candidate. Each that does not suit has an objection."""
    candidates = [
        Candidate("FP8 weights", ("--quantization", "fp8"), "weights", _against_fp8(facts, "quantization")),
        Candidate("FP8 cache", ("--kv-cache-dtype", "fp8"), "cache", _against_fp8(facts, "kv-cache-dtype")),
        *_speculations(facts, draft),
        *_parallel_sizes(facts),
    ]
    if facts.is_simulated:
        return [each._replace(objection="the simulated engine has no such setting") for each in candidates]
    return candidates


def _against_fp8(facts: Facts, field: str) -> str | None:
    if (value := facts.fingerprint.get(field, "unset")) != "unset":
        return f"--{field} is {value} already"
    if not facts.gpus:
        return "it needs a GPU"
    if facts.compute_capability and facts.compute_capability < _FP8_FROM:
        return f"it needs a card of compute capability {_FP8_FROM}, and this one has {facts.compute_capability}"
    if field == "kv-cache-dtype" and not facts.answer_tokens:
        return "these rows generate nothing, and so hardly read the cache"
    return None


def _speculations(facts: Facts, draft: str | None) -> Iterator[Candidate]:
    def candidate(name: str, objection: str | None, **config: object) -> Candidate:
        if any(option.startswith("spec") for option in facts.options):
            objection = "your options already speculate"
        elif facts.answer_tokens < _FEWEST_ANSWER_TOKENS:
            objection = f"the answers are too short, at {facts.answer_tokens:.0f} tokens"
        return Candidate(name, ("--speculative-config", json.dumps(config)), "speculation", objection)

    config = facts.checkpoint.config if facts.checkpoint else {}
    has_head = names_draft_head((config | (config.get("text_config") or {})).get)
    yield candidate(
        "Own draft head", None if has_head else "the model has none", method="mtp", num_speculative_tokens=1
    )
    yield candidate("Draft model", None if draft else "no --draft was given", model=draft, num_speculative_tokens=3)
    repeats = f"only {facts.repeated_share:.0%} of the answers' tokens repeat earlier text"
    lookup = {"num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
    yield candidate(
        "N-gram speculation", repeats if facts.repeated_share < _LEAST_REPEATED else None, method="ngram", **lookup
    )


def _parallel_sizes(facts: Facts) -> Iterator[Candidate]:
    """Those next to the one in use. A model that needs more GPUs than a size gives it fails to load."""
    if facts.gpus < 2:
        yield Candidate("Another --tp", objection="it needs several GPUs")
        return
    for size in filter(None, (facts.tensor_parallel_size * 2, facts.tensor_parallel_size // 2)):
        objection = None
        if size > facts.gpus:
            objection = f"there are only {facts.gpus} GPUs"
        elif facts.checkpoint and not ModelNeeds(facts.checkpoint, facts.options).divides_into(size):
            objection = f"the model's heads do not divide by {size}"
        yield Candidate(f"--tp {size}", ("--tp", str(size)), "parallel", objection)
