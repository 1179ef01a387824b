"""vLLM's FlashAttention backend, with shared blocks taken out of each row's context.

Until its builder is given a plan, it does exactly what vLLM's own backend does.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends import flash_attn

from ..ranks.split_limit import SplitLimitBuilder
from .line import Layer
from .plan import Plan

FEWEST_ROWS = 8  # smaller steps keep vLLM's own kernels, also in their CUDA graphs
# Grouping takes about a millisecond, so it must save more reads than a GPU does in that time.
WORTHWHILE_BYTES = 6 * 2**30
# While it saves too little, it is tried again only after attention has read this much.
RETRY_BYTES = 600 * 2**30


class SharedAttentionBuilder(SplitLimitBuilder):
    """Describes only the rows' own blocks to FlashAttention. The first builder of a kind of layer plans each step."""

    supports_update_block_table = False
    plan: Plan | None = None
    always_shares = False
    shared_steps = 0

    def use_plan(self, plan: Plan | None, planned_layers: int = 0) -> None:
        """Share from now on, or stop. CUDA graphs keep what was in use when they were captured.

        The builder that makes the plan is told how many layers it does that for.
        """
        self.plan, self._is_planner = plan, planned_layers > 0
        if plan is None:
            return
        size = plan.shape.most_rows, plan.shape.most_row_blocks
        self._own_table = torch.zeros(size, dtype=torch.int32, device=self.device)
        self._token_bytes = max(1, planned_layers * self.kv_cache_spec.page_size_bytes // self.block_size)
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
            width = -(-step.max_seq_len // self.block_size)
            table = step.block_table_tensor[:rows, :width]
            if self._is_planner:
                self._plan_step(plan, table, step)
            self._own_table[:rows, :width] = plan.own_blocks(table)
            step = copy.copy(step)
            step.seq_lens, step.block_table_tensor = plan.own_lengths[:rows], self._own_table[:rows]
        else:
            plan = None
        metadata = super().build(common_prefix_len, step, *args, **kwargs)
        metadata.plan, metadata.whole_table = plan, common_attn_metadata.block_table_tensor
        # A graph is replayed for later steps, which may share something even though this one does not. But unless
        # graphs take any mix of rows, one with several queries a row only ever verifies drafts.
        takes_any_mix = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        metadata.graph_may_share = plan and plan.goes_into_graphs and (step.max_query_len == 1 or takes_any_mix)
        return metadata

    def _plan_step(self, plan: Plan, table: torch.Tensor, step: Any) -> None:
        lengths, query_starts = step.seq_lens[: step.num_reqs], step.query_start_loc[: step.num_reqs + 1]
        # Where an image is attended to in both directions, vLLM goes by the rows' whole lengths.
        may_read_images = step.max_query_len > 1 and any((getattr(step, "mm_req_doc_ranges", None) or {}).values())
        # A row that verifies drafts has several queries, and attends to all of its context itself.
        has_single_queries = step.max_query_len == 1 or (np.diff(step.query_start_loc_cpu.numpy()) == 1).any()
        if has_single_queries and not may_read_images and (self.always_shares or self._is_worth_grouping(step)):
            saved = plan.share(table, lengths, query_starts)
            self._tokens_saved.copy_(saved, non_blocking=True)
        else:
            plan.share_nothing(lengths)
        plan.plan_own_blocks(lengths, query_starts, only_decodes=step.max_query_len == 1)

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
        *args: Any,
        **options: Any,
    ) -> torch.Tensor:
        """As FlashAttention's."""
        step = attn_metadata
        plan: Plan | None = getattr(step, "plan", None)
        if plan is None or not (step.graph_may_share if torch.cuda.is_current_stream_capturing() else plan.is_sharing):
            return super().forward(layer, query, key, value, kv_cache, step, output, *args, **options)
        # vLLM prepares the call as it would for any layer, with its window, its sinks and its scales.
        flash_attention = flash_attn.flash_attn_varlen_func
        flash_attn.flash_attn_varlen_func = partial(_attend_in_parts, plan, step.whole_table, flash_attention)
        try:
            return super().forward(layer, query, key, value, kv_cache, step, output, *args, **options)
        finally:
            flash_attn.flash_attn_varlen_func = flash_attention


def _attend_in_parts(plan: Plan, whole_table: torch.Tensor, flash_attention: Any, **call: Any) -> None:
    """Stands in for one call of FlashAttention. A sink counts once, with the row's own blocks."""
    # vLLM gives these also where they do not apply.
    scales = [call.get(f"{name}_descale") if call[name].element_size() == 1 else None for name in "qkv"]
    layer = Layer(whole_table, call["q"], call["k"], call["v"], call["softmax_scale"], call["softcap"], scales)
    rows = len(call["cu_seqlens_q"]) - 1
    if plan.has_own_blocks:
        plan.attend_to_all(layer, rows, call["out"], call["s_aux"])
    else:
        _, lse = flash_attention(**call, return_softmax_lse=True)
        plan.add_shared(layer, rows, call["out"], lse)


class SharedAttentionBackend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    """Takes FlashAttention's place in vLLM's registry."""

    @staticmethod
    def get_impl_cls() -> type[SharedAttentionImpl]:
        """The class of a layer's attention."""
        return SharedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[SharedAttentionBuilder]:
        """The class that prepares each step."""
        return SharedAttentionBuilder
