"""A model's fingerprint: the one table of the fields that change an answer, and of when each must be the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag
from typing import Any

# RESUME: a run goes on only with the value that it began with.
# JOIN: a worker joins a pool only with the value that the other workers of its model have.
# REUSE: an answer that was kept stands in for a new one only if it was made with the same value.
Purpose = Flag("Purpose", "RESUME JOIN REUSE")
RESUME, JOIN, REUSE = Purpose
_ALWAYS = RESUME | JOIN | REUSE

UNSET = "unset"  # what a worker reports for a field that has no value
CHANGED = "changed"  # in place of the digest of weights or of an adapter that changed where no digest could follow
OLD_WEIGHTS = (
    "old-weights"  # beside the fields that a worker reports to its broker: what release 0.2 called its weights
)

# These fields are digests of the model's files. Each has the words by which a refusal names it.
FILE_FIELDS = {
    "tokenizer-files": "the tokenizer",
    "chat-template-files": "the chat template",
    "config-files": "the model's configuration",
    "generation-config-files": "the generation config",
    "processor-files": "the processor's configuration",
    "loaded-files": "the model that vLLM loads for this name",
}
_DIGESTS = {"weights": "the checkpoint", "adapter": "the adapter", "chat-template": "the chat template", **FILE_FIELDS}

# Each field has its purposes and its default. An option is named as on vLLM's command line, and that name is stored.
FIELDS: dict[str, tuple[Purpose, Any]] = {
    "engine": (_ALWAYS, "vllm"),
    "weights": (_ALWAYS, None),  # a digest of their files
    **dict.fromkeys(FILE_FIELDS, (JOIN | REUSE, None)),
    "quantization": (_ALWAYS, None),
    "quantization-config": (_ALWAYS, None),
    "hf-overrides": (_ALWAYS, None),
    "hf-config-path": (_ALWAYS, None),
    "code-revision": (_ALWAYS, None),
    "convert": (_ALWAYS, "auto"),
    "pooler-config": (_ALWAYS, None),
    "tokenizer": (_ALWAYS, None),
    "tokenizer-mode": (_ALWAYS, "auto"),
    "tokenizer-revision": (_ALWAYS, None),
    "chat-template": (_ALWAYS, None),
    "default-chat-template-kwargs": (_ALWAYS, None),
    "generation-config": (_ALWAYS, "auto"),
    "logits-processors": (_ALWAYS, None),
    "logprobs-mode": (_ALWAYS, "raw_logprobs"),
    "reasoning-parser": (_ALWAYS, None),
    "tool-call-parser": (_ALWAYS, None),
    # A worker reports what these lead to, such as the weights and the generation config.
    "revision": (RESUME, None),
    "override-generation-config": (RESUME, None),
    "config": (RESUME, None),
    # A run compares what the engine makes of these, and not how they were given.
    "dtype": (JOIN | REUSE, "auto"),
    "kv-cache-dtype": (JOIN | REUSE, "auto"),
    "runner": (JOIN | REUSE, "auto"),
    "chat-template-content-format": (JOIN | REUSE, "auto"),
    "mm-processor-kwargs": (JOIN | REUSE, None),
    "media-io-kwargs": (JOIN | REUSE, None),
    # These decide which requests can run, and where the context cuts an answer off.
    "max-model-len": (JOIN, None),
    "enable-lora": (JOIN, None),
}


def select(purpose: Purpose, values: Mapping[str, Any]) -> dict[str, Any]:
    """Each field that counts for `purpose`, with its value. That is None if it is missing, empty or the default."""
    return {
        name: None if values.get(name) == default else values.get(name) or None
        for name, (purposes, default) in FIELDS.items()
        if purpose in purposes
    }


@dataclass(frozen=True)
class ModelIdentity:
    """Which model, with which adapter, answers now. It is empty if the adapter cannot be read."""

    # What its answers have as `made_by`. The second is for those that another length of context would change.
    fingerprints: list[str] = field(default_factory=list)
    parts: dict[str, str] = field(default_factory=dict)  # what those are made of: the fields for REUSE, and "adapter"
    old_fingerprints: list[str] = field(default_factory=list)  # what release 0.2 would have put on the same answers
    files_changed_at: float = 0.0  # when its newest local file was written; 0 if all are from the Hub


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A phrase for each part that has changed. A part that either side lacks is unknown, and so matches."""

    def shown(name: str, value: str) -> str:
        default = FIELDS[name][1] if name in FIELDS else None
        return (default or "not given") if value == UNSET else value

    phrases = [
        f"{_DIGESTS[name]} has changed"
        if name in _DIGESTS
        else f"--{name} was {shown(name, before[name])} and is now {shown(name, now[name])}"
        for name in now
        if name in before and before[name] != now[name]
    ]
    return list(dict.fromkeys(phrases))
