"""Compares shared attention with vLLM's on random data, through an engine's own builder and layer.

So the comparison has this rank's head counts, cache layout and types. It also compiles our kernels, before
vLLM captures its CUDA graphs.
"""

import copy
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata

from .backend import SharedAttentionBuilder
from .plan import FEWEST_SHARED_TOKENS, Plan
from .suitability import window_of

_MOST_ROWS, _LONGEST_WINDOW = 40, 4096  # bounds on the size of a step here
_SINK = 9.0  # about as heavy as the heaviest token, so that a sink which counts twice or never shows
_SCORE_SPREAD = 3.0  # attention this peaked depends on a few tokens, so a block that is missed or misread shows


class Step:
    """A step whose rows share one prefix, some of them a second, and some nothing."""

    def __init__(self, rows: int, block_tokens: int, run_tokens: int, prompt_tokens: int, device: torch.device) -> None:
        ids, run_blocks = count(1), run_tokens // block_tokens + 1
        system, *documents = (list(islice(ids, run_blocks + extra)) for extra in (0, 0, 1, 2))
        tables, lengths = [], []
        for row in range(rows):
            shared = [system + documents[row % 3], system + documents[row % 3], system, []][row // 2 % 4]
            own_tokens = prompt_tokens + row * 7 % 50
            tables.append(torch.tensor([*shared, *islice(ids, -(-own_tokens // block_tokens))], dtype=torch.int32))
            lengths.append(len(shared) * block_tokens + own_tokens)
        self.blocks = next(ids)
        starts = torch.tensor([*range(rows), rows - 1 + prompt_tokens], dtype=torch.int32)
        self.metadata = CommonAttentionMetadata(
            query_start_loc=starts.to(device),
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(lengths, dtype=torch.int32, device=device),
            seq_lens_cpu_upper_bound=torch.tensor(lengths),
            num_reqs=rows,
            num_actual_tokens=int(starts[-1]),
            max_query_len=prompt_tokens,
            max_seq_len=max(lengths),
            block_table_tensor=torch.nn.utils.rnn.pad_sequence(tables, batch_first=True).to(device),
            slot_mapping=torch.zeros(int(starts[-1]), dtype=torch.int64, device=device),
        )


def attention_of(layer: Any) -> Any:
    """The layer's implementation. One that has two, for steps with images and without, shares only in the second."""
    return getattr(layer.impl, "causal_impl", layer.impl)


def steps_for(builder: SharedAttentionBuilder, layer: Any) -> list[Step]:
    """A step that decodes, and a larger one that has a prompt too. A window begins within their first prefix."""
    rows = min(_MOST_ROWS, builder.vllm_config.scheduler_config.max_num_seqs)
    window = min(window_of(attention_of(layer)) or 0, _LONGEST_WINDOW)
    run_tokens = max(FEWEST_SHARED_TOKENS, window // 2)
    return [Step(rows, builder.block_size, run_tokens, prompt_tokens, builder.device) for prompt_tokens in (1, 20)]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def largest_error(builder: SharedAttentionBuilder, plan: Plan, layer: Any, steps: list[Step]) -> float:
    """The largest relative difference in a token's output."""
    try:
        return float(torch.stack([_error(builder, plan, layer, step) for step in steps]).max())
    finally:
        builder.use_plan(None)
        builder.always_shares = False


def _error(builder: SharedAttentionBuilder, plan: Plan, layer: Any, step: Step) -> torch.Tensor:
    attention, tokens, device = copy.copy(attention_of(layer)), step.metadata.num_actual_tokens, builder.device
    generator = torch.Generator(device).manual_seed(0)

    def random(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    cache = layer.kv_cache.new_empty_strided((step.blocks, *layer.kv_cache.shape[1:]), layer.kv_cache.stride())
    stored = cache.view(current_platform.fp8_dtype()) if cache.element_size() == 1 else cache
    stored.copy_(random(stored.shape))
    if attention.sinks is not None:
        attention.sinks = torch.full_like(attention.sinks, _SINK)
    query_dtype = stored.dtype if layer.impl.supports_quant_query_input else builder.model_config.dtype
    shape = tokens, attention.num_heads, attention.head_size
    query = (random(shape) * _SCORE_SPREAD / (attention.scale * attention.head_size**0.5)).to(query_dtype)
    scales = {"_q_scale": 0.8, "_k_scale": 1.3, "_v_scale": 0.5}
    scaled_layer = SimpleNamespace(**{name: torch.full_like(getattr(layer, name), x) for name, x in scales.items()})
    vars(scaled_layer).update({f"{name}_float": x for name, x in scales.items()})  # newer versions read these too
    expected, actual = (torch.zeros(shape, dtype=builder.model_config.dtype, device=device) for _ in range(2))

    def attend(metadata: Any, output: torch.Tensor) -> None:
        attention.forward(scaled_layer, query, None, None, cache, metadata, output)

    builder.use_plan(None)
    attend(builder.build(0, step.metadata), expected)
    builder.use_plan(plan, planned_layers=1)
    builder.always_shares = True
    attend(metadata := builder.build(0, step.metadata), actual)
    if builder.use_full_cuda_graph and step.metadata.max_query_len == 1 and tokens <= builder.max_cudagraph_size:
        # As in vLLM, the graph is captured for a step that shares nothing.
        plan.share_nothing(step.metadata.seq_lens)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            attend(metadata, actual)
        actual.zero_()
        builder.build(0, step.metadata)
        graph.replay()
    expected, actual = expected.float().flatten(1), actual.float().flatten(1)
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
