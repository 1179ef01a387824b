"""Batch inference on vLLM: any number of prompts on any number of GPUs, and no finished row lost.

These names, `next_token.setup_model` and the command `python -m promptmill.lm_eval` are the public interface.
All else may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    AccessError,
    JobError,
    PoolError,
    PromptmillError,
    RequestError,
    StateError,
    UsageError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from .client.incremental_job import Session
    from .client.job_handles import AsyncJob, Job
    from .client.jobs.outputs import (
        CompletionOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        WeightVersionSpan,
    )
    from .client.jobs.scored_outputs import ChoiceOutput, LikelihoodOutput
    from .client.lora import LoRARequest
    from .clients import AsyncClient, Client
    from .drop_in.llm import LLM, TextPrompt, TokensPrompt
    from .pool import Pool
    from .protocol.params import PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
    from .review.finished_rows import FinishedRows, show
    from .review.output_diff import OutputDiff, diff
    from .run.functions.llm import PipelineLLM
    from .run.result import MapResult

__all__ = [
    "LLM",
    "AccessError",
    "AsyncClient",
    "AsyncJob",
    "ChoiceOutput",
    "Client",
    "CompletionOutput",
    "FinishedRows",
    "Job",
    "JobError",
    "LikelihoodOutput",
    "LoRARequest",
    "Logprob",
    "MapResult",
    "OutputDiff",
    "PipelineLLM",
    "Pool",
    "PoolError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptmillError",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Session",
    "StateError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UsageError",
    "WaitTimeoutError",
    "WeightVersionSpan",
    "diff",
    "show",
]

# Loaded at first use, so that a broker or a worker does not import the client.
_HOMES = (
    "protocol.params",
    "client.jobs.outputs",
    "client.jobs.scored_outputs",
    "client.lora",
    "client.job_handles",
    "client.incremental_job",
    "clients",
    "pool",
    "drop_in.llm",
    "run.result",
    "run.functions.llm",
    "review.finished_rows",
    "review.output_diff",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if found := getattr(importlib.import_module(f".{home}", __name__), name, None):
            return found
    raise AttributeError(f"module 'promptmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
