# mypy: disable-error-code="untyped-decorator, no-untyped-def"
"""Verifies drafts so that they cannot change an answer: each position is sampled as it would be without them.

A draft is accepted if it equals that sample. vLLM's rejection sampling has the same distribution, and accepts as
many. But it draws numbers of its own, so a seeded row's tokens would depend on what was drafted, and so on other rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


@triton.jit
def _keep_while_drafts_match(kept, kept_stride, kept_counts, samples, inputs, row_starts):
    """Each program takes one row. A position's sample counts if the input there was the sample before it."""
    row = tl.program_id(0)
    start, stop = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    tl.store(kept + row * kept_stride, tl.load(samples + start))
    count = 1
    for position in range(start + 1, stop):
        if (count == position - start) & (tl.load(inputs + position) == tl.load(samples + position - 1)):
            tl.store(kept + row * kept_stride + count, tl.load(samples + position))
            count += 1
    tl.store(kept_counts + row, count)


class MatchingVerifier(RejectionSampler):  # type: ignore[misc]
    """It takes the place of vLLM's rejection sampler, whose chunks and logprobs it keeps."""

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: Any,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: Any,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        samples, processed_logits = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
            return_logprobs=self.sampler.get_logprobs_dims(idx_mapping_np) is not None,
        )
        rows = len(idx_mapping)
        kept = samples.new_zeros(rows, self.num_speculative_steps + 1)
        kept_counts = samples.new_empty(rows, dtype=torch.int32)
        _keep_while_drafts_match[(rows,)](
            kept, kept.stride(0), kept_counts, samples, draft_sampled, cu_num_logits, num_warps=1
        )
        if replay := self.sampler.trace_replay_state:
            replay.apply_trace_to_verified(kept, kept_counts, draft_sampled, cu_num_logits, idx_mapping)
        return processed_logits, kept, kept_counts
