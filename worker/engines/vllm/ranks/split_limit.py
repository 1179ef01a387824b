"""Keeps FlashAttention 3's scratch memory within what vLLM has left free.

It may split each row's context into parts, and holds every part's result for every token of the step in float32. In a
step too large for a CUDA graph, it chooses the number of parts as if the step had only its longest query. So a full
step of short queries behind a long cached prefix, which is our most common one, asked for gigabytes. vLLM warms up
with no such step, and gives all other memory to the cache.
"""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends import flash_attn

MOST_SPLITS = 32  # as in vLLM's CUDA graphs
_TILE = 128  # FlashAttention takes about so many queries, and so many keys, at a time.
# FlashAttention itself does not split if one query's tiles fill this share of the SMs, or a context has so few tiles.
_BUSY_SHARE, _FEW_TILES = 0.8, 4


def most_splits(step: Any, heads: int, sms: int, full_step_tokens: int) -> int:
    """So many that the parts' results are no larger than one result for a full step."""
    if step.max_query_len * heads / _TILE >= _BUSY_SHARE * sms or step.max_seq_len <= _FEW_TILES * _TILE:
        return 1
    return max(1, min(MOST_SPLITS, int(full_step_tokens // max(1, step.num_actual_tokens))))


class SplitLimitBuilder(flash_attn.FlashAttentionMetadataBuilder):  # type: ignore[misc]
    """Gives a number of splits wherever vLLM would leave it to FlashAttention 3, which it does with a 0."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only FlashAttention 3 is scheduled ahead. vLLM 0.26 lacks the hook, and leaves memory to spare.
        has_hook = hasattr(flash_attn.FlashAttentionMetadataBuilder, "_get_scheduler_metadata")
        self._is_limited = has_hook and self.aot_schedule and not flash_attn.envs.VLLM_BATCH_INVARIANT
        self._sms = current_platform.num_compute_units(self.device.index or 0) if self._is_limited else 0
        self._most_splits = 0

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        """The schedule and the call must be given the same number."""
        if self._is_limited:
            full_step_tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
            self._most_splits = most_splits(common_attn_metadata, self.num_heads_q, self._sms, full_step_tokens)
        metadata = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        metadata.max_num_splits = metadata.max_num_splits or self._most_splits
        return metadata

    def _get_scheduler_metadata(self, *, max_num_splits: int, **step: Any) -> Any:
        return super()._get_scheduler_metadata(max_num_splits=max_num_splits or self._most_splits, **step)


class SplitLimitBackend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    """vLLM's FlashAttention backend in all else."""

    @staticmethod
    def get_builder_cls() -> type[SplitLimitBuilder]:
        """The class that prepares each step."""
        return SplitLimitBuilder
