"""vLLM's FlashAttention backend, with shared blocks taken out of each row's context.

Until its builder is given a plan, it does exactly what vLLM's own backend does.
"""

import copy
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import flash_attn
from vllm.v1.kv_cache_interface import is_quantized_kv_cache
from vllm.vllm_flash_attn import flash_attn_varlen_func

from .plan import Plan

FEWEST_ROWS = 8  # smaller steps keep vLLM's own kernels, also in their CUDA graphs
# Grouping takes about a millisecond, so it must save more reads than a GPU does in that time.
WORTHWHILE_BYTES = 6 * 2**30
# While it saves too little, it is tried again only after attention has read this much.
RETRY_BYTES = 600 * 2**30


class SharedAttentionBuilder(flash_attn.FlashAttentionMetadataBuilder):  # type: ignore[misc]
    """Plans each step, and describes only the rows' own blocks to FlashAttention."""

    supports_update_block_table = False
    plan: Plan | None = None
    always_shares = False
    shared_steps = 0

    def use_plan(self, plan: Plan | None) -> None:
        """Share from now on, or stop. CUDA graphs keep what was in use when they were captured."""
        self.plan = plan
        self._token_bytes = len(self.layer_names) * self.kv_cache_spec.page_size_bytes // self.block_size
        self._tokens_read = RETRY_BYTES // self._token_bytes
        # The GPU writes here when it gets to a step, so the value is a step or two old. It only affects speed.
        self._tokens_saved = torch.zeros((), dtype=torch.int64, pin_memory=True)
        self.shared_steps = 0

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        """vLLM's cascade is a special case of ours."""
        return self.plan is None and bool(super().use_cascade_attention(*args, **kwargs))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        """The step's metadata, which also carries the plan and the whole block table."""
        plan, step = self.plan, common_attn_metadata
        rows = step.num_reqs
        if plan is not None and rows >= FEWEST_ROWS:
            table = step.block_table_tensor[:rows, : -(-step.max_seq_len // self.block_size)]
            if self.always_shares or self._is_worth_grouping(step):
                saved = plan.share(table, step.seq_lens[:rows], step.query_start_loc[: rows + 1])
                self._tokens_saved.copy_(saved, non_blocking=True)
            else:
                plan.share_nothing(table, step.seq_lens[:rows])
            step = copy.copy(step)
            step.seq_lens, step.block_table_tensor = plan.own_lengths[:rows], plan.own_table[:rows]
        else:
            plan = None
        metadata = super().build(common_prefix_len, step, *args, **kwargs)
        metadata.plan, metadata.whole_table = plan, common_attn_metadata.block_table_tensor
        return metadata

    def _is_worth_grouping(self, step: Any) -> bool:
        if self._tokens_saved.item() * self._token_bytes >= WORTHWHILE_BYTES:
            self.shared_steps += 1
            return True
        self._tokens_read += int(step.seq_lens_cpu_upper_bound.numpy().sum())
        if self._tokens_read * self._token_bytes < RETRY_BYTES:
            return False
        self._tokens_read = 0
        return True


class SharedAttentionImpl(flash_attn.FlashAttentionImpl):  # type: ignore[misc]
    """One layer's attention: to the shared blocks, to each row's own, and the two merged."""

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """As FlashAttention's."""
        step = attn_metadata
        plan: Plan | None = getattr(step, "plan", None)
        # A graph is replayed for later steps, which may share something even though this one does not.
        if plan is None or not (plan.goes_into_graphs if torch.cuda.is_current_stream_capturing() else plan.is_sharing):
            return super().forward(layer, query, key, value, kv_cache, step, output, **options)

        rows, tokens = step.query_start_loc.shape[0] - 1, step.num_actual_tokens
        keys, values = self.keys_and_values(kv_cache)
        scales = None
        if is_quantized_kv_cache(self.kv_cache_dtype):
            own = layer._q_scale, layer._k_scale, layer._v_scale  # noqa: SLF001, as vLLM's own backends read them
            scales = [each.expand(rows, self.num_kv_heads) for each in own]
        plan.attend(step.whole_table, query, keys, values, self.scale, scales)
        _, lse = flash_attn_varlen_func(
            q=query[:tokens],
            k=keys,
            v=values,
            out=output[:tokens],
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            seqused_k=step.seq_lens,
            max_seqlen_k=step.max_seq_len,
            block_table=step.block_table,
            softmax_scale=self.scale,
            causal=True,
            scheduler_metadata=step.scheduler_metadata,
            num_splits=step.max_num_splits,
            fa_version=3,
            return_softmax_lse=True,
            **dict(zip(("q_descale", "k_descale", "v_descale"), scales or (), strict=False)),
        )
        plan.merge(rows, output, lse)
        return output

    def keys_and_values(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of a layer's cache, each with the shape [blocks, tokens, KV heads, head size]."""
        if is_quantized_kv_cache(self.kv_cache_dtype):
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return canonicalize_singleton_dim_strides(keys), canonicalize_singleton_dim_strides(values)


class SharedAttentionBackend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    """Takes FlashAttention's place in vLLM's registry, so it is used only where vLLM would choose that."""

    @staticmethod
    def get_impl_cls() -> type[SharedAttentionImpl]:
        """The class of a layer's attention."""
        return SharedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[SharedAttentionBuilder]:
        """The class that prepares each step."""
        return SharedAttentionBuilder
