# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""A Gated DeltaNet layer's step for rows with drafts, in place of vLLM's, which reads at a quarter of memory's speed.

A head's state is a large matrix, plus a ring with a key, an update and a decay for each token since that was written.
A step's outputs and updates are linear in the matrix, in the ring's updates and in the step's values. So a small kernel
first finds the weights of those three, and the kernel that reads the matrix has nothing to do but multiply.

Both give each token two lanes: the even one is its query and output, and the odd one its key and update.
They multiply in TF32, which rounds less than the 16 bits of the layer's inputs do.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify

from .draft_count import MOST_DRAFTS

LANES, HISTORY = tl.constexpr(2 * (1 + MOST_DRAFTS)), tl.constexpr(16)
_FEWEST_HEADS = 512  # in all rows. Fewer leave the GPU idle, and a second launch would cost more than it saves.


class Tuning(NamedTuple):
    weighing_warps: int = 1
    value_tile: int = 32
    warps: int = 2


class Step(NamedTuple):
    """The tensors of vLLM's `gdn_replayssm_verify`, in its order."""

    qkv: torch.Tensor
    decay_inputs: torch.Tensor
    beta_inputs: torch.Tensor
    decay_logs: torch.Tensor
    decay_biases: torch.Tensor
    matrices: torch.Tensor
    ring_updates: torch.Tensor
    ring_keys: torch.Tensor
    ring_decays: torch.Tensor
    ring_starts: torch.Tensor
    ring_counts: torch.Tensor
    slots: torch.Tensor  # each row's block in the cache
    row_starts: torch.Tensor
    outputs: torch.Tensor


