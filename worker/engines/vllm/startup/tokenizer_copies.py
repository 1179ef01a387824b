"""vLLM copies the tokenizer for each thread that may use it, before it starts the core. A copy takes up to a second.

Its server has five of them, and `LLM` has two. It makes another whenever all are in use, so two do for a start.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from vllm.renderers import base, hf

AT_THE_START = 2
_COPIER = "maybe_make_thread_pool"


def made_when_needed() -> AbstractContextManager[Any]:
    """Make the engine while this lasts."""
    module = base if hasattr(base, _COPIER) else hf  # The first is its place from 0.35.
    if not (make_copies := getattr(module, _COPIER, None)):
        return nullcontext()
    return patch.object(module, _COPIER, lambda tokenizer, copies: make_copies(tokenizer, min(copies, AT_THE_START)))
