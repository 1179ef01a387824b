"""The memory that FlashAttention 3 takes for a full step of short queries behind a cached prefix."""

from types import SimpleNamespace

import pytest

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_TOKENS = 32, 8, 128, 64
STEP_TOKENS, CONTEXT_TOKENS = 16_384, 2048


@pytest.mark.parametrize("query_tokens", [64, 128])
def test_our_limit_on_splits_keeps_it_to_one_copy_of_the_output(query_tokens):
    import torch
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    from promptmill.worker.engines.vllm.ranks.split_limit import most_splits

    rows, blocks = STEP_TOKENS // query_tokens, CONTEXT_TOKENS // BLOCK_TOKENS
    query = torch.randn(STEP_TOKENS, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
    keys, values = query.new_empty(2, blocks, BLOCK_TOKENS, KV_HEADS, HEAD_SIZE).normal_()
    integers = {"dtype": torch.int32, "device": "cuda"}
    call = {"out": torch.empty_like(query), "causal": True, "fa_version": 3}
    call |= {"max_seqlen_q": query_tokens, "cu_seqlens_q": torch.arange(rows + 1, **integers) * query_tokens}
    call |= {"max_seqlen_k": CONTEXT_TOKENS, "seqused_k": torch.full([rows], CONTEXT_TOKENS, **integers)}
    call |= {"block_table": torch.arange(blocks, **integers).repeat(rows, 1)}

    def scratch_bytes(splits):
        torch.cuda.reset_peak_memory_stats()
        flash_attn_varlen_func(query, keys, values, num_splits=splits, **call)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    step = SimpleNamespace(max_query_len=query_tokens, max_seq_len=CONTEXT_TOKENS, num_actual_tokens=STEP_TOKENS)
    sms = torch.cuda.get_device_properties().multi_processor_count
    unlimited, limited = scratch_bytes(0), scratch_bytes(most_splits(step, HEADS, sms, STEP_TOKENS))
    print(
        f"\nQueries of {query_tokens} tokens: {unlimited / 2**20:.0f} MiB, and {limited / 2**20:.0f} MiB with our limit"
    )
    torch.cuda.empty_cache()
    assert limited <= 4 * query.numel() < unlimited / 2
