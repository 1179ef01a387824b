# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""The Triton kernels that fill and read the table of `ngram_table.py`.

Each place in a row's text has one key for each of 15 lanes: three scopes times five lengths of context. An entry holds
a stamp, a check of its key and the token that followed, from its highest bits down. So of all that are written to one
cell, the largest is the newest, and the ranks of an engine get the same table in whatever order their programs run.
"""

import triton
import triton.language as tl

# The columns of `rows`, which has a row for each of vLLM's slots. The first three are the scopes' hashes.
OWN, PROMPT, SALT, PROMPT_LENGTH, INDEXED, COLUMNS = map(tl.constexpr, range(6))
LANES, LENGTHS, LONGEST = map(tl.constexpr, (16, 5, 6))
TOKEN_BITS, CHECK_BITS, STAMP_BITS = map(tl.constexpr, (20, 28, 15))
_TOKEN_MASK, _CHECK_MASK = tl.constexpr(2**TOKEN_BITS.value - 1), tl.constexpr(2**CHECK_BITS.value - 1)
_ODD = tl.constexpr(0x2545F4914F6CDD1D)


@triton.jit
def _lanes():
    """Each lane's scope, and its length of context: 1, 2, 3, 4 or 6. The last lane is spare, and has no scope."""
    lane = tl.arange(0, LANES)
    length = lane % LENGTHS + 1
    return lane // LENGTHS, tl.where(length == LENGTHS, LONGEST, length)


@triton.jit
def _mixed(key, value):
    key = (key ^ value.to(tl.int64)) * _ODD
    return key ^ (key >> 31)


@triton.jit
def _cell_and_check(key, CELLS: tl.constexpr):
    key *= _ODD
    return (key >> 8) & (CELLS - 1), (key >> 36) & _CHECK_MASK


@triton.jit(do_not_specialize=["stamp"])
def index_new_tokens(
    table,
    rows,
    slots,
    sampled_counts,
    token_ids,
    token_stride,
    lengths,
    stamp,
    CELLS: tl.constexpr,
    STRIDE: tl.constexpr,
):
    """Each program takes one row from where it had got to. A row that still reads its prompt waits."""
    if tl.load(sampled_counts + tl.program_id(0)) == 0:
        return
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    row, text, stop = rows + slot * COLUMNS, token_ids + slot * token_stride, tl.load(lengths + slot).to(tl.int64)
    scope, length = _lanes()
    first_key = _mixed(tl.load(row + scope, mask=scope <= SALT, other=0), length)
    # A prompt is not what an answer sounds like, so only the rows that have it draft from it.
    first_place = tl.maximum(length, tl.where(scope == PROMPT, 0, tl.load(row + PROMPT_LENGTH)))
    for start in range(tl.load(row + INDEXED), stop, STRIDE):
        place = start + tl.arange(0, STRIDE)[:, None]
        key = first_key[None, :] + tl.zeros([STRIDE, LANES], tl.int64)
        for back in tl.static_range(1, LONGEST + 1):
            before = tl.load(text + place - back, mask=(place >= back) & (place < stop), other=0)
            key = tl.where(back <= length[None, :], _mixed(key, before), key)
        cell, check = _cell_and_check(key, CELLS)
        token = tl.load(text + place, mask=place < stop, other=0).to(tl.int64)
        entry = (((stamp.to(tl.int64) << CHECK_BITS) | check) << TOKEN_BITS) | token
        is_wanted = (scope[None, :] <= SALT) & (place >= first_place[None, :]) & (place < stop)
        tl.atomic_max(table + cell, entry, mask=is_wanted, sem="relaxed")
    tl.debug_barrier()  # Every thread has read where to begin.
    tl.store(row + INDEXED, stop)


@triton.jit
def draft(drafts, table, rows, slots, token_ids, token_stride, lengths, CELLS: tl.constexpr, DRAFTS: tl.constexpr):
    """Each program drafts for one row. The lanes vote for each token, and a longer context has more votes."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    text, stop = token_ids + slot * token_stride, tl.load(lengths + slot)
    scope, length = _lanes()
    first_key = _mixed(tl.load(rows + slot * COLUMNS + scope, mask=scope <= SALT, other=0), length)
    votes = length * length * tl.where(scope == SALT, 7, 10) + tl.where(scope == OWN, 2, 0)
    # The last tokens of the text, with room behind them for the drafts.
    index = tl.arange(0, LANES)
    place = stop - LONGEST + index
    recent = tl.load(text + place, mask=(place >= 0) & (place < stop), other=0).to(tl.int64)
    for number in tl.static_range(DRAFTS):
        key = first_key
        for back in tl.static_range(1, LONGEST + 1):
            before = tl.sum(tl.where(index == LONGEST + number - back, recent, 0))
            key = tl.where(back <= length, _mixed(key, before), key)
        cell, check = _cell_and_check(key, CELLS)
        entry = tl.load(table + cell)
        is_found = (entry > 0) & (((entry >> TOKEN_BITS) & _CHECK_MASK) == check)
        is_found &= (scope <= SALT) & (length <= stop + number)
        token = entry & _TOKEN_MASK
        agrees = is_found[:, None] & is_found[None, :] & (token[:, None] == token[None, :])
        total = tl.sum(tl.where(agrees, votes[None, :], 0), 1).to(tl.int64)
        # With no vote the draft is token 0. It is verified like any other.
        winner = tl.max(tl.where(is_found, (total << TOKEN_BITS) | token, 0)) & _TOKEN_MASK
        tl.store(drafts + tl.program_id(0) * DRAFTS + number, winner)
        recent = tl.where(index == LONGEST + number, winner, recent)
