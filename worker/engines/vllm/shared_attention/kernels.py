# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""The Triton kernels: attention along a line of work, the line of the rows' own tokens, and the merge of the parts.

They read their work from tensors, which `grouping.Tiles` describes. So a CUDA graph that holds them serves
any grouping, and an empty line takes almost no time.

A part's result for a position is kept in the slot `position + part * TILE_ROWS`. No two results meet there,
because going along the line either moves to later positions or to a later part.
"""

import triton
import triton.language as tl

# The columns of `tiles`, which has a row for each position.
# TOKEN is the row's place among the step's queries. FIRST_KEY is the first token that it attends to in this tile.
# The tile reads the leader's tokens from START up to STOP. LENGTH and END are in the line's units.
LEADER, TOKEN, FIRST_KEY, START, STOP, LENGTH, END, SIZE, COLUMNS = map(tl.constexpr, range(9))
# Below any score. It is finite, so that a row whose window misses a whole part gets weights of 0, and not NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["table_stride"])
def attend_along_line(
    line,  # the line's length, a part's length, and then each part's first position
    tiles,
    partial_output,
    partial_lse,
    table,
    query,
    keys,
    values,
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
    UNIT_TOKENS: tl.constexpr,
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
        line_to_token = tl.load(tile + START) - (end - tl.load(tile + LENGTH)) * UNIT_TOKENS
        first_token = at * UNIT_TOKENS + line_to_token
        stop_token = tl.minimum(until * UNIT_TOKENS + line_to_token, tl.load(tile + STOP))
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


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["lengths", "query_starts"])
def lay_out_own_tokens(
    line,
    tiles,
    lengths,
    own_lengths,
    query_starts,
    rows,
    PADDED_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    UNIT_TOKENS: tl.constexpr,
    FEWEST_PART_UNITS: tl.constexpr,
):
    """Each row is a tile of its own. One program finds where one part begins, and the first also writes the tiles."""
    part, row = tl.program_id(0), tl.arange(0, PADDED_ROWS)
    is_row = row < rows
    token = tl.load(query_starts + row, mask=is_row, other=0)
    # The rows that pad a step to the size of a CUDA graph have no query.
    has_query = tl.load(query_starts + row + 1, mask=is_row, other=0) > token
    stop = tl.load(lengths + row, mask=has_query, other=0)
    own_tokens = tl.load(own_lengths + row, mask=has_query, other=0)
    if WINDOW is not None:
        own_tokens = tl.minimum(own_tokens, WINDOW)
    length = tl.cdiv(own_tokens, UNIT_TOKENS)
    end, line_length = tl.cumsum(length, 0), tl.sum(length)
    part_length = tl.maximum(tl.cdiv(line_length, tl.num_programs(0)), FEWEST_PART_UNITS)
    tl.store(line + 2 + part, tl.sum((end <= part * part_length).to(tl.int32)))
    if part == 0:
        tl.store(line, line_length)
        tl.store(line + 1, part_length)
        tile = tiles + row * COLUMNS
        tl.store(tile + LEADER, row, mask=is_row)
        tl.store(tile + TOKEN, token, mask=is_row)
        tl.store(tile + FIRST_KEY, stop - own_tokens, mask=is_row)
        tl.store(tile + START, stop - own_tokens, mask=is_row)
        tl.store(tile + STOP, stop, mask=is_row)
        tl.store(tile + LENGTH, length, mask=is_row)
        tl.store(tile + END, end, mask=is_row)
        tl.store(tile + SIZE, 1, mask=is_row)


@triton.jit
def _add_parts(sums, line, tiles, partial_output, partial_lse, position, HEADS: tl.constexpr, TILE_ROWS: tl.constexpr):
    """Add one position's results to a softmax that is under way."""
    weighted, total, largest = sums
    head, channel = tl.arange(0, weighted.shape[0]), tl.arange(0, weighted.shape[1])[None, :]
    is_head, part_length = head < HEADS, tl.load(line + 1)
    end, length = tl.load(tiles + position * COLUMNS + END), tl.load(tiles + position * COLUMNS + LENGTH)
    stop_part = tl.where(length > 0, tl.cdiv(end, part_length), 0)
    for part in range((end - length) // part_length, stop_part):
        slot = (position + part * TILE_ROWS) * HEADS + head
        its_lse = tl.load(partial_lse + slot, mask=is_head, other=0.0)
        its = tl.load(partial_output + slot[:, None] * weighted.shape[1] + channel, is_head[:, None], 0.0)
        new_largest = tl.maximum(largest, its_lse)
        weight, decay = tl.exp(its_lse - new_largest), tl.exp(largest - new_largest)
        weighted = weighted * decay[:, None] + its.to(tl.float32) * weight[:, None]
        total = total * decay + weight
        largest = new_largest
    return weighted, total, largest


@triton.jit(do_not_specialize=["rows", "lse_stride"])
def merge_into_output(
    line,
    tiles,
    partial_output,
    partial_lse,
    own_line,  # These four are None if FlashAttention has put each row's own attention into `output` and `lse`.
    own_tiles,
    own_partial_output,
    own_partial_lse,
    positions,
    output,
    lse,
    sinks,
    rows,
    lse_stride,
    output_stride,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """Each program takes one row."""
    row, is_sharing = tl.program_id(0), tl.load(line) > 0
    head, channel = tl.arange(0, PADDED_HEADS), tl.arange(0, HEAD_SIZE)[None, :]
    is_head = head < HEADS
    if own_line is None:
        if not is_sharing:
            return
        tile = tiles + tl.load(positions + row) * COLUMNS
        last_tile = tiles + tl.load(positions + (LEVELS - 1) * rows + row) * COLUMNS
        length = tl.load(tile + LENGTH) + tl.load(last_tile + LENGTH)
    else:
        tile = own_tiles + row * COLUMNS
        length = tl.load(tile + LENGTH)
    if length == 0:
        return

    token = tl.load(tile + TOKEN).to(tl.int64)
    cells = output + token * output_stride + head[:, None] * HEAD_SIZE + channel
    total = tl.full([PADDED_HEADS], 1.0, tl.float32)
    if own_line is None:
        weighted = tl.load(cells, mask=is_head[:, None], other=0.0).to(tl.float32)
        sums = weighted, total, tl.load(lse + head * lse_stride + token, mask=is_head, other=0.0)
    else:
        # A sink is a key with a value of zero. Without one, the first part outweighs this start entirely.
        largest = tl.full([PADDED_HEADS], LOWEST, tl.float32)
        if sinks is not None:
            largest = tl.load(sinks + head, mask=is_head, other=0.0).to(tl.float32)
        sums = tl.zeros([PADDED_HEADS, HEAD_SIZE], tl.float32), total, largest
        sums = _add_parts(sums, own_line, own_tiles, own_partial_output, own_partial_lse, row, HEADS, 1)
    if is_sharing:
        for level in tl.static_range(LEVELS):
            position = tl.load(positions + level * rows + row)
            sums = _add_parts(sums, line, tiles, partial_output, partial_lse, position, HEADS, TILE_ROWS)
    weighted, total, _ = sums
    tl.store(cells, (weighted / total[:, None]).to(output.dtype.element_ty), mask=is_head[:, None])
