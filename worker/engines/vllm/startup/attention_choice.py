"""Whether an engine uses shared attention: asked for in its configuration, and confirmed by its ranks."""

from typing import Any

from vllm.platforms import current_platform

from ... import EngineInfo
from .. import ranks, versions
from ..shared_attention.suitability import VLLMS_RANK, objection_to_config


def choose(config: Any, *, is_wanted: bool) -> str | None:
    """Give the engine our ranks. Returns the reason if they cannot share."""
    objection = objection_to_config(config) if is_wanted else "shared attention was turned off"
    parallel = config.parallel_config
    if objection is None:
        parallel.worker_cls = f"{ranks.__name__}.gpu_rank.SharingGpuRank"
    elif current_platform.is_cuda() and parallel.worker_cls == VLLMS_RANK and versions.leaves_no_memory_spare():
        parallel.worker_cls = f"{ranks.__name__}.gpu_rank.GpuRank"
    return objection


async def confirm(llm: Any, info: EngineInfo) -> None:
    """Record in `info` what the ranks found, once they had loaded the model and run their check."""
    if info.shared_attention_reason is None:
        objections = await llm.collective_rpc("objection_to_shared_attention")
        info.shared_attention_reason = next(filter(None, objections), None)
    info.shared_attention = info.shared_attention_reason is None
    reason = info.shared_attention_reason
    print(f"Using vLLM's attention, because {reason}." if reason else "Using shared attention.")
