# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""The two Triton kernels: attention to the shared blocks, and its merge with each row's own attention.

Both read their work from tensors, which `grouping.Tiles` describes. So a CUDA graph that holds them serves
any grouping, and they return at once in a step where nothing is shared.

A part's result for a position is kept in the slot `position + part * TILE_ROWS`. No two results meet there,
because going along the line either moves to later positions or to a later part.
"""

import triton
import triton.language as tl

# The columns of `tiles`, which has a row for each position.
# TOKEN is the row's place among the step's queries. FIRST_KEY is the first token that it attends to in this tile.
LEADER, TOKEN, FIRST_KEY, START, LENGTH, END, SIZE, COLUMNS = map(tl.constexpr, range(8))
# Below any score. It is finite, so that a row whose window misses a whole part gets weights of 0, and not NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["table_stride"])
def attend_to_shared_blocks(
    line,  # the line's length, a part's length, and then each part's first position
    tiles,
    table,
    query,
    keys,
    values,
    partial_output,
    partial_lse,
    q_scale,  # for an FP8 cache, these three have a value for each KV head, or are None for 1
    k_scale,
    v_scale,
    softmax_scale,
    table_stride,
    query_stride,
    CACHE_STRIDES: tl.constexpr,  # of a block, a token and a head
    SCALE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    STEP_TOKENS: tl.constexpr,
    SOFT_CAP: tl.constexpr,
):
    """One program takes one KV head through one part of the line."""
    kv_head, part = tl.program_id(0), tl.program_id(1)
    part_length = tl.load(line + 1)
    at = part * part_length
    until = tl.minimum(at + part_length, tl.load(line))
    if at >= until:
        return

    dtype = partial_output.dtype.element_ty
    lane = tl.arange(0, TILE_QUERIES) // HEADS_PER_KV
    head = kv_head * HEADS_PER_KV + tl.arange(0, TILE_QUERIES) % HEADS_PER_KV
    channel = tl.arange(0, HEAD_SIZE)[None, :]
    score_scale, output_scale = softmax_scale * LOG2_E, 1.0
    if q_scale is not None:
        score_scale *= tl.load(q_scale + kv_head * SCALE_STRIDES[0])
    if k_scale is not None:
        score_scale *= tl.load(k_scale + kv_head * SCALE_STRIDES[1])
    if v_scale is not None:
        output_scale = tl.load(v_scale + kv_head * SCALE_STRIDES[2])

    position = tl.load(line + 2 + part)
    while at < until:
        tile = tiles + position * COLUMNS
        end, size = tl.load(tile + END), tl.load(tile + SIZE)
        line_to_column = tl.load(tile + START) - (end - tl.load(tile + LENGTH))
        first_token = (at + line_to_column) * BLOCK_TOKENS
        stop_token = (tl.minimum(end, until) + line_to_column) * BLOCK_TOKENS
        blocks = table + tl.load(tile + LEADER) * table_stride

        is_used = lane < size
        token = tl.load(tile + lane * COLUMNS + TOKEN, mask=is_used, other=0).to(tl.int64)
        first_key = tl.load(tile + lane * COLUMNS + FIRST_KEY, mask=is_used, other=0)
        q = tl.load(query + (token * query_stride + head * HEAD_SIZE)[:, None] + channel).to(dtype)

        largest = tl.full([TILE_QUERIES], LOWEST, tl.float32)
        total = tl.zeros([TILE_QUERIES], tl.float32)
        weighted = tl.zeros([TILE_QUERIES, HEAD_SIZE], tl.float32)
        for step_token in range(first_token, stop_token, STEP_TOKENS):
            wanted = step_token + tl.arange(0, STEP_TOKENS)
            # Past the end it reads the last token again, since other memory may hold NaN.
            read = tl.minimum(wanted, stop_token - 1)
            block = tl.load(blocks + read // BLOCK_TOKENS).to(tl.int64)
            place = block * CACHE_STRIDES[0] + read % BLOCK_TOKENS * CACHE_STRIDES[1] + kv_head * CACHE_STRIDES[2]
            k = tl.load(keys + place[:, None] + channel).to(dtype)
            v = tl.load(values + place[:, None] + channel).to(dtype)

            scores = tl.dot(q, tl.trans(k)) * score_scale
            if SOFT_CAP > 0:
                # This is cap * tanh(scores / cap), for scores in units of log 2.
                scores = SOFT_CAP * LOG2_E * (2 * tl.sigmoid(scores * (2 / (SOFT_CAP * LOG2_E))) - 1)
            is_seen = (wanted[None, :] >= first_key[:, None]) & (wanted[None, :] < stop_token)
            scores = tl.where(is_seen, scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            total = total * decay + tl.sum(weights, 1)
            weighted = tl.dot(weights.to(dtype), v, weighted * decay[:, None])
            largest = new_largest

        total = tl.maximum(total, 1.0)  # It is less only for a row that saw nothing here.
        slot = (position + part * TILE_ROWS + lane) * HEADS + head
        result = (weighted * (output_scale / total)[:, None]).to(dtype)
        tl.store(partial_output + slot[:, None] * HEAD_SIZE + channel, result, mask=is_used[:, None])
        tl.store(partial_lse + slot, (largest + tl.log2(total)) / LOG2_E, mask=is_used)
        position += size
        at = end


@triton.jit(do_not_specialize=["rows", "lse_stride"])
def merge_into_output(
    line,
    tiles,
    positions,
    partial_output,
    partial_lse,
    output,  # on entry, each row's attention to its own blocks
    lse,
    rows,
    lse_stride,
    output_stride,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """The programs take the rows in turn."""
    if tl.load(line) == 0:
        return
    part_length = tl.load(line + 1)
    head, channel = tl.arange(0, PADDED_HEADS), tl.arange(0, HEAD_SIZE)[None, :]
    is_head = head < HEADS
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        first_tile = tiles + tl.load(positions + row) * COLUMNS
        last_tile = tiles + tl.load(positions + (LEVELS - 1) * rows + row) * COLUMNS
        if tl.load(first_tile + LENGTH) + tl.load(last_tile + LENGTH) > 0:
            token = tl.load(first_tile + TOKEN).to(tl.int64)
            cells = output + token * output_stride + head[:, None] * HEAD_SIZE + channel
            weighted = tl.load(cells, mask=is_head[:, None], other=0.0).to(tl.float32)
            largest = tl.load(lse + head * lse_stride + token, mask=is_head, other=0.0)
            total = tl.full([PADDED_HEADS], 1.0, tl.float32)
            for level in tl.static_range(LEVELS):
                position = tl.load(positions + level * rows + row)
                end, length = tl.load(tiles + position * COLUMNS + END), tl.load(tiles + position * COLUMNS + LENGTH)
                stop_part = tl.where(length > 0, tl.cdiv(end, part_length), 0)
                for part in range((end - length) // part_length, stop_part):
                    slot = (position + part * TILE_ROWS) * HEADS + head
                    its_lse = tl.load(partial_lse + slot, mask=is_head, other=0.0)
                    its = tl.load(partial_output + slot[:, None] * HEAD_SIZE + channel, is_head[:, None], 0.0)
                    new_largest = tl.maximum(largest, its_lse)
                    weight, decay = tl.exp(its_lse - new_largest), tl.exp(largest - new_largest)
                    weighted = weighted * decay[:, None] + its.to(tl.float32) * weight[:, None]
                    total = total * decay + weight
                    largest = new_largest
            tl.store(cells, (weighted / total[:, None]).to(output.dtype.element_ty), mask=is_head[:, None])
