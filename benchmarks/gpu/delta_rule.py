"""One Gated DeltaNet layer's step with drafts, in a CUDA graph: vLLM's kernel beside ours."""

import argparse
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from triton.testing import do_bench_cudagraph
from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify
from vllm.v1.kv_cache_interface import MambaSpec

from promptmill.worker.engines.vllm.speculation import delta_rule

SIZE, WINDOW, MOST_TOKENS = 128, 12, 1 + delta_rule.MOST_DRAFTS
RING = WINDOW + MOST_TOKENS
OPTIONS: dict[str, Any] = {"logical_window": WINDOW, "scale": SIZE**-0.5}


def random_step(counts: list[int], heads: int = 32, device: str = "cuda") -> delta_rule.Step:
    """A step of rows with these counts of tokens and rings of every length. The same each time."""
    torch.manual_seed(0)
    with torch.device(device):
        rows, tokens, key_heads = len(counts), sum(counts), heads // 2
        shapes = (heads, SIZE, SIZE), (heads, RING, SIZE), (key_heads, RING, SIZE), (heads, RING), (2,)
        spec = MambaSpec(block_size=1, shapes=shapes, dtypes=(*[torch.float32] * 4, torch.int32))
        pages = torch.randn(rows + 1, 1, 1, spec.page_size_bytes // 64 * 16 + 16).view(torch.int8)
        matrices, updates, keys, decays, trackers = spec.split_states(pages)
        keys /= keys.norm(dim=-1, keepdim=True)
        trackers[:, 0], trackers[:, 1] = torch.randint(RING, (rows + 1,)), 5 * torch.arange(rows + 1) % (WINDOW + 1)
        decays[:] = (-0.03 * (1 + (torch.arange(RING) - trackers[:, :1]) % RING))[:, None]
        # Keys that are alike make a step's tokens depend on each other.
        width = 2 * (key_heads + heads // 2) * SIZE
        qkv = (torch.randn(tokens, width) + torch.randn(width)).bfloat16()
        gates = torch.randn(tokens, 2 * heads).bfloat16().chunk(2, 1)
        slots, starts = 1 + torch.randperm(rows).int(), torch.tensor([0, *accumulate(counts)]).int()
        layer = torch.linspace(-5, 0, heads), torch.randn(heads)
        outputs = torch.ones(tokens, heads, SIZE).bfloat16()
        rings = updates, keys, decays, *trackers.unbind(1)
        return delta_rule.Step._make([qkv, *gates, *layer, matrices, *rings, slots, starts, outputs])


def largest_error(actual: delta_rule.Step, expected: delta_rule.Step) -> float:
    """Of any row's outputs, matrix or ring, against the size of that."""
    written = "matrices", "ring_updates", "ring_keys", "ring_decays", "outputs"
    pairs = [[getattr(step, name).float().flatten(1) for step in (actual, expected)] for name in written]
    return max(float(((ours - its).norm(dim=1) / (its.norm(dim=1) + 1e-9)).max()) for ours, its in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 64, 192, 448])
    usual = ",".join(map(str, delta_rule.Tuning()))
    parser.add_argument("--tunings", nargs="+", default=[usual], metavar=",".join(delta_rule.Tuning._fields).upper())
    arguments = parser.parse_args()
    print("| Tuning | Rows | Tokens a row | vLLM, µs | Ours | Speed | Error |", "|---" * 7 + "|", sep="\n")
    for numbers in arguments.tunings:
        tuning = delta_rule.Tuning(*map(int, numbers.split(",")))
        for rows, tokens in ((rows, tokens) for rows in arguments.rows for tokens in (1, MOST_TOKENS)):
            expected, actual = (random_step([tokens] * rows) for _ in range(2))
            vllms = partial(gdn_replayssm_verify, *expected, max_query_len=MOST_TOKENS, **OPTIONS)
            ours = partial(delta_rule.verify, actual, tuning=tuning, **OPTIONS)
            vllms(), ours()  # type: ignore[func-returns-value]
            error = largest_error(actual, expected)
            vllms_us, our_us = (1000 * do_bench_cudagraph(call, rep=8) for call in (vllms, ours))
            figures = f"{vllms_us:.0f} | {our_us:.0f} | {vllms_us / our_us:.2f}x | {error:.4f}"
            print(f"| {numbers} | {rows} | {tokens} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