@triton.jit(do_not_specialize=["slot_stride"])
def weigh(
    matrix_weights,
    ring_weights,
    value_weights,
    qkv,
    decay_inputs,
    beta_inputs,
    decay_logs,
    decay_biases,
    ring_keys,
    ring_decays,  # the logarithm of the decay since the matrix was written
    ring_starts,
    ring_counts,
    slots,
    row_starts,
    scale,
    slot_stride,
    qkv_stride,
    decay_stride,
    beta_stride,
    PAGE: tl.constexpr,  # a block's size, in numbers of 32 bits
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RING: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Each program takes one head of one row. It also adds the step's keys and decays to the ring."""
    program = tl.program_id(0).to(tl.int64)
    row, head = program // HEADS, program % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    first = tl.load(row_starts + row).to(tl.int64)
    count = tl.load(row_starts + row + 1) - first
    page = tl.load(slots + row * slot_stride).to(tl.int64) * PAGE
    if (count <= 0) | (page == 0):  # The row only pads a CUDA graph.
        return
    start, kept = tl.load(ring_starts + page), tl.load(ring_counts + page)
    lanes, ages, columns = tl.arange(0, LANES), tl.arange(0, HISTORY), tl.arange(0, SIZE)
    tokens, is_key = lanes // 2, lanes % 2 == 1
    is_live, is_kept = tokens < count, ages < kept
    ring_keys += page + key_head * RING * SIZE
    ring_decays += page + head * RING

    inputs = qkv + (first + tokens) * qkv_stride + (key_head + is_key * KEY_HEADS) * SIZE
    vectors = tl.load(inputs[:, None] + columns, is_live[:, None], 0).to(tl.float32)
    old_keys = tl.load(ring_keys + ((start + ages) % RING * SIZE)[:, None] + columns, is_kept[:, None], 0)
    old_decays = tl.load(ring_decays + (start + ages) % RING, is_kept, 0)
    decay_so_far = tl.load(ring_decays + (start + kept + RING - 1) % RING, kept > 0, 0)
    beta = tl.sigmoid(tl.load(beta_inputs + (first + tokens) * beta_stride + head, is_live, 0).to(tl.float32))
    rate = tl.load(decay_inputs + (first + tokens) * decay_stride + head, is_live, 0).to(tl.float32)
    rate += tl.load(decay_biases + head).to(tl.float32)
    rate = tl.where(rate <= 20, tl.log(1 + tl.exp(rate)), rate) * tl.exp(tl.load(decay_logs + head).to(tl.float32))
    own_decays = -tl.cumsum(tl.where(is_live & ~is_key, rate, 0), 0)
    decays = decay_so_far + own_decays
    norms = tl.rsqrt(tl.sum(vectors * vectors, 1) + 1e-6)

    places, is_new = (start + kept + tokens) % RING, is_key & is_live
    tl.store(ring_decays + places, tl.where(kept + count > WINDOW, own_decays, decays), is_new)
    if head % (HEADS // KEY_HEADS) == 0:
        tl.store(ring_keys + (places * SIZE)[:, None] + columns, vectors * norms[:, None], is_new[:, None])

    # An output is what its query reads from the state. An update is beta times its value, less what its key reads.
    gains = norms * tl.where(is_key, -beta, scale)
    # Each lane also reads the updates of the step's earlier tokens, and an output that of its own token.
    reads = is_key & (tokens < (tokens + ~is_key)[:, None])
    links = tl.dot(vectors, tl.trans(vectors)) * gains[:, None] * norms
    links = tl.where(reads, links * tl.exp(tl.minimum(decays[:, None] - decays, 0)), 0)
    # No chain of such reads is longer than the step. So the sum of all powers of `links` is this product.
    mixing = (lanes[:, None] == lanes) + links
    for _ in tl.static_range(2):
        links = tl.dot(links, links, input_precision="ieee")
        mixing = tl.dot(mixing, links, mixing, input_precision="ieee")

    from_ring = tl.dot(vectors, tl.trans(old_keys)) * gains[:, None] * tl.exp(decays[:, None] - old_decays)
    from_ring = tl.dot(mixing, tl.where(is_kept, from_ring, 0), input_precision="ieee")
    from_matrix = tl.dot(mixing * (gains * tl.exp(decays)), vectors)
    weights = (program * LANES + lanes)[:, None]
    tl.store(matrix_weights + weights * SIZE + columns, from_matrix, is_live[:, None])
    tl.store(ring_weights + weights * HISTORY + ages, from_ring, is_live[:, None])
    tl.store(value_weights + weights * LANES + lanes, mixing * tl.where(is_key, beta, 0), is_live[:, None])


@triton.jit(do_not_specialize=["slot_stride"])
def multiply(
    outputs,
    matrix_weights,
    ring_weights,
    value_weights,
    values,
    matrices,
    ring_updates,
    ring_keys,
    ring_decays,
    ring_starts,
    ring_counts,
    slots,
    row_starts,
    slot_stride,
    value_stride,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RING: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Each program takes a tile of one head's values. If the ring is full, it folds that into the matrix."""
    program = tl.program_id(0).to(tl.int64) // (SIZE // TILE)
    tile = (tl.program_id(0) % (SIZE // TILE) * TILE + tl.arange(0, TILE))[:, None]
    row, head = program // HEADS, program % HEADS
    first = tl.load(row_starts + row).to(tl.int64)
    count = tl.load(row_starts + row + 1) - first
    page = tl.load(slots + row * slot_stride).to(tl.int64) * PAGE
    lanes, ages, columns = tl.arange(0, LANES), tl.arange(0, HISTORY), tl.arange(0, SIZE)
    tokens, is_key = lanes // 2, lanes % 2 == 1
    is_live = tokens < count
    outputs += ((first + tokens) * HEADS + head) * SIZE + tile
    if (count <= 0) | (page == 0):
        tl.store(outputs, 0.0, is_live & ~is_key)
        return
    matrices += page + head * SIZE * SIZE
    matrix = tl.load(matrices + tile * SIZE + columns)
    weights = program * LANES + lanes
    of_matrix = tl.load(matrix_weights + weights * SIZE + columns[:, None], is_live, 0)
    of_ring = tl.load(ring_weights + weights * HISTORY + ages[:, None], is_live, 0)
    of_values = tl.load(value_weights + weights * LANES + lanes[:, None], is_live, 0)
    new_values = tl.load(values + (first + tokens) * value_stride + head * SIZE + tile, is_live & is_key, 0)
    start, kept = tl.load(ring_starts + page), tl.load(ring_counts + page)
    old_places, is_kept = (start + ages) % RING, ages < kept
    ring_updates += page + head * RING * SIZE + tile
    old_updates = tl.load(ring_updates + old_places * SIZE, is_kept, 0)

    results = tl.dot(matrix, of_matrix)
    results = tl.dot(new_values.to(tl.float32), of_values, results)
    results = tl.dot(old_updates, of_ring, results)
    tl.store(outputs, results, is_live & ~is_key)
    tl.store(ring_updates + (start + kept + tokens) % RING * SIZE, results, is_live & is_key)

    if kept + count > WINDOW:
        ring_decays += page + head * RING
        decay = tl.load(ring_decays + (start + kept - 1) % RING)
        old_updates *= tl.exp(decay - tl.load(ring_decays + old_places, is_kept, 0))
        ring_keys += page + head // (HEADS // KEY_HEADS) * RING * SIZE
        old_keys = tl.load(ring_keys + (old_places * SIZE)[:, None] + columns, is_kept[:, None], 0)
        # The matrix is read again from the GPU's cache, so that the steps that do not fold need fewer registers.
        matrix = tl.load(matrices + tile * SIZE + columns, cache_modifier=".cg")
        tl.store(matrices + tile * SIZE + columns, tl.dot(old_updates, old_keys, matrix * tl.exp(decay)))


def verify(step: Step, *, logical_window: int, scale: float, tuning: Tuning = Tuning()) -> None:  # noqa: B008
    """It leaves the same in the step's tensors as vLLM's `gdn_replayssm_verify` does."""
    (_, key_heads, ring, size), heads, rows = step.ring_keys.shape, step.matrices.shape[1], len(step.row_starts) - 1
    shape = {"PAGE": step.matrices.stride(0), "KEY_HEADS": key_heads, "HEADS": heads, "SIZE": size}
    shape |= {"RING": ring, "WINDOW": logical_window}
    weights = [step.matrices.new_empty(rows, heads, LANES.value, each) for each in (size, HISTORY.value, LANES.value)]
    inputs, decay = (step.qkv, step.decay_inputs, step.beta_inputs), (step.decay_logs, step.decay_biases)
    rings = step.ring_keys, step.ring_decays, step.ring_starts, step.ring_counts, step.slots, step.row_starts
    strides = [each.stride(0) for each in (step.slots, *inputs)]
    weigh[(rows * heads,)](*weights, *inputs, *decay, *rings, scale, *strides, **shape, num_warps=tuning.weighing_warps)
    factors, tile = (step.qkv[:, 2 * key_heads * size :], step.matrices, step.ring_updates), tuning.value_tile
    multiply[(rows * heads * size // tile,)](
        step.outputs, *weights, *factors, *rings, *strides[:2], tile, **shape, num_warps=tuning.warps
    )


def replace_vllms() -> None:
    """Call it before any CUDA graph is captured."""
    qwen_gdn_linear_attn.gdn_replayssm_verify = _verify_if_suited


def _verify_if_suited(*tensors: torch.Tensor, max_query_len: int, **options: Any) -> None:
    step = Step(*tensors)
    is_usual = step.matrices.dtype == torch.float32 and step.matrices.shape[2:] == (128, 128)
    heads = len(step.slots) * step.matrices.shape[1]
    if is_usual and options["logical_window"] <= HISTORY.value and heads >= _FEWEST_HEADS:
        verify(step, **options)
    else:
        gdn_replayssm_verify(*tensors, max_query_len=max_query_len, **options)
