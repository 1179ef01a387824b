"""Runs the kernels in Triton's interpreter on a CPU, and prints their largest error against plain attention.

It is a script, because TRITON_INTERPRET must be set before Triton is imported.
"""

import sys
from itertools import count, islice

import torch

from promptmill.worker.engines.vllm.shared_attention.line import Layer, Shape, Tuning
from promptmill.worker.engines.vllm.shared_attention.plan import Plan

BLOCK_TOKENS, HEAD_SIZE, SCALE = 32, 16, 0.6


def plain(query, keys, values, blocks, tokens, window, soft_cap):
    """One token's attention, and its log-sum-exp."""
    heads_per_kv, seen = len(query) // keys.shape[2], slice(max(0, tokens - (window or tokens)), tokens)
    k, v = (half[blocks].flatten(0, 1)[seen].repeat_interleave(heads_per_kv, 1) for half in (keys, values))
    scores = torch.einsum("hd,thd->ht", query, k) * SCALE
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    return torch.einsum("ht,thd->hd", scores.softmax(1), v), scores.logsumexp(1)


def main(heads, kv_heads, window, soft_cap):
    torch.manual_seed(0)
    ids = count(1)
    system, first, second = (list(islice(ids, blocks)) for blocks in (9, 4, 5))
    shared = [system + first, [], system + second, system + first, system, system + second, system + first] * 2
    own_tokens = [3 + row * 37 % 150 for row in range(len(shared))]
    rows = [[*blocks, *islice(ids, own // BLOCK_TOKENS + 1)] for blocks, own in zip(shared, own_tokens, strict=True)]
    rows = [torch.tensor(row, dtype=torch.int32) for row in rows]
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(blocks) * BLOCK_TOKENS + own for blocks, own in zip(shared, own_tokens, strict=True)])
    # vLLM frees the blocks that a window has left, and block 0 stands for whatever they hold by now.
    for row, length in enumerate(lengths if window else ()):
        table[row, : max(0, length - window - 2 * (row == 3)) // BLOCK_TOKENS] = 0
    # The fourth row reads three tokens of a prompt, so the later rows' tokens are not at their rows' numbers.
    starts = torch.tensor([row + 2 * (row > 3) for row in range(len(rows) + 1)])
    keys, values = torch.randn(next(ids), BLOCK_TOKENS, kv_heads, 2 * HEAD_SIZE).split(HEAD_SIZE, -1)
    keys[0] = values[0] = torch.nan
    query = torch.randn(starts[-1], heads, HEAD_SIZE)
    q_scale, k_scale, v_scale = scales = [torch.rand(kv_heads) + 0.5 for _ in range(3)]
    scaled = query * q_scale.repeat_interleave(heads // kv_heads)[:, None]
    scaled_cache = keys * k_scale[:, None], values * v_scale[:, None]

    shape = Shape(
        heads, kv_heads, HEAD_SIZE, BLOCK_TOKENS, len(keys), len(rows) + 3, table.shape[1] + 2, window or None
    )
    plan = Plan(shape, Tuning(tile_queries=16), Tuning(16, 64, programs_per_sm=3), 5, query)
    layer, options = Layer(table, query, keys, values, SCALE, soft_cap, scales), (window, soft_cap)
    saved = plan.share(table, lengths, starts)
    output, expected = torch.zeros_like(query), torch.zeros_like(query)
    lse, whole_lse = torch.zeros(2, heads, len(query))
    own_table, tokens = plan.own_blocks(table), starts[1:] - 1
    for row, token in enumerate(tokens):
        output[token], lse[:, token] = plain(
            scaled[token], *scaled_cache, own_table[row], plan.own_lengths[row], *options
        )
        expected[token], whole_lse[:, token] = plain(scaled[token], *scaled_cache, table[row], lengths[row], *options)
    plan.add_shared(layer, len(rows), output, lse)
    # A CUDA graph runs the kernels in a step that shares nothing too, and then they must change nothing.
    plan.share_nothing(lengths)
    plan.add_shared(layer, len(rows), output, lse)
    differences = [output - expected]

    # The same rows only decode, in a step that two rows with no query pad. It runs with sinks, and then unshared.
    table, lengths = torch.cat([table, table[:2]]), torch.cat([lengths, lengths[:2]])
    starts = torch.arange(len(table) + 1).clamp(max=len(rows))
    layer = layer._replace(table=table, query=query[tokens])
    for sinks in torch.rand(heads) * 8, None:
        plan.share_nothing(lengths) if sinks is None else plan.share(table, lengths, starts)
        plan.plan_own_blocks(lengths, starts, only_decodes=True)
        output = torch.full_like(layer.query, torch.nan)
        plan.attend_to_all(layer, len(table), output, sinks)
        beside_sinks = 1 if sinks is None else torch.sigmoid(whole_lse.T[tokens] - sinks)[:, :, None]
        differences.append(output - expected[tokens] * beside_sinks)
    print(int(saved), float(torch.cat(differences).abs().max()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
