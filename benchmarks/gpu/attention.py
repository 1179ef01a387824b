"""One layer's attention in a CUDA graph, with the heads of an 8B model: vLLM's kernel beside shared attention."""

import argparse
from itertools import islice
from typing import Any

import torch
from triton.testing import do_bench_cudagraph
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from promptmill.worker.engines.vllm.shared_attention.plan import Plan, Shape, Tuning

SHAPE = Shape(32, 8, head_size=128, block_tokens=16, cache_blocks=40_000, most_rows=1024, most_row_blocks=512)
# Tokens that all rows share, groups, rows in each, tokens that a group shares, and a row's own tokens.
STEPS = {
    "judge": (2000, 768, 1, 0, 400),
    "samples": (0, 39, 16, 4000, 200),
    "docs": (0, 100, 6, 3008, 90),
    "docs-chat": (2000, 100, 6, 3008, 90),
    "pairs": (0, 128, 2, 1008, 200),
    "one-group": (0, 1, 16, 4000, 100),
    "unshared": (0, 300, 1, 0, 1300),
    "unshared-few": (0, 32, 1, 0, 3000),
}


def block_table(for_all: int, groups: int, size: int, for_a_group: int, own: int) -> torch.Tensor:
    ids = iter(torch.randperm(SHAPE.cache_blocks).tolist())

    def blocks(tokens: int) -> list[int]:
        return list(islice(ids, -(-tokens // SHAPE.block_tokens)))

    system = blocks(for_all)
    prefixes = [system + blocks(for_a_group) for _ in range(groups)]
    return torch.tensor([prefix + blocks(own) for prefix in prefixes for _ in range(size)], dtype=torch.int32).cuda()


def compare(cache: torch.Tensor, plan: Plan, step: tuple[int, int, int, int, int]) -> str:
    table, (keys, values) = block_table(*step), cache.split(SHAPE.head_size, -1)
    rows, tokens = len(table), step[0] + step[3] + step[4]
    lengths = torch.full((rows,), tokens, dtype=torch.int32, device="cuda")
    starts = torch.arange(rows + 1, dtype=torch.int32, device="cuda")
    query = 3 * torch.randn(rows, SHAPE.heads, SHAPE.head_size, dtype=cache.dtype, device="cuda")
    expected, actual = torch.empty_like(query), torch.empty_like(query)

    def flash_attention(table: torch.Tensor, lengths: torch.Tensor, output: torch.Tensor) -> Any:
        """The call that vLLM captures."""
        both = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "max_seqlen_k": tokens, "causal": True, "num_splits": 32}
        heads = {"num_heads_q": SHAPE.heads, "num_heads_kv": SHAPE.kv_heads, "headdim": SHAPE.head_size}
        schedule = get_scheduler_metadata(rows, cache_seqlens=lengths, page_size=SHAPE.block_tokens, **heads, **both)
        paging = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": schedule}
        return lambda: flash_attn_varlen_func(
            query, keys, values, out=output, fa_version=3, return_softmax_lse=True, **paging, **both
        )

    plan.share(table, lengths, starts)
    own_attention = flash_attention(plan.own_table[:rows], plan.own_lengths[:rows], actual)

    def shared() -> None:
        plan.attend(table, query, keys, values, SHAPE.head_size**-0.5, None)
        plan.merge(rows, actual, own_attention()[1])

    calls = own_attention, flash_attention(table, lengths, expected), shared
    own_us, plain_us, shared_us = (1000 * do_bench_cudagraph(call, rep=8) for call in calls)
    error = (actual - expected).float().norm() / expected.float().norm()
    return f"{plain_us:.1f} | {shared_us:.1f} | {own_us:.1f} | {plain_us / shared_us:.2f}x | {error:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tunings", nargs="*", default=[""], metavar=",".join(Tuning._fields).upper())
    size = SHAPE.cache_blocks, SHAPE.block_tokens, SHAPE.kv_heads, 2 * SHAPE.head_size
    cache = torch.randn(size, dtype=torch.bfloat16, device="cuda")
    sms = torch.cuda.get_device_properties().multi_processor_count
    for numbers in parser.parse_args().tunings:
        tuning = Tuning(*map(int, filter(None, numbers.split(","))))
        plan = Plan(SHAPE, tuning, sms, cache.dtype, cache.device)
        print(f"{tuning}\n| Step | vLLM, µs | Shared, µs | Own blocks alone, µs | Speed | Error |\n{'|---' * 6}|")
        for name, step in STEPS.items():
            print(f"| {name} | {compare(cache, plan, step)} |", flush=True)


if __name__ == "__main__":
    main()
