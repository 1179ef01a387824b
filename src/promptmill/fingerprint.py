"""A model's fingerprint: the one table of the fields that change an answer, and of when each must be the same."""

from collections.abc import Mapping
from enum import Flag
from typing import Any

# RESUME: a run goes on only with the value that it began with.
# JOIN: a worker joins a pool only with the value that the other workers of its model have.
# REUSE: an answer that was kept stands in for a new one only if it was made with the same value.
Purpose = Flag("Purpose", "RESUME JOIN REUSE")
RESUME, JOIN, REUSE = Purpose
_ALWAYS = RESUME | JOIN | REUSE

# Each field has its purposes and its default. It is named as on vLLM's command line, and that name is stored.
FIELDS: dict[str, tuple[Purpose, Any]] = {
    "engine": (_ALWAYS, "vllm"),
    "weights": (_ALWAYS, None),  # Only a worker knows their digest, so on a resume the broker compares it.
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
    "model-config": (REUSE, None),  # A digest of config.json, which only a worker reads.
    # A run may need other values of these to go on with other hardware, or to mend its failed rows.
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
