"""Spares the cache's bookkeeping for a row that is generating in the middle of a block.

vLLM asks each group of layers, for each row and in each step, whether it needs a block, can free one or has filled one.
That is a third of the scheduler's time, and more than half with the many groups of a hybrid or windowed model.
"""

from typing import Any

# For so many tokens after its prompt or a block has ended, a row still has blocks to free or to give hashes to.
_BUSY_TOKENS = 8


def skip_bookkeeping(cache: Any, block_size: int, lookahead_tokens: int) -> None:
    """Every group's blocks must end at multiples of `block_size`.

    A step may add a few tokens to a row, and a draft head writes `lookahead_tokens` past those.
    """
    busy_tokens = _BUSY_TOKENS + lookahead_tokens
    allocate, cache_blocks = cache.allocate_slots, cache.cache_blocks

    def is_quiet(request: Any, tokens: int) -> bool:
        is_settled = tokens > request.num_prompt_tokens + busy_tokens and not request.num_preemptions
        return bool(is_settled and tokens % block_size > busy_tokens)

    def allocate_slots(request: Any, new_tokens: int, *args: Any, **kwargs: Any) -> Any:
        tokens = request.num_computed_tokens
        if tokens % block_size + new_tokens + lookahead_tokens <= block_size and is_quiet(request, tokens):
            return cache.empty_kv_cache_blocks
        return allocate(request, new_tokens, *args, **kwargs)

    def cache_blocks_unless_quiet(request: Any, tokens: int) -> None:
        if not is_quiet(request, tokens):
            cache_blocks(request, tokens)

    cache.allocate_slots, cache.cache_blocks = allocate_slots, cache_blocks_unless_quiet
