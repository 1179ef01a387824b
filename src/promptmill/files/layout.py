"""The keys of a job's output rows, which are the same whether a row succeeded or failed."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

_SAMPLE_KEYS = ("reasoning", "tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions")
_POOLING_KEYS = ("embedding", "probs", "score")


@dataclass(frozen=True)
class Layout:
    """Each flag adds the key of its name. A pooling key takes the place of the generated text's keys."""

    source: bool = False
    reasoning: bool = False
    tool_calls: bool = False
    parsed: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False
    completions: bool = False
    embedding: bool = False
    probs: bool = False
    score: bool = False
    openai_batch: bool = False
    embedding_type: str = "float32"  # of its numbers in Parquet

    @cached_property
    def keys(self) -> tuple[str, ...]:
        if self.openai_batch:
            return ("id", "custom_id", "response", "error")
        start = ("index", "source", "input") if self.source else ("index", "input")
        if pooled := [key for key in _POOLING_KEYS if getattr(self, key)]:
            return (*start, *pooled, "prompt_tokens", "error")
        sampled = [key for key in _SAMPLE_KEYS if getattr(self, key)]
        return (*start, "text", *sampled, "finish_reason", "prompt_tokens", "output_tokens", "error")

    @property
    def flags(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is True]

    def widened(self, keys: Collection[str]) -> Self:
        """With a flag set for each of these keys that has one."""
        flags: dict[str, Any] = {field.name: True for field in fields(self) if field.name in keys}
        return replace(self, **flags)

    def fill(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with exactly these keys, in order."""
        return {key: record.get(key) for key in self.keys}
