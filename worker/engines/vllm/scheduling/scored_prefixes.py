"""Lets a request for `prompt_logprobs` read its context from the prefix cache, but never the tokens that it scores.

vLLM does this by itself from 0.35, with `prompt_logprob_start`. For the versions before, our scheduler calls this.
"""

from typing import Any

CONTEXT_TOKENS = "promptmill_context_tokens"  # among a request's `extra_args`


class _Shortened:
    """A request that seems to end with its context. vLLM always computes a request's last token."""

    def __init__(self, request: Any, tokens: int) -> None:
        self._request, self.num_tokens = request, min(tokens, request.num_tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def limit_cache_hits(cache_manager: Any) -> None:
    """From now on, this manager heeds `CONTEXT_TOKENS`."""
    find = cache_manager.get_computed_blocks

    def get_computed_blocks(request: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = _context_tokens(request)
        return find(_Shortened(request, tokens) if tokens else request, *args, **kwargs)

    cache_manager.get_computed_blocks = get_computed_blocks


def most_cached_tokens(request: Any) -> int:
    """How many of its tokens a request may take from the cache."""
    if hasattr(request, "get_max_cache_hit_length"):
        return int(request.get_max_cache_hit_length())
    if request.skip_reading_prefix_cache:
        return 0
    return int(min(_context_tokens(request) or request.num_tokens, request.num_tokens) - 1)


def take_at_most(request: Any, cached_tokens: int) -> None:
    """From now on, the request takes no more from the cache. Where vLLM has no such limit, it takes nothing."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = cached_tokens
    else:
        request.skip_reading_prefix_cache = True


def _context_tokens(request: Any) -> int:
    tokens = (request.sampling_params.extra_args or {}).get(CONTEXT_TOKENS)
    return max(tokens, 0) if isinstance(tokens, int) else 0
