"""When engines start without compiling the model: for a small job, the first time that a configuration runs.

Compiling takes half a minute or more, and then makes each step a little faster. Its result is cached, so a second
start of the same configuration always compiles: whoever has come back twice will probably come back again.
"""

import contextlib
import os
from pathlib import Path

from .settings import Settings
from .vllm_environment import cache_file

# An 8B model on an H100 needs one to three minutes for these, which is too short for compiling to pay.
SMALL_JOB_TOKENS = 2_000_000


def suits(settings: Settings, gpu_groups: list[list[str]]) -> bool:
    """Whether these engines should skip compiling. On a CPU they never compile."""
    if settings.engine != "vllm" or settings.job_tokens is None or not gpu_groups[0]:
        return False
    if settings.keep_warm:  # The next job on these engines may be a large one.
        return False
    return settings.job_tokens <= SMALL_JOB_TOKENS * len(gpu_groups) and not os.access(_mark(settings), os.F_OK)


def note_start(settings: Settings) -> None:
    """Remember that this configuration has started. Where that cannot be written, nothing can be cached either."""
    with contextlib.suppress(OSError):
        _mark(settings).parent.mkdir(parents=True, exist_ok=True)
        _mark(settings).touch()


def _mark(settings: Settings) -> Path:
    spec = settings.engine_spec()
    return cache_file("promptmill_starts", spec.model, spec.options.words, spec.options.keywords, spec.parallel_sizes)
