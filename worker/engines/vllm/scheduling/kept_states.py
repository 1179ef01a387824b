"""Keeps the recurrent states that other rows will start from.

A state exists only where a chunk of a prompt ends. vLLM ends a chunk at a request's `shared_prefix_boundary`, and
keeps the state there. So the first row of a family is led from one branch to the next, while its siblings wait.
"""

from collections.abc import Sequence
from typing import Any

from .branches import WORTH_A_GUESS, Branches


class KeptStates:
    """Places in a prompt are counted in match units, as in `Branches`."""

    def __init__(self, branches: Branches, unit: int, block_size: int, attention_managers: Sequence[Any]) -> None:
        self._branches, self._unit, self._block_size = branches, unit, block_size
        self._attention_managers = attention_managers
        self._guesses: dict[str, set[int]] = {}  # the places that a row stops at although no row waits for them
        self._stops: dict[str, list[int]] = {}  # the numbers of tokens after which it has stopped
        self.coming: set[bytes] = set()  # the prefixes at which the rows of this step will next leave a state

    def name_next_stop(self, request: Any, hashes: Sequence[bytes], computed_tokens: int) -> None:
        """Call it before each chunk of the prompt is cut, since more siblings may have come meanwhile."""
        name, done = request.request_id, computed_tokens // self._unit
        places = self._branches.of_waiting_rows(name, hashes, done)
        if not request.num_computed_tokens:
            self._guesses[name] = self._guess(request, hashes, done, max(places, default=done))
        stop = min((place for place in (*places, *self._guesses.get(name, ())) if place > done), default=0)
        if stop:
            self.coming.add(hashes[stop - 1])
        # vLLM keeps the state at the last place by itself, and often without ending the chunk.
        request.shared_prefix_boundary = stop * self._unit if stop < len(hashes) else 0

    def name_last_block(self, request: Any, cached_tokens: int) -> None:
        """Have the state cached with which an answer has filled a block. The chat's next turn can start from there."""
        block_end = cached_tokens // self._block_size * self._block_size
        request.shared_prefix_boundary = block_end if block_end > request.num_prompt_tokens else 0

    def keep_attention(self, request: Any, cached_tokens: int) -> None:
        """A state inside a block is of use only if the attention layers' block can be found at that place too.

        vLLM would file that block only under its latest length, and drops its other hashes each time that it grows.
        """
        name = request.request_id
        if cached_tokens == request.shared_prefix_boundary < request.num_prompt_tokens:
            self._stops.setdefault(name, []).append(cached_tokens)
        for stop in reversed(self._stops.get(name, ())):
            for manager in self._attention_managers:
                pool, group, size = manager.block_pool, manager.kv_cache_group_id, manager.block_size
                if stop % size and not pool.get_cached_block(request.block_hashes[stop // self._unit - 1], [group]):
                    pool.cache_partial_block(request, manager.req_to_blocks[name][stop // size], stop, group, size)

    def forget(self, name: str) -> None:
        """The row has ended, or has lost its blocks."""
        self._guesses.pop(name, None)
        self._stops.pop(name, None)

    def _guess(self, request: Any, hashes: Sequence[bytes], done: int, last_branch: int) -> set[int]:
        earlier = self._branches.of_earlier_rows(hashes, done)
        known = max(earlier, last_branch)
        if (len(hashes) - known) * self._unit < WORTH_A_GUESS:
            return {earlier}
        later = self._branches.of_next_call(request)
        is_worthwhile = (later - known) * self._unit >= WORTH_A_GUESS
        return {earlier, min(later, len(hashes))} if is_worthwhile else {earlier}
