"""One layer's attention in a CUDA graph: vLLM's kernel beside shared attention."""

import argparse
from itertools import islice, product
from typing import Any

import torch
from triton.testing import do_bench_cudagraph
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from promptmill.worker.engines.vllm.shared_attention.line import Layer, Shape, Tuning
from promptmill.worker.engines.vllm.shared_attention.plan import OWN_TUNINGS, Plan, tuning_for

_ROOM = {"cache_blocks": 10_000, "most_rows": 1024, "most_row_blocks": 128}
# The layers of the models in `shapes.py`.
LAYERS = {
    "dense": Shape(32, 8, head_size=128, block_tokens=64, **_ROOM),
    "window": Shape(16, 8, head_size=256, block_tokens=64, **_ROOM, window=1024),
    "window-full": Shape(16, 8, head_size=256, block_tokens=64, **_ROOM),
    "hybrid": Shape(16, 4, head_size=256, block_tokens=64, **_ROOM),
    "experts": Shape(32, 4, head_size=128, block_tokens=64, **_ROOM),
    "sinks-full": Shape(64, 8, head_size=64, block_tokens=64, **_ROOM),
}
# Tokens that all rows share, groups, rows in each, tokens that a group shares, and a row's own tokens.
STEPS = {
    "judge": (1984, 768, 1, 0, 400),
    "samples": (0, 39, 16, 3968, 200),
    "short-samples": (0, 40, 12, 1344, 180),
    "docs": (0, 100, 6, 3008, 90),
    "docs-chat": (1984, 100, 6, 3008, 90),
    "pairs": (0, 128, 2, 1024, 200),
    "one-group": (0, 1, 16, 3968, 100),
    "unshared-short": (0, 768, 1, 0, 130),
    "unshared": (0, 300, 1, 0, 1300),
    "unshared-few": (0, 32, 1, 0, 3000),
}


def block_table(shape: Shape, for_all: int, groups: int, size: int, for_a_group: int, own: int) -> torch.Tensor:
    ids = iter(torch.randperm(shape.cache_blocks).tolist())

    def blocks(tokens: int) -> list[int]:
        return list(islice(ids, -(-tokens // shape.block_tokens)))

    system = blocks(for_all)
    prefixes = [system + blocks(for_a_group) for _ in range(groups)]
    return torch.tensor([prefix + blocks(own) for prefix in prefixes for _ in range(size)], dtype=torch.int32).cuda()


def compare(cache: torch.Tensor, plan: Plan, step: tuple[int, int, int, int, int]) -> str:
    shape = plan.shape
    table, (keys, values) = block_table(shape, *step), cache.split(shape.head_size, -1)
    rows, tokens = len(table), step[0] + step[3] + step[4]
    lengths = torch.full((rows,), tokens, dtype=torch.int32, device="cuda")
    starts = torch.arange(rows + 1, dtype=torch.int32, device="cuda")
    query = 3 * torch.randn(rows, shape.heads, shape.head_size, dtype=cache.dtype, device="cuda")
    expected, actual = torch.empty_like(query), torch.empty_like(query)

    def flash_attention(table: torch.Tensor, lengths: torch.Tensor, output: torch.Tensor) -> Any:
        """The call that vLLM captures."""
        both = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "max_seqlen_k": tokens, "causal": True, "num_splits": 32}
        both["window_size"] = (shape.window - 1, 0) if shape.window else (-1, -1)
        heads = {"num_heads_q": shape.heads, "num_heads_kv": shape.kv_heads, "headdim": shape.head_size}
        schedule = get_scheduler_metadata(rows, cache_seqlens=lengths, page_size=shape.block_tokens, **heads, **both)
        paging = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": schedule}
        return lambda: flash_attn_varlen_func(
            query, keys, values, out=output, fa_version=3, return_softmax_lse=True, **paging, **both
        )

    plan.share(table, lengths, starts)
    plan.plan_own_blocks(lengths, starts, only_decodes=True)
    own_attention = flash_attention(plan.own_blocks(table), plan.own_lengths[:rows], actual)
    layer = Layer(table, query, keys, values, shape.head_size**-0.5)
    calls = (
        flash_attention(table, lengths, expected),
        lambda: plan.add_shared(layer, rows, actual, own_attention()[1]),
        lambda: plan.attend_to_all(layer, rows, actual, None),
    )
    plain_us, partly_us, wholly_us = (1000 * do_bench_cudagraph(call, rep=8) for call in calls)
    error = (actual - expected).float().norm() / expected.float().norm()
    return f"{plain_us:.1f} | {partly_us:.1f} | {wholly_us:.1f} | {plain_us / wholly_us:.2f}x | {error:.4f}"


def tuning_of(numbers: str) -> Tuning:
    return Tuning(*map(int, numbers.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", choices=LAYERS, default="dense")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    for name in ("--shared", "--own"):
        parser.add_argument(name, nargs="+", type=tuning_of, default=[None], metavar=",".join(Tuning._fields).upper())
    arguments = parser.parse_args()
    shape = LAYERS[arguments.layer]
    size = shape.cache_blocks, shape.block_tokens, shape.kv_heads, 2 * shape.head_size
    cache = torch.randn(size, dtype=torch.bfloat16, device="cuda")
    sms = torch.cuda.get_device_properties().multi_processor_count
    for shared, own in product(arguments.shared, arguments.own):
        tunings = shared or tuning_for(shape.head_size), own or OWN_TUNINGS[shape.head_size]
        plan = Plan(shape, *tunings, sms, cache)
        print(*tunings, "| Step | vLLM, µs | Ours for shared blocks | Ours for all | Speed | Error |", sep="\n")
        print("|---" * 6 + "|")
        for name in arguments.steps:
            print(f"| {name} | {compare(cache, plan, STEPS[name])} |", flush=True)


if __name__ == "__main__":
    main()
